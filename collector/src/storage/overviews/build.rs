//! Adds new segments to the overviews, and rebuilds a day that is damaged.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anthill_protocol::encoding::disk::{self, FileError};
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::sample::{ChunkId, MAX_STEP_SECONDS};
use anthill_protocol::{Name, RandomId};

use super::{days, seconds_of, shard_of};
use crate::encoding::block::{self, Purpose};
use crate::encoding::columns::Columns;
use crate::error::{HistoryError, Result};
use crate::storage::log::RecordLocation;
use crate::storage::rollup_columns::BUCKET_SECONDS;
use crate::storage::segment::{self, Block, Extent, Resolution};
use crate::storage::store::Store;

/// How many segments accumulate before they are added, which takes an hour on a live cluster.
/// Adding any number of them rewrites the day's overviews.
const SEGMENTS_PER_UPDATE: usize = 60;
/// An update takes no further segment once it has this many chunks.
const CHUNKS_PER_UPDATE: usize = 200_000;
/// A block ends once it has this many more series than its fullest row. Otherwise a day of short
/// jobs would make a block of mostly empty columns, too large to decode.
const MAX_EXTRA_SERIES: usize = 2000;

/// One node's overview of one day, as it is being built.
#[derive(Default)]
struct Rows {
    keys: Vec<SeriesKey>,
    indexes: HashMap<SeriesKey, usize>,
    /// For each second, the values that it has, with the indexes of their keys.
    rows: BTreeMap<i64, Vec<(usize, i64)>>,
}

/// The rows that hold the last sample at or before each multiple of five minutes. The sample after
/// the last row is in another chunk, and is assumed to follow at the same interval as the last two
/// rows.
fn rows_to_keep(seconds: &[i64]) -> impl Iterator<Item = usize> {
    let last_step = seconds.last_chunk().map_or(1, |[before, last]| last - before);
    (0..seconds.len()).filter(move |&row| {
        let step = seconds.get(row + 1).map_or(last_step, |next| next - seconds[row]);
        (-seconds[row]).rem_euclid(BUCKET_SECONDS) < step.min(MAX_STEP_SECONDS)
    })
}

impl Rows {
    fn add(&mut self, Columns { seconds, series, .. }: Columns, rows: &[usize]) {
        let mut added = vec![Vec::new(); rows.len()];
        for (key, values) in series {
            let value = |row: usize| values.get(row).copied().flatten();
            if key.is_misweighted() || rows.iter().all(|&row| value(row).is_none()) {
                continue;
            }
            let index = *self.indexes.entry(key).or_insert_with_key(|key| {
                self.keys.push(key.clone());
                self.keys.len() - 1
            });
            for (added, &row) in added.iter_mut().zip(rows) {
                added.extend(value(row).map(|value| (index, value)));
            }
        }
        self.rows.extend(rows.iter().map(|&row| seconds[row]).zip(added));
    }

    /// Encodes the rows of `seconds`, which is not empty.
    fn block(&self, node: &Name, seconds: Vec<i64>) -> Block {
        let mut columns = BTreeMap::new();
        for (row, second) in seconds.iter().enumerate() {
            for &(index, value) in &self.rows[second] {
                columns.entry(index).or_insert_with(|| vec![None; seconds.len()])[row] =
                    Some(value);
            }
        }
        // A query keeps one of the collectors' blocks that have the same id. Collectors can lack
        // different rows, so the id depends on all of them.
        let hash = |hash: u64, &second: &i64| hash.wrapping_mul(1_000_003) ^ second as u64;
        let incarnation = RandomId(seconds.iter().fold(0, hash));
        let extent = Extent {
            resolution: Resolution::Raw,
            node: node.clone(),
            chunk: ChunkId { incarnation, first: seconds[0] as u64 },
            frames: seconds.len() as u32,
            seconds: seconds[0]..seconds[seconds.len() - 1] + 1,
        };
        let series = columns.into_iter().map(|(index, values)| (self.keys[index].clone(), values));
        let columns = Columns { seconds, clocks_ms: Vec::new(), series: series.collect() };
        (extent, block::encode(columns, Purpose::DecimalStorage))
    }

    fn blocks(&self, node: &Name) -> Vec<Block> {
        let mut blocks = Vec::new();
        let mut seconds = Vec::new();
        let mut seen = BTreeSet::new();
        let mut widest = 0;
        for (&second, row) in &self.rows {
            seconds.push(second);
            seen.extend(row.iter().map(|&(index, _)| index));
            widest = row.len().max(widest);
            if seen.len() > widest + MAX_EXTRA_SERIES {
                blocks.push(self.block(node, std::mem::take(&mut seconds)));
                seen.clear();
                widest = 0;
            }
        }
        blocks.extend((!seconds.is_empty()).then(|| self.block(node, seconds)));
        blocks
    }
}

/// The chunks that each node has gained.
type NewChunks = BTreeMap<Name, Vec<RecordLocation>>;

impl Store {
    /// Adds some of the new segments to the overviews, if enough have accumulated.
    pub(crate) fn update_overviews(&self) -> Result<()> {
        self.add_to_overviews(SEGMENTS_PER_UPDATE)
    }

    /// Brings the overviews up to date with a segment that is about to expire.
    pub(crate) fn update_overviews_through(&self, segment: u64) -> Result<()> {
        while self.overviews.coverage.lock().next_segment <= segment {
            self.add_to_overviews(0)?;
        }
        Ok(())
    }

