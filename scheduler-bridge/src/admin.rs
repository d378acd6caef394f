//! What only admins may ask for. Each change that stands is written to their log.

use anthill_collector::look_up_uid;
use anthill_protocol::link::Ticket;
use anthill_protocol::request::{Administration, Closure, Refusal};
use anthill_protocol::rules::{RulesView, Ruling};
use anthill_protocol::settings::{
    AdminAction, Change, Invitation, Leaving, Setting, Settings, SettingsView,
};
use anthill_protocol::units::{format_count, format_duration};
use anthill_protocol::{Name, RandomId, Revision, Role};
use anthill_scheduler::Event;
use jiff::Timestamp;
use serde::Serialize;

use crate::alerts::vet_script;
use crate::amendment::{self, Amendment, MAX_REASON_BYTES};
use crate::state::Decision;
use crate::{Bridge, Caller};

/// Whether an invitation still holds is for the settings to say, with the reason.
const GUEST_SECONDS: u64 = 100 * 365 * 24 * 3600;

fn describe_ruling(ruling: &Ruling) -> String {
    fn entry(kind: &str, name: &str, value: Option<impl Serialize>) -> String {
        let Some(value) = value else { return format!("removed the {kind} {name:.70}") };
        format!(
            "set the {kind} {name:.70} to {:.2000}",
            serde_json::to_string(&value).unwrap_or_default()
        )
    }
    match ruling {
        Ruling::Policy(policy) => entry("queue's", "policy", Some(policy)),
        Ruling::Partition(name, value) => entry("partition", name, value.as_ref()),
        Ruling::Account(name, value) => entry("account", name, value.as_ref()),
        Ruling::User(name, value) => entry("user", name, value.as_ref()),
    }
}

fn describe(order: &Administration) -> String {
    let change = match order {
        Administration::Node(name, None) => return format!("resumed {name}"),
        Administration::Node(name, Some(Closure { is_down, reason })) => {
            return format!(
                "marked {name} {}: {reason}",
                if *is_down { "down" } else { "drained" }
            );
        }
        Administration::Rule(ruling) => return describe_ruling(ruling),
        Administration::Change(change) => change,
    };
    let lasting =
        |name, seconds: &u64| format!("set {name} to {}", format_duration(*seconds as f64));
    match change {
        Change::Invite { name, role, hosts, replaces, .. } => {
            match (role.unwrap_or(Role::Node), hosts) {
                (role, Some(hosts)) => format!(
                    "made the credential {name} for {}",
                    format_count(hosts.len() as u64, &role.to_string())
                ),
                (role, None) if *replaces => format!("invited a {role} to replace {name}"),
                (role, None) => format!("invited {name} as a {role}"),
            }
        }
        Change::TrustNode(name, true) => format!("trusted {name} to vouch for admins"),
        Change::TrustNode(name, false) => format!("stopped trusting {name} to vouch for admins"),
        Change::RevokeNode(name) => format!("revoked the node {name}"),
        Change::RevokeCollector(name, Leaving::HandingOver) => {
            format!("revoked the collector {name}")
        }
        Change::RevokeCollector(name, Leaving::Dead) => {
            format!("revoked the unreachable collector {name}")
        }
        Change::RevokeInvitation(name) => format!("revoked the invitation {name}"),
        Change::RevokeTokens => "revoked every token".into(),
        Change::RevokeTokensOf(user, None) => format!("revoked every token of {user}"),
        Change::RevokeTokensOf(user, Some(_)) => format!("revoked a token of {user}"),
        Change::Script(kind, None) => format!("removed the script {kind:.70}"),
        Change::Script(kind, Some(_)) => format!("added the script {kind:.70}"),
        Change::Reaction(name, script) => format!(
            "added the reaction {name:.70}{}",
            if script.is_dry_run { ", as a dry run" } else { "" }
        ),
        Change::Silence(silence) => format!(
            "silenced {} until {:.0}: {:.1000}",
            silence.scope(),
            silence.until,
            silence.reason
        ),
        Change::EndSilence(id) => format!("ended the silence {id}"),
        Change::Set(Setting::Scheduler(now)) => format!("set scheduler to {now}"),
        Change::Set(Setting::ReactionCap(cap)) => format!("set reaction-cap to {cap}"),
        Change::Set(Setting::OpenJobs(is_on)) => {
            format!("switched open-jobs {}", if *is_on { "on" } else { "off" })
        }
        Change::AddAdmin(user) => format!("made {user} an admin"),
        Change::RemoveAdmin(user) => format!("removed {user} from the admins"),
        Change::Set(Setting::Replicas(count)) => format!("set replicas to {count}"),
        Change::Set(Setting::History(is_on)) => {
            format!("switched history {}", if *is_on { "on" } else { "off" })
        }
        Change::Set(Setting::Retention(seconds)) => lasting("retention", seconds),
        Change::Set(Setting::RollupRetention(seconds)) => lasting("rollup-retention", seconds),
        Change::Set(Setting::NodeTimeout(seconds)) => lasting("node-timeout", seconds),
        Change::Set(Setting::CertificateLifetime(seconds)) => {
            lasting("certificate-lifetime", seconds)
        }
    }
}

