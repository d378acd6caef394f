//! The scheduler's replicated state: jobs, nodes, accounting, reservations and rules.

pub(crate) mod accounting;
pub(crate) mod calendar;
pub(crate) mod charge;
pub(crate) mod choices;
pub(crate) mod demand;
pub(crate) mod event;
pub(crate) mod external;
pub(crate) mod job_table;
pub(crate) mod ledger;
pub(crate) mod locality;
pub(crate) mod node;
pub(crate) mod origin;
pub(crate) mod qos;
pub(crate) mod queue_index;
pub(crate) mod reservation;
pub(crate) mod rule_change;
mod run_times;
pub(crate) mod time_sharing;
pub(crate) mod transition;
pub(crate) mod wait_reason;
mod workload_class;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use anthill_protocol::config::rules::{Partition, Preemption, Rules};
use anthill_protocol::config::settings::SchedulerMode;
use anthill_protocol::job::launch::{DesiredState, Launch, Layout};
use anthill_protocol::job::resources::Dependency;
use anthill_protocol::job::{JobRecord, JobState, Program};
use anthill_protocol::{Address, JobId, Name, RandomId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use accounting::{Accounting, AssociationId};
use calendar::Deadline;
use charge::UnsettledCharges;
use external::{Framework, SlurmMirror};
use job_table::JobTable;
use locality::DataFootprint;
use node::Node;
use origin::Origin;
use reservation::Reservation;
use workload_class::WorkloadClasses;

/// A job in the queue: its public record and the scheduler's private state for it.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub record: JobRecord,
    /// The program to run. This is `None` for an array's tasks, which use the array's, and for a
    /// finished job.
    pub(crate) program: Option<Arc<Program>>,
    #[serde(rename = "payer")]
    pub(crate) association: AssociationId,
    /// The dependencies that are not met yet. An array holds these for all its tasks, except for
    /// those on corresponding tasks.
    pub(crate) awaits: Vec<Dependency>,
    pub(crate) is_held: bool,
    /// Whether only an admin may release the hold.
    #[serde(rename = "is_held_firmly")]
    pub(crate) is_held_by_admin: bool,
    /// When the job became eligible to start.
    pub(crate) queued_at_ms: Option<i64>,
    pub(crate) failed_launches: u32,
    pub(crate) run: Option<Box<ActiveAttempt>>,
    /// Whether a log entry that a recovery lost may have started the job.
    pub(crate) in_doubt: bool,
    /// The framework that launched the job, and the framework's name for the task.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) task: Option<Box<(RandomId, String)>>,
    /// The bytes written on each node by the job that `--near` names. An array holds this for all
    /// its tasks.
    #[serde(default, skip_serializing_if = "DataFootprint::is_empty")]
    pub(crate) footprint: DataFootprint,
    #[serde(default, skip_serializing_if = "Origin::is_unrestricted")]
    pub origin: Origin,
    /// How many times the job has been updated while waiting. A plan from before the last update
    /// is stale.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) updates: u32,
    /// Above zero if the job has been moved to the top of its user's jobs. A later move is higher.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) top: u32,
    /// The priority that an admin last gave the job. Only an admin may set a higher one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) max_priority: Option<i32>,
    /// The throttle that an admin last gave the array. Only an admin may set a looser one.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) max_throttle: Option<u32>,
}

fn is_zero(count: &u32) -> bool {
    *count == 0
}

/// The entry in an attempt's `suspended_by` for an admin's suspension. No alert has this id.
pub(crate) const SUSPENDED_BY_ADMIN: &str = "an admin";

/// The state of an attempt that at least one node still holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct ActiveAttempt {
    pub(crate) nodes_left: usize,
    /// The address of each share's step daemon. Once all are known, they move into `desired_state`.
    pub(crate) addresses: Vec<Option<Address>>,
    #[serde(rename = "steering")]
    pub(crate) desired_state: DesiredState,
    pub(crate) suspended_at: Option<Timestamp>,
    /// The alerts that keep the attempt suspended, and [`SUSPENDED_BY_ADMIN`] if an admin does.
    pub(crate) suspended_by: BTreeSet<String>,
    pub(crate) stop: Option<StopReason>,
    /// The index of the share whose outcome determines how the attempt ended.
    #[serde(rename = "verdict")]
    pub(crate) deciding_share: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) deadline: Option<Deadline>,
    /// False if a node ran the first release at the start. Its supervisor ignores a new time limit.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) follows_new_limit: bool,
}

/// Why an attempt is being stopped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum StopReason {
    /// The attempt has ended on one of its nodes.
    Ended,
    Cancel {
        by: String,
    },
    Preempt {
        by: JobId,
    },
    Requeue,
    /// The reservation that the attempt ran in is over.
    Expired(JobId),
    /// The attempt has no time limit, and its account's budget has run out.
    OutOfBudget,
    /// A node could not start the attempt, and no part of it has run.
    Retry(String),
    /// Slurm has ended the attempt, and this is its current record of the job. A reservation's
    /// record ends in the same way.
    Listed(Box<JobRecord>),
}

