//! Tells an agent what to run. Any collector can, from its copy of the committed state.
//!
//! Orders are not queued. They are derived, whenever that state changes, from the difference
//! between what the node should hold and what it has been told, so a crash or a new connection
//! loses none. One stream carries them, so a launch never overtakes its own `Forget`.
//!
//! A copy that lags could launch again what another collector has told the agent to forget. So
//! after the agent's hello, and before any order, we catch up with a majority.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::dossier::{Dossier, MAX_DOSSIER_BYTES};
use anthill_protocol::job::Outcome;
use anthill_protocol::launch::{Layout, Progress};
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{Hello, MAX_MESSAGE_BYTES, Order, Report};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::Refusal;
use anthill_protocol::settings::{RevokedTokens, TokenRef};
use anthill_protocol::{Address, AttemptId, Identity, Name, Revision, Role, codec};
use anthill_scheduler::{Event, Scheduler};
use quinn::{RecvStream, SendStream};
use tokio::sync::{mpsc, watch};

use crate::Bridge;
use crate::placement::gathering;
use crate::state::State;

/// Reports from one node that may be waiting to be committed together.
const REPORTS_AT_ONCE: usize = 256;
/// Of an agent's own words, which go into the log and the journal.
const MAX_TEXT_BYTES: usize = 4096;
const RETRY_EVERY: Duration = Duration::from_millis(200);

#[derive(Debug, thiserror::Error)]
pub(crate) enum DispatchError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("another agent has joined under this node's name")]
    Displaced,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    /// And steered as far as this decision.
    Launch(Revision),
    Stop,
    /// It was launched by a decision that a recovery lost, and is left to run to its end.
    Nothing,
}

/// The attempts that a node holds, as far as this connection knows.
type Held = watch::Sender<BTreeMap<AttemptId, Told>>;

/// Tries for as long as there is no quorum.
async fn persist<T, Try>(attempt: impl Fn() -> Try) -> Result<T, Refusal>
where
    Try: Future<Output = Result<T, Refusal>>,
{
    loop {
        match attempt().await {
            Err(Refusal::NotNow(_) | Refusal::Unavailable(_)) => {
                tokio::time::sleep(RETRY_EVERY).await
            }
            done => return done,
        }
    }
}

impl Bridge {
    pub(crate) async fn dispatch(
        self: &Arc<Self>,
        node: &Identity,
        ip: IpAddr,
        hello: Hello,
        orders: SendStream,
        reports: RecvStream,
    ) -> DispatchError {
        let held = match self.take_stock(node, &hello).await {
            Ok(held) => held,
            Err(refusal) => return refusal.into(),
        };
        let host = hello.inventory.host.clone().unwrap_or_else(|| ip.to_canonical().to_string());
        let (heard, to_commit) = mpsc::channel(REPORTS_AT_ONCE);
        let Err(error) = tokio::select! {
            failure = self.send_orders(&node.machine, &hello.inventory, orders, &held) => failure,
            failure = take_reports(reports, &held, heard) => failure,
            failure = self.commit_reports(&node.machine, &host, to_commit) => failure,
        };
        error
    }

    /// Brings the committed state, and our copy of it, up to date with the agent's hello.
    async fn take_stock(
        &self,
        agent: &Identity,
        Hello { inventory, held }: &Hello,
    ) -> Result<Held, Refusal> {
        let (node, is_workstation) = (&agent.machine, agent.role == Role::Workstation);
        let is_host = |host: &String| host.parse::<Address>().is_ok_and(|read| read.host == *host);
        if !inventory.host.iter().all(is_host) {
            return Err(Refusal::Invalid("the node's address is not a host's".into()));
        }
        if codec::encode(inventory).len() > MAX_TEXT_BYTES {
            return Err(Refusal::Invalid(format!(
                "the node's inventory is over {MAX_TEXT_BYTES} bytes"
            )));
        }
        // When a whole cluster's agents call at once, users' requests must not wait behind them all.
        // So hellos take turns as the largest requests do: a few at a time, and one for each sender.
        let _turn = self.hellos.take(node.as_str(), self.hellos.largest()).await;
        persist(|| self.decisions.catch_up()).await?;
        let mut events = Vec::new();
        {
            let scheduler = self.decisions.scheduler();
            let known =
                scheduler.nodes().get(node).map(|node| (&node.inventory, node.is_workstation));
            if known != Some((inventory, is_workstation)) {
                let inventory = inventory.clone().into();
                events.push(Event::Joined { node: node.clone(), inventory, is_workstation });
            }
            if scheduler.has_doubts(node, held) {
                events.push(Event::Found { node: node.clone(), held: held.clone() });
            }
        }
        for event in events {
            persist(|| self.decisions.commit(event.clone())).await?;
            persist(|| self.decisions.catch_up()).await?;
        }
        let scheduler = self.decisions.scheduler();
        let told = |attempt: &AttemptId| match scheduler.has_lost(attempt.job) {
            true => (*attempt, Told::Nothing),
            false => (*attempt, Told::Launch(Revision::default())),
        };
        Ok(Held::new(held.iter().map(told).collect()))
    }

