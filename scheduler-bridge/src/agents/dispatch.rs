//! Sends an agent its orders and commits its reports. Any collector can do this from its copy of
//! the committed state.
//!
//! Orders are not queued. Whenever the state changes, they are derived from the difference between
//! what the node should hold and what it has been sent, so a crash or a reconnect loses none. They
//! all travel on one stream, so a launch never overtakes its own `Forget`.
//!
//! A collector whose copy lags could relaunch an attempt that another collector has told the agent
//! to forget. To prevent that, it catches up with a majority after the agent's hello and before
//! sending any order.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{FinalStacks, Records, Replicas};
use anthill_consensus::raft::Consensus;
use anthill_consensus::state::ReplicatedState;
use anthill_consensus::variant_name;
use anthill_protocol::config::settings::{RevokedTokens, TokenRef};
use anthill_protocol::encoding::codec;
use anthill_protocol::job::attempt_profile::{AttemptProfile, MAX_ATTEMPT_PROFILE_BYTES};
use anthill_protocol::job::clock_step::ClockStep;
use anthill_protocol::job::launch::{Layout, Progress};
use anthill_protocol::job::stacks::MAX_STACK_PROFILE_BYTES;
use anthill_protocol::job::steps::StepLog;
use anthill_protocol::job::{JobRecord, Outcome};
use anthill_protocol::node::Inventory;
use anthill_protocol::node::is_first_release;
use anthill_protocol::rpc::message::{AttemptReport, Hello, MAX_MESSAGE_BYTES, Order};
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::{Address, AttemptId, Identity, Name, Revision, Role};
use anthill_scheduler::{Event, Scheduler};
use anthill_transport::error::LinkError;
use anthill_transport::link;
use anthill_transport::memory_budget::MemoryBudget;
use anthill_transport::mesh::Mesh;
use bytes::Bytes;
use quinn::{RecvStream, SendStream};
use tokio::sync::{mpsc, watch};

use crate::auth::keyring::Keyring;

/// The most reports from one node that may wait to be committed together.
const MAX_REPORT_BATCH: usize = 256;
/// The limit on text from an agent, since it is written to the Raft log and the journal.
const MAX_TEXT_BYTES: usize = 4096;
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub(crate) enum DispatchError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Refused(#[from] ApiError),
    #[error("another agent has connected under this node's name")]
    Displaced,
}

/// The last order sent for an attempt.
#[derive(Clone, Copy, PartialEq, Eq)]
enum SentOrder {
    /// The attempt was launched, and its desired state was sent as of this revision.
    Launch(Revision),
    Stop,
    /// The attempt was launched by a log entry that a recovery lost, and is left to run to its end.
    Unmanaged,
}

/// The attempts that a node holds, each with the last order sent on this connection.
type SentOrders = watch::Sender<BTreeMap<AttemptId, SentOrder>>;

/// Returns how long to collect starts or ends before the next commit. A commit takes longer than a
/// short job, so batching saves time. The delay grows with the number of running jobs: the more
/// jobs run, the smaller the share of the cluster that sits idle while one start or end waits.
pub(crate) fn batching_delay(running_jobs: usize) -> Duration {
    Duration::from_millis(running_jobs.min(60) as u64)
}

/// Retries an operation for as long as it fails for lack of a quorum.
async fn retry_until_quorum<T, Try>(operation: impl Fn() -> Try) -> Result<T, ApiError>
where
    Try: Future<Output = Result<T, ApiError>>,
{
    loop {
        match operation().await {
            Err(ApiError::NotNow(_) | ApiError::Unavailable(_)) => {
                tokio::time::sleep(RETRY_INTERVAL).await
            }
            done => return done,
        }
    }
}

/// Serves each agent's control stream.
pub(crate) struct AgentSessions {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) history: Arc<Records>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) registration_slots: MemoryBudget,
}

impl AgentSessions {
    pub(crate) async fn dispatch(
        &self,
        node: &Identity,
        ip: IpAddr,
        hello: Hello,
        orders: SendStream,
        reports: RecvStream,
    ) -> DispatchError {
        let held = match self.register_agent(node, &hello).await {
            Ok(held) => held,
            Err(refusal) => return refusal.into(),
        };
        let host = hello.inventory.host.clone().unwrap_or_else(|| ip.to_canonical().to_string());
        let (received, to_commit) = mpsc::channel(MAX_REPORT_BATCH);
        let Err(error) = tokio::select! {
            failure = self.send_orders(&node.machine, &hello.inventory, orders, &held) => failure,
            failure = receive_reports(reports, &held, received) => failure,
            failure = self.commit_reports(&node.machine, &host, to_commit) => failure,
        };
        error
    }

