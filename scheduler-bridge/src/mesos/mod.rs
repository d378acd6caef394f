//! The front for Mesos's frameworks. It turns their `calls` into decisions, and its `subscribers`
//! get the `events`.
//!
//! A framework shows its token when it subscribes, and is then known by its stream's id.

mod calls;
mod events;
mod subscribers;

use std::collections::{BTreeMap, HashMap};

use anthill_protocol::request::Refusal;
use anthill_protocol::view::FrameworkView;
use anthill_protocol::{Address, Name, RandomId};
use anthill_scheduler::{Amount, Event, FrameworkEvent, Offer, TaskOrder};
use bytes::Bytes;
use jiff::Timestamp;
use ring::digest::{SHA256, digest};
use ring::rand::SystemRandom;
use serde_json::Value;
use tokio::sync::mpsc;
use tokio::time::Instant;

pub use self::calls::MesosCall;
use self::calls::{Answer, MIB, OfTask, Subscribe, TaskInfo};
pub use self::events::MESOS_VERSION;
use self::events::Stage;
pub(crate) use self::subscribers::Subscribers;
use self::subscribers::{BACKLOG, Subscriber};
use crate::door::forbidden;
use crate::{Bridge, Caller, Purpose};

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
/// Each is a task's state, with the reason for it.
const INVALID: (&str, &str) = ("TASK_ERROR", "REASON_TASK_INVALID");
const NOT_OFFERED: (&str, &str) = ("TASK_LOST", "REASON_INVALID_OFFERS");
const UNKNOWN: (&str, &str) = ("TASK_LOST", "REASON_RECONCILIATION");

pub enum MesosReply {
    /// The stream's id, and its records.
    Subscribed(String, mpsc::Receiver<Bytes>),
    Accepted,
    /// Where the leader's pages are.
    Redirect(String),
    /// It needs a valid token.
    Unknown,
}

fn unsupported<T>(kind: &str) -> Result<T, Refusal> {
    invalid(format!("the call {kind:.70?} is not supported; these are: {}", CALLS.join(", ")))
}

fn invalid<T>(why: impl ToString) -> Result<T, Refusal> {
    Err(Refusal::Invalid(why.to_string()))
}

/// The orders for the tasks that the offers cover, and the verdicts on the rest.
fn sort_out(tasks: &[&TaskInfo], offers: &[Offer], user: &str) -> (Vec<TaskOrder>, Vec<Value>) {
    let mut left = BTreeMap::<&Name, [f64; 3]>::new();
    for Offer { node, amount, .. } in offers {
        let [cpus, mib, gpus] = left.entry(node).or_default();
        *cpus += amount.cpus as f64;
        *mib += amount.memory_bytes as f64 / MIB;
        *gpus += amount.gpus as f64;
    }
    let (mut orders, mut verdicts) = (Vec::new(), Vec::new());
    for task in tasks {
        let covered = task.order(user).and_then(|order| {
            let (asks, left) =
                (task.asks()?, left.get_mut(&order.node).ok_or("no offer is of its agent")?);
            (!orders.iter().any(|other: &TaskOrder| other.id == order.id))
                .then_some(())
                .ok_or("another task in this call has its id")?;
            let asks = [asks[0].ceil(), asks[1], asks[2]];
            // Mesos counts in thousandths.
            let rest = [0, 1, 2].map(|n| left[n] - asks[n]);
            *left = Some(rest)
                .filter(|it| it.iter().all(|n| *n > -0.0005))
                .ok_or("it asks for more than was offered, with each task's CPUs rounded up")?;
            Ok(order)
        });
        match covered {
            Ok(order) => orders.push(order),
            Err(why) => verdicts.push(events::verdict(
                &task.task_id.value,
                task.node().as_ref(),
                INVALID,
                &why,
            )),
        }
    }
    (orders, verdicts)
}

