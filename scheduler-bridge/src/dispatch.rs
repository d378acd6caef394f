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
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{Ended, Hello, MAX_MESSAGE_BYTES, Order};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::Refusal;
use anthill_protocol::{AttemptId, Identity, Name, Role, codec};
use anthill_scheduler::{Event, Scheduler};
use quinn::{RecvStream, SendStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::Bridge;

/// Ends from one node that may be waiting to be committed together.
const CONCURRENT_ENDS: usize = 256;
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
    Launch,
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
        hello: Hello,
        orders: SendStream,
        reports: RecvStream,
    ) -> DispatchError {
        let held = match self.take_stock(node, &hello).await {
            Ok(held) => held,
            Err(refusal) => return refusal.into(),
        };
        let Err(error) = tokio::select! {
            failure = self.send_orders(&node.machine, &hello.inventory, orders, &held) => failure,
            failure = self.take_ends(&node.machine, reports, &held) => failure,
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
        if codec::encode(inventory).len() > MAX_TEXT_BYTES {
            return Err(Refusal::Invalid(format!(
                "the node's inventory is over {MAX_TEXT_BYTES} bytes"
            )));
        }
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
            false => (*attempt, Told::Launch),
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
        loop {
            let mut orders = None;
            held.send_if_modified(|held| {
                orders = reconcile(&self.decisions.scheduler(), node, inventory, held);
                false
            });
            for order in orders.ok_or(DispatchError::Displaced)? {
                link::send(&mut stream, &order).await?;
            }
            tokio::select! {
                _ = changes.changed() => {}
                _ = reports.changed() => {}
            }
        }
    }

    async fn take_ends(
        self: &Arc<Self>,
        node: &Name,
        mut stream: RecvStream,
        held: &Held,
    ) -> Result<Infallible, DispatchError> {
        let mut commits = JoinSet::new();
        loop {
            let Ended { attempt, mut outcome } =
                link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
            if let Some(reason) = &mut outcome.reason {
                reason.truncate(reason.floor_char_boundary(MAX_TEXT_BYTES));
            }
            // Even an attempt that we have no use for must be answered with a `Forget`.
            held.send_modify(|held| {
                if held.get(&attempt).is_none_or(|told| *told == Told::Nothing) {
                    held.insert(attempt, Told::Launch);
                }
            });
            while commits.try_join_next().is_some() {}
            if commits.len() >= CONCURRENT_ENDS {
                commits.join_next().await;
            }
            let is_ours = |node: &anthill_scheduler::Node| node.jobs.contains(&attempt.job);
            if self.decisions.scheduler().nodes().get(node).is_some_and(is_ours) {
                let (bridge, event) =
                    (self.clone(), Event::Ended { node: node.clone(), attempt, outcome });
                commits
                    .spawn(async move { persist(|| bridge.decisions.commit(event.clone())).await });
            }
        }
    }
}

/// The orders that bring a node in line with the committed state, unless that state is about
/// another agent's disk. `held` is updated as if they had been sent.
fn reconcile(
    scheduler: &Scheduler,
    node: &Name,
    inventory: &Inventory,
    held: &mut BTreeMap<AttemptId, Told>,
) -> Option<Vec<Order>> {
    let node = scheduler.nodes().get(node).filter(|node| node.inventory.disk == inventory.disk)?;
    let (mut orders, mut before) = (Vec::new(), std::mem::take(held));
    for job in node.jobs.iter().filter_map(|id| scheduler.jobs().get(id)) {
        let attempt = job.record.attempt_id();
        let wanted = if job.cancelled_by.is_some() { Told::Stop } else { Told::Launch };
        if before.remove(&attempt) != Some(wanted) {
            orders.push(match wanted {
                Told::Stop => Order::Stop(attempt),
                _ => Order::Launch(job.launch().into()),
            });
        }
        held.insert(attempt, wanted);
    }
    held.extend(before.extract_if(.., |_, told| *told == Told::Nothing));
    // First, so that a stale attempt is being stopped before its successor starts beside it.
    Some(before.into_keys().map(Order::Forget).chain(orders).collect())
}
