//! The call stacks in a saved report. The report holds every view that its menus offer, and its
//! paths have no folders.

use std::collections::{BTreeMap, VecDeque};

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::{Clock, StackChoices, StackReport, StackSelection};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::stacks::Frame;
use anthill_protocol::rpc::request::ApiError;
use askama::Template;

use super::details::Details;
use super::functions::{Difference, Functions};
use super::packed::SavedViews;
use super::saved_parts::{MAX_SAVED_RANKS, Part, saved_ranks, threads_and_periods};
use super::{StackSection, default_clock, flame, menus};
use crate::pages::selection::Selection;

/// No more threads or periods are saved once their flame graphs take this much of the file.
const MAX_PART_BYTES: usize = 4 << 20;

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

/// The reports on both clocks, for the whole job and for some of its ranks, threads and periods.
#[derive(Default)]
pub(in crate::pages) struct SavedReports {
    parts: Vec<Part>,
    /// Each report, by the key of its view.
    reports: BTreeMap<String, StackReport>,
    /// Whether some threads or periods were left out, to limit the file's size.
    is_cut: bool,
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
        if job.analysis.as_ref().is_none_or(|analysis| analysis.wall_time.is_none()) {
            return Ok(Self::default());
        }
        match Self::fetch_parts(fetch).await {
            Err(ApiError::Forbidden(_)) => Ok(Self::default()),
            fetched => fetched,
        }
    }

    async fn fetch_parts<Fetch>(fetch: impl Fn(StackSelection) -> Fetch) -> Result<Self, ApiError>
    where
        Fetch: Future<Output = Result<Box<StackReport>, ApiError>>,
    {
        let mut saved = Self::default();
        let mut wanted = VecDeque::from([Part::Whole]);
        let mut part_bytes = 0;
        while part_bytes < MAX_PART_BYTES
            && let Some(part) = wanted.pop_front()
        {
            for clock in CLOCKS {
                let report = without_folders(*fetch(part.query(clock)).await?);
                match part {
                    Part::Whole if clock == Clock::Wall => {
                        if report.ranks.len() > 1 {
                            wanted.extend(saved_ranks(&report.ranks).into_iter().map(Part::Rank));
                        }
                        wanted.extend(threads_and_periods(&report));
                    }
                    Part::Whole | Part::Rank(_) => {}
                    Part::Thread(_) | Part::Period(_) => part_bytes += flame::tree(&report).len(),
                }
                saved.reports.insert(part.key(clock), report);
            }
            saved.parts.push(part);
        }
        Ok(Self { is_cut: !wanted.is_empty(), ..saved })
    }

    /// Renders one part's view, and returns it with its key.
    fn view(&self, clock: Clock, part: &Part) -> askama::Result<(String, String)> {
        let key = part.key(clock);
        let selection = part.selection();
        let mut functions = Functions::new(&self.reports[&key], &selection);
        functions.tree = key.clone();
        Ok((key, functions.render()?))
    }

    fn comparison(
        &self,
        clock: Clock,
        rank: u32,
        against: u32,
    ) -> askama::Result<(String, String)> {
        let trees = [rank, against].map(|rank| Part::Rank(rank).key(clock));
        let key = format!("{},against={against}", trees[0]);
        let [report, baseline] = trees.each_ref().map(|tree| &self.reports[tree]);
        let mut difference = Difference::of_ranks((rank, against), report, baseline);
        difference.trees = trees;
        Ok((key, difference.render()?))
    }

    pub(in crate::pages) fn section(&self, job: &JobView) -> askama::Result<StackSection> {
        let clock = default_clock(job);
        let Some(whole) = self.reports.get(&Part::Whole.key(clock)) else {
            return Ok(StackSection::without_stacks(job));
        };
        let mut choices = StackChoices::default();
        let mut periods = Vec::new();
        for part in &self.parts {
            match part {
                Part::Whole => {}
                Part::Rank(rank) => choices.ranks.push(*rank),
                Part::Thread(thread) => choices.threads.push(*thread),
                Part::Period(period) => periods.push((period.value(), period.label.clone())),
            }
        }
        let mut saved_views = Vec::new();
        for clock in CLOCKS {
            for part in &self.parts {
                saved_views.push(self.view(clock, part)?);
            }
            for &rank in &choices.ranks {
                for &other in choices.ranks.iter().filter(|&&other| other != rank) {
                    saved_views.push(self.comparison(clock, rank, other)?);
                }
            }
        }
        let mut notes = whole.notes.clone();
        let all_ranks = whole.choices.ranks.len();
        notes.extend((all_ranks > MAX_SAVED_RANKS).then(|| {
            let saved = choices.ranks.len();
            format!("Of the {all_ranks} ranks, this file can show the {saved} that differ most.")
        }));
        if self.is_cut {
            notes.push("Some threads or periods are left out, to keep this file small.".into());
        }
        let mut menus = menus::for_job(job, &choices, &Selection::default(), clock);
        menus.extend(menus::periods(periods));
        let trees = self.reports.iter().map(|(key, report)| (key.clone(), flame::tree(report)));
        let (shown, trees) = trees.partition(|(key, _)| *key == Part::Whole.key(clock));
        Ok(StackSection {
            menus,
            functions: self.view(clock, &Part::Whole)?.1,
            packed_views: Some(SavedViews { views: saved_views, trees }.packed()?),
            trees: shown,
            details: Details::new(whole, None).render()?,
            notes,
            ..StackSection::default()
        })
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::stacks::{CodeKind, FrameKind};
    use jiff::Timestamp;

    use super::*;

    #[tokio::test]
    async fn periods_are_left_out_once_their_flame_graphs_take_4_mib() {
        // The run has two halves, and each has a tree on each clock.
        for (name_bytes, parts) in [((2 << 20) - 1000, 3), (2 << 20, 2)] {
            let mut report = StackReport {
                from: Some(Timestamp::UNIX_EPOCH),
                to: Timestamp::from_second(2).ok(),
                ..StackReport::default()
            };
            report.tree.frames.push(Frame {
                name: "f".repeat(name_bytes),
                module: None,
                file: None,
                line: None,
                kind: FrameKind::Native,
                code: CodeKind::Program,
            });
            let fetch = |_| std::future::ready(Ok(Box::new(report.clone())));
            let saved = SavedReports::fetch_parts(fetch).await.unwrap();
            assert_eq!((saved.parts.len(), saved.is_cut), (parts, parts < 3));
        }
    }

    #[test]
    fn absolute_paths_lose_their_folders_and_other_slashes_stay() {
        let mut text = "f file:///home/u1/a.js:3 (/scratch/u1/b.h5) I/O operator/ a/b/c".to_owned();
        shorten_paths(&mut text);
        assert_eq!(text, "f file:a.js:3 (b.h5) I/O operator/ a/b/c");
    }
}
