//! Keeps a link to each peer, and asks over it, three times a second, what that peer has heard:
//! every collector's report, and every node's digest.

use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anthill_protocol::link::{self, LinkError};
use anthill_protocol::{Name, Revision, Role, codec};
use bytes::Bytes;
use jiff::Timestamp;
use quinn::Connection;
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, sleep, timeout};

use super::{CallError, Envelope, MAX_CALL_BYTES, Mesh};
use crate::live::Hearsay;

const PULSE_EVERY: Duration = Duration::from_millis(300);
/// A link whose pulse is this late is down.
const PULSE_DEADLINE: Duration = Duration::from_millis(1200);
/// And after this much more, its connection is given up, since QUIC's retries back off for long.
const CONNECTION_DEADLINE: Duration = Duration::from_secs(2);
const REPORT_LASTS: Duration = Duration::from_millis(1800);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);

/// What a collector says of itself.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Report {
    /// The peers to which its own links work.
    pub links: BTreeSet<Name>,
    /// Why it cannot store samples, if so.
    pub problem: Option<String>,
    /// A placement, and how long ago it had all that its peers had for it under that.
    pub lag_ms: Option<(u32, u64)>,
    pub disk_bytes: Option<u64>,
    pub disk_budget_bytes: Option<u64>,
    /// How far its wall clock is ahead of that of whoever holds the report.
    pub skew_ms: i64,
    pub vote: Option<Vote>,
    /// Since when, by its own clock, it has been able to judge reactions' conditions.
    #[serde(default)]
    pub watching_since_ms: Option<i64>,
    #[serde(default)]
    pub runs_reactions: bool,
    pub(crate) trusted_second: i64,
    pub(crate) floor: i64,
    /// The peers with which it has compared all its samples since it last lost any.
    pub(crate) compared_with: BTreeSet<Name>,
    #[serde(default)]
    pub version: Option<String>,
}

/// A collector's part in the decisions.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vote {
    /// A collector that has lost its log comes back as another member.
    pub member: u64,
    pub applied: Option<Revision>,
    pub settings: Revision,
    /// Its term, if it leads and a majority has lately agreed.
    pub leads: Option<u64>,
}

pub(super) struct Heard {
    pub(super) report: Report,
    /// It was made no earlier.
    at: Instant,
}

impl Heard {
    pub(super) fn is_recent(&self) -> bool {
        self.at.elapsed() < REPORT_LASTS
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct Pulse {
    clock_ms: i64,
    /// Each with its age.
    reports: Vec<(Name, Duration, Report)>,
    /// Compactly encoded, being many.
    sightings: Bytes,
    version: u64,
}

/// Takes the link down when its task ends, however it ends.
struct Link<'a>(&'a Mesh, &'a Name, Connection);

impl Link<'_> {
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

impl Drop for Link<'_> {
    fn drop(&mut self) {
        self.set(false);
        self.2.close(0_u32.into(), b"reconnecting");
    }
}

impl Mesh {
    pub fn amend_report(&self, amend: impl FnOnce(&mut Report)) {
        amend(&mut self.own_report.lock());
    }

    fn own_report(&self) -> Report {
        let links = self.links.borrow().keys().cloned().collect();
        Report {
            links,
            version: Some(anthill_protocol::VERSION.into()),
            ..self.own_report.lock().clone()
        }
    }

    /// The release that a collector last reported since we started, however long ago that was.
    pub fn version_of(&self, collector: &Name) -> Option<String> {
        if collector == self.us() {
            return self.own_report().version;
        }
        self.heard.lock().get(collector)?.report.version.clone()
    }

    /// Our own, and those of the peers in reach.
    pub fn reports(&self) -> BTreeMap<Name, Report> {
        let (own, peers) = ((self.us().clone(), self.own_report()), self.reachable());
        let heard = self.heard.lock();
        let theirs = peers.into_iter().filter_map(|peer| {
            let report = heard.get(&peer)?.report.clone();
            Some((peer, report))
        });
        theirs.chain([own]).collect()
    }