    /// Registers an agent: brings the committed state, and this collector's copy of it, up to date
    /// with its hello.
    async fn register_agent(
        &self,
        agent: &Identity,
        Hello { inventory, held }: &Hello,
    ) -> Result<SentOrders, ApiError> {
        let node = &agent.machine;
        let is_workstation = agent.role == Role::Workstation;
        let is_host = |host: &String| host.parse::<Address>().is_ok_and(|read| read.host == *host);
        if !inventory.host.iter().all(is_host) {
            return Err(ApiError::Invalid(
                "the node's address is not a valid host name or IP address".into(),
            ));
        }
        if codec::encode(inventory).len() > MAX_TEXT_BYTES {
            return Err(ApiError::Invalid(format!(
                "the node's inventory is over {MAX_TEXT_BYTES} bytes"
            )));
        }
        // When a whole cluster reconnects at once, users' requests must not wait behind every
        // agent. Registrations are therefore admitted like the largest requests: a few at a time,
        // and one per sender.
        let _permit = self
            .registration_slots
            .reserve(node.as_str(), self.registration_slots.max_request_bytes())
            .await;
        retry_until_quorum(|| self.consensus.catch_up()).await?;
        // A collector of the first release would drop `tmp_bytes` from its copy of the inventory,
        // and after its upgrade would disagree with the others about which jobs to admit.
        let is_old =
            |name: &Name| self.mesh.version_of(name).is_some_and(|it| is_first_release(&it));
        let has_old_collector = self.mesh.settings().active_collectors().any(is_old);
        let tmp_bytes = inventory.tmp_bytes.filter(|_| !has_old_collector);
        let inventory = &Inventory { tmp_bytes, ..inventory.clone() };
        let mut events = Vec::new();
        {
            let scheduler = self.consensus.scheduler();
            let known =
                scheduler.nodes().get(node).map(|node| (&node.inventory, node.is_workstation));
            if known != Some((inventory, is_workstation)) {
                let inventory = inventory.clone().into();
                events.push(Event::Joined { node: node.clone(), inventory, is_workstation });
            }
            if scheduler.has_jobs_in_doubt(node, held) {
                events.push(Event::Found { node: node.clone(), held: held.clone() });
            }
        }
        for event in events {
            retry_until_quorum(|| self.consensus.commit(event.clone())).await?;
            retry_until_quorum(|| self.consensus.catch_up()).await?;
        }
        tracing::debug!(held_attempts = held.len(), "registered an agent");
        let scheduler = self.consensus.scheduler();
        let sent = |attempt: &AttemptId| {
            if scheduler.is_lost_job(attempt.job) {
                (*attempt, SentOrder::Unmanaged)
            } else {
                (*attempt, SentOrder::Launch(Revision::default()))
            }
        };
        Ok(SentOrders::new(held.iter().map(sent).collect()))
    }

    async fn send_orders(
        &self,
        node: &Name,
        inventory: &Inventory,
        mut stream: SendStream,
        held: &SentOrders,
    ) -> Result<Infallible, DispatchError> {
        let mut changes = self.consensus.changes_on(node);
        let mut reports = held.subscribe();
        let mut revocations_sent = BTreeMap::new();
        loop {
            let mut orders = None;
            held.send_if_modified(|held| {
                let state = self.consensus.state();
                orders = reconcile(&state.scheduler, node, inventory, held);
                if let Some(orders) = &mut orders {
                    add_revocations(&state, node, orders, &mut revocations_sent);
                }
                false
            });
            for mut order in orders.ok_or(DispatchError::Displaced)? {
                if let Order::Launch(launch) = &mut order
                    && (launch.layout.shares.len() > 1 || launch.program.is_attached())
                {
                    launch.layout = with_credential(
                        &self.keyring,
                        &self.consensus,
                        launch.layout.clone(),
                        None,
                    )?;
                }
                log_order(&order);
                link::send(&mut stream, &order).await?;
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = reports.changed() => {}
            }
        }
    }

