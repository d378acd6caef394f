//! The agent's requests to a supervisor that carry data or need an answer, and so do not fit the
//! control FIFO. They go over the supervisor's socket, with a file for the answer, so that the
//! supervisor never waits for the agent to read.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::fd::AsFd;
use std::time::Duration;

use anthill_protocol::encoding::codec;
use anthill_protocol::job::steps::{StepLog, StepSignal};
use bytes::Bytes;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use super::job_dir::{JobDir, SupervisorRequest};
use crate::os::descriptors;

/// How long the agent waits for the list of steps, and for a change to be made. Each wait is
/// shorter than the collector's wait for the agent.
const LIST_TIMEOUT: Duration = Duration::from_millis(500);
const CHANGE_TIMEOUT: Duration = Duration::from_millis(2500);

#[derive(Serialize, Deserialize)]
pub(crate) enum AgentRequest {
    ListSteps,
    SignalStep(StepSignal),
    /// Starts a step daemon with this credential, unless one is running.
    OpenStepDaemon(Bytes),
}

/// Each of these methods blocks, and returns `None` if the supervisor has exited, is too slow, or
/// is from a release that does not know the request.
impl JobDir {
    pub fn steps(&self) -> Option<StepLog> {
        self.ask(AgentRequest::ListSteps, LIST_TIMEOUT)
    }

    /// Returns whether the step was running on this node.
    pub fn signal_step(&self, signal: StepSignal) -> Option<bool> {
        self.ask(AgentRequest::SignalStep(signal), CHANGE_TIMEOUT)
    }

    /// Returns the port of the step daemon of a job that was started without one.
    pub fn open_step_daemon(&self, credential: Bytes) -> Option<u16> {
        self.ask::<Option<u16>>(AgentRequest::OpenStepDaemon(credential), CHANGE_TIMEOUT)?
    }

    fn ask<T: DeserializeOwned>(&self, request: AgentRequest, timeout: Duration) -> Option<T> {
        let mut supervisor = self.connect_to_supervisor().ok()?;
        let mut answer = File::from(memfd_create(c"answer", MFdFlags::MFD_CLOEXEC).ok()?);
        let request = codec::encode(&SupervisorRequest::Agent(request));
        descriptors::send(&supervisor, &request, &[answer.as_fd()]).ok()?;
        supervisor.set_read_timeout(Some(timeout)).ok()?;
        supervisor.read_exact(&mut [0]).ok()?;
        let mut bytes = Vec::new();
        answer.rewind().and_then(|()| answer.read_to_end(&mut bytes)).ok()?;
        codec::decode(&bytes).ok()
    }
}
