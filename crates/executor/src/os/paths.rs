//! Paths to the hardware files in `/proc` and `/sys`, and to Unix sockets.

use std::fs::{File, OpenOptions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

/// The directory that holds the `proc` and `sys` in which hardware is found. In a container, this
/// may be the host's root.
pub fn hardware_root() -> PathBuf {
    std::env::var_os("ANTHILL_HARDWARE_ROOT").map_or("/".into(), PathBuf::from)
}

/// Returns a short path to `name` through an open descriptor of `dir`, because a socket's path is
/// limited to 107 bytes. The path is valid while the returned file is open.
pub fn short_path(dir: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let dir = OpenOptions::new().read(true).custom_flags(nix::libc::O_PATH).open(dir)?;
    let path = format!("/proc/self/fd/{}/{name}", dir.as_raw_fd());
    Ok((dir, path.into()))
}
