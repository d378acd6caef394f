//! Validates and applies changes to the cluster's settings. A rejected change has no effect.

use anthill_plugins::Findings;
use anthill_protocol::alert::{Reactions, Silence, is_builtin_notification};
use anthill_protocol::config::settings::{
    CollectorEntry, Invitation, NodeEntry, Policy, Setting, Settings, SettingsChange,
};
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Address, Name, Revision, Role};
use anthill_scheduler::EventStamp;
use jiff::{SignedDuration, Timestamp};
use serde::{Deserialize, Serialize};

use super::keys::{self, KeyCommand};

const MAX_COLLECTORS: usize = 64;
/// How long an invitation is kept after it expires, so that a late attempt to use it gets an exact
/// reason.
const EXPIRED_INVITATION_RETENTION: SignedDuration = SignedDuration::from_hours(7 * 24);
const MAX_USER_BYTES: usize = 256;
const MAX_URL_BYTES: usize = 1024;
const MAX_REVOKED_TOKENS: usize = 100;
const MAX_SCRIPTS: usize = 64;
const MAX_SILENCES: usize = 200;
pub const MAX_REASON_BYTES: usize = 1000;

/// A committed change to the cluster's settings.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub enum SettingsCommand {
    Change(SettingsChange),
    Enrol {
        invitation: Revision,
        name: Name,
        reachable_at: Option<(Address, String)>,
    },
    /// A departing collector has handed over its vote and its samples.
    Left(Name),
    Keys(KeyCommand),
}

fn ensure(holds: bool, why: impl FnOnce() -> String) -> Result<(), ApiError> {
    if holds { Ok(()) } else { Err(ApiError::Invalid(why())) }
}

pub fn is_open(invitation: &Invitation, now: Timestamp) -> bool {
    !invitation.used && invitation.expires_at.is_none_or(|end| now < end)
}

/// Whether the token that created the invitation has expired or been revoked. This is checked
/// before an enrolment is proposed, not when it is applied, so that collectors of different
/// releases apply it identically.
pub fn has_invalid_token(settings: &Settings, invitation: &Invitation, now: Timestamp) -> bool {
    invitation.created_with.as_ref().is_some_and(|token| !settings.accepts_token(token, now))
}

pub fn apply(
    settings: &mut Settings,
    stamp: EventStamp,
    command: SettingsCommand,
) -> Result<(), ApiError> {
    match command {
        SettingsCommand::Change(change) => apply_admin_change(settings, stamp, change)?,
        SettingsCommand::Enrol { invitation, name, reachable_at } => {
            enrol(settings, stamp, invitation, name, reachable_at)?
        }
        SettingsCommand::Left(name) => {
            settings
                .collectors
                .retain(|other, collector| *other != name || collector.leaving.is_none());
        }
        SettingsCommand::Keys(command) => keys::apply(settings, stamp, command)?,
    }
    keys::finish_if_all_have_moved(settings);
    Ok(())
}

/// Starts a new generation of tokens. It is at least the current Unix time, so that it is higher
/// than any used before, even after an older backup has been restored.
pub(super) fn revoke_all_tokens(settings: &mut Settings, stamp: EventStamp) {
    let now = stamp.at.as_second().max(0) as u64;
    settings.token_generation = (settings.token_generation + 1).max(now);
}

fn check_name_unused(settings: &Settings, name: &Name, role: Role) -> Result<(), ApiError> {
    let is_taken = match role {
        Role::Collector => settings.collectors.contains_key(name),
        _ => settings.nodes.contains_key(name),
    };
    ensure(!is_taken, || {
        format!("{name} is enrolled already; to replace it, use `anthill invite --replace`")
    })
}

