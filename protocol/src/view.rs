//! Jobs and nodes as users see them. These are the JSON that scripts rely on.

mod redaction;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::dossier::{Moment, MomentKind, Mpi, TimeSplit};
use crate::import::Origin;
use crate::job::{ArrayCounts, JobState, Tier, Usage};
use crate::node::Hardware;
use crate::owner::Recall;
use crate::placement::Kind;
use crate::profile::{Finding, Statistics};
use crate::resources::Dependency;
use crate::slurm::Dialect;
use crate::{JobId, Name};

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    pub user: String,
    pub partition: String,
    pub account: String,
    /// Only for an array as a whole.
    pub array: Option<ArrayCounts>,
    pub attempt: u32,
    pub nodes: Vec<Name>,
    pub url: String,
    pub state: JobState,
    pub exit_code: Option<i32>,
    /// The one that ended its script or command.
    pub signal: Option<i32>,
    pub reason: Option<String>,
    /// The kind of reason, for a job that waits.
    pub waits_for: Option<Obstacle>,
    /// The dependencies that have yet to end.
    pub after: Vec<Dependency>,
    #[schemars(with = "crate::Rfc3339")]
    pub submitted_at: Timestamp,
    /// For a job that waits, if the time limits of those ahead of it tell.
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub expected_start_at: Option<Timestamp>,
    /// For a running job that a reservation will preempt before its time limit, if it has one.
    #[serde(default)]
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub must_end_by: Option<Timestamp>,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub started_at: Option<Timestamp>,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub ended_at: Option<Timestamp>,
    /// Not counting suspensions.
    pub elapsed_seconds: Option<f64>,
    pub suspended_seconds: f64,
    pub command: String,
    pub folder: String,
    pub output: Option<String>,
    /// Where its errors go, if not with its output.
    pub errors: Option<String>,
    pub containment: Option<Tier>,
    pub requested: Requested,
    pub allocation: Vec<ShareView>,
    /// Why it was put there.
    pub placement: Option<String>,
    /// What it was placed as: declared, or learned from an earlier run.
    pub kind: Option<Kind>,
    /// Of its last attempt.
    pub usage: Usage,
    pub earlier_attempts: Vec<EarlierAttempt>,
    /// For an imported job.
    pub origin: Option<Origin>,
    /// For a job that Slurm runs: its id as Slurm shows it.
    pub slurm_id: Option<String>,
    /// Left out of lists of jobs.
    #[serde(flatten)]
    pub analysis: Option<Analysis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Obstacle {
    Resources,
    Priority,
    Nodes,
    Dependency,
    Begin,
    Throttle,
    Limit,
    Partition,
    Reservation,
    Hold,
    AdminHold,
}

/// What a job's samples add to its record.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Analysis {
    pub metrics: BTreeMap<String, Statistics>,
    /// Of the imported metrics.
    pub units: BTreeMap<String, String>,
    pub ranks: Vec<Rank>,
    /// Over all its processes.
    pub time: Spent,
    pub lost: Lost,
    /// Why some node could not sample where the time goes.
    pub unsampled: Option<String>,
    /// The nodes that ran out of memory and killed part of the job, though it was below its limit.
    #[serde(default)]
    pub killed_below_limit_on: Vec<Name>,
    /// The library that its processes loaded.
    pub mpi: Option<Mpi>,
    /// The busiest first.
    pub commands: Vec<CommandUsage>,
    pub timeline: Vec<Moment>,
    pub findings: Vec<Finding>,
    /// Why these may rest on too few samples.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
}

/// How much later it ends, on the node that lost most to each.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Lost {
    /// Suspended for a workstation's owner, or waiting behind their programs.
    pub owner_seconds: f64,
    /// Suspended for any other reason.
    pub suspension_seconds: f64,
    /// Frozen for others' turns, or waiting behind them for a CPU or for storage.
    pub neighbours_seconds: f64,
}

impl Lost {
    /// Those that are worth a mention, each with to whom.
    pub fn parts(&self) -> Vec<(&'static str, f64)> {
        let all = [
            ("the owner", self.owner_seconds),
            ("suspension", self.suspension_seconds),
            ("neighbours", self.neighbours_seconds),
        ];
        all.into_iter().filter(|(_, seconds)| *seconds >= 0.5).collect()
    }
}

impl JobView {
    /// What reactions have noted on it.
    pub fn annotations(&self) -> impl Iterator<Item = &Moment> {
        let timeline = self.analysis.iter().flat_map(|analysis| &analysis.timeline);
        timeline.filter(|moment| moment.kind == MomentKind::Alert)
    }

    pub fn findings(&self) -> &[Finding] {
        self.analysis.as_ref().map_or(&[], |analysis| &analysis.findings)
    }

    /// Those that it holds, or until it starts, the fewest that it would.
    pub fn cpus(&self) -> u64 {
        let Requested { tasks, cpus_per_task, .. } = self.requested;
        let held: u64 = self.allocation.iter().map(|share| u64::from(share.cpus)).sum();
        held.max(u64::from(tasks) * u64::from(cpus_per_task))
    }

