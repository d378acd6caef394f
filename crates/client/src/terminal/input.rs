//! Opens the files that commands read.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::path::Path;

/// Opens a file, or for `-`, standard input.
///
/// Standard input is duplicated, because opening `/dev/stdin` fails when it is a socket, as under
/// `ssh`, or another user's pipe, as under `sudo -u`.
pub fn open(path: &Path) -> io::Result<File> {
    if path == "-" || path == "/dev/stdin" {
        return Ok(io::stdin().as_fd().try_clone_to_owned()?.into());
    }
    File::open(path)
}
