//! Opens and reads files whose names and contents a job controls.

use std::fs::{File, Metadata};
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use nix::libc::{O_NONBLOCK, O_PATH};

/// Opens a regular file. Merely opening a FIFO or a device can block or have effects, so the type
/// is checked first, through a descriptor that pins the file without opening it.
pub(crate) fn open_regular(path: &Path) -> Option<(File, Metadata)> {
    let open = |path: &Path, flags| File::options().read(true).custom_flags(flags).open(path).ok();
    let pinned = open(path, O_PATH)?;
    let metadata = pinned.metadata().ok().filter(Metadata::is_file)?;
    let file = open(format!("/proc/self/fd/{}", pinned.as_raw_fd()).as_ref(), O_NONBLOCK)?;
    Some((file, metadata))
}

/// The path by which we reach an absolute path of the process's mount namespace.
pub(crate) fn in_root_of(pid: i32, path: &Path) -> PathBuf {
    Path::new(&format!("/proc/{pid}/root")).join(path.strip_prefix("/").unwrap_or(path))
}

/// Tells one version of a file from another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Stamp {
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) size: u64,
    modified: (i64, i64),
}

impl Stamp {
    pub(crate) fn of(metadata: &Metadata) -> Self {
        Self {
            device: metadata.dev(),
            inode: metadata.ino(),
            size: metadata.len(),
            modified: (metadata.mtime(), metadata.mtime_nsec()),
        }
    }
}

/// A file, or a process's memory.
pub(crate) trait ReadAt {
    /// Reads as much as is there, and returns its length.
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize;

    fn read_array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        let mut bytes = [0; N];
        (self.read_some(offset, &mut bytes) == N).then_some(bytes)
    }

    fn read_u32(&self, offset: u64) -> Option<u32> {
        self.read_array(offset).map(u32::from_le_bytes)
    }

    fn read_u64(&self, offset: u64) -> Option<u64> {
        self.read_array(offset).map(u64::from_le_bytes)
    }

    fn read_up_to(&self, offset: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        let length = self.read_some(offset, &mut bytes);
        bytes.truncate(length);
        bytes
    }

    /// Reads the whole range, unless it is longer than `limit`.
    fn read_range(&self, range: &Range<u64>, limit: u64) -> Option<Vec<u8>> {
        let length = Some(length(range)).filter(|&length| length <= limit)?;
        Some(self.read_up_to(range.start, length)).filter(|bytes| bytes.len() as u64 == length)
    }
}

impl ReadAt for File {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize {
        self.read_at(buffer, offset).unwrap_or(0)
    }
}

impl ReadAt for [u8] {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let rest = self.get(offset as usize..).unwrap_or_default();
        let length = rest.len().min(buffer.len());
        buffer[..length].copy_from_slice(&rest[..length]);
        length
    }
}

pub(crate) fn span(start: u64, length: u64) -> Range<u64> {
    start..start.saturating_add(length)
}

pub(crate) fn length(range: &Range<u64>) -> u64 {
    range.end.saturating_sub(range.start)
}

/// The bytes before the first NUL.
pub(crate) fn c_string(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// Finds the item whose range holds `address`, among items sorted by the starts of their ranges.
pub(crate) fn containing<T>(
    items: &[T],
    address: u64,
    range: impl Fn(&T) -> &Range<u64>,
) -> Option<usize> {
    let index = items.partition_point(|item| range(item).start <= address).checked_sub(1)?;
    range(&items[index]).contains(&address).then_some(index)
}
