//! Builds the events that are sent to Mesos frameworks.

use anthill_protocol::job::{JobState, NODE_OUT_OF_MEMORY};
use anthill_protocol::{Name, RandomId};
use anthill_scheduler::{Offer, Scheduler, Task, TaskEnd};
use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use bytes::Bytes;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::calls::MIB;

pub(super) const HEARTBEAT_SECONDS: u64 = 15;

/// The Mesos release whose API this implements. Clients choose their capabilities by it.
pub const MESOS_VERSION: &str = "1.11.0";

/// A task's progress. Updates for `Running` and `Ended` are resent until the framework acknowledges
/// them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum TaskStage {
    Staging,
    Running,
    Ended,
}

/// Encodes events as RecordIO. A heartbeat is appended, because some clients handle an event only
/// when the next record begins.
pub(super) fn encode_records(events: Vec<Value>) -> Bytes {
    let texts = events.into_iter().chain([json!({"type": "HEARTBEAT"})]).map(|one| one.to_string());
    texts.map(|text| format!("{}\n{text}", text.len())).collect::<String>().into()
}

fn id(value: impl ToString) -> Value {
    json!({"value": value.to_string()})
}

pub(super) fn subscribed(framework: RandomId, leader: &Name, host: &str, port: u16) -> Value {
    let address = json!({"hostname": host, "port": port});
    let master = json!({"id": leader, "ip": 0, "port": port, "hostname": host, "address": address, "version": MESOS_VERSION});
    json!({"type": "SUBSCRIBED", "subscribed": {
        "framework_id": id(framework),
        "heartbeat_interval_seconds": HEARTBEAT_SECONDS,
        "master_info": master,
    }})
}

pub(super) fn error(message: &str) -> Value {
    json!({"type": "ERROR", "error": {"message": message}})
}

pub(super) fn offers(scheduler: &Scheduler, offers: &[Offer], role: &str) -> Value {
    let offer = |offer: &Offer| {
        let amount = offer.amount;
        let allocation = json!({ "role": role });
        let parts = [
            ("cpus", amount.cpus as f64),
            ("mem", amount.memory_bytes as f64 / MIB),
            ("gpus", amount.gpus as f64),
        ];
        let resources = parts.into_iter().filter(|(_, value)| *value > 0.0).map(|(name, value)| {
            json!({"name": name, "type": "SCALAR", "scalar": {"value": value}, "role": "*", "allocation_info": allocation})
        });
        let inventory = scheduler.nodes().get(&offer.node).map(|node| &node.inventory);
        let features = inventory.into_iter().flat_map(|it| &it.features);
        let attributes =
            features.map(|name| json!({"name": name, "type": "TEXT", "text": id(true)}));
        json!({
            "id": id(offer.id),
            "framework_id": id(offer.framework),
            "agent_id": id(&offer.node),
            "hostname": inventory.and_then(|it| it.host.as_deref()).unwrap_or(offer.node.as_str()),
            "resources": resources.collect::<Vec<_>>(),
            "attributes": attributes.collect::<Vec<_>>(),
            "allocation_info": allocation,
        })
    };
    json!({"type": "OFFERS", "offers": {"offers": offers.iter().map(offer).collect::<Vec<_>>()}})
}

pub(super) fn rescind(offer: &Offer) -> Value {
    json!({"type": "RESCIND", "rescind": {"offer_id": id(offer.id)}})
}

pub(super) fn stage(scheduler: &Scheduler, task: &Task) -> TaskStage {
    let job = task.job.and_then(|id| scheduler.jobs().get(&id));
    match (&task.end, job.and_then(|job| job.record.started_at)) {
        (Some(_), _) => TaskStage::Ended,
        (None, Some(_)) => TaskStage::Running,
        (None, None) => TaskStage::Staging,
    }
}

/// Derives an update's uuid. It is the same under every leader, so any leader can process its
/// acknowledgement.
fn uuid(launch: RandomId, stage: TaskStage) -> String {
    BASE64.encode([launch.0, stage as u64].map(u64::to_be_bytes).as_flattened())
}

