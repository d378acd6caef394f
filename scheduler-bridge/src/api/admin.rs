//! Handles the requests that only admins may make. Each successful change is written to the admin
//! log.

use anthill_collector::look_up_uid;
use anthill_consensus::state::Command;
use anthill_consensus::state::settings_change::{self, MAX_REASON_BYTES, SettingsCommand};
use anthill_protocol::config::rules::{RuleChange, RulesView};
use anthill_protocol::config::settings::{
    AdminAction, Departure, Invitation, Setting, Settings, SettingsChange, SettingsView,
};
use anthill_protocol::node::is_first_release;
use anthill_protocol::rpc::request::{AdminRequest, ApiError, DrainState};
use anthill_protocol::units::{format_count, format_duration};
use anthill_protocol::{Name, RandomId, Revision, Role};
use anthill_scheduler::Event;
use anthill_transport::link::JoinToken;
use jiff::Timestamp;
use serde::Serialize;

use super::Api;
use crate::alerting::alerts::validate_script;
use crate::auth::caller::Caller;
use crate::slurm::await_slurm_requests;

/// The lifetime of an invitation's guest certificate. It is effectively unlimited, because the
/// settings decide whether the invitation is valid and can give a reason if not.
const GUEST_CERTIFICATE_SECONDS: u64 = 100 * 365 * 24 * 3600;

fn describe_rule_change(rule_change: &RuleChange) -> String {
    fn entry(kind: &str, name: &str, value: Option<impl Serialize>) -> String {
        let Some(value) = value else { return format!("removed the {kind} {name:.70}") };
        format!(
            "set the {kind} {name:.70} to {:.2000}",
            serde_json::to_string(&value).unwrap_or_default()
        )
    }
    match rule_change {
        RuleChange::Policy(policy) => entry("queue's", "policy", Some(policy)),
        RuleChange::Partition(name, value) => entry("partition", name, value.as_ref()),
        RuleChange::Account(name, value) => entry("account", name, value.as_ref()),
        RuleChange::Members(name, members) => entry("members of the account", name, Some(members)),
        RuleChange::User(name, value) => entry("user", name, value.as_ref()),
        RuleChange::Qos(name, value) => entry("class of service", name, value.as_ref()),
        RuleChange::License(name, value) => entry("license", name, value.as_ref()),
    }
}

