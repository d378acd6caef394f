//! Keeps snapshots of where a job's threads were: during its longest stalls, and at its time limit.

use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{NodeSnapshot, SnapshotTrigger, ThreadStack};
use anthill_stacks::Recorder;
use jiff::{SignedDuration, Timestamp};

use super::stack::Observation;
use crate::clock::shift_time;

/// A job has stalled on a node once it has made no progress there for this long.
const MIN_STALL: SignedDuration = SignedDuration::from_secs(10);
/// The share of an interval's length that is subtracted from its progress, because threads that
/// wait by spinning are sometimes sampled outside their wait. If [`STRAY_SHARE_OF_CPU_TIME`] of the
/// job's CPU time is more, that is subtracted instead, up to half of the interval's length.
const STRAY_SHARE_OF_TIME: f64 = 0.05;
const STRAY_SHARE_OF_CPU_TIME: f64 = 0.01;
/// How much progress must accumulate to end a stall. This is more than one sample at the slow rate,
/// so that a single stray sample does not.
const MIN_PROGRESS_SECONDS: f64 = 0.06;
const KEPT_STALLS: usize = 3;

/// What a job's threads did in one interval.
#[derive(Default)]
pub(super) struct Progress {
    /// The time spent computing or on storage.
    pub(super) useful_seconds: f64,
    pub(super) cpu_seconds: f64,
}

/// Where one thread is.
#[derive(Clone)]
pub(super) struct Position {
    pub(super) rank: Option<u32>,
    pub(super) command: String,
    pub(super) thread: u32,
    pub(super) observation: Observation,
    pub(super) waited: Duration,
}

pub(super) struct Snapshot {
    trigger: SnapshotTrigger,
    at: Timestamp,
    progressed_at: Timestamp,
    positions: Vec<Position>,
}

impl Snapshot {
    fn length(&self) -> SignedDuration {
        self.at.duration_since(self.progressed_at)
    }

    pub(super) fn named(&self, node: &Name, recorder: &Recorder) -> NodeSnapshot {
        let threads = self.positions.iter().map(|position| {
            let frames = position.observation.frames.iter().skip(1);
            ThreadStack {
                rank: position.rank,
                command: position.command.clone(),
                thread: position.thread,
                activity: position.observation.activity,
                frames: frames.map(|&frame| recorder.get(frame).clone()).collect(),
                waited_seconds: position.waited.as_secs_f64(),
            }
        });
        let Self { trigger, at, progressed_at, .. } = *self;
        NodeSnapshot { node: node.clone(), trigger, at, progressed_at, threads: threads.collect() }
    }
}

pub(super) struct Snapshots {
    progressed_at: Timestamp,
    interval_ended_at: Timestamp,
    /// The recent progress that has not yet added up to [`MIN_PROGRESS_SECONDS`].
    progress_seconds: f64,
    /// Oldest first. The last one may be of a stall that still goes on.
    stalls: Vec<Snapshot>,
    at_timeout: Option<Snapshot>,
}

impl Snapshots {
    pub(super) fn new(now: Timestamp) -> Self {
        let (stalls, at_timeout, progress_seconds) = Default::default();
        Self { progressed_at: now, interval_ended_at: now, progress_seconds, stalls, at_timeout }
    }

    pub(super) fn take(
        &self,
        trigger: SnapshotTrigger,
        at: Timestamp,
        positions: Vec<Position>,
    ) -> Snapshot {
        Snapshot { trigger, at, progressed_at: self.progressed_at, positions }
    }

    pub(super) fn keep_timeout(&mut self, now: Timestamp, positions: Vec<Position>) {
        // On a busy node, some threads may already have been stopped. If the job is stalled, the
        // stall's snapshot still has them all.
        let stall = self.stalls.last().filter(|stall| stall.progressed_at == self.progressed_at);
        let fuller = stall.filter(|stall| stall.positions.len() > positions.len());
        let positions = fuller.map_or(positions, |stall| stall.positions.clone());
        self.at_timeout = Some(self.take(SnapshotTrigger::Timeout, now, positions));
    }

