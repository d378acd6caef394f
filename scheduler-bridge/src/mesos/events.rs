//! What frameworks are sent.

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

/// The release of Mesos whose API this follows. Clients choose their capabilities by it.
pub const MESOS_VERSION: &str = "1.11.0";

/// How far a task has got. A framework is told of the last two until it acknowledges them.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Stage {
    Staging,
    Running,
    Ended,
}

/// In RecordIO. A heartbeat comes last, since some clients handle an event only when the next
/// record begins.
pub(super) fn records(events: Vec<Value>) -> Bytes {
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
        let (amount, allocation) = (offer.amount, json!({ "role": role }));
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

pub(super) fn stage(scheduler: &Scheduler, task: &Task) -> Stage {
    let job = task.job.and_then(|id| scheduler.jobs().get(&id));
    match (&task.end, job.and_then(|job| job.record.started_at)) {
        (Some(_), _) => Stage::Ended,
        (None, Some(_)) => Stage::Running,
        (None, None) => Stage::Staging,
    }
}

/// The same under every leader, so that any of them understands its acknowledgement.
fn uuid(launch: RandomId, stage: Stage) -> String {
    BASE64.encode([launch.0, stage as u64].map(u64::to_be_bytes).as_flattened())
}

pub(super) fn read_uuid(text: &str) -> Option<(RandomId, Stage)> {
    let launch = RandomId(u64::from_be_bytes(*BASE64.decode(text).ok()?.first_chunk()?));
    let mut stages = [Stage::Running, Stage::Ended].into_iter();
    stages.find(|&stage| uuid(launch, stage) == text).map(|stage| (launch, stage))
}

fn update(task: &str, node: Option<&Name>, state: &str, more: Value) -> Value {
    let mut status = more;
    (status["task_id"], status["state"]) = (id(task), state.into());
    status["timestamp"] = (Timestamp::now().as_millisecond() as f64 / 1e3).into();
    node.into_iter().for_each(|node| status["agent_id"] = id(node));
    json!({"type": "UPDATE", "update": {"status": status}})
}

/// Of a task that is not in the books. It needs no acknowledgement.
pub(super) fn verdict(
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

/// An answer to a question needs no acknowledgement either.
pub(super) fn status(name: &str, task: &Task, stage: Stage, is_answer: bool) -> Value {
    let end = task.end.as_ref().filter(|_| stage == Stage::Ended);
    let state = match (stage, end.map(|end| end.state)) {
        (Stage::Staging, _) => "TASK_STAGING",
        (_, None) => "TASK_RUNNING",
        _ if task.job.is_none() => "TASK_ERROR",
        (_, Some(JobState::Completed)) => "TASK_FINISHED",
        (_, Some(JobState::Cancelled)) => "TASK_KILLED",
        (_, Some(JobState::NodeFail | JobState::Preempted)) => "TASK_LOST",
        _ => "TASK_FAILED",
    };
    let mut more = match is_answer {
        true => json!({"source": "SOURCE_MASTER", "reason": "REASON_RECONCILIATION"}),
        false => json!({"source": "SOURCE_AGENT", "uuid": uuid(task.launch, stage)}),
    };
    if let Some(TaskEnd { message, state, .. }) = end {
        more["message"] = message.as_str().into();
        // Frameworks answer this reason by asking for more memory, which would not help a task
        // that was killed because its node had none left.
        let is_at_own_limit =
            *state == JobState::OutOfMemory && !message.contains(NODE_OUT_OF_MEMORY);
        if is_at_own_limit && !is_answer {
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
            let event = status("task", &task, Stage::Ended, false);
            assert_eq!(event["update"]["status"]["state"], "TASK_FAILED");
            event["update"]["status"]["reason"].clone()
        };
        let at_limit = reason("killed at its memory limit of 64 MiB".into());
        assert_eq!(at_limit, "REASON_CONTAINER_LIMITATION_MEMORY");
        assert_eq!(reason(format!("killed because n1 {NODE_OUT_OF_MEMORY}")), Value::Null);
    }
}
