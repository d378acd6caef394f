//! The reservations that have begun on this node.
//!
//! Each one's `crowd` is measured by a shadow. The `patrol` finds who is using what is not theirs,
//! and takes its `measures`. It needs no collector for that, once it has been told.

mod crowd;
mod measures;
mod patrol;
mod roster;
mod survey;

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::JobId;
use anthill_protocol::tenancy::{OVERSTAY_SECONDS, Presence, Tenancy};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

pub(crate) use self::crowd::{Crowd, is_a_persons};
use self::patrol::Patrol;
use crate::Config;
use crate::metering::Metering;

pub(crate) struct Tenancies {
    /// With those that have ended lately.
    told: watch::Sender<BTreeMap<JobId, Tenancy>>,
    /// Held while users are looked up, which may hang, so orders and samples never wait for it.
    patrol: Mutex<Patrol>,
    presences: Mutex<Vec<Presence>>,
}

impl Tenancies {
    pub(crate) fn new(config: &Config) -> Self {
        let (told, presences) = Default::default();
        Self { told, patrol: Patrol::new(config).into(), presences }
    }

    pub(crate) fn learn(&self, tenancy: Tenancy) {
        self.told.send_modify(|all| drop(all.insert(tenancy.launch.attempt().job, tenancy)));
    }

    pub(crate) fn end(&self, id: JobId) {
        self.told.send_if_modified(|all| {
            all.get_mut(&id).map(|one| one.until = one.until.min(Timestamp::now())).is_some()
        });
    }

    pub(crate) async fn any(&self) {
        let _ = self.told.subscribe().wait_for(|all| !all.is_empty()).await;
    }

    pub(crate) fn presences(&self) -> Vec<Presence> {
        self.presences.lock().clone()
    }

    /// Patrols if that is due, and returns whom to measure for each. Someone who is in two
    /// reservations counts in the older.
    pub(crate) fn tend(&self, metering: &Mutex<Metering>) -> BTreeMap<JobId, Option<Crowd>> {
        let (now, mut patrol) = (Timestamp::now(), self.patrol.lock());
        self.told.send_modify(|all| {
            all.retain(|_, one| now.duration_since(one.until).as_secs() < OVERSTAY_SECONDS)
        });
        let told = self.told.borrow().clone();
        let all: Vec<(JobId, &Tenancy, Crowd)> =
            told.iter().map(|(&id, one)| (id, one, patrol.crowd_of(one))).collect();
        let gpu_users =
            metering.lock().gpu_users.iter().map(|it| (it.pid, it.gpu.clone())).collect();
        if let Some(presences) = patrol.walk(&all, gpu_users, now) {
            *self.presences.lock() = presences;
        }
        let mut counted = BTreeSet::new();
        let crowds = all.into_iter().map(|(id, one, mut crowd)| {
            let is_measured = one.is_measured && now < one.until;
            crowd.uids.retain(|&uid| is_measured && counted.insert(uid));
            (id, is_measured.then_some(crowd))
        });
        crowds.collect()
    }
}
