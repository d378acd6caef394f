//! Keeps a copy of the settings on disk, and detects when this collector has been removed from the
//! cluster.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_transport::blocking::run_blocking;
use anthill_transport::link::Endpoint;
use anthill_transport::mesh::Mesh;
use tokio::time::sleep;

use super::data_dir;
use crate::error::BridgeError;

const REMOVAL_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Follows this collector's place in the settings.
pub(crate) struct MembershipWatcher {
    pub(crate) endpoint: Arc<Endpoint>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    /// The collector's directory.
    pub(crate) dir: PathBuf,
}

impl MembershipWatcher {
    /// Completes when a peer rejects this collector because it has left, been replaced, or been
    /// excluded by a recovery. A removed collector usually finds out this way, because its peers
    /// stop talking to it before it receives the log entry that removes it.
    pub(crate) async fn await_removal(&self) -> BridgeError {
        while !self.mesh.is_revoked() {
            sleep(REMOVAL_POLL_INTERVAL).await;
        }
        BridgeError::Removed(self.mesh.own_name().clone())
    }

    /// Saves the newest settings to a file, so that the collector can find its peers even if it
    /// loses its log. Completes when the settings no longer include this collector.
    pub(crate) async fn persist_settings(&self) -> BridgeError {
        let mut changes = self.consensus.settings();
        loop {
            let settings = changes.borrow_and_update().clone();
            let dir = self.dir.clone();
            let is_removed = !settings.admits(self.endpoint.identity());
            if let Err(error) = run_blocking(move || data_dir::save_settings(&dir, &settings)).await
            {
                tracing::warn!(%error, "cannot save the settings");
                changes.mark_changed();
                sleep(Duration::from_secs(5)).await;
            }
            if is_removed {
                return BridgeError::Removed(self.mesh.own_name().clone());
            }
            let _ = changes.changed().await;
        }
    }
}
