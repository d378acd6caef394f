//! Rollups, which replace old samples: each series' minimum, mean and maximum for every five
//! minutes.
//!
//! One node's hour is one block, with a row for each bucket. It is replicated like a chunk, with
//! the number of samples behind it in place of the number of frames.

use std::collections::HashMap;
use std::ops::Range;

use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::telemetry::sample::ChunkId;
use anthill_protocol::telemetry::tally::{Reading, Tally};
use anthill_protocol::{Name, RandomId};

use super::rates::Selection;
use crate::encoding::block::{self, Purpose};
use crate::encoding::columns::Columns;
use crate::storage::catalog::HOUR;
use crate::storage::rollup_columns::{
    BUCKET_SECONDS, COLUMNS, RollupBuckets, bucket_of, each_series, is_sample_count, sample_counts,
};
use crate::storage::segment::{Block, Extent, Resolution};

const BUCKETS: usize = (HOUR / BUCKET_SECONDS) as usize;

/// Builds the rollup of `hour` from the node's `blocks`, which may include an earlier rollup of it.
pub(crate) fn build(node: &Name, hour: u64, blocks: &[Block]) -> Option<Block> {
    let seconds = hour as i64 * HOUR..(hour as i64 + 1) * HOUR;
    let mut indexes = HashMap::new();
    let mut tallies = Vec::new();
    Selection { wanted: None, job: None, seconds: seconds.clone() }.read(
        blocks,
        |key, readings| {
            let index = *indexes.entry(key.clone()).or_insert_with(|| {
                tallies.push((key.clone(), [Tally::EMPTY; BUCKETS]));
                tallies.len() - 1
            });
            for reading in readings {
                let bucket = (reading.second - seconds.start) / BUCKET_SECONDS;
                tallies[index].1[bucket as usize].add(reading);
            }
        },
    );
    let count = *indexes.get(&metric::SAMPLES.of_node())?;
    let frames = tallies[count].1.iter().map(|tally| tally.weight).sum::<f64>() as u32;

    let series = tallies.into_iter().flat_map(|(key, buckets)| {
        let rows = buckets.map(|one| one.mean().map(|mean| [one.min, mean, one.max, one.weight]));
        (0..COLUMNS).map(move |column| {
            let bits = |row: [f64; COLUMNS]| i64::from((row[column] as f32).to_bits());
            (key.clone(), rows.iter().map(|row| row.map(bits)).collect())
        })
    });
    let starts = seconds.clone().step_by(BUCKET_SECONDS as usize).collect();
    let columns = Columns { seconds: starts, clocks_ms: Vec::new(), series: series.collect() };
    let chunk = ChunkId { incarnation: RandomId(0), first: hour };
    let extent =
        Extent { resolution: Resolution::Rollup, node: node.clone(), chunk, frames, seconds };
    Some((extent, block::encode(columns, Purpose::Storage)))
}

/// One node's rollups, and the buckets in which a query uses them.
pub(crate) struct Rollups<'a> {
    blocks: Vec<&'a Block>,
    buckets: RollupBuckets,
}

impl<'a> Rollups<'a> {
    pub(crate) fn more_complete_than_chunks(blocks: &'a [Block]) -> Self {
        let (blocks, chunks): (Vec<_>, Vec<_>) =
            blocks.iter().partition(|(extent, _)| extent.resolution == Resolution::Rollup);
        let mut counts = Vec::new();
        for (_, bytes) in &blocks {
            counts
                .extend(sample_counts(&block::decode(bytes, is_sample_count).unwrap_or_default()));
        }
        let mut buckets = RollupBuckets::new(counts);
        for (extent, bytes) in chunks {
            if buckets.overlaps(&extent.seconds) {
                let seconds = block::decode(bytes, |_| false).unwrap_or_default().seconds;
                buckets.subtract(extent.chunk, seconds);
            }
        }
        Self { blocks, buckets }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    pub(crate) fn covers(&self, second: i64) -> bool {
        self.buckets.contains(second)
    }

    /// Calls `take` with each series' readings. If `seconds` begins within a bucket, that bucket's
    /// reading is moved to the start of `seconds`.
    pub(crate) fn read(&self, seconds: &Range<i64>, take: &mut impl FnMut(&SeriesKey, &[Reading])) {
        for (_, bytes) in &self.blocks {
            let columns = block::decode(bytes, |_| true).unwrap_or_default();
            for (key, mut readings) in each_series(&columns) {
                readings.retain(|one| {
                    self.covers(one.second) && one.second >= bucket_of(seconds.start)
                });
                for one in readings.iter_mut() {
                    one.second = one.second.max(seconds.start);
                }
                take(key, &readings);
            }
        }
    }
}
