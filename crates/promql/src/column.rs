//! The intermediate form of a series: its values at all of a query's steps.

use std::ops::Range;

use crate::labels::{Labels, METRIC_NAME};
use crate::source::STALE;

/// Stands for a step at which a series has no value. Any other NaN is a value.
pub(crate) const ABSENT: f64 = STALE;

#[inline]
pub(crate) fn is_present(value: f64) -> bool {
    value.to_bits() != ABSENT.to_bits()
}

/// The evenly spaced times at which an expression is evaluated.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Steps {
    pub(crate) start_ms: i64,
    pub(crate) step_ms: i64,
    pub(crate) count: usize,
}

impl Steps {
    #[inline]
    pub(crate) fn time_ms(&self, step: usize) -> i64 {
        self.start_ms + self.step_ms * step as i64
    }

    pub(crate) fn end_ms(&self) -> i64 {
        self.time_ms(self.count.saturating_sub(1))
    }

    /// How many steps come before `time_ms`.
    pub(crate) fn before(&self, time_ms: i64) -> usize {
        match time_ms.saturating_sub(self.start_ms) {
            ..=0 => 0,
            _ if self.step_ms == 0 => self.count,
            since_ms => self.count.min(((since_ms - 1) / self.step_ms + 1) as usize),
        }
    }
}

/// One item for each of some consecutive steps. Most jobs last for a small part of a long query,
/// so an item for every step would waste most of its time and memory.
#[derive(Clone, Debug, Default)]
pub(crate) struct Span<T> {
    pub(crate) first: usize,
    pub(crate) items: Vec<T>,
}

impl<T: Clone> Span<T> {
    pub(crate) fn from_fn(steps: Range<usize>, item: impl FnMut(usize) -> T) -> Self {
        Self { first: steps.start, items: steps.map(item).collect() }
    }

    pub(crate) fn steps(&self) -> Range<usize> {
        self.first..self.first + self.items.len()
    }

    #[inline]
    pub(crate) fn get(&self, step: usize) -> Option<&T> {
        self.items.get(step.wrapping_sub(self.first))
    }

    /// Grows to include `steps`, with `filler` at each new step. Returns the items at `steps`, and
    /// the number of bytes added.
    pub(crate) fn cover(&mut self, steps: Range<usize>, filler: T) -> (&mut [T], usize) {
        let capacity = self.items.capacity();
        if self.items.is_empty() {
            self.first = steps.start;
        }
        if steps.start < self.first {
            self.items.splice(..0, std::iter::repeat_n(filler.clone(), self.first - steps.start));
            self.first = steps.start;
        }
        if steps.end > self.steps().end {
            self.items.resize(steps.end - self.first, filler);
        }
        let added_bytes = (self.items.capacity() - capacity) * size_of::<T>();
        (&mut self.items[steps.start - self.first..steps.end - self.first], added_bytes)
    }
}

impl Span<f64> {
    #[inline]
    pub(crate) fn value(&self, step: usize) -> Option<f64> {
        self.get(step).copied().filter(|&value| is_present(value))
    }

    /// The steps that have a value, each with its value.
    pub(crate) fn present(&self) -> impl Iterator<Item = (usize, f64)> {
        self.steps().zip(self.items.iter().copied()).filter(|&(_, value)| is_present(value))
    }

    /// Replaces each value with `change(step, value)`, which may be [`ABSENT`].
    #[inline]
    pub(crate) fn update(&mut self, change: impl Fn(usize, f64) -> f64) {
        for (step, value) in self.steps().zip(&mut self.items) {
            if is_present(*value) {
                *value = change(step, *value);
            }
        }
    }

    pub(crate) fn has_values(&self) -> bool {
        self.present().next().is_some()
    }
}

/// A series' labels, and whether the answer will leave out its metric name. As in Prometheus with
/// delayed name removal, the name stays until the end, so that outer expressions can still read it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Identity {
    pub(crate) labels: Labels,
    pub(crate) drops_name: bool,
}

impl Identity {
    pub(crate) fn new(labels: Labels) -> Self {
        Self { labels, drops_name: false }
    }

    /// Removes the metric name now, if it was to be removed.
    pub(crate) fn settle(&mut self) {
        if std::mem::take(&mut self.drops_name) {
            self.labels.remove(METRIC_NAME);
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Column {
    pub(crate) identity: Identity,
    pub(crate) values: Span<f64>,
}

impl Column {
    pub(crate) fn bytes(&self) -> usize {
        self.identity.labels.bytes() + self.values.items.capacity() * size_of::<f64>()
    }
}
