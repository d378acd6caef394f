//! Applies an event, and keeps the list of nodes.

use std::collections::BTreeSet;

use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::{Closure, Refusal};
use anthill_protocol::{AttemptId, JobId, Name};

use crate::state::Stop;
use crate::{Effect, Errand, Event, Job, Reply, Scheduler, Stamp};

impl Scheduler {
    /// An event that no longer makes sense, such as starting a cancelled job, changes nothing.
    pub fn apply(&mut self, stamp: Stamp, event: Event) -> (Reply, Vec<Effect>) {
        if matches!(event, Event::Close(..) | Event::Act { .. } | Event::Intervene(..))
            && let Err(refusal) = self.ensure_room_for_errands()
        {
            return (Err(refusal), Vec::new());
        }
        let mut change = Change { state: self, stamp, effects: Vec::new(), ended: Vec::new() };
        let mut reply = Ok(None);
        match event {
            Event::Enrolled(names) => change.on_enrolled(&names),
            Event::Joined { node, inventory, is_workstation } => {
                change.on_joined(node, *inventory, is_workstation);
            }
            Event::Close(node, closure) => reply = change.on_close(&node, closure).map(|()| None),
            Event::Rule(ruling) => {
                reply = change.state.rule(ruling).map(|()| None);
                change.renew_tenancies();
            }
            Event::Reserve { request, user, wish, guest_uids, role } => {
                reply = change.on_reserve(request, user, *wish, guest_uids, role)
            }
            Event::Rebook { request, by, reservation, change: how, role } => {
                reply = change.on_rebook(request, &by, reservation, how, role).map(|()| None)
            }
            Event::Tick => change.on_tick(),
            Event::Witnessed(words) => words.into_iter().for_each(|word| change.on_word(word)),
            Event::Framework(id, event) => reply = change.on_framework(id, event).map(|()| None),
            Event::Submit(submission) => reply = change.on_submit(*submission),
            Event::Numbers(request, count) => reply = Ok(change.on_number(request, count)),
            Event::Scheduling(now) => reply = change.on_scheduling(now).map(|()| None),
            Event::Listing(listing) => change.on_listing(*listing),
            Event::Act { request, jobs, action, by } => change.on_act(request, &jobs, action, &by),
            Event::Intervene(order, cap) => {
                reply = change.on_intervention(*order, cap).map(|()| None)
            }
            Event::Plan(plan) => change.on_plan(plan),
            Event::Ready { node, attempt, address } => change.on_ready(&node, attempt, address),
            Event::Ended(ends) => {
                ends.into_iter()
                    .for_each(|(node, attempt, end)| change.on_ended(&node, attempt, end));
            }
            Event::Silent(silent) => {
                silent.into_iter().for_each(|(node, attempt)| change.on_silent(&node, attempt));
            }
            Event::Archived(jobs) => jobs.into_iter().for_each(|job| change.on_archived(job)),
            Event::Recovered { highest_job, finished } => {
                change.on_recovered(highest_job, &finished)
            }
            Event::Found { node, held } => change.on_found(&node, &held),
        }
        change.settle_dependencies();
        (reply, change.effects)
    }
}

/// The application of one event.
pub(crate) struct Change<'a> {
    pub(crate) state: &'a mut Scheduler,
    pub(crate) stamp: Stamp,
    pub(crate) effects: Vec<Effect>,
    /// Jobs whose dependents have yet to hear, each with whether it completed.
    pub(crate) ended: Vec<(JobId, bool)>,
}

impl Change<'_> {
    pub(crate) fn revise(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        if let Some(job) = self.state.jobs.get_mut(&id) {
            change(job);
            job.record.revision = self.stamp.revision;
            self.effects.push(Effect::Publish(id));
        }
    }

    fn on_enrolled(&mut self, names: &BTreeSet<Name>) {
        let gone = self.state.nodes.keys().filter(|name| !names.contains(name));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.give_up_all_on(&name, "was removed from the cluster");
            self.forget_berths_on(&name);
            self.state.nodes.remove(&name);
        }
    }

    fn on_joined(&mut self, name: Name, inventory: Inventory, is_workstation: bool) {
        // Launching again what the node has forgotten could start an attempt twice.
        if self.state.nodes.get(&name).is_some_and(|node| node.inventory.disk != inventory.disk) {
            self.give_up_all_on(&name, "came back without its data");
        }
        let node = self.state.nodes.entry(name).or_default();
        (node.inventory, node.is_workstation) = (inventory, is_workstation);
    }

    fn on_close(&mut self, name: &Name, closure: Option<Closure>) -> Result<(), Refusal> {
        let node = self.state.nodes.get_mut(name).ok_or(Refusal::NoSuchNode(name.clone()))?;
        node.closure = closure.clone();
        node.drained_by.clear();
        if self.state.following.is_some() {
            self.ask_slurm(Errand::Node(name.clone(), closure));
        } else if closure.is_some_and(|closure| closure.is_down) {
            self.give_up_all_on(name, "was marked down");
        }
        Ok(())
    }

    fn give_up_all_on(&mut self, name: &Name, why: &str) {
        for job in self.state.nodes[name].holdings.keys().copied().collect::<Vec<_>>() {
            self.give_up(job, name, why);
        }
    }

    /// Gives up on a node's share of an attempt, of which it has not told the end.
    fn give_up(&mut self, id: JobId, node: &Name, why: &str) {
        let job = &self.state.jobs[&id];
        if job.leaves_silent_nodes() {
            self.stop(id, Stop::Requeue);
        }
        let outcome =
            Outcome::unmeasured(JobState::NodeFail, format!("{node} {why}"), self.stamp.at);
        self.end_share(id, node, outcome);
    }

    fn on_silent(&mut self, node: &Name, attempt: AttemptId) {
        if self.held_by(node, attempt).is_some_and(Job::leaves_silent_nodes) {
            self.give_up(attempt.job, node, "fell silent");
        }
    }

    fn on_ended(&mut self, node: &Name, attempt: AttemptId, outcome: Outcome) {
        if self.held_by(node, attempt).is_some() && outcome.state.is_finished() {
            self.end_share(attempt.job, node, outcome);
        }
    }

    /// A node's word on an attempt counts only if it holds it.
    pub(crate) fn held_by(&self, node: &Name, attempt: AttemptId) -> Option<&Job> {
        self.state.nodes.get(node)?.holdings.get(&attempt.job)?;
        self.state.jobs.get(&attempt.job).filter(|job| job.record.attempt_id() == attempt)
    }
}
