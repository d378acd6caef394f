//! The `plugin` command, which manages the scripts behind reactions and findings.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note};
use anthill_plugins::Findings;
use anthill_plugins::reactions::{self, Fact, Reaction, is_reaction};
use anthill_protocol::JobId;
use anthill_protocol::alert::{AlertView, InstalledScript, Reactions, ReplayRequest};
use anthill_protocol::api::profile::{Finding, Script, ScriptType};
use anthill_protocol::config::settings::SettingsChange;
use anthill_protocol::rpc::request::{AdminRequest, Request};
use anthill_protocol::telemetry::metric;
use anyhow::{Context, Result, anyhow, ensure};
use serde_json::json;

use super::admin::send_admin_request;
use crate::cli::monitoring::PluginCommand;

/// A script that has been read and checked.
struct ScriptFile {
    /// The file's name, without its extension.
    name: String,
    source: String,
    /// The compiled reaction, or `None` if the script is a finding.
    reaction: Option<Reaction>,
}

impl ScriptFile {
    /// Reads and checks a script. If there is no such file, `path` may name a shipped reaction.
    fn read(path: &Path) -> Result<Self> {
        let source = std::fs::read_to_string(path).or_else(|error| {
            let mut shipped = reactions::scripts(&Reactions::default()).into_iter();
            shipped
                .find(|script| path.as_os_str().eq_ignore_ascii_case(&script.kind))
                .map(|script| script.source)
                .ok_or(error)
        });
        let source = source.with_context(|| format!("cannot read {}", path.display()))?;
        let source =
            source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let name = path.file_stem().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
        let reaction = match is_reaction(&source) {
            true => Some(Reaction::check(&name, &source)?),
            false => Findings::single(&name, &source).map(|_| None)?,
        };
        Ok(Self { name, source, reaction })
    }

    fn read_reaction(path: &Path) -> Result<Self> {
        let file = Self::read(path)?;
        ensure!(
            file.reaction.is_some(),
            "{} has no `fn fires`, so it is a finding; `anthill plugin check --job ID` runs it \
             on a job",
            path.display()
        );
        Ok(file)
    }

    /// Lists the metrics that the script reads and `predicate` accepts, separated by commas.
    fn metrics(&self, predicate: impl Fn(&str) -> bool) -> Option<String> {
        let all = self.reaction.iter().flat_map(Reaction::metrics);
        all.filter(|name| predicate(name)).reduce(|a, b| format!("{a}, {b}"))
    }

    /// Tells the user which of the script's metrics are not built in, since a misspelt name would
    /// silently give a condition that never holds.
    fn note_unknown_metrics(&self) {
        let is_built_in = |name: &str| {
            metric::built_in(name).is_some()
                || Fact::is_named(name)
                || ["check_", metric::EXPORTER_PREFIX].iter().any(|prefix| name.starts_with(prefix))
        };
        if let Some(names) = self.metrics(|name| !is_built_in(name)) {
            note(format_args!(
                "Besides built-in metrics, it reads these from sensors or jobs: {names}."
            ));
        }
    }
}

async fn check(
    client: &Client,
    file: ScriptFile,
    job: Option<JobId>,
    format: Format,
) -> Result<()> {
    let Some(job) = job else {
        file.note_unknown_metrics();
        note(match file.reaction {
            Some(_) => "It is a valid reaction. `anthill plugin test` and `replay` run it.",
            None => "The script compiles as a finding. Add --job ID to also run it on a job.",
        });
        return Ok(());
    };
    ensure!(
        file.reaction.is_none(),
        "--job is for findings; `anthill plugin replay` tries a reaction"
    );
    let found: Vec<Finding> =
        client.request(Request::TryScript { kind: file.name, source: file.source, job }).await?;
    let rows = found
        .into_iter()
        .map(|one| (json!(one), vec![one.severity.to_string(), one.message, one.advice]));
    output::rows(format, "kind severity message advice", "SEVERITY MESSAGE ADVICE", rows)
}

