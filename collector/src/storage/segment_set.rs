//! All the segments of one resolution, looked up by node and time.
//!
//! A corrupt segment is quarantined, and its readable blocks are copied into a new one. Repair then
//! compares everything with the peers again, and fetches the rest.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::Name;
use anthill_protocol::encoding::disk::{self, NumberedFiles, PathContext};
use bytes::Bytes;
use parking_lot::Mutex;

use super::catalog::{self, Catalog};
use super::log::RecordLocation;
use super::segment::{self, Block, Extent, Resolution, Segment, SegmentIndex};
use crate::error::Result;

/// The cached indexes hold at most about this many blocks.
const CACHED_EXTENTS: usize = 500_000;
const CACHED_DICTIONARY_BYTES: usize = 2 << 20;

#[derive(Default)]
struct IndexCache {
    by_number: BTreeMap<u64, Arc<SegmentIndex>>,
    /// The total length of the cached indexes.
    extents: usize,
    /// The nodes' names, which the indexes share. A search then compares names that are in the CPU's
    /// cache, and not a separate copy for each block.
    names: HashSet<Name>,
}

impl IndexCache {
    fn insert(&mut self, number: u64, mut index: SegmentIndex) -> Arc<SegmentIndex> {
        // Two threads may have read the same index.
        self.remove(number);
        if self.extents > CACHED_EXTENTS {
            *self = Self::default();
        }
        self.extents += index.len();
        for (extent, _) in &mut index {
            match self.names.get(&extent.node) {
                Some(known) => extent.node = known.clone(),
                None => _ = self.names.insert(extent.node.clone()),
            }
        }
        self.by_number.entry(number).or_insert(Arc::new(index)).clone()
    }

    fn remove(&mut self, number: u64) {
        if let Some(index) = self.by_number.remove(&number) {
            self.extents -= index.len();
        }
    }
}

pub(crate) struct SegmentSet {
    resolution: Resolution,
    files: NumberedFiles,
    catalog: Catalog,
    /// The number of the next segment. The lock is held while a segment is written or removed.
    next: Mutex<u64>,
    indexes: Mutex<IndexCache>,
    dictionaries: Mutex<BTreeMap<u64, Bytes>>,
}

fn hours<'a>(extents: impl Iterator<Item = &'a Extent>) -> BTreeSet<u64> {
    extents.flat_map(|extent| catalog::hours(&extent.seconds)).collect()
}

