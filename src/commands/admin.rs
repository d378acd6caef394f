//! The commands with which admins change the cluster and review past changes.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::MachineState;
use anthill_protocol::config::settings::{
    AdminAction, Departure, Policy, ReactionCap, Setting, SettingsChange, SettingsView,
    default_invitation_seconds,
};
use anthill_protocol::rpc::request::{AdminRequest, DrainState, Request};
use anthill_protocol::units::{format_count, format_duration};
use anthill_protocol::{Name, RandomId, Role};
use anyhow::Result;
use serde_json::json;

use crate::cli::admin::{
    AdminCommand, AdminsCommand, DrainOptions, Invite, NodeCommand, Revoke, SettingCommand,
};

const GOSSIP_DELAY: Duration = Duration::from_secs(8);
const HANDOVER_TIMEOUT: Duration = Duration::from_secs(30);

/// Sends an administrative request, and returns the text of the response.
pub(super) async fn send_admin_request(client: &Client, order: AdminRequest) -> Result<String> {
    Ok(client.request(Request::Administer { id: RandomId::generate(), order }).await?)
}

async fn change(client: &Client, change: SettingsChange) -> Result<()> {
    send_admin_request(client, AdminRequest::Change(change)).await.map(drop)
}

pub(super) async fn run(client: &Client, command: AdminCommand, format: Format) -> Result<()> {
    match command {
        AdminCommand::Invite(invitation) => invite(client, invitation, format).await,
        AdminCommand::Ca => {
            let pem: String = client.request(Request::CaCertificate).await?;
            output::single(format, "certificate", pem.trim_end())
        }
        AdminCommand::Keys { command } => super::keys::run(client, command, format).await,
        AdminCommand::Invitations => invitations(client, format).await,
        AdminCommand::Revoke(Revoke::Node { name }) => {
            change(client, SettingsChange::RevokeNode(name)).await
        }
        AdminCommand::Revoke(Revoke::Collector { name }) => remove_collector(client, name).await,
        AdminCommand::Revoke(Revoke::Invitation { name }) => {
            change(client, SettingsChange::RevokeInvitation(name)).await
        }
        AdminCommand::Revoke(Revoke::Tokens) => change(client, SettingsChange::RevokeTokens).await,
        AdminCommand::Node(command) => node(client, command).await,
        AdminCommand::Admin(AdminsCommand::List) => admins(client, format).await,
        AdminCommand::Admin(AdminsCommand::Add { user }) => add_admin(client, user).await,
        AdminCommand::Admin(AdminsCommand::Remove { user }) => {
            change(client, SettingsChange::RemoveAdmin(user)).await
        }
        AdminCommand::Admin(AdminsCommand::Log { last }) => log(client, last, format).await,
        AdminCommand::Settings { setting: None } => settings(client, format).await,
        AdminCommand::Settings { setting: Some(setting) } => {
            let setting = match setting {
                SettingCommand::Replicas { count } => Setting::Replicas(count),
                SettingCommand::History(switch) => Setting::History(switch.is_on),
                SettingCommand::OpenJobs(switch) => Setting::OpenJobs(switch.is_on),
                SettingCommand::Scheduler { scheduler } => Setting::Scheduler(scheduler),
                SettingCommand::WeeklyDigest { audience } => Setting::WeeklyDigest(audience),
                SettingCommand::Retention(d) => Setting::Retention(d.seconds),
                SettingCommand::RollupRetention(d) => Setting::RollupRetention(d.seconds),
                SettingCommand::ReactionCap { nodes, jobs, per } => {
                    let cap = client
                        .request::<SettingsView>(Request::Settings)
                        .await?
                        .policy
                        .reaction_cap;
                    let nodes = nodes.unwrap_or(cap.nodes);
                    let jobs = jobs.unwrap_or(cap.jobs);
                    Setting::ReactionCap(ReactionCap {
                        nodes,
                        jobs,
                        period_seconds: per.unwrap_or(cap.period_seconds),
                    })
                }
                SettingCommand::NodeTimeout(d) => Setting::NodeTimeout(d.seconds),
                SettingCommand::CertificateLifetime(d) => Setting::CertificateLifetime(d.seconds),
            };
            change(client, SettingsChange::Set(setting)).await
        }
        AdminCommand::Backup { file } => super::backup::backup(client, &file).await,
    }
}

async fn invite(client: &Client, invite: Invite, format: Format) -> Result<()> {
    let Invite { name, role, lifetime_seconds, replace, hosts } = invite;
    let lifetime_seconds = lifetime_seconds.or(default_invitation_seconds(hosts.is_some()));
    let advice = match (&hosts, lifetime_seconds) {
        (None, Some(seconds)) => format!(
            "Within {}, run this as root on {name}{}:\n\nanthill join",
            format_duration(seconds as f64),
            if role == Some(Role::Collector) { ", with --address if others cannot look up its host name" } else { "" },
        ),
        _ => "Put this in a file that only root can read, and name that as `credential` in the nodes' anthill.toml:\n".into(),
    };
    let is_diskless = hosts.is_some();
    let change = SettingsChange::Invite {
        name,
        role,
        hosts,
        replaces: replace,
        lifetime_seconds,
        created_with: None,
    };
    let token = send_admin_request(client, AdminRequest::Change(change)).await?;
    if format == Format::Table && std::io::stdout().is_terminal() {
        eprint!("{advice}{}", if is_diskless { "\n" } else { " " });
    }
    output::single(format, "invitation", token)
}

