//! Stores samples: recent chunks in memory and in the log, and older ones in segments.
//!
//! Every copy of a chunk is a prefix of it, so a reader takes the longest. Nothing is counted
//! twice, however often it was sent, forwarded, pulled or sealed.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, FileError};
use anthill_protocol::telemetry::chunk_buffer::ChunkBuffer;
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::{Frame, FrameError};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::catalog::Catalog;
use super::copies::{self, ChunkCopy, Copies};
use super::disk_guard::DiskGuard;
use super::heads::{Head, Heads};
use super::log::{Log, LogPosition, Page, RecordLocation};
use super::segment::{Block, Extent, Resolution};
use super::segment_set::SegmentSet;
use crate::encoding::block::{self, Purpose};
use crate::encoding::columns::Columns;
use crate::error::Result;

/// The most chunks that are sealed in one batch. At shutdown every node's chunk is due, and all
/// their blocks together would take a lot of memory.
pub(crate) const SEAL_BATCH_SIZE: usize = 600;

/// Part of a chunk, as it is sent from one collector to another.
#[derive(Serialize, Deserialize)]
pub(crate) enum ChunkTransfer {
    /// Consecutive frames of one chunk.
    Frames(Name, Vec<Frame>),
    Block(Block),
}

impl ChunkTransfer {
    /// The extent, assuming that the transfer begins at the start of its chunk.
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
    let first = frames.first()?;
    let last = frames.last()?;
    let frames = frames.len() as u32;
    let seconds = first.second..last.second + 1;
    Some(Extent {
        resolution: Resolution::Raw,
        node: node.clone(),
        chunk: first.chunk,
        frames,
        seconds,
    })
}

/// Encodes frames as a block, or logs an error. An agent that sends two different chunks under one
/// id corrupts only that chunk.
fn to_block(
    frames: &ChunkBuffer,
    wanted: impl Fn(&PackedKey) -> bool,
    purpose: Purpose,
) -> Option<bytes::Bytes> {
    if_readable(Columns::from_frames(frames, wanted).map(|columns| block::encode(columns, purpose)))
}

fn if_readable<T>(block: Result<T, impl std::error::Error>) -> Option<T> {
    block.inspect_err(|error| tracing::error!(%error, "some samples are unreadable")).ok()
}

pub(crate) struct SampleStore {
    /// Locked before `heads`, and held while a batch is written to disk.
    log: Mutex<Log>,
    heads: Mutex<Heads>,
    segment_sets: [SegmentSet; 2],
    sealing: Mutex<()>,
    /// Whether every collector, to which a block may be copied, can read floats stored as decimals.
    pub(super) may_store_decimals: AtomicBool,
    disk_guard: Arc<DiskGuard>,
}

impl SampleStore {
    pub(crate) fn open(dir: &Path, catalog: &Catalog, disk_guard: Arc<DiskGuard>) -> Result<Self> {
        let segment_sets = [
            SegmentSet::open(dir.join("segments"), Resolution::Raw, catalog)?,
            SegmentSet::open(dir.join("rollups"), Resolution::Rollup, catalog)?,
        ];
        // A chunk that began in a deleted log file was sealed before the deletion, so its remaining
        // frames are ignored.
        let log = Log::open(dir.join("log"))?;
        let mut heads = Heads::default();
        let now = Instant::now();
        let is_intact = log.replay(LogPosition::default(), |page: Page<(Name, Frame)>| {
            for ((node, frame), (file, _)) in page.entries.iter() {
                heads.push(node, frame, *file, now);
            }
            Ok::<_, FileError>(())
        })?;
        // The agents are about to send the rest of these chunks, so none counts as idle, however
        // long the replay took.
        heads.mark_grown(Instant::now());
        if !is_intact {
            catalog.invalidate_bookmarks()?;
        }
        Ok(Self {
            log: log.into(),
            heads: heads.into(),
            segment_sets,
            sealing: Mutex::new(()),
            may_store_decimals: AtomicBool::default(),
            disk_guard,
        })
    }

    pub(crate) fn segments(&self, resolution: Resolution) -> &SegmentSet {
        &self.segment_sets[resolution as usize]
    }

