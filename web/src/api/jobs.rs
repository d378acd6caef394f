//! The routes of jobs.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::placement::Kind;
use anthill_protocol::profile::{Profile, Series};
use anthill_protocol::request::{Action, FromResponse, Query, Request};
use anthill_protocol::resources::{Dependency, Resources, Signal};
use anthill_protocol::validation::PRIORITIES;
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, Name, RandomId, units};
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Api, Nothing};
use crate::failure::Failure;
use crate::parameters::{Zoom, parsed, period};

const PATH: &str = "/usr/local/bin:/usr/bin:/bin";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
struct Submission {
    /// The command and its arguments. With a script, only the arguments.
    command: Vec<String>,
    script: Option<String>,
    /// Where it runs. This is required, and absolute.
    folder: String,
    /// All that it gets, besides a plain `PATH` and Anthill's own.
    environment: BTreeMap<String, String>,
    name: Option<String>,
    /// By default `anthill-%j.out`.
    output: Option<String>,
    nodes: Option<u32>,
    tasks: Option<u32>,
    cpus_per_task: Option<u32>,
    max_cpus_per_task: Option<u32>,
    /// On each node.
    memory_bytes: Option<u64>,
    memory_per_cpu_bytes: Option<u64>,
    /// On each node.
    gpus: u32,
    #[schemars(range(min = 1, max = units::LONGEST_SECONDS))]
    time_seconds: Option<u64>,
    on: BTreeSet<Name>,
    features: BTreeSet<String>,
    exclusive: bool,
    partition: String,
    account: String,
    #[schemars(range(min = *PRIORITIES.start(), max = *PRIORITIES.end()))]
    priority: i32,
    /// The one to run in.
    reservation: Option<JobId>,
    workstations: bool,
    kind: Option<Kind>,
    prefer_nodes: BTreeSet<Name>,
    /// It prefers the nodes on which that job wrote.
    near: Option<JobId>,
    prefer_wait_seconds: Option<u64>,
    /// Such as `1-100%10`.
    array: Option<String>,
    /// Such as `ok:12,any:14`.
    after: Option<String>,
    hold: bool,
    /// True is `--requeue`, and false is `--no-requeue`.
    requeue: Option<bool>,
    /// Who is told when it ends: an address, a user's name, or `me`.
    mail: Option<String>,
    /// Repeats with the same number create one job.
    request_id: Option<u64>,
}

/// Case does not count in the name of a partition, an account or a feature.
fn normalised(name: &str) -> String {
    name.trim().to_ascii_lowercase()
}

fn submit(_: &str, job: Submission) -> Result<Request, Failure> {
    let script = job.script.map(|text| text.trim_start_matches('\u{feff}').replace("\r\n", "\n"));
    if script.iter().flat_map(|text| text.lines()).any(|line| line.starts_with("#ANTHILL")) {
        return Err(Failure::bad(
            "directives are read only by `anthill submit`, so give them as fields",
        ));
    }
    if !job.folder.starts_with('/') || script.is_none() && job.command.is_empty() {
        return Err(Failure::bad(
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
    environment.entry("PATH".into()).or_insert(PATH.into());
    let program = Program {
        arguments: arguments.into_iter().map(Into::into).collect(),
        script: script.map(Into::into),
        folder: job.folder.into(),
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
    let (cpus, max_cpus) = (job.cpus_per_task, job.max_cpus_per_task);
    let resources = Resources {
        nodes,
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
    let refused = |name| move |why| Failure::bad(format!("for `{name}`, {why}"));
    let spec = JobSpec {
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
    };
    Ok(Request::Submit {
        id: job.request_id.map_or_else(RandomId::generate, RandomId),
        spec: spec.into(),
    })
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct Signalling {
    #[schemars(range(min = 1, max = 64))]
    number: i32,
    /// Even if a step is running.
    #[serde(default)]
    to_script: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
struct SeriesParameters {
    /// Or several, separated by commas.
    metric: String,
    node: Option<Name>,
    job: Option<JobId>,
    from: Option<String>,
    /// Exclusive.
    to: Option<String>,
    /// Such as `1m`.
    interval: Option<String>,
}

fn query(
    _: &str,
    SeriesParameters { metric, node, job, from, to, interval }: SeriesParameters,
) -> Result<Request, Failure> {
    let ([from, to], interval_seconds) =
        (period(&from, &to, None)?, parsed("interval", &interval, units::parse_duration)?);
    let metrics = metric.split(',').map(|name| name.trim().into()).collect();
    Ok(Request::Query(Query { metrics, node, job, from, to, interval_seconds }))
}

fn act(action: Action, id: &str) -> Result<Request, Failure> {
    Ok(Request::act(action, vec![id.parse()?]))
}

pub(super) fn routes(api: &mut Api) {
    type Job = Box<JobView>;
    api.asks::<_, Job>("POST /jobs", "Submit a job", submit);
    api.asks::<_, Job>("GET /jobs/{id}", "A job, with its findings", |id, Nothing {}| {
        Ok(Request::Job(id.parse()?))
    });
    api.asks::<_, Job>(
        "GET /jobs/{id}/wait",
        "The job when it ends, or after a second",
        |id, Nothing {}| Ok(Request::Wait(id.parse()?)),
    );
    api.asks::<_, Box<Profile>>(
        "GET /jobs/{id}/profile",
        "A job, with what its charts draw",
        |id, zoom: Zoom| Ok(Request::Profile(id.parse()?, zoom.seconds()?)),
    );
    api.reads("GET /jobs/{id}/script", "A job's script", |id, Nothing {}| {
        Ok(Request::Script(id.parse()?))
    });
    api.reads("GET /jobs/{id}/output", "The end of a job's log", |id, Nothing {}| {
        Ok(Request::Output(id.parse()?))
    });
    api.orders(
        "POST /jobs/{id}/cancel",
        "Stop a job, or take it off the queue",
        |id, Nothing {}| act(Action::Cancel, id),
    );
    api.orders("POST /jobs/{id}/hold", "Keep a job from starting", |id, Nothing {}| {
        act(Action::Hold, id)
    });
    api.orders("POST /jobs/{id}/release", "Let a held job start", |id, Nothing {}| {
        act(Action::Release, id)
    });
    api.orders(
        "POST /jobs/{id}/requeue",
        "Stop a job, and put it back in the queue",
        |id, Nothing {}| act(Action::Requeue, id),
    );
    api.orders(
        "POST /jobs/{id}/signal",
        "Send a job a signal",
        |id, Signalling { number, to_script }| {
            act(Action::Signal(Signal { number, to_script }), id)
        },
    );
    let series = api.json_of::<Vec<Series>>();
    api.relay("GET /query", "A metric's series", series, query, |response| {
        Ok(super::series::streamed(Vec::<Series>::from_response(response)?))
    });
}
