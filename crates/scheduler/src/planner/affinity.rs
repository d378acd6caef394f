//! Chooses among the nodes that have enough capacity for a job.
//!
//! The job's preferred nodes come first, then the nodes with the least contention for the job's
//! bottleneck, then those that run a job with a complementary bottleneck.

use std::collections::BTreeSet;

use anthill_protocol::job::placement::{DEFAULT_PREFER_SECONDS, PlacementReason, WorkloadClass};
use jiff::Timestamp;

use super::free_capacity::{FreeCapacity, NodeCapacity};
use super::queue_order::QueueEntry;
use crate::state::demand::{Arrangement, Demand};
use crate::state::wait_reason::WaitReason;
use crate::state::{Scheduler, end_time_ms};

pub(crate) const KINDS: [WorkloadClass; 4] =
    [WorkloadClass::Cpu, WorkloadClass::Memory, WorkloadClass::Io, WorkloadClass::Communication];

/// Scores how much jobs of two kinds slow each other down on one node. I/O contends with
/// communication because storage often uses the same network.
fn contention(one: WorkloadClass, other: WorkloadClass) -> u32 {
    use anthill_protocol::job::placement::WorkloadClass::{Communication, Io, Memory};
    match (one, other) {
        (Io, Io) => 4,
        (Memory, Memory) | (Io, Communication) | (Communication, Io) => 2,
        (Communication, Communication) => 1,
        _ => 0,
    }
}

fn complements(one: WorkloadClass, other: WorkloadClass) -> bool {
    matches!(
        (one, other),
        (WorkloadClass::Cpu, WorkloadClass::Io | WorkloadClass::Memory)
            | (WorkloadClass::Io | WorkloadClass::Memory, WorkloadClass::Cpu)
    )
}

impl NodeCapacity<'_> {
    fn contention_score(&self, kind: Option<WorkloadClass>) -> u32 {
        let each = KINDS.into_iter().zip(self.kinds);
        kind.map_or(0, |kind| each.map(|(other, count)| count * contention(kind, other)).sum())
    }

    fn complementary_kind(&self, kind: Option<WorkloadClass>) -> Option<WorkloadClass> {
        let kind = kind?;
        KINDS.into_iter().find(|&other| self.kinds[other as usize] > 0 && complements(kind, other))
    }
}

impl FreeCapacity<'_> {
    /// Whether no job in the cluster contends with or complements this kind, so that all nodes are
    /// equally good.
    fn is_indifferent(&self, kind: WorkloadClass) -> bool {
        let matters =
            |other: WorkloadClass| contention(kind, other) > 0 || complements(kind, other);
        !KINDS.into_iter().any(|other| self.has_kind[other as usize] && matters(other))
    }

    /// Whether a placement satisfies the preference: it uses only preferred nodes or, if it needs
    /// more nodes than that, all of them.
    fn satisfies_preference(chosen: &Arrangement, preferred: &BTreeSet<usize>) -> bool {
        let hits = chosen.iter().filter(|(candidate, _)| preferred.contains(candidate)).count();
        hits > 0 && hits == chosen.len().min(preferred.len())
    }

    fn best_arrangement(
        &self,
        entry: &QueueEntry,
        demand: &Demand,
        (kind, preferred): (Option<WorkloadClass>, &BTreeSet<usize>),
    ) -> Option<Arrangement> {
        let has = |candidate: &NodeCapacity| {
            candidate.unclaimed(candidate.free_for(demand), entry.occupancy)
        };
        let mut candidates: Vec<usize> = self.nodes_with_cpus_for(entry, demand).collect();
        candidates.sort_by_cached_key(|n| {
            let candidate = &self.nodes[*n];
            let is_loaded = candidate.withheld.cpus > 0;
            let is_alone = candidate.complementary_kind(kind).is_none();
            (!preferred.contains(n), is_loaded, candidate.contention_score(kind), is_alone)
        });
        let own = candidates.iter().copied().take_while(|candidate| preferred.contains(candidate));
        self.choose(entry, demand, own, has)
            .or_else(|| self.choose(entry, demand, candidates.into_iter(), has))
    }
}

