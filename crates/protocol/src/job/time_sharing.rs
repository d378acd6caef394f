//! Time sharing: how the jobs of a partition share the same CPUs.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub const MAX_JOBS_PER_CPU: u32 = 8;

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Coscheduling {
    /// Each node's kernel schedules the jobs independently.
    #[default]
    None,
    /// Jobs alternate in time slices that are synchronised across nodes.
    Explicit,
    /// Each node schedules the jobs according to their communication.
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
    /// The percentage of time kept for processes outside jobs. If above zero, jobs have priority
    /// for the rest of the time.
    pub local_percent: u32,
}

impl Default for TimeSharing {
    fn default() -> Self {
        Self { jobs_per_cpu: 1, coscheduling: Coscheduling::None, slice_ms: 100, local_percent: 0 }
    }
}

impl TimeSharing {
    pub fn is_enabled(&self) -> bool {
        self.jobs_per_cpu > 1 || self.coscheduling != Coscheduling::None
    }
}

/// An attempt's slot among those that share its CPUs, with the settings that it started under.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct TimeShareSlot {
    pub partition: String,
    pub terms: TimeSharing,
    /// The attempt's row in the time-sharing matrix. It is the same on all the attempt's nodes, and
    /// no two jobs in one row share a CPU.
    pub row: u32,
}

impl TimeShareSlot {
    pub fn alternates_with(&self, other: &Self) -> bool {
        (&self.partition, self.terms) == (&other.partition, other.terms) && self.row != other.row
    }
}
