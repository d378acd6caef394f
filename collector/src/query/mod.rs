//! Answers metric queries with series on an evenly spaced time grid.

pub(crate) mod clock_shifts;
pub(crate) mod grid;
pub(crate) mod imported;
pub(crate) mod latest;
pub(crate) mod rates;
mod replay;
pub(crate) mod rollup;
pub(crate) mod scatter_gather;

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use anthill_protocol::Name;
use anthill_protocol::api::profile::Series;
use anthill_protocol::api::status::TOLERATED_SKEW_SECONDS;
use anthill_protocol::job::JobRecord;
use anthill_protocol::rpc::request::{ApiError, MAX_POINTS, MAX_POINTS_PER_SERIES, Query};
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};
use anthill_protocol::telemetry::rounding::rounded;
use anthill_protocol::telemetry::tally::Tally;
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::Mesh;

use crate::parallel;
use crate::records::Records;
use crate::replication::Replicas;
use crate::storage::read_request::SeriesFilter;
use clock_shifts::ClockShifts;
use grid::{Grid, job_span, query_grid, shifted, too_many_points};
use rates::{JobOnNode, Selection};
use scatter_gather::{NodeBlocks, nodes_per_batch};

pub(crate) const HISTORY_IS_OFF: &str = "sample history is switched off";

/// Roughly how many series a job has on each node, apart from those of its ranks.
const SERIES_PER_NODE: usize = 24;

/// Reads samples from all collectors.
pub struct QueryEngine {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) records: Arc<Records>,
}

impl QueryEngine {
    /// [`job_span`] by the clock of the job's first node, which timestamps its samples. A finished
    /// job's times already come from that node, but a running job's come from the collectors.
    pub(crate) fn sampled_span(&self, job: &JobRecord) -> Range<i64> {
        let run = job_span(job);
        let first = job.shares.first().filter(|_| job.ended_at.is_none());
        let heartbeat = first.and_then(|share| self.mesh.live().heartbeat(&share.node));
        let skew = heartbeat.map_or(0, |seen| seen.clock_skew_seconds());
        if skew.abs() <= TOLERATED_SKEW_SECONDS { run } else { shifted(&run, skew) }
    }

    /// Answers a query over `nodes`. In a job's query, metrics that exist only for whole nodes are
    /// labelled `scope=node`.
    pub async fn query(
        &self,
        query: &Query,
        nodes: &[Name],
        job: Option<&JobRecord>,
    ) -> Result<Vec<Series>, ApiError> {
        let mut grid = query_grid(query, job.map(|job| self.sampled_span(job)))?;
        if let Some(job) = job.filter(|job| job.origin.is_some()) {
            return imported::series(
                &self.records.imported_metrics(job.id).await?,
                job,
                query,
                nodes,
            );
        }
        let wants_all = job.filter(|_| query.metrics.is_empty());
        if query.interval_seconds.is_none() {
            if let Some(job) = wants_all {
                let series = SERIES_PER_NODE * nodes.len() + job.resources.counted_tasks() as usize;
                let points =
                    ((MAX_POINTS / 2 / series.max(1)) as u64).clamp(1, MAX_POINTS_PER_SERIES);
                grid = Grid::fitting(grid.seconds, points);
            }
            grid = grid.over_rollups(self.replicas.highest_watermark());
        }
        let mut own = Vec::new();
        let mut node_wide = Vec::new();
        for name in &query.metrics {
            let name =
                metric::built_in(&name.to_ascii_lowercase()).map_or(&**name, |known| known.name);
            if job.is_some() && metric::is_job_metric(name) {
                own.push(name);
            } else if metric::is_node_metric(name) {
                node_wide.push(name);
            } else {
                return Err(ApiError::Invalid(format!("{name} is a job metric, so specify a job")));
            }
        }
        let shifts = job.map(|job| self.clock_shifts(job)).unwrap_or_default();
        let mut series = Vec::new();
        if wants_all.is_some() || !own.is_empty() {
            series = self.series(nodes, job, &own, &grid, &shifts).await?;
        }
        if wants_all.is_some() {
            node_wide = [metric::NETWORK_RECEIVED.name, metric::NETWORK_SENT.name].into();
        }
        if !node_wide.is_empty() {
            for mut one in self.series(nodes, None, &node_wide, &grid, &shifts).await? {
                one.labels.extend(job.map(|_| ("scope".into(), "node".into())));
                series.push(one);
            }
        }
        // A metric that is not built in is known only from its samples. If there are no samples,
        // the metric is reported as unknown.
        if let [name] = &query.metrics[..]
            && series.is_empty()
            && metric::built_in(&name.to_ascii_lowercase()).is_none()
        {
            return Err(unknown_metric(name));
        }
        if query.to.is_none() {
            // The last point may not have arrived yet, or may fall after the job's end.
            for one in series.iter_mut() {
                one.points.drop_trailing_gap();
            }
        }
        tracing::debug!(
            metrics = ?query.metrics,
            nodes = nodes.len(),
            seconds = ?grid.seconds,
            series = series.len(),
            "answered a query"
        );
        Ok(series)
    }

