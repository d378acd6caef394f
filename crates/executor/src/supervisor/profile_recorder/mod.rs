//! Records the attempt profile. Decides when to scan the job's processes, and writes down their
//! ranks, the profiler's results, and the job's steps and marks.

mod oom;
mod parallel_io;
mod ranks;

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anthill_profiler::process::tree;
use anthill_profiler::sampling::{FAST_DRAIN_INTERVAL, Profiler};
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::job::Usage;
use anthill_protocol::job::attempt_profile::{
    AttemptProfile, MAX_LABEL_BYTES, Pauses, RankUsage, TimeBreakdown, TimelineEvent,
    TimelineEventKind,
};
use jiff::Timestamp;
use nix::unistd::Pid;
use procfs::process::Stat;

use crate::attempt::attempt_dir::AttemptDir;
use crate::containment::Cgroup;
use crate::usage::job_meter::run_throttled;
use oom::OomDetector;
use parallel_io::ParallelIo;
use ranks::RankTracker;

pub(super) use oom::OomCause;

/// The delay before the first scan. A job that ends sooner, and starts no ranks, is never scanned.
const FIRST_SCAN_DELAY: Duration = Duration::from_millis(100);
/// The profile is written this long before each whole second, so that the agent's sample reads
/// fresh data.
const WRITE_LEAD_TIME: Duration = Duration::from_millis(60);
/// The most steps, and separately the most marks, on the timeline. Later ones are dropped.
const MAX_TIMELINE_EVENTS: usize = 200;
const SHOWN_COMMANDS: usize = 24;

pub(super) struct ProfileRecorder<'a> {
    dir: &'a AttemptDir,
    pub(super) ranks: RankTracker,
    pub(super) pauses: Pauses,
    oom: OomDetector,
    /// The cause of the first out-of-memory kill.
    oom_cause: Option<OomCause>,
    profiler: Profiler,
    parallel_io: ParallelIo,
    /// The highest peak resident size of any one process that a scan has read.
    max_peak_rss: u64,
    /// The highest peak resident size in each rank, less the files that the process had mapped.
    rank_peak_rss: HashMap<u32, u64>,
    memory_peak_bytes: Option<u64>,
    timeline: Vec<TimelineEvent>,
    /// For each running task, the index of its step in the timeline.
    tasks: HashMap<Pid, usize>,
    scanned_at: Option<Instant>,
    /// The earliest time at which another scan fits in the CPU budget.
    next_scan_at: Instant,
    next_write: Instant,
    file: Option<File>,
}

fn next_write() -> Instant {
    let past = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
    let ahead = (past + WRITE_LEAD_TIME).subsec_nanos();
    Instant::now() + Duration::from_secs(1) - Duration::from_nanos(ahead.into())
}

impl<'a> ProfileRecorder<'a> {
    pub(super) fn new(dir: &'a AttemptDir) -> Self {
        let (ranks, profiler, timeline, tasks) = Default::default();
        let next_scan_at = Instant::now() + FIRST_SCAN_DELAY;
        let next_write = next_write();
        Self {
            dir,
            ranks,
            pauses: Pauses::default(),
            oom: OomDetector::default(),
            oom_cause: None,
            profiler,
            parallel_io: ParallelIo::default(),
            max_peak_rss: 0,
            rank_peak_rss: HashMap::new(),
            memory_peak_bytes: None,
            timeline,
            tasks,
            scanned_at: None,
            next_scan_at,
            next_write,
            file: None,
        }
    }

    /// A recorder for a job that Slurm has already started.
    pub(super) fn for_slurm_job(dir: &'a AttemptDir) -> Self {
        Self { ranks: RankTracker::for_slurm_job(), next_scan_at: Instant::now(), ..Self::new(dir) }
    }

    /// The latest time by which [`Self::check`] must next be called.
    pub(super) fn next_check_at(&self) -> Instant {
        let drain = self
            .scanned_at
            .filter(|_| self.profiler.has_fast_samplers())
            .map(|at| at + FAST_DRAIN_INTERVAL);
        drain.map_or(self.next_write, |drain| drain.max(self.next_scan_at).min(self.next_write))
    }

    pub(super) fn time_breakdown(&self) -> TimeBreakdown {
        self.profiler.all.breakdown
    }

    pub(super) fn uncounted_io_bytes(&self) -> [u64; 2] {
        self.parallel_io.bytes
    }

    /// Returns the cause, if the kernel has killed one of the job's processes for lack of memory.
    pub(super) fn check_oom(&mut self, cgroup: &Cgroup) -> Option<OomCause> {
        self.oom_cause = self.oom_cause.or_else(|| self.oom.check(cgroup, Instant::now()));
        self.oom_cause
    }

