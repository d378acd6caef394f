//! The order in which jobs get their turn, and what each owner has left of their limits.
//!
//! A priority is a count of doublings, so that its terms add: time waited, less the job's size,
//! less its owner's use against their share.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anthill_protocol::JobId;
use anthill_protocol::job::JobState;
use anthill_protocol::rules::{Algorithm, Allowance, Held, Partition};
use jiff::Timestamp;

use crate::booked_load::{BookedLoad, Limited};
use crate::calendar::Stay;
use crate::deadline::min_run_ms;
use crate::ledger::{self, Limit, PayerId, limit_in_the_way};
use crate::need::Need;
use crate::state::after;
use crate::{Job, Scheduler, WaitReason};

/// A job with no time limit is sized as if it had this one.
const UNLIMITED_SECONDS: u64 = 7 * 24 * 3600;
/// Having used nothing counts as having used this much of one's share, which bounds the reward.
const LEAST_USE: f64 = 1.0 / 16.0;

/// With all that it takes to pass a job over, since looking at the job itself misses the cache.
#[derive(Clone, Copy)]
pub(crate) struct Turn<'a> {
    pub(crate) job: &'a Job,
    pub(crate) id: JobId,
    pub(crate) payer: PayerId,
    pub(crate) is_suspended: bool,
    /// Since when its wait counts.
    pub(crate) since_ms: i64,
    pub(crate) has_waited_long: bool,
    /// Whether its partition has stopped taking such jobs.
    pub(crate) is_barred: bool,
    /// While that is still to come.
    pub(crate) not_before: Option<Timestamp>,
    /// If it started now.
    pub(crate) stay: Stay,
    /// The reservation that it is for.
    pub(crate) within: Option<JobId>,
    /// Whether it may use just the nodes that any ordinary job in its partition may.
    pub(crate) is_ordinary: bool,
    pub(crate) need: Need,
    /// Its place among the partitions.
    pub(crate) partition: usize,
    pub(crate) tier: i32,
}

/// A user or an account that has jobs.
struct Party {
    held: Held,
    allowance: Allowance,
    booked: BookedLoad,
}

impl Party {
    fn shares(&self) -> f64 {
        self.allowance.shares.unwrap_or(1).into()
    }
}

#[derive(Clone, Copy)]
struct Owner {
    /// Places among the parties.
    user: usize,
    account: usize,
    overuse_doublings: f64,
    holds_half: bool,
}

/// Those who have jobs in the queue. Shares are divided among these alone.
pub(crate) struct Owners {
    by_payer: Vec<Option<Owner>>,
    parties: Vec<Party>,
}

impl Owners {
    pub(crate) fn new(scheduler: &Scheduler, now_ms: i64) -> Self {
        let (ledger, half_life) = (&scheduler.ledger, scheduler.rules.policy.half_life_seconds);
        let as_of_ms = scheduler.last_activity_ms().min(now_ms);
        let (mut places, mut parties) = (BTreeMap::new(), Vec::<Party>::new());
        let mut booked = scheduler.booked_loads(scheduler.charged_reservations(), None, now_ms);
        // Each account's members, with their payer, their place and their use.
        let mut accounts = BTreeMap::<(usize, &String), Vec<(PayerId, usize, f64)>>::new();
        for (id, payer) in ledger.payers.iter().enumerate().filter(|(_, payer)| payer.queued > 0) {
            let entitlements = scheduler.entitlements(&payer.user, &payer.account);
            let [user, account] = [(0, &payer.user), (1, &payer.account)].map(|key| {
                *places.entry(key).or_insert_with(|| {
                    let (held, allowance) = entitlements[key.0];
                    let who = Limited::pair(&payer.user, &payer.account)[key.0];
                    let booked = booked.remove(&who).unwrap_or_default();
                    parties.push(Party { held, allowance, booked });
                    parties.len() - 1
                })
            });
            let member = (id, user, payer.used.at(as_of_ms, half_life));
            accounts.entry((account, &payer.account)).or_default().push(member);
        }

        let used = |account: &String| ledger.accounts[account].used.at(as_of_ms, half_life);
        let all_used: f64 = accounts.keys().map(|(_, name)| used(name)).sum();
        let all_shares: f64 = accounts.keys().map(|(place, _)| parties[*place].shares()).sum();
        let all_cpus: u64 =
            scheduler.nodes.values().map(|node| u64::from(node.inventory.offered_cpus)).sum();
        let doublings =
            |used: f64, all: f64, share: f64| (used / all.max(1e-9) / share).max(LEAST_USE).log2();
        let mut by_payer = vec![None; ledger.payers.len()];
        for ((account, name), members) in accounts {
            let share = parties[account].shares() / all_shares;
            let members_used: f64 = members.iter().map(|(.., used)| used).sum();
            let members_shares: f64 =
                members.iter().map(|(_, user, _)| parties[*user].shares()).sum();
            let of_account = doublings(used(name), all_used, share);
            for (payer, user, used) in members {
                let within = parties[user].shares() / members_shares;
                let of_user =
                    if members_used > 0.0 { doublings(used, members_used, within) } else { 0.0 };
                by_payer[payer] = Some(Owner {
                    user,
                    account,
                    overuse_doublings: of_account + of_user,
                    holds_half: 2 * parties[user].held.cpus >= all_cpus,
                });
            }
        }
        Self { by_payer, parties }
    }

    fn parties_of(&self, payer: PayerId) -> impl Iterator<Item = usize> + use<> {
        self.by_payer[payer].into_iter().flat_map(|owner| [owner.user, owner.account])
    }