fn apply_admin_change(
    settings: &mut Settings,
    stamp: EventStamp,
    change: SettingsChange,
) -> Result<(), ApiError> {
    match change {
        SettingsChange::Invite { name, role, hosts, replaces, lifetime_seconds, created_with } => {
            let role = role.unwrap_or(Role::Node);
            ensure(role.is_machine(), || format!("a machine cannot be enrolled as a {role}"))?;
            ensure(hosts.is_none() || role != Role::Collector, || {
                "a collector needs a disk, so it cannot join with a --hosts credential".into()
            })?;
            if replaces {
                let kind = if role == Role::Collector { "collector" } else { "node" };
                ensure(check_name_unused(settings, &name, role).is_err(), || {
                    format!("there is no {kind} {name} to replace")
                })?;
            } else if hosts.is_none() {
                check_name_unused(settings, &name, role)?;
            }
            let lifetime =
                lifetime_seconds.map(|s| SignedDuration::from_secs(s.min(1 << 32) as i64));
            let expires_at = lifetime.and_then(|lifetime| stamp.at.checked_add(lifetime).ok());
            settings.invitations.retain(|_, old| {
                old.expires_at
                    .is_none_or(|end| stamp.at.duration_since(end) < EXPIRED_INVITATION_RETENTION)
            });
            let invitation =
                Invitation { name, role, hosts, replaces, expires_at, used: false, created_with };
            settings.invitations.insert(stamp.revision, invitation);
        }
        SettingsChange::TrustNode(name, is_trusted) => {
            let node = settings.nodes.get_mut(&name).ok_or(ApiError::NoSuchNode(name.clone()))?;
            ensure(!is_trusted || node.role == Role::Node, || {
                format!(
                    "{name} is a workstation, and workstations cannot be trusted to identify \
                     admins"
                )
            })?;
            node.is_trusted = is_trusted;
        }
        SettingsChange::RevokeNode(name) => {
            settings.nodes.remove(&name).ok_or(ApiError::NoSuchNode(name.clone()))?;
            // Remove the node from its invitations too, or it would rejoin at its next boot.
            settings.invitations.retain(|_, invitation| match &mut invitation.hosts {
                Some(hosts) => !hosts.remove(&name) || !hosts.is_empty(),
                None => {
                    invitation.used || invitation.name != name || invitation.role == Role::Collector
                }
            });
        }
        SettingsChange::RevokeCollector(name, how) => {
            let is_last = settings.active_collectors().all(|other| *other == name);
            let unknown = || ApiError::Invalid(format!("there is no collector {name}"));
            let collector = settings.collectors.get_mut(&name).ok_or_else(unknown)?;
            ensure(!is_last, || format!("{name} is the last collector; add another first"))?;
            collector.leaving = Some(how);
        }
        SettingsChange::RevokeInvitation(name) => {
            let matches_name =
                |invitation: &Invitation| invitation.name == name && !invitation.used;
            ensure(settings.invitations.values().any(matches_name), || {
                format!("there is no unused invitation for {name}; see `anthill invitations`")
            })?;
            settings.invitations.retain(|_, invitation| !matches_name(invitation));
        }
        SettingsChange::RevokeTokens => revoke_all_tokens(settings, stamp),
        SettingsChange::RevokeTokensOf(user, token) => {
            ensure(user.len() <= MAX_USER_BYTES, || {
                format!("{user:.100?} is not a valid user name")
            })?;
            let mut revoked = settings.revocations.get(&user).cloned().unwrap_or_default();
            revoked.tokens.retain(|_, expires| token.is_some() && *expires > stamp.at.as_second());
            revoked.tokens.extend(token);
            ensure(revoked.tokens.len() <= MAX_REVOKED_TOKENS, || {
                format!(
                    "{user} has reached the limit of {MAX_REVOKED_TOKENS} individually revoked \
                     tokens; revoke them all instead"
                )
            })?;
            if token.is_none() {
                revoked.before = stamp.revision;
            }
            settings.revocations.insert(user, revoked);
        }
        SettingsChange::Script(kind, Some(source)) => {
            ensure(
                settings.scripts.len() < MAX_SCRIPTS || settings.scripts.contains_key(&kind),
                || format!("the cluster may have at most {MAX_SCRIPTS} scripts"),
            )?;
            ensure(!settings.reactions.scripts.contains_key(&kind), || {
                format!(
                    "{kind} is a reaction, and this script has no `fn fires`; to replace it \
                     with a finding, remove the reaction first"
                )
            })?;
            settings.scripts.insert(kind, source.into());
        }
        SettingsChange::Reaction(name, script) => {
            let all = &mut settings.reactions.scripts;
            ensure(all.len() < MAX_SCRIPTS || all.contains_key(&name), || {
                format!("the cluster may have at most {MAX_SCRIPTS} reactions")
            })?;
            ensure(
                Findings::scripts(&settings.scripts).iter().all(|finding| finding.kind != name),
                || format!("there is a finding called {name}, so give the reaction another name"),
            )?;
            all.insert(name, script);
        }
        SettingsChange::Silence(silence) => silence_alerts(settings, stamp, silence)?,
        SettingsChange::EndSilence(id) => {
            ensure(settings.reactions.silences.remove(&id).is_some(), || {
                format!("there is no silence {id}; see `anthill silence list`")
            })?
        }
        SettingsChange::Script(name, None)
            if settings.reactions.scripts.remove(&name).is_some() => {}
        SettingsChange::Script(kind, None) => {
            ensure(settings.scripts.remove(&kind).is_some(), || {
                format!(
                    "the site has added no script {kind:.70}; to switch off a shipped finding, add an empty file of its name"
                )
            })?
        }
        SettingsChange::AddAdmin(user) => {
            let is_plain =
                !user.contains(|c: char| c.is_control() || c.is_whitespace() || c == ',');
            ensure(is_plain && (1..=MAX_USER_BYTES).contains(&user.len()), || {
                format!("{user:.100?} is not a valid user name")
            })?;
            settings.admins.insert(user);
        }
        SettingsChange::RemoveAdmin(user) => {
            ensure(settings.admins.remove(&user), || format!("{user:.100} is not a listed admin"))?;
            settings.admin_uids.remove(&user);
        }
        SettingsChange::Set(setting) => settings.policy = with_setting(settings.policy, setting)?,
    }
    Ok(())
}

