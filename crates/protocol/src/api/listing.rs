//! Pagination for lists that can be too long for one answer: the queue, an array's tasks, and
//! alerts.

use serde::{Deserialize, Serialize};

use super::view::JobView;
use crate::ids::JobId;
use crate::job::JobState;

pub use crate::alert::AlertCursor;

/// Which rows of the queue to return.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct QueueQuery {
    /// How many rows to skip of the waiting jobs and, in the next field, of the running jobs.
    pub waiting_offset: usize,
    pub running_offset: usize,
    /// The most rows to return of each list, up to [`super::search::MAX_JOBS_PER_PAGE`].
    pub limit: usize,
}

/// One page of the queue. The totals cover every job that the caller may see.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct QueueView {
    /// Waiting jobs, with those expected to start soonest first.
    pub waiting: Vec<WaitingRow>,
    pub total_waiting_rows: usize,
    pub total_waiting_jobs: usize,
    /// Running and suspended jobs, oldest first.
    pub running: Vec<JobView>,
    pub total_running_jobs: usize,
}

/// A waiting job, or all the tasks of one array that wait for the same reason.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct WaitingRow {
    pub first: JobView,
    pub last: JobId,
    pub count: usize,
}

/// The figures of one task, from which the page of the task's array computes its totals.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TaskSummary {
    pub id: JobId,
    pub state: JobState,
    /// This and the next two fields describe the last attempt.
    pub elapsed_seconds: Option<f64>,
    pub cpu_seconds: Option<f64>,
    pub memory_peak_bytes: Option<u64>,
}

impl TaskSummary {
    /// The mean number of busy CPUs.
    pub fn cpu_cores(&self) -> Option<f64> {
        Some(self.cpu_seconds? / self.elapsed_seconds.filter(|&elapsed| elapsed > 0.0)?)
    }
}
