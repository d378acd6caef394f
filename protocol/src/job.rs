//! A job: its program, where it runs, and what became of it.

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::dossier::Moment;
use crate::import::Origin;
use crate::resources::{Array, Dependency, Resources};
use crate::{AttemptId, JobId, Name, Revision, User};

/// The labels of two of a job's events.
pub const SUSPENDED: &str = "suspended";
pub const RESUMED: &str = "resumed";

pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// For the arguments and the environment together.
pub const MAX_ARGUMENT_BYTES: usize = 2 << 20;

/// The resource limits that a job takes along.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    AddressSpace,
    Core,
    CpuTime,
    Data,
    FileSize,
    OpenFiles,
    Stack,
}

/// The process to start, as the submitter's shell would have started it.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Program {
    /// The command and its arguments. With a script, the first is only the script's name.
    pub arguments: Vec<OsString>,
    pub script: Option<Bytes>,
    pub folder: OsString,
    pub umask: u32,
    pub environment: Vec<(OsString, OsString)>,
    pub limits: Vec<(Limit, u64)>,
    /// The job's log, from `folder`. `%j` stands for its id, `%A` and `%a` for its array and its
    /// index, and `%%` for a percent sign.
    pub output: Option<String>,
    pub foreground: Option<Foreground>,
}

/// How the command that submitted a job stays with it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Foreground {
    /// It is on the job's machine, and hands over its input and output on this abstract socket.
    Handover(String),
    /// It runs the program as a step, from wherever it is, and the job lasts as long as that.
    Attached,
}

impl Program {
    pub fn output_path(&self, job: JobId) -> Option<String> {
        let (array, index) = (job.number().to_string(), job.index().unwrap_or(0).to_string());
        let parts = self.output.as_ref()?.split("%%").map(|part| {
            part.replace("%j", &job.to_string()).replace("%A", &array).replace("%a", &index)
        });
        Some(parts.collect::<Vec<_>>().join("%"))
    }

    pub fn is_attached(&self) -> bool {
        self.foreground == Some(Foreground::Attached)
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct JobSpec {
    pub name: String,
    pub resources: Resources,
    pub program: Arc<Program>,
    pub after: Vec<Dependency>,
    pub array: Option<Array>,
    pub is_held: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum JobState {
    Pending,
    Running,
    Suspended,
    /// Running on a node that has gone silent. Shown, but never stored.
    Unreachable,
    Completed,
    Failed,
    Cancelled,
    Timeout,
    OutOfMemory,
    NodeFail,
    Preempted,
}

impl JobState {
    pub fn is_finished(self) -> bool {
        !matches!(self, Self::Pending | Self::Running | Self::Suspended | Self::Unreachable)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Pending => "pending",
            Self::Running => "running",
            Self::Suspended => "suspended",
            Self::Unreachable => "unreachable",
            Self::Completed => "completed",
            Self::Failed => "failed",
            Self::Cancelled => "cancelled",
            Self::Timeout => "timeout",
            Self::OutOfMemory => "out_of_memory",
            Self::NodeFail => "node_fail",
            Self::Preempted => "preempted",
        })
    }
}

/// How a node keeps a job's processes together.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Tier {
    CgroupV2,
    CgroupV1,
    #[default]
    ProcessTree,
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CgroupV2 => "cgroup v2",
            Self::CgroupV1 => "cgroup v1",
            Self::ProcessTree => "process tree",
        })
    }
}

#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Usage {
    pub cpu_seconds: Option<f64>,
    /// Anonymous and shared memory, without page cache: comparable with `--mem`.
    pub memory_peak_bytes: Option<u64>,
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    /// An estimate: its share of what its nodes' CPUs and memory drew, and what its GPUs did.
    #[serde(default)]
    pub energy_joules: Option<f64>,
}

impl Usage {
    /// Of two nodes or two tasks together. The peak is the larger one's.
    pub fn plus(self, other: Self) -> Self {
        let sum = |a: Option<u64>, b| a.into_iter().chain(b).reduce(u64::saturating_add);
        let add = |a: Option<f64>, b| a.into_iter().chain(b).reduce(|a, b| a + b);
        Self {
            cpu_seconds: add(self.cpu_seconds, other.cpu_seconds),
            energy_joules: add(self.energy_joules, other.energy_joules),
            memory_peak_bytes: self.memory_peak_bytes.max(other.memory_peak_bytes),
            read_bytes: sum(self.read_bytes, other.read_bytes),
            written_bytes: sum(self.written_bytes, other.written_bytes),
        }
    }
}

