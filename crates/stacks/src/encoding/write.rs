//! Writes a profile's columns. Each function has its counterpart in `read`.

use std::collections::HashMap;

use anthill_protocol::job::stacks::{Activity, Frame};

use super::columns::{ColumnWriter, Columns};
use super::{CODE_KINDS, FRAME_KINDS, TRIGGERS};
use crate::profile::{IoEntry, NodeProfile, Row, Span, StackProfile, StoredSnapshot, ThreadKey};

pub(super) fn write(profile: &StackProfile) -> Vec<u8> {
    let mut writer = Writer::default();
    writer.tables(profile);
    writer.out.main.put_count(profile.nodes.len());
    profile.nodes.iter().for_each(|node| writer.node(node));
    writer.out.join()
}

#[derive(Default)]
struct Writer<'a> {
    out: Columns<ColumnWriter>,
    texts: HashMap<&'a str, u64>,
    last_time: i64,
}

impl<'a> Writer<'a> {
    /// The number that stands for a text: 0 for none, 1 for the next one in the column of text, and
    /// 2 or more for one that has been written.
    fn text(&mut self, text: Option<&'a str>) -> u64 {
        let Some(text) = text else { return 0 };
        let next = self.texts.len() as u64 + 2;
        let number = *self.texts.entry(text).or_insert(next);
        if number < next {
            return number;
        }
        self.out.text.put_bytes(text.as_bytes());
        1
    }

    fn main_text(&mut self, text: Option<&'a str>) {
        let number = self.text(text);
        self.out.main.put(number);
    }

    fn span(&mut self, span: Span) {
        for time in [span.from, span.to] {
            self.out.main.put_signed(time - self.last_time);
            self.last_time = time;
        }
    }

    fn tables(&mut self, profile: &'a StackProfile) {
        self.out.main.put_count(profile.frames.len() - 1);
        profile.frames[1..].iter().for_each(|frame| self.frame(frame));
        self.out.main.put_count(profile.stacks.len() - 1);
        // Frames are numbered in order of first use, so most are one above the highest so far. Such
        // a number is stored as absent.
        let mut next_frame = 1;
        for (id, stack) in profile.stacks.iter().enumerate().skip(1) {
            self.out.stack_parents.put(id as u32 - 1 - stack.parent);
            self.out.stack_frames.put_optional((stack.frame != next_frame).then_some(stack.frame));
            next_frame = next_frame.max(stack.frame + 1);
        }
        self.out.main.put_count(profile.paths.len() - 1);
        for path in &profile.paths[1..] {
            self.main_text(Some(&path.name));
            self.out.main.put(path.file_count);
        }
        self.out.main.put_count(profile.notes.len());
        profile.notes.iter().for_each(|note| self.main_text(Some(note)));
    }

    fn frame(&mut self, frame: &'a Frame) {
        for text in [Some(frame.name.as_str()), frame.module.as_deref(), frame.file.as_deref()] {
            let number = self.text(text);
            self.out.frames.put(number);
        }
        self.out.frames.put_choice(frame.kind, &FRAME_KINDS);
        self.out.frames.put_choice(frame.code, &CODE_KINDS);
        self.out.frames.put_optional(frame.line);
    }

    fn node(&mut self, node: &'a NodeProfile) {
        self.main_text(Some(node.name.as_str()));
        self.out.main.put_count(node.threads.len());
        node.threads.iter().for_each(|thread| self.thread(thread));
        self.out.main.put_count(node.intervals.len());
        for interval in &node.intervals {
            self.span(interval.span);
            self.out.main.put(interval.ends_at_mark);
            self.out.main.put_count(interval.rows.len());
            let mut last_thread = 0;
            for row in &interval.rows {
                self.out.rows.put(row.thread - last_thread);
                last_thread = row.thread;
                self.row(row);
            }
        }
        self.out.main.put_count(node.io.len());
        node.io.iter().for_each(|entry| self.io(entry));
        self.out.main.put_count(node.snapshots.len());
        node.snapshots.iter().for_each(|snapshot| self.snapshot(snapshot));
    }

    fn thread(&mut self, key: &'a ThreadKey) {
        self.out.main.put_optional(key.rank);
        self.main_text(key.step.as_deref());
        self.main_text(Some(&key.command));
        self.out.main.put(key.thread);
        self.main_text(Some(&key.name));
    }

    fn row(&mut self, row: &Row) {
        let out = &mut self.out;
        out.rows.put_choice(row.state.activity, &Activity::ALL);
        out.rows.put(u8::from(row.state.is_on_cpu) | u8::from(row.state.is_idle) << 1);
        out.rows.put_count(row.cells.len());
        // Store each cell's time as its excess over the row's shortest. Resampling gives many cells
        // exactly that shortest time, so many of the numbers are zero.
        let least = row.cells.iter().map(|cell| cell.micros).min().unwrap_or(0);
        out.shares.put(least);
        let mut last_stack = 0;
        for cell in &row.cells {
            out.cell_stacks.put(cell.stack - last_stack);
            last_stack = cell.stack;
            out.cell_paths.put(cell.path);
            out.cell_times.put(cell.micros - least);
        }
        // Store the rank's share as a difference from the row's time, and the node's share only if
        // it differs from the rank's. For a rank with one working thread, both are then zeros.
        let expected = if row.state.is_idle { 0 } else { row.micros() };
        out.shares.put_signed(row.rank_micros.wrapping_sub(expected) as i64);
        out.shares.put_optional((row.node_micros != row.rank_micros).then_some(row.node_micros));
    }

    fn io(&mut self, entry: &IoEntry) {
        self.span(entry.span);
        let main = &mut self.out.main;
        main.put(entry.thread);
        main.put(entry.path);
        main.put_optional(entry.io.read_bytes);
        main.put_optional(entry.io.written_bytes);
        for count in [entry.io.reads, entry.io.writes, entry.io.opens] {
            main.put((count * 1e3).round() as u64);
        }
        main.put(entry.io.is_estimate);
    }

    fn snapshot(&mut self, snapshot: &StoredSnapshot) {
        self.span(snapshot.span);
        let main = &mut self.out.main;
        main.put_choice(snapshot.trigger, &TRIGGERS);
        main.put_count(snapshot.threads.len());
        for thread in &snapshot.threads {
            main.put_optional(thread.rank);
            main.put(thread.thread);
            main.put_choice(thread.activity, &Activity::ALL);
            main.put(thread.stack);
            main.put(thread.waited_micros);
        }
    }
}
