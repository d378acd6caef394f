//! Finds the shapes by which jobs are split at the edges of periods.
//!
//! A finished job's shape comes from its summary, once, and is kept in the catalog and in memory, so
//! a report over years reads no summaries. For an attempt that has no summary, as one that runs or
//! was requeued, its counters are read from the samples at each edge.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;
use std::sync::Arc;

use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::JobRecord;
use anthill_protocol::{JobId, Name, metric};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use super::shape::{Curve, Run, Shape};
use crate::gather::{Gathered, Wanted, nodes_at_once};
use crate::papers::Topic;
use crate::query::Grid;
use crate::rates::Selection;
use crate::roll::{Line, OPEN, Part, Word};
use crate::summary::POINTS;
use crate::{History, Result, Store, imported};

/// Midnight is on a quarter of an hour in every time zone.
const QUARTER_HOUR_MS: i64 = 15 * 60 * 1000;
const JOBS_AT_ONCE: usize = 2000;
/// The first of these that an archive has shows when its job used the CPU.
const IMPORTED_CPU_METRICS: [&str; 2] = ["cpu_user", "cpu_load"];
/// The samples that are read around an edge's second, in case some are missing.
const AROUND_EDGE: Range<i64> = -3..4;
const MAX_CACHED_EDGES: usize = 50_000;

/// One attempt on one node that crosses some edges, and has no shape in memory.
pub(super) struct Crossing {
    pub(super) job: JobId,
    pub(super) node: Name,
    pub(super) part: Part,
    pub(super) edges_ms: Vec<i64>,
}

/// By job, the attempt's start, and node.
pub(crate) type SampledShapes = BTreeMap<(JobId, i64, Word), Shape>;

/// A job's counter in one sample.
struct Counter {
    job: JobId,
    is_energy: bool,
    at_ms: i64,
    total: f64,
}

type Counters = Arc<[Counter]>;

/// The counters of each node's jobs around an edge's second, since reports ask for the same edges
/// again and again.
#[derive(Default)]
pub(crate) struct EdgeCache(Mutex<HashMap<(Name, i64), Counters>>);

impl Line {
    /// Whether the part is of the attempt that the job's summary would cover.
    pub(super) fn is_last_attempt(&self, part: &Part) -> bool {
        self.state.is_finished()
            && self.parts.last().is_some_and(|last| last.start_ms == part.start_ms)
    }

    pub(super) fn has_shape_for(&self, part: &Part) -> bool {
        self.shape.get().is_some() && self.is_last_attempt(part)
    }
}

impl Store {
    /// Brings stored shapes into memory. Returns the jobs whose shapes have yet to be derived.
    fn load_shapes(&self, ids: &[JobId]) -> Result<Vec<JobRecord>> {
        let mut underived = Vec::new();
        for &id in ids {
            let lines = self.journal.roll.read()?;
            let Some(line) = lines.jobs.get(&id) else { continue };
            let start_ms = line.parts.last().map(|part| part.start_ms);
            let topic = if line.is_imported { Topic::Recording } else { Topic::Summary };
            if self.catalog.paper(id, &topic)?.is_none() {
                // An imported job never gets one later.
                if line.is_imported {
                    line.shape.get_or_init(|| None);
                }
            } else if let Some(shape) =
                self.catalog.shape(id)?.filter(|one| Some(one.start_ms) == start_ms)
            {
                line.shape.get_or_init(|| shape.unless_even());
            } else {
                underived.extend(self.job(id)?);
            }
        }
        Ok(underived)
    }
}

