//! Derives each node's usable capacity from its latest heartbeat. The scheduler and `anthill nodes`
//! both use this.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::config::workstation::{EvictionReason, SpareCapacity};
use anthill_protocol::node::{Digest, Inventory};
use anthill_protocol::units::format_size;
use anthill_scheduler::{LiveNode, Scheduler};
use anthill_transport::mesh::Mesh;
use anthill_transport::mesh::live::NodeHeartbeat;

/// CPU load from outside Anthill's jobs is ignored below this many cores, or below
/// `MIN_LOAD_FRACTION` of a large node. Daemons, and the kernel's work for jobs, always cause some,
/// and must not keep jobs off a node.
const MIN_LOAD_CORES: f64 = 0.6;
const MIN_LOAD_FRACTION: f64 = 0.1;
/// A node with less than this fraction of its memory available takes no jobs.
const MIN_AVAILABLE_MEMORY_FRACTION: f64 = 0.02;

/// Why some or all of a node's capacity is withheld from jobs.
#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub(crate) enum AvoidReason {
    #[error("processes outside Anthill's jobs are using {0:.1} of its CPUs")]
    Busy(f64),
    #[error("it is short of memory, with {} available", format_size(*.0))]
    ShortOfMemory(u64),
    #[error("its owner is using {0:.1} of its CPUs")]
    Owner(f64),
    #[error(transparent)]
    Reclaimed(EvictionReason),
}

pub(crate) struct NodeLoad {
    pub(crate) foreign_cpu_cores: f64,
    pub(crate) avoid_reason: Option<AvoidReason>,
    pub(crate) live: LiveNode,
}

/// Totals over the nodes that share one machine, as a local cluster's nodes do.
#[derive(Default)]
struct MachineTotals {
    offered_cpus: u64,
    offered_memory_bytes: u64,
    job_cpu_cores: f64,
}

/// Computes a workstation's load from the spare capacity that its agent has already worked out.
fn workstation_load(node: &Inventory, spare: SpareCapacity) -> NodeLoad {
    let SpareCapacity { recall, owner_cpu_cores, cpus, memory_bytes, .. } = spare;
    let foreign_cpu_cores = f64::from(owner_cpu_cores).max(0.0);
    let withheld_cpus = node.offered_cpus.saturating_sub(if recall.is_some() { 0 } else { cpus });
    let in_use = (withheld_cpus > 0).then_some(AvoidReason::Owner(foreign_cpu_cores));
    let memory_available_bytes = Some(memory_bytes);
    let is_reclaimed_by_owner = recall.is_some();
    NodeLoad {
        foreign_cpu_cores,
        avoid_reason: recall.map(AvoidReason::Reclaimed).or(in_use),
        live: LiveNode { withheld_cpus, memory_available_bytes, is_reclaimed_by_owner },
    }
}

/// Computes a node's load. If the nodes offer more CPUs or memory than the machine has, its real
/// use of that resource is ignored, since the overcommit is deliberate.
fn load(node: &Inventory, machine: &MachineTotals, digest: &Digest, has_choice: bool) -> NodeLoad {
    if let Some(spare) = digest.spare.filter(|_| node.has_owner) {
        return workstation_load(node, spare);
    }
    let on_machine = f64::from(digest.cpu_used_cores.unwrap_or(0.0)) - machine.job_cpu_cores;
    let on_own_cpus = digest.offered_used_cores.map(|used| f64::from(used - digest.job_cpu_cores));
    let foreign_cpu_cores = on_own_cpus.unwrap_or(on_machine).min(on_machine).max(0.0);
    let least = MIN_LOAD_CORES.max(MIN_LOAD_FRACTION * f64::from(node.offered_cpus));
    let is_busy = has_choice
        && machine.offered_cpus <= u64::from(node.hardware.cpus)
        && foreign_cpu_cores >= least;

    let total = node.hardware.memory_bytes;
    let available = digest.memory_available_bytes.filter(|_| machine.offered_memory_bytes <= total);
    let short =
        available.filter(|&bytes| (bytes as f64) < MIN_AVAILABLE_MEMORY_FRACTION * total as f64);
    let avoid_reason = short
        .map(AvoidReason::ShortOfMemory)
        .or(is_busy.then_some(AvoidReason::Busy(foreign_cpu_cores)));
    let withheld_cpus = match avoid_reason {
        Some(AvoidReason::ShortOfMemory(_)) => node.offered_cpus,
        Some(AvoidReason::Busy(cores)) => cores.round() as u32,
        _ => 0,
    };
    NodeLoad {
        foreign_cpu_cores,
        avoid_reason,
        live: LiveNode {
            withheld_cpus,
            memory_available_bytes: available,
            is_reclaimed_by_owner: false,
        },
    }
}

