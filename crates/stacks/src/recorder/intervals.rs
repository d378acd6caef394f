//! Makes a run's intervals fewer and longer.

use crate::profile::{Interval, Row};

/// Puts rows in order, and joins those of the same thread and state.
pub(super) fn join_rows(rows: &mut Vec<Row>) {
    rows.sort_by_key(|row| (row.thread, row.state));
    rows.dedup_by(|next, kept| {
        let is_same = (next.thread, next.state) == (kept.thread, kept.state);
        if is_same {
            kept.rank_micros += next.rank_micros;
            kept.node_micros += next.node_micros;
            kept.cells.append(&mut next.cells);
        }
        is_same
    });
    rows.shrink_to_fit();
    rows.iter_mut().for_each(Row::join_cells);
}

/// Merges the shortest neighbours until `count` intervals are left. A boundary at a mark stays
/// unless marks would be more than three quarters of the boundaries.
pub(super) fn merge_intervals(intervals: &mut Vec<Interval>, count: usize) {
    let count = count.max(1);
    let Some((_, inner)) = intervals.split_last() else { return };
    let mut marks = inner.iter().filter(|interval| interval.ends_at_mark).count();
    let mut is_merged = vec![false; intervals.len()];
    while intervals.len() > count {
        let keeps_marks = 4 * marks <= 3 * (count - 1);
        let cost = |&first: &usize| {
            let is_kept = keeps_marks && intervals[first].ends_at_mark;
            (is_kept, intervals[first].span.hull(intervals[first + 1].span).micros())
        };
        let Some(first) = (0..intervals.len() - 1).min_by_key(cost) else { break };
        let mut second = intervals.remove(first + 1);
        let merged = &mut intervals[first];
        marks -= usize::from(merged.ends_at_mark);
        merged.span = merged.span.hull(second.span);
        merged.ends_at_mark = second.ends_at_mark;
        merged.rows.append(&mut second.rows);
        is_merged.remove(first + 1);
        is_merged[first] = true;
    }
    for (interval, _) in intervals.iter_mut().zip(is_merged).filter(|&(_, is_merged)| is_merged) {
        join_rows(&mut interval.rows);
    }
}
