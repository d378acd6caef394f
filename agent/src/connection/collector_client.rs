//! Keeps the agent connected to one collector, over which its samples, orders and requests travel.
//!
//! The client learns of the other collectors from that one. It fails over when the collector fails
//! or loses its quorum, and moves back when a preferred collector is healthy again.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::alert::Reactions;
use anthill_protocol::config::settings::{self, Roster};
use anthill_protocol::encoding::disk;
use anthill_protocol::node::Inventory;
use anthill_protocol::rpc::message::{
    CollectorHealth, MAX_ANSWER_BYTES, MAX_MESSAGE_BYTES, RelayedRequest, StreamHeader,
};
use anthill_protocol::rpc::request::{Answer, ApiError};
use anthill_protocol::{Address, Name};
use anthill_transport::blocking::run_blocking;
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, Endpoint};
use anthill_transport::tls::credentials::Credentials;
use backon::{BackoffBuilder, ExponentialBuilder};
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use quinn::{Connection, RecvStream};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::control::{ControlChannel, JobRunner};
use super::failover::{self, CollectorLink, Disconnected, FULLY_HEALTHY, fitness};
use super::spool::Spool;
use super::uploader;
use crate::config::Config;
use crate::state_file;

const ROSTER_FILE: &str = "roster";
const REACTIONS_FILE: &str = "reactions";
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// The delays between attempts to connect, before jitter is added.
const BACKOFF: ExponentialBuilder = ExponentialBuilder::new()
    .with_min_delay(Duration::from_millis(50))
    .with_max_delay(MAX_BACKOFF)
    .without_max_times();
/// How long the agent stays with an unhealthy collector before it looks for another. It does not
/// leave at once, since all collectors are unhealthy during an election.
const UNHEALTHY_TIMEOUT: Duration = Duration::from_secs(2);
const FAILBACK_INTERVAL: Duration = Duration::from_secs(8);
/// How long a request waits for the agent to reconnect.
const RECONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// Saves a newly enrolled agent's roster and credentials in `dir`.
pub fn enrol(dir: &Path, credentials: &Credentials, roster: &Roster) -> disk::Result<()> {
    disk::check_format(dir)?;
    disk::save(&dir.join(ROSTER_FILE), roster)?;
    credentials.save(dir)
}

/// Whether the agent in `dir` has a readable list of collectors.
pub fn has_roster(dir: &Path) -> bool {
    matches!(disk::load::<Roster>(&dir.join(ROSTER_FILE)), Ok(Some(_)))
}

/// Loads the list of collectors. A lost list is no error if there are seeds, since the first
/// collector to answer sends a new one.
fn load_roster(config: &Config) -> disk::Result<Roster> {
    const REMEDY: &str = "name any collector under [agent] in anthill.toml, as in \
        collectors = [\"head1\"], and start the agent again; it then fetches a new list";
    let path = config.dir.join(ROSTER_FILE);
    if !config.seeds.is_empty() {
        return Ok(state_file::load_or_default(&path, "asking the collectors for a new list"));
    }
    let roster = disk::load(&path).map_err(|error| state_file::with_remedy(error, REMEDY))?;
    roster.ok_or_else(|| disk::FileError::damaged(&path, format!("the file is missing; {REMEDY}")))
}

/// Randomises a delay, so that a cluster's agents do not all act at once.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64())
}

/// The agent's connection to the cluster, with the spool that it uploads.
pub struct CollectorClient {
    dir: PathBuf,
    endpoint: Arc<Endpoint>,
    seeds: Vec<Address>,
    roster: Mutex<Roster>,
    pub(crate) follows_slurm: watch::Sender<bool>,
    /// The reactions that agents run, as last received from a collector.
    pub(crate) reactions: watch::Sender<Reactions>,
    spool: Arc<Spool>,
    control: ControlChannel,
    /// The current connection, or the reason why there is none.
    connection: watch::Sender<Result<Connection, Disconnected>>,
}

