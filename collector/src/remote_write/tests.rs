//! Tests a sender against a receiver on loopback, with the time passed in explicitly.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;

use anthill_plugins::delivery::http::DeliveryError;
use anthill_protocol::telemetry::metric::{self, SeriesKey};
use parking_lot::Mutex;
use prost::Message;
use tokio::time::Instant;

use super::request::{STALE_MARKER_BITS, WriteRequest};
use super::sender::SILENCE_TIMEOUT;
use super::*;
use crate::storage::remote_write_queue::{
    Arrival, CLOCK_STEP_SECONDS, MAX_QUEUED_VALUES, Queue, SETTLE_TIME, Sample,
};
use crate::tests::{LoneCollector, T0, frames, node};

const LOAD: &str = "anthill_node_load1";
const CUSTOM: &str = "custom";

#[derive(Default)]
struct Inbox {
    refusal: Option<u16>,
    heads: Vec<String>,
    accepted: Vec<request::TimeSeries>,
}

struct Receiver {
    config: RemoteWrite,
    inbox: Arc<Mutex<Inbox>>,
}

impl Receiver {
    fn start() -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let url = format!("http://{}/write", listener.local_addr().unwrap());
        let inbox = Arc::new(Mutex::new(Inbox::default()));
        let shared = inbox.clone();
        std::thread::spawn(move || {
            for stream in listener.incoming().flatten() {
                let mut request = BufReader::new(&stream);
                let lines = request.by_ref().lines().map(|line| line.unwrap().to_lowercase());
                let head = Vec::from_iter(lines.take_while(|line| !line.is_empty()));
                let length = head.iter().find_map(|line| line.strip_prefix("content-length: "));
                let mut body = vec![0; length.unwrap().parse().unwrap()];
                request.read_exact(&mut body).unwrap();
                let plain = snap::raw::Decoder::new().decompress_vec(&body).unwrap();
                let mut inbox = shared.lock();
                inbox.heads.push(head.join("\n"));
                if inbox.refusal.is_none() {
                    inbox.accepted.extend(WriteRequest::decode(&plain[..]).unwrap().series);
                }
                let status = inbox.refusal.unwrap_or(200);
                write!(&stream, "HTTP/1.1 {status} -\r\nContent-Length: 12\r\n\r\nout of order")
                    .unwrap();
            }
        });
        let config = RemoteWrite { url, interval: None, headers: BTreeMap::new() };
        Self { config, inbox }
    }

    /// Each point in order of arrival: its seconds after `T0`, and whether it is a stale marker.
    fn points(&self, name: &str) -> Vec<(f64, bool)> {
        let inbox = self.inbox.lock();
        let named = inbox.accepted.iter().filter(|series| series.labels[0].value == name);
        let points = named.flat_map(|series| &series.samples).map(|point| {
            let seconds = (point.timestamp_ms - *T0 * 1000) as f64 / 1000.0;
            (seconds, point.value.to_bits() == STALE_MARKER_BITS)
        });
        points.collect()
    }

    fn sender(&self, collector: &LoneCollector) -> Sender {
        collector
            .runtime
            .block_on(collector.history.remote_writer.new_sender("store", self.config.clone()))
    }
}

/// The node's load and, until second 25, an added sensor's value.
fn values(n: i64) -> Vec<(SeriesKey, i64)> {
    let custom = SeriesKey::external(CUSTOM, vec![("empty".into(), String::new())]);
    let custom = (n < 25).then_some((custom, 1.5_f64.to_bits() as i64));
    [(metric::LOAD_1.of_node(), n)].into_iter().chain(custom).collect()
}

fn sample(n: i64) -> Sample {
    let (keys, values): (Vec<_>, _) =
        values(n).into_iter().map(|(key, value)| (Arc::new(key), Some(value))).unzip();
    Sample { second: *T0 + n, keys: keys.into(), values }
}

fn live(n: i64) -> Arrival {
    Arrival { second: *T0 + n, is_live: true, is_stored: true }
}

fn offer(collector: &LoneCollector, seconds: std::ops::Range<i64>) {
    for n in seconds {
        collector.history.store.remote_write_queues.offer(&node(), live(n), || sample(n));
    }
}

/// Runs rounds until there is nothing more to send, as if the time were `later` from now.
fn send_all(
    collector: &LoneCollector,
    sender: &mut Sender,
    later: Duration,
) -> Result<(), sender::RoundError> {
    collector.runtime.block_on(async {
        loop {
            let nodes = sender.prepare_round().await;
            if !sender.round(nodes, Instant::now() + later).await? {
                return Ok(());
            }
        }
    })
}

fn every_ten(seconds: std::ops::Range<i64>) -> Vec<(f64, bool)> {
    seconds.step_by(10).map(|n| (n as f64, false)).collect()
}

#[test]
fn a_restarted_collector_sends_what_was_waiting_once_and_in_order() {
    let receiver = Receiver::start();
    let stopped = LoneCollector::new();
    let mut sender = receiver.sender(&stopped);
    stopped.store(&frames(10..1000, values));
    offer(&stopped, 10..21);
    send_all(&stopped, &mut sender, SETTLE_TIME).unwrap();
    receiver.inbox.lock().refusal = Some(503);
    offer(&stopped, 21..1000);
    send_all(&stopped, &mut sender, SETTLE_TIME).unwrap_err();

    // The node is switched off for a day in between.
    receiver.inbox.lock().refusal = None;
    let restarted = stopped.copy(&["log", "remote_write"]);
    let mut sender = receiver.sender(&restarted);
    restarted.store(&frames(90_000..90_020, values));
    offer(&restarted, 90_020..90_040);
    send_all(&restarted, &mut sender, SETTLE_TIME).unwrap();
    assert_eq!(receiver.points(LOAD), [every_ten(10..1000), every_ten(90_000..90_040)].concat());
    assert_eq!(receiver.points(CUSTOM), [(10.0, false), (20.0, false), (30.0, true)]);
}

