//! Keeps a job's processes together, limits them and measures them.
//!
//! There are three tiers: cgroup v2, cgroup v1, and the keeper's process tree alone. The keeper
//! is a subreaper in all three, so every process of a job stays its descendant.

mod cgroup;
mod devices;
mod efforts;
mod meter;
pub(crate) mod pids;
pub(crate) mod priority;
mod probe;
pub(crate) mod shelter;
pub(crate) mod tree;

use std::io::Read;

use anthill_protocol::job::Tier;

pub(crate) use cgroup::Cgroup;
pub(crate) use meter::{Meter, sparingly};

pub(crate) fn tier(cgroup: Option<&Cgroup>) -> Tier {
    match cgroup {
        Some(Cgroup::V2 { .. }) => Tier::CgroupV2,
        Some(Cgroup::V1 { .. }) => Tier::CgroupV1,
        None => Tier::ProcessTree,
    }
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Memory {
    pub(crate) anon: u64,
    pub(crate) shmem: u64,
    /// The page cache charged to the job, which only a cgroup knows.
    pub(crate) cache: Option<u64>,
    /// Files mapped into memory, which a process's resident size includes.
    pub(crate) mapped_files: u64,
}

impl Memory {
    /// What the kernel cannot drop to make room.
    pub(crate) fn need(&self) -> u64 {
        self.anon + self.shmem
    }
}

/// The number after `name` in a file of `name value` or `name: value kB` lines.
fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(name)?.strip_prefix([' ', ':'])?;
        rest.split_ascii_whitespace().next()?.parse().ok()
    })
}

/// A process chooses the size of its `environ`, `cmdline` and `maps`.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// A kernel file as text. A process's name may hold any bytes.
pub(crate) fn read(path: impl AsRef<std::path::Path>) -> Option<String> {
    let mut bytes = Vec::with_capacity(4096);
    std::fs::File::open(path).ok()?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_file_is_read_up_to_8_mib() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let is_whole = |bytes: usize| {
            std::fs::write(&file, "x".repeat(bytes - 1) + "$").unwrap();
            let text = read(&file).unwrap();
            assert_eq!(text.len(), 8 << 20);
            text.ends_with('$')
        };
        assert_eq!([8 << 20, (8 << 20) + 1].map(is_whole), [true, false]);
    }
}
