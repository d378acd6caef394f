//! Some columns of a block, decoded into floats for PromQL, and a cache of such blocks.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use anthill_formats::prometheus::write;
use anthill_protocol::Name;
use anthill_protocol::telemetry::chunk_buffer::ChunkBuffer;
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::ChunkId;
use anthill_protocol::telemetry::tally::Reading;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use super::rollup_columns::{BUCKET_SECONDS, each_series, is_sample_count, sample_counts};
use super::segment::{Extent, Resolution};
use crate::encoding::block;
use crate::encoding::columns::Columns;

const CACHE_BYTES: usize = 256 << 20;
/// The cache is emptied when no query has used it for this long.
const CACHE_IDLE_LIMIT: Duration = Duration::from_secs(600);
/// An allowance for the memory of a block's or a series' names.
const OVERHEAD_BYTES: usize = 256;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum BlockKind {
    Chunk,
    Overview,
    Rollup,
}

/// Identifies one of a node's blocks. Every copy of the block has the same id.
pub(crate) type BlockId = (BlockKind, ChunkId);

/// Which figure of a gauge's rollup stands for its samples.
#[derive(Clone, Copy, Default, Hash, Serialize, Deserialize)]
pub(crate) enum RollupFigure {
    Minimum,
    #[default]
    Mean,
    Maximum,
}

/// The columns to decode.
#[derive(Clone, Default, Hash, Serialize, Deserialize)]
pub(crate) struct ColumnFilter {
    /// The Prometheus names of the metrics. `None` means all.
    pub(crate) names: Option<BTreeSet<String>>,
    /// The values that these of a series' own labels must have.
    pub(crate) labels: Vec<(String, String)>,
    pub(crate) figure: RollupFigure,
    /// Whether to list the series without their values.
    pub(crate) are_keys_enough: bool,
}

/// The times of a block's rows. They are nearly always evenly spaced, and are then not listed.
#[derive(Serialize, Deserialize)]
pub(crate) struct RowTimes {
    first_ms: i64,
    step_ms: i64,
    pub(crate) count: usize,
    uneven_ms: Vec<i64>,
}

impl RowTimes {
    fn new(times_ms: Vec<i64>) -> Self {
        let first_ms = times_ms.first().copied().unwrap_or(0);
        let step_ms = times_ms.get(1).map_or(0, |second| second - first_ms);
        let is_even = times_ms.windows(2).all(|pair| pair[1] - pair[0] == step_ms);
        let count = times_ms.len();
        Self { first_ms, step_ms, count, uneven_ms: if is_even { Vec::new() } else { times_ms } }
    }

    #[inline]
    pub(crate) fn at(&self, row: usize) -> i64 {
        self.uneven_ms.get(row).copied().unwrap_or(self.first_ms + self.step_ms * row as i64)
    }

    /// The interval between the rows, if it is constant.
    pub(crate) fn even_step_ms(&self) -> Option<i64> {
        self.uneven_ms.is_empty().then_some(self.step_ms)
    }

