//! Estimates the time on the collector's clock, so that nodes agree on time slices even if their
//! own clocks differ.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use anthill_protocol::rpc::message::StreamHeader;
use anthill_protocol::rpc::request::FromResponse;
use jiff::Timestamp;
use nix::time::ClockId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Coscheduler;
use crate::connection::collector_client::CollectorClient;

const PROBES: usize = 8;
/// How often the offset is measured. A crystal drifts by under a millisecond in this time.
const SYNC_INTERVAL: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct ClusterClock {
    /// How far the cluster's time is ahead of [`boot_time`].
    offset: Mutex<Option<Duration>>,
    wanted: Notify,
}

/// The boot-time clock, which nobody can set.
pub(super) fn boot_time() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map_or(Duration::ZERO, Duration::from)
}

impl ClusterClock {
    pub(super) fn request_sync(&self) {
        self.wanted.notify_one();
    }

    /// The cluster's time, or this node's wall clock until a collector has answered.
    pub(super) fn cluster_time(&self) -> Duration {
        let wall = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.offset.lock().map_or_else(wall, |offset| boot_time() + offset)
    }
}

/// Asks the collector for the time. Returns the round trip, and the offset assuming that the answer
/// was given halfway through it.
async fn probe(client: &CollectorClient) -> Option<(Duration, Duration)> {
    let sent = boot_time();
    let answer =
        tokio::time::timeout(SYNC_INTERVAL, client.request_once(StreamHeader::Clock)).await.ok()?;
    let theirs = Timestamp::from_response(answer.ok()?).ok()?;
    let trip = boot_time() - sent;
    Some((trip, theirs.as_duration().unsigned_abs().checked_sub(sent + trip / 2)?))
}

impl Coscheduler {
    /// Keeps the cluster clock synchronised while any job is coscheduled. The probe with the
    /// shortest round trip is used, since it has the smallest error.
    pub(crate) async fn sync_clock(&self, client: &CollectorClient) -> Infallible {
        loop {
            self.clock.wanted.notified().await;
            loop {
                let mut all = Vec::new();
                for _ in 0..PROBES {
                    all.extend(probe(client).await);
                }
                let best = all.into_iter().min().map(|(_, offset)| offset);
                best.inspect(|&offset| *self.clock.offset.lock() = Some(offset));
                tokio::time::sleep(if best.is_some() { SYNC_INTERVAL } else { SYNC_INTERVAL / 10 })
                    .await;
                if self.members.lock().0.is_empty() {
                    break;
                }
            }
        }
    }
}
