//! Chooses which lower-tier jobs to preempt so that a waiting job can start.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::config::rules::Preemption;
use anthill_protocol::{AttemptId, JobId};

use super::free_capacity::{CapacityProjection, FreeCapacity};
use super::queue_order::QueueEntry;
use crate::state::demand::Amount;
use crate::state::{Job, Scheduler};

struct Victim<'a> {
    job: &'a Job,
    node_index: usize,
    frees: Amount,
    /// The job's CPUs on this node, if other jobs may time-share them.
    shared_slots: Vec<u32>,
}

impl Scheduler {
    /// Lists the jobs that could be preempted: first those that are stopping anyway, then by lowest
    /// tier, then most recently started.
    fn preemption_candidates(
        &self,
        capacity: &FreeCapacity,
        projection: &CapacityProjection,
        tier: i32,
        is_leaving: impl Fn(&Job) -> bool,
    ) -> Vec<Victim<'_>> {
        let mut candidates = Vec::new();
        for node_index in
            (0..capacity.nodes.len()).filter(|&node_index| projection.free[node_index].is_some())
        {
            capacity.count_checks(16 * capacity.nodes[node_index].node.holdings.len());
            let holdings = capacity.nodes[node_index].node.holdings.iter();
            for (id, holding) in
                holdings.filter(|(id, it)| it.reservation.is_none() && !id.is_reservation())
            {
                let job = &self.jobs[id];
                let Some(partition) = self.rules.partitions.get(&job.record.resources.partition)
                else {
                    continue;
                };
                let frees = match partition.preemption {
                    _ if is_leaving(job) => holding.in_use(),
                    _ if partition.tier >= tier || holding.is_suspended => continue,
                    Preemption::Off => continue,
                    Preemption::Requeue => holding.amount,
                    Preemption::Suspend => {
                        Amount { cpus: holding.amount.cpus, ..Amount::default() }
                    }
                };
                let order =
                    (!is_leaving(job), partition.tier, Reverse((job.record.started_at, *id)));
                let is_time_shared = holding.time_share.is_some() && !holding.is_suspended;
                let shared_slots = holding.slots().take_while(|_| is_time_shared).collect();
                candidates.push((order, Victim { job, node_index, frees, shared_slots }));
            }
        }
        candidates.sort_by_key(|(order, _)| *order);
        // A time-shared CPU is freed only when the last of its jobs is preempted.
        let mut gone = BTreeSet::new();
        for (_, Victim { job, node_index, frees, shared_slots }) in
            candidates.iter_mut().filter(|(_, one)| !one.shared_slots.is_empty())
        {
            gone.insert((*node_index, job.record.id));
            let holdings = capacity.nodes[*node_index].node.holdings.iter();
            let staying = holdings
                .filter(|(id, held)| !held.is_suspended && !gone.contains(&(*node_index, **id)));
            let kept: BTreeSet<u32> = staying.flat_map(|(_, held)| held.slots()).collect();
            frees.cpus = shared_slots.iter().filter(|slot| !kept.contains(slot)).count() as i64;
        }
        candidates.into_iter().map(|(_, victim)| victim).collect()
    }

    /// Claims nodes for the job and returns the attempts to preempt on them, or `None` if
    /// preemption would not free enough. `license_holders` are being preempted already, for their
    /// licenses.
    pub(crate) fn preempt_for(
        &self,
        entry: &QueueEntry,
        capacity: &mut FreeCapacity,
        license_holders: &BTreeSet<JobId>,
        now_ms: i64,
    ) -> Option<Vec<AttemptId>> {
        let mut projection = CapacityProjection::new(capacity, entry, |node_index| {
            capacity.nodes[node_index]
                .claim
                .is_none()
                .then(|| capacity.nodes[node_index].free_for(&entry.demand))
        });
        for one in
            capacity.reservation_changes(entry, now_ms).iter().take_while(|one| one.at_ms <= now_ms)
        {
            projection.release(one.node_index, one.amount);
        }
        let is_leaving = |job: &Job| job.is_stopping() || license_holders.contains(&job.record.id);
        let mut candidates = Vec::new();
        if license_holders.is_empty() || !projection.is_enough() {
            candidates = self.preemption_candidates(capacity, &projection, entry.tier, is_leaving);
            let enough = candidates.iter().position(|victim| {
                projection.release(victim.node_index, victim.frees);
                projection.is_enough()
            })?;
            candidates.truncate(enough + 1);
        }
        let most = capacity.max_nodes(entry).unwrap_or(u32::MAX) as usize;
        let chosen = projection.arrange().filter(|chosen| chosen.len() <= most)?;

        // Spare any victim that turns out not to be needed. Go through the candidates in reverse,
        // so that those in the highest tier are spared first.
        let tasks: BTreeMap<usize, u32> = chosen.iter().copied().collect();
        let mut free = projection.free;
        let mut seen = BTreeSet::<JobId>::new();
        let mut preempted = Vec::new();
        let mut needed = BTreeSet::new();
        for Victim { job, node_index, frees, shared_slots } in
            candidates.into_iter().rev().filter(|one| !is_leaving(one.job))
        {
            let (Some(&tasks), Some(left)) = (tasks.get(&node_index), &mut free[node_index]) else {
                continue;
            };
            let is_in_the_way =
                shared_slots.iter().any(|slot| needed.contains(&(node_index, *slot)));
            if !is_in_the_way
                && entry.demand.fit(*left - frees, capacity.nodes[node_index].offered_cpus) >= tasks
            {
                *left -= frees;
            } else {
                needed.extend(shared_slots.into_iter().map(|slot| (node_index, slot)));
                preempted.extend(seen.insert(job.record.id).then(|| job.record.attempt_id()));
            }
        }
        let free = chosen.iter().filter_map(|&(node_index, _)| free[node_index]).collect();
        capacity.claim(entry, &chosen, free, now_ms);
        Some(preempted)
    }
}
