//! Summarises a job in a few lines, for `run` and `job`.

use anthill_formats::export::stacks::labels;
use anthill_protocol::api::stacks::STACKS_EXPIRED;
use anthill_protocol::api::view::{Analysis, JobView};
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobState;
use anthill_protocol::job::attempt_profile::TimeSplit;
use anthill_protocol::job::licenses::format_licenses;
use anthill_protocol::units::{format_count, format_duration, format_energy, format_size};
use anyhow::Result;

use crate::terminal::output::{self, local_time, note, or_dash, with_local_times};

const MAX_RANKS_SHOWN: usize = 16;

pub(super) fn row(name: &str, value: impl ToString) -> Vec<String> {
    vec![name.to_owned(), value.to_string()]
}

/// Describes a job's state, such as `failed with exit code 3` or `timeout: reached its time limit
/// of 1m`.
fn state(job: &JobView) -> String {
    let reason = job.reason.as_deref().map(with_local_times);
    describe_state(job.state, reason.as_deref(), job.exit_code)
}

pub(super) fn describe_state(state: JobState, reason: Option<&str>, code: Option<i32>) -> String {
    match (reason, code) {
        (Some(reason), _) if reason.starts_with(&state.to_string()) => reason.into(),
        (Some(reason), _) => format!("{state}: {reason}"),
        (None, Some(code @ 1..)) => format!("{state} with exit code {code}"),
        _ => state.to_string(),
    }
}

pub fn nodes(job: &JobView) -> String {
    or_dash((!job.nodes.is_empty()).then(|| hosts::fold(&job.nodes)))
}

fn requested_size(JobView { requested, array, .. }: &JobView) -> String {
    if requested.cpus_per_task == 0 {
        return format_count(requested.nodes, "node");
    }
    let mut parts = vec![format!(
        "{} of {}",
        format_count(requested.tasks, "task"),
        format_count(requested.cpus_per_task, "CPU")
    )];
    parts.extend((requested.nodes > 1).then(|| format!("on {} nodes", requested.nodes)));
    parts.extend(requested.max_nodes.map(|most| format!("accepting up to {most} nodes")));
    parts.extend(
        (requested.gpus > 0)
            .then(|| format!("with {} on each node", format_count(requested.gpus, "GPU"))),
    );
    parts.extend(array.map(|array| format!("in each of {} jobs", array.tasks)));
    parts.join(", ")
}

/// Describes the job's time and memory limits.
fn limits(JobView { requested, .. }: &JobView) -> String {
    let time = requested.time_seconds.map(|seconds| format_duration(seconds as f64));
    let memory = match (requested.memory_per_cpu_bytes, requested.memory_bytes) {
        (Some(bytes), _) => format!("{} of memory for each CPU", format_size(bytes)),
        (None, Some(bytes)) => format!("{} of memory on each node", format_size(bytes)),
        (None, None) => "no memory limit".into(),
    };
    format!("{}, {memory}", time.as_deref().unwrap_or("no time limit"))
}

/// Describes a job's state as the rest of a sentence that begins "Job 3".
pub fn state_phrase(job: &JobView) -> String {
    let verb = match job.state {
        JobState::Completed | JobState::Failed => "",
        JobState::Cancelled => "was ",
        state if state.is_finished() => "ended as ",
        _ => "is ",
    };
    format!("{verb}{}", state(job))
}

/// Says where the time went: wall time for a job that has stacks, and otherwise CPU time and waits.
fn time_breakdown_rows(analysis: &Analysis) -> Vec<Vec<String>> {
    let Analysis { time, wall_time, unsampled, commands, .. } = analysis;
    let wall = wall_time.filter(|time| time.total() > 0.0);
    let wall = wall.map(|time| labels::activities(&time, usize::MAX));
    let split = time.sampled.map(|split| {
        let parts = split
            .parts()
            .into_iter()
            .map(|seconds| 100.0 * seconds / split.total())
            .zip(TimeSplit::LABELS);
        parts
            .filter(|(percent, _)| *percent >= 0.5)
            .map(|(percent, owner)| format!("{percent:.0}% in {owner}"))
            .collect::<Vec<_>>()
            .join(", ")
    });
    let waits = time
        .cpu_wait_seconds
        .zip(time.io_wait_seconds)
        .filter(|(cpu, io)| cpu + io >= 0.5 && wall.is_none());
    let busiest: Vec<String> = commands
        .iter()
        .take(3)
        .map(|one| format!("{} {}", one.name, format_duration(one.cpu_seconds)))
        .collect();
    let rows = [
        ("Spent", wall.or(split)),
        ("Note", unsampled.as_ref().map(|why| format!("functions are missing, because {why}"))),
        (
            "Waited",
            waits.map(|(cpu, io)| {
                format!("{} for a CPU, {} for I/O", format_duration(cpu), format_duration(io))
            }),
        ),
        ("Busiest", (busiest.len() > 1).then(|| busiest.join(", "))),
    ];
    rows.into_iter().filter_map(|(name, text)| Some(row(name, text?))).collect()
}

