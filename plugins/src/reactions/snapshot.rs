//! The state of the cluster that reactions see at one instant.

use std::sync::{Arc, LazyLock};

use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::telemetry::metric::SeriesKey;
use anthill_protocol::telemetry::readings::Readings;
use anthill_protocol::{AttemptId, JobId, Name};
use jiff::Timestamp;

use super::finished_jobs::FinishedJob;

#[derive(Default)]
pub struct ClusterSnapshot {
    /// The wall-clock time that alerts are stamped with.
    pub at: Timestamp,
    /// The second on a monotonic clock, by which holds and windows are timed.
    pub second: i64,
    /// Sorted by name.
    pub nodes: Vec<NodeSnapshot>,
    /// The jobs that are running or suspended.
    pub jobs: Vec<JobSnapshot>,
    /// The cluster-wide facts, built by [`facts`].
    pub facts: Option<Readings>,
    /// True on a collector with no copy of the queue, where `nodes` and `jobs` may be incomplete.
    pub is_partial: bool,
}

pub struct NodeSnapshot {
    pub name: Name,
    /// `None` unless the node is currently reporting.
    pub samples: Option<Readings>,
    pub facts: Option<Readings>,
    pub jobs: Vec<JobId>,
}

pub struct JobSnapshot {
    pub facts: Arc<JobFacts>,
    /// Indices into [`ClusterSnapshot::nodes`].
    pub nodes: Vec<usize>,
    pub is_suspended: bool,
}

#[derive(Debug, Clone, PartialEq)]
pub struct JobFacts {
    pub id: JobId,
    pub attempt: u32,
    pub name: String,
    pub user: String,
    pub account: String,
    pub partition: String,
    /// The total over all of the job's nodes.
    pub cpus: u32,
    pub gpus: u32,
    pub nodes: u32,
    /// Present only for the reactions about finished jobs.
    pub finished: Option<FinishedJob>,
}

impl JobFacts {
    /// Placeholder facts for a job of which nothing else is known.
    pub(super) fn placeholder(id: JobId, user: String, name: String) -> Self {
        let (account, partition) = Default::default();
        Self {
            id,
            attempt: 1,
            name,
            user,
            account,
            partition,
            cpus: 1,
            gpus: 1,
            nodes: 1,
            finished: None,
        }
    }

    pub fn of(job: &JobRecord) -> Self {
        Self::placed(job.attempt_id(), (&job.user.name, &job.name), &job.resources, &job.shares)
    }

    pub fn placed(
        AttemptId { job: id, number: attempt }: AttemptId,
        (user, name): (&str, &str),
        wanted: &Resources,
        shares: &[NodeShare],
    ) -> Self {
        let nodes = shares.len() as u32;
        let cpus = shares.iter().map(|share| share.cpus).sum();
        let account = wanted.account.clone();
        let partition = wanted.partition.clone();
        let user = user.into();
        let name = name.into();
        let gpus = wanted.gpus * nodes;
        Self { id, attempt, name, user, account, partition, cpus, gpus, nodes, finished: None }
    }
}

/// A value that the cluster knows, rather than samples. Scripts read facts in the same way as
/// metrics.
#[derive(Clone, Copy)]
pub enum Fact {
    SilentSeconds,
    Jobs,
    Drained,
    CpusAllocated,
    ForeignCpuCores,
    ClockSkewSeconds,
    Quorum,
    CollectorsDown,
    NodesSilent,
    JobsPending,
}

/// The facts' names, in the order of [`Fact`].
const NAMES: [&str; 10] = [
    "silent_seconds",
    "jobs",
    "drained",
    "cpus_allocated",
    "foreign_cpu_cores",
    "clock_skew_seconds",
    "quorum",
    "collectors_down",
    "nodes_silent",
    "jobs_pending",
];

impl Fact {
    pub fn is_named(name: &str) -> bool {
        NAMES.contains(&name)
    }

    /// Whether the named fact is known to an agent, and can be derived from stored samples.
    pub fn is_node_local(name: &str) -> bool {
        [Self::SilentSeconds, Self::Jobs].iter().any(|fact| NAMES[*fact as usize] == name)
    }
}

/// Builds the readings for some facts. Those that are left out are unknown.
pub fn facts(second: i64, known: impl IntoIterator<Item = (Fact, Option<f64>)>) -> Readings {
    static KEYS: LazyLock<Arc<[SeriesKey]>> =
        LazyLock::new(|| NAMES.map(|name| SeriesKey::external(name, Vec::new())).into());
    let mut values = vec![f64::NAN; NAMES.len()];
    for (fact, value) in known {
        values[fact as usize] = value.unwrap_or(f64::NAN);
    }
    Readings { clock_ms: second * 1000, keys: KEYS.clone(), values }
}
