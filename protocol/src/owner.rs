//! On what terms a workstation's owner shares it, and what that leaves for jobs.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::Hours;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Terms {
    pub hours: Hours,
    /// Without it, a fifth of the machine's memory is kept available.
    pub reserve_bytes: Option<u64>,
    /// The owner's load at which jobs stop. Without it, once that no longer fits beside them.
    pub busy_cores: Option<f32>,
    /// From the end of that load until they go on.
    pub quiet_seconds: u64,
    /// How long a job stays suspended before it has to leave.
    pub patience_seconds: u64,
    pub is_paused: bool,
    pub resumes_at: Option<Timestamp>,
}

impl Default for Terms {
    fn default() -> Self {
        Self {
            hours: Hours::default(),
            reserve_bytes: None,
            busy_cores: None,
            quiet_seconds: 30,
            patience_seconds: 30 * 60,
            is_paused: false,
            resumes_at: None,
        }
    }
}

/// Why the owner has the machine to themselves.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error,
)]
#[serde(rename_all = "snake_case")]
pub enum Recall {
    #[error("its owner has paused sharing")]
    Paused,
    #[error("it is not shared at this hour")]
    OffHours,
    #[error("its owner is using it")]
    Busy,
    #[error("its memory is down to its owner's reserve")]
    Memory,
    /// Of one job, and not of the machine: another of its nodes is not being shared, or was not.
    #[error("it has been suspended for too long")]
    #[schemars(skip)]
    Elsewhere,
}

/// What all of a workstation's jobs together may have now.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Spare {
    pub recall: Option<Recall>,
    pub owner_cpu_cores: f32,
    pub cpus: u32,
    /// Besides what they are using.
    pub memory_bytes: u64,
    /// What they have taken so far of the memory that they were promised.
    #[serde(default)]
    pub taken_bytes: u64,
}

/// What the owner's socket answers.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Sharing {
    pub terms: Terms,
    pub spare: Spare,
    pub reserve_bytes: u64,
    pub jobs: u32,
    /// Why jobs' low priority may not hold against all of the owner's work.
    pub weakness: Option<String>,
}
