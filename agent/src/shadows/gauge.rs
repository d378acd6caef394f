//! Counts what some processes have used, though we reap none of them.

use std::collections::HashMap;
use std::os::unix::fs::MetadataExt;

use procfs::process::Stat;
use serde::{Deserialize, Serialize};

use super::Vigil;
use crate::containment::{Cgroup, Memory, tree};
use crate::slurm::Quarters;
use crate::tenancy::Crowd;

/// CPU microseconds, and bytes read and written.
type Counts = [u64; 3];

/// Whose processes a shadow follows.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Quarry {
    Slurms(Quarters),
    People(Crowd),
}

struct Seen {
    started: u64,
    parent: i32,
    counts: Counts,
}

pub(crate) struct Gauge {
    pub(crate) quarry: Quarry,
    /// Until the first scan, the clock from which use counts.
    start_ms: Option<i64>,
    /// What people's processes had used before that.
    earlier: Counts,
    seen: HashMap<i32, Seen>,
    /// Of the processes that have gone without being reaped by another of the job's.
    departed: Counts,
    /// On a node without the script, v1 has a new cgroup for each step. This is the latest one's
    /// inode and CPU time, and the CPU time of those before it.
    counted: Option<(u64, u64, u64)>,
}

fn plus(a: Counts, b: Counts) -> Counts {
    [a[0] + b[0], a[1] + b[1], a[2] + b[2]]
}

impl Quarry {
    pub(crate) fn quarters(&self) -> Option<&Quarters> {
        match self {
            Self::Slurms(quarters) => Some(quarters),
            Self::People(_) => None,
        }
    }

    pub(crate) fn counters(&self) -> Option<&Cgroup> {
        self.quarters().map(|quarters| &quarters.counters)
    }

    /// With parents before their children.
    pub(crate) fn processes(&self) -> Vec<Stat> {
        let mut all = match self {
            Self::Slurms(Quarters { members, .. }) => {
                let is_slurms =
                    |one: &Stat| one.comm == "slurmstepd" && tree::real_uid(one.pid) == Some(0);
                let all = tree::beneath(members).into_iter().filter_map(tree::stat);
                all.filter(|one| !is_slurms(one)).collect()
            }
            Self::People(crowd) => crowd.processes(),
        };
        all.sort_by_key(|one| (one.starttime, one.pid));
        all.dedup_by_key(|one| one.pid);
        all
    }
}

impl Gauge {
    pub(crate) fn new(Vigil { quarry, start_ms, .. }: &Vigil) -> Self {
        let start_ms = quarry.quarters().is_none().then_some(*start_ms);
        let (seen, departed, earlier, counted) = Default::default();
        Self { quarry: quarry.clone(), start_ms, earlier, seen, departed, counted }
    }

    /// Looks at every process, and returns them.
    pub(crate) fn scan(&mut self) -> Vec<Stat> {
        let processes = self.quarry.processes();
        let now = processes.iter().map(|process| {
            let before = self.seen.get(&process.pid).filter(|it| it.started == process.starttime);
            let known = before.map(|before| [before.counts[1], before.counts[2]]);
            let [read, written] = tree::io_bytes_of(process.pid).or(known).unwrap_or_default();
            let counts = [tree::cpu_usec_of(std::slice::from_ref(process)), read, written];
            (process.pid, Seen { started: process.starttime, parent: process.ppid, counts })
        });
        let now = now.collect();
        let before = std::mem::replace(&mut self.seen, now);
        if let Some(start_ms) = self.start_ms.take() {
            let older = processes.iter().filter(|process| tree::start_ms(process) < start_ms);
            self.earlier = older.map(|process| self.seen[&process.pid].counts).fold([0; 3], plus);
        }
        let lives =
            |pid: i32| self.seen.get(&pid).is_some_and(|it| it.started == before[&pid].started);
        for (&pid, gone) in &before {
            let line = std::iter::successors(Some(pid), |pid| {
                Some(before[pid].parent).filter(|parent| before.contains_key(parent))
            });
            // A parent's counters take in those of the children that it reaps.
            if !line.take(before.len()).any(lives) {
                self.departed = plus(self.departed, gone.counts);
            }
        }
        processes
    }

    fn counts(&self) -> Counts {
        let all = self.seen.values().map(|one| one.counts).fold(self.departed, plus);
        [0, 1, 2].map(|n| all[n].saturating_sub(self.earlier[n]))
    }

    /// By the kernel's count now, or where Slurm asks it for none, as of the last scan.
    pub(crate) fn cpu_usec(&mut self) -> u64 {
        if let Some(Quarters { members, counters }) = self.quarry.quarters()
            && let (Ok(inode), Some(usec)) =
                (members.metadata().map(|it| it.ino()), counters.cpu_usec())
        {
            let (known, last, earlier) = self.counted.unwrap_or((inode, 0, 0));
            self.counted =
                Some((inode, usec, if known == inode { earlier } else { earlier + last }));
        }
        self.counted.map_or(self.counts()[0], |(_, last, earlier)| earlier + last)
    }

    pub(crate) fn io_bytes(&self) -> [u64; 2] {
        let [_, read, written] = self.counts();
        [read, written]
    }

    pub(crate) fn memory(&self, processes: &[Stat]) -> Memory {
        self.quarry.counters().and_then(Cgroup::memory).unwrap_or_else(|| tree::memory(processes))
    }
}
