//! Watches one process: follows its threads and its `exec`s, and records what they did.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_stacks::{FileIo, Recorder, ThreadId, ThreadKey};
use anthill_unwind::Interrupted;
use nix::time::ClockId;
use procfs::process::Stat;

use super::cpu_samplers::CpuSamplers;
use super::observer::{Image, Observer};
use super::perf_event::CpuSample;
use super::short_lived::{Membership, ShortLived};
use super::snapshots::{Position, Progress};
use super::thread::{Interval, Thread};
use super::totals::{GroupTotals, Totals};
use crate::process::tree;

/// The age at which a process or thread starts to be watched. Until then, only its CPU time is
/// counted. Many end sooner, and watching them would cost more than their own work.
pub(super) const MIN_WATCHED_AGE: Duration = Duration::from_millis(40);
/// The most threads that are watched on a node. The CPU time of the others counts under their command.
pub(super) const MAX_THREADS: usize = 4096;
/// The least time that a process's I/O in an interval must need, by [`least_seconds`], for its time
/// in the kernel to be attributed to its busiest file.
const MIN_IO_SECONDS: f64 = 0.02;

/// The state that a job's processes share.
pub(super) struct Shared {
    pub(super) observer: Observer,
    pub(super) samplers: CpuSamplers,
    pub(super) short_lived: ShortLived,
    pub(super) totals: Totals,
    pub(super) thread_count: usize,
    pub(super) progress: Progress,
    /// How long the job has been frozen in this interval, not counting a freeze that goes on.
    pub(super) frozen: Duration,
    pub(super) scratch: Vec<u8>,
}

pub(super) struct Process {
    pub(super) start_ticks: u64,
    membership: Membership,
    image: Image,
    pub(super) threads: BTreeMap<i32, Thread>,
    /// The CPU time of the threads at the end of the last interval.
    settled_cpu_seconds: f64,
    busiest_file: Option<Arc<str>>,
    /// Wakes the profiler when the process exits.
    _pidfd: Option<OwnedFd>,
}

pub(super) fn age(stat: &Stat) -> Duration {
    let since_boot = ClockId::CLOCK_BOOTTIME.now().map_or(Duration::ZERO, Duration::from);
    since_boot.saturating_sub(Duration::from_millis(tree::start_ms(stat).unsigned_abs()))
}

pub(super) fn row(
    recorder: &mut Recorder,
    membership: &Membership,
    command: &str,
    thread: (u32, &str),
) -> ThreadId {
    let Membership { rank, step } = membership.clone();
    let (thread, name) = thread;
    recorder.thread(ThreadKey { rank, step, command: command.into(), thread, name: name.into() })
}

/// A rough lower bound on the time that the kernel needs for some I/O on cached files.
fn least_seconds(io: &FileIo) -> f64 {
    let bytes = io.read_bytes.unwrap_or(0) + io.written_bytes.unwrap_or(0);
    bytes as f64 / 5e9 + (io.reads + io.writes + 4.0 * io.opens) * 0.5e-6
}

impl Process {
    pub(super) fn new(stat: &Stat, membership: Membership, shared: &mut Shared) -> Self {
        Self {
            start_ticks: stat.starttime,
            membership,
            image: Image::new(stat, &mut shared.observer.recorder),
            threads: BTreeMap::new(),
            settled_cpu_seconds: 0.0,
            busiest_file: None,
            _pidfd: shared.samplers.wake_on_exit(stat.pid),
        }
    }

    pub(super) fn membership(&self) -> &Membership {
        &self.membership
    }

    pub(super) fn set_membership(&mut self, membership: &Membership) {
        if self.membership != *membership {
            self.membership = membership.clone();
            self.threads.values_mut().for_each(|thread| thread.row = None);
        }
    }

    pub(super) fn has_threads(&self) -> bool {
        !self.threads.is_empty()
    }

    pub(super) fn active_threads(&self) -> usize {
        self.threads.values().filter(|thread| thread.is_active).count()
    }

    pub(super) fn is_steady(&self) -> bool {
        self.threads.values().all(|thread| thread.is_steady || !thread.is_active)
    }

