//! What each event does to the state.

use std::collections::BTreeSet;
use std::path::Path;
use std::sync::Arc;

use anthill_protocol::job::{JobRecord, JobSpec, JobState, Outcome, Program, Usage};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::{Closure, Refusal};
use anthill_protocol::{AttemptId, JobId, Name, RandomId, User};
use jiff::{SignedDuration, Timestamp};

use crate::{Effect, Event, Job, Node, Reply, Scheduler, Stamp};

/// How long a repeated submission still finds its job.
const REQUEST_MEMORY: SignedDuration = SignedDuration::from_hours(24);
/// And so many of the latest always do, even after the leader's clock has jumped.
const LATEST_REQUESTS: usize = 10_000;
const MAX_SHOWN_COMMAND_CHARS: usize = 1000;

impl Scheduler {
    /// An event that no longer makes sense, such as starting a cancelled job, changes nothing.
    pub fn apply(&mut self, stamp: Stamp, event: Event) -> (Reply, Vec<Effect>) {
        let mut change = Change { state: self, stamp, effects: Vec::new() };
        let mut reply = Ok(None);
        match event {
            Event::Enrolled(names) => change.on_enrolled(&names),
            Event::Joined { node, inventory, is_workstation } => {
                change.on_joined(node, *inventory, is_workstation);
            }
            Event::Close(node, closure) => reply = change.on_close(&node, closure).map(|()| None),
            Event::Submit { request, user, spec } => {
                reply = change.on_submit(request, user, spec).map(Some);
            }
            Event::Start(starts) => starts.into_iter().for_each(|(j, n)| change.on_start(j, n)),
            Event::Cancel { jobs, by } => jobs.into_iter().for_each(|j| change.on_cancel(j, &by)),
            Event::Hold { jobs, by } => {
                jobs.into_iter().for_each(|job| change.hold(job, &format!("held by {by}")));
            }
            Event::Release(jobs) => jobs.into_iter().for_each(|job| change.on_release(job)),
            Event::Ended { node, attempt, outcome } => change.on_ended(&node, attempt, outcome),
            Event::Silent(attempts) => attempts.into_iter().for_each(|one| change.on_silent(one)),
            Event::Archived(jobs) => jobs.into_iter().for_each(|job| change.on_archived(job)),
            Event::Recovered { highest_job, finished } => {
                change.on_recovered(highest_job, &finished)
            }
            Event::Found { node, held } => change.on_found(&node, &held),
        }
        (reply, change.effects)
    }
}