fn silence_alerts(
    settings: &mut Settings,
    stamp: EventStamp,
    silence: Silence,
) -> Result<(), ApiError> {
    if let Some(unknown) = silence.nodes.iter().find(|node| !settings.nodes.contains_key(node)) {
        return Err(ApiError::NoSuchNode(unknown.clone()));
    }
    let Reactions { scripts, silences } = &mut settings.reactions;
    for plugin in silence.plugin.iter().filter(|plugin| !is_builtin_notification(plugin)) {
        ensure(scripts.contains_key(plugin), || {
            format!("no reaction {plugin:.70} has been added; see `anthill plugin list`")
        })?;
    }
    ensure(silence.until > stamp.at, || "the silence would have ended already".into())?;
    ensure(silence.reason.len() <= MAX_REASON_BYTES, || {
        format!("the reason is over {MAX_REASON_BYTES} bytes")
    })?;
    let active = silences.values().filter(|one| one.until > stamp.at).count();
    ensure(active < MAX_SILENCES, || {
        format!("the cluster may have at most {MAX_SILENCES} silences")
    })?;
    silences.retain(|_, one| one.until > stamp.at);
    silences.insert(stamp.revision.index, Silence { id: stamp.revision.index, ..silence });
    Ok(())
}

fn with_setting(mut policy: Policy, setting: Setting) -> Result<Policy, ApiError> {
    match setting {
        Setting::Replicas(count) => policy.replicas = count,
        Setting::History(is_on) => policy.history = is_on,
        Setting::OpenJobs(is_on) => policy.open_jobs = is_on,
        Setting::Scheduler(now) => policy.scheduler = now,
        Setting::WeeklyDigest(audience) => policy.weekly_digest = audience,
        Setting::ReactionCap(cap) => policy.reaction_cap = cap,
        Setting::Retention(seconds) => policy.retention_seconds = seconds,
        Setting::RollupRetention(seconds) => policy.rollup_retention_seconds = seconds,
        Setting::NodeTimeout(seconds) => policy.node_timeout_seconds = seconds,
        Setting::CertificateLifetime(seconds) => policy.certificate_lifetime_seconds = seconds,
    }
    let rules = [
        ((2..=MAX_COLLECTORS).contains(&policy.replicas), "replicas must be from 2 to 64"),
        (policy.retention_seconds >= 3600, "retention must be at least an hour"),
        (
            policy.retention_seconds <= policy.rollup_retention_seconds,
            "rollup-retention cannot be shorter than retention",
        ),
        (policy.reaction_cap.period_seconds > 0, "the period of reaction-cap must be above zero"),
        (policy.node_timeout_seconds >= 10, "node-timeout must be at least 10s"),
        (
            (15..1 << 32).contains(&policy.certificate_lifetime_seconds),
            "certificate-lifetime must be from 15s to 100 years",
        ),
    ];
    for (holds, why) in rules {
        ensure(holds, || why.into())?;
    }
    Ok(policy)
}

