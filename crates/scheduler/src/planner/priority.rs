//! Orders the queue by priority, and tracks what each user and account has left of their limits
//! during a pass.
//!
//! Priority is on a log2 scale, so its terms add: the time waited, minus the job's size, minus its
//! owner's usage relative to their fair share.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anthill_protocol::JobId;
use anthill_protocol::api::priority::PriorityTerms;
use anthill_protocol::config::qos::Qos;
use anthill_protocol::config::rules::{Algorithm, HeldResources, Limits, Partition};
use anthill_protocol::job::JobState;
use anthill_protocol::job::choices::PartitionChoice;
use anthill_protocol::job::resources::Resources;
use jiff::Timestamp;

use super::top::put_top_jobs_first;
use crate::reservations::deadline::min_run_ms;
use crate::reservations::reserved_load::{LimitOwner, ReservedLoad};
use crate::state::accounting::{self, AssociationId, ExceededLimit, exceeded_limit};
use crate::state::calendar::Occupancy;
use crate::state::demand::Demand;
use crate::state::wait_reason::WaitReason;
use crate::state::{Job, Scheduler, end_time_ms, preemption_for};

/// The time limit assumed when computing the size of a job that has none.
const ASSUMED_TIME_LIMIT_SECONDS: u64 = 7 * 24 * 3600;
/// Usage below this fraction of the fair share counts as this fraction, which bounds the priority
/// boost.
const MIN_USAGE_RATIO: f64 = 1.0 / 16.0;

/// A job in the priority order. It copies the fields needed to skip the job, because reading the
/// job itself is a cache miss. A job that waits in several partitions has an entry for each.
#[derive(Clone, Copy)]
pub(crate) struct QueueEntry<'a> {
    pub(crate) job: &'a Job,
    pub(crate) id: JobId,
    pub(crate) association: AssociationId,
    pub(crate) is_suspended: bool,
    /// The time from which the job's wait is counted.
    pub(crate) since_ms: i64,
    pub(crate) is_overdue: bool,
    /// Whether the job's partition no longer accepts such jobs.
    pub(crate) is_rejected_by_partition: bool,
    /// The job's earliest start time, if that is in the future.
    pub(crate) not_before: Option<Timestamp>,
    /// The job's occupancy if it started now.
    pub(crate) occupancy: Occupancy,
    /// The reservation that the job runs in, if any.
    pub(crate) reservation: Option<JobId>,
    /// Whether the job's request rules out none of the nodes that an ordinary job in its partition
    /// may use, and opens no others to it.
    pub(crate) is_unconstrained: bool,
    pub(crate) demand: Demand,
    /// The index of the job's partition.
    pub(crate) partition: usize,
    pub(crate) tier: i32,
    /// For a job that waits in several partitions, the defaults that it gets in this entry's
    /// partition.
    pub(crate) choice: Option<&'a PartitionChoice>,
    pub(crate) qos: Option<&'a Qos>,
    pub(crate) has_licenses: bool,
    pub(crate) has_node_range: bool,
}

impl QueueEntry<'_> {
    /// Returns the job's time limit in this entry's partition.
    pub(crate) fn time_seconds(&self) -> Option<u64> {
        self.job.record.resources.time_seconds.or(self.choice.and_then(|it| it.time_seconds))
    }
}

/// The load and limits of a user or an account that has jobs.
struct OwnerLoad {
    held: HeldResources,
    limits: Limits,
    reserved: ReservedLoad,
}

impl OwnerLoad {
    fn shares(&self) -> f64 {
        self.limits.shares.unwrap_or(1).into()
    }
}

/// The fair-share standing of one association.
#[derive(Clone, Copy)]
struct FairShare {
    /// The indexes of the user and the account in `ActiveOwners::loads`.
    user: usize,
    account: usize,
    overuse_log2: f64,
    holds_half_of_cluster: bool,
}

/// The users and accounts that have jobs in the queue. Fair share is divided among these only.
pub(crate) struct ActiveOwners {
    by_association: Vec<Option<FairShare>>,
    loads: Vec<OwnerLoad>,
}

