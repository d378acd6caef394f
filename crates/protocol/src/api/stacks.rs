//! Queries about a job's sampled call stacks, and their results.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::Name;
use crate::ids::schema::Rfc3339;
use crate::job::stacks::{Activity, CodeKind, Frame, FrameKind, SnapshotTrigger, WallTime};

/// The note on a job whose call stacks are no longer stored.
pub const STACKS_EXPIRED: &str = "The job's call stacks have been deleted to make room for newer \
    jobs' stacks, so the findings that need them are missing too.";

/// Which time is counted.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Clock {
    /// Time on a CPU.
    #[default]
    Cpu,
    /// All the time of the working threads, whether they ran or waited.
    Wall,
}

#[derive(Debug, thiserror::Error)]
#[error("the clock is `cpu` or `wall`")]
pub struct ParseClockError;

impl FromStr for Clock {
    type Err = ParseClockError;

    fn from_str(text: &str) -> Result<Self, ParseClockError> {
        match text {
            "cpu" => Ok(Self::Cpu),
            "wall" => Ok(Self::Wall),
            _ => Err(ParseClockError),
        }
    }
}

impl fmt::Display for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cpu => "cpu",
            Self::Wall => "wall",
        })
    }
}

/// How much of the call tree a report holds.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum TreeSize {
    #[default]
    None,
    /// The few thousand nodes with the most time, for a flame graph. All the lines of a function
    /// share one frame, which names the line with the most time.
    Pruned,
    /// Every node, for an export. Each source line is a frame of its own.
    Whole,
}

/// The part of a job to report on. A field that is absent selects everything.
#[derive(Debug, Clone, Default, PartialEq, Eq, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StackSelection {
    pub rank: Option<u32>,
    /// The thread's place in its process, in order of creation. The main thread is 0.
    pub thread: Option<u32>,
    pub step: Option<String>,
    pub command: Option<String>,
    pub node: Option<Name>,
    #[schemars(with = "Option<Rfc3339>")]
    pub from: Option<Timestamp>,
    #[schemars(with = "Option<Rfc3339>")]
    pub to: Option<Timestamp>,
    pub clock: Clock,
    pub tree: TreeSize,
}

/// Where the selected part of a job spent its time.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StackReport {
    pub clock: Clock,
    /// The selected time on the report's clock, summed over threads. Each function's fractions are
    /// relative to this total.
    pub total_seconds: f64,
    /// The selected time on a CPU, summed over threads.
    pub cpu_seconds: f64,
    /// The start of the sampled part of the selected range. Absent if no sample was selected.
    #[schemars(with = "Option<Rfc3339>")]
    pub from: Option<Timestamp>,
    #[schemars(with = "Option<Rfc3339>")]
    pub to: Option<Timestamp>,
    /// The length of the longest stored interval in the range. An interval that lies only partly in
    /// the range counts in proportion to that part.
    pub resolution_seconds: f64,
    /// What the working threads did. Their times are averaged, so the parts add up to the time for
    /// which the selection ran.
    pub wall_time: WallTime,
    /// The functions, with the most self time first.
    pub functions: Vec<FunctionRow>,
    /// The program's own lines that took the most time, longest first.
    pub program_lines: Vec<ProgramLine>,
    /// The files, with the longest wait first, and then the most bytes.
    pub files: Vec<FileRow>,
    /// The totals of the files directly in each folder, sorted like `files`.
    pub folders: Vec<FileRow>,
    /// The wall time in MPI by call and call site, longest first.
    pub mpi_calls: Vec<MpiCallRow>,
    pub ranks: Vec<RankRow>,
    /// The threads, with working ones first.
    pub threads: Vec<ThreadRow>,
    pub steps: Vec<StepRow>,
    /// The parts of the run between marks. Empty for a job without marks.
    pub phases: Vec<PhaseRow>,
    pub omitted: OmittedRows,
    pub tree: CallTree,
    pub choices: StackChoices,
    /// What could not be sampled, in sentences for the user.
    pub notes: Vec<String>,
}

/// How many rows were cut from the end of each list of a report.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct OmittedRows {
    pub functions: usize,
    pub files: usize,
    pub folders: usize,
    pub mpi_calls: usize,
    pub ranks: usize,
    pub threads: usize,
    pub steps: usize,
    pub phases: usize,
}

/// The time in one function. An inlined function has a row of its own, and a command has none.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct FunctionRow {
    pub name: String,
    pub module: Option<String>,
    pub file: Option<String>,
    /// The line with the most self time, or else the line whose calls took the most time.
    pub line: Option<u32>,
    pub kind: FrameKind,
    pub code: CodeKind,
    /// The share of the selection in which this was the innermost function.
    pub self_fraction: f64,
    /// The share of the selection in which this function was on the stack. Recursion counts once.
    pub total_fraction: f64,
    pub self_seconds: f64,
    pub total_seconds: f64,
}

/// The time in one line of the program's own code, together with the libraries that it called.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ProgramLine {
    /// The innermost frame of a stack that is the program's own.
    pub frame: Frame,
    pub seconds: f64,
    pub fraction: f64,
    /// The function that the line called for over half of that time, if there is one.
    pub callee: Option<String>,
}

