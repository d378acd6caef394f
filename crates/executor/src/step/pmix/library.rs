//! Chooses the libpmix that a server loads.

use std::ffi::{CString, OsStr};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use procfs::process::{MMapPath, Process, all_processes};

use super::NAMESPACE_VARIABLE;
use crate::os::libpmix::{Library, PmixError};

/// Loads the libpmix that the step's ranks have loaded, or else the system's. An Open MPI from
/// conda or Spack brings its own, which works on a node that has no other, and cannot differ from
/// the ranks' in version.
pub(super) fn load(namespace: &str) -> Result<Library, PmixError> {
    let file = ranks_library(namespace).map(|path| CString::new(path.into_os_string().into_vec()));
    let own = file.and_then(|file| Library::load(&file.ok()?, namespace).ok());
    own.map_or_else(|| Library::load(c"libpmix.so.2", namespace), Ok)
}

fn ranks_library(namespace: &str) -> Option<PathBuf> {
    let uid = nix::unistd::geteuid().as_raw();
    let is_rank = |process: &Process| {
        process.uid().is_ok_and(|owner| owner == uid)
            && process.environ().is_ok_and(|variables| {
                variables.get(OsStr::new(NAMESPACE_VARIABLE)).is_some_and(|name| name == namespace)
            })
    };
    all_processes().ok()?.flatten().filter(is_rank).find_map(|rank| {
        rank.maps().ok()?.into_iter().find_map(|mapping| match mapping.pathname {
            MMapPath::Path(path) if is_libpmix(&path) && is_same_here(&rank, &path) => Some(path),
            _ => None,
        })
    })
}

fn is_libpmix(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"libpmix"))
}

/// Whether a path means the same file to this process as to the rank, which may be in a container.
fn is_same_here(rank: &Process, path: &Path) -> bool {
    // `Path::metadata` also asks for the time of birth, which Apptainer's FUSE driver may never give.
    let identity =
        |path: &Path| nix::sys::stat::stat(path).ok().map(|file| (file.st_dev, file.st_ino));
    let theirs = format!("/proc/{}/root{}", rank.pid, path.display());
    identity(path).is_some_and(|ours| Some(ours) == identity(Path::new(&theirs)))
}
