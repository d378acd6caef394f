//! Replays stored samples through a reaction, second by second, as if they were live.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anthill_plugins::reactions::{
    ClusterSnapshot, DryRun, Fact, JobFacts, JobSnapshot, NodeSnapshot, Reaction, facts,
};
use anthill_protocol::alert::{Alert, ReplayRequest};
use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::units::format_duration;
use anthill_protocol::{JobId, Name};
use anthill_transport::blocking::run_blocking;
use jiff::Timestamp;

use super::QueryEngine;
use super::scatter_gather::NodeBlocks;
use crate::encoding::block;
use crate::storage::read_request::SeriesFilter;
use crate::storage::segment::Resolution;

const DEFAULT_SPAN_SECONDS: i64 = 24 * 3600;
const MAX_NODE_SECONDS: i64 = 10_000_000;
/// How many node-seconds of samples are in memory at once.
const SLICE_NODE_SECONDS: i64 = 200_000;
const MAX_ALERTS: usize = 10_000;

/// Decodes a node's samples within `seconds`, keyed by second.
fn unpack(gathered: &NodeBlocks, seconds: &Range<i64>) -> BTreeMap<i64, Readings> {
    let mut samples = BTreeMap::new();
    for (_, bytes) in
        gathered.blocks.iter().filter(|(extent, _)| extent.resolution == Resolution::Raw)
    {
        let Ok(columns) = block::decode(bytes, |_| true) else { continue };
        let keys: Arc<[SeriesKey]> = columns.series.iter().map(|(key, _)| key.clone()).collect();
        for (row, (second, &clock_ms)) in columns.seconds.iter().zip(&columns.clocks_ms).enumerate()
        {
            let value = |(key, values): &(SeriesKey, Vec<Option<i64>>)| {
                values.get(row).copied().flatten().map_or(f64::NAN, |stored| key.value(stored))
            };
            if seconds.contains(second) {
                samples.insert(
                    *second,
                    Readings {
                        clock_ms,
                        keys: keys.clone(),
                        values: columns.series.iter().map(value).collect(),
                    },
                );
            }
        }
    }
    samples
}

fn jobs_in(sample: &Readings) -> impl Iterator<Item = JobId> {
    sample
        .known()
        .filter(|(key, _)| key.metric == metric::ELAPSED.name)
        .filter_map(|(key, _)| key.job)
}

struct Replayer {
    dry_run: DryRun,
    nodes: Vec<Name>,
    /// Each node's latest sample so far, with its second.
    last: Vec<Option<(i64, Readings)>>,
}

impl Replayer {
    /// Evaluates the reaction for each second, and returns the number of alerts so far.
    fn run(
        &mut self,
        seconds: Range<i64>,
        mut samples: Vec<BTreeMap<i64, Readings>>,
        jobs: HashMap<JobId, JobRecord>,
    ) -> usize {
        let known: HashMap<_, _> = jobs
            .iter()
            .map(|(id, job)| (*id, (Arc::new(JobFacts::of(job)), job.suspensions())))
            .collect();
        let mut alerts = 0;
        for second in seconds {
            let at = Timestamp::from_second(second).unwrap_or_default();
            let mut nodes_by_job = BTreeMap::<JobId, Vec<usize>>::new();
            let nodes = self.nodes.iter().zip(&mut self.last).zip(&mut samples).enumerate().map(
                |(index, ((name, last), samples))| {
                    *last = samples.remove(&second).map(|sample| (second, sample)).or(last.take());
                    let silent = last.as_ref().map(|(then, _)| second - then);
                    let jobs: Vec<JobId> =
                        last.iter().flat_map(|(_, sample)| jobs_in(sample)).collect();
                    for job in jobs.iter() {
                        nodes_by_job.entry(*job).or_default().push(index);
                    }
                    let facts = facts(
                        second,
                        [
                            (Fact::SilentSeconds, silent.map(|seconds| seconds as f64)),
                            (Fact::Jobs, Some(jobs.len() as f64)),
                        ],
                    );
                    let samples = last
                        .as_ref()
                        .filter(|(then, _)| second - then <= 2)
                        .map(|(_, sample)| sample.clone());
                    NodeSnapshot { name: name.clone(), samples, facts: Some(facts), jobs }
                },
            );
            let nodes = nodes.collect();
            let jobs = nodes_by_job.into_iter().filter_map(|(id, nodes)| {
                let (facts, suspensions) =
                    known.get(&id).filter(|_| jobs[&id].ended_at.is_none_or(|end| at <= end))?;
                let is_suspended =
                    suspensions.iter().any(|(from, to)| *from <= at && to.is_none_or(|to| at < to));
                Some(JobSnapshot { facts: facts.clone(), nodes, is_suspended })
            });
            alerts = self.dry_run.step(
                &ClusterSnapshot {
                    at,
                    second,
                    nodes,
                    jobs: jobs.collect(),
                    ..ClusterSnapshot::default()
                },
                true,
            );
            if alerts > MAX_ALERTS {
                break;
            }
        }
        alerts
    }
}

