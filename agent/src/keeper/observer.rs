//! Keeps the attempt's dossier: decides when to look at its processes, and writes down what its
//! `ranks`, the `profiler` and its own steps and marks show.

use std::collections::HashMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::{Duration, Instant};

use anthill_protocol::dossier::{
    Dossier, Effort, MAX_LABEL_BYTES, Moment, MomentKind, Pauses, RankUsage,
};
use anthill_protocol::{codec, disk};
use jiff::Timestamp;
use nix::unistd::Pid;
use procfs::process::Stat;

use super::profiler::{Profiler, YOUNG_DRAIN};
use super::ranks::Ranks;
use crate::attempt_dir::AttemptDir;
use crate::containment::{sparingly, tree};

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
    profiler: Profiler,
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
            profiler,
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

    /// Has the next check look, whatever that costs.
    pub(super) fn hurry(&mut self) {
        self.rests_until = Instant::now();
    }

    pub(super) fn check(&mut self) {
        self.check_among(|| tree::descendants(std::process::id() as i32));
    }

    /// `processes` gives parents before their children.
    pub(super) fn check_among(&mut self, processes: impl FnOnce() -> Vec<Stat>) {
        let now = Instant::now();
        if now >= self.rests_until {
            let scan = || self.profiler.scan(&self.ranks.scan(processes()));
            (self.scanned_at, self.rests_until) = (Some(now), sparingly(scan).1);
        }
        if now >= self.next_write {
            self.write(None);
            self.next_write = next_write();
        }
    }

    fn note(&mut self, kind: MomentKind, label: &str) -> Option<usize> {
        (self.moments.iter().filter(|moment| moment.kind == kind).count() < MAX_MOMENTS).then(
            || {
                let label = label[..label.floor_char_boundary(MAX_LABEL_BYTES)].into();
                self.moments.push(Moment { kind, label, at: Timestamp::now(), until: None });
                self.moments.len() - 1
            },
        )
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
            RankUsage { effort: seen.effort, mpi: seen.mpi, wrong_launcher, ..usage }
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
    pub(super) fn finish(mut self, output_tail: Option<String>) -> bool {
        self.profiler.scan(&[]);
        self.write(output_tail)
    }
}
