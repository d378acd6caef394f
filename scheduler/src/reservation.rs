//! A reservation, and what others are told of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobState, Share};
use anthill_protocol::reservation::{
    Berth, Displaced, Extent, Intrusion, ReservationState, ReservationView,
};
use anthill_protocol::resources::Resources;
use anthill_protocol::tenancy::Tenancy;
use anthill_protocol::{JobId, Name, User};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::Scheduler;
use crate::need::Amount;

/// One occurrence. Each of a series has an id of its own, and can be changed alone.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Reservation {
    pub id: JobId,
    pub(crate) series: Option<JobId>,
    pub(crate) name: String,
    pub holder: User,
    pub(crate) users: Arc<BTreeSet<String>>,
    /// The uid that each of `users` had when it was booked, where that was known.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub(crate) guest_uids: Arc<BTreeMap<String, u32>>,
    pub(crate) group: Option<String>,
    /// What its CPUs are charged to.
    pub(crate) account: String,
    pub(crate) extent: Arc<Extent>,
    pub(crate) berths: BTreeMap<Name, Amount>,
    pub from: Timestamp,
    pub until: Timestamp,
    pub is_maintenance: bool,
    pub(crate) state: ReservationState,
    pub(crate) reason: Option<String>,
    pub(crate) booked_at: Timestamp,
    pub(crate) changed_at: Timestamp,
    pub(crate) sequence: u32,
    /// After an outage, that may be long after `from`.
    pub(crate) opened_at: Option<Timestamp>,
    pub(crate) is_used: bool,
    pub(crate) intrusions: Vec<Intrusion>,
    /// After a hand-over, the user and the account whose limits it still uses up.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) booked_by: Option<(String, String)>,
    /// The uid of the user in `booked_by`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) booker_uid: Option<u32>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub displaced: Vec<Displaced>,
}

