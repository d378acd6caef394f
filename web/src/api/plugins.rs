//! The routes of findings, reactions, alerts and silences.

use std::collections::BTreeSet;

use anthill_protocol::alert::{AlertView, Installed, Replay, Silence};
use anthill_protocol::profile::{Finding, Script};
use anthill_protocol::request::Request;
use anthill_protocol::settings::Change;
use anthill_protocol::{JobId, Name, Rfc3339};
use anthill_scheduler_bridge::is_reaction;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::admin::{Asked, change};
use super::{Api, Nothing};
use crate::failure::Failure;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Source {
    source: String,
    /// For a reaction: raise its alerts, and carry out none of its actions.
    #[serde(default)]
    dry_run: bool,
}

fn add(name: &str, Source { source, dry_run }: Source) -> Asked {
    match (is_reaction(&source), dry_run) {
        (true, is_dry_run) => change(Change::Reaction(
            name.into(),
            Installed { source: source.into(), is_dry_run, is_on_agents: false },
        )),
        (false, false) => change(Change::Script(name.into(), Some(source))),
        (false, true) => Err(Failure::bad("only a reaction has a dry run")),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Trial {
    source: String,
    job: JobId,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Rerun {
    source: String,
    /// By default, all.
    #[serde(default)]
    nodes: BTreeSet<Name>,
    /// By default, a day before `to`.
    #[schemars(with = "Option<Rfc3339>")]
    from: Option<Timestamp>,
    #[schemars(with = "Option<Rfc3339>")]
    to: Option<Timestamp>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Hush {
    plugin: Option<String>,
    #[serde(default)]
    nodes: BTreeSet<Name>,
    job: Option<JobId>,
    #[schemars(with = "Rfc3339")]
    until: Timestamp,
    #[serde(default)]
    reason: String,
}

pub(super) fn routes(api: &mut Api) {
    api.asks::<_, Vec<Script>>(
        "GET /plugins",
        "The scripts of reactions and findings",
        |_, Nothing {}| Ok(Request::Scripts),
    );
    api.orders("PUT /plugins/{kind}", "Add or replace a script", add);
    api.orders("DELETE /plugins/{kind}", "Remove the site's own script", |kind, Nothing {}| {
        change(Change::Script(kind.into(), None))
    });
    api.asks::<_, Vec<Finding>>(
        "POST /plugins/{kind}/check",
        "Try a finding on a job",
        |kind, Trial { source, job }| Ok(Request::TryScript { kind: kind.into(), source, job }),
    );
    api.asks::<_, Vec<AlertView>>(
        "POST /plugins/{kind}/replay",
        "What a reaction would have done",
        |name, Rerun { source, nodes, from, to }| {
            Ok(Request::Replay(Replay { name: name.into(), source, nodes, from, to }.into()))
        },
    );
    api.asks::<_, Vec<Silence>>(
        "GET /silences",
        "The silences that have yet to end",
        |_, Nothing {}| Ok(Request::Silences),
    );
    api.reads(
        "POST /silences",
        "Hold back some alerts' actions, and give the silence's id",
        |_, Hush { plugin, nodes, job, until, reason }| {
            change(Change::Silence(Silence {
                id: 0,
                plugin,
                nodes,
                job,
                until,
                reason,
                by: String::new(),
            }))
        },
    );
    api.orders("DELETE /silences/{id}", "End a silence", |id, Nothing {}| {
        change(Change::EndSilence(
            id.parse().map_err(|_| Failure::bad("a silence's id is a number"))?,
        ))
    });
}