impl ActiveOwners {
    pub(crate) fn new(scheduler: &Scheduler, now_ms: i64) -> Self {
        let accounting = &scheduler.accounting;
        let half_life = scheduler.rules.policy.half_life_seconds;
        let as_of_ms = scheduler.last_activity_ms().min(now_ms);
        let mut places = BTreeMap::new();
        let mut loads = Vec::<OwnerLoad>::new();
        let mut reserved = scheduler.reserved_loads(scheduler.charged_reservations(), None, now_ms);
        // For each account, its members' association ids, indexes in `loads`, and usage.
        let mut accounts = BTreeMap::<(usize, &String), Vec<(AssociationId, usize, f64)>>::new();
        for (id, association) in accounting
            .associations
            .iter()
            .enumerate()
            .filter(|(_, association)| association.queued > 0)
        {
            let usage_and_limits =
                scheduler.usage_and_limits(&association.user, &association.account);
            let [user, account] = [(0, &association.user), (1, &association.account)].map(|key| {
                *places.entry(key).or_insert_with(|| {
                    let (held, limits) = usage_and_limits[key.0];
                    let who = LimitOwner::user_and_account(&association.user, &association.account)
                        [key.0];
                    let reserved = reserved.remove(&who).unwrap_or_default();
                    loads.push(OwnerLoad { held, limits, reserved });
                    loads.len() - 1
                })
            });
            let member = (id, user, association.used.at(as_of_ms, half_life));
            accounts.entry((account, &association.account)).or_default().push(member);
        }

        let used = |account: &String| accounting.accounts[account].used.at(as_of_ms, half_life);
        let all_used: f64 = accounts.keys().map(|(_, name)| used(name)).sum();
        let all_shares: f64 = accounts.keys().map(|(place, _)| loads[*place].shares()).sum();
        let all_cpus: u64 =
            scheduler.nodes.values().map(|node| u64::from(node.inventory.offered_cpus)).sum();
        let doublings = |used: f64, all: f64, share: f64| {
            (used / all.max(1e-9) / share).max(MIN_USAGE_RATIO).log2()
        };
        let mut by_association = vec![None; accounting.associations.len()];
        for ((account, name), members) in accounts {
            let share = loads[account].shares() / all_shares;
            let members_used: f64 = members.iter().map(|(.., used)| used).sum();
            let members_shares: f64 =
                members.iter().map(|(_, user, _)| loads[*user].shares()).sum();
            let of_account = doublings(used(name), all_used, share);
            for (association, user, used) in members {
                let share_of_account = loads[user].shares() / members_shares;
                let of_user = if members_used > 0.0 {
                    doublings(used, members_used, share_of_account)
                } else {
                    0.0
                };
                by_association[association] = Some(FairShare {
                    user,
                    account,
                    overuse_log2: of_account + of_user,
                    holds_half_of_cluster: 2 * loads[user].held.cpus >= all_cpus,
                });
            }
        }
        Self { by_association, loads }
    }

    fn load_indexes(&self, association: AssociationId) -> impl Iterator<Item = usize> + use<> {
        self.by_association[association].into_iter().flat_map(|owner| [owner.user, owner.account])
    }

    /// Returns the limit that the job would exceed, either now or when a reservation of its user or
    /// account begins.
    pub(crate) fn exceeded_limit(
        &self,
        entry: &QueueEntry,
        cpus: u64,
        gpus: u64,
    ) -> Option<WaitReason> {
        let reasons: [fn(ExceededLimit) -> WaitReason; 2] =
            [WaitReason::UserLimit, WaitReason::AccountLimit];
        self.load_indexes(entry.association).zip(reasons).find_map(|(load, reason)| {
            let OwnerLoad { held, limits, reserved } = &self.loads[load];
            exceeded_limit(held, limits, cpus, gpus).map(reason).or_else(|| {
                if entry.reservation.is_some() {
                    return None;
                }
                let (limit, peak) = reserved.first_excess(
                    limits,
                    (cpus, gpus),
                    entry.occupancy.certain_until_ms,
                )?;
                Some(WaitReason::LimitWithReservation(limit, peak.reservation))
            })
        })
    }

