//! The simulated hosts, each with its own runtime whose time advances only when it is stepped.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_agent::CollectorClient;
use anthill_consensus::state::StaticMembership;
use anthill_protocol::config::settings::{CollectorEntry, Roster, Settings};
use anthill_protocol::node::{Digest, Inventory};
use anthill_protocol::rpc::message::{ClientRequest, RelayedRequest};
use anthill_protocol::rpc::request::{Answer, ApiError, FromResponse, Request};
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::{Encoder, Sample};
use anthill_protocol::{Name, RandomId, Revision, Role, User};
use anthill_scheduler_bridge::Bridge;
use anthill_scheduler_bridge::cluster::data_dir;
use anthill_transport::blocking;
use anthill_transport::link::Endpoint;
use anthill_transport::tls::authority::Authority;
use anthill_transport::tls::credentials::Credentials;
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::clock;
use crate::fake_jobs::FakeSupervisors;
use crate::network::{self, Network, SimSocket};
use crate::updates::SentUpdate;

const TICK_MS: u64 = 10;
const EPOCH_MS: i64 = 1_800_000_000_000;
const YEAR_SECONDS: u64 = 365 * 24 * 3600;
const NODES: usize = 3;

/// The answer to a request that was sent in the background, once there is one.
pub(crate) type SharedAnswer = Arc<Mutex<Option<Answer>>>;

enum Daemon {
    Collector(Arc<Bridge>),
    Agent(Arc<CollectorClient>, Box<Encoder>, bool),
}

pub(crate) struct SimHost {
    pub(crate) name: Name,
    dir: PathBuf,
    running: Option<(Daemon, Runtime)>,
    /// How long the host has been frozen, if it is.
    pub(crate) frozen_ms: Option<u64>,
    pub(crate) skew_ms: i64,
    disk: RandomId,
    pub(crate) was_wiped: bool,
    pub(crate) supervisors: Arc<FakeSupervisors>,
    /// How many samples the host took in each second of its own clock: since it last lost its disk,
    /// and in total.
    pub(crate) samples: BTreeMap<i64, (u32, u32)>,
}

pub(crate) struct SimCluster {
    pub(crate) random: fastrand::Rng,
    pub(crate) network: Arc<Mutex<Network>>,
    /// The collectors, then the nodes.
    pub(crate) hosts: Vec<SimHost>,
    pub(crate) collectors: usize,
    pub(crate) now_ms: u64,
    /// Each submitted job's name, with the answer that its submitter got, once there is one.
    pub(crate) submissions: BTreeMap<String, SharedAnswer>,
    pub(crate) updates: Vec<SentUpdate>,
    /// The highest budget that has been requested for the tight account, in CPU-seconds.
    pub(crate) tight_budget_seconds: u64,
    pub(crate) has_skewed_a_collector: bool,

    membership: StaticMembership,
    _scratch: tempfile::TempDir,
}

pub(crate) fn as_root(request: Request) -> RelayedRequest {
    let user = User { name: "root".into(), uid: 0 };
    RelayedRequest { user, asked: ClientRequest { request, collector: None, token: None } }
}

