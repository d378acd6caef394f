//! A reservation's lifecycle: creation, updates, preemption of the jobs in its way, start and end.
//!
//! An active reservation also has a job record. That record holds no resources; the nodes use it to
//! measure the processes of the reservation's users.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::config::rules::Preemption;
use anthill_protocol::job::time_sharing::MAX_JOBS_PER_CPU;
use anthill_protocol::job::{JobRecord, JobState, Outcome};
use anthill_protocol::reservation::{
    ReservationJobs, ReservationRequest, ReservationState, ReservationUpdate,
};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use crate::state::accounting::AssociationId;
use crate::state::calendar::{CalendarEntry, EXIT_MARGIN_MS, PREEMPTION_LEAD_MS};
use crate::state::demand::Amount;
use crate::state::event::{BookerRole, EventResult};
use crate::state::reservation::{Reservation, released_by};
use crate::state::transition::Transition;
use crate::state::wait_reason::WaitReason;
use crate::state::{Scheduler, StopReason};

/// How long a reservation stays in the calendar after its end. Its profile is kept permanently.
const ENDED_RETENTION: SignedDuration = SignedDuration::from_hours(30 * 24);

/// A time-driven action that is due for a reservation.
enum DueAction {
    Begin,
    End,
    Remove,
    /// Suspends a job that is in the reservation's way.
    Suspend(JobId),
    Requeue(JobId),
    Expire(JobId),
    EnforceDeadline(JobId),
}

impl Scheduler {
    /// Whether a [`crate::state::event::Event::Tick`] would change anything now.
    pub fn is_tick_due(&self, now: Timestamp) -> bool {
        self.next_delay_end().is_some_and(|at| at <= now)
            || !self.due_actions(now).is_empty()
            || !self.jobs_out_of_budget(now).is_empty()
    }

    /// Returns why a user's job cannot start in a reservation now, regardless of its free capacity.
    pub(crate) fn reservation_wait_reason(
        &self,
        id: JobId,
        user: &str,
        now_ms: i64,
    ) -> Option<WaitReason> {
        let Some(one) = self.reservations.get(&id).filter(|_| self.is_reservation_member(id, user))
        else {
            return Some(WaitReason::NotReservationMember(id));
        };
        (!one.is_active() || self.must_stop_its_jobs(one, now_ms))
            .then_some(WaitReason::Reservation(id))
    }

    /// Whether the reservation's jobs must stop: at its end, or slightly earlier if the next
    /// reservation needs their resources.
    fn must_stop_its_jobs(&self, one: &Reservation, now_ms: i64) -> bool {
        let until_ms = one.until.as_millisecond();
        let is_needed = |(name, &ours): (&Name, &Amount)| {
            let Some(node) = self.nodes.get(name) else { return false };
            let mut near =
                node.reserved_amounts(until_ms..=now_ms + PREEMPTION_LEAD_MS).into_iter();
            near.any(|(at_ms, booked)| {
                let held = node.holdings.values().filter(|held| held.reservation != Some(one.id));
                let others: Amount = held.map(|held| held.held_at(at_ms)).sum();
                booked.min(ours).reduces_deficit(node.offered() - booked - others - ours)
            })
        };
        until_ms <= now_ms
            || until_ms <= now_ms + PREEMPTION_LEAD_MS && one.allocations.iter().any(is_needed)
    }

