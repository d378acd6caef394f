//! The line between `anthill run` and its job's keeper.
//!
//! `run` listens on an abstract Unix socket that the job names. The keeper calls, gives the job's
//! id as eight big-endian bytes, and is handed its input and output. From then on neither needs the
//! agent or a collector: `run` passes on its terminal's signals, a byte each, and hangs up to stop
//! the job, and the keeper answers with the outcome.

use std::io::{self, IoSlice, Write};
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anthill_protocol::JobId;
use nix::sys::socket::{
    self, AddressFamily, ControlMessage, MsgFlags, SockFlag, SockType, UnixAddr, sockopt,
};

use crate::inherit::Priority;
use crate::sys;

const HANDOVER_DEADLINE: Duration = Duration::from_secs(30);

/// Gives the keeper the job's standard input, output and error.
pub fn hand_over(keeper: &impl AsRawFd, descriptors: [BorrowedFd; 3]) -> io::Result<()> {
    let descriptors = descriptors.map(|descriptor| descriptor.as_raw_fd());
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let byte = [IoSlice::new(&[0])];
    socket::sendmsg::<()>(keeper.as_raw_fd(), &byte, &rights, MsgFlags::empty(), None)?;
    Ok(())
}

/// What a foreground job takes over from `run`.
pub(crate) struct Handover {
    pub(crate) descriptors: [OwnedFd; 3],
    pub(crate) priority: Option<Priority>,
}

/// Calls `run`, which must belong to the job's user, and takes the descriptors.
pub(crate) fn call(name: &str, uid: u32, job: JobId) -> io::Result<(UnixStream, Handover)> {
    // Without blocking, so that a listener that never accepts cannot hold the keeper.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let line = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(line.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    let run = socket::getsockopt(&line, sockopt::PeerCredentials)?;
    if run.uid() != uid {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut line = UnixStream::from(line);
    line.write_all(&job.0.to_be_bytes())?;
    line.set_nonblocking(false)?;
    line.set_read_timeout(Some(HANDOVER_DEADLINE))?;
    let descriptors = sys::receive_descriptors(&line)?;
    line.set_nonblocking(true)?;
    Ok((line, Handover { descriptors, priority: Priority::of(run.pid()) }))
}
