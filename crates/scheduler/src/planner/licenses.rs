//! The free licenses, which a scheduling pass uses up as it starts jobs.
//!
//! The first job that cannot start claims its licenses, as it claims its nodes. Without that, jobs
//! that need one license each could keep a job that needs many waiting forever.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::JobId;
use anthill_protocol::config::rules::Preemption;
use anthill_protocol::job::JobState;

use super::queue_order::QueueEntry;
use crate::state::wait_reason::WaitReason;
use crate::state::{Job, NEVER, Scheduler};

/// A waiting job's claim on a license, which keeps later jobs from delaying it.
#[derive(Clone, Copy)]
pub(super) struct LicenseClaim {
    job: JobId,
    wanted: i64,
    from_ms: i64,
    /// How many will be left once the claiming job has started.
    spare: i64,
}

/// The state of one license.
struct Stock {
    count: i64,
    free: i64,
    /// When each holder will give its licenses back, and how many it has.
    releases: Vec<(i64, i64)>,
    claim: Option<LicenseClaim>,
}

impl Stock {
    /// Returns when `wanted` will be free, if no other job starts.
    fn available_at(&self, wanted: i64, now_ms: i64) -> i64 {
        let mut releases = self.releases.clone();
        releases.sort_unstable();
        let mut free = self.free;
        let mut all = [(now_ms, 0)].into_iter().chain(releases);
        let enough = all.find(|(_, count)| {
            free += count;
            free >= wanted
        });
        enough.map_or(NEVER, |(at_ms, _)| at_ms)
    }
}

impl LicenseClaim {
    fn is_delayed_by(&self, until_ms: i64) -> bool {
        until_ms > self.from_ms || self.from_ms == NEVER
    }
}

pub(super) struct LicensePool<'a> {
    scheduler: &'a Scheduler,
    now_ms: i64,
    stocks: BTreeMap<&'a str, Stock>,
}