    async fn send_orders(
        &self,
        node: &Name,
        inventory: &Inventory,
        mut stream: SendStream,
        held: &Held,
    ) -> Result<Infallible, DispatchError> {
        let (mut changes, mut reports) = (self.decisions.changes_on(node), held.subscribe());
        let mut revocations_sent = BTreeMap::new();
        loop {
            let mut orders = None;
            held.send_if_modified(|held| {
                let state = self.decisions.state();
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
                    launch.layout = self.with_credential(launch.layout.clone(), None)?;
                }
                link::send(&mut stream, &order).await?;
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = reports.changed() => {}
            }
        }
    }

    pub(crate) fn with_credential(
        &self,
        layout: Layout,
        token: Option<&TokenRef>,
    ) -> Result<Layout, Refusal> {
        let credential = self.authority.attempt_credential(layout.attempt, token);
        let credential = credential.map_err(|error| Refusal::Invalid(error.to_string()))?;
        Ok(Layout { credential: Some(credential), ..layout })
    }

    /// The ends that come in during one commit share the next.
    async fn commit_reports(
        &self,
        node: &Name,
        host: &str,
        mut reports: mpsc::Receiver<Report>,
    ) -> Result<Infallible, DispatchError> {
        loop {
            let (mut batch, mut ends, mut events) = (Vec::new(), Vec::new(), Vec::new());
            if reports.recv_many(&mut batch, REPORTS_AT_ONCE).await == 0 {
                return Err(LinkError::Closed.into());
            }
            let mut dossiers = Vec::new();
            for Report { attempt, progress, dossier } in batch {
                let scheduler = self.decisions.scheduler();
                let is_held = scheduler
                    .nodes()
                    .get(node)
                    .is_some_and(|node| node.holdings.contains_key(&attempt.job));
                match progress {
                    Progress::Ended(outcome) if is_held => {
                        dossiers.extend(dossier.map(|dossier| (attempt, dossier)));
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
            // First, since the agent forgets them with the attempt. A job's end waits for no disk.
            if !self.history.keep_dossiers(node, dossiers).await {
                tracing::warn!(%node, "too few collectors could store the details of some jobs");
            }
            events.extend((!ends.is_empty()).then_some(Event::Ended(ends)));
            for event in events {
                persist(|| self.decisions.commit(event.clone())).await?;
            }
            let running =
                self.decisions.scheduler().nodes().get(node).map_or(0, |node| node.holdings.len());
            tokio::time::sleep(gathering(running)).await;
        }
    }
}

/// Bounds what an agent's report of an end adds to the log and to history.
fn limit_size(outcome: &mut Outcome, dossier: &mut Option<Box<Dossier>>) {
    for text in outcome.reason.iter_mut().chain(&mut outcome.fault) {
        text.truncate(text.floor_char_boundary(MAX_TEXT_BYTES));
    }
    dossier.take_if(|dossier| codec::encode(dossier).len() > MAX_DOSSIER_BYTES);
    outcome.has_dossier = dossier.is_some();
}

async fn take_reports(
    mut stream: RecvStream,
    held: &Held,
    heard: mpsc::Sender<Report>,
) -> Result<Infallible, DispatchError> {
    loop {
        let mut report: Report = link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
        if let Progress::Ended(outcome) = &mut report.progress {
            limit_size(outcome, &mut report.dossier);
            // Even an attempt that we have no use for must be answered with a `Forget`.
            held.send_modify(|held| {
                if held.get(&report.attempt).is_none_or(|told| *told == Told::Nothing) {
                    held.insert(report.attempt, Told::Stop);
                }
            });
        }
        heard.send(report).await.map_err(|_| LinkError::Closed)?;
    }
}

/// Tells each attempt with porters which of its user's tokens are revoked: with all its steering,
/// and whenever that differs from what is in `sent`.
fn add_revocations(
    state: &State,
    node: &Name,
    orders: &mut Vec<Order>,
    sent: &mut BTreeMap<AttemptId, RevokedTokens>,
) {
    let State { scheduler, settings, .. } = state;
    let sent_before = std::mem::take(sent);
    let held = scheduler.nodes().get(node).into_iter().flat_map(|node| node.holdings.keys());
    for job in held.filter_map(|id| scheduler.jobs().get(id)) {
        if job.record.is_watched() || job.is_stopping() || !scheduler.has_porters(job) {
            continue;
        }
        let Some(steering) = job.steering() else { continue };
        let Some(revoked) = settings.revoked_tokens_of(&job.record.user.name) else { continue };
        let attempt = job.record.attempt_id();
        let is_its_steering =
            |order: &Order| matches!(order, Order::Steer(to, _) if *to == attempt);
        if sent_before.get(&attempt) != Some(&revoked) || orders.iter().any(is_its_steering) {
            let mut steering = steering.clone();
            steering.revoked_tokens = Some(revoked.clone().into());
            orders.retain(|order| !is_its_steering(order));
            orders.push(Order::Steer(attempt, steering));
        }
        sent.insert(attempt, revoked);
    }
}

/// The orders that bring a node in line with the committed state, unless that state is about
/// another agent's disk. `held` is updated as if they had been sent.
fn reconcile(
    scheduler: &Scheduler,
    name: &Name,
    inventory: &Inventory,
    held: &mut BTreeMap<AttemptId, Told>,
) -> Option<Vec<Order>> {
    let node = scheduler.nodes().get(name).filter(|node| node.inventory.disk == inventory.disk)?;
    let (mut orders, mut before) = (Vec::new(), std::mem::take(held));
    for job in node.holdings.keys().filter_map(|id| scheduler.jobs().get(id)) {
        let attempt = job.record.attempt_id();
        let told = before.remove(&attempt);
        let Some(steering) = job.steering().filter(|_| !job.is_stopping()) else {
            orders.extend((told != Some(Told::Stop)).then(|| match job.record.is_watched() {
                true => Order::Settle(attempt, job.next_start()),
                false => Order::Stop(attempt),
            }));
            held.insert(attempt, Told::Stop);
            continue;
        };
        if attempt.job.is_reservation() {
            held.insert(attempt, Told::Launch(steering.revision));
            let is_news = told != Some(Told::Launch(steering.revision));
            let tenancy = is_news.then(|| scheduler.tenancy(attempt.job, name)).flatten();
            orders.extend(tenancy.map(|tenancy| Order::Watch(tenancy.into())));
            continue;
        }
        let steered = match told {
            Some(Told::Launch(steered)) => steered,
            _ => {
                let order = if job.record.is_followed() { Order::Follow } else { Order::Launch };
                orders.extend(scheduler.launch(attempt.job, node).map(Box::new).map(order));
                Revision::default()
            }
        };
        orders.extend(
            (steered != steering.revision).then(|| Order::Steer(attempt, steering.clone())),
        );
        held.insert(attempt, Told::Launch(steering.revision));
    }
    held.extend(before.extract_if(.., |_, told| *told == Told::Nothing));
    // First, so that a stale attempt is being stopped before its successor starts beside it.
    Some(before.into_keys().map(Order::Forget).chain(orders).collect())
}

#[cfg(test)]
mod tests {
    use anthill_protocol::job::JobState;

    use super::*;

    #[test]
    fn an_end_keeps_a_dossier_of_4_mib_and_a_reason_of_4_kib() {
        let padded = |bytes| Dossier { output_tail: Some("x".repeat(bytes)), ..Dossier::default() };
        let overhead = codec::encode(&padded(1 << 20)).len() - (1 << 20);
        for excess in [0, 1] {
            let reason = "x".repeat(4096 + excess);
            let mut outcome =
                Outcome::unmeasured(JobState::Failed, &reason, jiff::Timestamp::UNIX_EPOCH);
            let mut dossier = Some(padded((4 << 20) - overhead + excess).into());
            limit_size(&mut outcome, &mut dossier);
            assert_eq!(outcome.reason.unwrap().len(), 4096);
            assert_eq!([dossier.is_some(), outcome.has_dossier], [excess == 0; 2]);
        }
    }
}
