//! Maintains a link to each peer, and polls it three times a second for a heartbeat: every
//! collector's report and every node's digest that the peer has.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anthill_protocol::encoding::codec;
use anthill_protocol::{Name, Revision, Role};
use bytes::Bytes;
use jiff::Timestamp;
use quinn::Connection;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::live::RelayedHeartbeat;
use super::{CallError, Envelope, MAX_CALL_BYTES, Mesh};
use crate::error::LinkError;
use crate::link;
use crate::tls::leaf::LeafCertificate;

const HEARTBEAT_INTERVAL: Duration = Duration::from_millis(300);
/// A link is down when its heartbeat is this late.
const HEARTBEAT_TIMEOUT: Duration = Duration::from_millis(1200);
/// After this much longer, the connection is replaced, because QUIC's retransmissions back off for
/// a long time.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const REPORT_TTL: Duration = Duration::from_millis(1800);
const MAX_BACKOFF: Duration = Duration::from_millis(500);

/// A collector's report of its own state.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct CollectorReport {
    /// The peers to which the collector has a working link.
    pub links: BTreeSet<Name>,
    /// If present, why the collector cannot store samples.
    pub problem: Option<String>,
    /// How far behind the collector's copy of history is, in milliseconds. The first number is the
    /// hash of the assignment of nodes to replicas for which that was measured.
    pub lag_ms: Option<(u32, u64)>,
    pub disk_bytes: Option<u64>,
    pub disk_budget_bytes: Option<u64>,
    /// How far the collector's wall clock is ahead of that of the report's holder.
    pub skew_ms: i64,
    pub vote: Option<ConsensusState>,
    /// Since when, by its own clock, the collector has been able to evaluate reactions.
    pub watching_since_ms: Option<i64>,
    pub runs_reactions: bool,
    pub trusted_second: i64,
    #[serde(rename = "floor")]
    pub watermark: i64,
    /// The peers with which the collector has compared all its samples since it last lost any.
    pub compared_with: BTreeSet<Name>,
    pub version: Option<String>,
    /// False for a release from before stack profiles.
    #[serde(default)]
    pub stores_stacks: bool,
    /// If present, what an admin should attend to, although the collector works.
    #[serde(default)]
    pub warning: Option<String>,
}

/// A collector's state in consensus.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct ConsensusState {
    /// The Raft member id. A collector that has lost its log rejoins with a new one.
    pub member: u64,
    pub applied: Option<Revision>,
    pub settings: Revision,
    /// The collector's term, if it is the leader and a majority has recently confirmed that.
    pub leads: Option<u64>,
}

pub(super) struct ReceivedReport {
    pub(super) report: CollectorReport,
    /// The report was made no earlier than this.
    at: Instant,
}

impl ReceivedReport {
    pub(super) fn is_recent(&self) -> bool {
        self.at.elapsed() < REPORT_TTL
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Heartbeat {
    clock_ms: i64,
    /// Every recent report, with its age.
    reports: Vec<(Name, Duration, CollectorReport)>,
    /// The node heartbeats, compactly encoded because there are many.
    #[serde(rename = "sightings")]
    node_heartbeats: Bytes,
    version: u64,
}

/// Marks the link as down when its task ends for any reason.
struct LinkGuard<'a>(&'a Mesh, &'a Name, Connection);

impl LinkGuard<'_> {
    fn set(&self, is_up: bool) {
        let Self(mesh, peer, connection) = self;
        let changed = mesh.links.send_if_modified(|links| match is_up {
            true => links.insert((*peer).clone(), connection.clone()).is_none(),
            false => links.remove(*peer).is_some(),
        });
        if changed {
            tracing::info!(%peer, "the link is {}", if is_up { "up" } else { "down" });
        }
    }
}

impl Drop for LinkGuard<'_> {
    fn drop(&mut self) {
        self.set(false);
        self.2.close(0_u32.into(), b"reconnecting");
    }
}

impl Mesh {
    pub fn update_report(&self, amend: impl FnOnce(&mut CollectorReport)) {
        amend(&mut self.own_report.lock());
    }

    fn own_report(&self) -> CollectorReport {
        let links = self.links.borrow().keys().cloned().collect();
        CollectorReport {
            links,
            version: Some(anthill_protocol::VERSION.into()),
            stores_stacks: true,
            ..self.own_report.lock().clone()
        }
    }

    /// The version that a collector last reported to this process, however long ago.
    pub fn version_of(&self, collector: &Name) -> Option<String> {
        if collector == self.own_name() {
            return self.own_report().version;
        }
        self.received.lock().get(collector)?.report.version.clone()
    }

    /// Whether a collector stores stacks, as it last reported to this process, however long ago.
    pub fn stores_stacks(&self, collector: &Name) -> Option<bool> {
        if collector == self.own_name() {
            return Some(self.own_report().stores_stacks);
        }
        Some(self.received.lock().get(collector)?.report.stores_stacks)
    }

