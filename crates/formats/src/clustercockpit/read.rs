//! Reads one job from an archive. Real archives omit fields that the schemas require, so almost
//! every field is optional here.

use std::collections::{BTreeMap, BTreeSet};
use std::net::IpAddr;

use anthill_protocol::Name;
use anthill_protocol::api::import::{
    ImportedJob, ImportedMetric, ImportedMetrics, ImportedSeries, MAX_IMPORTED_VALUES,
};
use anthill_protocol::api::profile::Statistics;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::record::Origin;
use anthill_protocol::job::{JobState, Usage};
use anthill_protocol::telemetry::tally::{Reading, Tally};
use jiff::Timestamp;
use serde::Deserialize;
use serde_json::Value;

use super::split_unit;

/// Metric scopes in order of preference. Those after `node` are summed or averaged for each node.
const SCOPES: [&str; 6] = ["accelerator", "node", "socket", "memoryDomain", "core", "hwthread"];

#[derive(Debug, thiserror::Error)]
pub enum ArchiveError {
    #[error("its meta.json does not describe a job: {0}")]
    Meta(serde_path_to_error::Error<serde_json::Error>),
    #[error("its metric {0} cannot be read: {1}")]
    Metric(String, serde_json::Error),
    #[error("it had not ended when it was archived")]
    Unfinished,
    #[error("{0}")]
    Invalid(String),
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Meta {
    job_id: u64,
    cluster: String,
    user: String,
    start_time: i64,
    resources: Vec<Resource>,
    duration: Option<i64>,
    stop_time: Option<i64>,
    submit_time: Option<i64>,
    sub_cluster: Option<String>,
    project: Option<String>,
    partition: Option<String>,
    job_state: Option<String>,
    shared: Option<String>,
    /// Older archives have this instead of `shared`.
    exclusive: Option<u8>,
    num_hwthreads: Option<u32>,
    num_acc: Option<u32>,
    walltime: Option<u64>,
    /// In MB.
    requested_memory: Option<u64>,
    #[serde(default)]
    meta_data: Value,
    #[serde(default)]
    statistics: Value,
    #[serde(skip)]
    has_whole_names: bool,
}

#[derive(Deserialize)]
struct Resource {
    hostname: String,
    hwthreads: Option<Vec<u32>>,
}

#[derive(Deserialize)]
struct Metric {
    #[serde(default)]
    unit: Value,
    timestep: u64,
    series: Vec<MetricSeries>,
}

#[derive(Deserialize)]
struct MetricSeries {
    hostname: String,
    #[serde(default)]
    id: Value,
    data: Vec<Option<f64>>,
}

impl Meta {
    /// Decides whether to keep full host names. They are needed for IP addresses, and for hosts
    /// that differ only in their domains.
    fn choose_host_naming(&mut self) {
        let hosts = self.resources.iter().map(|one| &*one.hostname);
        let firsts: BTreeSet<_> = hosts.clone().map(|host| host.split('.').next()).collect();
        self.has_whole_names = hosts.clone().any(|host| host.parse::<IpAddr>().is_ok())
            || firsts.len() < hosts.collect::<BTreeSet<_>>().len();
    }

    fn node(&self, host: &str) -> Result<Name, ArchiveError> {
        let separators: &[char] = if self.has_whole_names { &['_', '.', ':'] } else { &['_'] };
        hosts::machine_name(&host.replace(separators, "-"))
            .map_err(|error| ArchiveError::Invalid(error.to_string()))
    }
}

/// Reads a unit, which older archives store as a single string.
fn unit(unit: &Value) -> Option<String> {
    let prefixed =
        || Some(format!("{}{}", unit["prefix"].as_str().unwrap_or(""), unit["base"].as_str()?));
    unit.as_str().map(Into::into).or_else(prefixed)
}

fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().into_iter().flatten().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

fn merged(values: impl Iterator<Item = f64>, is_sum: bool) -> Option<f64> {
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), value| (count + 1.0, sum + value));
    (count > 0.0).then(|| if is_sum { sum } else { sum / count })
}

fn series(
    meta: &Meta,
    scope: &str,
    all: Vec<MetricSeries>,
    is_sum: bool,
) -> Result<Vec<ImportedSeries>, ArchiveError> {
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    for (place, MetricSeries { hostname, id, data }) in all.into_iter().enumerate() {
        let gpu = (scope == SCOPES[0]).then(|| {
            id.as_str().map_or(id.as_u64().unwrap_or(place as u64).to_string(), Into::into)
        });
        groups.entry((meta.node(&hostname)?, gpu)).or_default().push(data);
    }
    let series = groups.into_iter().map(|((node, gpu), parts)| {
        let at = |point| merged(parts.iter().filter_map(|part| *part.get(point)?), is_sum);
        ImportedSeries {
            node,
            gpu,
            values: (0..parts.iter().map(Vec::len).max().unwrap_or(0)).map(at).collect(),
        }
    });
    Ok(series.collect())
}

