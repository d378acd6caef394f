//! Each node's latest heartbeat, received from its agent or relayed by a peer.

use std::collections::HashMap;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::node::Digest;
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);

/// A node's latest digest, with when and where it was received.
#[derive(Debug, Clone)]
pub struct NodeHeartbeat {
    pub digest: Digest,
    /// The collector that the agent sent the heartbeat to.
    pub via: Name,
    /// When the heartbeat arrived there, by this collector's clock.
    pub at: Timestamp,
    recorded_at: Instant,
    age_when_recorded: Duration,
    version: u64,
}

impl NodeHeartbeat {
    pub fn age(&self) -> Duration {
        self.age_when_recorded + self.recorded_at.elapsed()
    }

    /// How far the node's clock is ahead of this collector's.
    pub fn clock_skew_seconds(&self) -> i64 {
        self.digest.taken_at_ms.saturating_sub(self.at.as_millisecond()) / 1000
    }

    pub fn is_fresh(&self) -> bool {
        self.age() < SILENCE_TIMEOUT
    }
}

/// A heartbeat as it is sent between collectors. It carries an age rather than a time, because
/// their clocks may differ.
#[derive(Serialize, Deserialize)]
pub(crate) struct RelayedHeartbeat {
    pub(crate) node: Name,
    pub(crate) digest: Digest,
    pub(crate) via: Name,
    pub(crate) age: Duration,
}

#[derive(Default)]
pub struct LiveNodes {
    /// The heartbeats by node, and the version of the latest one.
    nodes: RwLock<(HashMap<Name, NodeHeartbeat>, u64)>,
    arrivals: watch::Sender<()>,
}

impl LiveNodes {
    pub fn heartbeat(&self, node: &Name) -> Option<NodeHeartbeat> {
        self.nodes.read().0.get(node).cloned()
    }

    /// Signals whenever a heartbeat arrives from a node that was silent.
    pub fn arrivals(&self) -> watch::Receiver<()> {
        self.arrivals.subscribe()
    }

    pub fn record(&self, node: &Name, digest: Digest, via: &Name, age: Duration) {
        let (nodes, version) = &mut *self.nodes.write();
        let known = nodes.get(node);
        // The node's own timestamp distinguishes a new digest from an echoed or delayed one. If the
        // node's clock has gone back, only the age can.
        let is_newer = known.is_none_or(|known| {
            let is_younger = age + SILENCE_TIMEOUT / 2 < known.age();
            let is_same = digest.taken_at_ms == known.digest.taken_at_ms;
            let is_later = digest.taken_at_ms > known.digest.taken_at_ms;
            !is_same && (is_younger || is_later && age < known.age() + SILENCE_TIMEOUT / 2)
        });
        if !is_newer {
            return;
        }
        if !known.is_some_and(NodeHeartbeat::is_fresh) {
            self.arrivals.send_replace(());
        }
        *version += 1;
        let at = Timestamp::now().checked_sub(age).unwrap_or(Timestamp::UNIX_EPOCH);
        let via = via.clone();
        let recorded_at = Instant::now();
        let version = *version;
        nodes.insert(
            node.clone(),
            NodeHeartbeat { digest, via, at, recorded_at, age_when_recorded: age, version },
        );
    }

    /// The heartbeats after `version`, and the latest version.
    pub(crate) fn since(&self, version: u64) -> (Vec<RelayedHeartbeat>, u64) {
        let (nodes, latest) = &*self.nodes.read();
        let news = nodes.iter().filter(|(_, seen)| seen.version > version).map(|(node, seen)| {
            let digest = seen.digest.clone();
            let via = seen.via.clone();
            RelayedHeartbeat { node: node.clone(), digest, via, age: seen.age() }
        });
        (news.collect(), *latest)
    }
}
