//! What an agent reports about its node.

use std::collections::BTreeSet;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::config::workstation::SpareCapacity;
use crate::ids::RandomId;
use crate::job::ContainmentTier;
use crate::reservation::active::Presence;

/// Whether an agent or a collector of this version is from the first release.
pub fn is_first_release(version: &str) -> bool {
    version.starts_with("0.1.")
}

/// The node's resources and configuration, which change only when the agent restarts.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Inventory {
    /// Identifies the agent's data directory. A new id means that the agent has lost its record of
    /// what it started.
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
    /// The host at which other nodes reach this one, if that differs from the source address of its
    /// connection to the collector.
    pub host: Option<String>,
    pub allows_root_jobs: bool,
    pub containment: ContainmentTier,
    pub hardware: Hardware,
    /// The cgroup that contains the whole node, if the node is only part of a machine.
    pub root_cgroup: Option<PathBuf>,
    /// Whether this is a workstation, whose jobs yield to its owner.
    pub has_owner: bool,
    /// The agent's version.
    pub version: Option<String>,
    /// The size of the file system that holds jobs' temporary directories, if it is known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tmp_bytes: Option<u64>,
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
    /// The load on the CPUs that the node offers, if it pins jobs to them.
    pub offered_used_cores: Option<f32>,
    pub job_cpu_cores: f32,
    pub memory_available_bytes: Option<u64>,
    /// Every sample before this second is either safely stored by the collectors or lost.
    pub safe_before: i64,
    pub spool_bytes: u64,
    /// How many earlier samples are not safe yet.
    pub spool_samples: u64,
    pub lost_samples: u64,
    /// The problems that the agent reports to admins, such as an added sensor that fails or a
    /// supervisor that does not respond.
    pub problems: Vec<String>,
    pub presences: Vec<Presence>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub spare: Option<SpareCapacity>,
}
