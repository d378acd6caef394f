//! The users and accounts that have jobs: their fair shares, and what each has left of their limits
//! during a pass.

use std::collections::BTreeMap;

use anthill_protocol::config::rules::{HeldResources, Limits};

use super::queue_order::QueueEntry;
use crate::reservations::reserved_load::{LimitOwner, ReservedLoad};
use crate::state::Scheduler;
use crate::state::accounting::{self, AssociationId, ExceededLimit, exceeded_limit};
use crate::state::wait_reason::WaitReason;

/// Usage below this fraction of the fair share counts as this fraction, which bounds the priority
/// boost.
const MIN_USAGE_RATIO: f64 = 1.0 / 16.0;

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

/// The standing of one association.
#[derive(Clone, Copy)]
pub(super) struct OwnerStanding {
    /// The indexes of the user and the account in `ActiveOwners::loads`.
    user: usize,
    account: usize,
    pub(super) overuse_log2: f64,
    pub(super) holds_half_of_cluster: bool,
    /// The fraction of its time limit that each of the association's jobs is expected to use.
    pub(super) predicted_fraction: f64,
    pub(super) predicted_fraction_log2: f64,
}

/// The users and accounts that have jobs in the queue. Fair share is divided among these only.
pub(crate) struct ActiveOwners {
    by_association: Vec<Option<OwnerStanding>>,
    loads: Vec<OwnerLoad>,
    /// The CPUs of the whole cluster, which the owners share.
    pub(super) all_cpus: u64,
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
                let holds_half_of_cluster = 2 * loads[user].held.cpus >= all_cpus;
                // A user can earn a short prediction with a few trivial jobs. It must not win them
                // the whole cluster.
                let predicted_fraction = match holds_half_of_cluster {
                    true => 1.0,
                    false => accounting.predicted_fraction(association),
                };
                by_association[association] = Some(OwnerStanding {
                    user,
                    account,
                    overuse_log2: of_account + of_user,
                    holds_half_of_cluster,
                    predicted_fraction,
                    predicted_fraction_log2: predicted_fraction.log2(),
                });
            }
        }
        Self { by_association, loads, all_cpus }
    }

    pub(super) fn standing(&self, association: AssociationId) -> Option<&OwnerStanding> {
        self.by_association[association].as_ref()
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

impl Scheduler {
    /// Returns when a job was last submitted, started or ended. Fair share is computed as of that
    /// time, so the queue's order cannot change between events and a forecast need not simulate
    /// every second.
    fn last_activity_ms(&self) -> i64 {
        let last_request = self.requests_by_age.back().map(|(at, _)| at.as_millisecond());
        let charges = self.accounting.associations.iter().map(|association| association.used.at_ms);
        charges.chain(last_request).max().unwrap_or(0)
    }
}
