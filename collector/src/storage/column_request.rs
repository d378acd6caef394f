//! What a PromQL query asks of one collector's store: some columns of some nodes' blocks.

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anthill_protocol::Name;
use serde::{Deserialize, Serialize};

use super::copies::{self, ChunkCopy, Copies};
use super::decoded_block::{
    BlockId, BlockKind, Blocks, ColumnDecoder, ColumnFilter, DecodedBlock, Encoded, Place,
};
use super::overviews::{self, Coverage, shard_of};
use super::segment::{Block, Extent, Resolution};
use super::store::Store;
use crate::error::{HistoryError, Result};
use crate::parallel;

/// The most memory that the blocks of one request may take.
pub(crate) const MAX_DECODED_BYTES: usize = 256 << 20;

/// One node's blocks.
pub(crate) type DecodedBlocks = Vec<Arc<DecodedBlock>>;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct NodeRequest {
    pub(crate) node: Name,
    /// The blocks that the caller has, with their frames. Only longer copies are returned.
    pub(crate) have: Vec<(BlockId, u32)>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct ColumnRequest {
    /// Nodes of the same shard should be adjacent, so that each overview file is opened once.
    pub(crate) nodes: Vec<NodeRequest>,
    pub(crate) span: Range<i64>,
    pub(crate) filter: ColumnFilter,
    /// Whether to read overviews in place of the segments that they include.
    pub(crate) uses_overviews: bool,
    /// Whether to use the cache of decoded blocks, which pays if they are likely to be wanted
    /// again.
    pub(crate) is_cached: bool,
    pub(crate) time_left: Duration,
}

/// A node's request, with its chunks that are not sealed yet.
type NodeWithHeads<'a> = (&'a NodeRequest, Copies);

/// One try at answering a request.
struct Reader<'a> {
    store: &'a Store,
    request: &'a ColumnRequest,
    filter_hash: Option<u64>,
    deadline: Instant,
    bytes: AtomicUsize,
    /// Whether a file has expired or been replaced since it was listed.
    is_outdated: &'a AtomicBool,
}

impl ColumnRequest {
    /// Returns the blocks of each node, in the order of the nodes.
    pub(crate) fn execute(&self, store: &Store) -> Result<Vec<DecodedBlocks>> {
        let deadline = Instant::now() + self.time_left;
        copies::until_settled(|is_outdated| {
            let reader = Reader {
                store,
                request: self,
                filter_hash: self.is_cached.then(|| store.block_cache.begin(&self.filter)),
                deadline,
                bytes: AtomicUsize::new(0),
                is_outdated,
            };
            reader.read()
        })
    }
}

