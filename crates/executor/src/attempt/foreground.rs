//! The connection between `anthill run` and its job's supervisor.
//!
//! `run` listens on an abstract Unix socket named in the job. The supervisor connects, sends the
//! job's id as eight big-endian bytes, and receives the job's standard streams. After that neither
//! needs the agent or a collector: `run` forwards its terminal's signals, one byte each, and
//! disconnects to stop the job. The supervisor replies with the outcome.

use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::time::Duration;

use anthill_protocol::JobId;
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, sockopt};

use crate::os::descriptors;
use crate::os::rlimits::ProcessPriority;

const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// Gives the supervisor the job's standard input, output and error.
pub fn hand_over(supervisor: &impl AsRawFd, descriptors: [OwnedFd; 3]) -> io::Result<()> {
    descriptors::send(supervisor, &[0], &descriptors.each_ref().map(AsFd::as_fd))
}

/// What a foreground job inherits from `anthill run`.
pub(crate) struct Handover {
    pub(crate) descriptors: [OwnedFd; 3],
    pub(crate) priority: Option<ProcessPriority>,
}

/// Connects to `anthill run`, which must belong to the job's user, and receives its descriptors.
pub(crate) fn connect_to_submitter(
    name: &str,
    uid: u32,
    job: JobId,
) -> io::Result<(UnixStream, Handover)> {
    // Connect without blocking, so that a listener that never accepts cannot stall the supervisor.
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None)?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes())?)?;
    let run = socket::getsockopt(&stream, sockopt::PeerCredentials)?;
    if run.uid() != uid {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut stream = UnixStream::from(stream);
    stream.write_all(&job.key().to_be_bytes())?;
    stream.set_nonblocking(false)?;
    stream.set_read_timeout(Some(HANDOVER_TIMEOUT))?;
    let descriptors = descriptors::receive(&stream, &mut [0])?.1.try_into();
    // Leak unexpected descriptors, since the sender could make closing them block indefinitely.
    let descriptors = descriptors
        .map_err(std::mem::forget)
        .map_err(|()| io::Error::other("expected three descriptors"))?;
    stream.set_nonblocking(true)?;
    Ok((stream, Handover { descriptors, priority: ProcessPriority::of(run.pid()) }))
}
