//! The `stacks` command, which prints where a job's ranks are.

use std::io::{self, Write};

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_formats::export::printable;
use anthill_formats::export::stacks::labels;
use anthill_protocol::JobId;
use anthill_protocol::api::stacks::{Snapshot, StackGroup};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::stacks::SnapshotTrigger;
use anthill_protocol::rpc::request::Request;
use anyhow::Result;
use serde_json::{Value, json};

/// Builds a group's CSV row. The frames are joined with semicolons, because a function's name may
/// contain the spaces with which a CSV cell normally joins a list.
fn csv_row(group: &StackGroup) -> Value {
    let mut row = json!(group);
    row["frames"] = group.frames.join(";").into();
    row
}

fn print_groups(groups: &[StackGroup]) -> Result<()> {
    let mut out = io::stdout().lock();
    for (index, group) in groups.iter().enumerate() {
        if index > 0 {
            writeln!(out)?;
        }
        let members = printable(&labels::group_members(group));
        let nodes = hosts::abbreviate(&group.nodes);
        writeln!(out, "{members}, on {nodes}: {}", labels::group_state(group))?;
        let rows = group.locations.iter().map(|frame| {
            let source = Some(labels::frame_source(frame)).filter(|source| !source.is_empty());
            vec![format!("    {}", frame.name), or_dash(source)]
        });
        output::aligned(&mut out, rows)?;
    }
    Ok(())
}

pub(super) async fn stacks(client: &Client, id: JobId, format: Format) -> Result<()> {
    let snapshot: Box<Snapshot> = client.request(Request::Stacks(id)).await?;
    if snapshot.trigger != SnapshotTrigger::Request {
        let title = labels::snapshot_title(&snapshot);
        note(format_args!("Job {id} has ended. {title}, at {}:", local_time(snapshot.at)));
    }
    snapshot.notes.iter().for_each(note);
    match format {
        Format::Json => output::json(&snapshot.groups),
        Format::Csv => output::csv(
            "ranks command threads nodes activity waited_seconds frames",
            snapshot.groups.iter().map(csv_row),
        ),
        Format::Table => print_groups(&snapshot.groups),
    }
}
