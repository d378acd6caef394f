//! The items of `squeue --json` and `sacct --json`, which describe a job in different shapes.

use std::collections::HashMap;

use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobState;
use anthill_protocol::job::licenses::format_licenses;
use anthill_slurm::CLUSTER;
use anthill_slurm::exit::ExitStatus;
use serde_json::{Value, json};

use super::{exit_code, instant, limit, minutes, number, object, unix_seconds};
use crate::job_row::{JobRow, non_empty_or};

/// The uid, gid and group name of each user seen so far. A lookup may ask a directory server.
#[derive(Default)]
pub(crate) struct Owners(HashMap<String, [String; 3]>);

impl Owners {
    fn of(&mut self, job: &JobRow) -> &[String; 3] {
        self.0.entry(job.user.clone()).or_insert_with(|| job.owner())
    }
}

/// Converts a text that Slurm's tables show as `(null)` when it is empty.
fn text(shown: String) -> Value {
    if shown == "(null)" { json!("") } else { shown.into() }
}

fn integer(digits: &str) -> Value {
    json!(digits.parse::<u64>().ok())
}

fn mebibytes(bytes: Option<u64>) -> Value {
    number(bytes.map(|bytes| bytes.div_ceil(1 << 20)))
}

/// Returns the memory that the job asked for per node, which is unset if it asked per CPU.
fn memory_per_node(job: &JobRow) -> Value {
    mebibytes(job.requested.memory_bytes.filter(|_| job.requested.memory_per_cpu_bytes.is_none()))
}

fn array_job_id(job: &JobRow) -> u64 {
    job.id.index().map_or(0, |_| job.id.number())
}

fn array_task_id(job: &JobRow) -> Value {
    number(job.id.index().filter(|_| job.tasks.is_none()))
}

fn reservation(job: &JobRow) -> Value {
    json!(job.reservation.as_deref().unwrap_or_default())
}

fn errors_path(job: &JobRow) -> Value {
    json!(job.errors.as_deref().or(job.output.as_deref()).unwrap_or_default())
}

fn qos(job: &JobRow) -> Value {
    json!(crate::job_row::qos_name(job))
}

fn licenses(job: &JobRow) -> Value {
    json!(format_licenses(&job.requested.licenses))
}

/// Describes a job as `squeue` does.
pub(crate) fn queued(job: &JobRow, owners: &mut Owners) -> Value {
    let [uid, gid, group] = owners.of(job);
    let wanted = &job.requested;
    let tres = job.tres().join(",");
    let mail_types = job.mail_types().into_iter().map(|name| match &*name {
        "TIME_LIMIT" => "TIME=100%".into(),
        _ => name,
    });
    object([
        ("account", json!(job.account)),
        ("array_job_id", number(Some(array_job_id(job)))),
        ("array_task_id", array_task_id(job)),
        ("array_task_string", json!(job.tasks.as_deref().unwrap_or_default())),
        ("batch_host", json!(job.nodes.first().map_or("", |node| node.as_str()))),
        ("cluster", json!(CLUSTER)),
        ("command", json!(job.command)),
        ("comment", json!(job.comment())),
        ("cpus", number(Some(job.cpus()))),
        ("cpus_per_task", number(Some(wanted.cpus_per_task))),
        ("current_working_directory", json!(job.folder)),
        ("dependency", text(job.dependencies())),
        ("eligible_time", instant(job.eligible_at())),
        ("end_time", instant(job.end())),
        ("excluded_nodes", json!(hosts::fold(&wanted.not_on))),
        ("exit_code", exit_code(job.exit())),
        ("extra", json!(job.extra())),
        ("features", text(job.features())),
        ("group_id", integer(gid)),
        ("group_name", json!(group)),
        ("hold", json!(job.is_held())),
        ("job_id", integer(&job.raw_id())),
        ("job_state", json!([job.state_name()])),
        ("licenses", licenses(job)),
        ("mail_type", mail_types.collect::<Vec<String>>().into()),
        ("mail_user", json!(job.mail_user())),
        ("memory_per_cpu", mebibytes(wanted.memory_per_cpu_bytes)),
        ("memory_per_node", memory_per_node(job)),
        ("name", json!(job.name)),
        ("node_count", number(Some(job.node_count))),
        ("nodes", json!(job.node_list())),
        ("partition", json!(job.partition)),
        ("priority", number(job.priority())),
        ("qos", qos(job)),
        ("requeue", json!(wanted.may_requeue)),
        ("required_nodes", json!(hosts::fold(&wanted.on))),
        ("restart_cnt", json!(job.earlier_attempts.len())),
        ("resv_name", reservation(job)),
        ("standard_error", errors_path(job)),
        ("standard_output", json!(job.output.as_deref().unwrap_or_default())),
        ("start_time", instant(job.start())),
        ("state_reason", json!(job.reason_name())),
        ("submit_time", instant(Some(job.submitted_at))),
        ("tasks", number(Some(wanted.tasks))),
        ("time_limit", limit(minutes(wanted.time_seconds))),
        ("tres_alloc_str", json!(if job.nodes.is_empty() { "" } else { &tres })),
        ("tres_per_node", json!(job.gres().unwrap_or_default())),
        ("tres_req_str", json!(tres)),
        ("user_id", integer(uid)),
        ("user_name", json!(job.user)),
    ])
}

