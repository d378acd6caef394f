//! A node's latest values, for reactions and other code that acts on live data instead of reading
//! history.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::metric::{EXPORTER_PREFIX, SeriesKey};
use super::sample::Sample;
use super::series_group::SeriesGroup;

#[derive(Debug, Clone, Default)]
pub struct Readings {
    /// The monotonic clock, which is the divisor for rates.
    pub clock_ms: i64,
    /// The series' keys. The allocation is reused from one second to the next while they are
    /// unchanged.
    pub keys: Arc<[SeriesKey]>,
    /// One value for each key. A counter's value is its running total. NaN means unknown.
    pub values: Vec<f64>,
}

impl Readings {
    /// Replaces the readings with the sample's and the groups' values for these metrics.
    pub fn update(&mut self, sample: &Sample, groups: &[SeriesGroup], metrics: &BTreeSet<String>) {
        let is_exported = |name: &String| name.starts_with(EXPORTER_PREFIX);
        let groups = if metrics.iter().any(is_exported) { groups } else { &[] };
        let own = sample.values.iter().map(|(key, stored)| (key, *stored));
        let all = own.chain(groups.iter().flat_map(SeriesGroup::iter));
        let wanted = all.filter(|(key, _)| metrics.contains(&*key.metric));
        let keys = wanted.clone().map(|(key, _)| key);
        if !keys.clone().eq(self.keys.iter()) {
            self.keys = keys.cloned().collect();
        }
        self.values = wanted.map(|(key, stored)| key.value(stored)).collect();
        self.clock_ms = sample.clock_ms;
    }

    pub fn known(&self) -> impl Iterator<Item = (&SeriesKey, f64)> {
        self.keys.iter().zip(self.values.iter().copied()).filter(|(_, value)| !value.is_nan())
    }
}
