//! The data that a finding's script sees. Each serialised field of [`Facts`] is a variable in the
//! script.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_protocol::api::profile::Statistics;
use anthill_protocol::api::view::{JobView, RankView};
use anthill_protocol::job::attempt_profile::MpiFamily;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::{JobId, Name};
use anthill_stacks::{Diagnosis, Growth};
use serde::Serialize;

use super::advice::Admission;

#[derive(Serialize)]
pub struct Facts {
    pub job: JobView,
    pub nodes: Vec<NodeFacts>,
    pub ranks: Option<RankFacts>,
    pub gpus: Vec<GpuFacts>,
    /// Keyed by metric name.
    pub series: BTreeMap<String, SeriesFacts>,
    pub stacks: Option<Arc<Diagnosis>>,
    pub usual: Option<UsualRun>,
    /// The request that advice would change.
    #[serde(skip)]
    pub request: Arc<Resources>,
    /// `None` if the limits that apply to the job are unknown.
    #[serde(skip)]
    pub admission: Option<Admission>,
    /// The CPUs of the job's smallest node, if they are known.
    #[serde(skip)]
    pub node_cpus: Option<u32>,
}

impl Facts {
    /// The facts of a job about which nothing else is known.
    pub fn new(job: JobView) -> Self {
        Self {
            job,
            nodes: Vec::new(),
            ranks: None,
            gpus: Vec::new(),
            series: BTreeMap::new(),
            stacks: None,
            usual: None,
            request: Arc::default(),
            admission: None,
            node_cpus: None,
        }
    }
}

/// What the same user's earlier runs of a job took.
#[derive(Serialize)]
pub struct UsualRun {
    pub runs: usize,
    /// The median run, and its run time.
    pub job: JobId,
    pub seconds: f64,
    /// The upper quartile of the run times.
    pub high_seconds: f64,
    /// Whether all the earlier runs had this job's command line and working directory.
    pub is_same_command: bool,
    /// The function that grew most since the median run.
    pub growth: Option<Growth>,
}

#[derive(Serialize)]
pub struct NodeFacts {
    pub name: Name,
    /// The CPUs that the job holds on the node.
    pub cpus: u32,
    pub metrics: BTreeMap<String, Statistics>,
}

#[derive(Serialize)]
pub struct GpuFacts {
    pub name: String,
    pub node: Name,
    /// The mean utilization, from 0 to 1.
    pub utilization: f64,
}

/// A Unix second, a value, and the seconds that the value covers. Gaps have no points.
type Point = (i64, f64, u64);

/// One metric's minimum, median and maximum across the job's nodes, over time.
#[derive(Serialize)]
pub struct SeriesFacts {
    pub min: Vec<Point>,
    pub median: Vec<Point>,
    pub max: Vec<Point>,
}

/// A summary of the job's ranks, ordered by their CPU time outside MPI.
#[derive(Serialize)]
pub struct RankFacts {
    count: usize,
    busiest: RankView,
    median: RankView,
    mean_work_seconds: f64,
    /// The lowest fraction of time in MPI of any rank.
    mpi_fraction: Option<f64>,
    wrong_launcher: Option<MpiFamily>,
}

impl RankFacts {
    pub fn of(all: &[RankView]) -> Option<Self> {
        let work = |rank: &RankView| rank.work_seconds.unwrap_or(0.0);
        let mut by_work: Vec<&RankView> = all.iter().collect();
        by_work.sort_by(|a, b| work(a).total_cmp(&work(b)));
        Some(Self {
            count: all.len(),
            busiest: (*by_work.last()?).clone(),
            median: by_work[(all.len() - 1) / 2].clone(),
            mean_work_seconds: all.iter().map(work).sum::<f64>() / all.len() as f64,
            mpi_fraction: all.iter().filter_map(|rank| rank.mpi_fraction).reduce(f64::min),
            wrong_launcher: all.iter().find_map(|rank| rank.wrong_launcher),
        })
    }
}
