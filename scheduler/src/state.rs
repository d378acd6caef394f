//! The queue and the nodes' books, and the events that change them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobSpec, JobState, Launch, Outcome, Program, Usage};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::Refusal;
use anthill_protocol::{AttemptId, JobId, Name, RandomId, User};
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use crate::admission;

/// How long a repeated submission still finds its job.
const REQUEST_MEMORY: SignedDuration = SignedDuration::from_hours(24);
const MAX_SHOWN_COMMAND_CHARS: usize = 1000;

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub enum Event {
    /// The nodes that belong to the cluster. Any others are forgotten.
    Enrolled(BTreeSet<Name>),
    Joined {
        node: Name,
        inventory: Box<Inventory>,
    },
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
    Ended {
        node: Name,
        attempt: AttemptId,
        outcome: Outcome,
    },
    /// These finished jobs are safe in history, and can leave the state.
    Archived(Vec<JobId>),
}

/// Where an event stands in the log, and when the leader proposed it.
#[derive(Debug, Clone, Copy)]
pub struct Stamp {
    pub index: u64,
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
    program: Arc<Program>,
    /// Set once someone has asked to stop the running job.
    pub cancelled_by: Option<String>,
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
    pub jobs: BTreeSet<JobId>,
    pub allocated_cpus: u32,
    pub allocated_memory_bytes: u64,
}

impl Node {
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
    last_job: u64,
    /// Unfinished jobs, and finished ones until they are archived.
    pub(crate) jobs: BTreeMap<JobId, Job>,
    pub(crate) pending: BTreeSet<JobId>,
    pub(crate) nodes: BTreeMap<Name, Node>,
    requests: BTreeMap<RequestKey, JobId>,
    requests_by_age: VecDeque<(Timestamp, RequestKey)>,
}

impl Scheduler {
    pub fn jobs(&self) -> &BTreeMap<JobId, Job> {
        &self.jobs
    }

    pub fn nodes(&self) -> &BTreeMap<Name, Node> {
        &self.nodes
    }

    /// Whether a submission would be accepted now. A refusal found here need not be committed.
    pub fn admits(&self, spec: &JobSpec) -> Result<(), Refusal> {
        admission::check(spec, &self.nodes, self.jobs.len())
    }

    /// An event that no longer makes sense, such as starting a cancelled job, changes nothing.
    pub fn apply(&mut self, stamp: Stamp, event: Event) -> (Reply, Vec<Effect>) {
        let mut change = Change { state: self, stamp, effects: Vec::new() };
        let mut reply = Ok(None);
        match event {
            Event::Enrolled(names) => change.on_enrolled(&names),
            Event::Joined { node, inventory } => change.on_joined(node, *inventory),
            Event::Submit { request, user, spec } => {
                reply = change.on_submit(request, user, spec).map(Some);
            }
            Event::Start(starts) => starts.into_iter().for_each(|(j, n)| change.on_start(j, n)),
            Event::Cancel { jobs, by } => jobs.into_iter().for_each(|j| change.on_cancel(j, &by)),
            Event::Ended { node, attempt, outcome } => change.on_ended(&node, attempt, outcome),
            Event::Archived(jobs) => jobs.into_iter().for_each(|job| change.on_archived(job)),
        }
        (reply, change.effects)
    }
}

/// The application of one event.
struct Change<'a> {
    state: &'a mut Scheduler,
    stamp: Stamp,
    effects: Vec<Effect>,
}

