//! Reports this collector's health to its agents.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::Store;
use anthill_consensus::raft::Consensus;
use anthill_protocol::rpc::message::CollectorHealth;
use anthill_transport::error::LinkError;
use anthill_transport::link;
use anthill_transport::mesh::Mesh;
use quinn::SendStream;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::auth::keyring::Keyring;

const HEALTH_INTERVAL: Duration = Duration::from_millis(250);

/// Tells agents whether this collector is a good one to use.
pub(crate) struct HealthReporter {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) keyring: Arc<Keyring>,
    pub(crate) store: Arc<Store>,
    pub(crate) latest: watch::Sender<CollectorHealth>,
}

impl HealthReporter {
    pub(crate) async fn stream_health(&self, mut stream: SendStream) -> Result<(), LinkError> {
        let mut changes = self.latest.subscribe();
        loop {
            let health = changes.borrow_and_update().clone();
            link::send(&mut stream, &health).await?;
            changes.changed().await.map_err(std::io::Error::other)?;
        }
    }

    pub(crate) async fn update_health(&self) -> Infallible {
        let mut leaders = self.consensus.leaders();
        loop {
            let settings = self.mesh.settings();
            let has_leader = leaders.borrow_and_update().is_some();
            let has_rotated = settings.keys.rotation.is_some();
            let authority = self.keyring.current().ok().filter(|_| has_rotated);
            let now = CollectorHealth {
                roster: settings.roster(),
                certificate_lifetime_seconds: settings.policy.certificate_lifetime_seconds,
                stores_samples: self.store.problem().is_none(),
                has_quorum: has_leader && self.consensus.is_current(),
                reactions: settings.reactions.only(true),
                authority: authority.map(|authority| authority.certificate().clone()),
            };
            self.latest
                .send_if_modified(|previous| std::mem::replace(previous, now.clone()) != now);
            let _ = timeout(HEALTH_INTERVAL, leaders.changed()).await;
        }
    }
}
