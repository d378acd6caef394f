//! The leader's side of an agent's control connection.
//!
//! Orders are not queued. They are derived, whenever the committed state changes, from the
//! difference between what the node should hold and what it has been told, so a crash or a new
//! connection loses none. One stream carries them, so a launch never overtakes its own `Forget`.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::Arc;

use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{Action, Ended, Hello, MAX_MESSAGE_BYTES, Order, Relayed};
use anthill_protocol::request::Refusal;
use anthill_protocol::{AttemptId, Name};
use anthill_scheduler::{Event, Scheduler};
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::watch;
use tokio::task::JoinSet;

use crate::{Bridge, Caller};

/// Ends from one node that may be waiting to be committed together.
const CONCURRENT_ENDS: usize = 256;

#[derive(Debug, thiserror::Error)]
enum DispatchError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error("this collector is not the leader")]
    NotLeader,
}

/// Each node's current connection.
#[derive(Default)]
pub(crate) struct Agents(Mutex<HashMap<Name, Connection>>);

#[derive(Clone, Copy, PartialEq, Eq)]
enum Told {
    Launch,
    Stop,
}

/// The attempts that a node holds, as far as this connection knows.
type Held = watch::Sender<BTreeMap<AttemptId, Told>>;

impl Bridge {
    /// Serves the control connection of the agent whose certificate names `node`.
    pub async fn serve_agent(self: Arc<Self>, node: Name, connection: Connection) {
        if let Some(former) = self.agents.0.lock().insert(node.clone(), connection.clone()) {
            former.close(0_u32.into(), b"replaced by a newer connection");
        }
        let Err(error) = self.converse(&node, &connection).await;
        if connection.close_reason().is_none() {
            tracing::warn!(%node, %error, "closing an agent's control connection");
            connection.close(1_u32.into(), error.to_string().as_bytes());
        }
    }

    async fn converse(
        self: &Arc<Self>,
        node: &Name,
        connection: &Connection,
    ) -> Result<Infallible, DispatchError> {
        let (orders, mut reports) = connection.accept_bi().await.map_err(LinkError::from)?;
        let Hello { inventory, held } = link::receive(&mut reports, MAX_MESSAGE_BYTES).await?;
        let is_known =
            self.decisions.scheduler().nodes().get(node).is_some_and(|n| n.inventory == inventory);
        if !is_known {
            self.decisions
                .commit(Event::Joined { node: node.clone(), inventory: inventory.into() })
                .await?;
        }
        let held = Held::new(held.into_iter().map(|attempt| (attempt, Told::Launch)).collect());
        tokio::select! {
            failure = self.send_orders(node, orders, &held) => failure,
            failure = self.take_ends(node, reports, &held) => failure,
            failure = self.take_requests(connection) => failure,
        }
    }

    async fn send_orders(
        &self,
        node: &Name,
        mut stream: SendStream,
        held: &Held,
    ) -> Result<Infallible, DispatchError> {
        let (mut changes, mut reports) = (self.decisions.changes_on(node), held.subscribe());
        loop {
            let term = self.decisions.leading_term().ok_or(DispatchError::NotLeader)?;
            let mut actions = Vec::new();
            held.send_if_modified(|held| {
                actions = reconcile(&self.decisions.scheduler(), node, held);
                false
            });
            for action in actions {
                link::send(&mut stream, &Order { term, action }).await?;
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
            let Ended { attempt, outcome } = link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
            // Even an attempt that we have no use for must be answered with a `Forget`.
            held.send_modify(|held| _ = held.entry(attempt).or_insert(Told::Launch));
            while commits.try_join_next().is_some() {}
            if commits.len() >= CONCURRENT_ENDS {
                commits.join_next().await;
            }
            let (bridge, event) =
                (self.clone(), Event::Ended { node: node.clone(), attempt, outcome });
            commits.spawn(async move {
                while let Err(error) = bridge.decisions.commit(event.clone()).await {
                    tracing::warn!(%attempt, %error, "cannot commit the end of a job");
                    tokio::time::sleep(std::time::Duration::from_secs(1)).await;
                }
            });
        }
    }

    async fn take_requests(
        self: &Arc<Self>,
        connection: &Connection,
    ) -> Result<Infallible, DispatchError> {
        loop {
            let (mut answer, mut question) =
                connection.accept_bi().await.map_err(LinkError::from)?;
            let bridge = self.clone();
            tokio::spawn(async move {
                let reply = match link::receive(&mut question, MAX_MESSAGE_BYTES).await {
                    Ok(Relayed { user, request }) => {
                        bridge.handle(&Caller { user, read_only: false }, request).await
                    }
                    Err(error) => Err(Refusal::Invalid(error.to_string())),
                };
                // An agent that misses the answer asks again.
                let _ = link::send(&mut answer, &reply).await;
            });
        }
    }
}

/// The orders that bring a node in line with the committed state. `held` is updated as if they
/// had been sent.
fn reconcile(
    scheduler: &Scheduler,
    node: &Name,
    held: &mut BTreeMap<AttemptId, Told>,
) -> Vec<Action> {
    let mut actions = Vec::new();
    let mut before = std::mem::take(held);
    let jobs = scheduler.nodes().get(node).into_iter().flat_map(|node| &node.jobs);
    for job in jobs.filter_map(|id| scheduler.jobs().get(id)) {
        let attempt = job.record.attempt_id();
        let wanted = if job.cancelled_by.is_some() { Told::Stop } else { Told::Launch };
        if before.remove(&attempt) != Some(wanted) {
            actions.push(match wanted {
                Told::Launch => Action::Launch(job.launch().into()),
                Told::Stop => Action::Stop(attempt),
            });
        }
        held.insert(attempt, wanted);
    }
    actions.extend(before.into_keys().map(Action::Forget));
    actions
}
