//! What an agent says of its node.

use std::collections::BTreeSet;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::RandomId;
use crate::job::Tier;
use crate::owner::Spare;
use crate::tenancy::Presence;

/// What changes only when the agent restarts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    /// Names the agent's data folder. When it changes, the agent has forgotten what it started.
    pub disk: RandomId,
    /// The kernel's boot id, which nodes that share a machine have in common.
    pub boot: String,
    pub offered_cpus: u32,
    pub offered_memory_bytes: u64,
    /// How many of the offered CPUs are in each NUMA domain, in the order of their slots. Empty
    /// if jobs are not pinned.
    pub numa_cpus: Vec<u32>,
    pub gpus: u32,
    pub features: BTreeSet<String>,
    /// Where other nodes reach it, if not at the address from which it calls collectors.
    pub host: Option<String>,
    pub allows_root_jobs: bool,
    pub containment: Tier,
    pub hardware: Hardware,
    /// The cgroup that holds all of the node, if that is less than its machine.
    #[serde(default)]
    pub root_cgroup: Option<PathBuf>,
    /// Whether its jobs give way to someone who works at it.
    #[serde(default)]
    pub has_owner: bool,
    /// Of its agent.
    #[serde(default)]
    pub version: Option<String>,
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Hardware {
    pub host: Option<String>,
    pub system: Option<String>,
    pub kernel: Option<String>,
    pub processor: Option<String>,
    pub cpus: u32,
    pub memory_bytes: u64,
}

pub const MAX_PROBLEMS: usize = 8;
pub const MAX_PROBLEM_BYTES: usize = 300;

/// The node's live state, sent with every sample.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Digest {
    /// The node's clock when it took the sample.
    pub taken_at_ms: i64,
    pub cpu_used_cores: Option<f32>,
    /// On the CPUs that the node offers, if it pins jobs to them.
    pub offered_used_cores: Option<f32>,
    pub job_cpu_cores: f32,
    pub memory_available_bytes: Option<u64>,
    /// Every sample before this second is safe with the collectors, or lost.
    pub safe_before: i64,
    pub spool_bytes: u64,
    /// Those before this one that are not safe yet.
    pub spool_samples: u64,
    pub lost_samples: u64,
    /// What is wrong with the sensors that admins have added.
    #[serde(default)]
    pub problems: Vec<String>,
    #[serde(default)]
    pub presences: Vec<Presence>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare: Option<Spare>,
}
