//! Compares the functions of two jobs or two ranks.

use std::collections::BTreeMap;

use anthill_protocol::api::stacks::StackReport;
use anthill_protocol::job::stacks::FrameKind;
use anthill_protocol::units::format_duration;
use serde::Serialize;

use super::labels;

/// The columns of [`FunctionChange`] in CSV.
pub const COLUMNS: &str = "name module file line baseline_seconds seconds change_seconds";
/// A table lists a function only if its change exceeds this share of the larger profile's total
/// time.
const NOTABLE_FRACTION: f64 = 0.005;

/// A function's self time in a profile and in its baseline.
#[derive(Debug, PartialEq, Serialize)]
pub struct FunctionChange {
    pub name: String,
    pub module: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    pub baseline_seconds: f64,
    pub seconds: f64,
    pub change_seconds: f64,
}

impl FunctionChange {
    pub fn source(&self) -> String {
        labels::source(&self.module, &self.file, self.line)
    }

    /// Formats the change with its sign, such as `+1.5s`.
    pub fn signed(&self) -> String {
        let sign = if self.change_seconds < 0.0 { '-' } else { '+' };
        format!("{sign}{}", format_duration(self.change_seconds.abs()))
    }
}

/// Returns the text that tells a function from others of the same name. For Python, whose names are
/// not qualified, this is the file name. For a native function it is empty, since a rebuilt program
/// may have another file name.
pub fn scope(kind: FrameKind, file: &Option<String>) -> &str {
    file.as_deref().filter(|_| kind == FrameKind::Python).map_or("", labels::file_name)
}

/// Returns every function of either report, from the one that grew most to the one that shrank most.
pub fn changes(report: &StackReport, baseline: &StackReport) -> Vec<FunctionChange> {
    let ours = report.functions.iter().map(|row| (row, row.self_seconds, 0.0));
    let theirs = baseline.functions.iter().map(|row| (row, 0.0, row.self_seconds));
    let mut changes = BTreeMap::new();
    for (row, seconds, baseline_seconds) in ours.chain(theirs) {
        let key = (&row.name, scope(row.kind, &row.file));
        let change = changes.entry(key).or_insert_with(|| FunctionChange {
            name: row.name.clone(),
            module: row.module.clone(),
            file: row.file.clone(),
            line: row.line,
            baseline_seconds: 0.0,
            seconds: 0.0,
            change_seconds: 0.0,
        });
        change.seconds += seconds;
        change.baseline_seconds += baseline_seconds;
        change.change_seconds = change.seconds - change.baseline_seconds;
    }
    let mut changes = Vec::from_iter(changes.into_values());
    changes.sort_by(|a, b| b.change_seconds.total_cmp(&a.change_seconds));
    changes
}

/// Returns the few functions that grew most, followed by the few that shrank most.
pub fn notable_changes(report: &StackReport, baseline: &StackReport) -> Vec<FunctionChange> {
    const GROWN: usize = 10;
    const SHRUNK: usize = 5;
    let least = NOTABLE_FRACTION * report.total_seconds.max(baseline.total_seconds);
    let (mut grown, shrunk): (Vec<_>, Vec<_>) = changes(report, baseline)
        .into_iter()
        .filter(|change| change.change_seconds.abs() > least)
        .partition(|change| change.change_seconds > 0.0);
    grown.truncate(GROWN);
    grown.extend(shrunk.into_iter().rev().take(SHRUNK));
    grown
}