    pub(super) fn cpu_seconds(&self) -> f64 {
        self.threads.values().map(Thread::cpu_seconds).sum()
    }

    /// Catches up with the process's current program and threads. Returns whether anything changed.
    pub(super) fn refresh(&mut self, stat: &Stat, shared: &mut Shared, now: Instant) -> bool {
        let mut has_changed = self.image.is_replaced(stat);
        if has_changed {
            self.image = Image::new(stat, &mut shared.observer.recorder);
            for thread in self.threads.values_mut() {
                thread.row = None;
                thread.name.clone_from(&stat.comm);
                thread.is_active = true;
            }
        }
        let mut tids = tree::thread_ids(stat);
        tids.retain(|tid| !self.threads.contains_key(tid));
        tids.sort_unstable();
        for found in tids.into_iter().filter_map(|tid| tree::thread_stat(stat.pid, tid)) {
            if found.state == 'Z' {
                continue;
            }
            has_changed = true;
            let age = age(&found);
            if age < MIN_WATCHED_AGE || shared.thread_count == MAX_THREADS {
                if found.state == 'R' {
                    shared.short_lived.add_sighting(&self.membership, &stat.comm, 1.0);
                }
                continue;
            }
            let index = if found.pid == stat.pid { 0 } else { self.free_index() };
            self.threads.insert(found.pid, Thread::new(stat.pid, &found, index, age, now));
            shared.thread_count += 1;
        }
        has_changed
    }

    /// The lowest index that no live thread has, so that a thread's successor continues its row.
    fn free_index(&self) -> u32 {
        let mut used =
            Vec::from_iter(self.threads.values().map(|it| it.index).filter(|&it| it > 0));
        used.sort_unstable();
        (1..).zip(&used).find(|(free, used)| free != *used).map_or(used.len() as u32 + 1, |it| it.0)
    }

    /// Handles the buffered samples of one thread, or of all.
    pub(super) fn drain(&mut self, tid: Option<i32>, shared: &mut Shared, now: Instant) {
        let wanted = tid.map_or(i32::MIN..=i32::MAX, |tid| tid..=tid);
        let mut has_exec = false;
        for (_, thread) in self.threads.range_mut(wanted) {
            has_exec |=
                thread.drain(&mut shared.observer, &mut self.image, &mut shared.scratch, now);
            shared.samplers.update_wakeups(&self.image, thread);
        }
        if let Some(stat) = has_exec.then(|| tree::stat(self.image.pid)).flatten() {
            self.refresh(&stat, shared, now);
        }
    }

    pub(super) fn add_interrupted(
        &mut self,
        interrupted: &Interrupted,
        shared: &mut Shared,
        now: Instant,
    ) {
        let Some(thread) = self.threads.get_mut(&interrupted.tid) else { return };
        let sample = CpuSample {
            is_in_kernel: interrupted.syscall_arguments.is_some(),
            registers: interrupted.registers,
            arguments: interrupted.syscall_arguments,
            stack: &interrupted.stack,
        };
        thread.add_sample(&mut shared.observer, &mut self.image, &sample, now);
    }

    /// Looks at the active threads, or at all of them.
    pub(super) fn look(&mut self, shared: &mut Shared, at_all: bool, now: Instant) {
        let Shared { observer, samplers, .. } = shared;
        for thread in self.threads.values_mut().filter(|thread| at_all || thread.is_active) {
            thread.look(observer, &mut self.image, now);
            if !thread.has_ended && !self.image.is_launcher && thread.deserves_sampling() {
                observer.attach(&mut self.image);
                samplers.sample(&mut *observer.inspector, &self.image, thread);
                samplers.update_wakeups(&self.image, thread);
            }
        }
        if !at_all && self.active_threads() > 0 && observer.files.is_active(self.image.pid) {
            observer.files.tick(self.image.pid);
        }
    }

    pub(super) fn skip_look(&mut self, now: Instant) {
        self.threads.values_mut().for_each(|thread| thread.skip_look(self.image.pid, now));
    }

    pub(super) fn stay_until(&mut self, until: Instant) {
        self.threads.values_mut().for_each(|thread| thread.stay_until(until));
    }

