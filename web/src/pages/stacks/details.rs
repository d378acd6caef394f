//! The tables below the flame graph: MPI calls, files, and the totals of each part of the job.

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{FileRow, MpiCallRow, StackReport, TimeTotals};
use askama::Template;

use super::{MAX_ROWS, UNFOLDED_ROWS};
use crate::pages::format;
use crate::pages::selection::Selection;

/// The totals of one phase, step, rank or thread.
struct Part<'a> {
    label: String,
    /// A link that selects the part.
    link: Option<String>,
    totals: &'a TimeTotals,
}

#[derive(Template)]
#[template(path = "stacks/details.html")]
pub(super) struct Details<'a> {
    report: &'a StackReport,
    /// Absent in a saved report, where these tables always show the whole job.
    selection: Option<&'a Selection>,
}

impl<'a> Details<'a> {
    pub(super) fn new(report: &'a StackReport, selection: Option<&'a Selection>) -> Self {
        Self { report, selection }
    }

    fn scope(&self) -> &'static str {
        let is_whole = self.selection.is_none_or(Selection::is_whole_job);
        if is_whole { "in the whole job" } else { "in the selection" }
    }

    fn mpi_calls(&self) -> Vec<&MpiCallRow> {
        self.report.mpi_calls.iter().filter(|call| call.fraction >= 0.002).take(MAX_ROWS).collect()
    }

    /// Returns the tables of files and of folders, each with its noun. Folders are left out unless
    /// one of them sums several files.
    fn file_tables(&self) -> Vec<(&'static str, Vec<&FileRow>)> {
        let mut tables = vec![
            ("File", labels::notable_files(&self.report.files)),
            ("Folder", labels::notable_folders(&self.report.folders)),
        ];
        tables.iter_mut().for_each(|(_, rows)| rows.truncate(MAX_ROWS));
        tables.retain(|(_, rows)| !rows.is_empty());
        tables
    }

    fn has_estimates(files: &[&FileRow]) -> bool {
        files.iter().any(|file| file.is_estimate)
    }

    fn part(
        &self,
        label: String,
        totals: &'a TimeTotals,
        select: impl FnOnce(&mut Selection),
    ) -> Part<'a> {
        Part { label, link: self.selection.map(|selection| selection.link(select)), totals }
    }

    /// Returns each way to divide the selection into several parts, with its noun.
    fn divisions(&self) -> Vec<(&'static str, Vec<Part<'a>>)> {
        let phases = self.report.phases.iter().map(|row| Part {
            label: labels::phase(row),
            link: self.selection.map(|selection| selection.link_to_period(row.from, row.to)),
            totals: &row.totals,
        });
        let steps = self.report.steps.iter().map(|row| {
            let select = |selection: &mut Selection| selection.step = Some(row.step.clone());
            self.part(format!("step {}", row.step), &row.totals, select)
        });
        let mut ranks = Vec::from_iter(&self.report.ranks);
        if ranks.len() > UNFOLDED_ROWS {
            // Only the first rows are shown, so list first the ranks that spend least time in MPI.
            // They are the ranks that the others wait for.
            let waited = |totals: &TimeTotals| totals.wall_time.mpi_seconds;
            ranks.sort_by(|a, b| waited(&a.totals).total_cmp(&waited(&b.totals)));
        }
        let ranks = ranks.into_iter().map(|row| {
            let select = |selection: &mut Selection| selection.rank = Some(row.rank);
            self.part(format!("rank {}", row.rank), &row.totals, select)
        });
        let threads = labels::notable_threads(self.report).map(|row| {
            self.part(labels::thread(row), &row.totals, |selection| {
                selection.command = Some(row.command.clone());
                selection.thread = row.thread;
            })
        });
        let divisions: [(_, Vec<Part>); 4] = [
            ("phase", phases.take(MAX_ROWS).collect()),
            ("rank", ranks.take(MAX_ROWS).collect()),
            ("step", steps.take(MAX_ROWS).collect()),
            ("thread", threads.take(MAX_ROWS).collect()),
        ];
        divisions.into_iter().filter(|(_, parts)| parts.len() > 1).collect()
    }

    /// Returns a part's time as a percentage of the longest part's.
    fn width(part: &Part, parts: &[Part]) -> f64 {
        let longest = parts.iter().map(|one| one.totals.wall_time.total()).fold(0.001, f64::max);
        (100.0 * part.totals.wall_time.total() / longest).round()
    }
}
