//! The totals of each rank, thread, step and phase.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::{Clock, PhaseRow, RankRow, StepRow, ThreadRow, TimeTotals};
use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::job::stacks::FrameKind;

use super::wall_time::{Basis, wall_time};
use super::{Query, step_order};
use crate::profile::{OTHER_THREADS, Span, ThreadKey, timestamp};
use crate::samples::{SelectedRow, by_thread, total_seconds};

/// A thread is working if it was not idle for this much of its time.
const MIN_WORKING_SHARE: f64 = 0.05;

/// The rows of some threads.
type Runs<'a> = Vec<&'a [SelectedRow<'a>]>;

pub(super) struct Totaller<'a> {
    query: &'a Query<'a>,
    basis: Basis,
    /// For each stack, its innermost function.
    leaves: Vec<u32>,
    /// Scratch space for the self time of each function. Every entry is zero between uses.
    self_seconds: Vec<f64>,
}

impl<'a> Totaller<'a> {
    pub(super) fn new(query: &'a Query<'a>) -> Self {
        let stacks = query.profile.stacks.iter();
        Self {
            query,
            basis: Basis::of(query.selection),
            leaves: stacks.map(|stack| query.functions[stack.frame as usize]).collect(),
            self_seconds: vec![0.0; query.functions.len()],
        }
    }

    pub(super) fn ranks(&mut self) -> impl ExactSizeIterator<Item = RankRow> {
        self.split(|key| key.rank).into_iter().map(|(rank, runs)| RankRow {
            rank,
            node: self.query.profile.nodes[runs[0][0].node].name.clone(),
            totals: self.totals(&runs, self.basis.max(Basis::Rank), self.query.span),
        })
    }

    pub(super) fn steps(&mut self) -> impl ExactSizeIterator<Item = StepRow> {
        let steps = self.split(|key| key.step.as_deref().map(step_order));
        steps.into_iter().map(|((.., step), runs)| StepRow {
            step: step.into(),
            totals: self.totals(&runs, self.basis.max(Basis::Rank), self.query.span),
        })
    }

    pub(super) fn threads(&mut self) -> impl ExactSizeIterator<Item = ThreadRow> {
        let threads = self.split(|key| Some((&key.command, key.thread, &key.name)));
        let threads = threads.into_iter().map(|(key, runs)| {
            let rows = || runs.iter().copied().flatten();
            let all: f64 = rows().map(|row| row.seconds).sum();
            let idle: f64 = rows().filter(|row| row.row.state.is_idle).map(|row| row.seconds).sum();
            (all - idle >= MIN_WORKING_SHARE * all, key, runs)
        });
        let mut threads: Vec<_> = threads.collect();
        threads.sort_by_key(|&(is_working, ..)| !is_working);
        threads.into_iter().map(|(is_working, (command, thread, name), runs)| ThreadRow {
            command: command.clone(),
            thread: Some(thread).filter(|&thread| thread != OTHER_THREADS),
            name: name.clone(),
            is_working,
            totals: self.totals(&runs, Basis::Thread, self.query.span),
        })
    }

    pub(super) fn phases(
        &mut self,
        timeline: &[TimelineEvent],
    ) -> impl ExactSizeIterator<Item = PhaseRow> {
        phases(timeline, self.query.span).into_iter().map(|(label, range)| {
            let rows = self.query.profile.select(self.query.selection, range);
            PhaseRow {
                label: label.map(String::from),
                from: timestamp(range.from),
                to: timestamp(range.to),
                totals: self.totals(&[&rows], self.basis, range),
            }
        })
    }

    /// Groups the selected threads by a key, and leaves out those that have none.
    fn split<K: Ord>(&self, key_of: impl Fn(&'a ThreadKey) -> Option<K>) -> BTreeMap<K, Runs<'a>> {
        let mut groups = BTreeMap::<K, Runs>::new();
        for rows in by_thread(&self.query.rows) {
            if let Some(key) = key_of(rows[0].thread) {
                groups.entry(key).or_default().push(rows);
            }
        }
        groups
    }

    fn totals(&mut self, runs: &[&[SelectedRow]], basis: Basis, range: Span) -> TimeTotals {
        TimeTotals {
            wall_time: wall_time(runs, basis, range, self.query.span),
            cpu_seconds: runs.iter().map(|rows| total_seconds(rows, Clock::Cpu)).sum(),
            top_function: self.top_function(runs, basis),
        }
    }

    fn top_function(&mut self, runs: &[&[SelectedRow]], basis: Basis) -> Option<String> {
        let counts = |row: &&SelectedRow| match self.query.selection.clock {
            Clock::Cpu => row.is_on(Clock::Cpu),
            Clock::Wall => basis.counts(row),
        };
        let mut seen = Vec::new();
        for row in runs.iter().copied().flatten().filter(counts) {
            for (cell, seconds) in row.cells() {
                let function = self.leaves[cell.stack as usize] as usize;
                if self.self_seconds[function] == 0.0 {
                    seen.push(function);
                }
                self.self_seconds[function] += seconds;
            }
        }
        let frames = &self.query.profile.frames;
        let times =
            seen.into_iter().map(|id| (&frames[id], std::mem::take(&mut self.self_seconds[id])));
        let functions = times.filter(|(frame, _)| frame.kind != FrameKind::Command);
        functions.max_by(|a, b| a.1.total_cmp(&b.1)).map(|(frame, _)| frame.name.clone())
    }
}

/// The phases that lie in `span`, each with the label of the mark that began it.
fn phases(timeline: &[TimelineEvent], span: Span) -> Vec<(Option<&str>, Span)> {
    let marks = timeline.iter().filter(|event| event.kind == TimelineEventKind::Mark);
    let mut starts: Vec<(i64, Option<&str>)> =
        marks.map(|mark| (mark.at.as_microsecond(), Some(mark.label.as_str()))).collect();
    if starts.is_empty() {
        return Vec::new();
    }
    starts.push((i64::MIN, None));
    starts.sort_by_key(|&(at, _)| at);
    let ends = starts.iter().skip(1).map(|&(at, _)| at).chain([i64::MAX]);
    (starts.iter().zip(ends))
        .map(|(&(from, label), to)| (label, Span { from, to }.intersection(span)))
        .filter(|(_, range)| range.micros() > 0)
        .collect()
}
