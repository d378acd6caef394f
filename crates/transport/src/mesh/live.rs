//! Each node's latest heartbeat, received from its agent or relayed by a peer.

use std::collections::HashMap;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::api::status::TOLERATED_SKEW_SECONDS;
use anthill_protocol::node::Digest;
use jiff::Timestamp;
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::time::Instant;

const SILENCE_TIMEOUT: Duration = Duration::from_secs(5);
/// A node's clock error is estimated from its least delayed recent heartbeat. A heartbeat counts as
/// recent for at least this long, and for about twice as long at most.
const SKEW_PERIOD: Duration = Duration::from_secs(60);
const MIN_SKEW_READINGS: u32 = 5;

/// The highest skews of a node's recent heartbeats. A delay only ever lowers a heartbeat's skew, so
/// the highest is that of the least delayed one.
#[derive(Debug, Clone, Copy)]
struct RecentSkews {
    /// In the previous period, and in the current one.
    highest_ms: [i64; 2],
    period_began_at: Instant,
    readings: u32,
}

impl RecentSkews {
    fn new(now: Instant) -> Self {
        Self { highest_ms: [i64::MIN; 2], period_began_at: now, readings: 0 }
    }

    fn add(&mut self, skew_ms: i64, now: Instant) {
        if now - self.period_began_at >= SKEW_PERIOD {
            self.highest_ms = [self.highest_ms[1], i64::MIN];
            self.period_began_at = now;
        }
        self.highest_ms[1] = self.highest_ms[1].max(skew_ms);
        self.readings = self.readings.saturating_add(1);
    }

    fn steady_seconds(&self) -> Option<i64> {
        let [previous, current] = self.highest_ms;
        (self.readings >= MIN_SKEW_READINGS)
            .then(|| previous.max(current).saturating_add(500).div_euclid(1000))
    }
}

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
    skews: RecentSkews,
}

impl NodeHeartbeat {
    pub fn age(&self) -> Duration {
        self.age_when_recorded + self.recorded_at.elapsed()
    }

    /// How far the node's clock is ahead of this collector's.
    pub fn clock_skew_seconds(&self) -> i64 {
        self.digest.taken_at_ms.saturating_sub(self.at.as_millisecond()) / 1000
    }

    /// Like [`Self::clock_skew_seconds`], but from the least delayed of the recent heartbeats.
    /// `None` until there have been enough of them, and whenever the latest one disagrees, because
    /// the clock may just have been set.
    pub fn steady_skew_seconds(&self) -> Option<i64> {
        let agrees = |steady: &i64| {
            steady.saturating_sub(self.clock_skew_seconds()) <= TOLERATED_SKEW_SECONDS
        };
        self.skews.steady_seconds().filter(agrees)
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
        let mut skews = known.map_or(RecentSkews::new(recorded_at), |known| known.skews);
        skews.add(digest.taken_at_ms.saturating_sub(at.as_millisecond()), recorded_at);
        nodes.insert(
            node.clone(),
            NodeHeartbeat { digest, via, at, recorded_at, age_when_recorded: age, version, skews },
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_steady_skew_is_the_highest_of_5_or_more_heartbeats_in_up_to_2_minutes() {
        let start = Instant::now();
        let mut skews = RecentSkews::new(start);
        let steady = Vec::from_iter((0..=120).map(|second| {
            let skew_ms = if second == 0 { 0 } else { -9000 };
            skews.add(skew_ms, start + Duration::from_secs(second));
            skews.steady_seconds()
        }));
        assert_eq!(
            [3, 4, 119, 120].map(|second| steady[second]),
            [None, Some(0), Some(0), Some(-9)]
        );
    }
}
