//! Opens and reads files whose names and contents a job controls.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use nix::libc::{O_NONBLOCK, O_PATH, S_IFMT, S_IFREG};
use nix::sys::stat::{FileStat, fstat, lstat};

/// What `stat` says of a file. The standard library's own asks `statx` for the time of birth too,
/// and the FUSE driver with which Apptainer mounts an image may never answer that request.
pub(crate) struct Metadata(FileStat);

impl Metadata {
    pub(crate) fn of(file: &File) -> Option<Self> {
        fstat(file).ok().map(Self)
    }

    /// Describes what is at `path`, without following a final symbolic link.
    pub(crate) fn at(path: &Path) -> Option<Self> {
        lstat(path).ok().map(Self)
    }

    pub(crate) fn is_file(&self) -> bool {
        self.0.st_mode & S_IFMT == S_IFREG
    }

    pub(crate) fn uid(&self) -> u32 {
        self.0.st_uid
    }

    pub(crate) fn dev(&self) -> u64 {
        self.0.st_dev
    }

    pub(crate) fn ino(&self) -> u64 {
        self.0.st_ino
    }

    pub(crate) fn size(&self) -> u64 {
        self.0.st_size as u64
    }

    /// A time before 1970 is given as 1970.
    pub(crate) fn modified(&self) -> Option<SystemTime> {
        let seconds = self.0.st_mtime.max(0) as u64;
        SystemTime::UNIX_EPOCH.checked_add(Duration::new(seconds, self.0.st_mtime_nsec as u32))
    }
}

/// Opens a regular file. Merely opening a FIFO or a device can block or have effects, so the type
/// is checked first, through a descriptor that pins the file without opening it.
pub(crate) fn open_regular(path: &Path) -> Option<(File, Metadata)> {
    let open = |path: &Path, flags| File::options().read(true).custom_flags(flags).open(path).ok();
    let pinned = open(path, O_PATH)?;
    let metadata = Metadata::of(&pinned).filter(Metadata::is_file)?;
    let file = open(format!("/proc/self/fd/{}", pinned.as_raw_fd()).as_ref(), O_NONBLOCK)?;
    Some((file, metadata))
}

/// The path by which the profiler reaches an absolute path of the process's mount namespace.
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
            size: metadata.size(),
            modified: (metadata.0.st_mtime, metadata.0.st_mtime_nsec),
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
