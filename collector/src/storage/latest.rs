//! The latest sample of each node that sends to this collector, for reactions and for `/metrics`.
//!
//! Only live frames are recorded, so a backlog is never mistaken for current data. Most nodes have
//! the same series, so each key is interned, and each list of keys is sent to a peer only once.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::api::promql::ScrapedSeries;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::sample::Row;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

const MAX_AGE: Duration = Duration::from_millis(2500);
const MAX_NODES_WITH_EXPORTER_SERIES: usize = 200;
/// How long a collector warns of a scrape that lost series. Scrapes are at most five minutes apart.
const SCRAPE_WARNING_TIME: Duration = Duration::from_secs(600);

/// Whether a query for every metric of every node is answered without node_exporter's series.
///
/// Each node has thousands of them, and some of their labels are its own, so no two nodes share a
/// list of keys. One scrape of a large cluster would take gigabytes, and time out.
fn omits_exporter_series(cluster_nodes: usize) -> bool {
    cluster_nodes > MAX_NODES_WITH_EXPORTER_SERIES
}

/// Whether the agent itself gives this series under node_exporter's name.
pub(crate) fn is_exporter_series(key: &SeriesKey) -> bool {
    key.has_prometheus_name() && !key.is_external()
}

/// The series keys that a chunk has introduced so far.
pub(crate) type Keys = Arc<Vec<Arc<SeriesKey>>>;

#[derive(Clone)]
pub(crate) struct LatestSample {
    pub(crate) keys: Keys,
    pub(crate) values: Vec<Option<i64>>,
    pub(crate) clock_ms: i64,
}

impl LatestSample {
    pub(crate) fn new(keys: &Keys, row: &Row) -> Self {
        Self { keys: keys.clone(), values: row.values.into(), clock_ms: row.clock_ms }
    }
}

/// Remembers which of a node's series belong to the metrics that a query asked for.
struct CachedSelection {
    keys: Keys,
    /// A hash of the metrics that the query asked for.
    metrics: u64,
    /// The positions of the selected series in `keys`.
    columns: Vec<usize>,
    /// A hash of the selected keys. A peer that knows this hash is not sent the keys again.
    layout: u64,
}

/// A node's latest sample, with its arrival time and cached selection.
type NodeState = (Instant, LatestSample, Option<CachedSelection>);

