//! `plugin`: the scripts behind the findings.

use std::io::Write;
use std::path::Path;

use anthill_collector::Findings;
use anthill_protocol::profile::{Finding, Script};
use anthill_protocol::request::{Administration, Request};
use anthill_protocol::settings::Change;
use anyhow::{Context, Result};
use serde_json::json;

use super::admin::order;
use crate::cli::history::PluginCommand;
use crate::client::Client;
use crate::output::{self, Format, note};

/// With its kind, which is its file's name.
fn read(path: &Path) -> Result<(String, String)> {
    let source =
        std::fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let kind = path.file_stem().unwrap_or_default().to_string_lossy().to_ascii_lowercase();
    Findings::only(&kind, &source)?;
    Ok((kind, source))
}

pub(super) async fn run(client: &Client, command: PluginCommand, format: Format) -> Result<()> {
    let scripts = || client.ask::<Vec<Script>>(Request::Scripts);
    let change = match command {
        PluginCommand::List => {
            let rows = scripts().await?.into_iter().map(|Script { kind, shipped, .. }| {
                (
                    json!({"kind": kind, "shipped": shipped}),
                    vec![kind, if shipped { "shipped" } else { "the site" }.into()],
                )
            });
            return output::rows(format, "kind shipped", "KIND FROM", rows);
        }
        PluginCommand::Show { kind } => {
            let script = scripts().await?.into_iter().find(|script| script.kind == kind);
            let script = script
                .with_context(|| format!("there is no script {kind}; see `anthill plugin list`"))?;
            return Ok(std::io::stdout().write_all(script.source.as_bytes())?);
        }
        PluginCommand::Check { file, job } => {
            let (kind, source) = read(&file)?;
            let Some(job) = job else {
                note("It compiles. With --job, this also runs it.");
                return Ok(());
            };
            let found: Vec<Finding> = client.ask(Request::TryScript { kind, source, job }).await?;
            let rows = found
                .into_iter()
                .map(|one| (json!(one), vec![one.severity.to_string(), one.message, one.advice]));
            return output::rows(
                format,
                "kind severity message advice",
                "SEVERITY MESSAGE ADVICE",
                rows,
            );
        }
        PluginCommand::Add { file } => {
            read(&file).map(|(kind, source)| Change::Script(kind, Some(source)))?
        }
        PluginCommand::Remove { kind } => Change::Script(kind, None),
    };
    order(client, Administration::Change(change)).await.map(drop)
}
