//! The API routes for findings, reactions, alerts and silences.

use std::collections::BTreeSet;

use anthill_plugins::reactions::is_reaction;
use anthill_protocol::alert::{AlertView, InstalledScript, ReplayRequest, Silence};
use anthill_protocol::api::profile::{Finding, Script};
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::{JobId, Name, Rfc3339, units};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::Deserialize;

use super::admin::{RequestResult, change};
use super::{ApiBuilder, NoInput};
use crate::server::error::HttpError;
use crate::server::parameters::parsed;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ScriptBody {
    source: String,
    /// For a reaction: raise its alerts, but carry out none of its actions.
    #[serde(default)]
    dry_run: bool,
}

fn add(name: &str, ScriptBody { source, dry_run }: ScriptBody) -> RequestResult {
    match (is_reaction(&source), dry_run) {
        (true, is_dry_run) => change(SettingsChange::Reaction(
            name.into(),
            InstalledScript { source: source.into(), is_dry_run, runs_on_agents: false },
        )),
        (false, false) => change(SettingsChange::Script(name.into(), Some(source))),
        (false, true) => Err(HttpError::bad_request("only a reaction has a dry run")),
    }
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct CheckBody {
    source: String,
    job: JobId,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct ReplayBody {
    source: String,
    /// The nodes to replay. The default is all.
    #[serde(default)]
    nodes: BTreeSet<Name>,
    /// The start of the period. The default is a day before `to`.
    #[schemars(with = "Option<Rfc3339>")]
    from: Option<Timestamp>,
    #[schemars(with = "Option<Rfc3339>")]
    to: Option<Timestamp>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SilenceBody {
    plugin: Option<String>,
    #[serde(default)]
    nodes: BTreeSet<Name>,
    job: Option<JobId>,
    #[serde(default)]
    #[schemars(with = "Option<Rfc3339>")]
    until: Option<Timestamp>,
    /// How long the silence lasts, such as `2h`, in place of `until`.
    duration: Option<String>,
    #[serde(default)]
    reason: String,
}

fn silence(_: &str, body: SilenceBody) -> RequestResult {
    let SilenceBody { plugin, nodes, job, until, duration, reason } = body;
    let until = match (until, parsed("duration", &duration, units::parse_duration)?) {
        (Some(until), None) => until,
        (None, Some(seconds)) => Timestamp::now()
            .checked_add(std::time::Duration::from_secs(seconds))
            .map_err(HttpError::bad_request)?,
        _ => return Err(HttpError::bad_request("give either `until` or `duration`")),
    };
    let by = String::new();
    change(SettingsChange::Silence(Silence { id: 0, plugin, nodes, job, until, reason, by }))
}

pub(super) fn routes(api: &mut ApiBuilder) {
    api.json_route::<_, Vec<Script>>(
        "GET /plugins",
        "The scripts of reactions and findings",
        |_, NoInput {}| Ok(Request::Scripts),
    );
    api.command_route("PUT /plugins/{kind}", "Add or replace a script", add);
    api.command_route(
        "DELETE /plugins/{kind}",
        "Remove the site's own script",
        |kind, NoInput {}| change(SettingsChange::Script(kind.into(), None)),
    );
    api.json_route::<_, Vec<Finding>>(
        "POST /plugins/{kind}/check",
        "Try a finding on a job",
        |kind, CheckBody { source, job }| Ok(Request::TryScript { kind: kind.into(), source, job }),
    );
    api.json_route::<_, Vec<AlertView>>(
        "POST /plugins/{kind}/replay",
        "What a reaction would have done",
        |name, ReplayBody { source, nodes, from, to }| {
            Ok(Request::Replay(ReplayRequest { name: name.into(), source, nodes, from, to }.into()))
        },
    );
    api.json_route::<_, Vec<Silence>>(
        "GET /silences",
        "The silences that have not ended",
        |_, NoInput {}| Ok(Request::Silences),
    );
    api.text_route(
        "POST /silences",
        "Suppress some alerts' actions, and return the silence's id",
        silence,
    );
    api.command_route("DELETE /silences/{id}", "End a silence", |id, NoInput {}| {
        change(SettingsChange::EndSilence(
            id.parse().map_err(|_| HttpError::bad_request("a silence's id is a number"))?,
        ))
    });
}
