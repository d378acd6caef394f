//! The segments of one grain, found by node and time.
//!
//! A segment that proves damaged is set aside, and its good blocks go into a new one. Repair then
//! compares everything with our peers again, and fetches the rest.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::Name;
use anthill_protocol::disk::{self, At, NumberedFiles};
use bytes::Bytes;
use parking_lot::Mutex;

use crate::Result;
use crate::catalog::{self, Catalog};
use crate::segment::{self, Block, Extent, Grain, Index, Segment};

/// The indexes in memory hold about this many blocks at most.
const CACHED_EXTENTS: usize = 500_000;
const CACHED_DICTIONARY_BYTES: usize = 2 << 20;

/// A file's number, and a record's place in it.
pub(crate) type Place = (u64, Range<u64>);

pub(crate) struct Shelf {
    grain: Grain,
    files: NumberedFiles,
    catalog: Catalog,
    /// Held while a segment is written or removed.
    next: Mutex<u64>,
    indexes: Mutex<(BTreeMap<u64, Arc<Index>>, usize)>,
    dictionaries: Mutex<BTreeMap<u64, Bytes>>,
}

fn hours<'a>(extents: impl Iterator<Item = &'a Extent>) -> BTreeSet<u64> {
    extents.flat_map(|extent| catalog::hours(&extent.seconds)).collect()
}

/// `None` for damage, as against a failure that may pass.
fn unless_damaged<T>(read: disk::Result<T>) -> Result<Option<T>> {
    match read {
        Err(error) if error.is_damage() => Ok(None),
        other => Ok(Some(other?)),
    }
}

impl Shelf {
    pub(crate) fn open(dir: PathBuf, grain: Grain, catalog: &Catalog) -> Result<Self> {
        let (files, mut next) = (NumberedFiles::open(dir)?, catalog.next_segment(grain)?);
        for number in files.list()? {
            if number >= next {
                let index = unless_damaged(segment::read_index(&files.path(number)))?;
                let extents = index.iter().flatten().map(|(extent, _)| extent);
                catalog.index_segment(grain, number, hours(extents))?;
                next = number + 1;
            }
        }
        let (catalog, (indexes, dictionaries)) = (catalog.clone(), Default::default());
        Ok(Self { grain, files, catalog, next: next.into(), indexes, dictionaries })
    }

    /// Returns once the blocks are on disk.
    pub(crate) fn add(&self, blocks: Vec<Block>) -> Result<()> {
        self.write(&mut self.next.lock(), blocks)
    }

    /// One segment for each hour, so that a backlog, or a wrong clock, holds no other hour's
    /// samples past their time.
    fn write(&self, next: &mut u64, blocks: Vec<Block>) -> Result<()> {
        let mut by_hour = BTreeMap::<u64, Vec<Block>>::new();
        for block in blocks {
            by_hour.entry(*catalog::hours(&block.0.seconds).start()).or_default().push(block);
        }
        for blocks in by_hour.into_values() {
            segment::write(&self.files.path(*next), &blocks)?;
            let hours = hours(blocks.iter().map(|(extent, _)| extent));
            self.catalog.index_segment(self.grain, *next, hours)?;
            *next += 1;
        }
        Ok(())
    }

    /// Empty for a segment that is gone.
    pub(crate) fn index(&self, number: u64) -> Result<Arc<Index>> {
        if let Some(index) = self.indexes.lock().0.get(&number) {
            return Ok(index.clone());
        }
        let Some(index) = unless_damaged(segment::read_index(&self.files.path(number)))? else {
            return self.mend(number).map(|()| Arc::default());
        };
        let (index, (cached, extents)) = (Arc::new(index), &mut *self.indexes.lock());
        if *extents > CACHED_EXTENTS {
            (*cached, *extents) = Default::default();
        }
        *extents += index.len();
        cached.insert(number, index.clone());
        Ok(index)
    }

    /// Every copy of each of the node's chunks that overlaps `span`.
    pub(crate) fn find(&self, node: &Name, span: &Range<i64>) -> Result<Vec<(Extent, Place)>> {
        let mut found = Vec::new();
        for number in self.numbers_in(span)? {
            let index = self.index(number)?;
            let from_node = &index[index.partition_point(|(extent, _)| extent.node < *node)..];
            let of_node = from_node.iter().take_while(|(extent, _)| extent.node == *node);
            let wanted = of_node.filter(|(extent, _)| extent.overlaps(span));
            found.extend(wanted.map(|(extent, place)| (extent.clone(), (number, place.clone()))));
        }
        Ok(found)
    }