/// The use of one file or folder. Amounts are summed over threads.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct FileRow {
    /// The file's or folder's path. A path that ends in `/*` stands for the files under that folder
    /// that have no row of their own.
    pub path: String,
    /// About how many files the row stands for.
    pub file_count: u64,
    pub wait_seconds: f64,
    /// The wait as a share of the wall time of the selected working threads.
    pub wait_fraction: f64,
    /// The bytes read, or null if that is unknown.
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub reads: f64,
    pub writes: f64,
    pub opens: f64,
    pub mean_read_bytes: Option<f64>,
    pub mean_write_bytes: Option<f64>,
    /// The number of opens per second, averaged over the whole selected range.
    pub opens_per_second: f64,
    /// Whether the bytes and counts are estimates. The wait is always sampled.
    pub is_estimate: bool,
    /// The program's function that waited longest for the file or folder, at the line of the call.
    pub function: Option<Frame>,
}

/// The wall time in one MPI call, made from one place.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct MpiCallRow {
    pub name: String,
    /// The innermost of the program's own functions on the stack. If the stack has none, this is
    /// the function that made the MPI call.
    pub call_site: Option<Frame>,
    /// The time, summed over threads.
    pub seconds: f64,
    /// The share of the wall time of the selected working threads.
    pub fraction: f64,
}

/// The totals of a rank, thread, step or phase, within the selection.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct TimeTotals {
    /// The wall time by activity. The parts add up to the time for which the rank, thread, step or
    /// phase ran.
    pub wall_time: WallTime,
    /// The time on a CPU, summed over threads.
    pub cpu_seconds: f64,
    /// The function with the most self time on the report's clock.
    pub top_function: Option<String>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RankRow {
    pub rank: u32,
    pub node: Name,
    pub totals: TimeTotals,
}

/// One thread of a command. Its wall time is the average over the selected ranks.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ThreadRow {
    pub command: String,
    /// The thread's place in its process, in order of creation. Threads that were too many to
    /// record separately share one row, in which this is absent.
    pub thread: Option<u32>,
    pub name: String,
    /// Whether the thread did work. An idle helper thread did not, nor did a parent that only
    /// waited for its children.
    pub is_working: bool,
    pub totals: TimeTotals,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StepRow {
    pub step: String,
    pub totals: TimeTotals,
}

/// The part of a run from one mark to the next.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct PhaseRow {
    /// The label of the mark that began the phase. Absent for the time before the first mark.
    pub label: Option<String>,
    #[schemars(with = "Rfc3339")]
    pub from: Timestamp,
    #[schemars(with = "Rfc3339")]
    pub to: Timestamp,
    pub totals: TimeTotals,
}

/// Call stacks, merged from the outermost frame in. The roots are commands.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct CallTree {
    pub frames: Vec<Frame>,
    /// The nodes in depth-first order, so a parent precedes its children. Wider siblings come first.
    pub nodes: Vec<CallNode>,
    /// Whether narrow nodes were replaced by an `[other]` frame under their parent.
    pub is_pruned: bool,
}

#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct CallNode {
    /// An index into the tree's nodes.
    pub parent: Option<u32>,
    /// An index into the tree's frames.
    pub frame: u32,
    pub self_seconds: f64,
    /// The self time of this node and all those below it.
    pub total_seconds: f64,
    /// The activity with the most of the total time.
    pub activity: Activity,
}

impl CallTree {
    /// Lists each stack that has self time. An item holds the stack's indexes into `frames`, from
    /// the outermost in, and the stack's innermost node.
    pub fn stacks(&self) -> impl Iterator<Item = (Vec<u32>, &CallNode)> {
        let parent_of = |&index: &usize| {
            let parent = self.nodes[index].parent? as usize;
            (parent < index).then_some(parent)
        };
        let leaves = self.nodes.iter().enumerate().filter(|(_, node)| node.self_seconds > 0.0);
        leaves.map(move |(index, node)| {
            let path = std::iter::successors(Some(index), parent_of);
            let mut frames: Vec<u32> = path.map(|index| self.nodes[index].frame).collect();
            frames.reverse();
            (frames, node)
        })
    }
}

/// The values that a selection can take in the whole job, in order.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct StackChoices {
    pub ranks: Vec<u32>,
    pub threads: Vec<u32>,
    pub steps: Vec<String>,
    pub commands: Vec<String>,
    pub nodes: Vec<Name>,
}

/// Where a job's threads were at one moment, on all its nodes.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Snapshot {
    pub trigger: SnapshotTrigger,
    /// When the last of the nodes took its part of the snapshot. For a stall, this is when the
    /// stall was last seen.
    #[schemars(with = "Rfc3339")]
    pub at: Timestamp,
    /// When a thread on one of `nodes` last computed or used storage.
    #[schemars(with = "Rfc3339")]
    pub progressed_at: Timestamp,
    /// The nodes that contributed to the snapshot. A stall may have affected only some of the job's
    /// nodes.
    pub nodes: Vec<Name>,
    /// The threads, grouped by stack. Groups of ranks come first, and groups of main threads come
    /// before those of other threads.
    pub groups: Vec<StackGroup>,
    /// How many threads are in no group. These are idle helpers, parents that only waited, and
    /// threads that were cut to limit the snapshot's size.
    pub omitted_threads: usize,
    /// Which of a running job's nodes did not answer, in sentences for the user.
    #[serde(default)]
    pub notes: Vec<String>,
}

/// The threads of one command that had the same stack.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct StackGroup {
    /// The threads' ranks, in order. Empty for processes without a rank.
    pub ranks: Vec<u32>,
    /// The functions' names, from the outermost in.
    pub frames: Vec<String>,
    /// The same frames, with their files and lines.
    pub locations: Vec<Frame>,
    pub command: String,
    /// The threads' places in their processes, in order and without repeats. The main thread is 0.
    pub threads: Vec<u32>,
    pub thread_count: usize,
    pub nodes: Vec<Name>,
    pub activity: Activity,
    /// The shortest time that one of the threads had been waiting in this call.
    pub waited_seconds: f64,
}
