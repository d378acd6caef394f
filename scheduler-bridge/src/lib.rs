//! Joins the scheduler to monitoring. Internal to Anthill.
//!
//! Every request goes through [`Bridge::handle`], the only place that authorises. Decisions are
//! committed through `raft` to the `state`: the queue, and the settings with their `amendment`s.
//! From that, `placement` starts jobs on live nodes, `dispatch` tells the agents, and `publish`
//! writes job records to history. `connections` serves agents, peers and guests, and `reading`
//! joins history to the queue and to `inquiries` of the agents. The `warden` runs the reactions,
//! whose `alerts` also carry the `letters` at jobs' ends. Beside `slurm`, its jobs fill the queue's books.
//! `reservations` are booked through the same door, and frameworks get their offers from `mesos`.
//!
//! [`folder`] creates, recovers and restores a collector that is not running.

mod admin;
mod alerts;
mod amendment;
mod backup;
mod caller;
mod connections;
mod dispatch;
mod door;
mod enrolment;
mod estimates;
pub mod folder;
mod import;
mod inquiries;
mod jobs;
mod letters;
mod listing;
mod liveness;
mod lost_jobs;
mod mesos;
mod metrics;
#[cfg(test)]
#[path = "../../tests/fuzz/mutation.rs"]
mod mutation;
mod placement;
mod publish;
mod raft;
mod reading;
mod reservations;
mod slurm;
mod standing;
mod state;
mod status;
mod tokens;
mod views;
mod warden;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anthill_collector::{History, HistoryError, Mesh, Store};
use anthill_plugins::{Local, reactions};
use anthill_protocol::answer_budget::AnswerBudget;
use anthill_protocol::disk::FileError;
use anthill_protocol::link::{Authority, Endpoint, LinkError};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Standing};
use anthill_protocol::room::Room;
use anthill_protocol::settings::{Collector, Settings};
use anthill_protocol::{Name, https_url};
use parking_lot::Mutex;
use quinn::Connection;
use tokio::sync::watch;

pub use anthill_plugins::reactions::is_reaction;
pub use backup::Backup;
pub use caller::Caller;
pub use mesos::{MESOS_VERSION, MesosCall, MesosReply};
pub use slurm::{ASKS_SLURM, Accounting, AccountingError, Passed, SlurmConfig, Strays};
pub use state::Declared;
pub use tokens::Purpose;

use crate::raft::{Committed, Decisions};
use crate::tokens::Tokens;
use crate::warden::Warden;

pub struct Config {
    /// The collector's folder.
    pub dir: PathBuf,
    /// Who runs the collector, and so can read its keys. On its machine, they count as root.
    pub owner_uid: u32,
    pub disk_budget_bytes: Option<u64>,
    /// Where people reach its pages, if not where it said when it was enrolled.
    pub url: Option<String>,
    /// The TCP port of its pages.
    pub pages_port: u16,
    /// The folders that hold the machine's own commands, mail server and receivers.
    pub plugins: Vec<PathBuf>,
    pub slurm: SlurmConfig,
    /// For a local cluster.
    pub declared: Option<Declared>,
}

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{0}")]
    Unopened(String),
    #[error("{cause}; {remedy}")]
    Damaged { cause: String, remedy: folder::Remedy },
    #[error("the queue's log failed: {0}")]
    Raft(String),
    #[error("{0} has been removed from the cluster, and needs a new invitation to come back")]
    Removed(Name),
    #[error("{0}")]
    Backup(String),
}

pub struct Bridge {
    config: Config,
    /// Where this collector's pages are, without a trailing slash.
    url: String,
    endpoint: Arc<Endpoint>,
    authority: Authority,
    history: Arc<History>,
    decisions: Decisions,
    tokens: Tokens,
    local: Arc<Local>,
    started: tokio::time::Instant,
    standing: watch::Sender<Standing>,
    estimates: estimates::Estimates,
    /// The agents that are connected to us.
    agents: Mutex<BTreeMap<Name, Connection>>,
    hellos: Room,
    /// For the answers that agents relay to their users.
    answers: AnswerBudget,
    frameworks: mesos::Subscribers,
    compiled_reactions: alerts::CompiledReactions,
}

