//! What a keeper has seen of one attempt on its node, besides its samples and its totals.

use std::collections::BTreeMap;
use std::ops::AddAssign;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::job::Usage;
use crate::{AttemptId, Rfc3339};

pub const MAX_LABEL_BYTES: usize = 200;
pub const MAX_DOSSIER_BYTES: usize = 4 << 20;

/// CPU time by whose code was running, from samples of the instruction pointer.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct TimeSplit {
    pub program_seconds: f64,
    /// With the system calls and the C library's work that MPI asked for.
    pub mpi_seconds: f64,
    pub maths_seconds: f64,
    pub libraries_seconds: f64,
    pub kernel_seconds: f64,
}

impl TimeSplit {
    pub const OWNERS: [&str; 5] =
        ["the program", "MPI", "maths libraries", "other libraries", "the kernel"];

    /// In the order of the fields.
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

/// Where the time of some threads went.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Effort {
    pub sampled: TimeSplit,
    /// The sampled time of those threads that call MPI, which leaves out a rank's workers.
    pub mpi_callers_seconds: f64,
    pub cpu_wait_seconds: f64,
    pub io_wait_seconds: f64,
}

impl Effort {
    pub fn mpi_fraction(&self) -> Option<f64> {
        (self.mpi_callers_seconds > 0.0)
            .then(|| self.sampled.mpi_seconds / self.mpi_callers_seconds)
    }
}

impl AddAssign for Effort {
    fn add_assign(&mut self, other: Self) {
        let parts = self.sampled.parts_mut().into_iter().zip(other.sampled.parts());
        parts.for_each(|(ours, theirs)| *ours += theirs);
        self.mpi_callers_seconds += other.mpi_callers_seconds;
        self.cpu_wait_seconds += other.cpu_wait_seconds;
        self.io_wait_seconds += other.io_wait_seconds;
    }
}

/// The two families of MPI, of which neither's programs understand the other's launcher.
/// `anthill run` is a launcher of MPICH's.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Mpi {
    Mpich,
    OpenMpi,
}

/// What the processes with one rank used on one node, over all steps.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct RankUsage {
    pub rank: u32,
    pub cpu_seconds: f64,
    pub memory_peak_bytes: u64,
    pub effort: Effort,
    pub mpi: Option<Mpi>,
    /// Set only if it started a program of the other family.
    pub wrong_launcher: Option<Mpi>,
}

impl RankUsage {
    /// Its CPU time outside MPI.
    pub fn work_seconds(&self) -> f64 {
        let sampled = &self.effort.sampled;
        self.cpu_seconds * (1.0 - sampled.mpi_seconds / sampled.total().max(f64::MIN_POSITIVE))
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum MomentKind {
    Step,
    /// The user's own, from `anthill mark`.
    Mark,
    /// What was done to the job.
    Event,
    /// A reaction's annotation.
    Alert,
}

/// Something on a job's timeline.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Moment {
    pub kind: MomentKind,
    pub label: String,
    #[schemars(with = "Rfc3339")]
    pub at: Timestamp,
    /// For a step that has ended.
    #[schemars(with = "Option<Rfc3339>")]
    pub until: Option<Timestamp>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Dossier {
    /// Of all its processes, with a rank or not.
    pub effort: Effort,
    pub mpi: Option<Mpi>,
    pub ranks: Vec<RankUsage>,
    /// The CPU seconds of the busiest, by name.
    pub commands: BTreeMap<String, f64>,
    pub moments: Vec<Moment>,
    /// Why the instruction pointer could not be sampled.
    pub unsampled: Option<String>,
    pub output_tail: Option<String>,
    pub pauses: Pauses,
    /// False from a keeper of the first release, which gave too little weight to the samples
    /// that it took after a thread's first 20 s.
    pub has_correct_weights: bool,
    /// The job's peak so far, with the spikes that fell between the agent's samples.
    pub memory_peak_bytes: Option<u64>,
    /// Bytes read and written on parallel file systems that the kernel did not count as storage I/O.
    pub uncounted_io_bytes: [u64; 2],
    /// Whether the kernel killed a process for memory while the job was below its own limit.
    pub was_killed_below_limit: bool,
}

/// For how long a keeper has had its job frozen, by cause.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pauses {
    /// Only on a workstation.
    pub owner_seconds: Option<f64>,
    /// For others' turns on its CPUs.
    pub turns_seconds: f64,
}

/// What a collector may ask an agent about jobs that are still running.
#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub enum Inquiry {
    Dossier { attempt: AttemptId, with_output: bool },
    Totals,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Testimony {
    Dossier(Option<Box<Dossier>>),
    Totals(Vec<(AttemptId, Usage)>),
}
