//! The `top` command, which redraws the nodes and the queue every second.

use std::cmp::Reverse;
use std::io::{self, IsTerminal, Read, Write};
use std::time::Duration;

use anthill_client::client::Client;
use anthill_client::job::step::RawTerminal;
use anthill_client::job::summary;
use anthill_client::terminal::output::{self, Format, local_time, or_dash};
use anthill_protocol::api::listing::{QueueQuery, QueueView};
use anthill_protocol::api::search::{JobFilter, MAX_JOBS_PER_PAGE};
use anthill_protocol::api::view::{JobView, MachineState, NodeView};
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units::{format_count, format_duration, format_name, format_size};
use anyhow::Result;
use jiff::Timestamp;
use serde_json::json;

use super::jobs;
use crate::runtime::stop_signal;

const BAR_CELLS: usize = 20;
/// Switches to the alternate screen, hides the cursor and turns off wrapping. `LEAVE_SCREEN` undoes
/// this.
const ENTER_SCREEN: &str = "\x1b[?1049h\x1b[?25l\x1b[?7l";
const LEAVE_SCREEN: &str = "\x1b[?7h\x1b[?25h\x1b[?1049l";

type View = (Vec<NodeView>, QueueView);

/// Fetches the nodes, with those that need attention or are busiest first.
async fn nodes(client: &Client) -> Result<Vec<NodeView>> {
    let mut nodes: Vec<NodeView> = client.request(Request::Nodes).await?;
    nodes.sort_by_key(|node| {
        (!node.avoided, Reverse(node.cpu_used_cores.unwrap_or(0.0).round() as u32))
    });
    Ok(nodes)
}

/// Fetches the nodes and the queue, with up to `limit` rows each of running and waiting jobs.
async fn fetch_view(client: &Client, limit: usize) -> Result<View> {
    let query = QueueQuery { limit, ..QueueQuery::default() };
    Ok((nodes(client).await?, client.request(Request::Queue(query)).await?))
}

/// Fetches all unfinished jobs, with running ones before waiting ones.
async fn every_job(client: &Client) -> Result<Vec<JobView>> {
    let filter = JobFilter { is_live: true, includes_others: true, ..JobFilter::default() };
    let mut jobs = client.jobs(filter).await?;
    jobs.sort_by_key(|job| job.state == JobState::Pending);
    Ok(jobs)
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

fn job_line(ids: String, job: &JobView) -> Vec<String> {
    let limit = (!job.requested.is_unconfined).then(|| format!("/{}", job.cpus()));
    vec![
        ids,
        format_name(&job.name, 24),
        job.user.clone(),
        job.state.to_string(),
        or_dash(job.cpu_cores().map(|cores| format!("{cores:.1}")))
            + limit.unwrap_or_default().as_str(),
        or_dash(job.usage.memory_peak_bytes.map(format_size)),
        or_dash(job.elapsed_seconds.map(format_duration)),
        job.reason.as_deref().map_or_else(|| summary::nodes(job), output::with_local_times),
    ]
}

/// Renders a table in at most `max_rows` rows. If that is fewer than `total`, the last row says how
/// many are hidden.
fn section(
    header: &str,
    rows: impl Iterator<Item = Vec<String>>,
    max_rows: usize,
    total: usize,
    command: &str,
) -> Result<String> {
    let max_rows = if total > max_rows { max_rows.saturating_sub(1) } else { max_rows };
    let rows: Vec<Vec<String>> = rows.take(max_rows).collect();
    let hidden = total - rows.len();
    let mut text = Vec::new();
    output::aligned(
        &mut text,
        [header.split(' ').map(Into::into).collect()].into_iter().chain(rows),
    )?;
    if hidden > 0 {
        writeln!(text, "and {hidden} more; see `anthill {command}`")?;
    }
    Ok(String::from_utf8(text)?)
}

/// Renders the screen in at most `lines` lines. The nodes get up to half, or more if the jobs leave
/// room.
fn screen((nodes, queue): &View, lines: usize) -> Result<String> {
    let up = nodes.iter().filter(|node| node.state == MachineState::Up).count();
    let totals = format!(
        "{}  {up} of {} up, {} running, {} waiting",
        local_time(Timestamp::now()),
        format_count(nodes.len() as u64, "node"),
        queue.total_running_jobs,
        queue.total_waiting_jobs
    );
    let job_rows = queue.total_running_jobs + queue.total_waiting_rows;
    let room = lines.saturating_sub(6);
    let for_nodes = nodes.len().min((room / 2).max(room.saturating_sub(job_rows)));
    let header = "NODE STATE BUSY HELD AVAILABLE";
    let nodes = section(header, nodes.iter().map(node_line), for_nodes, nodes.len(), "nodes")?;
    let running = queue.running.iter().map(|job| job_line(job.id.to_string(), job));
    let waiting = queue
        .waiting
        .iter()
        .map(|row| job_line(jobs::ids(row.first.id, row.last, row.count), &row.first));
    let header = "ID NAME USER STATE CPUS MEMORY TIME WHERE";
    let jobs = section(header, running.chain(waiting), room - for_nodes, job_rows, "jobs")?;
    Ok(format!("{totals}\n\n{nodes}\n{jobs}"))
}

async fn refresh_loop(client: &Client) -> Result<()> {
    loop {
        let lines =
            anthill_executor::os::terminal::window_size().map_or(0, |size| size.rows.into());
        let lines = if lines > 0 { lines } else { 24 };
        let text = match fetch_view(client, lines).await {
            Ok(view) => screen(&view, lines)?,
            Err(error) => format!("{error:#}\n"),
        };
        write!(io::stdout(), "\x1b[H{}\x1b[J", text.replace('\n', "\x1b[K\r\n"))?;
        io::stdout().flush()?;
        tokio::time::sleep(Duration::from_secs(1)).await;
    }
}

/// Runs `top`. Without a terminal, it prints once and returns.
pub(super) async fn top(client: &Client, format: Format) -> Result<()> {
    match format {
        Format::Json => {
            let (nodes, jobs) = tokio::try_join!(nodes(client), every_job(client))?;
            return output::json(&json!({"nodes": nodes, "jobs": jobs}));
        }
        Format::Csv => return output::csv(jobs::CSV_COLUMNS, every_job(client).await?),
        Format::Table => {}
    }
    let view = fetch_view(client, MAX_JOBS_PER_PAGE).await?;
    if !(io::stdin().is_terminal() && io::stdout().is_terminal()) {
        return Ok(write!(io::stdout(), "{}", screen(&view, usize::MAX)?)?);
    }
    let stop = stop_signal()?;
    let _raw = RawTerminal::enter()?;
    // In raw mode, Ctrl-C and Ctrl-D arrive as ordinary keys, and quit like `q`.
    let quit = tokio::task::spawn_blocking(|| {
        io::stdin().lock().bytes().flatten().find(|key| b"qQ\x03\x04".contains(key))
    });
    write!(io::stdout(), "{ENTER_SCREEN}")?;
    let ended = tokio::select! {
        failure = refresh_loop(client) => failure,
        _ = quit => Ok(()),
        () = stop => Ok(()),
    };
    write!(io::stdout(), "{LEAVE_SCREEN}").and_then(|()| io::stdout().flush())?;
    ended
}
