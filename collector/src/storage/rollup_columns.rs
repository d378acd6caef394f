//! How a rollup's figures are laid out in a block, and when a query reads them in place of samples.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::ChunkId;
use anthill_protocol::telemetry::tally::Reading;

use crate::encoding::columns::Columns;

/// The time that one row of a rollup or an overview stands for.
pub(crate) const BUCKET_SECONDS: i64 = 300;
/// Each series has this many consecutive columns under its key, holding `f32` bits: the minimum,
/// the mean, the maximum, and the seconds that they represent.
pub(crate) const COLUMNS: usize = 4;

pub(crate) fn bucket_of(second: i64) -> i64 {
    second - second.rem_euclid(BUCKET_SECONDS)
}

pub(crate) fn each_series(columns: &Columns) -> impl Iterator<Item = (&SeriesKey, Vec<Reading>)> {
    columns.series.as_chunks::<COLUMNS>().0.iter().map(|series| {
        let readings = columns.seconds.iter().enumerate().filter_map(|(row, &second)| {
            let [min, value, max, weight] = series.each_ref().map(|(_, values)| {
                Some(f64::from(f32::from_bits(values.get(row).copied()?? as u32)))
            });
            Some(Reading {
                second,
                value: value?,
                weight: weight?,
                range: (min?, max?),
                total: None,
            })
        });
        (&series[0].0, readings.collect())
    })
}

/// Whether this may be the key of the series that [`sample_counts`] reads.
pub(crate) fn is_sample_count(key: &PackedKey) -> bool {
    key.job.is_none() && key.metric == metric::SAMPLES.name
}

/// The start of each bucket in which the node had samples, and how many it had.
pub(crate) fn sample_counts(columns: &Columns) -> impl Iterator<Item = (i64, f64)> {
    let counts = each_series(columns).filter(|(key, _)| **key == metric::SAMPLES.of_node());
    counts.flat_map(|(_, readings)| readings).map(|reading| (reading.second, reading.weight))
}

/// The buckets in which a query uses one node's rollups, because they cover more samples than the
/// node's remaining chunks do. Each has the number of samples that only its rollup covers.
pub(crate) struct RollupBuckets(BTreeMap<i64, f64>);

impl RollupBuckets {
    /// Starts with every bucket of the rollups, given as any second in it and its count of samples.
    pub(crate) fn new(counts: impl IntoIterator<Item = (i64, f64)>) -> Self {
        Self(counts.into_iter().map(|(second, count)| (bucket_of(second), count)).collect())
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(crate) fn overlaps(&self, seconds: &Range<i64>) -> bool {
        let next = self.0.range(bucket_of(seconds.start)..).next();
        next.is_some_and(|(&bucket, _)| bucket < seconds.end)
    }

    pub(crate) fn contains(&self, second: i64) -> bool {
        self.0.contains_key(&bucket_of(second))
    }

    /// Takes account of a chunk that has samples at `seconds`.
    pub(crate) fn subtract(&mut self, chunk: ChunkId, seconds: impl IntoIterator<Item = i64>) {
        // Sample zero is only a baseline, so the rollups have not counted it.
        for bucket in seconds.into_iter().skip(usize::from(chunk.first == 0)).map(bucket_of) {
            if let Some(count) = self.0.get_mut(&bucket) {
                *count -= 1.0;
                if *count <= 0.0 {
                    self.0.remove(&bucket);
                }
            }
        }
    }
}