/// Something to tell people about a reservation.
#[derive(Debug, Clone, Copy, PartialEq)]
pub enum Notice<'a> {
    Starts,
    Ends,
    /// By someone other than its holder, or for want of use.
    Released(&'a str),
    /// Maintenance has taken part of its time.
    Changed(&'a str),
    Trespass(&'a Intrusion),
}

fn berth((node, amount): (&Name, &Amount)) -> Berth {
    let (cpus, memory_bytes, gpus) =
        (amount.cpus as u32, amount.memory_bytes as u64, amount.gpus as u32);
    Berth { node: node.clone(), cpus, memory_bytes, gpus }
}

impl Reservation {
    pub(crate) fn is_active(&self) -> bool {
        self.state == ReservationState::Active
    }

    pub(crate) fn cpus(&self) -> i64 {
        self.berths.values().map(|amount| amount.cpus).sum()
    }

    pub fn view(&self) -> ReservationView {
        ReservationView {
            id: self.id,
            series: self.series,
            name: self.name.clone(),
            holder: self.holder.name.clone(),
            users: BTreeSet::clone(&self.users),
            group: self.group.clone(),
            state: self.state,
            reason: self.reason.clone(),
            from: self.from,
            until: self.until,
            whole_nodes: self.extent.is_whole(),
            maintenance: self.is_maintenance,
            allocation: self.berths.iter().map(berth).collect(),
            used: self.is_used,
            intrusions: self.intrusions.clone(),
            displaced: Vec::new(),
            sequence: self.sequence,
            changed_at: self.changed_at,
            url: None,
        }
    }

    /// What its profile goes by, as it is before anything has been measured.
    pub fn record(&self) -> JobRecord {
        let resources = Resources {
            nodes: Some(self.berths.len() as u32),
            cpus: self.berths.values().map(|amount| amount.cpus as u32).min(),
            gpus: self.berths.values().map(|amount| amount.gpus as u32).min().unwrap_or(0),
            time_seconds: Some(self.seconds()),
            exclusive: self.extent.is_whole(),
            account: self.account.clone(),
            partition: "reserved".into(),
            not_before: Some(self.from),
            requeue: Some(false),
            ..Resources::default()
        };
        let shares =
            self.berths.iter().map(berth).map(|Berth { node, cpus, memory_bytes, .. }| Share {
                node,
                tasks: 1,
                cpus,
                memory_bytes: Some(memory_bytes),
                outcome: None,
            });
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
            ..JobRecord::new(self.id, self.holder.clone(), resources.into(), self.booked_at)
        }
    }
}

impl Scheduler {
    pub fn reservations(&self) -> &BTreeMap<JobId, Reservation> {
        &self.reservations
    }

    /// That one, and the later occurrences of its series that have yet to end.
    pub fn onward(&self, id: JobId) -> impl Iterator<Item = &Reservation> {
        let series = self.reservations.get(&id).and_then(|one| one.series);
        let later = self.reservations.range(id..).map(|(_, one)| one);
        later
            .take_while(move |one| one.id == id || series.is_some() && one.series == series)
            .filter(move |one| one.id == id || !one.state.is_over())
    }

    /// The holder, and all who share it.
    pub fn tenants<'a>(&'a self, of: &'a Reservation) -> impl Iterator<Item = &'a String> {
        let group = of.group.iter().filter_map(|name| self.rules.accounts.get(name));
        [&of.holder.name].into_iter().chain(&*of.users).chain(group.flat_map(|group| &group.users))
    }

    /// Whether anyone of this name has had a job or a reservation.
    pub fn knows_user(&self, name: &str) -> bool {
        self.ledger.users.contains_key(name)
    }

    pub fn is_tenant(&self, id: JobId, user: &str) -> bool {
        self.reservations.get(&id).is_some_and(|one| self.tenants(one).any(|name| name == user))
    }

    /// Whether the user is a tenant, and not just someone who has been given a tenant's name.
    pub fn may_use_reservation(&self, id: JobId, user: &User) -> bool {
        let uid = self.reservations.get(&id).and_then(|one| self.tenant_uid(one, &user.name));
        self.is_tenant(id, &user.name) && uid.is_none_or(|uid| uid == user.uid)
    }

    /// The uid that a tenant of this name must have. An account's members go by name, because an
    /// admin lists them so.
    fn tenant_uid(&self, of: &Reservation, name: &str) -> Option<u32> {
        if of.holder.name == name {
            return Some(of.holder.uid).filter(|&uid| uid != User::UNKNOWN_UID);
        }
        let group = of.group.as_ref().and_then(|group| self.rules.accounts.get(group));
        let is_member = group.is_some_and(|group| group.users.contains(name));
        of.guest_uids.get(name).copied().filter(|_| !is_member)
    }

    pub fn tenancy(&self, id: JobId, name: &Name) -> Option<Tenancy> {
        let (one, node, policy) =
            (self.reservations.get(&id)?, self.nodes.get(name)?, &self.rules.policy);
        let processes = |name: &Name| {
            self.nodes.get(name).map(|node| (&node.inventory.boot, &node.inventory.root_cgroup))
        };
        Some(Tenancy {
            launch: self.launch(id, node)?,
            users: self.tenants(one).cloned().collect(),
            uids: self
                .tenants(one)
                .filter_map(|name| Some((name.clone(), self.tenant_uid(one, name)?)))
                .collect(),
            berth: berth(one.berths.get_key_value(name)?),
            from: one.from,
            until: one.until,
            is_measured: one.berths.keys().find(|other| processes(other) == processes(name))
                == Some(name),
            enforcement: policy.enforcement,
            warning_seconds: policy.warning_seconds,
            reminder_seconds: policy.reminder_seconds,
        })
    }

    /// All that has fallen due, each with when it did. A reminder that would have come before the
    /// booking, or an end's before the start, is left out.
    pub fn notices(&self, now: Timestamp) -> Vec<(&Reservation, Timestamp, Notice<'_>)> {
        let ahead = self.rules.policy.reminder_seconds.map(|n| SignedDuration::from_secs(n as i64));
        let mut due = Vec::new();
        for one in self.reservations.values() {
            let reminder = |event: Timestamp, after: Timestamp| {
                event.checked_sub(ahead?).ok().filter(|at| *at > after)
            };
            let own = match (one.state, one.reason.as_deref()) {
                (ReservationState::Booked, _) => {
                    reminder(one.from, one.booked_at).zip(Some(Notice::Starts))
                }
                (ReservationState::Active, _) => {
                    reminder(one.until, one.from).zip(Some(Notice::Ends))
                }
                (_, Some(why)) if why != released_by(&one.holder) => {
                    Some((one.changed_at, Notice::Released(why)))
                }
                _ => None,
            };
            let trespasses = one.intrusions.iter().map(|it| (it.since, Notice::Trespass(it)));
            let change = one.reason.as_deref().filter(|_| !one.state.is_over());
            let change = change.map(|why| (one.changed_at, Notice::Changed(why)));
            let all = own.into_iter().chain(change).chain(trespasses).filter(|(at, _)| *at <= now);
            due.extend(all.map(|(at, notice)| (one, at, notice)));
        }
        due
    }
}

pub(crate) fn released_by(user: &User) -> String {
    format!("released by {}", user.name)
}
