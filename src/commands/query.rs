//! The `query` command, which prints metric series.

use std::io::{self, Write};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_formats::export;
use anthill_protocol::api::profile::{self, Series};
use anthill_protocol::rpc::request::{self, Request};
use anyhow::Result;

use crate::cli::Query;

pub(super) async fn query(client: &Client, mut query: Query, format: Format) -> Result<()> {
    if let Some(text) = query.promql.take() {
        return super::promql::query(client, text, query, format).await;
    }
    let Query { metric, node, job, from, to, interval, .. } = query;
    let metric = metric.unwrap_or_default();
    let metrics: Vec<String> = metric.split(',').map(|name| name.trim().into()).collect();
    let has_several = metrics.len() > 1;
    let query = request::Query { metrics, node, job, from, to, interval_seconds: interval };
    let all: Vec<Series> = client.request(Request::Query(query)).await?;
    if let Some(caveat) = profile::incomplete_warning(&all) {
        note(format_args!("Note that {caveat}."));
    }
    match format {
        // Print compact JSON, since pretty-printing would take four lines for each point.
        Format::Json => Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&all)?)?),
        Format::Csv => Ok(io::stdout().write_all(&export::series_csv(&all)?)?),
        Format::Table => output::table(
            "TIME NODE VALUE LABELS",
            export::points(&all).map(|(time, series, labels, value)| {
                let labels =
                    if has_several { format!("{} {labels}", series.metric) } else { labels };
                vec![or_dash(time.map(local_time)), series.node.to_string(), or_dash(value), labels]
            }),
        ),
    }
}
