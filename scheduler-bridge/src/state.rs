//! All that Raft replicates: the queue and the settings. Applying a decision does no I/O.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::request::{Action, Refusal};
use anthill_protocol::settings::{AdminAction, Change, Collector, Node, Setting, Settings};
use anthill_protocol::{JobId, Name, RandomId, Revision, Role, User};
use anthill_scheduler::{Effect, Event, Scheduler, Stamp};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::amendment::{self, Amendment};

/// So many admins' actions are remembered, for their repeats.
const REMEMBERED_ACTIONS: usize = 256;

/// A local cluster's machines, which `anthill up` decides while no collector runs.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Declared {
    pub collectors: BTreeMap<Name, Collector>,
    pub nodes: BTreeSet<Name>,
    /// How often `anthill down` has been run. No job outlasts that, even if no collector heard it.
    pub downs: u64,
}

impl Declared {
    pub(crate) fn lay_over(&self, settings: &mut Settings) {
        let node = Node { enrolment: Revision::default(), role: Role::Node, is_trusted: false };
        settings.collectors = self.collectors.clone();
        settings.nodes = self.nodes.iter().map(|name| (name.clone(), node)).collect();
    }
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) enum Decision {
    Queue(Event),
    Amend(Amendment),
    Declare(Declared),
}

#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// By the leader's clock.
    pub(crate) at: Timestamp,
    pub(crate) decision: Decision,
    /// For the admins' log, if the decision stands.
    pub(crate) action: Option<AdminAction>,
}

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Decided {
    pub(crate) revision: Revision,
    /// The one that a submission created.
    pub(crate) job: Option<JobId>,
    /// Its record, unless that has been archived, for a collector whose own copy is behind.
    pub(crate) record: Option<Box<JobRecord>>,
}

pub(crate) type Reply = Result<Decided, Refusal>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct State {
    pub(crate) scheduler: Scheduler,
    pub(crate) settings: Settings,
    pub(crate) declared: Option<Declared>,
    actions: VecDeque<(RandomId, String, Decided)>,
}

fn is_enrolled(settings: &Settings, name: &Name, is_workstation: bool) -> bool {
    settings.nodes.get(name).is_some_and(|node| (node.role == Role::Workstation) == is_workstation)
}

