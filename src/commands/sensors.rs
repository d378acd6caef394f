//! `sensors`.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anthill_protocol::metric::Kind;
use anyhow::{Result, ensure};
use serde_json::json;

use crate::client::Client;
use crate::output::{self, Format, note};

/// Fails if an added sensor does.
pub(super) fn sensors(client: &Client, root: Option<PathBuf>, format: Format) -> Result<ExitCode> {
    for root in root.iter() {
        ensure!(
            root.join("proc").is_dir() || root.join("sys").is_dir(),
            "{} holds neither proc nor sys",
            root.display()
        );
    }
    let reading = anthill_agent::read_once(root.as_deref(), vec![client.plugins_dir()]);
    let rows = reading.sample.values.iter().map(|(key, stored)| {
        let (value, is_total) = (key.value(*stored), key.kind == Kind::Counter);
        let labels: BTreeMap<_, _> = key.labels.iter().cloned().collect();
        let shown: Vec<String> =
            labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let cells = vec![
            key.metric.to_string(),
            format!("{value}{}", if is_total { " in all" } else { "" }),
            shown.join(", "),
        ];
        (json!({"metric": key.metric, "labels": labels, "value": value, "total": is_total}), cells)
    });
    output::unless_closed(output::rows(
        format,
        "metric labels value total",
        "METRIC VALUE LABELS",
        rows,
    ))?;
    for why in reading.limitations.iter().chain(&reading.problems) {
        note(format_args!("anthill: {why}"));
    }
    Ok(if reading.problems.is_empty() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
