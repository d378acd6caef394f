//! A cluster of enrolled machines, set up with `init`, `invite` and `join` as an admin would.
//!
//! Each machine is a folder. Those whose names begin with `c` are collectors.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::{TcpListener, UdpSocket};
use std::path::PathBuf;
use std::process::{Child, Command, Output};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU16, Ordering};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{Cluster, eventually, signal, succeeded};
use crate::namespaces::Network;

/// Counts its starts in the file `starts`, and runs until there is a file `go`.
pub(crate) const LONG_JOB: &str =
    "echo $ANTHILL_JOB_NAME >>starts; until [ -e go ]; do sleep 0.2; done";

/// A node that offers more CPUs than a small machine has takes jobs however busy that machine is.
pub(crate) const USUAL_AGENT: &str = "cpus = \"4\"\nallow_root_jobs = true";

pub(crate) struct Site {
    daemons: BTreeMap<String, Child>,
    machines: Vec<String>,
    pub(crate) network: Option<Network>,
    /// For the daemons' environment.
    pub(crate) variables: Vec<(&'static str, PathBuf)>,
    /// What goes before a machine's commands, such as `taskset`.
    pub(crate) launchers: BTreeMap<String, Vec<String>>,
    /// What the daemons run.
    pub(crate) binary: String,
    pub(crate) scratch: Cluster,
}

fn daemon_of(machine: &str) -> &'static str {
    if machine.starts_with('c') { "collector" } else { "agent" }
}

/// From below the range that the kernel hands out, and never the same twice, so that it is still
/// free after a restart.
pub(crate) fn free_address() -> String {
    static NEXT: LazyLock<AtomicU16> = LazyLock::new(|| fastrand::u16(10_000..30_000).into());
    let mut addresses =
        std::iter::repeat_with(|| format!("127.0.0.1:{}", NEXT.fetch_add(1, Ordering::Relaxed)));
    addresses.find(|at| TcpListener::bind(at).is_ok() && UdpSocket::bind(at).is_ok()).unwrap()
}

impl Site {
    pub(crate) fn empty(network: Option<Network>) -> Self {
        Self {
            daemons: BTreeMap::new(),
            machines: Vec::new(),
            network,
            variables: Vec::new(),
            launchers: BTreeMap::new(),
            binary: Cluster::binary(),
            scratch: Cluster::stopped(),
        }
    }

    /// The collectors `c1`… and the nodes `n1`…, on loopback.
    pub(crate) fn new(collectors: u32, nodes: u32) -> Self {
        Self::empty(None).with(collectors, nodes)
    }

    pub(crate) fn with(mut self, collectors: u32, nodes: u32) -> Self {
        succeeded(self.enrolling("c1", &["init", "--name", "c1"]));
        self.start("c1");
        (2..=collectors)
            .for_each(|number| self.add(&format!("c{number}"), "c1", &["--role", "collector"]));
        (1..=nodes).for_each(|number| self.add(&format!("n{number}"), "c1", &[]));
        self.await_health();
        self
    }

    pub(crate) fn on(&self, machine: &str) -> Cluster {
        self.scratch.machine(machine)
    }

    /// A command that uses the machine's network.
    pub(crate) fn on_network(&self, machine: &str, arguments: &[&str]) -> Command {
        let mut words = self.network.as_ref().map_or(Vec::new(), |network| network.enter(machine));
        words.extend(self.launchers.get(machine).into_iter().flatten().cloned());
        words.push(self.binary.clone());
        let mut command = self.on(machine).in_scratch(&words[0]);
        command.args(&words[1..]).args(arguments);
        command
    }

    /// Runs a command that enrols the machine, giving a collector an address.
    pub(crate) fn enrolling(&self, machine: &str, arguments: &[&str]) -> Output {
        let mut command = self.on_network(machine, arguments);
        if daemon_of(machine) == "collector" {
            let address =
                self.network.as_ref().map_or_else(free_address, |network| network.address(machine));
            command.args(["--address", &address]);
        }
        command.output().unwrap()
    }

    pub(crate) fn configure(&self, machine: &str, text: &str) {
        fs::create_dir_all(self.scratch.path(machine)).unwrap();
        self.scratch.write(&format!("{machine}/anthill.toml"), text);
        let private = std::os::unix::fs::PermissionsExt::from_mode(0o644);
        fs::set_permissions(self.scratch.path(format!("{machine}/anthill.toml")), private).unwrap();
    }

    pub(crate) fn invite(&self, machine: &str, host: &str, options: &[&str]) -> String {
        self.on(host).ok(&[&["invite", machine], options].concat())
    }

    /// Has `host` invite the machine, which joins and starts.
    pub(crate) fn add(&mut self, machine: &str, host: &str, options: &[&str]) {
        self.enrol((machine, host), USUAL_AGENT, options);
    }

