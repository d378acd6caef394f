//! Finds the usage curves by which jobs are split at the edges of periods.
//!
//! A finished job's curves are derived once from its summary, and kept in the catalog and in
//! memory, so a report over years reads no summaries. For an attempt without a summary, such as one
//! that is running or was requeued, the counters are read from the samples at each edge.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anthill_protocol::job::JobRecord;
use anthill_protocol::telemetry::metric;
use anthill_protocol::{JobId, Name};
use anthill_transport::blocking::run_blocking;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::UsageReporter;
use super::curves::Run;
use crate::error::Result;
use crate::profile::imported;
use crate::profile::summary::SUMMARY_POINTS;
use crate::query::grid::Grid;
use crate::query::imported::recorded_span;
use crate::query::rates::Selection;
use crate::query::scatter_gather::{NodeBlocks, nodes_per_batch};
use crate::storage::curves::{Curve, UsageCurves};
use crate::storage::entry::BlobKind;
use crate::storage::job_index::{AttemptPart, IndexedJob, OPEN, Symbol};
use crate::storage::read_request::SeriesFilter;
use crate::storage::store::Store;

/// In every time zone, midnight falls on a quarter of an hour.
const QUARTER_HOUR_MS: i64 = 15 * 60 * 1000;
const JOBS_PER_BATCH: usize = 2000;
/// The first of these metrics that an archive has is used to tell when its job used the CPU.
const IMPORTED_CPU_METRICS: [&str; 2] = ["cpu_user", "cpu_load"];
/// The seconds around an edge whose samples are read, in case some are missing.
const AROUND_EDGE: Range<i64> = -3..4;
const MAX_CACHED_EDGES: usize = 50_000;

/// One attempt on one node that crosses at least one edge and has no curves in memory.
pub(super) struct Crossing {
    pub(super) job: JobId,
    pub(super) node: Name,
    pub(super) part: AttemptPart,
    pub(super) edges_ms: Vec<i64>,
}

/// Usage curves by job, attempt start and node.
pub(crate) type SampledCurves = BTreeMap<(JobId, i64, Symbol), UsageCurves>;

/// A job's counter in one sample.
struct Counter {
    job: JobId,
    is_energy: bool,
    at_ms: i64,
    total: f64,
}

type Counters = Arc<[Counter]>;

/// Caches the counters of each node's jobs around an edge, because reports ask for the same edges
/// repeatedly.
#[derive(Default)]
pub(crate) struct EdgeCache(Mutex<HashMap<(Name, i64), Counters>>);

impl IndexedJob {
    /// Whether the part belongs to the attempt that the job's summary would cover.
    pub(super) fn is_last_attempt(&self, part: &AttemptPart) -> bool {
        self.state.is_finished()
            && self.parts.last().is_some_and(|last| last.start_ms == part.start_ms)
    }

    pub(super) fn has_curves_for(&self, part: &AttemptPart) -> bool {
        self.usage_curves.get().is_some() && self.is_last_attempt(part)
    }
}

impl Store {
    /// Loads stored curves into memory. Returns the jobs whose curves still have to be derived.
    fn load_curves(&self, ids: &[JobId]) -> Result<Vec<JobRecord>> {
        let mut underived = Vec::new();
        for &id in ids {
            let index = self.journal.job_index.read()?;
            let Some(entry) = index.jobs.get(&id) else { continue };
            let start_ms = entry.parts.last().map(|part| part.start_ms);
            let kind = if entry.is_imported { BlobKind::Recording } else { BlobKind::Summary };
            if self.catalog.blob_location(id, &kind)?.is_none() {
                // An imported job never gains metrics later, so remember that it has no curves.
                if entry.is_imported {
                    entry.usage_curves.get_or_init(|| None);
                }
            } else if let Some(curves) =
                self.catalog.usage_curves(id)?.filter(|one| Some(one.start_ms) == start_ms)
            {
                entry.usage_curves.get_or_init(|| curves.unless_even());
            } else {
                underived.extend(self.job(id)?);
            }
        }
        Ok(underived)
    }
}

