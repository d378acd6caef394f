//! The call stacks in a saved report. The report holds every view that its menus offer, and its
//! paths have no folders.

use std::collections::BTreeMap;

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{
    Clock, RankRow, StackChoices, StackReport, StackSelection, TreeSize,
};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::stacks::Frame;
use anthill_protocol::rpc::request::ApiError;
use askama::Template;

use super::details::Details;
use super::functions::{Difference, Functions};
use super::{StackSection, default_clock, flame, menus};
use crate::pages::selection::Selection;

/// The most ranks that a saved report has stacks for. Each adds two trees to the file, and a
/// comparison with each other rank.
const MAX_SAVED_RANKS: usize = 8;

/// Returns the ranks to save. If there are too many, these are the ranks that spent the least and
/// the most time in MPI. Ties, as in a job without MPI, are decided by the time spent computing.
fn saved_ranks(rows: &[RankRow]) -> Vec<u32> {
    let mut rows = Vec::from_iter(rows);
    if rows.len() > MAX_SAVED_RANKS {
        let times = |row: &RankRow| row.totals.wall_time;
        rows.sort_by(|a, b| {
            let by_mpi = times(a).mpi_seconds.total_cmp(&times(b).mpi_seconds);
            by_mpi.then(times(b).computing_seconds.total_cmp(&times(a).computing_seconds))
        });
        rows.drain(MAX_SAVED_RANKS / 2..rows.len() - MAX_SAVED_RANKS / 2);
    }
    let mut ranks: Vec<u32> = rows.iter().map(|row| row.rank).collect();
    ranks.sort_unstable();
    ranks
}

/// Cuts each absolute path in a text, such as the name of a JavaScript function, to its file name.
fn shorten_paths(text: &mut String) {
    let shortened = text.split_inclusive([' ', '(', '`', '"', '\'', ':']).map(|word| {
        if word.starts_with('/') && word[1..].contains('/') {
            labels::file_name(word)
        } else {
            word
        }
    });
    *text = shortened.collect();
}

fn shorten_file(file: &mut Option<String>) {
    *file = file.as_deref().map(|path| labels::file_name(path).into());
}

fn shorten_frame(frame: &mut Frame) {
    shorten_paths(&mut frame.name);
    shorten_file(&mut frame.file);
}

/// Removes the folders from a job's snapshots.
pub(in crate::pages) fn hide_folders(job: &mut JobView) {
    let Some(analysis) = &mut job.analysis else { return };
    let groups = analysis.snapshots.iter_mut().flat_map(|snapshot| &mut snapshot.groups);
    groups.flat_map(|group| &mut group.locations).for_each(shorten_frame);
}

fn without_folders(mut report: StackReport) -> StackReport {
    report.folders.clear();
    for file in &mut report.files {
        file.path = format!("…/{}", labels::file_name(&file.path));
    }
    for function in &mut report.functions {
        shorten_paths(&mut function.name);
        shorten_file(&mut function.file);
    }
    let frames = (report.tree.frames.iter_mut())
        .chain(report.program_lines.iter_mut().map(|line| &mut line.frame))
        .chain(report.files.iter_mut().flat_map(|file| &mut file.function))
        .chain(report.mpi_calls.iter_mut().flat_map(|call| &mut call.call_site));
    frames.for_each(shorten_frame);
    let totals = (report.ranks.iter_mut().map(|row| &mut row.totals))
        .chain(report.threads.iter_mut().map(|row| &mut row.totals))
        .chain(report.steps.iter_mut().map(|row| &mut row.totals))
        .chain(report.phases.iter_mut().map(|row| &mut row.totals));
    let texts = (totals.flat_map(|totals| &mut totals.top_function))
        .chain(report.program_lines.iter_mut().flat_map(|line| &mut line.callee))
        .chain(&mut report.notes);
    texts.for_each(shorten_paths);
    report
}

/// The reports on both clocks, for the whole job and for some of its ranks.
#[derive(Default)]
pub(in crate::pages) struct SavedReports {
    ranks: Vec<u32>,
    /// Each report, by the key of its view.
    reports: BTreeMap<String, StackReport>,
}

/// Returns the key that `assets/selection.js` makes from the menus' values.
fn key(clock: Clock, rank: Option<u32>, against: Option<u32>) -> String {
    let [rank, against] = [rank, against].map(|one| one.map(|n| n.to_string()).unwrap_or_default());
    format!("{clock}-{rank}-{against}")
}

const CLOCKS: [Clock; 2] = [Clock::Cpu, Clock::Wall];

