//! Serves the supervisor's socket, on which the job's own processes ask it to start the tasks of
//! steps.

use std::io::{ErrorKind, Read, Write};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::os::unix::process::ExitStatusExt;

use anthill_protocol::encoding::codec;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::Pid;

use crate::attempt::job_dir::{MAX_REQUEST_BYTES, SpawnRequest, SupervisorRequest};
use crate::os::process::ReapedChild;
use crate::os::{descriptors, signals};

const MAX_CALLERS: usize = 4096;
/// The most descriptors that a [`SupervisorRequest::Spawn`] carries.
const MAX_DESCRIPTORS: usize = 5;

struct RunningTask {
    pid: Pid,
    is_helper: bool,
    /// The connection that requested the task, until it closes.
    caller: Option<UnixStream>,
}

pub(super) struct TaskServer {
    listener: UnixListener,
    uid: u32,
    /// Connections that have not yet sent a request.
    callers: Vec<UnixStream>,
    running: Vec<RunningTask>,
}

fn peer_uid(caller: &UnixStream) -> Option<u32> {
    getsockopt(caller, sockopt::PeerCredentials).ok().map(|peer| peer.uid())
}

/// Whether the caller runs as the same user as this process, as the agent does.
pub(super) fn is_agent(caller: &UnixStream) -> bool {
    peer_uid(caller) == Some(nix::unistd::geteuid().as_raw())
}

impl TaskServer {
    pub(super) fn new(listener: UnixListener, uid: u32) -> Self {
        Self { listener, uid, callers: Vec::new(), running: Vec::new() }
    }

    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let streams =
            self.running.iter().filter_map(|task| task.caller.as_ref()).chain(&self.callers);
        streams.map(AsFd::as_fd).chain([self.listener.as_fd()])
    }

    /// Accepts connections, forwards signals to tasks, and returns the requests that have arrived.
    pub(super) fn poll_requests(&mut self) -> Vec<(SupervisorRequest, Vec<OwnedFd>, UnixStream)> {
        for (caller, _) in std::iter::from_fn(|| self.listener.accept().ok()).take(MAX_CALLERS) {
            let has_room = self.callers.len() + self.running.len() < MAX_CALLERS;
            // A job that has reached its limit on connections must not keep the agent from
            // cancelling a step.
            let is_taken =
                if peer_uid(&caller) == Some(self.uid) { has_room } else { is_agent(&caller) };
            if is_taken && caller.set_nonblocking(true).is_ok() {
                self.callers.push(caller);
            }
        }
        for task in &mut self.running {
            let mut signals = [0; 16];
            match task.caller.as_mut().map(|caller| caller.read(&mut signals)) {
                Some(Ok(count @ 1..)) => {
                    for &number in &signals[..count] {
                        signals::send_to_group(task.pid, number.into());
                    }
                }
                Some(Err(error)) if error.kind() == ErrorKind::WouldBlock => {}
                Some(_) => {
                    task.caller = None;
                    signals::send_to_group(task.pid, nix::libc::SIGKILL);
                }
                None => {}
            }
        }
        let mut requests = Vec::new();
        for caller in std::mem::take(&mut self.callers) {
            let mut bytes = vec![0; MAX_REQUEST_BYTES];
            match descriptors::receive(&caller, &mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => self.callers.push(caller),
                Ok((length, mut descriptors)) => {
                    descriptors.truncate(MAX_DESCRIPTORS);
                    requests.extend(
                        codec::decode(&bytes[..length])
                            .ok()
                            .map(|request| (request, descriptors, caller)),
                    );
                }
                Err(_) => {}
            }
        }
        requests
    }

    pub(super) fn add(&mut self, pid: Pid, spawn: &SpawnRequest, caller: UnixStream) {
        self.running.push(RunningTask { pid, is_helper: spawn.is_helper, caller: Some(caller) });
    }

    /// Sends a reaped task's wait status to its caller, with `flags` added. Returns false if the
    /// process was not a task.
    pub(super) fn report_exit(
        &mut self,
        ReapedChild { pid, status, .. }: &ReapedChild,
        flags: i32,
    ) -> bool {
        let Some(task) = self.running.extract_if(.., |task| task.pid == *pid).next() else {
            return false;
        };
        let _ = task
            .caller
            .map(|mut caller| caller.write_all(&(status.into_raw() | flags).to_be_bytes()));
        true
    }

    pub(super) fn signal(&self, number: i32) {
        for task in self.running.iter().filter(|task| !task.is_helper) {
            signals::send(task.pid, number);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_supervisor_takes_callers_until_it_has_4096_tasks() {
        let is_taken = |running| {
            let scratch = tempfile::tempdir().unwrap();
            let path = scratch.path().join("socket");
            let listener = UnixListener::bind(&path).unwrap();
            listener.set_nonblocking(true).unwrap();
            let mut tasks = TaskServer::new(listener, nix::unistd::geteuid().as_raw());
            // A task with no caller is sent no signal.
            tasks.running.resize_with(running, || RunningTask {
                pid: Pid::this(),
                is_helper: true,
                caller: None,
            });
            let _caller = UnixStream::connect(&path).unwrap();
            tasks.poll_requests();
            !tasks.callers.is_empty()
        };
        assert_eq!([4095, 4096].map(is_taken), [true, false]);
    }
}
