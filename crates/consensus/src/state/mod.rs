//! The state that Raft replicates, which is the queue and the settings, and the commands that
//! change it. Applying a command does no I/O.

pub mod closed_nodes;
pub mod committed;
pub mod credentials;
pub mod keys;
pub mod settings_change;

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use anthill_protocol::config::settings::{
    AdminAction, CollectorEntry, NodeEntry, Setting, Settings, SettingsChange,
};
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::{ApiError, JobAction};
use anthill_protocol::{JobId, Name, RandomId, Revision, Role, User};
use anthill_scheduler::{Effect, Event, EventStamp, Scheduler};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::logging::variant_name;
use closed_nodes::{check_running_jobs, exclude_closed_nodes, nodes_closed_to};
use credentials::{Credential, CredentialList};
use keys::KeyCommand;
use settings_change::SettingsCommand;

/// The number of admin actions remembered, so that a retry is not applied twice.
const MAX_RECENT_ACTIONS: usize = 256;

/// A local cluster's machines, which `anthill up` sets while no collector is running.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StaticMembership {
    pub collectors: BTreeMap<Name, CollectorEntry>,
    pub nodes: BTreeSet<Name>,
    /// The number of times that `anthill down` has been run. A change cancels all jobs, even if no
    /// collector was running at the time.
    #[serde(rename = "downs")]
    pub stop_count: u64,
}

impl StaticMembership {
    pub(crate) fn apply_to(&self, settings: &mut Settings) {
        let node =
            NodeEntry { enrolment: Revision::default(), role: Role::Node, is_trusted: false };
        settings.collectors = self.collectors.clone();
        settings.nodes = self.nodes.iter().map(|name| (name.clone(), node)).collect();
    }
}

/// A change to the replicated state.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum Command {
    Queue(Event),
    #[serde(rename = "Amend")]
    Settings(SettingsCommand),
    #[serde(rename = "Declare")]
    SetStaticMembership(StaticMembership),
    ListCredential(Box<Credential>),
}

impl Command {
    /// Names the command for a log, without its contents.
    pub(crate) fn kind(&self) -> String {
        match self {
            Self::Queue(event) => variant_name(event),
            Self::Settings(SettingsCommand::Change(change)) => variant_name(change),
            Self::Settings(command) => variant_name(command),
            Self::SetStaticMembership(_) | Self::ListCredential(_) => variant_name(self),
        }
    }
}

/// The payload of a Raft log entry.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Proposal {
    /// The time of the proposal, by the leader's clock.
    pub(crate) at: Timestamp,
    #[serde(rename = "decision")]
    pub(crate) command: Command,
    /// The entry for the admin log, written if the command succeeds.
    pub(crate) action: Option<AdminAction>,
}

/// The result of a command that was applied successfully.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Applied {
    pub revision: Revision,
    /// The job that a submission created.
    pub job: Option<JobId>,
    /// The job's record, unless it has been archived, for a collector whose own copy is behind.
    pub record: Option<Box<JobRecord>>,
}

pub(crate) type CommandResult = Result<Applied, ApiError>;

#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct ReplicatedState {
    pub scheduler: Scheduler,
    pub settings: Settings,
    #[serde(rename = "declared")]
    pub static_membership: Option<StaticMembership>,
    #[serde(default, skip_serializing_if = "CredentialList::is_empty")]
    pub credentials: CredentialList,
    actions: VecDeque<(RandomId, String, Applied)>,
}

fn is_enrolled(settings: &Settings, name: &Name, is_workstation: bool) -> bool {
    settings.nodes.get(name).is_some_and(|node| (node.role == Role::Workstation) == is_workstation)
}

/// The nodes on which some users have more rights than elsewhere. Each comes with two flags:
/// whether it is trusted, and whether it is a collector's machine.
fn privileged_nodes(settings: &Settings) -> BTreeSet<(Name, bool, bool)> {
    let all = settings.nodes.iter();
    all.map(|(name, node)| (name, node.is_trusted, settings.collectors.contains_key(name)))
        .filter(|&(_, is_trusted, is_collector)| is_trusted || is_collector)
        .map(|(name, is_trusted, is_collector)| (name.clone(), is_trusted, is_collector))
        .collect()
}

