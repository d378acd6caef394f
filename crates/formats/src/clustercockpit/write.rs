//! Writes jobs and their clusters' descriptions in the form that ClusterCockpit's reader accepts.
//!
//! That reader treats every key of `data.json` as a metric, so it fails on the `filesystems` array
//! that its own schema requires. This module follows the reader, and omits whatever was not
//! measured.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::Name;
use anthill_protocol::api::profile::{Series, Statistics};
use anthill_protocol::api::view::JobView;
use anthill_protocol::ids::hosts;
use anthill_protocol::rpc::request::{MAX_POINTS, MAX_POINTS_PER_SERIES, Query};
use anthill_protocol::telemetry::metric::{self, Metric};
use anthill_protocol::telemetry::rounding::rounded;
use anthill_protocol::telemetry::tally::{Reading, Tally};
use serde_json::{Map, Value, json};

use super::split_unit;

/// Each ClusterCockpit metric, with its unit, the conversion factor, and the Anthill metrics that
/// sum to it.
const TRANSLATIONS: [(&str, &str, f64, &[Metric]); 6] = [
    ("cpu_user", "", 100.0, &[metric::CPU_USED]),
    ("cpu_load", "", 1.0, &[metric::CPU_USED, metric::CPU_WAIT, metric::IO_WAIT]),
    ("mem_used", "GB", 1e-9, &[metric::MEMORY_USED]),
    ("net_bw", "MB/s", 1e-6, &[metric::NETWORK_RECEIVED, metric::NETWORK_SENT]),
    ("io_read_bw", "MB/s", 1e-6, &[metric::IO_READ]),
    ("io_write_bw", "MB/s", 1e-6, &[metric::IO_WRITTEN]),
];
const SUB_CLUSTER: &str = "all";

pub struct ExportedJob {
    /// The path of the job's directory in the archive. The first component is its cluster.
    pub dir: [String; 4],
    pub meta: Value,
    pub data: Value,
}

/// The query for the series that [`write`] needs.
pub fn export_query(job: &JobView) -> Query {
    let query = Query { job: Some(job.id), ..Query::default() };
    if job.origin.is_some() {
        return query;
    }
    let metrics: BTreeSet<&str> =
        TRANSLATIONS.iter().flat_map(|(.., ours)| ours.iter().map(|one| one.name)).collect();
    Query {
        interval_seconds: Some(export_interval(job, metrics.len())),
        metrics: metrics.into_iter().map(Into::into).collect(),
        ..query
    }
}

/// Chooses the longest of 1, 10 and 60 seconds that gives over 60 points. If the query would then
/// exceed the point limits, the interval is raised to as many whole minutes as needed.
fn export_interval(job: &JobView, metrics: usize) -> u64 {
    let has_enough_points = |&seconds: &u64| job.elapsed_seconds > Some(60.0 * seconds as f64);
    let preferred = [60, 10].into_iter().find(has_enough_points).unwrap_or(1);
    // The query covers the job's suspensions too, and the second after its end.
    let run = job.started_at.zip(job.ended_at);
    let seconds = run.map_or(0, |(start, end)| end.as_second().abs_diff(start.as_second()) + 1);
    let series = metrics * job.nodes.len().max(1);
    let points = ((MAX_POINTS / series) as u64).clamp(1, MAX_POINTS_PER_SERIES);
    let needed = seconds.div_ceil(points);
    if needed <= preferred { preferred } else { needed.next_multiple_of(60) }
}

fn translated(job: &JobView, ours: &[Series]) -> Vec<Series> {
    let by_name: BTreeMap<_, _> = ours.iter().map(|one| ((&*one.metric, &one.node), one)).collect();
    let all = TRANSLATIONS
        .iter()
        .flat_map(|translation| job.allocation.iter().map(move |share| (translation, share)));
    let all = all.filter_map(|(&(name, unit, factor, parts), share)| {
        let parts: Vec<&Series> = parts
            .iter()
            .filter_map(|part| by_name.get(&(part.name, &share.node)).copied())
            .collect();
        let factor =
            if name == "cpu_user" { factor / f64::from(share.cpus.max(1)) } else { factor };
        let first = &parts.first()?.points;
        let points = first.with_values(first.values().enumerate().map(|(point, value)| {
            let sum: f64 = parts.iter().filter_map(|part| part.points.get(point)).sum();
            value.and(Some(rounded(sum * factor)))
        }));
        let metric = name.into();
        let unit = Some(unit.into());
        Some(Series {
            metric,
            node: share.node.clone(),
            labels: BTreeMap::new(),
            points,
            unit,
            incomplete: None,
        })
    });
    all.collect()
}

