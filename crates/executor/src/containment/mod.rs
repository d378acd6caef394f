//! Groups a job's processes so that they can be limited, measured and killed together.
//!
//! There are three tiers: cgroup v2, cgroup v1, and the supervisor's process tree alone. The
//! supervisor is a subreaper in all three, so every process of a job stays its descendant.

pub mod allocatable;
mod cgroup;
pub mod delegated_cgroup;
mod devices;
mod pids;
pub mod pressure;
pub mod priority;
mod probe;

use anthill_protocol::job::ContainmentTier;

pub use cgroup::Cgroup;

pub fn tier(cgroup: Option<&Cgroup>) -> ContainmentTier {
    match cgroup {
        Some(Cgroup::V2 { .. }) => ContainmentTier::CgroupV2,
        Some(Cgroup::V1 { .. }) => ContainmentTier::CgroupV1,
        None => ContainmentTier::ProcessTree,
    }
}