impl Job {
    pub(crate) fn new(record: JobRecord, association: AssociationId) -> Self {
        Self {
            record,
            program: None,
            association,
            awaits: Vec::new(),
            is_held: false,
            is_held_by_admin: false,
            queued_at_ms: None,
            failed_launches: 0,
            run: None,
            in_doubt: false,
            task: None,
            footprint: DataFootprint::new(),
            origin: Origin::default(),
            updates: 0,
            top: 0,
            max_priority: None,
            max_throttle: None,
        }
    }

    /// For a Slurm job whose attempt is over, returns when its next attempt began, if it has.
    pub fn next_start(&self) -> Option<Timestamp> {
        let StopReason::Listed(listed) = self.run.as_ref()?.stop.as_ref()? else { return None };
        listed.started_at.filter(|_| listed.started_at != self.record.started_at)
    }

    /// Whether Slurm has reported the job's end, even if its nodes have not reported yet.
    pub fn is_over_in_slurm(&self) -> bool {
        match self.run.as_ref().and_then(|run| run.stop.as_ref()) {
            Some(StopReason::Listed(listed)) => listed.state.is_finished(),
            _ => self.record.state.is_finished(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn is_stopping(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.stop.is_some())
    }

    pub(crate) fn is_kept_suspended(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.suspended_by.is_empty())
    }

    pub fn is_suspended_by_admin(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.suspended_by.contains(SUSPENDED_BY_ADMIN))
    }

    /// Whether the job runs under a supervisor that cannot change its time limit.
    pub fn has_fixed_limit(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.follows_new_limit)
    }

    pub fn desired_state(&self) -> Option<&DesiredState> {
        self.run.as_ref().map(|run| &run.desired_state)
    }

    /// Whether the job's nodes are still getting ready, so that no part of it can have run.
    pub fn is_preparing(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.addresses.is_empty())
    }

    /// Whether the job gives up on a node that falls silent. A built-in job is then run again; a
    /// job that Slurm has ended is finished without that node's usage.
    pub fn abandons_silent_nodes(&self) -> bool {
        if self.record.is_external() {
            return self.is_stopping();
        }
        self.record.resources.requeue == Some(true) || self.is_preparing()
    }

    pub(crate) fn preemption_in(&self, partition: &Partition) -> Preemption {
        preemption_for(partition, self.record.resources.time_seconds, self.task.is_some())
    }

    pub(crate) fn is_waiting(&self) -> bool {
        self.record.state == JobState::Pending && self.record.array.is_none()
    }

    pub(crate) fn held_cpus(&self) -> u64 {
        self.record.shares.iter().map(|share| u64::from(share.cpus)).sum()
    }

    pub(crate) fn held_gpus(&self) -> u64 {
        u64::from(self.record.resources.gpus) * self.record.shares.len() as u64
    }

    /// Returns the earlier of the job's time limit and its deadline, assuming that it keeps
    /// running.
    pub(crate) fn ends_at_ms(&self) -> i64 {
        self.limit_ends_at_ms().min(self.deadline_ms())
    }

    pub(crate) fn deadline_ms(&self) -> i64 {
        self.deadline().map_or(NEVER, |deadline| deadline.at_ms)
    }

    /// Returns when the job's time limit runs out, assuming that it keeps running.
    pub(crate) fn limit_ends_at_ms(&self) -> i64 {
        let JobRecord { started_at, resources, suspended_ms, .. } = &self.record;
        let start = started_at.map_or(0, Timestamp::as_millisecond) + suspended_ms;
        end_time_ms(start, resources.time_seconds)
    }
}

/// Returns how a job is preempted for a reservation. A framework's task with no time limit is
/// always requeued, because the framework can launch it again and has no way to set a limit.
pub(crate) fn preemption_for(
    partition: &Partition,
    limit: Option<u64>,
    is_task: bool,
) -> Preemption {
    if is_task && limit.is_none() {
        Preemption::Requeue
    } else {
        partition.preemption_for_reservation(limit)
    }
}

/// The end time of anything that has no time limit.
pub(crate) const NEVER: i64 = i64::MAX;

/// Returns the end time for a start time and an optional time limit.
pub(crate) fn end_time_ms(start_ms: i64, limit_seconds: Option<u64>) -> i64 {
    limit_seconds
        .map_or(NEVER, |limit| start_ms.saturating_add_unsigned(limit.saturating_mul(1000)))
}

pub(crate) type RequestKey = (u32, RandomId);