/// Lists the licenses that the job needs, without reading the job if it needs none.
fn needs<'a>(entry: &QueueEntry<'a>) -> impl Iterator<Item = (&'a str, i64)> + use<'a> {
    let job: &'a Job = entry.job;
    let all = entry.has_licenses.then(|| &job.record.resources.licenses);
    all.into_iter().flatten().map(|(name, &count)| (name.as_str(), i64::from(count)))
}

/// Returns when a job will give its licenses back, at the latest.
fn released_at_ms(job: &Job, now_ms: i64) -> i64 {
    match job.record.state {
        _ if job.is_stopping() => now_ms,
        JobState::Suspended => NEVER,
        _ => job.ends_at_ms().max(now_ms),
    }
}

impl<'a> LicensePool<'a> {
    pub(super) fn new(scheduler: &'a Scheduler, now_ms: i64) -> Self {
        let stocks = scheduler.rules.licenses.iter().map(|(name, license)| {
            let holders = scheduler.accounting.licenses.get(name).into_iter().flatten();
            let releases = holders.filter_map(|(id, &count)| {
                Some((released_at_ms(scheduler.jobs.get(id)?, now_ms), i64::from(count)))
            });
            let stock = Stock {
                count: license.count.into(),
                free: scheduler.free_licenses(name),
                releases: releases.collect(),
                claim: None,
            };
            (name.as_str(), stock)
        });
        Self { scheduler, now_ms, stocks: stocks.collect() }
    }

    /// Returns why the job cannot have its licenses now, if it cannot.
    pub(super) fn shortage(&self, entry: &QueueEntry) -> Option<WaitReason> {
        let mut shortage = None;
        for (name, wanted) in needs(entry) {
            let Some(stock) = self.stocks.get(name).filter(|stock| stock.count >= wanted) else {
                return Some(WaitReason::TooFewLicenses);
            };
            if stock.free < wanted {
                shortage = Some(WaitReason::Licenses);
            } else if let Some(claim) = stock.claim
                && claim.spare < wanted
                && claim.is_delayed_by(entry.occupancy.until_ms)
            {
                shortage = shortage.or(Some(WaitReason::LicensesClaimed(claim.job)));
            }
        }
        shortage
    }

    /// Whether the job may have to wait for another that has claimed one of its licenses. Nothing
    /// is then known about when the job can start, so it should claim and preempt nothing. The
    /// licenses that running jobs will release are not counted, because those jobs could be
    /// suspended, and would then keep them.
    pub(super) fn is_behind_claim(&self, entry: &QueueEntry) -> bool {
        needs(entry).any(|(name, wanted)| {
            self.stocks.get(name).is_some_and(|stock| {
                stock.claim.is_some_and(|claim| stock.free - claim.wanted < wanted)
            })
        })
    }

    /// Returns when all of the job's licenses will be free, if no other job starts.
    pub(super) fn available_at(&self, entry: &QueueEntry) -> i64 {
        let each = needs(entry).map(|(name, wanted)| {
            self.stocks.get(name).map_or(NEVER, |stock| stock.available_at(wanted, self.now_ms))
        });
        each.max().unwrap_or(self.now_ms)
    }

    pub(super) fn take(&mut self, entry: &QueueEntry) {
        let until_ms = entry.occupancy.until_ms;
        for (name, wanted) in needs(entry) {
            let Some(stock) = self.stocks.get_mut(name) else { continue };
            stock.free -= wanted;
            stock.releases.push((until_ms, wanted));
            if let Some(claim) = stock.claim.as_mut().filter(|it| it.is_delayed_by(until_ms)) {
                claim.spare -= wanted;
            }
        }
    }

    /// Claims those of the job's licenses that no other job has claimed, from `from_ms`. As with
    /// nodes, if that time is unknown, later jobs may take only the licenses that are spare now.
    pub(super) fn claim(&mut self, entry: &QueueEntry, from_ms: i64) {
        for (name, wanted) in needs(entry) {
            let Some(stock) = self.stocks.get_mut(name) else { continue };
            let due =
                stock.releases.iter().filter(|(at_ms, _)| *at_ms <= from_ms && from_ms != NEVER);
            let spare = stock.free + due.map(|(_, count)| count).sum::<i64>() - wanted;
            stock.claim.get_or_insert(LicenseClaim { job: entry.id, wanted, from_ms, spare });
        }
    }

    /// Removes the job's claims, and returns them for [`Self::restore`].
    pub(super) fn lift_claims(&mut self, job: JobId) -> Vec<(&'a str, LicenseClaim)> {
        let own = self.stocks.iter_mut().filter_map(|(&name, stock)| {
            Some((name, stock.claim.take_if(|claim| claim.job == job)?))
        });
        own.collect()
    }

    pub(super) fn restore(&mut self, claims: Vec<(&'a str, LicenseClaim)>) {
        for (name, claim) in claims {
            self.stocks.entry(name).and_modify(|stock| stock.claim = Some(claim));
        }
    }

    /// Returns the jobs that must end for this one to get its licenses, or `None` if preemption
    /// would not free enough. Suspending a job frees no licenses, so only jobs that are requeued,
    /// or are stopping anyway, count.
    pub(super) fn holders_to_preempt(&self, entry: &QueueEntry) -> Option<BTreeSet<JobId>> {
        let Scheduler { jobs, rules, accounting, .. } = self.scheduler;
        let free = |name: &str| self.stocks.get(name).map_or(0, |stock| stock.free);
        let balances = needs(entry).map(|(name, wanted)| (name, free(name) - wanted));
        let mut balances: Vec<(&str, i64)> = balances.filter(|(_, left)| *left < 0).collect();
        let holders = balances.iter().filter_map(|(name, _)| accounting.licenses.get(*name));
        let holders: BTreeSet<&JobId> = holders.flat_map(BTreeMap::keys).collect();
        let candidates = holders.into_iter().filter_map(|id| {
            let job = jobs.get(id)?;
            let partition = rules.partitions.get(&job.record.resources.partition)?;
            let is_preemptible = partition.tier < entry.tier
                && partition.preemption == Preemption::Requeue
                && job.record.state == JobState::Running
                && job.record.resources.reservation.is_none();
            let order = (!job.is_stopping(), partition.tier, Reverse((job.record.started_at, *id)));
            (is_preemptible || job.is_stopping()).then_some((order, job))
        });
        let mut candidates: Vec<_> = candidates.collect();
        candidates.sort_by_key(|(order, _)| *order);
        let held = |job: &Job, name: &str| {
            job.record.resources.licenses.get(name).copied().map_or(0, i64::from)
        };
        for (name, left) in &mut balances {
            *left += candidates.iter().map(|(_, job)| held(job, name)).sum::<i64>();
        }
        if balances.iter().any(|(_, left)| *left < 0) {
            return None;
        }
        // Spare every candidate that is not needed, starting with those that should go last.
        let mut needed = BTreeSet::new();
        for (_, job) in candidates.into_iter().rev() {
            if balances.iter().any(|(name, left)| *left < held(job, name)) {
                needed.insert(job.record.id);
            } else {
                for (name, left) in &mut balances {
                    *left -= held(job, name);
                }
            }
        }
        Some(needed)
    }
}
