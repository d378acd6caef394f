//! The totals behind `sreport`'s reports of the cluster's utilisation and of job sizes.

use std::ops::Range;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How one resource's time was spent. Each figure is an amount multiplied by seconds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct ResourceTime {
    /// Held by jobs and reservations, including imported jobs.
    pub allocated: f64,
    /// On nodes that were down, fully drained or silent.
    pub down: f64,
    /// Booked for maintenance.
    pub planned_down: f64,
    pub idle: f64,
}

impl ResourceTime {
    pub fn total(&self) -> f64 {
        self.allocated + self.down + self.planned_down + self.idle
    }
}

/// How the whole cluster's time was spent in a period.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Utilization {
    pub cpus: ResourceTime,
    pub gpus: ResourceTime,
    pub memory_bytes: ResourceTime,
    /// Whether imported jobs ran in the period. The idle and down time of their cluster is unknown.
    pub has_imported_jobs: bool,
}

/// Selects the jobs of a report by size. An empty list selects all.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobSizeQuery {
    pub period: Range<Timestamp>,
    pub users: Vec<String>,
    pub accounts: Vec<String>,
    pub partitions: Vec<String>,
}

/// The jobs of one account that had the same number of CPUs in their last attempt.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct JobSizeRow {
    pub account: String,
    pub cpus: u64,
    pub jobs: u64,
    pub cpu_seconds_allocated: f64,
}
