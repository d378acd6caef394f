//! What reactions see at one instant.

use std::sync::{Arc, LazyLock};

use anthill_protocol::job::{JobRecord, Share};
use anthill_protocol::metric::SeriesKey;
use anthill_protocol::readings::Readings;
use anthill_protocol::resources::Resources;
use anthill_protocol::{AttemptId, JobId, Name};
use jiff::Timestamp;

#[derive(Default)]
pub struct World {
    /// What alerts are stamped with.
    pub at: Timestamp,
    /// Of a clock that never jumps, by which holds and windows are timed.
    pub second: i64,
    /// In the order of their names.
    pub nodes: Vec<NodeNow>,
    /// Those that are running or suspended.
    pub jobs: Vec<JobNow>,
    /// The cluster's own [`facts`].
    pub facts: Option<Readings>,
    /// True on a collector with no copy of the queue, where `nodes` and `jobs` may lack any of them.
    pub is_partial: bool,
}

pub struct NodeNow {
    pub name: Name,
    /// None unless it is reporting now.
    pub samples: Option<Readings>,
    pub facts: Option<Readings>,
    pub jobs: Vec<JobId>,
}

pub struct JobNow {
    pub facts: Arc<JobFacts>,
    /// Places among the world's.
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
    /// Over all its nodes.
    pub cpus: u32,
    pub gpus: u32,
    pub nodes: u32,
}

impl JobFacts {
    /// For a job of which nothing else is known.
    pub(super) fn bare(id: JobId, user: String, name: String) -> Self {
        let (account, partition) = Default::default();
        Self { id, attempt: 1, name, user, account, partition, cpus: 1, gpus: 1, nodes: 1 }
    }

    pub fn of(job: &JobRecord) -> Self {
        Self::placed(job.attempt_id(), (&job.user.name, &job.name), &job.resources, &job.shares)
    }

    pub fn placed(
        AttemptId { job: id, number: attempt }: AttemptId,
        (user, name): (&str, &str),
        wanted: &Resources,
        shares: &[Share],
    ) -> Self {
        let (nodes, cpus) = (shares.len() as u32, shares.iter().map(|share| share.cpus).sum());
        let (account, partition) = (wanted.account.clone(), wanted.partition.clone());
        let (user, name, gpus) = (user.into(), name.into(), wanted.gpus * nodes);
        Self { id, attempt, name, user, account, partition, cpus, gpus, nodes }
    }
}

/// What the cluster knows, and scripts read as they do a metric.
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

/// In the order of [`Fact`].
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

    /// Whether an agent knows it, and stored samples tell it.
    pub fn is_the_nodes_own(name: &str) -> bool {
        [Self::SilentSeconds, Self::Jobs].iter().any(|fact| NAMES[*fact as usize] == name)
    }
}

/// Those that are left out are unknown.
pub fn facts(second: i64, known: impl IntoIterator<Item = (Fact, Option<f64>)>) -> Readings {
    static KEYS: LazyLock<Arc<[SeriesKey]>> =
        LazyLock::new(|| NAMES.map(|name| SeriesKey::external(name, Vec::new())).into());
    let mut values = vec![f64::NAN; NAMES.len()];
    known.into_iter().for_each(|(fact, value)| values[fact as usize] = value.unwrap_or(f64::NAN));
    Readings { clock_ms: second * 1000, keys: KEYS.clone(), values }
}
