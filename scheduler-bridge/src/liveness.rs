//! What the nodes' latest samples mean for placement. The scheduler and `anthill nodes` both get
//! their view from here.

use std::collections::{BTreeMap, HashMap};

use anthill_protocol::Name;
use anthill_protocol::node::{Digest, Inventory};
use anthill_protocol::owner::{Recall, Spare};
use anthill_protocol::units::format_size;
use anthill_scheduler::{LiveNode, Scheduler};

use crate::Bridge;

/// Daemons and the kernel's work for jobs are foreign too, and must not cost a node its jobs. So
/// load counts from most of one CPU, or on a large node, from this share of them.
const LEAST_LOAD_CORES: f64 = 0.6;
const LEAST_LOAD_SHARE: f64 = 0.1;
/// With less of its memory available than this, a node takes no jobs at all.
const LEAST_MEMORY_SHARE: f64 = 0.02;

#[derive(Debug, Clone, Copy, PartialEq, thiserror::Error)]
pub(crate) enum Complaint {
    #[error("work that is not Anthill's is using {0:.1} of its CPUs")]
    Busy(f64),
    #[error("it is short of memory, with {} available", format_size(*.0))]
    ShortOfMemory(u64),
    #[error("its owner is using {0:.1} of its CPUs")]
    Owner(f64),
    #[error(transparent)]
    Recalled(Recall),
}

pub(crate) struct Load {
    pub(crate) foreign_cpu_cores: f64,
    pub(crate) complaint: Option<Complaint>,
    pub(crate) live: LiveNode,
}

/// The sum over the nodes that share one machine, as a local cluster's do.
#[derive(Default)]
struct Machine {
    offered_cpus: u64,
    offered_memory_bytes: u64,
    job_cpu_cores: f64,
}

/// A workstation's agent has decided already.
fn left_by_owner(node: &Inventory, spare: Spare) -> Load {
    let Spare { recall, owner_cpu_cores, cpus, memory_bytes, .. } = spare;
    let foreign_cpu_cores = f64::from(owner_cpu_cores).max(0.0);
    let withheld_cpus = node.offered_cpus.saturating_sub(if recall.is_some() { 0 } else { cpus });
    let in_use = (withheld_cpus > 0).then_some(Complaint::Owner(foreign_cpu_cores));
    let (memory_available_bytes, is_recalled) = (Some(memory_bytes), recall.is_some());
    Load {
        foreign_cpu_cores,
        complaint: recall.map(Complaint::Recalled).or(in_use),
        live: LiveNode { withheld_cpus, memory_available_bytes, is_recalled },
    }
}

/// Whoever offered more than the machine has did not mean its real state to count.
fn load(node: &Inventory, machine: &Machine, digest: &Digest, has_choice: bool) -> Load {
    if let Some(spare) = digest.spare.filter(|_| node.has_owner) {
        return left_by_owner(node, spare);
    }
    let on_machine = f64::from(digest.cpu_used_cores.unwrap_or(0.0)) - machine.job_cpu_cores;
    let on_own_cpus = digest.offered_used_cores.map(|used| f64::from(used - digest.job_cpu_cores));
    let foreign_cpu_cores = on_own_cpus.unwrap_or(on_machine).min(on_machine).max(0.0);
    let least = LEAST_LOAD_CORES.max(LEAST_LOAD_SHARE * f64::from(node.offered_cpus));
    let is_busy = has_choice
        && machine.offered_cpus <= u64::from(node.hardware.cpus)
        && foreign_cpu_cores >= least;

    let total = node.hardware.memory_bytes;
    let available = digest.memory_available_bytes.filter(|_| machine.offered_memory_bytes <= total);
    let short = available.filter(|&bytes| (bytes as f64) < LEAST_MEMORY_SHARE * total as f64);
    let complaint = short
        .map(Complaint::ShortOfMemory)
        .or(is_busy.then_some(Complaint::Busy(foreign_cpu_cores)));
    let withheld_cpus = match complaint {
        Some(Complaint::ShortOfMemory(_)) => node.offered_cpus,
        Some(Complaint::Busy(cores)) => cores.round() as u32,
        _ => 0,
    };
    Load {
        foreign_cpu_cores,
        complaint,
        live: LiveNode { withheld_cpus, memory_available_bytes: available, is_recalled: false },
    }
}

impl Bridge {
    /// Of the nodes that are reporting now.
    pub(crate) fn loads(&self, scheduler: &Scheduler) -> BTreeMap<Name, Load> {
        let mut machines = HashMap::<&str, Machine>::new();
        let mut reporting = Vec::new();
        for (name, node) in scheduler.nodes() {
            let machine = machines.entry(&node.inventory.boot).or_default();
            let offered = node.inventory.offered_memory_bytes;
            machine.offered_memory_bytes = machine.offered_memory_bytes.saturating_add(offered);
            machine.offered_cpus += u64::from(node.inventory.offered_cpus);
            if let Some(mut seen) = self.fresh_sighting(name) {
                if let Some(spare) = &mut seen.digest.spare {
                    let promised =
                        (node.allocated().memory_bytes as u64).saturating_sub(spare.taken_bytes);
                    spare.memory_bytes = spare.memory_bytes.saturating_sub(promised);
                }
                machine.job_cpu_cores += f64::from(seen.digest.job_cpu_cores);
                reporting.push((name, &node.inventory, seen.digest));
            }
        }
        // Someone who runs a job on their own machine has chosen it, whatever else it is doing.
        let has_choice = self.config.declared.as_ref().is_none_or(|local| local.nodes.len() > 1);
        let loads = reporting.into_iter().map(|(name, node, digest)| {
            (name.clone(), load(node, &machines[node.boot.as_str()], &digest, has_choice))
        });
        loads.collect()
    }

    pub(crate) fn live_nodes(&self, scheduler: &Scheduler) -> BTreeMap<Name, LiveNode> {
        self.loads(scheduler).into_iter().map(|(name, load)| (name, load.live)).collect()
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
            let machine = Machine { offered_cpus, offered_memory_bytes: 1000, job_cpu_cores: 20.0 };
            let (cpu_used_cores, memory_available_bytes) = (Some(used), Some(available));
            let digest = Digest { cpu_used_cores, memory_available_bytes, ..Digest::default() };
            load(&node, &machine, &digest, true).live.withheld_cpus
        };
        assert_eq!([22.0, 30.2].map(|used| withheld(64, used, 500)), [0, 10]);
        assert_eq!(withheld(64, 20.0, 10), 64);
        assert_eq!(withheld(128, 60.0, 500), 0, "two such nodes on one machine");
    }
}
