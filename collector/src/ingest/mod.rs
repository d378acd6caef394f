//! Receives frames from agents, and acknowledges which are received and which are safe.
//!
//! One task writes everything that has queued up, with a single fsync. A frame is stored under the
//! name in its sender's certificate, so an agent can write only its own streams.

mod forward;

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::node::{MAX_PROBLEM_BYTES, MAX_PROBLEMS};
use anthill_protocol::rpc::message::{Ack, SafeFrames, Upload};
use anthill_protocol::telemetry::packed_key::PackedKey;
use anthill_protocol::telemetry::sample::{ChunkId, Decoder, Frame, FrameError};
use anthill_transport::error::LinkError;
use anthill_transport::link::{AckStream, UploadStream};
use anthill_transport::mesh::Mesh;
use parking_lot::Mutex;
use quinn::{RecvStream, SendStream};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::replication::Replicas;
use crate::storage::latest::Keys;
use crate::storage::remote_write_queue::{Arrival, Sample};
use crate::storage::samples;
use crate::storage::segment::Extent;
use crate::storage::store::Store;

const BATCH_FRAMES: usize = 8192;
/// The rate limit for one node: twice the rate at which an agent sends its backlog.
const NODE_BYTES_PER_SECOND: f64 = 4e6;
const BURST: Duration = Duration::from_secs(1);
/// The most chunks of one stream that may be waiting for their second copy. A full spool holds
/// fewer.
const MAX_OPEN_CHUNKS: usize = 20_000;
/// How long to delay the acknowledgement that a frame has been received. The frame usually becomes
/// safe in that time, and one message can then report both.
const LINGER: Duration = Duration::from_millis(300);
const RECHECK_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("some frames were not stored, and must be sent again")]
    Resend,
}

/// How far one chunk has been stored and replicated.
struct ChunkProgress {
    /// What the stream has stored on this collector's disk.
    own: Extent,
    /// How many frames each peer last reported having on disk.
    copies: BTreeMap<Name, u32>,
    acked_safe: u32,
}

/// What has been stored, replicated and acknowledged of one stream.
#[derive(Default)]
struct AckState {
    chunks: BTreeMap<ChunkId, ChunkProgress>,
    newest: Option<ChunkId>,
    received: u64,
    /// Frames that were discarded because history is off. They are acknowledged as safe, since the
    /// agent need not keep them either.
    dropped: BTreeMap<ChunkId, u32>,
    /// Whether the stream has a gap, which only a new stream can fill.
    is_broken: bool,
}

/// One stream of frames from an agent.
struct IngestStream {
    node: Name,
    acks: Mutex<AckState>,
    changed: Notify,
}

impl AckState {
    fn record_stored(&mut self, node: &Name, frame: &Frame) {
        if let Some(own) = samples::extent(node, std::slice::from_ref(frame)) {
            let new = ChunkProgress { own, copies: BTreeMap::new(), acked_safe: 0 };
            let own = &mut self.chunks.entry(frame.chunk).or_insert(new).own;
            own.frames = frame.index + 1;
            own.seconds.end = frame.second + 1;
        }
        self.newest = Some(frame.chunk);
        self.received += 1;
    }

    /// Returns what has become safe since the last call. Chunks that are safe and complete are
    /// forgotten, because repair brings them to any replica that still lacks them.
    fn take_safe(&mut self, needs_second_copy: bool, targets: &[Name]) -> Vec<SafeFrames> {
        let dropped = std::mem::take(&mut self.dropped).into_iter();
        let mut safe: Vec<SafeFrames> =
            dropped.map(|(chunk, frames)| SafeFrames { chunk, frames }).collect();
        self.chunks.retain(|&chunk, ChunkProgress { own, copies, acked_safe }| {
            let second_copy = copies.values().copied().max().unwrap_or(0);
            let frames = if needs_second_copy { own.frames.min(second_copy) } else { own.frames };
            if frames > *acked_safe {
                *acked_safe = frames;
                safe.push(SafeFrames { chunk, frames });
            }
            let is_sent = targets.iter().all(|peer| copies.get(peer) >= Some(&own.frames));
            self.newest == Some(chunk) || *acked_safe < own.frames || !is_sent
        });
        safe
    }
}

type QueuedFrame = (Arc<IngestStream>, Frame);

