//! Keeps accounts within their budgets: checks starts and reservations as they are committed, and
//! stops the jobs that have no time limit once the balance is gone.

use std::borrow::Cow;
use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::config::budget::format_cpu_hours;
use anthill_protocol::job::JobState;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use super::balance::TOLERANCE_CPU_SECONDS;
use crate::state::demand::{Amount, Demand};
use crate::state::event::Start;
use crate::state::reservation::Reservation;
use crate::state::transition::Transition;
use crate::state::{NEVER, Scheduler, StopReason, end_time_ms};

impl Scheduler {
    /// Returns the starts that the budgets cover. A balance may have fallen since the starts were
    /// planned.
    pub(crate) fn affordable(&self, mut starts: Vec<Start>, now: Timestamp) -> Vec<Start> {
        if starts.is_empty() || self.accounting.ledgers.is_empty() {
            return starts;
        }
        let mut balances = self.balances(now.as_millisecond());
        starts.retain(|start| {
            let Some(job) = self.jobs.get(&start.job).filter(|job| job.is_waiting()) else {
                return false;
            };
            let mut requested = Cow::Borrowed(&*job.record.resources);
            let mut choices = job.record.resources.partitions.iter();
            if let Some(choice) = choices.find(|one| start.partition.as_ref() == Some(&one.name)) {
                requested.to_mut().settle_partition(choice);
            }
            let requested = &*requested;
            let demand = Demand::of(requested).with_cpus(start.cpus_per_task);
            let amounts = start.tasks.iter().filter_map(|(name, tasks)| {
                Some(demand.amount(*tasks, self.nodes.get(name)?.inventory.offered_cpus))
            });
            let held: Amount = amounts.sum();
            let end_ms = end_time_ms(now.as_millisecond(), requested.time_seconds);
            let is_covered = balances.wait_reason(requested, held, end_ms).is_none();
            if is_covered {
                balances.add_job(requested, held, end_ms);
            }
            is_covered
        });
        starts
    }

    /// Checks that the budget covers the time limit that is being given to a running job that had
    /// none. Once the job has a limit, it is no longer stopped when the balance is gone.
    pub(crate) fn check_first_time_limits(
        &self,
        changed: &[(JobId, Resources)],
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let now_ms = now.as_millisecond();
        let mut balances = self.balances(now_ms);
        for (id, requested) in changed {
            let job = &self.jobs[id];
            if job.limit_ends_at_ms() != NEVER || requested.time_seconds.is_none() {
                continue;
            }
            let held = job.held_amount();
            if job.record.state == JobState::Running {
                balances.remove_untimed_job(requested, held);
            }
            let ran_ms = (job.record.elapsed_seconds(now).unwrap_or(0.0) * 1000.0) as i64;
            let end_ms = end_time_ms(now_ms - ran_ms, requested.time_seconds);
            if end_ms > now_ms && balances.wait_reason(requested, held, end_ms).is_some() {
                return Err(ApiError::Invalid(format!(
                    "the budget of the account {} cannot cover that time limit",
                    requested.account
                )));
            }
            balances.add_job(requested, held, end_ms);
        }
        Ok(())
    }

    /// Checks that the budget covers reservations in each period that they fall in. The
    /// reservations in `new` all have the same account, and replace any with the same ids. A change
    /// that costs nothing more is allowed even if the account is overdrawn.
    pub(crate) fn check_reservation_budget(
        &self,
        new: &[Reservation],
        now: Timestamp,
    ) -> Result<(), ApiError> {
        let Some(account) = new.first().map(Reservation::paying_account) else { return Ok(()) };
        let Some(ledger) = self.accounting.ledgers.get_key_value(account) else { return Ok(()) };
        let now_ms = now.as_millisecond();
        let replaced: BTreeSet<JobId> = new.iter().map(|one| one.id).collect();
        let kept = self.reservations.values().filter(|one| !replaced.contains(&one.id));
        let [before, after] = [
            self.balances_with([ledger].into_iter(), self.reservations.values(), now_ms),
            self.balances_with([ledger].into_iter(), kept.chain(new), now_ms),
        ]
        .map(|balances| balances.0[account].left_by_period());
        for (index, (start_ms, left)) in after.into_iter().enumerate() {
            let had = before.get(&start_ms).copied().unwrap_or(ledger.1.budget.cpu_hours * 3600.0);
            if left >= had.min(0.0) - TOLERANCE_CPU_SECONDS {
                continue;
            }
            let period = match Timestamp::from_millisecond(start_ms) {
                Ok(start) if index > 0 => format!(" in the period from {}", start.strftime("%F")),
                _ => String::new(),
            };
            return Err(ApiError::Invalid(format!(
                "the budget of the account {account} cannot cover the reservation: it needs {} \
                 more CPU-hours{period}, and the balance is {}",
                format_cpu_hours((had - left) / 3600.0),
                format_cpu_hours(had / 3600.0),
            )));
        }
        Ok(())
    }

    /// Lists the running jobs that have no time limit, and whose account has no balance left.
    pub(crate) fn jobs_out_of_budget(&self, now: Timestamp) -> Vec<JobId> {
        let now_ms = now.as_millisecond();
        let balances = self.balances(now_ms).0;
        let exhausted = balances.iter().filter(|(_, one)| one.exhausted_at_ms() == Some(now_ms));
        let charges = exhausted.flat_map(|(name, _)| &self.accounting.ledgers[name].charges);
        let spending = charges.filter(|(_, charge)| charge.since_ms.is_some() && charge.rate > 0.0);
        let jobs = spending.filter_map(|(id, _)| self.jobs.get(id));
        jobs.filter(|job| job.limit_ends_at_ms() == NEVER && !job.is_stopping())
            .map(|job| job.record.id)
            .collect()
    }

    /// Returns when jobs will next be stopped for their budget, if nothing else changes. A budget
    /// that lasts the rest of this period may still run out in the next, whole one.
    pub(crate) fn next_exhaustion_ms(&self, now_ms: i64) -> Option<i64> {
        let balances = self.balances(now_ms).0;
        let untimed = balances.iter().filter(|(_, balance)| balance.has_untimed_jobs());
        let times = untimed.filter_map(|(name, balance)| {
            balance.exhausted_at_ms().or_else(|| {
                let ledger = self.accounting.ledgers.get_key_value(name)?;
                let renewal_ms = Some(ledger.1.period(now_ms).end).filter(|&at| at != NEVER)?;
                let reservations = self.reservations.values();
                let renewed = self.balances_with([ledger].into_iter(), reservations, renewal_ms);
                renewed.0[name].exhausted_at_ms()
            })
        });
        times.filter(|&at_ms| at_ms > now_ms).min()
    }
}

impl Transition<'_> {
    pub(crate) fn stop_jobs_out_of_budget(&mut self) {
        for id in self.state.jobs_out_of_budget(self.stamp.at) {
            self.stop(id, StopReason::OutOfBudget);
        }
    }
}
