//! Encodes what a recorder holds, within the node's part of the job's budget.

use anthill_protocol::job::stacks::{
    Frame, FrameKind, MAX_STACK_PROFILE_BYTES, NodeSnapshot, ThreadStack,
};
use rustc_hash::FxBuildHasher;

use super::Recorder;
use super::history::History;
use super::resample::StackOrder;
use crate::profile::{
    Builder, MAX_SNAPSHOT_THREADS, MAX_SNAPSHOTS, NodeProfile, SnapshotThread, Span,
    StoredSnapshot, Tables, micros,
};
use crate::tables::{Limits, unlocated_frame};

/// The budget for a job's encoded profiles, which is divided equally among its nodes.
const JOB_BYTES: usize = 16_000_000;
/// The budget for a job's cells, which is divided equally among its nodes. A query takes time in
/// proportion to the number of cells.
const JOB_CELLS: usize = 1_250_000;
/// A node keeps this many cells even if they exceed its part of the budget.
const MIN_EXPORTED_CELLS: usize = 256;

impl Recorder {
    /// Encodes the intervals that have ended, with the last eight snapshots, and with notes that tell
    /// the user what could not be sampled. What is left out to fit the budget stays in the recorder.
    pub fn encode(&mut self, snapshots: &[NodeSnapshot], notes: &[String]) -> Vec<u8> {
        let snapshots = &snapshots[snapshots.len().saturating_sub(MAX_SNAPSHOTS)..];
        let budget = (JOB_BYTES / self.job_nodes).min(MAX_STACK_PROFILE_BYTES);
        let mut history = self.history.clone();
        let mut cells = JOB_CELLS / self.job_nodes;
        let mut limits = Limits::NODE;
        loop {
            cells = cells.max(MIN_EXPORTED_CELLS);
            history.reduce_cells(
                cells,
                StackOrder { stacks: &self.stacks.nodes, functions: &self.functions },
            );
            history.reduce_io(cells);
            let bytes = self.encode_history(&history, limits, snapshots, notes);
            let is_least = cells == MIN_EXPORTED_CELLS;
            if bytes.len() <= if is_least { MAX_STACK_PROFILE_BYTES } else { budget } {
                return bytes;
            }
            if is_least {
                // The profile is too large even with the fewest cells, which takes absurdly long
                // names. Shrink the tables until it fits. In the extreme, only a note is left.
                limits.frame_bytes /= 2;
                limits.stacks /= 2;
                limits.sample_bytes = limits.sample_bytes / 4 * 3;
            }
            cells = cells.min(history.size_in_cells()) * budget / bytes.len() / 8 * 7;
        }
    }

    fn encode_history(
        &self,
        history: &History,
        limits: Limits,
        snapshots: &[NodeSnapshot],
        notes: &[String],
    ) -> Vec<u8> {
        let mut node = NodeProfile {
            name: self.node.clone(),
            threads: self.threads.keys.clone(),
            intervals: history.intervals.clone(),
            io: history.io.clone(),
            snapshots: Vec::new(),
        };
        let mut builder = Builder::new(limits);
        let source = Tables {
            frames: &self.frames.frames,
            stacks: &self.stacks.nodes,
            paths: &history.paths.paths(),
        };
        builder.renumber(source, std::slice::from_mut(&mut node));
        node.snapshots = snapshots.iter().map(|snapshot| store(snapshot, &mut builder)).collect();
        notes.iter().for_each(|note| builder.add_note(note));
        builder.add_node(node);
        builder.finish().encode()
    }
}

fn store(snapshot: &NodeSnapshot, builder: &mut Builder<FxBuildHasher>) -> StoredSnapshot {
    let mut threads: Vec<&ThreadStack> = snapshot.threads.iter().collect();
    threads.sort_by_key(|thread| thread.thread);
    let threads = threads.into_iter().take(MAX_SNAPSHOT_THREADS).map(|thread| {
        let command = unlocated_frame(&thread.command, FrameKind::Command);
        let frames: Vec<&Frame> = [&command].into_iter().chain(&thread.frames).collect();
        SnapshotThread {
            rank: thread.rank,
            thread: thread.thread,
            activity: thread.activity,
            stack: builder.stacks.intern(&frames, |&frame| builder.frames.intern(frame.clone())),
            waited_micros: micros(thread.waited_seconds),
        }
    });
    let span =
        Span { from: snapshot.progressed_at.as_microsecond(), to: snapshot.at.as_microsecond() };
    StoredSnapshot { trigger: snapshot.trigger, span, threads: threads.collect() }
}
