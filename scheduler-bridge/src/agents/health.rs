//! Reports this collector's health to its agents, and detects when the collector has been removed
//! from the cluster.

use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::rpc::message::CollectorHealth;
use anthill_transport::blocking::run_blocking;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use quinn::SendStream;
use tokio::time::{sleep, timeout};

use crate::cluster::data_dir;
use crate::{Bridge, BridgeError};

const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

impl Bridge {
    pub(crate) async fn stream_health(&self, mut stream: SendStream) -> Result<(), LinkError> {
        let mut changes = self.health.subscribe();
        loop {
            let health = changes.borrow_and_update().clone();
            link::send(&mut stream, &health).await?;
            changes.changed().await.map_err(std::io::Error::other)?;
        }
    }

    pub(crate) async fn update_health(&self) -> Infallible {
        let mut leaders = self.consensus.leaders();
        loop {
            let settings = self.settings();
            let now = CollectorHealth {
                roster: settings.roster(),
                certificate_lifetime_seconds: settings.policy.certificate_lifetime_seconds,
                stores_samples: self.history.store.problem().is_none(),
                has_quorum: leaders.borrow_and_update().is_some() && self.consensus.is_current(),
                reactions: settings.reactions.only(true),
            };
            self.health
                .send_if_modified(|previous| std::mem::replace(previous, now.clone()) != now);
            let _ = timeout(HEALTH_INTERVAL, leaders.changed()).await;
        }
    }

    /// Completes when a peer rejects this collector because it has left, been replaced, or been
    /// excluded by a recovery. The log entry that removes it also shuts it out, so this is usually
    /// how it finds out.
    pub(crate) async fn await_removal(&self) -> BridgeError {
        while !self.mesh().is_revoked() {
            sleep(HEALTH_INTERVAL).await;
        }
        BridgeError::Removed(self.own_name().clone())
    }

    /// Saves the newest settings to a file, so that the collector can find its peers even if it
    /// loses its log. Completes when the settings no longer include this collector.
    pub(crate) async fn persist_settings(&self) -> BridgeError {
        let mut changes = self.consensus.settings();
        loop {
            let settings = changes.borrow_and_update().clone();
            let dir = self.config.dir.clone();
            let is_removed = !settings.admits(self.endpoint.identity());
            if let Err(error) = run_blocking(move || data_dir::save_settings(&dir, &settings)).await
            {
                tracing::warn!(%error, "cannot save the settings");
                changes.mark_changed();
                sleep(Duration::from_secs(5)).await;
            }
            if is_removed {
                return BridgeError::Removed(self.own_name().clone());
            }
            let _ = changes.changed().await;
        }
    }
}
