//! Samples the call stacks of a job's threads on one node, whether they are running or blocked.
//!
//! A [`Profiler`] works at two rates. At each *tick*, about 19 times a second, the
//! profiler handles the samples that the kernel has taken of running threads, looks at blocked
//! threads, and searches for new processes. At the end of each *interval*, about once a second, it
//! weights those observations with the kernel's counters and records them.

mod cpu_samplers;
mod inspector;
mod ledger;
mod observer;
mod pacing;
mod perf_event;
mod process;
mod roles;
mod short_lived;
mod snapshots;
mod stack;
#[cfg(test)]
mod tests;
mod thread;
mod totals;

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::time::{Duration, Instant};

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{Activity, SnapshotTrigger};
use anthill_stacks::{Recorder, Sample};
use jiff::Timestamp;
use procfs::process::Stat;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::clock::StepDetector;
use crate::process::{fd_cache, thread_cpu_time, tree};
use cpu_samplers::{CpuSamplers, Wakeup};
use observer::Observer;
use pacing::{Demand, Pacing};
use process::{MIN_WATCHED_AGE, Process, Shared};
use short_lived::ShortLived;
use snapshots::{Position, Progress, Snapshots};
use thread::MAX_BACKDATED_AGE;

pub use inspector::{Inspector, OwnRights};
pub use perf_event::PerfEvent;
pub use short_lived::Membership;
pub use totals::Totals;

/// The most threads in one node's snapshot.
const MAX_SNAPSHOT_THREADS: usize = 2048;

/// While a job sleeps, its profiler *dozes*, which means that it stops ending intervals. This is
/// how long the job may have been awake before the profiler learns of it.
const WAKE_DELAY: Duration = Duration::from_secs(1);

/// The job that a profiler watches.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    pub node: Name,
    pub job_nodes: usize,
    pub started_at: Timestamp,
    /// The process whose descendants are the job's, if there is one.
    pub ancestor: Option<i32>,
}

/// One of the job's processes, as the supervisor lists it.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct ListedProcess {
    pub pid: i32,
    /// Whether the process's parent is outside the job.
    pub is_topmost: bool,
    pub membership: Membership,
}

pub struct Profiler {
    subject: Subject,
    listed: FxHashMap<i32, ListedProcess>,
    processes: BTreeMap<i32, Process>,
    shared: Shared,
    pacing: Pacing,
    snapshots: Snapshots,
    clock: StepDetector,
    interval_began_at: Instant,
    /// Whether any process ran in the last interval, and so may start others.
    is_awake: bool,
    is_dozing: bool,
    frozen_since: Option<Instant>,
    /// Set until the first interval ends, if the job had been running long before the profiler.
    has_missed_start: bool,
}

impl Profiler {
    pub fn new(mut subject: Subject, inspector: Box<dyn Inspector>) -> nix::Result<Self> {
        let now = Timestamp::now();
        let has_missed_start =
            now.duration_since(subject.started_at).unsigned_abs() > MAX_BACKDATED_AGE;
        if has_missed_start {
            subject.started_at = now;
        }
        let recorder = Recorder::new(subject.node.clone(), subject.started_at, subject.job_nodes);
        let shared = Shared {
            observer: Observer::new(recorder, inspector),
            samplers: CpuSamplers::new()?,
            short_lived: ShortLived::default(),
            totals: Totals::default(),
            thread_count: 0,
            progress: Progress::default(),
            frozen: Duration::ZERO,
            scratch: Vec::new(),
        };
        fd_cache::begin_round();
        Ok(Self {
            listed: FxHashMap::default(),
            processes: BTreeMap::new(),
            shared,
            pacing: Pacing::new(Instant::now()),
            snapshots: Snapshots::new(subject.started_at),
            clock: StepDetector::starting_now(),
            interval_began_at: Instant::now(),
            is_awake: true,
            is_dozing: false,
            frozen_since: None,
            has_missed_start,
            subject,
        })
    }

    pub fn totals(&self) -> &Totals {
        &self.shared.totals
    }