    /// Lists the reservation actions that are due. Ends come first, since they free resources for
    /// starts.
    fn due_actions(&self, now: Timestamp) -> Vec<(JobId, DueAction)> {
        let now_ms = now.as_millisecond();
        let mut due_actions = Vec::new();
        for (&id, one) in &self.reservations {
            if one.state.is_over() {
                due_actions.extend(
                    (now.duration_since(one.until) > ENDED_RETENTION)
                        .then_some((id, DueAction::Remove)),
                );
            } else if one.until <= now {
                due_actions.push((id, DueAction::End));
            } else if one.from.as_millisecond() - PREEMPTION_LEAD_MS <= now_ms {
                due_actions.extend(
                    (!one.is_active() && one.from <= now).then_some((id, DueAction::Begin)),
                );
                let is_due = |job: &JobId| {
                    self.jobs[job].deadline_ms() <= now_ms && !self.jobs[job].is_stopping()
                };
                let due = self.jobs_ending_for(id).filter(is_due);
                due_actions.extend(due.map(|job| (id, DueAction::EnforceDeadline(job))));
                let preemptions = one
                    .allocations
                    .keys()
                    .flat_map(|name| self.preemptions_on(name, one.from.max(now)));
                due_actions.extend(preemptions.map(|action| (id, action)));
                if self.must_stop_its_jobs(one, now_ms) {
                    let late = self.jobs_in(one).filter(|job| !self.jobs[job].is_stopping());
                    due_actions.extend(late.map(|job| (id, DueAction::Expire(job))));
                }
            }
        }
        due_actions.sort_by_key(|(_, action)| !matches!(action, DueAction::End));
        due_actions
    }

    fn jobs_in<'a>(&'a self, one: &'a Reservation) -> impl Iterator<Item = JobId> {
        let nodes = one.allocations.keys().filter_map(|name| self.nodes.get(name));
        let holdings = nodes.flat_map(|node| &node.holdings);
        holdings.filter(|(_, held)| held.reservation == Some(one.id)).map(|(&id, _)| id)
    }

    fn jobs_waiting_for(&self, reservation: JobId) -> impl Iterator<Item = JobId> {
        let waiting = self.jobs.iter().filter(move |(_, job)| {
            job.record.resources.reservation == Some(reservation) && job.is_waiting()
        });
        waiting.map(|(&id, _)| id)
    }

    pub fn reservation_jobs(&self, one: &Reservation) -> ReservationJobs {
        let waiting = self.jobs_waiting_for(one.id).count();
        ReservationJobs { running: self.jobs_in(one).collect(), waiting }
    }

    /// Chooses the jobs to preempt so that everything reserved on a node at `at` fits. Preemptible
    /// jobs are chosen first, the most recently started before the others. Next come jobs that
    /// would have ended in time if they had not been suspended.
    fn preemptions_on(&self, name: &Name, at: Timestamp) -> Vec<DueAction> {
        let Some(node) = self.nodes.get(name) else { return Vec::new() };
        let at_ms = at.as_millisecond();
        let staying = node.holdings.iter().filter(|(_, held)| {
            held.reservation.is_none() && held.until_ms.saturating_add(EXIT_MARGIN_MS) > at_ms
        });
        let mut staying: Vec<_> = staying.collect();
        if staying.is_empty() {
            return Vec::new();
        }
        staying.sort_by_key(|(id, held)| {
            (held.preemption == Preemption::Off, Reverse((self.jobs[id].record.started_at, **id)))
        });
        let held: Amount = staying.iter().map(|(_, held)| held.in_use()).sum();
        let mut balance = node.offered() - node.reserved_amounts(at_ms..=at_ms)[0].1 - held;
        let mut due_actions = Vec::new();
        for (&id, held) in staying {
            let suspends = held.preemption == Preemption::Suspend && !held.is_suspended;
            let frees = match suspends {
                true => Amount { cpus: held.amount.cpus, ..Amount::default() },
                false => held.in_use(),
            };
            if frees.reduces_deficit(balance) {
                balance += frees;
                due_actions.push(if suspends {
                    DueAction::Suspend(id)
                } else {
                    DueAction::Requeue(id)
                });
            }
        }
        due_actions
    }
}

