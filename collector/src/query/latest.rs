//! Gathers every node's latest sample from the collectors, for reactions and for `/metrics`.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::api::promql::ScrapedSeries;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::readings::Readings;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::QueryEngine;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::latest::{LatestQuery, LatestReply, is_exporter_series};

/// The lists of keys that a caller has already received, by hash.
#[derive(Default)]
pub struct KeyLayouts(HashMap<u64, Arc<[SeriesKey]>>);

impl QueryEngine {
    /// The readings for a scrape of `/metrics`, and whether they leave out node_exporter's series.
    pub async fn scrape(
        &self,
        wanted: ScrapedSeries,
        max_wait: Duration,
    ) -> Result<(HashMap<Name, Readings>, bool), ApiError> {
        let mut nodes = self.readings((None, None), &mut KeyLayouts::default(), max_wait).await;
        // Each collector judges the cluster's size itself, and a node may have joined while they
        // answered. Deciding afterwards keeps a scrape from having only some nodes' series.
        let cluster_nodes = self.mesh.settings().nodes.len();
        let omits = self.replicas.store.latest.scrape_omits(wanted, cluster_nodes)?;
        for Readings { keys, values, .. } in nodes.values_mut().filter(|_| omits) {
            for (_, value) in keys.iter().zip(values).filter(|(key, _)| is_exporter_series(key)) {
                *value = f64::NAN;
            }
        }
        Ok((nodes, omits))
    }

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
                .map(|one| timeout(max_wait, self.replicas.call_peer::<LatestReply>(one, &call))),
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
