//! Keeps snapshots of where a job's threads were: during its longest stalls, and at its time limit.

use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{NodeSnapshot, SnapshotTrigger, ThreadStack};
use anthill_stacks::Recorder;
use jiff::{SignedDuration, Timestamp};

use super::stack::Observation;

/// A job has stalled on a node once it has made no progress there for this long.
const MIN_STALL: SignedDuration = SignedDuration::from_secs(10);
/// An interval has progress if the threads together computed or used storage for this share of it.
const MIN_PROGRESS_SHARE: f64 = 0.05;
const KEPT_STALLS: usize = 3;

/// Where one thread is.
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
    /// How many threads there were at the end of the last interval of a stall.
    threads_before: usize,
    /// Oldest first. The last one may be of a stall that still goes on.
    stalls: Vec<Snapshot>,
    at_timeout: Option<Snapshot>,
}

impl Snapshots {
    pub(super) fn new(now: Timestamp) -> Self {
        let (stalls, at_timeout, threads_before) = Default::default();
        Self { progressed_at: now, interval_ended_at: now, threads_before, stalls, at_timeout }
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
        self.at_timeout = Some(self.take(SnapshotTrigger::Timeout, now, positions));
    }

    /// Notes the end of an interval, and takes a snapshot if the job has stalled.
    pub(super) fn end_interval(
        &mut self,
        now: Timestamp,
        progress_seconds: f64,
        positions: impl FnOnce() -> Vec<Position>,
    ) {
        let length = now.duration_since(std::mem::replace(&mut self.interval_ended_at, now));
        if progress_seconds > MIN_PROGRESS_SHARE * length.as_secs_f64() {
            self.progressed_at = now;
        }
        if now.duration_since(self.progressed_at) < MIN_STALL {
            return;
        }
        let snapshot = self.take(SnapshotTrigger::Stall, now, positions());
        let threads = snapshot.positions.len();
        // While a job is being stopped, some of its threads have already gone.
        if threads < std::mem::replace(&mut self.threads_before, threads) || threads == 0 {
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
        let mut now = Timestamp::UNIX_EPOCH;
        let mut snapshots = Snapshots::new(now);
        let position = || Position {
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
        };
        for &(seconds, progress) in runs {
            for _ in 0..seconds {
                now += SignedDuration::from_secs(1);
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
    fn the_newest_stall_and_the_two_longest_before_it_are_kept() {
        let runs = [40, 12, 30, 20, 11].map(|seconds| [(seconds, 0.0), (1, 1.0)]);
        assert_eq!(stalls_after(runs.as_flattened()), [40, 30, 11]);
    }
}
