//! The supervisor's side of a profiler process: starts it, and exchanges messages without blocking.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use anthill_profiler::process::tree;
use anthill_profiler::sampling::{ListedProcess, Subject, Totals};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::socket::{self, AddressFamily, MsgFlags, SockFlag, SockType};
use nix::unistd::{self, Pid};
use rustix::process::{Signal, pidfd_send_signal};

use super::inspection;
use super::messages::{self, Command, Inbox, Report};
use super::service::{self, Sockets};
use crate::attempt::attempt_dir::AttemptDir;
use crate::os::process;
use crate::supervisor::close_timeout::with_close_timeout;
use crate::supervisor::credentials::JobCredentials;

/// How long to wait for the final stack profile once the job has ended. If it does not come, the
/// last one received is kept.
const FINISH_TIMEOUT: Duration = Duration::from_secs(2);
/// The most bytes of commands that may wait to be sent. If the profiler process falls further
/// behind, the supervisor stops using it.
const MAX_UNSENT_BYTES: usize = 4 << 20;

pub(in crate::supervisor) struct ProfilerHandle {
    pub(in crate::supervisor) uid: u32,
    pidfd: Option<OwnedFd>,
    /// `None` once the process has finished or failed.
    sockets: Option<Sockets>,
    /// The job's [`Subject::ancestor`].
    ancestor: Option<i32>,
    has_started: bool,
    /// Whether a requested profile has yet to come. Until then, the agent would mistake any other
    /// profile for the requested one.
    awaits_profile: bool,
    unsent: Vec<u8>,
    inbox: Inbox,
    listed: Vec<ListedProcess>,
    pub(in crate::supervisor) totals: Totals,
}

/// The supervisor's ends of the sockets, and the profiler process's.
fn socket_pairs() -> io::Result<(Sockets, Sockets)> {
    let (commands, their_commands) = UnixStream::pair()?;
    commands.set_nonblocking(true)?;
    let mut ours = Sockets { commands, inspections: None };
    let mut theirs = Sockets { commands: their_commands, inspections: None };
    if unistd::geteuid().is_root() {
        let pair = socket::socketpair(
            AddressFamily::Unix,
            SockType::SeqPacket,
            None,
            SockFlag::SOCK_CLOEXEC,
        )?;
        ours.inspections.insert(pair.0.into()).set_nonblocking(true)?;
        theirs.inspections = Some(pair.1.into());
    }
    Ok((ours, theirs))
}

impl ProfilerHandle {
    fn new(sockets: Sockets, pid: Pid, credentials: &JobCredentials) -> Self {
        Self {
            uid: credentials.uid(),
            pidfd: tree::pidfd(pid.as_raw()),
            sockets: Some(sockets),
            ancestor: None,
            has_started: false,
            awaits_profile: false,
            unsent: Vec::new(),
            inbox: Inbox::default(),
            listed: Vec::new(),
            totals: Totals::default(),
        }
    }

    /// Turns this process into the profiler process, and returns in a new child of it.
    pub(in crate::supervisor) fn fork_parent(credentials: &JobCredentials) -> io::Result<Self> {
        let (ours, theirs) = socket_pairs()?;
        let parent = Pid::this();
        process::continue_in_child_after(|| service::run(theirs, credentials).is_err().into())?;
        let mut handle = Self::new(ours, parent, credentials);
        // If the parent has died already, its pid may have been reused.
        handle.pidfd.take_if(|_| Pid::parent() != parent);
        Ok(handle)
    }

    pub(in crate::supervisor) fn fork_child(credentials: &JobCredentials) -> io::Result<Self> {
        let (ours, theirs) = socket_pairs()?;
        let child = process::fork(|| service::run(theirs, credentials).is_err().into())?;
        Ok(Self::new(ours, child, credentials))
    }

    /// Tells the profiler process which job to watch. No command is sent before this, and later
    /// calls do nothing.
    pub(in crate::supervisor) fn start(&mut self, subject: &Subject) {
        if !std::mem::replace(&mut self.has_started, true) {
            self.ancestor = subject.ancestor;
            messages::append(&mut self.unsent, subject);
        }
    }

    pub(in crate::supervisor) fn has_failed(&self) -> bool {
        self.has_started && self.sockets.is_none()
    }

    pub(in crate::supervisor) fn set_processes(&mut self, listed: Vec<ListedProcess>) {
        if listed != self.listed {
            self.listed.clone_from(&listed);
            self.send(&Command::SetProcesses(listed));
        }
    }

