//! Reads a profile's columns. Every index is checked, and memory is counted before it is allocated,
//! so the rest of the crate can trust a profile. A node may also have no more rows and cells than a
//! recorder could write, which bounds the time that a query takes.

use std::sync::Arc;

use anthill_protocol::job::stacks::{Activity, Frame};
use jiff::Timestamp;

use super::DecodeError::{self, Damaged, TooLarge};
use super::columns::{ColumnReader, Columns, checked_index};
use super::{CODE_KINDS, FRAME_KINDS, TRIGGERS};
use crate::file_io::FileIo;
use crate::profile::{
    Cell, FilePath, Interval, IoEntry, MAX_INTERVALS, MAX_NOTES, MAX_SNAPSHOT_THREADS,
    MAX_SNAPSHOTS, MAX_STORED_CELLS, MAX_THREADS, NodeProfile, Row, SnapshotThread, Span,
    StackProfile, State, StoredSnapshot, ThreadKey,
};
use crate::tables::{
    EMPTY_STACK, FrameTable, Limits, MAX_DEPTH, MAX_TEXT_BYTES, StackNode, frame_bytes,
};

type Result<T> = std::result::Result<T, DecodeError>;

pub(super) fn read(plain: &[u8], limits: Limits) -> Result<StackProfile> {
    let mut reader = Reader {
        input: Columns::split(plain)?,
        texts: Vec::new(),
        last_time: 0,
        stack_count: 0,
        path_count: 0,
        bytes_left: limits.sample_bytes,
        rows_left: 0,
        cells_left: 0,
    };
    let frames = reader.frames(limits.frame_bytes)?;
    let stacks = reader.stacks(frames.len(), 2 * limits.stacks)?;
    let mut paths = vec![FilePath::default()];
    for _ in 0..reader.input.main.count(limits.paths)? {
        let name = reader.main_text()?.into();
        paths.push(FilePath { name, file_count: reader.input.main.number()? });
    }
    reader.stack_count = stacks.len();
    reader.path_count = paths.len();
    let notes = (0..reader.input.main.count(MAX_NOTES)?).map(|_| Ok(reader.main_text()?.into()));
    let notes = notes.collect::<Result<_>>()?;
    let nodes = (0..reader.input.main.count(limits.nodes)?).map(|_| reader.node());
    Ok(StackProfile { frames, stacks, paths, nodes: nodes.collect::<Result<_>>()?, notes })
}

struct Reader<'a> {
    input: Columns<ColumnReader<'a>>,
    texts: Vec<&'a str>,
    last_time: i64,
    stack_count: usize,
    path_count: usize,
    /// The memory that the nodes' contents may still take.
    bytes_left: usize,
    /// The rows and the cells that the current node may still have.
    rows_left: usize,
    cells_left: usize,
}

impl<'a> Reader<'a> {
    fn take_memory(&mut self, bytes: usize) -> Result<()> {
        self.bytes_left = self.bytes_left.checked_sub(bytes).ok_or(TooLarge)?;
        Ok(())
    }

    /// Reads `count` items, if there is memory left for them.
    fn items<T>(
        &mut self,
        count: usize,
        mut item: impl FnMut(&mut Self) -> Result<T>,
    ) -> Result<Vec<T>> {
        self.take_memory(count.saturating_mul(size_of::<T>()))?;
        let mut items = Vec::with_capacity(count);
        for _ in 0..count {
            items.push(item(self)?);
        }
        Ok(items)
    }

    /// Reads a count of at most `max`, and then that many items.
    fn list<T>(&mut self, max: usize, item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let count = self.input.main.count(max)?;
        self.items(count, item)
    }

