//! The options of a job that findings can give advice about, and how each is written.

use anthill_protocol::api::view::JobView;
use anthill_protocol::job::resources::Resources;
use serde::{Deserialize, Serialize};

const MIB: u64 = 1 << 20;
const GIB: u64 = 1 << 30;
const HOUR: u64 = 3600;
/// The largest value that is advised for any option. No cluster accepts more, so larger values are
/// cut to this.
const MAX_AMOUNT: f64 = (1_u64 << 50) as f64;

/// The notation that a job was submitted in.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Dialect {
    Anthill,
    Slurm,
}

impl Dialect {
    pub(super) fn of(job: &JobView) -> Self {
        let is_slurm = job.requested.slurm.is_some() || job.slurm_id.is_some();
        if is_slurm { Self::Slurm } else { Self::Anthill }
    }
}

/// An option that advice can change. Changes are applied in the order listed here, because the
/// number of tasks defaults to the number of nodes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum JobOption {
    Nodes,
    Tasks,
    Cpus,
    Gpus,
    /// Memory for each node or for each CPU, whichever the job has.
    Memory,
    Time,
    Exclusive,
}

impl JobOption {
    /// The option's value in a request, if it has one.
    pub(super) fn get(self, request: &Resources) -> Option<u64> {
        match self {
            Self::Nodes => request.nodes.map(u64::from),
            Self::Tasks => Some(request.counted_tasks().into()),
            Self::Cpus => Some(request.counted_cpus().into()),
            Self::Gpus => Some(request.gpus.into()),
            Self::Memory => request.memory_per_cpu_bytes.or(request.memory_bytes),
            Self::Time => request.time_seconds,
            Self::Exclusive => Some(request.exclusive.into()),
        }
    }

    pub(super) fn set(self, request: &mut Resources, value: u64) {
        let count = u32::try_from(value).unwrap_or(u32::MAX);
        match self {
            Self::Nodes => request.nodes = Some(count),
            Self::Tasks => request.tasks = Some(count),
            Self::Cpus => {
                request.cpus = Some(count);
                request.max_cpus = None;
                request.shares_cpus = false;
            }
            Self::Gpus => request.gpus = count,
            Self::Memory if request.memory_per_cpu_bytes.is_some() => {
                request.memory_per_cpu_bytes = Some(value);
            }
            Self::Memory => request.memory_bytes = Some(value),
            Self::Time => request.time_seconds = Some(value),
            Self::Exclusive => request.exclusive = value > 0,
        }
    }

    /// The smallest difference between two values that are worth advising.
    pub(super) fn step(self) -> u64 {
        if self == Self::Memory { 64 * MIB } else { 1 }
    }

    /// Rounds up to a figure that a user would type.
    pub(super) fn round_up(self, amount: f64) -> u64 {
        let amount = amount.min(MAX_AMOUNT).ceil().max(1.0) as u64;
        match self {
            Self::Memory if amount > 4 * GIB - MIB => amount.next_multiple_of(GIB),
            Self::Time if amount > 4 * HOUR - 60 => amount.next_multiple_of(HOUR),
            Self::Time => amount.next_multiple_of(60),
            Self::Exclusive => 1,
            _ => amount.next_multiple_of(self.step()),
        }
    }

    /// Writes the option with a value, as it would be added to `request`.
    pub(super) fn text(self, value: u64, request: &Resources, dialect: Dialect) -> String {
        let is_slurm = dialect == Dialect::Slurm;
        match self {
            Self::Nodes => format!("--nodes {value}"),
            Self::Tasks if is_slurm => format!("--ntasks {value}"),
            Self::Tasks => format!("--tasks {value}"),
            Self::Cpus if is_slurm => format!("--cpus-per-task {value}"),
            Self::Cpus => format!("--cpus {value}"),
            Self::Gpus if is_slurm => format!("--gpus-per-node {value}"),
            Self::Gpus => format!("--gpus {value}"),
            Self::Memory if request.memory_per_cpu_bytes.is_some() => {
                format!("--mem-per-cpu {}", size_text(value))
            }
            Self::Memory => format!("--mem {}", size_text(value)),
            Self::Time if is_slurm => format!("--time {}", anthill_slurm::time::long_time(value)),
            Self::Time => format!("--time {}", time_text(value)),
            Self::Exclusive => "--exclusive".into(),
        }
    }
}

fn size_text(bytes: u64) -> String {
    if bytes >= 4 * GIB && bytes.is_multiple_of(GIB) {
        return format!("{}G", bytes / GIB);
    }
    format!("{}M", bytes.div_ceil(MIB))
}

fn time_text(seconds: u64) -> String {
    if seconds >= 4 * HOUR && seconds.is_multiple_of(HOUR) {
        format!("{}h", seconds / HOUR)
    } else if seconds.is_multiple_of(60) {
        format!("{}m", seconds / 60)
    } else {
        format!("{seconds}s")
    }
}
