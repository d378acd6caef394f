//! Dispatches each event to its handler, and handles the events about nodes.

use std::collections::BTreeSet;

use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::node::Inventory;
use anthill_protocol::rpc::request::{ApiError, DrainState};
use anthill_protocol::{AttemptId, JobId, Name};

use crate::state::event::{Effect, Event, EventResult, EventStamp};
use crate::state::external::SlurmRequest;
use crate::state::node::Node;
use crate::state::transition::Transition;
use crate::state::{Job, Scheduler, StopReason};

impl Scheduler {
    /// Applies a committed event, and returns its reply and effects. A stale event, such as the
    /// start of a job that has been cancelled, changes nothing.
    pub fn apply(&mut self, stamp: EventStamp, event: Event) -> (EventResult, Vec<Effect>) {
        if matches!(event, Event::SetDrainState(..) | Event::Act { .. } | Event::Intervene(..))
            && let Err(refusal) = self.check_slurm_backlog()
        {
            return (Err(refusal), Vec::new());
        }
        let mut transition =
            Transition { state: self, stamp, effects: Vec::new(), ended: Vec::new() };
        let mut reply = Ok(None);
        match event {
            Event::Enrolled(names) => transition.on_enrolled(&names),
            Event::Joined { node, inventory, is_workstation } => {
                transition.on_joined(node, *inventory, is_workstation);
            }
            Event::SetDrainState(node, drain_state) => {
                reply = transition.on_set_drain_state(&node, drain_state).map(|()| None)
            }
            Event::Rule(rule_change) => {
                reply = transition.state.change_rules(rule_change).map(|()| None);
                transition.follow_rules();
            }
            Event::Rules(changes) => {
                reply = transition.state.change_rules_at_once(changes).map(|()| None);
                transition.follow_rules();
            }
            Event::Reserve { request, user, reservation_request, guest_uids, role } => {
                reply = transition.on_reserve(request, user, *reservation_request, guest_uids, role)
            }
            Event::UpdateReservation {
                request,
                by,
                reservation,
                change: update,
                role,
                if_sequence,
            } => {
                reply = transition
                    .on_update_reservation(request, &by, reservation, update, role, if_sequence)
                    .map(|()| None)
            }
            Event::Tick => transition.on_tick(),
            Event::Presence(reports) => {
                for report in reports {
                    transition.on_presence_report(report);
                }
            }
            Event::Framework(id, event) => {
                reply = transition.on_framework(id, event).map(|()| None)
            }
            Event::Submit(submission) => reply = transition.on_submit(*submission),
            Event::UpdateJob(update) => reply = transition.on_update_job(*update).map(|()| None),
            Event::AllocateIds(request, count) => {
                reply = Ok(transition.on_allocate_ids(request, count))
            }
            Event::Scheduling(mode) => reply = transition.on_scheduling(mode).map(|()| None),
            Event::SlurmUpdate(slurm_update) => transition.on_slurm_update(*slurm_update),
            Event::Act { request, jobs, action, by } => {
                transition.on_action(request, &jobs, action, &by)
            }
            Event::Intervene(remediation, cap) => {
                reply = transition.on_remediation(*remediation, cap).map(|()| None)
            }
            Event::Plan(plan) => transition.on_plan(plan),
            Event::Ready { node, attempt, address } => transition.on_ready(&node, attempt, address),
            Event::ClockSet(node, attempt, steps) => transition.on_clock_set(node, attempt, steps),
            Event::Ended(ends) => {
                for (node, attempt, end) in ends {
                    transition.on_ended(&node, attempt, end);
                }
            }
            Event::Silent(silent) => {
                for (node, attempt) in silent {
                    transition.on_silent(&node, attempt);
                }
            }
            Event::Settle(settlements) => transition.on_settle(settlements),
            Event::Archived(jobs) => {
                for job in jobs {
                    transition.on_archived(job);
                }
            }
            Event::Recovered { highest_job, finished } => {
                transition.on_recovered(highest_job, &finished)
            }
            Event::Found { node, held } => transition.on_found(&node, &held),
        }
        transition.resolve_dependencies();
        transition.state.jobs.index_changed_jobs();
        (reply, transition.effects)
    }

