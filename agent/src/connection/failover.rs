//! Chooses the collector to connect to: the first healthy one in this node's order of preference.

use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::rpc::message::{CollectorHealth, MAX_MESSAGE_BYTES, StreamHeader};
use anthill_protocol::{Address, Name};
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, Endpoint};
use quinn::{Connection, RecvStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// The delay between starting to probe one collector and starting to probe the next.
const PROBE_STAGGER: Duration = Duration::from_millis(250);
const HEALTH_TIMEOUT: Duration = Duration::from_secs(2);

/// Whether a collector has a quorum, and whether it can store samples. The quorum ranks first,
/// since samples can wait in the spool.
pub(crate) type Fitness = (bool, bool);
pub(crate) const FULLY_HEALTHY: Fitness = (true, true);

pub(crate) fn fitness(health: &CollectorHealth) -> Fitness {
    (health.has_quorum, health.stores_samples)
}

/// Why the agent has no connection to a collector.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
pub(crate) enum Disconnected {
    #[error("it is still connecting")]
    Connecting,
    #[error("it is reconnecting")]
    Reconnecting,
    #[error("no collector is known")]
    NoCollectorKnown,
    #[error("its certificate has expired; join again with `anthill invite --replace`")]
    CertificateExpired,
    /// The message of a [`LinkError`], which cannot itself be cloned or compared.
    #[error("{0}")]
    Link(String),
}

/// A connection to a collector that has answered a probe.
pub(crate) struct CollectorLink {
    pub(crate) collector: Name,
    pub(crate) connection: Connection,
    pub(crate) health: CollectorHealth,
    /// The stream on which the collector sends each change in its health.
    pub(crate) updates: RecvStream,
}

async fn probe(
    endpoint: &Endpoint,
    address: &Address,
    epoch: u64,
) -> Result<CollectorLink, LinkError> {
    let (connection, found) = endpoint.connect(address).await?;
    let ask = async {
        let (mut request, mut updates) = connection.open_bi().await?;
        link::send(&mut request, &StreamHeader::CollectorHealth).await?;
        Ok((link::receive::<CollectorHealth>(&mut updates, MAX_MESSAGE_BYTES).await?, updates))
    };
    let answer =
        timeout(HEALTH_TIMEOUT, ask).await.unwrap_or(Err(LinkError::NoAnswer(address.clone())));
    let (health, updates) = answer.map_err(|error| error.with_close_reason(&connection))?;
    if health.roster.epoch < epoch {
        // A collector from before a recovery has a stale queue, and would launch jobs a second
        // time.
        let why = format!(
            "{} was dropped from the cluster by `anthill recover`, so its queue is out of date",
            found.machine
        );
        return Err(std::io::Error::other(why).into());
    }
    Ok(CollectorLink { collector: found.machine, connection, health, updates })
}

/// Returns the first of `candidates` that proves fully healthy, or else the healthiest that answers
/// promptly. Collectors from before `epoch` are ignored.
pub(crate) async fn choose(
    endpoint: &Arc<Endpoint>,
    candidates: Vec<Address>,
    epoch: u64,
) -> Result<CollectorLink, Disconnected> {
    let mut probes = JoinSet::new();
    let last_start = Instant::now() + PROBE_STAGGER * candidates.len() as u32;
    for (rank, address) in (0..).zip(candidates) {
        let endpoint = endpoint.clone();
        probes.spawn(async move {
            sleep(PROBE_STAGGER * rank).await;
            let probed = probe(&endpoint, &address, epoch).await;
            match &probed {
                Ok(CollectorLink { health, .. }) => {
                    let (has_quorum, stores_samples) = fitness(health);
                    tracing::debug!(%address, has_quorum, stores_samples, "a collector answered");
                }
                Err(error) => tracing::debug!(%address, %error, "cannot use a collector"),
            }
            (rank, probed)
        });
    }
    let mut unfit = Vec::new();
    let mut errors = Vec::new();
    loop {
        let next = if unfit.is_empty() {
            probes.join_next().await
        } else {
            timeout_at(last_start, probes.join_next()).await.unwrap_or(None)
        };
        match next {
            Some(Ok((_, Ok(link)))) if fitness(&link.health) == FULLY_HEALTHY => {
                return Ok(link);
            }
            Some(Ok((rank, Ok(link)))) => unfit.push((rank, link)),
            Some(Ok((rank, Err(error)))) => {
                errors.push((matches!(error, LinkError::NoAnswer(_)), rank, error))
            }
            Some(Err(_)) => {}
            None => break,
        }
    }
    let best = unfit
        .into_iter()
        .max_by_key(|(rank, link)| (fitness(&link.health), std::cmp::Reverse(*rank)));
    // A rejection is more informative than a timeout, so prefer to report it.
    let best_error = errors.into_iter().min_by_key(|(is_silent, rank, _)| (*is_silent, *rank));
    best.map(|(_, link)| link).ok_or_else(|| {
        best_error.map_or(Disconnected::NoCollectorKnown, |(.., error)| {
            Disconnected::Link(error.to_string())
        })
    })
}
