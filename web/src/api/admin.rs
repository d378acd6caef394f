//! The API routes for the cluster itself: its state, rules and settings.

use std::collections::BTreeSet;

use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::config::budget::BudgetView;
use anthill_protocol::config::rules::{RuleChange, RulesView};
use anthill_protocol::config::settings::{
    Departure, DigestAudience, ReactionCap, SchedulerMode, Setting, SettingsChange, SettingsView,
    default_invitation_seconds,
};
use anthill_protocol::rpc::request::{AdminRequest, DrainState, Request};
use anthill_protocol::{Name, RandomId, Role};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{ApiBuilder, NoInput};
use crate::server::error::HttpError;

pub(super) type RequestResult = Result<Request, HttpError>;

fn administer(order: AdminRequest) -> RequestResult {
    Ok(Request::Administer { id: RandomId::generate(), order })
}

pub(super) fn change(change: SettingsChange) -> RequestResult {
    administer(AdminRequest::Change(change))
}

fn rule(rule_change: RuleChange) -> RequestResult {
    administer(AdminRequest::Rule(rule_change))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct DrainBody {
    reason: Option<String>,
}

fn drain(name: &str, is_down: bool, DrainBody { reason }: DrainBody) -> RequestResult {
    let reason = reason.unwrap_or_else(|| "taken out of service by an admin".into());
    administer(AdminRequest::Node(name.parse()?, Some(DrainState { is_down, reason })))
}

/// A change to one setting. Give exactly one field.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SettingBody {
    replicas: Option<usize>,
    retention_seconds: Option<u64>,
    rollup_retention_seconds: Option<u64>,
    node_timeout_seconds: Option<u64>,
    certificate_lifetime_seconds: Option<u64>,
    history: Option<bool>,
    open_jobs: Option<bool>,
    reaction_cap: Option<ReactionCap>,
    scheduler: Option<SchedulerMode>,
    weekly_digest: Option<DigestAudience>,
}