    /// Records which admin has just set a node's drain state. The event does not say, because its
    /// format is that of the first release.
    pub fn attribute_drain(&mut self, node: &Name, admin: &str) {
        if let Some(stamp) = self.nodes.get_mut(node).and_then(|node| node.drain_stamp.as_mut()) {
            stamp.by = Some(admin.into());
        }
    }
}

impl Transition<'_> {
    /// Brings what depends on the rules up to date with them.
    fn follow_rules(&mut self) {
        self.update_ledgers();
        self.resend_active_reservations();
    }

    fn on_enrolled(&mut self, names: &BTreeSet<Name>) {
        let gone = self.state.nodes.keys().filter(|name| !names.contains(name));
        for name in gone.cloned().collect::<Vec<_>>() {
            self.abandon_all_on(&name, "was removed from the cluster");
            self.remove_node_from_reservations(&name);
            self.state.nodes.remove(&name);
        }
    }

    fn on_joined(&mut self, name: Name, inventory: Inventory, is_workstation: bool) {
        // A new disk id means that the node has forgotten which attempts it started. Resending
        // their launches could start an attempt twice, so they are abandoned instead.
        if self.state.nodes.get(&name).is_some_and(|node| node.inventory.disk != inventory.disk) {
            self.abandon_all_on(&name, "reconnected without its saved job state");
        }
        let joined_at = Some(self.stamp.at);
        let node =
            self.state.nodes.entry(name).or_insert_with(|| Node { joined_at, ..Node::default() });
        node.inventory = inventory;
        node.is_workstation = is_workstation;
    }

    fn on_set_drain_state(
        &mut self,
        name: &Name,
        drain_state: Option<DrainState>,
    ) -> Result<(), ApiError> {
        let node = self.state.nodes.get_mut(name).ok_or(ApiError::NoSuchNode(name.clone()))?;
        node.set_drain_state(drain_state.clone(), self.stamp.at);
        node.drained_by.clear();
        if self.state.slurm_mirror.is_some() {
            self.queue_slurm_request(SlurmRequest::Node(name.clone(), drain_state));
        } else if drain_state.is_some_and(|drain_state| drain_state.is_down) {
            self.abandon_all_on(name, "was marked down");
        }
        Ok(())
    }

    fn abandon_all_on(&mut self, name: &Name, why: &str) {
        for job in self.state.nodes[name].holdings.keys().copied().collect::<Vec<_>>() {
            self.abandon_share(job, name, why);
        }
    }

    /// Ends a node's share of an attempt as a node failure, without waiting for the node to report.
    fn abandon_share(&mut self, id: JobId, node: &Name, why: &str) {
        let job = &self.state.jobs[&id];
        if job.abandons_silent_nodes() {
            self.stop(id, StopReason::Requeue);
        }
        let outcome =
            Outcome::unmeasured(JobState::NodeFail, format!("{node} {why}"), self.stamp.at);
        self.end_share(id, node, outcome);
    }

    fn on_clock_set(&mut self, node: Name, attempt: AttemptId, steps: Vec<ClockStep>) {
        if self.job_held_by(&node, attempt).is_some() {
            self.update_job(attempt.job, |job| drop(job.record.clock_steps.insert(node, steps)));
        }
    }

    fn on_silent(&mut self, node: &Name, attempt: AttemptId) {
        if self.job_held_by(node, attempt).is_some_and(Job::abandons_silent_nodes) {
            self.abandon_share(attempt.job, node, "fell silent");
        }
    }

    fn on_ended(&mut self, node: &Name, attempt: AttemptId, outcome: Outcome) {
        if self.job_held_by(node, attempt).is_some() && outcome.state.is_finished() {
            self.end_share(attempt.job, node, outcome);
        }
    }
}