    /// Makes the next check scan the processes, regardless of the CPU budget.
    pub(super) fn force_scan(&mut self) {
        self.next_scan_at = Instant::now();
    }

    /// Scans the job and writes the profile, if either is due. `peak` computes the job's peak
    /// memory so far from the highest peak resident size and the job's processes.
    pub(super) fn check(&mut self, peak: impl FnOnce(u64, &[&Stat]) -> u64) {
        self.check_processes(|| tree::descendants(std::process::id() as i32), peak);
    }

    fn scan(&mut self, processes: Vec<Stat>, peak: impl FnOnce(u64, &[&Stat]) -> u64) {
        let now = Instant::now();
        let ranked = self.ranks.scan(processes);
        self.profiler.scan(&ranked, now);
        for (process, rank) in &ranked {
            let Some(rss) = tree::peak_rss(process.pid) else { continue };
            self.max_peak_rss = self.max_peak_rss.max(rss.bytes);
            if let Some(rank) = rank {
                let highest = self.rank_peak_rss.entry(*rank).or_default();
                *highest = rss.bytes.saturating_sub(rss.mapped_files).max(*highest);
            }
        }
        let processes = Vec::from_iter(ranked.iter().map(|(process, _)| process));
        self.memory_peak_bytes = Some(peak(self.max_peak_rss, &processes));
        self.parallel_io.scan(processes.into_iter(), now);
    }

    /// Like [`Self::check`], with the processes supplied by the caller, parents before their
    /// children.
    pub(super) fn check_processes(
        &mut self,
        processes: impl FnOnce() -> Vec<Stat>,
        peak: impl FnOnce(u64, &[&Stat]) -> u64,
    ) {
        let now = Instant::now();
        if now >= self.next_scan_at {
            self.next_scan_at = run_throttled(|| self.scan(processes(), peak)).1;
            self.scanned_at = Some(now);
        }
        if now >= self.next_write {
            self.write(None);
            self.next_write = next_write();
        }
    }

    fn add_event(&mut self, kind: TimelineEventKind, label: &str) -> Option<usize> {
        let at = Timestamp::now();
        if self.timeline.iter().filter(|event| event.kind == kind).count() < MAX_TIMELINE_EVENTS {
            let label = label[..label.floor_char_boundary(MAX_LABEL_BYTES)].into();
            self.timeline.push(TimelineEvent { kind, label, at, until: None });
            return Some(self.timeline.len() - 1);
        }
        let noun = if kind == TimelineEventKind::Step { "steps" } else { "marks" };
        let label = format!("{noun} after the first {MAX_TIMELINE_EVENTS} on a node are not shown");
        if !self.timeline.iter().any(|event| event.label == label) {
            self.timeline.push(TimelineEvent {
                kind: TimelineEventKind::Event,
                label,
                at,
                until: None,
            });
        }
        None
    }

    pub(super) fn mark(&mut self, label: &str) {
        self.add_event(TimelineEventKind::Mark, label);
        self.write(None);
    }

    /// Records the start of a task. A step lasts from the start of its first task on this node to
    /// the end of its last.
    pub(super) fn task_started(&mut self, pid: Pid, rank: Option<u32>, step: Option<&str>) {
        if let Some(rank) = rank {
            self.ranks.add_task(pid.as_raw(), rank);
        }
        if self.scanned_at.is_none() {
            self.force_scan();
        }
        let Some(step) = step else { return };
        let known = self
            .timeline
            .iter()
            .rposition(|one| one.kind == TimelineEventKind::Step && one.label == step);
        if let Some(place) = known.or_else(|| self.add_event(TimelineEventKind::Step, step)) {
            self.timeline[place].until = None;
            self.tasks.insert(pid, place);
        }
    }

    pub(super) fn task_ended(&mut self, pid: Pid) {
        if let Some(place) =
            self.tasks.remove(&pid).filter(|place| !self.tasks.values().any(|other| other == place))
        {
            self.timeline[place].until = Some(Timestamp::now());
        }
    }