impl SimCluster {
    pub(crate) fn new(seed: u64) -> Self {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        clock::seed_randomness(seed);
        clock::set_wall(EPOCH_MS);
        blocking::keep_on_this_thread();
        // Exit on any panic. tokio would otherwise only log a task's panic and continue.
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            report(panic);
            std::process::exit(1);
        }));
        let logs = Targets::new()
            .with_target("anthill", tracing::Level::INFO)
            .with_target("simulation", tracing::Level::INFO);
        tracing_subscriber::registry()
            .with(tracing_subscriber::fmt::layer().without_time().with_target(false))
            .with(logs)
            .init();

        let collectors = [3, 3, 5, 4][seed as usize % 4];
        let names =
            (1..=collectors).map(|n| format!("c{n}")).chain((1..=NODES).map(|n| format!("n{n}")));
        let hosts = names.map(|name| SimHost {
            dir: scratch.path().join(&name),
            name: name.parse().unwrap(),
            running: None,
            frozen_ms: None,
            skew_ms: 0,
            disk: RandomId::generate(),
            was_wiped: false,
            supervisors: Arc::default(),
            samples: BTreeMap::new(),
        });
        let hosts: Vec<SimHost> = hosts.collect();
        let collector = |host: usize| {
            let address = network::address(host).into();
            let enrolment = Revision::default();
            (
                hosts[host].name.clone(),
                CollectorEntry { enrolment, address, url: String::new(), leaving: None },
            )
        };
        let nodes = hosts[collectors..].iter().map(|host| host.name.clone()).collect();
        let mut sim = Self {
            random: fastrand::Rng::with_seed(seed),
            network: Arc::new(Network::new(seed).into()),
            membership: StaticMembership {
                collectors: (0..collectors).map(collector).collect(),
                nodes,
                stop_count: 0,
            },
            hosts,
            collectors,
            now_ms: 0,
            submissions: BTreeMap::new(),
            updates: Vec::new(),
            tight_budget_seconds: 0,
            has_skewed_a_collector: false,

            _scratch: scratch,
        };
        sim.enrol();
        for host in 0..sim.hosts.len() {
            sim.start(host);
        }
        sim
    }

    /// Enrols every host. Agents are given one collector, and learn of the rest.
    fn enrol(&self) {
        let authority = Authority::generate("simulated".parse().unwrap()).unwrap();
        let first = (self.hosts[0].name.clone(), network::address(0).into());
        let roster = Roster { follows_slurm: false, epoch: 0, collectors: [first].into() };
        for (host, SimHost { name, dir, .. }) in self.hosts.iter().enumerate() {
            let credentials =
                |role| authority.enrol((role, name, Revision::default()), YEAR_SECONDS).unwrap();
            fs::create_dir(dir).unwrap();
            match host {
                0 => data_dir::bootstrap(
                    dir,
                    &authority,
                    name,
                    (network::address(0).into(), String::new()),
                )
                .unwrap(),
                _ if host < self.collectors => {
                    data_dir::enrol(
                        dir,
                        &credentials(Role::Collector),
                        &authority,
                        &Settings::default(),
                    )
                    .unwrap();
                }
                _ => anthill_agent::enrol(dir, &credentials(Role::Node), &roster).unwrap(),
            }
        }
    }

    pub(crate) fn nodes(&self) -> std::ops::Range<usize> {
        self.collectors..self.hosts.len()
    }

    pub(crate) fn wall_ms(&self, host: usize) -> i64 {
        EPOCH_MS + self.now_ms as i64 + self.hosts[host].skew_ms
    }

    pub(crate) fn start(&mut self, number: usize) {
        clock::set_wall(self.wall_ms(number));
        let host = &mut self.hosts[number];
        if host.running.is_some() {
            return;
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .start_paused(true)
            .build()
            .unwrap();
        let credentials = Credentials::load(&host.dir).unwrap().unwrap();
        let dir = host.dir.clone();
        let process = runtime.block_on(async {
            let endpoint =
                Endpoint::on_socket(credentials, SimSocket::plug_in(number, &self.network))
                    .unwrap();
            if number < self.collectors {
                let membership = Some(self.membership.clone());
                let config = anthill_scheduler_bridge::BridgeConfig {
                    dir,
                    owner_uid: 0,
                    disk_budget_bytes: None,
                    url: None,
                    pages_port: 0,
                    slurm: Default::default(),
                    plugins: Vec::new(),
                    static_membership: membership,
                };
                let bridge = Bridge::start(config, endpoint).await.unwrap();
                let running = bridge.clone();
                tokio::spawn(async move { panic!("a collector failed: {}", running.run().await) });
                return Daemon::Collector(bridge);
            }
            let config = anthill_agent::config::Config {
                has_exporter_series: false,
                dir,
                bind: network::address(number),
                seeds: Vec::new(),
                host: None,
                allocatable: Default::default(),
                hooks: Default::default(),
                temporary_dir: Default::default(),
                plugin_dirs: Vec::new(),
                spool_bytes: 1 << 30,
                allows_root_jobs: true,
                delegated_cgroup_file: None,
                may_enforce: false,
                root_cgroup: None,
                workstation: None,
            };
            let inventory = Inventory {
                disk: host.disk,
                boot: host.name.to_string(),
                offered_cpus: 4,
                offered_memory_bytes: 1 << 30,
                allows_root_jobs: true,
                ..Inventory::default()
            };
            let client = Arc::new(
                CollectorClient::open(&config, endpoint, inventory, host.supervisors.clone())
                    .unwrap(),
            );
            let running = client.clone();
            tokio::spawn(async move { running.run().await });
            Daemon::Agent(client, Encoder::new(RandomId::generate()).into(), false)
        });
        host.running = Some((process, runtime));
    }

    pub(crate) fn crash(&mut self, host: usize) {
        self.hosts[host].frozen_ms = None;
        if let Some((process, runtime)) = self.hosts[host].running.take() {
            runtime.block_on(async { drop(process) });
        }
        self.network.lock().unplug(host);
    }

    pub(crate) fn wipe(&mut self, number: usize) {
        self.crash(number);
        let host = &mut self.hosts[number];
        let _ = fs::remove_dir_all(host.dir.join(if number < self.collectors {
            "data"
        } else {
            "spool"
        }));
        host.disk = RandomId::generate();
        for (since_wipe, _) in host.samples.values_mut() {
            *since_wipe = 0;
        }
        host.supervisors.lose_disk();
        host.was_wiped = true;
    }

    pub(crate) fn thaw(&mut self, host: usize) {
        if let (Some(ms), Some((_, runtime))) =
            (self.hosts[host].frozen_ms.take(), &self.hosts[host].running)
        {
            clock::set_wall(self.wall_ms(host));
            runtime.block_on(tokio::time::advance(Duration::from_millis(ms)));
        }
    }

    /// Takes one sample on a node. Chunks are kept short, so that the spool soon drops what the
    /// collectors report as safe.
    fn sample(&mut self, number: usize) {
        let taken_at_ms = self.wall_ms(number);
        let host = &mut self.hosts[number];
        let second = taken_at_ms / 1000;
        host.supervisors.tick();
        if let (None, Some((Daemon::Agent(client, encoder, has_baseline), _))) =
            (host.frozen_ms, &mut host.running)
        {
            if self.random.u8(..3) == 0 {
                encoder.close_chunk();
            }
            let values = vec![(metric::LOAD_1.of_node(), second)];
            let frame = encoder.encode(Sample { second, clock_ms: self.now_ms as i64, values });
            client.spool().append(frame, Digest { taken_at_ms, ..Digest::default() });
            if std::mem::replace(has_baseline, true) {
                let (since_wipe, ever) = host.samples.entry(second).or_default();
                (*since_wipe, *ever) = (*since_wipe + 1, *ever + 1);
            }
        }
    }

    pub(crate) fn advance(&mut self, ms: u64) {
        for _ in 0..ms / TICK_MS {
            self.now_ms += TICK_MS;
            for number in 0..self.hosts.len() {
                self.network.lock().deliver(self.now_ms);
                clock::set_wall(self.wall_ms(number));
                if self.now_ms.is_multiple_of(1000) && number >= self.collectors {
                    self.sample(number);
                }
                let host = &mut self.hosts[number];
                match (&mut host.frozen_ms, &host.running) {
                    (Some(frozen_ms), _) => *frozen_ms += TICK_MS,
                    (None, Some((_, runtime))) => {
                        let _host =
                            tracing::info_span!("at", ms = self.now_ms, on = %host.name).entered();
                        runtime.block_on(async {
                            tokio::time::sleep(Duration::from_millis(TICK_MS)).await
                        });
                    }
                    (None, None) => {}
                }
            }
        }
    }

    /// Runs `user` on the host with a client of its daemon. Does nothing if the daemon is not
    /// running.
    pub(crate) fn spawn_user<UserTask>(
        &self,
        host: usize,
        user: impl FnOnce(DaemonClient) -> UserTask,
    ) where
        UserTask: Future<Output = ()> + Send + 'static,
    {
        match &self.hosts[host].running {
            Some((Daemon::Collector(bridge), runtime)) => {
                drop(runtime.spawn(user(DaemonClient::Collector(bridge.clone()))))
            }
            Some((Daemon::Agent(client, ..), runtime)) => {
                drop(runtime.spawn(user(DaemonClient::Agent(client.clone()))))
            }
            None => {}
        }
    }

    /// Sends a request from a random host, without waiting for the answer.
    pub(crate) fn send_from_any_host(&mut self, request: Request) -> SharedAnswer {
        let host = self.random.usize(..self.hosts.len());
        let shared = SharedAnswer::default();
        let slot = shared.clone();
        self.spawn_user(host, async move |client| {
            let mut answer = client.send_request(request.clone()).await;
            // Retry once if the outcome is unknown, as a user's script would.
            if let Err(ApiError::Unavailable(why)) = answer {
                answer = client.send_request(request).await.map_err(|_| ApiError::Unavailable(why));
            }
            *slot.lock() = Some(answer);
        });
        shared
    }

    /// Returns how many whole seconds a job that has ended really ran.
    pub(crate) fn seconds_run(&self, job: &str) -> u64 {
        let on = |host: &SimHost| host.supervisors.seconds_run.lock().get(job).copied();
        self.hosts.iter().find_map(on).unwrap()
    }

    /// Sends a request to a host, and advances time until it answers.
    pub(crate) fn send_request<T: FromResponse>(
        &mut self,
        host: usize,
        request: Request,
    ) -> Result<T, ApiError> {
        let (reply, mut answer) = tokio::sync::oneshot::channel();
        self.spawn_user(host, async |client| drop(reply.send(client.send_request(request).await)));
        for _ in 0..60_000 / TICK_MS {
            self.advance(TICK_MS);
            if let Ok(answer) = answer.try_recv() {
                return T::from_response(answer?);
            }
        }
        panic!("{} gave no answer in a minute", self.hosts[host].name)
    }

    pub(crate) fn fingerprint(&self) -> String {
        let starts: Vec<_> =
            self.hosts.iter().map(|host| host.supervisors.starts.lock().clone()).collect();
        let updates = self.updates.iter().filter(|update| update.was_accepted()).count();
        let packets = self.network.lock().sent;
        format!("{} ms, {packets} packets, {updates} updates, {starts:?}", self.now_ms)
    }
}

pub(crate) enum DaemonClient {
    Collector(Arc<Bridge>),
    Agent(Arc<CollectorClient>),
}

impl DaemonClient {
    pub(crate) async fn send_request(&self, request: Request) -> Answer {
        match self {
            Self::Collector(bridge) => bridge.handle_local(as_root(request)).await,
            Self::Agent(client) => client.relay(as_root(request)).await,
        }
    }
}