    pub(in crate::supervisor) fn send(&mut self, command: &Command) {
        if self.has_started && self.sockets.is_some() {
            self.awaits_profile |= matches!(command, Command::SendProfile);
            messages::append(&mut self.unsent, command);
            self.flush();
        }
    }

    fn flush(&mut self) {
        let Some(sockets) = self.sockets.as_ref().filter(|_| !self.unsent.is_empty()) else {
            return;
        };
        let sent = socket::send(sockets.commands.as_raw_fd(), &self.unsent, MsgFlags::MSG_NOSIGNAL);
        self.unsent.drain(..sent.unwrap_or(0));
        if self.unsent.len() > MAX_UNSENT_BYTES {
            self.stop();
        }
    }

    fn stop(&mut self) {
        with_close_timeout(|| self.sockets = None);
        self.unsent = Vec::new();
        if let Some(pidfd) = self.pidfd.take() {
            let _ = pidfd_send_signal(pidfd, Signal::KILL);
        }
    }

    /// The descriptors that become readable when [`Self::receive`] has work.
    pub(in crate::supervisor) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        let sockets = self.sockets.iter();
        sockets.flat_map(|it| [&it.commands].into_iter().chain(&it.inspections)).map(AsFd::as_fd)
    }

    /// Handles what the profiler process has sent. Any stack profile is saved in `dir`, if that is
    /// given. Returns whether the totals have changed.
    pub(in crate::supervisor) fn receive(&mut self, dir: Option<&AttemptDir>) -> bool {
        let Some(Sockets { commands, inspections }) = &self.sockets else { return false };
        let is_listed =
            |pid| self.ancestor == Some(pid) || self.listed.iter().any(|it| it.pid == pid);
        let reports = with_close_timeout(|| {
            if let Some(socket) = inspections {
                inspection::serve(socket, self.uid, is_listed);
            }
            self.inbox.receive(commands)
        });
        let mut has_new_totals = false;
        for report in reports.unwrap_or(vec![Report::Finished]) {
            match report {
                Report::Totals(totals) => {
                    self.totals = totals;
                    has_new_totals = true;
                }
                Report::Profile(_) if self.awaits_profile => {}
                Report::Profile(encoded) | Report::RequestedProfile(encoded) => {
                    self.awaits_profile = false;
                    let _ = dir.map(|dir| dir.save_stack_profile(&encoded));
                }
                Report::Finished => self.stop(),
            }
        }
        self.flush();
        has_new_totals
    }

    /// Asks for the final totals and profile, and waits for them. Returns whether they came.
    pub(in crate::supervisor) fn finish(
        &mut self,
        cpu_seconds: Option<f64>,
        dir: Option<&AttemptDir>,
    ) -> bool {
        self.send(&Command::Finish { cpu_seconds });
        let deadline = Instant::now() + FINISH_TIMEOUT;
        let was_alive = self.sockets.is_some();
        while self.has_started && self.sockets.is_some() {
            let Some(left) = deadline.checked_duration_since(Instant::now()) else {
                self.stop();
                return false;
            };
            let mut polled =
                Vec::from_iter(self.descriptors().map(|it| PollFd::new(it, PollFlags::POLLIN)));
            let _ = poll(&mut polled, PollTimeout::try_from(left).unwrap_or(PollTimeout::MAX));
            self.receive(dir);
        }
        self.stop();
        was_alive
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_profiler_process_that_does_not_answer_is_given_up_on() {
        let silent = || {
            let (ours, theirs) = socket_pairs().unwrap();
            let child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
            let pid = Pid::from_raw(child.id() as i32);
            let mut handle = ProfilerHandle::new(ours, pid, &JobCredentials::Unchanged);
            handle.has_started = true;
            (handle, child, theirs)
        };
        let (mut handle, mut child, _theirs) = silent();
        let since = Instant::now();
        assert!(!handle.finish(None, None));
        assert!(since.elapsed() >= FINISH_TIMEOUT);
        assert!(!child.wait().unwrap().success());

        let (mut handle, mut child, _theirs) = silent();
        for has_failed in [false, true] {
            handle.unsent.resize(handle.unsent.len() + MAX_UNSENT_BYTES - 100, 0);
            handle.flush();
            assert_eq!(handle.has_failed(), has_failed);
        }
        assert!(!child.wait().unwrap().success());
    }
}