    /// Writes the profile in place, as one checksummed record. Returns whether a profile was
    /// written.
    fn write(&mut self, output_tail: Option<String>) -> bool {
        let ranks = self.ranks.totals().map(|usage| {
            let seen = self.profiler.ranks.get(&usage.rank).copied().unwrap_or_default();
            let wrong_launcher =
                seen.mpi.and_then(|program| self.ranks.wrong_launcher(usage.rank, program));
            // Cap the rank's peak at the job's, which has better evidence of how much was mapped
            // files.
            let rss = self.rank_peak_rss.get(&usage.rank).copied().min(self.memory_peak_bytes);
            let memory_peak_bytes = usage.memory_peak_bytes.max(rss.unwrap_or(0));
            RankUsage {
                breakdown: seen.breakdown,
                mpi: seen.mpi,
                wrong_launcher,
                memory_peak_bytes,
                ..usage
            }
        });
        let attempt_profile = AttemptProfile {
            breakdown: self.profiler.all.breakdown,
            mpi: self.profiler.all.mpi,
            ranks: ranks.collect(),
            commands: self.profiler.busiest(SHOWN_COMMANDS).collect(),
            timeline: self.timeline.clone(),
            unsampled: self.profiler.why_unsampled(),
            output_tail,
            pauses: self.pauses,
            has_correct_weights: self.scanned_at.is_some(),
            memory_peak_bytes: self.scanned_at.and(self.memory_peak_bytes),
            uncounted_io_bytes: self.parallel_io.bytes,
            has_omitted_io: self.parallel_io.has_omitted_io,
            was_killed_below_limit: self.oom_cause == Some(OomCause::Node),
        };
        if self.scanned_at.is_none() && attempt_profile == AttemptProfile::default() {
            return false;
        }
        let mut record = Vec::new();
        disk::put_record(&mut record, &codec::encode(&attempt_profile));
        self.file = self.file.take().or_else(|| self.dir.create_attempt_profile().ok());
        self.file.as_ref().is_some_and(|file| file.write_all_at(&record, 0).is_ok())
    }

    /// Writes the final profile after every process has exited. Returns whether a profile was
    /// written.
    pub(super) fn finish(mut self, usage: &Usage, output_tail: Option<String>) -> bool {
        self.profiler.scan(&[], Instant::now());
        self.memory_peak_bytes = usage.memory_peak_bytes;
        self.write(output_tail)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn marks_and_their_labels_are_kept_up_to_their_limits_and_leave_room_for_steps() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = AttemptDir(scratch.path().into());
        let mut recorder = ProfileRecorder::new(&dir);
        recorder.mark(&"x".repeat(MAX_LABEL_BYTES));
        recorder.mark(&format!("{}é", "x".repeat(MAX_LABEL_BYTES - 1)));
        for number in 3..=MAX_TIMELINE_EVENTS + 2 {
            recorder.mark(&number.to_string());
        }
        recorder.task_started(Pid::this(), None, Some("step"));
        assert!(recorder.finish(&Usage::default(), None));
        let labels =
            Vec::from_iter(dir.attempt_profile().unwrap().timeline.into_iter().map(|it| it.label));
        assert_eq!([labels[0].len(), labels[1].len()], [MAX_LABEL_BYTES, MAX_LABEL_BYTES - 1]);
        let notice = "marks after the first 200 on a node are not shown";
        assert_eq!(labels[MAX_TIMELINE_EVENTS - 1..], ["200", notice, "step"]);
    }

    #[test]
    fn a_job_that_ends_before_the_first_scan_leaves_no_attempt_profile() {
        for is_scanned in [false, true] {
            let scratch = tempfile::tempdir().unwrap();
            let dir = AttemptDir(scratch.path().into());
            let mut recorder = ProfileRecorder::new(&dir);
            recorder.next_scan_at += Duration::from_secs(3600);
            if is_scanned {
                recorder.force_scan();
            }
            recorder.check_processes(Vec::new, |_, _| 7);
            let usage = Usage { memory_peak_bytes: Some(9), ..Usage::default() };
            assert_eq!(recorder.finish(&usage, None), is_scanned);
            let kept =
                dir.attempt_profile().map(|it| (it.has_correct_weights, it.memory_peak_bytes));
            assert_eq!(kept, is_scanned.then_some((true, Some(9))));
        }
    }

    #[test]
    fn an_attempt_profile_has_the_24_busiest_commands() {
        for (count, least_seconds) in [(24, 1.0), (25, 2.0)] {
            let scratch = tempfile::tempdir().unwrap();
            let dir = AttemptDir(scratch.path().into());
            let mut recorder = ProfileRecorder::new(&dir);
            recorder.profiler.commands.extend((1..=count).map(|n| (format!("c{n}"), f64::from(n))));
            assert!(recorder.finish(&Usage::default(), None));
            let commands = dir.attempt_profile().unwrap().commands;
            assert_eq!(commands.len(), 24);
            assert_eq!(commands.into_values().reduce(f64::min), Some(least_seconds));
        }
    }
}