fn test(paths: &[PathBuf], format: Format) -> Result<ExitCode> {
    let mut rows = Vec::new();
    let mut failed = 0;
    for path in paths {
        let ScriptFile { name, source, .. } = ScriptFile::read_reaction(path)?;
        for verdict in reactions::run_test_cases(&name, &source, &path.with_extension("test.toml"))
            .map_err(|why| anyhow!(why))?
        {
            let [expected, happened] = [&verdict.expected, &verdict.happened]
                .map(|all| if all.is_empty() { "nothing".into() } else { all.join("; ") });
            let (result, events) = match verdict.passed {
                true => ("ok", happened),
                false => ("FAILED", format!("{happened}, and not {expected}")),
            };
            failed += u32::from(!verdict.passed);
            let mut data = json!(verdict);
            data["plugin"] = name.clone().into();
            rows.push((data, vec![name.clone(), result.into(), verdict.case, events]));
        }
    }
    let all = rows.len();
    output::rows(
        format,
        "plugin case passed expected happened",
        "PLUGIN RESULT CASE EVENTS",
        rows.into_iter(),
    )?;
    ensure!(all > 0, "there is no [[case]] to run");
    ensure!(failed == 0, "{failed} of {all} cases failed");
    Ok(ExitCode::SUCCESS)
}

pub(super) async fn run(
    client: &Client,
    command: PluginCommand,
    format: Format,
) -> Result<ExitCode> {
    let scripts = || client.request::<Vec<Script>>(Request::Scripts);
    let change =
        async |change| send_admin_request(client, AdminRequest::Change(change)).await.map(drop);
    match command {
        PluginCommand::List => {
            let rows = scripts().await?.into_iter().map(
                |Script { kind, r#type, shipped, status, .. }| {
                    let data =
                        json!({"kind": kind, "type": r#type, "shipped": shipped, "status": status});
                    let [what, status] = ["type", "status"]
                        .map(|field| data[field].as_str().unwrap_or_default().replace('_', " "));
                    (
                        data,
                        vec![
                            kind,
                            what,
                            if shipped { "shipped" } else { "the site" }.into(),
                            status,
                        ],
                    )
                },
            );
            output::rows(format, "kind shipped type status", "NAME TYPE FROM STATUS", rows)?
        }
        PluginCommand::Show { kind } => {
            let script = scripts().await?.into_iter().find(|script| script.kind == kind);
            let script = script
                .with_context(|| format!("there is no script {kind}; see `anthill plugin list`"))?;
            let is_hidden = script.source.is_empty() && script.r#type == ScriptType::Reaction;
            ensure!(!is_hidden, "only admins may read the site's own reactions");
            std::io::stdout().write_all(script.source.as_bytes())?
        }
        PluginCommand::Check { file, job } => {
            check(client, ScriptFile::read(&file)?, job, format).await?
        }
        PluginCommand::Test { files } => return test(&files, format),
        PluginCommand::Replay { file, on, from, to } => {
            let file = ScriptFile::read_reaction(&file)?;
            file.note_unknown_metrics();
            if let Some(names) =
                file.metrics(|name| Fact::is_named(name) && !Fact::is_node_local(name))
            {
                note(format_args!(
                    "These metrics are not stored in history, so the replay treats them as \
                     unknown: {names}."
                ));
            }
            let replay = ReplayRequest {
                name: file.name,
                source: file.source,
                nodes: on.unwrap_or_default(),
                from,
                to,
            };
            let alerts: Vec<AlertView> = client.request(Request::Replay(replay.into())).await?;
            super::alerts::print(&alerts, false, format)?
        }
        PluginCommand::Add { file, dry_run } => {
            let file =
                if dry_run { ScriptFile::read_reaction(&file)? } else { ScriptFile::read(&file)? };
            file.note_unknown_metrics();
            if file.reaction.is_none() {
                note(
                    "It has no `fn fires`, so it is a finding, which is evaluated on each \
                     job's page.",
                );
            }
            change(match file.reaction {
                Some(Reaction { is_on_agents, .. }) => SettingsChange::Reaction(
                    file.name,
                    InstalledScript {
                        source: file.source.into(),
                        is_dry_run: dry_run,
                        runs_on_agents: is_on_agents,
                    },
                ),
                None => SettingsChange::Script(file.name, Some(file.source)),
            })
            .await?
        }
        PluginCommand::Remove { kind } => change(SettingsChange::Script(kind, None)).await?,
    }
    Ok(ExitCode::SUCCESS)
}
