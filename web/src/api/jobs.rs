//! The API routes for jobs and metric queries.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::api::dry_run::DryRunView;
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::api::profile::{Profile, Series};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::choices::NodeRange;
use anthill_protocol::job::placement::WorkloadClass;
use anthill_protocol::job::resources::{Dependency, Resources, Signal};
use anthill_protocol::job::steps::JobOrStep;
use anthill_protocol::job::{JobSpec, JobState, Program};
use anthill_protocol::rpc::request::{self, FromResponse, JobAction, Query, Request};
use anthill_protocol::rpc::validation::PRIORITIES;
use anthill_protocol::{JobId, Name, RandomId, units};
use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{ApiBuilder, NoInput};
use crate::server::error::HttpError;
use crate::server::parameters::{Zoom, parsed, period};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Submission {
    /// The command and its arguments. With a script, only the arguments.
    command: Vec<String>,
    script: Option<String>,
    /// The job's working directory. It is required, and must be absolute.
    folder: String,
    /// The job's whole environment, apart from a default `PATH` and Anthill's own variables.
    environment: BTreeMap<String, String>,
    name: Option<String>,
    /// The job's log file. The default is `anthill-%j.out`.
    output: Option<String>,
    nodes: Option<u32>,
    /// With this, the job gets as many nodes as are free, from `nodes` up to this number.
    max_nodes: Option<u32>,
    tasks: Option<u32>,
    cpus_per_task: Option<u32>,
    max_cpus_per_task: Option<u32>,
    /// The memory on each node.
    memory_bytes: Option<u64>,
    memory_per_cpu_bytes: Option<u64>,
    /// The GPUs on each node.
    gpus: u32,
    #[schemars(range(min = 1, max = units::MAX_DURATION_SECONDS))]
    time_seconds: Option<u64>,
    on: BTreeSet<Name>,
    features: BTreeSet<String>,
    exclusive: bool,
    /// A partition, or several separated by commas.
    partition: String,
    account: String,
    /// The class of service.
    qos: String,
    /// How many of each license the job needs.
    licenses: BTreeMap<String, u32>,
    /// The temporary disk space that each node must have.
    tmp_bytes: Option<u64>,
    #[schemars(range(min = *PRIORITIES.start(), max = *PRIORITIES.end()))]
    priority: i32,
    /// The reservation to run in.
    reservation: Option<JobId>,
    workstations: bool,
    kind: Option<WorkloadClass>,
    prefer_nodes: BTreeSet<Name>,
    /// Prefer the nodes on which the given job wrote data.
    near: Option<JobId>,
    prefer_wait_seconds: Option<u64>,
    /// The indexes of an array, such as `1-100%10`.
    array: Option<String>,
    /// Dependencies, such as `ok:12,any:14`, `started:12+5m` or `corresponding:12`.
    after: Option<String>,
    hold: bool,
    /// `true` acts as `--requeue`, and `false` as `--no-requeue`.
    requeue: Option<bool>,
    /// Who gets e-mail when the job ends: an address, a user's name, or `me`.
    mail: Option<String>,
    /// An idempotency key: requests with the same number create only one job.
    request_id: Option<u64>,
}

/// Normalises the name of a partition, an account or a feature, all of which are case-insensitive.
pub(super) fn normalised(name: &str) -> String {
    name.trim().to_ascii_lowercase()
}

fn submit(_: &str, job: Submission) -> Result<Request, HttpError> {
    let id = job.request_id.map_or_else(RandomId::generate, RandomId);
    Ok(Request::Submit { id, spec: job_spec(job)?.into() })
}

