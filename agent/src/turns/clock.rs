//! The time by one collector's clock, which every node's slices go by whatever their own say.

use std::convert::Infallible;
use std::time::{Duration, SystemTime};

use anthill_protocol::message::Opening;
use anthill_protocol::request::FromResponse;
use jiff::Timestamp;
use nix::time::ClockId;
use parking_lot::Mutex;
use tokio::sync::Notify;

use super::Turns;
use crate::Tether;

const PROBES: usize = 8;
/// A crystal drifts by under a millisecond in this time.
const SET_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(super) struct Clock {
    /// How far the cluster's time is ahead of [`own_time`].
    offset: Mutex<Option<Duration>>,
    wanted: Notify,
}

/// Nobody can set this one.
pub(super) fn own_time() -> Duration {
    ClockId::CLOCK_BOOTTIME.now().map_or(Duration::ZERO, Duration::from)
}

impl Clock {
    pub(super) fn want(&self) {
        self.wanted.notify_one();
    }

    /// Until a collector has answered, it is our own wall clock's.
    pub(super) fn cluster_time(&self) -> Duration {
        let wall = || SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.offset.lock().map_or_else(wall, |offset| own_time() + offset)
    }
}

/// The round trip, and the offset if the answer was given half way through it.
async fn probe(tether: &Tether) -> Option<(Duration, Duration)> {
    let sent = own_time();
    let answer = tokio::time::timeout(SET_EVERY, tether.tell(Opening::Clock)).await.ok()?;
    let (theirs, trip) = (Timestamp::from_response(answer.ok()?).ok()?, own_time() - sent);
    Some((trip, theirs.as_duration().unsigned_abs().checked_sub(sent + trip / 2)?))
}

impl Turns {
    /// The quickest answer has the least room for error.
    pub(crate) async fn keep_time(&self, tether: &Tether) -> Infallible {
        loop {
            self.clock.wanted.notified().await;
            loop {
                let mut all = Vec::new();
                for _ in 0..PROBES {
                    all.extend(probe(tether).await);
                }
                let best = all.into_iter().min().map(|(_, offset)| offset);
                best.inspect(|&offset| *self.clock.offset.lock() = Some(offset));
                tokio::time::sleep(if best.is_some() { SET_EVERY } else { SET_EVERY / 10 }).await;
                if self.members.lock().0.is_empty() {
                    break;
                }
            }
        }
    }
}
