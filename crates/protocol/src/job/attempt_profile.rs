//! What a supervisor records about one attempt on its node, apart from samples and usage totals.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use bytes::Bytes;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::Usage;
use super::steps::{StepLog, StepSignal};
use crate::ids::AttemptId;
use crate::ids::address::Address;
use crate::ids::schema::Rfc3339;

pub const MAX_LABEL_BYTES: usize = 200;
pub const MAX_ATTEMPT_PROFILE_BYTES: usize = 4 << 20;

/// CPU time, split by whose code was running. It is estimated by sampling call stacks.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TimeSplit {
    pub program_seconds: f64,
    /// Time in MPI, including the system calls and C library calls that MPI made.
    pub mpi_seconds: f64,
    pub maths_seconds: f64,
    pub libraries_seconds: f64,
    pub kernel_seconds: f64,
}

impl TimeSplit {
    pub const LABELS: [&str; 5] =
        ["the program", "MPI", "maths libraries", "other libraries", "the kernel"];

    /// The five times, in field order.
    pub fn parts_mut(&mut self) -> [&mut f64; 5] {
        let Self { program_seconds, mpi_seconds, maths_seconds, libraries_seconds, kernel_seconds } =
            self;
        [program_seconds, mpi_seconds, maths_seconds, libraries_seconds, kernel_seconds]
    }

    pub fn parts(mut self) -> [f64; 5] {
        self.parts_mut().map(|seconds| *seconds)
    }

    pub fn total(&self) -> f64 {
        self.parts().iter().sum()
    }
}

/// How a set of threads spent their time.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct TimeBreakdown {
    pub sampled: TimeSplit,
    /// The sampled and blocked time of only the threads that call MPI, which excludes a rank's worker
    /// threads.
    pub mpi_callers_seconds: f64,
    /// The time for which threads were asleep inside MPI calls.
    pub mpi_wait_seconds: f64,
    pub cpu_wait_seconds: f64,
    pub io_wait_seconds: f64,
}

impl TimeBreakdown {
    pub fn mpi_fraction(&self) -> Option<f64> {
        (self.mpi_callers_seconds > 0.0)
            .then(|| (self.sampled.mpi_seconds + self.mpi_wait_seconds) / self.mpi_callers_seconds)
    }
}

impl AddAssign for TimeBreakdown {
    fn add_assign(&mut self, other: Self) {
        let parts = self.sampled.parts_mut().into_iter().zip(other.sampled.parts());
        for (ours, theirs) in parts {
            *ours += theirs;
        }
        self.mpi_callers_seconds += other.mpi_callers_seconds;
        self.mpi_wait_seconds += other.mpi_wait_seconds;
        self.cpu_wait_seconds += other.cpu_wait_seconds;
        self.io_wait_seconds += other.io_wait_seconds;
    }
}

/// The two families of MPI. A program built for one does not work with the other's launcher.
/// `anthill run` is an MPICH-style launcher.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum MpiFamily {
    Mpich,
    OpenMpi,
}

/// What the processes of one rank used on one node, summed over all steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankUsage {
    pub rank: u32,
    pub cpu_seconds: f64,
    pub memory_peak_bytes: u64,
    #[serde(rename = "effort")]
    pub breakdown: TimeBreakdown,
    pub mpi: Option<MpiFamily>,
    /// The launcher's family, set only if it started a program of the other family.
    pub wrong_launcher: Option<MpiFamily>,
}

impl RankUsage {
    /// The rank's CPU time outside MPI.
    pub fn work_seconds(&self) -> f64 {
        let sampled = &self.breakdown.sampled;
        self.cpu_seconds * (1.0 - sampled.mpi_seconds / sampled.total().max(f64::MIN_POSITIVE))
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum TimelineEventKind {
    Step,
    /// A label that the user added with `anthill mark`.
    Mark,
    /// Something that was done to the job.
    Event,
    /// A reaction's annotation.
    Alert,
}

/// An event on a job's timeline.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TimelineEvent {
    pub kind: TimelineEventKind,
    pub label: String,
    #[schemars(with = "Rfc3339")]
    pub at: Timestamp,
    /// The end time, for a step that has ended.
    #[schemars(with = "Option<Rfc3339>")]
    pub until: Option<Timestamp>,
}

/// One node's profile of an attempt: its ranks, commands, timeline and the end of its log.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct AttemptProfile {
    /// The time of all the attempt's processes, whether or not they have a rank.
    #[serde(rename = "effort")]
    pub breakdown: TimeBreakdown,
    pub mpi: Option<MpiFamily>,
    pub ranks: Vec<RankUsage>,
    /// The CPU seconds of the busiest commands, by command name.
    pub commands: BTreeMap<String, f64>,
    #[serde(rename = "moments")]
    pub timeline: Vec<TimelineEvent>,
    /// Why call stacks could not be sampled.
    pub unsampled: Option<String>,
    pub output_tail: Option<String>,
    pub pauses: Pauses,
    /// False if the supervisor is from the first release, which underweighted samples taken after a
    /// thread's first 20 s.
    pub has_correct_weights: bool,
    /// The job's peak memory so far, including spikes between the agent's samples.
    pub memory_peak_bytes: Option<u64>,
    /// Bytes read and written on parallel file systems that the kernel did not count as storage I/O.
    pub uncounted_io_bytes: [u64; 2],
    /// Whether the job may have moved more bytes on parallel file systems than are counted, because
    /// they could not be told apart from its other traffic.
    pub has_omitted_io: bool,
    /// Whether the kernel killed a process for memory while the job was below its own limit.
    pub was_killed_below_limit: bool,
    /// The job's steps. While the job runs, the agent adds these when it is asked for the profile.
    #[serde(skip_serializing_if = "StepLog::is_empty")]
    pub steps: StepLog,
    /// Whether the agent asked a running job's supervisor for its steps, and had no answer.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub lacks_steps: bool,
}

/// How long a supervisor has kept its job frozen, by cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pauses {
    /// Time frozen for the machine's owner. Set only on a workstation.
    pub owner_seconds: Option<f64>,
    /// Time frozen while other jobs had their time slices on the same CPUs.
    pub turns_seconds: f64,
}

/// A collector's query to an agent about jobs that are still running.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum AgentQuery {
    #[serde(rename = "Dossier")]
    AttemptProfile {
        attempt: AttemptId,
        with_output: bool,
    },
    Totals,
    /// Has the supervisor save its stack profile now, with a snapshot of this moment.
    StackProfile(AttemptId),
    SignalStep(AttemptId, StepSignal),
    /// Starts a step daemon with this credential, for an attempt that began without one.
    OpenStepDaemon(AttemptId, Bytes),
}

/// An agent's reply to an [`AgentQuery`].
#[derive(Debug, Serialize, Deserialize)]
pub enum AgentReply {
    #[serde(rename = "Dossier")]
    AttemptProfile(Option<Box<AttemptProfile>>),
    Totals(Vec<(AttemptId, Usage)>),
    /// The encoded profile, or `None` if the supervisor did not save a new one.
    StackProfile(Option<Bytes>),
    /// Whether the step was running on the node, or `None` if the supervisor did not answer.
    SignalStep(Option<bool>),
    /// Where the step daemon listens. The agent's collector replaces the host with the address
    /// that the agent connected from.
    StepDaemon(Option<Address>),
}
