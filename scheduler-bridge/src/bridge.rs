//! Builds a collector's services, gives each the handles that it uses, and runs them.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{History, Store};
use anthill_consensus::raft::Consensus;
use anthill_consensus::state::StaticMembership;
use anthill_consensus::state::committed::CommittedState;
use anthill_plugins::{LocalPlugins, reactions};
use anthill_protocol::api::search::Viewer;
use anthill_protocol::rpc::message::{CollectorHealth, MAX_MESSAGE_BYTES, RelayedRequest};
use anthill_protocol::rpc::request::{Answer, ApiError, Request};
use anthill_protocol::{JobId, Name, User, https_url};
use anthill_transport::link::Endpoint;
use anthill_transport::memory_budget::MemoryBudget;
use anthill_transport::mesh::Mesh;
use anthill_transport::tls::authority::Authority;
use tokio::io::AsyncWrite;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{Instant, timeout};

use crate::agents::agent_queries::AgentQueries;
use crate::agents::dispatch::AgentSessions;
use crate::agents::health::HealthReporter;
use crate::agents::liveness::Liveness;
use crate::alerting::alerts::Alerting;
use crate::alerting::reaction_runner::{ReactionRunner, RunnerState};
use crate::alerting::weekly_digest::WeeklyDigests;
use crate::api::Api;
use crate::api::credentials::BrowserSession;
use crate::auth::Authenticator;
use crate::auth::caller::Caller;
use crate::auth::keyring::Keyring;
use crate::auth::tokens::{COOKIE_SECONDS, TokenPurpose, TokenSigner};
use crate::cluster::backup::BackupWriter;
use crate::cluster::data_dir;
use crate::cluster::enrolment::Enrolment;
use crate::cluster::key_recorder::KeyRecorder;
use crate::cluster::membership::MembershipWatcher;
use crate::cluster::rotation::KeyRotator;
use crate::control::assessments::Assessor;
use crate::control::availability::AvailabilityRecorder;
use crate::control::live_usage::LiveUsageSource;
use crate::control::placement::Planner;
use crate::control::publish::Publisher;
use crate::control::settlements::Settler;
use crate::control::summaries::Summariser;
use crate::error::{BridgeError, Remedy};
use crate::jobs::estimates::Estimates;
use crate::jobs::records::JobLookup;
use crate::jobs::views::JobViews;
use crate::jobs::visibility::JobRights;
use crate::mesos::{MesosCall, MesosReply, MesosService};
use crate::server::Server;
use crate::slurm::SlurmConfig;
use crate::slurm::sync::SlurmSync;
use crate::urls::Urls;

/// How long [`Bridge::close`] waits for the cancelled tasks to reach their next await.
const CANCEL_TIMEOUT: Duration = Duration::from_secs(2);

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

/// A running collector. Its methods pass each call on to the service that handles it.
pub struct Bridge {
    endpoint: Arc<Endpoint>,
    pub(crate) consensus: Arc<Consensus>,
    history: History,
    plugins: Arc<LocalPlugins>,
    urls: Arc<Urls>,
    auth: Arc<Authenticator>,
    pub(crate) api: Arc<Api>,
    pub(crate) mesos: Arc<MesosService>,
    backups: Arc<BackupWriter>,
    server: Arc<Server>,
    health: Arc<HealthReporter>,
    enrolment: Arc<Enrolment>,
    key_recorder: Arc<KeyRecorder>,
    rotator: Arc<KeyRotator>,
    membership: Arc<MembershipWatcher>,
    planner: Arc<Planner>,
    pub(crate) publisher: Arc<Publisher>,
    settler: Arc<Settler>,
    availability: Arc<AvailabilityRecorder>,
    summariser: Arc<Summariser>,
    assessor: Arc<Assessor>,
    digests: Arc<WeeklyDigests>,
    pub(crate) slurm_sync: Arc<SlurmSync>,
    reaction_runner: Arc<ReactionRunner>,
    /// Each background task holds a receiver, so this closes once they have all ended.
    running_tasks: watch::Sender<()>,
}

