//! The frameworks that are connected to this collector while it leads: their offers, and the news
//! of their tasks. None of this is committed, so a new leader starts afresh from the books.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::RandomId;
use anthill_protocol::blocking::off_thread;
use anthill_scheduler::{Event, Framework, FrameworkEvent, Market, News, Scheduler};
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::{Notify, mpsc};
use tokio::time::{Instant, sleep};

use super::events::{self, HEARTBEAT_SECONDS, Stage};
use crate::{Bridge, Purpose};

/// A framework that leaves so many batches unread is disconnected.
pub(super) const BACKLOG: usize = 256;
const RESEND_AFTER: Duration = Duration::from_secs(10);
/// For the frameworks to find a new leader, whatever their own timeouts.
const AFTER_ELECTION: Duration = Duration::from_secs(600);
const ROUND_EVERY: Duration = Duration::from_millis(250);

pub(super) struct Subscriber {
    /// Stands for the token in later calls.
    pub(super) stream: String,
    pub(super) token: String,
    pub(super) role: String,
    pub(super) line: mpsc::Sender<Bytes>,
    /// By each task's launch: what it was last told, and when, until it acknowledges that.
    pub(super) told: HashMap<RandomId, (Stage, Option<Instant>)>,
    pub(super) spoke_at: Instant,
    pub(super) is_lost: bool,
}

impl Subscriber {
    pub(super) fn send(&mut self, events: Vec<Value>) {
        self.is_lost |= self.line.try_send(events::records(events)).is_err();
        self.spoke_at = Instant::now();
    }

    fn updates(&mut self, scheduler: &Scheduler, framework: &Framework) -> Vec<Value> {
        let (before, mut updates) = (std::mem::take(&mut self.told), Vec::new());
        for (name, task) in &framework.tasks {
            let stage = events::stage(scheduler, task);
            let (told, mut sent_at) =
                before.get(&task.launch).copied().unwrap_or((Stage::Staging, None));
            if stage > told || sent_at.is_some_and(|at| at.elapsed() > RESEND_AFTER) {
                if told < Stage::Running && task.end.as_ref().is_some_and(|end| end.has_run) {
                    updates.push(events::status(name, task, Stage::Running, false));
                }
                updates.push(events::status(name, task, stage, false));
                sent_at = Some(Instant::now());
            }
            self.told.insert(task.launch, (stage, sent_at));
        }
        updates
    }
}

pub(super) struct Floor {
    pub(super) market: Market,
    pub(super) connected: BTreeMap<RandomId, Subscriber>,
    /// Since when each of the rest has been away, and how long it has at least.
    absent: BTreeMap<RandomId, (Instant, Duration)>,
}

impl Default for Floor {
    fn default() -> Self {
        let (connected, absent) = Default::default();
        Self { market: Market::new(RandomId::generate()), connected, absent }
    }
}

#[derive(Default)]
pub(crate) struct Subscribers {
    /// Taken before the committed state.
    pub(super) floor: Mutex<Floor>,
    pub(super) stir: Notify,
}

impl Bridge {
    pub(crate) async fn serve_frameworks(self: &Arc<Self>) -> Infallible {
        let (mut changes, mut leaders) = (self.decisions.changes(), self.decisions.leaders());
        loop {
            let is_busy = self.decisions.leading_since().is_some()
                && !self.decisions.scheduler().frameworks().is_empty();
            if is_busy {
                let (bridge, since) = (self.clone(), Instant::now());
                let gone = off_thread(move || bridge.offer_round()).await;
                // A round holds up the decisions that are being applied, as a pass does.
                sleep(2 * since.elapsed()).await;
                for id in gone {
                    let _ =
                        self.decisions.commit(Event::Framework(id, FrameworkEvent::Remove)).await;
                }
            } else {
                let mut floor = self.frameworks.floor.lock();
                // One may have subscribed since we looked.
                if self.decisions.leading_since().is_none()
                    || self.decisions.scheduler().frameworks().is_empty()
                {
                    *floor = Floor::default();
                }
            }
            let pause = if is_busy { ROUND_EVERY } else { 8 * ROUND_EVERY };
            tokio::select! {
                _ = changes.changed(), if is_busy => {}
                _ = leaders.changed() => {}
                () = self.frameworks.stir.notified() => {}
                () = sleep(pause) => {}
            }
        }
    }

    /// Returns the frameworks that have been away for too long.
    fn offer_round(&self) -> Vec<RandomId> {
        let Floor { market, connected, absent } = &mut *self.frameworks.floor.lock();
        let scheduler = self.decisions.scheduler();
        let frameworks = scheduler.frameworks();
        connected.retain(|id, one| {
            if one.is_lost || one.line.is_closed() || !frameworks.contains_key(id) {
                absent.insert(*id, (Instant::now(), Duration::ZERO));
            } else if self.authenticate(Purpose::Api, &one.token).is_none() {
                one.send(vec![events::error("the token has expired or been revoked")]);
                absent.insert(*id, (Instant::now(), AFTER_ELECTION));
            } else {
                return true;
            }
            market.leave(*id);
            false
        });
        let news = match connected.is_empty() {
            true => Vec::new(),
            false => market.round(&scheduler, &self.live_nodes(&scheduler), Timestamp::now()),
        };
        for (id, one) in connected.iter_mut() {
            let (mut batch, mut offers) = (one.updates(&scheduler, &frameworks[id]), Vec::new());
            for item in &news {
                match item {
                    News::Rescinded(offer) if offer.framework == *id => {
                        batch.push(events::rescind(offer))
                    }
                    News::Offered(offer) if offer.framework == *id => offers.push(offer.clone()),
                    _ => {}
                }
            }
            batch.extend(
                (!offers.is_empty()).then(|| events::offers(&scheduler, &offers, &one.role)),
            );
            if !batch.is_empty() || one.spoke_at.elapsed().as_secs() >= HEARTBEAT_SECONDS - 1 {
                one.send(batch);
            }
        }
        absent.retain(|id, _| frameworks.contains_key(id) && !connected.contains_key(id));
        let gone =
            frameworks.iter().filter(|(id, _)| !connected.contains_key(id)).filter(|(id, one)| {
                let (since, least) =
                    *absent.entry(**id).or_insert((Instant::now(), AFTER_ELECTION));
                since.elapsed() >= least.max(Duration::from_secs(one.failover_seconds))
            });
        gone.map(|(&id, _)| id).collect()
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::User;

    use super::*;
    use crate::raft::threshold_tests::LoneLeader;

    #[test]
    fn a_framework_may_leave_256_batches_unread() {
        let (line, _unread) = mpsc::channel(BACKLOG);
        let mut subscriber = Subscriber {
            stream: String::new(),
            token: String::new(),
            role: String::new(),
            line,
            told: HashMap::new(),
            spoke_at: Instant::now(),
            is_lost: false,
        };
        (0..256).for_each(|_| subscriber.send(Vec::new()));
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
            lone.leading(lone.bridge.decisions.commit(Event::Framework(RandomId(id), register)))
                .await
                .unwrap();
        }
        tokio::time::pause();
        for (seconds, gone) in [(0, 0), (599, 0), (1, 1), (99, 1), (1, 2)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(lone.bridge.offer_round(), [RandomId(1), RandomId(2)][..gone]);
        }
    }
}
