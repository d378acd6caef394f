//! The events that are committed to the log, and the replies and effects of applying them.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::alert::Remediation;
use anthill_protocol::config::rules::RuleChange;
use anthill_protocol::config::settings::{ReactionCap, SchedulerMode};
use anthill_protocol::job::change::JobChange;
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::job::placement::PlacementReason;
use anthill_protocol::job::{JobSpec, JobState, Outcome};
use anthill_protocol::node::Inventory;
use anthill_protocol::reservation::active::Presence;
use anthill_protocol::reservation::{ReservationRequest, ReservationUpdate};
use anthill_protocol::rpc::request::{ApiError, DrainState, JobAction};
use anthill_protocol::{Address, AttemptId, JobId, Name, RandomId, Revision, User};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::charge::Settlement;
use super::external::{FrameworkEvent, SlurmUpdate};
use super::locality::DataFootprint;
use super::origin::Origin;

/// A committed input to the scheduler's state machine.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// Lists the nodes that belong to the cluster. Any other node is removed.
    Enrolled(BTreeSet<Name>),
    Joined {
        node: Name,
        inventory: Box<Inventory>,
        is_workstation: bool,
    },
    /// Drains a node or marks it down. `None` returns it to service.
    #[serde(rename = "Close")]
    SetDrainState(Name, Option<DrainState>),
    Rule(RuleChange),
    /// Makes all of the changes, or none. The first release cannot read this.
    Rules(Vec<RuleChange>),
    Submit(Box<Submission>),
    UpdateJob(Box<JobUpdate>),
    /// Allocates this many job ids, for jobs that will exist only in history. A repeated request
    /// gets the same ids.
    #[serde(rename = "Numbers")]
    AllocateIds(RandomId, u32),
    Scheduling(SchedulerMode),
    #[serde(rename = "Listing")]
    SlurmUpdate(Box<SlurmUpdate>),
    Act {
        request: RandomId,
        jobs: Vec<JobId>,
        action: JobAction,
        by: User,
    },
    Intervene(Box<Remediation>, ReactionCap),
    Reserve {
        request: RandomId,
        user: User,
        #[serde(rename = "wish")]
        reservation_request: Box<ReservationRequest>,
        /// The uids of the users who share the reservation, where they are known.
        #[serde(default)]
        guest_uids: BTreeMap<String, u32>,
        #[serde(default)]
        role: Option<BookerRole>,
    },
    #[serde(rename = "Rebook")]
    UpdateReservation {
        request: RandomId,
        by: User,
        reservation: JobId,
        change: ReservationUpdate,
        #[serde(default)]
        role: Option<BookerRole>,
        /// The change is refused unless the reservation still has this `sequence`.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        if_sequence: Option<u32>,
    },
    /// A reservation is due to begin or end, or jobs are due to be preempted for one or
    /// stopped for their budget, or a dependency's delay is over.
    Tick,
    #[serde(rename = "Witnessed")]
    Presence(Vec<PresenceReport>),
    Framework(RandomId, FrameworkEvent),
    Plan(Plan),
    /// The node is ready to begin the attempt, and its step daemon listens at this address.
    Ready {
        node: Name,
        attempt: AttemptId,
        address: Address,
    },
    /// The node's clock has been set while it ran the attempt. The list has all of the attempt's
    /// clock steps so far.
    ClockSet(Name, AttemptId, Vec<ClockStep>),
    /// Nodes report that their shares of these attempts have ended.
    Ended(Vec<(Name, AttemptId, Outcome)>),
    /// These nodes, each with an attempt that it holds, have been silent for the node timeout.
    Silent(Vec<(Name, AttemptId)>),
    /// Corrects what lost attempts were charged.
    Settle(Vec<Settlement>),
    /// These finished jobs are stored safely in history, and can be removed from the state.
    Archived(Vec<JobId>),
    /// The state was recovered and later log entries have been lost. History has jobs up to
    /// `highest_job`, and shows that those in `finished` have ended.
    Recovered {
        highest_job: JobId,
        finished: Vec<(JobId, JobState)>,
    },
    /// Lists the attempts that a node really holds. After a recovery, this settles which jobs are
    /// running there.
    Found {
        node: Name,
        held: Vec<AttemptId>,
    },
}

