//! Takes frames from agents, and tells them which are received and which are safe.
//!
//! One task writes whatever has queued up with a single fsync. A frame is filed under the name
//! in its sender's certificate, so an agent can write only its own streams.

use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::sync::{Arc, Weak};
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::link::{LinkError, Receipts, Uploads};
use anthill_protocol::message::{Receipt, Safe, Upload};
use anthill_protocol::node::{MAX_PROBLEM_BYTES, MAX_PROBLEMS};
use anthill_protocol::packed_key::PackedKey;
use anthill_protocol::sample::{ChunkId, Decoder, Frame, FrameError};
use parking_lot::Mutex;
use quinn::{RecvStream, SendStream};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, sleep, sleep_until, timeout};

use crate::latest::Keys;
use crate::segment::Extent;
use crate::{History, remote_write, samples};

const BATCH_FRAMES: usize = 8192;
/// Twice the rate at which an agent sends its backlog.
const NODE_BYTES_PER_SECOND: f64 = 4e6;
const BURST: Duration = Duration::from_secs(1);
/// Chunks of one stream that may wait for their second copy. A full spool has fewer.
const MAX_OPEN_CHUNKS: usize = 20_000;
/// How long word that a frame is received waits for word that it is safe, to go in one message.
const LINGER: Duration = Duration::from_millis(300);
const LOOK_AGAIN: Duration = Duration::from_secs(5);

#[derive(Debug, thiserror::Error)]
pub enum IngestError {
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error(transparent)]
    Frame(#[from] FrameError),
    #[error("some frames were not kept, and must be sent again")]
    Resend,
}

/// How far one chunk has got.
pub(crate) struct Progress {
    /// What the stream has put on our disk.
    pub(crate) own: Extent,
    /// How many frames each peer last said that it has on disk.
    pub(crate) copies: BTreeMap<Name, u32>,
    told_safe: u32,
}

#[derive(Default)]
pub(crate) struct Books {
    pub(crate) chunks: BTreeMap<ChunkId, Progress>,
    newest: Option<ChunkId>,
    received: u64,
    /// What has come while history is off, which the agent need not keep either.
    dropped: BTreeMap<ChunkId, u32>,
    /// The stream has a hole, which only a new one can fill.
    pub(crate) is_broken: bool,
}

/// One stream of frames from an agent.
pub(crate) struct Feed {
    pub(crate) node: Name,
    pub(crate) books: Mutex<Books>,
    pub(crate) changed: Notify,
}

impl Books {
    fn note_stored(&mut self, node: &Name, frame: &Frame) {
        if let Some(own) = samples::extent(node, std::slice::from_ref(frame)) {
            let new = Progress { own, copies: BTreeMap::new(), told_safe: 0 };
            let own = &mut self.chunks.entry(frame.chunk).or_insert(new).own;
            (own.frames, own.seconds.end) = (frame.index + 1, frame.second + 1);
        }
        (self.newest, self.received) = (Some(frame.chunk), self.received + 1);
    }

    /// What has become safe since the last call. A chunk that is safe and complete is forgotten:
    /// repair brings it to any home that it has yet to reach.
    fn take_safe(&mut self, needs_second_copy: bool, targets: &[Name]) -> Vec<Safe> {
        let dropped = std::mem::take(&mut self.dropped).into_iter();
        let mut safe: Vec<Safe> = dropped.map(|(chunk, frames)| Safe { chunk, frames }).collect();
        self.chunks.retain(|&chunk, Progress { own, copies, told_safe }| {
            let second_copy = copies.values().copied().max().unwrap_or(0);
            let frames = if needs_second_copy { own.frames.min(second_copy) } else { own.frames };
            if frames > *told_safe {
                *told_safe = frames;
                safe.push(Safe { chunk, frames });
            }
            let is_sent = targets.iter().all(|peer| copies.get(peer) >= Some(&own.frames));
            self.newest == Some(chunk) || *told_safe < own.frames || !is_sent
        });
        safe
    }
}

type Arrival = (Arc<Feed>, Frame);

