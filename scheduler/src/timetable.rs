//! A reservation's life: it is booked, perhaps changed, has way made for it, begins and ends.
//!
//! While it lasts it has a job's record too, which holds nothing, and by which its nodes measure
//! its people's own processes.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobState, Outcome};
use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::{Rebooking, ReservationState, Wish};
use anthill_protocol::rules::Preemption;
use anthill_protocol::{JobId, Name, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use crate::calendar::{Booking, LEAD_MS, MARGIN_MS};
use crate::change::Change;
use crate::ledger::PayerId;
use crate::need::Amount;
use crate::reservation::released_by;
use crate::rota::MAX_JOBS_PER_CPU;
use crate::state::Stop;
use crate::{BookerRole, Reply, Reservation, Scheduler, WaitReason};

/// For so long after its end it stays in the calendar. Its profile is kept for good.
const REMEMBERED: SignedDuration = SignedDuration::from_hours(30 * 24);

enum Chore {
    Open,
    Close,
    Forget,
    /// Each with the job that is in its way, or is in it too late.
    Suspend(JobId),
    Requeue(JobId),
    Expire(JobId),
    EnforceDeadline(JobId),
}

impl Scheduler {
    /// Whether [`crate::Event::Tick`] would do anything.
    pub fn is_due(&self, now: Timestamp) -> bool {
        !self.chores(now).is_empty()
    }

    /// Why a user's job cannot start in a reservation now, whatever room that has.
    pub(crate) fn wait_to_enter(&self, id: JobId, user: &str, now_ms: i64) -> Option<WaitReason> {
        let Some(one) = self.reservations.get(&id).filter(|_| self.is_tenant(id, user)) else {
            return Some(WaitReason::Stranger(id));
        };
        (!one.is_active() || self.is_past_last_call(one, now_ms))
            .then_some(WaitReason::Reservation(id))
    }

    /// The jobs in it must stop at its end, or a little before if the next one needs their room.
    fn is_past_last_call(&self, one: &Reservation, now_ms: i64) -> bool {
        let until_ms = one.until.as_millisecond();
        let is_needed = |(name, &ours): (&Name, &Amount)| {
            let Some(node) = self.nodes.get(name) else { return false };
            let mut near = node
                .booked(until_ms, None)
                .into_iter()
                .take_while(|(at_ms, _)| *at_ms <= now_ms + LEAD_MS);
            near.any(|(at_ms, booked)| {
                let held = node.holdings.values().filter(|held| held.within != Some(one.id));
                let others: Amount = held.map(|held| held.kept_at(at_ms)).sum();
                booked.min(ours).relieves(node.offered() - booked - others - ours)
            })
        };
        until_ms <= now_ms || until_ms <= now_ms + LEAD_MS && one.berths.iter().any(is_needed)
    }

    /// Ends come first, since they make room for starts.
    fn chores(&self, now: Timestamp) -> Vec<(JobId, Chore)> {
        let (now_ms, mut chores) = (now.as_millisecond(), Vec::new());
        for (&id, one) in &self.reservations {
            if one.state.is_over() {
                chores.extend(
                    (now.duration_since(one.until) > REMEMBERED).then_some((id, Chore::Forget)),
                );
            } else if one.until <= now {
                chores.push((id, Chore::Close));
            } else if one.from.as_millisecond() - LEAD_MS <= now_ms {
                chores.extend((!one.is_active() && one.from <= now).then_some((id, Chore::Open)));
                let is_due = |job: &JobId| {
                    self.jobs[job].deadline_ms() <= now_ms && !self.jobs[job].is_stopping()
                };
                let due = self.jobs_ending_for(id).filter(is_due);
                chores.extend(due.map(|job| (id, Chore::EnforceDeadline(job))));
                let way = one.berths.keys().flat_map(|name| self.way_on(name, one.from.max(now)));
                chores.extend(way.map(|chore| (id, chore)));
                if self.is_past_last_call(one, now_ms) {
                    let late = self.jobs_in(one).filter(|job| !self.jobs[job].is_stopping());
                    chores.extend(late.map(|job| (id, Chore::Expire(job))));
                }
            }
        }
        chores.sort_by_key(|(_, chore)| !matches!(chore, Chore::Close));
        chores
    }

    fn jobs_in<'a>(&'a self, one: &'a Reservation) -> impl Iterator<Item = JobId> {
        let nodes = one.berths.keys().filter_map(|name| self.nodes.get(name));
        let holdings = nodes.flat_map(|node| &node.holdings);
        holdings.filter(|(_, held)| held.within == Some(one.id)).map(|(&id, _)| id)
    }

    /// What must be preempted for all that is booked then to fit: jobs that started on that
    /// understanding, the youngest first, and then any that a suspension has made late.
    fn way_on(&self, name: &Name, at: Timestamp) -> Vec<Chore> {
        let (Some(node), at_ms) = (self.nodes.get(name), at.as_millisecond()) else {
            return Vec::new();
        };
        let staying = node.holdings.iter().filter(|(_, held)| {
            held.within.is_none() && held.until_ms.saturating_add(MARGIN_MS) > at_ms
        });
        let mut staying: Vec<_> = staying.collect();
        staying.sort_by_key(|(id, held)| {
            (held.yields == Preemption::Off, Reverse((self.jobs[id].record.started_at, **id)))
        });
        let held: Amount = staying.iter().map(|(_, held)| held.in_use()).sum();
        let mut balance = node.offered() - node.booked(at_ms, None)[0].1 - held;
        let mut chores = Vec::new();
        for (&id, held) in staying {
            let suspends = held.yields == Preemption::Suspend && !held.is_suspended;
            let frees = match suspends {
                true => Amount { cpus: held.amount.cpus, ..Amount::default() },
                false => held.in_use(),
            };
            if frees.relieves(balance) {
                balance += frees;
                chores.push(if suspends { Chore::Suspend(id) } else { Chore::Requeue(id) });
            }
        }
        chores
    }
}

