//! The record of what an account has spent of its budget.
//!
//! A job's charge is opened when it starts or resumes, and closed when it ends or is suspended.
//! Closing clears the charge's start time, so no interval can be charged twice.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::JobId;
use anthill_protocol::config::budget::{Budget, BudgetPeriod};
use jiff::Timestamp;
use jiff::civil::{Date, DateTime};
use jiff::tz::Offset;
use serde::{Deserialize, Serialize};

use super::NEVER;

pub(crate) const DAY_MS: i64 = 24 * 3600 * 1000;
/// The first Monday of Unix time.
const FIRST_MONDAY_MS: i64 = 4 * DAY_MS;

/// Returns the period that contains an instant, in Unix milliseconds.
pub(crate) fn period_around(period: BudgetPeriod, at_ms: i64) -> Range<i64> {
    let days = |count: i64| {
        let start_ms = at_ms - (at_ms - FIRST_MONDAY_MS).rem_euclid(count * DAY_MS);
        Some(start_ms..start_ms + count * DAY_MS)
    };
    let bounds = match period {
        BudgetPeriod::Once => None,
        BudgetPeriod::Day => days(1),
        BudgetPeriod::Week => days(7),
        BudgetPeriod::Month => months_around(1, at_ms),
        BudgetPeriod::Quarter => months_around(3, at_ms),
        BudgetPeriod::Year => months_around(12, at_ms),
    };
    bounds.unwrap_or(0..NEVER)
}

fn months_around(count: i32, at_ms: i64) -> Option<Range<i64>> {
    let at = Offset::UTC.to_datetime(Timestamp::from_millisecond(at_ms).ok()?);
    let first = (i32::from(at.year()) * 12 + i32::from(at.month()) - 1) / count * count;
    let start_ms = |month: i32| {
        let date = Date::new((month / 12) as i16, (month % 12 + 1) as i8, 1).ok()?;
        Some(Offset::UTC.to_timestamp(DateTime::from(date)).ok()?.as_millisecond())
    };
    Some(start_ms(first)?..start_ms(first + count)?)
}

/// Returns the seconds from one instant to another, or zero if the second is the earlier.
pub(crate) fn seconds_between(from_ms: i64, until_ms: i64) -> f64 {
    until_ms.saturating_sub(from_ms).max(0) as f64 / 1000.0
}

/// The charge for a job or reservation that has begun and not ended.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct OpenCharge {
    /// The CPUs that the job counts as, with the weights of its GPUs and memory.
    pub(crate) rate: f64,
    /// The start of the time that has not been added to the ledger yet. `None` while the job is
    /// suspended.
    pub(crate) since_ms: Option<i64>,
    /// The end of the job's time limit, as it stood at `since_ms`. This is kept so that shortening
    /// the limit cannot undo time that has been used.
    pub(crate) limit_ends_at_ms: i64,
}

impl OpenCharge {
    /// Returns the CPU-seconds that are due for the part of the period before `until_ms`.
    pub(crate) fn due(&self, period: &Range<i64>, until_ms: i64) -> f64 {
        let seconds = |since_ms: i64| seconds_between(since_ms.max(period.start), until_ms);
        self.rate * self.since_ms.map_or(0.0, seconds)
    }
}

/// What a budget was charged for an attempt, which is kept while a lost attempt's end is in doubt.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct ClosedCharge {
    pub(crate) rate: f64,
    /// The attempt's start, moved later by the length of its suspensions.
    pub(crate) from_ms: i64,
    pub(crate) until_ms: i64,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Ledger {
    /// The terms under which the charges were opened.
    pub(crate) budget: Budget,
    pub(crate) created_at_ms: i64,
    /// The start of the period to which `settled_cpu_seconds` belongs.
    period_start_ms: i64,
    settled_cpu_seconds: f64,
    pub(crate) charges: BTreeMap<JobId, OpenCharge>,
}

impl Ledger {
    pub(crate) fn new(budget: Budget, now_ms: i64) -> Self {
        Self {
            budget,
            created_at_ms: now_ms,
            period_start_ms: period_around(budget.period, now_ms).start,
            settled_cpu_seconds: 0.0,
            charges: BTreeMap::new(),
        }
    }

    pub(crate) fn period(&self, now_ms: i64) -> Range<i64> {
        period_around(self.budget.period, now_ms)
    }

    /// Returns the CPU-seconds of the closed charges. They lapse only when their period is over, so
    /// a new leader whose clock is behind does not renew the budget.
    pub(crate) fn settled(&self, period: &Range<i64>) -> f64 {
        if self.period_start_ms < period.start { 0.0 } else { self.settled_cpu_seconds }
    }

    /// Adds CPU-seconds to the period, or with a negative amount, refunds them.
    pub(crate) fn settle(&mut self, period: &Range<i64>, cpu_seconds: f64) {
        self.settled_cpu_seconds = (self.settled(period) + cpu_seconds).max(0.0);
        self.period_start_ms = period.start;
    }

    /// Changes the run time of an attempt from the first length to the second. Only the part that
    /// was charged to the current period is corrected.
    pub(crate) fn recharge(&mut self, charge: &ClosedCharge, lengths_ms: [i64; 2], now_ms: i64) {
        let period = self.period(now_ms);
        let counted_from_ms = period.start.max(self.created_at_ms);
        let [old, new] = lengths_ms.map(|ms| {
            charge.rate * seconds_between(counted_from_ms, charge.until_ms.min(charge.from_ms + ms))
        });
        self.settle(&period, new - old);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn periods_follow_the_calendar_in_utc() {
        let ms = |text: &str| text.parse::<Timestamp>().unwrap().as_millisecond();
        for (period, start, end) in [
            (BudgetPeriod::Day, "2028-11-30", "2028-12-01"),
            (BudgetPeriod::Week, "2028-11-27", "2028-12-04"),
            (BudgetPeriod::Month, "2028-11-01", "2028-12-01"),
            (BudgetPeriod::Quarter, "2028-10-01", "2029-01-01"),
            (BudgetPeriod::Year, "2028-01-01", "2029-01-01"),
        ] {
            let bounds = ms(&format!("{start}T00:00Z"))..ms(&format!("{end}T00:00Z"));
            for at_ms in [ms("2028-11-30T12:00Z"), bounds.start, bounds.end - 1] {
                assert_eq!(period_around(period, at_ms), bounds, "{period}");
            }
            assert_eq!(period_around(period, bounds.end).start, bounds.end, "{period}");
        }
    }
}
