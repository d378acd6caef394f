//! Where samples are: recent chunks in memory and in the log, and older ones on the shelves.
//!
//! Every copy of a chunk is a prefix of it, so a reader takes the longest, and nothing is counted
//! twice however often it was sent, forwarded, pulled or sealed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::disk::{self, FileError};
use anthill_protocol::packed_key::PackedKey;
use anthill_protocol::prefix::Prefix;
use anthill_protocol::sample::{Frame, FrameError};
use anthill_protocol::{Name, codec};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::block::Purpose;
use crate::catalog::Catalog;
use crate::columns::Columns;
use crate::heads::{Head, Heads};
use crate::log::{Log, Page, Position};
use crate::segment::{Block, Extent, Grain};
use crate::shelf::{Place, Shelf};
use crate::space::Space;
use crate::{Result, block};

/// At a stop every node's chunk is due, and their blocks would take much memory together.
pub(crate) const SEALED_AT_ONCE: usize = 600;

/// Part of a chunk, on its way from one collector to another.
#[derive(Serialize, Deserialize)]
pub(crate) enum Parcel {
    /// Consecutive, and of one chunk.
    Frames(Name, Vec<Frame>),
    Block(Block),
}

impl Parcel {
    /// For one that begins at the start of its chunk.
    pub(crate) fn extent(&self) -> Option<Extent> {
        match self {
            Self::Frames(node, frames) => extent(node, frames),
            Self::Block((extent, _)) => Some(extent.clone()),
        }
    }

    pub(crate) fn size(&self) -> usize {
        match self {
            Self::Frames(_, frames) => frames.iter().map(|frame| 64 + frame.size()).sum(),
            Self::Block((_, bytes)) => 64 + bytes.len(),
        }
    }
}

/// The extent of a chunk that begins with `frames`.
pub(crate) fn extent(node: &Name, frames: &[Frame]) -> Option<Extent> {
    let (first, last) = (frames.first()?, frames.last()?);
    let (frames, seconds) = (frames.len() as u32, first.second..last.second + 1);
    Some(Extent { grain: Grain::Raw, node: node.clone(), chunk: first.chunk, frames, seconds })
}

/// An agent that sent two different chunks under one id spoils that chunk alone.
fn to_block(
    frames: &Prefix,
    wanted: impl Fn(&PackedKey) -> bool,
    purpose: Purpose,
) -> Option<bytes::Bytes> {
    if_readable(Columns::from_frames(frames, wanted).map(|columns| block::encode(columns, purpose)))
}

fn if_readable<T>(block: Result<T, impl std::error::Error>) -> Option<T> {
    block.inspect_err(|error| tracing::error!(%error, "some samples are unreadable")).ok()
}

enum Copy {
    Head(Prefix),
    Shelved(Place),
}

pub(crate) struct Samples {
    /// Taken before `heads`, and held while a batch goes to disk.
    log: Mutex<Log>,
    heads: Mutex<Heads>,
    shelves: [Shelf; 2],
    sealing: Mutex<()>,
    space: Arc<Space>,
}

impl Samples {
    pub(crate) fn open(dir: &Path, catalog: &Catalog, space: Arc<Space>) -> Result<Self> {
        let shelves = [
            Shelf::open(dir.join("segments"), Grain::Raw, catalog)?,
            Shelf::open(dir.join("rollups"), Grain::Rollup, catalog)?,
        ];
        // Frames whose chunk began in a file that is gone were sealed before it went.
        let (log, mut heads) = (Log::open(dir.join("log"))?, Heads::default());
        let now = Instant::now();
        let is_intact = log.replay(Position::default(), |page: Page<(Name, Frame)>| {
            page.entries
                .iter()
                .for_each(|((node, frame), (file, _))| heads.push(node, frame, *file, now));
            Ok::<_, FileError>(())
        })?;
        // Their agents are about to send the rest, so none is idle, however long that took to read.
        heads.mark_grown(Instant::now());
        if !is_intact {
            catalog.doubt_everything()?;
        }
        Ok(Self { log: log.into(), heads: heads.into(), shelves, sealing: Mutex::new(()), space })
    }

    pub(crate) fn shelf(&self, grain: Grain) -> &Shelf {
        &self.shelves[grain as usize]
    }