/// Stores frames with one fsync, and records the result in their streams.
fn store_batch(store: &Store, batch: &[QueuedFrame]) {
    let frames: Vec<_> = batch.iter().map(|(stream, frame)| (&stream.node, frame)).collect();
    let held = store.samples.append(&frames).unwrap_or_else(|error| {
        tracing::debug!(frames = frames.len(), %error, "cannot store a batch of frames");
        Vec::new()
    });
    for (n, (stream, frame)) in batch.iter().enumerate() {
        let mut acks = stream.acks.lock();
        acks.is_broken |= held.get(n).is_none_or(|&held| held <= frame.index)
            || acks.chunks.len() > MAX_OPEN_CHUNKS;
        if !acks.is_broken {
            acks.record_stored(&stream.node, frame);
        }
        stream.changed.notify_one();
    }
}

/// Limits how fast each node may send. For each node, the map holds the time by which the bytes
/// received so far would have arrived at the allowed rate.
#[derive(Default)]
struct RateLimiter(Mutex<HashMap<Name, Instant>>);

impl RateLimiter {
    /// Charges `bytes` to the node's rate limit. If it is sending too fast, returns when it may
    /// continue.
    fn throttle(&self, node: &Name, bytes: usize) -> Option<Instant> {
        let now = Instant::now();
        let mut paid_at = self.0.lock();
        let paid_at = paid_at.entry(node.clone()).or_insert(now);
        *paid_at = now.max(*paid_at)
            + Duration::from_secs_f64((size_of::<Frame>() + bytes) as f64 / NODE_BYTES_PER_SECOND);
        (*paid_at > now + BURST).then(|| *paid_at - BURST)
    }
}

/// Stores the frames that agents send, and forwards them to peers.
pub struct Ingestor {
    store: Arc<Store>,
    mesh: Arc<Mesh>,
    replicas: Arc<Replicas>,
    queue: mpsc::Sender<QueuedFrame>,
    arrivals: tokio::sync::Mutex<mpsc::Receiver<QueuedFrame>>,
    streams: Mutex<Vec<Weak<IngestStream>>>,
    rate_limiter: RateLimiter,
    /// Signals after each batch is stored.
    stored: watch::Sender<()>,
}

impl Ingestor {
    pub(crate) fn new(store: Arc<Store>, mesh: Arc<Mesh>, replicas: Arc<Replicas>) -> Self {
        let (queue, arrivals) = mpsc::channel(BATCH_FRAMES);
        Self {
            store,
            mesh,
            replicas,
            queue,
            arrivals: arrivals.into(),
            streams: Mutex::default(),
            rate_limiter: RateLimiter::default(),
            stored: watch::Sender::default(),
        }
    }

    fn streams(&self) -> Vec<Arc<IngestStream>> {
        self.streams.lock().iter().filter_map(Weak::upgrade).collect()
    }

    pub(crate) async fn write_queued_frames(self: Arc<Self>) -> Infallible {
        let mut arrivals = self.arrivals.lock().await;
        loop {
            let mut batch = Vec::new();
            arrivals.recv_many(&mut batch, BATCH_FRAMES).await;
            self.store.blocking(move |store| store_batch(store, &batch)).await;
            self.stored.send_replace(());
        }
    }

    /// Serves one stream of frames from `node`, until the stream fails or carries invalid data.
    pub async fn receive(
        &self,
        node: &Name,
        ack_stream: SendStream,
        uploads: RecvStream,
    ) -> IngestError {
        let stream =
            IngestStream { node: node.clone(), acks: Mutex::default(), changed: Notify::new() };
        let stream = Arc::new(stream);
        {
            let mut streams = self.streams.lock();
            // Prune only when the vector would grow, so that a burst of connections does not take
            // quadratic time.
            if streams.len() == streams.capacity() {
                streams.retain(|stream| stream.strong_count() > 0);
            }
            streams.push(Arc::downgrade(&stream));
        }
        tracing::debug!(%node, "a sample stream has opened");
        let Err(error) = tokio::select! {
            failure = self.receive_uploads(&stream, UploadStream::new(uploads)) => failure,
            failure = self.acknowledge(&stream, AckStream::new(ack_stream)) => failure,
        };
        let frames = stream.acks.lock().received;
        tracing::debug!(%node, frames, %error, "a sample stream has ended");
        error
    }

