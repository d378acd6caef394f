//! Tracks the frameworks that are connected to the leader, and sends them offers and task updates.
//! None of this is committed, so a new leader rebuilds it from the scheduler's state.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::RandomId;
use anthill_scheduler::{Event, Framework, FrameworkEvent, OfferAllocator, OfferEvent, Scheduler};
use anthill_transport::blocking::run_blocking;
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use super::MesosService;
use super::events::{self, HEARTBEAT_SECONDS, TaskStage};
use crate::auth::tokens::TokenPurpose;

/// A framework that leaves this many batches unread is disconnected.
pub(super) const MAX_UNREAD_BATCHES: usize = 256;
const RESEND_INTERVAL: Duration = Duration::from_secs(10);
/// The least time that frameworks get to find a new leader, whatever their own failover timeouts.
const RECONNECT_GRACE: Duration = Duration::from_secs(600);
const ROUND_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Subscriber {
    /// The stream id, which stands in for the token in later calls.
    pub(super) stream: String,
    pub(super) token: String,
    pub(super) role: String,
    pub(super) sender: mpsc::Sender<Bytes>,
    /// For each task's launch id: the stage last sent, and when it was sent if it has not been
    /// acknowledged.
    pub(super) sent_updates: HashMap<RandomId, (TaskStage, Option<Instant>)>,
    pub(super) last_sent_at: Instant,
    pub(super) is_lost: bool,
}

impl Subscriber {
    pub(super) fn send(&mut self, events: Vec<Value>) {
        self.is_lost |= self.sender.try_send(events::encode_records(events)).is_err();
        self.last_sent_at = Instant::now();
    }

    fn updates(&mut self, scheduler: &Scheduler, framework: &Framework) -> Vec<Value> {
        let before = std::mem::take(&mut self.sent_updates);
        let mut updates = Vec::new();
        for (name, task) in &framework.tasks {
            let stage = events::stage(scheduler, task);
            let (sent_stage, mut sent_at) =
                before.get(&task.launch).copied().unwrap_or((TaskStage::Staging, None));
            if stage > sent_stage || sent_at.is_some_and(|at| at.elapsed() > RESEND_INTERVAL) {
                if sent_stage < TaskStage::Running
                    && task.end.as_ref().is_some_and(|end| end.has_run)
                {
                    updates.push(events::status(name, task, TaskStage::Running, false));
                }
                updates.push(events::status(name, task, stage, false));
                sent_at = Some(Instant::now());
            }
            self.sent_updates.insert(task.launch, (stage, sent_at));
        }
        updates
    }
}

pub(super) struct SubscriberTable {
    pub(super) allocator: OfferAllocator,
    pub(super) connected: BTreeMap<RandomId, Subscriber>,
    /// For each disconnected framework: since when, and the least time that it gets to reconnect.
    absent: BTreeMap<RandomId, (Instant, Duration)>,
}

