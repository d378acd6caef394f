//! The `sensors` command.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note};
use anthill_protocol::telemetry::metric::MetricKind;
use anyhow::{Result, ensure};
use serde_json::json;

/// Reads this machine's sensors once and prints their values. The exit status is a failure if an
/// added sensor failed.
pub(super) fn sensors(client: &Client, root: Option<PathBuf>, format: Format) -> Result<ExitCode> {
    if let Some(root) = &root {
        ensure!(
            root.join("proc").is_dir() || root.join("sys").is_dir(),
            "{} holds neither proc nor sys",
            root.display()
        );
    }
    let reading = anthill_agent::read_sensors_once(root.as_deref(), vec![client.plugins_dir()]);
    let rows = reading.sample.values.iter().map(|(key, stored)| {
        let value = key.value(*stored);
        let is_total = key.kind == MetricKind::Counter;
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
    output::ignore_closed_stdout(output::rows(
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
