//! The queue.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::{Bound, RangeInclusive};
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobState, Program};
use anthill_protocol::launch::{Launch, Layout, Steering};
use anthill_protocol::resources::Dependency;
use anthill_protocol::rules::{Partition, Preemption, Rules};
use anthill_protocol::settings::Scheduling;
use anthill_protocol::{Address, JobId, Name, RandomId};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::habit::Habits;
use crate::intervention::TakenOut;
use crate::ledger::{Ledger, PayerId};
use crate::{Deadline, Following, Footprint, Framework, JobTable, Node, Origin, Reservation};

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub record: JobRecord,
    /// An array's tasks have theirs from the array, and a finished job needs none.
    pub(crate) program: Option<Arc<Program>>,
    pub(crate) payer: PayerId,
    /// The dependencies that have yet to end. An array has these for all its tasks.
    pub(crate) awaits: Vec<Dependency>,
    pub(crate) is_held: bool,
    /// Whether it takes an admin to release it.
    pub(crate) is_held_firmly: bool,
    /// Since when nothing but its turn has kept it from starting.
    pub(crate) queued_at_ms: Option<i64>,
    pub(crate) failed_launches: u32,
    pub(crate) run: Option<Box<Run>>,
    /// Since a recovery, it may have started without our knowing.
    pub(crate) in_doubt: bool,
    /// The framework that launched it, with its name for it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) task: Option<Box<(RandomId, String)>>,
    /// Of the job that it wants to be near. An array has this for all its tasks.
    #[serde(default, skip_serializing_if = "Footprint::is_empty")]
    pub(crate) footprint: Footprint,
    #[serde(default, skip_serializing_if = "Origin::is_unrestricted")]
    pub origin: Origin,
}

/// An attempt that some node still holds.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Run {
    pub(crate) nodes_left: usize,
    /// Of each share's porter, until all are known and go into the steering.
    pub(crate) addresses: Vec<Option<Address>>,
    pub(crate) steering: Steering,
    pub(crate) suspended_at: Option<Timestamp>,
    /// The alerts that keep it suspended.
    #[serde(default)]
    pub(crate) suspended_by: BTreeSet<String>,
    pub(crate) stop: Option<Stop>,
    /// The share whose outcome says how the attempt ended.
    pub(crate) verdict: Option<usize>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) deadline: Option<Deadline>,
}

/// Why an attempt is being stopped.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) enum Stop {
    /// It has ended on one of its nodes.
    Ended,
    Cancel {
        by: String,
    },
    Preempt {
        by: JobId,
    },
    Requeue,
    /// The reservation that it ran in is over.
    Expired(JobId),
    /// A node could not start it, and none of it has run.
    Retry(String),
    /// Slurm has ended it, and now lists the job as this. A reservation ends in the same way.
    Listed(Box<JobRecord>),
}

impl Job {
    pub(crate) fn new(record: JobRecord, payer: PayerId) -> Self {
        Self {
            record,
            program: None,
            payer,
            awaits: Vec::new(),
            is_held: false,
            is_held_firmly: false,
            queued_at_ms: None,
            failed_launches: 0,
            run: None,
            in_doubt: false,
            task: None,
            footprint: Footprint::new(),
            origin: Origin::default(),
        }
    }

    /// For a followed job whose attempt is over: when the next began, if it has.
    pub fn next_start(&self) -> Option<Timestamp> {
        let Stop::Listed(listed) = self.run.as_ref()?.stop.as_ref()? else { return None };
        listed.started_at.filter(|_| listed.started_at != self.record.started_at)
    }

    /// Whether Slurm has said how it ended, though its nodes may have yet to.
    pub fn is_over_in_slurm(&self) -> bool {
        match self.run.as_ref().and_then(|run| run.stop.as_ref()) {
            Some(Stop::Listed(listed)) => listed.state.is_finished(),
            _ => self.record.state.is_finished(),
        }
    }

    pub fn is_held(&self) -> bool {
        self.is_held
    }

    pub fn awaits(&self) -> &[Dependency] {
        &self.awaits
    }

    pub fn is_stopping(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.stop.is_some())
    }

    pub(crate) fn is_kept_suspended(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.suspended_by.is_empty())
    }

    pub fn steering(&self) -> Option<&Steering> {
        self.run.as_ref().map(|run| &run.steering)
    }

    /// Whether its nodes are still getting ready, so that none of it can have run.
    pub fn is_preparing(&self) -> bool {
        self.run.as_ref().is_some_and(|run| !run.addresses.is_empty())
    }

    /// Whether it is run again when one of its nodes falls silent, or if Slurm has ended it,
    /// whether it does without that node's figures.
    pub fn leaves_silent_nodes(&self) -> bool {
        if self.record.is_watched() {
            return self.is_stopping();
        }
        self.record.resources.requeue == Some(true) || self.is_preparing()
    }

    pub(crate) fn yields_in(&self, partition: &Partition) -> Preemption {
        yields(partition, self.record.resources.time_seconds, self.task.is_some())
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

    /// When it must end, if it goes on running.
    pub(crate) fn ends_at_ms(&self) -> i64 {
        self.limit_ends_at_ms().min(self.deadline_ms())
    }

    pub(crate) fn deadline_ms(&self) -> i64 {
        self.deadline().map_or(NEVER, |deadline| deadline.at_ms)
    }

    /// When its time limit runs out, if it goes on running.
    pub(crate) fn limit_ends_at_ms(&self) -> i64 {
        let JobRecord { started_at, resources, suspended_ms, .. } = &self.record;
        let start = started_at.map_or(0, Timestamp::as_millisecond) + suspended_ms;
        after(start, resources.time_seconds)
    }
}

