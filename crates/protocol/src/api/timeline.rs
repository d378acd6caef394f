//! The whole cluster's load over time. Scripts rely on the JSON form of these types.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// One value for each interval of a [`ClusterTimeline`]. A value that is not known is null.
pub type Levels = Vec<Option<f64>>;

/// How much of one resource the nodes offered, how much was allocated to jobs, and how much was
/// used.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ResourceLevels {
    /// What the nodes offered, except while they were down, drained or booked for maintenance.
    pub offered: Levels,
    pub allocated: Levels,
    /// The use that the nodes' sensors measured, including that of processes outside jobs.
    pub used: Levels,
}

/// Each value is a mean over its interval, except `max_wait_seconds`.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClusterTimeline {
    /// The Unix second at which the first interval begins.
    pub from: i64,
    pub interval_seconds: u64,
    pub cpus: ResourceLevels,
    pub gpus: ResourceLevels,
    pub memory_bytes: ResourceLevels,
    pub pending_jobs: Levels,
    pub running_jobs: Levels,
    /// The mean time from submission to start of the jobs that started in the interval.
    pub mean_wait_seconds: Levels,
    pub max_wait_seconds: Levels,
    /// The power of the nodes' CPUs and memory.
    pub cpu_power_watts: Levels,
    pub gpu_power_watts: Levels,
    /// Whether the counts of jobs and the waits cover only the jobs that the caller may see.
    pub is_restricted: bool,
    /// Why the figures may be incomplete.
    pub warnings: Vec<String>,
}
