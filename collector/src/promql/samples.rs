//! Joins one node's decoded blocks into whole series, as the PromQL engine takes them.

use std::collections::HashMap;
use std::ops::Range;

use anthill_promql::{Rollups, STALE, Samples, Selection, Statistic};
use anthill_protocol::telemetry::metric::{MetricKind, SeriesKey};
use anthill_protocol::telemetry::sample::MAX_STEP_SECONDS;

use crate::storage::column_request::DecodedBlocks;
use crate::storage::decoded_block::{BlockKind, Column, DecodedBlock};
use crate::storage::rollup_columns::{BUCKET_SECONDS, RollupBuckets};

pub(super) const BUCKET_MS: i64 = BUCKET_SECONDS * 1000;
/// A node's series end when it has sent no sample for this long.
pub(super) const STALE_AFTER_MS: i64 = MAX_STEP_SECONDS * 1000;

/// Consecutive rows of one block. There is at least one.
pub(super) struct Piece<'a> {
    block: &'a DecodedBlock,
    rows: Range<usize>,
}

impl Piece<'_> {
    fn kind(&self) -> BlockKind {
        self.block.id.0
    }

    fn first_ms(&self) -> i64 {
        self.block.times.at(self.rows.start)
    }

    fn last_ms(&self) -> i64 {
        self.block.times.at(self.rows.end - 1)
    }

    /// How long a row's values stay current if no other row follows.
    fn lifetime_ms(&self) -> i64 {
        if self.kind() == BlockKind::Chunk { STALE_AFTER_MS } else { BUCKET_MS + STALE_AFTER_MS }
    }
}

/// One node's rows in order of time, with each time once.
pub(super) struct NodeRows<'a> {
    pieces: Vec<Piece<'a>>,
}

/// A series' column in each piece that has it, with the index of that piece.
pub(super) type Parts<'a> = Vec<(usize, &'a Column)>;

impl<'a> NodeRows<'a> {
    pub(super) fn new(blocks: &'a DecodedBlocks, times_ms: &Range<i64>) -> Self {
        let whole = blocks.iter().map(|block| Piece { block, rows: block.times.within(times_ms) });
        let mut pieces = Vec::from_iter(whole.filter(|piece| !piece.rows.is_empty()));
        pieces.sort_by_key(Piece::first_ms);
        let precedes = |before: &Piece, after: &Piece| {
            let margin_ms = if after.kind() == BlockKind::Rollup { BUCKET_MS - 1 } else { 0 };
            before.last_ms() < after.first_ms() - margin_ms
        };
        if pieces.windows(2).all(|pair| precedes(&pair[0], &pair[1])) {
            return Self { pieces };
        }
        Self { pieces: interleave(&pieces, &rollup_buckets(blocks)) }
    }

    pub(super) fn has(&self, kind: BlockKind) -> bool {
        self.pieces.iter().any(|piece| piece.kind() == kind)
    }

    pub(super) fn last_ms(&self) -> Option<i64> {
        self.pieces.last().map(Piece::last_ms)
    }

    /// The periods in which the node was sending samples.
    pub(super) fn uptime(&self) -> Vec<Range<i64>> {
        let mut periods = Vec::<Range<i64>>::new();
        for piece in &self.pieces {
            for time_ms in piece.rows.clone().map(|row| piece.block.times.at(row)) {
                let end_ms = time_ms + piece.lifetime_ms() + 1;
                match periods.last_mut() {
                    Some(last) if time_ms < last.end => last.end = end_ms,
                    _ => periods.push(time_ms..end_ms),
                }
            }
        }
        periods
    }

    /// The node's series. Keys that differ only in how their values are stored are one series.
    pub(super) fn series(&self) -> Vec<Parts<'a>> {
        let mut indexes = HashMap::new();
        let mut all = Vec::<Parts>::new();
        for (number, piece) in self.pieces.iter().enumerate() {
            let block: &'a DecodedBlock = piece.block;
            for (position, column) in block.columns.iter().enumerate() {
                let SeriesKey { metric, job, labels, .. } = &*column.key;
                // Most blocks list the same series in the same order, which saves hashing them.
                let index = match all.get(position) {
                    Some(parts) if parts[0].1.key == column.key => position,
                    _ => *indexes.entry((metric, job, labels)).or_insert(all.len()),
                };
                match all.get_mut(index) {
                    Some(parts) => parts.push((number, column)),
                    None => all.push(vec![(number, column)]),
                }
            }
        }
        all
    }
}

