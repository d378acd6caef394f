//! The closed intervals and their I/O, and how they are kept within a number of cells.

use std::cell::LazyCell;

use rustc_hash::FxHashSet;

use super::intervals::{join_rows, merge_intervals};
use super::paths::PathTable;
use super::resample::{Resampler, StackOrder};
use crate::profile::{Cell, Interval, IoEntry, MAX_INTERVALS, seconds};

/// Intervals are merged until the limit on cells allows this many for each row, on average.
const CELLS_PER_ROW: usize = 4;
/// The limit on I/O entries is the limit on cells divided by this.
const CELLS_PER_IO_ENTRY: usize = 8;
/// Once there are this many paths, the least used are folded into `FOLDER/*` until at most
/// [`KEPT_PATHS`] are left.
const FOLDED_PATHS: usize = 3_072;
const KEPT_PATHS: usize = 1_024;

#[derive(Clone)]
pub(super) struct History {
    pub intervals: Vec<Interval>,
    pub io: Vec<IoEntry>,
    pub paths: PathTable,
    resampler: Resampler,
    size: Size,
    /// The size after the last reduction. Very many threads can keep it above the limit.
    reduced_size: Size,
}

#[derive(Clone, Copy, Default)]
struct Size {
    rows: usize,
    cells: usize,
    io_entries: usize,
}

impl History {
    pub(super) fn new(seed: u64) -> Self {
        Self {
            intervals: Vec::new(),
            io: Vec::new(),
            paths: PathTable::new(),
            resampler: Resampler::new(seed),
            size: Size::default(),
            reduced_size: Size::default(),
        }
    }

