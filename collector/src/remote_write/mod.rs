//! Sends nodes' samples to receivers of Prometheus's remote write protocol, version 1.
//!
//! Each receiver has a `queue` of recent samples in memory, and a cursor for each node that says how
//! far the node has been sent. The `sender` goes on from each cursor in order of time, and reads from
//! stored history whatever the queue lacks. Cursors are saved to disk and shared between collectors,
//! so they outlast a restart and follow an agent that moves. `request` has the wire format.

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

use anthill_plugins::{Local, RemoteWrite};
use anthill_protocol::Name;
use anthill_protocol::blocking::off_thread;
use parking_lot::Mutex;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};

pub(crate) use self::queue::{Arrival, CursorVersion, Sample};
use self::queue::{CursorChanges, Queue};
use self::sender::Sender;
use crate::History;
use crate::exposition::Exposition;

const CHECK_CONFIG_EVERY: Duration = Duration::from_secs(2);
const DEFAULT_INTERVAL_SECONDS: i64 = 10;

/// Each receiver's queue, by the receiver's name.
#[derive(Clone, Default)]
pub struct Outlets(Arc<Mutex<BTreeMap<String, Arc<Mutex<Queue>>>>>);

impl Outlets {
    /// `sample` is called only if some receiver wants this second's.
    pub(crate) fn offer(&self, node: &Name, arrival: Arrival, sample: impl FnOnce() -> Sample) {
        let shared = LazyCell::new(|| Arc::new(sample()));
        for queue in self.0.lock().values() {
            queue.lock().offer(node, arrival, Instant::now(), || Arc::clone(&shared));
        }
    }

    /// `None` if this collector has no such receiver.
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
                ("anthill_remote_write_sent_total", "Nodes' samples that the receiver has taken."),
                labels,
                queue.sent as f64,
            );
            text.add(
                (
                    "anthill_remote_write_lost_total",
                    "Those that it refused, or that found no room to wait while history was off.",
                ),
                labels,
                queue.lost as f64,
            );
            text.add(
                ("anthill_remote_write_waiting", "Those that are waiting for it in memory."),
                labels,
                queue.waiting() as f64,
            );
        }
    }
}

impl History {
    /// Runs a sender for each receiver in the machine's files. A receiver that is changed keeps its
    /// queue and its cursors, and one that is removed loses both.
    pub async fn send_remote_writes(self: &Arc<Self>, local: Arc<Local>) -> Infallible {
        let mut running = BTreeMap::<String, (RemoteWrite, JoinSet<Infallible>)>::new();
        loop {
            let local = local.clone();
            let wanted = off_thread(move || local.remote_writes()).await;
            for (name, task) in running.extract_if(.., |name, _| !wanted.contains_key(name)) {
                drop(task);
                self.outlets.0.lock().remove(&name);
                // A file that stays only makes a later receiver of that name start further back.
                let _ = std::fs::remove_file(sender::cursor_file(&self.store.dir, &name));
            }
            for (name, config) in wanted {
                if running.get(&name).is_none_or(|(known, _)| *known != config) {
                    let sender = self.new_sender(&name, config.clone()).await;
                    running.insert(name, (config, JoinSet::from_iter([sender.run()])));
                }
            }
            sleep(CHECK_CONFIG_EVERY).await;
        }
    }

    async fn new_sender(self: &Arc<Self>, name: &str, config: RemoteWrite) -> Sender {
        let queue = self.outlets.0.lock().entry(name.into()).or_default().clone();
        let interval = config.interval.map(|every| every.as_secs().max(1) as i64);
        queue.lock().interval_seconds = interval.unwrap_or(DEFAULT_INTERVAL_SECONDS);
        let sender = Sender::new(self.clone(), name.into(), config, queue);
        sender.load_cursors().await;
        sender
    }
}
