//! Keeps the attempt's dossier: decides when to look at its processes, and writes down what its
//! `ranks`, the `profiler` and its own steps and marks show.

mod oom;
mod parallel_io;

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anthill_protocol::dossier::{
    Dossier, Effort, MAX_LABEL_BYTES, Moment, MomentKind, Pauses, RankUsage,
};
use anthill_protocol::job::Usage;
use anthill_protocol::{codec, disk};
use jiff::Timestamp;
use nix::unistd::Pid;
use procfs::process::Stat;

pub(super) use self::oom::OomCause;
use self::oom::OomWatch;
use self::parallel_io::ParallelIo;
use super::profiler::{Profiler, YOUNG_DRAIN};
use super::ranks::Ranks;
use crate::attempt_dir::AttemptDir;
use crate::containment::{Cgroup, sparingly, tree};

/// A job that ends sooner, and starts no ranks, costs no look at all.
const FIRST_SCAN: Duration = Duration::from_millis(100);
/// The dossier is written this long before each second, so that the agent's sample has it fresh.
const LEAD: Duration = Duration::from_millis(60);
/// Of steps, and of marks. The first so many are kept.
const MAX_MOMENTS: usize = 200;
const SHOWN_COMMANDS: usize = 24;

pub(super) struct Observer<'a> {
    dir: &'a AttemptDir,
    pub(super) ranks: Ranks,
    pub(super) pauses: Pauses,
    oom: OomWatch,
    /// Of the first kill for memory.
    oom_cause: Option<OomCause>,
    profiler: Profiler,
    parallel_io: ParallelIo,
    /// The highest high-water mark that a scan has read.
    highest_mark: u64,
    /// The same for each rank, less the files that the process had mapped.
    rank_marks: HashMap<u32, u64>,
    memory_peak_bytes: Option<u64>,
    moments: Vec<Moment>,
    /// For each running task, its step's place among the moments.
    tasks: HashMap<Pid, usize>,
    scanned_at: Option<Instant>,
    /// Until then, another scan would cost too much.
    rests_until: Instant,
    next_write: Instant,
    file: Option<File>,
}

fn next_write() -> Instant {
    let past = Duration::from_nanos(Timestamp::now().subsec_nanosecond().unsigned_abs().into());
    let ahead = (past + LEAD).subsec_nanos();
    Instant::now() + Duration::from_secs(1) - Duration::from_nanos(ahead.into())
}

impl<'a> Observer<'a> {
    pub(super) fn new(dir: &'a AttemptDir) -> Self {
        let (ranks, profiler, moments, tasks) = Default::default();
        let (rests_until, next_write) = (Instant::now() + FIRST_SCAN, next_write());
        Self {
            dir,
            ranks,
            pauses: Pauses::default(),
            oom: OomWatch::default(),
            oom_cause: None,
            profiler,
            parallel_io: ParallelIo::default(),
            highest_mark: 0,
            rank_marks: HashMap::new(),
            memory_peak_bytes: None,
            moments,
            tasks,
            scanned_at: None,
            rests_until,
            next_write,
            file: None,
        }
    }

    /// For a job that Slurm has started already.
    pub(super) fn of_slurms(dir: &'a AttemptDir) -> Self {
        Self { ranks: Ranks::of_slurms(), rests_until: Instant::now(), ..Self::new(dir) }
    }

    /// When it needs a [`Self::check`], whether or not the keeper does.
    pub(super) fn due(&self) -> Instant {
        let drain = self
            .scanned_at
            .filter(|_| self.profiler.has_young_threads())
            .map(|at| at + YOUNG_DRAIN);
        drain.map_or(self.next_write, |drain| drain.max(self.rests_until).min(self.next_write))
    }

    pub(super) fn effort(&self) -> Effort {
        self.profiler.all.effort
    }

    pub(super) fn uncounted_io_bytes(&self) -> [u64; 2] {
        self.parallel_io.bytes
    }

