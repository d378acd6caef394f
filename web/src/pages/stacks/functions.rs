//! The tables above the flame graph: the top functions, or those that differ from a baseline.

use anthill_formats::export::stacks::difference::{self, FunctionChange};
use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{FunctionRow, ProgramLine, StackReport};
use askama::Template;

use super::{MAX_ROWS, UNFOLDED_ROWS, flame};
use crate::pages::format;
use crate::pages::selection::Selection;

#[derive(Template)]
#[template(path = "stacks/functions.html")]
pub(super) struct Functions<'a> {
    report: &'a StackReport,
    selection: &'a Selection,
    functions: Vec<&'a FunctionRow>,
    lines: Vec<&'a ProgramLine>,
    /// The key of the tree that the flame graph shows with these tables.
    pub(super) tree: String,
}

impl<'a> Functions<'a> {
    pub(super) fn new(report: &'a StackReport, selection: &'a Selection) -> Self {
        let functions = report.functions.iter().filter(|row| row.self_seconds > 0.0);
        Self {
            report,
            selection,
            functions: functions.take(MAX_ROWS).collect(),
            lines: labels::telling_lines(report),
            tree: flame::SHOWN.into(),
        }
    }
}

#[derive(Template)]
#[template(path = "stacks/difference.html")]
pub(super) struct Difference<'a> {
    /// The names of what is shown and of its baseline, such as `rank 3`.
    names: [String; 2],
    report: &'a StackReport,
    baseline: &'a StackReport,
    changes: Vec<FunctionChange>,
    /// The keys of the two trees that the flame graph compares.
    pub(super) trees: [String; 2],
}

impl<'a> Difference<'a> {
    pub(super) fn new(
        names: [String; 2],
        report: &'a StackReport,
        baseline: &'a StackReport,
    ) -> Self {
        let changes = difference::notable_changes(report, baseline);
        let trees = [flame::SHOWN, flame::BASELINE].map(Into::into);
        Self { names, report, baseline, changes, trees }
    }

    pub(super) fn of_ranks(
        (rank, against): (u32, u32),
        report: &'a StackReport,
        baseline: &'a StackReport,
    ) -> Self {
        Self::new([rank, against].map(|rank| format!("rank {rank}")), report, baseline)
    }
}
