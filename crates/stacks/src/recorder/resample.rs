//! Thins out an interval's rare cells without bias.
//!
//! Cells above a threshold stay as they are. The rest of a row is laid end to end and sampled at even
//! steps, so the row's total is kept, and each cell's expected time is its true time. The cells of
//! one function lie together, so its time in the row is wrong by less than a step.

use std::hash::BuildHasher;

use rustc_hash::FxBuildHasher;

use crate::profile::{Cell, Interval, Row};

/// 2^64 divided by the golden ratio. Its multiples spread evenly, so the errors of successive
/// intervals cancel instead of adding up.
const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;
/// How much higher the threshold is for idle rows, which reports seldom show.
const IDLE_FACTOR: u64 = 16;

#[derive(Clone)]
pub(super) struct Resampler {
    phase: u64,
}

impl Resampler {
    /// Nodes have different seeds, so that their errors cancel too.
    pub(super) fn new(seed: u64) -> Self {
        Self { phase: seed }
    }

    /// Leaves at most `max_cells` cells, or else one in each row.
    pub(super) fn thin(
        &mut self,
        interval: &mut Interval,
        max_cells: usize,
        function_of: &impl Fn(u32) -> u32,
    ) {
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
            RareCells::of(row, high).resample(row, phase, function_of);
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

    fn resample(&self, row: &mut Row, phase: u64, function_of: &impl Fn(u32) -> u32) {
        let steps = self.steps();
        if steps >= self.count as u64 {
            return;
        }
        let mut rare: Vec<Cell> =
            row.cells.extract_if(.., |cell| cell.micros < self.threshold).collect();
        rare.sort_by_cached_key(|cell| (cell.path, function_of(cell.stack)));
        let step = self.micros / steps;
        let mut remainder = self.micros % steps;
        let mut points_left = steps;
        let mut next_point = ((u128::from(phase) * u128::from(step)) >> 64) as u64;
        let mut end = 0;
        for cell in rare {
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
