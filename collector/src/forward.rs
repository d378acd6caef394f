//! Copies what agents send us to their nodes' other homes.
//!
//! Nothing is queued. Each batch is the difference between what a feed has put on our disk and
//! what the peer last said that it has, so an outage costs no memory and loses nothing.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::settings::{self, Settings};
use tokio::time::{sleep, timeout};

use crate::calls::{self, Call};
use crate::ingest::Feed;
use crate::segment::Extent;
use crate::{History, Result};

/// Between batches, so that frames which arrive together share the peer's fsync.
const GATHER_FOR: Duration = Duration::from_millis(20);
/// Who can take samples changes without any frame arriving.
const LOOK_EVERY: Duration = Duration::from_millis(500);

impl History {
    /// The node's homes among the `takers`. With none, any taker will do for the second copy.
    pub(crate) fn targets(settings: &Settings, node: &Name, takers: &BTreeSet<Name>) -> Vec<Name> {
        let mut targets = settings.homes(node);
        targets.retain(|home| takers.contains(home));
        if targets.is_empty() {
            targets.extend(settings::rank(node, takers.iter()).first());
        }
        targets.into_iter().cloned().collect()
    }

    pub(crate) async fn forward_to(&self, peer: &Name) -> Infallible {
        let mut stored = self.ingest.stored.subscribe();
        loop {
            match self.forward_batch(peer).await {
                Ok(true) => sleep(GATHER_FOR).await,
                Ok(false) => drop(timeout(LOOK_EVERY, stored.changed()).await),
                Err(error) => {
                    tracing::debug!(%peer, %error, "cannot forward samples");
                    sleep(LOOK_EVERY).await;
                }
            }
        }
    }

    /// The chunks that the peer should have more of, each with how much it has.
    fn owed_to(&self, peer: &Name) -> Vec<(Arc<Feed>, Extent, u32)> {
        let (settings, takers, mut owed) = (self.mesh.settings(), self.mesh.takers(), Vec::new());
        for feed in self.ingest.feeds().into_iter().filter(|_| takers.contains(peer)) {
            let books = feed.books.lock();
            let behind = books.chunks.values().filter_map(|chunk| {
                let held = chunk.copies.get(peer).copied().unwrap_or(0);
                (held < chunk.own.frames).then(|| (feed.clone(), chunk.own.clone(), held))
            });
            let mut behind = behind.peekable();
            if !books.is_broken
                && behind.peek().is_some()
                && Self::targets(&settings, &feed.node, &takers).contains(peer)
            {
                owed.extend(behind);
            }
        }
        // Live frames go before backlogs.
        owed.sort_by_key(|(_, own, held)| own.frames - held);
        owed
    }

    /// Returns whether there was anything to send.
    async fn forward_batch(&self, peer: &Name) -> Result<bool> {
        let owed = self.owed_to(peer);
        if owed.is_empty() {
            return Ok(false);
        }
        let wanted: Vec<_> = owed.iter().map(|(_, own, held)| (own.clone(), *held)).collect();
        let packed = self.with_store(move |store| calls::pack(store, &wanted)).await?;
        let (mut sent, mut parcels) = (Vec::new(), Vec::new());
        for ((feed, own, _), parcel) in owed.into_iter().zip(packed) {
            match parcel {
                Some(parcel) => {
                    sent.push((feed, own.chunk));
                    parcels.push(parcel);
                }
                // Our own copy has been damaged, but the agent still has one.
                None => {
                    feed.books.lock().is_broken = true;
                    feed.changed.notify_one();
                }
            }
        }
        let held: Vec<u32> = self.ask(peer, &Call::Store(parcels)).await?;
        for ((feed, chunk), held) in sent.into_iter().zip(held) {
            if let Some(chunk) = feed.books.lock().chunks.get_mut(&chunk) {
                chunk.copies.insert(peer.clone(), held);
            }
            feed.changed.notify_one();
        }
        Ok(true)
    }
}