fn job_spec(job: Submission) -> Result<JobSpec, HttpError> {
    let script = job.script.map(|text| text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    if script.iter().flat_map(|text| text.lines()).any(|line| line.starts_with("#ANTHILL")) {
        return Err(HttpError::bad_request(
            "directives are read only by `anthill submit`, so give them as fields",
        ));
    }
    if !job.folder.starts_with('/') || script.is_none() && job.command.is_empty() {
        return Err(HttpError::bad_request(
            "a job needs an absolute `folder`, and a `command` or a `script`",
        ));
    }
    let arguments: Vec<String> =
        script.iter().map(|_| "script".into()).chain(job.command).collect();
    let name = job
        .name
        .filter(|name| !name.trim().is_empty())
        .unwrap_or_else(|| anthill_protocol::job::program_name(&arguments[0]).into());
    let mut environment = job.environment;
    environment.entry("PATH".into()).or_insert(DEFAULT_PATH.into());
    let program = Program {
        arguments: arguments.into_iter().map(Into::into).collect(),
        script: script.map(Into::into),
        dir: job.folder.into(),
        umask: 0o022,
        environment: environment
            .into_iter()
            .map(|(name, value)| (name.into(), value.into()))
            .collect(),
        output: job.output.or(Some("anthill-%j.out".into())),
        ..Program::default()
    };
    let Submission {
        nodes,
        tasks,
        memory_bytes,
        memory_per_cpu_bytes,
        gpus,
        time_seconds,
        on,
        features,
        ..
    } = job;
    let Submission { exclusive, partition, account, priority, requeue, mail, .. } = job;
    let cpus = job.cpus_per_task;
    let max_cpus = job.max_cpus_per_task;
    let node_range =
        job.max_nodes.map(|most| NodeRange { most, ..NodeRange::exactly(nodes.unwrap_or(1)) });
    if node_range.is_some_and(|range| range.most < range.fewest) {
        return Err(HttpError::bad_request("`max_nodes` cannot be below `nodes`"));
    }
    let resources = Resources {
        nodes: node_range.map(|range| range.fewest).or(nodes),
        node_range,
        qos: normalised(&job.qos),
        licenses: job.licenses.iter().map(|(name, &count)| (normalised(name), count)).collect(),
        tmp_bytes: job.tmp_bytes,
        tasks,
        cpus,
        max_cpus,
        memory_bytes,
        memory_per_cpu_bytes,
        gpus,
        time_seconds,
        on,
        features: features.iter().map(|feature| normalised(feature)).collect(),
        exclusive,
        requeue,
        partition: normalised(&partition),
        account: normalised(&account),
        priority,
        mail,
        reservation: job.reservation,
        workstations: job.workstations,
        kind: job.kind,
        prefer: job.prefer_nodes,
        near: job.near,
        prefer_seconds: job.prefer_wait_seconds,
        ..Resources::default()
    };
    let refused = |name| move |why| HttpError::bad_request(format!("for `{name}`, {why}"));
    Ok(JobSpec {
        name,
        resources,
        program: program.into(),
        after: job
            .after
            .as_deref()
            .map(Dependency::parse_list)
            .transpose()
            .map_err(refused("after"))?
            .unwrap_or_default(),
        array: job.array.as_deref().map(str::parse).transpose().map_err(refused("array"))?,
        is_held: job.hold,
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct PriorityParameters {
    job: Option<JobId>,
    user: Option<String>,
    /// The id of the previous answer's last row. An answer has at most 1,000 rows.
    after: Option<JobId>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SignalBody {
    #[schemars(range(min = 1, max = 64))]
    number: i32,
    /// Send the signal to the script even if a step is running.
    #[serde(default)]
    to_script: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SeriesParameters {
    /// A metric's name, or several separated by commas.
    metric: String,
    node: Option<Name>,
    job: Option<JobId>,
    from: Option<String>,
    /// The end of the period, exclusive.
    to: Option<String>,
    /// The interval over which each point is averaged, such as `1m`.
    interval: Option<String>,
}

fn query(
    _: &str,
    SeriesParameters { metric, node, job, from, to, interval }: SeriesParameters,
) -> Result<Request, HttpError> {
    let [from, to] = period(&from, &to, None)?;
    let interval_seconds = parsed("interval", &interval, units::parse_duration)?;
    let metrics = metric.split(',').map(|name| name.trim().into()).collect();
    Ok(Request::Query(Query { metrics, node, job, from, to, interval_seconds }))
}

pub(super) fn act(action: JobAction, id: &str) -> Result<Request, HttpError> {
    let JobOrStep { job, step } = id.parse()?;
    match (step, action) {
        (None, _) => Ok(Request::act(action, vec![job])),
        (Some(step), JobAction::Cancel) => Ok(Request::signal_step(job, step, None)),
        (Some(step), JobAction::Signal(Signal { number, to_script: false })) => {
            Ok(Request::signal_step(job, step, Some(number)))
        }
        _ => {
            Err(HttpError::bad_request("a step can only be cancelled, or have its tasks signalled"))
        }
    }
}

fn has_ended(job: &JobView) -> bool {
    job.state.is_finished()
}

fn has_left_the_queue(job: &JobView) -> bool {
    has_ended(job) || job.state != JobState::Pending && job.array.is_none()
}

/// Answers an action. If it came too late, as with a hold on a running job, the answer says so.
/// That is no error, because a job may start or end at any moment.
fn acted(response: request::Response, is_too_late: fn(&JobView) -> bool) -> Response {
    // An action on a step returns no jobs.
    let before = Vec::<JobView>::from_response(response).unwrap_or_default();
    let Some(JobView { id, state, .. }) = before.into_iter().find(is_too_late) else {
        return StatusCode::ACCEPTED.into_response();
    };
    let why = format!("nothing was changed, because job {id}'s state is already {state}");
    (StatusCode::ACCEPTED, Json(json!({"unchanged": why}))).into_response()
}

pub(super) fn routes(api: &mut ApiBuilder) {
    type Job = Box<JobView>;
    api.json_route::<_, Job>("POST /jobs", "Submit a job", submit);
    api.json_route::<_, DryRunView>(
        "POST /dry-run",
        "Check a job and estimate its start, without submitting it",
        |_, job: Submission| Ok(Request::DryRun(job_spec(job)?.into())),
    );
    api.json_route::<_, Vec<JobPriority>>(
        "GET /priorities",
        "The priorities of the jobs that are eligible to start, by id",
        |_, PriorityParameters { job, user, after }| {
            Ok(Request::Priorities(PriorityQuery { jobs: Vec::from_iter(job), user, after }))
        },
    );
    api.json_route::<_, Job>("GET /jobs/{id}", "A job, with its findings", |id, NoInput {}| {
        Ok(Request::Job(id.parse()?))
    });
    api.json_route::<_, Job>(
        "GET /jobs/{id}/wait",
        "Wait up to a second for a job to end, and return it",
        |id, NoInput {}| Ok(Request::Wait(id.parse()?)),
    );
    api.json_route::<_, Box<Profile>>(
        "GET /jobs/{id}/profile",
        "A job, with the data for its charts",
        |id, zoom: Zoom| Ok(Request::Profile(id.parse()?, zoom.seconds()?)),
    );
    api.text_route("GET /jobs/{id}/script", "A job's script", |id, NoInput {}| {
        Ok(Request::Script(id.parse()?))
    });
    api.text_route("GET /jobs/{id}/output", "The end of a job's log", |id, NoInput {}| {
        Ok(Request::Output(id.parse()?))
    });
    let accepted = json!({"202": {
        "description": "The change has been committed. If it came too late to have an effect, a JSON body's `unchanged` says why",
    }});
    api.relay(
        "POST /jobs/{id}/cancel",
        "Stop a job or a step (such as 12.3), or take a job off the queue",
        accepted.clone(),
        |id, NoInput {}| act(JobAction::Cancel, id),
        |response| Ok(acted(response, has_ended)),
    );
    api.relay(
        "POST /jobs/{id}/hold",
        "Keep a job from starting",
        accepted.clone(),
        |id, NoInput {}| act(JobAction::Hold, id),
        |response| Ok(acted(response, has_left_the_queue)),
    );
    api.relay(
        "POST /jobs/{id}/release",
        "Let a held job start",
        accepted.clone(),
        |id, NoInput {}| act(JobAction::Release, id),
        |response| Ok(acted(response, has_ended)),
    );
    api.relay(
        "POST /jobs/{id}/requeue",
        "Stop a job, and put it back in the queue",
        accepted,
        |id, NoInput {}| act(JobAction::Requeue, id),
        |response| Ok(acted(response, has_ended)),
    );
    api.command_route(
        "POST /jobs/{id}/signal",
        "Send a signal to a job, or to a step (such as 12.3)",
        |id, SignalBody { number, to_script }| {
            act(JobAction::Signal(Signal { number, to_script }), id)
        },
    );
    let series = api.json_responses::<Vec<Series>>();
    api.relay("GET /query", "A metric's series", series, query, |response| {
        Ok(super::series::streamed(Vec::<Series>::from_response(response)?))
    });
}
