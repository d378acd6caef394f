//! The latest sample of each node that sends to this collector, for reactions and for `/metrics`.
//!
//! Only live frames are recorded, so a backlog is never mistaken for current data. Most nodes have
//! the same series, so each key is interned, and each list of keys is sent to a peer only once.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::telemetry::sample::Row;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::History;
use crate::replication::peer_rpc::PeerCall;

const MAX_AGE: Duration = Duration::from_millis(2500);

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

/// The columns of a node's keys that a set of metrics selects, with a hash of the selected keys.
struct CachedSelection {
    keys: Keys,
    metrics: u64,
    columns: Vec<usize>,
    layout: u64,
}

/// A node's latest sample, with its arrival time and cached selection.
type NodeState = (Instant, LatestSample, Option<CachedSelection>);

#[derive(Default)]
pub(crate) struct LatestSamples {
    nodes: Mutex<HashMap<Name, NodeState>>,
    keys: Mutex<HashSet<Arc<SeriesKey>>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LatestQuery {
    /// The metrics to return. `None` means all.
    metrics: Option<BTreeSet<String>>,
    node: Option<Name>,
    known_layouts: HashSet<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct LatestReply {
    layouts: Vec<(u64, Vec<Arc<SeriesKey>>)>,
    /// Each node's name, sample age, layout hash, clock and values.
    nodes: Vec<(Name, Duration, u64, i64, Vec<f64>)>,
}

/// The lists of keys that a caller has already received, by hash.
#[derive(Default)]
pub struct KeyLayouts(HashMap<u64, Arc<[SeriesKey]>>);

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl LatestSamples {
    pub(crate) fn intern_keys(&self, keys: &mut Keys, more: Vec<SeriesKey>) {
        if more.is_empty() {
            return;
        }
        let mut shared = self.keys.lock();
        // Prune only when the set would grow.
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
                (*at, known.keys, known.clock_ms) = (Instant::now(), keys.clone(), row.clock_ms);
                row.values.clone_into(&mut known.values);
            }
            None => {
                _ = nodes.insert(node.clone(), (Instant::now(), LatestSample::new(keys, row), None))
            }
        }
    }

    pub(crate) fn answer(
        &self,
        LatestQuery { metrics, node: only, mut known_layouts }: LatestQuery,
    ) -> LatestReply {
        let mut nodes = self.nodes.lock();
        let mut answer = LatestReply::default();
        let asked = hash(&metrics);
        nodes.retain(|_, (at, ..)| at.elapsed() < MAX_AGE);
        for (node, (at, LatestSample { keys, values, clock_ms }, kept)) in
            nodes.iter_mut().filter(|(node, _)| only.as_ref().is_none_or(|only| only == *node))
        {
            let select = || {
                let is_wanted = |column: &usize| {
                    let key = &keys[*column];
                    metrics.as_ref().is_none_or(|all| all.contains(&*key.metric))
                        && !key.is_misweighted()
                };
                let columns: Vec<usize> = (0..keys.len()).filter(is_wanted).collect();
                let layout = hash(columns.iter().map(|&column| &keys[column]).collect::<Vec<_>>());
                CachedSelection { keys: keys.clone(), metrics: asked, columns, layout }
            };
            // Reactions make the same query every second, and a scrape must not evict its cached
            // selection.
            let passing = &mut None;
            let slot = if metrics.is_some() { kept } else { passing };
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

impl History {
    /// The latest readings of the nodes that report to any collector that answers within
    /// `max_wait`.
    pub async fn readings(
        &self,
        (metrics, node): (Option<BTreeSet<String>>, Option<Name>),
        KeyLayouts(layouts): &mut KeyLayouts,
        max_wait: Duration,
    ) -> HashMap<Name, Readings> {
        let call = PeerCall::Latest(LatestQuery {
            metrics,
            node,
            known_layouts: layouts.keys().copied().collect(),
        });
        let collectors: Vec<Name> =
            self.mesh.reachable().into_iter().chain([self.mesh.own_name().clone()]).collect();
        let answers = join_all(
            collectors
                .iter()
                .map(|one| timeout(max_wait, self.call_peer::<LatestReply>(one, &call))),
        )
        .await;
        let mut all = Vec::new();
        for LatestReply { layouts: more, nodes } in answers.into_iter().flatten().flatten() {
            for (layout, keys) in more {
                layouts
                    .entry(layout)
                    .or_insert_with(|| keys.into_iter().map(Arc::unwrap_or_clone).collect());
            }
            all.extend(nodes);
        }
        // A node that has just failed over appears on two collectors. Sort so that the newer sample
        // wins.
        all.sort_unstable_by_key(|(_, age, ..)| std::cmp::Reverse(*age));
        let used: HashSet<u64> = all.iter().map(|(_, _, layout, ..)| *layout).collect();
        layouts.retain(|layout, _| used.contains(layout));
        let readings = all.into_iter().filter_map(|(node, _, layout, clock_ms, values)| {
            Some((node, Readings { clock_ms, keys: layouts.get(&layout)?.clone(), values }))
        });
        readings.collect()
    }
}
