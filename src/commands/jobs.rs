//! `jobs`, `job`, `wait`, `cancel`, `hold` and `release`.

use std::process::ExitCode;

use anthill_protocol::JobId;
use anthill_protocol::job::JobState;
use anthill_protocol::request::{JobFilter, Refusal, Request};
use anthill_protocol::units::{format_duration, format_size};
use anthill_protocol::view::JobView;
use anyhow::{Result, bail};

use super::summary;
use crate::client::Client;
use crate::output::{self, Format, note, or_dash};

const CSV_COLUMNS: &str = "id name user state exit_code reason nodes submitted_at started_at \
    ended_at elapsed_seconds requested.cpus_per_task requested.memory_bytes requested.time_seconds \
    usage.cpu_seconds usage.memory_peak_bytes usage.read_bytes usage.written_bytes url";

fn print(jobs: &[JobView], format: Format) -> Result<()> {
    match format {
        Format::Json => output::json(&jobs),
        Format::Csv => output::csv(CSV_COLUMNS, jobs),
        Format::Table => output::table(
            "ID NAME USER STATE NODE CPUS TIME MEMORY REASON",
            jobs.iter().map(|job| {
                vec![
                    job.id.to_string(),
                    format!("{:.40}", job.name),
                    job.user.clone(),
                    job.state.to_string(),
                    output::list(&job.nodes),
                    job.requested.cpus_per_task.to_string(),
                    or_dash(job.elapsed_seconds.map(format_duration)),
                    or_dash(job.usage.memory_peak_bytes.map(format_size)),
                    job.reason.clone().unwrap_or_default(),
                ]
            }),
        ),
    }
}

pub(super) async fn list(client: &Client, filter: JobFilter, format: Format) -> Result<()> {
    print(&client.jobs(filter).await?, format)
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
        output::unless_closed(print(&jobs, format))?;
    }
    let all_completed = jobs.iter().all(|job| job.state == JobState::Completed);
    Ok(if all_completed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub(super) async fn cancel(client: &Client, ids: Vec<JobId>) -> Result<()> {
    let jobs: Vec<JobView> = match client.ask(Request::Cancel(ids)).await {
        Err(unknown @ Refusal::NoSuchJob(_)) => bail!("{unknown}, so nothing was cancelled"),
        answer => answer?,
    };
    for JobView { id, state, .. } in jobs {
        if state.is_finished() {
            note(format_args!("Job {id} had already ended as {state}."));
        } else if state == JobState::Unreachable {
            note(format_args!("Job {id} will be stopped when its node reports again."));
        }
    }
    Ok(())
}

/// `request` is a hold or a release, which only jobs that wait can take.
pub(super) async fn hold_or_release(client: &Client, request: Request) -> Result<()> {
    let jobs: Vec<JobView> = client.ask(request).await?;
    for JobView { id, state, .. } in jobs.iter().filter(|job| job.state != JobState::Pending) {
        note(format_args!("Job {id} is {state}, so it is left as it is."));
    }
    Ok(())
}
