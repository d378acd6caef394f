//! What is left of each account's budget, and whether that covers one more job.
//!
//! Commitments are not stored. They are worked out from the running jobs and the calendar, so a
//! change to a time limit or a reservation needs no entry in a ledger.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::config::budget::{Budget, BudgetView};
use anthill_protocol::job::resources::Resources;
use jiff::Timestamp;

use super::rate;
use crate::state::demand::Amount;
use crate::state::ledger::{Ledger, period_around, seconds_between};
use crate::state::reservation::Reservation;
use crate::state::wait_reason::WaitReason;
use crate::state::{NEVER, Scheduler};

/// Amounts that differ by less than this are equal, so that rounding cannot keep a job from using
/// the whole of a budget.
pub(super) const TOLERANCE_CPU_SECONDS: f64 = 1e-3;
/// The least run time that the balance must cover for a job with no time limit.
const MIN_UNTIMED_MS: i64 = 1000;

/// One account's budget at one instant. The amounts are in weighted CPU-seconds.
#[derive(Debug, Clone)]
pub(crate) struct Balance {
    budget: Budget,
    now_ms: i64,
    period: Range<i64>,
    /// The time from which `spent` was counted.
    counted_from_ms: i64,
    spent: f64,
    committed: f64,
    /// What is committed in each later period that has a reservation, by the period's start.
    committed_later: BTreeMap<i64, f64>,
    /// The rate at which jobs with no time limit are spending.
    untimed_rate: f64,
    /// When the last of the jobs with a time limit will have ended.
    last_end_ms: i64,
}

impl Balance {
    fn new(ledger: &Ledger, now_ms: i64) -> Self {
        let period = ledger.period(now_ms);
        Self {
            budget: ledger.budget,
            now_ms,
            counted_from_ms: ledger.created_at_ms.max(period.start),
            spent: ledger.settled(&period),
            committed: 0.0,
            committed_later: BTreeMap::new(),
            untimed_rate: 0.0,
            last_end_ms: now_ms,
            period,
        }
    }

    fn total(&self) -> f64 {
        self.budget.cpu_hours * 3600.0
    }

    fn left(&self) -> f64 {
        self.total() - self.spent - self.committed
    }

    /// Returns what is left of the current period, and of each later one that has a reservation, by
    /// the period's start.
    pub(super) fn left_by_period(&self) -> BTreeMap<i64, f64> {
        let later = self.committed_later.iter().map(|(&start, used)| (start, self.total() - used));
        later.chain([(self.period.start, self.left())]).collect()
    }

    /// Commits each part of a reservation in the period in which it falls.
    fn add_reservation(&mut self, one: &Reservation) {
        let rate = rate(&self.budget, one.total_amount());
        let until_ms = one.until.as_millisecond();
        let mut from_ms = one.from.as_millisecond().max(self.now_ms);
        while from_ms < until_ms {
            let period = period_around(self.budget.period, from_ms);
            let cost = rate * seconds_between(from_ms, until_ms.min(period.end));
            if period == self.period {
                self.committed += cost;
            } else {
                *self.committed_later.entry(period.start).or_default() += cost;
            }
            from_ms = period.end;
        }
    }

    /// Commits a job's time from now until `end_ms`. All of it counts against the current period,
    /// even if the budget is renewed sooner. Reservations must have been added already.
    fn add_job(&mut self, rate: f64, end_ms: i64) {
        if end_ms == NEVER {
            self.untimed_rate += rate;
            return;
        }
        self.committed += rate * seconds_between(self.now_ms, end_ms);
        self.last_end_ms = self.last_end_ms.max(end_ms);
        for (&start_ms, committed) in self.committed_later.range_mut(..end_ms) {
            *committed += rate * seconds_between(start_ms, end_ms);
        }
    }

    /// Returns why a job that would run until `end_ms` must wait, if it must.
    ///
    /// The balance must also cover the running jobs that have no time limit, until all the other
    /// jobs have ended. Time limits are mostly far too long, so a queue of jobs could otherwise
    /// commit the whole balance. The jobs with no time limit would then be stopped, although little
    /// had been spent.
    fn wait_reason(&self, rate: f64, end_ms: i64) -> Option<WaitReason> {
        if rate == 0.0 {
            return None;
        }
        let is_untimed = end_ms == NEVER;
        let end_ms = if is_untimed { self.now_ms + MIN_UNTIMED_MS } else { end_ms };
        if rate * seconds_between(self.now_ms, end_ms) > self.total() + TOLERANCE_CPU_SECONDS {
            return Some(WaitReason::OverBudget);
        }
        let last_end_ms = self.last_end_ms.max(end_ms);
        let own_end_ms = if is_untimed { last_end_ms } else { end_ms };
        let needed = rate * seconds_between(self.now_ms, own_end_ms)
            + self.untimed_rate * seconds_between(self.now_ms, last_end_ms);
        let shortfall = needed - self.left();
        let overdraws_later = self.committed_later.range(..end_ms).any(|(&start_ms, committed)| {
            committed + rate * seconds_between(start_ms, end_ms)
                > self.total() + TOLERANCE_CPU_SECONDS
        });
        if shortfall <= TOLERANCE_CPU_SECONDS && !overdraws_later {
            return None;
        }
        // A job with no time limit needs less as the end of the other jobs comes nearer.
        let covered_at_ms = Some(self.after(shortfall / rate))
            .filter(|&at_ms| is_untimed && self.now_ms < at_ms && at_ms < last_end_ms);
        Some(WaitReason::Budget {
            retry_at_ms: covered_at_ms.unwrap_or(NEVER).min(self.period.end),
        })
    }

