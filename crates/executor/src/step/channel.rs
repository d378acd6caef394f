//! Reads and writes a task's pipe or terminal without blocking.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use nix::fcntl::{FcntlArg, OFlag, fcntl};
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use crate::os::descriptors;

/// The daemon's end of a pipe or a terminal.
#[derive(Clone)]
pub(super) struct Channel(Arc<AsyncFd<OwnedFd>>);

impl Channel {
    pub(super) fn new(descriptor: impl Into<OwnedFd>) -> io::Result<Self> {
        let descriptor = descriptor.into();
        fcntl(&descriptor, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self(descriptors::register(descriptor)?.into()))
    }

    /// Returns 0 at the end of input, which a terminal signals with an error and a pipe with an
    /// empty read.
    pub(super) async fn read(&self, buffer: &mut [u8]) -> usize {
        self.0
            .async_io(Interest::READABLE, |fd| Ok(nix::unistd::read(fd, buffer)?))
            .await
            .unwrap_or(0)
    }

    pub(super) async fn write_all(&self, mut bytes: &[u8]) -> io::Result<()> {
        while !bytes.is_empty() {
            let write = |fd: &OwnedFd| Ok(nix::unistd::write(fd, bytes)?);
            let written = self.0.async_io(Interest::WRITABLE, write).await?;
            bytes = &bytes[written..];
        }
        Ok(())
    }

    pub(super) fn descriptor(&self) -> &OwnedFd {
        self.0.get_ref()
    }
}
