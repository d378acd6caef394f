//! Lists that can be too long for one answer: the queue, an array's tasks, and alerts.

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::job::JobState;
use crate::view::JobView;
use crate::{JobId, RandomId};

/// Which rows of the queue to return.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize)]
pub struct QueueQuery {
    /// How many rows to skip in each of the two lists.
    pub waiting_offset: usize,
    pub running_offset: usize,
    /// The most rows to return of each list, up to [`crate::search::MAX_JOBS_PER_PAGE`].
    pub limit: usize,
}

/// One page of the queue. The totals cover every job that the caller may see.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct QueueView {
    /// The rows that should start soonest come first.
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

/// The few figures of a task that its array's page adds up.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TaskSummary {
    pub id: JobId,
    pub state: JobState,
    /// The three figures are those of the last attempt.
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

/// An alert's place in the list of alerts. A time alone would not do, because all the alerts of one
/// round share theirs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct AlertCursor {
    pub since: Timestamp,
    pub spell: RandomId,
}

#[derive(Debug, thiserror::Error)]
#[error("that is not the `cursor` of an alert")]
pub struct BadCursor;

impl From<AlertCursor> for String {
    fn from(cursor: AlertCursor) -> Self {
        format!("{}.{:x}", cursor.since.as_microsecond(), cursor.spell.0)
    }
}

impl TryFrom<String> for AlertCursor {
    type Error = BadCursor;

    fn try_from(text: String) -> Result<Self, BadCursor> {
        let read = || {
            let (since, spell) = text.split_once('.')?;
            Some(Self {
                since: Timestamp::from_microsecond(since.parse().ok()?).ok()?,
                spell: RandomId(u64::from_str_radix(spell, 16).ok()?),
            })
        };
        read().ok_or(BadCursor)
    }
}
