//! Checks that an admin's file is safe for a daemon to trust, and finds the user to run a program
//! as.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anthill_protocol::encoding::disk::{FileError, PathContext};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, User, access, geteuid};

#[derive(Debug, thiserror::Error)]
pub enum PermissionError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("{0} must be owned by root or the daemon's user, and writable by nobody else")]
    WritableByOthers(PathBuf),
    #[error("{0} must be a path that begins with /")]
    RelativePath(PathBuf),
    #[error("{0} cannot be run")]
    NotExecutable(PathBuf),
    #[error("cannot look up {0}: {1}")]
    UserLookup(String, Errno),
    #[error("there is no user {0}")]
    NoSuchUser(String),
    #[error("only root can act as {0}")]
    NotRoot(String),
}

/// Checks that only root or the daemon's user can change `path` or any directory above it. Anyone
/// else who could change them could run code as the daemon.
pub fn check_owners(path: &Path) -> Result<(), PermissionError> {
    // This call fails on a loop of symlinks.
    path.metadata().at(path)?;
    // Group write permission is accepted unless the daemon is root, since most systems give each
    // ordinary user their own group.
    let shared = if geteuid().is_root() { 0o022 } else { 0o002 };
    for part in path.ancestors().filter(|part| !part.as_os_str().is_empty()) {
        let found = part.symlink_metadata().at(part)?;
        if let Ok(target) = part.read_link() {
            check_owners(&part.parent().unwrap_or(part).join(target))?;
        }
        let is_sticky = found.is_dir() && found.mode() & 0o1000 != 0;
        let is_ours = [0, geteuid().as_raw()].contains(&found.uid());
        if !(is_ours && (found.mode() & shared == 0 || is_sticky || found.is_symlink())) {
            return Err(PermissionError::WritableByOthers(part.into()));
        }
    }
    Ok(())
}

/// Checks that the program is safe to run with the daemon's own privileges.
pub fn check_program(path: &Path) -> Result<(), PermissionError> {
    if !path.is_absolute() {
        return Err(PermissionError::RelativePath(path.into()));
    }
    check_owners(path)?;
    let can_run = path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    if can_run { Ok(()) } else { Err(PermissionError::NotExecutable(path.into())) }
}

/// The user to run as, or `None` if that is the current user. Root's default is `nobody`.
pub(crate) fn user_to_run_as(name: Option<&str>) -> Result<Option<User>, PermissionError> {
    let Some(name) = name.or(geteuid().is_root().then_some("nobody")) else { return Ok(None) };
    match User::from_name(name).map_err(|error| PermissionError::UserLookup(name.into(), error))? {
        None => Err(PermissionError::NoSuchUser(name.into())),
        Some(user) if user.uid == geteuid() => Ok(None),
        Some(_) if !geteuid().is_root() => Err(PermissionError::NotRoot(name.into())),
        user => Ok(user),
    }
}
