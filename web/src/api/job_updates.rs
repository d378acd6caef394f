//! The API routes that change, suspend and reorder jobs.

use std::collections::BTreeSet;

use anthill_protocol::api::view::UpdatedJob;
use anthill_protocol::job::change::{JobChange, TimeChange};
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::job::licenses::LicenseCounts;
use anthill_protocol::job::placement::WorkloadClass;
use anthill_protocol::job::resources::Dependency;
use anthill_protocol::rpc::request::{JobAction, Request};
use anthill_protocol::rpc::validation::PRIORITIES;
use anthill_protocol::{JobId, Name, RandomId, units};
use schemars::JsonSchema;
use serde::Deserialize;

use super::jobs::{act, normalised};
use super::{ApiBuilder, NoInput};
use crate::server::error::HttpError;
use crate::server::parameters::parsed;

/// The parts of a job to change, named as in a submission. A field that is absent stays as it is.
#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Update {
    name: Option<String>,
    #[schemars(range(min = 1, max = units::MAX_DURATION_SECONDS))]
    time_seconds: Option<u64>,
    /// The time limit as the command line takes it, such as `+30m`, `-1h` or `unlimited`.
    time: Option<String>,
    /// The log's path, relative to the job's working directory.
    output: Option<String>,
    nodes: Option<u32>,
    /// The top of a range of nodes. It needs `nodes`.
    max_nodes: Option<u32>,
    tasks: Option<u32>,
    cpus_per_task: Option<u32>,
    /// The top of a range of CPUs. It needs `cpus_per_task`.
    max_cpus_per_task: Option<u32>,
    memory_bytes: Option<u64>,
    /// The memory on each node as the command line takes it, such as `4G`.
    memory: Option<String>,
    memory_per_cpu_bytes: Option<u64>,
    gpus: Option<u32>,
    licenses: Option<LicenseCounts>,
    tmp_bytes: Option<u64>,
    /// The nodes that the job may use. An empty list means any.
    on: Option<BTreeSet<Name>>,
    features: Option<BTreeSet<String>>,
    exclusive: Option<bool>,
    partition: Option<String>,
    account: Option<String>,
    qos: Option<String>,
    #[schemars(range(min = *PRIORITIES.start(), max = *PRIORITIES.end()))]
    priority: Option<i32>,
    /// The reservation to run in. An empty string means none.
    reservation: Option<String>,
    workstations: Option<bool>,
    kind: Option<WorkloadClass>,
    prefer_nodes: Option<BTreeSet<Name>>,
    near: Option<JobId>,
    prefer_wait_seconds: Option<u64>,
    /// The dependencies that replace the current ones. An empty string means none.
    after: Option<String>,
    /// How many of an array's tasks may run at once. Zero means any number.
    throttle: Option<u32>,
    requeue: Option<bool>,
    /// Who gets e-mail. An empty string means nobody.
    mail: Option<String>,
    /// An idempotency key: requests with the same number take effect once.
    request_id: Option<u64>,
}

fn update(id: &str, body: Update) -> Result<Request, HttpError> {
    if body.time.is_some() && body.time_seconds.is_some() {
        return Err(HttpError::bad_request("give either `time` or `time_seconds`"));
    }
    if body.memory.is_some() && body.memory_bytes.is_some() {
        return Err(HttpError::bad_request("give either `memory` or `memory_bytes`"));
    }
    if body.max_cpus_per_task.is_some() && body.cpus_per_task.is_none() {
        return Err(HttpError::bad_request("`max_cpus_per_task` needs `cpus_per_task`"));
    }
    if body.max_nodes.is_some() && body.nodes.is_none() {
        return Err(HttpError::bad_request("`max_nodes` needs `nodes`"));
    }
    let range =
        |fewest| NodeRange { most: body.max_nodes.unwrap_or(fewest), ..NodeRange::exactly(fewest) };
    let licenses = |all: LicenseCounts| -> LicenseCounts {
        all.iter().map(|(name, &count)| (normalised(name), count)).collect()
    };
    let time = parsed("time", &body.time, str::parse::<TimeChange>)?;
    let memory = parsed("memory", &body.memory, units::parse_size)?;
    let dependencies = |text: &str| match text.trim() {
        "" => Ok(Vec::new()),
        list => Dependency::parse_list(list),
    };
    let after = body.after.as_deref().map(dependencies).transpose();
    let reservation = body.reservation.as_deref().map(str::trim);
    let change = JobChange {
        name: body.name,
        time: time.or(body.time_seconds.map(TimeChange::Set)),
        output: body.output,
        nodes: body.nodes.map(range),
        tasks: body.tasks,
        cpus: body.cpus_per_task.map(|fewest| (fewest, body.max_cpus_per_task)),
        memory_bytes: memory.or(body.memory_bytes),
        memory_per_cpu_bytes: body.memory_per_cpu_bytes,
        gpus: body.gpus,
        licenses: body.licenses.map(licenses),
        tmp_bytes: body.tmp_bytes,
        qos: body.qos.as_deref().map(normalised),
        on: body.on,
        features: body.features.map(|all| all.iter().map(|name| normalised(name)).collect()),
        exclusive: body.exclusive,
        partition: body.partition.as_deref().map(normalised),
        account: body.account.as_deref().map(normalised),
        priority: body.priority,
        reservation: (reservation.filter(|id| !id.is_empty()))
            .map(JobId::parse_reservation)
            .transpose()?,
        leaves_reservation: reservation == Some(""),
        workstations: body.workstations,
        kind: body.kind,
        prefer: body.prefer_nodes,
        near: body.near,
        prefer_seconds: body.prefer_wait_seconds,
        after: after.map_err(|why| HttpError::bad_request(format!("for `after`, {why}")))?,
        throttle: body.throttle,
        requeue: body.requeue,
        mail: body.mail,
        ..JobChange::default()
    };
    let request = body.request_id.map_or_else(RandomId::generate, RandomId);
    Ok(Request::UpdateJob { id: request, job: id.parse()?, change: change.into() })
}

pub(super) fn routes(api: &mut ApiBuilder) {
    api.json_route::<_, Box<UpdatedJob>>("POST /jobs/{id}/update", "Change a job", update);
    api.command_route("POST /jobs/{id}/suspend", "Pause a running job", |id, NoInput {}| {
        act(JobAction::Suspend, id)
    });
    api.command_route("POST /jobs/{id}/resume", "Let a suspended job go on", |id, NoInput {}| {
        act(JobAction::Resume, id)
    });
    api.command_route(
        "POST /jobs/{id}/top",
        "Put a waiting job ahead of its user's other jobs",
        |id, NoInput {}| act(JobAction::Top, id),
    );
}
