//! Time sharing: lets the jobs of a partition share CPUs, in rows that run alternately.
//!
//! A shared CPU is counted once, against whichever of its jobs may keep it longest. Free capacity,
//! now and in the future, therefore stays a plain sum for backfill and reservations.

use std::collections::BTreeSet;

use anthill_protocol::Name;
use anthill_protocol::config::rules::Partition;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::time_sharing::TimeShareSlot;

use super::free_capacity::{FreeCapacity, NodeCapacity};
use super::priority::QueueEntry;
use crate::reservations::calendar::Occupancy;
use crate::state::demand::{Amount, Arrangement, Demand};
use crate::state::node::{Holding, Node};

pub(crate) const MAX_JOBS_PER_CPU: u32 = 8;

/// Returns the job's time-sharing assignment in `row`, or `None` if the job does not time-share.
pub(crate) fn time_share(
    requested: &Resources,
    partition: &Partition,
    row: u32,
) -> Option<TimeShareSlot> {
    let is_excluded =
        requested.exclusive || requested.shares_cpus || requested.reservation.is_some();
    let terms = partition.time_sharing;
    (terms.is_enabled() && row < terms.jobs_per_cpu && !is_excluded).then(|| TimeShareSlot {
        partition: requested.partition.clone(),
        terms,
        row,
    })
}

impl Holding {
    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.cpu_slots.iter().cloned().flatten()
    }

    pub(crate) fn alternates_with(&self, time_share: Option<&TimeShareSlot>) -> bool {
        self.time_share
            .as_deref()
            .zip(time_share)
            .is_some_and(|(ours, theirs)| ours.alternates_with(theirs))
    }
}

impl Node {
    /// Recounts the shared CPUs. Call this whenever a time-sharing holding is added, removed or
    /// changed.
    pub(crate) fn count_shared_cpus(&mut self) {
        let sharing = self.holdings.values_mut().filter(|held| held.time_share.is_some());
        let mut sharing: Vec<&mut Holding> = sharing.collect();
        sharing.sort_by_key(|held| (held.is_suspended, std::cmp::Reverse(held.until_ms)));
        let mut counted = BTreeSet::new();
        for held in sharing {
            held.shared_cpus = held.slots().filter(|&slot| !counted.insert(slot)).count() as i64;
        }
    }

    /// Returns the CPUs that are in use, but only by jobs in other rows.
    pub(crate) fn shareable_slots(&self, time_share: &TimeShareSlot) -> BTreeSet<u32> {
        let (partners, others): (Vec<_>, Vec<_>) =
            self.holdings.values().partition(|held| held.alternates_with(Some(time_share)));
        let running = partners.into_iter().filter(|held| !held.is_suspended);
        let mut slots: BTreeSet<u32> = running.flat_map(Holding::slots).collect();
        others.into_iter().flat_map(Holding::slots).for_each(|slot| _ = slots.remove(&slot));
        slots
    }

    /// Returns the CPUs that a job in this row could share, in addition to the free ones.
    pub(crate) fn shareable_amount(&self, time_share: Option<&TimeShareSlot>) -> Amount {
        Amount {
            cpus: time_share.map_or(0, |it| self.shareable_slots(it).len() as i64),
            ..Amount::default()
        }
    }
}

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
            time_shares.find_map(|time_share| {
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