impl State {
    pub(crate) fn founded_on(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// What came of the action, if this is a repeat.
    pub(crate) fn recall(&self, action: &AdminAction) -> Option<Decided> {
        let same =
            self.actions.iter().find(|(id, text, _)| (*id, text) == (action.id, &action.action));
        same.map(|(.., decided)| decided.clone())
    }

    pub(crate) fn apply(&mut self, index: u64, proposal: Proposal) -> (Reply, Vec<Effect>) {
        let Proposal { at, decision, action } = proposal;
        if let Some(decided) = action.as_ref().and_then(|action| self.recall(action)) {
            return (Ok(decided), Vec::new());
        }
        let revision = Revision { epoch: self.settings.revision.epoch, index };
        // The uid travels beside the change, which has no room for it in the first release's format.
        let new_admin = match &decision {
            Decision::Amend(Amendment::Change(Change::AddAdmin(name))) => {
                action.as_ref().and_then(|action| Some((name.clone(), action.admin_uid?)))
            }
            _ => None,
        };
        let (stamp, mut effects) = (Stamp { revision, at }, Vec::new());
        let reply = self.decide(stamp, decision, &mut effects).map(|job| {
            let record =
                job.and_then(|id| Some(self.scheduler.jobs().get(&id)?.record.clone().into()));
            Decided { revision, job, record }
        });
        if let (Ok(decided), Some(AdminAction { id, action, .. })) = (&reply, action) {
            self.settings.admin_uids.extend(new_admin);
            self.actions.push_front((id, action, decided.clone()));
            self.actions.truncate(REMEMBERED_ACTIONS);
        }
        (reply, effects)
    }

    fn decide(
        &mut self,
        stamp: Stamp,
        decision: Decision,
        effects: &mut Vec<Effect>,
    ) -> anthill_scheduler::Reply {
        let Self { scheduler, settings, declared, .. } = self;
        let (mut events, mut before) = (Vec::new(), Vec::new());
        if !matches!(decision, Decision::Queue(_)) {
            before.extend(settings.nodes.keys().cloned());
        }
        match decision {
            Decision::Queue(Event::Joined { node, is_workstation, .. })
                if !is_enrolled(settings, &node, is_workstation) =>
            {
                return Err(Refusal::NoSuchNode(node));
            }
            Decision::Queue(event) => {
                let (reply, more) = scheduler.apply(stamp, event);
                effects.extend(more);
                return reply;
            }
            Decision::Amend(Amendment::Change(change @ Change::Set(Setting::Scheduler(now)))) => {
                let (reply, more) = scheduler.apply(stamp, Event::Scheduling(now));
                effects.extend(more);
                reply.and_then(|_| amendment::apply(settings, stamp, Amendment::Change(change)))?;
            }
            Decision::Amend(amendment) => amendment::apply(settings, stamp, amendment)?,
            Decision::Declare(machines) => {
                if declared.as_ref().is_some_and(|before| before.downs != machines.downs) {
                    let ours = scheduler.jobs().iter().filter(|(_, job)| !job.record.is_followed());
                    let jobs = ours.map(|(&id, _)| id).collect();
                    let by = User { name: "`anthill down`".into(), uid: 0 };
                    events.push(Event::Act {
                        request: RandomId(0),
                        jobs,
                        action: Action::Cancel,
                        by,
                    });
                }
                declared.insert(machines).lay_over(settings);
            }
        }
        settings.revision = stamp.revision;
        settings
            .former_nodes
            .extend(before.into_iter().filter(|name| !settings.nodes.contains_key(name)));
        settings.former_nodes.retain(|name| !settings.nodes.contains_key(name));
        // One that has been enrolled again in another role is a stranger until it has joined.
        let nodes = scheduler
            .nodes()
            .iter()
            .filter(|(name, node)| is_enrolled(settings, name, node.is_workstation));
        events.push(Event::Enrolled(nodes.map(|(name, _)| name.clone()).collect()));
        effects.extend(events.into_iter().flat_map(|event| scheduler.apply(stamp, event).1));
        Ok(None)
    }

    /// Starts an epoch that outranks all before it, even if the same state is recovered twice.
    pub(crate) fn begin_epoch(
        &mut self,
        highest_job: JobId,
        finished: Vec<(JobId, JobState)>,
        at: Timestamp,
    ) {
        let epoch = (self.settings.revision.epoch + 1).max(at.as_second().max(0) as u64);
        self.settings.revision = Revision { epoch, index: 0 };
        // Whether they have been used since is lost.
        self.settings.invitations.retain(|_, invitation| invitation.hosts.is_some());
        let stamp = Stamp { revision: self.settings.revision, at };
        let _ = self.scheduler.apply(stamp, Event::Recovered { highest_job, finished });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_repeated_admin_action_has_no_effect_while_it_is_among_the_latest_256() {
        for (later_actions, is_done_again) in [(255, false), (256, true)] {
            let mut state = State::default();
            let mut act = |id, change| {
                let at = Timestamp::UNIX_EPOCH;
                let (user, machine, action, admin_uid) = Default::default();
                let action = AdminAction { id: RandomId(id), at, user, machine, action, admin_uid };
                let decision = Decision::Amend(Amendment::Change(change));
                state.apply(id, Proposal { at, decision, action: Some(action) }).0.unwrap();
            };
            let open_jobs = |is_on| Change::Set(Setting::OpenJobs(is_on));
            act(0, open_jobs(true));
            (1..=later_actions).for_each(|id| act(id, open_jobs(false)));
            act(0, open_jobs(true));
            assert_eq!(state.settings.policy.open_jobs, is_done_again);
        }
    }
}