fn counters(gathered: &Gathered, wanted: &Wanted, seconds: Range<i64>) -> Counters {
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

impl History {
    async fn derive_shape(&self, job: &JobRecord) -> Result<Option<Shape>> {
        let Some((start, end)) = job.started_at.zip(job.ended_at) else { return Ok(None) };
        let run = Run::new(job, start.as_millisecond()..end.as_millisecond());
        if job.origin.is_none() {
            let summary = self.stored_summary(job).await?;
            return Ok(summary.map(|summary| run.shape_of_summary(job, &summary.sketch)));
        }
        let mut recording = self.recording(job.id).await?;
        let cpu = IMPORTED_CPU_METRICS.into_iter().find(|name| recording.0.contains_key(*name));
        recording.0.retain(|name, _| Some(name.as_str()) == cpu);
        let job = job.clone();
        let derive = move || {
            let Grid { seconds, interval } = imported::run_of(&recording, &job);
            let summary =
                imported::summary(&recording, &job, Grid::doubling(seconds, POINTS, interval));
            Some(run.shape_of_import(&summary.sketch))
        };
        Ok(off_thread(derive).await)
    }

    /// Gives each of these finished jobs its shape, if it has a summary or a recording.
    pub(super) async fn find_shapes(&self, ids: &[JobId]) -> Result<()> {
        for ids in ids.chunks(JOBS_AT_ONCE).map(<[JobId]>::to_vec) {
            let mut derived = Vec::new();
            for job in self.with_store(move |store| store.load_shapes(&ids)).await? {
                derived.extend(self.derive_shape(&job).await?.map(|shape| (job.id, shape)));
            }
            let keep = move |store: &Store| -> Result<()> {
                for (id, shape) in derived {
                    // On a full disk, it is derived again after the next start.
                    if store.space.admit_samples().is_ok() {
                        store.catalog.put_shape(id, &shape)?;
                    }
                    if let Some(line) = store.journal.roll.read()?.jobs.get(&id) {
                        line.shape.get_or_init(|| shape.unless_even());
                    }
                }
                Ok(())
            };
            self.with_store(keep).await?;
        }
        Ok(())
    }

    /// Finds the shapes that a report by day or by month could need, before one is asked for.
    pub(crate) async fn prepare_shapes(&self) -> Result<()> {
        let lacking = |store: &Store| -> Result<Vec<JobId>> {
            let lacks_shape = |line: &Line| {
                let crosses = |part: &Part| {
                    part.end_ms != OPEN
                        && part.start_ms / QUARTER_HOUR_MS != part.end_ms / QUARTER_HOUR_MS
                };
                line.shape.get().is_none()
                    && line.state.is_finished()
                    && line.parts.last().is_some_and(crosses)
            };
            let lines = store.journal.roll.read()?;
            Ok(lines.jobs.iter().filter(|(_, line)| lacks_shape(line)).map(|(&id, _)| id).collect())
        };
        for ids in self.with_store(lacking).await?.rchunks(JOBS_AT_ONCE) {
            let since = Instant::now();
            self.find_shapes(ids).await?;
            sleep(since.elapsed()).await;
        }
        Ok(())
    }

    async fn counters_at(
        &self,
        second: i64,
        nodes: BTreeSet<&Name>,
    ) -> Result<HashMap<Name, Counters>> {
        let cache = &self.store.journal.edge_cache.0;
        let (mut found, mut missing) = (HashMap::new(), Vec::new());
        for node in nodes {
            match cache.lock().get(&(node.clone(), second)) {
                Some(counters) => drop(found.insert(node.clone(), counters.clone())),
                None => missing.push(node.clone()),
            }
        }
        let seconds = second + AROUND_EDGE.start..second + AROUND_EDGE.end;
        let metrics = [metric::CPU_USED, metric::ESTIMATED_POWER, metric::ELAPSED];
        let wanted = Wanted::of_everyone(metrics.map(|metric| metric.name.into()).into());
        for nodes in missing.chunks(nodes_at_once(&seconds)) {
            // Taken before the read, since later samples may become safe during it.
            let is_safe = |node| {
                self.live()
                    .sighting(node)
                    .is_some_and(|seen| seen.digest.safe_before >= seconds.end)
            };
            let are_safe = Vec::from_iter(nodes.iter().map(is_safe));
            let gathered = self.gather(nodes, &wanted, &seconds).await?;
            let (wanted, seconds) = (wanted.clone(), seconds.clone());
            let read = move |one: Gathered| {
                (counters(&one, &wanted, seconds.clone()), one.node, one.caveat)
            };
            let read = off_thread(move || Vec::from_iter(gathered.into_iter().map(read))).await;
            let mut cache = cache.lock();
            if cache.len() >= MAX_CACHED_EDGES {
                cache.clear();
            }
            for ((counters, node, caveat), is_safe) in read.into_iter().zip(are_safe) {
                if is_safe && caveat.is_none() {
                    cache.insert((node.clone(), second), counters.clone());
                }
                found.insert(node, counters);
            }
        }
        Ok(found)
    }

    /// Shapes that are right at each crossing's edges, where samples are left.
    pub(super) async fn sample_shapes(&self, crossings: Vec<Crossing>) -> Result<SampledShapes> {
        let floor = self.highest_floor();
        let mut nodes_by_second = BTreeMap::<i64, BTreeSet<&Name>>::new();
        for Crossing { node, edges_ms, .. } in &crossings {
            for second in edges_ms.iter().map(|edge| edge / 1000).filter(|second| *second >= floor)
            {
                nodes_by_second.entry(second).or_default().insert(node);
            }
        }
        let mut counters = HashMap::new();
        for (second, nodes) in nodes_by_second {
            counters.insert(second, self.counters_at(second, nodes).await?);
        }
        let mut shapes = SampledShapes::new();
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
            let mut shape = Shape {
                start_ms: part.start_ms,
                held: Curve::default(),
                cpu: curve(false, part.cpu_seconds),
                energy: curve(true, part.energy_joules),
            };
            if part.suspended_ms > 0
                && let Some(record) = self.job(*job).await?
            {
                shape.held = Run::new(&record, run_ms).held();
            }
            shapes.insert((*job, part.start_ms, part.node), shape);
        }
        Ok(shapes)
    }
}
