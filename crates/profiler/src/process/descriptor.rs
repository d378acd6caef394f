//! Reads what a process's descriptors refer to. Nothing here touches the files themselves, so a
//! dead file server cannot block the caller.

use std::path::PathBuf;

use nix::libc;

use super::fd_cache;

/// The descriptor's path, or a name such as `pipe:[123]`.
pub fn link(pid: i32, number: i32) -> Option<PathBuf> {
    std::fs::read_link(format!("/proc/{pid}/fd/{number}")).ok()
}

pub(crate) fn info_path(pid: i32, number: i32) -> String {
    format!("/proc/{pid}/fdinfo/{number}")
}

/// The start of a descriptor's `fdinfo` file.
#[derive(Debug, Clone, Copy)]
pub struct DescriptorInfo {
    pub flags: i32,
    pub position: u64,
}

impl DescriptorInfo {
    pub fn read(pid: i32, number: i32) -> Option<Self> {
        Self::parse(&fd_cache::read_start(&std::fs::File::open(info_path(pid, number)).ok()?)?)
    }

    pub(crate) fn parse(text: &str) -> Option<Self> {
        let value = |name| text.lines().find_map(|line| line.strip_prefix(name)).map(str::trim);
        let flags = i32::from_str_radix(value("flags:")?, 8).ok()?;
        Some(Self { flags, position: value("pos:")?.parse().ok()? })
    }

    /// Whether the descriptor is readable, and whether it is writable.
    pub fn directions(self) -> [bool; 2] {
        let mode = self.flags & libc::O_ACCMODE;
        [mode != libc::O_WRONLY, mode != libc::O_RDONLY]
    }
}
