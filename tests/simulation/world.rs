//! The hosts, each with a runtime of its own whose time moves only when it is stepped.

use std::collections::BTreeMap;
use std::fs;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_agent::Tether;
use anthill_protocol::link::{Authority, Credentials, Endpoint};
use anthill_protocol::message::{Asked, Relayed};
use anthill_protocol::node::{Digest, Inventory};
use anthill_protocol::request::{Answer, FromResponse, Refusal, Request};
use anthill_protocol::sample::{Encoder, Sample};
use anthill_protocol::settings::{Collector, Roster, Settings};
use anthill_protocol::{Name, RandomId, Revision, Role, User, blocking, metric};
use anthill_scheduler_bridge::{Bridge, Declared, folder};
use parking_lot::Mutex;
use tokio::runtime::Runtime;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::clock;
use crate::network::{self, Network, Socket};
use crate::node::Keepers;

const TICK_MS: u64 = 10;
const EPOCH_MS: i64 = 1_800_000_000_000;
const YEAR_SECONDS: u64 = 365 * 24 * 3600;
const NODES: usize = 3;

enum Process {
    Collector(Arc<Bridge>),
    Agent(Arc<Tether>, Box<Encoder>, bool),
}

pub(crate) struct Host {
    pub(crate) name: Name,
    dir: PathBuf,
    running: Option<(Process, Runtime)>,
    /// How long it has been frozen for, if it is.
    pub(crate) frozen_ms: Option<u64>,
    pub(crate) skew_ms: i64,
    disk: RandomId,
    pub(crate) was_wiped: bool,
    pub(crate) keepers: Arc<Keepers>,
    /// How many samples it took in each second of its own clock: since it last lost its disk, and ever.
    pub(crate) samples: BTreeMap<i64, (u32, u32)>,
}

pub(crate) struct World {
    pub(crate) random: fastrand::Rng,
    pub(crate) network: Arc<Mutex<Network>>,
    /// The collectors, then the nodes.
    pub(crate) hosts: Vec<Host>,
    pub(crate) collectors: usize,
    pub(crate) now_ms: u64,
    /// Each submission's name, and what its submitter was told, once they have been.
    pub(crate) submissions: Arc<Mutex<BTreeMap<String, Option<Answer>>>>,

    declared: Declared,
    _scratch: tempfile::TempDir,
}

