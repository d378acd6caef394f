//! Collects one node's samples, in memory that does not grow with the length of the run.
//!
//! That memory is counted in cells. A cell is one thread's time in one stack during one interval.

mod export;
mod history;
mod intervals;
mod paths;
mod resample;
mod threads;
mod wait_kind;
mod wall_shares;

use std::hash::BuildHasher;

use anthill_protocol::Name;
use anthill_protocol::job::stacks::{Activity, Frame};
use jiff::Timestamp;
use rustc_hash::FxBuildHasher;

use self::history::History;
use self::resample::StackOrder;
use self::threads::ThreadTable;
pub(crate) use self::wait_kind::WaitKind;
pub use self::wait_kind::is_openmp_runtime;
use self::wall_shares::{OpenSample, WallShares};
use crate::file_io::FileIo;
use crate::profile::{Cell, Interval, IoEntry, NO_PATH, Span, ThreadKey, micros};
use crate::tables::{FrameTable, Limits, StackTable, sum_upwards};

/// A recorder keeps this many cells for each thread, but at least [`MIN_CELLS`] and at most
/// [`MAX_CELLS`] in all.
const CELLS_PER_THREAD: usize = 1_024;
const MIN_CELLS: usize = 16_384;
const MAX_CELLS: usize = 196_608;
/// The size of the stack table at which the stacks that no cell uses are dropped.
const COLLECTED_STACKS: usize = 112_000;
/// The most stacks that may remain once the unused ones have been dropped. If more are in use, the
/// cells are resampled first.
const KEPT_STACKS: usize = 72_000;
/// The most samples, and the most entries of I/O, in the open interval.
const MAX_OPEN_ENTRIES: usize = 32_768;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct FrameId(u32);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct ThreadId(u32);

/// Some time that a thread spent in one stack.
#[derive(Debug, Clone, Copy)]
pub struct Sample<'a> {
    pub thread: ThreadId,
    /// The frames from the outermost to the innermost. The first names the command.
    pub stack: &'a [FrameId],
    pub activity: Activity,
    pub is_on_cpu: bool,
    /// The file that the thread was using.
    pub file: Option<&'a str>,
    pub seconds: f64,
}

pub struct Recorder {
    node: Name,
    job_nodes: usize,
    frames: FrameTable,
    /// For each frame, a hash of its function's name.
    functions: Vec<u32>,
    /// For each frame, what it says about a wait for other threads.
    wait_kinds: Vec<WaitKind>,
    stacks: StackTable<FxBuildHasher>,
    threads: ThreadTable,
    wall_shares: WallShares,
    history: History,
    open_from: i64,
    open_samples: Vec<OpenSample>,
    open_io: Vec<(u32, u32, FileIo)>,
}

impl Recorder {
    /// `job_nodes` is the number of nodes that share the job's budget for stored bytes.
    pub fn new(node: Name, started_at: Timestamp, job_nodes: usize) -> Self {
        Self {
            history: History::new(FxBuildHasher.hash_one(&node)),
            node,
            job_nodes: job_nodes.max(1),
            frames: FrameTable::new(Limits::NODE.frame_bytes),
            functions: vec![0],
            wait_kinds: vec![WaitKind::Lock],
            stacks: StackTable::new(Limits::NODE.stacks),
            threads: ThreadTable::default(),
            wall_shares: WallShares::default(),
            open_from: started_at.as_microsecond(),
            open_samples: Vec::new(),
            open_io: Vec::new(),
        }
    }

    /// Returns the frame's id, which stays valid for the recorder's life. Frames are never evicted,
    /// so once the table fills up, a new frame gets the id of its function without a line, or that
    /// of `[other]`.
    pub fn frame(&mut self, frame: Frame) -> FrameId {
        let id = self.frames.intern(frame);
        if let Some(new) = self.frames.frames.get(self.functions.len()) {
            self.functions.push(FxBuildHasher.hash_one(&new.name) as u32);
            self.wait_kinds.push(WaitKind::of(new));
        }
        FrameId(id)
    }

    pub fn get(&self, frame: FrameId) -> &Frame {
        &self.frames.frames[frame.0 as usize]
    }

    /// Numbers a thread. Once there are too many threads, several keys get the same id.
    pub fn thread(&mut self, key: ThreadKey) -> ThreadId {
        ThreadId(self.threads.intern(key))
    }

