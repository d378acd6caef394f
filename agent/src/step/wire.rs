//! What a step's conductor and a porter say to each other.

use std::collections::BTreeSet;

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use crate::job_dir::Spawn;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
pub(super) type Line = Box<dyn Stream>;

/// The size of a step. With none given, it has the job's own layout.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Want {
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    pub cpus: Option<u32>,
    pub on: BTreeSet<Name>,
    /// Whether it takes CPUs that other steps hold, and more than the job has.
    pub overlaps: bool,
    /// Without `cpus`, whether its tasks divide all the CPUs of their nodes, as `srun`'s do.
    #[serde(default)]
    pub spreads: bool,
}

#[derive(Debug, Clone, Copy, Serialize, Deserialize)]
pub struct WindowSize {
    pub rows: u16,
    pub columns: u16,
}

/// The first message on a line.
#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    /// To the first node. [`Seating`]s come back, and the seats are held until a [`Farewell`] has
    /// been answered or the line closes. A step that `owns` its job ends that too.
    Reserve { want: Want, owns: bool },
    /// To the first node of an attached job, which then lasts until a [`Farewell`].
    Own,
    /// [`Down`]s follow, and [`Up`]s come back.
    Start(Box<Start>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Seating {
    Waiting,
    Refused(String),
    Granted { step: u64, places: Vec<Place> },
}

/// A step's tasks on one node.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Place {
    pub(super) share: usize,
    /// Each task's, among the job's CPUs there.
    pub(super) seats: Vec<Vec<u32>>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Farewell {
    pub(super) exit_code: i32,
    pub(super) reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Start {
    pub(super) program: Program,
    pub(super) tasks: Vec<Spawn>,
    /// Whether the first of these has the step's input. No other task has any.
    pub(super) has_input: bool,
    pub(super) terminal: Option<WindowSize>,
    /// Whether to pass on whole lines, so that those of different tasks do not mix.
    pub(super) by_lines: bool,
    pub(super) labels: bool,
    #[serde(default)]
    pub(super) label_width: usize,
    /// For a step of `srun`, the number of the first task. A daemon of `mpirun` has one, and no rank.
    #[serde(default)]
    pub(super) first_number: Option<u32>,
    /// For each task, the files that take its output and errors in place of the conductor.
    #[serde(default)]
    pub(super) files: Vec<[Option<String>; 2]>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Down {
    /// Empty at the end. The next waits for [`Up::InputTaken`].
    Input(Bytes),
    Signal(u8),
    Resize(WindowSize),
    Pmi {
        task: usize,
        line: String,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum Up {
    Output {
        is_error: bool,
        bytes: Bytes,
    },
    InputTaken,
    Pmi {
        task: usize,
        line: String,
    },
    /// With its wait status, after all its output.
    Exit {
        task: usize,
        status: i32,
    },
}
