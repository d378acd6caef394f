//! The stream on which orders come down, and the ends of attempts go up.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use anthill_protocol::AttemptId;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::job::Outcome;
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{Ended, Hello, MAX_MESSAGE_BYTES, Opening, Order};
use anthill_protocol::node::Inventory;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::{Mutex, watch};

/// The attempts that a node remembers. One with no outcome is running.
pub type Held = BTreeMap<AttemptId, Option<Outcome>>;

/// Whatever runs a node's jobs: its keepers, or in the simulation, a stand-in for them.
pub trait Jobs: Send + Sync {
    fn held(&self) -> watch::Receiver<Held>;

    /// May block.
    fn obey(self: Arc<Self>, order: Order);
}

pub(crate) struct Control {
    inventory: Inventory,
    jobs: Arc<dyn Jobs>,
    /// Held while an order is carried out, which may outlast its connection.
    obeying: Arc<Mutex<()>>,
}

impl Control {
    pub(crate) fn new(inventory: Inventory, jobs: Arc<dyn Jobs>) -> Self {
        Self { inventory, jobs, obeying: Arc::default() }
    }

    pub(crate) async fn run(&self, connection: &Connection) -> Result<Infallible, LinkError> {
        // The hello must come after the last collector's last order.
        drop(self.obeying.lock().await);
        let (mut reports, orders) = connection.open_bi().await?;
        let held = self.jobs.held().borrow().keys().copied().collect();
        let hello = Hello { inventory: self.inventory.clone(), held };
        link::send(&mut reports, &Opening::Control(hello.into())).await?;
        tokio::select! {
            failure = self.report_ends(reports) => failure,
            failure = self.obey(orders) => failure,
        }
    }

    /// Reports each end once per connection, until an order says to forget it.
    async fn report_ends(&self, mut stream: SendStream) -> Result<Infallible, LinkError> {
        let (mut held, mut reported) = (self.jobs.held(), BTreeSet::new());
        loop {
            let mut news = Vec::new();
            {
                let held = held.borrow_and_update();
                reported.retain(|attempt| held.get(attempt).is_some_and(Option::is_some));
                for (&attempt, outcome) in held.iter() {
                    let outcome = outcome.as_ref().filter(|_| reported.insert(attempt));
                    news.extend(outcome.cloned().map(|outcome| Ended { attempt, outcome }));
                }
            }
            for ended in news {
                link::send(&mut stream, &ended).await?;
            }
            held.changed().await.map_err(io::Error::other)?;
        }
    }

    async fn obey(&self, mut stream: RecvStream) -> Result<Infallible, LinkError> {
        loop {
            let order = link::receive(&mut stream, MAX_MESSAGE_BYTES).await?;
            let (jobs, obeying) = (self.jobs.clone(), self.obeying.clone().lock_owned().await);
            off_thread(move || {
                jobs.obey(order);
                drop(obeying);
            })
            .await;
        }
    }
}
