//! What a job with a range of nodes, or with several partitions, needs under each of its choices.

use std::cmp::Reverse;

use anthill_protocol::job::choices::PartitionChoice;
use anthill_protocol::job::resources::Resources;

use super::demand::{Demand, signed_bytes};

impl Demand {
    /// Returns the demand of a job with a range of nodes, if it gets `nodes` of them.
    pub(crate) fn on_nodes(mut self, requested: &Resources, nodes: u32) -> Self {
        if let Some(range) = requested.node_range {
            self.nodes = Some(nodes);
            self.tasks = range.tasks_on(nodes, requested.tasks).unwrap_or(nodes);
        }
        self
    }

    /// Returns the job's demand in one of its several partitions.
    pub(crate) fn in_partition(mut self, requested: &Resources, choice: &PartitionChoice) -> Self {
        if let Some(bytes) = choice.memory_per_cpu_bytes {
            self.memory_per_cpu_bytes = signed_bytes(bytes);
        }
        choice.fewest_nodes.map_or(self, |nodes| self.on_nodes(requested, nodes))
    }
}

/// Lists the numbers of nodes in the job's range over which its tasks can be spread evenly, lowest
/// first. `fits` says how many tasks each node has room for.
///
/// Every number is tried, because a fixed number of tasks may fit on four nodes and on two, but not
/// on three.
pub(crate) fn fitting_node_counts(requested: &Resources, mut fits: Vec<u32>) -> Vec<u32> {
    let Some(range) = requested.node_range else { return Vec::new() };
    fits.sort_unstable_by_key(|&fit| Reverse(fit));
    let have_room = |nodes: u32, tasks: u32| nodes == 0 || fits[nodes as usize - 1] >= tasks;
    let counts = (range.fewest.max(1)..=range.most.min(fits.len() as u32)).filter(|&nodes| {
        let tasks = range.tasks_on(nodes, requested.tasks).unwrap_or(nodes);
        let each = tasks / nodes;
        each > 0 && have_room(nodes, each) && have_room(tasks % nodes, each.saturating_add(1))
    });
    counts.collect()
}
