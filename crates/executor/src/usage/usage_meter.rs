//! Counts the CPU time and I/O of processes that Anthill did not start, and so cannot reap.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use anthill_profiler::process::{MemoryUsage, tree};
use anthill_protocol::Name;
use jiff::Timestamp;
use procfs::process::Stat;
use serde::{Deserialize, Serialize};

use super::login_processes::LoginProcesses;
use super::slurm_cgroups::SlurmCgroups;
use crate::containment::Cgroup;

/// CPU microseconds, and bytes read and written.
type Counts = [u64; 3];

/// The processes that a watcher measures.
#[derive(Clone, Serialize, Deserialize)]
pub enum ProcessSet {
    #[serde(rename = "Slurms")]
    SlurmJob(SlurmCgroups),
    #[serde(rename = "People")]
    Logins(LoginProcesses),
}

struct SeenProcess {
    started: u64,
    parent: i32,
    counts: Counts,
}

pub struct UsageMeter {
    pub(crate) process_set: ProcessSet,
    /// The boot-time clock reading from which usage counts. Set only for a reservation, and only
    /// until the first scan.
    start_ms: Option<i64>,
    /// What the users' processes had used before the reservation began.
    baseline: Counts,
    seen: HashMap<i32, SeenProcess>,
    /// The usage of processes that exited without being reaped by another process in the set.
    departed: Counts,
    /// The latest cgroup's inode and CPU time, and the CPU time of earlier ones. In v1, a node that
    /// does not run the script gets a new cgroup for each step.
    cgroup_cpu: Option<(u64, u64, u64)>,
}

fn plus(a: Counts, b: Counts) -> Counts {
    [a[0] + b[0], a[1] + b[1], a[2] + b[2]]
}

impl ProcessSet {
    pub fn slurm_cgroups(&self) -> Option<&SlurmCgroups> {
        match self {
            Self::SlurmJob(slurm_cgroups) => Some(slurm_cgroups),
            Self::Logins(_) => None,
        }
    }

    pub(crate) fn counters(&self) -> Option<&Cgroup> {
        self.slurm_cgroups().map(|slurm_cgroups| &slurm_cgroups.counters)
    }

    /// Lists the processes, with parents before their children.
    pub fn processes(&self) -> Vec<Stat> {
        let mut all = match self {
            Self::SlurmJob(SlurmCgroups { members, .. }) => {
                let is_slurmstepd =
                    |one: &Stat| one.comm == "slurmstepd" && tree::real_uid(one.pid) == Some(0);
                let all = tree::pids_in_cgroup(members).into_iter().filter_map(tree::stat);
                all.filter(|one| !is_slurmstepd(one)).collect()
            }
            Self::Logins(logins) => logins.processes(),
        };
        all.sort_by_key(|one| (one.starttime, one.pid));
        all.dedup_by_key(|one| one.pid);
        all
    }
}

impl UsageMeter {
    pub(crate) fn new(WatchSpec { process_set, start_ms, .. }: &WatchSpec) -> Self {
        let start_ms = process_set.slurm_cgroups().is_none().then_some(*start_ms);
        let (seen, departed, baseline, cgroup_cpu) = Default::default();
        Self { process_set: process_set.clone(), start_ms, baseline, seen, departed, cgroup_cpu }
    }

    /// Reads the counters of every process in the set, and returns the processes.
    pub(crate) fn scan(&mut self) -> Vec<Stat> {
        let processes = self.process_set.processes();
        let now = processes.iter().map(|process| {
            let before = self.seen.get(&process.pid).filter(|it| it.started == process.starttime);
            let known = before.map(|before| [before.counts[1], before.counts[2]]);
            let [read, written] = tree::io_bytes_of(process.pid).or(known).unwrap_or_default();
            let counts = [tree::cpu_usec_of(std::slice::from_ref(process)), read, written];
            (process.pid, SeenProcess { started: process.starttime, parent: process.ppid, counts })
        });
        let now = now.collect();
        let before = std::mem::replace(&mut self.seen, now);
        if let Some(start_ms) = self.start_ms.take() {
            let older = processes.iter().filter(|process| tree::start_ms(process) < start_ms);
            self.baseline = older.map(|process| self.seen[&process.pid].counts).fold([0; 3], plus);
        }
        let lives =
            |pid: i32| self.seen.get(&pid).is_some_and(|it| it.started == before[&pid].started);
        for (&pid, gone) in &before {
            let ancestry = std::iter::successors(Some(pid), |pid| {
                Some(before[pid].parent).filter(|parent| before.contains_key(parent))
            });
            // Keep the exited process's usage only if it has no live ancestor in the set. Such an
            // ancestor's counters already include the children that it has reaped.
            if !ancestry.take(before.len()).any(lives) {
                self.departed = plus(self.departed, gone.counts);
            }
        }
        processes
    }

    fn counts(&self) -> Counts {
        let all = self.seen.values().map(|one| one.counts).fold(self.departed, plus);
        [0, 1, 2].map(|n| all[n].saturating_sub(self.baseline[n]))
    }

    /// The current CPU time from the cgroup or, if Slurm's cgroups do not count it, the total as of
    /// the last scan.
    pub(crate) fn cpu_usec(&mut self) -> u64 {
        if let Some(SlurmCgroups { members, counters }) = self.process_set.slurm_cgroups()
            && let (Ok(inode), Some(usec)) =
                (members.metadata().map(|it| it.ino()), counters.cpu_usec())
        {
            let (known, last, baseline) = self.cgroup_cpu.unwrap_or((inode, 0, 0));
            self.cgroup_cpu =
                Some((inode, usec, if known == inode { baseline } else { baseline + last }));
        }
        self.cgroup_cpu.map_or(self.counts()[0], |(_, last, baseline)| baseline + last)
    }

    pub(crate) fn io_bytes(&self) -> [u64; 2] {
        let [_, read, written] = self.counts();
        [read, written]
    }

    pub(crate) fn memory(&self, processes: &[Stat]) -> MemoryUsage {
        self.process_set
            .counters()
            .and_then(Cgroup::memory)
            .unwrap_or_else(|| tree::memory(processes))
    }
}

/// What a watcher is to measure.
#[derive(Clone, Serialize, Deserialize)]
pub struct WatchSpec {
    #[serde(rename = "quarry")]
    pub process_set: ProcessSet,
    /// The start by the wall clock; `start_ms` is the same on the boot-time clock. For a Slurm job,
    /// this is the start of its oldest process.
    pub started_at: Timestamp,
    pub start_ms: i64,
    /// `None` only in the spec of a watcher that an earlier release started.
    pub node: Option<Name>,
    #[serde(rename = "shelter")]
    pub supervisor_cgroups: Vec<PathBuf>,
}