/// The role of the user who makes or changes a reservation.
///
/// Log entries from the first release have no role. They are replayed as they were first applied:
/// without the limits on jobs, and without displacing anything.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum BookerRole {
    User,
    /// Exempt from the policy's maximum length and horizon. An admin's maintenance displaces jobs
    /// and other reservations.
    Admin,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Submission {
    pub request: RandomId,
    pub user: User,
    pub spec: JobSpec,
    /// The job's dependencies that were already known to have ended without completing.
    pub failed: BTreeSet<JobId>,
    /// The tasks that would correspond to this array's in the arrays that it depends on, but that
    /// those arrays never had.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub unmatched: BTreeSet<JobId>,
    /// The bytes written on each node by the job that `--near` names. Only the parts of that job
    /// that had ended are counted.
    #[serde(default)]
    pub footprint: DataFootprint,
    /// Whether job limits apply inside a reservation. False in log entries from the first release,
    /// which admitted any job to a reservation.
    #[serde(default)]
    pub(crate) is_limited_in_reservation: bool,
    /// The rights that the user lacked where the job was submitted. `None` in log entries from the
    /// first release, which identified users by name alone.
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
            unmatched: BTreeSet::new(),
            footprint: DataFootprint::new(),
            is_limited_in_reservation: true,
            origin: Some(Origin::default()),
        }
    }
}

/// A change to a job, by its owner or an admin.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct JobUpdate {
    pub request: RandomId,
    pub by: User,
    pub is_admin: bool,
    pub job: JobId,
    pub change: JobChange,
    /// This and the next three fields are as in a [`Submission`].
    pub failed: BTreeSet<JobId>,
    pub unmatched: BTreeSet<JobId>,
    pub footprint: DataFootprint,
    pub origin: Origin,
    /// The nodes that the job must stay off, whatever the change says. They are derived from the
    /// settings as the log entry is applied.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub closed_nodes: BTreeSet<Name>,
}

impl JobUpdate {
    pub fn new(request: RandomId, by: User, job: JobId, change: JobChange) -> Self {
        let (failed, unmatched, footprint, origin, closed_nodes) = Default::default();
        Self {
            request,
            by,
            is_admin: false,
            job,
            change,
            failed,
            unmatched,
            footprint,
            origin,
            closed_nodes,
        }
    }
}

/// The result of one scheduling pass over the queue.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Plan {
    pub starts: Vec<Start>,
    pub resumes: Vec<AttemptId>,
    /// Each attempt to preempt, with the job that needs its resources.
    pub preemptions: Vec<(AttemptId, JobId)>,
    /// Each attempt to suspend, with the workstation that its owner has stopped sharing.
    #[serde(rename = "recalls")]
    pub owner_suspensions: Vec<(AttemptId, Name)>,
}

impl Plan {
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

/// A planned start of one job.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Start {
    pub job: JobId,
    pub cpus_per_task: u32,
    /// The number of tasks on each node.
    pub tasks: Vec<(Name, u32)>,
    /// In a partition that shares CPUs, the job's row: the group of jobs whose turn it runs in.
    pub row: u32,
    #[serde(rename = "grounds")]
    pub placement_reason: PlacementReason,
    /// A job with no time limit is guaranteed its resources until this time, and may get a deadline
    /// after it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) certain_until_ms: Option<i64>,
    /// Whether to ignore the job's learned workload class if that came from an unreliable
    /// measurement. The planner always sets this. Log entries from the first release lack it, and
    /// must replay as they were first applied.
    #[serde(default)]
    pub(crate) ignores_doubtful_kind: bool,
    /// For a job that waits in several partitions, the one that it starts in.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) partition: Option<String>,
    /// How many times the job had been updated when the start was planned.
    #[serde(default)]
    pub(crate) job_updates: u32,
}

impl Start {
    pub(crate) fn new(
        job: JobId,
        cpus_per_task: u32,
        tasks: Vec<(Name, u32)>,
        placement_reason: PlacementReason,
    ) -> Self {
        Self {
            job,
            cpus_per_task,
            tasks,
            row: 0,
            placement_reason,
            certain_until_ms: None,
            ignores_doubtful_kind: false,
            partition: None,
            job_updates: 0,
        }
    }
}

/// An event's position in the log, and the time at which the leader proposed it.
#[derive(Debug, Clone, Copy)]
pub struct EventStamp {
    pub revision: Revision,
    pub at: Timestamp,
}

/// The result of an event: the id of the job or first reservation that it created, if any.
pub type EventResult = Result<Option<JobId>, ApiError>;

/// Work that the caller must do after applying an event.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Effect {
    /// The job's record has changed and must be written to history.
    Publish(JobId),
    /// The set of attempts that the node should run has changed.
    Dispatch(Name),
}

/// Returns an `Invalid` error with the given message unless the condition holds.
pub(crate) fn ensure(condition: bool, message: impl FnOnce() -> String) -> Result<(), ApiError> {
    if condition { Ok(()) } else { Err(ApiError::Invalid(message())) }
}

/// A committed observation about the use of a reservation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum PresenceReport {
    Seen(Name, Presence),
    /// All of the reservation's nodes are reporting, and none has seen any of its users.
    Unused(JobId),
}
