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
use crate::caller::{nodes_closed_to, would_gain_admin_rights};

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

/// The nodes on which some users have more rights than elsewhere, each with whether it is trusted
/// and whether it is a collector's machine.
fn privileged_nodes(settings: &Settings) -> BTreeSet<(Name, bool, bool)> {
    let all = settings.nodes.iter();
    all.map(|(name, node)| (name, node.is_trusted, settings.collectors.contains_key(name)))
        .filter(|&(_, is_trusted, is_collector)| is_trusted || is_collector)
        .map(|(name, is_trusted, is_collector)| (name.clone(), is_trusted, is_collector))
        .collect()
}

/// A job that is on the node already cannot be kept off it.
fn check_trust(scheduler: &Scheduler, settings: &Settings, name: &Name) -> Result<(), Refusal> {
    let held = scheduler.nodes().get(name).into_iter().flat_map(|node| node.holdings.keys());
    let mut jobs = held.filter_map(|id| scheduler.jobs().get(id));
    match jobs.find(|job| would_gain_admin_rights(settings, &job.record.user, job.origin)) {
        None => Ok(()),
        Some(job) => Err(Refusal::Invalid(format!(
            "job {} runs on {name} as the admin {}, but came from a machine that is not trusted; \
             cancel it or wait for its end",
            job.record.id, job.record.user.name
        ))),
    }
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
        let adds_admin =
            matches!(decision, Decision::Amend(Amendment::Change(Change::AddAdmin(_))));
        let privileged_before =
            (!matches!(decision, Decision::Queue(_))).then(|| privileged_nodes(&self.settings));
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
        let settings = &self.settings;
        if adds_admin || privileged_before.is_some_and(|old| old != privileged_nodes(settings)) {
            let closed_to = |user: &User, origin| nodes_closed_to(settings, user, origin);
            effects.extend(self.scheduler.exclude_nodes(stamp, closed_to));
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
        match &decision {
            Decision::Amend(Amendment::Change(Change::TrustNode(name, true))) => {
                check_trust(scheduler, settings, name)?;
            }
            // Porters must hear of a revocation.
            Decision::Amend(Amendment::Change(
                Change::RevokeTokens | Change::RevokeTokensOf(..),
            )) => {
                let busy = scheduler.nodes().iter().filter(|(_, node)| !node.holdings.is_empty());
                effects.extend(busy.map(|(name, _)| Effect::Dispatch(name.clone())));
            }
            _ => {}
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
    use anthill_protocol::job::{JobSpec, Program};
    use anthill_protocol::node::Inventory;
    use anthill_scheduler::{LiveNode, Origin, Submission};

    use super::*;

    const AT: Timestamp = Timestamp::UNIX_EPOCH;

    fn commit(state: &mut State, decision: Decision) -> Reply {
        state.apply(1, Proposal { at: AT, decision, action: None }).0
    }

    fn change(state: &mut State, change: Change) -> Reply {
        commit(state, Decision::Amend(Amendment::Change(change)))
    }

    /// A cluster of one node, with a waiting array of two tasks in the name `alice`.
    fn with_array(node: &Name, is_untrusted: bool) -> State {
        let mut state = State::default();
        let enrolled = Node { enrolment: Revision::default(), role: Role::Node, is_trusted: false };
        state.settings.nodes.insert(node.clone(), enrolled);
        let inventory = Inventory { offered_cpus: 2, ..Inventory::default() }.into();
        let joined = Event::Joined { node: node.clone(), inventory, is_workstation: false };
        commit(&mut state, Decision::Queue(joined)).unwrap();
        let program = Program { arguments: vec!["true".into()], ..Program::default() }.into();
        let spec = JobSpec { program, array: Some("1-2".parse().unwrap()), ..JobSpec::default() };
        let user = User { name: "alice".into(), uid: 1000 };
        let mut submission = Submission::new(RandomId(1), user, spec);
        submission.origin = Some(Origin { is_untrusted, ..Origin::default() });
        commit(&mut state, Decision::Queue(Event::Submit(submission.into()))).unwrap();
        state
    }

    #[test]
    fn a_job_from_an_untrusted_node_is_kept_off_a_node_that_gives_admin_rights_later() {
        let node: Name = "a".parse().unwrap();
        let live = [(node.clone(), LiveNode::default())].into();
        let trust = Change::TrustNode(node.clone(), true);
        let add = Change::AddAdmin("alice".into());
        for (is_untrusted, starts) in [(true, 0), (false, 2)] {
            for [first, second] in [[&trust, &add], [&add, &trust]] {
                let mut state = with_array(&node, is_untrusted);
                change(&mut state, first.clone()).unwrap();
                let earlier_plan = state.scheduler.plan(&live, AT);
                assert_eq!(earlier_plan.starts.len(), 2);
                change(&mut state, second.clone()).unwrap();
                assert_eq!(state.scheduler.plan(&live, AT).starts.len(), starts);
                commit(&mut state, Decision::Queue(Event::Plan(earlier_plan))).unwrap();
                assert_eq!(state.scheduler.running_jobs(), starts);
            }
        }
    }

    #[test]
    fn a_node_is_not_trusted_while_it_runs_an_admins_job_from_an_untrusted_node() {
        let node: Name = "a".parse().unwrap();
        let live = [(node.clone(), LiveNode::default())].into();
        for is_untrusted in [true, false] {
            let mut state = with_array(&node, is_untrusted);
            change(&mut state, Change::AddAdmin("alice".into())).unwrap();
            let plan = state.scheduler.plan(&live, AT);
            commit(&mut state, Decision::Queue(Event::Plan(plan))).unwrap();
            let reply = change(&mut state, Change::TrustNode(node.clone(), true));
            assert_eq!(reply.is_err(), is_untrusted, "{reply:?}");
            assert_eq!(state.settings.nodes[&node].is_trusted, !is_untrusted);
        }
    }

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