fn enrol(
    settings: &mut Settings,
    stamp: EventStamp,
    id: Revision,
    name: Name,
    reachable_at: Option<(Address, String)>,
) -> Result<(), ApiError> {
    let invitation = match settings.invitations.get(&id) {
        None => return forbidden("the invitation has been revoked, or expired long ago"),
        Some(invitation) if invitation.used => return forbidden("the invitation has been used"),
        Some(invitation) if !is_open(invitation, stamp.at) => {
            return forbidden("the invitation has expired");
        }
        Some(invitation) => invitation,
    };
    match &invitation.hosts {
        Some(hosts) if hosts.contains(&name) => {}
        Some(_) if settings.former_nodes.contains(&name) => {
            return forbidden(format!("{name} has been revoked"));
        }
        Some(_) => return forbidden(format!("{name} is not among the credential's hosts")),
        None if name != invitation.name => {
            return forbidden(format!("the invitation is for {}, not {name}", invitation.name));
        }
        None if invitation.replaces => {}
        None => check_name_unused(settings, &name, invitation.role)?,
    }
    let role = invitation.role;
    let enrolment = stamp.revision;
    if role == Role::Collector {
        let missing = || ApiError::Invalid("a collector must give its address".into());
        let (address, url) =
            reachable_at.filter(|(_, url)| url.len() < MAX_URL_BYTES).ok_or_else(missing)?;
        let mut others = settings.collectors.iter().filter(|(other, _)| **other != name);
        ensure(others.clone().count() < MAX_COLLECTORS, || {
            format!("the cluster may have at most {MAX_COLLECTORS} collectors")
        })?;
        if let Some((other, _)) = others.find(|(_, other)| other.address == address) {
            return Err(ApiError::Invalid(format!("{other} has the address {address} already")));
        }
        settings.collectors.insert(name, CollectorEntry { enrolment, address, url, leaving: None });
    } else {
        settings.nodes.insert(name, NodeEntry { enrolment, role, is_trusted: false });
    }
    settings
        .invitations
        .entry(id)
        .and_modify(|invitation| invitation.used = invitation.hosts.is_none());
    Ok(())
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::alert::InstalledScript;

    use super::*;

    fn change_at(
        settings: &mut Settings,
        second: i64,
        change: SettingsChange,
    ) -> Result<(), ApiError> {
        let revision = Revision { epoch: 0, index: second as u64 };
        let at = Timestamp::from_second(second).unwrap();
        apply_admin_change(settings, EventStamp { revision, at }, change)
    }

    #[test]
    fn a_user_may_revoke_a_hundred_unexpired_tokens_one_by_one() {
        let mut settings = Settings::default();
        let revoke = |id| SettingsChange::RevokeTokensOf("u1".into(), Some((RandomId(id), 50)));
        (1..=100).try_for_each(|id| change_at(&mut settings, 0, revoke(id))).unwrap();
        assert!(change_at(&mut settings, 49, revoke(101)).is_err());
        assert!(change_at(&mut settings, 50, revoke(101)).is_ok());
    }

    #[test]
    fn an_expired_invitation_is_remembered_for_a_week() {
        let mut settings = Settings::default();
        let invite = SettingsChange::Invite {
            name: "n1".parse().unwrap(),
            role: None,
            hosts: None,
            replaces: false,
            lifetime_seconds: Some(1),
            created_with: None,
        };
        let week = 7 * 24 * 3600;
        for (second, is_remembered) in [(0, true), (week, true), (week + 1, false)] {
            change_at(&mut settings, second, invite.clone()).unwrap();
            assert_eq!(settings.invitations.contains_key(&Revision::default()), is_remembered);
        }
    }

    #[test]
    fn a_collector_past_the_limit_is_refused() {
        let mut settings = Settings::default();
        let revision = Revision::default();
        let mut join = |number: u32| {
            let name: Name = format!("c{number}").parse().unwrap();
            let role = Role::Collector;
            let invitation = Invitation {
                name: name.clone(),
                role,
                hosts: None,
                replaces: false,
                expires_at: None,
                used: false,
                created_with: None,
            };
            settings.invitations.insert(revision, invitation);
            let reachable_at = Some((format!("{name}:7070").parse().unwrap(), String::new()));
            enrol(
                &mut settings,
                EventStamp { revision, at: Timestamp::UNIX_EPOCH },
                revision,
                name,
                reachable_at,
            )
        };
        (1..=64).try_for_each(&mut join).unwrap();
        assert_eq!(join(65).unwrap_err().to_string(), "the cluster may have at most 64 collectors");
        assert_eq!(settings.collectors.len(), 64);
    }

    #[test]
    fn at_its_limit_a_script_can_be_replaced_but_not_added() {
        let finding = |name| SettingsChange::Script(name, Some(String::new()));
        let reaction = |name| {
            let script =
                InstalledScript { source: "".into(), is_dry_run: false, runs_on_agents: false };
            SettingsChange::Reaction(name, script)
        };
        for install in [finding as fn(String) -> SettingsChange, reaction] {
            let mut settings = Settings::default();
            let mut add = |number| change_at(&mut settings, 0, install(format!("s{number}")));
            (1..=64).chain([1]).try_for_each(&mut add).unwrap();
            assert!(add(65).unwrap_err().to_string().contains("at most 64 "));
        }
    }

    #[test]
    fn only_silences_that_have_not_ended_count_toward_their_limit() {
        let mut settings = Settings::default();
        let mut silence_at = |second: i64| {
            let until = Timestamp::from_second(second + 300).unwrap();
            let silence = Silence {
                id: 0,
                plugin: None,
                nodes: Default::default(),
                job: None,
                until,
                reason: String::new(),
                by: String::new(),
            };
            change_at(&mut settings, second, SettingsChange::Silence(silence))
        };
        (0..200).try_for_each(&mut silence_at).unwrap();
        assert!(silence_at(299).is_err());
        assert!(silence_at(300).is_ok());
    }
}