fn unit(text: &str) -> Value {
    match split_unit(text) {
        (Some((prefix, _)), base) => json!({"base": base, "prefix": prefix}),
        (None, base) => json!({"base": base}),
    }
}

fn statistics<'a>(series: impl IntoIterator<Item = &'a Series>) -> Option<Statistics> {
    let mut tally = Tally::EMPTY;
    let values = series.into_iter().flat_map(|one| one.points.values()).flatten();
    for value in values {
        tally.add(&Reading::single(0, (value.max(0.0), 1.0), 0.0));
    }
    tally.statistics()
}

/// A metric's entry in `meta.json`.
fn figures(unit_text: &str, all: Statistics) -> Value {
    let [min, avg, max] = [all.min, all.avg, all.max].map(|value| value.max(0.0));
    json!({"unit": unit(unit_text), "min": min, "avg": avg, "max": max})
}

/// A metric's entry in `data.json`, or `None` if it has no values.
fn metric(unit_text: &str, series: &[&Series]) -> Option<Value> {
    let step = series
        .iter()
        .find(|one| one.points.values().len() > 1)
        .map_or(1, |one| one.points.interval);
    let entries = series.iter().filter_map(|one| {
        let data: Vec<Option<f64>> = one.points.values().collect();
        let mut entry =
            json!({"hostname": one.node, "statistics": statistics([*one])?, "data": data});
        if let Some(id) = one.labels.get("gpu") {
            entry["id"] = json!(id);
        }
        Some(entry)
    });
    let scope = if series.iter().any(|one| one.labels.contains_key("gpu")) {
        "accelerator"
    } else {
        "node"
    };
    let entries: Vec<Value> = entries.collect();
    if entries.is_empty() {
        return None;
    }
    Some(json!({ scope: {"unit": unit(unit_text), "timestep": step, "series": entries} }))
}

/// Converts a job to its archive files, or returns `None` if it has not run and ended. `cluster`
/// names the cluster of jobs that were not imported.
pub fn write(
    job: &JobView,
    series: Vec<Series>,
    script: Option<&str>,
    cluster: &str,
) -> Option<ExportedJob> {
    let start = job.started_at?.as_second();
    let end = job.ended_at.filter(|_| !job.nodes.is_empty())?.as_second();
    let series = if job.origin.is_some() { series } else { translated(job, &series) };
    let analysis = job.analysis.as_ref().filter(|_| job.origin.is_some());
    let mut units: BTreeMap<&str, &str> = TRANSLATIONS.map(|(name, unit, ..)| (name, unit)).into();
    units.extend(
        analysis.into_iter().flat_map(|all| &all.units).map(|(name, unit)| (&**name, &**unit)),
    );
    let mut all_figures = Map::new();
    let mut data = Map::new();
    for (name, unit) in units {
        let own: Vec<&Series> = series.iter().filter(|one| one.metric == name).collect();
        let stated = analysis.and_then(|all| all.metrics.get(name).copied());
        let all = stated.or_else(|| statistics(own.iter().copied()));
        all_figures.extend(all.map(|all| (name.into(), figures(unit, all))));
        data.extend(metric(unit, &own).map(|metric| (name.into(), metric)));
    }

    // ClusterCockpit identifies a job by its cluster, start time and numeric id, so an array's task
    // needs a number that no other job has.
    let own_id = job.id.to_numeric();
    let (cluster, id) =
        job.origin.as_ref().map_or((cluster, own_id), |origin| (&origin.cluster, origin.job));
    let mut meta = json!({
        "jobId": id, "user": job.user, "project": job.account, "cluster": cluster, "partition": job.partition,
        "subCluster": job.origin.as_ref().and_then(|origin| origin.sub_cluster.as_deref()).unwrap_or(SUB_CLUSTER),
        "numNodes": job.nodes.len(), "shared": if job.requested.exclusive { "none" } else { "multi_user" },
        "jobState": job.state, "submitTime": job.submitted_at.as_second(), "startTime": start, "duration": (end - start).max(1),
        "resources": job.nodes.iter().map(|node| json!({"hostname": node})).collect::<Vec<_>>(),
        "metaData": {"jobName": job.name, "jobScript": script.unwrap_or_default()},
        "statistics": all_figures,
    });
    for (name, value) in [
        ("arrayJobId", job.id.index().and(Some(job.id.number()))),
        ("numHwthreads", Some(job.cpus())),
        ("numAcc", Some(u64::from(job.requested.gpus) * job.nodes.len() as u64)),
        ("walltime", job.requested.time_seconds),
        ("requestedMemory", job.requested.memory_bytes.map(|bytes| bytes >> 20)),
    ] {
        if let Some(value) = value.filter(|&value| value > 0) {
            meta[name] = value.into();
        }
    }
    let is_plain = |c: char| c.is_alphanumeric() || "-_".contains(c);
    let dir = [
        cluster.replace(|c| !is_plain(c), "_"),
        (id / 1000).to_string(),
        format!("{:03}", id % 1000),
        start.to_string(),
    ];
    Some(ExportedJob { dir, meta, data: data.into() })
}