impl Bridge {
    pub async fn handle_mesos(
        &self,
        call: MesosCall,
        token: Option<&str>,
        stream: Option<&str>,
    ) -> Result<MesosReply, Refusal> {
        let kind = call.kind.as_str();
        if !CALLS.contains(&kind) {
            return unsupported(kind);
        }
        if self.decisions.leading_since().is_none() {
            let leader = self.decisions.leader().filter(|leader| leader != self.us());
            let url =
                leader.and_then(|name| Some(self.url_of(self.settings().collectors.get(&name)?)));
            let url = url.ok_or_else(|| Refusal::NotNow("there is no leader at present".into()))?;
            return Ok(MesosReply::Redirect(url));
        }
        let missing =
            || Refusal::Invalid(format!("{kind} needs the field {}", kind.to_lowercase()));
        if kind == "SUBSCRIBE" {
            let Some((token, caller)) =
                token.and_then(|it| Some((it, self.authenticate(Purpose::Api, it)?)))
            else {
                return Ok(MesosReply::Unknown);
            };
            self.authorize_framework(&caller)?;
            let mut subscribe = call.subscribe.ok_or_else(missing)?;
            subscribe.framework_info.id = subscribe.framework_info.id.or(call.framework_id);
            return self.subscribe(caller, token, subscribe).await;
        }
        let id = call.framework_id.and_then(|id| id.number());
        // How long it takes to compare two digests tells nothing of the id.
        let hash = |text: &str| digest(&SHA256, text.as_bytes()).as_ref().to_vec();
        let own =
            id.and_then(|id| Some(hash(&self.frameworks.floor.lock().connected.get(&id)?.stream)));
        let Some(id) = id.filter(|_| own.is_some() && own == stream.map(hash)) else {
            return forbidden(
                "the framework is not subscribed with that framework_id and Mesos-Stream-Id",
            );
        };
        // The token may have been revoked since the framework subscribed.
        let token = self.frameworks.floor.lock().connected.get(&id).map(|one| one.token.clone());
        let Some(caller) = token.and_then(|token| self.authenticate(Purpose::Api, &token)) else {
            return Ok(MesosReply::Unknown);
        };
        self.authorize_framework(&caller)?;
        match kind {
            "ACCEPT" => {
                let answer = call.accept.ok_or_else(missing)?;
                let tasks = answer.operations.iter().flat_map(|one| &one.launch.task_infos);
                let nodes: Vec<Name> = tasks.filter_map(TaskInfo::node).collect();
                self.check_nodes_open(&caller, nodes.iter())?;
                self.answer(&caller, id, answer).await?
            }
            "DECLINE" => {
                let mut answer = call.decline.ok_or_else(missing)?;
                answer.operations.clear();
                self.answer(&caller, id, answer).await?
            }
            "REVIVE" => self.frameworks.floor.lock().market.revive(id),
            "SUPPRESS" => self.frameworks.floor.lock().market.suppress(id),
            "KILL" => {
                let task = call.kill.ok_or_else(missing)?.task_id.value;
                if self
                    .decisions
                    .scheduler()
                    .frameworks()
                    .get(&id)
                    .is_some_and(|it| it.tasks.contains_key(&task))
                {
                    self.decide_for(id, FrameworkEvent::Kill(task)).await?;
                } else {
                    self.reconcile(id, vec![task]);
                }
            }
            "ACKNOWLEDGE" => self.acknowledge(id, call.acknowledge.ok_or_else(missing)?).await?,
            "RECONCILE" => {
                // Or a task whose launch an earlier leader left half committed would be called lost.
                self.decisions.catch_up().await?;
                let tasks = call.reconcile.unwrap_or_default().tasks.into_iter();
                self.reconcile(id, tasks.map(|task| task.task_id.value).collect())
            }
            "TEARDOWN" => self.decide_for(id, FrameworkEvent::Remove).await?,
            _ => return unsupported(kind),
        }
        self.frameworks.stir.notify_one();
        Ok(MesosReply::Accepted)
    }

    async fn decide_for(&self, id: RandomId, event: FrameworkEvent) -> Result<(), Refusal> {
        self.decisions.commit(Event::Framework(id, event)).await.map(drop)
    }

    fn tell_framework(&self, id: RandomId, events: Vec<Value>) {
        let mut floor = self.frameworks.floor.lock();
        floor
            .connected
            .get_mut(&id)
            .filter(|_| !events.is_empty())
            .into_iter()
            .for_each(|one| one.send(events.clone()));
    }

