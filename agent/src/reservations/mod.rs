//! Enforces the reservations that have begun on this node.
//!
//! A watcher measures the login processes of each reservation's users. The `detector` finds users
//! who use what someone else has reserved, and applies `sanctions`. Once a collector has announced
//! a reservation, none of this needs a connection.

mod detector;
mod members;
mod sanctions;
mod user_usage;

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::JobId;
use anthill_protocol::reservation::active::{ActiveReservation, OVERSTAY_SECONDS, Presence};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::Config;
use crate::metering::Metering;
use detector::ViolationDetector;

pub(crate) use anthill_executor::usage::login_processes::LoginProcesses;

pub(crate) struct ReservationEnforcer {
    /// The reservations that collectors have announced, including those that ended recently.
    announced: watch::Sender<BTreeMap<JobId, ActiveReservation>>,
    /// Locked during user lookups, which may hang, so orders and sampling must never wait for this
    /// lock.
    detector: Mutex<ViolationDetector>,
    presences: Mutex<Vec<Presence>>,
}

impl ReservationEnforcer {
    pub(crate) fn new(config: &Config) -> Self {
        let (announced, presences) = Default::default();
        Self { announced, detector: ViolationDetector::new(config).into(), presences }
    }

    pub(crate) fn insert(&self, reservation: ActiveReservation) {
        self.announced
            .send_modify(|all| drop(all.insert(reservation.launch.attempt().job, reservation)));
    }

    pub(crate) fn end(&self, id: JobId) {
        self.announced.send_if_modified(|all| {
            all.get_mut(&id).map(|one| one.until = one.until.min(Timestamp::now())).is_some()
        });
    }

    pub(crate) async fn wait_for_any(&self) {
        let _ = self.announced.subscribe().wait_for(|all| !all.is_empty()).await;
    }

    pub(crate) fn presences(&self) -> Vec<Presence> {
        self.presences.lock().clone()
    }

    /// Checks for violations if that is due, and returns the processes to measure for each
    /// reservation. A user who is in two reservations counts in the older one.
    pub(crate) fn enforce(
        &self,
        metering: &Mutex<Metering>,
    ) -> BTreeMap<JobId, Option<LoginProcesses>> {
        let now = Timestamp::now();
        let mut detector = self.detector.lock();
        self.announced.send_modify(|all| {
            all.retain(|_, one| now.duration_since(one.until).as_secs() < OVERSTAY_SECONDS)
        });
        let announced = self.announced.borrow().clone();
        let all: Vec<(JobId, &ActiveReservation, LoginProcesses)> =
            announced.iter().map(|(&id, one)| (id, one, detector.logins_of(one))).collect();
        let gpu_users =
            metering.lock().gpu_users.iter().map(|it| (it.pid, it.gpu.clone())).collect();
        if let Some(presences) = detector.scan(&all, gpu_users, now) {
            *self.presences.lock() = presences;
        }
        let mut counted = BTreeSet::new();
        let all_logins = all.into_iter().map(|(id, one, mut logins)| {
            let is_measured = one.is_measured && now < one.until;
            logins.uids.retain(|&uid| is_measured && counted.insert(uid));
            (id, is_measured.then_some(logins))
        });
        all_logins.collect()
    }
}
