//! Gathers every node's latest sample from the collectors, for reactions and for `/metrics`.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::readings::Readings;
use futures_util::future::join_all;
use tokio::time::timeout;

use super::QueryEngine;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::latest::{LatestQuery, LatestReply, omits_exporter_series};

/// The lists of keys that a caller has already received, by hash.
#[derive(Default)]
pub struct KeyLayouts(HashMap<u64, Arc<[SeriesKey]>>);

impl QueryEngine {
    /// Whether the cluster is so large that [`Self::readings`] leaves out node_exporter's series,
    /// unless it is asked for one node or for certain metrics.
    pub fn omits_exporter_series(&self) -> bool {
        omits_exporter_series(self.mesh.settings().nodes.len())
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