    /// Stores frames with one fsync, and returns for each how many frames of its chunk are on disk.
    /// A frame is skipped if its chunk's earlier frames are no longer in memory. The caller can
    /// tell, because the count returned for that frame is at most the frame's index.
    pub(crate) fn append(&self, frames: &[(&Name, &Frame)]) -> Result<Vec<u32>> {
        self.disk_guard.admit_samples()?;
        let mut log = self.log.lock();
        let mut records = Vec::new();
        let mut lengths = HashMap::new();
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
            log.append(&records).inspect_err(|error| self.disk_guard.record_failure(error))?;
        }
        // Add frames to memory only after the fsync, because anything in memory may be reported as
        // durable.
        let mut heads = self.heads.lock();
        let now = Instant::now();
        for (node, frame) in frames.iter() {
            heads.push(node, frame, file, now);
        }
        Ok(held)
    }

    /// Stores what a peer sent, and returns for each transfer how many frames of its chunk are on
    /// disk.
    pub(crate) fn store(&self, transfers: &[ChunkTransfer]) -> Result<Vec<u32>> {
        let mut frames = Vec::new();
        let mut blocks = Vec::new();
        for transfer in transfers {
            match transfer {
                ChunkTransfer::Frames(node, sent) => frames.extend(
                    sent.iter().take_while(|frame| frame.is_intact()).map(|frame| (node, frame)),
                ),
                ChunkTransfer::Block(block) => blocks.push(block.clone()),
            }
        }
        let held = self.append(&frames)?;
        let keys = frames.iter().map(|(node, frame)| (*node, frame.chunk));
        let held: HashMap<_, _> = keys.zip(held).collect();
        self.write_blocks(blocks)?;
        let held = transfers.iter().map(|transfer| match transfer {
            ChunkTransfer::Frames(node, sent) => {
                sent.first().and_then(|first| held.get(&(node, first.chunk))).map_or(0, |n| *n)
            }
            ChunkTransfer::Block((extent, _)) => extent.frames,
        });
        Ok(held.collect())
    }

    /// Writes to segments those blocks that are longer than any sealed copy.
    pub(crate) fn write_blocks(&self, blocks: Vec<Block>) -> Result<()> {
        let mut wanted = [Vec::new(), Vec::new()];
        for block in blocks {
            if self
                .longest_sealed_copy(&block.0)?
                .is_none_or(|(ours, _)| ours.frames < block.0.frames)
            {
                wanted[block.0.resolution as usize].push(block);
            }
        }
        self.segment_sets.iter().zip(wanted).try_for_each(|(segments, blocks)| segments.add(blocks))
    }

    /// The longest sealed copy of the same chunk.
    fn longest_sealed_copy(&self, like: &Extent) -> Result<Option<(Extent, RecordLocation)>> {
        let copies =
            self.segments(like.resolution).find(&like.node, &like.first_second())?.into_iter();
        Ok(copies.filter(|(copy, _)| copy.chunk == like.chunk).max_by_key(|(copy, _)| copy.frames))
    }

    /// If `theirs` is longer than the local copy, returns the first frame that is needed from it.
    pub(crate) fn first_missing_frame(&self, theirs: &Extent) -> Result<Option<u32>> {
        let in_memory = match theirs.resolution {
            Resolution::Raw => self.heads.lock().count(&theirs.node, theirs.chunk),
            Resolution::Rollup => 0,
        };
        let is_held = in_memory >= theirs.frames
            || self
                .longest_sealed_copy(theirs)?
                .is_some_and(|(ours, _)| ours.frames >= theirs.frames);
        Ok((!is_held).then_some(in_memory))
    }

    /// The chunk from frame `from` on, or all of it if it is sealed. Returns `None` if the local
    /// copy is shorter than `wanted`.
    pub(crate) fn transfer(&self, wanted: &Extent, from: u32) -> Result<Option<ChunkTransfer>> {
        if wanted.resolution == Resolution::Raw
            && let Some(frames) = self.heads.lock().get(&wanted.node, wanted.chunk)
            && frames.count() >= wanted.frames
        {
            return Ok(Some(ChunkTransfer::Frames(wanted.node.clone(), frames.frames(from))));
        }
        // If the first try finds corruption, the block may have been salvaged into another segment.
        for _ in 0..2 {
            let copy =
                self.longest_sealed_copy(wanted)?.filter(|(copy, _)| copy.frames >= wanted.frames);
            if let Some((extent, location)) = copy
                && let Some(bytes) = self.segments(wanted.resolution).read(&location)?
            {
                return Ok(Some(ChunkTransfer::Block((extent, bytes))));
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

    /// Like [`Self::seal`], but skips each node's newest chunk, which would be sent and stored
    /// again if it kept growing.
    pub(crate) fn seal_older(&self, idle: Duration) -> Result<()> {
        self.seal_among(idle, |heads| heads.all_but_newest().collect())
    }

    fn seal_among(&self, idle: Duration, some: fn(&Heads) -> Vec<(&Name, &Head)>) -> Result<()> {
        let _sealing = self.sealing.lock();
        self.disk_guard.admit_records(0)?;
        let mut log = self.log.lock();
        log.rotate();
        let first_new_file = log.end().file;
        drop(log);

        let heads = self.heads.lock();
        let due = some(&heads).into_iter().filter(|(_, head)| head.grown_at.elapsed() >= idle);
        let chunks = Vec::from_iter(due.filter_map(|(node, head)| head.extent(node)));
        drop(heads);
        chunks.chunks(SEAL_BATCH_SIZE).try_for_each(|chunks| self.seal_some(chunks))?;

        let log = self.log.lock();
        let heads = self.heads.lock();
        let needed = heads.all().map(|(_, head)| head.log_file).fold(first_new_file, u64::min);
        drop(heads);
        Ok(log.remove_before(needed)?)
    }

    /// Seals these chunks. A chunk that has grown in the meantime also stays in memory.
    fn seal_some(&self, chunks: &[Extent]) -> Result<()> {
        let has_decimals = self.may_store_decimals.load(Ordering::Relaxed);
        let purpose = if has_decimals { Purpose::DecimalStorage } else { Purpose::Storage };
        let blocks = chunks.iter().filter_map(|extent| {
            let frames = self.heads.lock().get(&extent.node, extent.chunk)?.clone();
            if_readable(frames.is_intact().then_some(()).ok_or(FrameError::Checksum))?;
            let now =
                Extent { frames: frames.count(), seconds: frames.seconds()?, ..extent.clone() };
            Some((now, to_block(&frames, |_| true, purpose)?))
        });
        self.write_blocks(blocks.collect())?;
        tracing::debug!(chunks = chunks.len(), "sealed chunks");
        let _appending = self.log.lock();
        let mut heads = self.heads.lock();
        for Extent { node, chunk, frames, .. } in chunks {
            if heads.count(node, *chunk) == *frames {
                heads.remove(node, *chunk);
            }
        }
        Ok(())
    }

    /// Reads the wanted series from the longest copy of each of the node's chunks and rollups that
    /// overlaps `span` and satisfies `is_needed`.
    pub(crate) fn read(
        &self,
        node: &Name,
        span: &Range<i64>,
        wanted: impl Fn(&PackedKey) -> bool,
        is_needed: impl Fn(&Extent) -> bool,
    ) -> Result<Vec<Block>> {
        copies::until_settled(|is_outdated| {
            // Check memory first, because sealing adds a chunk to a segment before removing it from
            // memory.
            let mut found = [self.heads_of(node, span)];
            let [chunks, rollups] = &self.segment_sets;
            let numbers = [chunks.numbers_in(span)?, rollups.numbers_in(span)?];
            self.add_sealed_copies(&numbers, &[node], span, &mut found)?;
            let [found] = found;
            copies::read_longest(found, &is_needed, |extent, copy| {
                let block = match copy {
                    ChunkCopy::Head(frames) => to_block(&frames, &wanted, Purpose::Transfer),
                    ChunkCopy::Sealed(location) => {
                        let whole = self.segments(extent.resolution).read(&location)?;
                        is_outdated.fetch_or(whole.is_none(), Ordering::Relaxed);
                        whole.and_then(|whole| if_readable(block::select_series(&whole, &wanted)))
                    }
                };
                Ok(block.map(|block| (extent, block)))
            })
        })
    }

    /// The node's chunks that overlap `span` and are not sealed yet.
    pub(crate) fn heads_of(&self, node: &Name, span: &Range<i64>) -> Copies {
        let heads = self.heads.lock();
        let overlapping = heads.for_node(node).filter_map(|head| {
            let extent = head.extent(node).filter(|extent| extent.overlaps(span))?;
            Some((extent, ChunkCopy::Head(head.frames.clone())))
        });
        overlapping.collect()
    }

    /// Adds to each node's `copies` those that overlap `span`. `numbers` has the segments to search
    /// at each resolution.
    pub(crate) fn add_sealed_copies(
        &self,
        numbers: &[BTreeSet<u64>; 2],
        nodes: &[&Name],
        span: &Range<i64>,
        copies: &mut [Copies],
    ) -> Result<()> {
        for (segments, numbers) in self.segment_sets.iter().zip(numbers) {
            segments.find_in(numbers, nodes, span, |node, extent, location| {
                copies[node].push((extent.clone(), ChunkCopy::Sealed(location)));
            })?;
        }
        Ok(())
    }
}
