//! One scheduling pass: goes through the queue in priority order and decides what to start, resume
//! and preempt.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use anthill_protocol::config::rules::{Algorithm, Preemption};
use anthill_protocol::job::placement::PlacementReason;
use anthill_protocol::{AttemptId, JobId, Name};
use jiff::Timestamp;

use super::free_capacity::FreeCapacity;
use super::licenses::LicensePool;
use super::owners::ActiveOwners;
use super::qos::QosLoads;
use super::queue_order::{QueueEntry, QueueOrder};
use super::short_jobs::ShortJobs;
use crate::budgets::balance::Balances;
use crate::state::calendar::Occupancy;
use crate::state::demand::{Amount, Arrangement, Demand};
use crate::state::event::{Plan, Start};
use crate::state::node::LiveNode;
use crate::state::qos::still_admits;
use crate::state::wait_reason::WaitReason;
use crate::state::{NEVER, Scheduler};

/// The most starts in one plan, which bounds the size of a log entry. The next pass follows as soon
/// as the plan is committed.
pub(crate) const MAX_STARTS: usize = 1000;
/// The most jobs in each partition that may claim nodes for backfill. No node is claimed by two
/// jobs.
const MAX_CLAIMS: u32 = 8;

/// Everything that determines where a job could be placed, except its time limit.
pub(crate) type JobShape<'a> = (Demand, usize, [bool; 2], [&'a BTreeSet<Name>; 2], NodeNeeds<'a>);
/// The features and temporary disk space that a job's nodes must have, and the most nodes that its
/// class of service allows.
type NodeNeeds<'a> = (&'a BTreeSet<String>, Option<u64>, Option<u32>);

pub(crate) fn job_shape<'a>(
    &QueueEntry { job, demand, partition, qos, .. }: &QueueEntry<'a>,
) -> JobShape<'a> {
    let requested = &job.record.resources;
    let trust = [job.record.user.uid == 0, requested.workstations];
    let needs = (&requested.features, requested.tmp_bytes, qos.and_then(|qos| qos.max_nodes));
    (demand, partition, trust, [&requested.on, &requested.not_on], needs)
}

/// Whether `other` is certain not to fit, given that `unplaced` did not.
fn rules_out(unplaced: &QueueEntry, other: &QueueEntry) -> bool {
    let has_same_nodes = || {
        let (.., trust, on, features) = job_shape(unplaced);
        let (.., others_trust, others_on, others_features) = job_shape(other);
        (trust, on, features) == (others_trust, others_on, others_features)
    };
    // A job with a range of nodes may fit on more nodes although it does not fit on its fewest.
    let has_same_range = || {
        unplaced.demand == other.demand
            && unplaced.job.record.resources.node_range == other.job.record.resources.node_range
    };
    unplaced.occupancy.until_ms <= other.occupancy.until_ms
        && unplaced.occupancy.certain_until_ms <= other.occupancy.certain_until_ms
        && (unplaced.occupancy.preemption, unplaced.reservation)
            == (other.occupancy.preemption, other.reservation)
        && unplaced.demand.is_no_larger_than(&other.demand)
        && unplaced.partition == other.partition
        && (unplaced.is_unconstrained && other.is_unconstrained || has_same_nodes())
        && (!other.has_node_range || has_same_range())
}

/// What a pass may do for a job.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Attempting {
    Start,
    /// If the job cannot start, preempt other jobs for it, or keep later jobs from delaying it.
    StartOrMakeRoom,
}

/// The working state of one scheduling pass.
pub(crate) struct SchedulingPass<'a> {
    scheduler: &'a Scheduler,
    now_ms: i64,
    pub(crate) capacity: FreeCapacity<'a>,
    owners: ActiveOwners,
    qos_loads: QosLoads<'a>,
    pub(super) licenses: LicensePool<'a>,
    balances: Balances,
    /// The CPUs of the smallest node, which is the least that an exclusive job holds on each.
    smallest_node_cpus: u32,
    /// The number of tasks of each array that this pass starts.
    started: HashMap<JobId, u32>,
    /// Jobs that did not fit. Free capacity only shrinks during a pass, so no larger or longer job
    /// will fit either.
    pub(super) unplaced: Vec<QueueEntry<'a>>,
    /// The job shapes that neither a claim nor preemption could help.
    unsatisfiable: Vec<JobShape<'a>>,
    claims: Vec<u32>,
    pub(super) short_jobs: Vec<ShortJobs>,
    /// The jobs with several partitions that have claimed nodes or licenses in one.
    pub(super) claimants: HashSet<JobId>,
    /// The jobs that need not be considered again, in another partition or in their turn.
    pub(super) settled: HashSet<JobId>,
    /// The jobs that have claimed nodes by preemption.
    preempting: Vec<JobId>,
    /// The lowest tier whose jobs can be preempted.
    preemptible_tier: Option<i32>,
    pub(crate) plan: Plan,
}

