//! Runs the reactions that are marked for agents, whether or not a collector is reachable.
//!
//! The scripts and this node's alerts are kept in files. Alerts are reported to the cluster when
//! there is a connection.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anthill_plugins::LocalPlugins;
use anthill_plugins::reactions::{ClusterSnapshot, Fact, Host, JobSnapshot, NodeSnapshot, facts};
use anthill_protocol::alert::{Alert, AlertReport, MAX_OPEN_PER_AGENT, Reactions, Remediation};
use anthill_protocol::encoding::disk;
use anthill_protocol::rpc::message::StreamHeader;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::telemetry::series_group::SeriesGroup;
use anthill_protocol::{Name, RandomId};
use anthill_transport::blocking::run_blocking;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::config::Config;
use crate::connection::collector_client::CollectorClient;
use crate::jobs::attempts::Attempts;
use crate::state_file;

const ALERTS_FILE: &str = "alerts";
/// The most closed alerts kept while they cannot be reported. The oldest are dropped first.
const MAX_UNREPORTED: usize = 1000;
const MAX_ALERTS_PER_REPORT: usize = 100;
/// How long after the last drop the node keeps reporting dropped alerts as a problem.
const DROPS_REPORTED_FOR: Duration = Duration::from_secs(24 * 3600);
const MAX_READING_AGE_MS: i64 = 2500;

/// This node's alerts, each with whether the cluster has its latest version.
type Alerts = BTreeMap<RandomId, (Alert, bool)>;

/// Drops the closed alerts beyond [`MAX_UNREPORTED`], and returns how many that was.
fn drop_oldest_closed(alerts: &mut Alerts) -> usize {
    let closed = alerts.values().map(|(alert, _)| alert).filter(|alert| !alert.is_open());
    let mut closed: Vec<_> = closed.map(|alert| (alert.since, alert.occurrence)).collect();
    closed.sort();
    for (_, id) in closed.iter().rev().skip(MAX_UNREPORTED) {
        alerts.remove(id);
    }
    closed.len().saturating_sub(MAX_UNREPORTED)
}

/// Selects the alerts for the next report. Collectors accept only a limited number of open alerts,
/// so closed alerts are sent first, to make room.
fn due_for_report(alerts: &Alerts) -> Vec<&Alert> {
    let (mut open, closed): (Vec<_>, Vec<_>) =
        alerts.values().partition(|(alert, _)| alert.is_open());
    open.sort_by_key(|(alert, _)| (alert.since, alert.occurrence));
    open.truncate(MAX_OPEN_PER_AGENT);
    let unreported = closed.into_iter().chain(open).filter(|(_, is_reported)| !is_reported);
    unreported.map(|(alert, _)| alert).take(MAX_ALERTS_PER_REPORT).collect()
}

/// Reactions must not judge a node by the last sample of a sampler that has stalled.
fn if_fresh(readings: &Readings, now_ms: i64) -> Option<Readings> {
    (now_ms - readings.clock_ms < MAX_READING_AGE_MS).then(|| readings.clone())
}

pub(crate) struct LocalReactions {
    node: Name,
    path: PathBuf,
    pub(crate) local: Arc<LocalPlugins>,
    client: Arc<CollectorClient>,
    attempts: Arc<Attempts>,
    /// The metrics that the scripts read, and their values.
    watched: Mutex<(BTreeSet<String>, Readings)>,
    alerts: watch::Sender<Alerts>,
    /// How many alerts were dropped before any collector had them, and when the last one was
    /// dropped.
    dropped: Mutex<Option<(usize, Instant)>>,
    has_returned_saved_alerts: AtomicBool,
    connected_at: Mutex<Instant>,
}

impl LocalReactions {
    pub(crate) fn open(
        config: &Config,
        node: Name,
        client: Arc<CollectorClient>,
        attempts: Arc<Attempts>,
    ) -> Arc<Self> {
        let path = config.dir.join(ALERTS_FILE);
        Arc::new(Self {
            node,
            alerts: watch::Sender::new(state_file::load_or_default(
                &path,
                "this node's saved alerts are discarded",
            )),
            path,
            local: LocalPlugins::new(config.plugin_dirs.clone()).into(),
            client,
            attempts,
            watched: Mutex::default(),
            dropped: Mutex::default(),
            has_returned_saved_alerts: false.into(),
            connected_at: Mutex::new(Instant::now()),
        })
    }