    pub(super) fn pulse(&self, version: u64) -> Pulse {
        let mut reports = vec![(self.us().clone(), Duration::ZERO, self.own_report())];
        reports.extend(
            (self.heard.lock().iter().filter(|(_, heard)| heard.is_recent()))
                .map(|(name, Heard { report, at })| (name.clone(), at.elapsed(), report.clone())),
        );
        let (sightings, version) = self.live.since(version);
        let sightings = codec::encode_compact(&sightings).into();
        Pulse { clock_ms: Timestamp::now().as_millisecond(), reports, sightings, version }
    }

    /// Ages count from when we asked, so that an echo is never fresher than what it echoes.
    fn absorb(&self, pulse: Pulse, asked_at: Instant) -> Result<u64, LinkError> {
        let skew_ms = pulse.clock_ms - Timestamp::now().as_millisecond();
        let mut heard = self.heard.lock();
        for (name, age, mut report) in pulse.reports {
            let Some(at) = asked_at.checked_sub(age) else { continue };
            if name != *self.us() && heard.get(&name).is_none_or(|known| known.at < at) {
                report.skew_ms += skew_ms;
                heard.insert(name, Heard { report, at });
            }
        }
        drop(heard);
        for Hearsay { node, digest, via, age } in codec::decode::<Vec<_>>(&pulse.sightings)? {
            self.live.note(&node, digest, &via, age + asked_at.elapsed());
        }
        Ok(pulse.version)
    }

    pub(super) async fn keep_link(&self, peer: &Name) -> Infallible {
        let (mut pause, mut last_complaint) = (LONGEST_PAUSE / 10, String::new());
        loop {
            let since = Instant::now();
            let Err(error) = self.link_once(peer).await;
            self.is_shut_out.fetch_or(error.is_revocation(), Ordering::Relaxed);
            if error.to_string() != last_complaint {
                last_complaint = error.to_string();
                tracing::warn!(%peer, %error, "no link to a collector");
            }
            pause = if since.elapsed() > 10 * LONGEST_PAUSE {
                LONGEST_PAUSE / 10
            } else {
                LONGEST_PAUSE.min(2 * pause)
            };
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
        }
    }

    async fn link_once(&self, peer: &Name) -> Result<Infallible, LinkError> {
        let settings = self.settings();
        let address = &settings.collectors.get(peer).ok_or(LinkError::Stranger)?.address;
        let (connection, found) = self.endpoint.connect(address).await?;
        let link = Link(self, peer, connection);
        if (found.role, &found.machine) != (Role::Collector, peer) || !settings.admits(&found) {
            return Err(std::io::Error::other(format!("another machine is at {address}")).into());
        }
        let mut version = 0;
        loop {
            let asked_at = Instant::now();
            let mut pulse = std::pin::pin!(take_pulse(&link.2, version));
            let pulse = match timeout(PULSE_DEADLINE, &mut pulse).await {
                Ok(pulse) => pulse,
                Err(_) => {
                    link.set(false);
                    let late = timeout(CONNECTION_DEADLINE, pulse).await;
                    late.unwrap_or(Err(LinkError::NoAnswer(address.clone())))
                }
            };
            version = self.absorb(pulse.map_err(|error| error.explained_by(&link.2))?, asked_at)?;
            link.set(true);
            if let Ok(error) = timeout(PULSE_EVERY, link.2.closed()).await {
                return Err(error.into());
            }
        }
    }
}

async fn take_pulse(connection: &Connection, version: u64) -> Result<Pulse, LinkError> {
    let (mut question, mut answer) = connection.open_bi().await?;
    let _ = question.set_priority(1);
    link::send(&mut question, &Envelope::Pulse(version)).await?;
    drop(question);
    let pulse: Result<Bytes, CallError> = link::receive(&mut answer, MAX_CALL_BYTES).await?;
    Ok(codec::decode(&pulse.map_err(std::io::Error::other)?)?)
}
