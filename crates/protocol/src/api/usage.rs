//! Usage statistics. Scripts rely on the JSON form of these types.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::search::Viewer;
use crate::ids::JobId;
use crate::ids::schema::Rfc3339;
use crate::job::JobState;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Grouping {
    #[default]
    User,
    Account,
    /// A user within an account. The key is `ACCOUNT/USER`.
    Association,
    Partition,
    Node,
    Job,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UsagePeriod {
    Day,
    Month,
}

/// The order of the rows within a period.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UsageOrder {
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
    /// The end of the range, exclusive.
    pub to: Option<Timestamp>,
    pub every: Option<UsagePeriod>,
    /// The time zone whose midnights divide days and months. The default is the collector's.
    pub zone: Option<String>,
    pub user: Option<String>,
    /// With `user`, leaves out the jobs of other users who have had that name.
    #[serde(default)]
    pub uid: Option<u32>,
    pub account: Option<String>,
    pub partition: Option<String>,
    pub sort: UsageOrder,
    /// Return only this many rows, counted over all periods.
    pub top: Option<usize>,
    /// The `next` of the previous answer, to continue from there.
    pub resume_at: Option<JobId>,
    /// Only the jobs that this user may look into. The collector that answers fills this in.
    #[serde(skip)]
    pub viewer: Option<Viewer>,
}

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct UsageReport {
    pub rows: Vec<UsageRow>,
    /// One row for each period, summed over all keys. If `next` is set, the sums cover only this
    /// page.
    pub totals: Vec<UsageRow>,
    pub zone: String,
    /// The number of CPUs that the nodes offer today.
    pub cpus: u64,
    /// Where to resume, if there are more jobs than fit in one answer.
    pub next: Option<JobId>,
    /// Whether the caller may see only some of the cluster's jobs.
    #[serde(default)]
    pub is_restricted: bool,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct UsageRow {
    pub key: String,
    /// The month or day, such as `2027-03` or `2027-03-01`.
    pub period: Option<String>,
    /// The number of jobs that ran in the period.
    pub jobs: u64,
    /// The number of jobs that first started in the period. Unlike `jobs`, this can be summed over
    /// periods.
    pub jobs_started: u64,
    pub cpu_seconds_allocated: f64,
    pub cpu_seconds: Option<f64>,
    /// CPU time that was allocated but not used, computed for each job and then summed.
    pub cpu_seconds_wasted: Option<f64>,
    pub memory_byte_seconds_allocated: f64,
    /// The highest memory use of any job on any node.
    pub memory_peak_bytes: Option<u64>,
    pub gpu_seconds_allocated: f64,
    pub energy_joules: Option<f64>,
    /// The mean wait of the jobs that started.
    pub mean_wait_seconds: Option<f64>,
    pub max_wait_seconds: Option<f64>,
    /// Allocated CPU time as a fraction of the capacity of the node, the partition, or else the
    /// cluster.
    pub utilization: Option<f64>,
    #[serde(flatten)]
    pub job: Option<JobColumns>,
}

impl UsageRow {
    /// Returns the account and the user of a row of a report by association.
    pub fn association(&self) -> Option<(&str, &str)> {
        self.key.rsplit_once('/')
    }
}

/// The extra fields of a row when usage is grouped by job. They describe the whole job, whatever
/// the period.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobColumns {
    pub name: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    pub state: JobState,
    #[schemars(with = "Rfc3339")]
    pub submitted_at: Timestamp,
    /// This and the following fields describe the job's last attempt.
    #[schemars(with = "Rfc3339")]
    pub started_at: Timestamp,
    pub elapsed_seconds: f64,
    pub cpus: u64,
    pub time_limit_seconds: Option<u64>,
}
