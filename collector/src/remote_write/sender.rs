//! Sends one receiver the samples of the nodes that this collector is responsible for, from the
//! queue or from history.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_plugins::RemoteWrite;
use anthill_plugins::delivery::http::DeliveryError;
use anthill_protocol::Name;
use anthill_protocol::config::settings;
use anthill_protocol::encoding::disk;
use anthill_transport::blocking::run_blocking;
use backon::{BackoffBuilder, ExponentialBuilder};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::{RemoteWriter, request};
use crate::encoding::block;
use crate::error::{HistoryError, Result};
use crate::replication::peer_rpc::PeerCall;
use crate::storage::read_request::SeriesFilter;
use crate::storage::remote_write_queue::{
    Cursor, CursorChanges, CursorVersion, Queue, Sample, Update,
};
use crate::storage::segment::{Block, Resolution};

const ROUND_INTERVAL: Duration = Duration::from_secs(1);
const MAX_BACKOFF: Duration = Duration::from_secs(30);
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_secs(2))
    .with_max_delay(MAX_BACKOFF)
    .without_max_times();
const PEER_TIMEOUT: Duration = Duration::from_secs(2);
const WARN_INTERVAL: Duration = Duration::from_secs(10);
/// A node that no collector has heard from for this long gets stale markers.
pub(super) const SILENCE_TIMEOUT: Duration = Duration::from_secs(15);
pub(super) const VALUES_PER_REQUEST: usize = 20_000;
/// The shortest and longest windows in which history is searched. The window grows while it finds
/// nothing.
const WINDOW_SECONDS: [i64; 2] = [300, 24 * 3600];

#[derive(Debug, thiserror::Error)]
pub(super) enum RoundError {
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Receiver(#[from] DeliveryError),
}

pub(super) fn cursor_file(data: &Path, receiver: &str) -> PathBuf {
    data.join("remote_write").join(receiver)
}

pub(super) struct Sender {
    writer: Arc<RemoteWriter>,
    name: String,
    config: RemoteWrite,
    queue: Arc<Mutex<Queue>>,
    /// The reachable peers that also have this receiver, each with the version of its cursors that
    /// has been merged.
    peers: BTreeMap<Name, CursorVersion>,
    started: Instant,
    saved: Option<(CursorVersion, Instant)>,
    warned_at: Option<Instant>,
}

impl Sender {
    pub(super) fn new(
        writer: Arc<RemoteWriter>,
        name: String,
        config: RemoteWrite,
        queue: Arc<Mutex<Queue>>,
    ) -> Self {
        let started = Instant::now();
        Self {
            writer,
            name,
            config,
            queue,
            peers: BTreeMap::new(),
            started,
            saved: None,
            warned_at: None,
        }
    }

    pub(super) async fn load_cursors(&self) {
        let path = cursor_file(&self.writer.store.dir, &self.name);
        match run_blocking(move || disk::load(&path)).await {
            Ok(cursors) => self.queue.lock().merge_cursors(cursors.unwrap_or_default()),
            Err(error) => {
                tracing::warn!(%error, "remote write may skip the samples that were waiting")
            }
        }
    }

    async fn save_cursors(&mut self) {
        if self.saved.is_some_and(|(version, _)| version == self.queue.lock().version()) {
            return;
        }
        let (version, cursors) = self.queue.lock().cursors_since(None);
        let path = cursor_file(&self.writer.store.dir, &self.name);
        let save = move || {
            disk::create_dir(path.parent().unwrap_or(&path), 0o700)?;
            disk::save(&path, &cursors)
        };
        match run_blocking(save).await {
            Ok(()) => self.saved = Some((version, Instant::now())),
            Err(error) => self.warn(&error, Instant::now()),
        }
    }

    async fn fetch_peers_cursors(&mut self) {
        let known = std::mem::take(&mut self.peers);
        for peer in self.writer.mesh.reachable() {
            let call = PeerCall::RemoteWriteCursors(self.name.clone(), known.get(&peer).copied());
            let answer = self.writer.replicas.call_peer::<Option<CursorChanges>>(&peer, &call);
            if let Ok(Ok(Some((version, cursors)))) = timeout(PEER_TIMEOUT, answer).await {
                self.queue.lock().merge_cursors(cursors);
                self.peers.insert(peer, version);
            }
        }
    }

