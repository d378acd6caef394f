//! The queue and the nodes' books, and the events that change them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::RangeInclusive;
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobSpec, Launch, Outcome, Program, Resources};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::{Closure, Refusal};
use anthill_protocol::{AttemptId, JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::admission;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The nodes that belong to the cluster. Any others are forgotten.
    Enrolled(BTreeSet<Name>),
    Joined {
        node: Name,
        inventory: Box<Inventory>,
        is_workstation: bool,
    },
    /// Without a closure, the node takes jobs again.
    Close(Name, Option<Closure>),
    Submit {
        request: RandomId,
        user: User,
        spec: JobSpec,
    },
    Start(Vec<(JobId, Name)>),
    Cancel {
        jobs: Vec<JobId>,
        by: String,
    },
    Hold {
        jobs: Vec<JobId>,
        by: String,
    },
    Release(Vec<JobId>),
    Ended {
        node: Name,
        attempt: AttemptId,
        outcome: Outcome,
    },
    /// The nodes of these attempts have been silent for the node timeout.
    Silent(Vec<AttemptId>),
    /// These finished jobs are safe in history, and can leave the state.
    Archived(Vec<JobId>),
    /// Later decisions have been lost. History knows of jobs up to `highest_job`, and that these ended.
    Recovered {
        highest_job: JobId,
        finished: Vec<JobId>,
    },
    /// What a node holds, which settles the doubts that a recovery left.
    Found {
        node: Name,
        held: Vec<AttemptId>,
    },
}

/// Where an event stands in the log, and when the leader proposed it.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    pub revision: Revision,
    pub at: Timestamp,
}

/// The job that a submission created.
pub type Reply = Result<Option<JobId>, Refusal>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// The job's record has changed.
    Publish(JobId),
    /// What the node should be running has changed.
    Dispatch(Name),
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub record: JobRecord,
    pub(crate) program: Arc<Program>,
    /// Set once someone has asked to stop the running job.
    pub cancelled_by: Option<String>,
    /// Since a recovery, it may have run without our knowing, so it must not be launched.
    pub in_doubt: bool,
}

impl Job {
    pub fn launch(&self) -> Launch {
        let JobRecord { name, user, resources, .. } = self.record.clone();
        let spec = JobSpec { name, resources, program: self.program.clone() };
        Launch { attempt: self.record.attempt_id(), user, spec }
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub inventory: Inventory,
    pub is_workstation: bool,
    pub closure: Option<Closure>,
    pub jobs: BTreeSet<JobId>,
    pub allocated_cpus: u32,
    pub allocated_memory_bytes: u64,
}

impl Node {
    /// Whoever owns a workstation may be root there, so a job must name it, and not be root's.
    pub(crate) fn is_allowed(&self, name: &Name, user: &User, wanted: &Resources) -> bool {
        match self.is_workstation {
            true => wanted.on.contains(name) && user.uid != 0,
            false if user.uid == 0 && !self.inventory.allows_root_jobs => false,
            false => wanted.on.is_empty() || wanted.on.contains(name),
        }
    }

    pub(crate) fn free(&self) -> (u32, u64) {
        (
            self.inventory.offered_cpus.saturating_sub(self.allocated_cpus),
            self.inventory.offered_memory_bytes.saturating_sub(self.allocated_memory_bytes),
        )
    }
}

type RequestKey = (u32, RandomId);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scheduler {
    pub(crate) last_job: u64,
    /// Ids that a recovery passed over.
    pub(crate) skipped: Vec<RangeInclusive<u64>>,
    /// Unfinished jobs, and finished ones until they are archived.
    pub(crate) jobs: BTreeMap<JobId, Job>,
    /// Those that wait and are not held.
    pub(crate) pending: BTreeSet<JobId>,
    pub(crate) nodes: BTreeMap<Name, Node>,
    pub(crate) requests: BTreeMap<RequestKey, JobId>,
    pub(crate) requests_by_age: VecDeque<(Timestamp, RequestKey)>,
}

impl Scheduler {
    pub fn jobs(&self) -> &BTreeMap<JobId, Job> {
        &self.jobs
    }

    pub fn nodes(&self) -> &BTreeMap<Name, Node> {
        &self.nodes
    }

    /// Whether a submission would be accepted now. A refusal found here need not be committed.
    pub fn admits(&self, user: &User, spec: &JobSpec) -> Result<(), Refusal> {
        admission::check(user, spec, &self.nodes, self.jobs.len())
    }
}
