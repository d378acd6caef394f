//! Collects the longest copy of each chunk from all reachable collectors.
//!
//! Collectors that are not replicas are asked too, because a sample stays wherever it first became
//! safe. Each is told what has been found so far, and sends only longer copies, reduced to the
//! wanted series.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::telemetry::sample::MAX_STEP_SECONDS;
use anthill_transport::mesh::CallError;
use serde::de::DeserializeOwned;

use super::QueryEngine;
use crate::error::{HistoryError, Result};
use crate::replication::peer_rpc::PeerCall;
use crate::storage::copies;
use crate::storage::read_request::{ReadRequest, SeriesFilter};
use crate::storage::rollup_columns::{BUCKET_SECONDS, bucket_of};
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
        merge_blocks(&mut self.blocks, other.blocks);
        self.all_collectors_answered &= other.all_collectors_answered;
        self.incomplete = self.incomplete.take().or(other.incomplete);
    }
}

fn merge_blocks(found: &mut Vec<Block>, more: Vec<Block>) {
    copies::merge(found, more, |(extent, _)| (extent.key(), extent.frames));
}

/// The copies that a query has found so far, in the form in which it reads them.
pub(crate) trait Gathering {
    type Answer: DeserializeOwned;

    /// The call that asks a collector for longer copies than these.
    fn next_call(&self) -> PeerCall;
    fn add(&mut self, answer: Self::Answer);
}

/// Gathers encoded blocks, which collectors of every release can supply.
struct BlockGathering<'a> {
    nodes: &'a [Name],
    wanted: &'a SeriesFilter,
    span: Range<i64>,
    found: Vec<Block>,
}

impl Gathering for BlockGathering<'_> {
    type Answer = Vec<Block>;

    fn next_call(&self) -> PeerCall {
        PeerCall::Read(ReadRequest {
            nodes: self.nodes.to_vec(),
            wanted: self.wanted.clone(),
            span: self.span.clone(),
            have: self.found.iter().map(|(extent, _)| (extent.key(), extent.frames)).collect(),
        })
    }

    fn add(&mut self, answer: Vec<Block>) {
        merge_blocks(&mut self.found, answer);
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

    pub(crate) fn peers(&self) -> Vec<Name> {
        let settings = self.mesh.settings();
        settings.collectors.keys().filter(|name| *name != self.mesh.own_name()).cloned().collect()
    }

    /// Asks one collector after another for longer copies, and returns those that did not answer.
    /// `stalled` has the collectors that did not answer this query in time, which are skipped.
    pub(crate) async fn ask_in_turn<'a, G: Gathering>(
        &self,
        collectors: &'a [Name],
        stalled: &mut BTreeSet<Name>,
        gathering: &mut G,
    ) -> Result<Vec<&'a Name>> {
        let mut silent = Vec::new();
        for collector in collectors {
            if stalled.contains(collector) {
                silent.push(collector);
                continue;
            }
            let call = gathering.next_call();
            let answer = self.replicas.call_peer::<G::Answer>(collector, &call);
            let answer = tokio::time::timeout(READ_TIMEOUT, answer).await;
            match answer.unwrap_or(Err(CallError::Silent(collector.clone()).into())) {
                Ok(answer) => gathering.add(answer),
                Err(error) if !self.mesh.has_peers() => return Err(error),
                Err(error) => {
                    tracing::debug!(%collector, %error, "a query goes on without a collector");
                    if matches!(error, HistoryError::Peer(CallError::Silent(_))) {
                        stalled.insert(collector.clone());
                    }
                    silent.push(collector);
                }
            }
        }
        Ok(silent)
    }

    pub(crate) async fn gather(
        &self,
        nodes: &[Name],
        wanted: &SeriesFilter,
        seconds: &Range<i64>,
    ) -> Result<Vec<NodeBlocks>> {
        // Rollups are made an hour at a time, just before their samples expire.
        let has_rollups =
            seconds.start < self.replicas.highest_watermark().saturating_add(3 * 3600);
        let span = if has_rollups {
            read_span(seconds)
        } else {
            seconds.start - MAX_STEP_SECONDS..seconds.end
        };
        let collectors = [vec![self.mesh.own_name().clone()], self.peers()].concat();
        let mut gathering = BlockGathering { nodes, wanted, span, found: Vec::new() };
        let silent = self.ask_in_turn(&collectors, &mut BTreeSet::new(), &mut gathering).await?;
        let mut by_node = BTreeMap::<Name, Vec<Block>>::new();
        for block in gathering.found {
            by_node.entry(block.0.node.clone()).or_default().push(block);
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
