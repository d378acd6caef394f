//! Computes how much of a user's or an account's limits on jobs, CPUs and GPUs their reservations
//! use up.
//!
//! A reservation counts as one job of its size. Running jobs can only end, so the combined load
//! rises only when a reservation begins, and only those instants are checked.

use std::collections::BTreeMap;

use anthill_protocol::JobId;
use anthill_protocol::config::rules::{HeldResources, Limits};

use crate::state::Scheduler;
use crate::state::accounting::{self, ExceededLimit, exceeded_limit};
use crate::state::reservation::Reservation;

/// A user or an account to which limits apply.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LimitOwner<'a> {
    User(&'a str),
    Account(&'a str),
}

impl<'a> LimitOwner<'a> {
    pub(crate) fn user_and_account(user: &'a str, account: &'a str) -> [Self; 2] {
        [Self::User(user), Self::Account(account)]
    }
}

impl std::fmt::Display for LimitOwner<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::User(name) => f.write_str(name),
            Self::Account(name) => write!(f, "the account {name}"),
        }
    }
}

/// An owner's load when a reservation begins, or now if it has already begun.
#[derive(Debug, Clone, Copy)]
pub(crate) struct LoadPeak {
    pub(crate) at_ms: i64,
    pub(crate) reservation: JobId,
    pub(crate) held: HeldResources,
}

/// The load peaks of one user or account, earliest first.
#[derive(Debug, Clone, Default)]
pub(crate) struct ReservedLoad(pub(crate) Vec<LoadPeak>);

impl ReservedLoad {
    /// Returns the first peak before `until_ms` at which one more job would exceed a limit.
    pub(crate) fn first_excess(
        &self,
        limits: &Limits,
        (cpus, gpus): (u64, u64),
        until_ms: i64,
    ) -> Option<(ExceededLimit, LoadPeak)> {
        let mut peaks = self.0.iter().take_while(|peak| peak.at_ms < until_ms);
        peaks.find_map(|peak| Some((exceeded_limit(&peak.held, limits, cpus, gpus)?, *peak)))
    }

    pub(crate) fn add_job(&mut self, (cpus, gpus): (u64, u64), until_ms: i64) {
        for peak in self.0.iter_mut().take_while(|peak| peak.at_ms < until_ms) {
            accounting::add_job(&mut peak.held, cpus, gpus);
        }
    }
}

/// The change in the number of jobs, CPUs and GPUs held at one instant.
#[derive(Default)]
struct LoadChange {
    change: [i64; 3],
    begins: Option<JobId>,
}

#[derive(Default)]
struct LoadChanges(BTreeMap<i64, LoadChange>);

impl LoadChanges {
    fn add(&mut self, from_ms: i64, until_ms: i64, cpus: i64, gpus: i64) {
        for (at_ms, sign) in [(from_ms, 1), (until_ms.max(from_ms), -1)] {
            let change = &mut self.0.entry(at_ms).or_default().change;
            *change = [change[0] + sign, change[1] + sign * cpus, change[2] + sign * gpus];
        }
    }

    fn into_load(self) -> ReservedLoad {
        let mut sum = [0; 3];
        let peaks = self.0.into_iter().filter_map(|(at_ms, step)| {
            sum = std::array::from_fn(|part| sum[part] + step.change[part]);
            let held = HeldResources {
                jobs: sum[0] as u32,
                cpus: sum[1] as u64,
                gpus: sum[2] as u64,
                queued: 0,
            };
            Some(LoadPeak { at_ms, reservation: step.begins?, held })
        });
        ReservedLoad(peaks.collect())
    }
}

impl Reservation {
    /// Returns the user and the account whose limits the reservation counts against.
    ///
    /// After a hand-over, these are still the original booker's. Otherwise a user could book and
    /// hand over repeatedly, using up the limits of users who never agreed to it.
    pub(crate) fn charged_to(&self) -> [LimitOwner<'_>; 2] {
        match &self.booked_by {
            Some((user, account)) => LimitOwner::user_and_account(user, account),
            None => LimitOwner::user_and_account(&self.holder.name, &self.account),
        }
    }

    pub(crate) fn counts_toward_limits(&self) -> bool {
        !self.state.is_over() && !self.is_maintenance
    }
}

impl Scheduler {
    pub(crate) fn limits_for(&self, owner: LimitOwner) -> Limits {
        match owner {
            LimitOwner::User(name) => self.rules.limits_of(name),
            LimitOwner::Account(name) => {
                self.rules.accounts.get(name).map(|account| account.allowance).unwrap_or_default()
            }
        }
    }

    /// Lists each unfinished reservation once for its user and once for its account.
    pub(crate) fn charged_reservations(
        &self,
    ) -> impl Iterator<Item = (LimitOwner<'_>, &Reservation)> {
        let counted = self.reservations.values().filter(|one| one.counts_toward_limits());
        counted.flat_map(|one| one.charged_to().map(|owner| (owner, one)))
    }

    /// Computes the load of each owner that has limits and any of these reservations. The load
    /// includes the owner's running jobs, other than `except`.
    pub(crate) fn reserved_loads<'a>(
        &'a self,
        reservations: impl Iterator<Item = (LimitOwner<'a>, &'a Reservation)>,
        except: Option<JobId>,
        now_ms: i64,
    ) -> BTreeMap<LimitOwner<'a>, ReservedLoad> {
        let mut all = BTreeMap::<LimitOwner, LoadChanges>::new();
        for (owner, one) in reservations {
            let Limits { max_jobs, max_cpus, max_gpus, .. } = self.limits_for(owner);
            let from_ms = one.from.as_millisecond().max(now_ms);
            if max_jobs.or(max_cpus).or(max_gpus).is_some() && from_ms < one.until.as_millisecond()
            {
                let steps = all.entry(owner).or_default();
                let gpus = one.allocations.values().map(|amount| amount.gpus).sum();
                steps.add(from_ms, one.until.as_millisecond(), one.cpus(), gpus);
                steps.0.entry(from_ms).or_default().begins = Some(one.id);
            }
        }
        if all.is_empty() {
            return BTreeMap::new();
        }
        for (id, holding) in self.nodes.values().flat_map(|node| &node.holdings) {
            let job = &self.jobs[id];
            if holding.share > 0 || id.is_reservation() || except == Some(*id) || job.is_stopping()
            {
                continue;
            }
            let reservation = holding.reservation.and_then(|id| self.reservations.get(&id));
            // Count a suspended job as if it resumed now. If suspending a job raised the load, the
            // job that preempted it could exceed the limit, and the two would alternate forever.
            let until_ms = job.resumed_ends_at_ms(now_ms);
            let until_ms =
                reservation.map_or(until_ms, |one| until_ms.min(one.until.as_millisecond()));
            for owner in
                LimitOwner::user_and_account(&job.record.user.name, &job.record.resources.account)
            {
                let is_covered = reservation.is_some_and(|one| one.charged_to().contains(&owner));
                if let Some(steps) = all.get_mut(&owner).filter(|_| !is_covered) {
                    steps.add(now_ms, until_ms, job.held_cpus() as i64, job.held_gpus() as i64);
                }
            }
        }
        all.into_iter().map(|(owner, steps)| (owner, steps.into_load())).collect()
    }
}