fn rollup_buckets(blocks: &DecodedBlocks) -> RollupBuckets {
    fn seconds(block: &DecodedBlock) -> impl Iterator<Item = i64> {
        (0..block.times.count).map(|row| block.times.at(row).div_euclid(1000))
    }
    let counts = blocks.iter().flat_map(|it| seconds(it).zip(it.sample_counts.iter().copied()));
    let mut buckets = RollupBuckets::new(counts);
    for chunk in blocks.iter().filter(|block| block.id.0 == BlockKind::Chunk) {
        buckets.subtract(chunk.id.1, seconds(chunk));
    }
    buckets
}

/// Orders the rows of pieces that overlap. An overview is preferred to a rollup, because the query
/// reads overviews only when it needs what they have: counters' totals, and values at one moment.
fn interleave<'a>(pieces: &[Piece<'a>], rollup_buckets: &RollupBuckets) -> Vec<Piece<'a>> {
    let rows = pieces.iter().enumerate().flat_map(|(number, piece)| {
        piece.rows.clone().map(move |row| (piece.block.times.at(row), piece.kind(), number, row))
    });
    let mut rows = Vec::from_iter(rows);
    rows.sort();
    let mut ordered = Vec::<Piece>::new();
    let mut last_ms = i64::MIN;
    let buckets = rows.chunk_by(|a, b| a.0.div_euclid(BUCKET_MS) == b.0.div_euclid(BUCKET_MS));
    let chosen = buckets.flat_map(|rows| {
        let has = |kind| rows.iter().any(|row| row.1 == kind);
        let uses_rollup = has(BlockKind::Rollup)
            && !has(BlockKind::Overview)
            && rollup_buckets.contains(rows[0].0.div_euclid(1000));
        rows.iter().filter(move |(_, kind, ..)| (*kind == BlockKind::Rollup) == uses_rollup)
    });
    for &(time_ms, _, number, row) in chosen {
        if time_ms <= last_ms {
            continue;
        }
        last_ms = time_ms;
        let block = pieces[number].block;
        match ordered.last_mut() {
            Some(last) if std::ptr::eq(last.block, block) && last.rows.end == row => {
                last.rows.end += 1;
            }
            _ => ordered.push(Piece { block, rows: row..row + 1 }),
        }
    }
    ordered
}

/// The evenly spaced ends of a query's windows.
#[derive(Clone, Copy)]
pub(super) struct WindowEnds {
    last_ms: i64,
    step_ms: i64,
}

impl WindowEnds {
    /// The ends of the selection's windows, if only each window's last sample matters.
    pub(super) fn if_enough(selection: &Selection) -> Option<Self> {
        let ends = Self { last_ms: *selection.times_ms.end(), step_ms: selection.step_ms };
        matches!(selection.statistic, Statistic::Current | Statistic::Last).then_some(ends)
    }

    /// The ends that lie in `times_ms`.
    fn within(self, times_ms: Range<i64>) -> impl Iterator<Item = i64> {
        let first_ms = times_ms.start + (self.last_ms - times_ms.start).rem_euclid(self.step_ms);
        (first_ms..times_ms.end).step_by(self.step_ms as usize)
    }
}

/// Builds one series after another, reusing its memory.
#[derive(Default)]
pub(super) struct SeriesBuffer {
    /// If present, a sample that is not the last of any window may be left out.
    ends: Option<WindowEnds>,
    times_ms: Vec<i64>,
    values: Vec<f64>,
    /// How many raw samples each value represents. The list ends with the last value that comes
    /// from a rollup or an overview.
    counts: Vec<f64>,
    /// When the series goes stale unless it has another sample, or `None` if it is stale already.
    expires_ms: Option<i64>,
    /// A counter's latest total.
    total: f64,
    /// The index from which the values are running sums of rollups, which have no totals.
    summed_from: Option<usize>,
}

impl SeriesBuffer {
    pub(super) fn new(ends: Option<WindowEnds>) -> Self {
        Self { ends, ..Self::default() }
    }

    /// Whether the series ends in totals that were counted from an arbitrary start.
    pub(super) fn has_unanchored_totals(&self) -> bool {
        self.summed_from.is_some()
    }