    /// Stores the stack profile of an attempt that is running on the node that sent it.
    pub(crate) async fn store_checkpoint(
        &self,
        node: &Name,
        attempt: AttemptId,
        profile: Bytes,
    ) -> Result<(), ApiError> {
        if !is_valid_size(&profile) {
            let why = format!("a stack profile has from 1 to {MAX_STACK_PROFILE_BYTES} bytes");
            return Err(ApiError::Invalid(why));
        }
        if held_record(&self.consensus.scheduler(), node, attempt).is_none() {
            return forbidden(format!("{node} is not running attempt {attempt}"));
        }
        ensure_safe(self.history.store_checkpoint(node, attempt, profile).await)
    }

    /// Stores the steps of a running attempt, if its first node sent them.
    pub(crate) async fn store_step_checkpoint(
        &self,
        node: &Name,
        attempt: AttemptId,
        steps: &StepLog,
    ) -> Result<(), ApiError> {
        if codec::encode(steps).len() > MAX_ATTEMPT_PROFILE_BYTES {
            let why = format!("a job's steps have at most {MAX_ATTEMPT_PROFILE_BYTES} bytes");
            return Err(ApiError::Invalid(why));
        }
        let is_first = |job: &JobRecord| job.shares.first().is_some_and(|it| it.node == *node);
        if !held_record(&self.consensus.scheduler(), node, attempt).is_some_and(is_first) {
            return forbidden(format!("{node} is not the first node of attempt {attempt}"));
        }
        ensure_safe(self.history.store_step_checkpoint(attempt, steps).await)
    }

    /// Commits an agent's reports. Those that arrive during one commit are batched into the next.
    async fn commit_reports(
        &self,
        node: &Name,
        host: &str,
        mut reports: mpsc::Receiver<AttemptReport>,
    ) -> Result<Infallible, DispatchError> {
        loop {
            let mut batch = Vec::new();
            let mut ends = Vec::new();
            let mut events = Vec::new();
            if reports.recv_many(&mut batch, MAX_REPORT_BATCH).await == 0 {
                return Err(LinkError::Closed.into());
            }
            let mut attempt_profiles = Vec::new();
            let mut final_stacks = Vec::new();
            for AttemptReport { attempt, progress, attempt_profile, stack_profile, clock_steps } in
                batch
            {
                let _span = tracing::debug_span!("job", id = %attempt.job).entered();
                let scheduler = self.consensus.scheduler();
                let is_held = scheduler
                    .nodes()
                    .get(node)
                    .is_some_and(|node| node.holdings.contains_key(&attempt.job));
                tracing::debug!(attempt = attempt.number, kind = %variant_name(&progress), is_held, "received a report");
                if !clock_steps.is_empty()
                    && ClockStep::are_valid(&clock_steps)
                    && held_record(&scheduler, node, attempt)
                        .is_some_and(|job| job.clock_steps.get(node) != Some(&clock_steps))
                    && self.replicas.are_all_upgraded()
                {
                    events.push(Event::ClockSet(node.clone(), attempt, clock_steps));
                }
                match progress {
                    Progress::Ended(mut outcome) if is_held => {
                        outcome.clock_skew_seconds = self.mesh.node_skew_seconds(node);
                        attempt_profiles.extend(
                            attempt_profile.map(|attempt_profile| (attempt, attempt_profile)),
                        );
                        if let Some(profile) = stack_profile
                            && let Some(job) = held_record(&scheduler, node, attempt)
                        {
                            let is_only_node = job.shares.len() == 1;
                            final_stacks.push(FinalStacks { attempt, profile, is_only_node });
                        }
                        ends.push((node.clone(), attempt, outcome));
                    }
                    Progress::Ready(port @ 1..)
                        if is_held && scheduler.jobs()[&attempt.job].is_preparing() =>
                    {
                        let address = Address { host: host.into(), port };
                        events.push(Event::Ready { node: node.clone(), attempt, address });
                    }
                    _ => {}
                }
            }
            // Store the profiles first, since the agent deletes them when it forgets the attempt.
            // If storing fails, the job's end is committed anyway.
            let are_safe = tokio::join!(
                self.history.store_attempt_profiles(node, attempt_profiles),
                self.history.store_final_stacks(node, final_stacks),
            );
            if are_safe != (true, true) {
                tracing::warn!(%node, "too few collectors could store the details of some jobs");
            }
            if !ends.is_empty() {
                events.push(Event::Ended(ends));
            }
            for event in events {
                retry_until_quorum(|| self.consensus.commit(event.clone())).await?;
            }
            let running =
                self.consensus.scheduler().nodes().get(node).map_or(0, |node| node.holdings.len());
            tokio::time::sleep(batching_delay(running)).await;
        }
    }
}

