//! The Mesos scheduler API. `calls` parses what frameworks send, `events` builds what they receive,
//! and `subscribers` tracks their connections.
//!
//! A framework presents its token when it subscribes, and is identified by its stream id after
//! that.

mod calls;
mod events;
mod subscribers;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anthill_consensus::raft::Consensus;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Address, Name, RandomId};
use anthill_scheduler::{Amount, Event, FrameworkEvent, Offer, TaskLaunch};
use anthill_transport::mesh::Mesh;
use bytes::Bytes;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

use crate::agents::liveness::Liveness;
use crate::auth::Authenticator;
use crate::auth::caller::Caller;
use crate::auth::tokens::TokenPurpose;
use crate::urls::Urls;
use calls::{MIB, OfferResponse, Subscribe, TaskError, TaskInfo, TaskRef};
use events::TaskStage;
use subscribers::{MAX_UNREAD_BATCHES, Subscriber, Subscribers};

pub use calls::MesosCall;
pub use events::MESOS_VERSION;

const CALLS: [&str; 9] = [
    "SUBSCRIBE",
    "ACCEPT",
    "DECLINE",
    "REVIVE",
    "SUPPRESS",
    "KILL",
    "ACKNOWLEDGE",
    "RECONCILE",
    "TEARDOWN",
];
const MAX_ROLE_BYTES: usize = 256;
/// This constant and the next two are each a Mesos task state and its reason.
const INVALID: (&str, &str) = ("TASK_ERROR", "REASON_TASK_INVALID");
const NOT_OFFERED: (&str, &str) = ("TASK_LOST", "REASON_INVALID_OFFERS");
const UNKNOWN: (&str, &str) = ("TASK_LOST", "REASON_RECONCILIATION");

pub enum MesosReply {
    /// The stream's id and its records.
    Subscribed(String, mpsc::Receiver<Bytes>),
    Accepted,
    /// The URL of the leader, which is the only collector that serves frameworks.
    Redirect(String),
    /// The call needs a valid token.
    Unauthorized,
}

fn unsupported<T>(kind: &str) -> Result<T, ApiError> {
    invalid(format!("the call {kind:.70?} is not supported; these are: {}", CALLS.join(", ")))
}

fn invalid<T>(why: impl ToString) -> Result<T, ApiError> {
    Err(ApiError::Invalid(why.to_string()))
}

/// Returns launch requests for the tasks that the offers cover, and error updates for the rest.
fn validate_tasks(
    tasks: &[&TaskInfo],
    offers: &[Offer],
    user: &str,
) -> (Vec<TaskLaunch>, Vec<Value>) {
    let mut left = BTreeMap::<&Name, [f64; 3]>::new();
    for Offer { node, amount, .. } in offers {
        let [cpus, mib, gpus] = left.entry(node).or_default();
        *cpus += amount.cpus as f64;
        *mib += amount.memory_bytes as f64 / MIB;
        *gpus += amount.gpus as f64;
    }
    let mut launches = Vec::new();
    let mut rejections = Vec::new();
    for task in tasks {
        let covered = task.to_launch(user).and_then(|task_launch| {
            let requested = task.requested_resources()?;
            let left = left.get_mut(&task_launch.node).ok_or(TaskError::NoOffer)?;
            if launches.iter().any(|other: &TaskLaunch| other.id == task_launch.id) {
                return Err(TaskError::DuplicateId);
            }
            let requested = [requested[0].ceil(), requested[1], requested[2]];
            // Mesos rounds resources to thousandths, so allow for that error.
            let rest = [0, 1, 2].map(|n| left[n] - requested[n]);
            if !rest.iter().all(|amount| *amount > -0.0005) {
                return Err(TaskError::OverOffer);
            }
            *left = rest;
            Ok(task_launch)
        });
        match covered {
            Ok(task_launch) => launches.push(task_launch),
            Err(why) => rejections.push(events::unknown_task_update(
                &task.task_id.value,
                task.node().as_ref(),
                INVALID,
                &why.to_string(),
            )),
        }
    }
    (launches, rejections)
}

