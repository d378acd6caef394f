//! The `hotspots` command, which lists the cluster's busiest functions and libraries.

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, note, or_dash};
use anthill_protocol::api::usage::{Hotspot, Hotspots, UsageQuery};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_hours, format_name};
use anyhow::Result;
use serde_json::json;

use super::usage::scope_query;
use crate::cli::history::HotspotOptions;

fn line(kind: &str, row: &Hotspot) -> Vec<String> {
    vec![
        kind.into(),
        format_hours(row.cpu_seconds),
        format!("{:.1}%", 100.0 * row.fraction),
        row.jobs.to_string(),
        format_name(&row.name, 60),
        row.module.clone().unwrap_or_default(),
    ]
}

pub(super) async fn hotspots(
    client: &Client,
    options: HotspotOptions,
    format: Format,
) -> Result<()> {
    let query = UsageQuery { top: options.top, ..scope_query(options.scope)? };
    let hotspots: Hotspots = client.request(Request::Hotspots(query)).await?;
    if format == Format::Json {
        return output::json(&hotspots);
    }
    let lists = [("function", &hotspots.functions), ("library", &hotspots.libraries)];
    let rows = lists.into_iter().flat_map(|(kind, rows)| rows.iter().map(move |row| (kind, row)));
    let rows = rows.map(|(kind, row)| {
        let mut data = json!(row);
        data["kind"] = kind.into();
        (data, line(kind, row))
    });
    let columns = "kind name module cpu_seconds fraction jobs";
    output::rows(format, columns, "KIND CORE-HOURS SHARE JOBS NAME MODULE", rows)?;
    match hotspots.cpu_seconds_profiled {
        Some(profiled) => note(format_args!(
            "Finished jobs with call stacks account for {} of the {} core-hours used.",
            format_hours(profiled),
            or_dash(hotspots.cpu_seconds.map(format_hours))
        )),
        None => note("No finished job of this period has call stacks."),
    }
    Ok(())
}