    /// Stores frames with one fsync, and returns for each how many of its chunk are on disk. That
    /// is not above its index if what precedes it is no longer in memory.
    pub(crate) fn append(&self, frames: &[(&Name, &Frame)]) -> Result<Vec<u32>> {
        self.space.admit_samples()?;
        let mut log = self.log.lock();
        let (mut records, mut lengths) = (Vec::new(), HashMap::new());
        let heads = self.heads.lock();
        let held = frames.iter().map(|&(node, frame)| {
            let length = (lengths.entry((node, frame.chunk)))
                .or_insert_with(|| heads.count(node, frame.chunk));
            if frame.index == *length {
                disk::put_record(&mut records, &codec::encode_compact(&(node, frame)));
                *length += 1;
            }
            *length
        });
        let held = held.collect();
        drop(heads);
        let file = log.end().file;
        if !records.is_empty() {
            log.append(&records).inspect_err(|error| self.space.note_failure(error))?;
        }
        // Only now, since whatever is in memory may be vouched for.
        let (mut heads, now) = (self.heads.lock(), Instant::now());
        frames.iter().for_each(|(node, frame)| heads.push(node, frame, file, now));
        Ok(held)
    }

    /// Stores what a peer sent, and returns for each parcel how much of its chunk is on disk.
    pub(crate) fn store(&self, parcels: &[Parcel]) -> Result<Vec<u32>> {
        let (mut frames, mut blocks) = (Vec::new(), Vec::new());
        for parcel in parcels {
            match parcel {
                Parcel::Frames(node, sent) => frames.extend(
                    sent.iter().take_while(|frame| frame.is_intact()).map(|frame| (node, frame)),
                ),
                Parcel::Block(block) => blocks.push(block.clone()),
            }
        }
        let held = self.append(&frames)?;
        let keys = frames.iter().map(|(node, frame)| (*node, frame.chunk));
        let held: HashMap<_, _> = keys.zip(held).collect();
        self.shelve(blocks)?;
        let held = parcels.iter().map(|parcel| match parcel {
            Parcel::Frames(node, sent) => {
                sent.first().and_then(|first| held.get(&(node, first.chunk))).map_or(0, |n| *n)
            }
            Parcel::Block((extent, _)) => extent.frames,
        });
        Ok(held.collect())
    }

    /// Shelves those of the blocks that are longer than any copy there.
    pub(crate) fn shelve(&self, blocks: Vec<Block>) -> Result<()> {
        let mut wanted = [Vec::new(), Vec::new()];
        for block in blocks {
            if self.shelved(&block.0)?.is_none_or(|(ours, _)| ours.frames < block.0.frames) {
                wanted[block.0.grain as usize].push(block);
            }
        }
        self.shelves.iter().zip(wanted).try_for_each(|(shelf, blocks)| shelf.add(blocks))
    }

    /// The longest shelved copy of the same chunk.
    fn shelved(&self, like: &Extent) -> Result<Option<(Extent, Place)>> {
        let copies = self.shelf(like.grain).find(&like.node, &like.first_second())?.into_iter();
        Ok(copies.filter(|(copy, _)| copy.chunk == like.chunk).max_by_key(|(copy, _)| copy.frames))
    }

    /// From which frame on we would need the chunk, if `theirs` is longer than our copy.
    pub(crate) fn lacks(&self, theirs: &Extent) -> Result<Option<u32>> {
        let in_memory = match theirs.grain {
            Grain::Raw => self.heads.lock().count(&theirs.node, theirs.chunk),
            Grain::Rollup => 0,
        };
        let is_held = in_memory >= theirs.frames
            || self.shelved(theirs)?.is_some_and(|(ours, _)| ours.frames >= theirs.frames);
        Ok((!is_held).then_some(in_memory))
    }

    /// The chunk from frame `from` on, or all of it, if we have as much of it as `wanted`.
    pub(crate) fn parcel(&self, wanted: &Extent, from: u32) -> Result<Option<Parcel>> {
        if wanted.grain == Grain::Raw
            && let Some(frames) = self.heads.lock().get(&wanted.node, wanted.chunk)
            && frames.count() >= wanted.frames
        {
            return Ok(Some(Parcel::Frames(wanted.node.clone(), frames.frames(from))));
        }
        // If the first try finds damage, the block may have been saved into another segment.
        for _ in 0..2 {
            let copy = self.shelved(wanted)?.filter(|(copy, _)| copy.frames >= wanted.frames);
            if let Some((extent, place)) = copy
                && let Some(bytes) = self.shelf(wanted.grain).read(&place)?
            {
                return Ok(Some(Parcel::Block((extent, bytes))));
            }
        }
        Ok(None)
    }

    pub(crate) fn unsealed(&self) -> Vec<Extent> {
        self.heads.lock().all().filter_map(|(node, head)| head.extent(node)).collect()
    }

