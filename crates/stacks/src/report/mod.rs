//! Answers a query about where a selection's time went.

mod files;
mod functions;
mod mpi;
mod program_lines;
mod totals;
mod tree;
mod wall_time;

use std::collections::BTreeSet;

use anthill_protocol::api::stacks::{
    Clock, OmittedRows, StackChoices, StackReport, StackSelection, TreeSize,
};
use anthill_protocol::job::attempt_profile::TimelineEvent;

use self::functions::FunctionTimes;
use self::totals::Totaller;
use self::wall_time::{Basis, wall_time};
use crate::profile::{OTHER_THREADS, Span, StackProfile, is_program, timestamp};
use crate::samples::{SelectedRow, range_of, sampled_span, total_seconds};
use crate::tables::{EMPTY_STACK, OTHER};

const MAX_FUNCTIONS: usize = 500;
const MAX_FILES: usize = 200;
const MAX_MPI_CALLS: usize = 100;
const MAX_RANKS: usize = 4_096;
const MAX_THREADS: usize = 512;
const MAX_STEPS: usize = 100;
const MAX_PHASES: usize = 100;
/// The most ranks, and the most nodes, that a report offers for selection. [`MAX_CHOICES`] bounds
/// its threads, steps and commands.
const MAX_RANK_CHOICES: usize = 65_536;
const MAX_CHOICES: usize = 1_024;

/// What the parts of a report are made from.
struct Query<'a> {
    profile: &'a StackProfile,
    selection: &'a StackSelection,
    rows: Vec<SelectedRow<'a>>,
    /// The sampled part of the selected range.
    span: Span,
    /// The selected time of the working threads.
    wall_seconds: f64,
    /// For each frame, the frame that stands for its function.
    functions: Vec<u32>,
    /// For each stack, the part of it that ends in the program's innermost function.
    program_stacks: Vec<u32>,
}

impl Query<'_> {
    fn rows_on(&self, clock: Clock) -> impl Iterator<Item = &SelectedRow<'_>> {
        self.rows.iter().filter(move |row| row.is_on(clock))
    }

    /// The innermost frame of a stack, if it has one.
    fn frame_of(&self, stack: u32) -> Option<u32> {
        (stack != EMPTY_STACK).then(|| self.profile.stacks[stack as usize].frame)
    }
}

impl StackProfile {
    /// Reports on a selection. The marks in `timeline` divide the run into phases.
    pub fn report(&self, selection: &StackSelection, timeline: &[TimelineEvent]) -> StackReport {
        let empty = StackReport {
            clock: selection.clock,
            choices: self.choices(),
            notes: self.notes.clone(),
            ..StackReport::default()
        };
        let range = range_of(selection);
        let rows = self.select(selection, range);
        let Some(span) = sampled_span(&rows, range) else { return empty };
        let query = Query {
            profile: self,
            selection,
            span,
            wall_seconds: total_seconds(&rows, Clock::Wall),
            rows,
            functions: self.function_ids(),
            program_stacks: self.innermost(is_program),
        };
        let rows = &query.rows;
        let mut omitted = OmittedRows::default();
        let times = FunctionTimes::new(&query);
        let (files, folders) = files::rows(&query);
        let mut totaller = Totaller::new(&query);
        StackReport {
            total_seconds: total_seconds(rows, selection.clock),
            cpu_seconds: total_seconds(rows, Clock::Cpu),
            from: Some(timestamp(span.from)),
            to: Some(timestamp(span.to)),
            resolution_seconds: rows.iter().map(|row| row.interval.seconds()).fold(0.0, f64::max),
            wall_time: wall_time(&[rows], Basis::of(selection), span, span),
            functions: cut(times.rows(&query), MAX_FUNCTIONS, &mut omitted.functions),
            program_lines: program_lines::rows(&query, &times),
            files: cut(files, MAX_FILES, &mut omitted.files),
            folders: cut(folders, MAX_FILES, &mut omitted.folders),
            mpi_calls: cut(mpi::rows(&query), MAX_MPI_CALLS, &mut omitted.mpi_calls),
            ranks: cut(totaller.ranks(), MAX_RANKS, &mut omitted.ranks),
            threads: cut(totaller.threads(), MAX_THREADS, &mut omitted.threads),
            steps: cut(totaller.steps(), MAX_STEPS, &mut omitted.steps),
            phases: cut(totaller.phases(timeline), MAX_PHASES, &mut omitted.phases),
            omitted,
            tree: match selection.tree {
                TreeSize::None => Default::default(),
                TreeSize::Pruned => tree::pruned(&query, &times),
                TreeSize::Whole => tree::whole(&query, &times),
            },
            ..empty
        }
    }

    fn choices(&self) -> StackChoices {
        fn first<T: Ord>(values: impl Iterator<Item = T>, count: usize) -> impl Iterator<Item = T> {
            values.collect::<BTreeSet<T>>().into_iter().take(count)
        }
        let keys = || self.nodes.iter().flat_map(|node| &node.threads);
        let threads = keys().map(|key| key.thread).filter(|&thread| thread != OTHER_THREADS);
        let steps = keys().filter_map(|key| key.step.as_deref()).map(step_order);
        StackChoices {
            ranks: first(keys().filter_map(|key| key.rank), MAX_RANK_CHOICES).collect(),
            threads: first(threads, MAX_CHOICES).collect(),
            steps: first(steps, MAX_CHOICES).map(|(.., step)| step.into()).collect(),
            commands: first(keys().map(|key| &key.command), MAX_CHOICES).cloned().collect(),
            nodes: first(self.nodes(), MAX_RANK_CHOICES).cloned().collect(),
        }
    }
}

/// Orders steps so that 9 comes before 10, and `[other]` comes last.
fn step_order(step: &str) -> (bool, usize, &str) {
    (step == OTHER, step.len(), step)
}

/// Takes the first `count` rows, and adds the number of the rest to `omitted` without computing
/// them.
fn cut<T>(rows: impl ExactSizeIterator<Item = T>, count: usize, omitted: &mut usize) -> Vec<T> {
    *omitted = rows.len().saturating_sub(count);
    rows.take(count).collect()
}

/// `part` as a share of `whole`, which may be zero.
fn share(part: f64, whole: f64) -> f64 {
    if whole > 0.0 { (part / whole).min(1.0) } else { 0.0 }
}