fn describe(admin_command: &AdminRequest) -> String {
    let change = match admin_command {
        AdminRequest::Node(name, None) => return format!("resumed {name}"),
        AdminRequest::Node(name, Some(DrainState { is_down, reason })) => {
            return format!(
                "marked {name} {}: {reason}",
                if *is_down { "down" } else { "drained" }
            );
        }
        AdminRequest::Rule(rule_change) => return describe_rule_change(rule_change),
        AdminRequest::Rules(changes) => {
            return format!(
                "made {} to the rules at once",
                format_count(changes.len() as u64, "change")
            );
        }
        AdminRequest::Change(change) => change,
    };
    let lasting =
        |name, seconds: &u64| format!("set {name} to {}", format_duration(*seconds as f64));
    match change {
        SettingsChange::Invite { name, role, hosts, replaces, .. } => {
            match (role.unwrap_or(Role::Node), hosts) {
                (role, Some(hosts)) => format!(
                    "made the credential {name} for {}",
                    format_count(hosts.len() as u64, &role.to_string())
                ),
                (role, None) if *replaces => format!("invited a {role} to replace {name}"),
                (role, None) => format!("invited {name} as a {role}"),
            }
        }
        SettingsChange::TrustNode(name, true) => format!("trusted {name} to vouch for admins"),
        SettingsChange::TrustNode(name, false) => {
            format!("stopped trusting {name} to vouch for admins")
        }
        SettingsChange::RevokeNode(name) => format!("revoked the node {name}"),
        SettingsChange::RevokeCollector(name, Departure::HandingOver) => {
            format!("revoked the collector {name}")
        }
        SettingsChange::RevokeCollector(name, Departure::Dead) => {
            format!("revoked the unreachable collector {name}")
        }
        SettingsChange::RevokeInvitation(name) => format!("revoked the invitation {name}"),
        SettingsChange::RevokeTokens => "revoked every token".into(),
        SettingsChange::RevokeTokensOf(user, None) => format!("revoked every token of {user}"),
        SettingsChange::RevokeTokensOf(user, Some(_)) => format!("revoked a token of {user}"),
        SettingsChange::Script(kind, None) => format!("removed the script {kind:.70}"),
        SettingsChange::Script(kind, Some(_)) => format!("added the script {kind:.70}"),
        SettingsChange::Reaction(name, script) => format!(
            "added the reaction {name:.70}{}",
            if script.is_dry_run { ", as a dry run" } else { "" }
        ),
        SettingsChange::Silence(silence) => format!(
            "silenced {} until {:.0}: {:.1000}",
            silence.scope(),
            silence.until,
            silence.reason
        ),
        SettingsChange::EndSilence(id) => format!("ended the silence {id}"),
        SettingsChange::Set(Setting::Scheduler(now)) => format!("set scheduler to {now}"),
        SettingsChange::Set(Setting::WeeklyDigest(to)) => format!("set weekly-digest to {to}"),
        SettingsChange::Set(Setting::ReactionCap(cap)) => format!("set reaction-cap to {cap}"),
        SettingsChange::Set(Setting::OpenJobs(is_on)) => {
            format!("switched open-jobs {}", if *is_on { "on" } else { "off" })
        }
        SettingsChange::AddAdmin(user) => format!("made {user} an admin"),
        SettingsChange::RemoveAdmin(user) => format!("removed {user} from the admins"),
        SettingsChange::Set(Setting::Replicas(count)) => format!("set replicas to {count}"),
        SettingsChange::Set(Setting::History(is_on)) => {
            format!("switched history {}", if *is_on { "on" } else { "off" })
        }
        SettingsChange::Set(Setting::Retention(seconds)) => lasting("retention", seconds),
        SettingsChange::Set(Setting::RollupRetention(seconds)) => {
            lasting("rollup-retention", seconds)
        }
        SettingsChange::Set(Setting::NodeTimeout(seconds)) => lasting("node-timeout", seconds),
        SettingsChange::Set(Setting::CertificateLifetime(seconds)) => {
            lasting("certificate-lifetime", seconds)
        }
    }
}

/// Checks that every collector has been upgraded. The first release cannot read the log entry that
/// marks a node as trusted, and would apply no later entry either.
fn check_all_can_apply_trust(
    settings: &Settings,
    version_of: impl Fn(&Name) -> Option<String>,
) -> Result<(), ApiError> {
    // If a node is trusted, such an entry is already in the log. Skip the check, so that
    // withdrawing trust does not wait for a dead collector.
    if settings.nodes.values().any(|node| node.is_trusted) {
        return Ok(());
    }
    for name in settings.active_collectors() {
        let why = match version_of(name) {
            None => "has not been heard from, so its release is unknown; start it or revoke it",
            Some(version) if !is_first_release(&version) => continue,
            Some(_) => "runs a release that cannot trust nodes; upgrade it first",
        };
        return Err(ApiError::Invalid(format!("the collector {name} {why}")));
    }
    Ok(())
}

impl Api {
    pub(crate) fn settings_view(&self, caller: &Caller) -> SettingsView {
        let settings = self.mesh.settings();
        let is_admin = self.auth.is_admin(caller);
        let open = settings
            .invitations
            .values()
            .filter(|one| is_admin && settings_change::is_open(one, Timestamp::now()))
            .filter(|one| !settings_change::has_invalid_token(&settings, one, Timestamp::now()));
        SettingsView {
            policy: settings.policy,
            admins: settings.admins.clone(),
            invitations: open.map(|one| Invitation { created_with: None, ..one.clone() }).collect(),
        }
    }

    pub(crate) fn rules_view(&self, caller: &Caller) -> RulesView {
        let mut view = self.consensus.scheduler().rules_view(&caller.user, Timestamp::now());
        if !self.auth.is_admin(caller) {
            view.restrict_to(&caller.user.name);
        }
        view
    }

