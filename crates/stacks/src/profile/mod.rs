//! A profile in memory. Each node's run is cut into intervals, an interval has a row for each thread
//! and state, and a row has a cell for each stack. Times are in microseconds.

mod functions;
mod merge;

use std::iter::successors;
use std::ops::Range;
use std::sync::Arc;

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{Activity, Frame, SnapshotTrigger};
use jiff::Timestamp;

pub(crate) use functions::is_program;
pub(crate) use merge::{Builder, Tables};

use crate::file_io::FileIo;
use crate::tables::{EMPTY_STACK, StackNode};

/// The first path of every table, which stands for no file.
pub(crate) const NO_PATH: u32 = 0;
/// The number of the row for threads that were too many to keep apart.
pub(crate) const OTHER_THREADS: u32 = u32::MAX;
pub(crate) const MAX_NOTES: usize = 16;
/// The most snapshots from one node.
pub(crate) const MAX_SNAPSHOTS: usize = 8;
pub(crate) const MAX_SNAPSHOT_THREADS: usize = 2_048;
/// The most intervals from one node.
pub(crate) const MAX_INTERVALS: usize = 512;
/// The most threads from one node: 4,096, and the four into which a recorder folds all others.
pub(crate) const MAX_THREADS: usize = 4_100;
/// The most rows, and the most cells, that one node's profile may hold. This leaves room for a
/// recorder with very many threads, which can exceed its own limit by a quarter.
pub(crate) const MAX_STORED_CELLS: usize = 262_144;

/// The call stacks of a job, from one node or from several.
#[derive(Debug, Clone, PartialEq)]
pub struct StackProfile {
    pub(crate) frames: Vec<Arc<Frame>>,
    pub(crate) stacks: Vec<StackNode>,
    pub(crate) paths: Vec<FilePath>,
    pub(crate) nodes: Vec<NodeProfile>,
    pub(crate) notes: Vec<String>,
}

impl StackProfile {
    /// The nodes whose samples the profile holds.
    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.nodes.iter().map(|node| &node.name)
    }

    /// Each node that has samples, with the period that they cover.
    pub fn periods(&self) -> impl Iterator<Item = (&Name, Range<Timestamp>)> {
        self.nodes.iter().filter_map(|node| {
            let span = node.intervals.first()?.span.hull(node.intervals.last()?.span);
            Some((&node.name, timestamp(span.from)..timestamp(span.to)))
        })
    }

    /// Moves every time back by `seconds`, for a node whose clock is that far ahead.
    pub fn correct_clock(&mut self, seconds: i64) {
        for node in &mut self.nodes {
            let intervals = node.intervals.iter_mut().map(|interval| &mut interval.span);
            let io = node.io.iter_mut().map(|entry| &mut entry.span);
            let snapshots = node.snapshots.iter_mut().map(|snapshot| &mut snapshot.span);
            for span in intervals.chain(io).chain(snapshots) {
                *span = span.shifted(seconds.saturating_neg());
            }
        }
    }

    /// About how much memory the profile takes.
    pub fn memory_bytes(&self) -> usize {
        let frames = self.frames.iter().map(|frame| crate::tables::frame_bytes(frame));
        let paths = self.paths.iter().map(|path| size_of::<FilePath>() + path.name.len());
        let nodes = self.nodes.iter().map(NodeProfile::memory_bytes);
        size_of_val(&self.stacks[..]) + frames.chain(paths).chain(nodes).sum::<usize>()
    }

    /// A stack's innermost frame.
    pub(crate) fn leaf(&self, stack: u32) -> &Frame {
        &self.frames[self.stacks[stack as usize].frame as usize]
    }

    /// A stack and those of its callers, from the innermost out.
    pub(crate) fn ancestors(&self, stack: u32) -> impl Iterator<Item = u32> {
        successors(Some(stack), |&stack| Some(self.stacks[stack as usize].parent))
            .take_while(|&stack| stack != EMPTY_STACK)
    }
}

#[derive(Debug, Clone, Default, PartialEq)]
pub(crate) struct FilePath {
    /// A file, or `FOLDER/*` for the files under a folder that were too many to keep apart.
    pub name: Arc<str>,
    pub file_count: u64,
}

/// The folder that holds a file or a `FOLDER/*`, without its last slash.
pub(crate) fn folder_of(path: &str) -> &str {
    path.rsplit_once('/').map_or("", |(folder, _)| folder)
}

/// What identifies a thread. Processes with equal keys share their rows.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ThreadKey {
    pub rank: Option<u32>,
    pub step: Option<String>,
    pub command: String,
    /// The thread's place in its process, in order of creation. The main thread is 0.
    pub thread: u32,
    /// The name that the kernel has for the thread.
    pub name: String,
}