/// Lists trackable resources, leaving out those whose count is unknown. Each has its type, its name
/// and Slurm's fixed id for it.
fn tres_list<const N: usize>(all: [(&str, &str, u32, Option<u64>); N]) -> Value {
    let known = all.into_iter().filter_map(|(kind, name, id, count)| {
        Some(json!({"type": kind, "name": name, "id": id, "count": count?}))
    });
    known.collect()
}

fn resources(job: &JobRow, is_step: bool) -> Value {
    let gpus = u64::from(job.requested.gpus) * u64::from(job.requested.nodes);
    tres_list([
        ("cpu", "", 1, Some(job.cpus())),
        ("mem", "", 2, job.memory_bytes().map(|bytes| bytes.div_ceil(1 << 20))),
        ("node", "", 4, Some(job.requested.nodes.into())),
        ("billing", "", 5, (!is_step).then(|| job.cpus())),
        ("gres", "gpu", 1001, (gpus > 0).then_some(gpus)),
    ])
}

fn cpu_time(job: &JobRow) -> Value {
    let microseconds = (job.usage.cpu_seconds.unwrap_or(0.0) * 1e6) as u64;
    json!({"seconds": microseconds / 1_000_000, "microseconds": microseconds % 1_000_000})
}

/// Describes a step as `sacct` does. `step` has the step's name, size, times and usage.
pub(crate) fn step(
    step: &JobRow,
    id: String,
    state: String,
    exit: ExitStatus,
    max_rss_bytes: Option<u64>,
) -> Value {
    // Slurm lists the peak memory and the bytes read under `requested`, and the bytes written under
    // `consumed`.
    let usage = &step.usage;
    let taken_in = tres_list([("mem", "", 2, max_rss_bytes), ("fs", "disk", 6, usage.read_bytes)]);
    object([
        ("exit_code", exit_code(exit)),
        ("nodes/count", json!(step.nodes.len())),
        ("nodes/list", json!(step.nodes)),
        ("nodes/range", json!(step.node_list())),
        ("state", json!([state])),
        ("step/id", json!(id)),
        ("step/name", json!(step.name)),
        ("tasks/count", json!(step.requested.tasks)),
        ("time/elapsed", json!(step.seconds())),
        ("time/end", instant(step.ended_at)),
        ("time/start", instant(step.started_at)),
        ("time/total", cpu_time(step)),
        ("tres/allocated", resources(step, true)),
        ("tres/consumed/max", tres_list([("fs", "disk", 6, usage.written_bytes)])),
        ("tres/requested/max", taken_in),
    ])
}

/// Describes a job as `sacct` does.
pub(crate) fn accounted(job: &JobRow, steps: Vec<Value>, owners: &mut Owners) -> Value {
    let [.., group] = owners.of(job);
    let wanted = &job.requested;
    let reason = if job.state == JobState::Pending { job.reason_name() } else { "None".into() };
    object([
        ("account", json!(job.account)),
        ("allocation_nodes", json!(wanted.nodes)),
        ("array/job_id", json!(array_job_id(job))),
        ("array/task", json!(job.tasks.as_deref().unwrap_or_default())),
        ("array/task_id", array_task_id(job)),
        ("cluster", json!(job.origin.as_ref().map_or(CLUSTER, |origin| &origin.cluster))),
        ("comment/job", json!(job.comment())),
        ("constraints", text(job.features())),
        ("exit_code", exit_code(job.exit())),
        ("extra", json!(job.extra())),
        ("group", json!(group)),
        ("hold", json!(job.is_held())),
        ("job_id", integer(&job.raw_id())),
        ("licenses", licenses(job)),
        ("name", json!(job.name)),
        ("nodes", json!(non_empty_or(job.node_list(), "None assigned"))),
        ("partition", json!(job.partition)),
        ("qos", qos(job)),
        ("required/CPUs", json!(u64::from(wanted.tasks) * u64::from(wanted.cpus_per_task))),
        ("required/memory_per_cpu", mebibytes(wanted.memory_per_cpu_bytes)),
        ("required/memory_per_node", memory_per_node(job)),
        ("reservation/name", reservation(job)),
        ("restart_cnt", json!(job.earlier_attempts.len())),
        ("state/current", json!([job.state_name()])),
        ("state/reason", json!(reason)),
        ("stderr_expanded", errors_path(job)),
        ("stdout_expanded", json!(job.output.as_deref().unwrap_or_default())),
        ("steps", steps.into()),
        ("submit_line", json!(job.command)),
        ("time/elapsed", json!(job.seconds())),
        ("time/eligible", json!(unix_seconds(job.eligible_at()))),
        ("time/end", json!(unix_seconds(job.ended_at))),
        ("time/limit", limit(minutes(wanted.time_seconds))),
        ("time/start", json!(unix_seconds(job.started_at))),
        ("time/submission", json!(job.submitted_at.as_second())),
        ("time/suspended", json!(job.suspended_seconds as u64)),
        ("time/total", cpu_time(job)),
        ("tres/allocated", if job.nodes.is_empty() { json!([]) } else { resources(job, false) }),
        ("tres/requested", resources(job, false)),
        ("user", json!(job.user)),
        ("working_directory", json!(job.folder)),
    ])
}
