//! The routes of the cluster itself: its state, its rules and its settings.

use std::collections::BTreeSet;

use anthill_protocol::request::{Administration, Closure, Request, Revocation};
use anthill_protocol::rules::{RulesView, Ruling};
use anthill_protocol::settings::{
    Cap, Change, Leaving, Scheduling, Setting, SettingsView, default_invitation_seconds,
};
use anthill_protocol::status::Status;
use anthill_protocol::view::NodeView;
use anthill_protocol::{Name, RandomId, Role};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Api, Nothing};
use crate::failure::Failure;

pub(super) type Asked = Result<Request, Failure>;

fn order(order: Administration) -> Asked {
    Ok(Request::Administer { id: RandomId::generate(), order })
}

pub(super) fn change(change: Change) -> Asked {
    order(Administration::Change(change))
}

fn rule(ruling: Ruling) -> Asked {
    order(Administration::Rule(ruling))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Closing {
    reason: Option<String>,
}

fn close(name: &str, is_down: bool, Closing { reason }: Closing) -> Asked {
    let reason = reason.unwrap_or_else(|| "taken out by an admin".into());
    order(Administration::Node(name.parse()?, Some(Closure { is_down, reason })))
}

/// Exactly one of these.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct OneSetting {
    replicas: Option<usize>,
    retention_seconds: Option<u64>,
    rollup_retention_seconds: Option<u64>,
    node_timeout_seconds: Option<u64>,
    certificate_lifetime_seconds: Option<u64>,
    history: Option<bool>,
    open_jobs: Option<bool>,
    reaction_cap: Option<Cap>,
    scheduler: Option<Scheduling>,
}

fn set(_: &str, wanted: OneSetting) -> Asked {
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
    ];
    match all.into_iter().flatten().collect::<Vec<_>>()[..] {
        [setting] => change(Change::Set(setting)),
        _ => Err(Failure::bad("change one setting at a time")),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Invite {
    name: Name,
    /// `node` or `workstation`.
    role: Option<Role>,
    /// Makes a credential with which these diskless nodes join at each boot.
    hosts: Option<BTreeSet<Name>>,
    #[serde(default)]
    replace: bool,
    /// By default an hour, or with `hosts`, until it is revoked.
    lifetime_seconds: Option<u64>,
}

fn invite(_: &str, Invite { name, role, hosts, replace, lifetime_seconds }: Invite) -> Asked {
    let lifetime_seconds = lifetime_seconds.or(default_invitation_seconds(hosts.is_some()));
    change(Change::Invite {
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
struct Token {
    token: String,
}

pub(super) fn routes(api: &mut Api) {
    api.asks::<_, Status>("GET /status", "The cluster's health", |_, Nothing {}| {
        Ok(Request::Status)
    });
    api.asks::<_, Vec<NodeView>>(
        "GET /nodes",
        "What each node offers and is doing",
        |_, Nothing {}| Ok(Request::Nodes),
    );
    api.asks::<_, Vec<String>>(
        "GET /nodes/{name}/metrics",
        "The names of the metrics that a node is sending",
        |name, Nothing {}| Ok(Request::MetricNames(name.parse()?)),
    );
    api.orders("POST /nodes/{name}/drain", "Start no more jobs on a node", |name, why| {
        close(name, false, why)
    });
    api.orders("POST /nodes/{name}/down", "Also give up on its jobs", |name, why| {
        close(name, true, why)
    });
    api.orders("POST /nodes/{name}/resume", "Let a node take jobs again", |name, Nothing {}| {
        order(Administration::Node(name.parse()?, None))
    });
    api.orders(
        "PUT /nodes/{name}/trust",
        "Trust a node to vouch for admins",
        |name, Nothing {}| change(Change::TrustNode(name.parse()?, true)),
    );
    api.orders("DELETE /nodes/{name}/trust", "Stop trusting it for that", |name, Nothing {}| {
        change(Change::TrustNode(name.parse()?, false))
    });
    api.orders("DELETE /nodes/{name}", "Revoke a node", |name, Nothing {}| {
        change(Change::RevokeNode(name.parse()?))
    });
    api.orders("DELETE /collectors/{name}", "Remove a collector", |name, Nothing {}| {
        change(Change::RevokeCollector(name.parse()?, Leaving::HandingOver))
    });
    api.reads("POST /invitations", "Invite a node", invite);
    api.orders("DELETE /invitations/{name}", "Void an invitation", |name, Nothing {}| {
        change(Change::RevokeInvitation(name.parse()?))
    });

    api.asks::<_, Box<RulesView>>(
        "GET /rules",
        "The policy, partitions, accounts and users",
        |_, Nothing {}| Ok(Request::Rules),
    );
    api.orders("PUT /policy", "Replace the queue's policy", |_, policy| {
        rule(Ruling::Policy(policy))
    });
    api.orders("PUT /partitions/{name}", "Add or replace a partition", |name, new| {
        rule(Ruling::Partition(name.into(), Some(new)))
    });
    api.orders("DELETE /partitions/{name}", "Remove a partition", |name, Nothing {}| {
        rule(Ruling::Partition(name.into(), None))
    });
    api.orders("PUT /accounts/{name}", "Add or replace an account", |name, new| {
        rule(Ruling::Account(name.into(), Some(new)))
    });
    api.orders("DELETE /accounts/{name}", "Remove an account", |name, Nothing {}| {
        rule(Ruling::Account(name.into(), None))
    });
    api.orders(
        "PUT /users/{name}",
        "Replace a user's limits, or with *, everyone's",
        |name, new| rule(Ruling::User(name.into(), Some(new))),
    );
    api.orders("DELETE /users/{name}", "Remove a user's own limits", |name, Nothing {}| {
        rule(Ruling::User(name.into(), None))
    });

    api.asks::<_, SettingsView>(
        "GET /settings",
        "The settings, admins and invitations",
        |_, Nothing {}| Ok(Request::Settings),
    );
    api.orders("POST /settings", "Change a setting", set);
    api.orders("PUT /admins/{name}", "Make a user an admin", |name, Nothing {}| {
        change(Change::AddAdmin(name.into()))
    });
    api.orders("DELETE /admins/{name}", "Make an admin an ordinary user", |name, Nothing {}| {
        change(Change::RemoveAdmin(name.into()))
    });

    api.orders("POST /tokens/revoke", "Void one token", |_, Token { token }| {
        Ok(Request::Revoke(Revocation::Token(token)))
    });
    api.orders(
        "DELETE /users/{name}/tokens",
        "Void all of a user's tokens and sign-ins",
        |name, Nothing {}| Ok(Request::Revoke(Revocation::AllOf(Some(name.into())))),
    );
    api.orders("DELETE /tokens", "Void everyone's", |_, Nothing {}| change(Change::RevokeTokens));
}
