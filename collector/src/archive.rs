//! The whole cluster's history as a series of pieces, for a backup.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};

use anthill_protocol::codec;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::calls::{Call, JournalMark, Listing};
use crate::journal::Entry;
use crate::samples::Parcel;
use crate::segment::Extent;
use crate::{CallError, History, Result, Store};

/// A restore seals what it has taken in whenever that is more.
const MAX_UNSEALED_BYTES: usize = 256 << 20;

#[derive(Serialize, Deserialize)]
pub struct Piece(Content);

#[derive(Serialize, Deserialize)]
enum Content {
    Entries(Vec<Entry>),
    Parcels(Vec<Parcel>),
}

impl History {
    /// Sends our own history, and then whatever more each peer in reach has.
    pub async fn export(&self, pieces: mpsc::Sender<Piece>) -> Result<()> {
        let send = async |content| -> Result<()> {
            let sent = pieces.send(Piece(content)).await;
            Ok(sent.map_err(|_| CallError::Failed("the backup was abandoned".into()))?)
        };
        // By a hash of each chunk's key, since there can be tens of millions.
        let (hasher, mut sent) = (RandomState::new(), HashMap::<u64, u32>::new());
        for collector in [self.mesh.us().clone()].into_iter().chain(self.mesh.reachable()) {
            let mut mark = None;
            while let Some((mut entries, next)) = self
                .ask::<Option<(Vec<Entry>, JournalMark)>>(&collector, &Call::Journal(mark))
                .await?
            {
                entries.retain(|entry| {
                    sent.insert(hasher.hash_one(codec::encode(entry)), 0).is_none()
                });
                send(Content::Entries(entries)).await?;
                mark = Some(next);
            }
            let (mut mark, mut is_done) = (None, false);
            while !is_done {
                let Listing { extents, next, is_last } =
                    self.ask(&collector, &Call::List(mark)).await?;
                let is_news = |e: &Extent| sent.get(&hasher.hash_one(e.key())) < Some(&e.frames);
                let wanted: Vec<_> = extents.into_iter().filter(is_news).map(|e| (e, 0)).collect();
                // Noted only once sent, so that a copy which proves damaged is taken from a peer.
                let keep = |parcels: Vec<Parcel>| {
                    let extents = parcels.iter().filter_map(Parcel::extent);
                    sent.extend(
                        extents.map(|extent| (hasher.hash_one(extent.key()), extent.frames)),
                    );
                    send(Content::Parcels(parcels))
                };
                self.fetch(&collector, &wanted, keep).await?;
                (mark, is_done) = (Some(next), is_last);
            }
        }
        Ok(())
    }
}

impl Store {
    pub fn import(&self, Piece(content): Piece) -> Result<()> {
        match content {
            Content::Entries(entries) => self.journal.merge(entries)?,
            Content::Parcels(parcels) => drop(self.samples.store(&parcels)?),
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
