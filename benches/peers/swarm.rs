//! One real collector, and simulated agents that speak the real protocol to it.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::time::Duration;

use anthill_protocol::job::Usage;
use anthill_protocol::job::attempt_profile::{AgentQuery, AgentReply};
use anthill_protocol::job::launch::Progress;
use anthill_protocol::node::{Digest, Hardware, Inventory};
use anthill_protocol::rpc::message::{
    Ack, AttemptReport, Hello, MAX_MESSAGE_BYTES, Order, StreamHeader, Upload,
};
use anthill_protocol::telemetry::sample::Frame;
use anthill_protocol::{Address, AttemptId, Name, Revision, Role};
use anthill_test_support::harness::{Cluster, eventually, signal};
use anthill_transport::error::LinkError;
use anthill_transport::link::{self, Endpoint};
use anthill_transport::tls::authority::Authority;
use jiff::Timestamp;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use quinn::{Connection, RecvStream, SendStream};
use tokio::runtime::Runtime;
use tokio::time::sleep;

/// The IPv4 and UDP headers of one datagram.
const HEADER_BYTES: u64 = 28;

#[derive(Default)]
pub(crate) struct Tally {
    /// The agents whose newest frame has become safe since the collector last started.
    pub(crate) caught_up: Mutex<HashSet<Name>>,
    /// How many agents have had all their frames acknowledged as safe.
    pub(crate) done: AtomicUsize,
    /// The bytes sent in both directions.
    pub(crate) wire_bytes: AtomicU64,
}

pub(crate) struct Swarm {
    agents: Runtime,
    collector: Option<Child>,
    pub(crate) tally: Arc<Tally>,
    pub(crate) cluster: Cluster,
}

impl Swarm {
    pub(crate) fn new(nodes: usize) -> Self {
        let cluster = Cluster::start();
        cluster.run("down");
        let settings =
            cluster.read("cluster/cluster.toml").replace("nodes = 1", &format!("nodes = {nodes}"));
        cluster.write("cluster/cluster.toml", settings);
        let agents = tokio::runtime::Builder::new_multi_thread()
            .worker_threads(1)
            .enable_all()
            .build()
            .unwrap();
        let mut swarm = Self { agents, collector: None, tally: Arc::default(), cluster };
        swarm.start();
        swarm
    }

    pub(crate) fn start(&mut self) {
        self.tally.caught_up.lock().clear();
        let mut collector = self.cluster.command(&["collector", "--local"]);
        self.collector = collector
            .arg(self.cluster.path("cluster/collector-1"))
            .stderr(Stdio::null())
            .spawn()
            .ok();
        eventually("it has a quorum", || self.cluster.try_json(&["status"])["quorum"] == true);
    }

    pub(crate) fn stop(&mut self, how: Signal) {
        if let Some(mut collector) = self.collector.take() {
            signal(collector.id(), how);
            collector.wait().unwrap();
        }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.collector.as_ref().unwrap().id()
    }

    /// Starts the agents. Each sends its frames at their own seconds, or immediately if those have
    /// passed.
    pub(crate) fn start_agents(&self, streams: impl Iterator<Item = Vec<Frame>>) {
        let address: Address = self.cluster.address().parse().unwrap();
        let authority = Authority::load(&self.cluster.path("cluster")).unwrap();
        let _inside = self.agents.enter();
        for (number, frames) in (1..).zip(streams) {
            let name = format!("node-{number}").parse().unwrap();
            let credentials =
                authority.enrol((Role::Node, &name, Revision::default()), 3600).unwrap();
            let endpoint = Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap()).unwrap();
            tokio::spawn(
                Agent {
                    endpoint,
                    frames,
                    safe: 0.into(),
                    attempts: Mutex::default(),
                    tally: self.tally.clone(),
                }
                .run(address.clone()),
            );
            std::thread::sleep(Duration::from_millis(3));
        }
    }
}

impl Drop for Swarm {
    fn drop(&mut self) {
        self.stop(Signal::SIGKILL);
    }
}

struct Agent {
    endpoint: Endpoint,
    frames: Vec<Frame>,
    /// How many of the frames are safe.
    safe: AtomicUsize,
    /// The attempts that the agent was told to launch. They run nothing, and never end.
    attempts: Mutex<BTreeSet<AttemptId>>,
    tally: Arc<Tally>,
}

impl Agent {
    /// Sends all frames, reconnecting with the same back-off as a real agent.
    async fn run(self, collector: Address) {
        let mut pause = Duration::from_millis(50);
        loop {
            if let Ok((connection, _)) = self.endpoint.connect(&collector).await {
                if self.serve(&connection).await.is_ok() {
                    self.tally.done.fetch_add(1, Relaxed);
                    return;
                }
                connection.close(0_u32.into(), b"");
                pause = Duration::from_millis(50);
            }
            sleep(pause.mul_f64(0.5 + fastrand::f64())).await;
            pause = (2 * pause).min(Duration::from_secs(1));
        }
    }

