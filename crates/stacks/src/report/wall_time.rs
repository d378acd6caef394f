//! Averages the time of many threads into a wall time that adds up to how long they ran.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::StackSelection;
use anthill_protocol::job::stacks::{Activity, WallTime};

use crate::profile::{Span, seconds};
use crate::samples::{SelectedRow, by_thread, sampled_span};

/// The number of equal slices in which the nodes' time is averaged. Their own intervals cannot be
/// used, since those differ between nodes.
const SLICES: u64 = 256;
/// The weight, in the average over nodes, of time in which a node's processes have no rank and only
/// wait, as between steps. All other time has a weight of 1.
const WAITING_NODE_WEIGHT: f64 = 0.01;

/// Which of a row's times is averaged. A *row* is one thread's time in one activity, during one
/// interval.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Basis {
    /// The row's share of its node's wall time. This is used when whole nodes are selected.
    Node,
    /// The row's share of its rank's wall time. This is used when a rank or a step is selected.
    Rank,
    /// The row's own time, unless the row is hidden as idle.
    Shown,
    /// The row's own time, even if the thread was idle.
    Thread,
}

impl Basis {
    pub(super) fn of(selection: &StackSelection) -> Self {
        if selection.thread.is_some() || selection.command.is_some() {
            Self::Shown
        } else if selection.rank.is_some() || selection.step.is_some() {
            Self::Rank
        } else {
            Self::Node
        }
    }

    pub(super) fn counts(self, row: &SelectedRow) -> bool {
        row.is_shown || self == Self::Thread
    }
}

/// Computes the wall time of `runs` within `range`, which is a part of the report's `span`. Each
/// run is a slice of rows. One thread's rows must all be in the same run, and with [`Basis::Node`],
/// so must one node's.
pub(super) fn wall_time(
    runs: &[&[SelectedRow]],
    basis: Basis,
    range: Span,
    span: Span,
) -> WallTime {
    let spans = runs.iter().filter_map(|rows| sampled_span(rows, range));
    let Some(range) = spans.reduce(Span::hull) else { return WallTime::default() };
    let threads = || runs.iter().flat_map(|rows| by_thread(rows));
    let (mix, length) = match basis {
        Basis::Node => return of_nodes(runs, range, span),
        Basis::Rank => match of_ranks(threads(), true).or_else(|| of_ranks(threads(), false)) {
            Some(found) => found,
            None => of_threads(threads(), Basis::Thread),
        },
        Basis::Shown | Basis::Thread => of_threads(threads(), basis),
    };
    stretched(mix, length.min(range.seconds()))
}

/// The same mix of activities, with another total.
fn stretched(mut mix: WallTime, total_seconds: f64) -> WallTime {
    let old_total = mix.total();
    if old_total > 0.0 {
        Activity::ALL.into_iter().for_each(|activity| mix[activity] *= total_seconds / old_total);
    }
    mix
}

fn sum(rows: &[SelectedRow], seconds_of: impl Fn(&SelectedRow) -> f64) -> WallTime {
    let mut time = WallTime::default();
    rows.iter().for_each(|row| time[row.activity()] += seconds_of(row));
    time
}

/// Returns the sum of the ranks' times, and the time of the rank that ran longest. If `has_rank` is
/// false, only processes without a rank count, and those of each node are treated as one rank.
fn of_ranks<'a>(
    threads: impl Iterator<Item = &'a [SelectedRow<'a>]>,
    has_rank: bool,
) -> Option<(WallTime, f64)> {
    let mut mix = WallTime::default();
    let mut lengths = BTreeMap::<_, f64>::new();
    for rows in threads.filter(|rows| rows[0].thread.rank.is_some() == has_rank) {
        let time = sum(rows, |row| seconds(row.row.rank_micros) * row.fraction);
        *lengths.entry(process_of(&rows[0])).or_default() += time.total();
        mix += time;
    }
    Some((mix, lengths.into_values().fold(0.0, f64::max))).filter(|&(_, length)| length > 0.0)
}