/// A collector of the first release cannot read a log entry that trusts a node, or any after it.
fn check_all_can_apply_trust(
    settings: &Settings,
    version_of: impl Fn(&Name) -> Option<String>,
) -> Result<(), Refusal> {
    // Such an entry is in the log already, and taking trust away must not wait for a dead collector.
    if settings.nodes.values().any(|node| node.is_trusted) {
        return Ok(());
    }
    for name in settings.staying() {
        let why = match version_of(name) {
            None => "has not been heard from, so its release is unknown; start it or revoke it",
            Some(version) if !version.starts_with("0.1.") => continue,
            Some(_) => "runs a release that cannot trust nodes; upgrade it first",
        };
        return Err(Refusal::Invalid(format!("the collector {name} {why}")));
    }
    Ok(())
}

impl Bridge {
    pub(crate) fn settings_view(&self, caller: &Caller) -> SettingsView {
        let (settings, is_admin) = (self.settings(), self.is_admin(caller));
        let open = settings
            .invitations
            .values()
            .filter(|one| is_admin && amendment::is_open(one, Timestamp::now()))
            .filter(|one| !amendment::has_lost_its_token(&settings, one, Timestamp::now()));
        SettingsView {
            policy: settings.policy,
            admins: settings.admins.clone(),
            invitations: open.map(|one| Invitation { created_with: None, ..one.clone() }).collect(),
        }
    }

    pub(crate) fn rules_view(&self, caller: &Caller) -> RulesView {
        let mut view = self.decisions.scheduler().rules_view(&caller.user, Timestamp::now());
        if !self.is_admin(caller) {
            view.restrict_to(&caller.user.name);
        }
        view
    }

    pub(crate) async fn admin_log(&self, limit: usize) -> Result<Vec<AdminAction>, Refusal> {
        let mut actions = self.decisions.unpublished_actions();
        actions.extend(self.history.actions(limit).await?);
        actions.sort_by_key(|action| (action.at, action.id));
        // An action that is being published is in both lists.
        actions.dedup();
        Ok(actions.split_off(actions.len().saturating_sub(limit)))
    }

    pub(crate) fn is_in_reach(&self, collector: &Name) -> bool {
        self.mesh().reports().contains_key(collector)
    }

    fn vet(&self, order: &Administration) -> Result<(), Refusal> {
        use Change::{Invite, RevokeCollector, RevokeInvitation, RevokeNode};
        let invalid = |why: String| Err(Refusal::Invalid(why));
        match order {
            Administration::Node(_, Some(closure)) if closure.reason.len() > MAX_REASON_BYTES => {
                invalid(format!("the reason is over {MAX_REASON_BYTES} bytes"))
            }
            Administration::Node(..) => Ok(()),
            Administration::Change(Invite { .. } | RevokeNode(_) | RevokeCollector(..) | RevokeInvitation(_))
                if self.config.declared.is_some() =>
            {
                invalid("a local cluster has the machines that `anthill up` gives it; `anthill init` makes one that others can join".into())
            }
            Administration::Change(Change::TrustNode(..)) if self.config.declared.is_some() => {
                invalid("a local cluster's nodes are on its collectors' machine, so they are always trusted".into())
            }
            Administration::Change(Change::TrustNode(..)) => {
                check_all_can_apply_trust(&self.settings(), |name| self.mesh().version_of(name))
            }
            // It would be shut out while it still votes, perhaps alone.
            Administration::Change(Invite { role: Some(Role::Collector), replaces: true, name, .. })
                if self.is_in_reach(name) =>
            {
                invalid(format!("{name} is running; stop it first, or add another collector and revoke this one"))
            }
            Administration::Change(_) | Administration::Rule(_) => Ok(()),
        }
    }