    pub(crate) async fn admin_log(&self, limit: usize) -> Result<Vec<AdminAction>, ApiError> {
        let mut actions = self.consensus.unpublished_actions();
        actions.extend(self.history.admin_actions(limit).await?);
        actions.sort_by_key(|action| (action.at, action.id));
        // An action that is being published appears in both lists.
        actions.dedup();
        Ok(actions.split_off(actions.len().saturating_sub(limit)))
    }

    fn validate_admin_command(&self, admin_command: &AdminRequest) -> Result<(), ApiError> {
        use anthill_protocol::config::settings::SettingsChange::{
            Invite, RevokeCollector, RevokeInvitation, RevokeNode,
        };
        let invalid = |why: String| Err(ApiError::Invalid(why));
        match admin_command {
            AdminRequest::Node(_, Some(drain_state)) if drain_state.reason.len() > MAX_REASON_BYTES => {
                invalid(format!("the reason is over {MAX_REASON_BYTES} bytes"))
            }
            AdminRequest::Node(..) => Ok(()),
            AdminRequest::Change(Invite { .. } | RevokeNode(_) | RevokeCollector(..) | RevokeInvitation(_))
                if self.is_local_cluster =>
            {
                invalid("a local cluster has only the machines that `anthill up` starts; `anthill \
                     init` creates a cluster that other machines can join".into())
            }
            AdminRequest::Change(SettingsChange::TrustNode(..)) if self.is_local_cluster => {
                invalid("a local cluster's nodes are on its collectors' machine, so they are always trusted".into())
            }
            AdminRequest::Change(SettingsChange::TrustNode(..)) => {
                check_all_can_apply_trust(&self.mesh.settings(), |name| self.mesh.version_of(name))
            }
            // Replacing a running collector would lock it out while Raft still needs its vote.
            AdminRequest::Change(Invite { role: Some(Role::Collector), replaces: true, name, .. })
                if self.mesh.reports().contains_key(name) =>
            {
                invalid(format!("{name} is running; stop it first, or add another collector and revoke this one"))
            }
            AdminRequest::Change(SettingsChange::Set(Setting::WeeklyDigest(_))) => {
                self.auth.require_upgraded_collectors("the weekly digest")
            }
            AdminRequest::Rule(RuleChange::Qos(..) | RuleChange::License(..)) => {
                self.auth.require_upgraded_collectors("changing classes of service or licenses")
            }
            AdminRequest::Rule(RuleChange::Policy(policy)) if !policy.public_queue => {
                self.auth.require_upgraded_collectors("turning the public queue off")
            }
            AdminRequest::Rules(_) => self.auth.require_upgraded_collectors("importing rules"),
            AdminRequest::Change(_) | AdminRequest::Rule(_) => Ok(()),
        }
    }

