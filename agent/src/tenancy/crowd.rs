//! Finds the processes that people have started outside any job.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use jiff::Timestamp;
use procfs::process::{Stat, StatFlags};
use serde::{Deserialize, Serialize};

use crate::containment::{read, tree};

/// Below `UID_MIN` are the daemons' accounts. The range has systemd's dynamic users, and nobody.
pub(super) fn is_system(uid: u32) -> bool {
    static FIRST_PERSON: LazyLock<u32> = LazyLock::new(|| {
        let settings = read("/etc/login.defs").unwrap_or_default();
        let mut values = settings.lines().filter_map(|line| line.trim().strip_prefix("UID_MIN"));
        values.find_map(|value| value.trim().parse().ok()).unwrap_or(1000).max(1)
    });
    uid < *FIRST_PERSON || (61184..=65535).contains(&uid)
}

/// The folder has the effective uid even if the process has hidden its files, and is cheap to ask.
pub(super) fn owner(pid: i32) -> Option<u32> {
    Some(std::fs::metadata(format!("/proc/{pid}")).ok()?.uid())
}

/// Anyone can give a process such a name, so it must be our own user's too.
fn is_ours(process: &Stat, prefix: &str) -> bool {
    process.comm.starts_with(prefix) && owner(process.pid) == Some(nix::unistd::geteuid().as_raw())
}

fn is_keeper(process: &Stat) -> bool {
    is_ours(process, "anthill-keeper")
}

fn is_in_a_job(pid: i32, known: &mut HashMap<i32, bool>) -> bool {
    let (mut line, mut next) = (Vec::new(), pid);
    let is_in = loop {
        if let Some(&is_in) = known.get(&next) {
            break is_in;
        }
        known.insert(next, false);
        line.push(next);
        match tree::stat(next) {
            Some(process) if is_keeper(&process) => break true,
            Some(process) => next = process.ppid,
            None => break false,
        }
    };
    known.extend(line.into_iter().map(|pid| (pid, is_in)));
    is_in
}

/// Whether someone has started it at the machine itself. One that has gone could have been a job's.
pub(crate) fn is_a_persons(pid: i32, uid: u32) -> bool {
    let line: Vec<Stat> =
        std::iter::successors(tree::stat(pid), |process| tree::stat(process.ppid)).collect();
    let is_whole = line.last().is_some_and(|first| first.ppid == 0);
    !is_system(uid) && is_whole && !line.iter().any(is_keeper) && owner(pid) == Some(uid)
}

/// The node's processes whose users are wanted, each with its uid, without ours and our jobs'.
pub(super) fn outside_jobs(root: Option<&Path>, wants: impl Fn(u32) -> bool) -> Vec<(u32, Stat)> {
    let (pids, mut known) = (root.map_or_else(tree::everyone, tree::beneath), HashMap::new());
    let wanted = pids
        .into_iter()
        .filter_map(|pid| Some((owner(pid).filter(|&uid| wants(uid))?, tree::stat(pid)?)));
    let outside = wanted.filter(|(_, process)| {
        process.flags & StatFlags::PF_KTHREAD.bits() == 0
            && !is_ours(process, "anthill")
            && !is_in_a_job(process.ppid, &mut known)
    });
    outside.collect()
}

/// The people of one reservation.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(test, derive(Default))]
pub(crate) struct Crowd {
    pub(crate) uids: BTreeSet<u32>,
    pub(super) root: Option<PathBuf>,
    /// The clock at its start.
    pub(super) from_ms: i64,
    /// As far as we have been told.
    pub(crate) until: Timestamp,
}

impl Crowd {
    /// If root holds it, root's daemons are not its work.
    pub(super) fn has(&self, uid: u32, process: &Stat) -> bool {
        self.uids.contains(&uid) && (!is_system(uid) || tree::start_ms(process) >= self.from_ms)
    }

    pub(crate) fn processes(&self) -> Vec<Stat> {
        let all = outside_jobs(self.root.as_deref(), |uid| self.uids.contains(&uid)).into_iter();
        all.filter(|(uid, process)| self.has(*uid, process)).map(|(_, process)| process).collect()
    }
}
