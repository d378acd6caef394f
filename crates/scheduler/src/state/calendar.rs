//! A node's calendar of reservations, and the capacity that they leave for jobs.
//!
//! The invariant is that at every instant, the reserved resources plus those that other jobs may
//! still hold fit in the node. That sum rises only when a reservation starts, so only those
//! instants are checked.

use std::ops::RangeInclusive;

use anthill_protocol::JobId;
use anthill_protocol::config::rules::Preemption;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::demand::Amount;
use super::node::{Holding, Node};
use super::{Job, NEVER};

/// How long a job may hold its resources after its time limit: five seconds to exit, and one for
/// its node to report that.
pub(crate) const EXIT_MARGIN_MS: i64 = 6000;
/// Jobs that are still in a reservation's way are preempted this long before it begins.
pub(crate) const PREEMPTION_LEAD_MS: i64 = EXIT_MARGIN_MS + 1000;

/// One reservation's period and resources on one node.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct CalendarEntry {
    pub(crate) from_ms: i64,
    pub(crate) until_ms: i64,
    pub(crate) amount: Amount,
}

/// How long a job would hold its resources, and whether it can be preempted sooner.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Occupancy {
    pub(crate) until_ms: i64,
    /// The job is guaranteed to run until this time. Reservations that begin later may cut it
    /// short.
    pub(crate) certain_until_ms: i64,
    pub(crate) preemption: Preemption,
}

impl Occupancy {
    pub(crate) fn until(until_ms: i64, preemption: Preemption) -> Self {
        Self { until_ms, certain_until_ms: until_ms, preemption }
    }

    pub(crate) fn may_be_cut_short(self) -> bool {
        self.certain_until_ms < self.until_ms
    }

    /// Returns the part of `amount` that the job would still hold against a reservation that starts
    /// at `at_ms`.
    pub(crate) fn held_at(self, amount: Amount, at_ms: i64) -> Amount {
        match self.preemption {
            _ if self.until_ms.saturating_add(EXIT_MARGIN_MS) <= at_ms => Amount::default(),
            Preemption::Off => amount,
            Preemption::Suspend => Amount { cpus: 0, ..amount },
            Preemption::Requeue => Amount::default(),
        }
    }
}

impl Holding {
    /// Returns what this job would still hold against a reservation that starts at `at_ms`. A job
    /// inside a reservation counts as nothing, since that reservation's calendar entry covers it.
    pub(crate) fn held_at(&self, at_ms: i64) -> Amount {
        let occupancy = Occupancy::until(self.until_ms, self.preemption);
        self.reservation
            .map_or_else(|| occupancy.held_at(self.in_use(), at_ms), |_| Amount::default())
    }
}

/// How the total reserved on a node changes over time.
pub(crate) struct ReservedTotals(Vec<ReservedTotal>);

struct ReservedTotal {
    from_ms: i64,
    amount: Amount,
    /// Whether a reservation starts at this time, as opposed to only ending.
    is_start: bool,
}

impl ReservedTotals {
    /// Returns the total at `from_ms`, and at the start of each later reservation.
    pub(crate) fn peaks_from(&self, from_ms: i64) -> impl Iterator<Item = (i64, Amount)> {
        let (past, later) = self.0.split_at(self.0.partition_point(|one| one.from_ms <= from_ms));
        let first = (from_ms, past.last().map_or(Amount::default(), |one| one.amount));
        let starts = later.iter().filter(|one| one.is_start).map(|one| (one.from_ms, one.amount));
        [first].into_iter().chain(starts)
    }
}

impl Node {
    /// Returns the totals reserved between two times inclusive, ignoring `except`. They say nothing
    /// about other times, so that a short period costs little in a full calendar.
    pub(crate) fn reserved_totals(
        &self,
        during_ms: RangeInclusive<i64>,
        except: Option<JobId>,
    ) -> ReservedTotals {
        let mut changes = Vec::new();
        for (&id, one) in &self.bookings {
            let overlaps = one.from_ms <= *during_ms.end() && *during_ms.start() < one.until_ms;
            if overlaps && Some(id) != except {
                changes.push((one.from_ms, true, one.amount));
                changes.push((one.until_ms, false, Amount::default() - one.amount));
            }
        }
        changes.sort_by_key(|&(at_ms, ..)| at_ms);
        let mut amount = Amount::default();
        let totals = changes.chunk_by(|one, next| one.0 == next.0).map(|together| {
            amount += together.iter().map(|&(.., change)| change).sum();
            let is_start = together.iter().any(|&(_, is_start, _)| is_start);
            ReservedTotal { from_ms: together[0].0, amount, is_start }
        });
        ReservedTotals(totals.collect())
    }

    /// Returns the total reserved at the beginning of the period, and at the start of each
    /// reservation within it.
    pub(crate) fn reserved_amounts(&self, during_ms: RangeInclusive<i64>) -> Vec<(i64, Amount)> {
        let totals = self.reserved_totals(during_ms.clone(), None);
        let peaks = totals.peaks_from(*during_ms.start());
        peaks.take_while(|(at_ms, _)| during_ms.contains(at_ms)).collect()
    }