    pub(crate) fn record_sample(&self, sample: &Sample, exported: &[SeriesGroup]) {
        let (metrics, readings) = &mut *self.watched.lock();
        readings.update(sample, exported, metrics);
    }

    /// Describes this node's alerts that are missing from the cluster's list.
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
                "{count} of its resolved alerts were dropped before they reached a collector"
            ));
        }
        problems
    }

    async fn save(&self) {
        let path = self.path.clone();
        let alerts = self.alerts.borrow().clone();
        if let Err(error) = run_blocking(move || disk::save(&path, &alerts)).await {
            tracing::warn!(%error, "cannot save this node's alerts");
        }
    }

    /// Reports changed alerts to the cluster. One report is also sent at the start, since an agent
    /// that has lost its directory has forgotten alerts that the cluster still holds open.
    pub(crate) async fn report_alerts(&self) -> Infallible {
        let mut changes = self.alerts.subscribe();
        if changes.borrow().is_empty() {
            self.wait_for_work().await;
        }
        loop {
            let (sent, open) = {
                let alerts = changes.borrow_and_update();
                let due: Vec<Alert> = due_for_report(&alerts).into_iter().cloned().collect();
                (due, alerts.keys().copied().collect())
            };
            let changed = sent.iter().cloned().map(Alert::shortened).collect();
            let report = AlertReport { changed, open };
            if self.client.request_once::<()>(StreamHeader::Alerts(report)).await.is_err() {
                tokio::time::sleep(Duration::from_secs(1)).await;
                continue;
            }
            self.alerts.send_if_modified(|alerts| {
                for (alert, is_reported) in alerts.values_mut() {
                    *is_reported |= sent.contains(alert);
                }
                alerts.retain(|_, (alert, is_reported)| alert.is_open() || !*is_reported);
                false
            });
            let _ = changes.wait_for(|alerts| !due_for_report(alerts).is_empty()).await;
        }
    }
}

impl Host for LocalReactions {
    fn agent_node(&self) -> Option<Name> {
        Some(self.node.clone())
    }

    fn local_plugins(&self) -> &LocalPlugins {
        &self.local
    }

    fn reactions(&self) -> Reactions {
        self.client.reactions.borrow().clone()
    }

    async fn wait_for_work(&self) {
        self.watched.lock().0.clear();
        let _ = self.client.reactions.subscribe().wait_for(|all| !all.scripts.is_empty()).await;
    }

    fn is_active(&self) -> bool {
        true
    }

    async fn alert_updates(&self) -> Vec<Alert> {
        let is_first = !self.has_returned_saved_alerts.swap(true, Ordering::Relaxed);
        self.alerts.borrow().values().filter(|_| is_first).map(|(alert, _)| alert.clone()).collect()
    }

    async fn snapshot(&self, metrics: BTreeSet<String>, second: i64) -> ClusterSnapshot {
        let samples = {
            let (watched, readings) = &mut *self.watched.lock();
            // If the scripts now read other metrics, discard the old readings. They lack the new
            // metrics, which would then seem absent.
            if std::mem::replace(watched, metrics.clone()) != metrics {
                *readings = Readings::default();
            }
            if_fresh(readings, anthill_executor::os::clock::boot_time_ms())
        };
        let attempts = self.attempts.clone();
        let jobs: Vec<JobSnapshot> = run_blocking(move || {
            let jobs: Vec<_> = attempts.metering.lock().jobs().collect();
            jobs.into_iter()
                .map(|(facts, dir)| JobSnapshot {
                    facts,
                    nodes: vec![0],
                    is_suspended: dir.desired_state().is_suspended,
                })
                .collect()
        })
        .await;
        if self.client.is_connected() {
            *self.connected_at.lock() = Instant::now();
        }
        let silent = self.connected_at.lock().elapsed().as_secs() as f64;
        let facts = facts(
            second,
            [(Fact::Jobs, Some(jobs.len() as f64)), (Fact::SilentSeconds, Some(silent))],
        );
        let node = NodeSnapshot {
            name: self.node.clone(),
            samples,
            facts: Some(facts),
            jobs: jobs.iter().map(|job| job.facts.id).collect(),
        };
        ClusterSnapshot {
            at: Timestamp::now(),
            second,
            nodes: vec![node],
            jobs,
            ..ClusterSnapshot::default()
        }
    }

