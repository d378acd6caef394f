//! Keeps the agent connected to one collector, which carries its samples, orders and requests.
//!
//! It learns the other collectors from that one, moves when that one fails or loses its quorum,
//! and moves back when one that its node prefers is well again.

use std::convert::Infallible;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::alert::Reactions;
use anthill_protocol::blocking::off_thread;
use anthill_protocol::link::{self, Credentials, Endpoint, LinkError};
use anthill_protocol::message::{MAX_ANSWER_BYTES, MAX_MESSAGE_BYTES, Opening, Relayed, Standing};
use anthill_protocol::node::Inventory;
use anthill_protocol::request::{Answer, Refusal};
use anthill_protocol::settings::{self, Roster};
use anthill_protocol::{Address, Name, disk};
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use quinn::{Connection, RecvStream};
use serde::de::DeserializeOwned;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::choice::{self, FIT, Line, fitness};
use crate::control::{Control, Jobs};
use crate::spool::Spool;
use crate::{Config, state_file, uplink};

const ROSTER: &str = "roster";
const REACTIONS: &str = "reactions";
const FIRST_PAUSE: Duration = Duration::from_millis(50);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// How long to bear with a collector that is unwell, which in an election they all are.
const UNWELL_FOR: Duration = Duration::from_secs(2);
const RETURN_EVERY: Duration = Duration::from_secs(8);
/// How long a request waits for a collector to come back.
const PATIENCE: Duration = Duration::from_secs(5);

/// Makes `dir` an enrolled agent's.
pub fn enrol(dir: &Path, credentials: &Credentials, roster: &Roster) -> disk::Result<()> {
    disk::check_format(dir)?;
    disk::save(&dir.join(ROSTER), roster)?;
    credentials.save(dir)
}

/// Whether the agent in `dir` has a readable list of collectors.
pub fn has_roster(dir: &Path) -> bool {
    matches!(disk::load::<Roster>(&dir.join(ROSTER)), Ok(Some(_)))
}

/// The first collector to answer sends a new roster, so a seed is enough to replace a lost one.
fn load_roster(config: &Config) -> disk::Result<Roster> {
    const REMEDY: &str = "name any collector under [agent] in anthill.toml, as in \
        collectors = [\"head1\"], and start the agent again; it then fetches a new list";
    let path = config.dir.join(ROSTER);
    if !config.seeds.is_empty() {
        return Ok(state_file::load_or_default(&path, "asking the collectors for a new list"));
    }
    let roster = disk::load(&path).map_err(|error| state_file::with_remedy(error, REMEDY))?;
    roster.ok_or_else(|| disk::FileError::damaged(&path, format!("the file is missing; {REMEDY}")))
}

/// So that a cluster's agents do not all act at once.
fn jittered(pause: Duration) -> Duration {
    pause.mul_f64(0.5 + fastrand::f64())
}

pub struct Tether {
    dir: PathBuf,
    endpoint: Arc<Endpoint>,
    seeds: Vec<Address>,
    roster: Mutex<Roster>,
    pub(crate) follows_slurm: watch::Sender<bool>,
    /// Those that agents run, as last heard.
    pub(crate) reactions: watch::Sender<Reactions>,
    spool: Arc<Spool>,
    control: Control,
    /// Or why there is none.
    connection: watch::Sender<Result<Connection, String>>,
}

impl Tether {
    pub fn open(
        config: &Config,
        endpoint: Endpoint,
        inventory: Inventory,
        jobs: Arc<dyn Jobs>,
    ) -> disk::Result<Self> {
        let roster = load_roster(config)?;
        Ok(Self {
            dir: config.dir.clone(),
            endpoint: endpoint.into(),
            seeds: config.seeds.clone(),
            follows_slurm: watch::Sender::new(roster.follows_slurm),
            roster: Mutex::new(roster),
            reactions: watch::Sender::new(state_file::load_or_default(
                &config.dir.join(REACTIONS),
                "no reaction runs here until a collector sends them again",
            )),
            spool: Spool::open(config.dir.join("spool"), config.spool_bytes)?.into(),
            control: Control::new(inventory, jobs),
            connection: watch::Sender::new(Err("it is still connecting".into())),
        })
    }

    pub fn spool(&self) -> &Arc<Spool> {
        &self.spool
    }

    pub(crate) async fn close(&self) {
        self.spool.close();
        self.endpoint.close().await;
    }