    /// Adds a sample to the open interval.
    pub fn add(&mut self, sample: Sample) {
        let Sample { thread, stack, activity, is_on_cpu, file, seconds } = sample;
        let micros = micros(seconds);
        if micros == 0 {
            return;
        }
        self.bound_open_interval();
        let waiting = if activity == Activity::Threads { stack } else { &[] };
        let wait_kind = waiting.iter().map(|frame| self.wait_kinds[frame.0 as usize]).max();
        let cell = Cell {
            stack: self.stacks.intern(stack, |frame| frame.0),
            path: file.map_or(NO_PATH, |path| self.history.paths.intern(path)),
            micros,
        };
        let wait_kind = wait_kind.unwrap_or(WaitKind::Lock);
        self.open_samples.push(OpenSample {
            thread: thread.0,
            activity,
            is_on_cpu,
            wait_kind,
            cell,
        });
    }

    /// Adds I/O to the open interval.
    pub fn add_file_io(&mut self, thread: ThreadId, path: &str, io: FileIo) {
        self.bound_open_interval();
        self.open_io.push((thread.0, self.history.paths.intern(path), io));
    }

    /// Ends the open interval. Call this about once a second, and at each mark.
    pub fn end_interval(&mut self, at: Timestamp, is_mark: bool) {
        self.close(at.as_microsecond(), is_mark);
    }

    /// Moves every recorded time forward by `seconds`, because the clock has been set by as much.
    pub fn shift_times(&mut self, seconds: i64) {
        let intervals = self.history.intervals.iter_mut().map(|interval| &mut interval.span);
        for span in intervals.chain(self.history.io.iter_mut().map(|entry| &mut entry.span)) {
            *span = span.shifted(seconds);
        }
        self.open_from = Span { from: self.open_from, to: self.open_from }.shifted(seconds).from;
    }

    fn bound_open_interval(&mut self) {
        if self.open_samples.len().max(self.open_io.len()) >= MAX_OPEN_ENTRIES {
            self.close(self.open_from, false);
        }
    }

    fn close(&mut self, at: i64, ends_at_mark: bool) {
        // Keep the interval's length positive, even if the system's clock has been set back.
        let span = Span { from: self.open_from, to: at.max(self.open_from + 1) };
        self.open_from = span.to;
        let rows = self.wall_shares.rows(&mut self.open_samples, &self.threads, span.micros());
        self.open_samples.clear();
        let io =
            self.open_io.drain(..).map(|(thread, path, io)| IoEntry { thread, path, span, io });
        self.history.push(Interval { span, ends_at_mark, rows }, io);

        let max_cells = (self.threads.keys.len() * CELLS_PER_THREAD).clamp(MIN_CELLS, MAX_CELLS);
        self.history.keep_within(
            max_cells,
            StackOrder { stacks: &self.stacks.nodes, functions: &self.functions },
        );
        if self.stacks.nodes.len() >= COLLECTED_STACKS {
            self.collect_stacks();
        }
    }

    /// Rebuilds the stack table with only the stacks in use, after resampling if they are too many.
    fn collect_stacks(&mut self) {
        let mut cells = self.history.size_in_cells();
        while cells > 0 && self.used_stack_count() > KEPT_STACKS {
            cells = cells * 2 / 3;
            self.history.reduce_cells(
                cells,
                StackOrder { stacks: &self.stacks.nodes, functions: &self.functions },
            );
        }
        // Resampling leaves at least one cell in each row, so many rows with deep stacks can still
        // use too many stacks. In that case, copy them into a smaller table, which cuts the excess
        // short with `[other]`.
        let max_nodes = if cells > 0 { Limits::NODE.stacks } else { KEPT_STACKS / 2 };
        let mut stacks = StackTable::new(max_nodes);
        let used = self.history.cells().map(|cell| cell.stack);
        let renumbered = stacks.import(&self.stacks.nodes, used, |frame| frame);
        self.history.change_cells(|cell| cell.stack = renumbered[cell.stack as usize]);
        stacks.max_nodes = Limits::NODE.stacks;
        self.stacks = stacks;
    }

    fn used_stack_count(&self) -> usize {
        let mut uses = vec![0_u32; self.stacks.nodes.len()];
        self.history.cells().for_each(|cell| uses[cell.stack as usize] = 1);
        sum_upwards(&self.stacks.nodes, &mut uses);
        uses.iter().filter(|&&count| count > 0).count()
    }
}
