//! The state and events of other schedulers: frameworks with their tasks, and the Slurm mirror.

use std::collections::{BTreeMap, VecDeque};

use anthill_protocol::job::{JobRecord, JobSpec, JobState};
use anthill_protocol::rpc::request::{DrainState, JobAction};
use anthill_protocol::{JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::origin::Origin;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Framework {
    pub name: String,
    pub user: User,
    pub account: String,
    /// How long the framework's tasks keep running after it disconnects.
    pub failover_seconds: u64,
    pub registered_at: Timestamp,
    pub tasks: BTreeMap<String, Task>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Task {
    /// The random id of the task's launch, which distinguishes it from an earlier task with the
    /// same name.
    pub launch: RandomId,
    /// The task's job, or `None` if the queue rejected it.
    pub job: Option<JobId>,
    pub node: Name,
    pub end: Option<TaskEnd>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskEnd {
    pub state: JobState,
    pub message: String,
    pub has_run: bool,
}

/// A framework's request to launch one task on a node.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TaskLaunch {
    pub id: String,
    pub launch: RandomId,
    pub node: Name,
    pub spec: JobSpec,
    /// The rights that the user lacked where the task was submitted. `None` in log entries from the
    /// first release.
    #[serde(default)]
    pub origin: Option<Origin>,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum FrameworkEvent {
    /// Registers or re-registers a framework. An empty `account` means the user's default account.
    Register {
        name: String,
        user: User,
        account: String,
        failover_seconds: u64,
    },
    /// Launches tasks, skipping any whose name is in use.
    Launch(Vec<TaskLaunch>),
    Kill(String),
    /// The framework acknowledges that these tasks have ended.
    Acknowledge(Vec<(String, RandomId)>),
    /// Removes the framework and cancels its tasks.
    Remove,
}

/// An action that the leader must carry out in Slurm.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum SlurmRequest {
    /// Drains a node or marks it down. `None` resumes it.
    Node(Name, Option<DrainState>),
    /// Applies an action to a job. The string in this and the later variants is the job's id as
    /// Slurm shows it.
    Act(String, JobAction),
    Suspend(String),
    Resume(String),
}

/// The changes in Slurm since it was last polled.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmUpdate {
    pub jobs: Vec<JobRecord>,
    #[serde(rename = "closures")]
    pub drain_states: Vec<(Name, Option<DrainState>)>,
    /// The requests up to this revision were run before the poll. Those in `failures` failed.
    pub done: Revision,
    pub failures: Vec<(Revision, String)>,
    pub problem: Option<String>,
    /// Every job that had ended by this time has been reported.
    pub complete_at: Option<Timestamp>,
}

/// The replicated state of the Slurm mirror.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmMirror {
    #[serde(rename = "errands")]
    pub requests: VecDeque<(Revision, SlurmRequest)>,
    pub failures: VecDeque<(Revision, String)>,
    pub problem: Option<String>,
    pub complete_at: Option<Timestamp>,
    /// The lowest and highest Slurm job ids seen so far.
    pub(crate) numbers: Option<(u64, u64)>,
}