    fn warn(&mut self, error: &dyn std::error::Error, now: Instant) {
        if self.warned_at.is_none_or(|at| now >= at + WARN_INTERVAL) {
            tracing::warn!(receiver = self.name, %error, "remote write has failed");
            self.warned_at = Some(now);
        }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let mut backoff = BACKOFF.build();
        let mut retry_at = Instant::now();
        loop {
            let nodes = self.prepare_round().await;
            if Instant::now() >= retry_at {
                match self.round(nodes, Instant::now()).await {
                    Ok(has_more) => {
                        backoff = BACKOFF.build();
                        if has_more {
                            continue;
                        }
                    }
                    Err(error) => {
                        self.warn(&error, Instant::now());
                        retry_at = Instant::now() + backoff.next().unwrap_or(MAX_BACKOFF);
                    }
                }
            }
            sleep(ROUND_INTERVAL).await;
        }
    }

    /// Updates the cursors, and returns the nodes that have one.
    pub(super) async fn prepare_round(&mut self) -> Vec<Name> {
        self.fetch_peers_cursors().await;
        let settings = self.writer.mesh.settings();
        let nodes = self.queue.lock().update_nodes(|node| settings.nodes.contains_key(node));
        self.save_cursors().await;
        nodes
    }

    /// Sends the next samples of each node. Returns whether some node may have more.
    pub(super) async fn round(
        &mut self,
        nodes: Vec<Name>,
        now: Instant,
    ) -> Result<bool, RoundError> {
        let mut reporting = Vec::new();
        let mut silent = Vec::new();
        for node in nodes {
            let heartbeat = self.writer.mesh.live().heartbeat(&node);
            let age = heartbeat.as_ref().map_or(now - self.started, |seen| seen.age());
            let is_silent = age >= SILENCE_TIMEOUT;
            if self.is_responsible_for(&node, heartbeat.map(|seen| seen.via), is_silent) {
                if is_silent { silent.push(node) } else { reporting.push(node) }
            } else if self.writer.mesh.settings().policy.history {
                self.queue.lock().drop_through(&node, i64::MAX);
            } else {
                // With history off, no peer could send the samples that are queued here.
                reporting.push(node);
            }
        }
        // A node that is silent here may still be reporting across a network partition. The
        // receiver would then reject its stale markers, and with them the whole request, so markers
        // go in separate requests.
        let has_more = self.send_nodes(reporting, false, now).await?
            | self.send_nodes(silent, true, now).await?;
        self.save_cursors().await;
        Ok(has_more)
    }

    /// Whether this collector sends the node's samples. The sender is normally the collector that
    /// last heard from the node. If that collector cannot send and the node is silent, the sender
    /// is the first collector in the node's order of preference that can send.
    fn is_responsible_for(&self, node: &Name, via: Option<Name>, is_silent: bool) -> bool {
        let us = self.writer.mesh.own_name();
        match via {
            Some(via) if via == *us => true,
            Some(via) if self.peers.contains_key(&via) => false,
            _ => {
                !is_silent
                    || settings::rank_collectors(node, self.peers.keys().chain([us]))[0] == us
            }
        }
    }

    async fn send_nodes(
        &mut self,
        nodes: Vec<Name>,
        are_silent: bool,
        now: Instant,
    ) -> Result<bool, RoundError> {
        let mut batch = Vec::new();
        let mut values = 0;
        let mut has_more = false;
        for node in nodes {
            let (updates, is_behind) = self.next_updates(&node, are_silent, now).await?;
            has_more |= is_behind;
            for update in updates {
                let sample = update.sample.as_ref().or(update.previous.as_ref());
                values += sample.map_or(0, |sample| sample.values.len());
                batch.push(update);
                if values >= VALUES_PER_REQUEST {
                    self.send(std::mem::take(&mut batch), now).await?;
                    values = 0;
                }
            }
        }
        if values > 0 {
            self.send(batch, now).await?;
        } else {
            self.queue.lock().finish(&batch, true, now);
        }
        Ok(has_more)
    }

    /// Sends one request. Fails only if it should be retried.
    async fn send(&mut self, batch: Vec<Update>, now: Instant) -> Result<(), DeliveryError> {
        let config = self.config.clone();
        let (answer, batch) = run_blocking(move || (request::post(&config, &batch), batch)).await;
        match &answer {
            Ok(()) => {}
            Err(DeliveryError::Transient(_)) => return answer,
            Err(refusal) => self.warn(refusal, Instant::now()),
        }
        self.queue.lock().finish(&batch, answer.is_ok(), now);
        if self.saved.is_none_or(|(_, at)| at.elapsed() >= ROUND_INTERVAL) {
            self.save_cursors().await;
        }
        Ok(())
    }

