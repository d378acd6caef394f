//! Parses the calls of Mesos's v1 scheduler API, and converts a Mesos task into a job.

use std::collections::BTreeMap;

use anthill_protocol::job::resources::{MIN_MEMORY_BYTES, Resources};
use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::rpc::validation::{self, InvalidValue};
use anthill_protocol::{Name, RandomId};
use anthill_scheduler::TaskLaunch;
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";
const MAX_TASK_ID_BYTES: usize = 255;
pub(super) const MIB: f64 = (1 << 20) as f64;

/// Treats `null` as an unset field, as Mesos does. mesos-go sends `null` for an empty list.
fn null_as_default<'de, D, T>(field: D) -> Result<T, D::Error>
where
    D: Deserializer<'de>,
    T: Default + Deserialize<'de>,
{
    Ok(Option::deserialize(field)?.unwrap_or_default())
}

#[derive(Debug, Clone, Default, Deserialize)]
pub(super) struct Id {
    pub(super) value: String,
}

impl Id {
    /// Parses an id that Anthill issued.
    pub(super) fn number(&self) -> Option<RandomId> {
        u64::from_str_radix(&self.value, 16).ok().map(RandomId)
    }
}

/// A call from a framework. Unknown fields are ignored, just as Mesos ignores those of later
/// versions.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct MesosCall {
    #[serde(rename = "type", deserialize_with = "null_as_default")]
    pub(super) kind: String,
    pub(super) framework_id: Option<Id>,
    pub(super) subscribe: Option<Subscribe>,
    pub(super) accept: Option<OfferResponse>,
    pub(super) decline: Option<OfferResponse>,
    pub(super) kill: Option<TaskRef>,
    pub(super) acknowledge: Option<TaskRef>,
    pub(super) reconcile: Option<Reconcile>,
}

impl MesosCall {
    /// Returns the secret from the subscription's credentials, which is where the mesoshttp client
    /// puts it.
    pub fn secret(&self) -> Option<&str> {
        Some(&self.subscribe.as_ref()?.credentials.first()?.secret)
    }
}

#[derive(Debug, Deserialize)]
pub(super) struct Subscribe {
    pub(super) framework_info: FrameworkInfo,
    #[serde(default, deserialize_with = "null_as_default")]
    pub(super) suppressed_roles: Vec<String>,
    #[serde(default, deserialize_with = "null_as_default")]
    credentials: Vec<Credential>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Credential {
    #[serde(deserialize_with = "null_as_default")]
    secret: String,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct FrameworkInfo {
    pub(super) id: Option<Id>,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) name: String,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) failover_timeout: f64,
    pub(super) role: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) roles: Vec<String>,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) capabilities: Vec<Capability>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Capability {
    #[serde(rename = "type", deserialize_with = "null_as_default")]
    pub(super) kind: String,
}

/// A framework's response to offers.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct OfferResponse {
    #[serde(deserialize_with = "null_as_default")]
    pub(super) offer_ids: Vec<Id>,
    #[serde(deserialize_with = "null_as_default")]
    pub(super) operations: Vec<Operation>,
    filters: Option<Filters>,
}

impl OfferResponse {
    /// Returns how long to withhold declined resources. As in Mesos, the default is five seconds
    /// and the maximum is a year.
    pub(super) fn refuse_ms(&self) -> i64 {
        let asked = self.filters.as_ref().and_then(|filters| filters.refuse_seconds);
        (asked.filter(|seconds| *seconds >= 0.0).unwrap_or(5.0).min(31_536_000.0) * 1e3) as i64
    }
}

#[derive(Debug, Deserialize)]
struct Filters {
    refuse_seconds: Option<f64>,
}

