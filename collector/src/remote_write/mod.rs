//! Sends nodes' samples to receivers of Prometheus's remote write protocol, version 1.
//!
//! Each receiver has a `queue` of recent samples in memory, and a cursor for each node that records
//! how far its samples have been sent. The `sender` continues from each cursor in time order, and
//! reads from stored history whatever the queue lacks. Cursors are saved to disk and shared between
//! collectors, so they survive a restart and follow an agent that fails over. `request` has the
//! wire format.

mod queue;
mod request;
mod sender;
#[cfg(test)]
mod tests;

use std::cell::LazyCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_formats::prometheus::write::Exposition;
use anthill_plugins::{LocalPlugins, RemoteWrite};
use anthill_protocol::Name;
use anthill_transport::blocking::run_blocking;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

use crate::History;
use queue::{CursorChanges, Queue};
use sender::Sender;

pub(crate) use queue::{Arrival, CursorVersion, Sample};

const CONFIG_POLL_INTERVAL: Duration = Duration::from_secs(2);
const DEFAULT_INTERVAL_SECONDS: i64 = 10;

/// Each receiver's queue, by the receiver's name.
#[derive(Clone, Default)]
pub struct RemoteWriters(Arc<Mutex<BTreeMap<String, Arc<Mutex<Queue>>>>>);

impl RemoteWriters {
    /// Offers a node's sample to every receiver. `sample` is called only if some receiver wants
    /// this second.
    pub(crate) fn offer(&self, node: &Name, arrival: Arrival, sample: impl FnOnce() -> Sample) {
        let shared = LazyCell::new(|| Arc::new(sample()));
        for queue in self.0.lock().values() {
            queue.lock().offer(node, arrival, Instant::now(), || Arc::clone(&shared));
        }
    }

    /// A receiver's cursors that have changed since a version, or `None` if this collector has no
    /// such receiver.
    pub(crate) fn cursors(
        &self,
        receiver: &str,
        since: Option<CursorVersion>,
    ) -> Option<CursorChanges> {
        Some(self.0.lock().get(receiver)?.lock().cursors_since(since))
    }

    pub fn expose(&self, us: &Name, text: &mut Exposition) {
        for (name, queue) in self.0.lock().iter() {
            let queue = queue.lock();
            let labels = [("collector", us.as_str()), ("receiver", name)];
            text.add(
                ("anthill_remote_write_sent_total", "Node samples that the receiver has accepted."),
                labels,
                queue.sent as f64,
            );
            text.add(
                (
                    "anthill_remote_write_lost_total",
                    "Node samples that the receiver rejected, or that did not fit in the queue \
                     while history was off.",
                ),
                labels,
                queue.lost as f64,
            );
            text.add(
                (
                    "anthill_remote_write_waiting",
                    "Node samples that are queued in memory for the receiver.",
                ),
                labels,
                queue.waiting() as f64,
            );
        }
    }
}

impl History {
    /// Runs a sender for each receiver in the machine's configuration. A receiver that is changed
    /// keeps its queue and cursors, and one that is removed loses both.
    pub async fn send_remote_writes(self: &Arc<Self>, local: Arc<LocalPlugins>) -> Infallible {
        let mut running = BTreeMap::<String, (RemoteWrite, JoinSet<Infallible>)>::new();
        loop {
            let local = local.clone();
            let wanted = run_blocking(move || local.remote_writes()).await;
            for (name, task) in running.extract_if(.., |name, _| !wanted.contains_key(name)) {
                drop(task);
                self.remote_writers.0.lock().remove(&name);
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
        let queue = self.remote_writers.0.lock().entry(name.into()).or_default().clone();
        let interval = config.interval.map(|every| every.as_secs().max(1) as i64);
        queue.lock().interval_seconds = interval.unwrap_or(DEFAULT_INTERVAL_SECONDS);
        let sender = Sender::new(self.clone(), name.into(), config, queue);
        sender.load_cursors().await;
        sender
    }
}
