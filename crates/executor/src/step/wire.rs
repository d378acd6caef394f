//! The messages between a step launcher and a step daemon.

use std::collections::BTreeSet;

use anthill_protocol::Name;
use anthill_protocol::job::Program;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};

use super::pmix::{PmixOffer, PmixReply, PmixRequest};
use super::settings::StepSettings;
use crate::attempt::job_dir::SpawnRequest;
use crate::os::terminal::WindowSize;

pub(super) trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}
impl<T: AsyncRead + AsyncWrite + Send + Unpin> Stream for T {}
pub(super) type StepConnection = Box<dyn Stream>;

/// The resources that a step requests. If no size is given, the step has the job's own layout.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct StepRequest {
    pub nodes: Option<u32>,
    pub tasks: Option<u32>,
    pub cpus: Option<u32>,
    pub on: BTreeSet<Name>,
    /// Whether the step may use CPUs that other steps hold, and more CPUs than the job has.
    pub overlaps: bool,
    /// Whether, when `cpus` is unset, the tasks divide all the CPUs of their nodes, as `srun`'s do.
    pub spreads: bool,
}

/// The first message on a connection.
#[derive(Serialize, Deserialize)]
pub(super) enum DaemonRequest {
    /// Reserves CPU slots; sent to the first node, which answers with [`SlotReply`] messages. The
    /// slots are held until a [`StepExit`] has been acknowledged or the connection closes. If the
    /// step `owns` its job, the job ends then too.
    Reserve {
        want: StepRequest,
        owns: bool,
        #[serde(default)]
        settings: StepSettings,
        /// Set for a step of one process, which has all of the job's CPUs on this node.
        #[serde(default)]
        only_share: Option<usize>,
    },
    /// Takes ownership of an attached job; sent to its first node. The job then lasts until a
    /// [`StepExit`].
    Own,
    /// Starts tasks. [`ToDaemon`] messages follow, and [`FromDaemon`] messages come back.
    Start(Box<StartRequest>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum SlotReply {
    Waiting,
    Refused(String),
    Granted { step: u64, places: Vec<NodePlacement> },
}

/// A step's tasks on one node.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct NodePlacement {
    pub(super) share: usize,
    /// For each task, its indices into the job's CPUs on the node.
    #[serde(rename = "seats")]
    pub(super) cpu_slots: Vec<Vec<u32>>,
}

impl NodePlacement {
    /// The placement of a single process that has all of the job's CPUs on its node.
    pub(super) fn whole_node(share: usize) -> Vec<Self> {
        vec![Self { share, cpu_slots: vec![Vec::new()] }]
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct StepExit {
    pub(super) exit_code: i32,
    pub(super) reason: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct StartRequest {
    pub(super) program: Program,
    pub(super) tasks: Vec<SpawnRequest>,
    /// Whether the first of `tasks` gets the step's standard input. No other task has any.
    pub(super) has_input: bool,
    pub(super) terminal: Option<WindowSize>,
    /// Whether to forward only whole lines, so that different tasks' lines do not interleave.
    pub(super) by_lines: bool,
    pub(super) labels: bool,
    pub(super) label_width: usize,
    /// For a step of `srun`, the number of the first task. A daemon of `mpirun` has a number but no
    /// rank.
    #[serde(default)]
    pub(super) first_number: Option<u32>,
    /// For each task, the files that its output and errors are written to instead of the launcher.
    pub(super) files: Vec<[Option<String>; 2]>,
    #[serde(default)]
    pub(super) pmix: Option<PmixOffer>,
}

#[derive(Serialize, Deserialize)]
pub(super) enum ToDaemon {
    /// Standard input, which is empty at its end. The next chunk waits for
    /// [`FromDaemon::InputTaken`].
    Input(Bytes),
    Signal(u8),
    Resize(WindowSize),
    /// Sent only to a daemon that has sent [`FromDaemon::Pmix`], which an older one never does.
    Pmix(PmixReply),
    Pmi {
        task: usize,
        line: String,
    },
}

#[derive(Serialize, Deserialize)]
pub(super) enum FromDaemon {
    Output {
        is_error: bool,
        bytes: Bytes,
    },
    InputTaken,
    Pmix(PmixRequest),
    Pmi {
        task: usize,
        line: String,
    },
    /// A task's wait status, sent after all of its output.
    Exit {
        task: usize,
        status: i32,
    },
}
