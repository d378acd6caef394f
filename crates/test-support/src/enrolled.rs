//! A test cluster of enrolled machines, set up with `init`, `invite` and `join` as an admin would.
//!
//! Each machine is a directory. Those whose names begin with `c` are collectors.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::process::{Child, Command, Output};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{Cluster, eventually, named, signal, succeeded};
use crate::namespaces::Network;

/// A script that records each start in the file `starts`, and runs until the file `go` exists.
pub const LONG_JOB: &str = "echo $ANTHILL_JOB_NAME >>starts; until [ -e go ]; do sleep 0.2; done";

/// The default agent settings. A node that offers more CPUs than a small machine has takes jobs
/// however busy that machine is.
pub const DEFAULT_AGENT_CONFIG: &str = "cpus = \"4\"\nallow_root_jobs = true";

pub struct EnrolledCluster {
    daemons: BTreeMap<String, Child>,
    machines: Vec<String>,
    pub network: Option<Network>,
    /// Variables to add to the daemons' environment.
    pub variables: Vec<(&'static str, PathBuf)>,
    /// A prefix for each machine's commands, such as `taskset`.
    pub launchers: BTreeMap<String, Vec<String>>,
    pub scratch: Cluster,
}

fn daemon_of(machine: &str) -> &'static str {
    if machine.starts_with('c') { "collector" } else { "agent" }
}

/// Returns a free loopback address. Its port is below the kernel's ephemeral range and is never
/// handed out twice, so that it is still free after a restart.
pub fn free_address() -> String {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    let mut addresses =
        std::iter::repeat_with(|| format!("127.0.0.1:{}", NEXT.fetch_add(1, Ordering::Relaxed)));
    addresses.find(|at| TcpListener::bind(at).is_ok() && UdpSocket::bind(at).is_ok()).unwrap()
}

impl EnrolledCluster {
    pub fn empty(network: Option<Network>) -> Self {
        Self {
            daemons: BTreeMap::new(),
            machines: Vec::new(),
            network,
            variables: Vec::new(),
            launchers: BTreeMap::new(),
            scratch: Cluster::stopped(),
        }
    }

    /// Starts the collectors `c1`… and the nodes `n1`…, on loopback.
    pub fn new(collectors: u32, nodes: u32) -> Self {
        Self::empty(None).with(collectors, nodes)
    }

    pub fn with(mut self, collectors: u32, nodes: u32) -> Self {
        succeeded(self.enrolling("c1", &["init", "--name", "c1"]));
        self.start("c1");
        for number in 2..=collectors {
            self.add(&format!("c{number}"), "c1", &["--role", "collector"]);
        }
        for number in 1..=nodes {
            self.add(&format!("n{number}"), "c1", &[]);
        }
        self.await_health();
        self
    }

    pub fn on(&self, machine: &str) -> Cluster {
        self.scratch.machine(machine)
    }

    /// Returns a command that runs in the machine's network namespace.
    pub fn on_network(&self, machine: &str, arguments: &[&str]) -> Command {
        let mut words = self.network.as_ref().map_or(Vec::new(), |network| network.enter(machine));
        words.extend(self.launchers.get(machine).into_iter().flatten().cloned());
        words.push(self.on(machine).installed_binary());
        let mut command = self.on(machine).in_scratch(&words[0]);
        command.args(&words[1..]).args(arguments);
        command
    }

    /// Runs a command that enrols the machine, adding an address if it is a collector.
    pub fn enrolling(&self, machine: &str, arguments: &[&str]) -> Output {
        let mut command = self.on_network(machine, arguments);
        if daemon_of(machine) == "collector" {
            let address =
                self.network.as_ref().map_or_else(free_address, |network| network.address(machine));
            command.args(["--address", &address]);
        }
        command.output().unwrap()
    }

    pub fn configure(&self, machine: &str, text: &str) {
        fs::create_dir_all(self.scratch.path(machine)).unwrap();
        self.scratch.write(&format!("{machine}/anthill.toml"), text);
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        fs::set_permissions(self.scratch.path(format!("{machine}/anthill.toml")), private).unwrap();
    }

    pub fn invite(&self, machine: &str, host: &str, options: &[&str]) -> String {
        self.on(host).ok(&[&["invite", machine], options].concat())
    }

    /// Has `host` invite the machine, which then joins and starts.
    pub fn add(&mut self, machine: &str, host: &str, options: &[&str]) {
        self.enrol((machine, host), DEFAULT_AGENT_CONFIG, options);
    }

    /// Like `add`, through `c1`, with these settings for the machine's agent.
    pub fn add_with(&mut self, machine: &str, settings: &str, options: &[&str]) {
        self.enrol((machine, "c1"), settings, options);
    }

    fn enrol(&mut self, (machine, host): (&str, &str), settings: &str, options: &[&str]) {
        self.configure(machine, &format!("[agent]\n{settings}\n"));
        succeeded(self.enrolling(machine, &["join", &self.invite(machine, host, options)]));
        self.start(machine);
    }

