//! The reactions that run on this agent, with or without a collector in reach.
//!
//! It keeps their scripts and its own alerts in files, and tells the cluster of the alerts when it can.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anthill_plugins::Local;
use anthill_plugins::reactions::{Fact, JobNow, NodeNow, Post, World, facts};
use anthill_protocol::alert::{Alert, Bulletin, Intervention, Reactions};
use anthill_protocol::blocking::off_thread;
use anthill_protocol::message::Opening;
use anthill_protocol::readings::Readings;
use anthill_protocol::request::Refusal;
use anthill_protocol::sample::Sample;
use anthill_protocol::{Name, RandomId, disk};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::attempts::Attempts;
use crate::{Config, Tether, sampler, state_file};

const FILE: &str = "alerts";
/// Of the closed ones that the cluster has yet to hear of, the oldest go first.
const MAX_UNTOLD: usize = 1000;
const BULLETIN_ALERTS: usize = 100;
const FRESH_MS: i64 = 2500;

/// Each with whether the cluster has it as it is.
type Alerts = BTreeMap<RandomId, (Alert, bool)>;

fn drop_oldest_closed(alerts: &mut Alerts) {
    let closed = alerts.values().map(|(alert, _)| alert).filter(|alert| !alert.is_open());
    let mut closed: Vec<_> = closed.map(|alert| (alert.since, alert.spell)).collect();
    closed.sort();
    for (_, spell) in closed.iter().rev().skip(MAX_UNTOLD) {
        alerts.remove(spell);
    }
}

pub(crate) struct Outpost {
    node: Name,
    path: PathBuf,
    pub(crate) local: Arc<Local>,
    tether: Arc<Tether>,
    attempts: Arc<Attempts>,
    /// The metrics that the scripts read, and their values.
    watched: Mutex<(BTreeSet<String>, Readings)>,
    alerts: watch::Sender<Alerts>,
    has_given_news: AtomicBool,
    connected_at: Mutex<Instant>,
}

impl Outpost {
    pub(crate) fn open(
        config: &Config,
        node: Name,
        tether: Arc<Tether>,
        attempts: Arc<Attempts>,
    ) -> Arc<Self> {
        let path = config.dir.join(FILE);
        Arc::new(Self {
            node,
            alerts: watch::Sender::new(state_file::load_or_default(
                &path,
                "this node's alerts start afresh",
            )),
            path,
            local: Local::new(config.plugins.clone()).into(),
            tether,
            attempts,
            watched: Mutex::default(),
            has_given_news: false.into(),
            connected_at: Mutex::new(Instant::now()),
        })
    }

    pub(crate) fn follow(&self, sample: &Sample) {
        let (metrics, readings) = &mut *self.watched.lock();
        readings.follow(sample, metrics);
    }

    async fn save(&self) {
        let (path, alerts) = (self.path.clone(), self.alerts.borrow().clone());
        if let Err(error) = off_thread(move || disk::save(&path, &alerts)).await {
            tracing::warn!(%error, "cannot save this node's alerts");
        }
    }

    /// Also once at the start, since an agent that has lost its folder has forgotten its alerts.
    pub(crate) async fn report(&self) -> Infallible {
        let mut changes = self.alerts.subscribe();
        if changes.borrow().is_empty() {
            self.rest().await;
        }
        loop {
            let bulletin = {
                let alerts = changes.borrow_and_update();
                let untold = alerts.values().filter(|(_, is_told)| !is_told).take(BULLETIN_ALERTS);
                Bulletin {
                    changed: untold.map(|(alert, _)| alert.clone()).collect(),
                    open: alerts.keys().copied().collect(),
                }
            };
            let sent = bulletin.changed.clone();
            if self.tether.tell::<()>(Opening::Alerts(bulletin)).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            self.alerts.send_if_modified(|alerts| {
                alerts.values_mut().for_each(|(alert, is_told)| *is_told |= sent.contains(alert));
                alerts.retain(|_, (alert, is_told)| alert.is_open() || !*is_told);
                false
            });
            let _ = changes.wait_for(|alerts| alerts.values().any(|(_, is_told)| !is_told)).await;
        }
    }
}

