//! Classes of service and licenses: the rules that a job selects by name, in any partition.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The name by which a job asks for no class in particular, unless a class has that name. Every
/// Slurm cluster has a class of this name, so many scripts ask for it.
pub const NORMAL: &str = "normal";

/// A class of service (QOS): a priority and a set of limits that a job selects with `--qos`.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(deny_unknown_fields)]
pub struct Qos {
    /// Whether jobs that name no class get this one.
    pub is_default: bool,
    /// The points added to the priority of each job. One point doubles the priority.
    pub priority: i32,
    /// This and the next three limits apply to one job.
    pub max_time_seconds: Option<u64>,
    pub max_nodes: Option<u32>,
    pub max_cpus: Option<u32>,
    pub max_gpus: Option<u32>,
    /// The limits on each user's jobs in the class.
    pub per_user: QosLimits,
    /// The limits on each account's jobs in the class.
    pub per_account: QosLimits,
    /// The limits on all the jobs in the class together.
    pub total: QosLimits,
    /// The users who may use the class. If this and `accounts` are both empty, everyone may.
    pub users: BTreeSet<String>,
    pub accounts: BTreeSet<String>,
}

impl Qos {
    pub fn lists(&self, user: &str, account: &str) -> bool {
        self.users.contains(user) || self.accounts.contains(account)
    }

    pub fn admits(&self, user: &str, account: &str) -> bool {
        self.users.is_empty() && self.accounts.is_empty() || self.lists(user, account)
    }
}

/// The most that a group of jobs in a class of service may hold at once.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct QosLimits {
    pub max_jobs: Option<u32>,
    pub max_cpus: Option<u32>,
    pub max_gpus: Option<u32>,
    /// The limit on running and waiting jobs together.
    pub max_queued: Option<u32>,
}

/// A counted resource that belongs to the whole cluster, such as the seats of a licensed program.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[schemars(deny_unknown_fields)]
pub struct License {
    /// How many units of the license all jobs together may hold at once.
    pub count: u32,
}

/// How much of a license is in use.
#[derive(Debug, Clone, Serialize)]
pub struct LicenseUse {
    pub name: String,
    pub count: u64,
    /// How many are held by jobs. This exceeds `count` if the count was lowered while jobs held the
    /// license.
    pub used: u64,
    pub free: u64,
}
