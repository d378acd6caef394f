//! `query`.

use std::io::{self, Write};

use anthill_protocol::profile::{self, Series};
use anthill_protocol::request::{self, Request};
use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use crate::cli::Query;
use crate::client::Client;
use crate::output::{self, Format, local_time, note, or_dash};

pub(super) async fn query(client: &Client, query: Query, format: Format) -> Result<()> {
    let Query { metric, node, job, from, to, interval } = query;
    let query =
        request::Query { metrics: vec![metric], node, job, from, to, interval_seconds: interval };
    let all: Vec<Series> = client.ask(Request::Query(query)).await?;
    if let Some(caveat) = profile::caveat(&all) {
        note(format_args!("Note that {caveat}."));
    }
    let points = all.iter().flat_map(|series| {
        let labels: Vec<String> =
            series.labels.iter().map(|(name, value)| format!("{name}={value}")).collect();
        let point = move |&(second, value)| {
            (Timestamp::from_second(second).ok(), series, labels.join(","), value)
        };
        series.points.iter().map(point)
    });
    match format {
        // On one line, since indenting would give each point four.
        Format::Json => Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&all)?)?),
        Format::Csv => output::csv(
            "time metric node labels value",
            points.map(|(time, Series { metric, node, .. }, labels, value)| {
                json!({
                    "time": time, "metric": metric, "node": node, "labels": labels, "value": value,
                })
            }),
        ),
        Format::Table => output::table(
            "TIME NODE VALUE LABELS",
            points.map(|(time, series, labels, value)| {
                vec![or_dash(time.map(local_time)), series.node.to_string(), or_dash(value), labels]
            }),
        ),
    }
}
