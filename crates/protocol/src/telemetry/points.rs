//! A compact list of a series' values, since one answer can hold millions of them.

use serde::{Deserialize, Serialize, Serializer};

/// A Unix second, and a value or a gap.
pub type Point = (i64, Option<f64>);

/// Values at evenly spaced seconds. They are serialised as a list of [`Point`]s, which would take
/// three times the memory.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Vec<Point>")]
pub struct Points {
    pub from: i64,
    pub interval: u64,
    /// NaN represents a gap.
    values: Vec<f64>,
}

impl Points {
    pub fn new(from: i64, interval: u64, values: impl Iterator<Item = Option<f64>>) -> Self {
        Self { from, interval, values: values.map(|value| value.unwrap_or(f64::NAN)).collect() }
    }

    /// Returns new values at the same seconds.
    pub fn with_values(&self, values: impl Iterator<Item = Option<f64>>) -> Self {
        Self::new(self.from, self.interval, values)
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = Option<f64>> {
        self.values.iter().map(|&value| Some(value).filter(|value| !value.is_nan()))
    }

    pub fn get(&self, index: usize) -> Option<f64> {
        self.values.get(index).copied().filter(|value| !value.is_nan())
    }

    pub fn second(&self, index: usize) -> i64 {
        self.from.saturating_add_unsigned(self.interval.saturating_mul(index as u64))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Point> {
        self.values().enumerate().map(|(index, value)| (self.second(index), value))
    }

    pub fn drop_first(&mut self, count: usize) {
        self.from = self.second(count);
        self.values.drain(..count.min(self.values.len()));
    }

    pub fn drop_trailing_gap(&mut self) {
        self.values.pop_if(|value| value.is_nan());
    }
}

impl From<Vec<Point>> for Points {
    fn from(all: Vec<Point>) -> Self {
        let from = all.first().map_or(0, |(second, _)| *second);
        let interval = all.get(1).map_or(1, |(second, _)| second.abs_diff(from));
        Self::new(from, interval, all.iter().map(|(_, value)| *value))
    }
}

impl Serialize for Points {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::encoding::codec;

    #[test]
    fn points_serialise_as_pairs_and_keep_their_seconds_when_trimmed() {
        let pairs = vec![(100, None), (160, Some(0.0)), (220, Some(-1.5)), (280, None)];
        let mut points: Points = codec::decode(&codec::encode(&pairs)).unwrap();
        assert_eq!(codec::encode(&points), codec::encode(&pairs));
        points.drop_first(1);
        for _ in 0..2 {
            points.drop_trailing_gap();
        }
        assert_eq!(Vec::from_iter(points.iter()), pairs[1..3]);
    }
}
