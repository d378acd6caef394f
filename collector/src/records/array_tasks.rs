//! Summarises the tasks of an array from the in-memory job index, so that no record is read from disk.

use anthill_protocol::JobId;
use anthill_protocol::listing::TaskSummary;
use anthill_protocol::search::JobFilter;

use crate::roll::{Line, OPEN};
use crate::{History, Result};

fn summarise(id: JobId, line: &Line) -> TaskSummary {
    let last = line.parts.last().filter(|part| part.end_ms != OPEN);
    let last_attempt =
        line.parts.iter().filter(|part| last.is_some_and(|last| last.start_ms == part.start_ms));
    let is_known = |figure: &f64| !figure.is_nan();
    let cpu_seconds = last_attempt.clone().map(|part| part.cpu_seconds).filter(is_known);
    let peaks = last_attempt.map(|part| part.memory_peak_bytes).filter(is_known);
    let elapsed_ms = last.map(|part| (part.end_ms - part.start_ms - part.suspended_ms).max(0));
    TaskSummary {
        id,
        state: line.state,
        elapsed_seconds: elapsed_ms.map(|ms| ms as f64 / 1000.0),
        cpu_seconds: cpu_seconds.reduce(|sum, seconds| sum + seconds),
        memory_peak_bytes: peaks.map(|bytes| bytes as u64).max(),
    }
}

impl History {
    /// Every task of `array` that history has heard of, by index.
    pub async fn array_tasks(&self, array: JobId) -> Result<Vec<TaskSummary>> {
        let ids = JobFilter { array: Some(array), ..JobFilter::default() }.ids();
        self.with_store(move |store| {
            let index = store.journal.roll.read()?;
            Ok(index.jobs.range(ids).map(|(&id, line)| summarise(id, line)).collect())
        })
        .await
    }
}