    /// Returns the invitation or the silence's id, if the order was for one.
    pub(crate) async fn administer(
        &self,
        caller: &Caller,
        id: RandomId,
        mut order: Administration,
    ) -> Result<String, Refusal> {
        self.vet(&order)?;
        match &mut order {
            Administration::Change(Change::RevokeCollector(name, how)) => {
                *how =
                    if self.mesh().is_alive(name) { Leaving::HandingOver } else { Leaving::Dead };
            }
            // Reinstalling a workstation must not make it a node that vouches.
            Administration::Change(Change::Invite {
                name,
                role: role @ None,
                replaces: true,
                ..
            }) => {
                *role = self.settings().nodes.get(name).map(|node| node.role);
            }
            Administration::Change(Change::Silence(silence)) => {
                silence.by = caller.user.name.clone()
            }
            Administration::Change(change) => vet_script(change)?,
            _ => {}
        }
        if let Administration::Change(Change::Invite { lifetime_seconds, created_with, .. }) =
            &mut order
        {
            created_with.clone_from(&caller.token);
            if let Some(token) = created_with {
                let left = token.expires.saturating_sub(Timestamp::now().as_second()).max(0) as u64;
                *lifetime_seconds = Some(lifetime_seconds.map_or(left, |asked| asked.min(left)));
            }
        }
        let mut action = caller.action(id, describe(&order));
        if let Administration::Change(Change::AddAdmin(name)) = &order {
            action.admin_uid = look_up_uid(name).await?;
        }
        let decision = match order.clone() {
            Administration::Node(name, closure) => Decision::Queue(Event::Close(name, closure)),
            Administration::Rule(ruling) => Decision::Queue(Event::Rule(ruling)),
            Administration::Change(change) => Decision::Amend(Amendment::Change(change)),
        };
        let decided = self.decisions.decide(decision, Some(action)).await?;
        self.await_errands(decided.revision).await?;
        match order {
            Administration::Change(Change::Invite { name, role, hosts, .. }) => {
                self.ticket(&name, role.unwrap_or(Role::Node), hosts.is_some(), decided.revision)
            }
            Administration::Change(Change::Silence(_)) => Ok(decided.revision.index.to_string()),
            _ => Ok(String::new()),
        }
    }

    fn ticket(
        &self,
        name: &Name,
        role: Role,
        is_diskless: bool,
        invitation: Revision,
    ) -> Result<String, Refusal> {
        let guest = self.authority.enrol((Role::Guest, name, invitation), GUEST_SECONDS);
        let guest = guest.map_err(|error| Refusal::Invalid(error.to_string()))?;
        let mut collectors: Vec<_> = self.settings().roster().collectors.into_iter().collect();
        collectors.sort_by_key(|(name, _)| !self.mesh().is_alive(name));
        let collectors = collectors.into_iter().map(|(_, address)| address).collect();
        Ok(Ticket { guest, role, is_diskless, collectors }.to_string())
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::settings::{Collector, Node};

    use super::*;

    #[test]
    fn the_first_node_is_trusted_only_once_every_collector_is_known_to_be_upgraded() {
        let mut settings = Settings::default();
        let enrolment = Revision::default();
        let address = "host:1".parse().unwrap();
        let collector = Collector { enrolment, address, url: String::new(), leaving: None };
        settings.collectors.insert("c1".parse().unwrap(), collector);
        let check = |settings: &Settings, version: Option<&str>| {
            check_all_can_apply_trust(settings, |_| version.map(String::from))
                .map_err(|refusal| refusal.to_string())
        };
        assert_eq!(check(&settings, Some(anthill_protocol::VERSION)), Ok(()));
        assert!(check(&settings, Some("0.1.0")).unwrap_err().contains("c1 runs a release"));
        assert!(check(&settings, None).unwrap_err().contains("c1 has not been heard from"));
        let node = Node { enrolment, role: Role::Node, is_trusted: true };
        settings.nodes.insert("n1".parse().unwrap(), node);
        assert_eq!(check(&settings, None), Ok(()));
    }
}