/// The job's record, if the node is running this very attempt of it.
fn held_record<'a>(scheduler: &'a Scheduler, node: &Name, id: AttemptId) -> Option<&'a JobRecord> {
    scheduler.nodes().get(node)?.holdings.get(&id.job)?;
    Some(&scheduler.jobs().get(&id.job)?.record).filter(|job| job.attempt_id() == id)
}

fn ensure_safe(is_safe: bool) -> Result<(), ApiError> {
    is_safe
        .then_some(())
        .ok_or_else(|| ApiError::Unavailable("too few collectors could store it".into()))
}

fn is_valid_size(stack_profile: &Bytes) -> bool {
    (1..=MAX_STACK_PROFILE_BYTES).contains(&stack_profile.len())
}

/// Truncates an agent's report of an attempt's end, to bound what it adds to the Raft log and to
/// history.
fn limit_size(outcome: &mut Outcome, attempt_profile: &mut Option<Box<AttemptProfile>>) {
    for text in outcome.reason.iter_mut().chain(&mut outcome.fault) {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    }
    attempt_profile.take_if(|attempt_profile| {
        codec::encode(attempt_profile).len() > MAX_ATTEMPT_PROFILE_BYTES
    });
    outcome.has_attempt_profile = attempt_profile.is_some();
}

async fn receive_reports(
    mut stream: RecvStream,
    held: &SentOrders,
    received: mpsc::Sender<AttemptReport>,
) -> Result<Infallible, DispatchError> {
    loop {
        let mut report: AttemptReport = link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
        if let Progress::Ended(outcome) = &mut report.progress {
            limit_size(outcome, &mut report.attempt_profile);
            report.stack_profile.take_if(|profile| !is_valid_size(profile));
            outcome.has_stack_profile = report.stack_profile.is_some();
            // Even an attempt that the state does not know must be answered with a `Forget`.
            held.send_modify(|held| {
                if held.get(&report.attempt).is_none_or(|sent| *sent == SentOrder::Unmanaged) {
                    held.insert(report.attempt, SentOrder::Stop);
                }
            });
        }
        received.send(report).await.map_err(|_| LinkError::Closed)?;
    }
}

/// Tells each attempt which of its user's tokens are revoked. Every `Steer` order carries the list.
/// If the list differs from the one in `sent`, a `Steer` order is added to deliver it.
///
/// An attempt that is launched without step daemons is told only of later changes. It may get a
/// step daemon later, but a token that is already revoked cannot obtain the credential for that.
fn add_revocations(
    state: &ReplicatedState,
    node: &Name,
    orders: &mut Vec<Order>,
    sent: &mut BTreeMap<AttemptId, RevokedTokens>,
) {
    let ReplicatedState { scheduler, settings, .. } = state;
    let sent_before = std::mem::take(sent);
    let held = scheduler.nodes().get(node).into_iter().flat_map(|node| node.holdings.keys());
    for job in held.filter_map(|id| scheduler.jobs().get(id)) {
        if job.record.is_external() || job.is_stopping() {
            continue;
        }
        let Some(desired_state) = job.desired_state() else { continue };
        let Some(revoked) = settings.revoked_tokens_of(&job.record.user.name) else { continue };
        let attempt = job.record.attempt_id();
        let steers_attempt = |order: &Order| matches!(order, Order::Steer(to, _) if *to == attempt);
        let launches =
            |order: &Order| matches!(order, Order::Launch(it) if it.attempt() == attempt);
        let is_news = sent_before.get(&attempt) != Some(&revoked)
            && (scheduler.has_step_daemons(job) || !orders.iter().any(launches));
        if is_news || orders.iter().any(steers_attempt) {
            let mut desired_state = desired_state.clone();
            desired_state.revoked_tokens = Some(revoked.clone().into());
            orders.retain(|order| !steers_attempt(order));
            orders.push(Order::Steer(attempt, desired_state));
        }
        sent.insert(attempt, revoked);
    }
}