pub(crate) struct Ingest {
    queue: mpsc::Sender<Arrival>,
    arrivals: tokio::sync::Mutex<mpsc::Receiver<Arrival>>,
    feeds: Mutex<Vec<Weak<Feed>>>,
    /// When each node will have paid for what it has sent, over all its streams.
    paid_at: Mutex<HashMap<Name, Instant>>,
    /// Changes after each batch.
    pub(crate) stored: watch::Sender<()>,
}

impl Default for Ingest {
    fn default() -> Self {
        let (queue, arrivals) = mpsc::channel(BATCH_FRAMES);
        let (feeds, paid_at, stored) = Default::default();
        Self { queue, arrivals: arrivals.into(), feeds, paid_at, stored }
    }
}

impl Ingest {
    /// Until when a node that sends too fast must wait.
    fn pace(&self, node: &Name, bytes: usize) -> Option<Instant> {
        let (now, mut paid_at) = (Instant::now(), self.paid_at.lock());
        let paid_at = paid_at.entry(node.clone()).or_insert(now);
        *paid_at = now.max(*paid_at)
            + Duration::from_secs_f64((size_of::<Frame>() + bytes) as f64 / NODE_BYTES_PER_SECOND);
        (*paid_at > now + BURST).then(|| *paid_at - BURST)
    }

    pub(crate) fn feeds(&self) -> Vec<Arc<Feed>> {
        self.feeds.lock().iter().filter_map(Weak::upgrade).collect()
    }
}

impl History {
    pub(crate) async fn write_arrivals(&self) -> Infallible {
        let mut arrivals = self.ingest.arrivals.lock().await;
        loop {
            let mut batch = Vec::new();
            arrivals.recv_many(&mut batch, BATCH_FRAMES).await;
            self.with_store(move |store| {
                let frames: Vec<_> =
                    batch.iter().map(|(feed, frame)| (&feed.node, frame)).collect();
                let held = store.samples.append(&frames).unwrap_or_default();
                for (n, (feed, frame)) in batch.iter().enumerate() {
                    let mut books = feed.books.lock();
                    books.is_broken |= held.get(n).is_none_or(|&held| held <= frame.index)
                        || books.chunks.len() > MAX_OPEN_CHUNKS;
                    if !books.is_broken {
                        books.note_stored(&feed.node, frame);
                    }
                    feed.changed.notify_one();
                }
            })
            .await;
            self.ingest.stored.send_replace(());
        }
    }

    /// Serves one stream of frames from `node`, until it fails or sends nonsense.
    pub async fn receive(
        &self,
        node: &Name,
        receipts: SendStream,
        uploads: RecvStream,
    ) -> IngestError {
        let feed = Feed { node: node.clone(), books: Mutex::default(), changed: Notify::new() };
        let feed = Arc::new(feed);
        {
            let mut feeds = self.ingest.feeds.lock();
            // Only before it would grow, which keeps a rush of agents from being quadratic.
            if feeds.len() == feeds.capacity() {
                feeds.retain(|feed| feed.strong_count() > 0);
            }
            feeds.push(Arc::downgrade(&feed));
        }
        let Err(error) = tokio::select! {
            failure = self.take_uploads(&feed, Uploads::on(uploads)) => failure,
            failure = self.acknowledge(&feed, Receipts::on(receipts)) => failure,
        };
        error
    }

