//! An array's page: how far it has got, and how its tasks differ.

use anthill_protocol::job::{ArrayCounts, JobState};
use anthill_protocol::request::Request;
use anthill_protocol::search::JobFilter;
use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::view::JobView;
use askama::Template;

use super::{Frame, Page, Tile, shown};
use crate::{Visitor, words};

const SHOWN_TASKS: usize = 20;

#[derive(Template)]
#[template(path = "array.html")]
struct ArrayPage {
    frame: Frame,
    job: JobView,
    counts: ArrayCounts,
    /// The last page of them, in order.
    tasks: Vec<JobView>,
}

impl ArrayPage {
    /// The lowest, the median and the highest over the tasks that have ended.
    fn spread(&self, of: fn(&JobView) -> Option<f64>) -> [Option<f64>; 3] {
        let mut all: Vec<f64> =
            self.tasks.iter().filter(|task| task.state.is_finished()).filter_map(of).collect();
        all.sort_by(f64::total_cmp);
        [all.first(), all.get(all.len() / 2), all.last()].map(Option::<&f64>::copied)
    }

    fn tiles(&self) -> [Tile; 4] {
        let (ArrayCounts { tasks, running, completed, failed, .. }, requested) =
            (self.counts, &self.job.requested);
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
                detail: format!("{running} running, and {failed} ended otherwise"),
            },
            tile("Median run time", |task| task.elapsed_seconds, time, words::duration),
            tile(
                "Median CPU",
                JobView::cpu_cores,
                Some((format_count(self.job.cpus(), "CPU"), self.job.cpus() as f64)),
                words::cores,
            ),
            tile(
                "Median peak memory",
                |task| Some(task.usage.memory_peak_bytes? as f64),
                memory,
                |bytes| words::size(bytes.map(|bytes| bytes as u64)),
            ),
        ]
    }

    /// Those that went wrong, and then the slowest.
    fn notable(&self) -> Vec<&JobView> {
        let mut tasks: Vec<&JobView> = self.tasks.iter().collect();
        let went_wrong =
            |task: &JobView| task.state.is_finished() && task.state != JobState::Completed;
        tasks.sort_by_key(|task| {
            (!went_wrong(task), -(1e3 * task.elapsed_seconds.unwrap_or(0.0)) as i64)
        });
        tasks.truncate(SHOWN_TASKS);
        tasks
    }
}

pub(super) async fn page(
    visitor: &Visitor,
    frame: Frame,
    job: JobView,
    counts: ArrayCounts,
) -> Page {
    let filter = JobFilter { all: true, array: Some(job.id), ..JobFilter::default() };
    let mut tasks: Vec<JobView> = visitor.ask(Request::Jobs(filter)).await?;
    tasks.reverse();
    shown(ArrayPage { frame, job, counts, tasks })
}
