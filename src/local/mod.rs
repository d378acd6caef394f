//! A local cluster: real, separate processes on this machine, and the folder that holds them.

mod lease;

mod processes;
mod settings;

use std::fs::{self, File, OpenOptions, Permissions};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anthill_protocol::disk::{self, At};
use anyhow::{Result, ensure};
use nix::unistd::{self, AccessFlags, User, geteuid};

pub(crate) use lease::{Lease, janitor};
pub(crate) use processes::as_agent;
pub(crate) use settings::Settings;

use crate::daemon::pid_lock;

pub(crate) const FIRST_COLLECTOR: &str = "collector-1";
const MAX_COLLECTORS: u32 = 9;

#[derive(Clone)]

pub(crate) struct LocalCluster {
    dir: PathBuf,
}

/// Whether a file's owner, or a socket's peer, is root or ourselves.
pub(crate) fn is_trusted(uid: u32) -> bool {
    uid == 0 || uid == geteuid().as_raw()
}

/// Whether we could make `path` ours. Root can write anywhere, but should not, so it must own it.
fn is_within_our_reach(path: &Path) -> bool {
    let Some(existing) = path.ancestors().find(|path| path.exists()) else { return false };
    let owned = existing.metadata().is_ok_and(|dir| dir.uid() == geteuid().as_raw());
    unistd::access(existing, AccessFlags::W_OK).is_ok() && (owned || !geteuid().is_root())
}

/// Named for the host, since homes are often shared.
fn state_dir() -> PathBuf {
    let variable =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let homes = [variable("HOME"), User::from_uid(geteuid()).ok().flatten().map(|user| user.dir)];
    let defaults = homes.into_iter().flatten().map(|home| home.join(".local/state"));
    match variable("XDG_STATE_HOME")
        .into_iter()
        .chain(defaults)
        .find(|dir| is_within_our_reach(dir))
    {
        Some(state) => state.join("anthill").join(unistd::gethostname().unwrap_or_default()),
        None => std::env::temp_dir().join(format!("anthill-{}", geteuid())),
    }
}

/// Creates a folder that nobody else could have planted. With root, other users may pass through
/// to the daemons' sockets.
pub(crate) fn own_dir(dir: &Path) -> Result<()> {
    if !dir.exists() {
        let mode = if geteuid().is_root() { 0o755 } else { 0o700 };
        disk::create_dir(dir, mode)?;
        fs::set_permissions(dir, Permissions::from_mode(mode)).at(dir)?;
    }
    let (link, folder) = (dir.symlink_metadata().at(dir)?, dir.metadata().at(dir)?);
    ensure!(folder.is_dir(), "{} is not a folder", dir.display());
    ensure!(
        is_trusted(link.uid()) && is_trusted(folder.uid()) && is_within_our_reach(dir),
        someone_elses(dir)
    );
    // Where others may write, the sticky bit keeps them from replacing our files.
    if folder.uid() == geteuid().as_raw() && folder.mode() & 0o022 != 0 {
        fs::set_permissions(dir, Permissions::from_mode(folder.mode() | 0o1000)).at(dir)?;
    }
    Ok(())
}

fn someone_elses(dir: &Path) -> String {
    format!("{} belongs to another user; set ANTHILL_DIR to a folder of your own", dir.display())
}

fn owner(path: &Path) -> std::io::Result<u32> {
    Ok(path.symlink_metadata()?.uid())
}

/// What `ANTHILL_DIR` names.
pub(crate) fn named_dir() -> Result<Option<PathBuf>> {
    let named = std::env::var_os("ANTHILL_DIR").filter(|dir| !dir.is_empty());
    Ok(named.map(std::path::absolute).transpose()?)
}

impl LocalCluster {
    /// The one in `ANTHILL_DIR`, or else in the user's state directory.
    pub(crate) fn find() -> Result<Self> {
        Ok(Self { dir: named_dir()?.unwrap_or_else(state_dir) })
    }

    /// The one that a daemon's folder is in.
    pub(crate) fn around(daemon_dir: &Path) -> Self {
        Self { dir: daemon_dir.parent().unwrap_or(daemon_dir).into() }
    }

    pub(crate) fn dir(&self) -> &Path {
        &self.dir
    }

    fn settings_path(&self) -> PathBuf {
        self.dir.join("cluster.toml")
    }

    /// Whether it has ever been started.
    pub(crate) fn exists(&self) -> bool {
        self.settings_path().exists()
    }

    /// False if someone else has started it, or keeps us out.
    pub(crate) fn is_ours(&self) -> bool {
        match owner(&self.settings_path()) {
            Ok(owner) => owner == geteuid().as_raw(),
            Err(error) => error.kind() != std::io::ErrorKind::PermissionDenied,
        }
    }

    /// Includes nodes that an earlier, larger cluster had, but no folder that someone else has
    /// put beside them. If we may not look, the first counts, so that connecting to it can say so.
    pub(crate) fn node_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let dirs = (1..).map(|number| (number, self.dir.join(format!("node-{number}"))));
        let clusters_owner = owner(&self.settings_path()).ok();
        let belongs = move |(number, dir): &(u32, PathBuf)| match owner(dir) {
            Ok(owner) => Some(owner) == clusters_owner,
            Err(_) => *number == 1,
        };
        dirs.take_while(belongs).map(|(_, dir)| dir)
    }

    pub(crate) fn pid_of(&self, machine: &str) -> Option<u32> {
        pid_lock::holder(&self.dir.join(machine))
    }

    /// One may have been wiped, and those after it not.
    pub(crate) fn collector_dirs(&self) -> impl Iterator<Item = PathBuf> {
        let dirs = (1..=MAX_COLLECTORS).map(|number| self.dir.join(format!("collector-{number}")));
        let clusters_owner = owner(&self.settings_path()).ok();
        dirs.filter(move |dir| owner(dir).is_ok_and(|owner| Some(owner) == clusters_owner))
    }

    pub(crate) fn has_collector(&self) -> bool {
        self.collector_dirs().any(|dir| pid_lock::holder(&dir).is_some())
    }

    /// Whether any of its daemons is alive.
    pub(crate) fn is_running(&self) -> bool {
        self.has_collector() || self.node_dirs().any(|dir| pid_lock::holder(&dir).is_some())
    }

    /// A private folder inside the cluster's.
    pub(crate) fn subfolder(&self, name: &str) -> Result<PathBuf> {
        let dir = self.dir.join(name);
        disk::create_dir(&dir, 0o700)?;
        own_dir(&dir)?;
        Ok(dir)
    }

    fn lock_file(&self, name: &str) -> Result<File> {
        let path = self.dir.join(name);
        let mut options = OpenOptions::new();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(nix::libc::O_NOFOLLOW);
        Ok(options.open(&path).at(&path)?)
    }

    /// Waits for our turn to start or stop the cluster, which lasts while the file is open.
    pub(crate) fn take_turn(&self) -> Result<File> {
        ensure!(self.is_ours(), someone_elses(&self.dir));
        own_dir(&self.dir)?;
        let turn = self.lock_file("turn.lock")?;
        turn.lock().at(&self.dir)?;
        Ok(turn)
    }
}