    /// The rows whose times are in `times_ms`.
    pub(crate) fn within(&self, times_ms: &Range<i64>) -> Range<usize> {
        let rows_before = |time_ms: i64| match self.even_step_ms() {
            None => self.uneven_ms.partition_point(|&one| one < time_ms),
            Some(_) if time_ms <= self.first_ms => 0,
            Some(0) => self.count,
            Some(step_ms) => {
                let rows = time_ms.abs_diff(self.first_ms).div_ceil(step_ms.unsigned_abs());
                self.count.min(rows as usize)
            }
        };
        rows_before(times_ms.start)..rows_before(times_ms.end)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Column {
    /// Shared with the neighbouring blocks, so that joining them compares only pointers.
    pub(crate) key: Arc<SeriesKey>,
    /// A value for each row, or one value for all of them. NaN means that the row has none. In a
    /// rollup, a counter's value is its increase.
    pub(crate) values: Vec<f64>,
    /// Whether every row has a value.
    pub(crate) is_full: bool,
}

impl Column {
    fn new(key: Arc<SeriesKey>, mut values: Vec<f64>) -> Self {
        if values.windows(2).all(|pair| pair[0] == pair[1]) {
            values = Vec::from_iter(values.first().copied());
        }
        Self { key, is_full: !values.is_empty() && !values.iter().any(|it| it.is_nan()), values }
    }

    #[inline]
    pub(crate) fn at(&self, row: usize) -> f64 {
        self.values.get(row).or(self.values.first()).copied().unwrap_or(f64::NAN)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct DecodedBlock {
    pub(crate) id: BlockId,
    pub(crate) frames: u32,
    /// A rollup's row is timed at the last millisecond of its bucket.
    pub(crate) times: RowTimes,
    /// For a rollup, how many samples each row was made from.
    pub(crate) sample_counts: Vec<f64>,
    pub(crate) columns: Vec<Column>,
}

impl DecodedBlock {
    pub(crate) fn size(&self) -> usize {
        let values: usize = self.columns.iter().map(|column| column.values.len()).sum();
        8 * (values + self.times.uneven_ms.len() + self.sample_counts.len())
            + OVERHEAD_BYTES * (1 + self.columns.len())
    }
}

/// The samples of a block, in one of the forms in which a collector keeps them.
pub(crate) enum Encoded<'a> {
    Frames(&'a ChunkBuffer),
    Block(&'a [u8]),
}

/// A series' key, and its value in each row.
type KeyedValues = (SeriesKey, Vec<f64>);

/// A [`ColumnFilter`] that is ready to be applied to many keys.
struct KeyFilter<'a> {
    filter: &'a ColumnFilter,
    /// The stored names of the metrics, by which most keys are skipped without being unpacked.
    stored_names: Option<BTreeSet<String>>,
}

impl KeyFilter<'_> {
    fn wanted(&self, key: &PackedKey) -> Option<SeriesKey> {
        if self.stored_names.as_ref().is_some_and(|names| !names.contains(&*key.metric))
            || key.metric == metric::SAMPLES.name && !key.unpack().ok()?.is_external()
        {
            return None;
        }
        let ColumnFilter { names, labels, .. } = self.filter;
        key.unpack().ok().filter(|key| {
            !key.is_misweighted()
                && labels.iter().all(|(name, value)| key.label(name).unwrap_or("") == value)
                && names.iter().all(|all| write::name(key).is_some_and(|name| all.contains(&name)))
        })
    }
}

/// Decodes the columns that a filter selects, from one block after another.
pub(crate) struct ColumnDecoder<'a> {
    keys: KeyFilter<'a>,
    /// One decoder for each [`BlockKind`].
    decoders: [block::Decoder; 3],
    /// The keys of the last block's columns.
    last_keys: Vec<Arc<SeriesKey>>,
}

impl<'a> ColumnDecoder<'a> {
    pub(crate) fn new(filter: &'a ColumnFilter) -> Self {
        let stored = |names: &BTreeSet<String>| {
            names.iter().flat_map(|name| write::stored_names(name)).collect()
        };
        let keys = KeyFilter { filter, stored_names: filter.names.as_ref().map(stored) };
        Self { keys, decoders: Default::default(), last_keys: Vec::new() }
    }

    /// Returns `None` if the block is unreadable.
    pub(crate) fn decode(
        &mut self,
        kind: BlockKind,
        extent: &Extent,
        encoded: Encoded,
    ) -> Option<DecodedBlock> {
        let ColumnFilter { figure, are_keys_enough, .. } = *self.keys.filter;
        let listed = RefCell::new(Vec::new());
        let wanted = |packed: &PackedKey| match self.keys.wanted(packed) {
            Some(key) if are_keys_enough => {
                listed.borrow_mut().push(key);
                false
            }
            Some(_) => true,
            None => kind == BlockKind::Rollup && is_sample_count(packed),
        };
        let decoded = match encoded {
            Encoded::Frames(frames) => Columns::from_frames(frames, wanted).ok()?,
            // The keys are listed as `wanted` sees them, so it must see those of every block.
            Encoded::Block(bytes) if are_keys_enough => block::decode(bytes, wanted).ok()?,
            Encoded::Block(bytes) => self.decoders[kind as usize].decode(bytes, wanted).ok()?,
        };
        let mut counts = Vec::new();
        let (times_ms, mut series) = match kind {
            BlockKind::Rollup => {
                let buckets: Vec<i64>;
                (buckets, counts) = sample_counts(&decoded).unzip();
                rollup_values(&decoded, &buckets, figure)
            }
            BlockKind::Chunk | BlockKind::Overview => sample_values(decoded),
        };
        let mut listed = listed.into_inner();
        listed.dedup();
        series.extend(listed.into_iter().map(|key| (key, Vec::new())));
        Some(DecodedBlock {
            id: (kind, extent.chunk),
            frames: extent.frames,
            times: RowTimes::new(times_ms),
            sample_counts: counts,
            columns: self.columns(series),
        })
    }

    fn columns(&mut self, series: Vec<KeyedValues>) -> Vec<Column> {
        let columns = series.into_iter().enumerate().map(|(position, (key, values))| {
            let known = self.last_keys.get(position).filter(|known| ***known == key).cloned();
            Column::new(known.unwrap_or_else(|| Arc::new(key)), values)
        });
        let columns = Vec::from_iter(columns);
        self.last_keys = columns.iter().map(|column| column.key.clone()).collect();
        columns
    }
}

/// Keeps only `buckets`, which are those in which the node had samples.
fn rollup_values(
    rollup: &Columns,
    buckets: &[i64],
    figure: RollupFigure,
) -> (Vec<i64>, Vec<KeyedValues>) {
    let others = each_series(rollup).filter(|(key, _)| **key != metric::SAMPLES.of_node());
    let series = others.map(|(key, readings)| {
        let value = |reading: &Reading| match (key.kind, figure) {
            (MetricKind::Counter, _) => reading.value * reading.weight,
            (MetricKind::Gauge, RollupFigure::Minimum) => reading.range.0,
            (MetricKind::Gauge, RollupFigure::Mean) => reading.value,
            (MetricKind::Gauge, RollupFigure::Maximum) => reading.range.1,
        };
        let values = buckets.iter().map(|&bucket| {
            readings.iter().find(|one| one.second == bucket).map_or(f64::NAN, value)
        });
        (key.clone(), values.collect())
    });
    let ends_ms = buckets.iter().map(|bucket| (bucket + BUCKET_SECONDS) * 1000 - 1);
    (ends_ms.collect(), series.collect())
}

fn sample_values(Columns { seconds, series, .. }: Columns) -> (Vec<i64>, Vec<KeyedValues>) {
    let series = series.into_iter().map(|(key, stored)| {
        let values = stored.iter().map(|stored| stored.map_or(f64::NAN, |it| key.value(it)));
        let values = values.collect();
        (key, values)
    });
    (seconds.iter().map(|second| second.saturating_mul(1000)).collect(), series.collect())
}

/// Where blocks are stored. The content of a place never changes, so the cache is never stale.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    Segment { resolution: Resolution, number: u64, offset: u64 },
    Overview { day: u64, version: u64, node: Name },
}

/// The blocks in one [`Place`]. There is exactly one, except in a day's overview.
pub(crate) type Blocks = Arc<[Arc<DecodedBlock>]>;

fn size_of_all(blocks: &Blocks) -> usize {
    OVERHEAD_BYTES + blocks.iter().map(|block| block.size()).sum::<usize>()
}

#[derive(Default)]
struct CacheEntries {
    /// By the hash of the filter that they were decoded with, and their place.
    blocks: HashMap<(u64, Place), Blocks>,
    bytes: usize,
    used_at: Option<Instant>,
}

/// Recently decoded blocks. A dashboard asks for the same metrics in several panels, and for nearly
/// the same period at each refresh.
#[derive(Default)]
pub(crate) struct BlockCache {
    entries: RwLock<CacheEntries>,
    hasher: std::hash::RandomState,
}

impl BlockCache {
    /// Returns the filter's hash, which together with a [`Place`] makes a key of the cache, and
    /// notes that the cache is in use.
    pub(crate) fn begin(&self, filter: &ColumnFilter) -> u64 {
        self.entries.write().used_at = Some(Instant::now());
        std::hash::BuildHasher::hash_one(&self.hasher, filter)
    }

