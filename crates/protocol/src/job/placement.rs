//! A job's workload class, and the reason for the choice of its nodes.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::JobId;
use crate::units::format_duration;

/// How long a job waits for its preferred nodes by default.
pub const DEFAULT_PREFER_SECONDS: u64 = 300;

/// The resource that limits a job's speed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum WorkloadClass {
    Cpu,
    Memory,
    Io,
    Communication,
}

impl fmt::Display for WorkloadClass {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "CPU-bound",
            Self::Memory => "memory-bound",
            Self::Io => "I/O-bound",
            Self::Communication => "communication-bound",
        })
    }
}

/// Why the scheduler chose a job's nodes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum PlacementReason {
    #[default]
    Fullest,
    Named,
    Reserved,
    Offered,
    Preferred,
    Near(JobId),
    /// Placed elsewhere, after waiting this many seconds for the preferred nodes.
    NotPreferred(u64),
    Apart,
    Beside(WorkloadClass),
    Crowded,
    TimeShared,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    #[serde(rename = "grounds")]
    pub reason: PlacementReason,
    pub kind: Option<WorkloadClass>,
    /// The earlier job from which the workload class was learned, if the class was not declared.
    pub learned_from: Option<JobId>,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.reason {
            PlacementReason::Fullest => f.write_str("on the fullest nodes that had room"),
            PlacementReason::Named => f.write_str("among the nodes that it named"),
            PlacementReason::Reserved => f.write_str("on its reservation's nodes"),
            PlacementReason::Offered => {
                f.write_str("on the nodes whose offer its Mesos framework accepted")
            }
            PlacementReason::Preferred => f.write_str("on nodes that it prefers"),
            PlacementReason::Near(job) => {
                write!(f, "near job {job}, on the nodes where that job wrote data")
            }
            PlacementReason::NotPreferred(0) => {
                f.write_str("not on its preferred nodes, which could not run it")
            }
            PlacementReason::NotPreferred(seconds) => write!(
                f,
                "not on its preferred nodes, after waiting {} for them",
                format_duration(seconds as f64)
            ),
            PlacementReason::Apart => f.write_str("away from jobs that would compete with it"),
            PlacementReason::Beside(kind) => {
                write!(f, "beside {kind} work, which has a different bottleneck")
            }
            PlacementReason::Crowded => {
                f.write_str("beside the fewest competing jobs, since every node with room had some")
            }
            PlacementReason::TimeShared => {
                f.write_str("time-sharing other jobs' CPUs, since too few were free")
            }
        }?;
        match (self.kind, self.learned_from) {
            (Some(kind), Some(job)) => {
                write!(f, "; its workload class, {kind}, was learned from job {job}")
            }
            (Some(kind), None) => write!(f, "; its workload class was declared as {kind}"),
            (None, _) => Ok(()),
        }
    }
}
