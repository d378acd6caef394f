//! The head chunks: those that are still in memory and not sealed yet.

use std::collections::{BTreeMap, HashMap};

use anthill_protocol::Name;
use anthill_protocol::telemetry::chunk_buffer::ChunkBuffer;
use anthill_protocol::telemetry::sample::{ChunkId, Frame};
use tokio::time::Instant;

use super::segment::{Extent, Resolution};

/// An unsealed chunk. All of its frames are also in the log.
pub(crate) struct Head {
    pub(crate) frames: ChunkBuffer,
    /// The oldest log file that holds any of its frames.
    pub(crate) log_file: u64,
    pub(crate) grown_at: Instant,
}

impl Head {
    pub(crate) fn extent(&self, node: &Name) -> Option<Extent> {
        let chunk = self.frames.chunk;
        let frames = self.frames.count();
        let seconds = self.frames.seconds()?;
        Some(Extent { resolution: Resolution::Raw, node: node.clone(), chunk, frames, seconds })
    }
}

#[derive(Default)]
pub(crate) struct Heads(HashMap<Name, BTreeMap<ChunkId, Head>>);

impl Heads {
    pub(crate) fn push(&mut self, node: &Name, frame: &Frame, log_file: u64, now: Instant) {
        let heads = self.0.entry(node.clone()).or_default();
        if frame.index == 0 {
            heads.entry(frame.chunk).or_insert(Head {
                frames: ChunkBuffer::new(frame.chunk),
                log_file,
                grown_at: now,
            });
        }
        if let Some(head) = heads.get_mut(&frame.chunk)
            && head.frames.push(frame)
        {
            head.grown_at = now;
        }
    }

    pub(crate) fn get(&self, node: &Name, chunk: ChunkId) -> Option<&ChunkBuffer> {
        Some(&self.0.get(node)?.get(&chunk)?.frames)
    }

    pub(crate) fn count(&self, node: &Name, chunk: ChunkId) -> u32 {
        self.get(node, chunk).map_or(0, ChunkBuffer::count)
    }

    pub(crate) fn remove(&mut self, node: &Name, chunk: ChunkId) {
        self.0.get_mut(node).and_then(|heads| heads.remove(&chunk));
    }

    pub(crate) fn for_node(&self, node: &Name) -> impl Iterator<Item = &Head> {
        self.0.get(node).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn mark_grown(&mut self, now: Instant) {
        for head in self.0.values_mut().flat_map(BTreeMap::values_mut) {
            head.grown_at = now;
        }
    }

    /// Every head except each node's latest.
    pub(crate) fn all_but_newest(&self) -> impl Iterator<Item = (&Name, &Head)> {
        self.0.iter().flat_map(|(node, heads)| {
            let end = |head: &&Head| head.frames.seconds().map(|seconds| seconds.end);
            let newest = heads.values().max_by_key(end).map(|head| head.frames.chunk);
            let older = heads.values().filter(move |head| Some(head.frames.chunk) != newest);
            older.map(move |head| (node, head))
        })
    }

    pub(crate) fn all(&self) -> impl Iterator<Item = (&Name, &Head)> {
        self.0.iter().flat_map(|(node, heads)| heads.values().map(move |head| (node, head)))
    }
}
