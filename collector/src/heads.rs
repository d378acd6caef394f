//! The chunks that are still in memory.

use std::collections::{BTreeMap, HashMap};

use anthill_protocol::Name;
use anthill_protocol::prefix::Prefix;
use anthill_protocol::sample::{ChunkId, Frame};
use tokio::time::Instant;

use crate::segment::{Extent, Grain};

/// A chunk that has not been sealed. All of it is in the log.
pub(crate) struct Head {
    pub(crate) frames: Prefix,
    /// The oldest log file that it needs.
    pub(crate) log_file: u64,
    pub(crate) grown_at: Instant,
}

impl Head {
    pub(crate) fn extent(&self, node: &Name) -> Option<Extent> {
        let (chunk, frames, seconds) =
            (self.frames.chunk, self.frames.count(), self.frames.seconds()?);
        Some(Extent { grain: Grain::Raw, node: node.clone(), chunk, frames, seconds })
    }
}

#[derive(Default)]
pub(crate) struct Heads(HashMap<Name, BTreeMap<ChunkId, Head>>);

impl Heads {
    pub(crate) fn push(&mut self, node: &Name, frame: &Frame, log_file: u64, now: Instant) {
        let heads = self.0.entry(node.clone()).or_default();
        if frame.index == 0 {
            heads.entry(frame.chunk).or_insert(Head {
                frames: Prefix::of(frame.chunk),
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

    pub(crate) fn get(&self, node: &Name, chunk: ChunkId) -> Option<&Prefix> {
        Some(&self.0.get(node)?.get(&chunk)?.frames)
    }

    pub(crate) fn count(&self, node: &Name, chunk: ChunkId) -> u32 {
        self.get(node, chunk).map_or(0, Prefix::count)
    }

    pub(crate) fn remove(&mut self, node: &Name, chunk: ChunkId) {
        self.0.get_mut(node).and_then(|heads| heads.remove(&chunk));
    }

    pub(crate) fn of(&self, node: &Name) -> impl Iterator<Item = &Head> {
        self.0.get(node).into_iter().flat_map(BTreeMap::values)
    }

    pub(crate) fn mark_grown(&mut self, now: Instant) {
        self.0.values_mut().flat_map(BTreeMap::values_mut).for_each(|head| head.grown_at = now);
    }

    /// Without the one of each node's that ends last.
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