fn counters(gathered: &NodeBlocks, wanted: &SeriesFilter, seconds: Range<i64>) -> Counters {
    let mut counters = Vec::new();
    Selection { wanted: Some(wanted), job: None, seconds }.read(
        &gathered.blocks,
        |key, readings| {
            let is_total = key.labels.is_empty() && key.metric != metric::ELAPSED.name;
            let Some(job) = key.job.filter(|_| is_total) else { return };
            let is_energy = key.metric == metric::ESTIMATED_POWER.name;
            counters.extend(readings.iter().filter_map(|reading| {
                Some(Counter {
                    job,
                    is_energy,
                    at_ms: reading.second * 1000,
                    total: reading.total?,
                })
            }));
        },
    );
    counters.sort_by_key(|counter| counter.at_ms);
    counters.into()
}

impl UsageReporter {
    async fn derive_curves(&self, job: &JobRecord) -> Result<Option<UsageCurves>> {
        let Some((start, end)) = job.started_at.zip(job.ended_at) else { return Ok(None) };
        let run = Run::new(job, start.as_millisecond()..end.as_millisecond());
        if job.origin.is_none() {
            let summary = self.profiles.stored_summary(job).await?;
            return Ok(summary.map(|summary| run.curves_from_summary(job, &summary.downsampled)));
        }
        let mut recording = self.records.imported_metrics(job.id).await?;
        let cpu = IMPORTED_CPU_METRICS.into_iter().find(|name| recording.0.contains_key(*name));
        recording.0.retain(|name, _| Some(name.as_str()) == cpu);
        let job = job.clone();
        let derive = move || {
            let Grid { seconds, interval } = recorded_span(&recording, &job);
            let summary = imported::summary(
                &recording,
                &job,
                Grid::doubling(seconds, SUMMARY_POINTS, interval),
            );
            Some(run.curves_from_import(&summary.downsampled))
        };
        Ok(run_blocking(derive).await)
    }

    /// Loads or derives the curves of each of these finished jobs that has a summary or imported
    /// metrics.
    pub(super) async fn find_curves(&self, ids: &[JobId]) -> Result<()> {
        for ids in ids.chunks(JOBS_PER_BATCH).map(<[JobId]>::to_vec) {
            let mut derived = Vec::new();
            for job in self.store.blocking(move |store| store.load_curves(&ids)).await? {
                derived.extend(self.derive_curves(&job).await?.map(|curves| (job.id, curves)));
            }
            let keep = move |store: &Store| -> Result<()> {
                for (id, curves) in derived {
                    // On a full disk the curves are not saved, and are derived again after the next
                    // restart.
                    if store.disk_guard.admit_samples().is_ok() {
                        store.catalog.put_usage_curves(id, &curves)?;
                    }
                    if let Some(entry) = store.journal.job_index.read()?.jobs.get(&id) {
                        entry.usage_curves.get_or_init(|| curves.unless_even());
                    }
                }
                Ok(())
            };
            self.store.blocking(keep).await?;
        }
        Ok(())
    }

    /// Precomputes the curves that a report by day or by month could need.
    pub(crate) async fn precompute_curves(&self) -> Result<()> {
        let lacking = |store: &Store| -> Result<Vec<JobId>> {
            let lacks_curves = |entry: &IndexedJob| {
                let crosses = |part: &AttemptPart| {
                    part.end_ms != OPEN
                        && part.start_ms / QUARTER_HOUR_MS != part.end_ms / QUARTER_HOUR_MS
                };
                entry.usage_curves.get().is_none()
                    && entry.state.is_finished()
                    && entry.parts.last().is_some_and(crosses)
            };
            let index = store.journal.job_index.read()?;
            Ok(index
                .jobs
                .iter()
                .filter(|(_, entry)| lacks_curves(entry))
                .map(|(&id, _)| id)
                .collect())
        };
        for ids in self.store.blocking(lacking).await?.rchunks(JOBS_PER_BATCH) {
            let since = Instant::now();
            self.find_curves(ids).await?;
            sleep(since.elapsed()).await;
        }
        Ok(())
    }

