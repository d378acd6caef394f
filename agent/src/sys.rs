//! The system calls that have no safe wrapper.

#![allow(unsafe_code)]

use std::io::{self, IoSliceMut};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus};

use nix::errno::Errno;
use nix::libc;
use nix::sys::socket::{ControlMessageOwned, MsgFlags, recvmsg};
use nix::unistd::{ForkResult, Pid};

/// Makes `command` start in a session of its own, out of reach of our terminal's signals.
pub fn detach(command: &mut Command) {
    // SAFETY: setsid is async-signal-safe and touches no memory.
    unsafe { command.pre_exec(|| Ok(nix::unistd::setsid().map(drop)?)) };
}

/// Keeps the descriptors that we inherited, other than 0 to 2, from the programs that we start.
pub fn seal_descriptors() -> io::Result<()> {
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        if let Some(descriptor @ 3..) = number {
            // SAFETY: this only sets a flag, and fails harmlessly on a closed descriptor.
            unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
        }
    }
    Ok(())
}

/// Runs `child` in a new process, which exits with what it returns.
/// The caller must have only one thread.
pub(crate) fn fork(child: impl FnOnce() -> i32) -> io::Result<Pid> {
    // SAFETY: with one thread, no lock is held across the fork, so the child may run any code.
    match unsafe { nix::unistd::fork() }? {
        ForkResult::Parent { child } => Ok(child),
        ForkResult::Child => {
            let status = child();
            // SAFETY: leaves at once, without running the parent's exit handlers.
            unsafe { libc::_exit(status) }
        }
    }
}

/// Undoes any signal being ignored, which would otherwise last through `exec`.
pub(crate) fn default_signals() {
    for signal in 1..=libc::SIGRTMAX() {
        // SAFETY: the default action runs none of our code.
        unsafe { libc::signal(signal, libc::SIG_DFL) };
    }
}

/// Sets our niceness, if we may.
pub(crate) fn set_nice(nice: i32) {
    // SAFETY: the call takes only numbers.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, nice) };
}

/// Collects one dead child, if any. `ECHILD` means that we have no children at all.
/// nix's `waitpid` would lose the status of a child that a real-time signal killed.
pub(crate) fn reap() -> nix::Result<Option<(Pid, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is valid for the write.
    let pid = Errno::result(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) })?;
    Ok((pid > 0).then(|| (Pid::from_raw(pid), ExitStatus::from_raw(status))))
}

/// Receives one byte, and the three descriptors sent with it.
pub(crate) fn receive_descriptors(socket: &UnixStream) -> io::Result<[OwnedFd; 3]> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!([RawFd; 3]));
    let mut buffers = [IoSliceMut::new(&mut byte)];
    let flags = MsgFlags::MSG_CMSG_CLOEXEC;
    let message = recvmsg::<()>(socket.as_raw_fd(), &mut buffers, Some(&mut space), flags)?;
    let mut owned = Vec::new();
    for control in message.cmsgs()? {
        if let ControlMessageOwned::ScmRights(received) = control {
            // SAFETY: the kernel has just made these descriptors, and nothing else holds them.
            owned.extend(received.into_iter().map(|raw| unsafe { OwnedFd::from_raw_fd(raw) }));
        }
    }
    owned.try_into().map_err(|_| io::Error::other("expected three descriptors"))
}