    async fn store_alerts(&self, changed: Vec<Alert>) {
        let mut count = 0;
        self.alerts.send_modify(|alerts| {
            alerts.extend(changed.into_iter().map(|alert| (alert.occurrence, (alert, false))));
            count = drop_oldest_closed(alerts);
        });
        if count > 0 {
            tracing::warn!(count, "dropping the oldest alerts that have not reached a collector");
            let mut dropped = self.dropped.lock();
            let earlier = dropped.map_or(0, |(count, _)| count);
            *dropped = Some((earlier + count, Instant::now()));
        }
        self.save().await;
    }

    async fn apply_queue_action(&self, order: Remediation) -> Result<(), ApiError> {
        self.client.request_once(StreamHeader::Intervene(order)).await
    }

    async fn notification_details(&self, _: &Alert) -> (Option<String>, Option<String>) {
        (None, None)
    }
}

#[cfg(test)]
mod tests {
    use anthill_plugins::reactions::DryRun;
    use anthill_protocol::JobId;
    use anthill_protocol::alert::{
        ActionOutcome, ActionRecord, AlertAction, AlertState, MAX_REPORTED_BYTES,
    };
    use anthill_protocol::encoding::codec;

    use super::*;

    #[test]
    fn without_a_collector_the_newest_closed_alerts_and_all_open_ones_are_kept() {
        let mut dry_run = DryRun::new("r", "fn fires(cluster) { true }");
        dry_run.step(&ClusterSnapshot::default(), true);
        let open = dry_run.alerts().remove(0);
        for (closed, oldest_kept) in [(MAX_UNREPORTED as u64, 1), (MAX_UNREPORTED as u64 + 1, 2)] {
            let alert = |number| {
                let since = Timestamp::from_second(number as i64).unwrap();
                let resolved_at = (number > 0).then_some(since);
                let id = RandomId(number);
                (id, (Alert { occurrence: id, since, resolved_at, ..open.clone() }, false))
            };
            let mut alerts: Alerts = (0..=closed).map(alert).collect();
            assert_eq!(drop_oldest_closed(&mut alerts) as u64, oldest_kept - 1);
            let kept = alerts.keys().map(|id| id.0);
            assert!(kept.eq([0].into_iter().chain(oldest_kept..=closed)));
        }
    }

    fn open_alert(number: u64) -> Alert {
        let mut dry_run = DryRun::new("r", "fn fires(cluster) { true }");
        dry_run.step(&ClusterSnapshot::default(), true);
        let since = Timestamp::from_second(number as i64).unwrap();
        Alert { occurrence: RandomId(number), since, ..dry_run.alerts().remove(0) }
    }

    #[test]
    fn an_open_alert_past_the_thousandth_is_reported_once_another_has_closed() {
        let last = MAX_OPEN_PER_AGENT as u64;
        let entry = |number| (RandomId(number), (open_alert(number), number < last - 1));
        let mut alerts: Alerts = (0..=last).map(entry).collect();
        let due = |alerts: &Alerts| {
            Vec::from_iter(due_for_report(alerts).iter().map(|it| it.occurrence.0))
        };
        assert_eq!(due(&alerts), [last - 1]);
        let closed = Alert { resolved_at: Some(Timestamp::UNIX_EPOCH), ..open_alert(7) };
        alerts.insert(closed.occurrence, (closed, false));
        assert_eq!(due(&alerts), [7, last - 1, last]);
    }

    #[test]
    fn the_largest_alert_that_a_script_can_make_is_shortened_to_fit() {
        let record = ActionRecord {
            action: AlertAction::Alertmanager("x".repeat(2000)),
            on: AlertState::Resolved,
            outcome: ActionOutcome::Waiting,
            detail: Some("🔥".repeat(300)),
            at: Timestamp::MAX,
        };
        // An alert has up to 48 actions: 16 when it fires, 16 when it resolves, and the first 16
        // repeated when it resolves.
        let mut largest = Alert { actions: vec![record.clone(); 48], ..open_alert(1) };
        largest.jobs = vec![JobId::new(999_999_999).task(999_999); 10_000];
        largest.message = "🔥".repeat(200);
        largest.subject.label = Some(("mount".into(), "x".repeat(1000)));
        let short = largest.shortened();
        assert!(codec::encode(&short).len() <= MAX_REPORTED_BYTES);
        assert!(short.message.ends_with("truncated)") && short.actions.len() == 48);
        let ordinary = Alert { actions: vec![record; 32], ..open_alert(1) };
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