/// Whether the command adds an admin or a collector, or trusts a node.
fn grants_rights(command: &SettingsCommand) -> bool {
    matches!(
        command,
        SettingsCommand::Change(SettingsChange::AddAdmin(_) | SettingsChange::TrustNode(_, true))
            | SettingsCommand::Enrol { reachable_at: Some(_), .. }
    )
}

impl ReplicatedState {
    pub fn with_settings(settings: Settings) -> Self {
        Self { settings, ..Self::default() }
    }

    /// Returns the earlier result if this action is a retry.
    pub fn previous_result(&self, action: &AdminAction) -> Option<Applied> {
        let same =
            self.actions.iter().find(|(id, text, _)| (*id, text) == (action.id, &action.action));
        same.map(|(.., applied)| applied.clone())
    }

    pub(crate) fn apply(&mut self, index: u64, proposal: Proposal) -> (CommandResult, Vec<Effect>) {
        let Proposal { at, command, action } = proposal;
        if let Some(applied) = action.as_ref().and_then(|action| self.previous_result(action)) {
            return (Ok(applied), Vec::new());
        }
        let revision = Revision { epoch: self.settings.revision.epoch, index };
        // The uid travels in the action, because the first release's format of the change has no
        // field for it.
        let new_admin = match &command {
            Command::Settings(SettingsCommand::Change(SettingsChange::AddAdmin(name))) => {
                action.as_ref().and_then(|action| Some((name.clone(), action.admin_uid?)))
            }
            _ => None,
        };
        let drained = match &command {
            Command::Queue(Event::SetDrainState(node, _)) => Some(node.clone()),
            _ => None,
        };
        let adds_admin = matches!(
            command,
            Command::Settings(SettingsCommand::Change(SettingsChange::AddAdmin(_)))
        );
        let privileged_before =
            (!matches!(command, Command::Queue(_))).then(|| privileged_nodes(&self.settings));
        let stamp = EventStamp { revision, at };
        let mut effects = Vec::new();
        let checked = self.check_new_rights(stamp, &command, new_admin.clone());
        let reply = checked.and_then(|()| self.apply_command(stamp, command, &mut effects));
        let reply = reply.map(|job| {
            let record =
                job.and_then(|id| Some(self.scheduler.jobs().get(&id)?.record.clone().into()));
            Applied { revision, job, record }
        });
        if let (Ok(applied), Some(AdminAction { id, action, user, .. })) = (&reply, action) {
            if let Some(node) = &drained {
                self.scheduler.attribute_drain(node, &user);
            }
            self.settings.admin_uids.extend(new_admin);
            self.actions.push_front((id, action, applied.clone()));
            self.actions.truncate(MAX_RECENT_ACTIONS);
        }
        let settings = &self.settings;
        if adds_admin || privileged_before.is_some_and(|old| old != privileged_nodes(settings)) {
            let closed_to = |user: &User, origin| nodes_closed_to(settings, user, origin);
            effects.extend(self.scheduler.exclude_nodes(stamp, closed_to));
        }
        (reply, effects)
    }

    /// Tries a command that grants rights on a copy of the settings, and refuses it if a running job
    /// would gain them.
    fn check_new_rights(
        &self,
        stamp: EventStamp,
        command: &Command,
        new_admin: Option<(String, u32)>,
    ) -> Result<(), ApiError> {
        let Command::Settings(command) = command else { return Ok(()) };
        if !grants_rights(command) {
            return Ok(());
        }
        let mut after = self.settings.clone();
        settings_change::apply(&mut after, stamp, command.clone())?;
        after.admin_uids.extend(new_admin);
        check_running_jobs(&self.scheduler, &self.settings, &after)
    }

