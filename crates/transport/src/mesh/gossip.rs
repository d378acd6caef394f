//! Detects which collectors are alive, with SWIM (foca) over QUIC datagrams.
//!
//! SWIM probes through other collectors before suspecting one, and lets a suspect refute, so its
//! verdict is shared by the group and steadier than any single link. Its verdict never moves data:
//! replicas follow the committed list of collectors.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::num::{NonZeroU32, NonZeroUsize};
use std::time::Duration;

use anthill_protocol::Name;
use bytes::Bytes;
use foca::{AccumulatingRuntime, Foca, PostcardCodec};
use jiff::Timestamp;
use parking_lot::Mutex;
use rand::SeedableRng;
use rand::rngs::SmallRng;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep_until};

use super::Mesh;

const ANNOUNCE_INTERVAL: Duration = Duration::from_secs(1);
/// After this long without a datagram, gossip counts no collector as alive.
///
/// When foca rejoins as a later incarnation, it keeps its members but stops probing them until it
/// receives a datagram. If all the survivors rejoined at once and their first datagrams were lost,
/// a dead collector would otherwise stay alive for ever.
const MAX_SILENCE: Duration = Duration::from_secs(5);
/// Datagrams beyond this many are dropped, which is safe because gossip is repeated.
const INBOX_CAPACITY: usize = 256;

/// One incarnation of a collector. A collector that was declared dead rejoins as a later
/// incarnation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Incarnation {
    name: Name,
    born_ms: i64,
}

impl foca::Identity for Incarnation {
    type Addr = Name;

    fn renew(&self) -> Option<Self> {
        let born_ms = Timestamp::now().as_millisecond().max(self.born_ms + 1);
        Some(Self { name: self.name.clone(), born_ms })
    }

    fn addr(&self) -> Name {
        self.name.clone()
    }

    fn win_addr_conflict(&self, other: &Self) -> bool {
        self.born_ms > other.born_ms
    }
}

pub(super) struct Gossip {
    inbox: mpsc::Sender<Bytes>,
    arrivals: tokio::sync::Mutex<mpsc::Receiver<Bytes>>,
    up: Mutex<BTreeSet<Name>>,
}

impl Default for Gossip {
    fn default() -> Self {
        let (inbox, arrivals) = mpsc::channel(INBOX_CAPACITY);
        Self { inbox, arrivals: arrivals.into(), up: Mutex::default() }
    }
}

impl Gossip {
    pub(super) fn receive(&self, datagram: Bytes) {
        let _ = self.inbox.try_send(datagram);
    }

    pub(super) fn is_up(&self, collector: &Name) -> bool {
        self.up.lock().contains(collector)
    }
}

fn config() -> foca::Config {
    foca::Config {
        probe_period: Duration::from_millis(500),
        probe_rtt: Duration::from_millis(200),
        suspect_to_down_after: Duration::from_secs(2),
        // A collector that restarts with its clock set back looks like an older incarnation until
        // this much time has passed.
        remove_down_after: Some(Duration::from_secs(30)),
        // This size fits in a datagram on any path.
        max_packet_size: const { NonZeroUsize::new(1000).expect("not zero") },
        periodic_announce: None,
        periodic_announce_to_down_members: None,
        ..foca::Config::new_lan(const { NonZeroU32::new(10).expect("not zero") })
    }
}

impl Mesh {
    pub(super) async fn gossip(&self) -> Infallible {
        let incarnation = Incarnation {
            name: self.own_name().clone(),
            born_ms: Timestamp::now().as_millisecond(),
        };
        let rng = SmallRng::seed_from_u64(fastrand::u64(..));
        let mut foca = Foca::new(incarnation, config(), rng, PostcardCodec);
        let mut effects = AccumulatingRuntime::new();
        let mut arrivals = self.gossip.arrivals.lock().await;
        let mut timers = BTreeMap::new();
        let mut announce_at = Instant::now();
        let mut heard_at = Instant::now();
        // A tie-breaker, so that timers that are due together fire in the order that they were set.
        let mut serial = 0_u64;
        loop {
            let next = timers.keys().next().map_or(announce_at, |&(at, _)| announce_at.min(at));
            let mut outcomes = Vec::new();
            tokio::select! {
                biased;
                Some(datagram) = arrivals.recv() => {
                    heard_at = Instant::now();
                    outcomes.push(foca.handle_data(&datagram, &mut effects));
                }
                () = sleep_until(next) => {}
            }
            while let Some(timer) =
                timers.first_entry().filter(|timer| timer.key().0 <= Instant::now())
            {
                outcomes.push(foca.handle_timer(timer.remove(), &mut effects));
            }
            if announce_at <= Instant::now() {
                announce_at = Instant::now() + ANNOUNCE_INTERVAL;
                let linked: Vec<Name> = self.links.borrow().keys().cloned().collect();
                for name in linked.into_iter().filter(|name| !self.gossip.is_up(name)) {
                    outcomes.push(foca.announce(Incarnation { name, born_ms: 0 }, &mut effects));
                }
            }
            for error in outcomes.into_iter().filter_map(Result::err) {
                tracing::debug!(%error, "gossip was refused");
            }

            while let Some((to, datagram)) = effects.to_send() {
                let _ = self.link(&to.name).map(|link| link.send_datagram(datagram));
            }
            while let Some((after, timer)) = effects.to_schedule() {
                serial += 1;
                timers.insert((Instant::now() + after, serial), timer);
            }
            while let Some(news) = effects.to_notify() {
                tracing::debug!(?news, "gossip");
            }
            let up = foca.iter_members().map(|member| member.id().name.clone());
            let is_current = heard_at.elapsed() <= MAX_SILENCE;
            *self.gossip.up.lock() = up.filter(|_| is_current).collect();
        }
    }
}
