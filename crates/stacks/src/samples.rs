//! The rows of a profile that a selection covers.

use anthill_protocol::api::stacks::{Clock, StackSelection};
use anthill_protocol::job::stacks::Activity;
use jiff::Timestamp;

use crate::profile::{Cell, NodeProfile, Row, Span, StackProfile, ThreadKey, seconds};

#[derive(Clone, Copy)]
pub(crate) struct SelectedRow<'a> {
    /// An index into the profile's nodes.
    pub node: usize,
    pub thread: &'a ThreadKey,
    pub row: &'a Row,
    /// The row's whole interval.
    pub interval: Span,
    /// How much of the interval is selected, from 0 to 1.
    pub fraction: f64,
    /// The selected part of the row's time.
    pub seconds: f64,
    /// Whether the row counts toward wall time. An idle row counts only if the selection asks for
    /// idle threads.
    pub is_shown: bool,
}

impl<'a> SelectedRow<'a> {
    pub(crate) fn activity(&self) -> Activity {
        self.row.state.activity
    }

    pub(crate) fn is_on(&self, clock: Clock) -> bool {
        match clock {
            Clock::Cpu => self.row.state.is_on_cpu,
            Clock::Wall => self.is_shown,
        }
    }

    /// The row's cells, each with its selected seconds.
    pub(crate) fn cells(&self) -> impl Iterator<Item = (&'a Cell, f64)> + use<'a> {
        let scale = seconds(1) * self.fraction;
        self.row.cells.iter().map(move |cell| (cell, cell.micros as f64 * scale))
    }
}

/// The selected time on a clock, summed over rows.
pub(crate) fn total_seconds(rows: &[SelectedRow], clock: Clock) -> f64 {
    rows.iter().filter(|row| row.is_on(clock)).fold(0.0, |sum, row| sum + row.seconds)
}

/// The part of `range` from the first of these rows to the last.
pub(crate) fn sampled_span(rows: &[SelectedRow], range: Span) -> Option<Span> {
    Some(rows.iter().map(|row| row.interval).reduce(Span::hull)?.intersection(range))
}

pub(crate) fn range_of(selection: &StackSelection) -> Span {
    Span {
        from: selection.from.unwrap_or(Timestamp::MIN).as_microsecond(),
        to: selection.to.unwrap_or(Timestamp::MAX).as_microsecond(),
    }
}

pub(crate) fn selects(selection: &StackSelection, node: &NodeProfile, key: &ThreadKey) -> bool {
    selection.rank.is_none_or(|rank| key.rank == Some(rank))
        && selection.thread.is_none_or(|thread| key.thread == thread)
        && selection.step.as_ref().is_none_or(|step| key.step.as_ref() == Some(step))
        && selection.command.as_ref().is_none_or(|command| key.command == *command)
        && selection.node.as_ref().is_none_or(|name| node.name == *name)
}

impl StackProfile {
    /// The rows of the selected threads in `range`, in order of node, thread and time.
    pub(crate) fn select(&self, selection: &StackSelection, range: Span) -> Vec<SelectedRow<'_>> {
        let mut rows = Vec::new();
        for (index, node) in self.nodes.iter().enumerate() {
            let first_row = rows.len();
            let first = node.intervals.partition_point(|interval| interval.span.to <= range.from);
            for interval in &node.intervals[first..] {
                let fraction = interval.span.fraction_in(range);
                if fraction == 0.0 {
                    break;
                }
                rows.extend(interval.rows.iter().filter_map(|row| {
                    let thread = &node.threads[row.thread as usize];
                    let is_asked_for = selection.thread.is_some()
                        || (selection.command.is_some() && thread.thread == 0);
                    selects(selection, node, thread).then(|| SelectedRow {
                        node: index,
                        thread,
                        row,
                        interval: interval.span,
                        fraction,
                        seconds: seconds(row.micros()) * fraction,
                        is_shown: is_asked_for || !row.state.is_idle,
                    })
                }));
            }
            rows[first_row..].sort_by_cached_key(|selected| selected.row.thread);
        }
        rows
    }
}

/// Splits selected rows into those of each thread.
pub(crate) fn by_thread<'a, 'p>(
    rows: &'a [SelectedRow<'p>],
) -> impl Iterator<Item = &'a [SelectedRow<'p>]> {
    rows.chunk_by(|a, b| (a.node, a.row.thread) == (b.node, b.row.thread))
}
