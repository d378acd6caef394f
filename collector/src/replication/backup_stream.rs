//! Streams the whole cluster's history out for a backup, and imports it on restore.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use anthill_protocol::encoding::codec;
use anthill_transport::mesh::CallError;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use super::Replicas;
use super::peer_rpc::{ChunkListing, JournalCursor, PeerCall};
use crate::error::Result;
use crate::storage::checkpoints::Checkpoint;
use crate::storage::entry::JournalEntry;
use crate::storage::samples::ChunkTransfer;
use crate::storage::segment::Extent;
use crate::storage::store::Store;

/// A restore seals the imported chunks whenever the unsealed ones exceed this size.
const MAX_UNSEALED_BYTES: usize = 256 << 20;

/// One batch of journal entries, chunks or stack checkpoints in a backup.
#[derive(Serialize, Deserialize)]
pub struct BackupPiece(Content);

#[derive(Serialize, Deserialize)]
enum Content {
    Entries(Vec<JournalEntry>),
    #[serde(rename = "Parcels")]
    Chunks(Vec<ChunkTransfer>),
    Checkpoints(Vec<Checkpoint>),
}

impl Replicas {
    /// Sends this collector's history, and then anything further that each reachable peer has.
    pub async fn export(&self, pieces: mpsc::Sender<BackupPiece>) -> Result<()> {
        let send = async |content| -> Result<()> {
            let sent = pieces.send(BackupPiece(content)).await;
            Ok(sent.map_err(|_| CallError::Failed("the backup was abandoned".into()))?)
        };
        // Export the checkpoints before the journal. If a checkpoint is archived and deleted in the
        // meantime, its archive is then exported with the journal.
        let mut versions = HashMap::new();
        for collector in [self.mesh.own_name().clone()].into_iter().chain(self.peers_with_stacks())
        {
            let (mut wanted, _) = self.list_checkpoints(&collector, None).await?;
            wanted.retain(|it| versions.get(&(it.attempt, it.node.clone())) < Some(&it.version));
            let keep = |found: Vec<Checkpoint>| {
                let headers = found.iter().map(|checkpoint| checkpoint.header.clone());
                versions.extend(headers.map(|it| ((it.attempt, it.node), it.version)));
                send(Content::Checkpoints(found))
            };
            self.fetch_checkpoints(&collector, &wanted, keep).await?;
        }
        // Track what was sent by a hash of each key, because there can be tens of millions of
        // chunks.
        let hasher = RandomState::new();
        let mut sent = HashMap::<u64, u32>::new();
        for collector in [self.mesh.own_name().clone()].into_iter().chain(self.mesh.reachable()) {
            let mut cursor = None;
            while let Some((mut entries, next)) = self
                .call_peer::<Option<(Vec<JournalEntry>, JournalCursor)>>(
                    &collector,
                    &PeerCall::Journal(cursor),
                )
                .await?
            {
                entries.retain(|entry| {
                    sent.insert(hasher.hash_one(codec::encode(entry)), 0).is_none()
                });
                send(Content::Entries(entries)).await?;
                cursor = Some(next);
            }
            let mut cursor = None;
            let mut is_done = false;
            while !is_done {
                let ChunkListing { extents, next, is_last } =
                    self.call_peer(&collector, &PeerCall::List(cursor)).await?;
                let is_new = |e: &Extent| sent.get(&hasher.hash_one(e.key())) < Some(&e.frames);
                let wanted: Vec<_> = extents.into_iter().filter(is_new).map(|e| (e, 0)).collect();
                // Mark a chunk only once it is sent, so that a copy that turns out to be corrupt is
                // fetched from another peer.
                let keep = |transfers: Vec<ChunkTransfer>| {
                    let extents = transfers.iter().filter_map(ChunkTransfer::extent);
                    sent.extend(
                        extents.map(|extent| (hasher.hash_one(extent.key()), extent.frames)),
                    );
                    send(Content::Chunks(transfers))
                };
                self.fetch(&collector, &wanted, keep).await?;
                cursor = Some(next);
                is_done = is_last;
            }
        }
        Ok(())
    }
}

impl Store {
    pub fn import(&self, BackupPiece(content): BackupPiece) -> Result<()> {
        match content {
            Content::Entries(entries) => self.journal.merge(entries)?,
            Content::Checkpoints(checkpoints) => self.checkpoints.merge(checkpoints)?,
            Content::Chunks(transfers) => drop(self.samples.store(&transfers)?),
        }
        self.seal_restored(self.samples.unsealed_bytes())
    }

    pub(crate) fn seal_restored(&self, unsealed_bytes: usize) -> Result<()> {
        if unsealed_bytes > MAX_UNSEALED_BYTES {
            self.samples.seal(std::time::Duration::ZERO)?;
        }
        Ok(())
    }
}