/// The application of one event.
pub(crate) struct Change<'a> {
    pub(crate) state: &'a mut Scheduler,
    pub(crate) stamp: Stamp,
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

    fn on_joined(&mut self, name: Name, inventory: Inventory, is_workstation: bool) {
        // Launching again what the node has forgotten could start an attempt twice.
        if self.state.nodes.get(&name).is_some_and(|node| node.inventory.disk != inventory.disk) {
            self.fail_jobs_on(&name, "came back without its data");
        }
        let node = self.state.nodes.entry(name).or_insert_with(|| Node {
            inventory: inventory.clone(),
            is_workstation,
            closure: None,
            jobs: BTreeSet::new(),
            allocated_cpus: 0,
            allocated_memory_bytes: 0,
        });
        (node.inventory, node.is_workstation) = (inventory, is_workstation);
    }

    fn on_close(&mut self, name: &Name, closure: Option<Closure>) -> Result<(), Refusal> {
        let node = self.state.nodes.get_mut(name).ok_or(Refusal::NoSuchNode(name.clone()))?;
        node.closure = closure;
        if node.closure.as_ref().is_some_and(|closure| closure.is_down) {
            self.fail_jobs_on(name, "was marked down");
        }
        Ok(())
    }

    fn fail_jobs_on(&mut self, name: &Name, why: &str) {
        for job in self.state.nodes[name].jobs.clone() {
            self.give_up(job, format!("{name} {why}"));
        }
    }

    /// Gives up on a running attempt, of which its node has not told the end.
    fn give_up(&mut self, id: JobId, reason: String) {
        let job = &self.state.jobs[&id];
        if job.cancelled_by.is_some() {
            return self
                .finish(id, Outcome::unmeasured(JobState::Cancelled, reason, self.stamp.at));
        }
        if !job.record.resources.requeue {
            return self.finish(id, Outcome::unmeasured(JobState::NodeFail, reason, self.stamp.at));
        }
        self.vacate(id);
        self.state.pending.insert(id);
        self.revise(id, |job| {
            job.in_doubt = false;
            let JobRecord { state, nodes, started_at, containment, .. } = &mut job.record;
            (*state, *nodes, *started_at, *containment) =
                (JobState::Pending, Vec::new(), None, None);
        });
    }

    fn on_silent(&mut self, attempt: AttemptId) {
        if let Some(Job { record, .. }) = self.running(attempt)
            && record.resources.requeue
        {
            self.give_up(attempt.job, "its node fell silent".into());
        }
    }

    fn running(&self, attempt: AttemptId) -> Option<&Job> {
        self.state.jobs.get(&attempt.job).filter(|Job { record, .. }| {
            record.state == JobState::Running && record.attempt_id() == attempt
        })
    }

    pub(crate) fn revise(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        if let Some(job) = self.state.jobs.get_mut(&id) {
            change(job);
            job.record.revision = self.stamp.revision;
            self.effects.push(Effect::Publish(id));
        }
    }

    pub(crate) fn hold(&mut self, id: JobId, reason: &str) {
        if self.state.pending.remove(&id) {
            self.revise(id, |job| job.record.reason = Some(reason.into()));
        }
    }

    fn on_release(&mut self, id: JobId) {
        let waits = self.state.jobs.get(&id).is_some_and(|j| j.record.state == JobState::Pending);
        if waits && self.state.pending.insert(id) {
            self.revise(id, |job| (job.record.reason, job.in_doubt) = (None, false));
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
        while state.requests_by_age.len() > LATEST_REQUESTS
            && let Some((_, key)) = state.requests_by_age.pop_front_if(is_old)
        {
            state.requests.remove(&key);
        }
        let key = (user.uid, request);
        if let Some(&id) = state.requests.get(&key) {
            return Ok(id);
        }
        state.admits(&user, &spec)?;
        state.last_job += 1;
        let id = JobId(state.last_job);
        state.requests.insert(key, id);
        state.requests_by_age.push_back((stamp.at, key));

        let JobSpec { name, resources, program } = spec;
        let output = program.output_path(id).map(|path| Path::new(&program.folder).join(path));
        let record = JobRecord {
            id,
            revision: stamp.revision,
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
        state.jobs.insert(id, Job { record, program, cancelled_by: None, in_doubt: false });
        state.pending.insert(id);
        self.effects.push(Effect::Publish(id));
        Ok(id)
    }

    fn on_start(&mut self, id: JobId, name: Name) {
        let Scheduler { jobs, nodes, pending, .. } = &*self.state;
        let (Some(Job { record, .. }), Some(node)) = (jobs.get(&id), nodes.get(&name)) else {
            return;
        };
        let (free_cpus, free_memory) = node.free();
        let fits = record.resources.held_cpus() <= free_cpus
            && record.resources.memory_bytes.unwrap_or(0) <= free_memory;
        if fits && node.closure.is_none() && pending.contains(&id) {
            self.occupy(AttemptId { job: id, number: record.attempt + 1 }, &name);
        }
    }

    pub(crate) fn occupy(&mut self, attempt: AttemptId, name: &Name) {
        let (id, at) = (attempt.job, self.stamp.at);
        let Some(node) = self.state.nodes.get_mut(name) else { return };
        let resources = &self.state.jobs[&id].record.resources;
        node.jobs.insert(id);
        node.allocated_cpus += resources.held_cpus();
        node.allocated_memory_bytes += resources.memory_bytes.unwrap_or(0);
        let containment = Some(node.inventory.containment);
        self.state.pending.remove(&id);
        self.revise(id, |Job { record, in_doubt, .. }| {
            (record.state, record.attempt, record.reason) =
                (JobState::Running, attempt.number, None);
            (record.nodes, record.containment) = (vec![name.clone()], containment);
            (record.started_at, *in_doubt) = (Some(at), false);
        });
        self.effects.push(Effect::Dispatch(name.clone()));
    }

    /// Frees what the job holds.
    pub(crate) fn vacate(&mut self, id: JobId) {
        let record = &self.state.jobs[&id].record;
        self.state.pending.remove(&id);
        for name in &record.nodes {
            if let Some(node) = self.state.nodes.get_mut(name)
                && node.jobs.remove(&id)
            {
                node.allocated_cpus -= record.resources.held_cpus();
                node.allocated_memory_bytes -= record.resources.memory_bytes.unwrap_or(0);
                self.effects.push(Effect::Dispatch(name.clone()));
            }
        }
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
        let held = self.running(attempt).is_some_and(|job| job.record.nodes.contains(node));
        if held && outcome.state.is_finished() {
            self.finish(attempt.job, outcome);
        }
    }

    fn on_archived(&mut self, id: JobId) {
        if self.state.jobs.get(&id).is_some_and(|job| job.record.state.is_finished()) {
            self.state.jobs.remove(&id);
        }
    }

    pub(crate) fn finish(&mut self, id: JobId, outcome: Outcome) {
        self.vacate(id);
        self.revise(id, |Job { record, program, cancelled_by, in_doubt }| {
            (*program, *in_doubt) = (Arc::default(), false);
            record.state = outcome.state;
            record.exit_code = outcome.exit_code;
            record.reason = match cancelled_by {
                Some(by) if outcome.state == JobState::Cancelled => {
                    Some(format!("cancelled by {by}"))
                }
                _ => outcome.reason,
            };
            record.started_at = outcome.started_at.or(record.started_at);
            record.ended_at = Some(outcome.ended_at);
            record.usage = outcome.usage;
        });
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