    /// Why the kernel has killed a process of the job for memory, if it has.
    pub(super) fn check_oom(&mut self, cgroup: &Cgroup) -> Option<OomCause> {
        self.oom_cause = self.oom_cause.or_else(|| self.oom.check(cgroup, Instant::now()));
        self.oom_cause
    }

    /// Has the next check look, whatever that costs.
    pub(super) fn hurry(&mut self) {
        self.rests_until = Instant::now();
    }

    /// `peak` gives the job's peak memory so far, from the highest mark and the job's processes.
    pub(super) fn check(&mut self, peak: impl FnOnce(u64, &[&Stat]) -> u64) {
        self.check_among(|| tree::descendants(std::process::id() as i32), peak);
    }

    fn scan(&mut self, processes: Vec<Stat>, peak: impl FnOnce(u64, &[&Stat]) -> u64) {
        let now = Instant::now();
        let ranked = self.ranks.scan(processes);
        self.profiler.scan(&ranked, now);
        for (process, rank) in &ranked {
            let Some(mark) = tree::high_water(process.pid) else { continue };
            self.highest_mark = self.highest_mark.max(mark.bytes);
            if let Some(rank) = rank {
                let highest = self.rank_marks.entry(*rank).or_default();
                *highest = mark.bytes.saturating_sub(mark.mapped_files).max(*highest);
            }
        }
        let processes = Vec::from_iter(ranked.iter().map(|(process, _)| process));
        self.memory_peak_bytes = Some(peak(self.highest_mark, &processes));
        self.parallel_io.scan(processes.into_iter(), now);
    }

    /// `processes` gives parents before their children.
    pub(super) fn check_among(
        &mut self,
        processes: impl FnOnce() -> Vec<Stat>,
        peak: impl FnOnce(u64, &[&Stat]) -> u64,
    ) {
        let now = Instant::now();
        if now >= self.rests_until {
            self.rests_until = sparingly(|| self.scan(processes(), peak)).1;
            self.scanned_at = Some(now);
        }
        if now >= self.next_write {
            self.write(None);
            self.next_write = next_write();
        }
    }

    fn note(&mut self, kind: MomentKind, label: &str) -> Option<usize> {
        let at = Timestamp::now();
        if self.moments.iter().filter(|moment| moment.kind == kind).count() < MAX_MOMENTS {
            let label = label[..label.floor_char_boundary(MAX_LABEL_BYTES)].into();
            self.moments.push(Moment { kind, label, at, until: None });
            return Some(self.moments.len() - 1);
        }
        let noun = if kind == MomentKind::Step { "steps" } else { "marks" };
        let label = format!("{noun} after the first {MAX_MOMENTS} on a node are not shown");
        if !self.moments.iter().any(|moment| moment.label == label) {
            self.moments.push(Moment { kind: MomentKind::Event, label, at, until: None });
        }
        None
    }

    pub(super) fn mark(&mut self, label: &str) {
        self.note(MomentKind::Mark, label);
        self.write(None);
    }

    /// A step lasts from the start of its first task here to the end of its last.
    pub(super) fn task_started(&mut self, pid: Pid, rank: Option<u32>, step: Option<&str>) {
        rank.into_iter().for_each(|rank| self.ranks.adopt(pid.as_raw(), rank));
        if self.scanned_at.is_none() {
            self.hurry();
        }
        let Some(step) = step else { return };
        let known =
            self.moments.iter().rposition(|one| one.kind == MomentKind::Step && one.label == step);
        if let Some(place) = known.or_else(|| self.note(MomentKind::Step, step)) {
            self.moments[place].until = None;
            self.tasks.insert(pid, place);
        }
    }

    pub(super) fn task_ended(&mut self, pid: Pid) {
        if let Some(place) =
            self.tasks.remove(&pid).filter(|place| !self.tasks.values().any(|other| other == place))
        {
            self.moments[place].until = Some(Timestamp::now());
        }
    }

