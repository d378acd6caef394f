//! Supplies the series that agents sample, from every collector's copies.

use std::collections::{BTreeSet, HashSet};
use std::ops::Range;

use anthill_formats::prometheus::figures::UP;
use anthill_formats::prometheus::write;
use anthill_promql::{Error, Labels, METRIC_NAME, Selection, Selector, Sink, Statistic};
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::{JobId, Name};
use parking_lot::Mutex;

use super::precision;
use super::samples::{BUCKET_MS, NodeRows, STALE_AFTER_MS, SeriesBuffer, WindowEnds};
use super::source::{ClusterSource, LOOKBACK_MS, up_labels};
use super::steps::StepTimes;
use crate::error::HistoryError;
use crate::parallel;
use crate::query::HISTORY_IS_OFF;
use crate::query::scatter_gather::Gathering;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::column_request::{
    ColumnRequest, DecodedBlocks, MAX_DECODED_BYTES, NodeRequest,
};
use crate::storage::copies;
use crate::storage::decoded_block::{ColumnFilter, RollupFigure};
use crate::storage::overviews::shard_of;
use crate::storage::segment::Resolution;

/// The most chunks that a selector reads, counted as one for each node and five minutes. Above
/// this, it reads overviews.
pub(crate) const MAX_CHUNKS: i64 = 100_000;
/// The same for a search for series, which takes longer over each chunk.
const MAX_CHUNKS_TO_SEARCH: i64 = 2000;
/// How much larger a batch of nodes may be than the one before.
const BATCH_GROWTH: usize = 32;

const NO_TOTALS: &str = "only rollups remain for some of this range, and they have no counters' \
    totals, so these count from the start of the range; their rates are right";

/// What to read for one selector.
struct Plan {
    nodes: Vec<Name>,
    times_ms: Range<i64>,
    filter: ColumnFilter,
    uses_overviews: bool,
    ends: Option<WindowEnds>,
}

/// Gathers decoded columns, so that a collector can answer from its cache.
struct ColumnGathering<'a> {
    request: &'a ColumnRequest,
    /// The blocks of each of the request's nodes.
    found: &'a mut [DecodedBlocks],
}

impl Gathering for ColumnGathering<'_> {
    type Answer = Vec<DecodedBlocks>;

    fn next_call(&self) -> PeerCall {
        let mut request = self.request.clone();
        for (node, blocks) in request.nodes.iter_mut().zip(&*self.found) {
            node.have = blocks.iter().map(|block| (block.id, block.frames)).collect();
        }
        PeerCall::Columns(request)
    }

    fn add(&mut self, answer: Vec<DecodedBlocks>) {
        for (blocks, more) in self.found.iter_mut().zip(answer) {
            copies::merge(blocks, more, |block| (block.id, block.frames));
        }
    }
}

fn chunk_count(nodes: &[Name], times_ms: &Range<i64>) -> i64 {
    (nodes.len() as i64).saturating_mul((times_ms.end - times_ms.start) / BUCKET_MS)
}

fn labels_of(node: &Name, key: &SeriesKey) -> Option<Labels> {
    let mut labels = Labels::from_iter(write::labels(node, key));
    labels.set(METRIC_NAME, write::name(key)?);
    Some(labels)
}

fn column_filter(selector: &Selector) -> ColumnFilter {
    let own = selector.required_values().filter(|(name, _)| write::is_stored_label(name));
    ColumnFilter {
        names: selector.required_value(METRIC_NAME).map(|name| [name.to_owned()].into()),
        labels: own.map(|(name, value)| (name.into(), value.into())).collect(),
        ..ColumnFilter::default()
    }
}

/// Whether the selector rules a node out by `instance`. That label is the node's name only in `up`
/// and in node_exporter's series.
fn rejects_instance(selector: &Selector, node: &Name) -> bool {
    let name = selector.required_value(METRIC_NAME);
    name.is_some_and(|name| name == UP.0 || write::has_target_labels(name))
        && !selector.accepts("instance", node.as_str())
}

impl ClusterSource {
    /// The nodes on which the selector could match, with those of one shard together.
    fn nodes_for(&self, selector: &Selector) -> Result<Vec<Name>, Error> {
        let job = selector.required_value("job_id").and_then(|id| id.parse::<JobId>().ok());
        let of_job = job.map(|job| self.nodes_of(job)).transpose()?;
        let settings = self.engine.queries.mesh.settings();
        let all = settings.nodes.keys().chain(&settings.former_nodes);
        let mut nodes = Vec::from_iter(
            all.filter(|node| {
                selector.accepts("node", node.as_str())
                    && !rejects_instance(selector, node)
                    && of_job.as_ref().is_none_or(|nodes| nodes.contains(node.as_str()))
            })
            .cloned(),
        );
        nodes.sort_by_cached_key(|node| (shard_of(node), node.clone()));
        nodes.dedup();
        Ok(nodes)
    }

