//! Lists processes, and reads their CPU time, memory and I/O from `/proc`.

pub mod descriptor;
pub mod fd_cache;
pub mod tree;

use std::io::Read;
use std::time::Duration;

use nix::time::ClockId;

/// The memory that a set of processes uses, in bytes.
#[derive(Debug, Clone, Copy, Default)]
pub struct MemoryUsage {
    pub anon: u64,
    pub shmem: u64,
    /// The page cache charged to the job. Only a cgroup reports this.
    pub cache: Option<u64>,
    /// Memory-mapped files, which count toward a process's resident size.
    pub mapped_files: u64,
}

impl MemoryUsage {
    /// The memory that the kernel cannot reclaim by dropping caches.
    pub fn unreclaimable(&self) -> u64 {
        self.anon + self.shmem
    }
}

/// The number after `name` in a file of `name value` or `name: value kB` lines.
pub fn parse_field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let rest = line.strip_prefix(name)?.strip_prefix([' ', ':'])?;
        rest.split_ascii_whitespace().next()?.parse().ok()
    })
}

/// The ids on the line of a `status` file that starts with `name`, such as `Uid:` or `Groups:`.
pub fn status_ids(status: &str, name: &str) -> Vec<u32> {
    let line = status.lines().find_map(|line| line.strip_prefix(name)).unwrap_or_default();
    line.split_ascii_whitespace().filter_map(|id| id.parse().ok()).collect()
}

/// The CPU time that the calling thread has used.
pub fn thread_cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map_or(Duration::ZERO, Duration::from)
}

/// The most that is read from one kernel file. A process controls the size of its `environ`,
/// `cmdline` and `maps`.
const MAX_FILE_BYTES: u64 = 8 << 20;

/// Reads a kernel file as text. Invalid UTF-8 is replaced, since a process's name may hold any
/// bytes.
pub fn read_kernel_file(path: impl AsRef<std::path::Path>) -> Option<String> {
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
            let text = read_kernel_file(&file).unwrap();
            assert_eq!(text.len(), 8 << 20);
            text.ends_with('$')
        };
        assert_eq!([8 << 20, (8 << 20) + 1].map(is_whole), [true, false]);
    }
}
