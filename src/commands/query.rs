//! `query`.

use std::io::{self, Write};

use anthill_protocol::profile::{self, Series};
use anthill_protocol::request::{self, Request};
use anthill_web::files;
use anyhow::Result;

use crate::cli::Query;
use crate::client::Client;
use crate::output::{self, Format, local_time, note, or_dash};

pub(super) async fn query(client: &Client, query: Query, format: Format) -> Result<()> {
    let Query { metric, node, job, from, to, interval } = query;
    let metrics: Vec<String> = metric.split(',').map(|name| name.trim().into()).collect();
    let has_several = metrics.len() > 1;
    let query = request::Query { metrics, node, job, from, to, interval_seconds: interval };
    let all: Vec<Series> = client.ask(Request::Query(query)).await?;
    if let Some(caveat) = profile::caveat(&all) {
        note(format_args!("Note that {caveat}."));
    }
    match format {
        // On one line, since indenting would give each point four.
        Format::Json => Ok(writeln!(io::stdout(), "{}", serde_json::to_string(&all)?)?),
        Format::Csv => Ok(io::stdout().write_all(&files::series_csv(&all)?)?),
        Format::Table => output::table(
            "TIME NODE VALUE LABELS",
            files::points(&all).map(|(time, series, labels, value)| {
                let labels =
                    if has_several { format!("{} {labels}", series.metric) } else { labels };
                vec![or_dash(time.map(local_time)), series.node.to_string(), or_dash(value), labels]
            }),
        ),
    }
}