pub(crate) fn as_root(request: Request) -> Relayed {
    let user = User { name: "root".into(), uid: 0 };
    Relayed { user, asked: Asked { request, collector: None, token: None } }
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
        clock::seed_randomness(seed);
        clock::set_wall(EPOCH_MS);
        blocking::keep_on_this_thread();
        // tokio would only note a task's panic, and go on.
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
        let hosts = names.map(|name| Host {
            dir: scratch.path().join(&name),
            name: name.parse().unwrap(),
            running: None,
            frozen_ms: None,
            skew_ms: 0,
            disk: RandomId::generate(),
            was_wiped: false,
            keepers: Arc::default(),
            samples: BTreeMap::new(),
        });
        let hosts: Vec<Host> = hosts.collect();
        let collector = |host: usize| {
            let (address, enrolment) = (network::address(host).into(), Revision::default());
            (
                hosts[host].name.clone(),
                Collector { enrolment, address, url: String::new(), leaving: None },
            )
        };
        let nodes = hosts[collectors..].iter().map(|host| host.name.clone()).collect();
        let mut world = Self {
            random: fastrand::Rng::with_seed(seed),
            network: Arc::new(Network::new(seed).into()),
            declared: Declared {
                collectors: (0..collectors).map(collector).collect(),
                nodes,
                downs: 0,
            },
            hosts,
            collectors,
            now_ms: 0,
            submissions: Arc::default(),

            _scratch: scratch,
        };
        world.enrol();
        (0..world.hosts.len()).for_each(|host| world.start(host));
        world
    }

    /// Agents are told of one collector, and learn the rest.
    fn enrol(&self) {
        let authority = Authority::generate("simulated".parse().unwrap()).unwrap();
        let first = (self.hosts[0].name.clone(), network::address(0).into());
        let roster = Roster { follows_slurm: false, epoch: 0, collectors: [first].into() };
        for (host, Host { name, dir, .. }) in self.hosts.iter().enumerate() {
            let credentials =
                |role| authority.enrol((role, name, Revision::default()), YEAR_SECONDS).unwrap();
            fs::create_dir(dir).unwrap();
            match host {
                0 => folder::found(
                    dir,
                    &authority,
                    name,
                    (network::address(0).into(), String::new()),
                )
                .unwrap(),
                _ if host < self.collectors => {
                    folder::enrol(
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
        let (credentials, dir) = (Credentials::load(&host.dir).unwrap().unwrap(), host.dir.clone());
        let process = runtime.block_on(async {
            let endpoint =
                Endpoint::on_socket(credentials, Socket::plug_in(number, &self.network)).unwrap();
            if number < self.collectors {
                let declared = Some(self.declared.clone());
                let config = anthill_scheduler_bridge::Config {
                    dir,
                    owner_uid: 0,
                    disk_budget_bytes: None,
                    url: None,
                    pages_port: 0,
                    slurm: Default::default(),
                    plugins: Vec::new(),
                    declared,
                };
                let bridge = Bridge::start(config, endpoint).await.unwrap();
                let running = bridge.clone();
                tokio::spawn(async move { panic!("a collector failed: {}", running.run().await) });
                return Process::Collector(bridge);
            }
            let config = anthill_agent::Config {
                dir,
                bind: network::address(number),
                seeds: Vec::new(),
                host: None,
                offer: Default::default(),
                hooks: Default::default(),
                temporary_dir: Default::default(),
                plugins: Vec::new(),
                spool_bytes: 1 << 30,
                allows_root_jobs: true,
                shelter: None,
                may_enforce: false,
                root_cgroup: None,
                owner: None,
            };
            let inventory = Inventory {
                disk: host.disk,
                boot: host.name.to_string(),
                offered_cpus: 4,
                offered_memory_bytes: 1 << 30,
                allows_root_jobs: true,
                ..Inventory::default()
            };
            let tether =
                Arc::new(Tether::open(&config, endpoint, inventory, host.keepers.clone()).unwrap());
            let running = tether.clone();
            tokio::spawn(async move { running.run().await });
            Process::Agent(tether, Encoder::new(RandomId::generate()).into(), false)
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
        host.samples.values_mut().for_each(|(surely, _)| *surely = 0);
        host.keepers.lose_disk();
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

    /// Chunks are short, so that the spool soon lets go of what it is told is safe.
    fn sample(&mut self, number: usize) {
        let taken_at_ms = self.wall_ms(number);
        let (host, second) = (&mut self.hosts[number], taken_at_ms / 1000);
        host.keepers.let_a_second_pass();
        if let (None, Some((Process::Agent(tether, encoder, has_baseline), _))) =
            (host.frozen_ms, &mut host.running)
        {
            if self.random.u8(..3) == 0 {
                encoder.close_chunk();
            }
            let values = vec![(metric::LOAD_1.of_node(), second)];
            let frame = encoder.encode(Sample { second, clock_ms: self.now_ms as i64, values });
            tether.spool().append(frame, Digest { taken_at_ms, ..Digest::default() });
            if std::mem::replace(has_baseline, true) {
                let (surely, ever) = host.samples.entry(second).or_default();
                (*surely, *ever) = (*surely + 1, *ever + 1);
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

    /// Runs `user` on the host, with a way to put requests to its daemon, unless that is dead.
    pub(crate) fn visit<Visit>(&self, host: usize, user: impl FnOnce(Door) -> Visit)
    where
        Visit: Future<Output = ()> + Send + 'static,
    {
        match &self.hosts[host].running {
            Some((Process::Collector(bridge), runtime)) => {
                drop(runtime.spawn(user(Door::Collector(bridge.clone()))))
            }
            Some((Process::Agent(tether, ..), runtime)) => {
                drop(runtime.spawn(user(Door::Agent(tether.clone()))))
            }
            None => {}
        }
    }

    /// Lets time pass until the host has answered.
    pub(crate) fn ask<T: FromResponse>(
        &mut self,
        host: usize,
        request: Request,
    ) -> Result<T, Refusal> {
        let (reply, mut answer) = tokio::sync::oneshot::channel();
        self.visit(host, async |door| drop(reply.send(door.ask(request).await)));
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
            self.hosts.iter().map(|host| host.keepers.starts.lock().clone()).collect();
        format!("{} ms, {} packets, {starts:?}", self.now_ms, self.network.lock().sent)
    }
}

pub(crate) enum Door {
    Collector(Arc<Bridge>),
    Agent(Arc<Tether>),
}

impl Door {
    pub(crate) async fn ask(&self, request: Request) -> Answer {
        match self {
            Self::Collector(bridge) => bridge.handle_local(as_root(request)).await,
            Self::Agent(tether) => tether.relay(as_root(request)).await,
        }
    }
}