impl SavedReports {
    /// Fetches the reports. There are none if the job has no stacks that the user may see.
    pub(in crate::pages) async fn fetch<Fetch>(
        job: &JobView,
        fetch: impl Fn(StackSelection) -> Fetch,
    ) -> Result<Self, ApiError>
    where
        Fetch: Future<Output = Result<Box<StackReport>, ApiError>>,
    {
        let mut saved = Self::default();
        if job.analysis.as_ref().is_none_or(|analysis| analysis.wall_time.is_none()) {
            return Ok(saved);
        }
        let query = |clock, rank| StackSelection {
            clock,
            rank,
            tree: TreeSize::Pruned,
            ..StackSelection::default()
        };
        for clock in CLOCKS {
            let whole = match fetch(query(clock, None)).await {
                Err(ApiError::Forbidden(_)) => return Ok(Self::default()),
                fetched => fetched?,
            };
            if saved.reports.is_empty() && whole.ranks.len() > 1 {
                saved.ranks = saved_ranks(&whole.ranks);
            }
            saved.reports.insert(key(clock, None, None), without_folders(*whole));
            for &rank in &saved.ranks {
                let report = fetch(query(clock, Some(rank))).await?;
                saved.reports.insert(key(clock, Some(rank), None), without_folders(*report));
            }
        }
        Ok(saved)
    }

    /// Renders one view, and returns it with its key.
    fn view(
        &self,
        clock: Clock,
        rank: Option<u32>,
        against: Option<u32>,
    ) -> askama::Result<(String, String)> {
        let trees = [rank, against].map(|rank| key(clock, rank, None));
        let [report, baseline] = trees.each_ref().map(|tree| &self.reports[tree]);
        let selection = Selection { rank, ..Selection::default() };
        let html = match rank.zip(against) {
            Some(ranks) => {
                let mut difference = Difference::of_ranks(ranks, report, baseline);
                difference.trees = trees;
                difference.render()?
            }
            None => {
                let mut functions = Functions::new(report, &selection);
                functions.tree = trees[0].clone();
                functions.render()?
            }
        };
        Ok((key(clock, rank, against), html))
    }

    pub(in crate::pages) fn section(&self, job: &JobView) -> askama::Result<StackSection> {
        let clock = default_clock(job);
        let Some(whole) = self.reports.get(&key(clock, None, None)) else {
            return Ok(StackSection::default());
        };
        let mut saved_views = Vec::new();
        for clock in CLOCKS {
            saved_views.push(self.view(clock, None, None)?);
            for &rank in &self.ranks {
                for &other in &self.ranks {
                    // A rank is not compared with itself. That pair gives the view of the rank
                    // alone.
                    let against = (other != rank).then_some(other);
                    saved_views.push(self.view(clock, Some(rank), against)?);
                }
            }
        }
        let mut notes = whole.notes.clone();
        let all_ranks = whole.choices.ranks.len();
        notes.extend((all_ranks > MAX_SAVED_RANKS).then(|| {
            let saved = self.ranks.len();
            format!("Of the {all_ranks} ranks, this file can show the {saved} that differ most.")
        }));
        let choices = StackChoices { ranks: self.ranks.clone(), ..StackChoices::default() };
        let trees = self.reports.iter().map(|(key, report)| (key.clone(), flame::tree(report)));
        Ok(StackSection {
            menus: menus::for_job(job, &choices, &Selection::default(), clock),
            functions: self.view(clock, None, None)?.1,
            saved_views,
            trees: trees.collect(),
            details: Details::new(whole, None).render()?,
            notes,
            ..StackSection::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::api::stacks::TimeTotals;

    use super::*;

    #[test]
    fn up_to_eight_ranks_are_all_saved_and_of_more_those_that_differ_most() {
        let saved = |count: u32| {
            let rows = (0..count).map(|rank| {
                let mut totals = TimeTotals::default();
                totals.wall_time.mpi_seconds = f64::from(rank * 2 % count);
                RankRow { rank, node: "n1".parse().unwrap(), totals }
            });
            saved_ranks(&rows.collect::<Vec<_>>())
        };
        assert_eq!(saved(8), [0, 1, 2, 3, 4, 5, 6, 7]);
        assert_eq!(saved(9), [0, 1, 3, 4, 5, 6, 7, 8]);
    }

    #[test]
    fn absolute_paths_lose_their_folders_and_other_slashes_stay() {
        let mut text = "f file:///home/u1/a.js:3 (/scratch/u1/b.h5) I/O operator/ a/b/c".to_owned();
        shorten_paths(&mut text);
        assert_eq!(text, "f file:a.js:3 (b.h5) I/O operator/ a/b/c");
    }
}
