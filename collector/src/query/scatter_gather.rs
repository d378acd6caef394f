//! Collects the longest copy of each chunk from all reachable collectors.
//!
//! Collectors that are not replicas are asked too, because a sample stays wherever it first became
//! safe. Each is told what has been found so far, and sends only longer copies, reduced to the
//! wanted series.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use anthill_protocol::job::JobRecord;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::{ChunkId, MAX_STEP_SECONDS};
use anthill_protocol::{JobId, Name};
use anthill_transport::mesh::CallError;
use serde::{Deserialize, Serialize};

use super::parallel;
use super::rollup::{BUCKET_SECONDS, bucket_of};
use crate::replication::peer_rpc::PeerCall;
use crate::storage::segment::{Block, Resolution};
use crate::storage::store::Store;
use crate::{History, Result};

/// Limits the wait for a collector that is reachable but whose disk has stalled.
const READ_TIMEOUT: Duration = Duration::from_secs(20);

/// Selects metrics of a node, or of one job on it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SeriesFilter {
    job: Option<JobId>,
    /// The metrics to select. Empty means all.
    metrics: Vec<String>,
    /// Node-wide metrics to select in addition to a job's.
    of_node: Vec<String>,
    /// Whether to select the series of the node and of all its jobs.
    #[serde(default)]
    is_everyones: bool,
}

impl SeriesFilter {
    pub(crate) fn new(job: Option<&JobRecord>, metrics: &[&str], of_node: &[&str]) -> Self {
        let [metrics, of_node] = [metrics, of_node]
            .map(|names_metric| names_metric.iter().map(|&name| name.into()).collect());
        Self { job: job.map(|job| job.id), metrics, of_node, is_everyones: false }
    }

    pub(crate) fn for_node_and_jobs(metrics: Vec<String>) -> Self {
        Self { job: None, metrics, of_node: Vec::new(), is_everyones: true }
    }

    pub(crate) fn names_metric(&self, metric: &str) -> bool {
        self.metrics.iter().any(|name| name == metric)
    }

    pub(crate) fn matches(&self, metric: &str, job: Option<JobId>) -> bool {
        (self.is_everyones || job == self.job)
            && (self.metrics.is_empty() || self.names_metric(metric))
            || job.is_none() && self.of_node.iter().any(|name| name == metric)
    }

    /// Whether a key must be read: it is selected, or it is the job's clock or a rollup's sample
    /// count.
    fn needs(&self, key: &PackedKey) -> bool {
        self.matches(&key.metric, key.job)
            || (key.job == self.job && key.metric == metric::ELAPSED.name)
            || (key.job.is_none() && key.metric == metric::SAMPLES.name)
    }
}

/// A request for the blocks that cover a span of time and are longer than those in `have`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReadRequest {
    nodes: Vec<Name>,
    wanted: SeriesFilter,
    span: Range<i64>,
    have: Vec<((Name, Resolution, ChunkId), u32)>,
}

impl ReadRequest {
    pub(crate) fn execute(self, store: &Store) -> Result<Vec<Block>> {
        let have: HashMap<_, _> = self.have.into_iter().collect();
        parallel::flat_map(&self.nodes, |node| {
            store.samples.read(
                node,
                &self.span,
                |key| self.wanted.needs(key),
                |extent| have.get(&extent.key()) < Some(&extent.frames),
            )
        })
    }
}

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
    pub(crate) all_collectors_answered: bool,
    /// If present, why samples that were safe may be missing.
    pub(crate) incomplete: Option<String>,
}

impl History {
    /// Explains why some of the node's samples may exist only on the `silent` collectors, or
    /// returns `None` if they cannot.
    ///
    /// Safe samples have two copies, so one silent collector hides nothing. The exception is when
    /// the other replicas are newer than it, or have lost their copies, and have not yet been
    /// repaired from it.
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
        let has_rollups = seconds.start < self.highest_watermark().saturating_add(3 * 3600);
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
            let answer =
                tokio::time::timeout(READ_TIMEOUT, self.call_peer::<Vec<Block>>(collector, &call));
            match answer.await.unwrap_or(Err(CallError::Silent(collector.clone()).into())) {
                Ok(blocks) => best.extend(blocks.into_iter().map(|block| (block.0.key(), block))),
                Err(error) if !self.mesh.has_peers() => return Err(error),
                Err(_) => silent.push(collector),
            }
        }
        let mut by_node = BTreeMap::<Name, Vec<Block>>::new();
        for ((node, ..), block) in best {
            by_node.entry(node).or_default().push(block);
        }
        let gathered = nodes.iter().map(|node| NodeBlocks {
            node: node.clone(),
            blocks: by_node.remove(node).unwrap_or_default(),
            all_collectors_answered: silent.is_empty(),
            incomplete: self.incomplete_reason(&silent, node),
        });
        Ok(gathered.collect())
    }
}
