//! Tables as files for other programs, in which users' text stays text.

mod icalendar;
mod parquet;
mod swf;

use std::io::{self, Write};

use anthill_protocol::profile::Series;
use anthill_protocol::request::Refusal;
use anthill_protocol::usage::{Grouping, Ranking, UsageQuery, UsageReport};
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::icalendar::{feed_of, icalendar};

const USAGE_COLUMNS: &str = "key period jobs jobs_started cpu_seconds_allocated cpu_seconds cpu_seconds_wasted \
    memory_byte_seconds_allocated memory_peak_bytes gpu_seconds_allocated energy_joules mean_wait_seconds \
    max_wait_seconds utilization";
const JOB_COLUMNS: &str = "name user account partition state submitted_at started_at elapsed_seconds cpus time_limit_seconds";

/// Spells out whatever could move the cursor, retitle the window or reverse the text.
pub fn printable(text: &str) -> String {
    let mut shown = String::new();
    for c in text.chars() {
        if c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
            shown.extend(c.escape_default());
        } else {
            shown.push(c);
        }
    }
    shown
}

/// `columns` has paths into each row's JSON, such as `usage.cpu_seconds`, separated by spaces.
pub fn csv(columns: &str, rows: impl IntoIterator<Item = impl Serialize>) -> io::Result<Vec<u8>> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(columns.split(' '))?;
    for row in rows {
        let row = serde_json::to_value(row)?;
        let field = |path: &str| path.split('.').fold(&row, |value, key| &value[key]);
        out.write_record(columns.split(' ').map(|path| cell(field(path))))?;
    }
    out.into_inner().map_err(csv::IntoInnerError::into_error)
}

fn cell(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        // A spreadsheet would run these as formulas.
        Value::String(text) if text.trim_start().starts_with(['=', '+', '-', '@']) => {
            format!("'{}", printable(text))
        }
        Value::String(text) => printable(text),
        Value::Array(items) => items.iter().map(cell).collect::<Vec<_>>().join(" "),
        other => other.to_string(),
    }
}

/// Each point with its series, and that one's labels as text.
pub fn points(
    all: &[Series],
) -> impl Iterator<Item = (Option<Timestamp>, &Series, String, Option<f64>)> {
    all.iter().flat_map(|series| {
        let labels: Vec<String> =
            series.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let point = move |(second, value)| {
            (Timestamp::from_second(second).ok(), series, labels.join(","), value)
        };
        series.points.iter().map(point)
    })
}

pub fn series_csv(all: &[Series]) -> io::Result<Vec<u8>> {
    let rows = points(all).map(|(time, Series { metric, node, .. }, labels, value)| {
        json!({"time": time, "metric": metric, "node": node, "labels": labels, "value": value})
    });
    csv("time metric node labels value", rows)
}

#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum UsageFormat {
    Json,
    Csv,
    Parquet,
    Swf,
}

/// A trace is of whole jobs, so it takes only a query's period and its filters.
pub fn for_trace(query: UsageQuery) -> UsageQuery {
    UsageQuery { by: Grouping::Job, every: None, sort: Ranking::Key, top: None, ..query }
}

/// All the rows, over as many answers as that takes.
pub async fn whole_usage<Asking>(
    mut query: UsageQuery,
    ask: impl Fn(UsageQuery) -> Asking,
) -> Result<UsageReport, Refusal>
where
    Asking: Future<Output = Result<UsageReport, Refusal>>,
{
    let mut report = ask(query.clone()).await?;
    while report.next.is_some() {
        query.resume_at = report.next;
        let more = ask(query.clone()).await?;
        report.rows.extend(more.rows);
        (report.next, report.totals) = (more.next, Vec::new());
    }
    Ok(report)
}

pub fn usage(report: &UsageReport, by: Grouping, format: UsageFormat) -> io::Result<Vec<u8>> {
    let columns =
        if by == Grouping::Job { &format!("{USAGE_COLUMNS} {JOB_COLUMNS}") } else { USAGE_COLUMNS };
    match format {
        UsageFormat::Csv => csv(columns, &report.rows),
        UsageFormat::Parquet => parquet::write(columns, &report.rows).map_err(io::Error::other),
        UsageFormat::Swf => swf::write(report),
        UsageFormat::Json => {
            let mut text = serde_json::to_vec_pretty(&report.rows)?;
            writeln!(text).map(|()| text)
        }
    }
}