impl Transition<'_> {
    pub(crate) fn on_reserve(
        &mut self,
        request: RandomId,
        user: User,
        reservation_request: ReservationRequest,
        guest_uids: BTreeMap<String, u32>,
        role: Option<BookerRole>,
    ) -> EventResult {
        if let Some(&first) = self.state.requests.get(&(user.uid, request)) {
            return Ok(first);
        }
        let mut all =
            self.state.build_reservations(&user, reservation_request, role, self.stamp.at)?;
        let guest_uids = Arc::new(guest_uids);
        for one in all.iter_mut() {
            one.guest_uids = guest_uids.clone();
        }
        if role.is_some() {
            self.state.note_uid(&user);
        }
        let first = all.first().map(|one| one.id);
        self.state.last_reservation += all.len() as u64;
        self.remember_request((user.uid, request), first);
        let displacing: Vec<JobId> =
            all.iter().filter(|one| one.displaces(role)).map(|one| one.id).collect();
        for one in all {
            self.store_reservation(one);
        }
        for id in displacing {
            self.displace_for(id);
        }
        self.on_tick();
        Ok(first)
    }

    /// Stores a reservation and its calendar entries, replacing any earlier version.
    fn store_reservation(&mut self, one: Reservation) {
        let old = self.state.reservations.remove(&one.id);
        for name in old.iter().flat_map(|old| old.allocations.keys()) {
            if let Some(node) = self.state.nodes.get_mut(name) {
                node.bookings.remove(&one.id);
            }
        }
        let from_ms = one.from.as_millisecond();
        let until_ms = one.until.as_millisecond();
        for (name, &amount) in one.allocations.iter().filter(|_| !one.state.is_over()) {
            let entry = CalendarEntry { from_ms, until_ms, amount };
            if let Some(node) = self.state.nodes.get_mut(name) {
                node.bookings.insert(one.id, entry);
            }
        }
        let id = one.id;
        self.state.reservations.insert(id, one);
        self.recompute_deadlines_for(id);
    }

    pub(crate) fn update_reservation(&mut self, one: Reservation) {
        let id = one.id;
        let record = one.record();
        self.store_reservation(Reservation {
            changed_at: self.stamp.at,
            sequence: one.sequence + 1,
            ..one
        });
        let Some(was) = self.state.jobs.get(&id).map(|job| job.association) else { return };
        let association = self.association_of(&record);
        self.charge(id, -1);
        self.state.accounting.count_queued(was, -1);
        self.state.accounting.count_queued(association, 1);
        self.update_job(id, |job| {
            job.association = association;
            job.record.user = record.user;
            job.record.resources = record.resources;
        });
        self.charge(id, 1);
        self.update_desired_state(id, |_| {});
    }

    /// Returns the association whose fair share and job count the record is charged to.
    pub(crate) fn association_of(&mut self, record: &JobRecord) -> AssociationId {
        self.state.accounting.association(&record.user, &record.resources.account)
    }

    /// Resends the active reservations to their nodes, since the rules determine their members and
    /// how strictly they are enforced.
    pub(crate) fn resend_active_reservations(&mut self) {
        let active = self.state.jobs.range(JobId::reservation(0)..).map(|(&id, _)| id);
        for id in active.collect::<Vec<_>>() {
            self.update_desired_state(id, |_| {});
        }
    }

    pub(crate) fn on_update_reservation(
        &mut self,
        request: RandomId,
        by: &User,
        id: JobId,
        change: ReservationUpdate,
        role: Option<BookerRole>,
        if_sequence: Option<u32>,
    ) -> Result<(), ApiError> {
        if self.state.requests.contains_key(&(by.uid, request)) {
            return Ok(());
        }
        self.state.ensure_unchanged(id, if_sequence)?;
        let affected = self.state.updated_reservations(id, &change, role, self.stamp.at)?;
        if matches!(change, ReservationUpdate::Release { .. }) {
            // Release the last occurrence first, so that waiting jobs are not moved from each
            // occurrence to the next.
            for one in affected.iter().rev() {
                self.end_reservation(one.id, Some(released_by(by)));
            }
        } else {
            let displaces = affected[0].displaces(role);
            for one in affected {
                self.update_reservation(one);
            }
            if displaces {
                self.displace_for(id);
            }
        }
        self.remember_request((by.uid, request), None);
        self.on_tick();
        Ok(())
    }

    /// Performs the reservation actions that are due. This repeats, because preempting a job can
    /// expose the next job that time-shares its CPUs.
    pub(crate) fn on_tick(&mut self) {
        self.end_due_delays();
        for _ in 0..MAX_JOBS_PER_CPU {
            let due_actions = self.state.due_actions(self.stamp.at);
            if due_actions.is_empty() {
                break;
            }
            self.perform_actions(due_actions);
        }
        self.stop_jobs_out_of_budget();
    }

    fn perform_actions(&mut self, due_actions: Vec<(JobId, DueAction)>) {
        for (id, action) in due_actions {
            match action {
                DueAction::Begin => self.begin_reservation(id),
                DueAction::End => self.end_reservation(id, None),
                DueAction::Remove => drop(self.state.reservations.remove(&id)),
                DueAction::Suspend(job)
                    if self.state.jobs[&job].record.state == JobState::Running =>
                {
                    if !self.state.jobs[&job].is_stopping() {
                        self.suspend(job, format!("suspended for the reservation {id}"))
                    }
                }
                DueAction::Suspend(_) => {}
                DueAction::Requeue(job) => self.stop(job, StopReason::Preempt { by: id }),
                DueAction::EnforceDeadline(job) => self.enforce_deadline(job),
                DueAction::Expire(job) => self.stop(job, StopReason::Expired(id)),
            }
        }
    }

    fn begin_reservation(&mut self, id: JobId) {
        let Some(one) = self.state.reservations.get_mut(&id) else { return };
        one.state = ReservationState::Active;
        one.opened_at = Some(self.stamp.at);
        if !one.is_maintenance {
            let record = one.record();
            self.mirror_job(record);
            self.charge(id, 1);
        }
    }

    /// Ends a reservation. With a `reason`, it is released early.
    pub(crate) fn end_reservation(&mut self, id: JobId, reason: Option<String>) {
        let one = self.state.reservations.get(&id).filter(|one| !one.state.is_over());
        let Some(mut one) = one.cloned() else { return };
        let at = self.stamp.at;
        for job in self.state.jobs_in(&one).collect::<BTreeSet<_>>() {
            self.record_use_in_reservation(job);
            self.stop(job, StopReason::Expired(id));
        }
        let next = self.state.occurrences_from(id).nth(1).map(|next| next.id);
        for job in self.state.jobs_waiting_for(id).collect::<Vec<_>>() {
            self.move_to_next_occurrence(job, id, next);
        }
        if reason.is_some() {
            one.until = if one.is_active() { at.clamp(one.from, one.until) } else { one.until };
            one.sequence += 1;
        }
        one.state = reason.as_ref().map_or(ReservationState::Ended, |_| ReservationState::Released);
        one.reason = reason;
        one.changed_at = at;
        if self.state.jobs.contains_key(&id) {
            self.charge(id, -1);
            self.mirror_job(one.record());
        }
        self.store_reservation(one);
    }

    /// Moves a job whose reservation is over to the next occurrence, or cancels it if there is
    /// none.
    pub(crate) fn move_to_next_occurrence(&mut self, job: JobId, over: JobId, next: Option<JobId>) {
        if next.is_some() {
            self.update_job(job, |job| Arc::make_mut(&mut job.record.resources).reservation = next);
        } else {
            let reason = format!("its reservation, {over}, ended before it could start");
            self.finish(job, Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at));
        }
    }

    /// Records a job's CPU time on its reservation, so that usage does not count it twice. A job
    /// that outlasts the reservation was already counted when that ended.
    pub(crate) fn record_use_in_reservation(&mut self, job: JobId) {
        let job = &self.state.jobs[&job];
        let reservation = job.record.resources.reservation;
        let Some(id) = reservation
            .filter(|id| self.state.reservations.get(id).is_some_and(Reservation::is_active))
        else {
            return;
        };
        let lent_ms =
            job.held_cpus() as f64 * job.record.elapsed_seconds(self.stamp.at).unwrap_or(0.0) * 1e3;
        self.update_job(id, |own| *own.record.lent_cpu_ms.get_or_insert(0) += lent_ms as i64);
    }

    pub(crate) fn remove_node_from_reservations(&mut self, name: &Name) {
        for id in self.state.nodes[name].bookings.keys().copied().collect::<Vec<_>>() {
            if self.state.reservations[&id].allocations.len() == 1 {
                self.end_reservation(id, Some(format!("{name} was removed from the cluster")));
            } else if let Some(one) = self.state.reservations.get_mut(&id) {
                one.allocations.remove(name);
                one.sequence += 1;
            }
        }
    }
}