    /// The next updates for one node, and whether more may follow immediately.
    async fn next_updates(
        &self,
        node: &Name,
        is_silent: bool,
        now: Instant,
    ) -> Result<(Vec<Update>, bool)> {
        let progress = self.queue.lock().progress(node, now, VALUES_PER_REQUEST);
        let Some(mut progress) = progress else { return Ok((Vec::new(), false)) };
        let cursor = progress.cursor;
        let mut samples = std::mem::take(&mut progress.queued);
        let first_queued = samples.first().map(|sample| sample.second);
        if first_queued.is_none() && (!is_silent || cursor.is_stale) {
            return Ok((Vec::new(), false));
        }
        let next_due = self.queue.lock().next_due(cursor.second);
        let knows_previous = progress.previous.is_some() || cursor.is_stale;
        let is_direct = first_queued == Some(next_due) && knows_previous;
        if !is_direct {
            let end = first_queued.unwrap_or(Timestamp::now().as_second() + 1);
            let mut stored = self.read_stored(node, cursor, end).await?;
            let at_cursor = stored.remove(&cursor.second).filter(|_| !cursor.is_stale);
            progress.previous = progress.previous.or(at_cursor);
            if !stored.is_empty() {
                samples = stored.into_values().collect();
            }
        }
        if samples.is_empty() {
            return Ok((vec![progress.stale_markers(node, next_due)], false));
        }
        let values: usize = samples.iter().map(|sample| sample.values.len()).sum();
        Ok((progress.updates(node, samples), !is_direct || values >= VALUES_PER_REQUEST))
    }

    /// Reads the stored sample at the cursor, and the first few that are due after it and before
    /// `end`.
    async fn read_stored(
        &self,
        node: &Name,
        cursor: Cursor,
        end: i64,
    ) -> Result<BTreeMap<i64, Arc<Sample>>> {
        let retention = self.writer.mesh.settings().policy.retention_seconds;
        let interval = self.queue.lock().interval_seconds;
        let wanted = SeriesFilter::for_node_and_jobs(Vec::new());
        let mut from = cursor.second.max(end.saturating_sub_unsigned(retention));
        let [mut window, longest_window] = WINDOW_SECONDS;
        let mut found = BTreeMap::new();
        while from < end && found.range(cursor.second + 1..).next().is_none() {
            let seconds = from..end.min(from + window);
            from = seconds.end;
            window = longest_window.min(8 * window);
            let gathered =
                self.writer.queries.gather(std::slice::from_ref(node), &wanted, &seconds).await?;
            let blocks = gathered.into_iter().flat_map(|node| node.blocks).collect();
            found.extend(
                run_blocking(move || first_samples(blocks, cursor.second..end, interval)).await,
            );
        }
        Ok(found)
    }
}

/// Reads one batch of the samples that are due within `seconds`. The batch comes from the earliest
/// block that has a due sample after the first second, and from the blocks that overlap it.
fn first_samples(
    mut blocks: Vec<Block>,
    seconds: Range<i64>,
    interval: i64,
) -> BTreeMap<i64, Arc<Sample>> {
    blocks.retain(|(extent, _)| extent.resolution == Resolution::Raw && extent.overlaps(&seconds));
    blocks.sort_by_key(|(extent, _)| extent.seconds.start);
    let mut samples = BTreeMap::new();
    for (extent, bytes) in blocks {
        let last = samples.keys().next_back().filter(|last| **last > seconds.start);
        if last.is_some_and(|last| extent.seconds.start > *last) {
            break;
        }
        let Ok(columns) = block::decode(&bytes, |_| true) else { continue };
        let keys =
            Arc::new(Vec::from_iter(columns.series.iter().map(|(key, _)| Arc::new(key.clone()))));
        for (row, &second) in columns.seconds.iter().enumerate() {
            if seconds.contains(&second) && (second % interval == 0 || second == seconds.start) {
                let values = columns.series.iter().map(|(_, values)| *values.get(row)?).collect();
                samples.insert(second, Arc::new(Sample { second, keys: keys.clone(), values }));
            }
        }
    }
    samples
}
