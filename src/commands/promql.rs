//! `query --promql`, which evaluates a PromQL query.

use std::io::{self, Write};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_formats::prometheus::api::{self, selector_text, value_text};
use anthill_protocol::api::promql::{PromqlData, PromqlOutcome, PromqlQuestion};
use anthill_protocol::rpc::request::Request;
use anyhow::{Result, ensure};
use jiff::Timestamp;
use serde_json::json;

use crate::cli::Query;

const DEFAULT_SPAN_SECONDS: i64 = 600;
/// Without `--interval`, a range has at most this many steps.
const DEFAULT_STEPS: u64 = 600;

/// A range query if a start or an interval is given, and otherwise an instant one.
fn question(query: String, Query { from, to, interval, .. }: Query) -> Result<PromqlQuestion> {
    if from.is_none() && interval.is_none() {
        return Ok(PromqlQuestion::Instant { query, time_ms: to.map(Timestamp::as_millisecond) });
    }
    let end = to.unwrap_or_else(Timestamp::now).as_second();
    let start = from.map_or(end - DEFAULT_SPAN_SECONDS, Timestamp::as_second);
    ensure!(start < end, "the range must end after it starts");
    let step = interval.unwrap_or(end.abs_diff(start).div_ceil(DEFAULT_STEPS));
    // The end is exclusive in every command, and inclusive in PromQL.
    let times_ms = start * 1000..=end * 1000 - 1;
    Ok(PromqlQuestion::Range { query, times_ms, step_ms: (step as i64).saturating_mul(1000) })
}

/// Each point's time, value and series.
fn rows(data: &PromqlData) -> Vec<(Option<Timestamp>, String, String)> {
    let at = |time_ms| Timestamp::from_millisecond(time_ms).ok();
    match data {
        PromqlData::Scalar(time_ms, value) => {
            vec![(at(*time_ms), value_text(*value), String::new())]
        }
        PromqlData::String(time_ms, text) => vec![(at(*time_ms), text.clone(), String::new())],
        PromqlData::Vector(all) | PromqlData::Matrix(all) => {
            let rows = all.iter().flat_map(|series| {
                let name = selector_text(&series.labels);
                let points = series.points.iter();
                points.map(move |&(time_ms, value)| (at(time_ms), value_text(value), name.clone()))
            });
            rows.collect()
        }
        PromqlData::LabelSets(_) | PromqlData::Names(_) | PromqlData::Metadata(_) => Vec::new(),
    }
}

pub(super) async fn query(
    client: &Client,
    text: String,
    query: Query,
    format: Format,
) -> Result<()> {
    let request = Request::Promql(question(text, query)?.into());
    let answer = client.request::<PromqlOutcome>(request).await??;
    for caveat in answer.warnings.iter().chain(&answer.infos) {
        note(format_args!("Note: {caveat}."));
    }
    match format {
        Format::Json => {
            let mut text = api::success(&answer)?;
            text.push(b'\n');
            Ok(io::stdout().write_all(&text)?)
        }
        Format::Csv => {
            let rows = rows(&answer.data).into_iter().map(|(time, text, series)| {
                // A number must not be written as text, which is escaped if it begins with a sign.
                let number = text.parse::<f64>().ok().filter(|number| number.is_finite());
                let value = number.map_or(json!(text), |number| json!(number));
                json!({"time": time, "series": series, "value": value})
            });
            output::csv("time series value", rows)
        }
        Format::Table => {
            let rows = rows(&answer.data).into_iter();
            output::table(
                "TIME VALUE SERIES",
                rows.map(|(time, value, series)| {
                    vec![or_dash(time.map(local_time)), value, series]
                }),
            )
        }
    }
}