    fn plan(&self, selection: &Selection, filter: ColumnFilter) -> Result<Plan, Error> {
        let Selection { selector, ref times_ms, step_ms, window_ms, statistic } = *selection;
        let nodes = self.nodes_for(selector)?;
        let times_ms = *times_ms.start()..times_ms.end().saturating_add(1);
        let needs_only_edges =
            matches!(statistic, Statistic::Current | Statistic::Last | Statistic::Increase);
        let has_long_steps = step_ms >= BUCKET_MS
            && times_ms.end - times_ms.start > window_ms + BUCKET_MS
            && window_ms >= BUCKET_MS;
        let has_expired = times_ms.start / 1000 < self.engine.queries.replicas.highest_watermark();
        let figure = match statistic {
            Statistic::Minimum => RollupFigure::Minimum,
            Statistic::Maximum => RollupFigure::Maximum,
            _ => RollupFigure::Mean,
        };
        // Rollups know their minimum, mean and maximum, which an overview's samples only estimate.
        let uses_overviews = needs_only_edges && (has_long_steps || has_expired)
            || chunk_count(&nodes, &times_ms) > MAX_CHUNKS;
        let margin_ms = if uses_overviews || has_expired { 2 * BUCKET_MS } else { 0 };
        let times_ms = times_ms.start.saturating_sub(margin_ms)..times_ms.end;
        let filter = ColumnFilter { figure, ..filter };
        Ok(Plan { nodes, times_ms, filter, uses_overviews, ends: WindowEnds::if_enough(selection) })
    }

    /// Adds to `found` the longer copies that the other collectors have.
    fn ask_peers(&self, request: &ColumnRequest, found: &mut [DecodedBlocks]) -> Result<(), Error> {
        let queries = &self.engine.queries;
        let peers = queries.peers();
        let mut stalled = self.stalled_peers.lock();
        let mut gathering = ColumnGathering { request, found };
        let silent =
            self.runtime.block_on(queries.ask_in_turn(&peers, &mut stalled, &mut gathering))?;
        let mut nodes = request.nodes.iter();
        if let Some(why) = nodes.find_map(|one| queries.incomplete_reason(&silent, &one.node)) {
            self.warn(why);
        }
        Ok(())
    }

    /// Calls `visit` with each node's rows, from several threads. The nodes are read in batches,
    /// each sized by the memory that the one before took.
    fn for_each_node(
        &self,
        plan: &Plan,
        visit: impl Fn(&Name, &NodeRows, &mut SeriesBuffer) -> Result<(), Error> + Sync,
    ) -> Result<(), Error> {
        if !self.engine.queries.mesh.settings().policy.history {
            self.warn(HISTORY_IS_OFF);
        }
        let Plan { nodes, times_ms, filter, uses_overviews, ends } = plan;
        let mut rest = &nodes[..];
        let mut batch_size = 1;
        while let Some(batch) =
            rest.split_off(..batch_size.min(rest.len())).filter(|it| !it.is_empty())
        {
            let nodes =
                batch.iter().map(|node| NodeRequest { node: node.clone(), have: Vec::new() });
            let request = ColumnRequest {
                nodes: nodes.collect(),
                span: times_ms.start.div_euclid(1000)..times_ms.end.div_euclid(1000) + 1,
                filter: filter.clone(),
                uses_overviews: *uses_overviews,
                is_cached: self.is_cached && !filter.are_keys_enough,
                time_left: self.time_left()?,
            };
            let mut blocks = match request.execute(&self.engine.store) {
                // The nodes so far were smaller than these, so the batch is tried again in parts.
                Err(HistoryError::TooManySamples) if batch.len() > 1 => {
                    rest = &plan.nodes[plan.nodes.len() - rest.len() - batch.len()..];
                    batch_size = batch.len().div_ceil(BATCH_GROWTH);
                    continue;
                }
                other => other?,
            };
            self.ask_peers(&request, &mut blocks)?;
            let all = Vec::from_iter(batch.iter().zip(&blocks));
            let parts = Vec::from_iter(all.chunks(all.len().div_ceil(parallel::MAX_THREADS)));
            let sizes = parallel::flat_map_slow(&parts, |part| {
                let mut buffer = SeriesBuffer::new(*ends);
                let mut bytes = 0;
                for (node, blocks) in *part {
                    visit(node, &NodeRows::new(blocks, times_ms), &mut buffer)?;
                    bytes += blocks.iter().map(|block| block.size()).sum::<usize>();
                }
                Ok::<_, Error>(vec![bytes])
            })?;
            let bytes_per_node = sizes.iter().sum::<usize>() / batch.len();
            let fitting = MAX_DECODED_BYTES / 2 / bytes_per_node.max(1);
            batch_size = fitting.clamp(1, batch.len() * BATCH_GROWTH);
        }
        Ok(())
    }

    /// Whether the node is still sending samples, so that its series must not end at its last row.
    /// That row can look old if the node's clock is slow.
    fn is_still_sending(&self, node: &Name, rows: &NodeRows) -> bool {
        rows.last_ms().is_some_and(|last_ms| self.now_ms - last_ms < LOOKBACK_MS)
            && self.engine.queries.mesh.live().heartbeat(node).is_some_and(|it| it.is_fresh())
    }