impl Scheduler {
    pub fn plan(&self, live: &BTreeMap<Name, LiveNode>, now: Timestamp) -> Plan {
        SchedulingPass::run(self, live, now, |_, _| {}).plan
    }
}

impl<'a> SchedulingPass<'a> {
    /// Runs a pass. `on_pending` is called for each job that stays pending, in priority order. A
    /// reason of `None` means that the job lacks capacity.
    pub(crate) fn run(
        scheduler: &'a Scheduler,
        live: &BTreeMap<Name, LiveNode>,
        now: Timestamp,
        mut on_pending: impl FnMut(QueueEntry<'a>, Option<WaitReason>),
    ) -> Self {
        let now_ms = now.as_millisecond();
        let partitions = scheduler.rules.partitions.values();
        let owners = ActiveOwners::new(scheduler, now_ms);
        let order = QueueOrder::new(scheduler, &owners, now_ms);
        let mut entries = order.entries().peekable();
        let preemptible = partitions.clone().filter(|one| one.preemption != Preemption::Off);
        let node_cpus = scheduler.nodes.values().map(|node| node.inventory.offered_cpus);
        let mut pass = Self {
            scheduler,
            now_ms,
            capacity: FreeCapacity::new(scheduler, live, now_ms),
            owners,
            balances: scheduler.balances(now_ms),
            smallest_node_cpus: node_cpus.min().unwrap_or(0),
            qos_loads: QosLoads::new(&scheduler.accounting),
            licenses: LicensePool::new(scheduler, now_ms),
            claimants: HashSet::new(),
            settled: HashSet::new(),
            started: HashMap::new(),
            unplaced: Vec::new(),
            unsatisfiable: Vec::new(),
            preempting: Vec::new(),
            claims: vec![0; partitions.len()],
            short_jobs: vec![ShortJobs::WaitTheirTurn; partitions.len()],
            preemptible_tier: preemptible.map(|one| one.tier).min(),
            plan: Plan { owner_suspensions: scheduler.owner_suspensions(live), ..Plan::default() },
        };
        while let Some(entry) = entries.next() {
            if entry.is_suspended {
                pass.resume(&entry, scheduler.blocking_workstation(entry.job, live).is_none());
            } else if entry.choice.is_some() {
                let is_peer = |next: &QueueEntry| (next.id, next.tier) == (entry.id, entry.tier);
                let mut peers = vec![entry];
                peers.extend(std::iter::from_fn(|| entries.next_if(is_peer)));
                pass.place_in_any(&peers, &mut on_pending);
            } else if !(entry.flags.is_short && pass.settled.contains(&entry.id)) {
                pass.backfill_short_jobs_before(&entry, &order);
                if let Err(reason) = pass.place(&entry, Attempting::StartOrMakeRoom) {
                    on_pending(entry, reason);
                }
            }
        }
        pass
    }

    /// Resumes a suspended job if possible. The job is pinned, so it needs its own CPUs back. Until
    /// all of them are free, the free ones are kept from other jobs.
    fn resume(&mut self, QueueEntry { job, reservation, .. }: &QueueEntry, owner_allows: bool) {
        // An admin suspends a job to give its CPUs to others.
        if job.is_suspended_by_admin() {
            return;
        }
        let mut nodes = job.record.shares.iter().filter_map(|share| {
            Some((
                share,
                self.scheduler.nodes.get(&share.node).filter(|it| !it.bookings.is_empty())?,
            ))
        });
        let may_resume = nodes.all(|(share, node)| match self.capacity.index_of(&share.node) {
            Some(node_index) => {
                job.may_resume_on(node, &self.capacity.nodes[node_index].calendar, self.now_ms)
            }
            None => job.may_resume_on(node, &node.calendar(self.now_ms), self.now_ms),
        });
        if !may_resume {
            return;
        }
        let mut has_all = owner_allows && !job.is_kept_suspended();
        for share in &job.record.shares {
            let Some(node) = self.scheduler.nodes.get(&share.node) else { continue };
            let [cpus, usable] = node.resumable_cpus(&node.holdings[&job.record.id]);
            has_all &= usable == i64::from(share.cpus);
            // A draining node has no entry in the free capacity, but still finishes its jobs.
            if let Some(node_index) = self.capacity.index_of(&share.node) {
                let free = self.capacity.nodes[node_index].free;
                let withheld = self.capacity.nodes[node_index].withheld;
                has_all &= free.cpus + withheld.cpus >= cpus;
                // Do not take CPUs from a job that preempted this one and is still waiting for its
                // other nodes to clear.
                has_all &= self.capacity.nodes[node_index].claim.is_none_or(|claim| {
                    claim.spare.cpus >= cpus || !self.preempting.contains(&claim.job)
                });
                let occupancy =
                    Occupancy::until(NEVER, job.occupancy_if_resumed(node, self.now_ms).preemption);
                self.capacity.take(
                    node_index,
                    Amount { cpus, ..Amount::default() },
                    occupancy,
                    *reservation,
                );
            }
        }
        self.plan.resumes.extend(has_all.then_some(job.record.attempt_id()));
    }

    /// Adds a start for the job to the plan, or returns why it must wait.
    pub(super) fn place(
        &mut self,
        entry: &QueueEntry<'a>,
        attempting: Attempting,
    ) -> Result<(), Option<WaitReason>> {
        let &QueueEntry { job, id, demand, .. } = entry;
        if entry.is_rejected_by_partition {
            return Err(Some(WaitReason::NotAllowedInPartition));
        }
        if entry.qos.is_some_and(|qos| !still_admits(qos, &job.record, entry.time_seconds())) {
            return Err(Some(WaitReason::NotAllowedInQos));
        }
        if let Some(at) = entry.not_before {
            return Err(Some(WaitReason::Begin(at)));
        }
        let user = &job.record.user.name;
        if let Some(reason) = entry
            .reservation
            .and_then(|id| self.scheduler.reservation_wait_reason(id, user, self.now_ms))
        {
            return Err(Some(reason));
        }
        let array =
            id.index().and_then(|_| self.scheduler.jobs.get(&id.submission())?.record.array);
        if let Some((array, most)) = array.and_then(|array| Some((array, array.throttle?)))
            && array.running + self.started.get(&id.submission()).unwrap_or(&0) >= most
        {
            return Err(Some(WaitReason::Throttle(most)));
        }
        if let Some(limit) = self.exceeded_owner_limit(entry, demand.min_cpus(), demand.min_gpus())
        {
            let size = (demand.min_cpus(), demand.min_gpus());
            match limit {
                _ if self.now_ms < entry.overdue_at_ms || attempting == Attempting::Start => {}
                WaitReason::QosLimit(_, scope) => self.qos_loads.set_aside(entry, scope, size),
                _ => self.owners.set_aside(entry.association, size.0, size.1),
            }
            return Err(Some(limit));
        }
        if let Some(reason) =
            self.budget_wait_reason(entry, || demand.min_amount(self.smallest_node_cpus))
        {
            return Err(Some(reason));
        }
        if self.plan.starts.len() == MAX_STARTS || self.capacity.is_over_budget() {
            return Err(None);
        }
        if entry.has_licenses
            && let Some(shortage) = self.licenses.shortage(entry)
        {
            let may_get_them = shortage != WaitReason::TooFewLicenses;
            let reason = may_get_them.then(|| self.make_room(entry, attempting)).flatten();
            return Err(reason.or(Some(shortage)));
        }
        let sized = entry.has_node_range.then(|| self.with_best_node_count(entry));
        let entry = sized.as_ref().unwrap_or(entry);
        let demand = entry.demand;
        let mut best = match self.may_fit(entry).then(|| self.try_place(entry, demand)) {
            Some(Ok(best)) => best,
            Some(Err(Some(limit))) => return Err(Some(limit)),
            unplaced => {
                if unplaced.is_some() {
                    self.unplaced.retain(|other| !rules_out(entry, other));
                    self.unplaced.push(*entry);
                }
                let shares = self.capacity.partition(entry).time_sharing.jobs_per_cpu > 1;
                let preferred = || self.scheduler.preferred_nodes(job).into_iter().collect();
                let time_shared = shares
                    .then(|| self.capacity.place_time_shared(entry, &demand, &preferred()))
                    .flatten();
                let time_shared = time_shared
                    .filter(|(_, it)| self.exceeded_limit_for(entry, &demand, it).is_none());
                let Some((row, chosen)) = time_shared else {
                    return Err(self.make_room(entry, attempting));
                };
                // The refined placement is discarded. This call matters only if it fails, which
                // makes the job wait for its preferred nodes.
                self.scheduler.refine_placement(
                    &self.capacity,
                    (entry, &demand),
                    &chosen,
                    self.now_ms,
                )?;
                self.start(entry, (demand, chosen), (row, PlacementReason::TimeShared));
                return Ok(());
            }
        };
        let mut longest = *entry;
        if entry.occupancy.may_be_cut_short() {
            (longest, best) = self.longest_occupancy(entry, best);
        }
        let entry = &longest;
        let mut most = job
            .record
            .resources
            .max_cpus
            .unwrap_or(0)
            .min(self.capacity.free_cpus.min(1 << 20) as u32);
        while best.0.cpus < most {
            let cpus = (best.0.cpus + most).div_ceil(2);
            match self.try_place(entry, demand.with_cpus(cpus)) {
                Ok(more) => best = more,
                Err(_) => most = cpus - 1,
            }
        }
        let (demand, by_capacity) = best;
        let (better, placement_reason) = self.scheduler.refine_placement(
            &self.capacity,
            (entry, &demand),
            &by_capacity,
            self.now_ms,
        )?;
        match better.filter(|better| self.exceeded_limit_for(entry, &demand, better).is_none()) {
            Some(better) => self.start(entry, (demand, better), (0, placement_reason)),
            None => self.start(entry, (demand, by_capacity), (0, placement_reason)),
        }
        Ok(())
    }

    /// For a job with no time limit, finds nodes where no reservation cuts it short, or else those
    /// that give it the most time, to within a factor of two.
    fn longest_occupancy(
        &self,
        entry: &QueueEntry<'a>,
        fitting: (Demand, Arrangement),
    ) -> (QueueEntry<'a>, (Demand, Arrangement)) {
        let try_until = |certain_until_ms: i64| {
            let longer = QueueEntry {
                occupancy: Occupancy { certain_until_ms, ..entry.occupancy },
                ..*entry
            };
            self.try_place(&longer, entry.demand).ok().map(|chosen| (longer, chosen))
        };
        if let Some(uncut) = try_until(NEVER) {
            return uncut;
        }
        let mut best = (*entry, fitting);
        // This loop soon ends, because no reservation is more than ten years ahead.
        while let Some(longer) = try_until(2 * best.0.occupancy.certain_until_ms - self.now_ms) {
            best = longer;
        }
        best
    }

    /// Returns the user, account or class limit that the job would exceed. Jobs inside a maintenance
    /// reservation have no limits.
    fn exceeded_owner_limit(&self, entry: &QueueEntry, cpus: u64, gpus: u64) -> Option<WaitReason> {
        let reservation = entry.reservation.and_then(|id| self.scheduler.reservations.get(&id));
        if reservation.is_some_and(|one| one.is_maintenance) {
            return None;
        }
        self.owners
            .exceeded_limit(entry, cpus, gpus)
            .or_else(|| self.qos_loads.exceeded_limit(entry, (cpus, gpus)))
    }

    /// Returns why its account's budget does not cover the job. Without budgets, this reads nothing
    /// from the job, which would be a cache miss.
    fn budget_wait_reason(
        &self,
        entry: &QueueEntry,
        held: impl FnOnce() -> Amount,
    ) -> Option<WaitReason> {
        if self.balances.is_empty() {
            return None;
        }
        self.balances.wait_reason(&entry.job.record.resources, held(), entry.occupancy.until_ms)
    }

    /// Whether the job is worth trying to place, judging without looking at any node.
    pub(super) fn may_fit(&mut self, entry: &QueueEntry) -> bool {
        (entry.reservation.is_some() || entry.demand.min_cpus() as i64 <= self.capacity.free_cpus)
            && !self.is_known_not_to_fit(entry)
    }

    fn is_known_not_to_fit(&mut self, entry: &QueueEntry) -> bool {
        let needs_exact_match = self.capacity.may_want_whole_memory(&entry.demand);
        let found = self.unplaced.iter().position(|unplaced| {
            rules_out(unplaced, entry) && (!needs_exact_match || unplaced.demand == entry.demand)
        });
        self.capacity.count_checks(found.unwrap_or(self.unplaced.len()) / 4);
        // Move the entry that ruled this job out toward the front of the list, so that it is tried
        // sooner for later jobs.
        found.inspect(|&place| self.unplaced.swap(place, place / 2)).is_some()
    }

    fn amounts(&self, demand: &Demand, chosen: &Arrangement) -> Vec<Amount> {
        chosen
            .iter()
            .map(|&(node_index, tasks)| {
                demand.amount(tasks, self.capacity.nodes[node_index].offered_cpus)
            })
            .collect()
    }

    pub(super) fn try_place(
        &self,
        entry: &QueueEntry,
        demand: Demand,
    ) -> Result<(Demand, Arrangement), Option<WaitReason>> {
        let chosen = self.capacity.place(entry, &demand).ok_or(None)?;
        self.exceeded_limit_for(entry, &demand, &chosen)
            .map_or(Ok((demand, chosen)), |limit| Err(Some(limit)))
    }

    /// Checks limits again for a concrete placement, because what an exclusive or packed job holds
    /// depends on its nodes.
    fn exceeded_limit_for(
        &self,
        entry: &QueueEntry,
        demand: &Demand,
        chosen: &Arrangement,
    ) -> Option<WaitReason> {
        let amounts = self.amounts(demand, chosen);
        if let Some(reason) = self.budget_wait_reason(entry, || amounts.iter().copied().sum()) {
            return Some(reason);
        }
        let (cpus, gpus) = totals(&amounts);
        let most = self.capacity.partition(entry).max_cpus.filter(|_| entry.reservation.is_none());
        let over = most.filter(|&most| cpus > most.into());
        self.exceeded_owner_limit(entry, cpus, gpus).or(over.map(WaitReason::PartitionLimit))
    }

    fn start(
        &mut self,
        entry @ &QueueEntry { job, occupancy, reservation, .. }: &QueueEntry<'a>,
        (demand, chosen): (Demand, Arrangement),
        (row, placement_reason): (u32, PlacementReason),
    ) {
        let id = job.record.id;
        let amounts = self.amounts(&demand, &chosen);
        let (cpus, gpus) = totals(&amounts);
        self.owners.add_job(entry, cpus, gpus);
        self.qos_loads.add_job(entry, (cpus, gpus));
        self.licenses.take(entry);
        let held = amounts.iter().copied().sum();
        self.balances.add_job(&job.record.resources, held, occupancy.until_ms);
        *self.started.entry(id.submission()).or_default() += 1;
        let mut tasks = Vec::new();
        let kind = self.scheduler.placement_of(&job.record).kind;
        for ((node_index, count), amount) in chosen.into_iter().zip(amounts) {
            self.capacity.take(node_index, amount, occupancy, reservation);
            if let Some(kind) = kind {
                self.capacity.count_kind(node_index, kind);
            }
            tasks.push((self.capacity.nodes[node_index].name.clone(), count));
        }
        tasks.sort_by(|(a, many), (b, few)| few.cmp(many).then(a.cmp(b)));
        let certain_until_ms = occupancy.may_be_cut_short().then_some(occupancy.certain_until_ms);
        self.plan.starts.push(Start {
            ignores_doubtful_kind: true,
            partition: entry.choice.map(|choice| choice.name.clone()),
            job_updates: job.updates,
            job: id,
            cpus_per_task: demand.cpus,
            tasks,
            row,
            placement_reason,
            certain_until_ms,
        });
    }

    /// Returns the attempts to preempt so that the job gets its licenses and its nodes, and claims
    /// both. Preempts nothing unless the job can then start.
    fn preempt_for(&mut self, entry: &QueueEntry) -> Option<Vec<AttemptId>> {
        let holders = self.licenses.holders_to_preempt(entry)?;
        if !holders.is_empty() && matches!(self.try_place(entry, entry.demand), Err(Some(_))) {
            return None;
        }
        let mut victims =
            self.scheduler.preempt_for(entry, &mut self.capacity, &holders, self.now_ms)?;
        let holders = holders.iter().map(|id| &self.scheduler.jobs[id]);
        victims.extend(holders.filter(|job| !job.is_stopping()).map(|job| job.record.attempt_id()));
        self.licenses.claim(entry, self.now_ms);
        Some(victims)
    }

    /// Preempts jobs, or claims nodes and licenses, for a job that cannot start now.
    fn make_room(&mut self, entry: &QueueEntry<'a>, attempting: Attempting) -> Option<WaitReason> {
        if attempting == Attempting::Start
            || entry.has_licenses && self.licenses.is_behind_claim(entry)
        {
            return None;
        }
        if let Some(id) = entry.reservation {
            if self.licenses.shortage(entry).is_some() {
                self.licenses.claim(entry, self.licenses.available_at(entry));
                return None;
            }
            return Some(WaitReason::ReservationFull(id));
        }
        if self.claims[entry.partition] == MAX_CLAIMS
            || self.unsatisfiable.contains(&job_shape(entry))
        {
            return None;
        }
        let may_preempt = self.preemptible_tier.is_some_and(|tier| tier < entry.tier);
        if may_preempt {
            // Do not preempt on other nodes for a job that is still waiting for its preferred ones.
            // The job would not use the freed capacity, so its victims would be started and
            // preempted forever.
            let preferred =
                self.scheduler.preferred_node_indexes(&self.capacity, entry, &entry.demand);
            if let Err(reason) =
                self.scheduler.check_preference_wait(entry, &preferred, self.now_ms)
            {
                return Some(reason);
            }
        }
        if may_preempt && let Some(victims) = self.preempt_for(entry) {
            self.plan.preemptions.extend(victims.into_iter().map(|one| (one, entry.job.record.id)));
            self.preempting.push(entry.id);
            return Some(WaitReason::Preempting);
        }
        self.claims[entry.partition] += 1;
        // If later jobs may preempt, a job that lacks licenses claims no nodes yet. Its claim would
        // move to the CPUs that each preemption frees, and keep the preempting job from starting.
        // Once the job's licenses are free, no later job may use them, or the job could lose its
        // nodes again and again.
        let ready_ms = self.licenses.available_at(entry);
        let defers_nodes = may_preempt && ready_ms > self.now_ms;
        let from_ms = match self.scheduler.rules.policy.algorithm {
            Algorithm::Fcfs => self.capacity.claim_all(entry).then_some(NEVER),
            _ if defers_nodes => self.capacity.claim_earliest(entry, self.now_ms, NEVER),
            _ => self.capacity.claim_earliest(entry, self.now_ms, ready_ms),
        };
        // Count only claims that succeeded. Otherwise an array of jobs that can never run would use
        // up the partition's allowance of claims.
        let Some(from_ms) = from_ms else {
            self.unsatisfiable.push(job_shape(entry));
            return None;
        };
        let short_jobs = &mut self.short_jobs[entry.partition];
        if entry.flags.goes_first && from_ms != NEVER && *short_jobs == ShortJobs::WaitTheirTurn {
            *short_jobs = ShortJobs::MayGoFirst;
        }
        let licenses_from_ms = match (defers_nodes, may_preempt) {
            (true, _) => ready_ms,
            (false, true) => NEVER,
            (false, false) => from_ms,
        };
        self.licenses.claim(entry, licenses_from_ms);
        self.claimants.extend(entry.choice.map(|_| entry.id));
        None
    }
}

fn totals(amounts: &[Amount]) -> (u64, u64) {
    amounts
        .iter()
        .fold((0, 0), |(cpus, gpus), one| (cpus + one.cpus as u64, gpus + one.gpus as u64))
}
