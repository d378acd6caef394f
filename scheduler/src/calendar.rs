//! One node's bookings, and what they leave for jobs.
//!
//! At every instant, what is booked and what other jobs may then still hold fit in the node
//! together. That sum rises only when a booking starts, so only those instants are looked at.

use std::collections::BTreeMap;

use anthill_protocol::JobId;
use anthill_protocol::rules::Preemption;
use serde::{Deserialize, Serialize};

use crate::need::Amount;
use crate::{Holding, Job, Node};

/// After its time limit, a job has five seconds to exit, and its node needs one to tell.
pub(crate) const MARGIN_MS: i64 = 6000;
/// So long before a reservation, whatever is still in its way is preempted.
pub(crate) const LEAD_MS: i64 = MARGIN_MS + 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Booking {
    pub(crate) from_ms: i64,
    pub(crate) until_ms: i64,
    pub(crate) amount: Amount,
}

/// How long a job would hold its room, and whether it would give it up sooner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Stay {
    pub(crate) until_ms: i64,
    /// Reservations that begin later than this may cut it short.
    pub(crate) certain_until_ms: i64,
    pub(crate) yields: Preemption,
}

impl Stay {
    pub(crate) fn until(until_ms: i64, yields: Preemption) -> Self {
        Self { until_ms, certain_until_ms: until_ms, yields }
    }

    pub(crate) fn may_be_cut_short(self) -> bool {
        self.certain_until_ms < self.until_ms
    }

    /// What a reservation that starts then cannot have, of what the job holds.
    pub(crate) fn keeps(self, amount: Amount, at_ms: i64) -> Amount {
        match self.yields {
            _ if self.until_ms.saturating_add(MARGIN_MS) <= at_ms => Amount::default(),
            Preemption::Off => amount,
            Preemption::Suspend => Amount { cpus: 0, ..amount },
            Preemption::Requeue => Amount::default(),
        }
    }
}

impl Holding {
    /// A job in a reservation is covered by that one's booking.
    pub(crate) fn kept_at(&self, at_ms: i64) -> Amount {
        let stay = Stay::until(self.until_ms, self.yields);
        self.within.map_or_else(|| stay.keeps(self.in_use(), at_ms), |_| Amount::default())
    }
}

impl Node {
    /// What is booked at `from_ms` and at each later start, leaving out one reservation.
    pub(crate) fn booked(&self, from_ms: i64, except: Option<JobId>) -> Vec<(i64, Amount)> {
        let mut changes = BTreeMap::from([(from_ms, (true, Amount::default()))]);
        for (_, one) in self.bookings.iter().filter(|(id, _)| Some(**id) != except) {
            let start = changes.entry(one.from_ms.max(from_ms)).or_default();
            *start = (true, start.1 + one.amount);
            changes.entry(one.until_ms.max(from_ms)).or_default().1 -= one.amount;
        }
        let mut sum = Amount::default();
        let sums = changes.into_iter().filter_map(|(at_ms, (is_start, change))| {
            sum += change;
            is_start.then_some((at_ms, sum))
        });
        sums.collect()
    }

    pub(crate) fn kept_at(&self, at_ms: i64) -> Amount {
        self.holdings.values().map(|holding| holding.kept_at(at_ms)).sum()
    }

    /// What the jobs in reservations hold, or those in one.
    pub(crate) fn lent(&self, only: Option<JobId>) -> Amount {
        let is_meant =
            |held: &&Holding| held.within.is_some() && only.or(held.within) == held.within;
        self.holdings.values().filter(is_meant).map(|holding| holding.amount).sum()
    }

    /// What another job could have out of a reservation.
    pub(crate) fn left_in(&self, id: JobId) -> Amount {
        self.bookings.get(&id).map_or(Amount::default(), |one| one.amount - self.lent(Some(id)))
    }

    pub(crate) fn calendar(&self, now_ms: i64) -> Calendar {
        let mut calendar = Calendar { steps: Vec::new(), soon_ms: now_ms + LEAD_MS };
        if self.bookings.is_empty() {
            return calendar;
        }
        let outside = self.holdings.values().filter(|held| held.within.is_none());
        let held_now = outside.map(Holding::in_use).sum();
        for (at_ms, booked) in self.booked(now_ms, None) {
            let held = if at_ms <= calendar.soon_ms { held_now } else { self.kept_at(at_ms) };
            let step = (at_ms, self.offered() - booked - held);
            calendar.steps.extend((booked != Amount::default()).then_some(step));
        }
        calendar
    }

    pub fn reserved_by(&self, now: jiff::Timestamp) -> impl Iterator<Item = JobId> {
        let has_begun = move |(_, one): &(_, &Booking)| one.from_ms <= now.as_millisecond();
        self.bookings.iter().filter(has_begun).map(|(&id, _)| id)
    }
}

impl Job {
    /// Whether a suspended job could have its CPUs for all the time that it has left.
    pub(crate) fn may_resume_on(&self, node: &Node, calendar: &Calendar, now_ms: i64) -> bool {
        let held = &node.holdings[&self.record.id];
        held.within.is_some() || calendar.spare(self.stay_on(node, now_ms)).cpus >= held.amount.cpus
    }

    /// If it were resumed now.
    pub(crate) fn stay_on(&self, node: &Node, now_ms: i64) -> Stay {
        Stay::until(self.resumed_ends_at_ms(now_ms), node.holdings[&self.record.id].yields)
    }

    pub(crate) fn resumed_ends_at_ms(&self, now_ms: i64) -> i64 {
        let since = self.run.as_ref().and_then(|run| run.suspended_at);
        let paused_ms = since.map_or(0, |since| (now_ms - since.as_millisecond()).max(0));
        self.limit_ends_at_ms().saturating_add(paused_ms).min(self.deadline_ms())
    }
}

/// What a node has to spare at the start of each booking, for jobs that start now.
pub(crate) struct Calendar {
    steps: Vec<(i64, Amount)>,
    /// Until then, it is too late to count on a job ending or making way.
    soon_ms: i64,
}

impl Calendar {
    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    fn keeps(soon_ms: i64, stay: Stay, amount: Amount, at_ms: i64) -> Amount {
        if at_ms <= soon_ms { amount } else { stay.keeps(amount, at_ms) }
    }

    pub(crate) fn spare(&self, stay: Stay) -> Amount {
        let stay = Stay::until(stay.certain_until_ms, stay.yields);
        self.steps.iter().fold(Amount::ALL, |least, &(at_ms, spare)| {
            let unbounded = Amount::ALL - Self::keeps(self.soon_ms, stay, Amount::ALL, at_ms);
            least.min(spare.max(Amount::default()).max(unbounded))
        })
    }

    pub(crate) fn take(&mut self, amount: Amount, stay: Stay) {
        for (at_ms, spare) in &mut self.steps {
            *spare -= Self::keeps(self.soon_ms, stay, amount, *at_ms);
        }
    }
}
