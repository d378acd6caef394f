//! Books and changes reservations for a caller.
//!
//! Everyone sees who holds what. Only the holder and admins change one, and its profile is as
//! private as a job's.

use std::collections::BTreeSet;
use std::ops::Range;

use anthill_collector::look_up_uid;
use anthill_protocol::request::Refusal;
use anthill_protocol::reservation::{Rebooking, ReservationView, Wish};
use anthill_protocol::{JobId, RandomId, User};
use anthill_scheduler::{BookerRole, Event, Reservation, Scheduler};
use jiff::Timestamp;

use crate::door::forbidden;
use crate::state::Decision;
use crate::{Bridge, Caller};

impl Caller {
    /// Whether the caller holds the reservation, or is named in it as a guest.
    pub(crate) fn is_tenant(&self, scheduler: &Scheduler, id: JobId) -> bool {
        scheduler.may_use_reservation(id, &self.user)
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
        let displaced = if self.is_admin(caller) { one.displaced.clone() } else { Vec::new() };
        ReservationView { url, users, displaced, ..one.view() }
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

    fn booker_role(&self, caller: &Caller, is_maintenance: bool) -> Option<BookerRole> {
        if !self.is_admin(caller) {
            Some(BookerRole::User)
        } else if is_maintenance && self.is_being_upgraded() {
            None
        } else {
            Some(BookerRole::Admin)
        }
    }

    /// Refuses without committing anything, though only from a copy that is up to date.
    async fn check_current(
        &self,
        check: impl Fn(&Scheduler, Timestamp) -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        self.decisions.catch_up().await?;
        check(&self.decisions.scheduler(), Timestamp::now())
    }

    /// The people of these names. A collector need not share the nodes' user directory, so whoever
    /// has had a job is known too, though only by name.
    async fn known_users(&self, names: BTreeSet<String>) -> Result<Vec<User>, Refusal> {
        let mut users = Vec::new();
        let mut failure = None;
        for name in names {
            // A directory that has failed is not asked again, or each name could cost a deadline.
            let mut uid = None;
            if failure.is_none() {
                match look_up_uid(&name).await {
                    Ok(found) => uid = found,
                    Err(refusal) => failure = Some(refusal),
                }
            }
            if uid.is_none() && !self.decisions.scheduler().knows_user(&name) {
                let unknown = || Refusal::Invalid(format!("there is no user {name:.70}"));
                return Err(failure.unwrap_or_else(unknown));
            }
            users.push(User { name, uid: uid.unwrap_or(User::UNKNOWN_UID) });
        }
        Ok(users)
    }

    /// For someone who is known only by name, this is the uid that last used the name.
    fn best_known_uid(&self, user: &User) -> Option<u32> {
        let own = Some(user.uid).filter(|&uid| uid != User::UNKNOWN_UID);
        own.or_else(|| self.decisions.scheduler().latest_uid(&user.name))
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
        let role = self.booker_role(caller, wish.is_maintenance);
        self.check_current(|scheduler, now| {
            scheduler.may_reserve((request, &user), &wish, role, now)
        })
        .await?;
        let guests = self.known_users(wish.users.clone()).await?;
        let with_uid = |guest: &User| Some((guest.name.clone(), self.best_known_uid(guest)?));
        let guest_uids = guests.iter().filter_map(with_uid).collect();
        let action = wish.periods.first().filter(|_| wish.is_maintenance).map(|(from, until)| {
            caller.action(request, format!("booked maintenance from {from:.0} to {until:.0}"))
        });
        let event = Event::Reserve { request, user, wish, guest_uids, role };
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
        mut change: Rebooking,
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
            let is_maintenance = self
                .decisions
                .scheduler()
                .reservations()
                .get(&id)
                .is_some_and(|one| one.is_maintenance);
            let role = self.booker_role(caller, is_maintenance);
            if let Rebooking::HandOver { to, .. } = &mut change {
                let found = self.known_users([to.name.clone()].into()).await?.pop();
                if let Some(found) = found.filter(|found| found.uid != User::UNKNOWN_UID) {
                    *to = found;
                }
                to.uid = self.best_known_uid(to).unwrap_or(User::UNKNOWN_UID);
            }
            self.check_current(|scheduler, now| {
                if scheduler.has_taken(request, &caller.user) {
                    return Ok(());
                }
                scheduler.rebooked(id, &change, role, now).map(drop)
            })
            .await?;
            let verb = match &change {
                Rebooking::Release { .. } => "released",
                Rebooking::HandOver { .. } => "handed over",
                Rebooking::Stretch(_) | Rebooking::Move { .. } => "changed the time of",
            };
            let action =
                (!is_own).then(|| caller.action(request, format!("{verb} {id} of {holder}")));
            let event =
                Event::Rebook { request, by: caller.user.clone(), reservation: id, change, role };
            self.decisions.decide(Decision::Queue(event), action).await?;
        }
        self.reservation_views(caller, id, false)
    }
}