/// A framework can launch a task again, and has no way to give it a time limit.
pub(crate) fn yields(partition: &Partition, limit: Option<u64>, is_task: bool) -> Preemption {
    if is_task && limit.is_none() { Preemption::Requeue } else { partition.yields(limit) }
}

/// The end of what has no time limit.
pub(crate) const NEVER: i64 = i64::MAX;

pub(crate) fn after(start_ms: i64, limit_seconds: Option<u64>) -> i64 {
    limit_seconds
        .map_or(NEVER, |limit| start_ms.saturating_add_unsigned(limit.saturating_mul(1000)))
}

pub(crate) type RequestKey = (u32, RandomId);

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Scheduler {
    pub(crate) rules: Rules,
    pub(crate) last_job: u64,
    /// Ids that a recovery passed over.
    pub(crate) skipped: Vec<RangeInclusive<u64>>,
    /// Unfinished jobs, and finished ones until they are archived.
    pub(crate) jobs: JobTable,
    /// Each job with one that awaits it.
    pub(crate) dependents: BTreeSet<(JobId, JobId)>,
    /// The latest archived jobs that did not complete, for a submission that was on its way.
    pub(crate) recent_failures: VecDeque<JobId>,
    pub(crate) nodes: BTreeMap<Name, Node>,
    pub(crate) ledger: Ledger,
    pub(crate) requests: BTreeMap<RequestKey, Option<JobId>>,
    pub(crate) requests_by_age: VecDeque<(Timestamp, RequestKey)>,
    /// By reactions, within the period of their cap.
    #[serde(default)]
    pub(crate) taken_out: Vec<(Timestamp, TakenOut)>,
    #[serde(default)]
    pub(crate) scheduling: Scheduling,
    #[serde(default)]
    pub(crate) following: Option<Following>,
    #[serde(default)]
    pub(crate) last_reservation: u64,
    /// With those that have ended lately.
    #[serde(default)]
    pub(crate) reservations: BTreeMap<JobId, Reservation>,
    #[serde(default)]
    pub(crate) frameworks: BTreeMap<RandomId, Framework>,
    #[serde(default)]
    pub(crate) habits: Habits,
    /// Each job with one that wants to be near it.
    #[serde(default)]
    pub(crate) followers: BTreeSet<(JobId, JobId)>,
    /// Each reservation with a job whose deadline is for it.
    #[serde(default)]
    pub(crate) deadlines: BTreeSet<(JobId, JobId)>,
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
        self.ledger.queued()
    }

    /// The job itself, or for an array, its tasks.
    pub(crate) fn members(&self, id: JobId) -> Vec<JobId> {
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

    /// Whether it, or a task of its, has a hold or a suspension that only an admin may release.
    pub fn is_held_firmly(&self, id: JobId) -> bool {
        let mut jobs = self.members(id).into_iter().map(|id| &self.jobs[&id]);
        jobs.any(|job| job.is_held_firmly && job.is_waiting() || job.is_kept_suspended())
    }

    /// Whether the steps of the job cross the network.
    pub fn has_porters(&self, job: &Job) -> bool {
        job.record.shares.len() > 1 || self.program(job.record.id).is_some_and(|p| p.is_attached())
    }

    /// Without its credential, which only a collector can make.
    pub fn layout(&self, Job { record, run, .. }: &Job) -> Layout {
        Layout {
            attempt: record.attempt_id(),
            cpus_per_task: record.cpus_per_task,
            shares: record.shares.clone(),
            addresses: run.as_ref().map_or(Vec::new(), |run| run.steering.addresses.clone()),
            credential: None,
        }
    }

    pub fn launch(&self, id: JobId, node: &Node) -> Option<Launch> {
        let (job, holding) = (self.jobs.get(&id)?, node.holdings.get(&id)?);
        Some(Launch {
            user: job.record.user.clone(),
            name: job.record.name.clone(),
            resources: job.record.resources.clone(),
            program: match job.record.is_watched() {
                true => Arc::default(),
                false => self.program(id)?.clone(),
            },
            layout: self.layout(job),
            has_run: !job.record.earlier.is_empty(),
            share: holding.share,
            cpu_slots: holding.cpu_slots.clone(),
            gpu_slots: holding.gpu_slots.clone(),
            rota: holding.rota.as_deref().cloned(),
        })
    }
}