impl Scheduler {
    /// Returns the job's preferred nodes that are up and large enough ever to hold it.
    pub(crate) fn preferred_node_indexes(
        &self,
        capacity: &FreeCapacity,
        entry: &QueueEntry,
        demand: &Demand,
    ) -> BTreeSet<usize> {
        let could_ever = |&n: &usize| {
            let NodeCapacity { name, node, offered_cpus, .. } = capacity.nodes[n];
            capacity.partition(entry).contains(name)
                && capacity.may_run(n, entry)
                && demand.fit(node.offered(), offered_cpus) >= demand.min_tasks_per_node()
        };
        let named =
            self.preferred_nodes(entry.job).into_iter().filter_map(|name| capacity.index_of(name));
        named.filter(could_ever).collect()
    }

    /// Returns how many seconds the job had to wait for its `preferred` nodes, or a wait reason if
    /// that wait is not over yet.
    pub(crate) fn check_preference_wait(
        &self,
        entry: &QueueEntry,
        preferred: &BTreeSet<usize>,
        now_ms: i64,
    ) -> Result<u64, WaitReason> {
        let requested = &entry.job.record.resources;
        let is_unfinished =
            |near| self.jobs.get(&near).is_some_and(|it| it.record.ended_at.is_none());
        let may_be_satisfied = !preferred.is_empty() || requested.near.is_some_and(is_unfinished);
        let max_wait_seconds = requested.prefer_seconds.unwrap_or(DEFAULT_PREFER_SECONDS)
            * u64::from(may_be_satisfied);
        let until_ms = end_time_ms(entry.since_ms, Some(max_wait_seconds));
        if now_ms < until_ms && may_be_satisfied {
            let until = Timestamp::from_millisecond(until_ms).unwrap_or(Timestamp::MAX);
            return Err(WaitReason::Preference(until));
        }
        Ok(max_wait_seconds)
    }

    /// Tries to improve on `by_capacity`, the placement chosen by free capacity alone. Returns the
    /// better placement, if there is one, and the reason for the choice.
    pub(crate) fn refine_placement(
        &self,
        capacity: &FreeCapacity,
        (entry, demand): (&QueueEntry, &Demand),
        by_capacity: &Arrangement,
        now_ms: i64,
    ) -> Result<(Option<Arrangement>, PlacementReason), WaitReason> {
        let requested = &entry.job.record.resources;
        if entry.reservation.is_some() {
            return Ok((None, PlacementReason::Reserved));
        }
        let capacity_reason =
            if requested.on.is_empty() { PlacementReason::Fullest } else { PlacementReason::Named };
        let kind = self.placement_of(&entry.job.record).kind;
        let kind =
            kind.filter(|&it| self.rules.policy.places_by_kind && !capacity.is_indifferent(it));
        let has_preference = requested.near.is_some() || !requested.prefer.is_empty();
        if kind.is_none() && !has_preference {
            return Ok((None, capacity_reason));
        }
        let preferred = self.preferred_node_indexes(capacity, entry, demand);
        let best = capacity.best_arrangement(entry, demand, (kind, &preferred));
        let chosen = best.as_ref().unwrap_or(by_capacity);
        let total_contention = |some: &Arrangement| -> u32 {
            some.iter()
                .map(|&(candidate, _)| capacity.nodes[candidate].contention_score(kind))
                .sum()
        };
        let complement = chosen
            .iter()
            .find_map(|&(candidate, _)| capacity.nodes[candidate].complementary_kind(kind));
        let reason = if FreeCapacity::satisfies_preference(chosen, &preferred) {
            let is_named = requested.prefer.contains(capacity.nodes[chosen[0].0].name);
            requested
                .near
                .filter(|_| !is_named)
                .map_or(PlacementReason::Preferred, PlacementReason::Near)
        } else if has_preference {
            PlacementReason::NotPreferred(self.check_preference_wait(entry, &preferred, now_ms)?)
        } else if total_contention(chosen) > 0 {
            PlacementReason::Crowded
        } else if total_contention(by_capacity) > 0 {
            PlacementReason::Apart
        } else {
            complement.map_or(capacity_reason, PlacementReason::Beside)
        };
        Ok((best, reason))
    }
}