    fn text(&mut self, number: u64) -> Result<Option<&'a str>> {
        match number {
            0 => Ok(None),
            1 => {
                let text = str::from_utf8(self.input.text.bytes()?).map_err(|_| Damaged)?;
                if text.len() > MAX_TEXT_BYTES {
                    return Err(TooLarge);
                }
                self.texts.push(text);
                Ok(Some(text))
            }
            _ => Ok(Some(self.texts[checked_index(number - 2, self.texts.len())? as usize])),
        }
    }

    fn optional_main_text(&mut self) -> Result<Option<&'a str>> {
        let number = self.input.main.number()?;
        self.text(number)
    }

    fn main_text(&mut self) -> Result<&'a str> {
        self.optional_main_text()?.ok_or(Damaged)
    }

    fn frame_text(&mut self) -> Result<Option<String>> {
        let number = self.input.frames.number()?;
        Ok(self.text(number)?.map(String::from))
    }

    fn time(&mut self) -> Result<i64> {
        self.last_time = self.last_time.checked_add(self.input.main.signed()?).ok_or(Damaged)?;
        Timestamp::from_microsecond(self.last_time).map(|_| self.last_time).map_err(|_| Damaged)
    }

    fn span(&mut self) -> Result<Span> {
        Ok(Span { from: self.time()?, to: self.time()? })
    }

    fn stack(&self, number: u64) -> Result<u32> {
        let stack = checked_index(number, self.stack_count)?;
        if stack == EMPTY_STACK { Err(Damaged) } else { Ok(stack) }
    }

    fn frames(&mut self, max_bytes: usize) -> Result<Vec<Arc<Frame>>> {
        let mut frames = FrameTable::new(max_bytes).frames;
        let mut bytes_left = max_bytes;
        for _ in 0..self.input.main.count(max_bytes)? {
            let frame = Frame {
                name: self.frame_text()?.ok_or(Damaged)?,
                module: self.frame_text()?,
                file: self.frame_text()?,
                kind: self.input.frames.choice(&FRAME_KINDS)?,
                code: self.input.frames.choice(&CODE_KINDS)?,
                line: self.input.frames.optional()?,
            };
            bytes_left = bytes_left.checked_sub(frame_bytes(&frame)).ok_or(TooLarge)?;
            frames.push(Arc::new(frame));
        }
        Ok(frames)
    }

    fn stacks(&mut self, frame_count: usize, max: usize) -> Result<Vec<StackNode>> {
        let mut stacks = vec![StackNode::default()];
        let mut depths = vec![0_u16];
        let mut next_frame = 1;
        for last in 0..self.input.main.count(max)? {
            let parent = last as u32 - self.input.stack_parents.index(last + 1)?;
            let frame = self.input.stack_frames.optional()?.unwrap_or(next_frame);
            next_frame = next_frame.max(checked_index(frame.into(), frame_count)? + 1);
            let depth = depths[parent as usize] + 1;
            if usize::from(depth) > MAX_DEPTH {
                return Err(TooLarge);
            }
            depths.push(depth);
            stacks.push(StackNode { parent, frame });
        }
        Ok(stacks)
    }

    fn node(&mut self) -> Result<NodeProfile> {
        let name = self.main_text()?.parse().map_err(|_| Damaged)?;
        self.rows_left = MAX_STORED_CELLS;
        self.cells_left = MAX_STORED_CELLS;
        let threads = self.list(MAX_THREADS, Self::thread)?;
        let intervals = self.list(MAX_INTERVALS, |reader| reader.interval(threads.len()))?;
        if intervals.windows(2).any(|pair| pair[0].span.to > pair[1].span.from) {
            return Err(Damaged);
        }
        let io = self.list(self.bytes_left, |reader| reader.io(threads.len()))?;
        let snapshots = self.list(MAX_SNAPSHOTS, Self::snapshot)?;
        Ok(NodeProfile { name, threads, intervals, io, snapshots })
    }

    fn thread(&mut self) -> Result<ThreadKey> {
        let key = ThreadKey {
            rank: self.input.main.optional()?,
            step: self.optional_main_text()?.map(String::from),
            command: self.main_text()?.into(),
            thread: self.input.main.small()?,
            name: self.main_text()?.into(),
        };
        self.take_memory(key.memory_bytes() - size_of::<ThreadKey>())?;
        Ok(key)
    }

    fn interval(&mut self, thread_count: usize) -> Result<Interval> {
        let span = self.span()?;
        let ends_at_mark = self.input.main.flag()?;
        let mut thread = 0;
        let rows = self.list(self.rows_left, |reader| {
            thread += reader.input.rows.index(thread_count - thread as usize)?;
            reader.row(thread)
        })?;
        self.rows_left -= rows.len();
        if span.micros() == 0 { Err(Damaged) } else { Ok(Interval { span, ends_at_mark, rows }) }
    }

    fn row(&mut self, thread: u32) -> Result<Row> {
        let activity = self.input.rows.choice(&Activity::ALL)?;
        let flags = self.input.rows.index(4)?;
        let state = State { activity, is_on_cpu: flags & 1 != 0, is_idle: flags & 2 != 0 };
        let count = self.input.rows.count(self.cells_left)?;
        self.cells_left -= count;
        let least = self.input.shares.number()?;
        let mut stack = 0;
        let cells = self.items(count, |reader| {
            let step = reader.input.cell_stacks.number()?;
            stack = reader.stack(step.saturating_add(stack.into()))?;
            let path = reader.input.cell_paths.index(reader.path_count)?;
            Ok(Cell {
                stack,
                path,
                micros: reader.input.cell_times.number()?.saturating_add(least),
            })
        })?;
        let mut row = Row { thread, state, rank_micros: 0, node_micros: 0, cells };
        let expected = if state.is_idle { 0 } else { row.micros() };
        row.rank_micros = expected.wrapping_add_signed(self.input.shares.signed()?);
        row.node_micros = self.input.shares.optional()?.unwrap_or(row.rank_micros);
        Ok(row)
    }

    fn io(&mut self, thread_count: usize) -> Result<IoEntry> {
        let span = self.span()?;
        let main = &mut self.input.main;
        let thread = main.index(thread_count)?;
        let path = main.index(self.path_count)?;
        let io = FileIo {
            read_bytes: main.optional()?,
            written_bytes: main.optional()?,
            reads: main.number()? as f64 / 1e3,
            writes: main.number()? as f64 / 1e3,
            opens: main.number()? as f64 / 1e3,
            is_estimate: main.flag()?,
        };
        Ok(IoEntry { thread, path, span, io })
    }

    fn snapshot(&mut self) -> Result<StoredSnapshot> {
        let span = self.span()?;
        let trigger = self.input.main.choice(&TRIGGERS)?;
        let threads = self.list(MAX_SNAPSHOT_THREADS, |reader| {
            let main = &mut reader.input.main;
            let rank = main.optional()?;
            let thread = main.small()?;
            let activity = main.choice(&Activity::ALL)?;
            let stack = main.number()?;
            let waited_micros = main.number()?;
            Ok(SnapshotThread {
                rank,
                thread,
                activity,
                stack: reader.stack(stack)?,
                waited_micros,
            })
        })?;
        Ok(StoredSnapshot { trigger, span, threads })
    }
}