/// Converts a job's metrics. Statistics are recomputed wherever there is data, because an archive's
/// own can be wrong.
fn recording(meta: &Meta, data: &Value, cluster: &Value) -> Result<ImportedMetrics, ArchiveError> {
    let mut metrics = BTreeMap::new();
    for (name, stated) in meta.statistics.as_object().into_iter().flatten() {
        // The schema requires some statistics even from a site that does not measure them, so skip
        // those that are zero.
        if let Some(statistics) = Statistics::deserialize(stated).ok().filter(|all| all.max != 0.0)
        {
            let unit = unit(&stated["unit"]).unwrap_or_default();
            metrics.insert(
                name.clone(),
                ImportedMetric { unit, statistics, interval_seconds: 1, series: Vec::new() },
            );
        }
    }
    for (name, scopes) in data.as_object().into_iter().flatten() {
        let Some((scope, found)) =
            SCOPES.into_iter().find_map(|scope| Some((scope, scopes.get(scope)?)))
        else {
            continue;
        };
        let metric = Metric::deserialize(found)
            .map_err(|error| ArchiveError::Metric(name.clone(), error))?;
        let config = named(&cluster["metricConfig"], name);
        let units = [&meta.statistics[name]["unit"], &config["unit"], &metric.unit];
        let unit = units.into_iter().find_map(unit).unwrap_or_default();
        let adds_up = ["B", "F", "B/s", "F/s", "W", "J"].contains(&split_unit(&unit).1);
        let series = series(
            meta,
            scope,
            metric.series,
            config["aggregation"].as_str().map_or(adds_up, |how| how == "sum"),
        )?;
        let mut tally = Tally::EMPTY;
        let values = series.iter().flat_map(|one| one.values.iter().flatten());
        for &value in values {
            tally.add(&Reading::single(0, (value, 1.0), 0.0));
        }
        let interval_seconds = metric.timestep.clamp(1, 24 * 3600);
        metrics.extend(tally.statistics().map(|statistics| {
            (name.clone(), ImportedMetric { unit, statistics, interval_seconds, series })
        }));
    }
    while metrics
        .values()
        .flat_map(|metric| &metric.series)
        .map(|one| one.values.len().saturating_sub(1))
        .sum::<usize>()
        > MAX_IMPORTED_VALUES
    {
        for metric in metrics.values_mut() {
            metric.interval_seconds *= 2;
            for ImportedSeries { values, .. } in &mut metric.series {
                *values = values
                    .chunks(2)
                    .map(|pair| merged(pair.iter().flatten().copied(), false))
                    .collect();
            }
        }
    }
    Ok(ImportedMetrics(metrics))
}

fn state(text: &str) -> Result<JobState, ArchiveError> {
    Ok(match &*text.to_ascii_lowercase() {
        "completed" => JobState::Completed,
        "cancelled" | "stopped" => JobState::Cancelled,
        "timeout" | "deadline" => JobState::Timeout,
        "out_of_memory" => JobState::OutOfMemory,
        "node_fail" | "boot_fail" => JobState::NodeFail,
        "preempted" => JobState::Preempted,
        "failed" => JobState::Failed,
        "pending" | "running" | "suspended" => return Err(ArchiveError::Unfinished),
        other => {
            return Err(ArchiveError::Invalid(format!(
                "its jobState {other:.40?} is not a known state"
            )));
        }
    })
}

