//! Summarises the tasks of an array from the in-memory job index, so that no record is read from
//! disk.

use anthill_protocol::JobId;
use anthill_protocol::api::listing::TaskSummary;
use anthill_protocol::api::search::{JobFilter, Viewer};

use super::Records;
use crate::error::Result;
use crate::storage::job_index::{IndexedJob, OPEN};

fn summarise(id: JobId, job: &IndexedJob) -> TaskSummary {
    let last = job.parts.last().filter(|part| part.end_ms != OPEN);
    let last_attempt =
        job.parts.iter().filter(|part| last.is_some_and(|last| last.start_ms == part.start_ms));
    let is_known = |figure: &f64| !figure.is_nan();
    let cpu_seconds = last_attempt.clone().map(|part| part.cpu_seconds).filter(is_known);
    let peaks = last_attempt.map(|part| part.memory_peak_bytes).filter(is_known);
    let elapsed_ms = last.map(|part| (part.end_ms - part.start_ms - part.suspended_ms).max(0));
    TaskSummary {
        id,
        state: job.state,
        elapsed_seconds: elapsed_ms.map(|ms| ms as f64 / 1000.0),
        cpu_seconds: cpu_seconds.reduce(|sum, seconds| sum + seconds),
        memory_peak_bytes: peaks.map(|bytes| bytes as u64).max(),
    }
}

impl Records {
    /// Every task of `array` that history has a record of, ordered by index. With a viewer, only
    /// the tasks whose details the viewer may see.
    pub async fn array_tasks(
        &self,
        array: JobId,
        viewer: Option<Viewer>,
    ) -> Result<Vec<TaskSummary>> {
        let ids = JobFilter { array: Some(array), ..JobFilter::default() }.ids();
        self.store
            .blocking(move |store| {
                let index = store.journal.job_index.read()?;
                let is_visible = |job: &IndexedJob| {
                    let [user, account] = [job.user, job.account].map(|it| index.names.text(it));
                    viewer.as_ref().is_none_or(|it| it.sees(user, index.owner_uid(job), account))
                };
                let tasks = index.jobs.range(ids).filter(|(_, job)| is_visible(job));
                Ok(tasks.map(|(&id, job)| summarise(id, job)).collect())
            })
            .await
    }
}