    async fn serve(&self, connection: &Connection) -> Result<(), LinkError> {
        let boot = self.endpoint.identity().machine.to_string();
        let hardware = Hardware { cpus: 64, memory_bytes: 256 << 30, ..Hardware::default() };
        let hello = Hello {
            inventory: Inventory {
                offered_cpus: 64,
                offered_memory_bytes: 256 << 30,
                hardware,
                allows_root_jobs: true,
                boot,
                ..Inventory::default()
            },
            held: self.attempts.lock().iter().copied().collect(),
        };
        let mut streams = Vec::new();
        for header in [
            StreamHeader::CollectorHealth,
            StreamHeader::Control(hello.into()),
            StreamHeader::Samples,
        ] {
            let (mut send, receive) = connection.open_bi().await?;
            link::send(&mut send, &header).await?;
            streams.push((send, receive));
        }
        let [_, (reports, orders), (uploads, acks)] = &mut streams[..] else { unreachable!() };
        let mut uploads = link::UploadStream::new(uploads);
        let mut acks = link::AckStream::new(acks);
        let first_unsafe = self.safe.load(Relaxed);
        let sending = async {
            for frame in self.frames[first_unsafe - self.frames[first_unsafe].index as usize..]
                .iter()
                .cloned()
            {
                let early = frame.second * 1000 - Timestamp::now().as_millisecond();
                if early > 0 {
                    sleep(Duration::from_millis(early as u64)).await;
                }
                let digest = (early > -1000).then(|| digest(&frame));
                uploads.send(Upload { frame, digest }).await?;
            }
            std::future::pending().await
        };
        let receiving = async {
            let mut counted = 0;
            let mut is_caught_up = false;
            let mut lengths = HashMap::new();
            while self.safe.load(Relaxed) < self.frames.len() {
                let Ack { safe, .. } = acks.receive().await?;
                lengths.extend(safe.into_iter().map(|one| (one.chunk.first, one.frames)));
                let is_safe = |frame: &&Frame| lengths.get(&frame.chunk.first) > Some(&frame.index);
                let more =
                    self.frames[self.safe.load(Relaxed)..].iter().take_while(is_safe).count();
                let newest =
                    self.frames[(self.safe.fetch_add(more, Relaxed) + more).max(1) - 1].second;
                if newest >= Timestamp::now().as_second() - 2
                    && !std::mem::replace(&mut is_caught_up, true)
                {
                    self.tally.caught_up.lock().insert(self.endpoint.identity().machine.clone());
                }
                let stats = connection.stats();
                let all = [stats.udp_tx, stats.udp_rx]
                    .map(|it| it.bytes + HEADER_BYTES * it.datagrams)
                    .iter()
                    .sum();
                self.tally
                    .wire_bytes
                    .fetch_add(all - std::mem::replace(&mut counted, all), Relaxed);
            }
            Ok(())
        };
        tokio::select! {
            failure = sending => failure,
            failure = self.take_orders(orders, reports) => failure,
            failure = self.answer_queries(connection) => failure,
            end = receiving => end,
        }
    }

    async fn take_orders(
        &self,
        orders: &mut RecvStream,
        reports: &mut SendStream,
    ) -> Result<(), LinkError> {
        loop {
            if let Order::Launch(launch) = link::receive(orders, MAX_MESSAGE_BYTES).await? {
                self.attempts.lock().insert(launch.attempt());
                // A job on several nodes starts once each has named its step daemon's port.
                let ready = AttemptReport {
                    attempt: launch.attempt(),
                    progress: Progress::Ready(1),
                    attempt_profile: None,
                    stack_profile: None,
                    clock_steps: Vec::new(),
                };
                link::send(reports, &ready).await?;
            }
        }
    }

    async fn answer_queries(&self, connection: &Connection) -> Result<(), LinkError> {
        let usage = Usage { cpu_seconds: Some(60.0), ..Usage::default() };
        loop {
            let (mut send, mut receive) = connection.accept_bi().await?;
            let reply = match link::receive(&mut receive, MAX_MESSAGE_BYTES).await {
                Ok(AgentQuery::Totals) => {
                    AgentReply::Totals(self.attempts.lock().iter().map(|&id| (id, usage)).collect())
                }
                Ok(AgentQuery::StackProfile(_)) => AgentReply::StackProfile(None),
                _ => AgentReply::AttemptProfile(None),
            };
            // The collector may have stopped waiting for the answer.
            let _ = link::send(&mut send, &reply).await;
        }
    }
}

fn digest(frame: &Frame) -> Digest {
    Digest {
        taken_at_ms: frame.second * 1000,
        safe_before: frame.second,
        cpu_used_cores: Some(1.5),
        offered_used_cores: Some(1.5),
        job_cpu_cores: 1.5,
        memory_available_bytes: Some(200 << 30),
        spool_bytes: 100_000,
        ..Digest::default()
    }
}