    async fn subscribe(
        &self,
        caller: Caller,
        token: &str,
        asked: Subscribe,
    ) -> Result<MesosReply, Refusal> {
        let Subscribe { framework_info: info, suppressed_roles, .. } = asked;
        let roles: Vec<String> = info.roles.into_iter().chain(info.role).collect();
        let role = roles.first().cloned().unwrap_or("*".into());
        if roles.iter().any(|other| *other != role) || role.len() > MAX_ROLE_BYTES {
            return invalid("a framework has one role, which is the name of an account or *");
        }
        let secret = ring::rand::generate::<[u8; 16]>(&SystemRandom::new());
        let secret = secret.map_err(|_| Refusal::NotNow("there is no randomness".into()))?.expose();
        let (stream, (line, records)) =
            (format!("{:032x}", u128::from_be_bytes(secret)), mpsc::channel(BACKLOG));
        let (token, told, spoke_at) = (token.into(), HashMap::new(), Instant::now());
        let mut subscriber = Subscriber {
            stream: stream.clone(),
            token,
            role,
            line,
            told,
            spoke_at,
            is_lost: false,
        };

        let id = match info.id.filter(|id| !id.value.is_empty()) {
            None => RandomId::generate(),
            Some(id) => {
                self.decisions.catch_up().await?;
                let is_own = |id: &RandomId| {
                    self.decisions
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
        self.decide_for(
            id,
            FrameworkEvent::Register {
                name: info.name,
                user: caller.user,
                account,
                failover_seconds,
            },
        )
        .await?;

        let place = Address::of_url(&self.url);
        let (host, port) = place.map_or((String::new(), 0), |place| (place.host, place.port));
        subscriber.send(vec![events::subscribed(id, self.us(), &host, port)]);
        let mut floor = self.frameworks.floor.lock();
        floor.market.join(id, info.capabilities.iter().any(|one| one.kind == "GPU_RESOURCES"));
        if !suppressed_roles.is_empty() {
            floor.market.suppress(id);
        }
        if let Some(mut former) = floor.connected.insert(id, subscriber) {
            former.send(vec![events::error("Framework failed over")]);
        }
        self.frameworks.stir.notify_one();
        Ok(MesosReply::Subscribed(stream, records))
    }

    /// Launches tasks on offers, and declines the rest of them.
    async fn answer(&self, caller: &Caller, id: RandomId, answer: Answer) -> Result<(), Refusal> {
        if let Some(other) = answer.operations.iter().find(|operation| operation.kind != "LAUNCH") {
            return invalid(format!(
                "the operation {:.70?} is not supported; only LAUNCH is",
                other.kind
            ));
        }
        let ids = answer.offer_ids.iter().map(|id| id.number().unwrap_or_default()).collect();
        let offers = self.frameworks.floor.lock().market.spend(id, &ids);
        let (known, new, user) = {
            let scheduler = self.decisions.scheduler();
            let framework = scheduler.frameworks().get(&id);
            let tasks = answer.operations.iter().flat_map(|operation| &operation.launch.task_infos);
            let (known, new): (Vec<&TaskInfo>, Vec<&TaskInfo>) = tasks.partition(|task| {
                framework.is_some_and(|it| it.tasks.contains_key(&task.task_id.value))
            });
            (known, new, framework.map(|it| it.user.name.clone()).unwrap_or_default())
        };
        let lost = |task: &TaskInfo, why: &str| {
            events::verdict(&task.task_id.value, task.node().as_ref(), NOT_OFFERED, why)
        };
        let (mut orders, verdicts) = match offers.len() == ids.len() {
            true => sort_out(&new, &offers, &user),
            false => (
                Vec::new(),
                new.iter().map(|task| lost(task, "the offer is no longer valid")).collect(),
            ),
        };
        let origin = self.origin_of(caller);
        orders.iter_mut().for_each(|order| order.origin = Some(origin));
        let mut used = BTreeMap::<Name, Amount>::new();
        for TaskOrder { node, spec, .. } in &orders {
            let (wanted, bytes) = (&spec.resources, spec.resources.memory_bytes.unwrap_or(0));
            *used.entry(node.clone()).or_default() += Amount {
                cpus: wanted.counted_cpus().into(),
                memory_bytes: bytes as i64,
                gpus: wanted.gpus.into(),
            };
        }
        let launched = match orders.is_empty() {
            true => Ok(()),
            false => self.decide_for(id, FrameworkEvent::Launch(orders)).await,
        };
        self.frameworks.floor.lock().market.settle(
            &offers,
            &used,
            answer.refuse_ms(),
            Timestamp::now(),
        );
        self.tell_framework(id, verdicts);
        if !known.is_empty() {
            self.reconcile(id, known.iter().map(|task| task.task_id.value.clone()).collect());
        }
        launched
    }

    async fn acknowledge(
        &self,
        id: RandomId,
        OfTask { task_id, uuid }: OfTask,
    ) -> Result<(), Refusal> {
        let Some((launch, stage)) = uuid.as_deref().and_then(events::read_uuid) else {
            return invalid("that is not the uuid of an update");
        };
        if stage == Stage::Ended {
            return self
                .decide_for(id, FrameworkEvent::Acknowledge(vec![(task_id.value, launch)]))
                .await;
        }
        let mut floor = self.frameworks.floor.lock();
        let told = floor.connected.get_mut(&id).and_then(|one| one.told.get_mut(&launch));
        told.into_iter()
            .filter(|(told, _)| *told == stage)
            .for_each(|(_, sent_at)| *sent_at = None);
        Ok(())
    }

    /// With no names, tells of every task that has yet to end.
    fn reconcile(&self, id: RandomId, names: Vec<String>) {
        let updates = {
            let scheduler = self.decisions.scheduler();
            let Some(tasks) = scheduler.frameworks().get(&id).map(|it| &it.tasks) else { return };
            let all = tasks.iter().filter(|(_, task)| names.is_empty() && task.end.is_none());
            let updates =
                all.map(|(name, _)| name).chain(&names).map(|name| match tasks.get(name) {
                    Some(task) => events::status(name, task, events::stage(&scheduler, task), true),
                    None => events::verdict(name, None, UNKNOWN, "the task is unknown"),
                });
            updates.collect()
        };
        self.tell_framework(id, updates);
    }

    pub(crate) fn framework_views(&self, caller: &Caller) -> Vec<FrameworkView> {
        let (sees_all, scheduler) = (self.sees_all(caller), self.decisions.scheduler());
        let shown = scheduler
            .frameworks()
            .iter()
            .filter(|(_, one)| sees_all || caller.user.owns(&one.user));
        let views = shown.map(|(id, one)| {
            let running = one.tasks.iter().filter(|(_, task)| task.end.is_none());
            FrameworkView {
                id: id.to_string(),
                name: one.name.clone(),
                user: one.user.name.clone(),
                account: one.account.clone(),
                registered_at: one.registered_at,
                tasks: running.filter_map(|(name, task)| Some((name.clone(), task.job?))).collect(),
            }
        });
        views.collect()
    }
}
