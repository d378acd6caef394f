//! What each person on the node has been using since the last look.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::time::{Duration, Instant};

use procfs::process::Stat;

/// CPUs, memory as a part of the node's, and GPUs.
pub(super) type Load = [f64; 3];

fn with(a: Load, b: Load, combine: impl Fn(f64, f64) -> f64) -> Load {
    [0, 1, 2].map(|n| combine(a[n], b[n]))
}

pub(super) fn sum(loads: impl Iterator<Item = Load>) -> Load {
    loads.fold([0.0; 3], |a, b| with(a, b, |a, b| a + b))
}

pub(super) fn excess(load: Load, allowed: Load) -> Load {
    with(load, allowed, |load, allowed| (load - allowed).max(0.0))
}

/// Whether `load` is above `least` in something that is `scarce`.
pub(super) fn matters(load: Load, least: Load, scarce: [bool; 3]) -> bool {
    (0..3).any(|n| scarce[n] && load[n] > least[n])
}

#[derive(Default)]
pub(super) struct Person {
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
pub(super) struct Survey {
    at: Option<Instant>,
    /// By pid and time of start.
    seen: HashMap<(i32, u64), Ticks>,
}

impl Survey {
    pub(super) fn is_younger_than(&self, age: Duration) -> bool {
        self.at.is_some_and(|at| at.elapsed() < age)
    }

    /// A script of short commands has their time, and a login shell never has its children's.
    pub(super) fn take(
        &mut self,
        processes: Vec<(u32, Stat)>,
        gpu_users: &[(i32, String)],
        memory_bytes: f64,
    ) -> BTreeMap<u32, Person> {
        let seconds =
            self.at.replace(Instant::now()).map_or(f64::INFINITY, |at| at.elapsed().as_secs_f64());
        let to_cores = |ticks: u64| ticks as f64 / procfs::ticks_per_second() as f64 / seconds;
        let mut gone = std::mem::take(&mut self.seen);
        let before: Vec<_> =
            processes.iter().map(|(_, it)| gone.remove(&(it.pid, it.starttime))).collect();
        // A child's whole time reaches its parent at once, and what we saw of it has been counted.
        let bereaved: BTreeSet<i32> = gone.values().map(|child| child.parent).collect();
        let (mut people, mut gpus) = (BTreeMap::<u32, Person>::new(), BTreeSet::new());
        for ((uid, process), before) in processes.into_iter().zip(before) {
            let (own, reaped) =
                (process.utime + process.stime, (process.cutime + process.cstime).max(0) as u64);
            self.seen.insert(
                (process.pid, process.starttime),
                Ticks { own, reaped, parent: process.ppid },
            );
            let (had, had_reaped) = before.map_or((0, 0), |it| (it.own, it.reaped));
            let unseen =
                if bereaved.contains(&process.pid) { 0 } else { reaped.saturating_sub(had_reaped) };
            let (own, all) =
                (to_cores(own.saturating_sub(had)), to_cores(own.saturating_sub(had) + unseen));
            let own_gpus = gpu_users.iter().filter(|(pid, _)| *pid == process.pid);
            let new_gpus = own_gpus.clone().filter(|(_, gpu)| gpus.insert((uid, gpu))).count();
            let memory = (process.rss * procfs::page_size()) as f64 / memory_bytes;
            let its = [
                if process.session == process.pid { own } else { all },
                memory,
                own_gpus.count() as f64,
            ];
            let person = people.entry(uid).or_default();
            person.load = sum([person.load, [all, memory, new_gpus as f64]].into_iter());
            person.processes.push((process, its));
        }
        people
    }
}

impl Person {
    /// With only the processes that had started by then.
    pub(super) fn started_by(&self, clock_ms: i64) -> Self {
        let old = self
            .processes
            .iter()
            .filter(|(it, _)| crate::containment::tree::start_ms(it) <= clock_ms);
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
            (stat.pid, stat.ppid, stat.utime, stat.cutime, stat.stime, stat.cstime) =
                (pid, ppid, utime, cutime, 0, 0);
            (1000, stat)
        };
        let mut survey = Survey::default();
        let mut busy = |processes| {
            let people = survey.take(processes, &[], 1.0);
            Vec::from_iter(people[&1000].processes.iter().map(|(_, load)| load[0] > 0.0))
        };
        busy(vec![process(-2, 1, 0, 0), process(-3, -2, 100, 0)]);
        assert_eq!(busy(vec![process(-2, 1, 0, 0), process(-3, -2, 300, 0)]), [false, true]);
        assert_eq!(busy(vec![process(-2, 1, 0, 450)]), [false]);
        assert_eq!(busy(vec![process(-2, 1, 0, 600)]), [true], "a loop of short commands");
    }
}