/// The scheduler's state machine. It changes only through [`Scheduler::apply`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scheduler {
    pub(crate) rules: Rules,
    pub(crate) last_job: u64,
    /// The ranges of job ids that recoveries skipped.
    pub(crate) skipped: Vec<RangeInclusive<u64>>,
    /// Unfinished jobs, and finished ones until they are archived.
    pub(crate) jobs: JobTable,
    /// Pairs of a job and a job that depends on it.
    pub(crate) dependents: BTreeSet<(JobId, JobId)>,
    /// The most recently archived jobs that did not complete. A submission in flight may depend on
    /// one of them.
    pub(crate) recent_failures: VecDeque<JobId>,
    pub(crate) nodes: BTreeMap<Name, Node>,
    #[serde(rename = "ledger")]
    pub(crate) accounting: Accounting,
    pub(crate) requests: BTreeMap<RequestKey, Option<JobId>>,
    pub(crate) requests_by_age: VecDeque<(Timestamp, RequestKey)>,
    /// The nodes and jobs that reactions have acted on within the period of their cap.
    #[serde(rename = "taken_out")]
    pub(crate) recent_remediations: Vec<(Timestamp, RemediationTarget)>,
    pub(crate) scheduling: SchedulerMode,
    #[serde(rename = "following")]
    pub(crate) slurm_mirror: Option<SlurmMirror>,
    pub(crate) last_reservation: u64,
    /// The highest `top` that a job has been given.
    #[serde(default, skip_serializing_if = "is_zero")]
    pub(crate) last_top: u32,
    /// The reservations, including those that ended recently.
    pub(crate) reservations: BTreeMap<JobId, Reservation>,
    pub(crate) frameworks: BTreeMap<RandomId, Framework>,
    #[serde(rename = "habits")]
    pub(crate) workload_classes: WorkloadClasses,
    /// Pairs of a job and a job that wants to run near it.
    pub(crate) followers: BTreeSet<(JobId, JobId)>,
    /// Pairs of a reservation and a job that has a deadline because of it.
    #[serde(default)]
    pub(crate) deadlines: BTreeSet<(JobId, JobId)>,
    /// The charges of lost attempts that may still be corrected. `None` until corrections begin.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) unsettled: Option<UnsettledCharges>,
    /// When the delay of a dependency is over, with the job that has the dependency.
    #[serde(default, skip_serializing_if = "BTreeSet::is_empty")]
    pub(crate) delays: BTreeSet<(Timestamp, JobId)>,
}

impl Scheduler {
    pub fn jobs(&self) -> &JobTable {
        &self.jobs
    }

    pub fn nodes(&self) -> &BTreeMap<Name, Node> {
        &self.nodes
    }

    pub fn rules(&self) -> &Rules {
        &self.rules
    }

    pub fn unfinished_jobs(&self) -> usize {
        self.accounting.queued()
    }

    /// Returns the tasks of an array, or the job itself if it is not an array.
    pub(crate) fn job_or_tasks(&self, id: JobId) -> Vec<JobId> {
        match self.jobs.get(&id) {
            Some(job) if job.record.array.is_some() => {
                let tasks = (Bound::Excluded(id), Bound::Included(id.task(JobId::MAX_INDEX)));
                self.jobs.range(tasks).map(|(&id, _)| id).collect()
            }
            job => job.map(|_| id).into_iter().collect(),
        }
    }

    pub fn program(&self, id: JobId) -> Option<&Arc<Program>> {
        self.jobs.get(&id.submission())?.program.as_ref()
    }

    /// Whether the job or any of its tasks has a hold or suspension that only an admin may release.
    pub fn is_held_by_admin(&self, id: JobId) -> bool {
        let mut jobs = self.job_or_tasks(id).into_iter().map(|id| &self.jobs[&id]);
        jobs.any(|job| job.is_held_by_admin && job.is_waiting() || job.is_kept_suspended())
    }

    /// Whether the job needs step daemons, because its steps cross the network.
    pub fn has_step_daemons(&self, job: &Job) -> bool {
        job.record.shares.len() > 1 || self.program(job.record.id).is_some_and(|p| p.is_attached())
    }

    /// Returns the job's layout without its credential, which only a collector can create.
    pub fn layout(&self, Job { record, run, .. }: &Job) -> Layout {
        Layout {
            attempt: record.attempt_id(),
            cpus_per_task: record.cpus_per_task,
            shares: record.shares.clone(),
            addresses: run.as_ref().map_or(Vec::new(), |run| run.desired_state.addresses.clone()),
            credential: None,
        }
    }

    /// Builds the description that a node needs to launch its share of a job.
    pub fn launch(&self, id: JobId, node: &Node) -> Option<Launch> {
        let job = self.jobs.get(&id)?;
        let holding = node.holdings.get(&id)?;
        Some(Launch {
            user: job.record.user.clone(),
            name: job.record.name.clone(),
            resources: job.record.resources.clone(),
            program: match job.record.is_external() {
                true => Arc::default(),
                false if job.updates > 0 && job.record.resources.slurm.is_some() => {
                    self.program(id)?.with_slurm_size(&job.record.resources).into()
                }
                false => self.program(id)?.clone(),
            },
            layout: self.layout(job),
            has_run: !job.record.past_attempts.is_empty(),
            share: holding.share,
            cpu_slots: holding.cpu_slots.clone(),
            gpu_slots: holding.gpu_slots.clone(),
            time_share: holding.time_share.as_deref().cloned(),
        })
    }
}

/// What a reaction took out of service.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum RemediationTarget {
    Node,
    Job,
}