    /// Returns whether there is a dossier. It is one checksummed record, written in place.
    fn write(&mut self, output_tail: Option<String>) -> bool {
        let ranks = self.ranks.totals().map(|usage| {
            let seen = self.profiler.ranks.get(&usage.rank).copied().unwrap_or_default();
            let wrong_launcher =
                seen.mpi.and_then(|program| self.ranks.wrong_launcher(usage.rank, program));
            // The job's peak rests on more evidence of what part of a mark was files.
            let mark = self.rank_marks.get(&usage.rank).copied().min(self.memory_peak_bytes);
            let memory_peak_bytes = usage.memory_peak_bytes.max(mark.unwrap_or(0));
            RankUsage {
                effort: seen.effort,
                mpi: seen.mpi,
                wrong_launcher,
                memory_peak_bytes,
                ..usage
            }
        });
        let dossier = Dossier {
            effort: self.profiler.all.effort,
            mpi: self.profiler.all.mpi,
            ranks: ranks.collect(),
            commands: self.profiler.busiest(SHOWN_COMMANDS).collect(),
            moments: self.moments.clone(),
            unsampled: self.profiler.why_unsampled(),
            output_tail,
            pauses: self.pauses,
            has_correct_weights: self.scanned_at.is_some(),
            memory_peak_bytes: self.scanned_at.and(self.memory_peak_bytes),
            uncounted_io_bytes: self.parallel_io.bytes,
            was_killed_below_limit: self.oom_cause == Some(OomCause::Node),
        };
        if self.scanned_at.is_none() && dossier == Dossier::default() {
            return false;
        }
        let mut record = Vec::new();
        disk::put_record(&mut record, &codec::encode(&dossier));
        self.file = self.file.take().or_else(|| self.dir.create_dossier().ok());
        self.file.as_ref().is_some_and(|file| file.write_all_at(&record, 0).is_ok())
    }

    /// For when every process has gone. Returns whether there is a dossier.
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
        let mut observer = Observer::new(&dir);
        observer.mark(&"x".repeat(MAX_LABEL_BYTES));
        observer.mark(&format!("{}é", "x".repeat(MAX_LABEL_BYTES - 1)));
        for number in 3..=MAX_MOMENTS + 2 {
            observer.mark(&number.to_string());
        }
        observer.task_started(Pid::this(), None, Some("step"));
        assert!(observer.finish(&Usage::default(), None));
        let labels = Vec::from_iter(dir.dossier().unwrap().moments.into_iter().map(|it| it.label));
        assert_eq!([labels[0].len(), labels[1].len()], [MAX_LABEL_BYTES, MAX_LABEL_BYTES - 1]);
        let notice = "marks after the first 200 on a node are not shown";
        assert_eq!(labels[MAX_MOMENTS - 1..], ["200", notice, "step"]);
    }

    #[test]
    fn a_job_that_ends_before_the_first_scan_leaves_no_dossier() {
        for is_scanned in [false, true] {
            let scratch = tempfile::tempdir().unwrap();
            let dir = AttemptDir(scratch.path().into());
            let mut observer = Observer::new(&dir);
            observer.rests_until += Duration::from_secs(3600);
            if is_scanned {
                observer.hurry();
            }
            observer.check_among(Vec::new, |_, _| 7);
            let usage = Usage { memory_peak_bytes: Some(9), ..Usage::default() };
            assert_eq!(observer.finish(&usage, None), is_scanned);
            let kept = dir.dossier().map(|it| (it.has_correct_weights, it.memory_peak_bytes));
            assert_eq!(kept, is_scanned.then_some((true, Some(9))));
        }
    }

    #[test]
    fn a_dossier_has_the_24_busiest_commands() {
        for (count, least_seconds) in [(24, 1.0), (25, 2.0)] {
            let scratch = tempfile::tempdir().unwrap();
            let dir = AttemptDir(scratch.path().into());
            let mut observer = Observer::new(&dir);
            observer.profiler.commands.extend((1..=count).map(|n| (format!("c{n}"), f64::from(n))));
            assert!(observer.finish(&Usage::default(), None));
            let commands = dir.dossier().unwrap().commands;
            assert_eq!(commands.len(), 24);
            assert_eq!(commands.into_values().reduce(f64::min), Some(least_seconds));
        }
    }
}
