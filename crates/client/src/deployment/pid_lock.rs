//! A lock that tells which process is running in a daemon's directory. The kernel reports the
//! lock's holder, so there is no stale pid file to mistake for another process.

use std::fs::{File, OpenOptions};
use std::path::Path;

use anthill_protocol::encoding::disk::PathContext;
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use procfs::process::{Process, Stat};

const LOCK_FILE: &str = "lock";
const WHOLE_FILE: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };

/// Takes the lock on `dir`, which is held while the returned file is open.
pub fn hold(dir: &Path) -> Result<File> {
    let path = dir.join(LOCK_FILE);
    let file = OpenOptions::new().append(true).create(true).open(&path).at(&path)?;
    let locked = fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE));
    locked.with_context(|| format!("another process is using {}", dir.display()))?;
    Ok(file)
}

/// Returns the pid of the process that holds the lock on `dir`.
pub(crate) fn holder(dir: &Path) -> Option<u32> {
    let mut lock = WHOLE_FILE;
    fcntl(File::open(dir.join(LOCK_FILE)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    u32::try_from(lock.l_pid)
        .ok()
        .filter(|&pid| pid > 0 && lock.l_type != libc::F_UNLCK as libc::c_short)
}

/// A daemon's process, identified so that its exit can be awaited. The lock alone is not enough,
/// since it is released before the daemon's ports are.
pub(crate) struct LockHolder {
    pid: i32,
    started_at: u64,
}

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

impl LockHolder {
    pub(crate) fn of(dir: &Path) -> Option<Self> {
        let pid = holder(dir)? as i32;
        Some(Self { pid, started_at: stat(pid)?.starttime })
    }

    /// Returns whether the process is gone. A zombie counts only once it has no other threads,
    /// since the last one may still be closing files.
    pub(crate) fn has_exited(&self) -> bool {
        stat(self.pid).is_none_or(|now| {
            now.starttime != self.started_at || (now.state == 'Z' && now.num_threads <= 1)
        })
    }
}
