//! Handles requests to list, make and change reservations.
//!
//! Everyone can see who holds what. Only the holder and admins can change a reservation, and its
//! profile is as private as a job's.

use std::collections::BTreeSet;
use std::ops::Range;

use anthill_collector::look_up_uid;
use anthill_consensus::state::Command;
use anthill_protocol::reservation::{
    Repeat, ReservationRequest, ReservationUpdate, ReservationView,
};
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{JobId, RandomId, User};
use anthill_scheduler::{BookerRole, Event, Reservation, Scheduler};
use jiff::Timestamp;

use super::Api;
use crate::auth::caller::Caller;
use crate::control::placement::is_being_upgraded;

impl Api {
    fn reservation_view(
        &self,
        caller: &Caller,
        scheduler: &Scheduler,
        one: &Reservation,
    ) -> ReservationView {
        let may_see =
            self.auth.sees_all_jobs(caller) || scheduler.may_use_reservation(one.id, &caller.user);
        let url = (may_see && !one.is_maintenance).then(|| self.urls.job(one.id));
        let users = scheduler
            .reservation_members(one)
            .filter(|name| **name != one.holder.name)
            .cloned()
            .collect();
        let displaced = if self.auth.is_admin(caller) { one.displaced.clone() } else { Vec::new() };
        ReservationView { url, users, displaced, ..one.view() }
    }

    pub(crate) fn reservations(
        &self,
        caller: &Caller,
        period: Range<Timestamp>,
    ) -> Vec<ReservationView> {
        let scheduler = self.consensus.scheduler();
        let all = scheduler.reservations().values();
        let within = all.filter(|one| one.from < period.end && period.start < one.until);
        let mut views: Vec<_> =
            within.map(|one| self.reservation_view(caller, &scheduler, one)).collect();
        views.sort_by_key(|one| one.from);
        views
    }

    /// Returns a reservation and, if `onward` is set, the later occurrences in its series.
    pub(crate) fn reservation_views(
        &self,
        caller: &Caller,
        id: JobId,
        onward: bool,
    ) -> Result<Vec<ReservationView>, ApiError> {
        let scheduler = self.consensus.scheduler();
        scheduler.reservations().get(&id).ok_or(ApiError::NoSuchJob(id))?;
        let selected = scheduler.occurrences_from(id).take(if onward { usize::MAX } else { 1 });
        let views = selected.map(|one| {
            let view = self.reservation_view(caller, &scheduler, one);
            // Counting the jobs reads the whole queue, which is too slow to do for a whole series.
            let jobs = (!onward && view.url.is_some()).then(|| scheduler.reservation_jobs(one));
            ReservationView { jobs, ..view }
        });
        Ok(views.collect())
    }

    fn booker_role(&self, caller: &Caller, is_maintenance: bool) -> Option<BookerRole> {
        if !self.auth.is_admin(caller) {
            Some(BookerRole::User)
        } else if is_maintenance && is_being_upgraded(&self.mesh) {
            None
        } else {
            Some(BookerRole::Admin)
        }
    }

    /// Catches up and then runs `check`, so that a request is rejected without a commit but never
    /// from a stale copy.
    async fn check_current(
        &self,
        check: impl Fn(&Scheduler, Timestamp) -> Result<(), ApiError>,
    ) -> Result<(), ApiError> {
        self.consensus.catch_up().await?;
        check(&self.consensus.scheduler(), Timestamp::now())
    }

    /// Looks up users by name. A collector may not share the nodes' user directory, so anyone who
    /// has had a job is also accepted, though without a uid.
    pub(super) async fn known_users(&self, names: BTreeSet<String>) -> Result<Vec<User>, ApiError> {
        let mut users = Vec::new();
        let mut failure = None;
        for name in names {
            // After the user directory has failed once, do not ask it again, or each name could
            // cost a full timeout.
            let mut uid = None;
            if failure.is_none() {
                match look_up_uid(&name).await {
                    Ok(found) => uid = found,
                    Err(refusal) => failure = Some(refusal),
                }
            }
            if uid.is_none() && !self.consensus.scheduler().knows_user(&name) {
                let unknown = || ApiError::Invalid(format!("there is no user {name:.70}"));
                return Err(failure.unwrap_or_else(unknown));
            }
            users.push(User { name, uid: uid.unwrap_or(User::UNKNOWN_UID) });
        }
        Ok(users)
    }

    /// Returns the user's uid or, for a user who is known only by name, the uid that last used that
    /// name.
    pub(super) fn best_known_uid(&self, user: &User) -> Option<u32> {
        let own = Some(user.uid).filter(|&uid| uid != User::UNKNOWN_UID);
        own.or_else(|| self.consensus.scheduler().latest_uid(&user.name))
    }

    /// Adds to a conflict the starts that would be accepted instead.
    fn with_free_starts(
        &self,
        mut refusal: ApiError,
        search: impl FnOnce(&Scheduler, Timestamp) -> Vec<Timestamp>,
    ) -> ApiError {
        if let ApiError::Conflict(conflict) = &mut refusal {
            conflict.free_from = search(&self.consensus.scheduler(), Timestamp::now());
        }
        refusal
    }