    fn apply_command(
        &mut self,
        stamp: EventStamp,
        command: Command,
        effects: &mut Vec<Effect>,
    ) -> anthill_scheduler::EventResult {
        let Self { scheduler, settings, static_membership, credentials, .. } = self;
        let mut events = Vec::new();
        let mut before = Vec::new();
        if !matches!(command, Command::Queue(_)) {
            before.extend(settings.nodes.keys().cloned());
        }
        // Wake every busy node's dispatcher, so that step daemons learn of a revocation.
        if let Command::Settings(
            SettingsCommand::Change(
                SettingsChange::RevokeTokens | SettingsChange::RevokeTokensOf(..),
            )
            | SettingsCommand::Keys(KeyCommand::Begin { .. }),
        ) = &command
        {
            let busy = scheduler.nodes().iter().filter(|(_, node)| !node.holdings.is_empty());
            effects.extend(busy.map(|(name, _)| Effect::Dispatch(name.clone())));
        }
        match command {
            Command::Queue(Event::Joined { node, is_workstation, .. })
                if !is_enrolled(settings, &node, is_workstation) =>
            {
                return Err(ApiError::NoSuchNode(node));
            }
            Command::Queue(mut event) => {
                exclude_closed_nodes(scheduler, settings, &mut event);
                let (reply, more) = scheduler.apply(stamp, event);
                effects.extend(more);
                return reply;
            }
            Command::Settings(SettingsCommand::Change(
                change @ SettingsChange::Set(Setting::Scheduler(now)),
            )) => {
                let (reply, more) = scheduler.apply(stamp, Event::Scheduling(now));
                effects.extend(more);
                reply.and_then(|_| {
                    settings_change::apply(settings, stamp, SettingsCommand::Change(change))
                })?;
            }
            Command::Settings(begin @ SettingsCommand::Keys(KeyCommand::Begin { .. })) => {
                settings_change::apply(settings, stamp, begin)?;
                keys::postdate_running_jobs(scheduler, settings);
            }
            Command::Settings(settings_command) => {
                settings_change::apply(settings, stamp, settings_command)?
            }
            Command::ListCredential(credential) => {
                credentials.add(*credential, settings, stamp.at);
                return Ok(None);
            }
            Command::SetStaticMembership(machines) => {
                if static_membership
                    .as_ref()
                    .is_some_and(|before| before.stop_count != machines.stop_count)
                {
                    let ours =
                        scheduler.jobs().iter().filter(|(_, job)| !job.record.is_slurm_job());
                    let jobs = ours.map(|(&id, _)| id).collect();
                    let by = User { name: "`anthill down`".into(), uid: 0 };
                    events.push(Event::Act {
                        request: RandomId(0),
                        jobs,
                        action: JobAction::Cancel,
                        by,
                    });
                }
                static_membership.insert(machines).apply_to(settings);
            }
        }
        settings.revision = stamp.revision;
        settings
            .former_nodes
            .extend(before.into_iter().filter(|name| !settings.nodes.contains_key(name)));
        settings.former_nodes.retain(|name| !settings.nodes.contains_key(name));
        // A node that was re-enrolled in another role is removed from the scheduler until it joins
        // again.
        let nodes = scheduler
            .nodes()
            .iter()
            .filter(|(name, node)| is_enrolled(settings, name, node.is_workstation));
        events.push(Event::Enrolled(nodes.map(|(name, _)| name.clone()).collect()));
        effects.extend(events.into_iter().flat_map(|event| scheduler.apply(stamp, event).1));
        Ok(None)
    }

    /// Starts a new epoch that is higher than all earlier ones, even if the same state is recovered
    /// twice.
    pub fn begin_epoch(
        &mut self,
        highest_job: JobId,
        finished: Vec<(JobId, JobState)>,
        at: Timestamp,
    ) {
        let epoch = (self.settings.revision.epoch + 1).max(at.as_second().max(0) as u64);
        self.settings.revision = Revision { epoch, index: 0 };
        // Drop the single-use invitations, since it is unknown whether they have been used.
        self.settings.invitations.retain(|_, invitation| invitation.hosts.is_some());
        let stamp = EventStamp { revision: self.settings.revision, at };
        let _ = self.scheduler.apply(stamp, Event::Recovered { highest_job, finished });
    }
}

