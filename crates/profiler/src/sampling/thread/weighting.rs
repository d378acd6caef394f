//! At the end of each interval, weights a thread's observations with the kernel's counters, and
//! records them.

use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::job::attempt_profile::TimeBreakdown;
use anthill_protocol::job::stacks::Activity;
use anthill_stacks::{Sample, ThreadId};

use super::{Sampling, Thread};
use crate::sampling::ledger::Evidence;
use crate::sampling::observer::{Image, Observer};
use crate::sampling::stack::Observation;
use crate::sampling::totals::add_sampled;

/// A thread that was on a CPU for less than this share of an interval is looked at only once in the
/// next. Programs such as the JVM have dozens of threads that wake only briefly.
const MIN_ACTIVE_SHARE: f64 = 0.01;
/// A steady thread was runnable for at least this share of the last interval.
const MIN_STEADY_SHARE: f64 = 0.98;

/// What the end of an interval needs to know beyond the thread.
pub(in crate::sampling) struct Interval<'a> {
    pub(in crate::sampling) row: ThreadId,
    pub(in crate::sampling) frozen: Duration,
    /// The file on which the process did enough I/O to explain its time in the kernel.
    pub(in crate::sampling) busiest_file: Option<&'a Arc<str>>,
}

/// What a thread did in one interval.
#[derive(Default)]
pub(in crate::sampling) struct Settled {
    pub(in crate::sampling) breakdown: TimeBreakdown,
    pub(in crate::sampling) cpu_seconds: f64,
    /// The time spent computing or on storage.
    pub(in crate::sampling) progress_seconds: f64,
}

impl Thread {
    /// Chooses the stacks to charge with the thread's time in the kernel, where only user space can
    /// be sampled. These are the stacks that were seen in a system call. If there are none, they
    /// are all the samples, each with `[kernel]` appended.
    fn kernel_stacks(
        &self,
        observer: &Observer,
        image: &Image,
        file: Option<&Arc<str>>,
    ) -> Vec<Observation> {
        let on_storage =
            self.blocked.iter().map(|(it, _)| it).filter(|it| it.activity == Activity::Storage);
        let in_calls = self.running.iter().chain(on_storage).filter(|it| it.is_in_syscall);
        let mut stacks = Vec::from_iter(in_calls.cloned());
        if stacks.is_empty() {
            stacks.extend(self.running.iter().map(|it| it.with_note(observer.namer.notes.kernel)));
        }
        if stacks.is_empty() {
            stacks.push(observer.unsampled(image, Activity::Computing));
        }
        for stack in &mut stacks {
            stack.code = None;
            if stack.activity == Activity::Computing && file.is_some() {
                stack.activity = Activity::Storage;
                stack.file = file.cloned();
            }
        }
        stacks
    }

