//! `top`: the nodes and the queue, drawn again each second.

use std::cmp::Reverse;
use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anthill_protocol::job::JobState;
use anthill_protocol::request::Request;
use anthill_protocol::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::view::{JobView, MachineState, NodeView};
use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::step::RawTerminal;
use super::{jobs, summary};
use crate::client::Client;
use crate::daemon::stop_signal;
use crate::output::{self, Format, local_time, or_dash};

const BAR_CELLS: usize = 20;
/// To the alternate screen without a cursor or wrapping, and back.
const ENTER: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

type View = (Vec<NodeView>, Vec<JobView>);

/// The nodes that need attention or are busiest first, and running jobs before waiting ones.
async fn look(client: &Client) -> Result<View> {
    let (mut nodes, mut jobs): View = (client.ask(Request::Nodes).await?, Vec::new());
    nodes.sort_by_key(|node| {
        (!node.avoided, Reverse(node.cpu_used_cores.unwrap_or(0.0).round() as u32))
    });
    for state in [JobState::Running, JobState::Suspended, JobState::Pending] {
        let filter = JobFilter { state: Some(state), is_live: true, ..JobFilter::default() };
        jobs.extend(client.ask::<Vec<JobView>>(Request::Jobs(filter)).await?.into_iter().rev());
    }
    Ok((nodes, jobs))
}

fn node_line(node: &NodeView) -> Vec<String> {
    let share = node.cpu_used_cores.unwrap_or(0.0) / f64::from(node.cpus.max(1));
    let bar = "|".repeat(((share * BAR_CELLS as f64).round() as usize).min(BAR_CELLS));
    vec![
        node.name.to_string(),
        node.state.to_string(),
        format!(
            "[{bar:BAR_CELLS$}] {}",
            or_dash(node.cpu_used_cores.map(|cores| format!("{cores:.1}")))
        ),
        format!("{}/{}", node.cpus_allocated, node.cpus),
        or_dash(node.memory_available_bytes.map(format_size)),
        node.reason.clone().unwrap_or_default(),
    ]
}

fn job_line(alike: &[JobView]) -> Vec<String> {
    let job = &alike[0];
    vec![
        jobs::ids(alike),
        format!("{:.24}", job.name),
        job.user.clone(),
        job.state.to_string(),
        format!("{}/{}", or_dash(job.cpu_cores().map(|cores| format!("{cores:.1}"))), job.cpus()),
        or_dash(job.usage.memory_peak_bytes.map(format_size)),
        or_dash(job.elapsed_seconds.map(format_duration)),
        job.reason.clone().unwrap_or_else(|| summary::nodes(job)),
    ]
}

/// Within so many lines, of which the nodes get up to half.
fn screen((nodes, jobs): &View, lines: usize) -> Result<String> {
    let count = |is_waiting| {
        let count =
            jobs.iter().filter(|job| (job.state == JobState::Pending) == is_waiting).count();
        format!("{count}{}", if count >= MAX_JOBS_PER_PAGE { "+" } else { "" })
    };
    let up = nodes.iter().filter(|node| node.state == MachineState::Up).count();
    let (all, now) = (format_count(nodes.len() as u64, "node"), local_time(Timestamp::now()));
    let mut text =
        format!("{now}  {up} of {all} up, {} running, {} waiting\n\n", count(false), count(true))
            .into_bytes();
    let rows: Vec<&[JobView]> = jobs.chunk_by(jobs::wait_alike).collect();
    let room = lines.saturating_sub(6);
    let for_nodes = nodes.len().min((room / 2).max(room.saturating_sub(rows.len())));
    let header = |names: &str| [names.split(' ').map(Into::into).collect()].into_iter();
    output::aligned(
        &mut text,
        header("NODE STATE BUSY HELD AVAILABLE").chain(nodes.iter().take(for_nodes).map(node_line)),
    )?;
    text.push(b'\n');
    output::aligned(
        &mut text,
        header("ID NAME USER STATE CPUS MEMORY TIME WHERE")
            .chain(rows.into_iter().take(room - for_nodes).map(job_line)),
    )?;
    Ok(String::from_utf8(text)?)
}

async fn follow(client: &Client) -> Result<()> {
    loop {
        let lines = anthill_agent::window_size().map_or(0, |size| size.rows.into());
        let text = match look(client).await {
            Ok(view) => screen(&view, if lines > 0 { lines } else { 24 })?,
            Err(error) => format!("{error:#}\n"),
        };
        write!(io::stdout(), "\x1b[H{}\x1b[J", text.replace('\n', "\x1b[K\r\n"))?;
        io::stdout().flush()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Without a terminal, it prints once.
pub(super) async fn top(client: &Client, format: Format) -> Result<()> {
    let view = look(client).await?;
    match format {
        Format::Json => return output::json(&json!({"nodes": view.0, "jobs": view.1})),
        Format::Csv => return output::csv(jobs::CSV_COLUMNS, view.1),
        Format::Table if io::stdin().is_terminal() && io::stdout().is_terminal() => {}
        Format::Table => return Ok(write!(io::stdout(), "{}", screen(&view, usize::MAX)?)?),
    }
    let (stop, _raw) = (stop_signal()?, RawTerminal::enter()?);
    // In a raw terminal, Ctrl-C and Ctrl-D are keys like q.
    let quit = tokio::task::spawn_blocking(|| {
        io::stdin().lock().bytes().flatten().find(|key| b"qQ\x03\x04".contains(key))
    });
    write!(io::stdout(), "{ENTER}")?;
    let ended = tokio::select! {
        failure = follow(client) => failure,
        _ = quit => Ok(()),
        () = stop => Ok(()),
    };
    write!(io::stdout(), "{LEAVE}").and_then(|()| io::stdout().flush())?;
    ended
}