    async fn counters_at(
        &self,
        second: i64,
        nodes: BTreeSet<&Name>,
    ) -> Result<HashMap<Name, Counters>> {
        let cache = &self.edge_cache.0;
        let mut found = HashMap::new();
        let mut missing = Vec::new();
        for node in nodes {
            match cache.lock().get(&(node.clone(), second)) {
                Some(counters) => drop(found.insert(node.clone(), counters.clone())),
                None => missing.push(node.clone()),
            }
        }
        let seconds = second + AROUND_EDGE.start..second + AROUND_EDGE.end;
        let metrics = [metric::CPU_USED, metric::ESTIMATED_POWER, metric::ELAPSED];
        let wanted =
            SeriesFilter::for_node_and_jobs(metrics.map(|metric| metric.name.into()).into());
        for nodes in missing.chunks(nodes_per_batch(&seconds)) {
            // Note which nodes' samples are safe before reading them. Samples that become safe
            // during the read may be missing from its result.
            let is_safe = |node| {
                self.mesh
                    .live()
                    .heartbeat(node)
                    .is_some_and(|seen| seen.digest.safe_before >= seconds.end)
            };
            let are_safe = Vec::from_iter(nodes.iter().map(is_safe));
            let gathered = self.queries.gather(nodes, &wanted, &seconds).await?;
            let wanted = wanted.clone();
            let seconds = seconds.clone();
            let read = move |one: NodeBlocks| {
                (counters(&one, &wanted, seconds.clone()), one.node, one.incomplete)
            };
            let read = run_blocking(move || Vec::from_iter(gathered.into_iter().map(read))).await;
            let mut cache = cache.lock();
            if cache.len() >= MAX_CACHED_EDGES {
                cache.clear();
            }
            for ((counters, node, incomplete), is_safe) in read.into_iter().zip(are_safe) {
                if is_safe && incomplete.is_none() {
                    cache.insert((node.clone(), second), counters.clone());
                }
                found.insert(node, counters);
            }
        }
        Ok(found)
    }

    /// Builds curves that are exact at each crossing's edges, wherever raw samples remain.
    pub(super) async fn curves_from_samples(
        &self,
        crossings: Vec<Crossing>,
    ) -> Result<SampledCurves> {
        let watermark = self.replicas.highest_watermark();
        let mut nodes_by_second = BTreeMap::<i64, BTreeSet<&Name>>::new();
        for Crossing { node, edges_ms, .. } in &crossings {
            for second in
                edges_ms.iter().map(|edge| edge / 1000).filter(|second| *second >= watermark)
            {
                nodes_by_second.entry(second).or_default().insert(node);
            }
        }
        let mut counters = HashMap::new();
        for (second, nodes) in nodes_by_second {
            counters.insert(second, self.counters_at(second, nodes).await?);
        }
        let mut sampled = SampledCurves::new();
        for Crossing { job, node, part, edges_ms } in &crossings {
            let run_ms = part.start_ms..part.end_ms;
            let near_edges =
                edges_ms.iter().filter_map(|edge| counters.get(&(edge / 1000))?.get(node));
            let own = near_edges.flat_map(|all| all.iter()).filter(|counter| counter.job == *job);
            let curve = |is_energy: bool, total: f64| {
                let readings = own.clone().filter(|counter| counter.is_energy == is_energy);
                let readings =
                    Vec::from_iter(readings.map(|counter| (counter.at_ms, counter.total)));
                Curve::through(&readings, &run_ms, total, 0.0)
            };
            let mut curves = UsageCurves {
                start_ms: part.start_ms,
                held: Curve::default(),
                cpu: curve(false, part.cpu_seconds),
                energy: curve(true, part.energy_joules),
            };
            if part.suspended_ms > 0
                && let Some(record) = self.records.job(*job).await?
            {
                curves.held = Run::new(&record, run_ms).held();
            }
            sampled.insert((*job, part.start_ms, part.node), curves);
        }
        Ok(sampled)
    }
}