fn set(_: &str, wanted: SettingBody) -> RequestResult {
    let all = [
        wanted.replicas.map(Setting::Replicas),
        wanted.retention_seconds.map(Setting::Retention),
        wanted.rollup_retention_seconds.map(Setting::RollupRetention),
        wanted.node_timeout_seconds.map(Setting::NodeTimeout),
        wanted.certificate_lifetime_seconds.map(Setting::CertificateLifetime),
        wanted.history.map(Setting::History),
        wanted.open_jobs.map(Setting::OpenJobs),
        wanted.reaction_cap.map(Setting::ReactionCap),
        wanted.scheduler.map(Setting::Scheduler),
        wanted.weekly_digest.map(Setting::WeeklyDigest),
    ];
    match all.into_iter().flatten().collect::<Vec<_>>()[..] {
        [setting] => change(SettingsChange::Set(setting)),
        _ => Err(HttpError::bad_request("change one setting at a time")),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct InviteBody {
    name: Name,
    /// The machine's role: `node` or `workstation`.
    role: Option<Role>,
    /// Creates a credential with which these diskless nodes join at each boot.
    hosts: Option<BTreeSet<Name>>,
    #[serde(default)]
    replace: bool,
    /// How long the invitation is valid. The default is an hour, or with `hosts`, until it is
    /// revoked.
    lifetime_seconds: Option<u64>,
}

fn invite(
    _: &str,
    InviteBody { name, role, hosts, replace, lifetime_seconds }: InviteBody,
) -> RequestResult {
    let lifetime_seconds = lifetime_seconds.or(default_invitation_seconds(hosts.is_some()));
    change(SettingsChange::Invite {
        name,
        role,
        hosts,
        replaces: replace,
        lifetime_seconds,
        created_with: None,
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct MembersBody {
    users: BTreeSet<String>,
}

pub(super) fn routes(api: &mut ApiBuilder) {
    api.json_route::<_, Status>("GET /status", "The cluster's health", |_, NoInput {}| {
        Ok(Request::Status)
    });
    api.json_route::<_, Vec<NodeView>>(
        "GET /nodes",
        "What each node offers and is doing",
        |_, NoInput {}| Ok(Request::Nodes),
    );
    api.json_route::<_, Vec<String>>(
        "GET /nodes/{name}/metrics",
        "The names of the metrics that a node is sending",
        |name, NoInput {}| Ok(Request::MetricNames(name.parse()?)),
    );
    api.command_route("POST /nodes/{name}/drain", "Start no more jobs on a node", |name, why| {
        drain(name, false, why)
    });
    api.command_route(
        "POST /nodes/{name}/down",
        "Start no more jobs on a node, and abandon those that it is running",
        |name, why| drain(name, true, why),
    );
    api.command_route(
        "POST /nodes/{name}/resume",
        "Let a node take jobs again",
        |name, NoInput {}| administer(AdminRequest::Node(name.parse()?, None)),
    );
    api.command_route(
        "PUT /nodes/{name}/trust",
        "Give admins their rights on a node",
        |name, NoInput {}| change(SettingsChange::TrustNode(name.parse()?, true)),
    );
    api.command_route(
        "DELETE /nodes/{name}/trust",
        "Stop giving admins their rights on a node",
        |name, NoInput {}| change(SettingsChange::TrustNode(name.parse()?, false)),
    );
    api.command_route("DELETE /nodes/{name}", "Revoke a node", |name, NoInput {}| {
        change(SettingsChange::RevokeNode(name.parse()?))
    });
    api.command_route("DELETE /collectors/{name}", "Remove a collector", |name, NoInput {}| {
        change(SettingsChange::RevokeCollector(name.parse()?, Departure::HandingOver))
    });
    api.text_route("POST /invitations", "Invite a node", invite);
    api.command_route("DELETE /invitations/{name}", "Revoke an invitation", |name, NoInput {}| {
        change(SettingsChange::RevokeInvitation(name.parse()?))
    });

    api.json_route::<_, Box<RulesView>>(
        "GET /rules",
        "The policy, partitions, accounts, users, classes of service and licenses",
        |_, NoInput {}| Ok(Request::Rules),
    );
    api.command_route("PUT /policy", "Replace the queue's policy", |_, policy| {
        rule(RuleChange::Policy(policy))
    });
    api.command_route("PUT /partitions/{name}", "Add or replace a partition", |name, new| {
        rule(RuleChange::Partition(name.into(), Some(new)))
    });
    api.command_route("DELETE /partitions/{name}", "Remove a partition", |name, NoInput {}| {
        rule(RuleChange::Partition(name.into(), None))
    });
    api.command_route("PUT /accounts/{name}", "Add or replace an account", |name, new| {
        rule(RuleChange::Account(name.into(), Some(new)))
    });
    api.command_route(
        "PUT /accounts/{name}/members",
        "Replace the members of an account that you manage",
        |name, MembersBody { users }| {
            Ok(Request::SetMembers {
                id: RandomId::generate(),
                account: name.into(),
                members: users,
            })
        },
    );
    api.json_route::<_, Vec<BudgetView>>(
        "GET /budgets",
        "What is left of each account's budget",
        |_, NoInput {}| Ok(Request::Budgets),
    );
    api.command_route("DELETE /accounts/{name}", "Remove an account", |name, NoInput {}| {
        rule(RuleChange::Account(name.into(), None))
    });
    api.command_route("PUT /qos/{name}", "Add or replace a class of service", |name, new| {
        rule(RuleChange::Qos(name.into(), Some(new)))
    });
    api.command_route("DELETE /qos/{name}", "Remove a class of service", |name, NoInput {}| {
        rule(RuleChange::Qos(name.into(), None))
    });
    api.command_route("PUT /licenses/{name}", "Add a license, or change its count", |name, new| {
        rule(RuleChange::License(name.into(), Some(new)))
    });
    api.command_route("DELETE /licenses/{name}", "Remove a license", |name, NoInput {}| {
        rule(RuleChange::License(name.into(), None))
    });
    api.command_route(
        "PUT /users/{name}",
        "Replace a user's limits, or with *, everyone's",
        |name, new| rule(RuleChange::User(name.into(), Some(new))),
    );
    api.command_route("DELETE /users/{name}", "Remove a user's own limits", |name, NoInput {}| {
        rule(RuleChange::User(name.into(), None))
    });

    api.json_route::<_, SettingsView>(
        "GET /settings",
        "The settings, admins and invitations",
        |_, NoInput {}| Ok(Request::Settings),
    );
    api.command_route("POST /settings", "Change a setting", set);
    api.command_route("PUT /admins/{name}", "Make a user an admin", |name, NoInput {}| {
        change(SettingsChange::AddAdmin(name.into()))
    });
    api.command_route(
        "DELETE /admins/{name}",
        "Make an admin an ordinary user",
        |name, NoInput {}| change(SettingsChange::RemoveAdmin(name.into())),
    );
}