#[derive(Debug, Deserialize)]
pub(super) struct Operation {
    #[serde(rename = "type")]
    pub(super) kind: String,
    #[serde(default, deserialize_with = "null_as_default")]
    pub(super) launch: Launch,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Launch {
    #[serde(deserialize_with = "null_as_default")]
    pub(super) task_infos: Vec<TaskInfo>,
}

#[derive(Debug, Deserialize)]
pub(super) struct TaskRef {
    pub(super) task_id: Id,
    pub(super) uuid: Option<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub(super) struct Reconcile {
    #[serde(deserialize_with = "null_as_default")]
    pub(super) tasks: Vec<TaskRef>,
}

#[derive(Debug, Deserialize)]
pub(super) struct TaskInfo {
    #[serde(default, deserialize_with = "null_as_default")]
    name: String,
    pub(super) task_id: Id,
    agent_id: Option<Id>,
    /// The name of `agent_id` before version 1 of the API.
    slave_id: Option<Id>,
    #[serde(default, deserialize_with = "null_as_default")]
    resources: Vec<Resource>,
    command: Option<Command>,
    executor: Option<IgnoredAny>,
    container: Option<IgnoredAny>,
    health_check: Option<IgnoredAny>,
}

#[derive(Debug, Deserialize)]
struct Resource {
    name: String,
    scalar: Option<Scalar>,
}

#[derive(Debug, Deserialize)]
struct Scalar {
    value: f64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Command {
    shell: Option<bool>,
    #[serde(deserialize_with = "null_as_default")]
    value: String,
    #[serde(deserialize_with = "null_as_default")]
    arguments: Vec<String>,
    #[serde(deserialize_with = "null_as_default")]
    environment: Environment,
    user: Option<String>,
    #[serde(deserialize_with = "null_as_default")]
    uris: Vec<IgnoredAny>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
struct Environment {
    #[serde(deserialize_with = "null_as_default")]
    variables: Vec<Variable>,
}

#[derive(Debug, Deserialize)]
struct Variable {
    name: String,
    /// The value, or `None` for a secret.
    value: Option<String>,
}

/// Why a framework's task cannot be launched.
#[derive(Debug, thiserror::Error)]
pub(super) enum TaskError {
    #[error("it asks for {0:.70} that was not offered")]
    UnknownResource(String),
    /// The task's description is incomplete, or uses a feature of Mesos that Anthill lacks.
    #[error("{0}")]
    Unacceptable(&'static str),
    #[error(transparent)]
    InvalidJob(#[from] InvalidValue),
    #[error("none of the offers is for its agent")]
    NoOffer,
    #[error("another task in this call has its id")]
    DuplicateId,
    #[error("it asks for more than was offered, with each task's CPUs rounded up")]
    OverOffer,
}

impl TaskInfo {
    pub(super) fn node(&self) -> Option<Name> {
        self.agent_id.as_ref().or(self.slave_id.as_ref())?.value.parse().ok()
    }

    /// Returns the CPUs, MiB of memory and GPUs that the task requests.
    pub(super) fn requested_resources(&self) -> Result<[f64; 3], TaskError> {
        let mut sums = [0.0; 3];
        for Resource { name, scalar } in &self.resources {
            let value = scalar.as_ref().map(|it| it.value).filter(|value| *value >= 0.0);
            match (["cpus", "mem", "gpus"].iter().position(|known| known == name), value) {
                (Some(place), Some(value)) => sums[place] += value,
                (None, Some(0.0)) => {}
                _ => return Err(TaskError::UnknownResource(name.clone())),
            }
        }
        match sums {
            [0.0, ..] | [_, 0.0, _] => Err(TaskError::Unacceptable("it must ask for cpus and mem")),
            [.., gpus] if gpus.fract() != 0.0 => {
                Err(TaskError::Unacceptable("gpus must be a whole number"))
            }
            _ => Ok(sums),
        }
    }

    /// Converts the task into a launch request. Jobs hold whole CPUs, so a fraction is rounded up.
    pub(super) fn to_launch(&self, user: &str) -> Result<TaskLaunch, TaskError> {
        let [cpus, mib, gpus] = self.requested_resources()?;
        let id = &self.task_id.value;
        let command = self.command.as_ref().filter(|command| !command.value.is_empty());
        let faults = [
            (!(1..=MAX_TASK_ID_BYTES).contains(&id.len()), "its id must have 1 to 255 bytes"),
            (self.executor.is_some(), "executors are not supported; give a command"),
            (self.container.is_some(), "containers are not supported"),
            (self.health_check.is_some(), "health checks are not supported"),
            (command.is_some_and(|it| !it.uris.is_empty()), "uris are not fetched"),
            (
                command.and_then(|it| it.user.as_ref()).is_some_and(|other| other != user),
                "it can only run as the token's user",
            ),
        ];
        if let Some((_, why)) = faults.into_iter().find(|(is_wrong, _)| *is_wrong) {
            return Err(TaskError::Unacceptable(why));
        }
        let Command { shell, value, arguments, environment, .. } =
            command.ok_or(TaskError::Unacceptable("it has no command"))?;
        let arguments = match shell {
            // The first argument is `argv[0]`, which `value` replaces.
            Some(false) => {
                [value].into_iter().chain(arguments.iter().skip(1)).map(Into::into).collect()
            }
            _ => ["/bin/sh", "-c", value].map(Into::into).into(),
        };
        let mut variables =
            BTreeMap::from([("PATH", DEFAULT_PATH), ("USER", user), ("MESOS_TASK_ID", id)]);
        for Variable { name, value } in &environment.variables {
            variables.insert(
                name,
                value.as_ref().ok_or(TaskError::Unacceptable("secrets are not supported"))?,
            );
        }
        let program = Program {
            arguments,
            umask: 0o022,
            environment: variables
                .into_iter()
                .map(|(name, value)| (name.into(), value.into()))
                .collect(),
            output: Some("stdout".into()),
            ..Program::default()
        };
        let resources = Resources {
            cpus: Some(cpus.ceil() as u32),
            memory_bytes: Some(((mib * MIB) as u64).max(MIN_MEMORY_BYTES)),
            gpus: gpus as u32,
            ..Resources::default()
        };
        let name = if self.name.is_empty() { id } else { &self.name }.clone();
        let spec = JobSpec { name, resources, program: program.into(), ..JobSpec::default() };
        validation::job(&spec)?;
        Ok(TaskLaunch {
            id: id.clone(),
            launch: RandomId::generate(),
            node: self.node().ok_or(TaskError::Unacceptable("it names no agent"))?,
            spec,
            origin: None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn null_is_unset_in_every_field_that_may_be_left_out() {
        let call = r#"{"type": "ACCEPT", "framework_id": null, "kill": null, "reconcile": {"tasks": null},
            "subscribe": {"suppressed_roles": null, "credentials": [{"secret": null}], "framework_info": {"id": null,
                "name": null, "failover_timeout": null, "roles": null, "capabilities": [{"type": null}]}},
            "decline": {"offer_ids": null, "operations": [{"type": "LAUNCH", "launch": null}], "filters": null},
            "accept": {"operations": [{"type": "LAUNCH", "launch": {"task_infos": null}}, {"type": "LAUNCH", "launch": {"task_infos": [
                {"task_id": {"value": "0"}, "resources": null, "command": {"value": null, "environment": null}},
                {"name": null, "task_id": {"value": "1"}, "agent_id": {"value": "n1"}, "executor": null, "container": null,
                 "resources": [{"name": "cpus", "scalar": {"value": 1}}, {"name": "mem", "scalar": {"value": 64}}],
                 "command": {"value": "true", "uris": null, "arguments": null, "environment": {"variables": null}}}]}}]}}"#;
        let call: MesosCall = serde_json::from_str(call).unwrap();
        let task = &call.accept.unwrap().operations[1].launch.task_infos[1];
        assert_eq!(task.to_launch("u1").unwrap().spec.name, "1");
    }

    #[test]
    fn fuzzed_tasks_are_converted_or_rejected() {
        let seed = r#"{"name": "a", "task_id": {"value": "1"}, "agent_id": {"value": "n1"}, "command": {"value": "true"},
            "resources": [{"name": "cpus", "scalar": {"value": 1.5}}, {"name": "mem", "scalar": {"value": 64}}]}"#;
        anthill_fuzz::fuzz(&[seed], |bytes| {
            let launch = serde_json::from_slice(bytes)
                .ok()
                .and_then(|task: TaskInfo| task.to_launch("u1").ok());
            launch.inspect(|launch| assert!(launch.spec.resources.cpus > Some(0))).is_some()
        });
    }
}