    /// The labels of a series, if the selector matches it and the caller may see it.
    fn shown_labels(
        &self,
        selector: &Selector,
        node: &Name,
        key: &SeriesKey,
    ) -> Result<Option<Labels>, Error> {
        if !key.job.map_or(Ok(true), |job| self.may_see(job))? {
            return Ok(None);
        }
        let labels = labels_of(node, key);
        // Anthill generates `up` for every node, so a sensor's series of that name would be a
        // duplicate.
        Ok(labels.filter(|labels| labels.get(METRIC_NAME) != UP.0 && selector.matches(labels)))
    }

    /// Calls `visit` with each sampled series that has a block in the period.
    pub(super) fn search_sampled(
        &self,
        selector: &Selector,
        times_ms: &Range<i64>,
        visit: &(dyn Fn(Labels, &SeriesKey) -> Result<(), Error> + Sync),
    ) -> Result<(), Error> {
        let nodes = self.nodes_for(selector)?;
        let uses_overviews = chunk_count(&nodes, times_ms) > MAX_CHUNKS_TO_SEARCH;
        let filter = ColumnFilter { are_keys_enough: true, ..column_filter(selector) };
        let times_ms =
            times_ms.start.saturating_sub(BUCKET_MS * i64::from(uses_overviews))..times_ms.end;
        let plan = Plan { nodes, times_ms, filter, uses_overviews, ends: None };
        self.for_each_node(&plan, |node, rows, _| {
            for key in rows.series().iter().map(|parts| &parts[0].1.key) {
                if let Some(labels) = self.shown_labels(selector, node, key)? {
                    visit(labels, key)?;
                }
            }
            Ok(())
        })
    }

    pub(super) fn select_sampled(&self, selection: &Selection, sink: &Sink) -> Result<(), Error> {
        let selector = selection.selector;
        let mut plan = self.plan(selection, column_filter(selector))?;
        if plan.filter.names.is_none() {
            // Finding the names first is far quicker than decoding every column.
            let names = Mutex::new(HashSet::new());
            let search = Plan {
                nodes: plan.nodes.clone(),
                times_ms: plan.times_ms.clone(),
                filter: ColumnFilter { are_keys_enough: true, ..plan.filter.clone() },
                ..plan
            };
            self.for_each_node(&search, |_, rows, _| {
                let mut found = Vec::new();
                for key in rows.series().iter().map(|parts| &parts[0].1.key) {
                    if key.job.map_or(Ok(true), |job| self.may_see(job))? {
                        found.extend(write::name(key));
                    }
                }
                names.lock().extend(found);
                Ok(())
            })?;
            let names = names.into_inner().into_iter();
            plan.filter.names =
                Some(names.filter(|it| selector.accepts(METRIC_NAME, it)).collect());
        }
        let has_jobs = plan.filter.names.iter().flatten().any(|it| it.starts_with("anthill_job_"));
        self.for_each_node(&plan, |node, rows, buffer| {
            let of_jobs = precision::of_jobs(selection, rows).filter(|_| has_jobs);
            if let Some(warning) = precision::of_rows(selection, rows).or(of_jobs) {
                self.warn(warning);
            }
            let is_open = self.is_still_sending(node, rows);
            for parts in rows.series() {
                if let Some(labels) = self.shown_labels(selector, node, &parts[0].1.key)? {
                    sink(labels, buffer.fill(rows, &parts, is_open))?;
                    if buffer.has_unanchored_totals() && selection.statistic != Statistic::Increase
                    {
                        self.warn(NO_TOTALS);
                    }
                }
            }
            Ok(())
        })
    }

    /// Supplies `up`, which is zero while a node of the cluster sends no samples.
    pub(super) fn select_up(
        &self,
        selection: &Selection,
        times: &StepTimes,
        sink: &Sink,
    ) -> Result<(), Error> {
        let no_columns = ColumnFilter { names: Some(BTreeSet::new()), ..ColumnFilter::default() };
        let mut plan = self.plan(selection, no_columns)?;
        plan.times_ms.start = plan.times_ms.start.saturating_sub(STALE_AFTER_MS);
        // Nothing is known of the time whose samples and rollups have both expired.
        let [samples_end, rollups_end] = [Resolution::Raw, Resolution::Rollup]
            .map(|resolution| self.engine.store.watermarks.get(resolution));
        let known_from_ms = samples_end.min(rollups_end).saturating_mul(1000);
        self.for_each_node(&plan, |node, rows, _| {
            if let Some(warning) = precision::of_rows(selection, rows) {
                self.warn(warning);
            }
            let mut uptime = rows.uptime();
            if let Some(last) = uptime.last_mut().filter(|_| self.is_still_sending(node, rows)) {
                last.end = i64::MAX;
            }
            let first_ms = uptime.first().map_or(i64::MAX, |first| first.start);
            let exists = match self.cluster.nodes.get(node) {
                Some(offer) => offer.joined_ms.max(known_from_ms).min(first_ms)..i64::MAX,
                None => first_ms..uptime.last().map_or(0, |last| last.end),
            };
            let changes =
                uptime.iter().flat_map(|period| [(period.start, 1.0), (period.end, -1.0)]);
            times.emit(selection.selector, up_labels(node), exists, changes.collect(), sink)
        })
    }
}
