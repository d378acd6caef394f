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
use anthill_protocol::alert::{Alert, Bulletin, Intervention, MAX_OPEN_PER_AGENT, Reactions};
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
/// Dropped alerts are reported as a problem for so long after the last.
const DROPS_REPORTED_FOR: Duration = Duration::from_secs(24 * 3600);
const FRESH_MS: i64 = 2500;

/// Each with whether the cluster has it as it is.
type Alerts = BTreeMap<RandomId, (Alert, bool)>;

/// Returns how many were dropped.
fn drop_oldest_closed(alerts: &mut Alerts) -> usize {
    let closed = alerts.values().map(|(alert, _)| alert).filter(|alert| !alert.is_open());
    let mut closed: Vec<_> = closed.map(|alert| (alert.since, alert.spell)).collect();
    closed.sort();
    for (_, spell) in closed.iter().rev().skip(MAX_UNTOLD) {
        alerts.remove(spell);
    }
    closed.len().saturating_sub(MAX_UNTOLD)
}

/// The alerts for the next bulletin. Collectors have room only for the oldest of the open ones, and
/// the closed ones go first because they make room.
fn due_for_report(alerts: &Alerts) -> Vec<&Alert> {
    let (mut open, closed): (Vec<_>, Vec<_>) =
        alerts.values().partition(|(alert, _)| alert.is_open());
    open.sort_by_key(|(alert, _)| (alert.since, alert.spell));
    open.truncate(MAX_OPEN_PER_AGENT);
    let untold = closed.into_iter().chain(open).filter(|(_, is_told)| !is_told);
    untold.map(|(alert, _)| alert).take(BULLETIN_ALERTS).collect()
}

/// Reactions must not judge a node by the last sample of a sampler that has stalled.
fn if_fresh(readings: &Readings, now_ms: i64) -> Option<Readings> {
    (now_ms - readings.clock_ms < FRESH_MS).then(|| readings.clone())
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
    /// How many alerts were dropped before any collector had them, and when the last was.
    dropped: Mutex<Option<(usize, Instant)>>,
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
            dropped: Mutex::default(),
            has_given_news: false.into(),
            connected_at: Mutex::new(Instant::now()),
        })
    }

    pub(crate) fn follow(&self, sample: &Sample) {
        let (metrics, readings) = &mut *self.watched.lock();
        readings.follow(sample, metrics);
    }

    /// Says which of this node's alerts the cluster's list lacks.
    pub(crate) fn problems(&self) -> Vec<String> {
        let mut problems = Vec::new();
        let open = self.alerts.borrow().values().filter(|(alert, _)| alert.is_open()).count();
        if open > MAX_OPEN_PER_AGENT {
            problems.push(format!(
                "it has {open} open alerts, and only the oldest {MAX_OPEN_PER_AGENT} are listed"
            ));
        }
        let mut dropped = self.dropped.lock();
        dropped.take_if(|(_, at)| at.elapsed() > DROPS_REPORTED_FOR);
        if let Some((count, _)) = *dropped {
            problems.push(format!(
                "{count} of its alerts that had ended were dropped before any collector had them"
            ));
        }
        problems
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
            let (sent, open) = {
                let alerts = changes.borrow_and_update();
                let due: Vec<Alert> = due_for_report(&alerts).into_iter().cloned().collect();
                (due, alerts.keys().copied().collect())
            };
            let changed = sent.iter().cloned().map(Alert::shortened).collect();
            let bulletin = Bulletin { changed, open };
            if self.tether.tell::<()>(Opening::Alerts(bulletin)).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            self.alerts.send_if_modified(|alerts| {
                alerts.values_mut().for_each(|(alert, is_told)| *is_told |= sent.contains(alert));
                alerts.retain(|_, (alert, is_told)| alert.is_open() || !*is_told);
                false
            });
            let _ = changes.wait_for(|alerts| !due_for_report(alerts).is_empty()).await;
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
            if_fresh(readings, sampler::clock_ms())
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
        let mut count = 0;
        self.alerts.send_modify(|alerts| {
            alerts.extend(changed.into_iter().map(|alert| (alert.spell, (alert, false))));
            count = drop_oldest_closed(alerts);
        });
        if count > 0 {
            tracing::warn!(count, "dropping the oldest alerts that no collector has");
            let mut dropped = self.dropped.lock();
            let earlier = dropped.map_or(0, |(count, _)| count);
            *dropped = Some((earlier + count, Instant::now()));
        }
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
    use anthill_protocol::alert::{Action, AlertState, Deed, DeedOutcome, MAX_REPORTED_BYTES};
    use anthill_protocol::{JobId, codec};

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
            assert_eq!(drop_oldest_closed(&mut alerts) as u64, oldest_kept - 1);
            let kept = alerts.keys().map(|spell| spell.0);
            assert!(kept.eq([0].into_iter().chain(oldest_kept..=closed)));
        }
    }

    fn open_alert(number: u64) -> Alert {
        let mut rehearsal = Rehearsal::new("r", "fn fires(cluster) { true }");
        rehearsal.step(&World::default(), true);
        let since = Timestamp::from_second(number as i64).unwrap();
        Alert { spell: RandomId(number), since, ..rehearsal.alerts().remove(0) }
    }

    #[test]
    fn an_open_alert_past_the_thousandth_is_reported_once_another_has_closed() {
        let last = MAX_OPEN_PER_AGENT as u64;
        let entry = |number| (RandomId(number), (open_alert(number), number < last - 1));
        let mut alerts: Alerts = (0..=last).map(entry).collect();
        let due =
            |alerts: &Alerts| Vec::from_iter(due_for_report(alerts).iter().map(|it| it.spell.0));
        assert_eq!(due(&alerts), [last - 1]);
        let closed = Alert { resolved_at: Some(Timestamp::UNIX_EPOCH), ..open_alert(7) };
        alerts.insert(closed.spell, (closed, false));
        assert_eq!(due(&alerts), [7, last - 1, last]);
    }

    #[test]
    fn the_largest_alert_that_a_script_can_make_is_shortened_to_fit() {
        let deed = Deed {
            action: Action::Alertmanager("x".repeat(2000)),
            on: AlertState::Resolved,
            outcome: DeedOutcome::Waiting,
            detail: Some("🔥".repeat(300)),
            at: Timestamp::MAX,
        };
        // There are 16 at its start and 16 at its end, when the first 16 are also repeated.
        let mut largest = Alert { deeds: vec![deed.clone(); 48], ..open_alert(1) };
        largest.jobs = vec![JobId::new(999_999_999).task(999_999); 10_000];
        largest.message = "🔥".repeat(200);
        largest.subject.label = Some(("mount".into(), "x".repeat(1000)));
        let short = largest.shortened();
        assert!(codec::encode(&short).len() <= MAX_REPORTED_BYTES);
        assert!(short.message.ends_with("cut short)") && short.deeds.len() == 48);
        let ordinary = Alert { deeds: vec![deed; 32], ..open_alert(1) };
        assert_eq!(ordinary.clone().shortened(), ordinary);
    }

    #[test]
    fn reactions_see_a_sample_for_two_and_a_half_seconds() {
        let readings = Readings { clock_ms: 10_000, ..Readings::default() };
        assert_eq!(
            [12_499, 12_500].map(|now_ms| if_fresh(&readings, now_ms).is_some()),
            [true, false]
        );
    }
}