impl CollectorClient {
    pub fn open(
        config: &Config,
        endpoint: Endpoint,
        inventory: Inventory,
        jobs: Arc<dyn JobRunner>,
    ) -> disk::Result<Self> {
        let roster = load_roster(config)?;
        Ok(Self {
            dir: config.dir.clone(),
            endpoint: endpoint.into(),
            seeds: config.seeds.clone(),
            follows_slurm: watch::Sender::new(roster.follows_slurm),
            roster: Mutex::new(roster),
            reactions: watch::Sender::new(state_file::load_or_default(
                &config.dir.join(REACTIONS_FILE),
                "no reactions run on this node until a collector sends them again",
            )),
            spool: Spool::open(config.dir.join("spool"), config.spool_bytes)?.into(),
            control: ControlChannel::new(inventory, jobs),
            connection: watch::Sender::new(Err(Disconnected::Connecting)),
        })
    }

    pub fn spool(&self) -> &Arc<Spool> {
        &self.spool
    }

    pub(crate) async fn close(&self) {
        self.spool.close();
        self.endpoint.close().await;
    }

    /// The collectors in this node's order of preference.
    fn ranked(&self) -> Vec<(Name, Address)> {
        let Roster { collectors, .. } = &*self.roster.lock();
        let ranked =
            settings::rank_collectors(&self.endpoint.identity().machine, collectors.keys());
        ranked.into_iter().map(|name| (name.clone(), collectors[name].clone())).collect()
    }

    async fn choose(
        &self,
        collectors: Vec<(Name, Address)>,
        with_seeds: bool,
    ) -> Result<CollectorLink, Disconnected> {
        let mut candidates: Vec<Address> =
            collectors.into_iter().map(|(_, address)| address).collect();
        let known = self.roster.lock().clone();
        let is_new =
            |seed: &&Address| with_seeds && !known.collectors.values().any(|known| known == *seed);
        candidates.extend(self.seeds.iter().filter(is_new).cloned());
        failover::choose(&self.endpoint, candidates, known.epoch).await
    }

    pub async fn run(&self) -> Infallible {
        let mut backoff = BACKOFF.build();
        let mut lost = None;
        let mut better = None;
        loop {
            let mut ranked = self.ranked();
            ranked.sort_by_key(|(name, _)| lost.as_ref() == Some(name));
            let chosen = match better.take() {
                Some(chosen) => Ok(chosen),
                None => self.choose(ranked, true).await,
            };
            let why = match chosen {
                Err(_) if self.endpoint.credentials().expires_at() < Timestamp::now() => {
                    Disconnected::CertificateExpired
                }
                Err(why) => why,
                Ok(chosen) => {
                    let since = Instant::now();
                    let connection = chosen.connection.clone();
                    lost = Some(chosen.collector.clone());
                    let ended = self
                        .run_connection(chosen)
                        .await
                        .map_err(|error| error.with_close_reason(&connection));
                    connection.close(0_u32.into(), b"moving on");
                    if since.elapsed() > MAX_BACKOFF {
                        backoff = BACKOFF.build();
                    }
                    match ended {
                        Ok(chosen) => {
                            better = Some(chosen);
                            continue;
                        }
                        Err(error) => Disconnected::Link(error.to_string()),
                    }
                }
            };
            if self.connection.send_replace(Err(why.clone())).err().as_ref() != Some(&why) {
                tracing::warn!(why = why.to_string(), "no link to a collector");
            }
            let pause = jittered(backoff.next().unwrap_or(MAX_BACKOFF));
            tracing::debug!(?pause, "waiting to reconnect");
            sleep(pause).await;
        }
    }