    pub(crate) fn unsealed_bytes(&self) -> usize {
        self.heads.lock().all().map(|(_, head)| head.frames.size()).sum()
    }

    /// Moves the chunks that have been idle for `idle` into segments, and trims the log.
    pub(crate) fn seal(&self, idle: Duration) -> Result<()> {
        self.seal_among(idle, |heads| heads.all().collect())
    }

    /// The same, except for each node's newest, which would be sent and stored again if it went on.
    pub(crate) fn seal_older(&self, idle: Duration) -> Result<()> {
        self.seal_among(idle, |heads| heads.all_but_newest().collect())
    }

    fn seal_among(&self, idle: Duration, some: fn(&Heads) -> Vec<(&Name, &Head)>) -> Result<()> {
        let _sealing = self.sealing.lock();
        self.space.admit_records(0)?;
        let mut log = self.log.lock();
        log.rotate();
        let first_new_file = log.end().file;
        drop(log);

        let heads = self.heads.lock();
        let due = some(&heads).into_iter().filter(|(_, head)| head.grown_at.elapsed() >= idle);
        let chunks = Vec::from_iter(due.filter_map(|(node, head)| head.extent(node)));
        drop(heads);
        chunks.chunks(SEALED_AT_ONCE).try_for_each(|chunks| self.seal_some(chunks))?;

        let (log, heads) = (self.log.lock(), self.heads.lock());
        let needed = heads.all().map(|(_, head)| head.log_file).fold(first_new_file, u64::min);
        drop(heads);
        Ok(log.remove_before(needed)?)
    }

    /// One that has grown since is left in memory.
    fn seal_some(&self, chunks: &[Extent]) -> Result<()> {
        let blocks = chunks.iter().filter_map(|extent| {
            let frames = self.heads.lock().get(&extent.node, extent.chunk)?.clone();
            if_readable(frames.is_intact().then_some(()).ok_or(FrameError::Checksum))?;
            let now =
                Extent { frames: frames.count(), seconds: frames.seconds()?, ..extent.clone() };
            Some((now, to_block(&frames, |_| true, Purpose::ToKeep)?))
        });
        self.shelve(blocks.collect())?;
        let (_appending, mut heads) = (self.log.lock(), self.heads.lock());
        for Extent { node, chunk, frames, .. } in chunks {
            if heads.count(node, *chunk) == *frames {
                heads.remove(node, *chunk);
            }
        }
        Ok(())
    }

    /// The wanted series of the longest copy of each of the node's chunks and rollups that
    /// overlaps `span`, if it `is_news`.
    pub(crate) fn read(
        &self,
        node: &Name,
        span: &Range<i64>,
        wanted: impl Fn(&PackedKey) -> bool,
        is_news: impl Fn(&Extent) -> bool,
    ) -> Result<Vec<Block>> {
        let mut blocks = BTreeMap::new();
        // A segment that proves damaged is replaced, and then we look again.
        for _ in 0..3 {
            let mut is_settled = true;
            for (extent, copy) in self.copies(node, span)? {
                if blocks.contains_key(&extent.key()) || !is_news(&extent) {
                    continue;
                }
                let block = match copy {
                    Copy::Head(frames) => to_block(&frames, &wanted, Purpose::ToSend),
                    Copy::Shelved(place) => {
                        let whole = self.shelf(extent.grain).read(&place)?;
                        is_settled &= whole.is_some();
                        whole.and_then(|whole| if_readable(block::narrow(&whole, &wanted)))
                    }
                };
                blocks.extend(block.map(|block| (extent.key(), (extent, block))));
            }
            if is_settled {
                break;
            }
        }
        Ok(blocks.into_values().collect())
    }

    /// Longest first.
    fn copies(&self, node: &Name, span: &Range<i64>) -> Result<Vec<(Extent, Copy)>> {
        let mut copies = Vec::new();
        // Memory first: sealing adds to the shelf before it takes from memory.
        for head in self.heads.lock().of(node) {
            if let Some(extent) = head.extent(node).filter(|e| e.overlaps(span)) {
                copies.push((extent, Copy::Head(head.frames.clone())));
            }
        }
        for shelf in &self.shelves {
            let found = shelf.find(node, span)?.into_iter();
            copies.extend(found.map(|(extent, place)| (extent, Copy::Shelved(place))));
        }
        copies.sort_by_key(|(extent, _)| Reverse(extent.frames));
        Ok(copies)
    }
}