impl Post for Outpost {
    fn agent(&self) -> Option<Name> {
        Some(self.node.clone())
    }

    fn local(&self) -> &Local {
        &self.local
    }

    fn reactions(&self) -> Reactions {
        self.tether.reactions.borrow().clone()
    }

    async fn rest(&self) {
        self.watched.lock().0.clear();
        let _ = self.tether.reactions.subscribe().wait_for(|all| !all.scripts.is_empty()).await;
    }

    fn is_in_charge(&self) -> bool {
        true
    }

    async fn news(&self) -> Vec<Alert> {
        let is_first = !self.has_given_news.swap(true, Ordering::Relaxed);
        self.alerts.borrow().values().filter(|_| is_first).map(|(alert, _)| alert.clone()).collect()
    }

    async fn look(&self, metrics: BTreeSet<String>, second: i64) -> World {
        let samples = {
            let (watched, readings) = &mut *self.watched.lock();
            // Readings that were taken for other scripts would make a metric seem absent.
            if std::mem::replace(watched, metrics.clone()) != metrics {
                *readings = Readings::default();
            }
            Some(readings.clone())
                .filter(|readings| sampler::clock_ms() - readings.clock_ms < FRESH_MS)
        };
        let attempts = self.attempts.clone();
        let jobs: Vec<JobNow> = off_thread(move || {
            let jobs: Vec<_> = attempts.metering.lock().jobs().collect();
            jobs.into_iter()
                .map(|(facts, dir)| JobNow {
                    facts,
                    nodes: vec![0],
                    is_suspended: dir.steering().is_suspended,
                })
                .collect()
        })
        .await;
        if self.tether.is_connected() {
            *self.connected_at.lock() = Instant::now();
        }
        let silent = self.connected_at.lock().elapsed().as_secs() as f64;
        let facts = facts(
            second,
            [(Fact::Jobs, Some(jobs.len() as f64)), (Fact::SilentSeconds, Some(silent))],
        );
        let node = NodeNow {
            name: self.node.clone(),
            samples,
            facts: Some(facts),
            jobs: jobs.iter().map(|job| job.facts.id).collect(),
        };
        World { at: Timestamp::now(), second, nodes: vec![node], jobs, ..World::default() }
    }

    async fn keep(&self, changed: Vec<Alert>) {
        self.alerts.send_modify(|alerts| {
            alerts.extend(changed.into_iter().map(|alert| (alert.spell, (alert, false))));
            drop_oldest_closed(alerts);
        });
        self.save().await;
    }

    async fn intervene(&self, order: Intervention) -> Result<(), Refusal> {
        self.tether.tell(Opening::Intervene(order)).await
    }

    async fn enclosures(&self, _: &Alert) -> (Option<String>, Option<String>) {
        (None, None)
    }
}

#[cfg(test)]
mod tests {
    use anthill_plugins::reactions::Rehearsal;

    use super::*;

    #[test]
    fn without_a_collector_the_newest_closed_alerts_and_all_open_ones_are_kept() {
        let mut rehearsal = Rehearsal::new("r", "fn fires(cluster) { true }");
        rehearsal.step(&World::default(), true);
        let open = rehearsal.alerts().remove(0);
        for (closed, oldest_kept) in [(MAX_UNTOLD as u64, 1), (MAX_UNTOLD as u64 + 1, 2)] {
            let alert = |number| {
                let since = Timestamp::from_second(number as i64).unwrap();
                let resolved_at = (number > 0).then_some(since);
                let spell = RandomId(number);
                (spell, (Alert { spell, since, resolved_at, ..open.clone() }, false))
            };
            let mut alerts: Alerts = (0..=closed).map(alert).collect();
            drop_oldest_closed(&mut alerts);
            let kept = alerts.keys().map(|spell| spell.0);
            assert!(kept.eq([0].into_iter().chain(oldest_kept..=closed)));
        }
    }
}
