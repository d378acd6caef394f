//! Decides where each second of wall time went.
//!
//! Most of a job's threads wait nearly always, and say nothing about why the job takes its time. So
//! each second of a rank is divided among its threads' work, and the waits of those threads that
//! take part in the work. Other waits count only for any part of the second that is left over. This
//! is decided while recording, because merged intervals no longer show what happened at the same
//! time.

use anthill_protocol::job::stacks::Activity;

use super::threads::ThreadTable;
use super::wait_kind::WaitKind;
use crate::profile::{Cell, Row, State, ThreadKey};

/// A waiting thread counts as taking part in the work only if it has worked for at least this share
/// of its life.
const MIN_DUTY: f64 = 0.02;
/// A waiting thread takes part in the work only if its recent work is at least this share of the
/// busiest thread's. A thread that waits at a barrier is exempt.
const MIN_RECENT_WORK: f64 = 0.05;
/// Each thread's recent work is halved whenever the busiest thread has worked for this long. Decay
/// follows work and not the clock, so that nothing is forgotten while the whole rank waits.
const HALF_LIFE_MICROS: f64 = 500_000.0;
/// If no more than this share of an interval is unexplained, the gap is treated as sampling error,
/// and other waits do not fill it.
const MIN_GAP: f64 = 0.1;
/// The names of a JVM's compiler and collector threads, which work in bursts beside the program.
const SERVICE_THREADS: [&str; 5] = ["C1 Compiler", "C2 Compiler", "GC Thread", "G1 ", "VM "];

pub(super) struct OpenSample {
    pub thread: u32,
    pub activity: Activity,
    pub is_on_cpu: bool,
    pub wait_kind: WaitKind,
    pub cell: Cell,
}

impl OpenSample {
    fn is_work(&self) -> bool {
        match self.activity {
            Activity::Computing | Activity::Mpi | Activity::Storage | Activity::CpuWait => true,
            Activity::Threads => false,
            _ => self.is_on_cpu,
        }
    }

    fn is_join(&self) -> bool {
        self.activity == Activity::Threads && self.wait_kind == WaitKind::Join
    }
}

/// How well a sample explains a rank's wall time, best first. Each tier counts only for the time
/// that the earlier tiers leave unexplained.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Tier {
    /// Work, or a wait of a thread that takes part in the work.
    Working,
    /// A main thread's wait, as that of `sleep 10` in a script.
    MainThread,
    /// A wait of a thread while another thread waits for it to finish, as when a worker downloads a
    /// file.
    Joined,
    /// A wait for a thread's end.
    Joining,
    /// A wait for a child or a pipe.
    Parent,
    Helper,
}

const TIERS: usize = Tier::Helper as usize + 1;

#[derive(Debug, Clone, Copy, Default)]
struct WorkRecord {
    life_micros: f64,
    work_micros: f64,
    recent_micros: f64,
    /// The number of intervals in which the thread worked. This tells a real worker from a pool's
    /// thread that spun once when it started.
    busy_intervals: u32,
}

impl WorkRecord {
    fn has_duty(&self) -> bool {
        self.work_micros >= MIN_DUTY * self.life_micros
    }
}

/// What one rank's threads did in the interval, or those of all the processes without a rank.
struct Group<'a> {
    samples: &'a [OpenSample],
    tiers: Vec<Tier>,
    /// For how much of the interval the group had a thread.
    present_micros: f64,
}

#[derive(Default)]
pub(super) struct WallShares {
    records: Vec<WorkRecord>,
}

impl WallShares {
    /// Turns the samples of an interval into its rows.
    pub(super) fn rows(
        &mut self,
        samples: &mut [OpenSample],
        threads: &ThreadTable,
        length_micros: u64,
    ) -> Vec<Row> {
        let length = length_micros as f64;
        self.records.resize(threads.keys.len(), WorkRecord::default());
        let group_of = |sample: &OpenSample| threads.groups[sample.thread as usize];
        samples.sort_unstable_by_key(|sample| (group_of(sample), sample.thread));
        let mut ranks: Vec<Group> = (samples.chunk_by(|a, b| group_of(a) == group_of(b)))
            .map(|samples| self.group(samples, &threads.keys, length))
            .collect();
        let has_unranked = samples.first().is_some_and(|sample| group_of(sample) == 0);
        let unranked = has_unranked.then(|| ranks.remove(0));

        let ranked_micros = ranks.iter().map(|rank| rank.present_micros).fold(0.0, f64::max);
        let rank_total: f64 = ranks.iter().map(|rank| rank.present_micros).sum();
        let mut rows = Vec::new();
        for rank in &ranks {
            rank.add_rows(ranked_micros / rank_total, &mut rows);
        }
        // While a rank runs, the script and the launcher only wait for it. So they get only the
        // part of the interval in which no rank ran.
        if let Some(mut unranked) = unranked {
            unranked.present_micros = unranked.present_micros.min(length - ranked_micros);
            unranked.add_rows(1.0, &mut rows);
        }
        rows
    }

