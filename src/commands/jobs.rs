//! `jobs`, `job`, `wait`, and what is done to jobs.

use std::process::ExitCode;

use anthill_protocol::JobId;
use anthill_protocol::job::JobState;
use anthill_protocol::request::{Action, Refusal, Request};
use anthill_protocol::search::JobFilter;
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::view::{FrameworkView, JobView};
use anyhow::{Result, bail};

use super::summary;
use crate::client::Client;
use crate::output::{self, Format, local_time, note, or_dash};

pub(super) const CSV_COLUMNS: &str = "id name user state exit_code reason nodes submitted_at started_at \
    ended_at elapsed_seconds requested.cpus_per_task requested.memory_bytes requested.time_seconds \
    usage.cpu_seconds usage.memory_peak_bytes usage.read_bytes usage.written_bytes url \
    partition account requested.nodes requested.tasks requested.gpus expected_start_at";

/// Whether a table can show both on one line.
pub(super) fn wait_alike(a: &JobView, b: &JobView) -> bool {
    a.id.number() == b.id.number()
        && [a.state, b.state] == [JobState::Pending; 2]
        && a.reason == b.reason
}

pub(super) fn ids(jobs: &[JobView]) -> String {
    match jobs {
        [first, .., last] => {
            format!("{}..{} ({})", first.id, last.id.index().unwrap_or(0), jobs.len())
        }
        _ => jobs[0].id.to_string(),
    }
}

fn line(jobs: &[JobView]) -> Vec<String> {
    let job = &jobs[0];
    let start = job.expected_start_at.map(|at| format!("; should start by {}", local_time(at)));
    vec![
        ids(jobs),
        format!("{:.40}", job.name),
        job.user.clone(),
        job.partition.clone(),
        job.state.to_string(),
        summary::nodes(job),
        job.cpus().to_string(),
        or_dash(job.elapsed_seconds.map(format_duration)),
        or_dash(job.usage.memory_peak_bytes.map(format_size)),
        job.reason
            .clone()
            .map(|reason| reason + start.as_deref().unwrap_or_default())
            .unwrap_or_default(),
    ]
}

fn print(jobs: &[JobView], format: Format, folds_arrays: bool) -> Result<()> {
    match format {
        Format::Json => output::json(&jobs),
        Format::Csv => output::csv(CSV_COLUMNS, jobs),
        Format::Table => output::table(
            "ID NAME USER PARTITION STATE NODES CPUS TIME MEMORY REASON",
            jobs.chunk_by(|a, b| folds_arrays && wait_alike(a, b)).map(line),
        ),
    }
}

pub(super) async fn list(client: &Client, filter: JobFilter, format: Format) -> Result<()> {
    let folds_arrays = filter.array.is_none();
    print(&client.jobs(filter).await?, format, folds_arrays)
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
        output::unless_closed(print(&jobs, format, false))?;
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
