//! Each node's latest word on itself.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use anthill_protocol::Name;
use anthill_protocol::node::Digest;
use jiff::Timestamp;
use parking_lot::RwLock;
use tokio::sync::watch;

const SILENT_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Sighting {
    pub digest: Digest,
    /// By the collector's clock.
    pub at: Timestamp,
    instant: Instant,
}

impl Sighting {
    pub fn is_fresh(&self) -> bool {
        self.instant.elapsed() < SILENT_AFTER
    }
}

#[derive(Default)]
pub struct Live {
    nodes: RwLock<HashMap<Name, Sighting>>,
    arrivals: watch::Sender<()>,
}

impl Live {
    pub fn sighting(&self, node: &Name) -> Option<Sighting> {
        self.nodes.read().get(node).cloned()
    }

    /// Changes whenever a silent node is heard from.
    pub fn arrivals(&self) -> watch::Receiver<()> {
        self.arrivals.subscribe()
    }

    pub(crate) fn note(&self, node: &Name, digest: Digest) {
        let sighting = Sighting { digest, at: Timestamp::now(), instant: Instant::now() };
        let before = self.nodes.write().insert(node.clone(), sighting);
        if !before.is_some_and(|before| before.is_fresh()) {
            self.arrivals.send_replace(());
        }
    }
}