#[derive(Default)]
pub(crate) struct LatestSamples {
    nodes: Mutex<HashMap<Name, NodeState>>,
    keys: Mutex<HashSet<Arc<SeriesKey>>>,
    /// When a scrape last went without node_exporter's series, although it had not asked for that.
    scrape_cut_at: Mutex<Option<Instant>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LatestQuery {
    /// The metrics to return. `None` means all.
    pub(crate) metrics: Option<BTreeSet<String>>,
    pub(crate) node: Option<Name>,
    pub(crate) known_layouts: HashSet<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LatestReply {
    pub(crate) layouts: Vec<(u64, Vec<Arc<SeriesKey>>)>,
    /// Each node's name, sample age, layout hash, clock and values.
    pub(crate) nodes: Vec<(Name, Duration, u64, i64, Vec<f64>)>,
}

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl LatestSamples {
    pub(crate) fn intern_keys(&self, keys: &mut Keys, more: Vec<SeriesKey>) {
        if more.is_empty() {
            return;
        }
        let mut shared = self.keys.lock();
        // Unused keys are dropped only when the set would otherwise have to allocate more memory.
        if shared.len() + more.len() > shared.capacity() {
            shared.retain(|key| Arc::strong_count(key) > 1);
            let room = shared.len();
            shared.reserve(room);
        }
        Arc::make_mut(keys).extend(more.into_iter().map(|key| {
            shared.get(&key).cloned().unwrap_or_else(|| {
                let key = Arc::new(key);
                shared.insert(key.clone());
                key
            })
        }));
    }

    pub(crate) fn record(&self, node: &Name, keys: &Keys, row: &Row) {
        let mut nodes = self.nodes.lock();
        match nodes.get_mut(node) {
            Some((at, known, _)) => {
                *at = Instant::now();
                known.keys = keys.clone();
                known.clock_ms = row.clock_ms;
                row.values.clone_into(&mut known.values);
            }
            None => {
                _ = nodes.insert(node.clone(), (Instant::now(), LatestSample::new(keys, row), None))
            }
        }
    }

    /// Whether a scrape leaves out node_exporter's series. A rule that reads a missing series never
    /// fires, so a scraper that loses them must either fail or be reported.
    pub(crate) fn scrape_omits(
        &self,
        wanted: ScrapedSeries,
        cluster_nodes: usize,
    ) -> Result<bool, ApiError> {
        match wanted {
            ScrapedSeries::Anthill => Ok(true),
            _ if !omits_exporter_series(cluster_nodes) => Ok(false),
            ScrapedSeries::All => Err(ApiError::Invalid(format!(
                "a scrape can have node_exporter's series for at most \
                 {MAX_NODES_WITH_EXPORTER_SERIES} nodes, and the cluster has {cluster_nodes}; get \
                 them by remote write or PromQL, and scrape /metrics?series=anthill"
            ))),
            ScrapedSeries::Automatic => {
                *self.scrape_cut_at.lock() = Some(Instant::now());
                Ok(true)
            }
        }
    }

    /// The warning, in words that follow the collector's name, if a scraper is losing series.
    pub(crate) fn scrape_warning(&self) -> Option<String> {
        self.scrape_cut_at.lock().filter(|at| at.elapsed() <= SCRAPE_WARNING_TIME).map(|_| {
            format!(
                "leaves node_exporter's series out of /metrics, because the cluster has over \
                 {MAX_NODES_WITH_EXPORTER_SERIES} nodes; get them by remote write or PromQL, and \
                 scrape /metrics?series=anthill"
            )
        })
    }

    pub(crate) fn answer(
        &self,
        LatestQuery { metrics, node: only, mut known_layouts }: LatestQuery,
        cluster_nodes: usize,
    ) -> LatestReply {
        let omits = metrics.is_none() && only.is_none() && omits_exporter_series(cluster_nodes);
        let mut nodes = self.nodes.lock();
        let mut answer = LatestReply::default();
        let asked = hash(&metrics);
        nodes.retain(|_, (at, ..)| at.elapsed() < MAX_AGE);
        for (node, (at, LatestSample { keys, values, clock_ms }, cached)) in
            nodes.iter_mut().filter(|(node, _)| only.as_ref().is_none_or(|only| only == *node))
        {
            let select = || {
                let is_wanted = |column: &usize| {
                    let key = &keys[*column];
                    let is_omitted = omits && is_exporter_series(key);
                    metrics.as_ref().is_none_or(|all| all.contains(&*key.metric))
                        && !is_omitted
                        && !key.is_misweighted()
                };
                let columns: Vec<usize> = (0..keys.len()).filter(is_wanted).collect();
                let layout = hash(columns.iter().map(|&column| &keys[column]).collect::<Vec<_>>());
                CachedSelection { keys: keys.clone(), metrics: asked, columns, layout }
            };
            // Cache only the selection that reactions make every second, so that a Prometheus
            // scrape does not evict it.
            let uncached = &mut None;
            let slot = if metrics.is_some() { cached } else { uncached };
            slot.take_if(|known| known.metrics != asked || !Arc::ptr_eq(&known.keys, keys));
            let CachedSelection { columns, layout, .. } = slot.get_or_insert_with(select);
            if known_layouts.insert(*layout) {
                answer
                    .layouts
                    .push((*layout, columns.iter().map(|&column| keys[column].clone()).collect()));
            }
            let value = |&column: &usize| {
                values[column].map_or(f64::NAN, |stored| keys[column].value(stored))
            };
            answer.nodes.push((
                node.clone(),
                at.elapsed(),
                *layout,
                *clock_ms,
                columns.iter().map(value).collect(),
            ));
        }
        answer
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::telemetry::metric::MEMORY_USED;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_scrape_of_over_200_nodes_leaves_out_only_the_agents_exporter_series() {
        let node: Name = "node-1".parse().unwrap();
        let exported = SeriesKey { metric: "node_load1".into(), ..MEMORY_USED.of_node() };
        let added = SeriesKey::external("node_added", Vec::new());
        let keys = Arc::new([MEMORY_USED.of_node(), exported, added].map(Arc::new).to_vec());
        let row = Row { clock_ms: 0, new_series: Vec::new(), values: &[Some(0); 3] };
        let latest = LatestSamples::default();
        latest.record(&node, &keys, &row);
        let names = |metric: Option<&str>, node, cluster_nodes| {
            let metrics = metric.map(|name| BTreeSet::from([name.to_owned()]));
            let query = LatestQuery { metrics, node, known_layouts: HashSet::new() };
            let (_, keys) = latest.answer(query, cluster_nodes).layouts.remove(0);
            Vec::from_iter(keys.iter().map(|key| key.metric.to_string()))
        };

        let all = ["memory_used_bytes", "node_load1", "node_added"];
        assert_eq!(names(None, None, 200), all);
        assert_eq!(names(None, None, 201), ["memory_used_bytes", "node_added"]);
        assert_eq!(names(None, Some(node), 201), all);
        assert_eq!(names(Some("node_load1"), None, 201), ["node_load1"]);
    }

    #[tokio::test(start_paused = true)]
    async fn a_scraper_that_loses_series_fails_or_is_reported_for_ten_minutes() {
        let latest = LatestSamples::default();
        let omits = |wanted| [200, 201].map(|nodes| latest.scrape_omits(wanted, nodes).ok());
        assert_eq!(omits(ScrapedSeries::All), [Some(false), None]);
        assert_eq!(omits(ScrapedSeries::Anthill), [Some(true), Some(true)]);
        assert_eq!(latest.scrape_omits(ScrapedSeries::Automatic, 200).ok(), Some(false));
        assert_eq!(latest.scrape_warning(), None);

        assert_eq!(latest.scrape_omits(ScrapedSeries::Automatic, 201).ok(), Some(true));
        tokio::time::advance(SCRAPE_WARNING_TIME).await;
        assert!(latest.scrape_warning().is_some());
        tokio::time::advance(Duration::from_secs(1)).await;
        assert_eq!(latest.scrape_warning(), None);
    }
}