    pub(crate) fn get(&self, key: &(u64, Place)) -> Option<Blocks> {
        self.entries.read().blocks.get(key).cloned()
    }

    pub(crate) fn insert(&self, key: (u64, Place), blocks: Blocks) {
        let entries = &mut *self.entries.write();
        entries.bytes += size_of_all(&blocks);
        entries.bytes -= entries.blocks.insert(key, blocks).as_ref().map_or(0, size_of_all);
        if entries.bytes > CACHE_BYTES {
            // An arbitrary quarter is evicted. Evicting the oldest would leave no hits at all for a
            // dashboard that reads slightly more than the cache holds.
            let mut count = 0;
            entries.blocks.retain(|_, _| {
                count += 1;
                count % 4 != 1
            });
            entries.bytes = entries.blocks.values().map(size_of_all).sum();
        }
    }

    pub(crate) fn clear_if_idle(&self) {
        let mut entries = self.entries.write();
        if entries.used_at.is_some_and(|at| at.elapsed() > CACHE_IDLE_LIMIT) {
            *entries = CacheEntries::default();
        }
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;

    use super::*;

    #[test]
    fn even_and_uneven_rows_are_found_by_time() {
        for all in [vec![], vec![10], vec![10, 20, 30], vec![10, 11, 30]] {
            let times = RowTimes::new(all.clone());
            for (start, end) in [(i64::MIN, i64::MAX), (10, 30), (11, 31), (0, 10), (31, 40)] {
                let found = times.within(&(start..end)).map(|row| times.at(row));
                assert!(found.eq(all.iter().copied().filter(|it| (start..end).contains(it))));
            }
        }
    }

    #[test]
    fn the_cache_evicts_only_when_it_is_over_its_size() {
        let chunk = ChunkId { incarnation: RandomId(0), first: 0 };
        let key = Arc::new(metric::LOAD_1.of_node());
        let column = Column { key, values: vec![0.0; CACHE_BYTES / 8 / 100], is_full: true };
        let times = RowTimes::new(Vec::new());
        let block = DecodedBlock {
            id: (BlockKind::Chunk, chunk),
            frames: 1,
            times,
            sample_counts: Vec::new(),
            columns: vec![column],
        };
        let blocks: Blocks = Arc::new([Arc::new(block)]);
        let cache = BlockCache::default();
        let counts = (0..100).map(|number| {
            let place = Place::Segment { resolution: Resolution::Raw, number, offset: 0 };
            cache.insert((0, place), blocks.clone());
            cache.entries.read().blocks.len()
        });
        assert_eq!(Vec::from_iter(counts.skip(98)), [99, 75]);
    }
}