    /// The collectors in our node's order.
    fn ranked(&self) -> Vec<(Name, Address)> {
        let Roster { collectors, .. } = &*self.roster.lock();
        let ranked = settings::rank(&self.endpoint.identity().machine, collectors.keys());
        ranked.into_iter().map(|name| (name.clone(), collectors[name].clone())).collect()
    }

    async fn choose(
        &self,
        collectors: Vec<(Name, Address)>,
        with_seeds: bool,
    ) -> Result<Line, String> {
        let mut candidates: Vec<Address> =
            collectors.into_iter().map(|(_, address)| address).collect();
        let known = self.roster.lock().clone();
        let is_new =
            |seed: &&Address| with_seeds && !known.collectors.values().any(|known| known == *seed);
        candidates.extend(self.seeds.iter().filter(is_new).cloned());
        choice::choose(&self.endpoint, candidates, known.epoch).await
    }

    pub async fn run(&self) -> Infallible {
        let (mut pause, mut lost, mut better) = (FIRST_PAUSE, None, None);
        loop {
            let mut ranked = self.ranked();
            ranked.sort_by_key(|(name, _)| lost.as_ref() == Some(name));
            let line = match better.take() {
                Some(line) => Ok(line),
                None => self.choose(ranked, true).await,
            };
            let why = match line {
                Err(_) if self.endpoint.credentials().expires_at() < Timestamp::now() => {
                    "its certificate has expired; join again with `anthill invite --replace`".into()
                }
                Err(why) => why,
                Ok(line) => {
                    let (since, connection) = (Instant::now(), line.connection.clone());
                    lost = Some(line.collector.clone());
                    let ended =
                        self.stay(line).await.map_err(|error| error.explained_by(&connection));
                    connection.close(0_u32.into(), b"moving on");
                    if since.elapsed() > LONGEST_PAUSE {
                        pause = FIRST_PAUSE;
                    }
                    match ended {
                        Ok(line) => {
                            better = Some(line);
                            continue;
                        }
                        Err(error) => error.to_string(),
                    }
                }
            };
            if self.connection.send_replace(Err(why.clone())).err().as_ref() != Some(&why) {
                tracing::warn!(why, "no link to a collector");
            }
            sleep(jittered(pause)).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    /// Uses the line until it fails, or a better one is found.
    async fn stay(&self, line: Line) -> Result<Line, LinkError> {
        let Line { collector, connection, standing, updates } = line;
        tracing::info!(%collector, "connected");
        self.learn(&standing).await;
        let standing = watch::Sender::new(standing);
        self.connection.send_modify(|current| *current = Ok(connection.clone()));
        let (line, spool) = (connection.clone(), self.spool.clone());
        let (latest, current) = (standing.subscribe(), collector.clone());
        // With nowhere else to go, or where nothing is stored, late receipts are no reason to leave.
        let expects_receipts = move || {
            let standing = latest.borrow();
            standing.stores_samples
                && standing.roster.collectors.keys().any(|name| *name != current)
        };
        // A task of its own, so that each frame and receipt does not poll all of the agent.
        let mut uplink = JoinSet::new();
        uplink.spawn(async move { uplink::run(&line, &spool, expects_receipts).await });
        let Err(error) = tokio::select! {
            better = self.find_better(&collector, standing.subscribe()) => return Ok(better),
            Some(ended) = uplink.join_next() => ended.map_err(std::io::Error::from)?,
            failure = self.control.run(&connection) => failure,
            failure = self.follow(updates, &standing) => failure,
            never = self.renew(&connection, standing.subscribe()) => match never {},
        };
        Err(error)
    }

    async fn follow(
        &self,
        mut updates: RecvStream,
        standing: &watch::Sender<Standing>,
    ) -> Result<Infallible, LinkError> {
        loop {
            let newer: Standing = link::receive(&mut updates, MAX_MESSAGE_BYTES).await?;
            self.learn(&newer).await;
            standing.send_replace(newer);
        }
    }

    async fn learn(&self, Standing { roster, reactions, .. }: &Standing) {
        if self
            .reactions
            .send_if_modified(|known| std::mem::replace(known, reactions.clone()) != *reactions)
        {
            let (path, reactions) = (self.dir.join(REACTIONS), reactions.clone());
            if let Err(error) = off_thread(move || disk::save(&path, &reactions)).await {
                tracing::warn!(%error, "cannot save the reactions");
            }
        }
        self.follows_slurm.send_replace(roster.follows_slurm);
        if std::mem::replace(&mut *self.roster.lock(), roster.clone()) != *roster {
            let (path, roster) = (self.dir.join(ROSTER), roster.clone());
            if let Err(error) = off_thread(move || disk::save(&path, &roster)).await {
                tracing::warn!(%error, "cannot save the list of collectors");
            }
        }
    }

    async fn find_better(&self, current: &Name, mut standing: watch::Receiver<Standing>) -> Line {
        loop {
            let ours = fitness(&standing.borrow_and_update());
            let mut rivals = self.ranked();
            let place = rivals.iter().position(|(name, _)| name == current);
            match place {
                Some(place) if ours == FIT => rivals.truncate(place),
                _ => rivals.retain(|(name, _)| name != current),
            }
            let pause = match (ours, place) {
                (FIT, Some(0)) => Duration::MAX,
                (FIT, Some(_)) => jittered(RETURN_EVERY),
                _ => jittered(UNWELL_FOR),
            };
            if timeout(pause, standing.changed()).await.is_err()
                && let Ok(line) = self.choose(rivals, ours != FIT).await
                && line.collector != *current
            {
                let (theirs, now) = (fitness(&line.standing), fitness(&standing.borrow()));
                // One that has only just got well is not left for a rival that ranks below it.
                if theirs > now || (theirs == FIT && (ours == FIT || place.is_none())) {
                    return line;
                }
            }
        }
    }

    async fn renew(
        &self,
        connection: &Connection,
        mut standing: watch::Receiver<Standing>,
    ) -> Infallible {
        loop {
            let lifetime = standing.borrow_and_update().certificate_lifetime_seconds;
            let credentials = self.endpoint.credentials();
            if credentials.is_due_for_renewal(lifetime) {
                let renew = async {
                    let opening = Opening::Renew { public_key: credentials.public_key()? };
                    let answer: Result<Bytes, Refusal> =
                        link::exchange(connection, &opening, MAX_MESSAGE_BYTES).await?;
                    self.endpoint.renew(answer.map_err(std::io::Error::other)?, &self.dir).await
                };
                match renew.await {
                    Ok(()) => tracing::info!("renewed this node's certificate"),
                    Err(error) => tracing::warn!(%error, "cannot renew this node's certificate"),
                }
            }
            let _ =
                timeout(Duration::from_secs((lifetime / 30).clamp(1, 3600)), standing.changed())
                    .await;
        }
    }

    pub(crate) fn is_connected(&self) -> bool {
        self.connection.borrow().is_ok()
    }

    /// Tries once, on the link that there is now.
    pub(crate) async fn tell<T: DeserializeOwned>(&self, opening: Opening) -> Result<T, Refusal> {
        let connection = self.connection.borrow().clone().map_err(Refusal::NotNow)?;
        let answer = link::exchange(&connection, &opening, MAX_MESSAGE_BYTES).await;
        answer.unwrap_or_else(|error| Err(Refusal::Unavailable(error.to_string())))
    }

    /// Puts a request to the cluster. Every request is safe to repeat, so a broken link means
    /// trying the next one.
    pub async fn relay(&self, relayed: Relayed) -> Answer {
        let (opening, mut connections) =
            (Opening::Request(relayed.into()), self.connection.subscribe());
        let (mut deadline, mut may_have_arrived) = (None, false);
        let why = loop {
            let connection = connections.borrow_and_update().clone();
            if let Ok(connection) = &connection
                && connection.close_reason().is_none()
            {
                match link::exchange(connection, &opening, MAX_ANSWER_BYTES).await {
                    Ok(Err(Refusal::NotNow(why))) => break why,
                    Ok(answer) => return answer,
                    Err(error @ (LinkError::TooLarge { .. } | LinkError::Unreadable(_))) => {
                        return Err(Refusal::Invalid(error.to_string()));
                    }
                    Err(_) => may_have_arrived = true,
                }
            }
            // Patience starts when a link has failed, which itself can take seconds to notice.
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + PATIENCE);
            if Instant::now() > deadline
                || timeout_at(deadline, connections.changed()).await.is_err()
            {
                let why = connections.borrow().clone().err().unwrap_or("it is reconnecting".into());
                break format!(
                    "the cluster is unreachable, because this node's agent has no collector: {why}"
                );
            }
        };
        Err(if may_have_arrived { Refusal::Unavailable(why) } else { Refusal::NotNow(why) })
    }
}
