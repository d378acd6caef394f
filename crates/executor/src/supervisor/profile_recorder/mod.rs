//! Records the attempt profile. Decides when to scan the job's processes, and writes down their
//! ranks, the profiler's results, and the job's steps and marks.

mod oom;
mod parallel_io;
mod profilers;
mod ranks;

use std::collections::HashMap;
use std::fs::File;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anthill_profiler::clock::{StepDetector, shift_time};
use anthill_profiler::process::tree;
use anthill_profiler::sampling::Membership;
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::job::Usage;
use anthill_protocol::job::attempt_profile::{
    AttemptProfile, MAX_LABEL_BYTES, Pauses, RankUsage, TimeBreakdown, TimelineEvent,
    TimelineEventKind,
};
use anthill_protocol::job::steps::StepLog;
use jiff::Timestamp;
use nix::unistd::Pid;
use procfs::process::Stat;

use super::profiler_process::Command;
use crate::attempt::attempt_dir::AttemptDir;
use crate::attempt::mpi_support::MpiSupport;
use crate::containment::Cgroup;
use crate::usage::job_meter::run_throttled;
use oom::OomDetector;
use parallel_io::ParallelIo;
use ranks::RankTracker;

pub(super) use oom::OomCause;
pub(super) use profilers::{Profilers, Work};

/// The delay before the first scan. A job that ends sooner, and starts no ranks, is never scanned.
const FIRST_SCAN_DELAY: Duration = Duration::from_millis(100);
/// Between the scans that precede each write, the pause after a scan is the age of the job's newest
/// task divided by this.
const SCAN_AGE_DIVISOR: u32 = 10;
/// The profile is written this long before each whole second, so that the agent's sample reads
/// fresh data.
const WRITE_LEAD_TIME: Duration = Duration::from_millis(60);
/// The most steps, and separately the most marks, on the timeline. Later ones are dropped.
const MAX_TIMELINE_EVENTS: usize = 200;

pub(super) struct ProfileRecorder<'a> {
    dir: &'a AttemptDir,
    pub(super) ranks: RankTracker,
    pub(super) pauses: Pauses,
    /// The job's steps, which are set only for the final profile, since they can be large.
    pub(super) steps: StepLog,
    oom: OomDetector,
    /// The cause of the first out-of-memory kill.
    oom_cause: Option<OomCause>,
    profilers: Profilers,
    is_frozen: bool,
    /// The CPU time of all the job's processes at the last scan.
    cpu_seconds: Option<f64>,
    parallel_io: ParallelIo,
    /// The highest peak resident size of any one process that a scan has read.
    max_peak_rss: u64,
    memory_peak_bytes: Option<u64>,
    timeline: Vec<TimelineEvent>,
    clock: StepDetector,
    /// For each running task, the index of its step in the timeline.
    tasks: HashMap<Pid, usize>,
    scanned_at: Option<Instant>,
    /// The earliest time at which another scan fits in the CPU budget.
    next_scan_at: Instant,
    /// When the newest task started, or a scan was last forced.
    changed_at: Instant,
    next_write: Instant,
    file: Option<File>,
}

fn next_write() -> Instant {
    let past = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
    let ahead = (past + WRITE_LEAD_TIME).subsec_nanos();
    Instant::now() + Duration::from_secs(1) - Duration::from_nanos(ahead.into())
}

impl<'a> ProfileRecorder<'a> {
    pub(super) fn new(dir: &'a AttemptDir, profilers: Profilers) -> Self {
        let (timeline, tasks) = Default::default();
        // A Slurm job or a reservation already has running processes, so scan it at once.
        let (ranks, next_scan_at) = match profilers.work() {
            Work::OwnJob => (RankTracker::default(), Instant::now() + FIRST_SCAN_DELAY),
            Work::SlurmJob | Work::Reservation => (RankTracker::for_slurm_job(), Instant::now()),
        };
        let next_write = next_write();
        Self {
            dir,
            ranks,
            pauses: Pauses::default(),
            steps: StepLog::default(),
            oom: OomDetector::default(),
            oom_cause: None,
            profilers,
            is_frozen: false,
            cpu_seconds: None,
            parallel_io: ParallelIo::default(),
            max_peak_rss: 0,
            memory_peak_bytes: None,
            timeline,
            clock: StepDetector::starting_now(),
            tasks,
            scanned_at: None,
            next_scan_at,
            changed_at: Instant::now(),
            next_write,
            file: None,
        }
    }

    /// The latest time by which [`Self::check`] must next be called.
    pub(super) fn next_check_at(&self) -> Instant {
        self.next_write
    }

