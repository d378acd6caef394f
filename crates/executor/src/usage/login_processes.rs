//! Finds the processes that users have started outside any job.

use std::collections::{BTreeSet, HashMap};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anthill_profiler::process::{read_kernel_file, status_ids, tree};
use jiff::Timestamp;
use procfs::process::{Stat, StatFlags};
use serde::{Deserialize, Serialize};

/// The id of a group that no account belongs to, which marks a profiler process. That process runs
/// as the job's user but outside the job, so would otherwise look like a login process. Only root
/// can give the group, so a user's own process cannot pass for a profiler.
pub(crate) const PROFILER_GID: u32 = 0x7fff_fffd;

/// Whether `uid` is a system account: below `UID_MIN`, or in the range that holds systemd's dynamic
/// users and `nobody`.
pub fn is_system_uid(uid: u32) -> bool {
    static FIRST_USER_UID: LazyLock<u32> = LazyLock::new(|| {
        let settings = read_kernel_file("/etc/login.defs").unwrap_or_default();
        let mut values =
            settings.lines().filter_map(|ancestry| ancestry.trim().strip_prefix("UID_MIN"));
        values.find_map(|value| value.trim().parse().ok()).unwrap_or(1000).max(1)
    });
    uid < *FIRST_USER_UID || (61184..=65535).contains(&uid)
}

/// A process's effective uid, from the owner of its `/proc` directory. This is cheap, and works
/// even if the process has hidden its files.
pub fn effective_uid(pid: i32) -> Option<u32> {
    Some(std::fs::metadata(format!("/proc/{pid}")).ok()?.uid())
}

/// Whether a process's name starts with `prefix` and it runs as this process's user. The name alone
/// is not enough, since any process can take it.
fn is_ours(process: &Stat, prefix: &str) -> bool {
    process.comm.starts_with(prefix)
        && effective_uid(process.pid) == Some(nix::unistd::geteuid().as_raw())
}

fn is_supervisor(process: &Stat) -> bool {
    is_ours(process, "anthill-keeper")
}

fn is_profiler(process: &Stat) -> bool {
    let status = || read_kernel_file(format!("/proc/{}/status", process.pid)).unwrap_or_default();
    process.comm == "anthill-profile" && status_ids(&status(), "Groups:").contains(&PROFILER_GID)
}

fn is_in_a_job(pid: i32, known: &mut HashMap<i32, bool>) -> bool {
    let mut ancestry = Vec::new();
    let mut next = pid;
    let is_in = loop {
        if let Some(&is_in) = known.get(&next) {
            break is_in;
        }
        known.insert(next, false);
        ancestry.push(next);
        match tree::stat(next) {
            Some(process) if is_supervisor(&process) => break true,
            Some(process) => next = process.ppid,
            None => break false,
        }
    };
    known.extend(ancestry.into_iter().map(|pid| (pid, is_in)));
    is_in
}

/// Whether `uid` started this process at the machine itself, outside any job. Returns false if an
/// ancestor has exited during the check, since it could have been a job's.
pub fn is_login_process(pid: i32, uid: u32) -> bool {
    let ancestry: Vec<Stat> =
        std::iter::successors(tree::stat(pid), |process| tree::stat(process.ppid)).collect();
    let is_whole = ancestry.last().is_some_and(|first| first.ppid == 0);
    !is_system_uid(uid)
        && is_whole
        && !ancestry.iter().any(is_supervisor)
        && effective_uid(pid) == Some(uid)
}

/// Lists the node's processes whose uids are wanted, each with its uid, excluding Anthill's own and
/// its jobs'.
pub fn processes_outside_jobs(
    root: Option<&Path>,
    wants: impl Fn(u32) -> bool,
) -> Vec<(u32, Stat)> {
    let pids = root.map_or_else(tree::all_pids, tree::pids_in_cgroup);
    let mut known = HashMap::new();
    let wanted = pids
        .into_iter()
        .filter_map(|pid| Some((effective_uid(pid).filter(|&uid| wants(uid))?, tree::stat(pid)?)));
    let outside = wanted.filter(|(_, process)| {
        process.flags & StatFlags::PF_KTHREAD.bits() == 0
            && !is_ours(process, "anthill")
            && !is_profiler(process)
            && !is_in_a_job(process.ppid, &mut known)
    });
    outside.collect()
}

/// Selects the login processes of one reservation's users.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LoginProcesses {
    pub uids: BTreeSet<u32>,
    pub root: Option<PathBuf>,
    /// The reservation's start on the boot-time clock.
    pub from_ms: i64,
    /// The reservation's end, as last reported by a collector.
    pub until: Timestamp,
}

impl LoginProcesses {
    /// Whether the process counts toward the reservation. For a system user such as root, only
    /// processes started since it began count, which excludes daemons.
    pub fn contains(&self, uid: u32, process: &Stat) -> bool {
        self.uids.contains(&uid) && (!is_system_uid(uid) || tree::start_ms(process) >= self.from_ms)
    }

    pub(crate) fn processes(&self) -> Vec<Stat> {
        let all = processes_outside_jobs(self.root.as_deref(), |uid| self.uids.contains(&uid))
            .into_iter();
        all.filter(|(uid, process)| self.contains(*uid, process))
            .map(|(_, process)| process)
            .collect()
    }
}
