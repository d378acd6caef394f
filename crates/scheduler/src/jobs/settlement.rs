//! Corrects the charge of an attempt that ran for less time than the queue had recorded.
//!
//! An attempt is charged until its end is committed. That can be days late, if its node dies or is
//! cut off. A node that reports the end also says how long the attempt ran. For a lost attempt only
//! history can tell, so the leader commits a [`Settlement`] later.
//!
//! Nothing is corrected before the first `Event::Settle`, which the leader commits once every
//! collector knows that event. Earlier log entries therefore replay as they were first applied.

use anthill_protocol::JobId;
use anthill_protocol::job::LOST_IN_RECOVERY;

use crate::state::Scheduler;
use crate::state::charge::{Charge, EndedAttempt, Settlement};
use crate::state::ledger::ClosedCharge;
use crate::state::transition::Transition;

/// A reported end is corrected only if it was committed later than this. Every attempt takes a
/// moment to launch and to report.
const MAX_REPORT_DELAY_MS: i64 = 60_000;
/// The most lost attempts that await a correction. Beyond this, those with the lowest job ids keep
/// their uncorrected charges.
pub(crate) const MAX_UNSETTLED: usize = 50_000;

impl Scheduler {
    /// The lost attempts whose charges are not final. `None` until the first `Event::Settle`.
    pub fn unsettled_attempts(&self) -> Option<Vec<EndedAttempt>> {
        Some(self.unsettled.as_ref()?.keys().copied().collect())
    }

    /// Whether committing the settlement would change anything.
    pub fn is_changed_by(&self, settlement: &Settlement) -> bool {
        let charge = self.unsettled.as_ref().and_then(|all| all.get(&settlement.attempt));
        charge.is_some_and(|charge| {
            settlement.is_final || settlement.ran_ms.clamp(0, charge.held_ms) != charge.charged_ms
        })
    }
}

impl Transition<'_> {
    /// Looks at the attempt that has just ended on all its nodes, and has been charged until now.
    pub(crate) fn note_overcharge(&mut self, id: JobId, budget: Option<ClosedCharge>) {
        let job = &self.state.jobs[&id];
        let record = &job.record;
        // A job in a reservation is not charged, since the reservation is.
        if self.state.unsettled.is_none() || record.resources.reservation.is_some() {
            return;
        }
        let first = record.shares.first().and_then(|share| share.outcome.as_ref());
        let Some((start, first)) = record.started_at.zip(first) else { return };
        let started_at_ms = start.as_millisecond();
        let held_ms = (self.stamp.at.as_millisecond() - started_at_ms - record.suspended_ms).max(0);
        let mut charge = Charge {
            association: job.association,
            cpus: job.held_cpus(),
            budget,
            started_at_ms,
            charged_ms: held_ms,
            held_ms,
        };
        let is_lost = first.is_lost() || first.reason.as_deref() == Some(LOST_IN_RECOVERY);
        if is_lost && first.fault.is_none() {
            let attempt = (id, record.past_attempts.len());
            let unsettled = self.state.unsettled.get_or_insert_default();
            unsettled.insert(attempt, charge);
            if unsettled.len() > MAX_UNSETTLED {
                unsettled.pop_first();
            }
        } else if let Some(began) = first.started_at {
            let ends = record.shares.iter().filter_map(|share| share.outcome.as_ref());
            let frozen_ms = ends.map(|end| end.delays.suspended_ms).max().unwrap_or(0);
            let ran_ms = (first.ended_at.as_millisecond() - began.as_millisecond())
                .saturating_sub_unsigned(frozen_ms.max(record.suspended_ms.max(0) as u64))
                .max(0);
            if held_ms - ran_ms > MAX_REPORT_DELAY_MS {
                self.recharge(&mut charge, ran_ms);
            }
        }
    }

    pub(crate) fn on_settle(&mut self, settlements: Vec<Settlement>) {
        let mut unsettled = self.state.unsettled.take().unwrap_or_default();
        for Settlement { attempt, ran_ms, is_final } in settlements {
            if let Some(charge) = unsettled.get_mut(&attempt) {
                self.recharge(charge, ran_ms);
            }
            if is_final {
                unsettled.remove(&attempt);
            }
        }
        self.state.unsettled = Some(unsettled);
    }

    /// Charges the attempt for `ran_ms`, in place of the length that it is charged for now.
    fn recharge(&mut self, charge: &mut Charge, ran_ms: i64) {
        let ran_ms = ran_ms.clamp(0, charge.held_ms);
        let ends_ms = [charge.charged_ms, ran_ms].map(|ms| charge.started_at_ms + ms);
        let half_life = self.state.rules.policy.half_life_seconds;
        self.state.accounting.move_end(charge, ends_ms, self.stamp.at, half_life);
        let accounting = &mut self.state.accounting;
        let account = &accounting.associations[charge.association].account;
        if let Some((ledger, closed)) = accounting.ledgers.get_mut(account).zip(charge.budget) {
            ledger.recharge(&closed, [charge.charged_ms, ran_ms], self.stamp.at.as_millisecond());
        }
        charge.charged_ms = ran_ms;
    }
}
