//! Reduces readings to their minimum, weighted mean and maximum.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::rounding::rounded_for;

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Statistics {
    pub min: f64,
    pub avg: f64,
    pub max: f64,
}

#[derive(Debug, Clone, Copy)]
pub struct Reading {
    pub second: i64,
    /// A gauge's value, or a counter's rate since the previous sample.
    pub value: f64,
    /// The seconds that the reading represents.
    pub weight: f64,
    /// The minimum and maximum of a rollup's samples. For a single sample, both equal its value.
    pub range: (f64, f64),
    /// A counter's total so far, in the metric's unit. Rollups have none.
    pub total: Option<f64>,
}

impl Reading {
    pub fn single(second: i64, (value, weight): (f64, f64), total: f64) -> Self {
        Self { second, value, weight, range: (value, value), total: Some(total) }
    }
}

/// Accumulates the weighted mean and the extremes of some readings.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Tally {
    pub sum: f64,
    pub weight: f64,
    pub min: f64,
    pub max: f64,
}

impl Tally {
    pub const EMPTY: Self = Self { sum: 0.0, weight: 0.0, min: f64::MAX, max: f64::MIN };

    #[inline]
    pub fn add(&mut self, reading: &Reading) {
        self.sum += reading.value * reading.weight;
        self.weight += reading.weight;
        self.min = self.min.min(reading.range.0);
        self.max = self.max.max(reading.range.1);
    }

    pub fn merge(&mut self, other: &Self) {
        self.sum += other.sum;
        self.weight += other.weight;
        self.min = self.min.min(other.min);
        self.max = self.max.max(other.max);
    }

    pub fn statistics(&self) -> Option<Statistics> {
        self.statistics_of("")
    }

    pub fn statistics_of(&self, metric: &str) -> Option<Statistics> {
        let [min, avg, max] =
            [self.min, self.mean()?, self.max].map(|value| rounded_for(metric, value));
        Some(Statistics { min, avg, max })
    }

    #[inline]
    pub fn mean(&self) -> Option<f64> {
        (self.weight > 0.0).then(|| (self.sum / self.weight).max(self.min).min(self.max))
    }
}