/// Returns the sum of the threads' times, and how long they ran. A step lasts as long as its
/// longest thread, a rank as long as its steps together, and the longest rank gives the result.
fn of_threads<'a>(
    threads: impl Iterator<Item = &'a [SelectedRow<'a>]>,
    basis: Basis,
) -> (WallTime, f64) {
    let mut mix = WallTime::default();
    let mut steps = BTreeMap::<_, f64>::new();
    for rows in threads {
        mix += sum(rows, |row| if basis.counts(row) { row.seconds } else { 0.0 });
        let longest = steps.entry((process_of(&rows[0]), &rows[0].thread.step)).or_default();
        *longest = longest.max(rows.iter().map(|row| row.seconds).sum());
    }
    let mut lengths = BTreeMap::<_, f64>::new();
    for ((process, _), length) in steps {
        *lengths.entry(process).or_default() += length;
    }
    (mix, lengths.into_values().fold(0.0, f64::max))
}

/// A row's rank, or its node if it has none.
fn process_of(row: &SelectedRow) -> (Option<u32>, usize) {
    (row.thread.rank, if row.thread.rank.is_some() { 0 } else { row.node })
}

/// The time of one node's ranks, or of its processes without a rank, in an interval or a slice.
#[derive(Clone, Copy, Default)]
struct NodeTime {
    time: WallTime,
    /// The weight of this time in the average over nodes.
    weight: f64,
}

/// The [`NodeTime`]s of all nodes in one slice, combined.
#[derive(Clone, Copy, Default)]
struct SliceTime {
    weighted: WallTime,
    longest_seconds: f64,
}

/// Averages the nodes' time, slice by slice. The ranks account for as much of a slice as any node
/// had ranks running. The processes without a rank account for the rest.
fn of_nodes(runs: &[&[SelectedRow]], range: Span, span: Span) -> WallTime {
    let slice_micros = span.micros().div_ceil(SLICES).max(1);
    let slice = |index: usize| {
        let from = range.from + (index as u64 * slice_micros) as i64;
        Span { from, to: from + slice_micros as i64 }.intersection(range)
    };
    let count = range.micros().div_ceil(slice_micros) as usize;
    let mut slices = vec![[SliceTime::default(); 2]; count];
    let mut node_slices = vec![[NodeTime::default(); 2]; count];
    for rows in runs.iter().flat_map(|rows| rows.chunk_by(|a, b| a.node == b.node)) {
        for ((from, to, kind), whole) in node_intervals(rows) {
            let interval = Span { from, to };
            let first = Span { from: range.from, to: from }.micros() / slice_micros;
            for (index, parts) in node_slices.iter_mut().enumerate().skip(first as usize) {
                let fraction = interval.fraction_in(slice(index));
                if fraction == 0.0 {
                    break;
                }
                parts[kind].time += stretched(whole.time, whole.time.total() * fraction);
                parts[kind].weight += whole.weight * fraction;
            }
        }
        for (all, own) in slices.iter_mut().flatten().zip(node_slices.iter_mut().flatten()) {
            if own.weight > 0.0 {
                all.weighted += stretched(own.time, own.weight);
                all.longest_seconds = all.longest_seconds.max(own.time.total());
                *own = NodeTime::default();
            }
        }
    }
    let mut time = WallTime::default();
    for (index, [unranked, ranked]) in slices.into_iter().enumerate() {
        let rest = (slice(index).seconds() - ranked.longest_seconds).max(0.0);
        time += stretched(ranked.weighted, ranked.longest_seconds);
        time += stretched(unranked.weighted, unranked.longest_seconds.min(rest));
    }
    time
}

/// Sums one node's rows over whole intervals. The key's last part is 1 for ranks, and otherwise 0.
fn node_intervals(rows: &[SelectedRow]) -> BTreeMap<(i64, i64, usize), NodeTime> {
    let mut intervals = BTreeMap::<_, NodeTime>::new();
    for selected in rows.iter().filter(|selected| selected.row.node_micros > 0) {
        let SelectedRow { interval, thread, row, .. } = selected;
        let has_rank = thread.rank.is_some();
        let sum = intervals.entry((interval.from, interval.to, usize::from(has_rank))).or_default();
        let is_work = row.state.is_on_cpu || row.state.activity == Activity::Storage;
        let weight = if has_rank || is_work { 1.0 } else { WAITING_NODE_WEIGHT };
        sum.time[row.state.activity] += seconds(row.node_micros);
        sum.weight += weight * seconds(row.rank_micros.max(row.node_micros));
    }
    intervals
}
