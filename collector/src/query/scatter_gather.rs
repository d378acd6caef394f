//! Collects the longest copy of each chunk from all reachable collectors.
//!
//! Collectors that are not replicas are asked too, because a sample stays wherever it first became
//! safe. Each is told what has been found so far, and sends only longer copies, reduced to the
//! wanted series.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::telemetry::sample::MAX_STEP_SECONDS;
use anthill_transport::mesh::CallError;
use serde::de::DeserializeOwned;

use super::QueryEngine;
use super::rollup::bucket_of;
use crate::error::Result;
use crate::replication::peer_rpc::PeerCall;
use crate::storage::read_request::{ReadRequest, SeriesFilter};
use crate::storage::rollup_columns::BUCKET_SECONDS;
use crate::storage::segment::Block;

/// How long a query waits for a collector that is reachable but whose disk has stalled.
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// The span that must be read to compute readings for `seconds`. It includes the previous sample,
/// and whole buckets for comparison with their rollups.
pub(crate) fn read_span(seconds: &Range<i64>) -> Range<i64> {
    bucket_of(seconds.start) - MAX_STEP_SECONDS..bucket_of(seconds.end - 1) + BUCKET_SECONDS
}

/// How many nodes to read at a time: enough to save round trips, and few enough to limit memory.
pub(crate) fn nodes_per_batch(seconds: &Range<i64>) -> usize {
    (64 * 3600 / seconds.end.abs_diff(seconds.start).max(3600)).max(1) as usize
}

pub(crate) struct NodeBlocks {
    pub(crate) node: Name,
    pub(crate) blocks: Vec<Block>,
    /// How many seconds the blocks' times are ahead of the reader's clock.
    pub(crate) clock_shift: i64,
    /// The node's clock steps. A sample from before a clock step must also be moved by that step.
    pub(crate) clock_steps: Vec<ClockStep>,
    pub(crate) all_collectors_answered: bool,
    /// If present, why samples that were safe may be missing.
    pub(crate) incomplete: Option<String>,
}

impl NodeBlocks {
    /// Adds the same node's blocks of another period, and keeps the longer copy of each chunk.
    pub(super) fn add(&mut self, other: Self) {
        self.blocks.extend(other.blocks);
        self.blocks.sort_by_cached_key(|(extent, _)| (extent.key(), Reverse(extent.frames)));
        self.blocks.dedup_by_key(|(extent, _)| extent.key());
        self.all_collectors_answered &= other.all_collectors_answered;
        self.incomplete = self.incomplete.take().or(other.incomplete);
    }
}

impl QueryEngine {
    /// Explains why some of the node's samples may exist only on the `silent` collectors, or
    /// returns `None` if they cannot.
    ///
    /// Safe samples have two copies, so one silent collector normally hides nothing. It can hide
    /// samples if the other replicas joined after it or lost their copies, and repair has not yet
    /// refilled them from it.
    pub fn incomplete_reason(&self, silent: &[&Name], node: &Name) -> Option<String> {
        let why = match silent {
            [] => return None,
            [one] => {
                let settings = self.mesh.settings();
                let reports = self.mesh.reports();
                let enrolment =
                    |name: &Name| settings.collectors.get(name).map(|one| one.enrolment);
                let has_all = |replica: &Name| {
                    let has_compared = reports
                        .get(replica)
                        .is_some_and(|report| report.compared_with.contains(*one));
                    has_compared || enrolment(replica) < enrolment(one)
                };
                if settings
                    .replicas(node)
                    .into_iter()
                    .any(|replica| replica != *one && has_all(replica))
                {
                    return None;
                }
                format!(
                    "{one} does not answer, and the other collectors have not copied its \
                     samples yet"
                )
            }
            several => format!(
                "{} do not answer",
                several.iter().map(|name| name.as_str()).collect::<Vec<_>>().join(" and ")
            ),
        };
        Some(format!("samples may be missing, because {why}"))
    }

    /// Calls a collector for samples, and gives up if its disk has stalled.
    pub(crate) async fn read_from<T: DeserializeOwned>(
        &self,
        collector: &Name,
        call: &PeerCall,
    ) -> Result<T> {
        let answer = tokio::time::timeout(READ_TIMEOUT, self.replicas.call_peer(collector, call));
        answer.await.unwrap_or(Err(CallError::Silent(collector.clone()).into()))
    }

    pub(crate) async fn gather(
        &self,
        nodes: &[Name],
        wanted: &SeriesFilter,
        seconds: &Range<i64>,
    ) -> Result<Vec<NodeBlocks>> {
        let settings = self.mesh.settings();
        let us = self.mesh.own_name();
        let peers = settings.collectors.keys().filter(|name| *name != us);
        let mut best = BTreeMap::<_, Block>::new();
        let mut silent = Vec::new();
        // Rollups are made an hour at a time, just before their samples expire.
        let has_rollups =
            seconds.start < self.replicas.highest_watermark().saturating_add(3 * 3600);
        let span = if has_rollups {
            read_span(seconds)
        } else {
            seconds.start - MAX_STEP_SECONDS..seconds.end
        };
        for collector in [us].into_iter().chain(peers) {
            let have = best.values().map(|(extent, _)| (extent.key(), extent.frames)).collect();
            let nodes = nodes.to_vec();
            let wanted = wanted.clone();
            let call = PeerCall::Read(ReadRequest { nodes, wanted, span: span.clone(), have });
            match self.read_from::<Vec<Block>>(collector, &call).await {
                Ok(blocks) => best.extend(blocks.into_iter().map(|block| (block.0.key(), block))),
                Err(error) if !self.mesh.has_peers() => return Err(error),
                Err(error) => {
                    tracing::debug!(%collector, %error, "a query goes on without a collector");
                    silent.push(collector);
                }
            }
        }
        let mut by_node = BTreeMap::<Name, Vec<Block>>::new();
        for ((node, ..), block) in best {
            by_node.entry(node).or_default().push(block);
        }
        let gathered = nodes.iter().map(|node| NodeBlocks {
            node: node.clone(),
            blocks: by_node.remove(node).unwrap_or_default(),
            clock_shift: 0,
            clock_steps: Vec::new(),
            all_collectors_answered: silent.is_empty(),
            incomplete: self.incomplete_reason(&silent, node),
        });
        Ok(gathered.collect())
    }
}
