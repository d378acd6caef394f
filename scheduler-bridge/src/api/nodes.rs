//! Builds the node views that users see, by combining heartbeats with the committed state.

use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::rpc::request::DrainState;
use anthill_scheduler::Node;
use anthill_transport::mesh::live::NodeHeartbeat;
use jiff::Timestamp;

use super::Api;
use crate::auth::caller::Caller;

pub(crate) fn node_state(node: &Node, is_reporting: bool) -> MachineState {
    match &node.drain_state {
        Some(DrainState { is_down: true, .. }) => MachineState::Down,
        _ if !is_reporting => MachineState::Unreachable,
        Some(_) if node.holdings.is_empty() => MachineState::Drained,
        Some(_) => MachineState::Draining,
        None => MachineState::Up,
    }
}

fn hundredths(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}

impl Api {
    pub(crate) fn node_views(&self, caller: &Caller) -> Vec<NodeView> {
        let may_see = self.auth.may_see(caller);
        let is_admin = self.auth.is_admin(caller);
        let scheduler = self.consensus.scheduler();
        let loads = self.liveness.node_loads(&scheduler);
        let now = Timestamp::now();
        let views = scheduler.nodes().iter().map(|(name, node)| {
            let last = self.mesh.live().heartbeat(name);
            let fresh = last.as_ref().filter(|heartbeat| heartbeat.is_fresh());
            let cpu_used_cores = fresh.and_then(|heartbeat| heartbeat.digest.cpu_used_cores);
            let load = loads.get(name);
            let allocated = node.allocated();
            let foreign = cpu_used_cores.and(load).map(|load| load.foreign_cpu_cores);
            let open = load.filter(|_| node.drain_state.is_none());
            let jobs = node
                .holdings
                .keys()
                .filter(|id| !id.is_reservation())
                .filter_map(|id| scheduler.jobs().get(id));
            let partitions =
                scheduler.rules().partitions.iter().filter(|(_, one)| one.contains(name));
            NodeView {
                name: name.clone(),
                state: node_state(node, fresh.is_some()),
                avoided: open.is_none_or(|load| load.live.withheld_cpus > 0),
                reason: match (&node.drain_state, load) {
                    (Some(drain_state), _) => Some(drain_state.reason.clone()),
                    (None, Some(load)) => load.avoid_reason.map(|why| why.to_string()),
                    (None, None) => Some("its agent is not reporting".into()),
                },
                drained_by: node.drain_stamp.as_ref().and_then(|stamp| stamp.by.clone()),
                drained_at: node.drain_stamp.as_ref().map(|stamp| stamp.at),
                seen_at: last.as_ref().map(|heartbeat| heartbeat.at),
                cpus: node.inventory.offered_cpus,
                cpus_allocated: allocated.cpus as u32,
                cpus_free: open
                    .map_or(0, |load| node.usable_at(&load.live, now).cpus.max(0) as u32),
                cpu_used_cores: cpu_used_cores.map(f64::from).map(hundredths),
                foreign_cpu_cores: foreign.map(hundredths),
                memory_bytes: node.inventory.offered_memory_bytes,
                memory_allocated_bytes: allocated.memory_bytes as u64,
                gpus: node.inventory.gpus,
                gpus_allocated: allocated.gpus as u32,
                tmp_bytes: node.inventory.tmp_bytes,
                features: node.inventory.features.clone(),
                partitions: partitions.map(|(name, _)| name.clone()).collect(),
                pins_cpus: !node.inventory.numa_cpus.is_empty(),
                memory_available_bytes: fresh
                    .and_then(|heartbeat| heartbeat.digest.memory_available_bytes),
                jobs: jobs.filter(|job| may_see(&job.record)).map(|job| job.record.id).collect(),
                reservations: node.reservations_begun_by(now).collect(),
                workstation: node.is_workstation,
                trusted: self.auth.is_trusted_node(name),
                recalled: fresh.and_then(|heartbeat| heartbeat.digest.spare?.recall),
                containment: node.inventory.containment,
                clock_skew_seconds: fresh.map(NodeHeartbeat::clock_skew_seconds),
                hardware: node.inventory.hardware.clone(),
                problems: fresh
                    .filter(|_| is_admin)
                    .map_or(Vec::new(), |heartbeat| heartbeat.digest.problems.clone()),
            }
        });
        views.collect()
    }
}
