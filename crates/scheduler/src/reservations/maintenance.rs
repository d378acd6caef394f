//! Maintenance reservations. An admin's maintenance is never rejected for lack of capacity; it
//! displaces the jobs and reservations in its way.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::config::rules::Preemption;
use anthill_protocol::reservation::{Displaced, Displacement};

use crate::state::Scheduler;
use crate::state::calendar::{EXIT_MARGIN_MS, PREEMPTION_LEAD_MS};
use crate::state::event::BookerRole;
use crate::state::node::Node;
use crate::state::reservation::Reservation;
use crate::state::transition::Transition;

impl Reservation {
    pub(crate) fn displaces(&self, role: Option<BookerRole>) -> bool {
        self.is_maintenance && role == Some(BookerRole::Admin)
    }
}

impl Scheduler {
    /// Returns the reservations that must leave the node for the maintenance to fit, newest first.
    fn conflicting_reservations(
        &self,
        node: &Node,
        maintenance: &Reservation,
        now_ms: i64,
    ) -> Vec<JobId> {
        let from_ms = maintenance.from.as_millisecond().max(now_ms);
        let last_ms = maintenance.until.as_millisecond() - 1;
        let during = node.reserved_amounts(from_ms..=last_ms).into_iter();
        let mut balances: Vec<_> =
            during.map(|(at_ms, booked)| (at_ms, node.offered() - booked)).collect();
        let mut in_the_way = Vec::new();
        for (id, booking) in node.bookings.iter().rev() {
            let first = balances.partition_point(|(at_ms, _)| *at_ms < booking.from_ms);
            let end = balances.partition_point(|(at_ms, _)| *at_ms < booking.until_ms);
            let balances = &mut balances[first..end];
            if balances.iter().any(|(_, balance)| booking.amount.reduces_deficit(*balance))
                && !self.reservations[id].is_maintenance
            {
                for (_, balance) in balances.iter_mut() {
                    *balance += booking.amount;
                }
                in_the_way.push(*id);
            }
        }
        in_the_way
    }

    /// Returns the jobs on the maintenance's nodes that could still be running when it begins, most
    /// recently started first.
    fn jobs_that_could_overrun(&self, maintenance: &Reservation, from_ms: i64) -> Vec<JobId> {
        let nodes = maintenance.allocations.keys().filter_map(|name| self.nodes.get(name));
        let late = nodes.flat_map(|node| &node.holdings).filter(|(id, held)| {
            let outlasts = held.until_ms.saturating_add(EXIT_MARGIN_MS) > from_ms;
            outlasts && held.reservation.is_none() && !id.is_reservation()
        });
        let ordered: BTreeSet<_> =
            late.map(|(&id, _)| Reverse((self.jobs[&id].record.started_at, id))).collect();
        ordered.into_iter().map(|Reverse((_, id))| id).collect()
    }
}

impl Transition<'_> {
    /// Makes room for maintenance that is already in the calendar, and records what it displaced.
    pub(crate) fn displace_for(&mut self, id: JobId) {
        let maintenance = self.state.reservations[&id].clone();
        let now_ms = self.stamp.at.as_millisecond();
        let mut displaced = maintenance.displaced.clone();
        // If the maintenance has moved, some jobs may no longer be in its way. Remove those from
        // the list of displaced jobs.
        displaced.retain(|one| {
            let job = self.state.jobs.get(&one.id).filter(|_| !one.id.is_reservation());
            job.is_none_or(|job| job.run.is_none() || job.deadline().is_some())
        });
        for name in maintenance.allocations.keys() {
            let Some(node) = self.state.nodes.get(name) else { continue };
            for other in self.state.conflicting_reservations(node, &maintenance, now_ms) {
                displaced.push(self.displace_reservation(other, &maintenance));
            }
        }
        let from_ms = maintenance.from.as_millisecond().max(now_ms);
        for job in self.state.jobs_that_could_overrun(&maintenance, from_ms) {
            displaced.extend(self.displace_job(job, &maintenance));
        }
        let mut seen = BTreeSet::new();
        displaced.retain(|one| seen.insert((one.id, one.outcome)));
        if let Some(maintenance) = self.state.reservations.get_mut(&id) {
            maintenance.displaced = displaced;
        }
    }

    /// Shortens a reservation to its part before the maintenance, or else postpones it to its part
    /// after, or else releases it.
    fn displace_reservation(&mut self, id: JobId, maintenance: &Reservation) -> Displaced {
        let mut one = self.state.reservations[&id].clone();
        let user = one.holder.name.clone();
        let outcome = if one.from.max(self.stamp.at) < maintenance.from {
            one.until = maintenance.from;
            Displacement::Shortened
        } else if !one.is_active() && maintenance.until < one.until {
            one.from = maintenance.until;
            Displacement::Postponed
        } else {
            Displacement::Released
        };
        let reason = Some(format!("{outcome} for the maintenance {}", maintenance.id));
        if outcome == Displacement::Released {
            self.end_reservation(id, reason);
        } else {
            self.update_reservation(Reservation { reason, ..one });
        }
        Displaced { id, user, outcome }
    }

    fn displace_job(&mut self, id: JobId, maintenance: &Reservation) -> Option<Displaced> {
        let job = &self.state.jobs[&id];
        let user = job.record.user.name.clone();
        let conflict = self.state.first_capacity_conflict(job, self.stamp.at.as_millisecond());
        let is_sooner = |at_ms: i64| {
            at_ms + PREEMPTION_LEAD_MS < maintenance.until.as_millisecond()
                && job.deadline().is_none_or(|old| at_ms < old.at_ms)
        };
        if let Some(deadline) = conflict.filter(|conflict| is_sooner(conflict.at_ms)) {
            self.set_deadline(id, Some(deadline));
        } else {
            // A preemptible job is preempted for any reservation, so it needs no deadline.
            let partition = self.state.rules.partitions.get(&job.record.resources.partition)?;
            let is_preemptible = job.preemption_in(partition) != Preemption::Off;
            if !(is_preemptible && maintenance.extent.is_whole_nodes()) {
                return None;
            }
        }
        Some(Displaced { id, user, outcome: Displacement::Preempted })
    }
}
