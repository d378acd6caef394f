//! The line between `anthill run` and its job's keeper.
//!
//! `run` listens on an abstract Unix socket that the job names. The keeper calls, gives the job's
//! id as eight big-endian bytes, and is handed its input and output. From then on neither needs the
//! agent or a collector: `run` passes on its terminal's signals, a byte each, and hangs up to stop
//! the job, and the keeper answers with the outcome.

use std::io::{self, IoSlice, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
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
pub fn hand_over(keeper: &impl AsRawFd, descriptors: [OwnedFd; 3]) -> io::Result<()> {
    send_descriptors(keeper, &[0], &descriptors.each_ref().map(AsFd::as_fd))
}

pub(crate) fn send_descriptors(
    keeper: &impl AsRawFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    let descriptors: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let (rights, bytes) = ([ControlMessage::ScmRights(&descriptors)], [IoSlice::new(bytes)]);
    socket::sendmsg::<()>(keeper.as_raw_fd(), &bytes, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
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
    line.write_all(&job.key().to_be_bytes())?;
    line.set_nonblocking(false)?;
    line.set_read_timeout(Some(HANDOVER_DEADLINE))?;
    let descriptors = sys::receive_descriptors(&line, &mut [0])?.1.try_into();
    // They are left open, since closing them could take as long as their sender likes.
    let descriptors = descriptors
        .map_err(std::mem::forget)
        .map_err(|()| io::Error::other("expected three descriptors"))?;
    line.set_nonblocking(true)?;
    Ok((line, Handover { descriptors, priority: Priority::of(run.pid()) }))
}