impl ThreadKey {
    pub(crate) fn memory_bytes(&self) -> usize {
        let texts = self.step.iter().chain([&self.command, &self.name]);
        size_of::<Self>() + texts.map(String::len).sum::<usize>()
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct NodeProfile {
    pub name: Name,
    pub threads: Vec<ThreadKey>,
    /// In order of time, without overlaps.
    pub intervals: Vec<Interval>,
    pub io: Vec<IoEntry>,
    pub snapshots: Vec<StoredSnapshot>,
}

impl NodeProfile {
    pub(crate) fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.intervals.iter().flat_map(Interval::cells)
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        let threads = self.threads.iter().map(ThreadKey::memory_bytes);
        let rows = self.intervals.iter().flat_map(|interval| &interval.rows);
        let rows = rows.map(|row| size_of::<Row>() + size_of_val(&row.cells[..]));
        let snapshots = self.snapshots.iter().map(|snapshot| size_of_val(&snapshot.threads[..]));
        size_of_val(&self.intervals[..])
            + size_of_val(&self.io[..])
            + size_of_val(&self.snapshots[..])
            + threads.chain(rows).chain(snapshots).sum::<usize>()
    }
}

/// A range of time, in microseconds since the Unix epoch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Span {
    pub from: i64,
    pub to: i64,
}

impl Span {
    pub(crate) fn micros(self) -> u64 {
        if self.to > self.from { self.to.abs_diff(self.from) } else { 0 }
    }

    pub(crate) fn seconds(self) -> f64 {
        seconds(self.micros())
    }

    pub(crate) fn intersection(self, other: Self) -> Self {
        Self { from: self.from.max(other.from), to: self.to.min(other.to) }
    }

    pub(crate) fn shifted(self, seconds: i64) -> Self {
        // The encoding has no times before 1970, nor any that a timestamp cannot hold.
        let latest = Timestamp::MAX.as_microsecond();
        let shift = |at: i64| at.saturating_add(seconds.saturating_mul(1_000_000)).clamp(0, latest);
        Self { from: shift(self.from), to: shift(self.to) }
    }

    /// The shortest span that holds both.
    pub(crate) fn hull(self, other: Self) -> Self {
        Self { from: self.from.min(other.from), to: self.to.max(other.to) }
    }

    /// How much of this span lies in `range`, from 0 to 1.
    pub(crate) fn fraction_in(self, range: Self) -> f64 {
        self.intersection(range).micros() as f64 / self.micros().max(1) as f64
    }
}

pub(crate) fn seconds(micros: u64) -> f64 {
    micros as f64 / 1e6
}

/// Rounds to microseconds. What is negative or not a number becomes zero.
pub(crate) fn micros(seconds: f64) -> u64 {
    const MAX: u64 = 1 << 44;
    ((seconds * 1e6).round() as u64).min(MAX)
}

pub(crate) fn timestamp(micros: i64) -> Timestamp {
    Timestamp::from_microsecond(micros).unwrap_or(Timestamp::MAX)
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Interval {
    pub span: Span,
    pub ends_at_mark: bool,
    /// In order of thread and state.
    pub rows: Vec<Row>,
}

impl Interval {
    pub(crate) fn cells(&self) -> impl Iterator<Item = &Cell> {
        self.rows.iter().flat_map(|row| &row.cells)
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct State {
    pub activity: Activity,
    pub is_on_cpu: bool,
    /// Whether the time was a wait that did not hold up the job, such as an unused thread pool's,
    /// or a parent's wait for its child.
    pub is_idle: bool,
}

/// The time of one thread in one state during one interval. A row's totals are always exact.
#[derive(Debug, Clone, PartialEq)]
pub(crate) struct Row {
    /// An index into the node's threads.
    pub thread: u32,
    pub state: State,
    /// The row's share of its rank's wall time. The shares add up to the time that the rank ran.
    pub rank_micros: u64,
    /// The row's share of the node's wall time. The shares add up to the time that the job ran.
    pub node_micros: u64,
    pub cells: Vec<Cell>,
}

impl Row {
    pub(crate) fn micros(&self) -> u64 {
        self.cells.iter().fold(0, |sum, cell| sum.saturating_add(cell.micros))
    }

    /// Puts the cells in order, and joins those with the same stack and path.
    pub(crate) fn join_cells(&mut self) {
        self.cells.sort_unstable_by_key(|cell| (cell.stack, cell.path));
        self.cells.dedup_by(|next, kept| {
            let is_same = (next.stack, next.path) == (kept.stack, kept.path);
            if is_same {
                kept.micros = kept.micros.saturating_add(next.micros);
            }
            is_same
        });
        self.cells.shrink_to_fit();
    }
}

/// The part of a row's time that was spent in one stack, on one file or on none.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Cell {
    pub stack: u32,
    pub path: u32,
    pub micros: u64,
}

/// One thread's I/O on one path.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct IoEntry {
    pub thread: u32,
    pub path: u32,
    pub span: Span,
    pub io: FileIo,
}

#[derive(Debug, Clone, PartialEq)]
pub(crate) struct StoredSnapshot {
    pub trigger: SnapshotTrigger,
    /// The time from the node's last progress to the moment of the snapshot. The span may be empty.
    pub span: Span,
    pub threads: Vec<SnapshotThread>,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct SnapshotThread {
    pub rank: Option<u32>,
    pub thread: u32,
    pub activity: Activity,
    /// The outermost frame is the command.
    pub stack: u32,
    pub waited_micros: u64,
}
