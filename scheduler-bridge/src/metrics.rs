//! `/metrics`: the whole cluster as it is now, from whichever collector is asked.

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::time::Duration;

use anthill_collector::{Exposition, Layouts};
use anthill_protocol::alert::{AlertFilter, AlertView};
use anthill_protocol::blocking::off_thread;
use anthill_protocol::request::Refusal;
use anthill_protocol::status::Status;
use anthill_protocol::view::{MachineState, NodeView};
use anthill_protocol::{JobId, Name};

use crate::{Bridge, Caller};

const PATIENCE: Duration = Duration::from_secs(5);

fn one_if(holds: bool) -> Option<f64> {
    Some(u8::from(holds).into())
}

fn add_all(text: &mut Exposition, labels: &[(&str, &str)], figures: &[(&str, &str, Option<f64>)]) {
    for (name, help, value) in figures {
        value.iter().for_each(|value| text.add((name, help), labels.iter().copied(), *value));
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
                    "Whether it is in reach.",
                    one_if(one.state == MachineState::Up),
                ),
                (
                    "anthill_collector_replication_lag_seconds",
                    "How long ago it had all of its history.",
                    one.replication_lag_seconds,
                ),
                (
                    "anthill_collector_disk_bytes",
                    "What its history takes.",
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
                ("anthill_agent_up", "Whether it is reporting.", one_if(one.collector.is_some())),
                (
                    "anthill_agent_spool_bytes",
                    "What its spool takes.",
                    one.spool_bytes.map(|bytes| bytes as f64),
                ),
                (
                    "anthill_agent_lost_samples_total",
                    "The samples that it has lost.",
                    one.lost_samples.map(|count| count as f64),
                ),
            ],
        );
    }
}

fn add_nodes(text: &mut Exposition, nodes: &[NodeView]) {
    for one in nodes {
        text.add(
            ("anthill_node_state", "Its state, as a label."),
            [("node", one.name.as_str()), ("state", &one.state.to_string())],
            1.0,
        );
        add_all(
            text,
            &[("node", one.name.as_str())],
            &[
                ("anthill_node_cpus", "The CPUs that it offers.", Some(one.cpus.into())),
                (
                    "anthill_node_cpus_allocated",
                    "Those that jobs hold.",
                    Some(one.cpus_allocated.into()),
                ),
                ("anthill_node_gpus", "The GPUs that it offers.", Some(one.gpus.into())),
                (
                    "anthill_node_gpus_allocated",
                    "Those that jobs hold.",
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

impl Bridge {
    /// Returns the running ones that the caller may see.
    fn add_jobs(&self, text: &mut Exposition, caller: &Caller) -> HashSet<JobId> {
        let (scheduler, may_see) = (self.decisions.scheduler(), self.may_see(caller));
        let (mut running, mut counts) = (HashSet::new(), BTreeMap::<_, u32>::new());
        for partition in scheduler.rules().partitions.keys() {
            counts.extend(
                ["pending", "running", "suspended"].map(|state| ((partition, state.to_owned()), 0)),
            );
        }
        let jobs = scheduler.jobs().values().map(|job| &job.record);
        for job in
            jobs.filter(|job| !job.state.is_finished() && job.array.is_none() && may_see(job))
        {
            let wanted = &job.resources;
            *counts.entry((&wanted.partition, job.state.to_string())).or_default() += 1;
            if !job.shares.is_empty() && running.insert(job.id) {
                let labels = [
                    ("job_id", &job.id.to_string()),
                    ("name", &job.name),
                    ("user", &job.user.name),
                    ("account", &wanted.account),
                    ("partition", &wanted.partition),
                ];
                text.add(
                    ("anthill_job_info", "Whose a running job is, as labels."),
                    labels.map(|(name, value)| (name, &**value)),
                    1.0,
                );
            }
        }
        for ((partition, state), count) in counts {
            text.add(
                ("anthill_jobs", "The unfinished jobs."),
                [("partition", &**partition), ("state", &state)],
                count.into(),
            );
        }
        running
    }

    pub(crate) async fn exposition(&self, caller: &Caller) -> Result<String, Refusal> {
        let mut text = Exposition::default();
        add_status(&mut text, &self.status());
        self.history.outlets.expose(self.us(), &mut text);
        let mut jobs = HashSet::new();
        // Without the queue, these series are left out, since a zero would be taken as measured.
        if self.decisions.has_complete_copy() {
            add_nodes(&mut text, &self.node_views(caller));
            let firing = self.alerts(caller, AlertFilter::every_firing()).await?;
            add_alerts(&mut text, self.settings().reactions.scripts.keys().cloned(), &firing);
            jobs = self.add_jobs(&mut text, caller);
        }
        let nodes = self.history.readings((None, None), &mut Layouts::default(), PATIENCE).await;
        Ok(off_thread(move || {
            for (node, readings) in BTreeMap::from_iter(&nodes) {
                let shown = readings
                    .known()
                    .filter(|(key, _)| key.job.is_none_or(|job| jobs.contains(&job)));
                shown.for_each(|(key, value)| text.add_series(node, key, value));
            }
            text.text()
        })
        .await)
    }

    pub(crate) async fn metric_names(&self, node: Name) -> Result<Vec<String>, Refusal> {
        self.settings().nodes.get(&node).ok_or(Refusal::NoSuchNode(node.clone()))?;
        let found =
            self.history.readings((None, Some(node)), &mut Layouts::default(), PATIENCE).await;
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