    pub(crate) fn numbers_in(&self, span: &Range<i64>) -> Result<BTreeSet<u64>> {
        let listed = self.catalog.segments(self.grain, catalog::hours(span));
        listed.map(|entry| entry.map(|(_, number)| number)).collect()
    }

    /// `None` if its segment has expired, or was damaged and has been replaced.
    pub(crate) fn read(&self, (number, place): &Place) -> Result<Option<Bytes>> {
        let read = Segment::open(self.files.path(*number)).and_then(|segment| {
            let cached = self.dictionaries.lock().get(number).cloned();
            let mut segment = segment.knowing(cached.clone());
            let block = segment.block(place)?;
            if let (None, Some(dictionary)) = (cached, segment.dictionary()) {
                let mut known = self.dictionaries.lock();
                if known.values().map(Bytes::len).sum::<usize>() > CACHED_DICTIONARY_BYTES {
                    known.clear();
                }
                known.insert(*number, dictionary);
            }
            Ok(block)
        });
        let block = unless_damaged(read)?;
        if block.is_none() {
            self.mend(*number)?;
        }
        Ok(block)
    }

    /// The numbers of the segments from `first` on, and the number that the next will have.
    pub(crate) fn numbers_from(&self, first: u64) -> Result<(Vec<u64>, u64)> {
        let next = *self.next.lock();
        let mut numbers = if first < next { self.files.list()? } else { Vec::new() };
        numbers.retain(|number| (first..next).contains(number));
        Ok((numbers, next))
    }

    /// Every segment that we have, or believe that we have.
    pub(crate) fn all_numbers(&self) -> Result<BTreeSet<u64>> {
        let mut numbers = self.numbers_in(&(0..i64::MAX))?;
        numbers.extend(self.numbers_from(0)?.0);
        Ok(numbers)
    }

    /// The blocks that read back, and whether the file is undamaged.
    fn salvage(&self, number: u64) -> Result<(Vec<Block>, bool)> {
        let opened = Segment::open(self.files.path(number))
            .and_then(|segment| Ok((segment.index()?, segment)));
        let Some((index, mut segment)) = unless_damaged(opened)? else {
            return Ok((Vec::new(), false));
        };
        let mut blocks = Vec::new();
        for (extent, place) in &index {
            let block = unless_damaged(segment.block(place))?;
            blocks.extend(block.map(|bytes| (extent.clone(), bytes)));
        }
        let is_whole =
            blocks.len() == index.len() && unless_damaged(segment.check_all_copies())?.is_some();
        Ok((blocks, is_whole))
    }

    /// Checks a whole segment, and returns the size that it has on disk.
    pub(crate) fn scrub(&self, number: u64) -> Result<u64> {
        if !self.salvage(number)?.1 {
            self.mend(number)?;
        }
        Ok(self.files.path(number).metadata().map_or(0, |found| found.len()))
    }

    fn mend(&self, number: u64) -> Result<()> {
        let mut next = self.next.lock();
        let listed: Vec<_> =
            self.catalog.segments(self.grain, 0..=u64::MAX).collect::<Result<_>>()?;
        let hours: Vec<u64> =
            listed.into_iter().filter(|(_, n)| *n == number).map(|(h, _)| h).collect();
        let path = self.files.path(number);
        if hours.is_empty() && !path.exists() {
            return Ok(());
        }
        tracing::error!(path = %path.display(), "setting aside a damaged or missing segment");
        self.write(&mut next, self.salvage(number)?.0)?;
        for hour in hours {
            self.catalog.unlist(self.grain, hour, number)?;
        }
        // After it is unlisted, or a comparison that began just now would count it as held.
        self.catalog.doubt_everything()?;
        self.indexes.lock().0.remove(&number);
        Ok(self.files.set_aside(number)?)
    }

    pub(crate) fn first_hour_from(&self, hour: u64) -> Result<Option<u64>> {
        let first = self.catalog.segments(self.grain, hour..=u64::MAX).next();
        Ok(first.transpose()?.map(|(hour, _)| hour))
    }

    /// Forgets that the segment has samples in `hour`, and unlinks it if it has no others.
    pub(crate) fn expire(&self, hour: u64, number: u64) -> Result<()> {
        let index = self.index(number)?;
        let _writing = self.next.lock();
        let mut is_needed = false;
        for other in hours(index.iter().map(|(extent, _)| extent)) {
            is_needed |= other != hour && self.catalog.lists(self.grain, other, number)?;
        }
        let path = self.files.path(number);
        if !is_needed && path.exists() {
            fs::remove_file(&path).at(&path)?;
            self.indexes.lock().0.remove(&number);
        }
        self.catalog.unlist(self.grain, hour, number)
    }
}