#[cfg(test)]
pub(crate) fn test_admin_action(id: u64, action: &str) -> AdminAction {
    AdminAction {
        id: RandomId(id),
        at: Timestamp::now(),
        user: "root".into(),
        machine: None,
        action: action.into(),
        admin_uid: None,
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::{JobSpec, Program};
    use anthill_protocol::node::Inventory;
    use anthill_scheduler::{LiveNode, Origin, Submission};

    use super::*;

    const AT: Timestamp = Timestamp::UNIX_EPOCH;

    fn commit(state: &mut ReplicatedState, command: Command) -> CommandResult {
        state.apply(1, Proposal { at: AT, command, action: None }).0
    }

    fn change(state: &mut ReplicatedState, change: SettingsChange) -> CommandResult {
        commit(state, Command::Settings(SettingsCommand::Change(change)))
    }

    /// Builds a one-node cluster with a waiting array of two tasks that belongs to `alice`.
    fn with_array(node: &Name, is_untrusted: bool) -> ReplicatedState {
        let mut state = ReplicatedState::default();
        let enrolled =
            NodeEntry { enrolment: Revision::default(), role: Role::Node, is_trusted: false };
        state.settings.nodes.insert(node.clone(), enrolled);
        let inventory = Inventory { offered_cpus: 2, ..Inventory::default() }.into();
        let joined = Event::Joined { node: node.clone(), inventory, is_workstation: false };
        commit(&mut state, Command::Queue(joined)).unwrap();
        submit_array(&mut state, 1, Some(Origin { is_untrusted, ..Origin::default() })).unwrap();
        state
    }

    fn submit_array(state: &mut ReplicatedState, id: u64, origin: Option<Origin>) -> CommandResult {
        let program = Program { arguments: vec!["true".into()], ..Program::default() }.into();
        let spec = JobSpec { program, array: Some("1-2".parse().unwrap()), ..JobSpec::default() };
        let user = User { name: "alice".into(), uid: 1000 };
        let mut submission = Submission::new(RandomId(id), user, spec);
        submission.origin = origin;
        commit(state, Command::Queue(Event::Submit(submission.into())))
    }

    fn start_jobs(state: &mut ReplicatedState, node: &Name) {
        let plan = state.scheduler.plan(&[(node.clone(), LiveNode::default())].into(), AT);
        commit(state, Command::Queue(Event::Plan(plan))).unwrap();
    }

    #[test]
    fn a_job_from_an_untrusted_node_is_kept_off_a_node_that_gives_admin_rights_later() {
        let node: Name = "a".parse().unwrap();
        let live = [(node.clone(), LiveNode::default())].into();
        let trust = SettingsChange::TrustNode(node.clone(), true);
        let add = SettingsChange::AddAdmin("alice".into());
        for (is_untrusted, starts) in [(true, 0), (false, 2)] {
            for [first, second] in [[&trust, &add], [&add, &trust]] {
                let mut state = with_array(&node, is_untrusted);
                change(&mut state, first.clone()).unwrap();
                let earlier_plan = state.scheduler.plan(&live, AT);
                assert_eq!(earlier_plan.starts.len(), 2);
                change(&mut state, second.clone()).unwrap();
                assert_eq!(state.scheduler.plan(&live, AT).starts.len(), starts);
                commit(&mut state, Command::Queue(Event::Plan(earlier_plan))).unwrap();
                assert_eq!(state.scheduler.running_jobs(), starts);
            }
        }
    }

    #[test]
    fn no_change_is_applied_that_would_give_a_running_job_admin_rights() {
        let node: Name = "a".parse().unwrap();
        let trust = SettingsCommand::Change(SettingsChange::TrustNode(node.clone(), true));
        let add_admin = SettingsCommand::Change(SettingsChange::AddAdmin("alice".into()));
        let invite = SettingsChange::Invite {
            name: node.clone(),
            role: Some(Role::Collector),
            hosts: None,
            replaces: false,
            lifetime_seconds: None,
            created_with: None,
        };
        let add_collector = SettingsCommand::Enrol {
            invitation: Revision { epoch: 0, index: 1 },
            name: node.clone(),
            reachable_at: Some(("a:1".parse().unwrap(), String::new())),
        };
        for [first, second] in [
            [&add_admin, &trust],
            [&trust, &add_admin],
            [&add_admin, &add_collector],
            [&add_collector, &add_admin],
        ] {
            for is_untrusted in [true, false] {
                let mut state = with_array(&node, is_untrusted);
                change(&mut state, invite.clone()).unwrap();
                commit(&mut state, Command::Settings(first.clone())).unwrap();
                start_jobs(&mut state, &node);
                let before = state.clone();
                let reply = commit(&mut state, Command::Settings(second.clone()));
                let refusal = reply.err().map(|why| why.to_string()).unwrap_or_default();
                assert_eq!(refusal.contains("job 1_1 runs on a"), is_untrusted, "{refusal}");
                assert_eq!(state == before, is_untrusted, "{second:?}");
            }
        }
    }

    #[test]
    fn an_admin_is_added_despite_a_running_job_of_another_uid() {
        let node: Name = "a".parse().unwrap();
        for (uid, is_added) in [(1000, false), (1001, true)] {
            let mut state = with_array(&node, true);
            change(&mut state, SettingsChange::TrustNode(node.clone(), true)).unwrap();
            start_jobs(&mut state, &node);
            let add = SettingsCommand::Change(SettingsChange::AddAdmin("alice".into()));
            let action = Some(AdminAction { admin_uid: Some(uid), ..test_admin_action(1, "") });
            let proposal = Proposal { at: AT, command: Command::Settings(add), action };
            assert_eq!(state.apply(1, proposal).0.is_ok(), is_added);
            assert_eq!(state.settings.admins.contains("alice"), is_added);
        }
    }

    #[test]
    fn a_submission_that_an_admins_addition_overtakes_is_refused_unless_it_has_no_origin() {
        let node: Name = "a".parse().unwrap();
        let mut state = with_array(&node, false);
        change(&mut state, SettingsChange::TrustNode(node.clone(), true)).unwrap();
        change(&mut state, SettingsChange::AddAdmin("alice".into())).unwrap();
        let untrusted = Origin { is_untrusted: true, ..Origin::default() };
        assert!(submit_array(&mut state, 2, Some(untrusted)).is_err());
        assert!(submit_array(&mut state, 3, None).is_ok());
    }

    #[test]
    fn a_rotation_begins_after_the_running_jobs_even_if_the_clock_has_gone_back() {
        let node: Name = "a".parse().unwrap();
        let mut state = with_array(&node, false);
        start_jobs(&mut state, &node);
        let begin = KeyCommand::Begin { authority: "ca".into(), after: None };
        let command = Command::Settings(SettingsCommand::Keys(begin));
        let at = AT - jiff::SignedDuration::from_hours(1);
        state.apply(2, Proposal { at, command, action: None }).0.unwrap();
        assert_eq!(state.settings.keys.rotation.unwrap().began_at, AT);
    }

    #[test]
    fn a_repeated_admin_action_has_no_effect_while_it_is_among_the_latest_256() {
        for (later_actions, is_done_again) in [(255, false), (256, true)] {
            let mut state = ReplicatedState::default();
            let mut act = |id, change| {
                let at = Timestamp::UNIX_EPOCH;
                let action = test_admin_action(id, "");
                let command = Command::Settings(SettingsCommand::Change(change));
                state.apply(id, Proposal { at, command, action: Some(action) }).0.unwrap();
            };
            let open_jobs = |is_on| SettingsChange::Set(Setting::OpenJobs(is_on));
            act(0, open_jobs(true));
            for id in 1..=later_actions {
                act(id, open_jobs(false));
            }
            act(0, open_jobs(true));
            assert_eq!(state.settings.policy.open_jobs, is_done_again);
        }
    }
}
