//! Joins the scheduler to monitoring, and authorises and routes requests. Internal to Anthill.
//!
//! [`Bridge`] is a running collector. Every request goes through [`Bridge::handle`], the only place
//! that authorises. Changes to the queue and the settings are committed through the consensus
//! crate.
//!
//! - `auth`: callers, tokens and access rules.
//! - `cluster`: enrolment, backups, and the data directory of a collector that is not running.
//! - `agents`: connections, orders to agents, queries to them, and the load on their nodes.
//! - `control`: the loops that plan job starts and write job records to history.
//! - `slurm`: mirrors Slurm's queue, and forwards actions to Slurm.
//! - `alerting`: runs reactions, and handles alerts and e-mail notifications.
//! - `api`: the router, and the handlers for jobs, reservations, queries and administration.
//! - `mesos`: the Mesos scheduler API, through which frameworks receive offers.

mod agents;
mod alerting;
mod api;
mod auth;
pub mod cluster;
mod control;
mod mesos;
mod slurm;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use anthill_collector::{History, HistoryError, Store};
use anthill_consensus::raft::Consensus;
use anthill_consensus::state::StaticMembership;
use anthill_consensus::state::committed::CommittedState;
use anthill_plugins::{LocalPlugins, reactions};
use anthill_protocol::config::settings::{CollectorEntry, Settings};
use anthill_protocol::encoding::disk::FileError;
use anthill_protocol::rpc::message::{CollectorHealth, MAX_MESSAGE_BYTES};
use anthill_protocol::{Name, https_url};
use anthill_transport::answer_budget::AnswerBudget;
use anthill_transport::error::LinkError;
use anthill_transport::link::Endpoint;
use anthill_transport::memory_budget::MemoryBudget;
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::authority::Authority;
use parking_lot::Mutex;
use quinn::Connection;
use tokio::sync::watch;

use alerting::alerts;
use alerting::reaction_runner::ReactionRunner;
use api::estimates;
use auth::tokens::TokenSigner;
use cluster::data_dir;

pub use anthill_plugins::reactions::is_reaction;
pub use auth::caller::Caller;
pub use auth::tokens::TokenPurpose;
pub use cluster::backup::Backup;
pub use mesos::{MESOS_VERSION, MesosCall, MesosReply};
pub use slurm::SlurmConfig;

pub struct BridgeConfig {
    /// The collector's directory.
    pub dir: PathBuf,
    /// The uid that runs the collector and can therefore read its keys. On this machine, that user
    /// counts as root.
    pub owner_uid: u32,
    pub disk_budget_bytes: Option<u64>,
    /// The public URL of the web interface, if it differs from the one given at enrolment.
    pub url: Option<String>,
    /// The TCP port of the web interface.
    pub pages_port: u16,
    /// The directories that define this machine's own commands, mail server and receivers.
    pub plugins: Vec<PathBuf>,
    pub slurm: SlurmConfig,
    /// The fixed set of machines, for a local cluster.
    pub static_membership: Option<StaticMembership>,
}

