//! Passes file descriptors between processes, and keeps them from leaking into child programs.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::net::UnixStream;

use nix::libc;
use nix::sys::socket::{ControlMessage, MsgFlags, sendmsg};
use rustix::net::{RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, recvmsg};
use tokio::io::unix::AsyncFd;

/// Marks every open descriptor other than 0 to 2 as close-on-exec, so that child programs do not
/// inherit it.
pub fn set_cloexec_on_all() -> io::Result<()> {
    for descriptor in open_after_stdio()? {
        // SAFETY: this only sets a flag, and fails harmlessly on a closed descriptor.
        unsafe { libc::fcntl(descriptor, libc::F_SETFD, libc::FD_CLOEXEC) };
    }
    Ok(())
}

/// Lists the open descriptors other than 0 to 2. The list includes the descriptor that was used to
/// read it, which is closed again by now.
fn open_after_stdio() -> io::Result<Vec<RawFd>> {
    let mut numbers = Vec::new();
    for entry in std::fs::read_dir("/proc/self/fd")? {
        let number = entry?.file_name().to_str().and_then(|name| name.parse::<RawFd>().ok());
        numbers.extend(number.filter(|&number| number > 2));
    }
    Ok(numbers)
}

/// Makes every descriptor other than 0 to 2 and `kept` refer to `replacement`, which releases the
/// files that a forked child has inherited. Closing the descriptors would be unsafe: Rust values
/// still own them, and their numbers would be reused.
pub(crate) fn replace_all_but(kept: &[BorrowedFd], replacement: &File) -> io::Result<()> {
    for descriptor in open_after_stdio()? {
        if kept.iter().all(|kept| kept.as_raw_fd() != descriptor) {
            // SAFETY: the descriptor stays open, so whatever owns it can still use and close it.
            unsafe { libc::dup2(replacement.as_raw_fd(), descriptor) };
        }
    }
    Ok(())
}

/// How many bytes wait in a pipe. Either end can ask.
pub fn unread_bytes(pipe: &File) -> io::Result<u64> {
    Ok(rustix::io::ioctl_fionread(pipe)?)
}

/// Registers a descriptor with tokio, so that tasks can wait until it is ready.
pub(crate) fn register(descriptor: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an owned descriptor stays open, and the same, for as long as it is held.
    Ok(unsafe { AsyncFd::register(descriptor) }?)
}

/// Sends some bytes over a Unix socket, with copies of `descriptors`.
pub(crate) fn send(
    socket: &impl AsRawFd,
    bytes: &[u8],
    descriptors: &[BorrowedFd],
) -> io::Result<()> {
    let descriptors: Vec<_> = descriptors.iter().map(AsRawFd::as_raw_fd).collect();
    let rights = [ControlMessage::ScmRights(&descriptors)];
    let bytes = [IoSlice::new(bytes)];
    sendmsg::<()>(socket.as_raw_fd(), &bytes, &rights, MsgFlags::MSG_NOSIGNAL, None)?;
    Ok(())
}

/// Receives some bytes, and the descriptors sent with them.
pub(crate) fn receive(socket: &UnixStream, bytes: &mut [u8]) -> io::Result<(usize, Vec<OwnedFd>)> {
    // Linux allows up to 253 descriptors in one message.
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(253))];
    let mut controls = RecvAncillaryBuffer::new(&mut space);
    let mut buffers = [IoSliceMut::new(bytes)];
    let message = recvmsg(socket, &mut buffers, &mut controls, RecvFlags::CMSG_CLOEXEC)?;
    if message.flags.contains(ReturnFlags::CTRUNC) {
        return Err(rustix::io::Errno::NOBUFS.into());
    }
    let mut descriptors = Vec::new();
    for control in controls.drain() {
        if let RecvAncillaryMessage::ScmRights(received) = control {
            descriptors.extend(received);
        }
    }
    Ok((message.bytes, descriptors))
}