async fn invitations(client: &Client, format: Format) -> Result<()> {
    let invitations = client.request::<SettingsView>(Request::Settings).await?.invitations;
    let rows = invitations.iter().map(|one| {
        let hosts = one.hosts.as_ref().map(|hosts| format_count(hosts.len() as u64, "host"));
        let uses = hosts.map_or("once".into(), |hosts| format!("each boot of {hosts}"));
        (
            json!({"name": one.name, "role": one.role, "hosts": one.hosts, "expires_at": one.expires_at}),
            vec![one.name.to_string(), one.role.to_string(), uses, or_dash(one.expires_at.map(local_time))],
        )
    });
    output::rows(format, "name role hosts expires_at", "NAME ROLE USES EXPIRES", rows)
}

async fn remove_collector(client: &Client, name: Name) -> Result<()> {
    let revoke =
        || change(client, SettingsChange::RevokeCollector(name.clone(), Departure::HandingOver));
    let since = Instant::now();
    let before = client.request::<Status>(Request::Status).await?;
    let is_up = |status: &Status| {
        status.collectors.iter().any(|one| one.name == name && one.state == MachineState::Up)
    };
    let mut seemed_up = is_up(&before);
    revoke().await?;
    // If the request for the status fails, take that to mean that the answering collector was the
    // one that left.
    while let Ok(status) = client.request::<Status>(Request::Status).await {
        if status.collectors.iter().all(|one| one.name != name) {
            break;
        }
        if since.elapsed() > HANDOVER_TIMEOUT {
            note(format_args!(
                "{name} leaves once every other collector has copied its samples. Keep it running \
                 while `anthill status` lists it; if it dies for good, revoke it again."
            ));
            return Ok(());
        }
        // Gossip takes a few seconds to detect a dead collector. If the revoked collector turns out
        // to be dead, revoke it again so that its handover is not awaited.
        if seemed_up && !is_up(&status) && since.elapsed() < GOSSIP_DELAY {
            seemed_up = false;
            revoke().await?;
        }
        tokio::time::sleep(Duration::from_millis(200)).await;
    }
    note(format_args!("{name} has left the cluster."));
    Ok(())
}

async fn node(client: &Client, command: NodeCommand) -> Result<()> {
    let closing = |DrainOptions { name, reason }, is_down| {
        let reason = reason.unwrap_or_else(|| "taken out of service by an admin".into());
        AdminRequest::Node(name, Some(DrainState { is_down, reason }))
    };
    let wanted = match command {
        NodeCommand::Drain(node) => closing(node, false),
        NodeCommand::Down(node) => closing(node, true),
        NodeCommand::Resume { name } => AdminRequest::Node(name, None),
        NodeCommand::Trust { name } => AdminRequest::Change(SettingsChange::TrustNode(name, true)),
        NodeCommand::Untrust { name } => {
            AdminRequest::Change(SettingsChange::TrustNode(name, false))
        }
    };
    send_admin_request(client, wanted).await.map(drop)
}

async fn add_admin(client: &Client, user: String) -> Result<()> {
    change(client, SettingsChange::AddAdmin(user.clone())).await?;
    match nix::unistd::User::from_name(&user) {
        Ok(None) => {
            note(format_args!("Added to the admins, although this machine knows no user {user}."))
        }
        Ok(Some(found)) if found.uid.is_root() => {
            note("Root on every trusted node is now an admin.")
        }
        _ => {}
    }
    Ok(())
}

async fn admins(client: &Client, format: Format) -> Result<()> {
    let admins = client.request::<SettingsView>(Request::Settings).await?.admins;
    let rows = admins.into_iter().map(|user| (json!({ "user": user }), vec![user]));
    output::rows(format, "user", "USER", rows)
}

async fn log(client: &Client, last: usize, format: Format) -> Result<()> {
    let mut actions: Vec<AdminAction> =
        client.request(Request::AdminLog(last.saturating_add(1))).await?;
    if actions.len() > last {
        actions.remove(0);
        output::note(format_args!(
            "These are the newest {last}; a larger --last shows older ones."
        ));
    }
    let rows = actions.into_iter().map(|AdminAction { at, user, machine, action, .. }| {
        let data = json!({"at": at, "user": user, "machine": machine, "action": action});
        (data, vec![local_time(at), user, or_dash(machine), action])
    });
    output::rows(format, "at user machine action", "TIME USER MACHINE ACTION", rows)
}

async fn settings(client: &Client, format: Format) -> Result<()> {
    let policy: Policy = client.request::<SettingsView>(Request::Settings).await?.policy;
    let duration = |seconds: u64| format_duration(seconds as f64);
    let rows = [
        ("scheduler", policy.scheduler.to_string()),
        ("replicas", policy.replicas.to_string()),
        ("retention", duration(policy.retention_seconds)),
        ("rollup-retention", duration(policy.rollup_retention_seconds)),
        ("node-timeout", duration(policy.node_timeout_seconds)),
        ("certificate-lifetime", duration(policy.certificate_lifetime_seconds)),
        ("history", if policy.history { "on" } else { "off" }.into()),
        ("open-jobs", if policy.open_jobs { "on" } else { "off" }.into()),
        ("reaction-cap", policy.reaction_cap.to_string()),
        ("weekly-digest", policy.weekly_digest.to_string()),
    ];
    output::record(format, &policy, "SETTING VALUE", rows)
}