    /// Joins a series' parts. If `is_open`, the series does not end with the node's last row.
    pub(super) fn fill(&mut self, rows: &NodeRows, parts: &Parts, is_open: bool) -> Samples<'_> {
        self.times_ms.clear();
        self.values.clear();
        self.counts.clear();
        self.expires_ms = None;
        self.total = 0.0;
        self.summed_from = None;
        for (position, &(number, column)) in parts.iter().enumerate() {
            self.append(&rows.pieces[number], column);
            let is_continued = parts.get(position + 1).is_some_and(|(next, _)| *next <= number + 1);
            match rows.pieces.get(number + 1) {
                Some(next) if !is_continued => self.end_by(next.first_ms()),
                None if !is_open => self.end_by(i64::MAX),
                _ => {}
            }
        }
        let until_ms = self.counts.len().checked_sub(1).map(|last| self.times_ms[last]);
        let rollups = until_ms.map(|until_ms| Rollups {
            interval_ms: BUCKET_MS,
            until_ms,
            counts: &self.counts,
        });
        Samples { times_ms: &self.times_ms, values: &self.values, rollups }
    }

    /// Marks the series as stale at `time_ms`, or earlier if its last sample expires before then.
    fn end_by(&mut self, time_ms: i64) {
        if self.times_ms.last() < Some(&time_ms)
            && let Some(expires_ms) = self.expires_ms.take()
        {
            self.times_ms.push(expires_ms.min(time_ms));
            self.values.push(STALE);
        }
    }

    fn append(&mut self, piece: &Piece, column: &Column) {
        let times = &piece.block.times;
        let kind = piece.kind();
        let lifetime_ms = piece.lifetime_ms();
        // The other rows of a series that is read less often only repeat its value.
        let interval_ms =
            if kind == BlockKind::Chunk { column.key.interval_seconds() * 1000 } else { 1000 };
        let is_increase = kind == BlockKind::Rollup && column.key.kind == MetricKind::Counter;
        let is_plain = column.is_full
            && interval_ms == 1000
            && !is_increase
            && times.even_step_ms().is_some_and(|step_ms| (1..=lifetime_ms).contains(&step_ms));
        for row in piece.rows.clone() {
            let time_ms = times.at(row);
            let value = column.at(row);
            if value.is_nan() {
                self.end_by(time_ms);
            } else if (interval_ms == 1000 || time_ms % interval_ms == 0)
                && self.times_ms.last() < Some(&time_ms)
            {
                if self.expires_ms.is_some_and(|expires_ms| expires_ms < time_ms) {
                    self.end_by(time_ms);
                }
                self.push(time_ms, value, is_increase);
                // After its first sample, a plain column needs none of these checks.
                if is_plain {
                    self.extend(piece, column, row + 1..piece.rows.end);
                }
                self.expires_ms = self.times_ms.last().map(|last_ms| last_ms + lifetime_ms + 1);
                if kind != BlockKind::Chunk {
                    let added = if is_plain { piece.rows.end - row } else { 1 };
                    self.counts.resize(self.values.len() - added, 1.0);
                    let count = BUCKET_SECONDS / column.key.interval_seconds();
                    self.counts.resize(self.values.len(), count as f64);
                }
                if is_plain {
                    return;
                }
            }
        }
    }

    fn extend(&mut self, piece: &Piece, column: &Column, rows: Range<usize>) {
        let first_ms = piece.block.times.at(rows.start);
        let step_ms = piece.block.times.even_step_ms().unwrap_or(0);
        let is_dense = piece.kind() == BlockKind::Chunk && !rows.is_empty();
        if let Some(ends) = self.ends.filter(|ends| is_dense && ends.step_ms > step_ms) {
            // The last row is kept too, because the series expires from that row's time.
            let ends = ends.within(first_ms..piece.last_ms());
            let kept = ends.map(|end_ms| rows.start + ((end_ms - first_ms) / step_ms) as usize);
            for row in kept.chain([rows.end - 1]) {
                self.times_ms.push(piece.block.times.at(row));
                self.values.push(column.at(row));
            }
        } else {
            self.times_ms.extend((0..rows.len() as i64).map(|row| first_ms + row * step_ms));
            match column.values.get(rows) {
                Some(values) if column.values.len() > 1 => self.values.extend_from_slice(values),
                _ => self.values.resize(self.times_ms.len(), column.at(0)),
            }
        }
        self.total = self.values.last().copied().unwrap_or(0.0);
    }

    fn push(&mut self, time_ms: i64, value: f64, is_increase: bool) {
        if is_increase {
            self.summed_from.get_or_insert(self.values.len());
            self.total += value;
        } else {
            if let Some(start) = self.summed_from.take() {
                self.anchor(start, value);
            }
            self.total = value;
        }
        self.times_ms.push(time_ms);
        self.values.push(self.total);
    }

    /// Rollups hold only a counter's increases, so the values from `start` on are sums from an
    /// arbitrary origin. This shifts them so that they lead up to `total`, the first real reading
    /// that follows. Otherwise the jump to `total` would look like a burst. If `total` is below the
    /// last sum, the counter was reset, and the sums that would become negative are left as they
    /// are.
    fn anchor(&mut self, start: usize, total: f64) {
        /// Rollups hold about seven digits, so a sum may be slightly too high without a reset.
        const TOLERANCE: f64 = 1e-5;
        let was_reset = total < self.total * (1.0 - TOLERANCE);
        let shift = if was_reset { total - self.total } else { (total - self.total).max(0.0) };
        for value in self.values[start..].iter_mut().filter(|value| **value + shift >= 0.0) {
            *value = (*value + shift).min(total);
        }
    }
}
