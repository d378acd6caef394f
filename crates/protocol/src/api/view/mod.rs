//! Jobs and nodes as users see them. Scripts rely on the JSON form of these types.

mod redaction;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::profile::{Finding, FindingLabel, Statistics};
use super::stacks::{FileRow, FunctionRow, MpiCallRow, Snapshot};
use super::steps::StepView;
use crate::config::workstation::EvictionReason;
use crate::ids::{JobId, Name};
use crate::job::attempt_profile::{MpiFamily, TimeSplit, TimelineEvent, TimelineEventKind};
use crate::job::placement::WorkloadClass;
use crate::job::record::Origin;
use crate::job::resources::Dependency;
use crate::job::slurm::SlurmCompat;
use crate::job::stacks::WallTime;
use crate::job::steps::OmittedSteps;
use crate::job::{ArrayCounts, ContainmentTier, JobState, Usage};
use crate::node::Hardware;

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct JobView {
    pub id: JobId,
    pub name: String,
    pub user: String,
    pub partition: String,
    pub account: String,
    /// The progress of the tasks, present only for an array as a whole.
    pub array: Option<ArrayCounts>,
    pub attempt: u32,
    pub nodes: Vec<Name>,
    pub url: String,
    pub state: JobState,
    pub exit_code: Option<i32>,
    /// The signal that ended the job's script or command.
    pub signal: Option<i32>,
    pub reason: Option<String>,
    /// The category of `reason`, for a pending job.
    pub waits_for: Option<PendingReason>,
    /// Whether the limit that a pending job waits for is its account's budget.
    #[serde(default)]
    pub waits_for_budget: bool,
    /// Whether this is another user's job, of which only the size, state and times are shown.
    #[serde(default)]
    pub is_private: bool,
    /// The dependencies that have not ended yet.
    pub after: Vec<Dependency>,
    #[schemars(with = "crate::ids::schema::Rfc3339")]
    pub submitted_at: Timestamp,
    /// The estimated start of a pending job, if the time limits of the jobs ahead of it allow one.
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub expected_start_at: Option<Timestamp>,
    /// When a reservation will preempt this running job, if that is before its time limit.
    #[serde(default)]
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub must_end_by: Option<Timestamp>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub started_at: Option<Timestamp>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub ended_at: Option<Timestamp>,
    /// The run time, not counting suspensions.
    pub elapsed_seconds: Option<f64>,
    pub suspended_seconds: f64,
    pub command: String,
    pub folder: String,
    pub output: Option<String>,
    /// The path of the job's standard error, if it differs from `output`.
    pub errors: Option<String>,
    pub containment: Option<ContainmentTier>,
    pub requested: RequestedResources,
    pub allocation: Vec<ShareView>,
    /// Why the job was placed on its nodes.
    pub placement: Option<String>,
    /// The kind that the job was placed as, either declared or learned from an earlier run.
    pub kind: Option<WorkloadClass>,
    /// The usage of the last attempt.
    pub usage: Usage,
    pub earlier_attempts: Vec<EarlierAttempt>,
    /// The job's most recent updates, oldest first. Only its owner and admins see them.
    #[serde(default)]
    pub changes: Vec<TimelineEvent>,
    /// Where the job ran, if it was imported.
    pub origin: Option<Origin>,
    /// For a job that Slurm runs: its id as Slurm shows it.
    pub slurm_id: Option<String>,
    /// The findings that a finished job had when it ended. Present only in a list that asks for
    /// findings, and only if they are known.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub finding_labels: Option<Vec<FindingLabel>>,
    /// What the job's samples show. Left out of job lists.
    #[serde(flatten)]
    pub analysis: Option<Analysis>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum PendingReason {
    Resources,
    Priority,
    Nodes,
    Dependency,
    Begin,
    Throttle,
    Limit,
    Partition,
    Reservation,
    Licenses,
    /// A limit on what the jobs of the class of service hold.
    Qos,
    /// The class of service no longer accepts the job.
    QosAccess,
    Hold,
    AdminHold,
}

/// The answer to an update.
#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct UpdatedJob {
    pub job: JobView,
    /// What may keep the change from having its full effect, such as a reservation in the way.
    pub warnings: Vec<String>,
}