    /// Notes the end of an interval, and takes a snapshot if the job has stalled.
    pub(super) fn end_interval(
        &mut self,
        now: Timestamp,
        progress: Progress,
        positions: impl FnOnce() -> Vec<Position>,
    ) {
        let length = now.duration_since(std::mem::replace(&mut self.interval_ended_at, now));
        let length = length.as_secs_f64();
        let stray = (STRAY_SHARE_OF_CPU_TIME * progress.cpu_seconds)
            .min(length / 2.0)
            .max(STRAY_SHARE_OF_TIME * length);
        self.progress_seconds = (self.progress_seconds + progress.useful_seconds - stray).max(0.0);
        if self.progress_seconds > MIN_PROGRESS_SECONDS {
            self.progress_seconds = 0.0;
            self.progressed_at = now;
        }
        if now.duration_since(self.progressed_at) < MIN_STALL {
            return;
        }
        let snapshot = self.take(SnapshotTrigger::Stall, now, positions());
        if snapshot.positions.is_empty() {
            return;
        }
        // If this stall's previous snapshot has more threads, keep it and only extend it. The job
        // is probably being stopped, and some of its threads have already gone.
        if let Some(last) = self.stalls.last_mut()
            && last.progressed_at == snapshot.progressed_at
            && last.positions.len() > snapshot.positions.len()
        {
            last.at = now;
            return;
        }
        self.stalls.pop_if(|last| last.progressed_at == snapshot.progressed_at);
        if self.stalls.len() == KEPT_STALLS
            && let Some(shortest) =
                (0..KEPT_STALLS).min_by_key(|&index| self.stalls[index].length())
        {
            self.stalls.remove(shortest);
        }
        self.stalls.push(snapshot);
    }

    pub(super) fn shift_times(&mut self, shift: SignedDuration) {
        let kept = self.stalls.iter_mut().chain(&mut self.at_timeout);
        let times = kept.flat_map(|snapshot| [&mut snapshot.at, &mut snapshot.progressed_at]);
        for at in times.chain([&mut self.progressed_at, &mut self.interval_ended_at]) {
            shift_time(at, shift);
        }
    }

    pub(super) fn kept(&self) -> impl Iterator<Item = &Snapshot> {
        self.stalls.iter().chain(&self.at_timeout)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::stacks::Activity;

    use super::*;

    /// The lengths of the stalls that are kept, after runs of seconds that each have some progress.
    fn stalls_after(runs: &[(i64, f64)]) -> Vec<i64> {
        stalls_on(1.0, runs)
    }

    fn position() -> Position {
        Position {
            rank: None,
            command: "solve".into(),
            thread: 0,
            observation: Observation {
                frames: [].into(),
                activity: Activity::Mpi,
                file: None,
                code: None,
                is_in_syscall: false,
            },
            waited: Duration::ZERO,
        }
    }

    fn stalls_on(cpu_seconds: f64, runs: &[(i64, f64)]) -> Vec<i64> {
        let mut now = Timestamp::UNIX_EPOCH;
        let mut snapshots = Snapshots::new(now);
        for &(seconds, useful_seconds) in runs {
            for _ in 0..seconds {
                now += SignedDuration::from_secs(1);
                let progress = Progress { useful_seconds, cpu_seconds };
                snapshots.end_interval(now, progress, || vec![position()]);
            }
        }
        snapshots.kept().map(|stall| stall.length().as_secs()).collect()
    }

    #[test]
    fn a_stall_is_10_s_with_no_more_than_5_percent_of_progress() {
        assert_eq!(stalls_after(&[(9, 0.0), (1, 1.0)]), [0; 0]);
        assert_eq!(stalls_after(&[(10, 0.04)]), [10]);
        assert_eq!(stalls_after(&[(30, 0.06)]), [0; 0]);
    }

    #[test]
    fn stray_samples_do_not_end_a_stall_but_one_working_rank_does() {
        assert_eq!(stalls_on(2.0, &[(5, 0.0), (1, 0.053), (6, 0.0)]), [12]);
        assert_eq!(stalls_on(32.0, &[(12, 0.3)]), [12]);
        assert_eq!(stalls_on(256.0, &[(12, 1.0)]), [0; 0]);
    }

    #[test]
    fn a_time_out_during_a_stall_keeps_the_threads_that_have_just_been_stopped() {
        for (useful_seconds, threads) in [(0.0, 2), (1.0, 1)] {
            let at = |second| Timestamp::from_second(second).unwrap();
            let mut snapshots = Snapshots::new(at(0));
            for (second, useful_seconds) in [(10, 0.0), (11, useful_seconds)] {
                let progress = Progress { useful_seconds, cpu_seconds: 1.0 };
                snapshots.end_interval(at(second), progress, || vec![position(); 2]);
            }
            snapshots.keep_timeout(at(12), vec![position()]);
            assert_eq!(snapshots.at_timeout.unwrap().positions.len(), threads);
        }
    }

    #[test]
    fn the_newest_stall_and_the_two_longest_before_it_are_kept() {
        let runs = [40, 12, 30, 20, 11].map(|seconds| [(seconds, 0.0), (1, 1.0)]);
        assert_eq!(stalls_after(runs.as_flattened()), [40, 30, 11]);
    }
}