impl Default for SubscriberTable {
    fn default() -> Self {
        Self {
            allocator: OfferAllocator::new(RandomId::generate()),
            connected: BTreeMap::new(),
            absent: BTreeMap::new(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Subscribers {
    /// Lock order: take this before the committed state.
    pub(super) table: Mutex<SubscriberTable>,
    pub(super) wakeup: Notify,
}

impl MesosService {
    pub(crate) async fn serve_frameworks(self: &Arc<Self>) -> Infallible {
        let mut changes = self.consensus.changes();
        let mut leaders = self.consensus.leaders();
        loop {
            let is_busy = self.consensus.leading_since().is_some()
                && !self.consensus.scheduler().frameworks().is_empty();
            if is_busy {
                let service = self.clone();
                let since = Instant::now();
                let gone = run_blocking(move || service.offer_round()).await;
                // No log entry can be applied during a round of offers, so rest for twice as long
                // as the round took.
                sleep(2 * since.elapsed()).await;
                for id in gone {
                    let _ =
                        self.consensus.commit(Event::Framework(id, FrameworkEvent::Remove)).await;
                }
            } else {
                let mut table = self.frameworks.table.lock();
                // Check again under the lock, since a framework may have just subscribed.
                if self.consensus.leading_since().is_none()
                    || self.consensus.scheduler().frameworks().is_empty()
                {
                    *table = SubscriberTable::default();
                }
            }
            let pause = if is_busy { ROUND_INTERVAL } else { 8 * ROUND_INTERVAL };
            tokio::select! {
                _ = changes.changed(), if is_busy => {}
                _ = leaders.changed() => {}
                () = self.frameworks.wakeup.notified() => {}
                () = sleep(pause) => {}
            }
        }
    }

    /// Runs one round of offers and updates. Returns the frameworks that have been disconnected for
    /// too long.
    fn offer_round(&self) -> Vec<RandomId> {
        let SubscriberTable { allocator, connected, absent } = &mut *self.frameworks.table.lock();
        let scheduler = self.consensus.scheduler();
        let frameworks = scheduler.frameworks();
        connected.retain(|id, one| {
            if one.is_lost || one.sender.is_closed() || !frameworks.contains_key(id) {
                absent.insert(*id, (Instant::now(), Duration::ZERO));
            } else if self.auth.authenticate(TokenPurpose::Api, &one.token).is_none() {
                one.send(vec![events::error("the token has expired or been revoked")]);
                absent.insert(*id, (Instant::now(), RECONNECT_GRACE));
            } else {
                return true;
            }
            allocator.leave(*id);
            false
        });
        let offer_events = if connected.is_empty() {
            Vec::new()
        } else {
            allocator.allocate(&scheduler, &self.liveness.live_nodes(&scheduler), Timestamp::now())
        };
        for (id, one) in connected.iter_mut() {
            let mut batch = one.updates(&scheduler, &frameworks[id]);
            let mut offers = Vec::new();
            for item in &offer_events {
                match item {
                    OfferEvent::Rescinded(offer) if offer.framework == *id => {
                        batch.push(events::rescind(offer))
                    }
                    OfferEvent::Offered(offer) if offer.framework == *id => {
                        offers.push(offer.clone())
                    }
                    _ => {}
                }
            }
            if !offers.is_empty() {
                batch.push(events::offers(&scheduler, &offers, &one.role));
            }
            if !batch.is_empty() || one.last_sent_at.elapsed().as_secs() >= HEARTBEAT_SECONDS - 1 {
                one.send(batch);
            }
        }
        absent.retain(|id, _| frameworks.contains_key(id) && !connected.contains_key(id));
        let gone =
            frameworks.iter().filter(|(id, _)| !connected.contains_key(id)).filter(|(id, one)| {
                let (since, least) =
                    *absent.entry(**id).or_insert((Instant::now(), RECONNECT_GRACE));
                since.elapsed() >= least.max(Duration::from_secs(one.failover_seconds))
            });
        gone.map(|(&id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::User;

    use super::*;
    use crate::tests::LoneLeader;

    #[test]
    fn a_framework_may_leave_256_batches_unread() {
        let (sender, _unread) = mpsc::channel(MAX_UNREAD_BATCHES);
        let mut subscriber = Subscriber {
            stream: String::new(),
            token: String::new(),
            role: String::new(),
            sender,
            sent_updates: HashMap::new(),
            last_sent_at: Instant::now(),
            is_lost: false,
        };
        for _ in 0..256 {
            subscriber.send(Vec::new());
        }
        assert!(!subscriber.is_lost);
        subscriber.send(Vec::new());
        assert!(subscriber.is_lost);
    }

    #[tokio::test]
    async fn after_an_election_a_framework_has_10_minutes_or_its_own_timeout_to_return() {
        let lone = LoneLeader::start().await;
        for (id, failover_seconds) in [(1, 0), (2, 700)] {
            let user = User { name: "u1".into(), uid: 1000 };
            let register = FrameworkEvent::Register {
                name: String::new(),
                user,
                account: String::new(),
                failover_seconds,
            };
            lone.leading(lone.bridge.consensus.commit(Event::Framework(RandomId(id), register)))
                .await
                .unwrap();
        }
        tokio::time::pause();
        for (seconds, gone) in [(0, 0), (599, 0), (1, 1), (99, 1), (1, 2)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(lone.bridge.mesos.offer_round(), [RandomId(1), RandomId(2)][..gone]);
        }
    }
}
