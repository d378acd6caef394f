//! Works out why each pending job is waiting. The reasons depend on live node state, so they are
//! never committed.

use std::collections::{BTreeMap, HashMap};

use anthill_protocol::job::JobState;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;

use super::free_capacity::{FreeCapacity, NodeCapacity};
use super::pass::{SchedulingPass, job_shape};
use super::queue_order::QueueEntry;
use crate::state::demand::{Amount, Arrangement, Demand};
use crate::state::node::LiveNode;
use crate::state::wait_reason::WaitReason;
use crate::state::{NEVER, Scheduler};

#[derive(Debug, Default)]
pub struct PendingReasons {
    pub reasons: HashMap<JobId, WaitReason>,
}

impl Scheduler {
    pub fn pending_reasons(
        &self,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
    ) -> PendingReasons {
        let mut waiting = Vec::new();
        let SchedulingPass { capacity, .. } =
            SchedulingPass::run(self, live, now, |entry, reason| waiting.push((entry, reason)));
        let mut pending_reasons = PendingReasons { reasons: HashMap::with_capacity(waiting.len()) };
        for (&id, job) in self.jobs.iter().filter(|(_, job)| job.record.state == JobState::Pending)
        {
            let of_array = || self.jobs.get(&id.index().map(|_| id.submission())?)?.awaits.first();
            let awaited = job.awaits.first().or_else(of_array);
            pending_reasons
                .reasons
                .extend(awaited.map(|&first| (id, WaitReason::Dependency(first))));
        }

        capacity.reset_budget();
        let mut known = HashMap::new();
        for (entry, reason) in &waiting {
            let reason = reason.unwrap_or_else(|| match capacity.is_over_budget() {
                true => WaitReason::Priority,
                false => *known
                    .entry((
                        job_shape(entry),
                        (!capacity.reserved_nodes.is_empty()).then_some(entry.occupancy),
                    ))
                    .or_insert_with(|| diagnose_wait(&capacity, entry, now.as_millisecond())),
            });
            // A job that waits in several partitions gets the reason from the first one that it
            // could run in.
            let first = pending_reasons.reasons.entry(entry.id).or_insert(reason);
            if matches!(first, WaitReason::NoLiveNode | WaitReason::NotAllowedInPartition) {
                *first = reason;
            }
        }
        pending_reasons
    }
}

/// Returns the first reservation on the chosen nodes that blocks a job which would otherwise fit
/// there.
fn blocking_reservation(
    capacity: &FreeCapacity,
    entry: &QueueEntry,
    chosen: &Arrangement,
    now_ms: i64,
) -> Option<WaitReason> {
    let unreserved = |candidate: &NodeCapacity| {
        candidate.free_for(&entry.demand).min(candidate.calendar.spare(entry.occupancy))
    };
    if capacity.arrange(entry, &entry.demand, unreserved).is_some() {
        return None;
    }
    let bookings =
        chosen.iter().flat_map(|&(candidate, _)| &capacity.nodes[candidate].node.bookings);
    let (&id, first) = bookings.min_by_key(|(_, one)| one.from_ms)?;
    Some(match entry.occupancy.until_ms {
        _ if first.from_ms <= now_ms => WaitReason::Reserved(id),
        NEVER => WaitReason::UpcomingReservationNoTimeLimit(id),
        _ => WaitReason::UpcomingReservation(id),
    })
}

/// Returns the temporary disk space that the job asks for, if the job would fit now without it.
fn lacking_tmp_space(capacity: &FreeCapacity, entry: &QueueEntry) -> Option<u64> {
    let record = &entry.job.record;
    let bytes = record.resources.tmp_bytes?;
    let without = Resources { tmp_bytes: None, ..Resources::clone(&record.resources) };
    let fits = capacity.eligible_nodes(entry).filter_map(|index| {
        let candidate = &capacity.nodes[index];
        let fit = entry.demand.fit(candidate.free_for(&entry.demand), candidate.offered_cpus);
        candidate.node.is_allowed(candidate.name, &record.user, &without).then_some((index, fit))
    });
    entry.demand.arrange(fits).map(|_| bytes)
}

/// Finds which resource, claim or reservation keeps a job from being placed.
fn diagnose_wait(capacity: &FreeCapacity, entry: &QueueEntry, now_ms: i64) -> WaitReason {
    let demand = entry.demand;
    let fits = |demand: Demand, has: &dyn Fn(&NodeCapacity) -> Amount| {
        capacity.arrange(entry, &demand, has)
    };
    let unallocated = &|candidate: &NodeCapacity| candidate.free + candidate.withheld;
    let mut without_memory = demand;
    without_memory.memory_bytes = 0;
    without_memory.memory_per_cpu_bytes = 0;
    let mut cpus_alone = without_memory;
    cpus_alone.gpus = 0;
    if let Some(chosen) = fits(demand, &|candidate| candidate.free_for(&demand)) {
        let claim = chosen.iter().find_map(|&(candidate, _)| capacity.nodes[candidate].claim);
        let behind = claim.map_or(WaitReason::Priority, |claim| WaitReason::Behind(claim.job));
        blocking_reservation(capacity, entry, &chosen, now_ms).unwrap_or(behind)
    } else if let Some(bytes) = lacking_tmp_space(capacity, entry) {
        WaitReason::TmpSpace(bytes)
    } else if fits(demand, &|candidate| candidate.node.offered()).is_none() {
        WaitReason::NoLiveNode
    } else if let Some(chosen) = fits(demand, unallocated) {
        match fits(without_memory, &|candidate| candidate.free) {
            _ if capacity.nodes[chosen[0].0].node.inventory.has_owner => {
                WaitReason::WorkstationOwners
            }
            Some(_) => WaitReason::ForeignMemory,
            None => WaitReason::ForeignLoad,
        }
    } else if fits(without_memory, unallocated).is_some() {
        WaitReason::Memory
    } else if fits(cpus_alone, unallocated).is_some() && demand.gpus > 0 {
        WaitReason::Gpus
    } else {
        WaitReason::Cpus
    }
}
