//! A job in a few lines, for `run` and `job`.

use anthill_protocol::job::JobState;
use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::view::JobView;
use anyhow::Result;

use crate::output::{self, list, local_time, note, or_dash};

fn row(name: &str, value: impl ToString) -> Vec<String> {
    vec![name.to_owned(), value.to_string()]
}

/// `failed with exit code 3`, `timeout: reached its time limit of 1m`.
fn state(job: &JobView) -> String {
    match (&job.reason, job.exit_code) {
        (Some(reason), _) if reason.starts_with(&job.state.to_string()) => reason.clone(),
        (Some(reason), _) => format!("{}: {reason}", job.state),
        (None, Some(code @ 1..)) => format!("{} with exit code {code}", job.state),
        _ => job.state.to_string(),
    }
}

/// What follows "Job 3" in a sentence.
pub(super) fn news(job: &JobView) -> String {
    let verb = match job.state {
        JobState::Completed | JobState::Failed => "",
        JobState::Cancelled => "was ",
        state if state.is_finished() => "ended as ",
        _ => "is ",
    };
    format!("{verb}{}", state(job))
}

fn usage(job: &JobView) -> Vec<Vec<String>> {
    let (usage, requested) = (&job.usage, &job.requested);
    let of = |limit: Option<String>| limit.map(|limit| format!(" of {limit}")).unwrap_or_default();
    let size = |bytes: Option<u64>| or_dash(bytes.map(format_size));
    let time = |seconds: Option<f64>| or_dash(seconds.map(format_duration));
    let cores = or_dash(job.cpu_cores().map(|cores| format!("{cores:.2}")));
    let cpus = format_count(requested.cpus_per_task, "CPU");
    let mut rows = Vec::new();
    if job.usage != Default::default() {
        rows.extend([
            row(
                "Time",
                time(job.elapsed_seconds)
                    + of(requested.time_seconds.map(|s| format_duration(s as f64))).as_str(),
            ),
            row("CPU", format!("{}, on average {cores} of {cpus}", time(usage.cpu_seconds))),
            row(
                "Memory",
                format!(
                    "{}{} at its peak",
                    size(usage.memory_peak_bytes),
                    of(requested.memory_bytes.map(format_size))
                ),
            ),
            row(
                "I/O",
                format!("{} read, {} written", size(usage.read_bytes), size(usage.written_bytes)),
            ),
        ]);
    }
    let caveat = job.analysis.as_ref().and_then(|analysis| analysis.incomplete.as_ref());
    rows.extend(caveat.map(|caveat| row("Note", caveat)));
    for finding in job.findings() {
        rows.extend([row("Finding", &finding.message), row("", &finding.advice)]);
    }
    rows
}

pub(super) fn after_run(job: &JobView, cluster_will_stop: bool) {
    note(format_args!("Job {} ({}) {}", job.id, job.name, news(job)));
    let id = job.id;
    let how = match cluster_will_stop {
        true => format!("`anthill open {id}` serves this page, and `anthill report {id}` saves it"),
        false => format!("`anthill open {id}` signs you in"),
    };
    let rows = usage(job).into_iter().chain([row("Profile", &job.url), row("", how)]);
    let _ = output::aligned(std::io::stderr(), rows.map(|row| [vec![String::new()], row].concat()));
}

pub(super) fn in_full(job: &JobView) -> Result<()> {
    let mut rows = vec![
        row("Job", job.id),
        row("Name", &job.name),
        row("User", &job.user),
        row("State", state(job)),
        row("Command", &job.command),
        row("Folder", &job.folder),
        row("Output", or_dash(job.output.as_ref())),
        row(
            "Node",
            list(&job.nodes)
                + job.containment.map(|tier| format!(" ({tier})")).unwrap_or_default().as_str(),
        ),
        row("Submitted", local_time(job.submitted_at)),
        row("Started", or_dash(job.started_at.map(local_time))),
        row("Ended", or_dash(job.ended_at.map(local_time))),
    ];
    rows.extend(usage(job));
    rows.push(row("Profile", &job.url));
    output::aligned(std::io::stdout(), rows)
}