/// What a job's samples show, beyond its record.
#[derive(Debug, Clone, Default, Serialize, Deserialize, JsonSchema)]
pub struct Analysis {
    pub metrics: BTreeMap<String, Statistics>,
    /// The units of imported metrics.
    pub units: BTreeMap<String, String>,
    pub ranks: Vec<RankView>,
    /// The steps of the last attempt, by number.
    #[serde(default)]
    pub steps: Vec<StepView>,
    #[serde(default)]
    pub omitted_steps: OmittedSteps,
    /// Whether the job may have steps that are not listed, because its first node was lost or did
    /// not answer.
    #[serde(default)]
    pub are_steps_missing: bool,
    /// Where the time of all the job's processes went.
    pub time: TimeSpent,
    pub lost: Slowdown,
    /// Why some node could not sample where the time goes.
    pub unsampled: Option<String>,
    /// The nodes that ran out of memory and killed part of the job while it was below its limit.
    #[serde(default)]
    pub killed_below_limit_on: Vec<Name>,
    /// The MPI library that the job's processes loaded.
    pub mpi: Option<MpiFamily>,
    /// The job's commands, busiest first.
    pub commands: Vec<CommandUsage>,
    /// What the job's working threads did. Their times are averaged, so the parts add up to the
    /// job's run time. This and the next four fields come from the job's call stacks, which only
    /// its owner and admins see.
    #[serde(default)]
    pub wall_time: Option<WallTime>,
    /// The functions with the most CPU time of their own.
    #[serde(default)]
    pub functions: Vec<FunctionRow>,
    /// The files that the job waited longest for.
    #[serde(default)]
    pub files: Vec<FileRow>,
    /// The MPI calls that took longest, by call site.
    #[serde(default)]
    pub mpi_calls: Vec<MpiCallRow>,
    /// Where the threads were at each stall and before a time-out, oldest first.
    #[serde(default)]
    pub snapshots: Vec<Snapshot>,
    /// Whether the job had call stacks, which have been deleted to make room for newer ones.
    #[serde(default)]
    pub have_stacks_expired: bool,
    pub timeline: Vec<TimelineEvent>,
    pub findings: Vec<Finding>,
    /// Whether some of the job's I/O on GPFS or Lustre may be missing from its figures.
    #[serde(default)]
    pub is_io_lower_bound: bool,
    /// If present, why the analysis may be based on too few samples, or is otherwise inexact.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incomplete: Option<String>,
}

/// How much each cause delayed the job, measured on the node that it delayed most.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct Slowdown {
    /// Time suspended for a workstation's owner, or waiting behind the owner's programs.
    pub owner_seconds: f64,
    /// Time suspended for any other reason.
    pub suspension_seconds: f64,
    /// Time frozen during other jobs' time slices, or waiting behind them for a CPU or for storage.
    pub neighbours_seconds: f64,
}

impl Slowdown {
    /// The delays of at least half a second, each with its cause.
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
    /// The annotations that reactions have added to the job.
    pub fn annotations(&self) -> impl Iterator<Item = &TimelineEvent> {
        let timeline = self.analysis.iter().flat_map(|analysis| &analysis.timeline);
        timeline.filter(|event| event.kind == TimelineEventKind::Alert)
    }

    pub fn findings(&self) -> &[Finding] {
        self.analysis.as_ref().map_or(&[], |analysis| &analysis.findings)
    }

    /// The CPUs that the job holds or, until it starts, the fewest that it would hold.
    pub fn cpus(&self) -> u64 {
        let RequestedResources { tasks, cpus_per_task, .. } = self.requested;
        let held: u64 = self.allocation.iter().map(|share| u64::from(share.cpus)).sum();
        held.max(u64::from(tasks) * u64::from(cpus_per_task))
    }