    /// Adds two nodes of one CPU each, pinned to different CPUs of this machine.
    pub fn add_pinned_pair(&mut self) {
        for (node, cpu) in [("n1", "0"), ("n2", "1")] {
            self.launchers
                .entry(node.into())
                .or_default()
                .extend(["taskset", "-c", cpu].map(Into::into));
            self.add_with(node, "cpus = 1\nallow_root_jobs = true", &[]);
        }
        self.await_health();
    }

    pub fn spawn(&mut self, machine: &str) {
        let log = File::options()
            .append(true)
            .create(true)
            .open(self.scratch.path(format!("{machine}.log")));
        let daemon = self
            .on_network(machine, &[daemon_of(machine)])
            .envs(self.variables.clone())
            .stderr(log.unwrap())
            .spawn()
            .unwrap();
        assert!(self.daemons.insert(machine.into(), daemon).is_none());
        self.machines.push(machine.into());
    }

    /// Starts a machine's daemon, and returns once its socket accepts connections.
    pub fn start(&mut self, machine: &str) {
        self.spawn(machine);
        let dir = self.dir(machine);
        let runtime = tokio::runtime::Runtime::new().unwrap();
        eventually(&format!("{machine} listens"), || {
            runtime.block_on(anthill_agent::connection::local_socket::connect(&dir)).is_ok()
        });
    }

    pub fn dir(&self, machine: &str) -> PathBuf {
        self.scratch.path(machine).join(daemon_of(machine))
    }

    pub fn log(&self, machine: &str) -> String {
        self.scratch.read(&format!("{machine}.log"))
    }

    pub fn kill(&mut self, machine: &str) {
        let mut daemon = self.daemons.remove(machine).unwrap();
        daemon.kill().and_then(|()| daemon.wait()).unwrap();
    }

    pub fn pid(&self, machine: &str) -> u32 {
        self.daemons[machine].id()
    }

    pub fn signal(&self, machine: &str, kind: Signal) {
        signal(self.pid(machine), kind);
    }

    pub fn stop(&mut self, machine: &str) {
        self.signal(machine, Signal::SIGTERM);
        assert!(self.exited(machine));
    }

    /// Waits for the daemon to exit, and returns whether it succeeded.
    pub fn exited(&mut self, machine: &str) -> bool {
        let mut daemon = self.daemons.remove(machine).unwrap();
        eventually(&format!("{machine} has exited"), || daemon.try_wait().unwrap().is_some());
        daemon.wait().unwrap().success()
    }

    /// Returns the running machines whose names begin with `prefix`.
    pub fn running(&self, prefix: char) -> Vec<String> {
        self.daemons.keys().filter(|name| name.starts_with(prefix)).cloned().collect()
    }

    pub fn status(&self, machine: &str) -> Value {
        self.on(machine).try_json(&["status"])
    }

    #[track_caller]
    pub fn await_status(&self, machine: &str, what: &str, holds: impl Fn(&Value) -> bool) {
        eventually(&format!("{machine} shows that {what}"), || holds(&self.status(machine)));
    }

    /// Waits until every collector shows every running machine as healthy, with nothing left to
    /// replicate.
    #[track_caller]
    pub fn await_health(&self) {
        let collectors = self.running('c');
        let nodes = self.running('n');
        for collector in &collectors {
            self.await_status(collector, "all is well", |status| {
                let is_well = |node: &String| {
                    let node = named(&status["nodes"], node);
                    node["state"] == "up" && node["spool_samples"] == 0
                };
                let has_copied = |one: &String| {
                    named(&status["collectors"], one)["replication_lag_seconds"]
                        .as_f64()
                        .is_some_and(|lag| lag < 5.0)
                };
                status["quorum"] == true
                    && (collectors.len() < 3 || status["survives_failure"] == true)
                    && status["links_down"] == serde_json::json!([])
                    && collectors.iter().all(has_copied)
                    && nodes.iter().all(is_well)
            });
        }
    }

    pub fn leader(&self) -> String {
        self.status(&self.running('c')[0])["leader"].as_str().unwrap().into()
    }

    /// Returns how many times a job of that name has started.
    pub fn starts(&self, name: &str) -> usize {
        self.scratch.read("starts").lines().filter(|line| *line == name).count()
    }

    /// Starts a [`LONG_JOB`] on the node, named after it, and returns its id once it runs.
    pub fn start_long_job(&self, node: &str) -> String {
        let id = self.on(node).submit(&["--on", node, "--name", node], LONG_JOB);
        eventually("the job has started", || self.starts(node) == 1);
        id
    }
}

impl Drop for EnrolledCluster {
    fn drop(&mut self) {
        self.machines.sort();
        self.machines.dedup();
        if std::thread::panicking() {
            for machine in &self.machines {
                eprintln!("{machine}:\n{}", self.log(machine));
            }
        }
        for machine in self.daemons.keys().cloned().collect::<Vec<_>>().iter() {
            self.kill(machine);
        }
        self.scratch.write("go", "");
        for machine in self.machines.iter() {
            anthill_agent::jobs::watchdog::stop_jobs(&self.dir(machine));
        }
    }
}
