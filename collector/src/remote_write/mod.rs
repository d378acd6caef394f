//! Sends nodes' samples to receivers of Prometheus's remote write protocol, version 1.
//!
//! Each receiver has a queue of recent samples in the store, and a cursor for each node that
//! records how far its samples have been sent. The `sender` continues from each cursor in time
//! order, and reads from stored history whatever the queue lacks. Cursors are saved to disk and
//! shared between collectors, so they survive a restart and follow an agent that fails over.
//! `request` has the wire format.

mod request;
mod sender;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_formats::prometheus::figures::Figures;
use anthill_plugins::{LocalPlugins, RemoteWrite};
use anthill_protocol::Name;
use anthill_transport::blocking::run_blocking;
use anthill_transport::mesh::Mesh;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::query::QueryEngine;
use crate::replication::Replicas;
use crate::storage::remote_write_queue::DEFAULT_INTERVAL_SECONDS;
use crate::storage::store::Store;
use sender::Sender;

const CONFIG_POLL_INTERVAL: Duration = Duration::from_secs(2);

/// Sends samples to every configured receiver.
pub struct RemoteWriter {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) queries: Arc<QueryEngine>,
}

impl RemoteWriter {
    /// Adds each receiver's counters to a `/metrics` page.
    pub fn expose(&self, us: &Name, figures: &mut Figures) {
        for (name, queue) in self.store.remote_write_queues.0.lock().iter() {
            let queue = queue.lock();
            let labels = [("collector", us.as_str()), ("receiver", name)];
            figures.add(
                ("anthill_remote_write_sent_total", "Node samples that the receiver has accepted."),
                labels,
                queue.sent as f64,
            );
            figures.add(
                (
                    "anthill_remote_write_lost_total",
                    "Node samples that the receiver rejected, or that did not fit in the queue \
                     while history was off.",
                ),
                labels,
                queue.lost as f64,
            );
            figures.add(
                (
                    "anthill_remote_write_waiting",
                    "Node samples that are queued in memory for the receiver.",
                ),
                labels,
                queue.waiting() as f64,
            );
        }
    }

    /// Runs a sender for each receiver in the machine's configuration. A receiver that is changed
    /// keeps its queue and cursors, and one that is removed loses both.
    pub(crate) async fn run(self: Arc<Self>, local: Arc<LocalPlugins>) -> Infallible {
        let mut running = BTreeMap::<String, (RemoteWrite, JoinSet<Infallible>)>::new();
        loop {
            let local = local.clone();
            let wanted = run_blocking(move || local.remote_writes()).await;
            for (name, task) in running.extract_if(.., |name, _| !wanted.contains_key(name)) {
                drop(task);
                self.store.remote_write_queues.0.lock().remove(&name);
                // If the file cannot be removed, a later receiver of the same name merely starts
                // further back.
                let _ = std::fs::remove_file(sender::cursor_file(&self.store.dir, &name));
            }
            for (name, config) in wanted {
                if running.get(&name).is_none_or(|(known, _)| *known != config) {
                    let sender = self.new_sender(&name, config.clone()).await;
                    running.insert(name, (config, JoinSet::from_iter([sender.run()])));
                }
            }
            sleep(CONFIG_POLL_INTERVAL).await;
        }
    }

    async fn new_sender(self: &Arc<Self>, name: &str, config: RemoteWrite) -> Sender {
        let queue = self.store.remote_write_queues.0.lock().entry(name.into()).or_default().clone();
        let interval = config.interval.map(|every| every.as_secs().max(1) as i64);
        queue.lock().interval_seconds = interval.unwrap_or(DEFAULT_INTERVAL_SECONDS);
        let sender = Sender::new(self.clone(), name.into(), config, queue);
        sender.load_cursors().await;
        sender
    }
}