/// Reads the nodes' heartbeats.
pub(crate) struct Liveness {
    pub(crate) mesh: Arc<Mesh>,
    /// Whether load from outside Anthill's jobs may keep jobs off a node. False on a one-node local
    /// cluster, where there is nowhere else to run them.
    pub(crate) has_choice: bool,
}

impl Liveness {
    /// Returns the load of each node that is currently reporting.
    pub(crate) fn node_loads(&self, scheduler: &Scheduler) -> BTreeMap<Name, NodeLoad> {
        let mut machines = HashMap::<&str, MachineTotals>::new();
        let mut reporting = Vec::new();
        for (name, node) in scheduler.nodes() {
            let machine = machines.entry(&node.inventory.boot).or_default();
            let offered = node.inventory.offered_memory_bytes;
            machine.offered_memory_bytes = machine.offered_memory_bytes.saturating_add(offered);
            machine.offered_cpus += u64::from(node.inventory.offered_cpus);
            if let Some(mut heartbeat) = self.fresh_heartbeat(name) {
                if let Some(spare) = &mut heartbeat.digest.spare {
                    let promised =
                        (node.allocated().memory_bytes as u64).saturating_sub(spare.taken_bytes);
                    spare.memory_bytes = spare.memory_bytes.saturating_sub(promised);
                }
                machine.job_cpu_cores += f64::from(heartbeat.digest.job_cpu_cores);
                reporting.push((name, &node.inventory, heartbeat.digest));
            }
        }
        let node_loads = reporting.into_iter().map(|(name, node, digest)| {
            (name.clone(), load(node, &machines[node.boot.as_str()], &digest, self.has_choice))
        });
        node_loads.collect()
    }

    pub(crate) fn live_nodes(&self, scheduler: &Scheduler) -> BTreeMap<Name, LiveNode> {
        self.node_loads(scheduler).into_iter().map(|(name, load)| (name, load.live)).collect()
    }

    pub(crate) fn node_timeout(&self) -> Duration {
        Duration::from_secs(self.mesh.settings().policy.node_timeout_seconds)
    }

    /// How long a node has been silent, or `None` if it is reporting. Silence counts only while this
    /// collector has been leader; otherwise an outage of the collectors would look like one of every
    /// node.
    pub(crate) fn silence(&self, node: &Name, led_for: Duration) -> Option<Duration> {
        match self.mesh.live().heartbeat(node) {
            Some(last) if last.is_fresh() => None,
            last => Some(last.map_or(led_for, |last| last.age().min(led_for))),
        }
    }

    pub(crate) fn fresh_heartbeat(&self, node: &Name) -> Option<NodeHeartbeat> {
        self.mesh.live().heartbeat(node).filter(NodeHeartbeat::is_fresh)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::node::Hardware;

    use super::*;

    #[test]
    fn a_node_is_avoided_for_others_load_or_for_lack_of_memory_and_not_for_its_jobs() {
        let hardware = Hardware { cpus: 64, memory_bytes: 1000, ..Hardware::default() };
        let node = Inventory { offered_cpus: 64, hardware, ..Inventory::default() };
        let withheld = |offered_cpus, used: f32, available| {
            let machine =
                MachineTotals { offered_cpus, offered_memory_bytes: 1000, job_cpu_cores: 20.0 };
            let cpu_used_cores = Some(used);
            let memory_available_bytes = Some(available);
            let digest = Digest { cpu_used_cores, memory_available_bytes, ..Digest::default() };
            load(&node, &machine, &digest, true).live.withheld_cpus
        };
        assert_eq!([22.0, 30.2].map(|used| withheld(64, used, 500)), [0, 10]);
        assert_eq!(withheld(64, 20.0, 10), 64);
        assert_eq!(withheld(128, 60.0, 500), 0, "two such nodes on one machine");
    }
}
