//! The reactions that run on collectors: what they see, and which collector acts.
//!
//! All of them watch. The one that has been able to for longest is in charge, which takes no
//! quorum, and leaves one that has just come back, and may lack alerts, last in line.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::Layouts;
use anthill_plugins::Local;
use anthill_plugins::reactions::{Fact, JobFacts, JobNow, NodeNow, Post, Reaction, World, facts};
use anthill_protocol::alert::{Alert, Intervention, JOB_ENDED, RESERVATION, Reactions};
use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::JobState;
use anthill_protocol::readings::Readings;
use anthill_protocol::request::Refusal;
use anthill_protocol::{JobId, Name};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Bridge;

/// A collector that takes longer has its nodes left out of this second.
const READINGS_PATIENCE: Duration = Duration::from_millis(500);
/// For links to come up, and for the peers' alerts to be copied.
const SETTLING: Duration = Duration::from_secs(3);
/// A longer wait between rounds means that we were frozen.
const LONGEST_ROUND: Duration = Duration::from_secs(4);
/// After an outage of the collectors, for the agents to come back.
const RECONNECTING: Duration = Duration::from_secs(15);

struct Watch {
    /// Since when we have been able to see the cluster, by both clocks.
    since: Option<(Instant, i64)>,
    last_round: Instant,
    is_in_charge: bool,
    /// None until the open alerts have been read. Then, the nodes that were known to be silent.
    lost_before: Option<BTreeSet<Name>>,
    /// So that these are not made afresh each second.
    jobs: BTreeMap<JobId, Arc<JobFacts>>,
}

pub(crate) struct Warden {
    bridge: Arc<Bridge>,
    watch: Arc<Mutex<Watch>>,
    layouts: tokio::sync::Mutex<Layouts>,
}

impl Warden {
    pub(crate) fn new(bridge: Arc<Bridge>) -> Arc<Self> {
        let watch = Watch {
            since: None,
            last_round: Instant::now(),
            is_in_charge: false,
            lost_before: None,
            jobs: BTreeMap::new(),
        };
        Arc::new(Self { bridge, watch: Mutex::new(watch).into(), layouts: Default::default() })
    }

    /// Without a quorum and most nodes, it is more likely we who are cut off than they.
    fn can_see(&self) -> bool {
        let (bridge, settings) = (&self.bridge, self.bridge.settings());
        let heard =
            || settings.nodes.keys().filter(|node| bridge.fresh_sighting(node).is_some()).count();
        bridge.decisions.leader().is_some() || 2 * heard() > settings.nodes.len()
    }
}

impl Watch {
    /// Whether a collector that has peers has waited long enough to know if one of them is in charge.
    fn is_settled(&self, was_frozen: bool, started: Instant) -> bool {
        match self.since {
            Some((at, _)) => at.elapsed() >= SETTLING,
            None => !was_frozen && started.elapsed() >= RECONNECTING,
        }
    }

    fn silent_seconds(&self, node: &Name, age: Option<Duration>) -> Option<f64> {
        let watched = self.since?.0.elapsed();
        let silent = match age {
            Some(age) if age < watched || watched > RECONNECTING => age,
            // For how long is unknown, and a low figure would resolve its alert.
            None if watched > RECONNECTING && !self.lost_before.as_ref()?.contains(node) => watched,
            _ => return None,
        };
        Some(silent.as_secs() as f64)
    }

    fn survey(
        &mut self,
        bridge: &Bridge,
        mut samples: HashMap<Name, Readings>,
        wanted: &BTreeSet<String>,
        second: i64,
    ) -> World {
        let has_queue = bridge.decisions.has_complete_copy();
        let scheduler = bridge.decisions.scheduler();
        let (mut before, mut jobs) =
            (std::mem::take(&mut self.jobs), BTreeMap::<JobId, JobNow>::new());
        let loads = if wanted.contains("foreign_cpu_cores") {
            bridge.loads(&scheduler)
        } else {
            BTreeMap::new()
        };
        let (mut nodes, mut silent) = (Vec::new(), 0);
        for (name, node) in scheduler.nodes() {
            let (seen, held) =
                (bridge.history.live().sighting(name), node.holdings.keys().copied());
            let fresh = seen.as_ref().filter(|seen| seen.is_fresh());
            silent += u32::from(fresh.is_none());
            let known = [
                (
                    Fact::SilentSeconds,
                    self.silent_seconds(name, seen.as_ref().map(|seen| seen.age())),
                ),
                (Fact::Jobs, Some(held.len() as f64)),
                (Fact::Drained, Some(u8::from(node.closure.is_some()).into())),
                (Fact::CpusAllocated, Some(node.allocated().cpus as f64)),
                (Fact::ForeignCpuCores, loads.get(name).map(|load| load.foreign_cpu_cores)),
                (Fact::ClockSkewSeconds, fresh.map(|seen| seen.clock_skew_seconds() as f64)),
            ];
            for record in held.clone().map(|id| &scheduler.jobs()[&id].record) {
                let job = jobs.entry(record.id).or_insert_with(|| {
                    let facts = before
                        .remove(&record.id)
                        .filter(|known| known.attempt == record.attempt)
                        .unwrap_or_else(|| JobFacts::of(record).into());
                    self.jobs.insert(record.id, facts.clone());
                    JobNow {
                        facts,
                        nodes: Vec::new(),
                        is_suspended: record.state == JobState::Suspended,
                    }
                });
                job.nodes.push(nodes.len());
            }
            nodes.push(NodeNow {
                name: name.clone(),
                samples: samples.remove(name),
                facts: Some(facts(second, known)),
                jobs: held.collect(),
            });
        }
        let down =
            bridge.settings().collectors.len().saturating_sub(bridge.mesh().reachable().len() + 1);
        let whole = [
            (Fact::Quorum, Some(u8::from(bridge.decisions.leader().is_some()).into())),
            (Fact::CollectorsDown, Some(down as f64)),
            (
                Fact::NodesSilent,
                self.since
                    .filter(|(at, _)| has_queue && at.elapsed() > RECONNECTING)
                    .map(|_| silent.into()),
            ),
            (
                Fact::JobsPending,
                has_queue.then(|| scheduler.unfinished_jobs().saturating_sub(jobs.len()) as f64),
            ),
        ];
        World {
            at: Timestamp::now(),
            second,
            nodes,
            jobs: jobs.into_values().collect(),
            facts: Some(facts(second, whole)),
            is_partial: !has_queue,
        }
    }
}