#[derive(Debug, thiserror::Error)]
pub enum BridgeError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(transparent)]
    History(#[from] HistoryError),
    #[error(transparent)]
    Link(#[from] LinkError),
    #[error("{cause}; {remedy}")]
    Damaged { cause: String, remedy: data_dir::Remedy },
    #[error(transparent)]
    Consensus(#[from] anthill_consensus::raft::ConsensusError),
    #[error("{0} has been removed from the cluster, and needs a new invitation to come back")]
    Removed(Name),
    #[error("{0}")]
    Backup(String),
}

/// A running collector: its history, its replica of the consensus state, and its connections.
pub struct Bridge {
    config: BridgeConfig,
    /// The URL of this collector's web interface, without a trailing slash.
    url: String,
    endpoint: Arc<Endpoint>,
    authority: Authority,
    history: History,
    consensus: Consensus,
    tokens: TokenSigner,
    local: Arc<LocalPlugins>,
    started: tokio::time::Instant,
    health: watch::Sender<CollectorHealth>,
    estimates: estimates::Estimates,
    /// The agents that are connected to this collector.
    agents: Mutex<BTreeMap<Name, Connection>>,
    registration_slots: MemoryBudget,
    /// Limits the memory used by the answers that agents relay to their users.
    answer_budget: AnswerBudget,
    frameworks: mesos::Subscribers,
    compiled_reactions: alerts::CompiledReactions,
}

impl Bridge {
    /// Opens the collector's history and Raft log. Nothing is served until [`Self::run`] is called.
    pub async fn start(config: BridgeConfig, endpoint: Endpoint) -> Result<Arc<Self>, BridgeError> {
        let endpoint = Arc::new(endpoint);
        let authority = data_dir::authority(&config.dir)?;
        let own_name = endpoint.identity().machine.clone();
        let data = data_dir::data_path(&config.dir);
        let store = Store::open(&data)?;
        let committed =
            CommittedState::new(data_dir::settings(&config.dir)?, config.static_membership.clone());
        let settings = committed.settings().borrow().clone();
        let url = settings
            .collectors
            .get(&own_name)
            .ok_or(BridgeError::Removed(own_name.clone()))?
            .url
            .clone();
        let url = https_url(config.url.as_ref().unwrap_or(&url), config.pages_port);
        data_dir::prepare_if_alone(&config.dir, &own_name, &settings, &store)?;

        let mesh = Mesh::new(endpoint.clone(), committed.settings());
        let disk_budget_bytes = config.disk_budget_bytes;
        let is_one_machine = config.static_membership.is_some();
        let history = History::new(
            store,
            mesh.clone(),
            anthill_collector::Config { disk_budget_bytes, is_one_machine },
        );
        let consensus = Consensus::open(&data, committed, mesh)
            .await
            .map_err(|error| data_dir::Remedy::for_queue(&settings).into_error(error))?;
        let health = CollectorHealth {
            roster: settings.roster(),
            certificate_lifetime_seconds: settings.policy.certificate_lifetime_seconds,
            stores_samples: true,
            has_quorum: false,
            reactions: settings.reactions.only(true),
        };
        let tokens = TokenSigner::new(&authority);
        let health = watch::Sender::new(health);
        let estimates = Default::default();
        Ok(Arc::new(Self {
            local: LocalPlugins::new(config.plugins.clone()).into(),
            started: tokio::time::Instant::now(),
            config,
            url,
            endpoint,
            authority,
            history,
            consensus,
            tokens,
            health,
            estimates,
            agents: Mutex::default(),
            registration_slots: MemoryBudget::new(MAX_MESSAGE_BYTES),
            answer_budget: AnswerBudget::default(),
            frameworks: mesos::Subscribers::default(),
            compiled_reactions: alerts::CompiledReactions::default(),
        }))
    }

    /// Runs everything that a collector does except the web interface. Returns when its storage
    /// fails or it is removed from the cluster.
    pub async fn run(self: &Arc<Self>) -> BridgeError {
        tokio::select! {
            failure = self.history.run(self.local.clone()) => failure.into(),
            failure = self.consensus.run() => failure.into(),
            failure = self.persist_settings() => failure,
            failure = self.await_removal() => failure,
            never = self.accept_connections() => match never {},
            never = self.update_health() => match never {},
            never = self.renew_own_certificate() => match never {},
            never = self.place_jobs() => match never {},
            never = self.serve_frameworks() => match never {},
            never = self.sync_with_slurm() => match never {},
            never = self.publish_records() => match never {},
            never = self.watch_for_lost_jobs() => match never {},
            never = self.prepare_profiles() => match never {},
            never = self.archive_jobs() => match never {},
            never = reactions::run_reactions(ReactionRunner::new(self.clone())) => match never {},
        }
    }

    pub async fn close(&self) -> Result<(), BridgeError> {
        anthill_plugins::stop_programs();
        self.endpoint.close().await;
        self.consensus.close().await;
        self.publish().await?;
        Ok(self.history.store.close()?)
    }

    pub fn cluster(&self) -> &Name {
        &self.endpoint.identity().cluster
    }

    pub fn url(&self) -> &str {
        &self.url
    }

    /// Returns the URL of any collector's web interface. The port is that of the collector's
    /// address, unless the site has moved it, in which case it is assumed to be the same as ours.
    fn url_of(&self, collector: &CollectorEntry) -> String {
        https_url(&https_url(&collector.url, collector.address.port), self.config.pages_port)
    }

    fn own_name(&self) -> &Name {
        &self.endpoint.identity().machine
    }

    fn mesh(&self) -> &Arc<Mesh> {
        &self.history.mesh
    }

    fn settings(&self) -> Arc<Settings> {
        self.mesh().settings()
    }
}

/// Whether `dir` has enough disk space for a collector to start. sled cannot be opened on a full
/// disk.
pub fn has_disk_space(dir: &std::path::Path) -> bool {
    anthill_protocol::encoding::disk::has_free_space(dir, 2 << 20)
}
