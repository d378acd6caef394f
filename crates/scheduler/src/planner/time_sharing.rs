//! Places a job on CPUs where it takes turns with other jobs. The jobs that run in the same turn
//! form a *row*, and no two jobs in a row share a CPU.

use std::collections::BTreeSet;

use anthill_protocol::Name;
use anthill_protocol::job::time_sharing::TimeShareSlot;

use super::free_capacity::{FreeCapacity, NodeCapacity};
use super::queue_order::QueueEntry;
use crate::state::calendar::Occupancy;
use crate::state::demand::{Amount, Arrangement, Demand};
use crate::state::time_sharing::time_share;

impl FreeCapacity<'_> {
    /// Finds the first row in which the job fits by sharing other rows' CPUs, and its placement
    /// there. The `preferred` nodes are tried first.
    pub(crate) fn place_time_shared(
        &self,
        entry: &QueueEntry,
        demand: &Demand,
        preferred: &BTreeSet<&Name>,
    ) -> Option<(u32, Arrangement)> {
        let requested = &entry.job.record.resources;
        let partition = self.partition(entry);
        let rows = partition.time_sharing.jobs_per_cpu;
        let among = |is_open: &dyn Fn(&NodeCapacity) -> bool| {
            let mut time_shares = (0..rows).map_while(|row| time_share(requested, partition, row));
            time_shares.find_map(|mut time_share| {
                if let Some(choice) = entry.choice {
                    time_share.partition.clone_from(&choice.name);
                }
                let available = |node_capacity: &NodeCapacity| {
                    if is_open(node_capacity) {
                        self.available_in_row(node_capacity, &time_share, demand, entry.occupancy)
                    } else {
                        Amount::default()
                    }
                };
                Some((time_share.row, self.arrange(entry, demand, available)?))
            })
        };
        let near = (!preferred.is_empty())
            .then(|| among(&|node_capacity| preferred.contains(node_capacity.name)));
        near.flatten().or_else(|| among(&|_| true))
    }

    /// Returns what a node has available in a row. The node's holdings do not include this pass's
    /// starts, so a node that the pass has changed shares nothing until the next pass.
    fn available_in_row(
        &self,
        node_capacity: &NodeCapacity,
        time_share: &TimeShareSlot,
        demand: &Demand,
        occupancy: Occupancy,
    ) -> Amount {
        self.count_checks(8 * node_capacity.node.holdings.len());
        let more = node_capacity
            .node
            .shareable_amount(Some(time_share).filter(|_| !node_capacity.has_changed));
        node_capacity.unclaimed(node_capacity.free_for(demand) + more, occupancy)
    }
}
