//! What a query asks of one collector's store.

use std::collections::HashMap;
use std::ops::Range;

use anthill_protocol::job::JobRecord;
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::ChunkId;
use anthill_protocol::{JobId, Name};
use serde::{Deserialize, Serialize};

use super::rollup_columns::is_sample_count;
use super::segment::{Block, Resolution};
use super::store::Store;
use crate::error::Result;
use crate::parallel;

/// Selects metrics of a node, or of one job on it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct SeriesFilter {
    job: Option<JobId>,
    /// The metrics to select. Empty means all.
    metrics: Vec<String>,
    /// Node-wide metrics to select in addition to a job's.
    of_node: Vec<String>,
    /// Whether to select the series of the node and of all its jobs.
    is_everyones: bool,
}

impl SeriesFilter {
    pub(crate) fn new(job: Option<&JobRecord>, metrics: &[&str], of_node: &[&str]) -> Self {
        let owned = |names: &[&str]| names.iter().map(|&name| name.into()).collect();
        let job = job.map(|job| job.id);
        Self { job, metrics: owned(metrics), of_node: owned(of_node), is_everyones: false }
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
            || is_sample_count(key)
    }
}

/// A request for the blocks that cover a span of time and are longer than those in `have`.
#[derive(Serialize, Deserialize)]
pub(crate) struct ReadRequest {
    pub(crate) nodes: Vec<Name>,
    pub(crate) wanted: SeriesFilter,
    pub(crate) span: Range<i64>,
    pub(crate) have: Vec<((Name, Resolution, ChunkId), u32)>,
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
