//! Builds a profile from nodes that each have their own tables.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use anthill_protocol::job::stacks::Frame;

use super::{FilePath, MAX_NOTES, NO_PATH, NodeProfile, StackProfile};
use crate::tables::{FrameTable, Limits, MAX_TEXT_BYTES, StackNode, StackTable, shorten};

const TOO_LARGE: &str = "The profile is too large to hold the samples of every node.";

/// The tables that a node's numbers refer to.
#[derive(Clone, Copy)]
pub(crate) struct Tables<'a> {
    pub frames: &'a [Arc<Frame>],
    pub stacks: &'a [StackNode],
    pub paths: &'a [FilePath],
}

pub(crate) struct Builder<S = RandomState> {
    pub frames: FrameTable,
    pub stacks: StackTable<S>,
    paths: Vec<FilePath>,
    path_index: HashMap<Arc<str>, u32>,
    nodes: Vec<NodeProfile>,
    sample_bytes: usize,
    notes: Vec<String>,
    limits: Limits,
}

impl<S: BuildHasher + Default> Builder<S> {
    pub(crate) fn new(limits: Limits) -> Self {
        Self {
            frames: FrameTable::new(limits.frame_bytes),
            stacks: StackTable::new(limits.stacks),
            paths: vec![FilePath::default()],
            path_index: HashMap::new(),
            nodes: Vec::new(),
            sample_bytes: 0,
            notes: Vec::new(),
            limits,
        }
    }

    pub(crate) fn add_note(&mut self, note: &str) {
        let mut note = note.to_owned();
        shorten(&mut note, MAX_TEXT_BYTES);
        if self.notes.len() < MAX_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    /// Copies what `nodes` use of their tables, and makes the nodes refer to the copies.
    pub(crate) fn renumber(&mut self, source: Tables, nodes: &mut [NodeProfile]) {
        let sampled = nodes.iter().flat_map(NodeProfile::cells).map(|cell| cell.stack);
        let snapshots = nodes.iter().flat_map(|node| &node.snapshots);
        let stopped = snapshots.flat_map(|snapshot| &snapshot.threads).map(|thread| thread.stack);
        let mut frames = vec![None; source.frames.len()];
        let stacks = self.stacks.import(source.stacks, sampled.chain(stopped), |frame| {
            *frames[frame as usize]
                .get_or_insert_with(|| self.frames.intern_shared(&source.frames[frame as usize]))
        });
        let mut paths = vec![None; source.paths.len()];
        paths[NO_PATH as usize] = Some(NO_PATH);
        let mut path_of = |path: u32| {
            *paths[path as usize].get_or_insert_with(|| self.add_path(&source.paths[path as usize]))
        };
        for node in nodes {
            for row in node.intervals.iter_mut().flat_map(|interval| &mut interval.rows) {
                for cell in &mut row.cells {
                    cell.stack = stacks[cell.stack as usize];
                    cell.path = path_of(cell.path);
                }
                row.join_cells();
            }
            for entry in &mut node.io {
                entry.path = path_of(entry.path);
            }
            for thread in node.snapshots.iter_mut().flat_map(|snapshot| &mut snapshot.threads) {
                thread.stack = stacks[thread.stack as usize];
            }
        }
    }

    fn add_path(&mut self, path: &FilePath) -> u32 {
        let is_full = self.paths.len() + 1 >= self.limits.paths;
        let is_folded = is_full && !self.path_index.contains_key(&path.name);
        let name = if is_folded { "/*".into() } else { path.name.clone() };
        let id = *self.path_index.entry(name).or_insert_with_key(|name| {
            self.paths.push(FilePath { name: name.clone(), file_count: 0 });
            self.paths.len() as u32 - 1
        });
        // Nodes may have used the same files of a folder, so take the larger count. Add the counts
        // only when different paths are being folded into `/*`.
        let count = &mut self.paths[id as usize].file_count;
        *count = if is_folded {
            count.saturating_add(path.file_count)
        } else {
            path.file_count.max(*count)
        };
        id
    }

    /// Adds a node that refers to this builder's tables.
    pub(crate) fn add_node(&mut self, node: NodeProfile) {
        let sample_bytes = self.sample_bytes + node.memory_bytes();
        if sample_bytes > self.limits.sample_bytes || self.nodes.len() == self.limits.nodes {
            self.notes.truncate(MAX_NOTES - 1);
            self.add_note(TOO_LARGE);
        } else {
            self.sample_bytes = sample_bytes;
            self.nodes.push(node);
        }
    }

    pub(crate) fn finish(mut self) -> StackProfile {
        self.nodes.sort_by(|a, b| a.name.cmp(&b.name));
        StackProfile {
            frames: self.frames.frames,
            stacks: self.stacks.nodes,
            paths: self.paths,
            nodes: self.nodes,
            notes: self.notes,
        }
    }
}

impl StackProfile {
    /// Joins the profiles of a job's nodes. If the iterator is lazy, only one of its profiles is in
    /// memory at a time.
    pub fn merge(profiles: impl IntoIterator<Item = Self>) -> Self {
        let mut builder = Builder::<RandomState>::new(Limits::JOB);
        for Self { frames, stacks, paths, mut nodes, notes } in profiles {
            builder
                .renumber(Tables { frames: &frames, stacks: &stacks, paths: &paths }, &mut nodes);
            notes.iter().for_each(|note| builder.add_note(note));
            nodes.into_iter().for_each(|node| builder.add_node(node));
        }
        builder.finish()
    }
}
