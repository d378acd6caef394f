//! Runs reactions on collectors: gathers their inputs and decides which collector acts.
//!
//! Every collector evaluates the reactions, but only the collector that has been able to see the
//! cluster for longest acts on them. Choosing that collector needs no quorum. A collector that has
//! just returned, and so may lack some alerts, is the last choice.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{KeyLayouts, QueryEngine, Records};
use anthill_consensus::raft::Consensus;
use anthill_plugins::LocalPlugins;
use anthill_plugins::reactions::{
    ClusterSnapshot, Fact, Host, JobFacts, JobSnapshot, NodeSnapshot, Reaction, facts,
};
use anthill_protocol::alert::{
    Alert, JOB_ENDED, RESERVATION, Reactions, Remediation, WEEKLY_DIGEST,
};
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::{JobId, Name};
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::Mesh;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::agents::liveness::Liveness;
use crate::alerting::alerts::Alerting;
use crate::alerting::weekly_digest::WeeklyDigests;
use crate::urls::Urls;

/// How long a round waits for another collector's readings. The nodes of a slower collector are
/// left out of that round.
const READINGS_TIMEOUT: Duration = Duration::from_millis(500);
/// How long a collector waits before acting, so that links come up and its peers' alerts are
/// copied.
const TAKEOVER_DELAY: Duration = Duration::from_secs(3);
/// The longest normal gap between two rounds. A longer gap means that this process was frozen.
const MAX_ROUND_GAP: Duration = Duration::from_secs(4);
/// How long agents get to reconnect after an outage of the collectors.
const RECONNECT_GRACE: Duration = Duration::from_secs(15);

pub(crate) struct RunnerState {
    /// Since when this collector has been able to see the cluster, by the monotonic clock and in
    /// Unix milliseconds.
    since: Option<(Instant, i64)>,
    last_round: Instant,
    is_in_charge: bool,
    /// The nodes that already had an alert for being silent, or `None` until the open alerts have
    /// been read.
    already_silent: Option<BTreeSet<Name>>,
    /// The facts about each running job, cached so that they are not rebuilt every second.
    jobs: BTreeMap<JobId, Arc<JobFacts>>,
}

/// Gives the reactions their inputs on a collector, and carries out their actions.
pub(crate) struct ReactionRunner {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) history: Arc<Records>,
    pub(crate) query_engine: Arc<QueryEngine>,
    pub(crate) plugins: Arc<LocalPlugins>,
    pub(crate) urls: Arc<Urls>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) alerting: Arc<Alerting>,
    pub(crate) digests: Arc<WeeklyDigests>,
    /// When this collector started.
    pub(crate) started: Instant,
    pub(crate) state: Arc<Mutex<RunnerState>>,
    pub(crate) layouts: tokio::sync::Mutex<KeyLayouts>,
}

impl ReactionRunner {
    /// Whether this collector can see the cluster. If it reaches neither a quorum nor most nodes,
    /// the collector itself has probably been cut off.
    fn can_see_cluster(&self) -> bool {
        let settings = self.mesh.settings();
        let reporting_nodes = || {
            settings
                .nodes
                .keys()
                .filter(|node| self.liveness.fresh_heartbeat(node).is_some())
                .count()
        };
        self.consensus.leader().is_some() || 2 * reporting_nodes() > settings.nodes.len()
    }
}

impl RunnerState {
    pub(crate) fn new() -> Self {
        Self {
            since: None,
            last_round: Instant::now(),
            is_in_charge: false,
            already_silent: None,
            jobs: BTreeMap::new(),
        }
    }

    /// Whether a collector that has peers has waited long enough to know if one of them is acting
    /// on reactions.
    fn is_settled(&self, was_frozen: bool, started: Instant) -> bool {
        match self.since {
            Some((at, _)) => at.elapsed() >= TAKEOVER_DELAY,
            None => !was_frozen && started.elapsed() >= RECONNECT_GRACE,
        }
    }

    fn silent_seconds(&self, node: &Name, age: Option<Duration>) -> Option<f64> {
        let watched = self.since?.0.elapsed();
        let silent = match age {
            Some(age) if age < watched || watched > RECONNECT_GRACE => age,
            // If the node was already silent when this collector began watching, give no value for
            // how long. The true duration is unknown, and one that is too low would resolve the
            // node's alert.
            None if watched > RECONNECT_GRACE && !self.already_silent.as_ref()?.contains(node) => {
                watched
            }
            _ => return None,
        };
        Some(silent.as_secs() as f64)
    }