    fn add_to_overviews(&self, fewest_segments: usize) -> Result<()> {
        let writing = self.overviews.writing.lock();
        let coverage = self.overviews.coverage();
        let segments = self.samples.segments(Resolution::Raw);
        let (numbers, end) = segments.numbers_from(coverage.next_segment)?;
        if numbers.len() < fewest_segments && !coverage.is_catching_up {
            return Ok(());
        }
        let mut by_file = BTreeMap::<(u64, u64), NewChunks>::new();
        let mut chunks = 0;
        let mut next = end;
        for number in numbers {
            if chunks >= CHUNKS_PER_UPDATE {
                next = number;
                break;
            }
            for (Extent { node, seconds, .. }, range) in segments.index(number)?.iter() {
                chunks += 1;
                for day in days(seconds) {
                    let of_file = by_file.entry((day, shard_of(node))).or_default();
                    of_file.entry(node.clone()).or_default().push((number, range.clone()));
                }
            }
        }
        for ((day, shard), new) in by_file {
            match self.rewrite_overview(day, shard, new) {
                Err(HistoryError::File(error)) if error.is_corruption() => {
                    drop(writing);
                    return self.discard_overviews(day, &error);
                }
                other => other?,
            }
        }
        if next != coverage.next_segment {
            disk::save(&self.overviews.progress, &next)?;
        }
        let mut coverage = self.overviews.coverage.lock();
        coverage.next_segment = next;
        coverage.is_catching_up = next < end;
        Ok(())
    }

    fn rewrite_overview(&self, day: u64, shard: u64, mut new: NewChunks) -> Result<()> {
        self.disk_guard.admit_records(0)?;
        let mut old = self.overviews.file(day, shard)?;
        for (extent, _) in old.iter().flat_map(|file| &file.index) {
            new.entry(extent.node.clone()).or_default();
        }
        let mut blocks = Vec::new();
        for (node, chunks) in new {
            let known = old.as_mut().map_or(Ok(Vec::new()), |file| file.blocks_of(&node))?;
            if chunks.is_empty() {
                blocks.extend(known);
                continue;
            }
            let mut rows = Rows::default();
            for columns in known.iter().flat_map(|(_, bytes)| block::decode(bytes, |_| true)) {
                let all = Vec::from_iter(0..columns.seconds.len());
                rows.add(columns, &all);
            }
            for location in chunks {
                // The readable blocks of a damaged segment reappear in a later one.
                let bytes = self.samples.segments(Resolution::Raw).read(&location)?;
                if let Some(Ok(columns)) = bytes.map(|bytes| block::decode(&bytes, |_| true)) {
                    let is_in_day = |&row: &usize| seconds_of(day).contains(&columns.seconds[row]);
                    let kept = Vec::from_iter(rows_to_keep(&columns.seconds).filter(is_in_day));
                    rows.add(columns, &kept);
                }
            }
            blocks.extend(rows.blocks(&node));
        }
        if !blocks.is_empty() {
            segment::write(&self.overviews.path(day, shard), &blocks)?;
            let mut coverage = self.overviews.coverage.lock();
            coverage.latest_version += 1;
            let version = coverage.latest_version;
            coverage.versions.insert(day, version);
        }
        Ok(())
    }

    /// Removes a day's overviews, and arranges for them to be rebuilt from the samples that remain.
    pub(crate) fn discard_overviews(&self, day: u64, why: &FileError) -> Result<()> {
        tracing::error!(%why, "discarding a day's overviews");
        let _writing = self.overviews.writing.lock();
        let numbers = self.samples.segments(Resolution::Raw).numbers_in(&seconds_of(day))?;
        let mut coverage = self.overviews.coverage.lock();
        let next = numbers.first().map_or(u64::MAX, |&first| first).min(coverage.next_segment);
        coverage.next_segment = next;
        coverage.is_catching_up = true;
        drop(coverage);
        disk::save(&self.overviews.progress, &next)?;
        Ok(self.overviews.remove_day(day)?)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;
    use anthill_protocol::telemetry::metric::CPU_USED;

    use super::*;

    #[test]
    fn the_last_sample_at_or_before_each_fifth_minute_is_kept() {
        let kept = |seconds: &[i64]| Vec::from_iter(rows_to_keep(seconds).map(|row| seconds[row]));
        assert_eq!(kept(&Vec::from_iter(290..=600)), [300, 600]);
        assert_eq!(kept(&[297, 298, 301, 302]), [298]);
        assert_eq!(kept(&[210, 270]), [270]);
        assert!(kept(&[298, 299]).is_empty());
    }

    #[test]
    fn copies_that_lack_different_rows_have_different_ids() {
        let id = |seconds: [i64; 3]| {
            let mut rows = Rows::default();
            let series = vec![(CPU_USED.of_node(), vec![Some(1); 3])];
            rows.add(
                Columns { seconds: seconds.into(), clocks_ms: Vec::new(), series },
                &[0, 1, 2],
            );
            rows.blocks(&"n1".parse().unwrap())[0].0.chunk
        };
        assert_eq!(id([0, 300, 900]), id([0, 300, 900]));
        assert_ne!(id([0, 300, 900]), id([0, 600, 900]));
    }

    #[test]
    fn a_day_of_short_jobs_is_split_into_blocks_of_bounded_width() {
        let blocks = |jobs: usize| {
            let mut rows = Rows::default();
            for job in 0..jobs {
                let series = vec![(CPU_USED.of_job(JobId::new(job as u64)), vec![Some(1)])];
                let seconds = vec![job as i64];
                rows.add(Columns { seconds, clocks_ms: Vec::new(), series }, &[0]);
            }
            Vec::from_iter(rows.blocks(&"n1".parse().unwrap()).iter().map(|(it, _)| it.frames))
        };
        assert_eq!(blocks(MAX_EXTRA_SERIES + 3), [MAX_EXTRA_SERIES as u32 + 2, 1]);
    }
}