fn usage(job: &JobView, functions: &[String]) -> Vec<Vec<String>> {
    let usage = &job.usage;
    let requested = &job.requested;
    let of = |limit: Option<String>| limit.map(|limit| format!(" of {limit}")).unwrap_or_default();
    let size = |bytes: Option<u64>| or_dash(bytes.map(format_size));
    let time = |seconds: Option<f64>| or_dash(seconds.map(format_duration));
    let cores = or_dash(job.cpu_cores().map(|cores| format!("{cores:.2}")));
    let cpus = if requested.is_unconfined {
        "CPUs".into()
    } else {
        format!("of {}", format_count(job.cpus(), "CPU"))
    };
    let mut rows = Vec::new();
    if job.usage != Default::default() && job.array.is_none() {
        rows.extend([
            row(
                "Time",
                time(job.elapsed_seconds)
                    + of(requested.time_seconds.map(|s| format_duration(s as f64))).as_str(),
            ),
            row(
                "CPU",
                or_dash(
                    usage
                        .cpu_seconds
                        .map(|all| format!("{}, on average {cores} {cpus}", format_duration(all))),
                ),
            ),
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
    rows.extend(
        usage
            .energy_joules
            .map(|joules| row("Energy", format!("{}, estimated", format_energy(joules)))),
    );
    let is_long_enough = |analysis: &&Analysis| {
        usage.cpu_seconds >= Some(1.0) || analysis.wall_time.is_some_and(|time| time.total() >= 1.0)
    };
    rows.extend(job.analysis.iter().filter(is_long_enough).flat_map(time_breakdown_rows));
    let names = ["Functions"].into_iter().chain(std::iter::repeat(""));
    rows.extend(names.zip(functions).map(|(name, function)| row(name, function)));
    let lost = job.analysis.iter().flat_map(|analysis| analysis.lost.parts());
    let lost: Vec<_> =
        lost.map(|(to, seconds)| format!("{} to {to}", format_duration(seconds))).collect();
    rows.extend((!lost.is_empty()).then(|| row("Lost", lost.join(", "))));
    let caveat = job.analysis.as_ref().and_then(|analysis| analysis.incomplete.as_ref());
    rows.extend(caveat.map(|caveat| row("Note", caveat)));
    let have_stacks_expired = job.analysis.as_ref().is_some_and(|it| it.have_stacks_expired);
    rows.extend(have_stacks_expired.then(|| row("Note", STACKS_EXPIRED)));
    rows.extend(
        job.annotations()
            .map(|note| row("Alert", format!("{}, {}", local_time(note.at), note.label))),
    );
    for finding in job.findings() {
        let message = format!("[{}] {}", finding.severity, finding.message);
        rows.extend([row("Finding", message), row("", &finding.advice)]);
        let when = finding.from.zip(finding.to).filter(|_| finding.from != job.started_at);
        rows.extend(when.map(|(from, to)| {
            row("", format!("From {} to {}.", local_time(from), local_time(to)))
        }));
    }
    rows
}

/// Prints the summary that follows a foreground job, on standard error.
pub(super) fn print_after_run(job: &JobView, functions: &[String], cluster_will_stop: bool) {
    note(format_args!("Job {} ({}) {}", job.id, job.name, state_phrase(job)));
    let id = job.id;
    let how = match cluster_will_stop {
        true => format!("`anthill open {id}` serves this page, and `anthill report {id}` saves it"),
        false => format!("`anthill open {id}` signs you in"),
    };
    let rows = usage(job, functions).into_iter().chain([row("Profile", &job.url), row("", how)]);
    let _ = output::aligned(std::io::stderr(), rows.map(|row| [vec![String::new()], row].concat()));
}

/// Prints everything that `anthill job` shows.
pub fn print_details(job: &JobView, functions: &[String]) -> Result<()> {
    let mut rows = vec![
        row(if job.id.is_reservation() { "Reservation" } else { "Job" }, job.id),
        row("Name", &job.name),
        row("User", &job.user),
        row("State", state(job)),
        row("Queue", format!("partition {}, account {}", job.partition, job.account)),
        row("Size", requested_size(job)),
        row("Limits", limits(job)),
        row("Command", or_dash(Some(&job.command).filter(|text| !text.is_empty()))),
        row("Folder", or_dash(Some(&job.folder).filter(|text| !text.is_empty()))),
        row("Output", or_dash(job.output.as_ref())),
        row(
            if job.nodes.len() > 1 { "Nodes" } else { "Node" },
            nodes(job)
                + job.containment.map(|tier| format!(" ({tier})")).unwrap_or_default().as_str(),
        ),
        row("Submitted", local_time(job.submitted_at)),
        match job.expected_start_at {
            Some(at) => row("Should start", format!("by {}", local_time(at))),
            None => row("Started", or_dash(job.started_at.map(local_time))),
        },
        row("Ended", or_dash(job.ended_at.map(local_time))),
    ];
    rows.extend(
        job.origin
            .as_ref()
            .map(|origin| row("Imported", format!("job {} of {}", origin.job, origin.cluster))),
    );
    let licenses = Some(&job.requested.licenses).filter(|all| !all.is_empty());
    rows.extend(job.requested.qos.as_ref().map(|name| row("Class", name)));
    rows.extend(licenses.map(|all| row("Licenses", format_licenses(all))));
    rows.extend(job.requested.tmp_bytes.map(|bytes| row("Temporary disk", format_size(bytes))));
    rows.extend(job.placement.as_ref().map(|why| row("Placed", why)));
    rows.extend(job.requested.reservation.map(|id| row("Reservation", id)));
    rows.extend(job.requested.not_before.map(|at| row("Not before", local_time(at))));
    rows.extend(
        job.requested
            .mail_to
            .as_ref()
            .map(|to| row("Mail", format!("to {to}, on {}", job.requested.mail_on.join(", ")))),
    );
    rows.extend(job.errors.as_ref().map(|path| row("Errors", path)));
    rows.extend(job.slurm_id.as_ref().map(|name| row("Run by Slurm", format!("as job {name}"))));
    let changes = job
        .changes
        .iter()
        .map(|it| format!("{}, {}", local_time(it.at), with_local_times(&it.label)));
    rows.extend(changes.map(|change| row("Changed", change)));
    rows.extend((job.attempt > 1).then(|| row("Attempt", job.attempt)));
    rows.extend(
        (job.suspended_seconds > 0.0)
            .then(|| row("Suspended", format_duration(job.suspended_seconds))),
    );
    rows.extend(job.array.map(|n| {
        let counts = format!(
            "{} running, {} completed and {} ended without completing",
            n.running, n.completed, n.failed
        );
        row("Array", format!("{counts}; `anthill jobs --all --array {}` lists them", job.id))
    }));
    rows.extend(usage(job, functions));
    let ranks = job.analysis.as_ref().map_or(&[][..], |analysis| &analysis.ranks);
    for rank in ranks.iter().take(MAX_RANKS_SHOWN).filter(|_| ranks.len() > 1) {
        let cpu = or_dash(rank.cpu_seconds.map(format_duration));
        let memory = or_dash(rank.memory_peak_bytes.map(format_size));
        let mpi = rank
            .mpi_fraction
            .map(|share| format!(" ({:.0}% in MPI)", 100.0 * share))
            .unwrap_or_default();
        rows.push(row(
            &format!("Rank {}", rank.rank),
            format!("{cpu} of CPU{mpi} and {memory}, on {}", rank.node),
        ));
    }
    rows.extend(
        (ranks.len() > MAX_RANKS_SHOWN)
            .then(|| row("", format!("--json has all {} ranks", ranks.len()))),
    );
    rows.extend(job.analysis.iter().flat_map(super::step_rows::rows));
    rows.push(row("Profile", &job.url));
    output::aligned(std::io::stdout(), rows)
}
