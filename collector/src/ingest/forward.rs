//! Forwards the frames that agents send to the other replicas of their nodes.
//!
//! Nothing is queued. Each batch is the difference between what a stream has stored on this
//! collector and what the peer last reported having, so an outage uses no memory and loses nothing.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::config::settings::{self, Settings};
use tokio::time::{sleep, timeout};

use super::{IngestStream, Ingestor};
use crate::error::Result;
use crate::replication::peer_rpc::{self, PeerCall};
use crate::storage::segment::Extent;

/// The pause between batches, so that frames that arrive together share one fsync on the peer.
const BATCH_DELAY: Duration = Duration::from_millis(20);
/// How often a forwarding task checks for work without being woken. Polling is needed because the
/// set of peers that can store samples may change while no frame arrives.
const POLL_INTERVAL: Duration = Duration::from_millis(500);

impl Ingestor {
    /// The node's replicas that are among the `writable` peers. If there are none, any writable
    /// peer is used for the second copy.
    pub(super) fn forward_targets(
        settings: &Settings,
        node: &Name,
        writable: &BTreeSet<Name>,
    ) -> Vec<Name> {
        let mut targets = settings.replicas(node);
        targets.retain(|replica| writable.contains(replica));
        if targets.is_empty() {
            targets.extend(settings::rank_collectors(node, writable.iter()).first());
        }
        targets.into_iter().cloned().collect()
    }

    /// Runs a forwarding task for each peer.
    pub(crate) async fn forward(self: Arc<Self>) -> Infallible {
        self.mesh.for_each_peer(|peer| self.clone().forward_to(peer)).await
    }

    async fn forward_to(self: Arc<Self>, peer: Name) -> Infallible {
        let mut stored = self.stored.subscribe();
        loop {
            match self.forward_batch(&peer).await {
                Ok(true) => sleep(BATCH_DELAY).await,
                Ok(false) => drop(timeout(POLL_INTERVAL, stored.changed()).await),
                Err(error) => {
                    tracing::debug!(%peer, %error, "cannot forward samples");
                    sleep(POLL_INTERVAL).await;
                }
            }
        }
    }

    /// The chunks on which `peer` is behind, each with the number of frames that it has.
    fn pending_for(&self, peer: &Name) -> Vec<(Arc<IngestStream>, Extent, u32)> {
        let settings = self.mesh.settings();
        let writable = self.mesh.writable_peers();
        if !writable.contains(peer) {
            return Vec::new();
        }
        let mut pending = Vec::new();
        for stream in self.streams() {
            let acks = stream.acks.lock();
            let behind = acks.chunks.values().filter_map(|chunk| {
                let held = chunk.copies.get(peer).copied().unwrap_or(0);
                (held < chunk.own.frames).then(|| (stream.clone(), chunk.own.clone(), held))
            });
            let mut behind = behind.peekable();
            if !acks.is_broken
                && behind.peek().is_some()
                && Self::forward_targets(&settings, &stream.node, &writable).contains(peer)
            {
                pending.extend(behind);
            }
        }
        // Send live frames before backlogs.
        pending.sort_by_key(|(_, own, held)| own.frames - held);
        pending
    }

    /// Sends one batch to `peer`, and returns whether there was anything to send.
    async fn forward_batch(&self, peer: &Name) -> Result<bool> {
        let pending = self.pending_for(peer);
        if pending.is_empty() {
            return Ok(false);
        }
        let wanted: Vec<_> = pending.iter().map(|(_, own, held)| (own.clone(), *held)).collect();
        let packed = self.store.blocking(move |store| peer_rpc::pack(store, &wanted)).await?;
        let mut sent = Vec::new();
        let mut transfers = Vec::new();
        for ((stream, own, _), transfer) in pending.into_iter().zip(packed) {
            match transfer {
                Some(transfer) => {
                    sent.push((stream, own.chunk));
                    transfers.push(transfer);
                }
                // The local copy is corrupt, so make the agent resend its own.
                None => {
                    stream.acks.lock().is_broken = true;
                    stream.changed.notify_one();
                }
            }
        }
        let held: Vec<u32> = self.replicas.call_peer(peer, &PeerCall::Store(transfers)).await?;
        for ((stream, chunk), held) in sent.into_iter().zip(held) {
            if let Some(chunk) = stream.acks.lock().chunks.get_mut(&chunk) {
                chunk.copies.insert(peer.clone(), held);
            }
            stream.changed.notify_one();
        }
        Ok(true)
    }
}
