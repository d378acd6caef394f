//! What a user's or an account's reservations commit of their limits on jobs, CPUs and GPUs.
//!
//! A reservation counts like one job of its size. Running jobs only ever end, so the sum of both
//! rises only when a reservation begins, and only those instants are looked at.

use std::collections::BTreeMap;

use anthill_protocol::JobId;
use anthill_protocol::rules::{Allowance, Held};

use crate::ledger::{self, Limit, limit_in_the_way};
use crate::{Reservation, Scheduler};

/// Someone whom limits apply to.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Limited<'a> {
    User(&'a str),
    Account(&'a str),
}

impl<'a> Limited<'a> {
    pub(crate) fn pair(user: &'a str, account: &'a str) -> [Self; 2] {
        [Self::User(user), Self::Account(account)]
    }
}

impl std::fmt::Display for Limited<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::User(name) => f.write_str(name),
            Self::Account(name) => write!(f, "the account {name}"),
        }
    }
}

/// What will be held when a reservation begins, or is held now if it has begun.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Peak {
    pub(crate) at_ms: i64,
    pub(crate) reservation: JobId,
    pub(crate) held: Held,
}

/// The peaks of one user or account, the earliest first.
#[derive(Debug, Clone, Default)]
pub(crate) struct BookedLoad(pub(crate) Vec<Peak>);

impl BookedLoad {
    /// The first peak before `until_ms` that one more job would take past a limit.
    pub(crate) fn first_excess(
        &self,
        allowance: &Allowance,
        (cpus, gpus): (u64, u64),
        until_ms: i64,
    ) -> Option<(Limit, Peak)> {
        let mut peaks = self.0.iter().take_while(|peak| peak.at_ms < until_ms);
        peaks.find_map(|peak| Some((limit_in_the_way(&peak.held, allowance, cpus, gpus)?, *peak)))
    }

    pub(crate) fn take(&mut self, (cpus, gpus): (u64, u64), until_ms: i64) {
        for peak in self.0.iter_mut().take_while(|peak| peak.at_ms < until_ms) {
            ledger::take(&mut peak.held, cpus, gpus);
        }
    }
}

/// How the jobs, CPUs and GPUs that are held change at one instant.
#[derive(Default)]
struct Step {
    change: [i64; 3],
    begins: Option<JobId>,
}

#[derive(Default)]
struct Steps(BTreeMap<i64, Step>);

impl Steps {
    fn add(&mut self, from_ms: i64, until_ms: i64, cpus: i64, gpus: i64) {
        for (at_ms, sign) in [(from_ms, 1), (until_ms.max(from_ms), -1)] {
            let change = &mut self.0.entry(at_ms).or_default().change;
            *change = [change[0] + sign, change[1] + sign * cpus, change[2] + sign * gpus];
        }
    }

    fn into_load(self) -> BookedLoad {
        let mut sum = [0; 3];
        let peaks = self.0.into_iter().filter_map(|(at_ms, step)| {
            sum = std::array::from_fn(|part| sum[part] + step.change[part]);
            let held =
                Held { jobs: sum[0] as u32, cpus: sum[1] as u64, gpus: sum[2] as u64, queued: 0 };
            Some(Peak { at_ms, reservation: step.begins?, held })
        });
        BookedLoad(peaks.collect())
    }
}

impl Reservation {
    /// Those whose limits it uses up. A hand-over leaves that with whoever booked it, who could
    /// otherwise book again and again, and use up the limits of people who never agreed to it.
    pub(crate) fn charged_to(&self) -> [Limited<'_>; 2] {
        match &self.booked_by {
            Some((user, account)) => Limited::pair(user, account),
            None => Limited::pair(&self.holder.name, &self.account),
        }
    }

    pub(crate) fn counts_toward_limits(&self) -> bool {
        !self.state.is_over() && !self.is_maintenance
    }
}

impl Scheduler {
    pub(crate) fn allowance_for(&self, who: Limited) -> Allowance {
        match who {
            Limited::User(name) => self.rules.allowance_of(name),
            Limited::Account(name) => {
                self.rules.accounts.get(name).map(|account| account.allowance).unwrap_or_default()
            }
        }
    }

    /// Each reservation that has yet to end, with each user and account that it is charged to.
    pub(crate) fn charged_reservations(&self) -> impl Iterator<Item = (Limited<'_>, &Reservation)> {
        let counted = self.reservations.values().filter(|one| one.counts_toward_limits());
        counted.flat_map(|one| one.charged_to().map(|who| (who, one)))
    }

    /// The loads of those who have limits and any of these reservations, with their running jobs
    /// other than `except`.
    pub(crate) fn booked_loads<'a>(
        &'a self,
        reservations: impl Iterator<Item = (Limited<'a>, &'a Reservation)>,
        except: Option<JobId>,
        now_ms: i64,
    ) -> BTreeMap<Limited<'a>, BookedLoad> {
        let mut all = BTreeMap::<Limited, Steps>::new();
        for (who, one) in reservations {
            let Allowance { max_jobs, max_cpus, max_gpus, .. } = self.allowance_for(who);
            let from_ms = one.from.as_millisecond().max(now_ms);
            if max_jobs.or(max_cpus).or(max_gpus).is_some() && from_ms < one.until.as_millisecond()
            {
                let steps = all.entry(who).or_default();
                let gpus = one.berths.values().map(|amount| amount.gpus).sum();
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
            let within = holding.within.and_then(|id| self.reservations.get(&id));
            // Suspending a job must not add to the load at once, or the job that it made room for
            // could find itself past the limit, and it would be resumed and suspended without end.
            let until_ms = job.resumed_ends_at_ms(now_ms);
            let until_ms = within.map_or(until_ms, |one| until_ms.min(one.until.as_millisecond()));
            for who in Limited::pair(&job.record.user.name, &job.record.resources.account) {
                let is_covered = within.is_some_and(|one| one.charged_to().contains(&who));
                if let Some(steps) = all.get_mut(&who).filter(|_| !is_covered) {
                    steps.add(now_ms, until_ms, job.held_cpus() as i64, job.held_gpus() as i64);
                }
            }
        }
        all.into_iter().map(|(who, steps)| (who, steps.into_load())).collect()
    }
}
