//! A local cluster: separate daemon processes on this machine, and the directory that holds their
//! data.

use std::fs::{self, File, OpenOptions, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anthill_protocol::encoding::disk::{self, PathContext};
use anyhow::{Result, ensure};
use nix::unistd::{self, AccessFlags, User, geteuid};

use super::pid_lock;

pub const FIRST_COLLECTOR: &str = "collector-1";
const MAX_COLLECTORS: u32 = 9;

#[derive(Clone)]

pub struct LocalCluster {
    pub(crate) dir: PathBuf,
}

/// Returns whether a file's owner, or a socket's peer, is root or the current user.
pub fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

/// Returns whether the current user may create or use `path`. Root can write anywhere, so it must
/// also own the nearest existing directory.
fn is_usable(path: &Path) -> bool {
    let Some(existing) = path.ancestors().find(|path| path.exists()) else { return false };
    let owned = existing.metadata().is_ok_and(|dir| dir.uid() == geteuid().as_raw());
    unistd::access(existing, AccessFlags::W_OK).is_ok() && (owned || !geteuid().is_root())
}

/// Returns the default directory of the local cluster. It is named after the host, since home
/// directories are often shared.
fn state_dir() -> PathBuf {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let homes = [variable("HOME"), User::from_uid(geteuid()).ok().flatten().map(|user| user.dir)];
    let defaults = homes.into_iter().flatten().map(|home| home.join(".local/state"));
    match variable("XDG_STATE_HOME").into_iter().chain(defaults).find(|dir| is_usable(dir)) {
        Some(state) => state.join("anthill").join(unistd::gethostname().unwrap_or_default()),
        None => std::env::temp_dir().join(format!("anthill-{}", geteuid())),
    }
}

/// Creates a directory, or checks that an existing one was not planted by another user. If root
/// creates it, other users may traverse it to reach the daemons' sockets.
pub fn ensure_own_dir(dir: &Path) -> Result<()> {
    if !dir.exists() {
        let mode = if geteuid().is_root() { 0o755 } else { 0o700 };
        disk::create_dir(dir, mode)?;
        fs::set_permissions(dir, Permissions::from_mode(mode)).at(dir)?;
    }
    let link = dir.symlink_metadata().at(dir)?;
    let target = dir.metadata().at(dir)?;
    ensure!(target.is_dir(), "{} is not a directory", dir.display());
    ensure!(
        is_trusted(link.uid()) && is_trusted(target.uid()) && is_usable(dir),
        other_owner_message(dir)
    );
    // If others may write here, set the sticky bit so that they cannot replace this user's files.
    if target.uid() == geteuid().as_raw() && target.mode() & 0o022 != 0 {
        fs::set_permissions(dir, Permissions::from_mode(target.mode() | 0o1000)).at(dir)?;
    }
    Ok(())
}

fn other_owner_message(dir: &Path) -> String {
    format!("{} belongs to another user; set ANTHILL_DIR to a directory of your own", dir.display())
}

fn owner(path: &Path) -> std::io::Result<u32> {
    Ok(path.symlink_metadata()?.uid())
}

/// Returns the directory that `ANTHILL_DIR` names, if it is set.
pub(crate) fn dir_from_env() -> Result<Option<PathBuf>> {
    let named = std::env::var_os("ANTHILL_DIR").filter(|dir| !dir.is_empty());
    Ok(named.map(std::path::absolute).transpose()?)
}

impl LocalCluster {
    /// Returns the cluster in `ANTHILL_DIR`, or else the one in the user's state directory.
    pub(crate) fn find() -> Result<Self> {
        Ok(Self { dir: dir_from_env()?.unwrap_or_else(state_dir) })
    }

    /// Returns the cluster that contains a daemon's directory.
    pub fn containing(daemon_dir: &Path) -> Self {
        Self { dir: daemon_dir.parent().unwrap_or(daemon_dir).into() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub(crate) fn settings_path(&self) -> PathBuf {
        self.dir.join("cluster.toml")
    }

    /// Returns whether the cluster has ever been started.
    pub fn exists(&self) -> bool {
        self.settings_path().exists()
    }

    /// Returns false if another user started the cluster, or its directory is inaccessible.
    pub fn is_ours(&self) -> bool {
        match owner(&self.settings_path()) {
            Ok(owner) => owner == geteuid().as_raw(),
            Err(error) => error.kind() != std::io::ErrorKind::PermissionDenied,
        }
    }

    /// Returns the nodes' directories. This includes nodes left from an earlier, larger cluster,
    /// but no directory that another user has put beside them. If the directories cannot be
    /// inspected, the first is returned anyway, so that the attempt to connect to its socket
    /// reports the error.
    pub fn node_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let dirs = (1..).map(|number| (number, self.dir.join(format!("node-{number}"))));
        let clusters_owner = owner(&self.settings_path()).ok();
        let belongs = move |(number, dir): &(u32, PathBuf)| match owner(dir) {
            Ok(owner) => Some(owner) == clusters_owner,
            Err(_) => *number == 1,
        };
        dirs.take_while(belongs).map(|(_, dir)| dir)
    }

    pub fn pid_of(&self, machine: &str) -> Option<u32> {
        pid_lock::holder(&self.dir.join(machine))
    }

    /// Returns the collectors' directories. Their numbers may have gaps, since a directory may have
    /// been wiped.
    pub(crate) fn collector_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let dirs = (1..=MAX_COLLECTORS).map(|number| self.dir.join(format!("collector-{number}")));
        let clusters_owner = owner(&self.settings_path()).ok();
        dirs.filter(move |dir| owner(dir).is_ok_and(|owner| Some(owner) == clusters_owner))
    }

    pub fn has_collector(&self) -> bool {
        self.collector_dirs().any(|dir| pid_lock::holder(&dir).is_some())
    }

    /// Returns whether any of the cluster's daemons is alive.
    pub fn is_running(&self) -> bool {
        self.has_collector() || self.node_dirs().any(|dir| pid_lock::holder(&dir).is_some())
    }

    /// Creates a private directory inside the cluster's.
    pub fn subdir(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        disk::create_dir(&dir, 0o700)?;
        ensure_own_dir(&dir)?;
        Ok(dir)
    }

    pub(crate) fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.dir.join(name);
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
        Ok(options.open(&path).at(&path)?)
    }

    /// Waits for the lifecycle lock, which gives the right to start or stop the cluster. It is held
    /// while the returned file is open.
    pub fn lock_lifecycle(&self) -> Result<File> {
        ensure!(self.is_ours(), other_owner_message(&self.dir));
        ensure_own_dir(&self.dir)?;
        let lock = self.lock_file("turn.lock")?;
        lock.lock().at(&self.dir)?;
        Ok(lock)
    }
}
