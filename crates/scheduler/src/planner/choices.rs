//! Chooses among a job's partitions, and chooses a number of nodes from its range.

use super::pass::{Attempting, SchedulingPass};
use super::queue_order::QueueEntry;
use crate::state::choices::fitting_node_counts;
use crate::state::wait_reason::WaitReason;

impl<'a> SchedulingPass<'a> {
    /// Considers a job in those of its partitions that share one tier. The job starts in the first
    /// that has room. Only if none has does it preempt other jobs or claim nodes.
    pub(super) fn place_in_any(
        &mut self,
        entries: &[QueueEntry<'a>],
        on_pending: &mut impl FnMut(QueueEntry<'a>, Option<WaitReason>),
    ) {
        let Some(id) = entries.first().map(|entry| entry.id) else { return };
        if self.settled.contains(&id) {
            return;
        }
        if self.start_in_any(entries) {
            self.settled.insert(id);
            return;
        }
        for entry in entries {
            // A job that is preempting others, or is at a limit of its owners, gains nothing from
            // its other partitions.
            let is_settled = match self.place(entry, Attempting::StartOrMakeRoom) {
                Ok(()) => true,
                Err(reason) => {
                    on_pending(*entry, reason);
                    matches!(
                        reason,
                        Some(
                            WaitReason::Preempting
                                | WaitReason::UserLimit(_)
                                | WaitReason::AccountLimit(_)
                                | WaitReason::QosLimit(..)
                        )
                    )
                }
            };
            if is_settled {
                self.settled.insert(id);
                return;
            }
        }
    }

    /// Starts the job in the first of these partitions that has room, and returns whether one had.
    fn start_in_any(&mut self, entries: &[QueueEntry<'a>]) -> bool {
        let try_each = |pass: &mut Self| {
            entries.iter().any(|entry| pass.place(entry, Attempting::Start).is_ok())
        };
        let id = entries[0].id;
        if !self.claimants.contains(&id) {
            return try_each(self);
        }
        // The job may use the nodes that it has claimed in a higher tier. Other jobs may not, so
        // their failure to fit does not show that this job will fail too.
        let own = self.capacity.nodes.iter_mut().enumerate().filter_map(|(index, node)| {
            Some((index, node.claim.take_if(|claim| claim.job == id)?))
        });
        let node_claims: Vec<_> = own.collect();
        let license_claims = self.licenses.lift_claims(id);
        let unplaced = std::mem::take(&mut self.unplaced);
        let has_started = try_each(self);
        self.unplaced = unplaced;
        if !has_started {
            self.licenses.restore(license_claims);
            for (index, claim) in node_claims {
                self.capacity.nodes[index].claim = Some(claim);
            }
        }
        has_started
    }

    /// Sizes a job with a range of nodes to the most nodes that it can start on now, or the fewest
    /// if it prefers that. A job that cannot start keeps the size that it waits with.
    pub(super) fn with_best_node_count(&mut self, entry: &QueueEntry<'a>) -> QueueEntry<'a> {
        let requested = &entry.job.record.resources;
        let Some(range) = requested.node_range else { return *entry };
        if !self.may_fit(entry) {
            return *entry;
        }
        let mut counts = fitting_node_counts(requested, self.capacity.fits_now(entry));
        let most = self.capacity.max_nodes(entry).unwrap_or(u32::MAX);
        counts.retain(|&nodes| nodes <= most);
        if range.prefers_fewest {
            counts.truncate(1);
        }
        // Every count fits on the nodes, but the higher ones may exceed a limit.
        let demand_on = |nodes: u32| entry.demand.on_nodes(requested, nodes);
        let allowed =
            counts.partition_point(|&nodes| self.try_place(entry, demand_on(nodes)).is_ok());
        let best = counts.get(allowed.saturating_sub(1));
        best.map_or(*entry, |&nodes| QueueEntry { demand: demand_on(nodes), ..*entry })
    }
}