/// Collects what the exported jobs show about their clusters, keyed by directory name.
#[derive(Default)]
pub struct ClusterDescriptions(BTreeMap<String, Cluster>);

#[derive(Default)]
struct Cluster {
    name: Value,
    /// Each metric's unit and highest value.
    metrics: BTreeMap<String, (Value, f64)>,
    /// Each subcluster's nodes, and the most CPUs that a job had on one of them.
    sub_clusters: BTreeMap<String, (BTreeSet<Name>, u32)>,
}

impl ClusterDescriptions {
    pub fn add(&mut self, job: &JobView, ExportedJob { dir, meta, .. }: &ExportedJob) {
        let cluster = self.0.entry(dir[0].clone()).or_default();
        cluster.name = meta["cluster"].clone();
        for (name, figures) in meta["statistics"].as_object().into_iter().flatten() {
            let (_, peak) =
                cluster.metrics.entry(name.clone()).or_insert((figures["unit"].clone(), 0.0));
            *peak = peak.max(figures["max"].as_f64().unwrap_or(0.0));
        }
        let (nodes, cpus) = cluster
            .sub_clusters
            .entry(meta["subCluster"].as_str().unwrap_or_default().into())
            .or_default();
        nodes.extend(job.nodes.iter().cloned());
        *cpus = job.allocation.iter().map(|share| share.cpus).fold(*cpus, u32::max);
    }

    /// Each cluster's directory name and `cluster.json`.
    pub fn descriptions(self) -> impl Iterator<Item = (String, Value)> {
        self.0.into_iter().map(|(dir, Cluster { name, mut metrics, sub_clusters: parts })| {
            // ClusterCockpit rejects a cluster without metrics, and very short jobs have none.
            if metrics.is_empty() {
                metrics.extend(TRANSLATIONS.map(|(name, text, ..)| (name.into(), (unit(text), 0.0))));
            }
            let metrics = metrics.into_iter().map(|(name, (unit, peak))| json!({
                "name": name, "unit": unit, "scope": "node", "timestep": 60, "aggregation": "avg",
                "peak": peak, "normal": peak / 2.0, "caution": 0, "alert": 0,
            }));
            let parts = parts.into_iter().map(|(name, (nodes, cpus))| {
                let threads: Vec<u32> = (0..cpus.max(1)).collect();
                json!({
                    "name": name, "nodes": hosts::fold(&nodes), "processorType": "", "socketsPerNode": 1,
                    "coresPerSocket": threads.len(), "threadsPerCore": 1,
                    "flopRateScalar": {}, "flopRateSimd": {}, "memoryBandwidth": {},
                    "topology": {"node": threads, "socket": [threads], "memoryDomain": [threads]},
                })
            });
            (dir, json!({"name": name, "metricConfig": metrics.collect::<Vec<_>>(), "subClusters": parts.collect::<Vec<_>>()}))
        })
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    fn exported(id: &str) -> ExportedJob {
        let requested = json!({
            "nodes": 1, "tasks": 1, "cpus_per_task": 1, "gpus": 0, "features": [], "on": [],
            "not_on": [], "exclusive": false, "workstations": false, "prefer_nodes": [],
            "may_requeue": false, "sends_mail": false,
        });
        let at = "2027-03-01T12:00:00Z";
        let job = json!({
            "id": id, "name": "", "user": "u1", "partition": "", "account": "", "attempt": 1,
            "url": "", "nodes": ["a1"], "state": "completed", "after": [], "submitted_at": at,
            "started_at": at, "ended_at": at, "suspended_seconds": 0.0, "command": "", "folder": "",
            "usage": {}, "allocation": [], "earlier_attempts": [], "requested": requested,
        });
        write(&serde_json::from_value(job).unwrap(), Vec::new(), None, "ours").unwrap()
    }

    #[test]
    fn an_array_task_and_a_job_that_start_together_are_exported_separately() {
        let task = exported("12_3");
        let job = exported("12000003");
        assert_ne!(task.dir, job.dir);
        assert_eq!(job.meta["jobId"], 12_000_003);
        assert_eq!(task.meta["jobId"], 1_000_012_000_003_u64);
        assert_eq!(task.meta["arrayJobId"], 12);
        // An import recognises the cluster's own jobs by parsing this number.
        assert_eq!(task.meta["jobId"].to_string().parse().ok(), Some(JobId::new(12).task(3)));
    }
}