#[test]
fn a_silent_node_gets_stale_markers_that_its_backlog_can_follow() {
    let receiver = Receiver::start();
    let collector = LoneCollector::new();
    let mut sender = receiver.sender(&collector);
    offer(&collector, 10..21);
    send_all(&collector, &mut sender, SETTLE_TIME).unwrap();
    assert_eq!(receiver.points(LOAD), every_ten(10..30));
    send_all(&collector, &mut sender, SILENCE_TIMEOUT).unwrap();
    let marked = [every_ten(10..30), vec![(29.999, true)]].concat();
    assert_eq!([receiver.points(LOAD), receiver.points(CUSTOM)], [marked.clone(), marked.clone()]);
    assert!(
        receiver
            .inbox
            .lock()
            .accepted
            .iter()
            .flat_map(|one| &one.labels)
            .all(|label| !label.value.is_empty())
    );

    offer(&collector, 60..61);
    offer(&collector, 15..60);
    send_all(&collector, &mut sender, SETTLE_TIME).unwrap();
    assert_eq!(receiver.points(LOAD), [marked, every_ten(30..70)].concat());
}

#[test]
fn only_429_and_server_errors_are_retried_and_a_refusal_shows_its_body() {
    let mut receiver = Receiver::start();
    receiver.config.headers = [("content-TYPE", "text/plain"), ("X-Tenant", "hpc")]
        .map(|(name, value)| (name.into(), value.into()))
        .into();
    for (status, is_retried) in [(400, false), (408, false), (429, true), (500, true)] {
        receiver.inbox.lock().refusal = Some(status);
        let error = request::post(&receiver.config, &[]).unwrap_err();
        assert_eq!(matches!(error, DeliveryError::Transient(_)), is_retried, "{status}");
        assert!(error.to_string().contains("out of order"), "{error}");
    }
    let head = receiver.inbox.lock().heads[0].clone();
    assert!(head.contains("x-tenant: hpc") && !head.contains("text/plain"), "{head}");
}

#[test]
fn a_node_waits_until_its_samples_have_come_in_order_for_a_while() {
    let mut queue = Queue::default();
    let start = Instant::now();
    let backlog_at = start + Duration::from_secs(1);
    queue.offer(&node(), live(50), start, || sample(50).into());
    queue.update_nodes(|_| true);
    queue.offer(&node(), Arrival { is_live: false, ..live(-100) }, backlog_at, || unreachable!());
    assert!(queue.progress(&node(), start + SETTLE_TIME, 100).is_none());
    assert!(queue.progress(&node(), backlog_at + SETTLE_TIME, 100).is_some());
}

#[test]
fn a_clock_that_is_set_far_back_resets_the_nodes_cursor_on_every_collector() {
    let mut ours = Queue::default();
    let mut theirs = Queue::default();
    let now = Instant::now();
    let cursor = |queue: &Queue| queue.cursors_since(None).1[0].1.second - *T0;
    ours.offer(&node(), live(1000), now, || sample(1000).into());
    ours.update_nodes(|_| true);
    let (version, cursors) = ours.cursors_since(None);
    theirs.merge_cursors(cursors);
    ours.offer(&node(), live(999 - CLOCK_STEP_SECONDS), now, || unreachable!());
    assert_eq!(ours.cursors_since(Some(version)).1, []);
    ours.offer(&node(), live(998 - CLOCK_STEP_SECONDS), now, || unreachable!());
    ours.merge_cursors(theirs.cursors_since(None).1);
    theirs.merge_cursors(ours.cursors_since(Some(version)).1);
    assert_eq!([cursor(&ours), cursor(&theirs)], [997 - CLOCK_STEP_SECONDS; 2]);
}

#[test]
fn a_full_queue_loses_only_samples_that_history_does_not_have() {
    let mut queue = Queue::default();
    let now = Instant::now();
    let large = |n| Arc::new(Sample { values: vec![None; MAX_QUEUED_VALUES / 2], ..sample(n) });
    for n in [10, 20, 30] {
        queue.offer(&node(), live(n), now, || large(n));
    }
    assert_eq!((queue.waiting(), queue.lost), (2, 0));
    queue.offer(&node(), Arrival { is_stored: false, ..live(40) }, now, || large(40));
    assert_eq!((queue.waiting(), queue.lost), (2, 1));
}

#[test]
fn a_long_queue_goes_in_several_requests() {
    let receiver = Receiver::start();
    let collector = LoneCollector::new();
    let mut sender = receiver.sender(&collector);
    for n in [30, 40, 50] {
        let mut wide = sample(n);
        wide.values.resize(sender::VALUES_PER_REQUEST / 2, None);
        collector.history.store.remote_write_queues.offer(&node(), live(n), || wide);
    }
    send_all(&collector, &mut sender, SETTLE_TIME).unwrap();
    assert_eq!(receiver.points(LOAD), every_ten(30..60));
    assert_eq!(receiver.inbox.lock().heads.len(), 2);
}
