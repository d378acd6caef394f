//! The terms in which call stacks are recorded: frames, activities and snapshots.

use std::ops::{AddAssign, Index, IndexMut};

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::Name;
use crate::ids::schema::Rfc3339;

/// The most bytes in one node's encoded stack profile.
pub const MAX_STACK_PROFILE_BYTES: usize = 2 << 20;

/// What a thread was doing.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum Activity {
    Computing,
    /// Inside an MPI call, whether spinning or asleep.
    Mpi,
    /// Waiting for other threads: blocked on a lock, or spinning in an OpenMP runtime.
    Threads,
    /// In a system call on a file, or blocked on a page fault.
    Storage,
    Network,
    Sleep,
    /// Ready to run, but without a CPU.
    CpuWait,
    Gpu,
    /// Waiting for a child process, a pipe or a terminal.
    Processes,
    /// Frozen or stopped.
    Suspended,
}

impl Activity {
    pub const ALL: [Self; 10] = [
        Self::Computing,
        Self::Mpi,
        Self::Threads,
        Self::Storage,
        Self::Network,
        Self::Sleep,
        Self::CpuWait,
        Self::Gpu,
        Self::Processes,
        Self::Suspended,
    ];

    pub fn label(self) -> &'static str {
        match self {
            Self::Computing => "computing",
            Self::Mpi => "MPI",
            Self::Threads => "waiting for other threads",
            Self::Storage => "storage",
            Self::Network => "network",
            Self::Sleep => "sleep",
            Self::CpuWait => "waiting for a CPU",
            Self::Gpu => "waiting for a GPU",
            Self::Processes => "waiting for other processes or input",
            Self::Suspended => "suspended",
        }
    }
}

/// Wall time, split by activity.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct WallTime {
    pub computing_seconds: f64,
    pub mpi_seconds: f64,
    pub threads_seconds: f64,
    pub storage_seconds: f64,
    pub network_seconds: f64,
    pub sleep_seconds: f64,
    pub cpu_wait_seconds: f64,
    pub gpu_seconds: f64,
    pub processes_seconds: f64,
    pub suspended_seconds: f64,
}

impl WallTime {
    pub fn total(&self) -> f64 {
        Activity::ALL.iter().map(|&activity| self[activity]).sum()
    }
}

/// Borrows the field of a [`WallTime`] that belongs to an activity.
macro_rules! field_of {
    ($activity:expr, $($borrow:tt)+) => {
        match $activity {
            Activity::Computing => $($borrow)+.computing_seconds,
            Activity::Mpi => $($borrow)+.mpi_seconds,
            Activity::Threads => $($borrow)+.threads_seconds,
            Activity::Storage => $($borrow)+.storage_seconds,
            Activity::Network => $($borrow)+.network_seconds,
            Activity::Sleep => $($borrow)+.sleep_seconds,
            Activity::CpuWait => $($borrow)+.cpu_wait_seconds,
            Activity::Gpu => $($borrow)+.gpu_seconds,
            Activity::Processes => $($borrow)+.processes_seconds,
            Activity::Suspended => $($borrow)+.suspended_seconds,
        }
    };
}

impl Index<Activity> for WallTime {
    type Output = f64;

    fn index(&self, activity: Activity) -> &f64 {
        field_of!(activity, &self)
    }
}

impl IndexMut<Activity> for WallTime {
    fn index_mut(&mut self, activity: Activity) -> &mut f64 {
        field_of!(activity, &mut self)
    }
}

impl AddAssign for WallTime {
    fn add_assign(&mut self, other: Self) {
        for activity in Activity::ALL {
            self[activity] += other[activity];
        }
    }
}

#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum FrameKind {
    /// The process's command, which is the root of each of its stacks.
    Command,
    Native,
    /// A function that the compiler inlined into the frame before it.
    Inlined,
    Python,
    /// Code that was compiled at run time, and named in a perf map.
    Jit,
    /// A label in brackets that takes the place of real frames, such as `[page faults]` or `[not
    /// sampled]`.
    Note,
}

/// Whose code a frame is.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
#[serde(rename_all = "snake_case")]
pub enum CodeKind {
    /// The executable, or a Python file outside the installed packages.
    Program,
    Mpi,
    Maths,
    Library,
    /// The C library, an OpenMP runtime or an interpreter.
    Runtime,
}

/// One function in a call stack, at one source line.
#[derive(
    Debug, Clone, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize, JsonSchema,
)]
pub struct Frame {
    /// The demangled name without parameters, or `FILE+0xOFFSET` for code that has no symbol.
    pub name: String,
    /// The file name of the executable or library. For a Python frame, its top-level package.
    pub module: Option<String>,
    /// The source file.
    pub file: Option<String>,
    pub line: Option<u32>,
    pub kind: FrameKind,
    pub code: CodeKind,
}

/// Why a snapshot was taken.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum SnapshotTrigger {
    Request,
    /// No thread on the node had computed or used storage for some time.
    Stall,
    /// The job was about to be stopped at its time limit.
    Timeout,
}

/// Where one thread was when a snapshot was taken.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ThreadStack {
    pub rank: Option<u32>,
    pub command: String,
    /// The thread's place in its process, in order of creation. The main thread is 0.
    pub thread: u32,
    pub activity: Activity,
    /// The frames, from the outermost in, without the command.
    pub frames: Vec<Frame>,
    /// How long the thread had been waiting in the same call. Zero if it was computing.
    pub waited_seconds: f64,
}

/// Where a job's threads on one node were at one moment.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct NodeSnapshot {
    pub node: Name,
    pub trigger: SnapshotTrigger,
    /// When the snapshot was taken. A stall's snapshot is retaken while the stall lasts, so this is
    /// also when the stall was last seen.
    #[schemars(with = "Rfc3339")]
    pub at: Timestamp,
    /// When any thread on the node last computed or used storage.
    #[schemars(with = "Rfc3339")]
    pub progressed_at: Timestamp,
    pub threads: Vec<ThreadStack>,
}