    /// The mean number of busy CPUs.
    pub fn cpu_cores(&self) -> Option<f64> {
        let sampled =
            self.analysis.as_ref().and_then(|all| all.metrics.get(crate::metric::CPU_USED.name));
        if let Some(on_each) = sampled.filter(|_| !self.state.is_finished()) {
            return Some(on_each.avg * self.nodes.len().max(1) as f64);
        }
        Some(self.usage.cpu_seconds? / self.elapsed_seconds.filter(|&elapsed| elapsed > 0.0)?)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Requested {
    pub nodes: u32,
    pub tasks: u32,
    /// Once it has started, what it was given within its range.
    pub cpus_per_task: u32,
    pub max_cpus_per_task: Option<u32>,
    /// On each node, or on the one where it has most.
    pub memory_bytes: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    /// On each node.
    pub gpus: u32,
    pub time_seconds: Option<u64>,
    pub features: BTreeSet<String>,
    pub exclusive: bool,
    /// The nodes that it may use, if it has named any, and those that it may not.
    pub on: BTreeSet<Name>,
    pub not_on: BTreeSet<Name>,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub not_before: Option<Timestamp>,
    /// The one that it runs in.
    pub reservation: Option<JobId>,
    pub workstations: bool,
    pub prefer_nodes: BTreeSet<Name>,
    pub near: Option<JobId>,
    pub may_requeue: bool,
    pub sends_mail: bool,
    /// For a job that came through Slurm's commands or directives.
    pub slurm: Option<Dialect>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ShareView {
    pub node: Name,
    pub tasks: u32,
    pub cpus: u32,
    pub memory_bytes: Option<u64>,
    /// Known once the job has ended on that node.
    pub usage: Usage,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct Rank {
    pub rank: u32,
    pub node: Name,
    pub cpu_seconds: Option<f64>,
    pub mpi_fraction: Option<f64>,
    pub memory_peak_bytes: Option<u64>,
    /// Its CPU time outside MPI.
    pub work_seconds: Option<f64>,
    pub time: Spent,
    /// The family of its launcher, if that is not its program's.
    pub wrong_launcher: Option<Mpi>,
}

/// Where the time went. Waits are summed over threads.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Spent {
    pub sampled: Option<TimeSplit>,
    pub cpu_wait_seconds: Option<f64>,
    pub io_wait_seconds: Option<f64>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct CommandUsage {
    pub name: String,
    pub cpu_seconds: f64,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct EarlierAttempt {
    #[schemars(with = "crate::Rfc3339")]
    pub started_at: Timestamp,
    #[schemars(with = "crate::Rfc3339")]
    pub ended_at: Timestamp,
    pub suspended_seconds: f64,
    pub allocation: Vec<ShareView>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MachineState {
    Up,
    /// Takes no new jobs, and still has some.
    Draining,
    Drained,
    Unreachable,
    Down,
}

impl fmt::Display for MachineState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Up => "up",
            Self::Draining => "draining",
            Self::Drained => "drained",
            Self::Down => "down",
            Self::Unreachable => "unreachable",
        })
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct NodeView {
    pub name: Name,
    pub state: MachineState,
    /// Whether the scheduler keeps jobs off it, wholly or in part. `reason` says why.
    pub avoided: bool,
    pub reason: Option<String>,
    #[schemars(with = "Option<crate::Rfc3339>")]
    pub seen_at: Option<Timestamp>,
    pub cpus: u32,
    pub cpus_allocated: u32,
    /// What a job could be given now.
    pub cpus_free: u32,
    pub cpu_used_cores: Option<f64>,
    pub foreign_cpu_cores: Option<f64>,
    pub memory_bytes: u64,
    pub memory_allocated_bytes: u64,
    pub memory_available_bytes: Option<u64>,
    pub gpus: u32,
    pub gpus_allocated: u32,
    pub features: BTreeSet<String>,
    pub partitions: Vec<String>,
    pub pins_cpus: bool,
    pub jobs: Vec<JobId>,
    /// Those that hold some of it now.
    pub reservations: Vec<JobId>,
    pub workstation: bool,
    /// Whether listed admins have their rights on it.
    #[serde(default)]
    pub trusted: bool,
    /// Why its owner has it to themselves, if so.
    pub recalled: Option<Recall>,
    pub containment: Tier,
    /// How far the node's clock is ahead of the collector's.
    pub clock_skew_seconds: Option<i64>,
    pub hardware: Hardware,
    /// What is wrong with its added sensors. Only admins are told.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FrameworkView {
    pub id: String,
    pub name: String,
    pub user: String,
    pub account: String,
    #[schemars(with = "crate::Rfc3339")]
    pub registered_at: Timestamp,
    /// The job of each task that has yet to end, by the framework's name for it.
    pub tasks: BTreeMap<String, JobId>,
}