    /// This collector's report, and those of the reachable peers.
    pub fn reports(&self) -> BTreeMap<Name, CollectorReport> {
        let own = (self.own_name().clone(), self.own_report());
        let peers = self.reachable();
        let received = self.received.lock();
        let theirs = peers.into_iter().filter_map(|peer| {
            let report = received.get(&peer)?.report.clone();
            Some((peer, report))
        });
        theirs.chain([own]).collect()
    }

    pub(super) fn heartbeat(&self, version: u64) -> Heartbeat {
        let mut reports = vec![(self.own_name().clone(), Duration::ZERO, self.own_report())];
        reports.extend(
            (self.received.lock().iter().filter(|(_, received)| received.is_recent())).map(
                |(name, ReceivedReport { report, at })| {
                    (name.clone(), at.elapsed(), report.clone())
                },
            ),
        );
        let (sightings, version) = self.live.since(version);
        let sightings = codec::encode_compact(&sightings).into();
        Heartbeat {
            clock_ms: Timestamp::now().as_millisecond(),
            reports,
            node_heartbeats: sightings,
            version,
        }
    }

    /// Merges a peer's heartbeat. Ages count from when it was requested, so that an echoed report
    /// never looks newer than the original.
    fn merge_heartbeat(&self, heartbeat: Heartbeat, asked_at: Instant) -> Result<u64, LinkError> {
        let skew_ms = heartbeat.clock_ms - Timestamp::now().as_millisecond();
        let mut received = self.received.lock();
        for (name, age, mut report) in heartbeat.reports {
            let Some(at) = asked_at.checked_sub(age) else { continue };
            if name != *self.own_name() && received.get(&name).is_none_or(|known| known.at < at) {
                report.skew_ms += skew_ms;
                received.insert(name, ReceivedReport { report, at });
            }
        }
        drop(received);
        for RelayedHeartbeat { node, digest, via, age } in
            codec::decode::<Vec<_>>(&heartbeat.node_heartbeats)?
        {
            self.live.record(&node, digest, &via, age + asked_at.elapsed());
        }
        Ok(heartbeat.version)
    }

    pub(super) async fn maintain_link(&self, peer: &Name) -> Infallible {
        let mut backoff = MAX_BACKOFF / 10;
        let mut last_error = String::new();
        loop {
            let since = Instant::now();
            let Err(error) = self.link_once(peer).await;
            self.is_revoked.fetch_or(error.is_revocation(), Ordering::Relaxed);
            if error.to_string() != last_error {
                last_error = error.to_string();
                tracing::warn!(%peer, %error, "no link to a collector");
            }
            backoff = if since.elapsed() > 10 * MAX_BACKOFF {
                MAX_BACKOFF / 10
            } else {
                MAX_BACKOFF.min(2 * backoff)
            };
            sleep(backoff.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn link_once(&self, peer: &Name) -> Result<Infallible, LinkError> {
        let settings = self.settings();
        let address = &settings.collectors.get(peer).ok_or(LinkError::UnknownPeer)?.address;
        let (connection, found) = self.endpoint.connect(address).await?;
        let link = LinkGuard(self, peer, connection);
        if (found.role, &found.machine) != (Role::Collector, peer) || !settings.admits(&found) {
            return Err(std::io::Error::other(format!("another machine is at {address}")).into());
        }
        let certificate = LeafCertificate::of_peer(&link.2)?;
        let mut version = 0;
        loop {
            if !certificate.is_trusted(&self.settings()) {
                let why =
                    format!("the certificate at {address} is from before the keys were replaced");
                return Err(std::io::Error::other(why).into());
            }
            let asked_at = Instant::now();
            let mut heartbeat = std::pin::pin!(request_heartbeat(&link.2, version));
            let heartbeat = match timeout(HEARTBEAT_TIMEOUT, &mut heartbeat).await {
                Ok(heartbeat) => heartbeat,
                Err(_) => {
                    link.set(false);
                    let late = timeout(RECONNECT_TIMEOUT, heartbeat).await;
                    late.unwrap_or(Err(LinkError::NoAnswer(address.clone())))
                }
            };
            version = self.merge_heartbeat(
                heartbeat.map_err(|error| error.with_close_reason(&link.2))?,
                asked_at,
            )?;
            link.set(true);
            if let Ok(error) = timeout(HEARTBEAT_INTERVAL, link.2.closed()).await {
                return Err(error.into());
            }
        }
    }
}

async fn request_heartbeat(connection: &Connection, version: u64) -> Result<Heartbeat, LinkError> {
    let (mut question, mut answer) = connection.open_bi().await?;
    let _ = question.set_priority(1);
    link::send(&mut question, &Envelope::Heartbeat(version)).await?;
    drop(question);
    let heartbeat: Result<Bytes, CallError> = link::receive(&mut answer, MAX_CALL_BYTES).await?;
    Ok(codec::decode(&heartbeat.map_err(std::io::Error::other)?)?)
}
