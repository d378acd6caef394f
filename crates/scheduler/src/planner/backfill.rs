//! Backfill: claims nodes for a job that cannot start yet.
//!
//! Lower-priority jobs may still use those nodes if they will end before the claim begins, or if
//! they take only what the waiting job leaves over.

use super::free_capacity::{CapacityProjection, Claim, FreeCapacity};
use super::queue_order::QueueEntry;
use crate::state::NEVER;
use crate::state::demand::{Amount, Arrangement};

impl FreeCapacity<'_> {
    /// Claims the unclaimed nodes on which the job can start soonest, and returns when that is.
    /// Claims nothing if the job could never fit on them. `ready_ms` is when the job's licenses will
    /// be free. If that is `NEVER`, this only checks that the job could fit.
    pub(crate) fn claim_earliest(
        &mut self,
        entry: &QueueEntry,
        now_ms: i64,
        ready_ms: i64,
    ) -> Option<i64> {
        let mut projection = CapacityProjection::new(self, entry, |candidate| {
            self.nodes[candidate]
                .claim
                .is_none()
                .then(|| self.nodes[candidate].free_for(&entry.demand))
        });
        if projection.free.iter().all(Option::is_none) {
            return None;
        }
        let mut from_ms = ready_ms;
        let mut releases = self.releases(now_ms);
        if !self.reserved_nodes.is_empty() {
            releases.extend(self.reservation_changes(entry, now_ms));
            releases.sort_by_key(|release| release.at_ms);
        }
        for release in releases {
            if projection.is_enough()
                && release.at_ms > from_ms
                && self.is_within_limits(entry, &projection)
            {
                break;
            }
            projection.release(release.node_index, release.amount);
            from_ms = from_ms.max(release.at_ms);
        }
        let chosen = projection.arrange()?;
        // Nodes would stand idle indefinitely for a job whose licenses are held by jobs with no
        // time limit.
        if ready_ms == NEVER {
            return Some(NEVER);
        }
        // If the job must wait for jobs that have no time limit, plan with what is free now, not
        // with what will be free once they have all ended. Otherwise every pass would find the same
        // future spare capacity and backfill more jobs into it, and the waiting job might never
        // start.
        let free = |candidate: usize| {
            projection.free[candidate]
                .filter(|_| from_ms != NEVER)
                .unwrap_or(self.nodes[candidate].free_for(&entry.demand))
        };
        let free = chosen.iter().map(|&(candidate, _)| free(candidate)).collect();
        self.claim(entry, &chosen, free, from_ms);
        Some(from_ms)
    }

    fn is_within_limits(&self, entry: &QueueEntry, projection: &CapacityProjection) -> bool {
        let most = self.max_nodes(entry).filter(|_| entry.demand.nodes.is_none());
        most.is_none_or(|most| {
            self.is_over_budget()
                || projection.arrange().is_some_and(|chosen| chosen.len() <= most as usize)
        })
    }

    /// Claims the chosen nodes from `from_ms`. `free` is what each of them will have free by then.
    pub(crate) fn claim(
        &mut self,
        entry: &QueueEntry,
        chosen: &Arrangement,
        free: Vec<Amount>,
        from_ms: i64,
    ) {
        for (&(candidate, tasks), free) in chosen.iter().zip(free) {
            let candidate = &mut self.nodes[candidate];
            let spare = free - entry.demand.amount(tasks, candidate.offered_cpus);
            candidate.claim = Some(Claim { job: entry.job.record.id, from_ms, spare });
        }
    }

    /// Claims every node that the job could use, so that no later job overtakes it. This is
    /// first-come, first-served scheduling without backfill. Returns whether there was any such node.
    pub(crate) fn claim_all(&mut self, entry: &QueueEntry) -> bool {
        let usable = self.eligible_nodes(entry).filter(|&candidate| {
            self.nodes[candidate].claim.is_none() && self.may_run(candidate, entry)
        });
        let usable: Vec<usize> = usable.collect();
        for &candidate in &usable {
            let claim =
                Claim { job: entry.job.record.id, from_ms: NEVER, spare: Amount::default() };
            self.nodes[candidate].claim = Some(claim);
        }
        !usable.is_empty()
    }
}
