//! Counts what one of Slurm's jobs has used, though we reap none of its processes.

use std::collections::HashMap;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use procfs::process::Stat;

use super::Quarters;
use crate::containment::{Memory, read, tree};

/// CPU microseconds, and bytes read and written.
type Counts = [u64; 3];

/// Slurm's steps and tasks go four deep, and a job may make more of its own.
const MAX_DEPTH: u32 = 8;

struct Seen {
    started: u64,
    parent: i32,
    counts: Counts,
}

pub(crate) struct Gauge {
    pub(crate) quarters: Quarters,
    seen: HashMap<i32, Seen>,
    /// Of the processes that have gone without being reaped by another of the job's.
    departed: Counts,
    /// On a node without the script, v1 has a new cgroup for each step. This is the latest one's
    /// inode and CPU time, and the CPU time of those before it.
    counted: Option<(u64, u64, u64)>,
}

fn members(dir: &Path, depth: u32, pids: &mut Vec<i32>) {
    let list = read(dir.join("cgroup.procs")).unwrap_or_default();
    pids.extend(list.lines().filter_map(|line| line.parse().ok()).filter(|&pid: &i32| pid > 0));
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if depth < MAX_DEPTH && entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            members(&entry.path(), depth + 1, pids);
        }
    }
}

fn plus(a: Counts, b: Counts) -> Counts {
    [a[0] + b[0], a[1] + b[1], a[2] + b[2]]
}

impl Quarters {
    /// Without Slurm's own, and with parents before their children.
    pub(crate) fn processes(&self) -> Vec<Stat> {
        let mut pids = Vec::new();
        members(&self.members, 0, &mut pids);
        let is_slurms = |one: &Stat| one.comm == "slurmstepd" && tree::real_uid(one.pid) == Some(0);
        let mut all: Vec<Stat> =
            pids.into_iter().filter_map(tree::stat).filter(|one| !is_slurms(one)).collect();
        all.sort_by_key(|one| (one.starttime, one.pid));
        all.dedup_by_key(|one| one.pid);
        all
    }
}

impl Gauge {
    pub(crate) fn new(quarters: Quarters) -> Self {
        Self { quarters, seen: HashMap::new(), departed: [0; 3], counted: None }
    }

    /// Looks at every process, and returns them.
    pub(crate) fn scan(&mut self) -> Vec<Stat> {
        let processes = self.quarters.processes();
        let now = processes.iter().map(|process| {
            let before = self.seen.get(&process.pid).filter(|it| it.started == process.starttime);
            let known = before.map(|before| [before.counts[1], before.counts[2]]);
            let [read, written] = tree::io_bytes_of(process.pid).or(known).unwrap_or_default();
            let counts = [tree::cpu_usec_of(std::slice::from_ref(process)), read, written];
            (process.pid, Seen { started: process.starttime, parent: process.ppid, counts })
        });
        let now = now.collect();
        let before = std::mem::replace(&mut self.seen, now);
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
        self.seen.values().map(|one| one.counts).fold(self.departed, plus)
    }

    /// By the kernel's count now, or where Slurm asks it for none, as of the last scan.
    pub(crate) fn cpu_usec(&mut self) -> u64 {
        let inode = self.quarters.members.metadata().map(|found| found.ino());
        if let (Ok(inode), Some(usec)) = (inode, self.quarters.counters.cpu_usec()) {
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
        self.quarters.counters.memory().unwrap_or_else(|| tree::memory(processes))
    }
}