    /// Carries out an admin command. Returns the join token for an invitation, the id for a
    /// silence, and otherwise an empty string.
    pub(crate) async fn administer(
        &self,
        caller: &Caller,
        id: RandomId,
        mut admin_command: AdminRequest,
    ) -> Result<String, ApiError> {
        self.validate_admin_command(&admin_command)?;
        match &mut admin_command {
            AdminRequest::Change(SettingsChange::Set(Setting::WeeklyDigest(audience))) => {
                self.digests.validate_audience(*audience).await?
            }
            AdminRequest::Change(SettingsChange::RevokeCollector(name, how)) => {
                *how =
                    if self.mesh.is_alive(name) { Departure::HandingOver } else { Departure::Dead };
            }
            // Keep the old role, so that reinstalling a workstation does not turn it into a node
            // that vouches for users.
            AdminRequest::Change(SettingsChange::Invite {
                name,
                role: role @ None,
                replaces: true,
                ..
            }) => {
                *role = self.mesh.settings().nodes.get(name).map(|node| node.role);
            }
            AdminRequest::Change(SettingsChange::Silence(silence)) => {
                silence.by = caller.user.name.clone()
            }
            AdminRequest::Change(change) => validate_script(change)?,
            AdminRequest::Rule(RuleChange::Account(_, Some(account))) => {
                self.complete_account(account).await?
            }
            AdminRequest::Rules(changes) => {
                for change in changes {
                    if let RuleChange::Account(_, Some(account)) = change {
                        self.complete_account(account).await?;
                    }
                }
            }
            _ => {}
        }
        if let AdminRequest::Change(SettingsChange::Invite {
            lifetime_seconds, created_with, ..
        }) = &mut admin_command
        {
            created_with.clone_from(&caller.token);
            if let Some(token) = created_with {
                let left = token.expires.saturating_sub(Timestamp::now().as_second()).max(0) as u64;
                *lifetime_seconds = Some(lifetime_seconds.map_or(left, |asked| asked.min(left)));
            }
        }
        let mut action = caller.admin_action(id, describe(&admin_command));
        if let AdminRequest::Change(SettingsChange::AddAdmin(name)) = &admin_command {
            action.admin_uid = look_up_uid(name).await?;
        }
        let command = match admin_command.clone() {
            AdminRequest::Node(name, drain_state) => {
                Command::Queue(Event::SetDrainState(name, drain_state))
            }
            AdminRequest::Rule(rule_change) => Command::Queue(Event::Rule(rule_change)),
            AdminRequest::Rules(changes) => Command::Queue(Event::Rules(changes)),
            AdminRequest::Change(change) => Command::Settings(SettingsCommand::Change(change)),
        };
        let applied = self.consensus.propose(command, Some(action)).await?;
        await_slurm_requests(&self.consensus, applied.revision).await?;
        match admin_command {
            AdminRequest::Change(SettingsChange::Invite { name, role, hosts, .. }) => self
                .join_token(&name, role.unwrap_or(Role::Node), hosts.is_some(), applied.revision),
            AdminRequest::Change(SettingsChange::Silence(_)) => {
                Ok(applied.revision.index.to_string())
            }
            AdminRequest::Rules(changes) => {
                // Record each change in the admins' log directly. Raft's entry has room for only
                // one admin action, which gives just the number of changes.
                let actions =
                    changes.iter().map(|it| caller.admin_action(id, describe_rule_change(it)));
                let actions = Vec::from_iter(actions);
                if let Err(error) = self.history.record(Vec::new(), actions).await {
                    tracing::warn!(%error, "cannot list the changed rules in the admin log");
                }
                Ok(String::new())
            }
            _ => Ok(String::new()),
        }
    }

    fn join_token(
        &self,
        name: &Name,
        role: Role,
        is_diskless: bool,
        invitation: Revision,
    ) -> Result<String, ApiError> {
        let authority = self.keyring.current()?;
        let guest = authority.enrol((Role::Guest, name, invitation), GUEST_CERTIFICATE_SECONDS);
        let guest = guest.map_err(|error| ApiError::Invalid(error.to_string()))?;
        let mut collectors: Vec<_> = self.mesh.settings().roster().collectors.into_iter().collect();
        collectors.sort_by_key(|(name, _)| !self.mesh.is_alive(name));
        let collectors = collectors.into_iter().map(|(_, address)| address).collect();
        Ok(JoinToken { guest, role, is_diskless, collectors }.to_string())
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::config::settings::{CollectorEntry, NodeEntry};

    use super::*;

    #[test]
    fn the_first_node_is_trusted_only_once_every_collector_is_known_to_be_upgraded() {
        let mut settings = Settings::default();
        let enrolment = Revision::default();
        let address = "host:1".parse().unwrap();
        let collector = CollectorEntry { enrolment, address, url: String::new(), leaving: None };
        settings.collectors.insert("c1".parse().unwrap(), collector);
        let check = |settings: &Settings, version: Option<&str>| {
            check_all_can_apply_trust(settings, |_| version.map(String::from))
                .map_err(|refusal| refusal.to_string())
        };
        assert_eq!(check(&settings, Some(anthill_protocol::VERSION)), Ok(()));
        assert!(check(&settings, Some("0.1.0")).unwrap_err().contains("c1 runs a release"));
        assert!(check(&settings, None).unwrap_err().contains("c1 has not been heard from"));
        let node = NodeEntry { enrolment, role: Role::Node, is_trusted: true };
        settings.nodes.insert("n1".parse().unwrap(), node);
        assert_eq!(check(&settings, None), Ok(()));
    }
}