/// How an attempt ended on one node, as its keeper saw it, by the node's clock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub state: JobState,
    /// 128 + N after signal N.
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Timestamp,
    pub usage: Usage,
    /// Whether the keeper left a dossier, which goes to history and not through the queue.
    pub has_dossier: bool,
    /// What is wrong with the node, which should take no more jobs.
    pub fault: Option<String>,
}

impl Outcome {
    /// An end at which nothing was measured.
    pub fn unmeasured(state: JobState, reason: impl ToString, ended_at: Timestamp) -> Self {
        let (reason, usage) = (Some(reason.to_string()), Usage::default());
        let (has_dossier, fault) = (false, None);
        Self {
            state,
            exit_code: None,
            reason,
            started_at: None,
            ended_at,
            usage,
            has_dossier,
            fault,
        }
    }

    /// A launch that failed through the node's fault, before anything of the job had run.
    pub fn not_started(fault: String, ended_at: Timestamp) -> Self {
        Self { fault: Some(fault.clone()), ..Self::unmeasured(JobState::NodeFail, fault, ended_at) }
    }
}

/// One node's part of an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Share {
    pub node: Name,
    pub tasks: u32,
    pub cpus: u32,
    pub memory_bytes: Option<u64>,
    pub outcome: Option<Box<Outcome>>,
}

impl Share {
    /// Known once the job has ended on that node.
    pub fn usage(&self) -> Usage {
        self.outcome.as_ref().map(|outcome| outcome.usage).unwrap_or_default()
    }
}

/// How far the tasks of an array have got.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ArrayCounts {
    pub tasks: u32,
    pub throttle: Option<u32>,
    pub running: u32,
    pub completed: u32,
    /// Those that ended in any other way.
    pub failed: u32,
}

/// A job's whole state, without its script and environment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobRecord {
    pub id: JobId,
    /// The decision that last changed it. Readers keep the highest.
    pub revision: Revision,
    pub name: String,
    pub user: User,
    pub resources: Arc<Resources>,
    pub command: String,
    pub folder: String,
    pub output: Option<String>,
    pub state: JobState,
    /// Zero until it first starts.
    pub attempt: u32,
    /// The first is where its script runs.
    pub shares: Vec<Share>,
    /// What it was given, within the range that it asked for.
    pub cpus_per_task: u32,
    /// An array has a record of its own, which sums up its tasks' and is left out of lists.
    pub array: Option<ArrayCounts>,
    pub containment: Option<Tier>,
    pub exit_code: Option<i32>,
    pub reason: Option<String>,
    pub submitted_at: Timestamp,
    pub started_at: Option<Timestamp>,
    pub ended_at: Option<Timestamp>,
    /// Not counting a suspension that is still going on.
    pub suspended_ms: i64,
    pub usage: Usage,
    /// The latest things that were done to this attempt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub events: Vec<Moment>,
    /// The attempts that ran before this one.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub earlier: Vec<Stint>,
    /// For an imported job.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub origin: Option<Box<Origin>>,
}

/// What an attempt held and used before it was requeued.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Stint {
    pub started_at: Timestamp,
    pub ended_at: Timestamp,
    pub suspended_ms: i64,
    pub shares: Vec<Share>,
}

impl JobRecord {
    pub fn nodes(&self) -> Vec<Name> {
        self.shares.iter().map(|share| share.node.clone()).collect()
    }

    pub fn attempt_id(&self) -> AttemptId {
        AttemptId { job: self.id, number: self.attempt }
    }

    /// When each began and ended, as far as its events go back.
    pub fn suspensions(&self) -> Vec<(Timestamp, Option<Timestamp>)> {
        let mut all = Vec::new();
        for Moment { label, at, .. } in &self.events {
            match (&**label, all.last_mut()) {
                (SUSPENDED, _) => all.push((*at, None)),
                (RESUMED, Some((_, end))) => *end = Some(*at),
                _ => {}
            }
        }
        all
    }

    /// The start of a suspension that is still going on.
    pub fn suspended_at(&self) -> Option<Timestamp> {
        (self.state == JobState::Suspended).then(|| Some(self.suspensions().pop()?.0))?
    }

    pub fn elapsed_seconds(&self, now: Timestamp) -> Option<f64> {
        let elapsed =
            self.ended_at.or(self.suspended_at()).unwrap_or(now).duration_since(self.started_at?);
        Some((elapsed.as_millis() as i64 - self.suspended_ms).max(0) as f64 / 1000.0)
    }
}