impl Bridge {
    /// Opens the collector's history and its log. It serves nobody until it is [`Self::run`].
    pub async fn start(config: Config, endpoint: Endpoint) -> Result<Arc<Self>, BridgeError> {
        let (endpoint, authority) = (Arc::new(endpoint), folder::authority(&config.dir)?);
        let (us, data) = (endpoint.identity().machine.clone(), folder::data(&config.dir));
        let store = Store::open(&data)?;
        let committed = Committed::new(folder::settings(&config.dir)?, config.declared.clone());
        let settings = committed.settings().borrow().clone();
        let url = settings.collectors.get(&us).ok_or(BridgeError::Removed(us.clone()))?.url.clone();
        let url = https_url(config.url.as_ref().unwrap_or(&url), config.pages_port);
        folder::prepare_if_alone(&config.dir, &us, &settings, &store)?;

        let mesh = Mesh::new(endpoint.clone(), committed.settings());
        let (disk_budget_bytes, is_one_machine) =
            (config.disk_budget_bytes, config.declared.is_some());
        let history = History::new(
            store,
            mesh.clone(),
            anthill_collector::Config { disk_budget_bytes, is_one_machine },
        );
        let decisions = Decisions::open(&data, committed, mesh)
            .await
            .map_err(|error| folder::Remedy::for_queue(&settings).after(error))?;
        let standing = Standing {
            roster: settings.roster(),
            certificate_lifetime_seconds: settings.policy.certificate_lifetime_seconds,
            stores_samples: true,
            has_quorum: false,
            reactions: settings.reactions.only(true),
        };
        let (tokens, standing, estimates) =
            (Tokens::new(&authority), watch::Sender::new(standing), Default::default());
        Ok(Arc::new(Self {
            local: Local::new(config.plugins.clone()).into(),
            started: tokio::time::Instant::now(),
            config,
            url,
            endpoint,
            authority,
            history,
            decisions,
            tokens,
            standing,
            estimates,
            agents: Mutex::default(),
            hellos: Room::for_requests_of(MAX_MESSAGE_BYTES),
            answers: AnswerBudget::default(),
            frameworks: mesos::Subscribers::default(),
            compiled_reactions: alerts::CompiledReactions::default(),
        }))
    }

    /// Does all that a collector does but serve pages, until its files fail or it is removed.
    pub async fn run(self: &Arc<Self>) -> BridgeError {
        // Its own task, so that a large batch of samples holds up no decision.
        let history = self.history.clone();
        let mut history = tokio::task::JoinSet::from_iter([async move { history.run().await }]);
        tokio::select! {
            Some(failure) = history.join_next() => match failure {
                Ok(failure) => failure.into(),
                Err(panic) => std::panic::resume_unwind(panic.into_panic()),
            },
            failure = self.decisions.run() => failure,
            failure = self.follow_settings() => failure,
            failure = self.await_dismissal() => failure,
            never = self.accept_connections() => match never {},
            never = self.keep_standing() => match never {},
            never = self.renew_own_certificate() => match never {},
            never = self.place_jobs() => match never {},
            never = self.serve_frameworks() => match never {},
            never = self.follow_slurm() => match never {},
            never = self.publish_records() => match never {},
            never = self.watch_for_lost_jobs() => match never {},
            never = self.prepare_profiles() => match never {},
            never = self.archive_jobs() => match never {},
            never = reactions::react(Warden::new(self.clone())) => match never {},
            never = self.history.send_remote_writes(self.local.clone()) => match never {},
        }
    }

    pub async fn close(&self) -> Result<(), BridgeError> {
        anthill_plugins::stop_programs();
        self.endpoint.close().await;
        self.decisions.close().await;
        self.publish().await?;
        Ok(self.history.close()?)
    }

    pub fn cluster(&self) -> &Name {
        &self.endpoint.identity().cluster
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Where any collector's pages are. Their port is that of its address, unless the site has moved
    /// them, and then probably to the same port as ours.
    fn url_of(&self, collector: &Collector) -> String {
        https_url(&https_url(&collector.url, collector.address.port), self.config.pages_port)
    }

    fn us(&self) -> &Name {
        &self.endpoint.identity().machine
    }

    fn mesh(&self) -> &Arc<Mesh> {
        self.history.mesh()
    }

    fn settings(&self) -> Arc<Settings> {
        self.mesh().settings()
    }
}

/// Whether a collector could start in `dir`. sled cannot be opened on a full disk.
pub fn has_room(dir: &std::path::Path) -> bool {
    anthill_collector::has_room(dir, 2 << 20)
}
