//! The newest sample of each node that sends to us, for reactions and for `/metrics`.
//!
//! Only a live frame comes here, so a backlog is never taken for the present. Nodes mostly have the
//! same series, so each key is held once, and each list of keys crosses a link once.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::metric::SeriesKey;
use anthill_protocol::readings::Readings;
use anthill_protocol::sample::Row;
use futures_util::future::join_all;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout};

use crate::History;
use crate::calls::Call;

const FRESH_FOR: Duration = Duration::from_millis(2500);

/// Those of a chunk so far.
pub(crate) type Keys = Arc<Vec<Arc<SeriesKey>>>;

#[derive(Clone)]
pub(crate) struct Newest {
    pub(crate) keys: Keys,
    pub(crate) values: Vec<Option<i64>>,
    pub(crate) clock_ms: i64,
}

impl Newest {
    pub(crate) fn of(keys: &Keys, row: &Row) -> Self {
        Self { keys: keys.clone(), values: row.values.into(), clock_ms: row.clock_ms }
    }
}

/// Which of a node's keys some metrics select, with a hash of those keys.
struct Selection {
    keys: Keys,
    metrics: u64,
    columns: Vec<usize>,
    layout: u64,
}

/// With when it came.
type Entry = (Instant, Newest, Option<Selection>);

#[derive(Default)]
pub(crate) struct Latest {
    nodes: Mutex<HashMap<Name, Entry>>,
    keys: Mutex<HashSet<Arc<SeriesKey>>>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Question {
    /// None means all.
    metrics: Option<BTreeSet<String>>,
    node: Option<Name>,
    known_layouts: HashSet<u64>,
}

#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Answer {
    layouts: Vec<(u64, Vec<Arc<SeriesKey>>)>,
    /// Each with its age, its layout, its clock and its values.
    nodes: Vec<(Name, Duration, u64, i64, Vec<f64>)>,
}

/// The lists of keys that an asker has been sent.
#[derive(Default)]
pub struct Layouts(HashMap<u64, Arc<[SeriesKey]>>);

fn hash(value: impl Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(value)
}

impl Latest {
    pub(crate) fn extend(&self, keys: &mut Keys, more: Vec<SeriesKey>) {
        if more.is_empty() {
            return;
        }
        let mut shared = self.keys.lock();
        // Only before it would grow.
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

    pub(crate) fn note(&self, node: &Name, keys: &Keys, row: &Row) {
        let mut nodes = self.nodes.lock();
        match nodes.get_mut(node) {
            Some((at, known, _)) => {
                (*at, known.keys, known.clock_ms) = (Instant::now(), keys.clone(), row.clock_ms);
                row.values.clone_into(&mut known.values);
            }
            None => _ = nodes.insert(node.clone(), (Instant::now(), Newest::of(keys, row), None)),
        }
    }

    pub(crate) fn answer(
        &self,
        Question { metrics, node: only, mut known_layouts }: Question,
    ) -> Answer {
        let (mut nodes, mut answer, asked) = (self.nodes.lock(), Answer::default(), hash(&metrics));
        nodes.retain(|_, (at, ..)| at.elapsed() < FRESH_FOR);
        for (node, (at, Newest { keys, values, clock_ms }, kept)) in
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
                Selection { keys: keys.clone(), metrics: asked, columns, layout }
            };
            // Reactions ask the same every second, and a scrape must not displace that.
            let passing = &mut None;
            let slot = if metrics.is_some() { kept } else { passing };
            slot.take_if(|known| known.metrics != asked || !Arc::ptr_eq(&known.keys, keys));
            let Selection { columns, layout, .. } = slot.get_or_insert_with(select);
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
    /// Of the nodes that are reporting to any collector which answers in time.
    pub async fn readings(
        &self,
        (metrics, node): (Option<BTreeSet<String>>, Option<Name>),
        Layouts(layouts): &mut Layouts,
        patience: Duration,
    ) -> HashMap<Name, Readings> {
        let call = Call::Latest(Question {
            metrics,
            node,
            known_layouts: layouts.keys().copied().collect(),
        });
        let collectors: Vec<Name> =
            self.mesh.reachable().into_iter().chain([self.mesh.us().clone()]).collect();
        let answers = join_all(
            collectors.iter().map(|one| timeout(patience, self.ask::<Answer>(one, &call))),
        )
        .await;
        let mut all = Vec::new();
        for Answer { layouts: more, nodes } in answers.into_iter().flatten().flatten() {
            for (layout, keys) in more {
                layouts
                    .entry(layout)
                    .or_insert_with(|| keys.into_iter().map(Arc::unwrap_or_clone).collect());
            }
            all.extend(nodes);
        }
        // A node that has just moved is with two.
        all.sort_unstable_by_key(|(_, age, ..)| std::cmp::Reverse(*age));
        let used: HashSet<u64> = all.iter().map(|(_, _, layout, ..)| *layout).collect();
        layouts.retain(|layout, _| used.contains(layout));
        let readings = all.into_iter().filter_map(|(node, _, layout, clock_ms, values)| {
            Some((node, Readings { clock_ms, keys: layouts.get(&layout)?.clone(), values }))
        });
        readings.collect()
    }
}
