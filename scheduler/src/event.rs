//! What is committed, and what comes of it.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::alert::Intervention;
use anthill_protocol::job::{JobSpec, JobState, Outcome};
use anthill_protocol::node::Inventory;
use anthill_protocol::placement::Grounds;
use anthill_protocol::request::{Action, Closure, Refusal};
use anthill_protocol::reservation::{Rebooking, Wish};
use anthill_protocol::rules::Ruling;
use anthill_protocol::settings::{Cap, Scheduling};
use anthill_protocol::{Address, AttemptId, JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{Footprint, FrameworkEvent, Listing, Origin, Word};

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
    Rule(Ruling),
    Submit(Box<Submission>),
    /// Takes so many ids, for jobs that only history will have. A repeat gets the same.
    Numbers(RandomId, u32),
    Scheduling(Scheduling),
    Listing(Box<Listing>),
    Act {
        request: RandomId,
        jobs: Vec<JobId>,
        action: Action,
        by: User,
    },
    Intervene(Box<Intervention>, Cap),
    Reserve {
        request: RandomId,
        user: User,
        wish: Box<Wish>,
        /// The uid of each guest whose uid was known.
        #[serde(default)]
        guest_uids: BTreeMap<String, u32>,
        #[serde(default)]
        role: Option<BookerRole>,
    },
    Rebook {
        request: RandomId,
        by: User,
        reservation: JobId,
        change: Rebooking,
        #[serde(default)]
        role: Option<BookerRole>,
    },
    /// The time has come for some reservation to begin or end, or for jobs to make way.
    Tick,
    Witnessed(Vec<Word>),
    Framework(RandomId, FrameworkEvent),
    Plan(Plan),
    /// The node could begin, and its porter is at this address.
    Ready {
        node: Name,
        attempt: AttemptId,
        address: Address,
    },
    /// What nodes have told of the ends of their shares.
    Ended(Vec<(Name, AttemptId, Outcome)>),
    /// These nodes have been silent for the node timeout.
    Silent(Vec<(Name, AttemptId)>),
    /// These finished jobs are safe in history, and can leave the state.
    Archived(Vec<JobId>),
    /// Later decisions have been lost. History knows of jobs up to `highest_job`, and that these ended.
    Recovered {
        highest_job: JobId,
        finished: Vec<(JobId, JobState)>,
    },
    /// What a node holds, which settles the doubts that a recovery left.
    Found {
        node: Name,
        held: Vec<AttemptId>,
    },
}

/// Who makes or changes a reservation. Entries of the first release have no role, and are replayed
/// as they were decided: without the limits on jobs, and without displacing anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BookerRole {
    User,
    /// The policy's longest reservation and horizon do not apply, and maintenance displaces.
    Admin,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub request: RandomId,
    pub user: User,
    pub spec: JobSpec,
    /// Those of its dependencies that were known to have ended other than by completing.
    pub failed: BTreeSet<JobId>,
    /// Of the job that it wants to be near, as far as that had ended.
    #[serde(default)]
    pub footprint: Footprint,
    /// False in entries of the first release, which admitted any job to a reservation.
    #[serde(default)]
    pub(crate) is_limited_in_reservation: bool,
    /// `None` in entries of the first release, which also told users apart by name alone.
    #[serde(default)]
    pub origin: Option<Origin>,
}

impl Submission {
    pub fn new(request: RandomId, user: User, spec: JobSpec) -> Self {
        Self {
            request,
            user,
            spec,
            failed: BTreeSet::new(),
            footprint: Footprint::new(),
            is_limited_in_reservation: true,
            origin: Some(Origin::default()),
        }
    }
}

/// What one pass over the queue decided.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub starts: Vec<Start>,
    pub resumes: Vec<AttemptId>,
    /// Each victim, with the job that needs its room.
    pub preemptions: Vec<(AttemptId, JobId)>,
    /// Each to be suspended, with the workstation that is not being shared.
    #[serde(default)]
    pub recalls: Vec<(AttemptId, Name)>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub job: JobId,
    pub cpus_per_task: u32,
    /// How many tasks go on each node.
    pub tasks: Vec<(Name, u32)>,
    /// In a partition whose jobs take turns.
    #[serde(default)]
    pub row: u32,
    #[serde(default)]
    pub grounds: Grounds,
    /// A job with no time limit is sure of its room until then, and may get a deadline after that.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) certain_until_ms: Option<i64>,
    /// Set by the planner. The first release's starts lack it, and must replay as they were applied.
    #[serde(default)]
    pub(crate) ignores_doubtful_kind: bool,
}

impl Start {
    pub(crate) fn new(
        job: JobId,
        cpus_per_task: u32,
        tasks: Vec<(Name, u32)>,
        grounds: Grounds,
    ) -> Self {
        Self {
            job,
            cpus_per_task,
            tasks,
            row: 0,
            grounds,
            certain_until_ms: None,
            ignores_doubtful_kind: false,
        }
    }
}

/// Where an event stands in the log, and when the leader proposed it.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    pub revision: Revision,
    pub at: Timestamp,
}

/// The job that a submission created, or the first reservation that a booking did.
pub type Reply = Result<Option<JobId>, Refusal>;

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// The job's record has changed.
    Publish(JobId),
    /// What the node should be running has changed.
    Dispatch(Name),
}
