//! What is kept of old samples: each series' minimum, mean and maximum in every five minutes.
//!
//! One node's hour is one block, with a row for each bucket. It is replicated like a chunk, with
//! the number of samples behind it standing for the number of frames.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use anthill_protocol::metric::{self, SeriesKey};
use anthill_protocol::packed_key::PackedKey;
use anthill_protocol::sample::ChunkId;
use anthill_protocol::{Name, RandomId};

use crate::block::{self, Purpose};
use crate::catalog::HOUR;
use crate::columns::Columns;
use crate::rates::{Reading, Selection, Tally};
use crate::segment::{Block, Extent, Grain};

pub(crate) const BUCKET_SECONDS: i64 = 300;
const BUCKETS: usize = (HOUR / BUCKET_SECONDS) as usize;
/// Each series has so many columns in a row under its key, of the bits of `f32`s: the minimum,
/// the mean, the maximum, and the seconds that they stand for.
const COLUMNS: usize = 4;

pub(crate) fn bucket_of(second: i64) -> i64 {
    second - second.rem_euclid(BUCKET_SECONDS)
}

/// The rollup of `hour`, from the node's `blocks`, which may include an earlier one.
pub(crate) fn make(node: &Name, hour: u64, blocks: &[Block]) -> Option<Block> {
    let seconds = hour as i64 * HOUR..(hour as i64 + 1) * HOUR;
    let (mut places, mut tallies) = (HashMap::new(), Vec::new());
    Selection { wanted: None, job: None, seconds: seconds.clone() }.read(
        blocks,
        |key, readings| {
            let place = *places.entry(key.clone()).or_insert_with(|| {
                tallies.push((key.clone(), [Tally::EMPTY; BUCKETS]));
                tallies.len() - 1
            });
            for reading in readings {
                let bucket = (reading.second - seconds.start) / BUCKET_SECONDS;
                tallies[place].1[bucket as usize].add(reading);
            }
        },
    );
    let count = *places.get(&metric::SAMPLES.of_node())?;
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
    let extent = Extent { grain: Grain::Rollup, node: node.clone(), chunk, frames, seconds };
    Some((extent, block::encode(columns, Purpose::ToKeep)))
}

fn each_series(columns: &Columns) -> impl Iterator<Item = (&SeriesKey, Vec<Reading>)> {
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

/// The buckets in which one node's rollups stand for more samples than its chunks still have.
pub(crate) struct Rollups<'a> {
    blocks: Vec<&'a Block>,
    buckets: BTreeSet<i64>,
}

impl<'a> Rollups<'a> {
    pub(crate) fn where_fuller(blocks: &'a [Block]) -> Self {
        let (blocks, chunks): (Vec<_>, Vec<_>) =
            blocks.iter().partition(|(extent, _)| extent.grain == Grain::Rollup);
        let is_count = |key: &PackedKey| key.job.is_none() && key.metric == metric::SAMPLES.name;
        let mut surplus = BTreeMap::new();
        for (_, bytes) in &blocks {
            let columns = block::decode(bytes, is_count).unwrap_or_default();
            let readings = each_series(&columns).flat_map(|(_, readings)| readings);
            surplus.extend(readings.map(|reading| (reading.second, reading.weight)));
        }
        for (extent, bytes) in chunks {
            let (first, end) = (bucket_of(extent.seconds.start), extent.seconds.end);
            if surplus.range(first..end).next().is_some() {
                let seconds = block::decode(bytes, |_| false).unwrap_or_default().seconds;
                // Sample zero is only a baseline.
                for second in seconds.into_iter().skip(usize::from(extent.chunk.first == 0)) {
                    surplus.entry(bucket_of(second)).and_modify(|samples| *samples -= 1.0);
                }
            }
        }
        let fuller = surplus.into_iter().filter(|&(_, samples)| samples > 0.0);
        Self { blocks, buckets: fuller.map(|(bucket, _)| bucket).collect() }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.buckets.is_empty()
    }

    pub(crate) fn cover(&self, second: i64) -> bool {
        self.buckets.contains(&bucket_of(second))
    }

    /// A bucket that `seconds` begins in the middle of is given at that beginning.
    pub(crate) fn read(&self, seconds: &Range<i64>, take: &mut impl FnMut(&SeriesKey, &[Reading])) {
        for (_, bytes) in &self.blocks {
            let columns = block::decode(bytes, |_| true).unwrap_or_default();
            for (key, mut readings) in each_series(&columns) {
                readings
                    .retain(|one| self.cover(one.second) && one.second >= bucket_of(seconds.start));
                readings.iter_mut().for_each(|one| one.second = one.second.max(seconds.start));
                take(key, &readings);
            }
        }
    }
}