    /// Records the interval's observations, weighted so that they add up to the thread's time.
    pub(in crate::sampling) fn settle(
        &mut self,
        observer: &mut Observer,
        image: &Image,
        interval: Interval,
    ) -> Settled {
        let ran = self.counters.ran - self.settled.ran;
        if ran > 0.0 && !self.has_ended {
            self.read_system_time(image.pid);
        }
        let evidence = Evidence {
            has_cpu_samples: !self.running.is_empty(),
            has_blocked_observations: !self.blocked.is_empty(),
            frozen: interval.frozen,
            is_last: self.has_ended,
        };
        let shares = self.ledger.settle(self.counters, evidence);
        let unsampled_seconds = shares.unsampled + std::mem::take(&mut self.unsampled_seconds);
        let in_kernel = if shares.system > 0.0 {
            self.kernel_stacks(observer, image, interval.busiest_file)
        } else {
            Vec::new()
        };
        let unsampled = [observer.unsampled(image, Activity::Computing)];
        self.last_running = self.running.last().cloned().or(self.last_running.take());
        let waiting_for_cpu = match (&self.running[..], &self.last_running) {
            ([], Some(last)) => std::slice::from_ref(last),
            ([], None) => &unsampled,
            (running, _) => running,
        };

        let mut settled = Settled {
            cpu_seconds: shares.sampled + shares.system + unsampled_seconds,
            ..Settled::default()
        };
        let mut record = |observation: &Observation, activity, is_on_cpu, seconds: f64| {
            if seconds <= 0.0 {
                return;
            }
            // A thread that never ran in this interval made no progress, even if it waited for
            // storage, as on a file's lock.
            let is_alive = ran > 0.0 && !image.is_launcher;
            if is_alive && matches!(activity, Activity::Computing | Activity::Storage) {
                settled.progress_seconds += seconds;
            }
            let file = observation.file.as_deref().filter(|_| activity == observation.activity);
            let stack = &observation.frames;
            observer.recorder.add(Sample {
                thread: interval.row,
                stack,
                activity,
                is_on_cpu,
                file,
                seconds,
            });
        };
        let breakdown = &mut settled.breakdown;
        for (samples, seconds) in [(&self.running, shares.sampled), (&in_kernel, shares.system)] {
            for sample in samples {
                let seconds = seconds / samples.len() as f64;
                record(sample, sample.activity, true, seconds);
                add_sampled(breakdown, sample, seconds);
            }
        }
        record(&unsampled[0], Activity::Computing, true, unsampled_seconds);
        for sample in waiting_for_cpu {
            record(
                sample,
                Activity::CpuWait,
                false,
                shares.cpu_wait / waiting_for_cpu.len() as f64,
            );
        }
        record(&unsampled[0], Activity::Suspended, false, shares.suspended);
        let all_weights =
            self.blocked.iter().map(|(_, weight)| weight).sum::<f64>().max(f64::MIN_POSITIVE);
        for (blocked, weight) in &self.blocked {
            let seconds = shares.blocked * weight / all_weights;
            record(blocked, blocked.activity, false, seconds);
            if blocked.activity == Activity::Storage {
                breakdown.io_wait_seconds += seconds;
            } else if blocked.activity == Activity::Mpi {
                breakdown.mpi_wait_seconds += seconds;
            }
        }
        breakdown.cpu_wait_seconds = self.counters.waited - self.settled.waited;
        self.seconds_before_mpi += breakdown.sampled.total() + shares.blocked;
        // Decide whether this is a thread of the program that calls MPI. The MPI library's own
        // threads must not count: they use little CPU time, and are never asleep in an MPI call.
        let is_in_mpi = breakdown.sampled.mpi_seconds + breakdown.mpi_wait_seconds > 0.0;
        self.calls_mpi |= is_in_mpi
            && (self.index == 0 || breakdown.mpi_wait_seconds > 0.0 || ran > shares.blocked);
        if self.calls_mpi {
            breakdown.mpi_callers_seconds = std::mem::take(&mut self.seconds_before_mpi);
        }
        self.begin_interval(image, ran);
        settled
    }

    fn begin_interval(&mut self, image: &Image, ran: f64) {
        let length = self.counters.age - self.settled.age;
        let activity = self.last_blocked.as_ref().map(|blocked| blocked.activity);
        let is_main_and_awake =
            self.index == 0 && ran > 0.0 && activity != Some(Activity::Processes);
        self.is_active = !image.is_launcher
            && (is_main_and_awake
                || ran >= MIN_ACTIVE_SHARE * length && ran > 0.0
                || matches!(activity, None | Some(Activity::Storage)));
        let runnable = ran + self.counters.waited - self.settled.waited;
        self.is_steady = matches!(self.sampling, Sampling::Perf(_))
            && self.blocked.is_empty()
            && runnable >= MIN_STEADY_SHARE * length;
        self.settled = self.counters;
        self.running.clear();
        self.blocked.clear();
        self.has_deep_stack &= self.is_active;
    }
}
