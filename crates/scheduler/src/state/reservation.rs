//! The reservation type, and the views, job records and notices derived from it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobRecord, JobState, NodeShare};
use anthill_protocol::reservation::active::ActiveReservation;
use anthill_protocol::reservation::{
    Displaced, NodeAllocation, ReservationResources, ReservationState, ReservationUpdate,
    ReservationView, ViolationRecord,
};
use anthill_protocol::{JobId, Name, User};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::demand::Amount;

/// One occurrence of a reservation. Each occurrence in a series has its own id and can be changed
/// separately.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub id: JobId,
    pub(crate) series: Option<JobId>,
    pub(crate) name: String,
    pub holder: User,
    pub(crate) users: Arc<BTreeSet<String>>,
    /// The uid that each of `users` had when the reservation was booked, where that was known.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) guest_uids: Arc<BTreeMap<String, u32>>,
    pub(crate) group: Option<String>,
    /// The account that the reservation's CPUs are charged to.
    pub(crate) account: String,
    pub(crate) extent: Arc<ReservationResources>,
    #[serde(rename = "berths")]
    pub(crate) allocations: BTreeMap<Name, Amount>,
    pub from: Timestamp,
    pub until: Timestamp,
    pub is_maintenance: bool,
    pub(crate) state: ReservationState,
    pub(crate) reason: Option<String>,
    pub(crate) booked_at: Timestamp,
    pub(crate) changed_at: Timestamp,
    pub(crate) sequence: u32,
    /// When the reservation became active. After an outage, this may be long after `from`.
    pub(crate) opened_at: Option<Timestamp>,
    pub(crate) is_used: bool,
    pub(crate) intrusions: Vec<ViolationRecord>,
    /// After a hand-over, the user and account whose limits the reservation still counts against.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) booked_by: Option<(String, String)>,
    /// The uid of the user in `booked_by`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) booker_uid: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<Displaced>,
}