    /// The same through `c1`, with these settings for its agent.
    pub(crate) fn add_with(&mut self, machine: &str, settings: &str, options: &[&str]) {
        self.enrol((machine, "c1"), settings, options);
    }

    fn enrol(&mut self, (machine, host): (&str, &str), settings: &str, options: &[&str]) {
        self.configure(machine, &format!("[agent]\n{settings}\n"));
        succeeded(self.enrolling(machine, &["join", &self.invite(machine, host, options)]));
        self.start(machine);
    }

    /// Two nodes of one CPU, each on its own of the machine's.
    pub(crate) fn add_pinned_pair(&mut self) {
        for (node, cpu) in [("n1", "0"), ("n2", "1")] {
            self.launchers
                .entry(node.into())
                .or_default()
                .extend(["taskset", "-c", cpu].map(Into::into));
            self.add_with(node, "cpus = 1\nallow_root_jobs = true", &[]);
        }
        self.await_health();
    }

    pub(crate) fn spawn(&mut self, machine: &str) {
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

    /// Returns once its socket answers.
    pub(crate) fn start(&mut self, machine: &str) {
        self.spawn(machine);
        let (dir, runtime) = (self.dir(machine), tokio::runtime::Runtime::new().unwrap());
        eventually(&format!("{machine} listens"), || {
            runtime.block_on(anthill_agent::socket::connect(&dir)).is_ok()
        });
    }

    pub(crate) fn dir(&self, machine: &str) -> PathBuf {
        self.scratch.path(machine).join(daemon_of(machine))
    }

    pub(crate) fn log(&self, machine: &str) -> String {
        self.scratch.read(&format!("{machine}.log"))
    }

    pub(crate) fn kill(&mut self, machine: &str) {
        let mut daemon = self.daemons.remove(machine).unwrap();
        daemon.kill().and_then(|()| daemon.wait()).unwrap();
    }

    pub(crate) fn pid(&self, machine: &str) -> u32 {
        self.daemons[machine].id()
    }

    pub(crate) fn signal(&self, machine: &str, kind: Signal) {
        signal(self.pid(machine), kind);
    }

    pub(crate) fn stop(&mut self, machine: &str) {
        self.signal(machine, Signal::SIGTERM);
        assert!(self.exited(machine));
    }

    /// Waits for the daemon to exit, and returns whether it did so with success.
    pub(crate) fn exited(&mut self, machine: &str) -> bool {
        let mut daemon = self.daemons.remove(machine).unwrap();
        eventually(&format!("{machine} has exited"), || daemon.try_wait().unwrap().is_some());
        daemon.wait().unwrap().success()
    }

    /// Those that are running, of the machines whose names begin with `prefix`.
    pub(crate) fn running(&self, prefix: char) -> Vec<String> {
        self.daemons.keys().filter(|name| name.starts_with(prefix)).cloned().collect()
    }

    pub(crate) fn status(&self, machine: &str) -> Value {
        self.on(machine).try_json(&["status"])
    }

    #[track_caller]
    pub(crate) fn await_status(&self, machine: &str, what: &str, holds: impl Fn(&Value) -> bool) {
        eventually(&format!("{machine} shows that {what}"), || holds(&self.status(machine)));
    }

    /// Every collector shows every running machine as well, with nothing left to copy.
    #[track_caller]
    pub(crate) fn await_health(&self) {
        let (collectors, nodes) = (self.running('c'), self.running('n'));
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

    pub(crate) fn leader(&self) -> String {
        self.status(&self.running('c')[0])["leader"].as_str().unwrap().into()
    }

    /// How often a job of that name has started.
    pub(crate) fn starts(&self, name: &str) -> usize {
        self.scratch.read("starts").lines().filter(|line| *line == name).count()
    }

    /// Starts a [`LONG_JOB`] on the node, named for it, and returns its id once it runs.
    pub(crate) fn occupy(&self, node: &str) -> String {
        let id = self.on(node).submit(&["--on", node, "--name", node], LONG_JOB);
        eventually("the job has started", || self.starts(node) == 1);
        id
    }
}

/// The item of a JSON list that has the name, or null.
pub(crate) fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().into_iter().flatten().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}

impl Drop for Site {
    fn drop(&mut self) {
        self.machines.sort();
        self.machines.dedup();
        if std::thread::panicking() {
            for machine in &self.machines {
                eprintln!("{machine}:\n{}", self.log(machine));
            }
        }
        self.daemons
            .keys()
            .cloned()
            .collect::<Vec<_>>()
            .iter()
            .for_each(|machine| self.kill(machine));
        self.scratch.write("go", "");
        self.machines.iter().for_each(|machine| anthill_agent::stop_jobs(&self.dir(machine)));
    }
}
