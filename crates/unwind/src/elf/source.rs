//! Where a module's bytes come from: its file, or a copy of parts of a process's memory.

use std::fs::File;
use std::path::{Path, PathBuf};

use nix::sys::statfs::{FUSE_SUPER_MAGIC, NFS_SUPER_MAGIC, fstatfs};
use nix::unistd::geteuid;

use crate::files::{Metadata, ReadAt, Stamp, in_root_of};

pub(super) enum Source {
    File(FileSource),
    /// Parts copied from a process's memory, each with its offset in the file.
    Copy(Vec<(u64, Vec<u8>)>),
}

/// A file that may be closed, and opened again. It is read rather than mapped, since a mapping
/// raises `SIGBUS` once the job truncates the file.
pub(super) struct FileSource {
    pub(super) file: Option<File>,
    pub(super) path: FilePath,
    pub(super) stamp: Stamp,
    /// Whether the file is on NFS or FUSE, and so must not stay open. There, deleting an open file
    /// leaves a hidden file, which would keep the job from removing its own build directory.
    pub(super) must_close_soon: bool,
}

impl FileSource {
    pub(super) fn new(file: File, metadata: &Metadata, path: FilePath) -> Self {
        let must_close_soon = metadata.uid() == geteuid().as_raw()
            && fstatfs(&file).is_ok_and(|it| {
                [NFS_SUPER_MAGIC, FUSE_SUPER_MAGIC].contains(&it.filesystem_type())
            });
        Self { file: Some(file), path, stamp: Stamp::of(metadata), must_close_soon }
    }
}

/// A file's path as a process sees it.
#[derive(Clone)]
pub(crate) struct FilePath {
    pub(crate) path: PathBuf,
    pub(crate) is_executable: bool,
}

impl FilePath {
    pub(crate) fn library(path: impl AsRef<Path>) -> Self {
        Self { path: path.as_ref().into(), is_executable: false }
    }

    /// The paths at which the file may be found. The last is in this process's own mount namespace.
    pub(crate) fn candidates(&self, pid: i32) -> impl Iterator<Item = PathBuf> + use<> {
        let executable = self.is_executable.then(|| format!("/proc/{pid}/exe").into());
        executable.into_iter().chain([in_root_of(pid, &self.path), self.path.clone()])
    }
}

impl ReadAt for Source {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize {
        match self {
            Self::File(source) => source.file.as_ref().map_or(0, |it| it.read_some(offset, buffer)),
            Self::Copy(parts) => parts
                .iter()
                .filter_map(|(start, bytes)| bytes.get(offset.checked_sub(*start)? as usize..))
                .max_by_key(|rest| rest.len())
                .map_or(0, |rest| rest.read_some(0, buffer)),
        }
    }
}