    fn snapshot(
        &mut self,
        consensus: &Consensus,
        mesh: &Mesh,
        liveness: &Liveness,
        mut samples: HashMap<Name, Readings>,
        wanted: &BTreeSet<String>,
        second: i64,
    ) -> ClusterSnapshot {
        let has_queue = consensus.has_complete_copy();
        let scheduler = consensus.scheduler();
        let mut before = std::mem::take(&mut self.jobs);
        let mut jobs = BTreeMap::<JobId, JobSnapshot>::new();
        let loads = if wanted.contains("foreign_cpu_cores") {
            liveness.node_loads(&scheduler)
        } else {
            BTreeMap::new()
        };
        let mut nodes = Vec::new();
        let mut silent = 0;
        for (name, node) in scheduler.nodes() {
            let heartbeat = mesh.live().heartbeat(name);
            let held = node.holdings.keys().copied();
            let fresh = heartbeat.as_ref().filter(|heartbeat| heartbeat.is_fresh());
            silent += u32::from(fresh.is_none());
            let known = [
                (
                    Fact::SilentSeconds,
                    self.silent_seconds(name, heartbeat.as_ref().map(|heartbeat| heartbeat.age())),
                ),
                (Fact::Jobs, Some(held.len() as f64)),
                (Fact::Drained, Some(u8::from(node.drain_state.is_some()).into())),
                (Fact::CpusAllocated, Some(node.allocated().cpus as f64)),
                (Fact::ForeignCpuCores, loads.get(name).map(|load| load.foreign_cpu_cores)),
                (
                    Fact::ClockSkewSeconds,
                    fresh.map(|heartbeat| heartbeat.clock_skew_seconds() as f64),
                ),
            ];
            for record in held.clone().map(|id| &scheduler.jobs()[&id].record) {
                let job = jobs.entry(record.id).or_insert_with(|| {
                    let facts = before
                        .remove(&record.id)
                        .filter(|known| known.attempt == record.attempt)
                        .unwrap_or_else(|| JobFacts::of(record).into());
                    self.jobs.insert(record.id, facts.clone());
                    JobSnapshot {
                        facts,
                        nodes: Vec::new(),
                        is_suspended: record.state == JobState::Suspended,
                    }
                });
                job.nodes.push(nodes.len());
            }
            nodes.push(NodeSnapshot {
                name: name.clone(),
                samples: samples.remove(name),
                facts: Some(facts(second, known)),
                jobs: held.collect(),
            });
        }
        let down = mesh.settings().collectors.len().saturating_sub(mesh.reachable().len() + 1);
        let whole = [
            (Fact::Quorum, Some(u8::from(consensus.leader().is_some()).into())),
            (Fact::CollectorsDown, Some(down as f64)),
            (
                Fact::NodesSilent,
                self.since
                    .filter(|(at, _)| has_queue && at.elapsed() > RECONNECT_GRACE)
                    .map(|_| silent.into()),
            ),
            (
                Fact::JobsPending,
                has_queue.then(|| scheduler.unfinished_jobs().saturating_sub(jobs.len()) as f64),
            ),
        ];
        ClusterSnapshot {
            at: Timestamp::now(),
            second,
            nodes,
            jobs: jobs.into_values().collect(),
            facts: Some(facts(second, whole)),
            is_partial: !has_queue,
        }
    }
}

impl Host for ReactionRunner {
    fn agent_node(&self) -> Option<Name> {
        None
    }

    fn local_plugins(&self) -> &LocalPlugins {
        &self.plugins
    }

    fn reactions(&self) -> Reactions {
        self.mesh.settings().reactions.only(false)
    }

    async fn wait_for_work(&self) {}

