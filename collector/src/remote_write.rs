//! Passes what our agents send on to Prometheus's remote write, version 1.
//!
//! Each receiver has a queue in memory. When that is full, the oldest go, and the loss is counted.

use std::cell::LazyCell;
use std::collections::{BTreeMap, VecDeque};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_plugins::http::{self, Undelivered};
use anthill_plugins::{Local, RemoteWrite};
use anthill_protocol::Name;
use anthill_protocol::blocking::off_thread;
use parking_lot::Mutex;
use prost::Message;
use tokio::task::JoinSet;
use tokio::time::sleep;

use crate::exposition::{self, Exposition};
use crate::latest::Newest;

const INTERVAL_SECONDS: i64 = 10;
const SEND_EVERY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
/// Of 16 bytes each.
const MAX_QUEUED_VALUES: usize = 8_000_000;
const VALUES_PER_REQUEST: usize = 20_000;
const HEADERS: [(&str, &str); 3] = [
    ("Content-Type", "application/x-protobuf"),
    ("Content-Encoding", "snappy"),
    ("X-Prometheus-Remote-Write-Version", "0.1.0"),
];

#[derive(Message)]
struct WriteRequest {
    #[prost(message, repeated, tag = "1")]
    series: Vec<TimeSeries>,
}

#[derive(Message)]
struct TimeSeries {
    #[prost(message, repeated, tag = "1")]
    labels: Vec<Label>,
    #[prost(message, repeated, tag = "2")]
    samples: Vec<Point>,
}

#[derive(Message)]
struct Label {
    #[prost(string, tag = "1")]
    name: String,
    #[prost(string, tag = "2")]
    value: String,
}

#[derive(Message)]
struct Point {
    #[prost(double, tag = "1")]
    value: f64,
    #[prost(int64, tag = "2")]
    timestamp_ms: i64,
}

/// A node's sample, with its second.
type Queued = Arc<(Name, i64, Newest)>;

#[derive(Default)]
struct Queue {
    samples: VecDeque<Queued>,
    values: usize,
    sent: u64,
    lost: u64,
}

impl Queue {
    fn pop(&mut self) -> Option<Queued> {
        self.samples.pop_front().inspect(|one| self.values -= one.2.values.len())
    }
}

struct Receiver {
    config: RemoteWrite,
    queue: Arc<Mutex<Queue>>,
    /// Dropping it ends the sending.
    _task: JoinSet<Infallible>,
}

#[derive(Default)]
pub struct Outlets(Mutex<BTreeMap<String, Receiver>>);

fn encode(batch: &[Queued]) -> Vec<u8> {
    let series = batch.iter().flat_map(|one| {
        let (node, second, Newest { keys, values, .. }) = &**one;
        keys.iter().zip(values).filter_map(move |(key, stored)| {
            let value = Some(key.value((*stored)?)).filter(|value| !value.is_nan())?;
            let mut labels = exposition::labels(node, key);
            labels.insert("__name__".into(), exposition::name(key)?);
            let labels = labels.into_iter().map(|(name, value)| Label { name, value }).collect();
            Some(TimeSeries { labels, samples: vec![Point { value, timestamp_ms: second * 1000 }] })
        })
    });
    let plain = WriteRequest { series: series.collect() }.encode_to_vec();
    snap::raw::Encoder::new().compress_vec(&plain).unwrap_or_default()
}

async fn send(name: String, config: RemoteWrite, queue: Arc<Mutex<Queue>>) -> Infallible {
    let (mut batch, mut pause, mut complaint) = (Vec::<Queued>::new(), SEND_EVERY, None);
    loop {
        let mut values: usize = batch.iter().map(|one| one.2.values.len()).sum();
        while values < VALUES_PER_REQUEST
            && let Some(one) = queue.lock().pop()
        {
            values += one.2.values.len();
            batch.push(one);
        }
        let (config, sent) = (config.clone(), batch.clone());
        let post = move || {
            let own = config.headers.iter().map(|(name, value)| (&**name, &**value));
            http::post(&config.url, HEADERS.into_iter().chain(own), &encode(&sent))
        };
        let failure = if batch.is_empty() { None } else { off_thread(post).await.err() };
        if let Some(error) = failure.as_ref().filter(|_| failure != complaint) {
            tracing::warn!(receiver = name, %error, "remote write has failed");
        }
        match &failure {
            None => queue.lock().sent += batch.drain(..).count() as u64,
            Some(Undelivered::ForGood(_)) => queue.lock().lost += batch.drain(..).count() as u64,
            Some(Undelivered::ForNow(_)) => {}
        }
        pause = if batch.is_empty() { SEND_EVERY } else { LONGEST_PAUSE.min(2 * pause) };
        complaint = failure;
        if !batch.is_empty() || values < VALUES_PER_REQUEST {
            sleep(pause).await;
        }
    }
}

impl Outlets {
    /// `sample` is called only if a receiver is due one, and may find that there is none to give.
    pub(crate) fn offer(&self, node: &Name, second: i64, sample: impl FnOnce() -> Option<Newest>) {
        let shared = LazyCell::new(|| Some(Arc::new((node.clone(), second, sample()?))));
        for Receiver { config, queue, .. } in self.0.lock().values() {
            if second % config.interval.map_or(INTERVAL_SECONDS, |every| every.as_secs() as i64)
                == 0
                && let Some(shared) = &*shared
            {
                let mut queue = queue.lock();
                queue.samples.push_back(shared.clone());
                queue.values += shared.2.values.len();
                while queue.values > MAX_QUEUED_VALUES && queue.pop().is_some() {
                    queue.lost += 1;
                }
            }
        }
    }

    /// Keeps the receivers as the machine's files have them. One that is changed keeps its queue.
    pub async fn follow(&self, local: Arc<Local>) -> Infallible {
        loop {
            let local = local.clone();
            let wanted = off_thread(move || local.remote_writes()).await;
            {
                let mut receivers = self.0.lock();
                receivers.retain(|name, _| wanted.contains_key(name));
                for (name, config) in wanted {
                    if receivers.get(&name).is_none_or(|known| known.config != config) {
                        let queue =
                            receivers.remove(&name).map(|known| known.queue).unwrap_or_default();
                        let task =
                            JoinSet::from_iter([send(name.clone(), config.clone(), queue.clone())]);
                        receivers.insert(name, Receiver { config, queue, _task: task });
                    }
                }
            }
            sleep(2 * SEND_EVERY).await;
        }
    }

    pub fn expose(&self, us: &Name, text: &mut Exposition) {
        for (name, Receiver { queue, .. }) in self.0.lock().iter() {
            let (queue, labels) = (queue.lock(), [("collector", us.as_str()), ("receiver", name)]);
            text.add(
                ("anthill_remote_write_sent_total", "Nodes' samples that the receiver has taken."),
                labels,
                queue.sent as f64,
            );
            text.add(
                (
                    "anthill_remote_write_lost_total",
                    "Those that it refused, or that found no room to wait.",
                ),
                labels,
                queue.lost as f64,
            );
            text.add(
                ("anthill_remote_write_waiting", "Those that are waiting for it."),
                labels,
                queue.samples.len() as f64,
            );
        }
    }
}
