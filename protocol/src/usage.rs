//! Usage statistics. This is JSON that scripts rely on.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::job::JobState;
use crate::{JobId, Rfc3339};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    User,
    Account,
    Partition,
    Node,
    Job,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Every {
    Day,
    Month,
}

/// What comes first within a period.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Ranking {
    /// By name, or for jobs, by id.
    #[default]
    Key,
    Allocated,
    Wasted,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageQuery {
    pub by: Grouping,
    pub from: Option<Timestamp>,
    /// Exclusive.
    pub to: Option<Timestamp>,
    pub every: Option<Every>,
    /// Whose midnights divide days and months. Without one, the collector's.
    pub zone: Option<String>,
    pub user: Option<String>,
    /// With `user`, leaves out the jobs of others who have had that name.
    #[serde(default)]
    pub uid: Option<u32>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub sort: Ranking,
    /// Only the first so many rows, over all periods.
    pub top: Option<usize>,
    /// From the last answer's `next`.
    pub resume_at: Option<JobId>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageReport {
    pub rows: Vec<UsageRow>,
    /// For each period, over all keys. Where there is a `next`, only over these rows.
    pub totals: Vec<UsageRow>,
    pub zone: String,
    /// What the nodes offer today.
    pub cpus: u64,
    /// There are more jobs than one answer holds.
    pub next: Option<JobId>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    pub key: String,
    /// Such as `2027-03` or `2027-03-01`.
    pub period: Option<String>,
    /// Those that ran in the period.
    pub jobs: u64,
    /// Those that first started in it, which adds up over periods.
    pub jobs_started: u64,
    pub cpu_seconds_allocated: f64,
    pub cpu_seconds: Option<f64>,
    /// Allocated and not used, job by job.
    pub cpu_seconds_wasted: Option<f64>,
    pub memory_byte_seconds_allocated: f64,
    /// The highest of any job on any node.
    pub memory_peak_bytes: Option<u64>,
    pub gpu_seconds_allocated: f64,
    pub energy_joules: Option<f64>,
    /// Of the jobs that started.
    pub mean_wait_seconds: Option<f64>,
    pub max_wait_seconds: Option<f64>,
    /// Allocated CPU time over that of the node, the partition, or else the cluster.
    pub utilization: Option<f64>,
    #[serde(flatten)]
    pub job: Option<JobFacts>,
}

/// What a row by job adds. It is of the whole job, whatever the period.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobFacts {
    pub name: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub state: JobState,
    #[schemars(with = "Rfc3339")]
    pub submitted_at: Timestamp,
    /// This and the rest are of its last attempt.
    #[schemars(with = "Rfc3339")]
    pub started_at: Timestamp,
    pub elapsed_seconds: f64,
    pub cpus: u64,
    pub time_limit_seconds: Option<u64>,
}
