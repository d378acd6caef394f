//! Each node's latest word on itself, heard from its agent or passed on by a peer.

use std::collections::HashMap;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::node::Digest;
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

const SILENT_AFTER: Duration = Duration::from_secs(5);

#[derive(Debug, Clone)]
pub struct Sighting {
    pub digest: Digest,
    /// The collector that the agent sent it to.
    pub via: Name,
    /// When that was, by this collector's clock.
    pub at: Timestamp,
    noted: Instant,
    age_when_noted: Duration,
    version: u64,
}

impl Sighting {
    pub fn age(&self) -> Duration {
        self.age_when_noted + self.noted.elapsed()
    }

    /// How far the node's clock is ahead of ours.
    pub fn clock_skew_seconds(&self) -> i64 {
        self.digest.taken_at_ms.saturating_sub(self.at.as_millisecond()) / 1000
    }

    pub fn is_fresh(&self) -> bool {
        self.age() < SILENT_AFTER
    }
}

/// A sighting between collectors, whose clocks may differ.
#[derive(Serialize, Deserialize)]
pub(crate) struct Hearsay {
    pub(crate) node: Name,
    pub(crate) digest: Digest,
    pub(crate) via: Name,
    pub(crate) age: Duration,
}

#[derive(Default)]
pub struct Live {
    /// With the version of the latest sighting.
    nodes: RwLock<(HashMap<Name, Sighting>, u64)>,
    arrivals: watch::Sender<()>,
}

impl Live {
    pub fn sighting(&self, node: &Name) -> Option<Sighting> {
        self.nodes.read().0.get(node).cloned()
    }

    /// Changes whenever a silent node is heard from.
    pub fn arrivals(&self) -> watch::Receiver<()> {
        self.arrivals.subscribe()
    }

    pub(crate) fn note(&self, node: &Name, digest: Digest, via: &Name, age: Duration) {
        let (nodes, version) = &mut *self.nodes.write();
        let known = nodes.get(node);
        // The node's own clock tells an echo or a delayed digest from a new one. After that clock
        // has gone back, only age can.
        let is_news = known.is_none_or(|known| {
            let is_younger = age + SILENT_AFTER / 2 < known.age();
            let is_same = digest.taken_at_ms == known.digest.taken_at_ms;
            let is_later = digest.taken_at_ms > known.digest.taken_at_ms;
            !is_same && (is_younger || is_later && age < known.age() + SILENT_AFTER / 2)
        });
        if !is_news {
            return;
        }
        if !known.is_some_and(Sighting::is_fresh) {
            self.arrivals.send_replace(());
        }
        *version += 1;
        let at = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::UNIX_EPOCH);
        let (via, noted, version) = (via.clone(), Instant::now(), *version);
        nodes.insert(
            node.clone(),
            Sighting { digest, via, at, noted, age_when_noted: age, version },
        );
    }

    /// The sightings after `version`, and the version that they reach.
    pub(crate) fn since(&self, version: u64) -> (Vec<Hearsay>, u64) {
        let (nodes, latest) = &*self.nodes.read();
        let news = nodes.iter().filter(|(_, seen)| seen.version > version).map(|(node, seen)| {
            let (digest, via) = (seen.digest.clone(), seen.via.clone());
            Hearsay { node: node.clone(), digest, via, age: seen.age() }
        });
        (news.collect(), *latest)
    }
}
