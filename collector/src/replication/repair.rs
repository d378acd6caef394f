//! Anti-entropy repair: pulls from every reachable peer the history that this collector should have
//! but lacks.
//!
//! Segments and journals only grow, so a bookmark into each peer's files limits a round to what is
//! new. A bookmark is valid only while the replica placement is unchanged and this collector has
//! lost no data.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::{Name, RandomId};
use anthill_transport::mesh::Mesh;
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep};

use super::Replicas;
use super::peer_rpc::{ChunkListing, JournalCursor, PeerCall};
use crate::error::{HistoryError, Result};
use crate::storage::checkpoints::CheckpointCursor;
use crate::storage::entry::JournalEntry;
use crate::storage::store::Store;

const ROUND_INTERVAL: Duration = Duration::from_secs(2);

/// Each kind has its own task, so that a long pull of samples does not delay job records.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum RepairKind {
    Samples,
    Journal,
}

/// A third kind of bookmark, besides those of [`RepairKind`]. It stores the catalog's loss token as
/// of the last complete round with a peer, which shows whether this collector has lost data since.
const COMPARED: u8 = 2;

/// What must stay the same for a bookmark to remain valid: the hash of the assignment of nodes to
/// replicas, and the catalog's loss token, which changes whenever this collector loses data.
type BookmarkValidity = (u32, Option<RandomId>);

/// When the last complete round of each kind with each peer began.
type Rounds = BTreeMap<(RepairKind, Name), (BookmarkValidity, Instant)>;

/// Pulls from peers what this collector lacks.
pub struct Repairer {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) rounds: Mutex<Rounds>,
}

impl Repairer {
    /// Repairs from one peer at a time, so that nothing is pulled twice.
    pub(crate) async fn run(self: Arc<Self>, kind: RepairKind) -> Infallible {
        loop {
            for peer in self.mesh.reachable() {
                let since = Instant::now();
                match self.round(kind, &peer).await {
                    Ok(validity) => {
                        self.rounds.lock().insert((kind, peer), (validity, since));
                    }
                    Err(error @ (HistoryError::Peer(_) | HistoryError::Full(_))) => {
                        tracing::debug!(%peer, ?kind, %error, "a repair round was cut short")
                    }
                    Err(error) => {
                        tracing::warn!(%peer, %error, "replica repair failed, and will be retried")
                    }
                }
            }
            let is_first = self.rounds.lock().is_empty() && self.mesh.has_peers();
            sleep(if is_first { ROUND_INTERVAL / 10 } else { ROUND_INTERVAL }).await;
        }
    }

    /// Repairs the stack checkpoints. They are few and short-lived, so the cursor into each peer's
    /// list is kept only in memory. A cursor is valid until this collector next loses a checkpoint.
    pub(crate) async fn run_for_checkpoints(self: Arc<Self>) -> Infallible {
        let mut cursors = BTreeMap::<Name, (u64, CheckpointCursor)>::new();
        loop {
            for peer in self.replicas.peers_with_stacks() {
                let losses = self.store.checkpoints.losses();
                let cursor = cursors.get(&peer).filter(|it| it.0 == losses).map(|it| it.1);
                let round = async {
                    let (theirs, next) = self.replicas.list_checkpoints(&peer, cursor).await?;
                    self.replicas.pull_checkpoints(&peer, theirs).await.map(|()| next)
                };
                match round.await {
                    Ok(next) => _ = cursors.insert(peer, (losses, next)),
                    Err(error) => tracing::debug!(%peer, %error, "cannot copy checkpoints"),
                }
            }
            sleep(ROUND_INTERVAL).await;
        }
    }

    async fn validity(&self) -> Result<BookmarkValidity> {
        Ok((
            self.mesh.settings().placement_hash(),
            self.store.blocking(|s| s.catalog.loss_token()).await?,
        ))
    }

    /// How long ago this collector last had everything that its reachable peers held for it. Also
    /// returns the hash of the assignment of nodes to replicas, since a new assignment changes what
    /// it should have.
    pub(crate) async fn lag(&self) -> Option<(u32, Duration)> {
        let validity = self.validity().await.ok()?;
        let peers = self.mesh.reachable();
        let rounds = self.rounds.lock();
        if peers.is_empty() && self.mesh.has_peers() {
            return None;
        }
        let mut lag = Duration::ZERO;
        for peer in peers {
            for kind in [RepairKind::Samples, RepairKind::Journal] {
                let (_, since) =
                    rounds.get(&(kind, peer.clone())).filter(|(p, _)| *p == validity)?;
                lag = lag.max(since.elapsed());
            }
        }
        Some((validity.0, lag))
    }