    /// Takes the supervisor's latest list. A process that is not on it yet belongs where its parent does.
    pub fn set_processes(&mut self, listed: Vec<ListedProcess>, now: Instant) {
        self.listed = listed.into_iter().map(|process| (process.pid, process)).collect();
        self.is_awake = true;
        self.search(now);
    }

    pub fn set_frozen(&mut self, is_frozen: bool, now: Instant) {
        let since = std::mem::replace(&mut self.frozen_since, is_frozen.then_some(now));
        self.shared.frozen += since.map_or(Duration::ZERO, |since| now - since);
    }

    /// The job's current processes, with parents before their children.
    fn list_processes(&self) -> Vec<Stat> {
        if let Some(ancestor) = self.subject.ancestor {
            return tree::descendants(ancestor);
        }
        let topmost = self.listed.values().filter(|process| process.is_topmost);
        // List only this user's processes, since another user's have a profiler of their own.
        let uid = nix::unistd::geteuid().as_raw();
        let is_ours =
            |it: &Stat| self.listed.contains_key(&it.pid) || tree::real_uid(it.pid) == Some(uid);
        topmost
            .flat_map(|top| tree::stat(top.pid).into_iter().chain(tree::descendants(top.pid)))
            .filter(is_ours)
            .collect()
    }

    /// Looks for new processes and threads, and for processes that have called `exec`.
    fn search(&mut self, now: Instant) {
        let mut has_found = false;
        let mut memberships = FxHashMap::<i32, Membership>::default();
        for stat in self.list_processes() {
            let known =
                self.processes.get_mut(&stat.pid).filter(|it| it.start_ticks == stat.starttime);
            let listed = self.listed.get(&stat.pid).map(|listed| &listed.membership);
            let inherited = memberships.get(&stat.ppid);
            let membership = listed.or(known.as_ref().map(|it| it.membership())).or(inherited);
            let membership = membership.cloned().unwrap_or_default();
            if let Some(process) = known {
                process.set_membership(&membership);
                has_found |= process.refresh(&stat, &mut self.shared, now);
            } else if process::age(&stat) < MIN_WATCHED_AGE
                || self.processes.contains_key(&stat.pid)
            {
                has_found = true;
                if stat.state == 'R' {
                    self.shared.short_lived.add_sighting(&membership, &stat.comm, 1.0);
                }
            } else if stat.vsize > 0 {
                has_found = true;
                let mut process = Process::new(&stat, membership.clone(), &mut self.shared);
                process.refresh(&stat, &mut self.shared, now);
                self.processes.insert(stat.pid, process);
            }
            memberships.insert(stat.pid, membership);
        }
        self.pacing.end_search(now, has_found);
    }

    fn active_threads(&self) -> usize {
        self.processes.values().map(Process::active_threads).sum()
    }

    /// When the next tick is due. Returns `None` for a job that is frozen or asleep, which needs no
    /// ticks.
    fn next_tick(&self) -> Option<Instant> {
        let is_busy = self.is_awake || self.active_threads() > 0;
        (is_busy && self.frozen_since.is_none()).then_some(self.pacing.next_tick)
    }

    /// Makes [`Self::sample`] return when `descriptor` is readable.
    pub fn wake_on(&self, descriptor: BorrowedFd) -> nix::Result<()> {
        self.shared.samplers.wake_on(descriptor)
    }

    /// Samples the job until the descriptor that was given to [`Self::wake_on`] is readable.
    pub fn sample(&mut self) {
        let mut is_readable = false;
        while !is_readable {
            let timeout = self.next_tick().map(|at| at.saturating_duration_since(Instant::now()));
            let wakeups = self.shared.samplers.wait(timeout);
            let now = Instant::now();
            self.end_doze(now);
            for wakeup in wakeups {
                match wakeup {
                    Wakeup::Descriptor => is_readable = true,
                    Wakeup::Exit { pid } => {
                        if let Some(process) = self.processes.get_mut(&pid) {
                            process.end(&mut self.shared, now);
                        }
                        self.remove_ended(now);
                    }
                    Wakeup::Sample { pid, tid } => {
                        if let Some(process) = self.processes.get_mut(&pid) {
                            process.drain(Some(tid), &mut self.shared, now);
                        }
                    }
                }
            }
            if self.next_tick().is_some_and(|at| now >= at) {
                self.tick(now);
            }
        }
    }