/// The background tasks. Dropping this cancels them.
struct Tasks<'a> {
    set: JoinSet<BridgeError>,
    running: &'a watch::Sender<()>,
}

impl Tasks<'_> {
    /// Runs one of a service's loops, which ends the collector if it returns.
    fn spawn<S: Send + Sync + 'static, Loop>(
        &mut self,
        service: &Arc<S>,
        run: impl FnOnce(Arc<S>) -> Loop,
    ) where
        Loop: Future<Output: Into<BridgeError>> + Send + 'static,
    {
        let running = self.running.subscribe();
        let task = run(service.clone());
        self.set.spawn(async move {
            let _running = running;
            task.await.into()
        });
    }

    /// Waits for the first task to fail, and resumes its panic if it had one.
    async fn first_failure(&mut self) -> BridgeError {
        match self.set.join_next().await {
            Some(Ok(failure)) => failure,
            Some(Err(error)) if error.is_panic() => std::panic::resume_unwind(error.into_panic()),
            // The runtime is shutting down and will drop the caller too.
            _ => std::future::pending().await,
        }
    }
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
        let entry =
            settings.collectors.get(&own_name).ok_or(BridgeError::Removed(own_name.clone()))?;
        let base = https_url(config.url.as_ref().unwrap_or(&entry.url), config.pages_port);
        let urls = Arc::new(Urls { base, pages_port: config.pages_port });
        data_dir::prepare_if_alone(&config.dir, &own_name, &settings, &store)?;

        let mesh = Mesh::new(endpoint.clone(), committed.settings());
        let keyring = Arc::new(Keyring::new(authority, committed.settings()));
        let is_local_cluster = config.static_membership.is_some();
        let history_config = anthill_collector::Config {
            disk_budget_bytes: config.disk_budget_bytes,
            is_one_machine: is_local_cluster,
        };
        let history = History::new(store, mesh.clone(), history_config);
        let consensus = Consensus::open(&data, committed, mesh.clone())
            .await
            .map_err(|error| Remedy::for_queue(&settings).into_error(error))?;
        let consensus = Arc::new(consensus);
        let plugins = Arc::new(LocalPlugins::new(config.plugins));
        let started = Instant::now();
        let initial_health = CollectorHealth {
            roster: settings.roster(),
            certificate_lifetime_seconds: settings.policy.certificate_lifetime_seconds,
            stores_samples: true,
            has_quorum: false,
            reactions: settings.reactions.only(true),
            authority: None,
        };

        let auth = Arc::new(Authenticator {
            mesh: mesh.clone(),
            owner_uid: config.owner_uid,
            is_local_cluster,
            tokens: TokenSigner::new(keyring.clone()),
            pending_sign_outs: Default::default(),
        });
        let liveness = Arc::new(Liveness {
            mesh: mesh.clone(),
            has_choice: config.static_membership.as_ref().is_none_or(|local| local.nodes.len() > 1),
        });
        let agent_queries = Arc::new(AgentQueries {
            mesh: mesh.clone(),
            liveness: liveness.clone(),
            agents: Default::default(),
            recent_totals: Default::default(),
        });
        let sessions = Arc::new(AgentSessions {
            replicas: history.replicas.clone(),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            keyring: keyring.clone(),
            history: history.records.clone(),
            registration_slots: MemoryBudget::new(MAX_MESSAGE_BYTES),
        });
        let health = Arc::new(HealthReporter {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            store: history.store.clone(),
            keyring: keyring.clone(),
            latest: watch::Sender::new(initial_health),
        });
        let lookup =
            Arc::new(JobLookup { consensus: consensus.clone(), history: history.records.clone() });
        let estimates = Arc::new(Estimates {
            consensus: consensus.clone(),
            liveness: liveness.clone(),
            caches: Default::default(),
        });
        let views = Arc::new(JobViews {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            urls: urls.clone(),
            auth: auth.clone(),
            liveness: liveness.clone(),
            agent_queries: agent_queries.clone(),
            lookup: lookup.clone(),
            estimates: estimates.clone(),
        });
        let planner = Arc::new(Planner {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            liveness: liveness.clone(),
        });
        let publisher =
            Arc::new(Publisher { consensus: consensus.clone(), history: history.records.clone() });
        let settler = Arc::new(Settler {
            consensus: consensus.clone(),
            replicas: history.replicas.clone(),
            usage: history.usage.clone(),
        });
        let availability = Arc::new(AvailabilityRecorder {
            consensus: consensus.clone(),
            liveness: liveness.clone(),
            history: history.records.clone(),
        });
        let summariser = Arc::new(Summariser {
            consensus: consensus.clone(),
            profiles: history.profiles.clone(),
        });
        let assessor = Arc::new(Assessor {
            history: history.records.clone(),
            profiles: history.profiles.clone(),
            views: views.clone(),
        });
        let live_usage = Arc::new(LiveUsageSource {
            consensus: consensus.clone(),
            publisher: publisher.clone(),
            agent_queries: agent_queries.clone(),
        });
        let digests = Arc::new(WeeklyDigests {
            mesh: mesh.clone(),
            repairer: history.repairer.clone(),
            consensus: consensus.clone(),
            history: history.records.clone(),
            usage_reporter: history.usage.clone(),
            live_usage: live_usage.clone(),
            views: views.clone(),
            plugins: plugins.clone(),
            urls: urls.clone(),
            cached_live_usage: Default::default(),
        });
        let slurm_sync = Arc::new(SlurmSync {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            history: history.records.clone(),
            lookup: lookup.clone(),
            slurm: config.slurm,
        });
        let alerting = Arc::new(Alerting {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            history: history.records.clone(),
            query_engine: history.queries.clone(),
            profiles: history.profiles.clone(),
            plugins: plugins.clone(),
            auth: auth.clone(),
            lookup: lookup.clone(),
            views: views.clone(),
            compiled_reactions: Default::default(),
        });
        let reaction_runner = Arc::new(ReactionRunner {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            history: history.records.clone(),
            query_engine: history.queries.clone(),
            plugins: plugins.clone(),
            urls: urls.clone(),
            liveness: liveness.clone(),
            alerting: alerting.clone(),
            digests: digests.clone(),
            started,
            state: Arc::new(RunnerState::new().into()),
            layouts: Default::default(),
        });
        let key_recorder = Arc::new(KeyRecorder {
            endpoint: endpoint.clone(),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            pending: Default::default(),
        });
        let rotator = Arc::new(KeyRotator {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            keyring: keyring.clone(),
            dir: config.dir.clone().into(),
        });
        let enrolment = Arc::new(Enrolment {
            key_recorder: key_recorder.clone(),
            endpoint: endpoint.clone(),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            keyring: keyring.clone(),
            dir: config.dir.clone(),
        });
        let membership = Arc::new(MembershipWatcher {
            endpoint: endpoint.clone(),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            dir: config.dir.clone(),
        });
        let backups = Arc::new(BackupWriter {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            keyring: keyring.clone(),
            history: history.records.clone(),
            replicas: history.replicas.clone(),
            query_engine: history.queries.clone(),
            publisher: publisher.clone(),
        });
        let mesos = Arc::new(MesosService {
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            urls: urls.clone(),
            auth: auth.clone(),
            liveness: liveness.clone(),
            frameworks: Default::default(),
        });
        let api = Arc::new(Api {
            endpoint: endpoint.clone(),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            keyring: keyring.clone(),
            history: history.records.clone(),
            query_engine: history.queries.clone(),
            promql_engine: history.promql.clone(),
            profiles: history.profiles.clone(),
            usage_reporter: history.usage.clone(),
            remote_writer: history.remote_writer.clone(),
            urls: urls.clone(),
            auth: auth.clone(),
            liveness: liveness.clone(),
            agent_queries: agent_queries.clone(),
            lookup: lookup.clone(),
            estimates: estimates.clone(),
            views: views.clone(),
            publisher: publisher.clone(),
            alerting: alerting.clone(),
            live_usage,
            digests: digests.clone(),
            rotator: rotator.clone(),
            credential_checks: Default::default(),
            is_local_cluster,
            started,
        });
        let server = Arc::new(Server {
            endpoint: endpoint.clone(),
            mesh: mesh.clone(),
            consensus: consensus.clone(),
            replicas: history.replicas.clone(),
            ingestor: history.ingestor.clone(),
            agent_queries: agent_queries.clone(),
            sessions: sessions.clone(),
            health: health.clone(),
            alerting: alerting.clone(),
            enrolment: enrolment.clone(),
            key_recorder: key_recorder.clone(),
            rotator: rotator.clone(),
            api: api.clone(),
            answer_budget: Default::default(),
        });
        Ok(Arc::new(Self {
            endpoint,
            consensus,
            history,
            plugins,
            urls,
            auth,
            api,
            mesos,
            backups,
            server,
            health,
            enrolment,
            key_recorder,
            rotator,
            membership,
            planner,
            publisher,
            settler,
            availability,
            summariser,
            assessor,
            digests,
            slurm_sync,
            reaction_runner,
            running_tasks: watch::Sender::default(),
        }))
    }

    /// Runs everything that a collector does except the web interface. Returns when its storage
    /// fails or it is removed from the cluster. Dropping the future cancels every loop.
    pub async fn run(&self) -> BridgeError {
        let mut tasks = Tasks { set: JoinSet::new(), running: &self.running_tasks };
        tasks.spawn(&self.membership, |it| async move { it.persist_settings().await });
        tasks.spawn(&self.membership, |it| async move { it.await_removal().await });
        tasks.spawn(&self.server, |it| async move { it.accept_connections().await });
        tasks.spawn(&self.health, |it| async move { it.update_health().await });
        tasks.spawn(&self.enrolment, |it| async move { it.renew_own_certificate().await });
        if !self.api.is_local_cluster {
            tasks.spawn(&self.key_recorder, |it| async move { it.record_keys().await });
            tasks.spawn(&self.rotator, |it| async move { it.follow_rotations().await });
        }
        tasks.spawn(&self.planner, |it| async move { it.place_jobs().await });
        tasks.spawn(&self.mesos, |it| async move { it.serve_frameworks().await });
        tasks.spawn(&self.slurm_sync, |it| async move { it.sync_with_slurm().await });
        tasks.spawn(&self.publisher, |it| async move { it.publish_records().await });
        tasks.spawn(&self.publisher, |it| async move { it.watch_for_lost_jobs().await });
        tasks.spawn(&self.publisher, |it| async move { it.archive_jobs().await });
        tasks.spawn(&self.settler, |it| async move { it.settle_lost_attempts().await });
        tasks.spawn(&self.availability, |it| async move { it.record_availability().await });
        tasks.spawn(&self.summariser, |it| async move { it.prepare_profiles().await });
        tasks.spawn(&self.assessor, |it| async move { it.assess_finished_jobs().await });
        tasks.spawn(&self.api.live_usage, |it| async move { it.renew_totals().await });
        tasks.spawn(&self.digests, |it| async move { it.send_digests().await });
        tasks.spawn(&self.api, |it| async move { it.retry_sign_outs().await });
        tasks.spawn(&self.reaction_runner, reactions::run_reactions);
        // Consensus stays in the caller's task, which in the daemon has a thread to itself. The
        // leader's lease is therefore renewed without queueing behind every connection's task.
        // History spawns its own tasks.
        tokio::select! {
            failure = self.consensus.run() => failure.into(),
            failure = self.history.run(self.plugins.clone()) => failure.into(),
            failure = tasks.first_failure() => failure,
        }
    }

    /// Closes the connections, the Raft log and history. Drop the future of [`Self::run`] first.
    pub async fn close(&self) -> Result<(), BridgeError> {
        // A cancelled task may still be running on another thread, and could start a program.
        let _ = timeout(CANCEL_TIMEOUT, self.running_tasks.closed()).await;
        anthill_plugins::stop_programs();
        self.endpoint.close().await;
        self.consensus.close().await;
        self.publisher.publish().await?;
        Ok(self.history.store.close()?)
    }

    pub fn cluster(&self) -> &Name {
        &self.endpoint.identity().cluster
    }

    /// Returns the URL of this collector's web interface, without a trailing slash.
    pub fn url(&self) -> &str {
        &self.urls.base
    }

    /// Returns the caller that a cookie or API token identifies, if it is valid.
    pub fn authenticate(&self, purpose: TokenPurpose, token: &str) -> Option<Caller> {
        self.auth.authenticate(purpose, token)
    }

    /// Exchanges a sign-in code for a session, which its user's list shows with `description`.
    pub async fn redeem_sign_in_code(
        &self,
        code: &str,
        description: String,
    ) -> Option<BrowserSession> {
        let caller = self.auth.authenticate(TokenPurpose::Code, code)?;
        Some(self.api.begin_session(&caller, COOKIE_SECONDS, description).await)
    }

    /// Begins a session for a user whom the site's OpenID provider has authenticated.
    pub async fn sign_in(&self, user: User, seconds: u64, description: String) -> BrowserSession {
        self.api.begin_session(&Caller::reader(user), seconds, description).await
    }

    /// Returns a secret that every collector shares, so that one can finish a sign-in that another
    /// began.
    pub fn sign_in_secret(&self) -> Vec<u8> {
        self.api.keyring.held().derive_secret("openid")
    }

    /// Subscribes to the cluster's certificate authority, which a rotation replaces.
    pub fn authority(&self) -> watch::Receiver<Arc<Authority>> {
        self.api.keyring.subscribe()
    }

    /// Issues a key that lets a page make changes. Do not call this for a caller who has only a
    /// cookie.
    pub fn page_key(&self, caller: &Caller) -> String {
        self.auth.issue_token(TokenPurpose::PageKey, caller, COOKIE_SECONDS)
    }

    /// Returns `caller` with the rights that `key` gives, if it is a valid page key of theirs.
    pub fn with_page_key(&self, caller: &Caller, key: &str) -> Option<Caller> {
        self.auth.with_page_key(caller, key)
    }

    pub fn is_admin(&self, caller: &Caller) -> bool {
        self.auth.is_admin(caller)
    }

    /// Returns whose jobs the caller may see in detail, or `None` if that is everyone's.
    pub fn viewer(&self, caller: &Caller) -> Option<Viewer> {
        self.api.views.viewer(caller)
    }

    /// Returns what the caller may do to a job, if anything, so that a page offers only that.
    pub async fn job_rights(&self, caller: &Caller, id: JobId) -> Option<JobRights> {
        self.api.views.rights(caller, id).await
    }

    /// Returns the error that any change would get, if the cluster has no quorum.
    pub fn quorum_error(&self) -> Option<ApiError> {
        self.consensus.quorum_error()
    }

    /// Authorises a request and answers it.
    pub async fn handle(&self, caller: &Caller, request: Request) -> Answer {
        self.api.handle(caller, request).await
    }

    /// Handles a request from a user on this collector's own machine.
    pub async fn handle_local(&self, relayed: RelayedRequest) -> Answer {
        self.api.handle_relayed(self.endpoint.identity(), relayed).await
    }

    /// Answers a Mesos framework's call. `stream` is its `Mesos-Stream-Id` header.
    pub async fn handle_mesos(
        &self,
        call: MesosCall,
        token: Option<&str>,
        stream: Option<&str>,
    ) -> Result<MesosReply, ApiError> {
        self.mesos.handle_mesos(call, token, stream).await
    }

    /// Writes a backup for `user`, who must be able to read this collector's keys anyway.
    pub async fn back_up(&self, user: User, out: &mut (impl AsyncWrite + Unpin)) -> io::Result<()> {
        self.backups.back_up(user, out).await
    }
}
