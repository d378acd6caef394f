//! The commands that list, show, wait for and act on jobs.

use std::collections::BTreeSet;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::job::{summary, top_functions};
use anthill_client::terminal::output::{self, Format, local_time, note, or_dash};
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::view::{FrameworkView, JobView};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobState;
use anthill_protocol::rpc::request::{ApiError, JobAction, Request};
use anthill_protocol::units::{format_duration, format_name, format_size};
use anthill_protocol::{JobId, Name};
use anyhow::{Result, bail};

pub(super) const CSV_COLUMNS: &str = "id name user state exit_code reason nodes submitted_at started_at \
    ended_at elapsed_seconds requested.cpus_per_task requested.memory_bytes requested.time_seconds \
    usage.cpu_seconds usage.memory_peak_bytes usage.read_bytes usage.written_bytes url \
    partition account requested.nodes requested.tasks requested.gpus expected_start_at";

/// Which of an array's tasks share a line of a table.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Folding {
    None,
    /// Tasks that wait for the same reason share a line.
    Waiting,
    /// Tasks that wait for the same reason share a line, and so do tasks that ended in the same
    /// state.
    WaitingAndFinished,
}

fn share_a_line(a: &JobView, b: &JobView, folding: Folding) -> bool {
    let is_alike = match a.state {
        JobState::Pending => folding != Folding::None && a.reason == b.reason,
        state => folding == Folding::WaitingAndFinished && state.is_finished(),
    };
    is_alike && a.state == b.state
}