    async fn take_uploads(
        &self,
        feed: &Arc<Feed>,
        mut uploads: Uploads<RecvStream>,
    ) -> Result<Infallible, IngestError> {
        let (mut decoder, mut keys) = (Decoder::default(), Keys::default());
        loop {
            let Upload { frame, digest } = uploads.receive().await?;
            if let Some(until) = self.ingest.pace(&feed.node, frame.size()) {
                sleep_until(until).await;
            }
            let row = decoder.decode(&frame)?;
            if frame.index == 0 {
                keys = Keys::default();
            }
            let new_series = row.new_series.iter().map(PackedKey::unpack);
            let new_series = new_series.collect::<Result<_, _>>().map_err(FrameError::from)?;
            self.store.latest.extend(&mut keys, new_series);
            let is_stored = self.mesh.settings().policy.history;
            let second = frame.second;
            let arrival = remote_write::Arrival { second, is_live: digest.is_some(), is_stored };
            self.outlets.offer(&feed.node, arrival, || remote_write::Sample {
                second,
                keys: keys.clone(),
                values: row.values.into(),
            });
            if let Some(mut digest) = digest {
                digest.problems.truncate(MAX_PROBLEMS);
                digest.problems.retain(|problem| problem.len() <= MAX_PROBLEM_BYTES);
                self.store.latest.note(&feed.node, &keys, &row);
                self.live().note(&feed.node, digest, self.mesh.us(), Duration::ZERO);
            }
            if !is_stored {
                let mut books = feed.books.lock();
                books.dropped.insert(frame.chunk, frame.index + 1);
                (books.received, books.is_broken) =
                    (books.received + 1, books.is_broken || books.dropped.len() > MAX_OPEN_CHUNKS);
                feed.changed.notify_one();
                continue;
            }
            self.ingest.queue.send((feed.clone(), frame)).await.map_err(|_| IngestError::Resend)?;
        }
    }

    async fn acknowledge(
        &self,
        feed: &Feed,
        mut receipts: Receipts<SendStream>,
    ) -> Result<Infallible, IngestError> {
        let take_safe = || {
            let settings = self.mesh.settings();
            let targets = Self::targets(&settings, &feed.node, &self.mesh.takers());
            feed.books.lock().take_safe(settings.safe_copies() > 1, &targets)
        };
        let mut told = 0;
        loop {
            // What it takes to be safe can change too, when a collector is removed.
            let waits = feed.books.lock().chunks.values().any(|one| one.told_safe < one.own.frames);
            match waits {
                true => _ = timeout(LOOK_AGAIN, feed.changed.notified()).await,
                false => feed.changed.notified().await,
            }
            if feed.books.lock().is_broken {
                // Meanwhile its digests still show that the node is alive.
                while self.problem().is_some() {
                    sleep(Duration::from_secs(1)).await;
                }
                return Err(IngestError::Resend);
            }
            let mut safe = take_safe();
            if safe.is_empty() && feed.books.lock().received == told {
                continue;
            }
            let lingering = async {
                while safe.is_empty() {
                    feed.changed.notified().await;
                    safe = take_safe();
                }
            };
            let _ = timeout(LINGER, lingering).await;
            told = feed.books.lock().received;
            receipts.send(Receipt { received: told, safe }).await?;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tests::{Lone, frames, node};

    #[tokio::test(start_paused = true)]
    async fn a_node_is_slowed_past_4_mb_a_second() {
        for (bytes, is_slowed) in [(3_999_000, false), (4_001_000, true)] {
            let ingest = Ingest::default();
            for _ in 0..3 {
                assert_eq!(ingest.pace(&node(), bytes).is_some(), is_slowed);
                tokio::time::advance(Duration::from_secs(1)).await;
            }
        }
    }

    #[test]
    fn a_stream_must_be_sent_again_once_over_20_000_chunks_lack_a_second_copy() {
        let lone = Lone::new();
        let history = &lone.history;
        let feed = Arc::new(Feed { node: node(), books: Mutex::default(), changed: Notify::new() });
        let is_broken_after = async |chunks: usize| {
            let mut stored = history.ingest.stored.subscribe();
            let expected = feed.books.lock().chunks.len() + chunks;
            for _ in 0..chunks {
                let frame = frames(20..21, |_| Vec::new()).remove(0);
                assert!(history.ingest.queue.send((feed.clone(), frame)).await.is_ok());
            }
            let is_done = |_: &()| {
                let books = feed.books.lock();
                books.is_broken || books.chunks.len() == expected
            };
            drop(stored.wait_for(is_done).await.unwrap());
            feed.books.lock().is_broken
        };
        let sending = async { [is_broken_after(20_001).await, is_broken_after(1).await] };
        let broken = lone.runtime.block_on(async {
            tokio::select! {
                broken = sending => broken,
                never = history.write_arrivals() => match never {},
            }
        });
        assert_eq!(broken, [false, true]);
    }
}
