//! `jobs`, `job`, `wait`, and what is done to jobs.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anthill_protocol::job::JobState;
use anthill_protocol::request::{Action, Refusal, Request};
use anthill_protocol::search::JobFilter;
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::view::{FrameworkView, JobView};
use anthill_protocol::{JobId, Name, hosts};
use anyhow::{Result, bail};

use super::summary;
use crate::client::Client;
use crate::output::{self, Format, local_time, note, or_dash};

pub(super) const CSV_COLUMNS: &str = "id name user state exit_code reason nodes submitted_at started_at \
    ended_at elapsed_seconds requested.cpus_per_task requested.memory_bytes requested.time_seconds \
    usage.cpu_seconds usage.memory_peak_bytes usage.read_bytes usage.written_bytes url \
    partition account requested.nodes requested.tasks requested.gpus expected_start_at";

/// Which of an array's tasks share a line of a table.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Folding {
    None,
    /// Those that wait for the same reason.
    Waiting,
    /// Also those that ended in the same state.
    WaitingAndFinished,
}

fn share_a_line(a: &JobView, b: &JobView, folding: Folding) -> bool {
    let is_alike = match a.state {
        JobState::Pending => folding != Folding::None && a.reason == b.reason,
        state => folding == Folding::WaitingAndFinished && state.is_finished(),
    };
    is_alike && a.state == b.state
}

/// The jobs of each line. An array's tasks are next to each other in `jobs`.
fn fold(jobs: &[JobView], folding: Folding) -> Vec<Vec<&JobView>> {
    let mut lines: Vec<Vec<&JobView>> = Vec::new();
    for tasks in jobs.chunk_by(|a, b| a.id.number() == b.id.number()) {
        // Only a line whose task could share it is searched, since each running task has its own.
        let mut open_lines: Vec<usize> = Vec::new();
        for task in tasks {
            let fits = |&&line: &&usize| share_a_line(lines[line][0], task, folding);
            if let Some(&line) = open_lines.iter().rev().find(fits) {
                lines[line].push(task);
                continue;
            }
            if share_a_line(task, task, folding) {
                open_lines.push(lines.len());
            }
            lines.push(vec![task]);
        }
    }
    lines
}

/// `12`, or `12_1..40 (38)` for 38 tasks from the first to the last.
pub(super) fn ids(first: JobId, last: JobId, count: usize) -> String {
    if count == 1 {
        return first.to_string();
    }
    format!("{first}..{} ({count})", last.index().unwrap_or(0))
}

/// A line of several tasks has all their nodes, and the longest time and the highest peak of any.
fn line(jobs: Vec<&JobView>) -> Vec<String> {
    let job = jobs[0];
    let start = job.expected_start_at.map(|at| format!("; should start by {}", local_time(at)));
    let common_reason =
        job.reason.clone().filter(|_| jobs.iter().all(|it| it.reason == job.reason));
    let nodes: BTreeSet<&Name> = jobs.iter().flat_map(|job| &job.nodes).collect();
    let elapsed = jobs.iter().filter_map(|job| job.elapsed_seconds).reduce(f64::max);
    let peak = jobs.iter().filter_map(|job| job.usage.memory_peak_bytes).max();
    vec![
        ids(job.id, jobs[jobs.len() - 1].id, jobs.len()),
        format!("{:.40}", job.name),
        job.user.clone(),
        job.partition.clone(),
        job.state.to_string(),
        if jobs.len() == 1 || nodes.is_empty() { summary::nodes(job) } else { hosts::fold(nodes) },
        job.cpus().to_string(),
        or_dash(elapsed.map(format_duration)),
        or_dash(peak.map(format_size)),
        common_reason
            .map(|reason| reason + start.as_deref().unwrap_or_default())
            .unwrap_or_default(),
    ]
}

fn print(jobs: &[JobView], format: Format, folding: Folding) -> Result<()> {
    match format {
        Format::Json => output::json(&jobs),
        Format::Csv => output::csv(CSV_COLUMNS, jobs),
        Format::Table => output::table(
            "ID NAME USER PARTITION STATE NODES CPUS TIME MEMORY REASON",
            fold(jobs, folding).into_iter().map(line),
        ),
    }
}

pub(super) async fn list(client: &Client, filter: JobFilter, format: Format) -> Result<()> {
    let folding = match (filter.array, filter.state) {
        (Some(_), _) => Folding::None,
        // Whoever asks for the failed jobs wants to know which tasks those are.
        (None, Some(_)) => Folding::Waiting,
        (None, None) => Folding::WaitingAndFinished,
    };
    print(&client.jobs(JobFilter { is_live: true, ..filter }).await?, format, folding)
}

pub(super) async fn show(client: &Client, id: JobId, format: Format) -> Result<()> {
    let job: Box<JobView> = client.ask(Request::Job(id)).await?;
    match format {
        Format::Json => output::json(&job),
        Format::Csv => output::csv(CSV_COLUMNS, [job]),
        Format::Table => summary::in_full(&job),
    }
}

pub(super) async fn wait(client: &Client, ids: Vec<JobId>, format: Format) -> Result<ExitCode> {
    // A wrong id, or a cluster that is down, is reported now and not after a long wait.
    for &id in &ids {
        client.ask::<Box<JobView>>(Request::Record(id)).await?;
    }
    let mut jobs = Vec::new();
    for id in ids {
        let job = client.wait(id, |_| {}).await?;
        if job.state != JobState::Completed {
            note(format_args!("Job {id} {}", summary::news(&job)));
        }
        jobs.push(*job);
    }
    if format != Format::Table {
        output::unless_closed(print(&jobs, format, Folding::None))?;
    }
    let all_completed = jobs.iter().all(|job| job.state == JobState::Completed);
    Ok(if all_completed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub(super) async fn act(client: &Client, action: Action, ids: Vec<JobId>) -> Result<()> {
    let jobs: Vec<JobView> = match client.ask(Request::act(action, ids)).await {
        Err(unknown @ Refusal::NoSuchJob(_)) if action == Action::Cancel => {
            bail!("{unknown}, so nothing was cancelled")
        }
        answer => answer?,
    };
    for JobView { id, state, array, .. } in jobs {
        let is_left = match action {
            Action::Cancel => false,
            Action::Hold | Action::Release => state != JobState::Pending && array.is_none(),
            Action::Requeue | Action::Signal(_) => state == JobState::Pending,
        };
        if state.is_finished() {
            note(format_args!("Job {id} had already ended as {state}."));
        } else if is_left {
            note(format_args!("Job {id} is {state}, so it is left as it is."));
        } else if state == JobState::Unreachable {
            let what = if action == Action::Cancel { "be stopped" } else { "get that" };
            note(format_args!("Job {id} will {what} when its node reports again."));
        }
    }
    Ok(())
}

pub(super) async fn frameworks(client: &Client, format: Format) -> Result<()> {
    let all: Vec<FrameworkView> = client.ask(Request::Frameworks).await?;
    let rows = all.into_iter().map(|one| {
        let (data, jobs) = (serde_json::json!(one), one.tasks.values());
        let jobs = if jobs.len() > 8 { format!("{} jobs", jobs.len()) } else { output::list(jobs) };
        (data, vec![one.id, one.name, one.user, one.account, local_time(one.registered_at), jobs])
    });
    output::rows(
        format,
        "id name user account registered_at tasks",
        "ID NAME USER ACCOUNT REGISTERED JOBS",
        rows,
    )
}