    /// Uses a connection until it fails, or until a better collector is found.
    async fn run_connection(&self, chosen: CollectorLink) -> Result<CollectorLink, LinkError> {
        let CollectorLink { collector, connection, health, updates } = chosen;
        tracing::info!(%collector, "connected");
        self.save_cluster_config(&health).await;
        let health = watch::Sender::new(health);
        self.connection.send_modify(|current| *current = Ok(connection.clone()));
        let chosen = connection.clone();
        let spool = self.spool.clone();
        let latest = health.subscribe();
        let current = collector.clone();
        // Late acknowledgements normally make the agent fail over. They do not if there is no other
        // collector to go to, or if this one has said that it cannot store samples.
        let expects_acks = move || {
            let health = latest.borrow();
            health.stores_samples && health.roster.collectors.keys().any(|name| *name != current)
        };
        // Upload in a separate task, so that each frame and acknowledgement does not poll the whole
        // agent.
        let mut upload_task = JoinSet::new();
        upload_task.spawn(async move { uploader::run(&chosen, &spool, expects_acks).await });
        let Err(error) = tokio::select! {
            better = self.find_better(&collector, health.subscribe()) => return Ok(better),
            Some(ended) = upload_task.join_next() => ended.map_err(std::io::Error::from)?,
            failure = self.control.run(&connection) => failure,
            failure = self.receive_health_updates(updates, &health) => failure,
            moved = self.renew_certificate(&connection, health.subscribe()) => Err(moved),
        };
        Err(error)
    }

    async fn receive_health_updates(
        &self,
        mut updates: RecvStream,
        health: &watch::Sender<CollectorHealth>,
    ) -> Result<Infallible, LinkError> {
        loop {
            let newer: CollectorHealth = link::receive(&mut updates, MAX_MESSAGE_BYTES).await?;
            self.save_cluster_config(&newer).await;
            health.send_replace(newer);
        }
    }

    async fn save_cluster_config(
        &self,
        CollectorHealth { roster, reactions, .. }: &CollectorHealth,
    ) {
        if self
            .reactions
            .send_if_modified(|known| std::mem::replace(known, reactions.clone()) != *reactions)
        {
            let path = self.dir.join(REACTIONS_FILE);
            let reactions = reactions.clone();
            if let Err(error) = run_blocking(move || disk::save(&path, &reactions)).await {
                tracing::warn!(%error, "cannot save the reactions");
            }
        }
        self.follows_slurm.send_replace(roster.follows_slurm);
        if std::mem::replace(&mut *self.roster.lock(), roster.clone()) != *roster {
            let path = self.dir.join(ROSTER_FILE);
            let roster = roster.clone();
            if let Err(error) = run_blocking(move || disk::save(&path, &roster)).await {
                tracing::warn!(%error, "cannot save the list of collectors");
            }
        }
    }

    async fn find_better(
        &self,
        current: &Name,
        mut health: watch::Receiver<CollectorHealth>,
    ) -> CollectorLink {
        loop {
            let ours = fitness(&health.borrow_and_update());
            let mut alternatives = self.ranked();
            let place = alternatives.iter().position(|(name, _)| name == current);
            match place {
                Some(place) if ours == FULLY_HEALTHY => alternatives.truncate(place),
                _ => alternatives.retain(|(name, _)| name != current),
            }
            let pause = match (ours, place) {
                (FULLY_HEALTHY, Some(0)) => Duration::MAX,
                (FULLY_HEALTHY, Some(_)) => jittered(FAILBACK_INTERVAL),
                _ => jittered(UNHEALTHY_TIMEOUT),
            };
            if timeout(pause, health.changed()).await.is_err()
                && let Ok(candidate) = self.choose(alternatives, ours != FULLY_HEALTHY).await
                && candidate.collector != *current
            {
                let theirs = fitness(&candidate.health);
                let now = fitness(&health.borrow());
                // Compare with the current collector's latest health. It may have recovered during
                // the probe, and should then not be left for a less preferred one.
                if theirs > now
                    || (theirs == FULLY_HEALTHY && (ours == FULLY_HEALTHY || place.is_none()))
                {
                    tracing::debug!(from = %current, to = %candidate.collector, "failing over");
                    return candidate;
                }
            }
        }
    }

