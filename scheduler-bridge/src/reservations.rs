//! Books and changes reservations for a caller.
//!
//! Everyone sees who holds what. Only the holder and admins change one, and its profile is as
//! private as a job's.

use std::ops::Range;

use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::{Rebooking, ReservationView, Wish};
use anthill_protocol::{JobId, RandomId};
use anthill_scheduler::{Event, Reservation, Scheduler};
use jiff::Timestamp;

use crate::door::forbidden;
use crate::state::Decision;
use crate::{Bridge, Caller};

impl Caller {
    /// Whether the caller holds the reservation, or is named in it as a guest.
    pub(crate) fn is_tenant(&self, scheduler: &Scheduler, id: JobId) -> bool {
        match scheduler.reservations().get(&id) {
            Some(one) if one.holder.name == self.user.name => self.user.owns(&one.holder),
            _ => scheduler.is_tenant(id, self.name()),
        }
    }
}

impl Bridge {
    fn reservation_view(
        &self,
        caller: &Caller,
        scheduler: &Scheduler,
        one: &Reservation,
    ) -> ReservationView {
        let may_see = self.sees_all(caller) || caller.is_tenant(scheduler, one.id);
        let url = (may_see && !one.is_maintenance).then(|| self.job_url(one.id));
        let users =
            scheduler.tenants(one).filter(|name| **name != one.holder.name).cloned().collect();
        ReservationView { url, users, ..one.view() }
    }

    pub(crate) fn reservations(
        &self,
        caller: &Caller,
        period: Range<Timestamp>,
    ) -> Vec<ReservationView> {
        let scheduler = self.decisions.scheduler();
        let all = scheduler.reservations().values();
        let within = all.filter(|one| one.from < period.end && period.start < one.until);
        let mut views: Vec<_> =
            within.map(|one| self.reservation_view(caller, &scheduler, one)).collect();
        views.sort_by_key(|one| one.from);
        views
    }

    /// The one, and if `onward`, the later occurrences of its series.
    pub(crate) fn reservation_views(
        &self,
        caller: &Caller,
        id: JobId,
        onward: bool,
    ) -> Result<Vec<ReservationView>, Refusal> {
        let scheduler = self.decisions.scheduler();
        scheduler.reservations().get(&id).ok_or(Refusal::NoSuchJob(id))?;
        let meant = scheduler.onward(id).take(if onward { usize::MAX } else { 1 });
        Ok(meant.map(|one| self.reservation_view(caller, &scheduler, one)).collect())
    }

    pub(crate) async fn reserve(
        &self,
        caller: &Caller,
        request: RandomId,
        wish: Box<Wish>,
    ) -> Result<Vec<ReservationView>, Refusal> {
        if wish.is_maintenance {
            self.require_admin(caller)?;
        }
        let user = caller.user.clone();
        let check =
            || self.decisions.scheduler().may_reserve((request, &user), &wish, Timestamp::now());
        if check().is_err() {
            self.decisions.catch_up().await?;
            check()?;
        }
        let action = wish.periods.first().filter(|_| wish.is_maintenance).map(|(from, until)| {
            caller.action(request, format!("booked maintenance from {from:.0} to {until:.0}"))
        });
        let event = Event::Reserve { request, user, wish };
        let first = self.decisions.decide(Decision::Queue(event), action).await?.job;
        let first = first.ok_or_else(|| Refusal::Invalid("nothing was booked".into()))?;
        let behind = |_| {
            Refusal::Unavailable(format!("it is {first}, which {} has yet to hear of", self.us()))
        };
        self.reservation_views(caller, first, true).map_err(behind)
    }

    pub(crate) async fn rebook(
        &self,
        caller: &Caller,
        request: RandomId,
        id: JobId,
        change: Rebooking,
    ) -> Result<Vec<ReservationView>, Refusal> {
        let (holder, is_repeat) = {
            let scheduler = self.decisions.scheduler();
            let holder = scheduler.reservations().get(&id).map(|one| one.holder.clone());
            (holder.ok_or(Refusal::NoSuchJob(id))?, scheduler.has_taken(request, &caller.user))
        };
        // After a hand-over, its repeat comes from someone who is no longer the holder.
        if !is_repeat {
            let is_own = caller.user.owns(&holder);
            let holder = holder.name;
            if !is_own && !self.is_admin(caller) {
                return forbidden(format!("the reservation {id} is {holder}'s"));
            }
            let verb = match &change {
                Rebooking::Release { .. } => "released",
                Rebooking::HandOver { .. } => "handed over",
                Rebooking::Stretch(_) | Rebooking::Move { .. } => "changed the time of",
            };
            let action =
                (!is_own).then(|| caller.action(request, format!("{verb} {id} of {holder}")));
            let event = Event::Rebook { request, by: caller.user.clone(), reservation: id, change };
            self.decisions.decide(Decision::Queue(event), action).await?;
        }
        self.reservation_views(caller, id, false)
    }
}