    pub(super) fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.intervals.iter().flat_map(Interval::cells)
    }

    /// The least limit on cells at which nothing would be reduced.
    pub(super) fn size_in_cells(&self) -> usize {
        let Size { rows, cells, io_entries } = self.size;
        cells.max(rows * CELLS_PER_ROW).max(io_entries * CELLS_PER_IO_ENTRY)
    }

    pub(super) fn change_cells(&mut self, mut change: impl FnMut(&mut Cell)) {
        for row in self.intervals.iter_mut().flat_map(|interval| &mut interval.rows) {
            row.cells.iter_mut().for_each(&mut change);
            row.join_cells();
        }
        self.measure();
    }

    pub(super) fn push(&mut self, mut interval: Interval, io: impl Iterator<Item = IoEntry>) {
        join_rows(&mut interval.rows);
        self.size.rows += interval.rows.len();
        self.size.cells += cell_count(&interval);
        self.intervals.push(interval);
        self.io.extend(io);
        self.size.io_entries = self.io.len();
    }

    /// Shrinks any part of the history that has outgrown its limit. Each part is cut to three
    /// quarters of its limit, so that the next reduction is not needed soon.
    pub(super) fn keep_within(&mut self, max_cells: usize, order: StackOrder) {
        let is_over = |size: usize, reduced: usize, limit: usize| size > limit.max(reduced / 4 * 5);
        let Self { size, reduced_size: reduced, .. } = *self;
        if self.intervals.len() > MAX_INTERVALS
            || is_over(size.cells, reduced.cells, max_cells)
            || is_over(size.rows, reduced.rows, max_cells / CELLS_PER_ROW)
        {
            merge_intervals(&mut self.intervals, MAX_INTERVALS / 4 * 3);
            self.reduce_cells(max_cells / 4 * 3, order);
            self.reduced_size = Size { io_entries: reduced.io_entries, ..self.size };
        }
        if self.paths.len() >= FOLDED_PATHS {
            self.fold_paths(KEPT_PATHS);
        }
        if is_over(size.io_entries, reduced.io_entries, max_cells / CELLS_PER_IO_ENTRY) {
            self.reduce_io(max_cells / 4 * 3);
            self.reduced_size.io_entries = self.io.len();
        }
    }

    /// Merges intervals and resamples them until at most `max_cells` are left, or one in each row of
    /// a single interval.
    pub(super) fn reduce_cells(&mut self, max_cells: usize, order: StackOrder) {
        let max_rows = max_cells / CELLS_PER_ROW;
        self.measure();
        while self.size.rows > max_rows && self.intervals.len() > 1 {
            // Some intervals have more rows than others, so the estimate may be too low. At most
            // halve the number of intervals, and then measure again.
            let count = self.intervals.len();
            let estimate = count * max_rows / self.size.rows;
            merge_intervals(&mut self.intervals, estimate.max(count / 2));
            self.measure();
        }
        // Every row keeps one cell. The remaining cells are divided equally among the intervals, so
        // that a short phase keeps as much detail as a long one. What an interval does not need
        // goes to the fuller ones.
        let spare = |interval: &Interval| cell_count(interval) - interval.rows.len();
        let mut needs: Vec<usize> = self.intervals.iter().map(spare).collect();
        needs.sort_unstable();
        let mut room = max_cells.saturating_sub(self.size.rows);
        let mut allowed = usize::MAX;
        for (place, &needed) in needs.iter().enumerate() {
            let share = room / (needs.len() - place);
            if needed > share {
                allowed = share;
                break;
            }
            room -= needed;
        }
        let keys = LazyCell::new(|| order.keys());
        for interval in self.intervals.iter_mut().filter(|interval| spare(interval) > allowed) {
            self.resampler.thin(interval, interval.rows.len() + allowed, &keys);
        }
        self.measure();
    }

    /// Folds paths and joins entries in time, until the I/O is in proportion to `max_cells`.
    pub(super) fn reduce_io(&mut self, max_cells: usize) {
        let max_entries = max_cells / CELLS_PER_IO_ENTRY;
        if self.io.len() <= max_entries {
            return;
        }
        let mut path_count = self.paths.len();
        while path_count > 16 && self.io_pair_count() > max_entries / 4 * 3 {
            path_count = path_count * 2 / 3;
            self.fold_paths(path_count);
        }
        self.io.sort_by_key(|entry| (entry.thread, entry.path, entry.span.from));
        let intervals = &self.intervals;
        let interval_of = |at: i64| intervals.partition_point(|interval| interval.span.to <= at);
        for shift in 0..=usize::BITS - intervals.len().leading_zeros() {
            let key =
                |entry: &IoEntry| (entry.thread, entry.path, interval_of(entry.span.from) >> shift);
            self.io.dedup_by(|next, kept| {
                let is_same = key(next) == key(kept);
                if is_same {
                    kept.span = kept.span.hull(next.span);
                    kept.io += next.io;
                }
                is_same
            });
            if self.io.len() <= max_entries {
                break;
            }
        }
        self.size.io_entries = self.io.len();
    }

    fn io_pair_count(&self) -> usize {
        self.io.iter().map(|entry| (entry.thread, entry.path)).collect::<FxHashSet<_>>().len()
    }

    fn fold_paths(&mut self, count: usize) {
        // Score each path by the time waited for it, plus the time that its I/O would take on a
        // slow shared file system.
        let mut scores = vec![0.0; self.paths.len()];
        for cell in self.cells() {
            scores[cell.path as usize] += seconds(cell.micros);
        }
        for IoEntry { path, io, .. } in &self.io {
            scores[*path as usize] +=
                io.known_bytes() / 1e8 + io.opens / 1e3 + (io.reads + io.writes) / 1e5;
        }
        let renumbered = self.paths.fold(&scores, count);
        self.change_cells(|cell| cell.path = renumbered[cell.path as usize]);
        for entry in &mut self.io {
            entry.path = renumbered[entry.path as usize];
        }
    }

    fn measure(&mut self) {
        self.size.rows = self.intervals.iter().map(|interval| interval.rows.len()).sum();
        self.size.cells = self.intervals.iter().map(cell_count).sum();
    }
}

fn cell_count(interval: &Interval) -> usize {
    interval.rows.iter().map(|row| row.cells.len()).sum()
}
