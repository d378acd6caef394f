//! The terms on which a workstation's owner shares it, and the capacity that this leaves for jobs.

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::hours::Hours;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SharingTerms {
    pub hours: Hours,
    /// The memory to keep available for the owner. The default is a fifth of the machine's.
    pub reserve_bytes: Option<u64>,
    /// The owner's CPU load at which jobs are suspended. By default, they are suspended when the
    /// owner's load no longer fits beside them.
    pub busy_cores: Option<f32>,
    /// How long after the owner's load ends the jobs resume.
    pub quiet_seconds: u64,
    /// How long a job may stay suspended before it is evicted.
    pub patience_seconds: u64,
    pub is_paused: bool,
    pub resumes_at: Option<Timestamp>,
}

impl Default for SharingTerms {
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

/// Why a workstation is not available to jobs.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema, thiserror::Error,
)]
#[serde(rename_all = "snake_case")]
pub enum EvictionReason {
    #[error("its owner has paused sharing")]
    Paused,
    #[error("it is not shared at this hour")]
    OffHours,
    #[error("its owner is using it")]
    Busy,
    #[error("its available memory has fallen to the amount reserved for its owner")]
    Memory,
    /// The job is suspended because the owner of another of its nodes needs that machine. Unlike
    /// the other reasons, this one applies to a single job.
    #[error("it has been suspended for too long")]
    #[schemars(skip)]
    Elsewhere,
}

/// The capacity that is available now to all of a workstation's jobs together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct SpareCapacity {
    pub recall: Option<EvictionReason>,
    pub owner_cpu_cores: f32,
    pub cpus: u32,
    /// The memory available beyond what the jobs already use.
    pub memory_bytes: u64,
    /// How much of their allocated memory the jobs have used so far.
    pub taken_bytes: u64,
}

/// The reply on the owner's socket: the terms and the current state of sharing.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct SharingStatus {
    pub terms: SharingTerms,
    pub spare: SpareCapacity,
    pub reserve_bytes: u64,
    pub jobs: u32,
    /// If present, why the jobs may still compete with some of the owner's programs despite their
    /// low priority.
    #[serde(rename = "weakness")]
    pub priority_warning: Option<String>,
}