    /// Treats every thread as ended.
    pub(super) fn end(&mut self, shared: &mut Shared, now: Instant) {
        self.drain(None, shared, now);
        self.threads.values_mut().for_each(|thread| thread.end_now(self.image.pid, now));
    }

    pub(super) fn slow_down(&mut self) {
        self.threads.values_mut().for_each(|thread| thread.slow_down(&self.image));
    }

    fn settle_threads(&mut self, shared: &mut Shared, only_ended: bool) {
        for thread in self.threads.values_mut().filter(|thread| thread.has_ended || !only_ended) {
            let recorder = &mut shared.observer.recorder;
            let row = *thread.row.get_or_insert_with(|| {
                row(recorder, &self.membership, &self.image.command, (thread.index, &thread.name))
            });
            let interval =
                Interval { row, frozen: shared.frozen, busiest_file: self.busiest_file.as_ref() };
            let settled = thread.settle(&mut shared.observer, &self.image, interval);
            let totals = GroupTotals { breakdown: settled.breakdown, mpi: self.image.mpi };
            shared.totals.add(self.membership.rank, totals);
            shared.totals.add_command_time(&self.image.command, settled.cpu_seconds);
            shared.progress.useful_seconds += settled.progress_seconds;
            shared.progress.cpu_seconds += settled.cpu_seconds;
            shared.samplers.update_wakeups(&self.image, thread);
        }
    }

    /// Records and drops the threads that have ended. Returns whether there were any.
    pub(super) fn remove_ended_threads(&mut self, shared: &mut Shared) -> bool {
        if !self.threads.values().any(|thread| thread.has_ended) {
            return false;
        }
        self.image.detect_libraries();
        self.settle_threads(shared, true);
        self.threads.retain(|_, thread| {
            if thread.has_ended {
                // Any CPU time that the thread used after the last look is shared out later, with
                // that of short-lived processes. A thread that was running gets far more of it than
                // a blocked one.
                let weight = if thread.is_running() { 0.25 } else { 0.001 };
                shared.short_lived.add_sighting(&self.membership, &self.image.command, weight);
                shared.short_lived.add_explained(thread.cpu_seconds());
                shared.samplers.forget(thread);
                shared.thread_count -= 1;
            }
            !thread.has_ended
        });
        if self.threads.is_empty() {
            self.record_files(shared, Duration::ZERO);
            shared.observer.files.forget(self.image.pid);
        }
        true
    }

    fn record_files(&mut self, shared: &mut Shared, length: Duration) {
        let Observer { files, recorder, .. } = &mut shared.observer;
        let used = files.scan(self.image.pid, length);
        let busiest =
            used.iter().max_by(|a, b| least_seconds(&a.1).total_cmp(&least_seconds(&b.1)));
        let all_seconds: f64 = used.iter().map(|(_, io)| least_seconds(io)).sum();
        self.busiest_file =
            busiest.filter(|_| all_seconds >= MIN_IO_SECONDS).map(|it| it.0.clone());
        for (path, io) in used {
            let command = &self.image.command;
            let row = row(recorder, &self.membership, command, (0, command));
            recorder.add_file_io(row, &path, io);
        }
    }

    /// Records the interval. Returns whether the process ran in it.
    pub(super) fn end_interval(&mut self, shared: &mut Shared, length: Duration) -> bool {
        let cpu_seconds = self.cpu_seconds();
        let has_run = cpu_seconds != std::mem::replace(&mut self.settled_cpu_seconds, cpu_seconds);
        if has_run && !self.image.is_launcher {
            self.image.detect_libraries();
            self.record_files(shared, length);
        }
        self.settle_threads(shared, false);
        has_run && !self.image.is_launcher
    }

    pub(super) fn positions(&self, now: Instant) -> impl Iterator<Item = Position> {
        self.threads.values().filter(|_| !self.image.is_launcher).filter_map(move |thread| {
            let (observation, waited) = thread.position(now)?;
            Some(Position {
                rank: self.membership.rank,
                command: self.image.command.clone(),
                thread: thread.index,
                observation: observation.clone(),
                waited,
            })
        })
    }
}