    fn group<'a>(
        &mut self,
        samples: &'a [OpenSample],
        keys: &[ThreadKey],
        length: f64,
    ) -> Group<'a> {
        let sum = |samples: &[OpenSample], counts: fn(&OpenSample) -> bool| -> f64 {
            samples.iter().filter(|one| counts(one)).map(|one| one.cell.micros as f64).sum()
        };
        let threads: Vec<(usize, f64, f64)> = (samples.chunk_by(|a, b| a.thread == b.thread))
            .map(|own| (own[0].thread as usize, sum(own, |_| true), sum(own, OpenSample::is_work)))
            .collect();
        let most_work = threads.iter().map(|&(_, _, work)| work).fold(0.0, f64::max);
        let fade = (-most_work.min(length) / HALF_LIFE_MICROS).exp2();
        let mut longest_life = 0.0_f64;
        let mut most_recent = 0.0_f64;
        for (thread, life, work) in threads {
            let record = &mut self.records[thread];
            record.life_micros += life;
            record.work_micros += work;
            record.recent_micros = record.recent_micros * fade + work;
            record.busy_intervals += u32::from(work > MIN_DUTY * length);
            longest_life = longest_life.max(life);
            if record.has_duty() {
                most_recent = most_recent.max(record.recent_micros);
            }
        }
        let has_join = samples.iter().any(OpenSample::is_join);
        let tier = |sample: &OpenSample| {
            let thread = sample.thread as usize;
            tier_of(sample, &keys[thread], &self.records[thread], most_recent, has_join)
        };
        let is_whole = longest_life >= (1.0 - MIN_GAP) * length;
        let present_micros = if is_whole { length } else { longest_life };
        Group { samples, tiers: samples.iter().map(tier).collect(), present_micros }
    }
}

fn tier_of(
    sample: &OpenSample,
    key: &ThreadKey,
    record: &WorkRecord,
    most_recent_micros: f64,
    has_join: bool,
) -> Tier {
    if sample.is_work() || sample.is_on_cpu {
        return Tier::Working;
    }
    if sample.is_join() {
        return Tier::Joining;
    }
    if sample.activity == Activity::Processes {
        return Tier::Parent;
    }
    let is_main = key.thread == 0;
    let is_active = record.recent_micros >= MIN_RECENT_WORK * most_recent_micros
        && record.busy_intervals >= if is_main { 1 } else { 2 }
        && !SERVICE_THREADS.iter().any(|name| key.name.starts_with(name));
    if record.has_duty() && (is_active || sample.wait_kind == WaitKind::Barrier) {
        Tier::Working
    } else if is_main {
        Tier::MainThread
    } else if has_join && sample.activity != Activity::Threads {
        Tier::Joined
    } else {
        Tier::Helper
    }
}

impl Group<'_> {
    /// For each tier, the wall time that one microsecond of its samples stands for, or `None` if
    /// the tier does not count in this interval.
    fn weights(&self) -> [Option<f64>; TIERS] {
        let mut totals = [0.0; TIERS];
        for (sample, &tier) in self.samples.iter().zip(&self.tiers) {
            totals[tier as usize] += sample.cell.micros as f64;
        }
        let mut weights = [None; TIERS];
        let mut filled = 0.0;
        for (tier, total) in totals.into_iter().enumerate().filter(|&(_, total)| total > 0.0) {
            let gap = (self.present_micros - filled).max(0.0);
            if tier == Tier::Working as usize || gap > MIN_GAP * self.present_micros {
                weights[tier] = Some(gap.min(total) / total);
                filled += gap.min(total);
            }
        }
        let stretch = self.present_micros / filled.max(1.0);
        weights.map(|weight| weight.map(|weight| weight * stretch))
    }

    /// Appends the group's rows. `node_share` converts a share of the group's wall time to a share
    /// of the node's.
    fn add_rows(&self, node_share: f64, rows: &mut Vec<Row>) {
        let weights = self.weights();
        let mut weighed: Vec<(u32, State, f64, Cell)> = (self.samples.iter().zip(&self.tiers))
            .map(|(&OpenSample { thread, activity, is_on_cpu, cell, .. }, &tier)| {
                let weight = weights[tier as usize];
                let state = State { activity, is_on_cpu, is_idle: weight.is_none() };
                (thread, state, weight.unwrap_or(0.0) * cell.micros as f64, cell)
            })
            .collect();
        weighed.sort_unstable_by_key(|&(thread, state, ..)| (thread, state));
        rows.extend(weighed.chunk_by(|a, b| (a.0, a.1) == (b.0, b.1)).map(|same| {
            let (thread, state, ..) = same[0];
            let share: f64 = same.iter().map(|&(_, _, share, _)| share).sum();
            Row {
                thread,
                state,
                rank_micros: share.round() as u64,
                node_micros: (share * node_share).round() as u64,
                cells: same.iter().map(|&(.., cell)| cell).collect(),
            }
        }));
    }
}
