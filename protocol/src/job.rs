//! A job: what was asked for, how it is launched, and what became of it.

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{AttemptId, JobId, Name, Revision, User};

pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// For the arguments and the environment together.
pub const MAX_ARGUMENT_BYTES: usize = 2 << 20;

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    /// A job that names no CPUs counts as one, and is not confined to it.
    pub cpus: Option<u32>,
    pub memory_bytes: Option<u64>,
    pub time_seconds: Option<u64>,
    /// The nodes that it may use; empty means any.
    pub on: Vec<Name>,
    /// Holds no CPUs, and so waits for none. Only admins may ask for this.
    pub shares_cpus: bool,
    /// Run again if its node falls silent, although the first attempt may still be running there.
    pub requeue: bool,
}

impl Resources {
    pub fn counted_cpus(&self) -> u32 {
        self.cpus.unwrap_or(1)
    }

    pub fn held_cpus(&self) -> u32 {
        if self.shares_cpus { 0 } else { self.counted_cpus() }
    }
}

/// The resource limits that a job takes along.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    AddressSpace,
    Core,
    CpuTime,
    Data,
    FileSize,
    OpenFiles,
    Stack,
}

/// The process to start, as the submitter's shell would have started it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The command and its arguments. With a script, the first is only the script's name.
    pub arguments: Vec<OsString>,
    pub script: Option<Bytes>,
    pub folder: OsString,
    pub umask: u32,
    pub environment: Vec<(OsString, OsString)>,
    pub limits: Vec<(Limit, u64)>,
    /// The job's log, from `folder`. `%j` stands for its id, and `%%` for a percent sign.
    pub output: Option<String>,
    /// The abstract socket on which `anthill run` hands the job its input and output.
    pub foreground: Option<String>,
}

impl Program {
    pub fn output_path(&self, job: JobId) -> Option<String> {
        let parts = self.output.as_ref()?.split("%%");
        Some(parts.map(|part| part.replace("%j", &job.to_string())).collect::<Vec<_>>().join("%"))
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub resources: Resources,
    pub program: Arc<Program>,
}

/// All that a node needs to run one attempt.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Launch {
    pub attempt: AttemptId,
    pub user: User,
    pub spec: JobSpec,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Pending,
    Running,
    /// Running on a node that has gone silent. Shown, but never stored.
    Unreachable,
    Completed,
    Failed,
    Cancelled,
    Timeout,
    OutOfMemory,
    NodeFail,
}

impl JobState {
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Unreachable)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Unreachable => "unreachable",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Timeout => "timeout",
            Self::OutOfMemory => "out_of_memory",
            Self::NodeFail => "node_fail",
        })
    }
}

/// How a node keeps a job's processes together.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    CgroupV2,
    CgroupV1,
    ProcessTree,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CgroupV2 => "cgroup v2",
            Self::CgroupV1 => "cgroup v1",
            Self::ProcessTree => "process tree",
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Usage {
    pub cpu_seconds: Option<f64>,
    /// Anonymous and shared memory, without page cache: comparable with `--mem`.
    pub memory_peak_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
}

/// How an attempt ended, as its keeper saw it, by the node's clock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub state: JobState,
    /// 128 + N after signal N.
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Timestamp,
    pub usage: Usage,
}

impl Outcome {
    /// An end at which nothing was measured.
    pub fn unmeasured(state: JobState, reason: impl ToString, ended_at: Timestamp) -> Self {
        let (reason, usage) = (Some(reason.to_string()), Usage::default());
        Self { state, exit_code: None, reason, started_at: None, ended_at, usage }
    }
}

/// A job's whole state, without its script and environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    /// The decision that last changed it. Readers keep the highest.
    pub revision: Revision,
    pub name: String,
    pub user: User,
    pub resources: Resources,
    pub command: String,
    pub folder: String,
    pub output: Option<String>,
    pub state: JobState,
    /// Zero until it first starts.
    pub attempt: u32,
    pub nodes: Vec<Name>,
    pub containment: Option<Tier>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    pub usage: Usage,
}

impl JobRecord {
    pub fn attempt_id(&self) -> AttemptId {
        AttemptId { job: self.id, number: self.attempt }
    }

    pub fn elapsed_seconds(&self, now: Timestamp) -> Option<f64> {
        let elapsed = self.ended_at.unwrap_or(now).duration_since(self.started_at?);
        Some(elapsed.as_millis().max(0) as f64 / 1000.0)
    }
}