impl Reader<'_> {
    fn read(&self) -> Result<Vec<DecodedBlocks>> {
        let ColumnRequest { nodes, span, uses_overviews, .. } = self.request;
        // Samples move from memory to segments, so listing the places in that order misses none.
        // Segments stay after the overviews have included them.
        let with_heads =
            nodes.iter().map(|one| (one, self.store.samples.heads_of(&one.node, span)));
        let nodes = Vec::from_iter(with_heads);
        let coverage =
            if *uses_overviews { self.store.overviews.coverage() } else { Coverage::default() };
        let chunks = self
            .store
            .samples
            .segments(Resolution::Raw)
            .newer_numbers_in(coverage.next_segment, span)?;
        let numbers = [chunks, self.rollup_segments(&coverage)?];
        let shards = nodes.chunk_by(|(a, _), (b, _)| shard_of(&a.node) == shard_of(&b.node));
        // A small batch may lie within one shard, which is then split so that each thread has work.
        let most = nodes.len().div_ceil(parallel::MAX_THREADS);
        let shards = Vec::from_iter(shards.flat_map(|shard| shard.chunks(most)));
        parallel::flat_map_slow(&shards, |nodes| self.read_shard(nodes, &numbers, &coverage))
    }

    /// Returns the numbers of the rollup segments that the request needs. Rollups are read for each
    /// day that has no overview, and for the first of each run of days that have one.
    fn rollup_segments(&self, coverage: &Coverage) -> Result<BTreeSet<u64>> {
        let Range { mut start, end } = self.request.span;
        let mut gaps = Vec::new();
        for (&day, _) in coverage.versions.range(overviews::days(&self.request.span)) {
            if coverage.versions.contains_key(&day.wrapping_sub(1)) {
                let covered = overviews::seconds_of(day);
                gaps.push(start..covered.start);
                start = covered.end;
            }
        }
        gaps.push(start..end);
        let mut numbers = BTreeSet::new();
        for gap in gaps.iter().filter(|gap| !gap.is_empty()) {
            numbers.extend(self.store.samples.segments(Resolution::Rollup).numbers_in(gap)?);
        }
        Ok(numbers)
    }

    fn read_shard(
        &self,
        nodes: &[NodeWithHeads],
        numbers: &[BTreeSet<u64>; 2],
        coverage: &Coverage,
    ) -> Result<Vec<DecodedBlocks>> {
        let span = &self.request.span;
        let names = Vec::from_iter(nodes.iter().map(|(one, _)| &one.node));
        let mut found = Vec::from_iter(nodes.iter().map(|(_, heads)| heads.clone()));
        self.store.samples.add_sealed_copies(numbers, &names, span, &mut found)?;
        let mut decoder = ColumnDecoder::new(&self.request.filter);
        let mut all = vec![DecodedBlocks::new(); nodes.len()];
        for (&day, &version) in coverage.versions.range(overviews::days(span)) {
            match self.read_overviews(&mut decoder, day, version, &names, &mut all) {
                Err(HistoryError::File(error)) if error.is_corruption() => {
                    self.is_outdated.store(true, Relaxed);
                    self.store.discard_overviews(day, &error)?;
                }
                other => other?,
            }
        }
        for (((request, _), found), blocks) in nodes.iter().zip(found).zip(&mut all) {
            let have: HashMap<BlockId, u32> = request.have.iter().copied().collect();
            let is_longer = |id: BlockId, frames: u32| have.get(&id) < Some(&frames);
            blocks.retain(|block| is_longer(block.id, block.frames));
            blocks.extend(copies::read_longest(
                found,
                |extent| is_longer(id_of(extent), extent.frames),
                |extent, copy| Ok(self.read_copy(&mut decoder, extent, copy)?.first().cloned()),
            )?);
        }
        Ok(all)
    }

    fn read_overviews(
        &self,
        decoder: &mut ColumnDecoder,
        day: u64,
        version: u64,
        nodes: &[&Name],
        all: &mut [DecodedBlocks],
    ) -> Result<()> {
        let mut opened = None;
        for (&node, blocks) in nodes.iter().zip(all) {
            let place = Place::Overview { day, version, node: node.clone() };
            blocks.extend_from_slice(&self.cached(decoder, place, BlockKind::Overview, || {
                let file = match &mut opened {
                    Some(file) => file,
                    None => opened.insert(self.store.overviews.file(day, shard_of(node))?),
                };
                Ok(Some(file.as_mut().map_or(Ok(Vec::new()), |file| file.blocks_of(node))?))
            })?);
        }
        Ok(())
    }

    fn read_copy(
        &self,
        decoder: &mut ColumnDecoder,
        extent: Extent,
        copy: ChunkCopy,
    ) -> Result<Blocks> {
        let resolution = extent.resolution;
        let (kind, _) = id_of(&extent);
        match copy {
            ChunkCopy::Head(frames) => {
                self.check_time()?;
                let decoded = decoder.decode(kind, &extent, Encoded::Frames(&frames));
                self.counted(decoded.into_iter().map(Arc::new).collect())
            }
            ChunkCopy::Sealed(at) => {
                let place = Place::Segment { resolution, number: at.0, offset: at.1.start };
                self.cached(decoder, place, kind, || {
                    let bytes = self.store.samples.segments(resolution).read(&at)?;
                    Ok(bytes.map(|bytes| vec![(extent, bytes)]))
                })
            }
        }
    }

    /// The decoded blocks of a place. `read` returns `None` if the place no longer exists.
    fn cached(
        &self,
        decoder: &mut ColumnDecoder,
        place: Place,
        kind: BlockKind,
        read: impl FnOnce() -> Result<Option<Vec<Block>>>,
    ) -> Result<Blocks> {
        let key = self.filter_hash.map(|filter| (filter, place));
        if let Some(blocks) = key.as_ref().and_then(|key| self.store.block_cache.get(key)) {
            return self.counted(blocks);
        }
        self.check_time()?;
        let Some(stored) = read()? else {
            self.is_outdated.store(true, Relaxed);
            return Ok(Blocks::default());
        };
        let decoded = stored
            .iter()
            .filter_map(|(extent, bytes)| decoder.decode(kind, extent, Encoded::Block(bytes)));
        let blocks: Blocks = decoded.map(Arc::new).collect();
        if let Some(key) = key {
            self.store.block_cache.insert(key, blocks.clone());
        }
        self.counted(blocks)
    }

    fn check_time(&self) -> Result<()> {
        if Instant::now() > self.deadline { Err(HistoryError::OutOfTime) } else { Ok(()) }
    }

    fn counted(&self, blocks: Blocks) -> Result<Blocks> {
        let bytes = blocks.iter().map(|block| block.size()).sum();
        match self.bytes.fetch_add(bytes, Relaxed) + bytes {
            ..=MAX_DECODED_BYTES => Ok(blocks),
            _ => Err(HistoryError::TooManySamples),
        }
    }
}

fn id_of(extent: &Extent) -> BlockId {
    match extent.resolution {
        Resolution::Raw => (BlockKind::Chunk, extent.chunk),
        Resolution::Rollup => (BlockKind::Rollup, extent.chunk),
    }
}