    /// The mean number of busy CPUs.
    pub fn cpu_cores(&self) -> Option<f64> {
        let sampled = self
            .analysis
            .as_ref()
            .and_then(|all| all.metrics.get(crate::telemetry::metric::CPU_USED.name));
        if let Some(on_each) = sampled.filter(|_| !self.state.is_finished()) {
            return Some(on_each.avg * self.nodes.len().max(1) as f64);
        }
        Some(self.usage.cpu_seconds? / self.elapsed_seconds.filter(|&elapsed| elapsed > 0.0)?)
    }
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RequestedResources {
    pub nodes: u32,
    pub tasks: u32,
    /// The CPUs per task. If the job asked for a range and has started, this is the number that it
    /// was given.
    pub cpus_per_task: u32,
    pub max_cpus_per_task: Option<u32>,
    /// Whether the job named no CPUs, and so may use all of its node's.
    #[serde(default)]
    pub is_unconfined: bool,
    /// Memory per node. If that differs between nodes, the largest amount.
    pub memory_bytes: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    /// GPUs per node.
    pub gpus: u32,
    pub time_seconds: Option<u64>,
    /// If the job asked for a range of nodes, the most that it accepts.
    #[serde(default)]
    pub max_nodes: Option<u32>,
    /// The job's class of service.
    #[serde(default)]
    pub qos: Option<String>,
    /// How many of each license the job needs.
    #[serde(default)]
    pub licenses: BTreeMap<String, u32>,
    /// The temporary disk space that each of the job's nodes must have.
    #[serde(default)]
    pub tmp_bytes: Option<u64>,
    pub features: BTreeSet<String>,
    pub exclusive: bool,
    /// The nodes that the job may use, if it named any. `not_on` lists those that it may not use.
    pub on: BTreeSet<Name>,
    pub not_on: BTreeSet<Name>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub not_before: Option<Timestamp>,
    /// The reservation that the job runs in.
    pub reservation: Option<JobId>,
    pub workstations: bool,
    pub prefer_nodes: BTreeSet<Name>,
    pub near: Option<JobId>,
    pub may_requeue: bool,
    pub sends_mail: bool,
    /// The address or user that gets the mail. Other users do not see it.
    #[serde(default)]
    pub mail_to: Option<String>,
    /// The events for which the job asked for mail, such as `begin` and `end`.
    #[serde(default)]
    pub mail_on: Vec<String>,
    /// Present for a job that was submitted with Slurm's commands or directives.
    pub slurm: Option<SlurmCompat>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct ShareView {
    pub node: Name,
    pub tasks: u32,
    pub cpus: u32,
    pub memory_bytes: Option<u64>,
    /// The job's usage on this node, which is known once the job has ended there.
    pub usage: Usage,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct RankView {
    pub rank: u32,
    pub node: Name,
    pub cpu_seconds: Option<f64>,
    pub mpi_fraction: Option<f64>,
    pub memory_peak_bytes: Option<u64>,
    /// The rank's CPU time outside MPI.
    pub work_seconds: Option<f64>,
    pub time: TimeSpent,
    /// The MPI family of the rank's launcher, if it differs from that of its program.
    pub wrong_launcher: Option<MpiFamily>,
}

/// Where the time went. Waits are summed over threads.
#[derive(Debug, Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct TimeSpent {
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
    #[schemars(with = "crate::ids::schema::Rfc3339")]
    pub started_at: Timestamp,
    #[schemars(with = "crate::ids::schema::Rfc3339")]
    pub ended_at: Timestamp,
    pub suspended_seconds: f64,
    pub allocation: Vec<ShareView>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MachineState {
    Up,
    /// The node takes no new jobs, but still has running ones.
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
    /// Whether the scheduler keeps jobs off all or part of the node. `reason` says why.
    pub avoided: bool,
    pub reason: Option<String>,
    /// The admin who drained the node or marked it down. It is absent if a reaction or a fault did.
    #[serde(default)]
    pub drained_by: Option<String>,
    #[serde(default)]
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub drained_at: Option<Timestamp>,
    #[schemars(with = "Option<crate::ids::schema::Rfc3339>")]
    pub seen_at: Option<Timestamp>,
    pub cpus: u32,
    pub cpus_allocated: u32,
    /// The CPUs that a job could be given now.
    pub cpus_free: u32,
    pub cpu_used_cores: Option<f64>,
    pub foreign_cpu_cores: Option<f64>,
    pub memory_bytes: u64,
    pub memory_allocated_bytes: u64,
    pub memory_available_bytes: Option<u64>,
    pub gpus: u32,
    pub gpus_allocated: u32,
    /// The size of the file system that holds jobs' temporary directories.
    #[serde(default)]
    pub tmp_bytes: Option<u64>,
    pub features: BTreeSet<String>,
    pub partitions: Vec<String>,
    pub pins_cpus: bool,
    pub jobs: Vec<JobId>,
    /// The reservations that hold part of the node now.
    pub reservations: Vec<JobId>,
    pub workstation: bool,
    /// Whether listed admins have admin rights on this node.
    #[serde(default)]
    pub trusted: bool,
    /// If present, why the workstation is not available to jobs.
    pub recalled: Option<EvictionReason>,
    pub containment: ContainmentTier,
    /// How far the node's clock is ahead of the collector's.
    pub clock_skew_seconds: Option<i64>,
    pub hardware: Hardware,
    /// The problems that the node's agent reports, such as an added sensor that fails or a
    /// supervisor that does not respond. Only admins see them.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone, Serialize, Deserialize, JsonSchema)]
pub struct FrameworkView {
    pub id: String,
    pub name: String,
    pub user: String,
    pub account: String,
    #[schemars(with = "crate::ids::schema::Rfc3339")]
    pub registered_at: Timestamp,
    /// The job of each unfinished task, by the framework's name for the task.
    pub tasks: BTreeMap<String, JobId>,
}
