//! The agent's connection to the leader: orders come down it, and ends and requests go up.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use anthill_protocol::link::{self, Dialer, LinkError, Protocol};
use anthill_protocol::message::{
    Action, Ended, Hello, MAX_ANSWER_BYTES, MAX_MESSAGE_BYTES, Order, Relayed,
};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::{Answer, Refusal};
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

use crate::attempts::Attempts;
use crate::redial;

/// How long a request waits for a collector to come back.
const PATIENCE: Duration = Duration::from_secs(5);

pub(crate) struct Control {
    inventory: Inventory,
    attempts: Arc<Attempts>,
    connection: watch::Sender<Option<Connection>>,
    highest_term: AtomicU64,
}

impl Control {
    pub(crate) fn new(inventory: Inventory, attempts: Arc<Attempts>) -> Self {
        let connection = watch::Sender::new(None);
        Self { inventory, attempts, connection, highest_term: AtomicU64::new(0) }
    }

    pub(crate) async fn run(&self, dialer: &Dialer) {
        redial::forever(dialer, Protocol::Control, |connection| async move {
            let (mut reports, orders) = connection.open_bi().await?;
            let hello = Hello { inventory: self.inventory.clone(), held: self.attempts.held() };
            link::send(&mut reports, &hello).await?;
            self.connection.send_replace(Some(connection));
            tokio::select! {
                failure = self.report_ends(reports) => failure,
                failure = self.obey(orders) => failure,
            }
        })
        .await;
    }

    /// Gives up the connection without waiting for it to time out, and so makes a new one.
    pub(crate) fn hang_up(&self) {
        if let Some(connection) = &*self.connection.borrow() {
            connection.close(0_u32.into(), b"reconnecting");
        }
    }

    /// Reports each end once per connection, until an order says to forget it.
    async fn report_ends(&self, mut stream: SendStream) -> Result<Infallible, LinkError> {
        let mut changes = self.attempts.subscribe();
        let mut reported = BTreeSet::new();
        loop {
            let ended = self.attempts.ended();
            reported.retain(|attempt| ended.contains_key(attempt));
            for (attempt, outcome) in ended {
                if reported.insert(attempt) {
                    link::send(&mut stream, &Ended { attempt, outcome }).await?;
                }
            }
            changes.changed().await.map_err(io::Error::other)?;
        }
    }

    async fn obey(&self, mut stream: RecvStream) -> Result<Infallible, LinkError> {
        loop {
            let Order { term, action } = link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
            if term < self.highest_term.fetch_max(term, Ordering::Relaxed) {
                return Err(io::Error::other("an order came from a former leader").into());
            }
            let attempts = self.attempts.clone();
            let done = tokio::task::spawn_blocking(move || match action {
                Action::Launch(launch) => attempts.launch(*launch),
                Action::Stop(attempt) => attempts.stop(attempt),
                Action::Forget(attempt) => attempts.forget(attempt),
            });
            done.await.map_err(io::Error::other)?;
        }
    }

    /// Puts a request to the cluster. Every request is safe to repeat, so a broken link means
    /// trying the next one.
    pub(crate) async fn relay(&self, relayed: &Relayed) -> Answer {
        let mut deadline = None;
        let mut connections = self.connection.subscribe();
        loop {
            let connection = connections.borrow_and_update().clone();
            if let Some(connection) = connection {
                let exchange = async {
                    let (mut request, mut answer) = connection.open_bi().await?;
                    link::send(&mut request, relayed).await?;
                    link::receive(&mut answer, MAX_ANSWER_BYTES).await
                };
                match exchange.await {
                    Ok(answer) => return answer,
                    Err(error @ (LinkError::TooLarge { .. } | LinkError::Unreadable(_))) => {
                        return Err(Refusal::Invalid(error.to_string()));
                    }
                    Err(_) => {}
                }
            }
            // Patience starts when a link has failed, which itself can take seconds to notice.
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
            if timeout_at(deadline, connections.changed()).await.is_err() {
                let why = "the cluster is unreachable: no collector answers this node's agent";
                return Err(Refusal::Unavailable(why.into()));
            }
        }
    }
}