pub(super) fn parse_uuid(text: &str) -> Option<(RandomId, TaskStage)> {
    let launch = RandomId(u64::from_be_bytes(*BASE64.decode(text).ok()?.first_chunk()?));
    let mut stages = [TaskStage::Running, TaskStage::Ended].into_iter();
    stages.find(|&stage| uuid(launch, stage) == text).map(|stage| (launch, stage))
}

fn update(task: &str, node: Option<&Name>, state: &str, more: Value) -> Value {
    let mut status = more;
    status["task_id"] = id(task);
    status["state"] = state.into();
    status["timestamp"] = (Timestamp::now().as_millisecond() as f64 / 1e3).into();
    if let Some(node) = node {
        status["agent_id"] = id(node);
    }
    json!({"type": "UPDATE", "update": {"status": status}})
}

/// Builds an update for a task that is not in the scheduler's state. It needs no acknowledgement.
pub(super) fn unknown_task_update(
    task: &str,
    node: Option<&Name>,
    (state, reason): (&str, &str),
    message: &str,
) -> Value {
    update(
        task,
        node,
        state,
        json!({"source": "SOURCE_MASTER", "reason": reason, "message": message}),
    )
}

/// Builds a status update for a known task. A reply to a reconciliation needs no acknowledgement.
pub(super) fn status(name: &str, task: &Task, stage: TaskStage, is_reconciliation: bool) -> Value {
    let end = task.end.as_ref().filter(|_| stage == TaskStage::Ended);
    let state = match (stage, end.map(|end| end.state)) {
        (TaskStage::Staging, _) => "TASK_STAGING",
        (_, None) => "TASK_RUNNING",
        _ if task.job.is_none() => "TASK_ERROR",
        (_, Some(JobState::Completed)) => "TASK_FINISHED",
        (_, Some(JobState::Cancelled)) => "TASK_KILLED",
        (_, Some(JobState::NodeFail | JobState::Preempted)) => "TASK_LOST",
        _ => "TASK_FAILED",
    };
    let mut more = if is_reconciliation {
        json!({"source": "SOURCE_MASTER", "reason": "REASON_RECONCILIATION"})
    } else {
        json!({"source": "SOURCE_AGENT", "uuid": uuid(task.launch, stage)})
    };
    if let Some(TaskEnd { message, state, .. }) = end {
        more["message"] = message.as_str().into();
        // Frameworks respond to this reason by requesting more memory, which would not help a task
        // that was killed because its node ran out.
        let is_at_own_limit =
            *state == JobState::OutOfMemory && !message.contains(NODE_OUT_OF_MEMORY);
        if is_at_own_limit && !is_reconciliation {
            more["reason"] = "REASON_CONTAINER_LIMITATION_MEMORY".into();
        }
    }
    if let Some(job) = task.job {
        more["labels"] = json!({"labels": [{"key": "anthill_job", "value": job}]});
    }
    update(name, Some(&task.node), state, more)
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    #[test]
    fn only_a_task_that_reached_its_own_memory_limit_is_told_so() {
        let reason = |message: String| {
            let task = Task {
                launch: RandomId(1),
                job: Some(JobId::new(1)),
                node: "n1".parse().unwrap(),
                end: Some(TaskEnd { state: JobState::OutOfMemory, message, has_run: true }),
            };
            let event = status("task", &task, TaskStage::Ended, false);
            assert_eq!(event["update"]["status"]["state"], "TASK_FAILED");
            event["update"]["status"]["reason"].clone()
        };
        let at_limit = reason("killed at its memory limit of 64 MiB".into());
        assert_eq!(at_limit, "REASON_CONTAINER_LIMITATION_MEMORY");
        assert_eq!(reason(format!("killed because n1 {NODE_OUT_OF_MEMORY}")), Value::Null);
    }
}