impl Post for Warden {
    fn agent(&self) -> Option<Name> {
        None
    }

    fn local(&self) -> &Local {
        &self.bridge.local
    }

    fn reactions(&self) -> Reactions {
        self.bridge.settings().reactions.only(false)
    }

    async fn rest(&self) {}

    fn is_in_charge(&self) -> bool {
        let (can_see, mesh, mut watch) = (self.can_see(), self.bridge.mesh(), self.watch.lock());
        let was_frozen =
            std::mem::replace(&mut watch.last_round, Instant::now()).elapsed() > LONGEST_ROUND;
        watch.since = watch
            .since
            .filter(|_| !was_frozen)
            .or(Some((Instant::now(), Timestamp::now().as_millisecond())))
            .filter(|_| can_see);
        mesh.amend_report(|report| report.watching_since_ms = watch.since.map(|(_, ms)| ms));
        let reports = mesh.reports();
        let first =
            reports.iter().min_by_key(|(_, report)| report.watching_since_ms.unwrap_or(i64::MAX));
        let is_settled = if self.bridge.settings().collectors.len() == 1 {
            can_see
        } else {
            watch.is_settled(was_frozen, self.bridge.started)
        };
        let is_in_charge = is_settled && first.is_some_and(|(name, _)| name == mesh.us());
        if std::mem::replace(&mut watch.is_in_charge, is_in_charge) != is_in_charge {
            mesh.amend_report(|report| report.runs_reactions = is_in_charge);
        }
        is_in_charge
    }

    async fn news(&self) -> Vec<Alert> {
        let (bridge, is_in_charge) = (&self.bridge, self.watch.lock().is_in_charge);
        if is_in_charge && let Err(error) = bridge.tend_alerts().await {
            tracing::debug!(%error, "cannot write alerts");
        }
        let mut news = bridge.history.changed_alerts();
        if self.watch.lock().lost_before.is_none()
            && let Ok(open) = bridge.history.open_alerts().await
        {
            let mut scripts = self.reactions().scripts;
            scripts.retain(|name, script| {
                Reaction::compile(name, &script.source)
                    .is_ok_and(|reaction| reaction.metrics().contains("silent_seconds"))
            });
            let is_of_silence = |alert: &&Alert| scripts.contains_key(&alert.plugin);
            self.watch.lock().lost_before = Some(
                open.iter()
                    .filter(is_of_silence)
                    .filter_map(|alert| alert.subject.node.clone())
                    .collect(),
            );
            news.extend(open);
        }
        news.retain(|alert| !alert.is_agents);
        news
    }

    async fn look(&self, metrics: BTreeSet<String>, second: i64) -> World {
        let (bridge, watch) = (self.bridge.clone(), self.watch.clone());
        let sampled = metrics.iter().filter(|name| !Fact::is_named(name)).cloned().collect();
        let samples = bridge
            .history
            .readings((Some(sampled), None), &mut *self.layouts.lock().await, READINGS_PATIENCE)
            .await;
        off_thread(move || watch.lock().survey(&bridge, samples, &metrics, second)).await
    }

    async fn keep(&self, alerts: Vec<Alert>) {
        if let Err(error) = self.bridge.history.keep_alerts(alerts).await {
            tracing::warn!(%error, "cannot store alerts");
        }
    }

    async fn intervene(&self, order: Intervention) -> Result<(), Refusal> {
        self.bridge.intervene(order).await
    }

    async fn enclosures(&self, alert: &Alert) -> (Option<String>, Option<String>) {
        let Some(job) = alert.subject.job else {
            return (Some(format!("{}/alerts", self.bridge.url)), None);
        };
        if alert.plugin == RESERVATION {
            let link = format!("{}/reservations", self.bridge.url);
            return (Some(link), Some(format!("{}.\n", alert.message)));
        }
        let letter =
            if alert.plugin == JOB_ENDED { self.bridge.letter(job, alert).await } else { None };
        (Some(self.bridge.job_url(job)), letter)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_collector_runs_reactions_after_3_s_and_takes_nodes_for_silent_after_15() {
        let start = Instant::now();
        let watch = Watch {
            since: Some((start, 0)),
            last_round: start,
            is_in_charge: false,
            lost_before: Some(BTreeSet::new()),
            jobs: BTreeMap::new(),
        };
        let node = "n1".parse().unwrap();
        for (ms, is_settled, is_silent) in
            [(2999, false, false), (3000, true, false), (15_000, true, false), (15_001, true, true)]
        {
            tokio::time::advance(Duration::from_millis(ms) - start.elapsed()).await;
            assert_eq!(watch.is_settled(false, start), is_settled, "{ms}");
            for age in [None, Some(Duration::from_secs(60))] {
                assert_eq!(watch.silent_seconds(&node, age).is_some(), is_silent, "{ms} {age:?}");
            }
        }
    }
}