/// Converts one job from its `meta.json`, `data.json` and `cluster.json`. `data` and `cluster` may
/// be null.
pub fn read(meta: &Value, data: &Value, cluster: &Value) -> Result<ImportedJob, ArchiveError> {
    let mut meta: Meta = serde_path_to_error::deserialize(meta).map_err(ArchiveError::Meta)?;
    meta.choose_host_naming();
    let invalid = |why: &str| ArchiveError::Invalid(why.into());
    let state = state(meta.job_state.as_deref().unwrap_or("completed"))?;
    let end =
        meta.duration.map(|seconds| meta.start_time.saturating_add(seconds)).or(meta.stop_time);
    let end =
        end.filter(|&end| end >= meta.start_time).ok_or_else(|| invalid("it has no duration"))?;
    let [started_at, ended_at] = [meta.start_time, end].map(|second| {
        Timestamp::from_second(second).map_err(|_| invalid("its times are not Unix seconds"))
    });
    let count = Some(meta.resources.len() as u32)
        .filter(|&count| count > 0)
        .ok_or_else(|| invalid("it names no nodes"))?;
    let is_exclusive =
        meta.shared.as_ref().map_or(meta.exclusive == Some(1), |shared| shared == "none");

    let part = named(&cluster["subClusters"], meta.sub_cluster.as_deref().unwrap_or_default());
    let its_nodes =
        part["nodes"].as_str().and_then(|list| hosts::parse(list).ok()).unwrap_or_default();
    let whole = part["topology"]["node"]
        .as_array()
        .filter(|_| is_exclusive)
        .map(|threads| threads.len() as u32);
    let nodes = meta.resources.iter().map(|Resource { hostname, hwthreads }| {
        let name = meta.node(hostname)?;
        let listed = hwthreads.as_ref().map(|list| list.len() as u32);
        let guesses = [
            listed,
            meta.num_hwthreads.map(|all| all / count),
            whole.filter(|_| its_nodes.contains(&name)),
        ];
        Ok((name, guesses.into_iter().flatten().find(|&cpus| cpus > 0).unwrap_or(0)))
    });
    let nodes: Vec<(Name, u32)> = nodes.collect::<Result<_, _>>()?;

    let recording = recording(&meta, data, cluster)?;
    let seconds = (end - meta.start_time) as u64;
    let cpus: f64 = nodes.iter().map(|(_, cpus)| f64::from(*cpus)).sum();
    let usage = Usage {
        cpu_seconds: recording
            .0
            .get("cpu_user")
            .filter(|_| cpus > 0.0)
            .map(|percent| percent.statistics.avg / 100.0 * cpus * seconds as f64),
        memory_peak_bytes: recording.0.get("mem_used").map(|memory| {
            (memory.statistics.max * split_unit(&memory.unit).0.map_or(1.0, |(_, factor)| factor))
                as u64
        }),
        ..Usage::default()
    };
    let text = |name: &str| {
        meta.meta_data[name].as_str().map(str::to_owned).filter(|text| !text.is_empty())
    };
    Ok(ImportedJob {
        exit_code: None,
        suspended_seconds: 0,
        name: text("jobName").unwrap_or_else(|| format!("{} {}", meta.cluster, meta.job_id)),
        script: text("jobScript"),
        origin: Origin { cluster: meta.cluster, sub_cluster: meta.sub_cluster, job: meta.job_id },
        user: meta.user,
        account: meta.project.unwrap_or_default(),
        partition: meta.partition.unwrap_or_default(),
        state,
        submitted_at: meta
            .submit_time
            .filter(|at| (1..=meta.start_time).contains(at))
            .and_then(|at| Timestamp::from_second(at).ok()),
        started_at: started_at?,
        ended_at: ended_at?,
        nodes,
        is_exclusive,
        gpus: meta.num_acc.unwrap_or(0) / count,
        memory_bytes: meta
            .requested_memory
            .filter(|&mb| mb > 0)
            .map(|mb| mb.saturating_mul(1 << 20)),
        // A `walltime` that the job ran far past cannot have been its real limit.
        time_seconds: meta.walltime.filter(|&limit| limit > seconds / 2),
        usage,
        recording,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fuzzed_jobs_are_read_or_refused() {
        let seed = r#"[{"jobId": 1, "cluster": "old", "user": "u1", "startTime": 1700000000, "duration": 180, "walltime": 600,
            "jobState": "completed", "requestedMemory": 100, "numHwthreads": 4, "numAcc": 2, "resources": [{"hostname": "a1"}]},
            {"mem_used": {"node": {"timestep": 60, "unit": {"base": "B", "prefix": "G"}, "series": [{"hostname": "a1", "data": [1, 2, null]}]}},
            "cpu_user": {"core": {"timestep": 60, "series": [{"hostname": "a1", "id": "0", "data": [90, 95, 3]}]}}}]"#;
        anthill_fuzz::fuzz(&[seed], |bytes| {
            serde_json::from_slice(bytes)
                .is_ok_and(|[meta, data]: [Value; 2]| read(&meta, &data, &Value::Null).is_ok())
        });
    }

    #[test]
    fn oversized_metrics_are_downsampled_and_keep_their_statistics() {
        let meta = serde_json::json!({"jobId": 1, "cluster": "old", "user": "u1",
            "startTime": 1_700_000_000, "duration": 1_500_002, "jobState": "completed",
            "resources": [{"hostname": "a1"}]});
        let mut data = serde_json::json!({"load": {"node": {"timestep": 1,
            "series": [{"hostname": "a1"}]}}});
        for (steps, interval, first) in
            [(MAX_IMPORTED_VALUES, 1, 9.0), (MAX_IMPORTED_VALUES + 1, 2, 5.0)]
        {
            let mut values = vec![Value::from(1); steps + 1];
            values[0] = 9.into();
            data["load"]["node"]["series"][0]["data"] = Value::Array(values);
            let load = &read(&meta, &data, &Value::Null).unwrap().recording.0["load"];
            assert_eq!((load.interval_seconds, load.series[0].values[0]), (interval, Some(first)));
            assert_eq!(load.statistics.max, 9.0);
        }
    }
}