    /// The descriptors that become readable when [`Self::receive`] must be called.
    pub(super) fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.profilers.descriptors()
    }

    /// Handles the profiler's messages. Returns whether its totals have changed.
    pub(super) fn receive(&mut self) -> bool {
        let has_new_totals = self.profilers.receive(self.dir);
        if has_new_totals {
            self.write(None);
        }
        has_new_totals
    }

    /// Tells the profiler that the job is asleep, and will be checked less often.
    pub(super) fn doze(&mut self) {
        self.profilers.send(&Command::Doze);
    }

    pub(super) fn set_frozen(&mut self, is_frozen: bool) {
        if std::mem::replace(&mut self.is_frozen, is_frozen) != is_frozen {
            self.profilers.send(&Command::SetFrozen(is_frozen));
        }
    }

    /// Has the stack profile saved soon, with a snapshot of where the threads are.
    pub(super) fn save_stacks(&mut self) {
        self.profilers.send(&Command::SendProfile);
    }

    /// Keeps a snapshot of where the threads were when the job reached its time limit.
    pub(super) fn note_timeout(&mut self) {
        self.profilers.send(&Command::Timeout);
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
        self.changed_at = self.next_scan_at;
    }

    /// Scans the job and writes the profile, if either is due. `peak` computes the job's peak
    /// memory so far from the highest peak resident size and the job's processes.
    pub(super) fn check(&mut self, peak: impl FnOnce(u64, &[&Stat]) -> u64) {
        let list = || {
            let supervisor = tree::stat(std::process::id() as i32);
            let processes = tree::descendants(std::process::id() as i32);
            let cpu_usec = supervisor.map_or(0, |it| tree::total_cpu_usec(&it, &processes));
            (processes, cpu_usec)
        };
        self.check_processes(list, peak);
    }

    /// Each process with its rank, and with the step of the task that it descends from.
    fn memberships<'p>(&self, ranked: &'p [(Stat, Option<u32>)]) -> Vec<(&'p Stat, Membership)> {
        let mut steps = HashMap::<i32, usize>::new();
        let with_membership = ranked.iter().map(|(process, rank)| {
            let own = self.tasks.get(&Pid::from_raw(process.pid));
            let step = own.or(steps.get(&process.ppid)).copied();
            steps.extend(step.map(|step| (process.pid, step)));
            (
                process,
                Membership {
                    rank: *rank,
                    step: step.map(|step| self.timeline[step].label.clone()),
                },
            )
        });
        with_membership.collect()
    }

    fn scan(
        &mut self,
        (processes, cpu_usec): (Vec<Stat>, u64),
        peak: impl FnOnce(u64, &[&Stat]) -> u64,
    ) {
        let now = Instant::now();
        let ranked = self.ranks.scan(processes);
        self.cpu_seconds = Some(cpu_usec as f64 / 1e6);
        self.profilers.set_processes(self.memberships(&ranked));
        if self.scanned_at.is_none() && self.is_frozen {
            self.profilers.send(&Command::SetFrozen(true));
        }
        let mut readings = HashMap::<u32, Vec<_>>::new();
        for (process, rank) in &ranked {
            let Some(rss) = tree::peak_rss(process.pid) else { continue };
            self.max_peak_rss = self.max_peak_rss.max(rss.bytes);
            if let Some(rank) = rank {
                readings.entry(*rank).or_default().push((process.pid, rss));
            }
        }
        for (rank, readings) in readings {
            self.ranks.spikes.entry(rank).or_default().observe(readings);
        }
        let processes = Vec::from_iter(ranked.iter().map(|(process, _)| process));
        self.memory_peak_bytes = Some(peak(self.max_peak_rss, &processes));
        self.parallel_io.scan(processes.into_iter(), now);
    }

    /// Like [`Self::check`], with the caller supplying the processes, parents before their
    /// children, and the job's CPU time in microseconds.
    pub(super) fn check_processes(
        &mut self,
        processes: impl FnOnce() -> (Vec<Stat>, u64),
        peak: impl FnOnce(u64, &[&Stat]) -> u64,
    ) {
        let now = Instant::now();
        let pause = (now - self.changed_at) / SCAN_AGE_DIVISOR;
        let is_due = now >= self.next_write
            || self.scanned_at.is_none_or(|at| at <= self.changed_at || now - at >= pause);
        if is_due && now >= self.next_scan_at {
            self.next_scan_at = run_throttled(|| self.scan(processes(), peak)).1;
            self.scanned_at = Some(now);
        }
        if now >= self.next_write {
            self.end_interval(None);
            self.write(None);
            self.next_write = next_write();
        }
    }

    fn end_interval(&mut self, mark: Option<Timestamp>) {
        let cpu_seconds = self.profilers.attributable(self.cpu_seconds);
        self.profilers.send(&Command::EndInterval { cpu_seconds, mark });
        if self.profilers.take_slurm_timeout(Timestamp::now()) {
            self.note_timeout();
        }
    }

    /// If the wall clock has been set, shifts the timeline by the same amount.
    fn follow_clock(&mut self) {
        let Some(shift) = self.clock.take_shift() else { return };
        for TimelineEvent { at, until, .. } in &mut self.timeline {
            std::iter::once(at).chain(until).for_each(|at| shift_time(at, shift));
        }
    }

    fn add_event(&mut self, kind: TimelineEventKind, label: &str) -> Option<usize> {
        self.follow_clock();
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
        if let Some(place) = self.add_event(TimelineEventKind::Mark, label) {
            self.end_interval(Some(self.timeline[place].at));
        }
        self.write(None);
    }

    /// Records the start of a task. A step lasts from the start of its first task on this node to
    /// the end of its last.
    pub(super) fn task_started(
        &mut self,
        pid: Pid,
        rank: Option<(u32, MpiSupport)>,
        step: Option<&str>,
    ) {
        if let Some((rank, mpi)) = rank {
            self.ranks.add_task(pid.as_raw(), rank, mpi);
        }
        self.changed_at = Instant::now();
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
            self.follow_clock();
            self.timeline[place].until = Some(Timestamp::now());
        }
    }

    /// Writes the profile in place, as one checksummed record. Returns whether a profile was
    /// written.
    fn write(&mut self, output_tail: Option<String>) -> bool {
        self.follow_clock();
        let totals = self.profilers.totals();
        let ranks = self.ranks.totals().map(|usage| {
            let seen = totals.ranks.get(&usage.rank).copied().unwrap_or_default();
            let wrong_launcher =
                seen.mpi.and_then(|program| self.ranks.wrong_launcher(usage.rank, program));
            // Cap the rank's peak at the job's, which has better evidence of how much was mapped
            // files.
            let spike = self.ranks.spikes.get(&usage.rank).map(|spikes| spikes.highest_bytes);
            let rss = spike.min(self.memory_peak_bytes);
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
            breakdown: totals.all.breakdown,
            mpi: totals.all.mpi,
            ranks: ranks.collect(),
            commands: totals.busiest_commands(),
            timeline: self.timeline.clone(),
            unsampled: totals.unsampled.clone(),
            output_tail,
            pauses: self.pauses,
            steps: self.steps.clone(),
            lacks_steps: false,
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

    /// Waits for the profiler's last results, once every process has exited.
    pub(super) fn stop_sampling(&mut self, usage: &Usage) -> TimeBreakdown {
        self.profilers.finish(usage.cpu_seconds, self.dir);
        self.profilers.totals().all.breakdown
    }

    /// Writes the final profile after every process has exited. Returns whether a profile was
    /// written.
    pub(super) fn finish(mut self, usage: &Usage, output_tail: Option<String>) -> bool {
        self.memory_peak_bytes = usage.memory_peak_bytes;
        self.write(output_tail)
    }
}

#[cfg(test)]
mod tests {
    use anthill_profiler::sampling::Subject;

    use super::*;

    fn recorder(dir: &AttemptDir) -> ProfileRecorder<'_> {
        let node = "node-1".parse().unwrap();
        let subject = Subject { node, job_nodes: 1, started_at: Timestamp::now(), ancestor: None };
        ProfileRecorder::new(dir, Profilers::new(Work::OwnJob, subject, None))
    }

    #[test]
    fn marks_and_their_labels_are_kept_up_to_their_limits_and_leave_room_for_steps() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = AttemptDir(scratch.path().into());
        let mut recorder = recorder(&dir);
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
    fn the_pause_after_a_scan_is_a_tenth_of_the_newest_tasks_age() {
        let is_scanned_after = |pause_seconds| {
            let scratch = tempfile::tempdir().unwrap();
            let dir = AttemptDir(scratch.path().into());
            let mut recorder = recorder(&dir);
            let now = Instant::now();
            recorder.next_scan_at = now;
            recorder.next_write = now + Duration::from_secs(3600);
            recorder.changed_at = now - Duration::from_secs(30);
            recorder.scanned_at = Some(now - Duration::from_secs(pause_seconds));
            recorder.check_processes(Default::default, |_, _| 7);
            recorder.memory_peak_bytes.is_some()
        };
        assert_eq!([1, 4].map(is_scanned_after), [false, true]);
    }

    #[test]
    fn a_job_that_ends_before_the_first_scan_leaves_no_attempt_profile() {
        for is_scanned in [false, true] {
            let scratch = tempfile::tempdir().unwrap();
            let dir = AttemptDir(scratch.path().into());
            let mut recorder = recorder(&dir);
            recorder.next_scan_at += Duration::from_secs(3600);
            if is_scanned {
                recorder.force_scan();
            }
            recorder.check_processes(Default::default, |_, _| 7);
            let usage = Usage { memory_peak_bytes: Some(9), ..Usage::default() };
            assert_eq!(recorder.finish(&usage, None), is_scanned);
            let kept =
                dir.attempt_profile().map(|it| (it.has_correct_weights, it.memory_peak_bytes));
            assert_eq!(kept, is_scanned.then_some((true, Some(9))));
        }
    }
}