impl QueryEngine {
    /// Returns the alerts that a reaction would have raised on the given nodes. Only samples that
    /// are still at full resolution can be replayed.
    pub async fn replay(
        &self,
        ReplayRequest { name, source, nodes, from, to }: ReplayRequest,
    ) -> Result<Vec<Alert>, ApiError> {
        let invalid = |why: String| Err(ApiError::Invalid(why));
        let reaction = Reaction::check(&name, &source)
            .map_err(|error| ApiError::Invalid(error.to_string()))?;
        if reaction.is_about_finished_jobs() {
            return invalid(
                "a reaction about finished jobs reads no samples, so it cannot be replayed; try it \
                 with `anthill plugin test`, or add it with --dry-run"
                    .into(),
            );
        }
        let nodes: Vec<Name> = nodes.into_iter().collect();
        let now = Timestamp::now();
        let longest = MAX_NODE_SECONDS / nodes.len().max(1) as i64;
        let to = to.unwrap_or(now).min(now).as_second();
        let from = from.map_or(to - DEFAULT_SPAN_SECONDS, Timestamp::as_second);
        if from >= to {
            return invalid("the range ends before it starts, or starts in the future".into());
        } else if to - from > longest {
            return invalid(format!(
                "a replay on these nodes may cover at most {}; name fewer nodes or a shorter \
                 range",
                format_duration(longest as f64)
            ));
        } else if from < self.replicas.highest_watermark() {
            return invalid(
                "only rollups remain for the start of that range, so start later".into(),
            );
        }
        let wanted = SeriesFilter::for_node_and_jobs(
            reaction.metrics().into_iter().chain([metric::ELAPSED.name.into()]).collect(),
        );
        let slice = (SLICE_NODE_SECONDS / nodes.len().max(1) as i64).clamp(60, 3600);
        let mut replayer =
            Replayer { dry_run: DryRun::new(&name, &source), last: vec![None; nodes.len()], nodes };
        for start in (from..to).step_by(slice as usize) {
            let seconds = start..to.min(start + slice);
            let gathered = self.gather(&replayer.nodes, &wanted, &seconds).await?;
            if let Some(reason) = gathered.iter().find_map(|node| node.incomplete.clone()) {
                return Err(ApiError::NotNow(reason));
            }
            let span = seconds.clone();
            let samples: Vec<_> =
                run_blocking(move || gathered.iter().map(|node| unpack(node, &span)).collect())
                    .await;
            let last = replayer.last.iter().flatten().map(|(_, sample)| sample);
            let ids: BTreeSet<JobId> =
                samples.iter().flat_map(BTreeMap::values).chain(last).flat_map(jobs_in).collect();
            let mut jobs = HashMap::new();
            for id in ids {
                jobs.extend(self.records.job(id).await?.map(|job| (id, job)));
            }
            let alerts;
            (alerts, replayer) =
                run_blocking(move || (replayer.run(seconds, samples, jobs), replayer)).await;
            if alerts > MAX_ALERTS {
                return invalid(format!("the reaction would have raised over {MAX_ALERTS} alerts"));
            }
        }
        Ok(replayer.dry_run.alerts())
    }
}
