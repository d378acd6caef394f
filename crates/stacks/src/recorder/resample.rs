//! Reduces the number of an interval's cells without bias, by systematic resampling.
//!
//! Cells with at least a threshold of time stay as they are. A row's other cells are laid end to
//! end on a time line, which is sampled at even steps. This keeps the row's total, and each cell's
//! expected time is its true time.
//!
//! The total of any run of adjacent cells is wrong by less than one step, so the order matters.
//! Cells with the same frequent innermost function are placed together, which preserves that
//! function's self time. The rest are placed in the order of the call tree, which preserves their
//! callers' total times.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::profile::{Cell, Interval, Row};
use crate::tables::{StackNode, preorder};

/// 2^64 divided by the golden ratio. Its multiples spread evenly, so the errors of successive
/// intervals cancel instead of adding up.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// How much higher the threshold is for idle rows, which reports seldom show.
const IDLE_FACTOR: u64 = 16;

/// What is needed to put stacks in order.
#[derive(Clone, Copy)]
pub(super) struct StackOrder<'a> {
    pub stacks: &'a [StackNode],
    /// For each frame, a number that identifies its function.
    pub functions: &'a [u32],
}

#[derive(Clone, Copy, Default)]
pub(super) struct StackKey {
    innermost_function: u32,
    place_in_tree: u32,
}

impl StackOrder<'_> {
    pub(super) fn keys(self) -> Vec<StackKey> {
        let function_of = |&id: &u32| self.functions[self.stacks[id as usize].frame as usize];
        let mut ids = Vec::from_iter(1..self.stacks.len() as u32);
        ids.sort_by_cached_key(function_of);
        let mut keys = vec![StackKey::default(); self.stacks.len()];
        for (id, place_in_tree) in preorder(self.stacks, &ids).into_iter().zip(0..) {
            keys[id as usize] = StackKey { innermost_function: function_of(&id), place_in_tree };
        }
        keys
    }
}

#[derive(Clone)]
pub(super) struct Resampler {
    phase: u64,
}

impl Resampler {
    /// Creates a resampler. Give each node a different seed, so that the nodes' errors tend to
    /// cancel.
    pub(super) fn new(seed: u64) -> Self {
        Self { phase: seed }
    }

    /// Resamples the interval down to at most `max_cells` cells. Every row keeps at least one cell,
    /// even if that exceeds the limit.
    pub(super) fn thin(&mut self, interval: &mut Interval, max_cells: usize, keys: &[StackKey]) {
        let cells_at = |threshold: f64| -> usize {
            interval.rows.iter().map(|row| RareCells::of(row, threshold).cells_left(row)).sum()
        };
        let mut low = 1.0;
        let mut high = interval.rows.iter().map(Row::micros).max().unwrap_or(0) as f64 + 1.0;
        while high > low * 1.05 {
            let middle = (low * high).sqrt();
            if cells_at(middle) > max_cells { low = middle } else { high = middle }
        }
        self.phase = self.phase.wrapping_add(GOLDEN_STEP);
        for row in &mut interval.rows {
            let phase = self.phase.wrapping_add(FxBuildHasher.hash_one((row.thread, row.state)));
            RareCells::of(row, high).resample(row, phase, keys);
        }
    }
}

/// The cells of a row that are below the threshold.
struct RareCells {
    threshold: u64,
    count: usize,
    micros: u64,
}

impl RareCells {
    fn of(row: &Row, threshold: f64) -> Self {
        let factor = if row.state.is_idle { IDLE_FACTOR } else { 1 };
        let threshold = (threshold as u64).saturating_mul(factor);
        let mut rare = Self { threshold, count: 0, micros: 0 };
        for cell in &row.cells {
            let is_rare = cell.micros < threshold;
            rare.count += usize::from(is_rare);
            rare.micros += u64::from(is_rare) * cell.micros;
        }
        rare
    }

    fn steps(&self) -> u64 {
        self.micros.div_ceil(self.threshold)
    }

    fn cells_left(&self, row: &Row) -> usize {
        row.cells.len() - self.count + self.steps() as usize
    }

    fn resample(&self, row: &mut Row, phase: u64, keys: &[StackKey]) {
        let steps = self.steps();
        if steps >= self.count as u64 {
            return;
        }
        let rare = row.cells.extract_if(.., |cell| cell.micros < self.threshold).collect();
        let step = self.micros / steps;
        let mut remainder = self.micros % steps;
        let mut points_left = steps;
        let mut next_point = ((u128::from(phase) * u128::from(step)) >> 64) as u64;
        let mut end = 0;
        for cell in lay_out(rare, step, keys) {
            end += cell.micros;
            let points = end.saturating_sub(next_point).div_ceil(step).min(points_left);
            if points > 0 {
                let micros = points * step + std::mem::take(&mut remainder);
                row.cells.push(Cell { micros, ..cell });
                points_left -= points;
                next_point += points * step;
            }
        }
        row.join_cells();
    }
}

fn lay_out(mut cells: Vec<Cell>, step: u64, keys: &[StackKey]) -> impl Iterator<Item = Cell> {
    let function = |cell: &Cell| (cell.path, keys[cell.stack as usize].innermost_function);
    cells.sort_unstable_by_key(function);
    let mut placed = Vec::with_capacity(cells.len());
    for same in cells.chunk_by(|a, b| function(a) == function(b)) {
        let is_common = same.len() > 1 && same.iter().map(|cell| cell.micros).sum::<u64>() >= step;
        placed.extend(same.iter().map(|&cell| {
            let key = keys[cell.stack as usize];
            ((cell.path, is_common.then_some(key.innermost_function), key.place_in_tree), cell)
        }));
    }
    placed.sort_unstable_by_key(|&(place, _)| place);
    placed.into_iter().map(|(_, cell)| cell)
}