/// Answers frameworks' calls, and sends them offers and updates.
pub(crate) struct MesosService {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) urls: Arc<Urls>,
    pub(crate) auth: Arc<Authenticator>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) frameworks: Subscribers,
}

impl MesosService {
    pub(crate) async fn handle_mesos(
        &self,
        call: MesosCall,
        token: Option<&str>,
        stream: Option<&str>,
    ) -> Result<MesosReply, ApiError> {
        let kind = call.kind.as_str();
        if !CALLS.contains(&kind) {
            return unsupported(kind);
        }
        if self.consensus.leading_since().is_none() {
            let leader = self.consensus.leader().filter(|leader| leader != self.mesh.own_name());
            let url = leader.and_then(|name| {
                Some(self.urls.collector(self.mesh.settings().collectors.get(&name)?))
            });
            let url =
                url.ok_or_else(|| ApiError::NotNow("there is no leader at present".into()))?;
            return Ok(MesosReply::Redirect(url));
        }
        let missing =
            || ApiError::Invalid(format!("{kind} needs the field {}", kind.to_lowercase()));
        if kind == "SUBSCRIBE" {
            let Some((token, caller)) =
                token.and_then(|it| Some((it, self.auth.authenticate(TokenPurpose::Api, it)?)))
            else {
                return Ok(MesosReply::Unauthorized);
            };
            self.auth.authorize_framework(&caller)?;
            let mut subscribe = call.subscribe.ok_or_else(missing)?;
            subscribe.framework_info.id = subscribe.framework_info.id.or(call.framework_id);
            return self.subscribe(caller, token, subscribe).await;
        }
        let id = call.framework_id.and_then(|id| id.number());
        // Compare digests, so that the comparison's timing reveals nothing about the stream id.
        let hash = |text: &str| digest(&SHA256, text.as_bytes()).as_ref().to_vec();
        let own =
            id.and_then(|id| Some(hash(&self.frameworks.table.lock().connected.get(&id)?.stream)));
        let Some(id) = id.filter(|_| own.is_some() && own == stream.map(hash)) else {
            return forbidden(
                "the framework is not subscribed with that framework_id and Mesos-Stream-Id",
            );
        };
        // The token may have been revoked since the framework subscribed.
        let token = self.frameworks.table.lock().connected.get(&id).map(|one| one.token.clone());
        let Some(caller) =
            token.and_then(|token| self.auth.authenticate(TokenPurpose::Api, &token))
        else {
            return Ok(MesosReply::Unauthorized);
        };
        self.auth.authorize_framework(&caller)?;
        tracing::debug!(framework = %id, kind, user = caller.name(), "a framework has called");
        match kind {
            "ACCEPT" => {
                let response = call.accept.ok_or_else(missing)?;
                let tasks = response.operations.iter().flat_map(|one| &one.launch.task_infos);
                let nodes: Vec<Name> = tasks.filter_map(TaskInfo::node).collect();
                self.auth.check_nodes_open(&caller, nodes.iter())?;
                self.respond_to_offers(&caller, id, response).await?
            }
            "DECLINE" => {
                let mut response = call.decline.ok_or_else(missing)?;
                response.operations.clear();
                self.respond_to_offers(&caller, id, response).await?
            }
            "REVIVE" => self.frameworks.table.lock().allocator.revive(id),
            "SUPPRESS" => self.frameworks.table.lock().allocator.suppress(id),
            "KILL" => {
                let task = call.kill.ok_or_else(missing)?.task_id.value;
                if self
                    .consensus
                    .scheduler()
                    .frameworks()
                    .get(&id)
                    .is_some_and(|it| it.tasks.contains_key(&task))
                {
                    self.commit_framework_event(id, FrameworkEvent::Kill(task)).await?;
                } else {
                    self.reconcile(id, vec![task]);
                }
            }
            "ACKNOWLEDGE" => self.acknowledge(id, call.acknowledge.ok_or_else(missing)?).await?,
            "RECONCILE" => {
                // Catch up first. Otherwise a task whose launch an earlier leader left half
                // committed would be reported as lost.
                self.consensus.catch_up().await?;
                let tasks = call.reconcile.unwrap_or_default().tasks.into_iter();
                self.reconcile(id, tasks.map(|task| task.task_id.value).collect())
            }
            "TEARDOWN" => self.commit_framework_event(id, FrameworkEvent::Remove).await?,
            _ => return unsupported(kind),
        }
        self.frameworks.wakeup.notify_one();
        Ok(MesosReply::Accepted)
    }