    /// Notes that the job is asleep, and that no interval need end until it wakes.
    pub fn doze(&mut self) {
        self.is_dozing = self.next_tick().is_none() && self.frozen_since.is_none();
    }

    /// Records the time for which the job is known to have slept as an interval of its own.
    /// Otherwise the job's first work after waking would be spread over all of that time.
    fn end_doze(&mut self, now: Instant) {
        if std::mem::take(&mut self.is_dozing) && now - self.interval_began_at > 2 * WAKE_DELAY {
            let until = now - WAKE_DELAY;
            self.processes.values_mut().for_each(|process| process.stay_until(until));
            self.record_interval(None, || Timestamp::now() - WAKE_DELAY, false, until);
        }
    }

    fn drain(&mut self, now: Instant) {
        for process in self.processes.values_mut() {
            process.drain(None, &mut self.shared, now);
        }
    }

    /// Looks at the active threads, or at all of them.
    fn look(&mut self, at_all: bool, now: Instant) {
        for process in self.processes.values_mut() {
            if self.frozen_since.is_some() {
                process.skip_look(now);
            } else {
                process.look(&mut self.shared, at_all, now);
            }
        }
        let since = Instant::now();
        while let Some(interrupted) = self.shared.samplers.next_interrupted(since) {
            if let Some(process) = self.processes.get_mut(&interrupted.pid) {
                process.add_interrupted(&interrupted, &mut self.shared, now);
            }
        }
        self.remove_ended(now);
    }

    fn remove_ended(&mut self, now: Instant) {
        self.processes.retain(|_, process| {
            if process.remove_ended_threads(&mut self.shared) {
                // Search again soon, since whatever waited for the ended thread is likely to start
                // another.
                self.pacing.end_search(now, true);
                self.is_awake = true;
            }
            process.has_threads()
        });
    }

    fn tick(&mut self, now: Instant) {
        self.drain(now);
        let before = thread_cpu_time();
        if self.pacing.should_search(now) {
            self.search(now);
        }
        self.look(false, now);
        let cost = thread_cpu_time().saturating_sub(before);
        let active_threads = self.active_threads();
        let demand = if self.shared.samplers.relies_on_ptrace() {
            Demand::Samples
        } else if active_threads > 0 && self.processes.values().all(Process::is_steady) {
            Demand::Little
        } else {
            Demand::Looks
        };
        self.pacing.end_tick(now, cost, active_threads, demand);
    }

    fn record_short_lived(&mut self, job_cpu_seconds: f64) {
        let Shared { short_lived, observer, totals, progress, .. } = &mut self.shared;
        let live_seconds: f64 = self.processes.values().map(Process::cpu_seconds).sum();
        if std::mem::take(&mut self.has_missed_start) {
            short_lived.add_explained((job_cpu_seconds - live_seconds).max(0.0));
        }
        for (membership, command, seconds) in short_lived.share(job_cpu_seconds, live_seconds) {
            let thread = process::row(&mut observer.recorder, &membership, &command, (0, &command));
            let frame = stack::command_frame(&mut observer.recorder, &command);
            let stack = &observer.without_stack(frame, Activity::Computing).frames;
            let activity = Activity::Computing;
            observer.recorder.add(Sample {
                thread,
                stack,
                activity,
                is_on_cpu: true,
                file: None,
                seconds,
            });
            totals.add_command_time(&command, seconds);
            progress.useful_seconds += seconds;
        }
    }

    fn positions(processes: &BTreeMap<i32, Process>, now: Instant) -> Vec<Position> {
        let mut positions = Vec::from_iter(processes.values().flat_map(|it| it.positions(now)));
        positions.sort_by_key(|position| (position.thread, position.rank));
        positions.truncate(MAX_SNAPSHOT_THREADS);
        positions
    }