impl Change<'_> {
    fn on_enrolled(&mut self, names: &BTreeSet<Name>) {
        let gone = self.state.nodes.keys().filter(|name| !names.contains(name));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.fail_jobs_on(&name, "was removed from the cluster");
            self.state.nodes.remove(&name);
        }
    }

    fn on_joined(&mut self, name: Name, inventory: Inventory) {
        // Launching again what the node has forgotten could start an attempt twice.
        if self.state.nodes.get(&name).is_some_and(|node| node.inventory.disk != inventory.disk) {
            self.fail_jobs_on(&name, "came back without its data");
        }
        let node = self.state.nodes.entry(name).or_insert_with(|| Node {
            inventory: inventory.clone(),
            jobs: BTreeSet::new(),
            allocated_cpus: 0,
            allocated_memory_bytes: 0,
        });
        node.inventory = inventory;
    }

    fn fail_jobs_on(&mut self, name: &Name, why: &str) {
        for job in self.state.nodes[name].jobs.clone() {
            let reason = format!("{name} {why}");
            self.finish(job, Outcome::unmeasured(JobState::NodeFail, reason, self.stamp.at));
        }
    }

    fn on_submit(
        &mut self,
        request: RandomId,
        user: User,
        spec: JobSpec,
    ) -> Result<JobId, Refusal> {
        let Self { state, stamp, .. } = self;
        let is_old = |(at, _): &mut (Timestamp, _)| stamp.at.duration_since(*at) > REQUEST_MEMORY;
        while let Some((_, key)) = state.requests_by_age.pop_front_if(is_old) {
            state.requests.remove(&key);
        }
        let key = (user.uid, request);
        if let Some(&id) = state.requests.get(&key) {
            return Ok(id);
        }
        state.admits(&spec)?;
        state.last_job += 1;
        let id = JobId(state.last_job);
        state.requests.insert(key, id);
        state.requests_by_age.push_back((stamp.at, key));

        let JobSpec { name, resources, program } = spec;
        let output = program.output_path(id).map(|path| Path::new(&program.folder).join(path));
        let record = JobRecord {
            id,
            revision: stamp.index,
            name,
            user,
            resources,
            command: shown_command(&program),
            folder: program.folder.to_string_lossy().into_owned(),
            output: output.map(|path| path.to_string_lossy().into_owned()),
            state: JobState::Pending,
            attempt: 0,
            nodes: Vec::new(),
            containment: None,
            exit_code: None,
            reason: None,
            submitted_at: stamp.at,
            started_at: None,
            ended_at: None,
            usage: Usage::default(),
        };
        state.jobs.insert(id, Job { record, program, cancelled_by: None });
        state.pending.insert(id);
        self.effects.push(Effect::Publish(id));
        Ok(id)
    }

    fn on_start(&mut self, id: JobId, name: Name) {
        let Scheduler { jobs, nodes, pending, .. } = self.state;
        let (Some(job), Some(node)) = (jobs.get_mut(&id), nodes.get_mut(&name)) else { return };
        let record = &mut job.record;
        let cpus = record.resources.held_cpus();
        let memory = record.resources.memory_bytes.unwrap_or(0);
        let (free_cpus, free_memory) = node.free();
        if cpus > free_cpus || memory > free_memory || !pending.remove(&id) {
            return;
        }
        node.jobs.insert(id);
        node.allocated_cpus += cpus;
        node.allocated_memory_bytes += memory;
        record.revision = self.stamp.index;
        record.state = JobState::Running;
        record.attempt += 1;
        record.nodes = vec![name.clone()];
        record.containment = Some(node.inventory.containment);
        record.started_at = Some(self.stamp.at);
        self.effects.extend([Effect::Publish(id), Effect::Dispatch(name)]);
    }

    fn on_cancel(&mut self, id: JobId, by: &str) {
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        if job.record.state.is_finished() {
            return;
        }
        job.cancelled_by.get_or_insert_with(|| by.to_owned());
        if job.record.state == JobState::Pending {
            self.finish(id, Outcome::unmeasured(JobState::Cancelled, "", self.stamp.at));
        } else {
            // Its resources stay held until the node says that its processes are gone.
            self.effects.extend(job.record.nodes.iter().cloned().map(Effect::Dispatch));
        }
    }

    fn on_ended(&mut self, node: &Name, attempt: AttemptId, outcome: Outcome) {
        let held = self.state.jobs.get(&attempt.job).is_some_and(|Job { record, .. }| {
            record.state == JobState::Running
                && record.attempt_id() == attempt
                && record.nodes.contains(node)
        });
        if held && outcome.state.is_finished() {
            self.finish(attempt.job, outcome);
        }
    }

    fn on_archived(&mut self, id: JobId) {
        if self.state.jobs.get(&id).is_some_and(|job| job.record.state.is_finished()) {
            self.state.jobs.remove(&id);
        }
    }

    fn finish(&mut self, id: JobId, outcome: Outcome) {
        let Some(Job { record, program, cancelled_by }) = self.state.jobs.get_mut(&id) else {
            return;
        };
        self.state.pending.remove(&id);
        for name in &record.nodes {
            if let Some(node) = self.state.nodes.get_mut(name) {
                node.jobs.remove(&id);
                node.allocated_cpus -= record.resources.held_cpus();
                node.allocated_memory_bytes -= record.resources.memory_bytes.unwrap_or(0);
                self.effects.push(Effect::Dispatch(name.clone()));
            }
        }
        *program = Arc::default();
        record.revision = self.stamp.index;
        record.state = outcome.state;
        record.exit_code = outcome.exit_code;
        record.reason = match cancelled_by {
            Some(by) if outcome.state == JobState::Cancelled => Some(format!("cancelled by {by}")),
            _ => outcome.reason,
        };
        record.started_at = outcome.started_at.or(record.started_at);
        record.ended_at = Some(outcome.ended_at);
        record.usage = outcome.usage;
        self.effects.push(Effect::Publish(id));
    }
}

/// The command as one would type it, cut short so that records stay small.
fn shown_command(program: &Program) -> String {
    let words = program.arguments.iter().map(|word| {
        let word = word.to_string_lossy();
        let is_plain = |c: char| c.is_alphanumeric() || "-_./=:,+@%".contains(c);
        if !word.is_empty() && word.chars().all(is_plain) {
            word.into_owned()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    });
    let command = words.collect::<Vec<_>>().join(" ");
    match command.char_indices().nth(MAX_SHOWN_COMMAND_CHARS) {
        Some((end, _)) => format!("{}…", &command[..end]),
        None => command,
    }
}
