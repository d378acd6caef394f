//! Sends one receiver the nodes that fall to this collector, from the queue or from history.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_plugins::RemoteWrite;
use anthill_plugins::http::Undelivered;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::{Name, disk, settings};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::{Instant, sleep, timeout};

use super::queue::{Cursor, CursorChanges, CursorVersion, Queue, Sample, Update};
use super::request;
use crate::calls::Call;
use crate::gather::Wanted;
use crate::segment::{Block, Grain};
use crate::{History, HistoryError, block};

const ROUND_EVERY: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(30);
const PEER_DEADLINE: Duration = Duration::from_secs(2);
const WARN_EVERY: Duration = Duration::from_secs(10);
/// A node that no collector has heard from for this long gets stale markers.
pub(super) const SILENT_AFTER: Duration = Duration::from_secs(15);
pub(super) const VALUES_PER_REQUEST: usize = 20_000;
/// History is searched in windows that grow from the first length to the second while they are empty.
const WINDOW_SECONDS: [i64; 2] = [300, 24 * 3600];

#[derive(Debug, thiserror::Error)]
pub(super) enum RoundError {
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Receiver(#[from] Undelivered),
}

pub(super) fn cursor_file(data: &Path, receiver: &str) -> PathBuf {
    data.join("remote_write").join(receiver)
}

pub(super) struct Sender {
    history: Arc<History>,
    name: String,
    config: RemoteWrite,
    queue: Arc<Mutex<Queue>>,
    /// The peers in reach that have this receiver too, and how much we know of their cursors.
    peers: BTreeMap<Name, CursorVersion>,
    started: Instant,
    saved: Option<(CursorVersion, Instant)>,
    warned_at: Option<Instant>,
}

impl Sender {
    pub(super) fn new(
        history: Arc<History>,
        name: String,
        config: RemoteWrite,
        queue: Arc<Mutex<Queue>>,
    ) -> Self {
        let started = Instant::now();
        Self {
            history,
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
        let path = cursor_file(&self.history.store.dir, &self.name);
        match off_thread(move || disk::load(&path)).await {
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
        let path = cursor_file(&self.history.store.dir, &self.name);
        let save = move || {
            disk::create_dir(path.parent().unwrap_or(&path), 0o700)?;
            disk::save(&path, &cursors)
        };
        match off_thread(save).await {
            Ok(()) => self.saved = Some((version, Instant::now())),
            Err(error) => self.warn(&error, Instant::now()),
        }
    }

    async fn fetch_peers_cursors(&mut self) {
        let known = std::mem::take(&mut self.peers);
        for peer in self.history.mesh.reachable() {
            let call = Call::RemoteWriteCursors(self.name.clone(), known.get(&peer).copied());
            let answer = self.history.ask::<Option<CursorChanges>>(&peer, &call);
            if let Ok(Ok(Some((version, cursors)))) = timeout(PEER_DEADLINE, answer).await {
                self.queue.lock().merge_cursors(cursors);
                self.peers.insert(peer, version);
            }
        }
    }

    fn warn(&mut self, error: &dyn std::error::Error, now: Instant) {
        if self.warned_at.is_none_or(|at| now >= at + WARN_EVERY) {
            tracing::warn!(receiver = self.name, %error, "remote write has failed");
            self.warned_at = Some(now);
        }
    }

    pub(super) async fn run(mut self) -> Infallible {
        let mut pause = ROUND_EVERY;
        let mut retry_at = Instant::now();
        loop {
            let nodes = self.prepare_round().await;
            if Instant::now() >= retry_at {
                match self.round(nodes, Instant::now()).await {
                    Ok(has_more) => {
                        pause = ROUND_EVERY;
                        if has_more {
                            continue;
                        }
                    }
                    Err(error) => {
                        self.warn(&error, Instant::now());
                        pause = LONGEST_PAUSE.min(2 * pause);
                        retry_at = Instant::now() + pause;
                    }
                }
            }
            sleep(ROUND_EVERY).await;
        }
    }

    /// Brings the cursors up to date, and returns the nodes that have one.
    pub(super) async fn prepare_round(&mut self) -> Vec<Name> {
        self.fetch_peers_cursors().await;
        let settings = self.history.mesh.settings();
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
        let (mut reporting, mut silent) = (Vec::new(), Vec::new());
        for node in nodes {
            let sighting = self.history.live().sighting(&node);
            let age = sighting.as_ref().map_or(now - self.started, |seen| seen.age());
            let is_silent = age >= SILENT_AFTER;
            if self.falls_to_us(&node, sighting.map(|seen| seen.via), is_silent) {
                if is_silent { silent.push(node) } else { reporting.push(node) }
            } else if self.history.mesh.settings().policy.history {
                self.queue.lock().drop_through(&node, i64::MAX);
            } else {
                // Without history, no peer could send what we have queued.
                reporting.push(node);
            }
        }
        // A node that is silent here may be reporting beyond a partition. The receiver then refuses
        // its markers, and with them the whole request, so they go in requests of their own.
        let has_more = self.send_nodes(reporting, false, now).await?
            | self.send_nodes(silent, true, now).await?;
        self.save_cursors().await;
        Ok(has_more)
    }

    /// A node falls to the collector that last heard from it. If that one cannot send, a silent
    /// node falls to the first in its order that can.
    fn falls_to_us(&self, node: &Name, via: Option<Name>, is_silent: bool) -> bool {
        let us = self.history.mesh.us();
        match via {
            Some(via) if via == *us => true,
            Some(via) if self.peers.contains_key(&via) => false,
            _ => !is_silent || settings::rank(node, self.peers.keys().chain([us]))[0] == us,
        }
    }

    async fn send_nodes(
        &mut self,
        nodes: Vec<Name>,
        are_silent: bool,
        now: Instant,
    ) -> Result<bool, RoundError> {
        let (mut batch, mut values, mut has_more) = (Vec::new(), 0, false);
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

    /// Fails only if the request should be tried again.
    async fn send(&mut self, batch: Vec<Update>, now: Instant) -> Result<(), Undelivered> {
        let config = self.config.clone();
        let (answer, batch) = off_thread(move || (request::post(&config, &batch), batch)).await;
        match &answer {
            Ok(()) => {}
            Err(Undelivered::ForNow(_)) => return answer,
            Err(refusal) => self.warn(refusal, Instant::now()),
        }
        self.queue.lock().finish(&batch, answer.is_ok(), now);
        if self.saved.is_none_or(|(_, at)| at.elapsed() >= ROUND_EVERY) {
            self.save_cursors().await;
        }
        Ok(())
    }

    /// What to send next of one node, and whether more may follow at once.
    async fn next_updates(
        &self,
        node: &Name,
        is_silent: bool,
        now: Instant,
    ) -> crate::Result<(Vec<Update>, bool)> {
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

    /// The stored sample at the cursor, and the first few that are due after it and before `end`.
    async fn read_stored(
        &self,
        node: &Name,
        cursor: Cursor,
        end: i64,
    ) -> crate::Result<BTreeMap<i64, Arc<Sample>>> {
        let retention = self.history.mesh.settings().policy.retention_seconds;
        let interval = self.queue.lock().interval_seconds;
        let wanted = Wanted::of_everyone(Vec::new());
        let mut from = cursor.second.max(end.saturating_sub_unsigned(retention));
        let [mut window, longest_window] = WINDOW_SECONDS;
        let mut found = BTreeMap::new();
        while from < end && found.range(cursor.second + 1..).next().is_none() {
            let seconds = from..end.min(from + window);
            from = seconds.end;
            window = longest_window.min(8 * window);
            let gathered =
                self.history.gather(std::slice::from_ref(node), &wanted, &seconds).await?;
            let blocks = gathered.into_iter().flat_map(|node| node.blocks).collect();
            found.extend(
                off_thread(move || first_samples(blocks, cursor.second..end, interval)).await,
            );
        }
        Ok(found)
    }
}

/// The samples that are due within `seconds`, from the earliest block that has any after the first
/// second, and from the blocks that overlap it.
fn first_samples(
    mut blocks: Vec<Block>,
    seconds: Range<i64>,
    interval: i64,
) -> BTreeMap<i64, Arc<Sample>> {
    blocks.retain(|(extent, _)| extent.grain == Grain::Raw && extent.overlaps(&seconds));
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