    pub(crate) async fn reserve(
        &self,
        caller: &Caller,
        request: RandomId,
        mut asked: Box<ReservationRequest>,
        repeat: Option<Repeat>,
        may_start_late: bool,
    ) -> Result<Vec<ReservationView>, ApiError> {
        asked.extent.settle_cpus();
        if asked.extent.all_cpus {
            self.auth
                .require_upgraded_collectors("a reservation of all CPUs but not whole nodes")?;
        }
        let mut from_now = asked.clone();
        if let Some((from, until)) = from_now.periods.first_mut().filter(|_| may_start_late) {
            *from =
                Some(Timestamp::now()).filter(|now| (*from..*until).contains(now)).unwrap_or(*from);
        }
        let role = self.booker_role(caller, asked.is_maintenance);
        let expand = |first| match &repeat {
            Some(repeat) => repeat.periods(first).ok(),
            None => Some(vec![first]),
        };
        self.commit_reservation(caller, request, from_now, role).await.map_err(|refusal| {
            self.with_free_starts(refusal, |scheduler, now| {
                scheduler.free_starts(&caller.user, &asked, &expand, role, now)
            })
        })
    }

    async fn commit_reservation(
        &self,
        caller: &Caller,
        request: RandomId,
        reservation_request: Box<ReservationRequest>,
        role: Option<BookerRole>,
    ) -> Result<Vec<ReservationView>, ApiError> {
        if reservation_request.is_maintenance {
            self.auth.require_admin(caller)?;
        }
        let user = caller.user.clone();
        self.check_current(|scheduler, now| {
            scheduler.check_reservation((request, &user), &reservation_request, role, now)
        })
        .await?;
        let guests = self.known_users(reservation_request.users.clone()).await?;
        let with_uid = |guest: &User| Some((guest.name.clone(), self.best_known_uid(guest)?));
        let guest_uids = guests.iter().filter_map(with_uid).collect();
        let action =
            reservation_request.periods.first().filter(|_| reservation_request.is_maintenance).map(
                |(from, until)| {
                    caller.admin_action(
                        request,
                        format!("booked maintenance from {from:.0} to {until:.0}"),
                    )
                },
            );
        let event = Event::Reserve { request, user, reservation_request, guest_uids, role };
        let first = self.consensus.propose(Command::Queue(event), action).await?.job;
        let first = first.ok_or_else(|| ApiError::Invalid("nothing was booked".into()))?;
        let behind = |_| {
            ApiError::Unavailable(format!(
                "the reservation was made as {first}, but {} has not received it yet",
                self.mesh.own_name()
            ))
        };
        self.reservation_views(caller, first, true).map_err(behind)
    }

    pub(crate) async fn update_reservation(
        &self,
        caller: &Caller,
        request: RandomId,
        id: JobId,
        mut change: ReservationUpdate,
        if_sequence: Option<u32>,
    ) -> Result<Vec<ReservationView>, ApiError> {
        let (holder, is_retry) = {
            let scheduler = self.consensus.scheduler();
            let holder = scheduler.reservations().get(&id).map(|one| one.holder.clone());
            (
                holder.ok_or(ApiError::NoSuchJob(id))?,
                scheduler.is_duplicate_request(request, &caller.user),
            )
        };
        // Skip the checks for a retry. If the first try handed the reservation over, the retry
        // comes from a user who is no longer the holder.
        if !is_retry {
            let is_own = caller.user.owns(&holder);
            let holder = holder.name;
            if !is_own && !self.auth.is_admin(caller) {
                return forbidden(format!("the reservation {id} belongs to {holder}"));
            }
            let is_maintenance = self
                .consensus
                .scheduler()
                .reservations()
                .get(&id)
                .is_some_and(|one| one.is_maintenance);
            let role = self.booker_role(caller, is_maintenance);
            if let ReservationUpdate::HandOver { to, .. } = &mut change {
                let found = self.known_users([to.name.clone()].into()).await?.pop();
                if let Some(found) = found.filter(|found| found.uid != User::UNKNOWN_UID) {
                    *to = found;
                }
                to.uid = self.best_known_uid(to).unwrap_or(User::UNKNOWN_UID);
            }
            let with_free_starts = |refusal| {
                self.with_free_starts(refusal, |scheduler, now| {
                    scheduler.free_starts_for_change(id, &change, role, now)
                })
            };
            self.check_current(|scheduler, now| {
                if scheduler.is_duplicate_request(request, &caller.user) {
                    return Ok(());
                }
                scheduler.ensure_unchanged(id, if_sequence)?;
                scheduler.updated_reservations(id, &change, role, now).map(drop)
            })
            .await
            .map_err(with_free_starts)?;
            let verb = match &change {
                ReservationUpdate::Release { .. } => "released",
                ReservationUpdate::HandOver { .. } => "handed over",
                ReservationUpdate::Stretch(_) | ReservationUpdate::Move { .. } => {
                    "changed the time of"
                }
            };
            let action =
                (!is_own).then(|| caller.admin_action(request, format!("{verb} {id} of {holder}")));
            let event = Event::UpdateReservation {
                request,
                by: caller.user.clone(),
                reservation: id,
                change: change.clone(),
                role,
                // An older collector would ignore this, and so apply a change that the others refuse.
                if_sequence: if_sequence.filter(|_| !is_being_upgraded(&self.mesh)),
            };
            self.consensus
                .propose(Command::Queue(event), action)
                .await
                .map_err(with_free_starts)?;
        }
        self.reservation_views(caller, id, false)
    }
}