    /// The limit that the job would pass now, or when one of its owners' reservations begins.
    pub(crate) fn obstacle(&self, turn: &Turn, cpus: u64, gpus: u64) -> Option<WaitReason> {
        let reasons: [fn(Limit) -> WaitReason; 2] =
            [WaitReason::UserLimit, WaitReason::AccountLimit];
        self.parties_of(turn.payer).zip(reasons).find_map(|(party, reason)| {
            let Party { held, allowance, booked } = &self.parties[party];
            limit_in_the_way(held, allowance, cpus, gpus).map(reason).or_else(|| {
                turn.within.is_none().then_some(())?;
                let (limit, peak) =
                    booked.first_excess(allowance, (cpus, gpus), turn.stay.certain_until_ms)?;
                Some(WaitReason::BookedLimit(limit, peak.reservation))
            })
        })
    }

    /// Keeps later jobs from taking the part of their limits that this one is waiting for.
    pub(crate) fn set_aside(&mut self, payer: PayerId, cpus: u64, gpus: u64) {
        let is_over = |held: &Held, party: &Party| {
            limit_in_the_way(held, &party.allowance, cpus, gpus).is_some()
        };
        let parties = || self.parties_of(payer).map(|party| &self.parties[party]);
        if parties().any(|party| is_over(&Held::default(), party)) {
            return;
        }
        // One that is at its own limit must not hold up the rest of its account.
        let full = self
            .parties_of(payer)
            .find(|&party| is_over(&self.parties[party].held, &self.parties[party]));
        full.into_iter().for_each(|party| ledger::take(&mut self.parties[party].held, cpus, gpus));
    }

    pub(crate) fn take(&mut self, turn: &Turn, cpus: u64, gpus: u64) {
        for party in self.parties_of(turn.payer) {
            let Party { held, booked, .. } = &mut self.parties[party];
            ledger::take(held, cpus, gpus);
            if turn.within.is_none() {
                booked.take((cpus, gpus), turn.stay.until_ms);
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Class {
    Suspended,
    Overdue,
    Ordinary,
}

impl Scheduler {
    /// When a job was last submitted, started or ended. Fair share is reckoned as of then, so the
    /// order of the queue cannot change between events, and a forecast need not try every second.
    fn last_activity_ms(&self) -> i64 {
        let last_request = self.requests_by_age.back().map(|(at, _)| at.as_millisecond());
        let charges = self.ledger.payers.iter().map(|payer| payer.used.at_ms);
        charges.chain(last_request).max().unwrap_or(0)
    }

    /// The jobs that want to start or to resume, first to last.
    pub(crate) fn turns(
        &self,
        owners: &Owners,
        now_ms: i64,
    ) -> impl Iterator<Item = Turn<'_>> + use<'_> {
        let policy = &self.rules.policy;
        let has_bookings = self.nodes.values().any(|node| !node.bookings.is_empty());
        let partitions: Vec<(&String, &Partition)> = self.rules.partitions.iter().collect();
        let (mut turns, mut keys) =
            (Vec::with_capacity(self.jobs.len()), Vec::with_capacity(self.jobs.len()));
        for (&id, job) in self.jobs.iter() {
            let is_suspended = job.record.state == JobState::Suspended && !job.is_stopping();
            let Some(since_ms) = job.queued_at_ms.or(is_suspended.then_some(0)) else { continue };
            let wanted = &job.record.resources;
            let place = partitions.binary_search_by_key(&&wanted.partition, |(name, _)| name);
            let (Ok(partition), Some(owner)) = (place, owners.by_payer[job.payer]) else {
                continue;
            };
            let (need, within, rules) =
                (Need::of(wanted), wanted.reservation, partitions[partition].1);
            let tier = if within.is_some() { i32::MAX } else { rules.tier.min(i32::MAX - 1) };
            let since_ms = since_ms.max(wanted.not_before.map_or(0, Timestamp::as_millisecond));
            let waited = (now_ms - since_ms) as f64 / 1000.0;
            let has_waited_long = waited >= policy.overdue_seconds as f64;
            let (class, rank) = if is_suspended {
                (Class::Suspended, 0)
            } else if policy.algorithm != Algorithm::Default {
                (Class::Ordinary, -i64::from(wanted.priority))
            // Or whoever has flooded the queue would have all of the cluster, two days later.
            } else if has_waited_long && !owner.holds_half {
                (Class::Overdue, since_ms)
            } else {
                let seconds = wanted.time_seconds.unwrap_or(UNLIMITED_SECONDS);
                let size = need.fewest_cpus().max(1) as f64 * seconds.max(1) as f64;
                let priority = f64::from(wanted.priority) + waited / policy.ageing_seconds as f64
                    - policy.size_weight * size.log2()
                    - policy.fair_share_weight * owner.overuse_doublings;
                (Class::Ordinary, (-priority * 1e9) as i64)
            };
            keys.push((Reverse(tier), class, rank, turns.len()));
            let is_ordinary = wanted.not_on.is_empty()
                && wanted.on.is_empty()
                && wanted.features.is_empty()
                && !wanted.workstations
                && job.record.user.uid != 0;
            let (payer, until_ms) = (job.payer, after(now_ms, wanted.time_seconds));
            let mut stay = Stay::until(until_ms, job.yields_in(rules));
            if wanted.time_seconds.is_none() && within.is_none() && has_bookings {
                stay.certain_until_ms = now_ms + min_run_ms(&job.record);
            }
            turns.push(Turn {
                job,
                id,
                payer,
                is_suspended,
                since_ms,
                has_waited_long,
                is_barred: within.is_none() && !rules.takes(&job.record.user.name, wanted),
                not_before: wanted.not_before.filter(|at| at.as_millisecond() > now_ms),
                stay,
                within,
                is_ordinary,
                need,
                partition,
                tier,
            });
        }
        keys.sort_unstable();
        keys.into_iter().map(move |(.., place)| turns[place])
    }
}