    async fn commit_framework_event(
        &self,
        id: RandomId,
        event: FrameworkEvent,
    ) -> Result<(), ApiError> {
        self.consensus.commit(Event::Framework(id, event)).await.map(drop)
    }

    fn send_to_framework(&self, id: RandomId, events: Vec<Value>) {
        let mut table = self.frameworks.table.lock();
        if let Some(one) = table.connected.get_mut(&id).filter(|_| !events.is_empty()) {
            one.send(events.clone());
        }
    }

    async fn subscribe(
        &self,
        caller: Caller,
        token: &str,
        asked: Subscribe,
    ) -> Result<MesosReply, ApiError> {
        let Subscribe { framework_info: info, suppressed_roles, .. } = asked;
        let roles: Vec<String> = info.roles.into_iter().chain(info.role).collect();
        let role = roles.first().cloned().unwrap_or("*".into());
        if roles.iter().any(|other| *other != role) || role.len() > MAX_ROLE_BYTES {
            return invalid("a framework has one role, which is the name of an account or *");
        }
        let secret = ring::rand::generate::<[u8; 16]>(&SystemRandom::new());
        let secret = secret
            .map_err(|_| ApiError::NotNow("the system's random number generator failed".into()))?
            .expose();
        let stream = format!("{:032x}", u128::from_be_bytes(secret));
        let (sender, records) = mpsc::channel(MAX_UNREAD_BATCHES);
        let token = token.into();
        let sent_updates = HashMap::new();
        let last_sent_at = Instant::now();
        let mut subscriber = Subscriber {
            stream: stream.clone(),
            token,
            role,
            sender,
            sent_updates,
            last_sent_at,
            is_lost: false,
        };

        let id = match info.id.filter(|id| !id.value.is_empty()) {
            None => RandomId::generate(),
            Some(id) => {
                self.consensus.catch_up().await?;
                let is_own = |id: &RandomId| {
                    self.consensus
                        .scheduler()
                        .frameworks()
                        .get(id)
                        .is_some_and(|it| it.user == caller.user)
                };
                let Some(id) = id.number().filter(is_own) else {
                    subscriber.send(vec![events::error("Framework has been removed")]);
                    return Ok(MesosReply::Subscribed(stream, records));
                };
                id
            }
        };
        let account = if subscriber.role == "*" { String::new() } else { subscriber.role.clone() };
        let failover_seconds = info.failover_timeout as u64;
        self.commit_framework_event(
            id,
            FrameworkEvent::Register {
                name: info.name,
                user: caller.user,
                account,
                failover_seconds,
            },
        )
        .await?;

        let place = Address::from_url(&self.urls.base);
        let (host, port) = place.map_or((String::new(), 0), |place| (place.host, place.port));
        subscriber.send(vec![events::subscribed(id, self.mesh.own_name(), &host, port)]);
        let mut table = self.frameworks.table.lock();
        table.allocator.join(id, info.capabilities.iter().any(|one| one.kind == "GPU_RESOURCES"));
        if !suppressed_roles.is_empty() {
            table.allocator.suppress(id);
        }
        if let Some(mut former) = table.connected.insert(id, subscriber) {
            former.send(vec![events::error("Framework failed over")]);
        }
        self.frameworks.wakeup.notify_one();
        Ok(MesosReply::Subscribed(stream, records))
    }

