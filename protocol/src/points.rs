//! A series' values, of which one answer can have millions.

use serde::{Deserialize, Serialize, Serializer};

/// A Unix second, and a value or a gap.
pub type Point = (i64, Option<f64>);

/// Values at evenly spaced seconds. It is written as a list of [`Point`]s, which take three times
/// the memory.
#[derive(Debug, Clone, Deserialize)]
#[serde(from = "Vec<Point>")]
pub struct Points {
    pub from: i64,
    pub interval: u64,
    /// NaN is a gap.
    values: Vec<f64>,
}

impl Points {
    pub fn new(from: i64, interval: u64, values: impl Iterator<Item = Option<f64>>) -> Self {
        Self { from, interval, values: values.map(|value| value.unwrap_or(f64::NAN)).collect() }
    }

    /// Other values for the same seconds.
    pub fn with(&self, values: impl Iterator<Item = Option<f64>>) -> Self {
        Self::new(self.from, self.interval, values)
    }

    pub fn values(&self) -> impl ExactSizeIterator<Item = Option<f64>> {
        self.values.iter().map(|&value| Some(value).filter(|value| !value.is_nan()))
    }

    pub fn get(&self, place: usize) -> Option<f64> {
        self.values.get(place).copied().filter(|value| !value.is_nan())
    }

    pub fn second(&self, place: usize) -> i64 {
        self.from.saturating_add_unsigned(self.interval.saturating_mul(place as u64))
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = Point> {
        self.values().enumerate().map(|(place, value)| (self.second(place), value))
    }

    pub fn drop_first(&mut self, count: usize) {
        self.from = self.second(count);
        self.values.drain(..count.min(self.values.len()));
    }

    pub fn drop_last_if_a_gap(&mut self) {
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
    use crate::codec;

    #[test]
    fn they_are_written_as_pairs_and_keep_their_seconds_when_trimmed() {
        let pairs = vec![(100, None), (160, Some(0.0)), (220, Some(-1.5)), (280, None)];
        let mut points: Points = codec::decode(&codec::encode(&pairs)).unwrap();
        assert_eq!(codec::encode(&points), codec::encode(&pairs));
        points.drop_first(1);
        (0..2).for_each(|_| points.drop_last_if_a_gap());
        assert_eq!(Vec::from_iter(points.iter()), pairs[1..3]);
    }
}
