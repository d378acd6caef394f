//! Builds the Prometheus `/metrics` page. Any collector reports the current state of the whole
//! cluster.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use anthill_collector::KeyLayouts;
use anthill_formats::prometheus::figures::{self, Figures};
use anthill_formats::prometheus::write::Exposition;
use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::promql::ScrapedSeries;
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name};
use anthill_transport::blocking::run_blocking;

use super::Api;
use crate::auth::caller::Caller;

const READINGS_TIMEOUT: Duration = Duration::from_secs(5);
const EXPORTER_SERIES_OMITTED: figures::Family =
    ("anthill_exporter_series_omitted", "This scrape leaves out node_exporter's series.");

fn one_if(holds: bool) -> Option<f64> {
    Some(u8::from(holds).into())
}

fn add_all(
    all: &mut Figures,
    labels: &[(&'static str, &str)],
    entries: &[(&'static str, &'static str, Option<f64>)],
) {
    for &(name, help, value) in entries {
        if let Some(value) = value {
            all.add((name, help), labels.iter().copied(), value);
        }
    }
}

fn add_status(all: &mut Figures, status: &Status) {
    add_all(
        all,
        &[],
        &[
            (
                "anthill_quorum",
                "Whether the queue and the settings can be changed.",
                one_if(status.quorum),
            ),
            (
                "anthill_survives_failure",
                "Whether any one collector could be lost.",
                one_if(status.survives_failure),
            ),
        ],
    );
    for one in &status.collectors {
        add_all(
            all,
            &[("collector", one.name.as_str())],
            &[
                (
                    "anthill_collector_up",
                    "Whether the collector is reachable.",
                    one_if(one.state == MachineState::Up),
                ),
                (
                    "anthill_collector_replication_lag_seconds",
                    "Seconds since the collector last had all the history that it should hold.",
                    one.replication_lag_seconds,
                ),
                (
                    "anthill_collector_disk_bytes",
                    "Disk space used by the collector's history.",
                    one.disk_bytes.map(|bytes| bytes as f64),
                ),
            ],
        );
    }
    for one in &status.nodes {
        add_all(
            all,
            &[("node", one.name.as_str())],
            &[
                (
                    "anthill_agent_up",
                    "Whether the agent is reporting.",
                    one_if(one.collector.is_some()),
                ),
                (
                    "anthill_agent_spool_bytes",
                    "Disk space used by the agent's spool.",
                    one.spool_bytes.map(|bytes| bytes as f64),
                ),
                (
                    "anthill_agent_lost_samples_total",
                    "Samples that the agent has lost.",
                    one.lost_samples.map(|count| count as f64),
                ),
            ],
        );
    }
}

fn add_node_states(all: &mut Figures, nodes: &[NodeView]) {
    for one in nodes {
        let labels = [("node", one.name.as_str()), ("state", &one.state.to_string())];
        all.add(figures::NODE_STATE, labels, 1.0);
    }
}

fn add_allocations(all: &mut Figures, nodes: &[NodeView]) {
    for one in nodes {
        for (family, count) in [
            (figures::NODE_CPUS, one.cpus),
            (figures::NODE_CPUS_ALLOCATED, one.cpus_allocated),
            (figures::NODE_GPUS, one.gpus),
            (figures::NODE_GPUS_ALLOCATED, one.gpus_allocated),
        ] {
            all.add(family, [("node", one.name.as_str())], count.into());
        }
    }
}

fn add_alerts(all: &mut Figures, plugins: impl Iterator<Item = String>, firing: &[AlertView]) {
    for plugin in plugins {
        let count = firing.iter().filter(|alert| alert.plugin == plugin).count();
        all.add(
            ("anthill_alerts_firing", "A reaction's alerts."),
            [("plugin", &*plugin)],
            count as f64,
        );
    }
}

impl Api {
    /// Adds the job metrics, and returns the running jobs that the caller may see.
    fn add_jobs(&self, all: &mut Figures, caller: &Caller) -> HashSet<JobId> {
        let scheduler = self.consensus.scheduler();
        let may_see = self.auth.may_see(caller);
        let mut running = HashSet::new();
        let mut counts = BTreeMap::<_, u32>::new();
        for partition in scheduler.rules().partitions.keys() {
            counts.extend(figures::JOB_STATES.map(|state| ((partition, state.to_owned()), 0)));
        }
        let jobs = scheduler.jobs().values().map(|job| &job.record);
        for job in
            jobs.filter(|job| !job.state.is_finished() && job.array.is_none() && may_see(job))
        {
            let requested = &job.resources;
            *counts.entry((&requested.partition, job.state.to_string())).or_default() += 1;
            if !job.shares.is_empty() && running.insert(job.id) {
                let id = job.id.to_string();
                let values =
                    [&id, &job.name, &job.user.name, &requested.account, &requested.partition];
                let labels = figures::JOB_INFO_LABELS.into_iter().zip(values.map(String::as_str));
                all.add(figures::JOB_INFO, labels, 1.0);
            }
        }
        for ((partition, state), count) in counts {
            all.add(figures::JOBS, [("partition", &**partition), ("state", &state)], count.into());
        }
        running
    }

    /// The figures of which only the current value is known. Without a complete copy of the queue,
    /// those that come from it are omitted, since a zero would look like a measurement.
    pub(super) async fn current_figures(&self, caller: &Caller) -> Result<Figures, ApiError> {
        let mut all = Figures::default();
        add_status(&mut all, &self.status());
        self.remote_writer.expose(self.mesh.own_name(), &mut all);
        if self.consensus.has_complete_copy() {
            add_node_states(&mut all, &self.node_views(caller));
            let firing = self.alerting.alerts(caller, AlertFilter::all_firing()).await?;
            add_alerts(&mut all, self.mesh.settings().reactions.scripts.keys().cloned(), &firing);
        }
        Ok(all)
    }

    pub(crate) async fn exposition(
        &self,
        caller: &Caller,
        wanted: ScrapedSeries,
    ) -> Result<String, ApiError> {
        let mut all = self.current_figures(caller).await?;
        let mut jobs = HashSet::new();
        if self.consensus.has_complete_copy() {
            add_allocations(&mut all, &self.node_views(caller));
            jobs = self.add_jobs(&mut all, caller);
        }
        let (nodes, omits) = self.query_engine.scrape(wanted, READINGS_TIMEOUT).await?;
        if omits {
            all.add(EXPORTER_SERIES_OMITTED, [], 1.0);
        }
        Ok(run_blocking(move || {
            let mut text = Exposition::new(&all);
            for (node, readings) in BTreeMap::from_iter(&nodes) {
                let shown = readings
                    .known()
                    .filter(|(key, _)| key.job.is_none_or(|job| jobs.contains(&job)));
                for (key, value) in shown {
                    text.add_series(node, key, value);
                }
            }
            text.text()
        })
        .await)
    }

    pub(crate) async fn metric_names(&self, node: Name) -> Result<Vec<String>, ApiError> {
        self.mesh.settings().nodes.get(&node).ok_or(ApiError::NoSuchNode(node.clone()))?;
        let found = self
            .query_engine
            .readings((None, Some(node)), &mut KeyLayouts::default(), READINGS_TIMEOUT)
            .await;
        let own = found
            .values()
            .flat_map(|readings| readings.known())
            .filter(|(key, _)| key.job.is_none());
        Ok(own
            .map(|(key, _)| key.metric.to_string())
            .collect::<BTreeSet<_>>()
            .into_iter()
            .collect())
    }
}