/// Groups jobs into table lines. An array's tasks must be adjacent in `jobs`.
fn fold(jobs: &[JobView], folding: Folding) -> Vec<Vec<&JobView>> {
    let mut lines: Vec<Vec<&JobView>> = Vec::new();
    for tasks in jobs.chunk_by(|a, b| a.id.number() == b.id.number()) {
        // Search only the lines that can be shared. Each running task has its own line, so
        // searching them all would be slow.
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

/// Formats a line's ids: `12`, or `12_1..40 (38)` for 38 tasks between `first` and `last`.
pub(super) fn ids(first: JobId, last: JobId, count: usize) -> String {
    if count == 1 {
        return first.to_string();
    }
    format!("{first}..{} ({count})", last.index().unwrap_or(0))
}

/// Lists the kinds of finding that any of the jobs has. A dash means that they are not known.
fn findings(jobs: &[&JobView]) -> String {
    let mut kinds: Vec<&str> = Vec::new();
    for label in jobs.iter().flat_map(|job| job.finding_labels.iter().flatten()) {
        if !kinds.contains(&&*label.kind) {
            kinds.push(&label.kind);
        }
    }
    if kinds.is_empty() && jobs.iter().all(|job| job.finding_labels.is_some()) {
        return "none".into();
    }
    output::list(kinds)
}

/// Formats one table line. A line for several tasks shows all their nodes, the longest time and the
/// highest peak.
fn line(jobs: Vec<&JobView>, has_findings: bool) -> Vec<String> {
    let job = jobs[0];
    let start = job.expected_start_at.map(|at| format!("; should start by {}", local_time(at)));
    let common_reason =
        job.reason.clone().filter(|_| jobs.iter().all(|it| it.reason == job.reason));
    let nodes: BTreeSet<&Name> = jobs.iter().flat_map(|job| &job.nodes).collect();
    let elapsed = jobs.iter().filter_map(|job| job.elapsed_seconds).reduce(f64::max);
    let peak = jobs.iter().filter_map(|job| job.usage.memory_peak_bytes).max();
    let mut cells = vec![
        ids(job.id, jobs[jobs.len() - 1].id, jobs.len()),
        format_name(&job.name, 40),
        job.user.clone(),
        job.partition.clone(),
        job.state.to_string(),
        if jobs.len() == 1 || nodes.is_empty() { summary::nodes(job) } else { hosts::fold(nodes) },
        job.cpus().to_string(),
        or_dash(elapsed.map(format_duration)),
        or_dash(peak.map(format_size)),
    ];
    cells.extend(has_findings.then(|| findings(&jobs)));
    let reason = common_reason
        .map(|reason| output::with_local_times(&reason) + start.as_deref().unwrap_or_default());
    cells.push(reason.unwrap_or_default());
    cells
}

fn csv_row(job: &JobView) -> serde_json::Value {
    let mut row = serde_json::json!(job);
    row["findings"] = job.finding_labels.as_ref().map(|_| findings(&[job])).into();
    row
}

fn print(jobs: &[JobView], format: Format, folding: Folding) -> Result<()> {
    match format {
        Format::Json => output::json(&jobs),
        Format::Csv => output::csv(CSV_COLUMNS, jobs),
        Format::Table => {
            let has_findings = jobs.iter().any(|job| job.finding_labels.is_some());
            let findings = if has_findings { " FINDINGS" } else { "" };
            output::table(
                &format!("ID NAME USER PARTITION STATE NODES CPUS TIME MEMORY{findings} REASON"),
                fold(jobs, folding).into_iter().map(|jobs| line(jobs, has_findings)),
            )
        }
    }
}

pub(super) async fn list(client: &Client, filter: JobFilter, format: Format) -> Result<()> {
    let folding = match (filter.array, filter.state) {
        (Some(_), _) => Folding::None,
        _ if filter.finding.is_some() => Folding::None,
        // A user who filters by state, such as failed, wants to see each finished task.
        (None, Some(_)) => Folding::Waiting,
        (None, None) => Folding::WaitingAndFinished,
    };
    let includes_findings =
        filter.includes_findings || filter.finding.is_some() || format == Format::Table;
    let filter = JobFilter { is_live: true, includes_others: true, includes_findings, ..filter };
    let jobs = client.jobs(filter).await?;
    if format == Format::Csv && includes_findings {
        return output::csv(&format!("{CSV_COLUMNS} findings"), jobs.iter().map(csv_row));
    }
    print(&jobs, format, folding)
}

/// Whether the queue shows an outline of the job, or of a task of its array.
async fn is_in_queue(client: &Client, id: JobId) -> bool {
    let filter = JobFilter {
        array: Some(id),
        includes_others: true,
        limit: Some(1),
        ..JobFilter::default()
    };
    client.jobs(filter).await.is_ok_and(|jobs| jobs.iter().any(|job| job.is_private))
}

pub(super) async fn show(client: &Client, id: JobId, format: Format) -> Result<()> {
    let job: Box<JobView> = match client.request(Request::Job(id)).await {
        Err(unknown @ ApiError::NoSuchJob(_)) if is_in_queue(client, id).await => {
            bail!("{unknown} that you may look into; `anthill jobs` shows its outline")
        }
        answer => answer?,
    };
    match format {
        Format::Json => output::json(&job),
        Format::Csv => output::csv(CSV_COLUMNS, [job]),
        Format::Table => summary::print_details(&job, &top_functions::describe(client, &job).await),
    }
}

pub(super) async fn wait(client: &Client, ids: Vec<JobId>, format: Format) -> Result<ExitCode> {
    // Report a wrong id, or a cluster that is down, now instead of after a long wait.
    for &id in &ids {
        client.request::<Box<JobView>>(Request::Record(id)).await?;
    }
    let mut jobs = Vec::new();
    for id in ids {
        let job = client.wait(id, |_| {}).await?;
        if job.state != JobState::Completed {
            note(format_args!("Job {id} {}", summary::state_phrase(&job)));
        }
        jobs.push(*job);
    }
    if format != Format::Table {
        output::ignore_closed_stdout(print(&jobs, format, Folding::None))?;
    }
    let all_completed = jobs.iter().all(|job| job.state == JobState::Completed);
    Ok(if all_completed { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}

pub(super) async fn act(client: &Client, action: JobAction, ids: Vec<JobId>) -> Result<()> {
    let jobs: Vec<JobView> = match client.request(Request::act(action, ids)).await {
        Err(unknown @ ApiError::NoSuchJob(_)) if action == JobAction::Cancel => {
            bail!("{unknown}, so nothing was cancelled")
        }
        answer => answer?,
    };
    for JobView { id, state, array, .. } in jobs {
        let is_unaffected = match action {
            JobAction::Cancel => false,
            JobAction::Release if state == JobState::Suspended => false,
            JobAction::Hold | JobAction::Release | JobAction::Top => {
                state != JobState::Pending && array.is_none()
            }
            JobAction::Requeue | JobAction::Signal(_) | JobAction::Suspend => {
                state == JobState::Pending
            }
            JobAction::Resume => {
                matches!(state, JobState::Pending | JobState::Running) && array.is_none()
            }
        };
        if state.is_finished() {
            note(format_args!("Job {id} had already ended as {state}."));
        } else if is_unaffected {
            note(format_args!("Job {id} is {state}, so nothing was changed."));
        } else if state == JobState::Unreachable {
            let what =
                if action == JobAction::Cancel { "be stopped" } else { "receive the request" };
            note(format_args!("Job {id} will {what} when its node reports again."));
        }
    }
    Ok(())
}

pub(super) async fn frameworks(client: &Client, format: Format) -> Result<()> {
    let all: Vec<FrameworkView> = client.request(Request::Frameworks).await?;
    let rows = all.into_iter().map(|one| {
        let data = serde_json::json!(one);
        let jobs = one.tasks.values();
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
