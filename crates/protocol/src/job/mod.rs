//! Jobs: the program to run, where it runs, and how it ended.

pub mod attempt_profile;
pub mod change;
pub mod choices;
pub mod clock_step;
pub mod launch;
pub mod licenses;
pub mod log_text;
pub mod pattern;
pub mod placement;
pub mod record;
pub mod resources;
pub mod slurm;
pub mod stacks;
pub mod steps;
pub mod time_sharing;

use std::ffi::OsString;
use std::fmt;
use std::sync::Arc;

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::Name;
use resources::{Array, Dependency, Resources};

pub use record::{JobRecord, PastAttempt};

/// The timeline labels for a job's suspension and resumption.
pub const SUSPENDED: &str = "suspended";
pub const RESUMED: &str = "resumed";
/// The `reason` of a job whose real end is unknown, because a recovery lost it.
pub const LOST_IN_RECOVERY: &str = "its outcome was lost when the queue was recovered";
/// The text after the node's name in the `reason` of a job that was killed while below its own
/// memory limit.
pub const NODE_OUT_OF_MEMORY: &str = "ran out of memory";

pub const MAX_NAME_BYTES: usize = 256;
pub const MAX_SCRIPT_BYTES: usize = 4 << 20;
/// The limit on the combined size of the arguments and the environment.
pub const MAX_ARGUMENT_BYTES: usize = 2 << 20;

/// Extracts the program's name from the first word of a command. Other users may see the name, so
/// the rest is dropped: the word can hold a `VARIABLE=value`, or a whole command line that was
/// quoted by mistake.
pub fn program_name(first_word: &str) -> &str {
    let head = first_word.split('=').next().unwrap_or_default();
    let is_path = head.starts_with(['/', '.']);
    let path = head.split(if is_path { " -" } else { " " }).next().unwrap_or_default();
    path.rsplit('/').next().unwrap_or_default()
}

/// The resource limits (rlimits) that a job inherits from its submitter.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rlimit {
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
    #[serde(rename = "folder")]
    pub dir: OsString,
    pub umask: u32,
    pub environment: Vec<(OsString, OsString)>,
    pub limits: Vec<(Rlimit, u64)>,
    /// The path of the job's log, relative to `dir`. This, `errors` and `input` are file name
    /// patterns.
    pub output: Option<String>,
    /// The path for standard error. By default it goes to the same file as `output`.
    pub errors: Option<String>,
    pub input: Option<String>,
    /// Whether to append to existing output files instead of truncating them.
    pub appends: bool,
    pub foreground: Option<Foreground>,
}

/// How the submitting command stays connected to a foreground job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub enum Foreground {
    /// The submitting command, such as `anthill run`, is on the job's machine, and passes its
    /// standard streams over this abstract Unix socket.
    Handover(String),
    /// The submitting command runs the program as a step, from any machine, and the job ends when
    /// that step does.
    Attached,
}

impl Program {
    pub fn is_attached(&self) -> bool {
        self.foreground == Some(Foreground::Attached)
    }
}

/// Everything that a user submits for a job.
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
    /// The job is running on a node that has stopped reporting. This state is shown but never
    /// stored.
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

/// The mechanism that a node uses to track and contain a job's processes.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum ContainmentTier {
    CgroupV2,
    CgroupV1,
    #[default]
    ProcessTree,
}

impl fmt::Display for ContainmentTier {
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
    /// An estimate: the job's share of the energy used by its nodes' CPUs and memory, plus that of
    /// its GPUs.
    pub energy_joules: Option<f64>,
}

impl Usage {
    /// Combines the usage of two nodes or two tasks. Totals are summed, and the memory peak is the
    /// larger of the two.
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

/// How an attempt ended on one node, as reported by its supervisor. Times are from the node's
/// clock.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Outcome {
    pub state: JobState,
    /// The exit code, which is 128 + N after signal N.
    pub exit_code: Option<i32>,
    /// Whether a signal ended the program, as opposed to the program exiting with such a code
    /// itself.
    pub was_signalled: bool,
    pub reason: Option<String>,
    pub started_at: Option<Timestamp>,
    pub ended_at: Timestamp,
    pub usage: Usage,
    /// Whether the supervisor left an attempt profile. The profile is sent to history separately,
    /// not through consensus.
    #[serde(rename = "has_dossier")]
    pub has_attempt_profile: bool,
    /// Whether the node sent a final stack profile with this outcome. The collector that receives
    /// the outcome fills this in.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_stack_profile: bool,
    /// False if the supervisor is from the first release, which could greatly underestimate time in
    /// MPI.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub has_correct_weights: bool,
    /// A fault of the node that should stop it from taking more jobs.
    pub fault: Option<String>,
    pub delays: Delays,
    /// How far the node's clock was ahead of the collectors', if that is known. The collector that
    /// receives the outcome fills this in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub clock_skew_seconds: Option<i64>,
}

/// The time that an attempt spent not computing on one node. Waits are summed over threads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub struct Delays {
    /// Time suspended, as measured by the node. The node may have suspended the job, or slept,
    /// while no collector was reachable.
    pub suspended_ms: u64,
    pub io_seconds: f32,
    pub mpi_seconds: f32,
}

impl Outcome {
    /// An outcome with no measured usage.
    pub fn unmeasured(state: JobState, reason: impl ToString, ended_at: Timestamp) -> Self {
        let reason = Some(reason.to_string());
        let usage = Usage::default();
        let has_attempt_profile = false;
        let fault = None;
        Self {
            state,
            exit_code: None,
            was_signalled: false,
            reason,
            started_at: None,
            ended_at,
            usage,
            has_attempt_profile,
            has_stack_profile: false,
            has_correct_weights: false,
            fault,
            delays: Delays::default(),
            clock_skew_seconds: None,
        }
    }

    /// Whether the supervisor or its node was lost. Any usage then dates from the last sample, not
    /// from the job's end.
    pub fn is_lost(&self) -> bool {
        self.state == JobState::NodeFail && !self.has_attempt_profile
    }

    /// The outcome of a launch that failed because of the node, before any of the job had run.
    pub fn not_started(fault: String, ended_at: Timestamp) -> Self {
        Self { fault: Some(fault.clone()), ..Self::unmeasured(JobState::NodeFail, fault, ended_at) }
    }
}

/// One node's part of an attempt.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct NodeShare {
    pub node: Name,
    pub tasks: u32,
    pub cpus: u32,
    pub memory_bytes: Option<u64>,
    pub outcome: Option<Box<Outcome>>,
}

impl NodeShare {
    /// The usage on this node, which is empty until the job has ended there.
    pub fn usage(&self) -> Usage {
        self.outcome.as_ref().map(|outcome| outcome.usage).unwrap_or_default()
    }
}

/// The progress of an array's tasks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct ArrayCounts {
    pub tasks: u32,
    pub throttle: Option<u32>,
    pub running: u32,
    pub completed: u32,
    /// Tasks that ended in any state other than completed.
    pub failed: u32,
}
