//! The streams on which orders and inquiries come down, and the progress of attempts goes up.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::io;
use std::sync::Arc;

use anthill_protocol::AttemptId;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::dossier::{Inquiry, Testimony};
use anthill_protocol::launch::Progress;
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{Hello, MAX_MESSAGE_BYTES, Opening, Order, Report};
use anthill_protocol::node::Inventory;
use quinn::{Connection, RecvStream, SendStream};
use tokio::sync::{Mutex, watch};

/// The attempts that a node remembers.
pub type Held = BTreeMap<AttemptId, Progress>;

/// Whatever runs a node's jobs: its keepers, or in the simulation, a stand-in for them.
pub trait Jobs: Send + Sync {
    fn held(&self) -> watch::Receiver<Held>;

    /// May block.
    fn obey(self: Arc<Self>, order: Order);

    /// May block.
    fn testify(&self, inquiry: Inquiry) -> Testimony;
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
            failure = self.report(reports) => failure,
            failure = self.obey(orders) => failure,
            failure = self.take_inquiries(connection) => failure,
        }
    }

    /// Reports each stage once per connection, until an order says to forget the attempt.
    async fn report(&self, mut stream: SendStream) -> Result<Infallible, LinkError> {
        let (mut held, mut reported) = (self.jobs.held(), BTreeMap::new());
        loop {
            let mut news = Vec::new();
            {
                let held = held.borrow_and_update();
                let is_news = |progress: &Progress| *progress != Progress::Launched;
                reported.retain(|attempt, _| held.get(attempt).is_some_and(is_news));
                for (&attempt, progress) in held.iter().filter(|(_, progress)| is_news(progress)) {
                    if reported.insert(attempt, progress.has_ended()) != Some(progress.has_ended())
                    {
                        news.push(Report { attempt, progress: progress.clone(), dossier: None });
                    }
                }
            }
            for mut report in news {
                if matches!(&report.progress, Progress::Ended(outcome) if outcome.has_dossier) {
                    let (jobs, inquiry) = (
                        self.jobs.clone(),
                        Inquiry::Dossier { attempt: report.attempt, with_output: false },
                    );
                    if let Testimony::Dossier(dossier) =
                        off_thread(move || jobs.testify(inquiry)).await
                    {
                        report.dossier = dossier;
                    }
                }
                link::send(&mut stream, &report).await?;
            }
            held.changed().await.map_err(io::Error::other)?;
        }
    }

    async fn take_inquiries(&self, connection: &Connection) -> Result<Infallible, LinkError> {
        loop {
            let ((mut send, mut receive), jobs) =
                (connection.accept_bi().await?, self.jobs.clone());
            tokio::spawn(async move {
                let inquiry = link::receive(&mut receive, MAX_MESSAGE_BYTES).await?;
                link::send(&mut send, &off_thread(move || jobs.testify(inquiry)).await).await
            });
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