    /// Renews the certificate when it is due, or when the cluster has a new authority. Returns in
    /// the second case, because only a new connection proves that the collector has the new key.
    async fn renew_certificate(
        &self,
        connection: &Connection,
        mut health: watch::Receiver<CollectorHealth>,
    ) -> LinkError {
        loop {
            let credentials = self.endpoint.credentials();
            let (lifetime, authority) = {
                let health = health.borrow_and_update();
                let authority = health.authority.as_ref().unwrap_or(credentials.authority());
                (health.certificate_lifetime_seconds, authority.clone())
            };
            let is_replaced = authority != credentials.authority();
            if is_replaced || credentials.is_due_for_renewal(lifetime) {
                let renew_certificate = async {
                    let header = StreamHeader::Renew { public_key: credentials.public_key()? };
                    let answer: Result<Bytes, ApiError> =
                        link::exchange(connection, &header, MAX_MESSAGE_BYTES).await?;
                    let certificate = answer.map_err(std::io::Error::other)?;
                    let renewed = credentials.with_certificate(authority, certificate)?;
                    self.endpoint.renew(renewed, &self.dir).await
                };
                match renew_certificate.await {
                    Ok(()) if is_replaced => {
                        return std::io::Error::other("reconnecting with the new keys").into();
                    }
                    Ok(()) => tracing::info!("renewed this node's certificate"),
                    Err(error) => tracing::warn!(%error, "cannot renew this node's certificate"),
                }
            }
            let seconds = if is_replaced { 5 } else { (lifetime / 30).clamp(1, 3600) };
            let _ = timeout(Duration::from_secs(seconds), health.changed()).await;
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.connection.borrow().is_ok()
    }

    /// Sends one request on the current connection, without retrying.
    pub(crate) async fn request_once<T: DeserializeOwned>(
        &self,
        header: StreamHeader,
    ) -> Result<T, ApiError> {
        let connection = self.connection.borrow().clone();
        let connection = connection.map_err(|why| ApiError::NotNow(why.to_string()))?;
        // A checkpoint can be large, and must not delay the node's samples and reports.
        let is_bulk =
            matches!(header, StreamHeader::Checkpoint { .. } | StreamHeader::StepCheckpoint { .. });
        let priority = if is_bulk { link::LOW_PRIORITY } else { 0 };
        let answer = link::exchange_at(priority, &connection, &header, MAX_MESSAGE_BYTES).await;
        answer.unwrap_or_else(|error| Err(ApiError::Unavailable(error.to_string())))
    }

    /// Relays a local user's request to the cluster. Every request is idempotent, so it is retried
    /// on the next connection if this one breaks.
    pub async fn relay(&self, relayed: RelayedRequest) -> Answer {
        let header = StreamHeader::Request(relayed.into());
        let mut connections = self.connection.subscribe();
        let mut deadline = None;
        let mut may_have_arrived = false;
        let why = loop {
            let connection = connections.borrow_and_update().clone();
            if let Ok(connection) = &connection
                && connection.close_reason().is_none()
            {
                match link::exchange(connection, &header, MAX_ANSWER_BYTES).await {
                    Ok(Err(ApiError::NotNow(why))) => break why,
                    Ok(answer) => return answer,
                    Err(error @ (LinkError::TooLarge { .. } | LinkError::Unreadable(_))) => {
                        return Err(ApiError::Invalid(error.to_string()));
                    }
                    Err(_) => may_have_arrived = true,
                }
            }
            // The timeout starts only once a connection has failed, since noticing that can itself
            // take seconds.
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + RECONNECT_TIMEOUT);
            if Instant::now() > deadline
                || timeout_at(deadline, connections.changed()).await.is_err()
            {
                let why = connections.borrow().clone().err().unwrap_or(Disconnected::Reconnecting);
                break format!(
                    "the cluster is unreachable, because this node's agent is not connected to \
                     a collector: {why}"
                );
            }
        };
        Err(if may_have_arrived { ApiError::Unavailable(why) } else { ApiError::NotNow(why) })
    }
}