    /// Records what the threads have done since the last call. `job_cpu_seconds` is the CPU time of
    /// all the job's processes so far, including those that have ended. `mark` is the time of the
    /// `anthill mark` that ends the interval, if one does.
    pub fn end_interval(
        &mut self,
        job_cpu_seconds: Option<f64>,
        mark: Option<Timestamp>,
        now: Instant,
    ) {
        self.drain(now);
        if self.is_awake {
            self.search(now);
        }
        self.look(true, now);
        self.set_frozen(self.frozen_since.is_some(), now);
        let at = || mark.unwrap_or_else(Timestamp::now);
        self.record_interval(job_cpu_seconds, at, mark.is_some(), now);
        fd_cache::begin_round();
    }

    /// Ends the interval at `now`, which `at` gives on the wall clock.
    fn record_interval(
        &mut self,
        job_cpu_seconds: Option<f64>,
        at: impl FnOnce() -> Timestamp,
        is_mark: bool,
        now: Instant,
    ) {
        let length = now - std::mem::replace(&mut self.interval_began_at, now);
        self.is_awake = false;
        for process in self.processes.values_mut() {
            self.is_awake |= process.end_interval(&mut self.shared, length);
        }
        if let Some(seconds) = job_cpu_seconds {
            self.record_short_lived(seconds);
        }
        self.follow_clock();
        let at = at();
        self.shared.observer.recorder.end_interval(at, is_mark);
        // Count an interval in which the job was frozen as progress, so that a freeze is not
        // reported as a stall.
        let frozen = std::mem::take(&mut self.shared.frozen);
        let mut progress = std::mem::take(&mut self.shared.progress);
        if frozen > length.mul_f64(0.9) {
            progress.useful_seconds += frozen.as_secs_f64();
        }
        self.snapshots.end_interval(at, progress, || Self::positions(&self.processes, now));
        self.shared.totals.unsampled = self.shared.samplers.why_unsampled();
        // Change the rate only between intervals, so that all of an interval's samples have the
        // same weight.
        if !self.pacing.is_in_fast_phase(now) && std::mem::take(&mut self.shared.samplers.is_fast) {
            self.processes.values_mut().for_each(Process::slow_down);
        }
    }

    /// If the wall clock has been set, shifts every recorded time by the same amount.
    fn follow_clock(&mut self) {
        if let Some(shift) = self.clock.take_shift() {
            self.shared.observer.recorder.shift_times(shift.as_secs());
            self.snapshots.shift_times(shift);
        }
    }

    /// Keeps where each thread was last seen. The threads are not looked at again, because they may
    /// already have been told to stop.
    pub fn keep_timeout_snapshot(&mut self, now: Instant) {
        self.follow_clock();
        self.snapshots.keep_timeout(Timestamp::now(), Self::positions(&self.processes, now));
    }

    /// Ends the last interval.
    pub fn finish(&mut self, job_cpu_seconds: Option<f64>, now: Instant) {
        for process in self.processes.values_mut() {
            process.end(&mut self.shared, now);
        }
        self.remove_ended(now);
        self.is_awake = false;
        self.end_interval(job_cpu_seconds, None, now);
    }

    /// Waits until no thread of the job is attached with `ptrace`. Call this before exiting.
    pub fn release_threads(&mut self) {
        let interrupter = &mut self.shared.samplers.interrupter;
        while interrupter.collect(Duration::ZERO).is_some() || interrupter.is_busy() {
            std::thread::sleep(Duration::from_millis(1));
        }
    }

    /// Encodes the profile up to the end of the last interval. With `now`, the profile also has a
    /// snapshot of where the threads are.
    pub fn encode(&mut self, now: Option<Instant>) -> Vec<u8> {
        self.follow_clock();
        let current = now.map(|now| {
            let positions = Self::positions(&self.processes, now);
            self.snapshots.take(SnapshotTrigger::Request, Timestamp::now(), positions)
        });
        let recorder = &mut self.shared.observer.recorder;
        let snapshots = self.snapshots.kept().chain(&current);
        let snapshots = Vec::from_iter(snapshots.map(|it| it.named(&self.subject.node, recorder)));
        let note = self.shared.totals.unsampled.as_ref();
        let note = note
            .map(|why| format!("Running threads have no stacks on {}: {why}.", self.subject.node));
        recorder.encode(&snapshots, note.as_slice())
    }
}