/// An event in a reservation that its users should be notified of.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum ReservationNotice<'a> {
    Starts,
    Ends,
    /// The reservation was released by someone other than its holder, or because it was not used.
    Released(&'a str),
    /// Maintenance has taken part of the reservation's time.
    Changed(&'a str),
    Violation(&'a ViolationRecord),
}

fn node_allocation((node, amount): (&Name, &Amount)) -> NodeAllocation {
    let cpus = amount.cpus as u32;
    let memory_bytes = amount.memory_bytes as u64;
    let gpus = amount.gpus as u32;
    NodeAllocation { node: node.clone(), cpus, memory_bytes, gpus }
}

impl Reservation {
    pub(crate) fn is_active(&self) -> bool {
        self.state == ReservationState::Active
    }

    pub(crate) fn has_begun(&self, now: Timestamp) -> bool {
        self.is_active() || self.from <= now
    }

    /// Returns the start, end and nodes that a change asks for, if it is about those.
    pub(crate) fn slot_after(
        &self,
        change: &ReservationUpdate,
    ) -> Option<(Timestamp, Timestamp, BTreeSet<Name>)> {
        let shifted = |at: Timestamp, by| at.checked_add(by).unwrap_or(Timestamp::MAX);
        match change {
            ReservationUpdate::Stretch(seconds) => {
                let until = shifted(self.until, SignedDuration::from_secs(*seconds));
                Some((self.from, until, BTreeSet::new()))
            }
            ReservationUpdate::Move { from, until, on } => {
                let from = from.unwrap_or(self.from);
                let until = until.unwrap_or(shifted(from, self.until.duration_since(self.from)));
                Some((from, until, on.clone()))
            }
            ReservationUpdate::Release { .. } | ReservationUpdate::HandOver { .. } => None,
        }
    }

    pub(crate) fn keeps_nodes(&self, on: &BTreeSet<Name>) -> bool {
        on.is_empty() || on.iter().eq(self.allocations.keys())
    }

    /// Makes the reservation ask for exactly these nodes, unless they are the ones that it has.
    pub(crate) fn ask_for_nodes(&mut self, on: &BTreeSet<Name>) {
        if !self.keeps_nodes(on) {
            let extent = Arc::make_mut(&mut self.extent);
            extent.nodes = None;
            extent.on = on.clone();
        }
    }

    pub(crate) fn cpus(&self) -> i64 {
        self.allocations.values().map(|amount| amount.cpus).sum()
    }

    /// The user and account that the reservation is charged to, and whose usage it is. After a
    /// hand-over, these are the booker's until the new holder accepts the reservation.
    pub(crate) fn payer(&self) -> (User, &str) {
        match &self.booked_by {
            Some((name, account)) => {
                let uid = self.booker_uid.unwrap_or(User::UNKNOWN_UID);
                (User { name: name.clone(), uid }, account)
            }
            None => (self.holder.clone(), &self.account),
        }
    }

    pub fn view(&self) -> ReservationView {
        ReservationView {
            id: self.id,
            series: self.series,
            name: self.name.clone(),
            holder: self.holder.name.clone(),
            handed_over_by: self.booked_by.as_ref().map(|(name, _)| name.clone()),
            users: BTreeSet::clone(&self.users),
            group: self.group.clone(),
            state: self.state,
            reason: self.reason.clone(),
            from: self.from,
            until: self.until,
            whole_nodes: self.extent.is_whole_nodes(),
            maintenance: self.is_maintenance,
            allocation: self.allocations.iter().map(node_allocation).collect(),
            used: self.is_used,
            intrusions: self.intrusions.clone(),
            displaced: Vec::new(),
            sequence: self.sequence,
            changed_at: self.changed_at,
            url: None,
            jobs: None,
        }
    }

    /// Builds the job record under which the reservation is profiled, without any measured usage.
    pub fn record(&self) -> JobRecord {
        let (user, account) = self.payer();
        let resources = Resources {
            nodes: Some(self.allocations.len() as u32),
            cpus: self.allocations.values().map(|amount| amount.cpus as u32).min(),
            gpus: self.allocations.values().map(|amount| amount.gpus as u32).min().unwrap_or(0),
            time_seconds: Some(self.seconds()),
            exclusive: self.extent.is_whole_nodes(),
            account: account.into(),
            partition: "reserved".into(),
            not_before: Some(self.from),
            requeue: Some(false),
            ..Resources::default()
        };
        let shares = self.allocations.iter().map(node_allocation).map(
            |NodeAllocation { node, cpus, memory_bytes, .. }| NodeShare {
                node,
                tasks: 1,
                cpus,
                memory_bytes: Some(memory_bytes),
                outcome: None,
            },
        );
        JobRecord {
            name: self.name.clone(),
            state: match (self.state, self.opened_at) {
                (ReservationState::Booked, _) => JobState::Pending,
                (ReservationState::Active, _) => JobState::Running,
                (_, Some(_)) => JobState::Completed,
                (_, None) => JobState::Cancelled,
            },
            shares: shares.filter(|_| self.opened_at.is_some()).collect(),
            started_at: self.opened_at.map(|_| self.from),
            ended_at: self.state.is_over().then_some(self.until.min(self.changed_at)),
            reason: self.reason.clone().filter(|_| self.opened_at.is_none()),
            ..JobRecord::new(self.id, user, resources.into(), self.booked_at)
        }
    }
}

impl Scheduler {
    pub fn reservations(&self) -> &BTreeMap<JobId, Reservation> {
        &self.reservations
    }

    /// Lists this reservation and the later occurrences in its series that have not ended.
    pub fn occurrences_from(&self, id: JobId) -> impl Iterator<Item = &Reservation> {
        let series = self.reservations.get(&id).and_then(|one| one.series);
        let later = self.reservations.range(id..).map(|(_, one)| one);
        later
            .take_while(move |one| one.id == id || series.is_some() && one.series == series)
            .filter(move |one| one.id == id || !one.state.is_over())
    }

    /// Lists the users who may use the reservation: its holder and everyone who shares it.
    pub fn reservation_members<'a>(
        &'a self,
        reservation: &'a Reservation,
    ) -> impl Iterator<Item = &'a String> {
        let group = reservation.group.iter().filter_map(|name| self.rules.accounts.get(name));
        [&reservation.holder.name]
            .into_iter()
            .chain(&*reservation.users)
            .chain(group.flat_map(|group| &group.users))
    }

    /// Whether a user with this name has ever had a job or a reservation.
    pub fn knows_user(&self, name: &str) -> bool {
        self.accounting.users.contains_key(name)
    }

    pub(crate) fn is_reservation_member(&self, id: JobId, user: &str) -> bool {
        self.reservations
            .get(&id)
            .is_some_and(|one| self.reservation_members(one).any(|name| name == user))
    }

    /// Whether the user is a member, and not just someone who has since been given a member's name.
    pub fn may_use_reservation(&self, id: JobId, user: &User) -> bool {
        let uid = self.reservations.get(&id).and_then(|one| self.member_uid(one, &user.name));
        self.is_reservation_member(id, &user.name) && uid.is_none_or(|uid| uid == user.uid)
    }

    /// Returns the uid that a member with this name must have. The members of an account are
    /// matched by name alone, because that is how an admin lists them.
    fn member_uid(&self, reservation: &Reservation, name: &str) -> Option<u32> {
        if reservation.holder.name == name {
            return Some(reservation.holder.uid).filter(|&uid| uid != User::UNKNOWN_UID);
        }
        let group = reservation.group.as_ref().and_then(|group| self.rules.accounts.get(group));
        let is_member = group.is_some_and(|group| group.users.contains(name));
        reservation.guest_uids.get(name).copied().filter(|_| !is_member)
    }

    /// Describes a reservation for the agent of one of its nodes.
    pub fn active_reservation(&self, id: JobId, name: &Name) -> Option<ActiveReservation> {
        let one = self.reservations.get(&id)?;
        let node = self.nodes.get(name)?;
        let policy = &self.rules.policy;
        let processes = |name: &Name| {
            self.nodes.get(name).map(|node| (&node.inventory.boot, &node.inventory.root_cgroup))
        };
        Some(ActiveReservation {
            launch: self.launch(id, node)?,
            users: self.reservation_members(one).cloned().collect(),
            uids: self
                .reservation_members(one)
                .filter_map(|name| Some((name.clone(), self.member_uid(one, name)?)))
                .collect(),
            allocation: node_allocation(one.allocations.get_key_value(name)?),
            from: one.from,
            until: one.until,
            is_measured: one.allocations.keys().find(|other| processes(other) == processes(name))
                == Some(name),
            enforcement: policy.enforcement,
            warning_seconds: policy.warning_seconds,
            reminder_seconds: policy.reminder_seconds,
        })
    }

    /// Returns every notice that is due, with the time at which it fell due. A start reminder from
    /// before the reservation was made, or an end reminder from before it began, is omitted.
    pub fn notices(&self, now: Timestamp) -> Vec<(&Reservation, Timestamp, ReservationNotice<'_>)> {
        let ahead = self.rules.policy.reminder_seconds.map(|n| SignedDuration::from_secs(n as i64));
        let mut due = Vec::new();
        for one in self.reservations.values() {
            let reminder = |event: Timestamp, after: Timestamp| {
                event.checked_sub(ahead?).ok().filter(|at| *at > after)
            };
            let own = match (one.state, one.reason.as_deref()) {
                (ReservationState::Booked, _) => {
                    reminder(one.from, one.booked_at).zip(Some(ReservationNotice::Starts))
                }
                (ReservationState::Active, _) => {
                    reminder(one.until, one.from).zip(Some(ReservationNotice::Ends))
                }
                (_, Some(why)) if why != released_by(&one.holder) => {
                    Some((one.changed_at, ReservationNotice::Released(why)))
                }
                _ => None,
            };
            let violations =
                one.intrusions.iter().map(|it| (it.since, ReservationNotice::Violation(it)));
            let change = one.reason.as_deref().filter(|_| !one.state.is_over());
            let change = change.map(|why| (one.changed_at, ReservationNotice::Changed(why)));
            let all = own.into_iter().chain(change).chain(violations).filter(|(at, _)| *at <= now);
            due.extend(all.map(|(at, notice)| (one, at, notice)));
        }
        due
    }
}

pub(crate) fn released_by(user: &User) -> String {
    format!("released by {}", user.name)
}
