//! The page of a job array: its progress, and how its tasks differ.

use std::cmp::Reverse;

use anthill_protocol::api::listing::TaskSummary;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::{ArrayCounts, JobState};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_count, format_duration, format_size};
use askama::Template;
use futures_util::future::try_join_all;

use super::lists::STATES;
use super::pager::Pager;
use super::{Frame, PageResult, Tile, format, render};
use crate::server::state::Session;

const MAX_NOTABLE_TASKS: usize = 20;
const TASKS_PER_MAP: usize = 1000;
const MAX_SAVED_TASKS: usize = 2000;

#[derive(Template)]
#[template(path = "array.html")]
struct ArrayPage {
    frame: Frame,
    job: JobView,
    counts: ArrayCounts,
    /// All the tasks, in order of index.
    tasks: Vec<TaskSummary>,
    notable: Vec<JobView>,
    /// The part of `tasks` that the map shows.
    pager: Pager,
    /// The HTML of the buttons that act on the array.
    actions: String,
}

impl ArrayPage {
    /// Returns the minimum, median and maximum of a figure over the tasks that have ended.
    fn spread(&self, of: fn(&TaskSummary) -> Option<f64>) -> [Option<f64>; 3] {
        let mut all: Vec<f64> =
            self.tasks.iter().filter(|task| task.state.is_finished()).filter_map(of).collect();
        all.sort_by(f64::total_cmp);
        [all.first(), all.get(all.len() / 2), all.last()].map(Option::<&f64>::copied)
    }

    fn tiles(&self) -> [Tile; 4] {
        let ArrayCounts { tasks, running, completed, failed, .. } = self.counts;
        let requested = &self.job.requested;
        let tile = |name, of, limit: Option<(String, f64)>, show: fn(Option<f64>) -> String| {
            let [least, median, most] = self.spread(of);
            Tile {
                name,
                used: show(median),
                against: limit
                    .as_ref()
                    .map_or("(no limit)".into(), |(text, _)| format!("of {text}")),
                share: median.zip(limit).map(|(used, (_, limit))| used / limit),
                detail: format!("from {} to {}", show(least), show(most)),
            }
        };
        let time =
            requested.time_seconds.map(|seconds| (format_duration(seconds as f64), seconds as f64));
        let memory = requested.memory_bytes.map(|bytes| (format_size(bytes), bytes as f64));
        [
            Tile {
                name: "Completed",
                used: completed.to_string(),
                against: format!("of {}", format_count(tasks, "task")),
                share: Some(f64::from(completed) / f64::from(tasks)),
                detail: format!("{running} running, and {failed} ended without completing"),
            },
            tile("Median run time", |task| task.elapsed_seconds, time, format::duration),
            tile(
                "Median CPU",
                TaskSummary::cpu_cores,
                Some((format_count(self.job.cpus(), "CPU"), self.job.cpus() as f64)),
                format::cores,
            ),
            tile(
                "Median peak memory",
                |task| Some(task.memory_peak_bytes? as f64),
                memory,
                |bytes| format::size(bytes.map(|bytes| bytes as u64)),
            ),
        ]
    }

    fn mapped_tasks(&self) -> &[TaskSummary] {
        &self.tasks[self.pager.rows.clone()]
    }

    /// Returns the tasks that a saved report lists, in order of index.
    fn saved_tasks(&self) -> Vec<&TaskSummary> {
        let mut tasks = notable(&self.tasks, MAX_SAVED_TASKS);
        tasks.sort_by_key(|task| task.id);
        tasks
    }

    /// Returns each state in which tasks ended without completing, with their count.
    fn failures(&self) -> Vec<(JobState, usize)> {
        let count = |state| self.tasks.iter().filter(|task| task.state == state).count();
        let states = STATES.into_iter().filter(|&state| went_wrong(state));
        states.map(|state| (state, count(state))).filter(|(_, count)| *count > 0).collect()
    }
}

fn went_wrong(state: JobState) -> bool {
    state.is_finished() && state != JobState::Completed
}

/// Picks the tasks to list: those that went wrong, and then the slowest. Cancelled tasks come after
/// other failures, because cancelling the rest of an array would otherwise bury the failures that
/// caused it.
fn notable(tasks: &[TaskSummary], most: usize) -> Vec<&TaskSummary> {
    let mut tasks: Vec<&TaskSummary> = tasks.iter().collect();
    tasks.sort_by_key(|task| {
        let elapsed_ms = (1e3 * task.elapsed_seconds.unwrap_or(0.0)) as u64;
        (!went_wrong(task.state), task.state == JobState::Cancelled, Reverse(elapsed_ms))
    });
    tasks.truncate(most);
    tasks
}

/// Renders an array's page for a saved report, which lists the tasks since it cannot link to them.
pub(super) fn report(
    frame: Frame,
    job: JobView,
    counts: ArrayCounts,
    tasks: Vec<TaskSummary>,
) -> askama::Result<String> {
    let pager = Pager::new(None, TASKS_PER_MAP, 0, |_| String::new());
    ArrayPage { frame, job, counts, tasks, notable: Vec::new(), pager, actions: String::new() }
        .render()
}

pub(super) async fn page(
    session: &Session,
    frame: Frame,
    job: JobView,
    counts: ArrayCounts,
    query: Option<&str>,
) -> PageResult {
    let tasks: Vec<TaskSummary> = session.request(Request::ArrayTasks(job.id)).await?;
    let record =
        async |id| session.request::<Box<JobView>>(Request::Record(id)).await.map(|job| *job);
    let ids = Vec::from_iter(notable(&tasks, MAX_NOTABLE_TASKS).iter().map(|task| task.id));
    let notable = try_join_all(ids.into_iter().map(record)).await?;
    let pager = Pager::from_query(query, TASKS_PER_MAP, tasks.len())?;
    let actions = super::job_actions::render(session, &job).await?;
    render(ArrayPage { frame, job, counts, tasks, notable, pager, actions })
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    #[test]
    fn a_report_lists_2000_tasks_and_of_more_those_that_failed_first() {
        for count in [2000, 2001] {
            let tasks = Vec::from_iter((1..=count).map(|index| TaskSummary {
                id: JobId::new(1).task(index),
                state: if index == count { JobState::Failed } else { JobState::Completed },
                elapsed_seconds: None,
                cpu_seconds: None,
                memory_peak_bytes: None,
            }));
            let listed = notable(&tasks, MAX_SAVED_TASKS);
            assert_eq!((listed.len(), listed[0].id.index()), (2000, Some(count)));
        }
    }
}