    /// Whether this process has read the journal of each reachable peer to its end.
    pub fn has_read_journals(&self) -> bool {
        let peers = self.mesh.reachable();
        let rounds = self.rounds.lock();
        let is_alone = peers.is_empty() && self.mesh.has_peers();
        !is_alone && peers.into_iter().all(|peer| rounds.contains_key(&(RepairKind::Journal, peer)))
    }

    /// The peers with which a round has completed since this collector last lost data.
    pub(crate) async fn compared_with(&self) -> Result<BTreeSet<Name>> {
        let settings = self.mesh.settings();
        self.store
            .blocking(move |store| {
                let loss_token = store.catalog.loss_token()?;
                let mut peers = BTreeSet::new();
                for peer in settings.collectors.keys() {
                    if store.catalog.bookmark(COMPARED, peer)? == Some(loss_token) {
                        peers.insert(peer.clone());
                    }
                }
                Ok(peers)
            })
            .await
    }

    async fn bookmark<T>(
        &self,
        kind: RepairKind,
        peer: &Name,
        validity: BookmarkValidity,
    ) -> Result<Option<T>>
    where
        T: DeserializeOwned + Send + 'static,
    {
        let peer = peer.clone();
        let saved =
            self.store.blocking(move |store| store.catalog.bookmark(kind as u8, &peer)).await?;
        Ok(saved
            .filter(|(then, _): &(BookmarkValidity, T)| *then == validity)
            .map(|(_, cursor)| cursor))
    }

    async fn set_bookmark<T>(
        &self,
        kind: RepairKind,
        peer: &Name,
        cursor: (BookmarkValidity, T),
    ) -> Result<()>
    where
        T: Serialize + Send + 'static,
    {
        let peer = peer.clone();
        self.store
            .blocking(move |store| store.catalog.set_bookmark(kind as u8, &peer, &cursor))
            .await
    }

    async fn round(&self, kind: RepairKind, peer: &Name) -> Result<BookmarkValidity> {
        let validity = self.validity().await?;
        match kind {
            RepairKind::Samples => {
                self.pull_samples(peer, validity).await?;
                if !self.compared_with().await?.contains(peer) {
                    let peer = peer.clone();
                    self.store
                        .blocking(move |store| {
                            store.catalog.set_bookmark(COMPARED, &peer, &validity.1)
                        })
                        .await?;
                }
            }
            RepairKind::Journal => self.pull_journal(peer, validity).await?,
        }
        Ok(validity)
    }

    async fn pull_journal(&self, peer: &Name, validity: BookmarkValidity) -> Result<()> {
        let mut cursor = self.bookmark(RepairKind::Journal, peer, validity).await?;
        while let Some((entries, next)) = self
            .replicas
            .call_peer::<Option<(Vec<JournalEntry>, JournalCursor)>>(
                peer,
                &PeerCall::Journal(cursor),
            )
            .await?
        {
            tracing::debug!(%peer, entries = entries.len(), "merging journal entries from a peer");
            self.store.blocking(|store| store.journal.merge(entries)).await?;
            self.set_bookmark(RepairKind::Journal, peer, (validity, next)).await?;
            cursor = Some(next);
        }
        Ok(())
    }

    async fn pull_samples(&self, peer: &Name, validity: BookmarkValidity) -> Result<()> {
        let mut cursor = self.bookmark(RepairKind::Samples, peer, validity).await?;
        loop {
            self.store.disk_guard.admit_samples()?;
            let ChunkListing { extents, next, is_last } =
                self.replicas.call_peer(peer, &PeerCall::List(cursor)).await?;
            let settings = self.mesh.settings();
            let us = self.mesh.own_name().clone();
            let watermarks = self.replicas.repair_watermarks();
            let wanted = self.store.blocking(move |store| -> Result<Vec<_>> {
                let mut wanted = Vec::new();
                for extent in extents {
                    if extent.seconds.end > watermarks[extent.resolution as usize]
                        && settings.replicas(&extent.node).contains(&&us)
                        && let Some(from) = store.samples.first_missing_frame(&extent)?
                    {
                        wanted.push((extent, from));
                    }
                }
                Ok(wanted)
            });
            let keep = |transfers: Vec<_>| {
                self.store.blocking(move |store| store.samples.store(&transfers).map(drop))
            };
            let wanted = wanted.await?;
            if !wanted.is_empty() {
                tracing::debug!(%peer, chunks = wanted.len(), "pulling missing chunks");
            }
            self.replicas.fetch(peer, &wanted, keep).await?;
            if cursor.replace(next) != Some(next) {
                self.set_bookmark(RepairKind::Samples, peer, (validity, next)).await?;
            }
            if is_last {
                return Ok(());
            }
        }
    }
}