    /// Keeps later jobs from taking the part of a limit that this job is waiting for.
    pub(crate) fn set_aside(&mut self, association: AssociationId, cpus: u64, gpus: u64) {
        let is_over = |held: &HeldResources, load: &OwnerLoad| {
            exceeded_limit(held, &load.limits, cpus, gpus).is_some()
        };
        let loads = || self.load_indexes(association).map(|load| &self.loads[load]);
        if loads().any(|load| is_over(&HeldResources::default(), load)) {
            return;
        }
        // Set the job's amount aside only from the first limit that blocks it, the user's before
        // the account's. A user at their own limit then does not block the rest of the account.
        let full = self
            .load_indexes(association)
            .find(|&load| is_over(&self.loads[load].held, &self.loads[load]));
        if let Some(load) = full {
            accounting::add_job(&mut self.loads[load].held, cpus, gpus);
        }
    }

    pub(crate) fn add_job(&mut self, entry: &QueueEntry, cpus: u64, gpus: u64) {
        for load in self.load_indexes(entry.association) {
            let OwnerLoad { held, reserved, .. } = &mut self.loads[load];
            accounting::add_job(held, cpus, gpus);
            if entry.reservation.is_none() {
                reserved.add_job((cpus, gpus), entry.occupancy.until_ms);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum PriorityClass {
    Suspended,
    Overdue,
    Ordinary,
}

/// What decides a waiting job's place within its tier.
pub(super) struct Standing {
    since_ms: i64,
    pub(super) waited_seconds: f64,
    is_overdue: bool,
    /// Whether being overdue puts the job ahead of those that are not.
    pub(super) goes_first: bool,
    pub(super) terms: PriorityTerms,
}

/// Returns a job's tier in a partition. A job in a reservation goes before all others.
pub(super) fn tier_of(requested: &Resources, partition: &Partition) -> i32 {
    if requested.reservation.is_some() { i32::MAX } else { partition.tier.min(i32::MAX - 1) }
}

impl Scheduler {
    /// Computes the standing of a job that became eligible to start at `queued_at_ms`.
    #[inline]
    pub(super) fn standing(
        &self,
        job: &Job,
        queued_at_ms: i64,
        owners: &ActiveOwners,
        now_ms: i64,
    ) -> Option<Standing> {
        let policy = &self.rules.policy;
        let requested = &job.record.resources;
        let owner = owners.by_association[job.association]?;
        let since_ms = queued_at_ms.max(requested.not_before.map_or(0, Timestamp::as_millisecond));
        let waited_seconds = (now_ms - since_ms) as f64 / 1000.0;
        let is_overdue = waited_seconds >= policy.overdue_seconds as f64;
        let is_by_priority = policy.algorithm == Algorithm::Default;
        let mut terms = PriorityTerms {
            requested: requested.priority.into(),
            qos: self.rules.qos.get(&requested.qos).map_or(0.0, |qos| qos.priority.into()),
            ..PriorityTerms::default()
        };
        if is_by_priority {
            let seconds = requested.longest_time_seconds().unwrap_or(ASSUMED_TIME_LIMIT_SECONDS);
            let size = Demand::of(requested).min_cpus().max(1) as f64 * seconds.max(1) as f64;
            terms.age = waited_seconds / policy.ageing_seconds as f64;
            // Subtracting from zero keeps a term from being shown as a negative zero.
            terms.size = 0.0 - policy.size_weight * size.log2();
            terms.fair_share = 0.0 - policy.fair_share_weight * owner.overuse_log2;
        }
        // An overdue job does not go first while its user holds half the cluster. Otherwise a user
        // who flooded the queue would get the whole cluster once those jobs had waited long enough.
        let goes_first = is_by_priority && is_overdue && !owner.holds_half_of_cluster;
        Some(Standing { since_ms, waited_seconds, is_overdue, goes_first, terms })
    }

    /// Returns when a job was last submitted, started or ended. Fair share is computed as of that
    /// time, so the queue's order cannot change between events and a forecast need not simulate
    /// every second.
    fn last_activity_ms(&self) -> i64 {
        let last_request = self.requests_by_age.back().map(|(at, _)| at.as_millisecond());
        let charges = self.accounting.associations.iter().map(|association| association.used.at_ms);
        charges.chain(last_request).max().unwrap_or(0)
    }

    /// Lists the jobs that are waiting to start or resume, in priority order.
    pub(crate) fn queue_order(
        &self,
        owners: &ActiveOwners,
        now_ms: i64,
    ) -> impl Iterator<Item = QueueEntry<'_>> + use<'_> {
        let has_bookings = self.nodes.values().any(|node| !node.bookings.is_empty());
        let partitions: Vec<(&String, &Partition)> = self.rules.partitions.iter().collect();
        let mut entries = Vec::with_capacity(self.jobs.len());
        let mut has_top_jobs = false;
        let mut keys = Vec::with_capacity(self.jobs.len());
        for (&id, job) in self.jobs.iter() {
            let is_suspended = job.record.state == JobState::Suspended && !job.is_stopping();
            let Some(since_ms) = job.queued_at_ms.or(is_suspended.then_some(0)) else { continue };
            has_top_jobs |= job.top > 0;
            let requested = &job.record.resources;
            let Some(standing) = self.standing(job, since_ms, owners, now_ms) else { continue };
            let Standing { since_ms, is_overdue, .. } = standing;
            let qos = self.rules.qos.get(&requested.qos);
            let demand = Demand::of(requested);
            let reservation = requested.reservation;
            let (class, rank) = if is_suspended {
                (PriorityClass::Suspended, 0)
            } else if standing.goes_first {
                (PriorityClass::Overdue, since_ms)
            } else {
                (PriorityClass::Ordinary, (-standing.terms.sum() * 1e9) as i64)
            };
            let is_unconstrained = requested.not_on.is_empty()
                && requested.on.is_empty()
                && requested.features.is_empty()
                && !requested.workstations
                && requested.tmp_bytes.is_none()
                && qos.is_none_or(|qos| qos.max_nodes.is_none())
                && job.record.user.uid != 0;
            let association = job.association;
            let choices: &[PartitionChoice] =
                if is_suspended { &[] } else { &requested.partitions };
            for index in 0..choices.len().max(1) {
                let choice = choices.get(index);
                let name = choice.map_or(&requested.partition, |choice| &choice.name);
                let Ok(partition) = partitions.binary_search_by_key(&name, |(name, _)| name) else {
                    continue;
                };
                let rules = partitions[partition].1;
                let tier = tier_of(requested, rules);
                keys.push((Reverse(tier), class, rank, entries.len()));
                let time_seconds = requested.time_seconds.or(choice.and_then(|it| it.time_seconds));
                let until_ms = end_time_ms(now_ms, time_seconds);
                let mut occupancy = Occupancy::until(
                    until_ms,
                    preemption_for(rules, time_seconds, job.task.is_some()),
                );
                if time_seconds.is_none() && reservation.is_none() && has_bookings {
                    occupancy.certain_until_ms = now_ms + min_run_ms(&job.record);
                }
                entries.push(QueueEntry {
                    job,
                    id,
                    association,
                    is_suspended,
                    since_ms,
                    is_overdue,
                    is_rejected_by_partition: reservation.is_none()
                        && !rules.still_admits(
                            &job.record.user.name,
                            &requested.account,
                            time_seconds,
                        ),
                    not_before: requested.not_before.filter(|at| at.as_millisecond() > now_ms),
                    occupancy,
                    reservation,
                    is_unconstrained,
                    demand: choice.map_or(demand, |choice| demand.in_partition(requested, choice)),
                    partition,
                    tier,
                    choice,
                    qos,
                    has_licenses: !requested.licenses.is_empty(),
                    has_node_range: requested.node_range.is_some(),
                });
            }
        }
        keys.sort_unstable();
        let mut order: Vec<usize> = keys.into_iter().map(|(.., place)| place).collect();
        if has_top_jobs {
            put_top_jobs_first(&mut order, &entries);
        }
        order.into_iter().map(move |place| entries[place])
    }
}