    async fn receive_uploads(
        &self,
        stream: &Arc<IngestStream>,
        mut uploads: UploadStream<RecvStream>,
    ) -> Result<Infallible, IngestError> {
        let mut decoder = Decoder::default();
        let mut keys = Keys::default();
        loop {
            let Upload { frame, digest } = uploads.receive().await?;
            if let Some(until) = self.rate_limiter.throttle(&stream.node, frame.size()) {
                sleep_until(until).await;
            }
            let row = decoder.decode(&frame)?;
            if frame.index == 0 {
                keys = Keys::default();
            }
            let new_series = row.new_series.iter().map(PackedKey::unpack);
            let new_series = new_series.collect::<Result<_, _>>().map_err(FrameError::from)?;
            self.store.latest.intern_keys(&mut keys, new_series);
            let is_stored = self.mesh.settings().policy.history;
            let second = frame.second;
            let arrival = Arrival { second, is_live: digest.is_some(), is_stored };
            self.store.remote_write_queues.offer(&stream.node, arrival, || Sample {
                second,
                keys: keys.clone(),
                values: row.values.into(),
            });
            if let Some(mut digest) = digest {
                digest.problems.truncate(MAX_PROBLEMS);
                digest.problems.retain(|problem| problem.len() <= MAX_PROBLEM_BYTES);
                self.store.latest.record(&stream.node, &keys, &row);
                self.mesh.live().record(&stream.node, digest, self.mesh.own_name(), Duration::ZERO);
            }
            if !is_stored {
                let mut acks = stream.acks.lock();
                acks.dropped.insert(frame.chunk, frame.index + 1);
                acks.received += 1;
                acks.is_broken |= acks.dropped.len() > MAX_OPEN_CHUNKS;
                stream.changed.notify_one();
                continue;
            }
            self.queue.send((stream.clone(), frame)).await.map_err(|_| IngestError::Resend)?;
        }
    }

    async fn acknowledge(
        &self,
        stream: &IngestStream,
        mut ack_stream: AckStream<SendStream>,
    ) -> Result<Infallible, IngestError> {
        let take_safe = || {
            let settings = self.mesh.settings();
            let targets =
                Self::forward_targets(&settings, &stream.node, &self.mesh.writable_peers());
            stream.acks.lock().take_safe(settings.safe_copies() > 1, &targets)
        };
        let mut acked = 0;
        loop {
            // Removing a collector can lower the number of copies that make a frame safe, so frames
            // that await copies are rechecked periodically.
            let awaits_copies =
                stream.acks.lock().chunks.values().any(|one| one.acked_safe < one.own.frames);
            if awaits_copies {
                let _ = timeout(RECHECK_INTERVAL, stream.changed.notified()).await;
            } else {
                stream.changed.notified().await;
            }
            if stream.acks.lock().is_broken {
                // Keep the stream open while storage is failing, so that its digests still show
                // that the node is alive.
                while self.store.problem().is_some() {
                    sleep(Duration::from_secs(1)).await;
                }
                return Err(IngestError::Resend);
            }
            let mut safe = take_safe();
            if safe.is_empty() && stream.acks.lock().received == acked {
                continue;
            }
            let lingering = async {
                while safe.is_empty() {
                    stream.changed.notified().await;
                    safe = take_safe();
                }
            };
            let _ = timeout(LINGER, lingering).await;
            acked = stream.acks.lock().received;
            ack_stream.send(Ack { received: acked, safe }).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{LoneCollector, frames, node};

    #[tokio::test(start_paused = true)]
    async fn a_node_is_throttled_above_4_mb_a_second() {
        for (bytes, is_slowed) in [(3_999_000, false), (4_001_000, true)] {
            let limiter = RateLimiter::default();
            for _ in 0..3 {
                assert_eq!(limiter.throttle(&node(), bytes).is_some(), is_slowed);
                tokio::time::advance(Duration::from_secs(1)).await;
            }
        }
    }

    #[test]
    fn a_stream_must_be_sent_again_once_over_20_000_chunks_lack_a_second_copy() {
        let lone = LoneCollector::new();
        let ingestor = &lone.history.ingestor;
        let stream =
            Arc::new(IngestStream { node: node(), acks: Mutex::default(), changed: Notify::new() });
        let is_broken_after = async |chunks: usize| {
            let mut stored = ingestor.stored.subscribe();
            let expected = stream.acks.lock().chunks.len() + chunks;
            for _ in 0..chunks {
                let frame = frames(20..21, |_| Vec::new()).remove(0);
                assert!(ingestor.queue.send((stream.clone(), frame)).await.is_ok());
            }
            let is_done = |_: &()| {
                let acks = stream.acks.lock();
                acks.is_broken || acks.chunks.len() == expected
            };
            drop(stored.wait_for(is_done).await.unwrap());
            stream.acks.lock().is_broken
        };
        let sending = async { [is_broken_after(20_001).await, is_broken_after(1).await] };
        let broken = lone.runtime.block_on(async {
            tokio::select! {
                broken = sending => broken,
                never = ingestor.clone().write_queued_frames() => match never {},
            }
        });
        assert_eq!(broken, [false, true]);
    }
}