    fn after(&self, seconds: f64) -> i64 {
        self.now_ms.saturating_add((seconds * 1000.0).ceil() as i64)
    }

    pub(super) fn has_untimed_jobs(&self) -> bool {
        self.untimed_rate > 0.0
    }

    /// Returns when the jobs with no time limit will have used the balance up, if they do so in the
    /// current period.
    pub(super) fn exhausted_at_ms(&self) -> Option<i64> {
        let left = if self.left() > TOLERANCE_CPU_SECONDS { self.left() } else { 0.0 };
        let at_ms = self.has_untimed_jobs().then(|| self.after(left / self.untimed_rate));
        at_ms.filter(|&at_ms| at_ms < self.period.end)
    }

    fn runs_out_at_ms(&self) -> Option<i64> {
        let unspent = self.total() - self.spent;
        if unspent <= TOLERANCE_CPU_SECONDS {
            return Some(self.now_ms);
        }
        let seconds = seconds_between(self.counted_from_ms, self.now_ms);
        let at_pace = (self.spent > 0.0).then(|| self.after(seconds * unspent / self.spent));
        let at_pace = at_pace.filter(|&at_ms| at_ms < self.period.end);
        at_pace.into_iter().chain(self.exhausted_at_ms()).min()
    }

    fn view(&self, account: String) -> BudgetView {
        let hours = |cpu_seconds: f64| (cpu_seconds / 3600.0 * 1e9).round() / 1e9;
        let instant = |at_ms: i64| Timestamp::from_second(at_ms / 1000).ok();
        BudgetView {
            account,
            budget: self.budget,
            spent_cpu_hours: hours(self.spent),
            committed_cpu_hours: hours(self.committed),
            balance_cpu_hours: hours(self.left()),
            renews_at: instant(self.period.end),
            runs_out_at: self.runs_out_at_ms().and_then(instant),
        }
    }
}

/// The balances of the accounts that have budgets.
pub(crate) struct Balances(pub(super) BTreeMap<String, Balance>);

impl Balances {
    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Returns why its account's budget does not let a job start that would hold `held` until
    /// `end_ms`. A job inside a reservation is already paid for.
    pub(crate) fn wait_reason(
        &self,
        requested: &Resources,
        held: Amount,
        end_ms: i64,
    ) -> Option<WaitReason> {
        let balance = self.0.get(&requested.account).filter(|_| requested.reservation.is_none())?;
        balance.wait_reason(rate(&balance.budget, held), end_ms)
    }

    /// Stops counting a running job as one that has no time limit.
    pub(super) fn remove_untimed_job(&mut self, requested: &Resources, held: Amount) {
        if let Some(balance) = self.0.get_mut(&requested.account)
            && requested.reservation.is_none()
        {
            balance.untimed_rate -= rate(&balance.budget, held);
        }
    }

    pub(crate) fn is_overdrawn(&self, account: &str) -> bool {
        self.0.get(account).is_some_and(|balance| balance.left() < -TOLERANCE_CPU_SECONDS)
    }

    /// Sets aside, in its account's balance, what a job that is about to start may spend.
    pub(crate) fn add_job(&mut self, requested: &Resources, held: Amount, end_ms: i64) {
        if let Some(balance) = self.0.get_mut(&requested.account)
            && requested.reservation.is_none()
        {
            balance.add_job(rate(&balance.budget, held), end_ms);
        }
    }
}

impl Scheduler {
    pub(crate) fn balances(&self, now_ms: i64) -> Balances {
        self.balances_with(self.accounting.ledgers.iter(), self.reservations.values(), now_ms)
    }

    /// Computes some accounts' balances as they would be with these reservations in the calendar.
    pub(super) fn balances_with<'a>(
        &self,
        ledgers: impl Iterator<Item = (&'a String, &'a Ledger)> + Clone,
        reservations: impl Iterator<Item = &'a Reservation>,
        now_ms: i64,
    ) -> Balances {
        let new =
            ledgers.clone().map(|(name, ledger)| (name.clone(), Balance::new(ledger, now_ms)));
        let mut all: BTreeMap<String, Balance> = new.collect();
        if all.is_empty() {
            return Balances(all);
        }
        for one in reservations.filter(|one| !one.state.is_over() && !one.is_maintenance) {
            if let Some(balance) = all.get_mut(one.paying_account()) {
                balance.add_reservation(one);
            }
        }
        for (name, ledger) in ledgers {
            let Some(balance) = all.get_mut(name) else { continue };
            for (id, charge) in &ledger.charges {
                let Some(job) = self.jobs.get(id) else { continue };
                balance.spent += charge.due(&balance.period, job.charged_until_ms(charge, now_ms));
                if id.is_reservation() || job.is_stopping() {
                    continue;
                }
                let end_ms = job.limit_ends_at_ms();
                match job.run.as_ref().and_then(|run| run.suspended_at) {
                    None => balance.add_job(charge.rate, end_ms),
                    Some(_) if end_ms == NEVER => {}
                    Some(since) => {
                        let left_ms = end_ms - since.as_millisecond();
                        balance.add_job(charge.rate, now_ms.saturating_add(left_ms));
                    }
                }
            }
        }
        Balances(all)
    }

    pub fn budget_views(&self, now: Timestamp) -> Vec<BudgetView> {
        let Balances(all) = self.balances(now.as_millisecond());
        all.into_iter().map(|(account, balance)| balance.view(account)).collect()
    }
}
