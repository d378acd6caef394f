//! Which collector an agent should be with: the first in its node's order that is well.

use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::link::{self, Endpoint, LinkError};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Opening, Standing};
use anthill_protocol::{Address, Name};
use quinn::{Connection, RecvStream};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

/// Each collector has this long to itself before the next is tried beside it.
const HEAD_START: Duration = Duration::from_millis(250);
const STANDING_DEADLINE: Duration = Duration::from_secs(2);

/// A quorum counts for more than storage, since samples can wait in the spool.
pub(crate) type Fitness = (bool, bool);
pub(crate) const FIT: Fitness = (true, true);

pub(crate) fn fitness(standing: &Standing) -> Fitness {
    (standing.has_quorum, standing.stores_samples)
}

/// A collector that has answered.
pub(crate) struct Line {
    pub(crate) collector: Name,
    pub(crate) connection: Connection,
    pub(crate) standing: Standing,
    /// Brings each change of its standing.
    pub(crate) updates: RecvStream,
}

async fn probe(endpoint: &Endpoint, address: &Address, epoch: u64) -> Result<Line, LinkError> {
    let (connection, found) = endpoint.connect(address).await?;
    let ask = async {
        let (mut opening, mut updates) = connection.open_bi().await?;
        link::send(&mut opening, &Opening::Standing).await?;
        Ok((link::receive::<Standing>(&mut updates, MAX_MESSAGE_BYTES).await?, updates))
    };
    let answer =
        timeout(STANDING_DEADLINE, ask).await.unwrap_or(Err(LinkError::NoAnswer(address.clone())));
    let (standing, updates) = answer.map_err(|error| error.explained_by(&connection))?;
    if standing.roster.epoch < epoch {
        // Its queue would launch jobs a second time.
        let why = format!("{} was left behind when the cluster was recovered", found.machine);
        return Err(std::io::Error::other(why).into());
    }
    Ok(Line { collector: found.machine, connection, standing, updates })
}

/// The first of `candidates` to prove fit, or else the fittest that answers soon. Collectors of an
/// epoch before `epoch` do not count.
pub(crate) async fn choose(
    endpoint: &Arc<Endpoint>,
    candidates: Vec<Address>,
    epoch: u64,
) -> Result<Line, String> {
    let (mut probes, last_start) =
        (JoinSet::new(), Instant::now() + HEAD_START * candidates.len() as u32);
    for (rank, address) in (0..).zip(candidates) {
        let endpoint = endpoint.clone();
        probes.spawn(async move {
            sleep(HEAD_START * rank).await;
            (rank, probe(&endpoint, &address, epoch).await)
        });
    }
    let (mut unfit, mut errors) = (Vec::new(), Vec::new());
    loop {
        let next = match unfit.is_empty() {
            true => probes.join_next().await,
            false => timeout_at(last_start, probes.join_next()).await.unwrap_or(None),
        };
        match next {
            Some(Ok((_, Ok(line)))) if fitness(&line.standing) == FIT => return Ok(line),
            Some(Ok((rank, Ok(line)))) => unfit.push((rank, line)),
            Some(Ok((rank, Err(error)))) => {
                errors.push((matches!(error, LinkError::NoAnswer(_)), rank, error))
            }
            Some(Err(_)) => {}
            None => break,
        }
    }
    let best = unfit
        .into_iter()
        .max_by_key(|(rank, line)| (fitness(&line.standing), std::cmp::Reverse(*rank)));
    // A collector that refuses us says more than one that is silent.
    let telling = errors.into_iter().min_by_key(|(is_silent, rank, _)| (*is_silent, *rank));
    best.map(|(_, line)| line)
        .ok_or_else(|| telling.map_or("none is known".into(), |(.., error)| error.to_string()))
}
