//! Collects the longest copy of each chunk from all the collectors in reach.
//!
//! Not only homes are asked, since a sample stays wherever it first became safe. Each is told
//! what we have so far, and sends only what is longer, cut down to the wanted series.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use anthill_protocol::job::JobRecord;
use anthill_protocol::metric;
use anthill_protocol::packed_key::PackedKey;
use anthill_protocol::sample::{ChunkId, MAX_STEP_SECONDS};
use anthill_protocol::{JobId, Name};
use serde::{Deserialize, Serialize};

use crate::calls::Call;
use crate::rollup::{BUCKET_SECONDS, bucket_of};
use crate::segment::{Block, Grain};
use crate::{CallError, History, Result, Store, spread};

/// For a collector that is in reach, and whose disk is not.
const READ_DEADLINE: Duration = Duration::from_secs(20);

/// Some metrics of a node, or of one job on it.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Wanted {
    job: Option<JobId>,
    /// None means all.
    metrics: Vec<String>,
    /// The whole node's, beside a job's.
    of_node: Vec<String>,
    /// Whether the node's and all its jobs' are wanted.
    #[serde(default)]
    is_everyones: bool,
}

impl Wanted {
    pub(crate) fn new(job: Option<&JobRecord>, metrics: &[&str], of_node: &[&str]) -> Self {
        let [metrics, of_node] =
            [metrics, of_node].map(|names| names.iter().map(|&name| name.into()).collect());
        Self { job: job.map(|job| job.id), metrics, of_node, is_everyones: false }
    }

    pub(crate) fn of_everyone(metrics: Vec<String>) -> Self {
        Self { job: None, metrics, of_node: Vec::new(), is_everyones: true }
    }

    pub(crate) fn names(&self, metric: &str) -> bool {
        self.metrics.iter().any(|name| name == metric)
    }

    pub(crate) fn has(&self, metric: &str, job: Option<JobId>) -> bool {
        (self.is_everyones || job == self.job) && (self.metrics.is_empty() || self.names(metric))
            || job.is_none() && self.of_node.iter().any(|name| name == metric)
    }

    /// Also the job's clock, and a rollup's count of samples.
    fn needs(&self, key: &PackedKey) -> bool {
        self.has(&key.metric, key.job)
            || (key.job == self.job && key.metric == metric::ELAPSED.name)
            || (key.job.is_none() && key.metric == metric::SAMPLES.name)
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Read {
    nodes: Vec<Name>,
    wanted: Wanted,
    span: Range<i64>,
    have: Vec<((Name, Grain, ChunkId), u32)>,
}

impl Read {
    pub(crate) fn on(self, store: &Store) -> Result<Vec<Block>> {
        let have: HashMap<_, _> = self.have.into_iter().collect();
        spread::flat_map(&self.nodes, |node| {
            store.samples.read(
                node,
                &self.span,
                |key| self.wanted.needs(key),
                |extent| have.get(&extent.key()) < Some(&extent.frames),
            )
        })
    }
}

/// What must be read to give the readings in `seconds`: the sample before the first, and whole
/// buckets, to compare with their rollups.
pub(crate) fn widened(seconds: &Range<i64>) -> Range<i64> {
    bucket_of(seconds.start) - MAX_STEP_SECONDS..bucket_of(seconds.end - 1) + BUCKET_SECONDS
}

/// Enough nodes at a time to save round trips, and few enough to bound the memory.
pub(crate) fn nodes_at_once(seconds: &Range<i64>) -> usize {
    (64 * 3600 / seconds.end.abs_diff(seconds.start).max(3600)).max(1) as usize
}

pub(crate) struct Gathered {
    pub(crate) node: Name,
    pub(crate) blocks: Vec<Block>,
    pub(crate) is_from_everyone: bool,
    /// Why samples that were safe may be missing.
    pub(crate) caveat: Option<String>,
}

impl History {
    /// Why some of the node's samples may be only on the `silent` collectors, if they may.
    ///
    /// Whatever is safe has had two copies, so one silent collector hides nothing, unless the other
    /// homes are newer than it, or have lost their copies, and have yet to compare with it.
    pub fn caveat(&self, silent: &[&Name], node: &Name) -> Option<String> {
        let why = match silent {
            [] => return None,
            [one] => {
                let (settings, reports) = (self.mesh.settings(), self.mesh.reports());
                let enrolment =
                    |name: &Name| settings.collectors.get(name).map(|one| one.enrolment);
                let has_all = |home: &Name| {
                    let has_compared =
                        reports.get(home).is_some_and(|report| report.compared_with.contains(*one));
                    has_compared || enrolment(home) < enrolment(one)
                };
                if settings.homes(node).into_iter().any(|home| home != *one && has_all(home)) {
                    return None;
                }
                format!("{one} does not answer, and the others have yet to copy from it")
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
        wanted: &Wanted,
        seconds: &Range<i64>,
    ) -> Result<Vec<Gathered>> {
        let (settings, us) = (self.mesh.settings(), self.mesh.us());
        let peers = settings.collectors.keys().filter(|name| *name != us);
        let (mut best, mut silent) = (BTreeMap::<_, Block>::new(), Vec::new());
        // Rollups are made an hour at a time, just before their samples expire.
        let has_rollups = seconds.start < self.highest_floor().saturating_add(3 * 3600);
        let span = if has_rollups {
            widened(seconds)
        } else {
            seconds.start - MAX_STEP_SECONDS..seconds.end
        };
        for collector in [us].into_iter().chain(peers) {
            let have = best.values().map(|(extent, _)| (extent.key(), extent.frames)).collect();
            let (nodes, wanted) = (nodes.to_vec(), wanted.clone());
            let call = Call::Read(Read { nodes, wanted, span: span.clone(), have });
            let answer =
                tokio::time::timeout(READ_DEADLINE, self.ask::<Vec<Block>>(collector, &call));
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
        let gathered = nodes.iter().map(|node| Gathered {
            node: node.clone(),
            blocks: by_node.remove(node).unwrap_or_default(),
            is_from_everyone: silent.is_empty(),
            caveat: self.caveat(&silent, node),
        });
        Ok(gathered.collect())
    }
}
