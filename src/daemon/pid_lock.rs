//! Which process runs in a daemon's folder. The kernel answers, from the lock that the daemon
//! holds, so there is no stale pid to mistake for another process.

use std::fs::{File, OpenOptions};
use std::path::Path;

use anthill_protocol::disk::At;
use anyhow::{Context, Result};
use nix::fcntl::{FcntlArg, fcntl};
use nix::libc;
use procfs::process::{Process, Stat};

const FILE: &str = "lock";
const WHOLE_FILE: libc::flock =
    libc::flock { l_type: libc::F_WRLCK as _, l_whence: 0, l_start: 0, l_len: 0, l_pid: 0 };

pub(crate) fn hold(dir: &Path) -> Result<File> {
    let path = dir.join(FILE);
    let file = OpenOptions::new().append(true).create(true).open(&path).at(&path)?;
    let locked = fcntl(&file, FcntlArg::F_SETLK(&WHOLE_FILE));
    locked.with_context(|| format!("another process is using {}", dir.display()))?;
    Ok(file)
}

pub(crate) fn holder(dir: &Path) -> Option<u32> {
    let mut lock = WHOLE_FILE;
    fcntl(File::open(dir.join(FILE)).ok()?, FcntlArg::F_GETLK(&mut lock)).ok()?;
    u32::try_from(lock.l_pid)
        .ok()
        .filter(|&pid| pid > 0 && lock.l_type != libc::F_UNLCK as libc::c_short)
}

/// A daemon, followed to its exit. Its lock is released sooner than its ports are.
pub(crate) struct Holder {
    pid: i32,
    started_at: u64,
}

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).ok()?.stat().ok()
}

impl Holder {
    pub(crate) fn of(dir: &Path) -> Option<Self> {
        let pid = holder(dir)? as i32;
        Some(Self { pid, started_at: stat(pid)?.starttime })
    }

    /// The first thread can be a zombie while the last still closes the files.
    pub(crate) fn has_exited(&self) -> bool {
        stat(self.pid).is_none_or(|now| {
            now.starttime != self.started_at || (now.state == 'Z' && now.num_threads <= 1)
        })
    }
}
