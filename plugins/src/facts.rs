//! What a finding's script sees. Each field of [`Facts`] is a variable.

use std::collections::BTreeMap;

use anthill_protocol::Name;
use anthill_protocol::dossier::Mpi;
use anthill_protocol::profile::Statistics;
use anthill_protocol::view::{JobView, Rank};
use serde::Serialize;

#[derive(Serialize)]
pub struct Facts {
    pub job: JobView,
    pub nodes: Vec<NodeFacts>,
    pub ranks: Option<Ranks>,
    pub gpus: Vec<Gpu>,
    /// By metric.
    pub series: BTreeMap<String, SeriesFacts>,
}

#[derive(Serialize)]
pub struct NodeFacts {
    pub name: Name,
    /// Those that the job holds there.
    pub cpus: u32,
    pub metrics: BTreeMap<String, Statistics>,
}

#[derive(Serialize)]
pub struct Gpu {
    pub name: String,
    pub node: Name,
    /// Its mean, from 0 to 1.
    pub utilization: f64,
}

/// A Unix second, a value, and the seconds that it stands for. A gap has none.
type Point = (i64, f64, u64);

/// Over the job's nodes.
#[derive(Serialize)]
pub struct SeriesFacts {
    pub min: Vec<Point>,
    pub median: Vec<Point>,
    pub max: Vec<Point>,
}

/// The ranks that stand out, by their CPU time outside MPI.
#[derive(Serialize)]
pub struct Ranks {
    count: usize,
    busiest: Rank,
    median: Rank,
    mean_work_seconds: f64,
    /// The lowest of any rank.
    mpi_fraction: Option<f64>,
    wrong_launcher: Option<Mpi>,
}

impl Ranks {
    pub fn of(all: &[Rank]) -> Option<Self> {
        let work = |rank: &Rank| rank.work_seconds.unwrap_or(0.0);
        let mut by_work: Vec<&Rank> = all.iter().collect();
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