    /// Reads the metrics' series on `grid`. A built-in metric with no samples still gets a series,
    /// of gaps.
    async fn series(
        &self,
        nodes: &[Name],
        job: Option<&JobRecord>,
        metrics: &[&str],
        grid: &Grid,
        shifts: &ClockShifts,
    ) -> Result<Vec<Series>, ApiError> {
        let mut answer = Vec::new();
        let wanted = SeriesFilter::new(job, metrics, &[]);
        for nodes in nodes.chunks(nodes_per_batch(&grid.seconds)) {
            let all = self.gather_aligned(nodes, &wanted, &grid.seconds, shifts).await?;
            let remaining = MAX_POINTS / grid.len().max(1) - answer.len();
            let wanted = wanted.clone();
            let grid = grid.clone();
            let with_job = |one: NodeBlocks| (job.map(|job| JobOnNode::of(job, &one.node)), one);
            let all = Vec::from_iter(all.into_iter().map(with_job));
            let remaining = AtomicUsize::new(remaining);
            let on_grids = move || {
                parallel::flat_map(&all, |(job, gathered)| {
                    let some = on_grid(gathered, &wanted, *job, &grid, remaining.load(Relaxed))?;
                    let fits = remaining.try_update(Relaxed, Relaxed, |remaining| {
                        remaining.checked_sub(some.len())
                    });
                    fits.map(|_| some).map_err(|_| too_many_points(MAX_POINTS as u64))
                })
            };
            answer.extend(run_blocking(on_grids).await?);
        }
        if !self.mesh.settings().policy.history {
            for one in answer.iter_mut() {
                one.incomplete = Some(HISTORY_IS_OFF.into());
            }
        }
        Ok(answer)
    }
}

/// One tally for each point of a grid, allocated a page at a time. A tally is four times the size
/// of its point, so a long range with few samples would otherwise take far more memory than its
/// answer.
struct SparseTallies {
    /// A page without readings is empty.
    pages: Vec<Vec<Tally>>,
    length: usize,
}

impl SparseTallies {
    const PAGE: usize = 1024;

    fn new(length: usize) -> Self {
        Self { pages: vec![Vec::new(); length.div_ceil(Self::PAGE)], length }
    }

    #[inline]
    fn at(&mut self, index: usize) -> &mut Tally {
        let page = &mut self.pages[index / Self::PAGE];
        if page.is_empty() {
            *page = vec![Tally::EMPTY; self.length.min(Self::PAGE)];
        }
        &mut page[index % Self::PAGE]
    }

    fn iter(&self) -> impl Iterator<Item = &Tally> {
        let tally = |index: usize| self.pages[index / Self::PAGE].get(index % Self::PAGE);
        (0..self.length).map(move |index| tally(index).unwrap_or(&Tally::EMPTY))
    }
}

/// Computes one node's series. Fails if there are more than `remaining`.
fn on_grid(
    gathered: &NodeBlocks,
    wanted: &SeriesFilter,
    job: Option<JobOnNode>,
    grid: &Grid,
    remaining: usize,
) -> Result<Vec<Series>, ApiError> {
    let mut tallies = HashMap::<SeriesKey, SparseTallies>::new();
    let selection = Selection { wanted: Some(wanted), job, seconds: grid.seconds.clone() };
    selection.read_aligned(gathered, |key, readings| {
        if tallies.len() > remaining {
            return;
        }
        let tallies = tallies.entry(key.clone()).or_insert_with(|| SparseTallies::new(grid.len()));
        for reading in readings {
            tallies.at(grid.index(reading.second)).add(reading);
        }
    });
    for metric in metric::ALL.iter().filter(|metric| wanted.names_metric(metric.name)) {
        if !tallies.keys().any(|key| key.metric == metric.name) {
            tallies.insert(metric.of_node(), SparseTallies::new(grid.len()));
        }
    }
    if tallies.len() > remaining {
        return Err(too_many_points(MAX_POINTS as u64));
    }
    let mut found: Vec<_> = tallies.into_iter().collect();
    // Sort labels by length first, so that cpu 2 comes before cpu 10.
    found.sort_by_cached_key(|(key, _)| {
        let labels = key.labels.iter().map(|(_, value)| (value.len(), value.clone()));
        (key.metric.clone(), labels.collect::<Vec<_>>())
    });
    Ok(found.into_iter().map(|(key, tallies)| series(gathered, key, &tallies, grid)).collect())
}

fn series(gathered: &NodeBlocks, key: SeriesKey, tallies: &SparseTallies, grid: &Grid) -> Series {
    let is_count = key.kind == MetricKind::Gauge && key.metric == metric::SAMPLES.name;
    let is_exact = key.is_external() || key.has_prometheus_name();
    let points = grid.points(tallies.iter().map(|tally| {
        let mean = tally.mean()?;
        Some(if is_exact { mean } else { rounded(if is_count { tally.sum } else { mean }) })
    }));
    let labels = key.labels.into_iter().map(|(name, value)| (name.into_owned(), value)).collect();
    let node = gathered.node.clone();
    let incomplete = gathered.incomplete.clone();
    Series { metric: key.metric.into_owned(), node, labels, points, unit: None, incomplete }
}

fn unknown_metric(name: &str) -> ApiError {
    let prefix = name.split(['_', '.', '-']).next().unwrap_or(name).to_ascii_lowercase();
    let names = metric::ALL.iter().map(|metric| metric.name);
    let mut similar: Vec<&str> = names.filter(|known| known.starts_with(&prefix)).collect();
    if similar.is_empty() {
        similar = vec![metric::CPU_USED.name, metric::MEMORY_USED.name, metric::IO_WRITTEN.name];
    }
    ApiError::Invalid(format!(
        "there is no metric {name:.100?} in that range; try {}",
        similar.join(", ")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tallies_keep_their_indexes_across_pages_and_take_no_memory_for_gaps() {
        let page = SparseTallies::PAGE;
        let filled = [page - 1, page, 3 * page];
        let mut tallies = SparseTallies::new(3 * page + 1);
        for &index in filled.iter() {
            tallies.at(index).weight = 1.0;
        }
        let found = tallies.iter().enumerate().filter(|(_, tally)| tally.weight > 0.0);
        assert_eq!(Vec::from_iter(found.map(|(index, _)| index)), filled);
        assert_eq!(tallies.iter().count(), 3 * page + 1);
        assert_eq!(tallies.pages[2].capacity(), 0);
    }
}