    /// Launches tasks on offers, and declines what remains of those offers.
    async fn respond_to_offers(
        &self,
        caller: &Caller,
        id: RandomId,
        response: OfferResponse,
    ) -> Result<(), ApiError> {
        if let Some(other) = response.operations.iter().find(|operation| operation.kind != "LAUNCH")
        {
            return invalid(format!(
                "the operation {:.70?} is not supported; only LAUNCH is",
                other.kind
            ));
        }
        let ids = response.offer_ids.iter().map(|id| id.number().unwrap_or_default()).collect();
        let offers = self.frameworks.table.lock().allocator.accept(id, &ids);
        let (known, new, user) = {
            let scheduler = self.consensus.scheduler();
            let framework = scheduler.frameworks().get(&id);
            let tasks =
                response.operations.iter().flat_map(|operation| &operation.launch.task_infos);
            let (known, new): (Vec<&TaskInfo>, Vec<&TaskInfo>) = tasks.partition(|task| {
                framework.is_some_and(|it| it.tasks.contains_key(&task.task_id.value))
            });
            (known, new, framework.map(|it| it.user.name.clone()).unwrap_or_default())
        };
        let lost = |task: &TaskInfo, why: &str| {
            events::unknown_task_update(&task.task_id.value, task.node().as_ref(), NOT_OFFERED, why)
        };
        let (mut launches, rejections) = if offers.len() == ids.len() {
            validate_tasks(&new, &offers, &user)
        } else {
            (
                Vec::new(),
                new.iter().map(|task| lost(task, "the offer is no longer valid")).collect(),
            )
        };
        let origin = self.auth.origin_to_record(caller);
        for task_launch in launches.iter_mut() {
            task_launch.origin = origin;
        }
        let mut used = BTreeMap::<Name, Amount>::new();
        for TaskLaunch { node, spec, .. } in &launches {
            let requested = &spec.resources;
            let bytes = spec.resources.memory_bytes.unwrap_or(0);
            *used.entry(node.clone()).or_default() += Amount {
                cpus: requested.counted_cpus().into(),
                memory_bytes: bytes as i64,
                gpus: requested.gpus.into(),
            };
        }
        let launched = if launches.is_empty() {
            Ok(())
        } else {
            self.commit_framework_event(id, FrameworkEvent::Launch(launches)).await
        };
        self.frameworks.table.lock().allocator.settle(
            &offers,
            &used,
            response.refuse_ms(),
            Timestamp::now(),
        );
        self.send_to_framework(id, rejections);
        if !known.is_empty() {
            self.reconcile(id, known.iter().map(|task| task.task_id.value.clone()).collect());
        }
        launched
    }

    async fn acknowledge(
        &self,
        id: RandomId,
        TaskRef { task_id, uuid }: TaskRef,
    ) -> Result<(), ApiError> {
        let Some((launch, stage)) = uuid.as_deref().and_then(events::parse_uuid) else {
            return invalid("that is not the uuid of an update");
        };
        if stage == TaskStage::Ended {
            return self
                .commit_framework_event(
                    id,
                    FrameworkEvent::Acknowledge(vec![(task_id.value, launch)]),
                )
                .await;
        }
        let mut table = self.frameworks.table.lock();
        let sent = table.connected.get_mut(&id).and_then(|one| one.sent_updates.get_mut(&launch));
        for (_, sent_at) in sent.into_iter().filter(|(sent, _)| *sent == stage) {
            *sent_at = None;
        }
        Ok(())
    }

    /// Sends the status of the named tasks or, if `names` is empty, of every task that has not
    /// ended.
    fn reconcile(&self, id: RandomId, names: Vec<String>) {
        let updates = {
            let scheduler = self.consensus.scheduler();
            let Some(tasks) = scheduler.frameworks().get(&id).map(|it| &it.tasks) else { return };
            let all = tasks.iter().filter(|(_, task)| names.is_empty() && task.end.is_none());
            let updates =
                all.map(|(name, _)| name).chain(&names).map(|name| match tasks.get(name) {
                    Some(task) => events::status(name, task, events::stage(&scheduler, task), true),
                    None => events::unknown_task_update(name, None, UNKNOWN, "the task is unknown"),
                });
            updates.collect()
        };
        self.send_to_framework(id, updates);
    }
}