/// Maps corruption to `None`, and passes on errors that may be temporary.
fn unless_corrupt<T>(read: disk::Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.is_corruption() => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl SegmentSet {
    pub(crate) fn open(dir: PathBuf, resolution: Resolution, catalog: &Catalog) -> Result<Self> {
        let files = NumberedFiles::open(dir)?;
        let mut next = catalog.next_segment(resolution)?;
        for number in files.list()? {
            if number >= next {
                let index = unless_corrupt(segment::read_index(&files.path(number)))?;
                let extents = index.iter().flatten().map(|(extent, _)| extent);
                catalog.index_segment(resolution, number, hours(extents))?;
                next = number + 1;
            }
        }
        Ok(Self {
            resolution,
            files,
            catalog: catalog.clone(),
            next: next.into(),
            indexes: Mutex::default(),
            dictionaries: Mutex::default(),
        })
    }

    /// Writes blocks to new segments, and returns once they are on disk.
    pub(crate) fn add(&self, blocks: Vec<Block>) -> Result<()> {
        self.write(&mut self.next.lock(), blocks)
    }

    /// Writes one segment for each hour, so that a backlog or a wrong clock does not keep another
    /// hour's samples past their expiry.
    fn write(&self, next: &mut u64, blocks: Vec<Block>) -> Result<()> {
        let mut by_hour = BTreeMap::<u64, Vec<Block>>::new();
        for block in blocks {
            by_hour.entry(*catalog::hours(&block.0.seconds).start()).or_default().push(block);
        }
        for blocks in by_hour.into_values() {
            segment::write(&self.files.path(*next), &blocks)?;
            let hours = hours(blocks.iter().map(|(extent, _)| extent));
            self.catalog.index_segment(self.resolution, *next, hours)?;
            *next += 1;
        }
        Ok(())
    }

    /// A segment's index, which is empty if the segment is gone.
    pub(crate) fn index(&self, number: u64) -> Result<Arc<SegmentIndex>> {
        if let Some(index) = self.indexes.lock().by_number.get(&number) {
            return Ok(index.clone());
        }
        let Some(index) = unless_corrupt(segment::read_index(&self.files.path(number)))? else {
            return self.repair(number).map(|()| Arc::default());
        };
        Ok(self.indexes.lock().insert(number, index))
    }

    /// Every copy of each of the node's chunks that overlaps `span`.
    pub(crate) fn find(
        &self,
        node: &Name,
        span: &Range<i64>,
    ) -> Result<Vec<(Extent, RecordLocation)>> {
        let mut found = Vec::new();
        self.find_in(&self.numbers_in(span)?, &[node], span, |_, extent, location| {
            found.push((extent.clone(), location));
        })?;
        Ok(found)
    }

    /// Calls `take` with each copy in these segments of the nodes' chunks that overlap `span`, and
    /// with the index of its node.
    pub(crate) fn find_in(
        &self,
        numbers: &BTreeSet<u64>,
        nodes: &[&Name],
        span: &Range<i64>,
        mut take: impl FnMut(usize, &Extent, RecordLocation),
    ) -> Result<()> {
        for &number in numbers {
            let index = self.index(number)?;
            for (position, node) in nodes.iter().enumerate() {
                for (extent, range) in segment::entries_of(&index, node) {
                    if extent.overlaps(span) {
                        take(position, extent, (number, range.clone()));
                    }
                }
            }
        }
        Ok(())
    }

    pub(crate) fn numbers_in(&self, span: &Range<i64>) -> Result<BTreeSet<u64>> {
        let listed = self.catalog.segments(self.resolution, catalog::hours(span));
        listed.map(|entry| entry.map(|(_, number)| number)).collect()
    }

    /// The segments from `first` on that overlap `span`, and perhaps others from `first` on. A month
    /// has tens of thousands of segments, so the catalog is not read if only a few can qualify.
    pub(crate) fn newer_numbers_in(&self, first: u64, span: &Range<i64>) -> Result<BTreeSet<u64>> {
        let hours = catalog::hours(span);
        // The lock is held while segments are written, which a query should not wait for.
        let next = self.next.try_lock().map(|next| *next);
        match next
            .filter(|next| next.saturating_sub(first) < hours.end().saturating_sub(*hours.start()))
        {
            Some(next) => Ok((first..next).collect()),
            None => Ok(self.numbers_in(span)?.split_off(&first)),
        }
    }

    /// Reads a block. Returns `None` if its segment has expired, or was corrupt and has been
    /// replaced.
    pub(crate) fn read(&self, (number, range): &RecordLocation) -> Result<Option<Bytes>> {
        let read = Segment::open(self.files.path(*number)).and_then(|segment| {
            let cached = self.dictionaries.lock().get(number).cloned();
            let mut segment = segment.with_dictionary(cached.clone());
            let block = segment.block(range)?;
            if let (None, Some(dictionary)) = (cached, segment.dictionary()) {
                let mut known = self.dictionaries.lock();
                if known.values().map(Bytes::len).sum::<usize>() > CACHED_DICTIONARY_BYTES {
                    known.clear();
                }
                known.insert(*number, dictionary);
            }
            Ok(block)
        });
        let block = unless_corrupt(read)?;
        if block.is_none() {
            self.repair(*number)?;
        }
        Ok(block)
    }

    /// The numbers of the segments from `first` on, and the number that the next segment will have.
    pub(crate) fn numbers_from(&self, first: u64) -> Result<(Vec<u64>, u64)> {
        let next = *self.next.lock();
        let mut numbers = if first < next { self.files.list()? } else { Vec::new() };
        numbers.retain(|number| (first..next).contains(number));
        Ok((numbers, next))
    }

    /// Every segment that exists on disk or is listed in the catalog.
    pub(crate) fn all_numbers(&self) -> Result<BTreeSet<u64>> {
        let mut numbers = self.numbers_in(&(0..i64::MAX))?;
        numbers.extend(self.numbers_from(0)?.0);
        Ok(numbers)
    }

    /// The blocks that can be read, and whether the file is intact.
    fn salvage(&self, number: u64) -> Result<(Vec<Block>, bool)> {
        let opened = Segment::open(self.files.path(number))
            .and_then(|segment| Ok((segment.index()?, segment)));
        let Some((index, mut segment)) = unless_corrupt(opened)? else {
            return Ok((Vec::new(), false));
        };
        let mut blocks = Vec::new();
        for (extent, range) in &index {
            let block = unless_corrupt(segment.block(range))?;
            blocks.extend(block.map(|bytes| (extent.clone(), bytes)));
        }
        let is_whole =
            blocks.len() == index.len() && unless_corrupt(segment.check_all_copies())?.is_some();
        Ok((blocks, is_whole))
    }

    /// Verifies a whole segment, repairs it if needed, and returns its size on disk.
    pub(crate) fn scrub(&self, number: u64) -> Result<u64> {
        if !self.salvage(number)?.1 {
            self.repair(number)?;
        }
        Ok(self.files.path(number).metadata().map_or(0, |found| found.len()))
    }

    fn repair(&self, number: u64) -> Result<()> {
        let mut next = self.next.lock();
        let listed: Vec<_> =
            self.catalog.segments(self.resolution, 0..=u64::MAX).collect::<Result<_>>()?;
        let hours: Vec<u64> =
            listed.into_iter().filter(|(_, n)| *n == number).map(|(h, _)| h).collect();
        let path = self.files.path(number);
        if hours.is_empty() && !path.exists() {
            return Ok(());
        }
        tracing::error!(path = %path.display(), "quarantining a damaged or missing segment");
        self.write(&mut next, self.salvage(number)?.0)?;
        for hour in hours {
            self.catalog.remove_segment(self.resolution, hour, number)?;
        }
        // Do this after removing the segment from the catalog. Otherwise a repair round that starts
        // now would count its blocks as present.
        self.catalog.invalidate_bookmarks()?;
        self.indexes.lock().remove(number);
        Ok(self.files.quarantine(number)?)
    }

    pub(crate) fn first_hour_from(&self, hour: u64) -> Result<Option<u64>> {
        let first = self.catalog.segments(self.resolution, hour..=u64::MAX).next();
        Ok(first.transpose()?.map(|(hour, _)| hour))
    }

    /// Removes the segment from `hour` in the catalog, and deletes the file if it covers no other
    /// hour.
    pub(crate) fn expire(&self, hour: u64, number: u64) -> Result<()> {
        let index = self.index(number)?;
        let _writing = self.next.lock();
        let mut is_needed = false;
        for other in hours(index.iter().map(|(extent, _)| extent)) {
            is_needed |=
                other != hour && self.catalog.has_segment(self.resolution, other, number)?;
        }
        let path = self.files.path(number);
        if !is_needed && path.exists() {
            fs::remove_file(&path).at(&path)?;
            self.indexes.lock().remove(number);
        }
        self.catalog.remove_segment(self.resolution, hour, number)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{LoneCollector, frames, two_busy_cores};

    #[test]
    fn an_expired_or_repaired_segment_no_longer_counts_against_the_index_cache() {
        for is_expired in [true, false] {
            let lone = LoneCollector::new();
            lone.store(&frames(20..23, two_busy_cores));
            let samples = &lone.history.store.samples;
            samples.seal(std::time::Duration::ZERO).unwrap();
            let segments = samples.segments(Resolution::Raw);
            assert_eq!(segments.index(0).unwrap().len(), 1);
            assert_eq!(segments.indexes.lock().extents, 1);
            if is_expired {
                segments.expire(segments.first_hour_from(0).unwrap().unwrap(), 0).unwrap();
            } else {
                segments.repair(0).unwrap();
            }
            assert_eq!(segments.indexes.lock().extents, 0);
        }
    }
}
