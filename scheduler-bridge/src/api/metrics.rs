//! Builds the Prometheus `/metrics` page. Any collector reports the current state of the whole
//! cluster.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use anthill_collector::KeyLayouts;
use anthill_formats::prometheus::write::Exposition;
use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::{JobId, Name};
use anthill_transport::blocking::run_blocking;

use super::Api;
use crate::auth::caller::Caller;

const READINGS_TIMEOUT: Duration = Duration::from_secs(5);

fn one_if(holds: bool) -> Option<f64> {
    Some(u8::from(holds).into())
}

fn add_all(text: &mut Exposition, labels: &[(&str, &str)], figures: &[(&str, &str, Option<f64>)]) {
    for (name, help, value) in figures {
        for value in value.iter() {
            text.add((name, help), labels.iter().copied(), *value);
        }
    }
}

fn add_status(text: &mut Exposition, status: &Status) {
    add_all(
        text,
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
            text,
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
            text,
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

fn add_nodes(text: &mut Exposition, nodes: &[NodeView]) {
    for one in nodes {
        text.add(
            ("anthill_node_state", "The node's state, as a label."),
            [("node", one.name.as_str()), ("state", &one.state.to_string())],
            1.0,
        );
        add_all(
            text,
            &[("node", one.name.as_str())],
            &[
                ("anthill_node_cpus", "CPUs that the node offers to jobs.", Some(one.cpus.into())),
                (
                    "anthill_node_cpus_allocated",
                    "CPUs allocated to jobs.",
                    Some(one.cpus_allocated.into()),
                ),
                ("anthill_node_gpus", "GPUs that the node offers to jobs.", Some(one.gpus.into())),
                (
                    "anthill_node_gpus_allocated",
                    "GPUs allocated to jobs.",
                    Some(one.gpus_allocated.into()),
                ),
            ],
        );
    }
}

fn add_alerts(text: &mut Exposition, plugins: impl Iterator<Item = String>, firing: &[AlertView]) {
    for plugin in plugins {
        let count = firing.iter().filter(|alert| alert.plugin == plugin).count();
        text.add(
            ("anthill_alerts_firing", "A reaction's alerts."),
            [("plugin", &*plugin)],
            count as f64,
        );
    }
}

impl Api {
    /// Adds the job metrics, and returns the running jobs that the caller may see.
    fn add_jobs(&self, text: &mut Exposition, caller: &Caller) -> HashSet<JobId> {
        let scheduler = self.consensus.scheduler();
        let may_see = self.auth.may_see(caller);
        let mut running = HashSet::new();
        let mut counts = BTreeMap::<_, u32>::new();
        for partition in scheduler.rules().partitions.keys() {
            counts.extend(
                ["pending", "running", "suspended"].map(|state| ((partition, state.to_owned()), 0)),
            );
        }
        let jobs = scheduler.jobs().values().map(|job| &job.record);
        for job in
            jobs.filter(|job| !job.state.is_finished() && job.array.is_none() && may_see(job))
        {
            let requested = &job.resources;
            *counts.entry((&requested.partition, job.state.to_string())).or_default() += 1;
            if !job.shares.is_empty() && running.insert(job.id) {
                let labels = [
                    ("job_id", &job.id.to_string()),
                    ("name", &job.name),
                    ("user", &job.user.name),
                    ("account", &requested.account),
                    ("partition", &requested.partition),
                ];
                text.add(
                    (
                        "anthill_job_info",
                        "A running job's name, user, account and partition, as labels.",
                    ),
                    labels.map(|(name, value)| (name, &**value)),
                    1.0,
                );
            }
        }
        for ((partition, state), count) in counts {
            text.add(
                ("anthill_jobs", "Unfinished jobs, by partition and state."),
                [("partition", &**partition), ("state", &state)],
                count.into(),
            );
        }
        running
    }

    pub(crate) async fn exposition(&self, caller: &Caller) -> Result<String, ApiError> {
        let mut text = Exposition::default();
        add_status(&mut text, &self.status());
        self.remote_writer.expose(self.mesh.own_name(), &mut text);
        let mut jobs = HashSet::new();
        // Without a complete copy of the queue, omit these series, since a zero would look like a
        // measurement.
        if self.consensus.has_complete_copy() {
            add_nodes(&mut text, &self.node_views(caller));
            let firing = self.alerting.alerts(caller, AlertFilter::all_firing()).await?;
            add_alerts(&mut text, self.mesh.settings().reactions.scripts.keys().cloned(), &firing);
            jobs = self.add_jobs(&mut text, caller);
        }
        let nodes = self
            .query_engine
            .readings((None, None), &mut KeyLayouts::default(), READINGS_TIMEOUT)
            .await;
        Ok(run_blocking(move || {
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
