//! How the jobs of a partition take turns on the same CPUs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Coscheduling {
    /// It is left to each node's kernel.
    #[default]
    None,
    /// In slices of time that are the same on every node.
    Explicit,
    /// Each node follows the jobs' messages.
    Implicit,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct TimeSharing {
    pub jobs_per_cpu: u32,
    pub coscheduling: Coscheduling,
    /// The longest that a job runs while another waits.
    pub slice_ms: u32,
    /// Of the time, for what is not a job. Above zero, jobs go first for the rest of it.
    pub local_percent: u32,
}

impl Default for TimeSharing {
    fn default() -> Self {
        Self { jobs_per_cpu: 1, coscheduling: Coscheduling::None, slice_ms: 100, local_percent: 0 }
    }
}

impl TimeSharing {
    pub fn is_on(&self) -> bool {
        self.jobs_per_cpu > 1 || self.coscheduling != Coscheduling::None
    }
}

/// An attempt's place among those that share its CPUs, on the terms that it started under.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rota {
    pub partition: String,
    pub terms: TimeSharing,
    /// It is the same on all its nodes, and no two jobs in one row have a CPU in common.
    pub row: u32,
}

impl Rota {
    pub fn alternates_with(&self, other: &Self) -> bool {
        (&self.partition, self.terms) == (&other.partition, other.terms) && self.row != other.row
    }
}