    pub(crate) fn held_at(&self, at_ms: i64) -> Amount {
        self.holdings.values().map(|holding| holding.held_at(at_ms)).sum()
    }

    /// Returns the resources held by jobs inside reservations, or inside just one if `only` is
    /// given.
    pub(crate) fn used_in_reservations(&self, only: Option<JobId>) -> Amount {
        let is_selected = |held: &&Holding| {
            held.reservation.is_some() && only.or(held.reservation) == held.reservation
        };
        self.holdings.values().filter(is_selected).map(|holding| holding.amount).sum()
    }

    /// Returns the part of a reservation on this node that its jobs are not using.
    pub(crate) fn free_in_reservation(&self, id: JobId) -> Amount {
        self.bookings
            .get(&id)
            .map_or(Amount::default(), |one| one.amount - self.used_in_reservations(Some(id)))
    }

    pub(crate) fn calendar(&self, now_ms: i64) -> Calendar {
        let mut calendar = Calendar { steps: Vec::new(), soon_ms: now_ms + PREEMPTION_LEAD_MS };
        if self.bookings.is_empty() {
            return calendar;
        }
        let outside = self.holdings.values().filter(|held| held.reservation.is_none());
        let held_now = outside.map(Holding::in_use).sum();
        for (at_ms, booked) in self.reserved_amounts(now_ms..=NEVER) {
            let held = if at_ms <= calendar.soon_ms { held_now } else { self.held_at(at_ms) };
            let step = (at_ms, self.offered() - booked - held);
            calendar.steps.extend((booked != Amount::default()).then_some(step));
        }
        calendar
    }

    pub fn reservations_begun_by(&self, now: Timestamp) -> impl Iterator<Item = JobId> {
        let has_begun = move |(_, one): &(_, &CalendarEntry)| one.from_ms <= now.as_millisecond();
        self.bookings.iter().filter(has_begun).map(|(&id, _)| id)
    }
}

impl Job {
    /// Whether reservations leave a suspended job its CPUs for all of its remaining time.
    pub(crate) fn may_resume_on(&self, node: &Node, calendar: &Calendar, now_ms: i64) -> bool {
        let held = &node.holdings[&self.record.id];
        held.reservation.is_some()
            || calendar.spare(self.occupancy_if_resumed(node, now_ms)).cpus >= held.amount.cpus
    }

    /// Returns the job's occupancy of the node if it were resumed now.
    pub(crate) fn occupancy_if_resumed(&self, node: &Node, now_ms: i64) -> Occupancy {
        Occupancy::until(self.resumed_ends_at_ms(now_ms), node.holdings[&self.record.id].preemption)
    }

    pub(crate) fn resumed_ends_at_ms(&self, now_ms: i64) -> i64 {
        self.resumed_limit_ends_at_ms(now_ms).min(self.deadline_ms())
    }

    /// Returns when the job's time limit runs out if it runs from now on.
    pub(crate) fn resumed_limit_ends_at_ms(&self, now_ms: i64) -> i64 {
        let since = self.run.as_ref().and_then(|run| run.suspended_at);
        let paused_ms = since.map_or(0, |since| (now_ms - since.as_millisecond()).max(0));
        self.limit_ends_at_ms().saturating_add(paused_ms)
    }
}

/// A node's spare capacity at the start of each reservation, as seen by jobs that start now.
pub(crate) struct Calendar {
    steps: Vec<(i64, Amount)>,
    /// The time up to which reservations count as imminent. The scheduler cannot count on a job
    /// ending, or being preempted, before an imminent reservation begins.
    soon_ms: i64,
}

impl Calendar {
    pub(crate) fn is_empty(&self) -> bool {
        self.steps.is_empty()
    }

    fn held_at(soon_ms: i64, occupancy: Occupancy, amount: Amount, at_ms: i64) -> Amount {
        if at_ms <= soon_ms { amount } else { occupancy.held_at(amount, at_ms) }
    }

    /// Returns the most that a job with this occupancy could take without getting in a
    /// reservation's way.
    pub(crate) fn spare(&self, occupancy: Occupancy) -> Amount {
        let occupancy = Occupancy::until(occupancy.certain_until_ms, occupancy.preemption);
        self.steps.iter().fold(Amount::UNLIMITED, |least, &(at_ms, spare)| {
            let unbounded = Amount::UNLIMITED
                - Self::held_at(self.soon_ms, occupancy, Amount::UNLIMITED, at_ms);
            least.min(spare.max(Amount::default()).max(unbounded))
        })
    }

    pub(crate) fn take(&mut self, amount: Amount, occupancy: Occupancy) {
        for (at_ms, spare) in &mut self.steps {
            *spare -= Self::held_at(self.soon_ms, occupancy, amount, *at_ms);
        }
    }
}

/// The time at which a running job is preempted, and the reservation that requires it.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    pub(crate) at_ms: i64,
    pub reservation: JobId,
}

impl Deadline {
    pub(crate) fn before(reservation: JobId, begins_ms: i64) -> Self {
        Self { at_ms: begins_ms - PREEMPTION_LEAD_MS, reservation }
    }

    pub fn at(&self) -> Timestamp {
        Timestamp::from_millisecond(self.at_ms).unwrap_or(Timestamp::MAX)
    }
}
