//! Overviews, which let a query over weeks read one block for each node and day instead of 288.
//!
//! An overview holds a node's samples from every fifth minute, unchanged. Each collector derives its
//! own from its segments, in the order of their numbers, so a late backlog is included too. A
//! query reads the overviews, and then the segments that they do not include yet.
//!
//! Overviews are not replicated or backed up. Without them, queries read samples and rollups.

mod build;

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anthill_protocol::Name;
use anthill_protocol::encoding::disk::{self, NumberedFiles, PathContext};
use parking_lot::Mutex;

use super::segment::{self, Block, Segment, SegmentIndex};

pub(crate) const DAY: i64 = 86_400;
/// How many files hold one day's overviews. A node is always in the same shard, so adding to a day
/// rewrites its files one at a time, and a query of one node reads a short index.
const SHARDS: u64 = 16;

/// The shard that holds a node's overviews. This is part of the format on disk.
pub(crate) fn shard_of(node: &Name) -> u64 {
    node.as_str().bytes().fold(0, |hash, byte| (hash * 31 + u64::from(byte)) % 65_521) % SHARDS
}

/// The UTC days that overlap `span`, counted from 1970.
pub(crate) fn days(span: &Range<i64>) -> Range<u64> {
    (span.start.max(0) / DAY) as u64..(span.end.max(0) as u64).div_ceil(DAY as u64)
}

pub(crate) fn seconds_of(day: u64) -> Range<i64> {
    day as i64 * DAY..(day as i64 + 1) * DAY
}

/// What the overviews hold at one moment.
#[derive(Clone, Default)]
pub(crate) struct Coverage {
    /// The overviews include every segment with a lower number.
    pub(crate) next_segment: u64,
    /// For each day that has overviews, a number that changes whenever they do.
    pub(crate) versions: BTreeMap<u64, u64>,
    latest_version: u64,
    /// Whether segments are added without waiting for more of them to accumulate.
    pub(crate) is_catching_up: bool,
}

pub(crate) struct Overviews {
    files: NumberedFiles,
    /// The file that holds [`Coverage::next_segment`].
    progress: PathBuf,
    coverage: Mutex<Coverage>,
    /// Held while files are written or removed.
    writing: Mutex<()>,
}

/// One shard of one day, open for reading.
pub(crate) struct OverviewFile {
    segment: Segment,
    index: SegmentIndex,
}

impl OverviewFile {
    pub(crate) fn blocks_of(&mut self, node: &Name) -> disk::Result<Vec<Block>> {
        let of_node = segment::entries_of(&self.index, node);
        of_node.map(|(extent, range)| Ok((extent.clone(), self.segment.block(range)?))).collect()
    }
}

impl Overviews {
    /// `segment_count` is the number that the next segment of samples will have.
    pub(crate) fn open(dir: &Path, segment_count: u64) -> disk::Result<Self> {
        let files = NumberedFiles::open(dir.into())?;
        let progress = dir.join("progress");
        // Adding a segment twice does no harm, so any doubt is resolved by starting again.
        let saved = disk::load(&progress).ok().flatten();
        let coverage = Coverage {
            next_segment: saved.filter(|&next| next <= segment_count).unwrap_or(0),
            versions: files.list()?.into_iter().map(|number| (number / SHARDS, 0)).collect(),
            latest_version: 0,
            is_catching_up: true,
        };
        Ok(Self { files, progress, coverage: coverage.into(), writing: Mutex::new(()) })
    }

    pub(crate) fn coverage(&self) -> Coverage {
        self.coverage.lock().clone()
    }

    fn path(&self, day: u64, shard: u64) -> PathBuf {
        self.files.path(day * SHARDS + shard)
    }

    /// Returns `None` if no node of the shard has an overview of that day.
    pub(crate) fn file(&self, day: u64, shard: u64) -> disk::Result<Option<OverviewFile>> {
        match Segment::open(self.path(day, shard)) {
            Err(error) if error.cause.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(error),
            Ok(segment) => Ok(Some(OverviewFile { index: segment.index()?, segment })),
        }
    }

    fn remove_day(&self, day: u64) -> disk::Result<()> {
        self.coverage.lock().versions.remove(&day);
        let paths = (0..SHARDS).map(|shard| self.path(day, shard));
        paths.filter(|path| path.exists()).try_for_each(|path| fs::remove_file(&path).at(&path))
    }

    /// Removes the days that end by `limit`.
    pub(crate) fn expire(&self, limit: i64) -> disk::Result<()> {
        let days = self.coverage().versions.into_keys();
        days.take_while(|&day| seconds_of(day).end <= limit).try_for_each(|day| {
            let _writing = self.writing.lock();
            self.remove_day(day)
        })
    }
}
