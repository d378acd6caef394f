//! Measures what each user on the node has used since the last scan.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use procfs::process::Stat;

/// CPUs, fraction of the node's memory, and GPUs.
pub(super) type Load = [f64; 3];

fn zip_with(a: Load, b: Load, combine: impl Fn(f64, f64) -> f64) -> Load {
    [0, 1, 2].map(|n| combine(a[n], b[n]))
}

pub(super) fn sum(loads: impl Iterator<Item = Load>) -> Load {
    loads.fold([0.0; 3], |a, b| zip_with(a, b, |a, b| a + b))
}

pub(super) fn excess(load: Load, allowed: Load) -> Load {
    zip_with(load, allowed, |load, allowed| (load - allowed).max(0.0))
}

/// Whether `load` is above `threshold` in any resource that is `scarce`.
pub(super) fn exceeds(load: Load, threshold: Load, scarce: [bool; 3]) -> bool {
    (0..3).any(|n| scarce[n] && load[n] > threshold[n])
}

#[derive(Default)]
pub(super) struct UserUsage {
    pub(super) load: Load,
    pub(super) processes: Vec<(Stat, Load)>,
}

/// A process's CPU time, and that of the children that it has reaped.
struct Ticks {
    own: u64,
    reaped: u64,
    parent: i32,
}

#[derive(Default)]
pub(super) struct UsageTracker {
    at: Option<Instant>,
    /// Keyed by pid and start time.
    seen: HashMap<(i32, u64), Ticks>,
}

impl UsageTracker {
    pub(super) fn is_younger_than(&self, age: Duration) -> bool {
        self.at.is_some_and(|at| at.elapsed() < age)
    }

    /// Returns each user's usage since the last call. A script is charged for the short commands
    /// that it ran, but a session leader such as a login shell is not.
    pub(super) fn measure(
        &mut self,
        processes: Vec<(u32, Stat)>,
        gpu_users: &[(i32, String)],
        memory_bytes: f64,
    ) -> BTreeMap<u32, UserUsage> {
        let seconds =
            self.at.replace(Instant::now()).map_or(f64::INFINITY, |at| at.elapsed().as_secs_f64());
        let to_cores = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64 / seconds;
        let mut gone = std::mem::take(&mut self.seen);
        let before: Vec<_> =
            processes.iter().map(|(_, it)| gone.remove(&(it.pid, it.starttime))).collect();
        // When a child is reaped, all of its CPU time is added to its parent's counters at once. Do
        // not charge that to the parent if an earlier scan saw the child, since its time has
        // already been counted.
        let reaping_parents: BTreeSet<i32> = gone.values().map(|child| child.parent).collect();
        let mut users = BTreeMap::<u32, UserUsage>::new();
        let mut gpus = BTreeSet::new();
        for ((uid, process), before) in processes.into_iter().zip(before) {
            let own = process.utime + process.stime;
            let reaped = (process.cutime + process.cstime).max(0) as u64;
            self.seen.insert(
                (process.pid, process.starttime),
                Ticks { own, reaped, parent: process.ppid },
            );
            let (had, had_reaped) = before.map_or((0, 0), |it| (it.own, it.reaped));
            let unseen = if reaping_parents.contains(&process.pid) {
                0
            } else {
                reaped.saturating_sub(had_reaped)
            };
            let all = to_cores(own.saturating_sub(had) + unseen);
            let own = to_cores(own.saturating_sub(had));
            let own_gpus = gpu_users.iter().filter(|(pid, _)| *pid == process.pid);
            let new_gpus = own_gpus.clone().filter(|(_, gpu)| gpus.insert((uid, gpu))).count();
            let memory = (process.rss * procfs::page_size()) as f64 / memory_bytes;
            let its = [
                if process.session == process.pid { own } else { all },
                memory,
                own_gpus.count() as f64,
            ];
            let usage = users.entry(uid).or_default();
            usage.load = sum([usage.load, [all, memory, new_gpus as f64]].into_iter());
            usage.processes.push((process, its));
        }
        users
    }
}

impl UserUsage {
    /// The usage of only those processes that had started by `clock_ms`.
    pub(super) fn started_by(&self, clock_ms: i64) -> Self {
        let old = self
            .processes
            .iter()
            .filter(|(it, _)| anthill_profiler::process::tree::start_ms(it) <= clock_ms);
        Self { load: sum(old.clone().map(|(_, load)| *load)), processes: old.cloned().collect() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_shell_is_not_busy_for_having_reaped_a_program_that_was() {
        let any = procfs::process::Process::myself().unwrap().stat().unwrap();
        let process = |pid, ppid, utime, cutime| {
            let mut stat = any.clone();
            stat.pid = pid;
            stat.ppid = ppid;
            stat.utime = utime;
            stat.cutime = cutime;
            stat.stime = 0;
            stat.cstime = 0;
            (1000, stat)
        };
        let mut tracker = UsageTracker::default();
        let mut busy = |processes| {
            let users = tracker.measure(processes, &[], 1.0);
            Vec::from_iter(users[&1000].processes.iter().map(|(_, load)| load[0] > 0.0))
        };
        busy(vec![process(-2, 1, 0, 0), process(-3, -2, 100, 0)]);
        assert_eq!(busy(vec![process(-2, 1, 0, 0), process(-3, -2, 300, 0)]), [false, true]);
        assert_eq!(busy(vec![process(-2, 1, 0, 450)]), [false]);
        assert_eq!(busy(vec![process(-2, 1, 0, 600)]), [true], "a loop of short commands");
    }
}
