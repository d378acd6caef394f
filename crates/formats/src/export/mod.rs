//! Writes tables as files for other programs. Users' text is escaped, so that it cannot act as
//! terminal codes or spreadsheet formulas.

pub mod icalendar;
mod parquet;
pub mod stacks;
mod swf;

use std::io::{self, Write};

use anthill_protocol::api::profile::Series;
use anthill_protocol::api::usage::{Grouping, Groupings, UsageOrder, UsageQuery, UsageReport};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use icalendar::{feed_url, icalendar};

const USAGE_COLUMNS: &str = "key period jobs jobs_started cpu_seconds_allocated cpu_seconds cpu_seconds_wasted \
    memory_byte_seconds_allocated memory_peak_bytes gpu_seconds_allocated energy_joules mean_wait_seconds \
    max_wait_seconds utilization";
/// These come last, so that the columns of the first release keep their places.
const LATER_USAGE_COLUMNS: &str = "efficiency cpu_seconds_deadlocked";
const JOB_COLUMNS: &str = "name user account partition state submitted_at started_at elapsed_seconds cpus time_limit_seconds";

/// Escapes any character that could move the cursor, retitle the window or reverse the text.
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

/// Writes CSV. `columns` holds paths into each row's JSON, such as `usage.cpu_seconds`, separated
/// by spaces.
pub fn csv(columns: &str, rows: impl IntoIterator<Item = impl Serialize>) -> io::Result<Vec<u8>> {
    let mut out = csv::Writer::from_writer(Vec::new());
    out.write_record(columns.split(' '))?;
    for row in rows {
        let row = serde_json::to_value(row)?;
        out.write_record(columns.split(' ').map(|path| cell(field(&row, path))))?;
    }
    out.into_inner().map_err(csv::IntoInnerError::into_error)
}

fn field<'a>(row: &'a Value, path: &str) -> &'a Value {
    path.split('.').fold(row, |value, key| &value[key])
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

/// Iterates over every point, with its time, its series, the series' labels as text, and its value.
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

/// Adapts a query for an SWF trace. A trace lists whole jobs, so only the period and the filters
/// are kept.
pub fn for_trace(query: UsageQuery) -> UsageQuery {
    UsageQuery {
        by: Grouping::Job,
        then_by: None,
        every: None,
        sort: UsageOrder::Key,
        top: None,
        ..query
    }
}

/// Fetches all the rows of a usage report, in as many requests as that takes.
pub async fn fetch_all_usage<Fetch>(
    mut query: UsageQuery,
    fetch: impl Fn(UsageQuery) -> Fetch,
) -> Result<UsageReport, ApiError>
where
    Fetch: Future<Output = Result<UsageReport, ApiError>>,
{
    let mut report = fetch(query.clone()).await?;
    while report.next.is_some() {
        query.resume_at = report.next;
        let more = fetch(query.clone()).await?;
        report.rows.extend(more.rows);
        report.next = more.next;
        report.totals = Vec::new();
    }
    Ok(report)
}

pub fn usage(report: &UsageReport, by: Groupings, format: UsageFormat) -> io::Result<Vec<u8>> {
    let mut columns = vec![USAGE_COLUMNS.to_owned()];
    columns.extend(by.contains(Grouping::Job).then(|| JOB_COLUMNS.into()));
    columns.push(LATER_USAGE_COLUMNS.into());
    if by.1.is_some() {
        columns.extend(by.iter().map(|grouping| format!("keys.{grouping}")));
    }
    let columns = &columns.join(" ");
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
