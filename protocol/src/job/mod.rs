//! A job: its program, where it runs, and what became of it.

mod record;

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

pub use self::record::{JobRecord, Stint};
use crate::Name;
use crate::resources::{Array, Dependency, Resources};

/// The labels of two of a job's events.
pub const SUSPENDED: &str = "suspended";
pub const RESUMED: &str = "resumed";
/// Follows the node's name in the `reason` of a job that was killed below its own memory limit.
pub const NODE_OUT_OF_MEMORY: &str = "ran out of memory";

pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// For the arguments and the environment together.
pub const MAX_ARGUMENT_BYTES: usize = 2 << 20;

/// The program's name, which other users may see, from the first word of a command. That word can
/// hold a whole command line that was quoted by mistake, or a `VARIABLE=value`.
pub fn program_name(first_word: &str) -> &str {
    let head = first_word.split('=').next().unwrap_or_default();
    let is_path = head.starts_with(['/', '.']);
    let path = head.split(if is_path { " -" } else { " " }).next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default()
}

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
    /// The job's log, from `folder`. This and the next two are [patterns](crate::pattern).
    pub output: Option<String>,
    /// Without it, errors go where output does.
    #[serde(default)]
    pub errors: Option<String>,
    #[serde(default)]
    pub input: Option<String>,
    /// Whether files that are there already are added to.
    #[serde(default)]
    pub appends: bool,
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
    /// Whether it was a signal, and not the program's own choice of such a code.
    #[serde(default)]
    pub was_signalled: bool,
    pub reason: Option<String>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Timestamp,
    pub usage: Usage,
    /// Whether the keeper left a dossier, which goes to history and not through the queue.
    pub has_dossier: bool,
    /// False from a keeper of the first release, whose time in MPI can be far too low.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_correct_weights: bool,
    /// What is wrong with the node, which should take no more jobs.
    pub fault: Option<String>,
    #[serde(default)]
    pub delays: Delays,
}

/// What kept an attempt from computing on one node. Waits are summed over threads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Delays {
    /// The node may have suspended it, or slept, with no collector in reach.
    pub suspended_ms: u64,
    pub io_seconds: f32,
    pub mpi_seconds: f32,
}

impl Outcome {
    /// An end at which nothing was measured.
    pub fn unmeasured(state: JobState, reason: impl ToString, ended_at: Timestamp) -> Self {
        let (reason, usage) = (Some(reason.to_string()), Usage::default());
        let (has_dossier, fault) = (false, None);
        Self {
            state,
            exit_code: None,
            was_signalled: false,
            reason,
            started_at: None,
            ended_at,
            usage,
            has_dossier,
            has_correct_weights: false,
            fault,
            delays: Delays::default(),
        }
    }

    /// Whether the keeper or its node was lost. Any usage is then as of the last sample, and not of
    /// the end.
    pub fn is_unwitnessed(&self) -> bool {
        self.state == JobState::NodeFail && !self.has_dossier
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
