//! What bounds a job, and why it was put where it was.

use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::JobId;
use crate::units::format_duration;

/// How long a job waits for the nodes that it prefers, unless it says.
pub const DEFAULT_PREFER_SECONDS: u64 = 300;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    Cpu,
    Memory,
    Io,
    Communication,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "CPU-bound",
            Self::Memory => "memory-bound",
            Self::Io => "I/O-bound",
            Self::Communication => "communication-bound",
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grounds {
    #[default]
    Fullest,
    Named,
    Reserved,
    Offered,
    Preferred,
    Near(JobId),
    /// After waiting for so many seconds.
    NotPreferred(u64),
    Apart,
    Beside(Kind),
    Crowded,
    TimeShared,
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placement {
    pub grounds: Grounds,
    pub kind: Option<Kind>,
    /// The run that showed its kind, if that was not declared.
    pub learned_from: Option<JobId>,
}

impl fmt::Display for Placement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.grounds {
            Grounds::Fullest => f.write_str("on the fullest nodes that had room"),
            Grounds::Named => f.write_str("among the nodes that it named"),
            Grounds::Reserved => f.write_str("on its reservation's nodes"),
            Grounds::Offered => f.write_str("where its framework took an offer"),
            Grounds::Preferred => f.write_str("on nodes that it prefers"),
            Grounds::Near(job) => write!(f, "near job {job}, where that ran and wrote"),
            Grounds::NotPreferred(0) => {
                f.write_str("off the nodes that it prefers, which could not take it")
            }
            Grounds::NotPreferred(seconds) => write!(
                f,
                "off the nodes that it prefers, after waiting {} for them",
                format_duration(seconds as f64)
            ),
            Grounds::Apart => f.write_str("away from jobs that would compete with it"),
            Grounds::Beside(kind) => write!(f, "beside {kind} work, which needs other things"),
            Grounds::Crowded => {
                f.write_str("beside the fewest competing jobs, since no node with room had none")
            }
            Grounds::TimeShared => {
                f.write_str("taking turns on other jobs' CPUs, since too few were free")
            }
        }?;
        match (self.kind, self.learned_from) {
            (Some(kind), Some(job)) => write!(f, "; it counted as {kind}, as job {job} was"),
            (Some(kind), None) => write!(f, "; it was declared {kind}"),
            (None, _) => Ok(()),
        }
    }
}