    fn is_active(&self) -> bool {
        let can_see_cluster = self.can_see_cluster();
        let mesh = &self.mesh;
        let mut state = self.state.lock();
        let was_frozen =
            std::mem::replace(&mut state.last_round, Instant::now()).elapsed() > MAX_ROUND_GAP;
        state.since = state
            .since
            .filter(|_| !was_frozen)
            .or(Some((Instant::now(), Timestamp::now().as_millisecond())))
            .filter(|_| can_see_cluster);
        mesh.update_report(|report| report.watching_since_ms = state.since.map(|(_, ms)| ms));
        let reports = mesh.reports();
        let first =
            reports.iter().min_by_key(|(_, report)| report.watching_since_ms.unwrap_or(i64::MAX));
        let is_settled = if self.mesh.settings().collectors.len() == 1 {
            can_see_cluster
        } else {
            state.is_settled(was_frozen, self.started)
        };
        let is_in_charge = is_settled && first.is_some_and(|(name, _)| name == mesh.own_name());
        if std::mem::replace(&mut state.is_in_charge, is_in_charge) != is_in_charge {
            mesh.update_report(|report| report.runs_reactions = is_in_charge);
        }
        is_in_charge
    }

    async fn alert_updates(&self) -> Vec<Alert> {
        let is_in_charge = self.state.lock().is_in_charge;
        if is_in_charge && let Err(error) = self.alerting.maintain_alerts().await {
            tracing::debug!(%error, "cannot write alerts");
        }
        let mut news = self.history.take_changed_alerts();
        if self.state.lock().already_silent.is_none()
            && let Ok(open) = self.history.open_alerts().await
        {
            let mut scripts = self.reactions().scripts;
            scripts.retain(|name, script| {
                Reaction::compile(name, &script.source)
                    .is_ok_and(|reaction| reaction.metrics().contains("silent_seconds"))
            });
            let is_of_silence = |alert: &&Alert| scripts.contains_key(&alert.plugin);
            self.state.lock().already_silent = Some(
                open.iter()
                    .filter(is_of_silence)
                    .filter_map(|alert| alert.subject.node.clone())
                    .collect(),
            );
            news.extend(open);
        }
        news.retain(|alert| !alert.is_raised_by_agent);
        news
    }

    async fn snapshot(&self, metrics: BTreeSet<String>, second: i64) -> ClusterSnapshot {
        let consensus = self.consensus.clone();
        let mesh = self.mesh.clone();
        let liveness = self.liveness.clone();
        let state = self.state.clone();
        let sampled = metrics.iter().filter(|name| !Fact::is_named(name)).cloned().collect();
        let samples = self
            .query_engine
            .readings((Some(sampled), None), &mut *self.layouts.lock().await, READINGS_TIMEOUT)
            .await;
        run_blocking(move || {
            state.lock().snapshot(&consensus, &mesh, &liveness, samples, &metrics, second)
        })
        .await
    }

    async fn store_alerts(&self, alerts: Vec<Alert>) {
        if let Err(error) = self.history.store_alerts(alerts).await {
            tracing::warn!(%error, "cannot store alerts");
        }
    }

    async fn apply_queue_action(&self, remediation: Remediation) -> Result<(), ApiError> {
        self.alerting.remediate(remediation).await
    }

    async fn notification_details(&self, alert: &Alert) -> (Option<String>, Option<String>) {
        if alert.plugin == WEEKLY_DIGEST {
            return (None, Some(self.digests.mail_text(alert).await));
        }
        let Some(job) = alert.subject.job else {
            return (Some(format!("{}/alerts", self.urls.base)), None);
        };
        if alert.plugin == RESERVATION {
            let link = format!("{}/reservations", self.urls.base);
            return (Some(link), Some(format!("{}.\n", alert.message)));
        }
        let mail_body = if alert.plugin == JOB_ENDED {
            self.alerting.job_mail_text(job, alert).await
        } else {
            None
        };
        (Some(self.urls.job(job)), mail_body)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_collector_runs_reactions_after_3_s_and_counts_nodes_as_silent_after_15() {
        let start = Instant::now();
        let state = RunnerState {
            since: Some((start, 0)),
            last_round: start,
            is_in_charge: false,
            already_silent: Some(BTreeSet::new()),
            jobs: BTreeMap::new(),
        };
        let node = "n1".parse().unwrap();
        for (ms, is_settled, is_silent) in
            [(2999, false, false), (3000, true, false), (15_000, true, false), (15_001, true, true)]
        {
            tokio::time::advance(Duration::from_millis(ms) - start.elapsed()).await;
            assert_eq!(state.is_settled(false, start), is_settled, "{ms}");
            for age in [None, Some(Duration::from_secs(60))] {
                assert_eq!(state.silent_seconds(&node, age).is_some(), is_silent, "{ms} {age:?}");
            }
        }
    }
}