/// Returns the orders that bring a node in line with the committed state, and updates `held` as if
/// they had been sent. Returns `None` if another agent has since registered under this node's name,
/// with a different data directory.
fn reconcile(
    scheduler: &Scheduler,
    name: &Name,
    inventory: &Inventory,
    held: &mut BTreeMap<AttemptId, SentOrder>,
) -> Option<Vec<Order>> {
    let node = scheduler.nodes().get(name).filter(|node| node.inventory.disk == inventory.disk)?;
    let mut orders = Vec::new();
    let mut before = std::mem::take(held);
    for job in node.holdings.keys().filter_map(|id| scheduler.jobs().get(id)) {
        let attempt = job.record.attempt_id();
        let sent = before.remove(&attempt);
        let Some(desired_state) = job.desired_state().filter(|_| !job.is_stopping()) else {
            if sent != Some(SentOrder::Stop) {
                orders.push(if job.record.is_external() {
                    Order::Settle(attempt, job.next_start())
                } else {
                    Order::Stop(attempt)
                });
            }
            held.insert(attempt, SentOrder::Stop);
            continue;
        };
        if attempt.job.is_reservation() {
            held.insert(attempt, SentOrder::Launch(desired_state.revision));
            let has_changed = sent != Some(SentOrder::Launch(desired_state.revision));
            let reservation =
                has_changed.then(|| scheduler.active_reservation(attempt.job, name)).flatten();
            orders.extend(reservation.map(|reservation| Order::Watch(reservation.into())));
            continue;
        }
        let sent_revision = match sent {
            Some(SentOrder::Launch(sent_revision)) => sent_revision,
            _ => {
                let order = if job.record.is_slurm_job() { Order::Follow } else { Order::Launch };
                orders.extend(scheduler.launch(attempt.job, node).map(Box::new).map(order));
                Revision::default()
            }
        };
        if sent_revision != desired_state.revision {
            orders.push(Order::Steer(attempt, desired_state.clone()));
        }
        held.insert(attempt, SentOrder::Launch(desired_state.revision));
    }
    held.extend(before.extract_if(.., |_, sent| *sent == SentOrder::Unmanaged));
    // Send `Forget` orders first, so that a stale attempt is being stopped before its successor
    // starts beside it.
    Some(before.into_keys().map(Order::Forget).chain(orders).collect())
}

/// Adds the credential with which an attempt's steps and clients reach its nodes.
pub(crate) fn with_credential(
    keyring: &Keyring,
    consensus: &Consensus,
    layout: Layout,
    token: Option<&TokenRef>,
) -> Result<Layout, ApiError> {
    let authority = keyring.current()?;
    let started_at =
        consensus.scheduler().jobs().get(&layout.attempt.job).and_then(|job| job.record.started_at);
    let rotated_at = consensus.settings().borrow().keys.rotation.as_ref().map(|it| it.began_at);
    let credential = if started_at.is_some() && started_at <= rotated_at {
        authority.older_attempt_credential(layout.attempt, token)
    } else {
        authority.attempt_credential(layout.attempt, token)
    };
    let credential = credential.map_err(|error| ApiError::Invalid(error.to_string()))?;
    Ok(Layout { credential: Some(credential), ..layout })
}

fn log_order(order: &Order) {
    let attempt = match order {
        Order::Launch(launch) | Order::Follow(launch) => launch.layout.attempt,
        Order::Watch(reservation) => reservation.launch.layout.attempt,
        Order::Steer(attempt, _)
        | Order::Stop(attempt)
        | Order::Settle(attempt, _)
        | Order::Forget(attempt) => *attempt,
    };
    let _span = tracing::debug_span!("job", id = %attempt.job).entered();
    tracing::debug!(attempt = attempt.number, kind = %variant_name(order), "sending an order");
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::JobState;

    use super::*;

    #[test]
    fn an_end_report_keeps_an_attempt_profile_of_4_mib_and_a_reason_of_4_kib() {
        let padded = |bytes| AttemptProfile {
            output_tail: Some("x".repeat(bytes)),
            ..AttemptProfile::default()
        };
        let overhead = codec::encode(&padded(1 << 20)).len() - (1 << 20);
        for excess in [0, 1] {
            let reason = "x".repeat(4096 + excess);
            let mut outcome =
                Outcome::unmeasured(JobState::Failed, &reason, jiff::Timestamp::UNIX_EPOCH);
            let mut attempt_profile = Some(padded((4 << 20) - overhead + excess).into());
            limit_size(&mut outcome, &mut attempt_profile);
            assert_eq!(outcome.reason.unwrap().len(), 4096);
            assert_eq!([attempt_profile.is_some(), outcome.has_attempt_profile], [excess == 0; 2]);
        }
    }
}
