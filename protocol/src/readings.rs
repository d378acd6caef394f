//! A node's newest values, for whatever acts on them at once instead of reading history.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::metric::SeriesKey;
use crate::sample::Sample;

#[derive(Debug, Clone, Default)]
pub struct Readings {
    /// The monotonic clock that rates divide by.
    pub clock_ms: i64,
    /// Shared from one second to the next for as long as it stays the same.
    pub keys: Arc<[SeriesKey]>,
    /// A counter's is its total. NaN is unknown.
    pub values: Vec<f64>,
}

impl Readings {
    /// Takes on the sample's values of these metrics.
    pub fn follow(&mut self, sample: &Sample, metrics: &BTreeSet<String>) {
        let wanted = sample.values.iter().filter(|(key, _)| metrics.contains(&*key.metric));
        let keys = wanted.clone().map(|(key, _)| key);
        if !keys.clone().eq(self.keys.iter()) {
            self.keys = keys.cloned().collect();
        }
        self.values = wanted.map(|(key, stored)| key.value(*stored)).collect();
        self.clock_ms = sample.clock_ms;
    }

    pub fn known(&self) -> impl Iterator<Item = (&SeriesKey, f64)> {
        self.keys.iter().zip(self.values.iter().copied()).filter(|(_, value)| !value.is_nan())
    }
}