impl Change<'_> {
    pub(crate) fn on_reserve(
        &mut self,
        request: RandomId,
        user: User,
        wish: Wish,
        guest_uids: BTreeMap<String, u32>,
        role: Option<BookerRole>,
    ) -> Reply {
        if let Some(&first) = self.state.requests.get(&(user.uid, request)) {
            return Ok(first);
        }
        let mut all = self.state.book(&user, wish, role, self.stamp.at)?;
        let guest_uids = Arc::new(guest_uids);
        all.iter_mut().for_each(|one| one.guest_uids = guest_uids.clone());
        if role.is_some() {
            self.state.note_uid(&user);
        }
        let first = all.first().map(|one| one.id);
        self.state.last_reservation += all.len() as u64;
        self.remember((user.uid, request), first);
        let displacing: Vec<JobId> =
            all.iter().filter(|one| one.displaces(role)).map(|one| one.id).collect();
        all.into_iter().for_each(|one| self.enter(one));
        displacing.into_iter().for_each(|id| self.displace_for(id));
        self.on_tick();
        Ok(first)
    }

    /// Puts it in the books, in place of what they had.
    fn enter(&mut self, one: Reservation) {
        let old = self.state.reservations.remove(&one.id);
        for name in old.iter().flat_map(|old| old.berths.keys()) {
            self.state.nodes.get_mut(name).map(|node| node.bookings.remove(&one.id));
        }
        let (from_ms, until_ms) = (one.from.as_millisecond(), one.until.as_millisecond());
        for (name, &amount) in one.berths.iter().filter(|_| !one.state.is_over()) {
            let booking = Booking { from_ms, until_ms, amount };
            self.state.nodes.get_mut(name).map(|node| node.bookings.insert(one.id, booking));
        }
        let id = one.id;
        self.state.reservations.insert(id, one);
        self.review_deadlines_for(id);
    }

    pub(crate) fn amend(&mut self, one: Reservation) {
        let (id, record) = (one.id, one.record());
        self.enter(Reservation { changed_at: self.stamp.at, sequence: one.sequence + 1, ..one });
        let Some(was) = self.state.jobs.get(&id).map(|job| job.payer) else { return };
        let payer = self.payer_of(&record);
        self.charge(id, -1);
        self.state.ledger.count_queued(was, -1);
        self.state.ledger.count_queued(payer, 1);
        self.revise(id, |job| {
            (job.payer, job.record.user, job.record.resources) =
                (payer, record.user, record.resources)
        });
        self.charge(id, 1);
        self.steer(id, |_| {});
    }

    /// Whose fair share and count of unfinished jobs the record uses up. A reservation that has been
    /// handed over stays with whoever booked it.
    pub(crate) fn payer_of(&mut self, record: &JobRecord) -> PayerId {
        match self.state.reservations.get(&record.id) {
            Some(Reservation { booked_by: Some((name, account)), booker_uid, .. }) => {
                let uid = booker_uid.unwrap_or(User::UNKNOWN_UID);
                self.state.ledger.payer(&User { name: name.clone(), uid }, account)
            }
            _ => self.state.ledger.payer(&record.user, &record.resources.account),
        }
    }

    /// Has the nodes told afresh, since the rules say who shares a reservation and how firm it is.
    pub(crate) fn renew_tenancies(&mut self) {
        let active = self.state.jobs.range(JobId::reservation(0)..).map(|(&id, _)| id);
        active.collect::<Vec<_>>().into_iter().for_each(|id| self.steer(id, |_| {}));
    }

    pub(crate) fn on_rebook(
        &mut self,
        request: RandomId,
        by: &User,
        id: JobId,
        change: Rebooking,
        role: Option<BookerRole>,
    ) -> Result<(), Refusal> {
        if self.state.requests.contains_key(&(by.uid, request)) {
            return Ok(());
        }
        let meant = self.state.rebooked(id, &change, role, self.stamp.at)?;
        if matches!(change, Rebooking::Release { .. }) {
            // The last first, so that waiting jobs are not passed from each to the next.
            meant.iter().rev().for_each(|one| self.close(one.id, Some(released_by(by))));
        } else {
            let displaces = meant[0].displaces(role);
            meant.into_iter().for_each(|one| self.amend(one));
            if displaces {
                self.displace_for(id);
            }
        }
        self.remember((by.uid, request), None);
        self.on_tick();
        Ok(())
    }

    /// A job that makes way shows the next of those that share its CPUs.
    pub(crate) fn on_tick(&mut self) {
        for _ in 0..MAX_JOBS_PER_CPU {
            let chores = self.state.chores(self.stamp.at);
            if chores.is_empty() {
                break;
            }
            self.do_chores(chores);
        }
    }

    fn do_chores(&mut self, chores: Vec<(JobId, Chore)>) {
        for (id, chore) in chores {
            match chore {
                Chore::Open => self.open(id),
                Chore::Close => self.close(id, None),
                Chore::Forget => drop(self.state.reservations.remove(&id)),
                Chore::Suspend(job) if self.state.jobs[&job].record.state == JobState::Running => {
                    if !self.state.jobs[&job].is_stopping() {
                        self.suspend(job, format!("suspended for the reservation {id}"))
                    }
                }
                Chore::Suspend(_) => {}
                Chore::Requeue(job) => self.stop(job, Stop::Preempt { by: id }),
                Chore::EnforceDeadline(job) => self.enforce_deadline(job),
                Chore::Expire(job) => self.stop(job, Stop::Expired(id)),
            }
        }
    }

    fn open(&mut self, id: JobId) {
        let Some(one) = self.state.reservations.get_mut(&id) else { return };
        (one.state, one.opened_at) = (ReservationState::Active, Some(self.stamp.at));
        if !one.is_maintenance {
            let record = one.record();
            self.on_listed(record);
            self.charge(id, 1);
        }
    }

    /// With a reason, it is released before its time.
    pub(crate) fn close(&mut self, id: JobId, reason: Option<String>) {
        let one = self.state.reservations.get(&id).filter(|one| !one.state.is_over());
        let (Some(mut one), at) = (one.cloned(), self.stamp.at) else { return };
        for job in self.state.jobs_in(&one).collect::<BTreeSet<_>>() {
            self.count_as_lent(job);
            self.stop(job, Stop::Expired(id));
        }
        let next = self.state.onward(id).nth(1).map(|next| next.id);
        let waiting =
            self.state.jobs.iter().filter(|(_, job)| {
                job.record.resources.reservation == Some(id) && job.is_waiting()
            });
        for job in waiting.map(|(&job, _)| job).collect::<Vec<_>>() {
            self.strand(job, id, next);
        }
        if reason.is_some() {
            one.until = if one.is_active() { at.clamp(one.from, one.until) } else { one.until };
            one.sequence += 1;
        }
        one.state = reason.as_ref().map_or(ReservationState::Ended, |_| ReservationState::Released);
        (one.reason, one.changed_at) = (reason, at);
        if self.state.jobs.contains_key(&id) {
            self.charge(id, -1);
            self.on_listed(one.record());
        }
        self.enter(one);
    }

    /// A job that waits for a reservation that is over goes to its next occurrence, if it has one.
    pub(crate) fn strand(&mut self, job: JobId, over: JobId, next: Option<JobId>) {
        if next.is_some() {
            self.revise(job, |job| Arc::make_mut(&mut job.record.resources).reservation = next);
        } else {
            let reason = format!("its reservation, {over}, was over before it could start");
            self.finish(job, Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at));
        }
    }

    /// Keeps a job that has ended in a reservation from being counted twice in usage. One that
    /// outlasts it was counted at the close.
    pub(crate) fn count_as_lent(&mut self, job: JobId) {
        let job = &self.state.jobs[&job];
        let within = job.record.resources.reservation;
        let Some(id) =
            within.filter(|id| self.state.reservations.get(id).is_some_and(Reservation::is_active))
        else {
            return;
        };
        let lent_ms =
            job.held_cpus() as f64 * job.record.elapsed_seconds(self.stamp.at).unwrap_or(0.0) * 1e3;
        self.revise(id, |own| *own.record.lent_cpu_ms.get_or_insert(0) += lent_ms as i64);
    }

    pub(crate) fn forget_berths_on(&mut self, name: &Name) {
        for id in self.state.nodes[name].bookings.keys().copied().collect::<Vec<_>>() {
            if self.state.reservations[&id].berths.len() == 1 {
                self.close(id, Some(format!("{name} was removed from the cluster")));
            } else if let Some(one) = self.state.reservations.get_mut(&id) {
                one.berths.remove(name);
                one.sequence += 1;
            }
        }
    }
}
