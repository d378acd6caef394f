//! The test harness: a local cluster in a scratch directory.
//!
//! The system suites set `ANTHILL_TEST_BINARY`, `ANTHILL_TEST_WORKLOAD` and `ANTHILL_TEST_DIR` to
//! run these tests away from the build tree, and `ANTHILL_TEST_TIER` to the containment tier that
//! they expect.

use std::collections::BTreeMap;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, Instant, SystemTime};
use std::{env, fs, thread};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const MIB: f64 = 1024.0 * 1024.0;
const LOCAL_CLUSTER_DIR: &str = "cluster";
const WAIT_TIMEOUT: Duration = Duration::from_secs(90);

/// The repository's root directory.
pub(crate) const REPOSITORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");

/// The directory that Cargo creates for the temporary files of tests and benchmarks.
fn target_tmp() -> String {
    let program = env::current_exe().unwrap();
    format!("{}/tmp", program.ancestors().nth(3).unwrap().display())
}

/// The `anthill` binary that was built with this test or benchmark, which runs from `deps/` beside it.
fn built_binary() -> String {
    let program = env::current_exe().unwrap();
    format!("{}/anthill", program.ancestors().nth(2).unwrap().display())
}

pub static WORKLOAD: LazyLock<String> = LazyLock::new(|| {
    env::var("ANTHILL_TEST_WORKLOAD").unwrap_or_else(|_| {
        let program = format!("{}/workload", target_tmp());
        let source = format!("{REPOSITORY}/tests/workload.c");
        let draft = format!("{program}.{}", std::process::id());
        assert!(
            Command::new("cc")
                .args(["-O1", "-pthread", "-o", &draft, &source])
                .status()
                .unwrap()
                .success()
        );
        fs::rename(draft, &program).unwrap();
        program
    })
});

pub fn current_user_name() -> String {
    nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name
}

pub fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

/// Polls until `holds` is true, and fails the test after a timeout.
#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let since = Instant::now();
    while !holds() {
        assert!(since.elapsed() < WAIT_TIMEOUT, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// Returns whether a process is alive. A zombie whose other threads have all exited counts as dead.
pub fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
}

pub fn kill_and_wait(pid: u32) {
    signal(pid, Signal::SIGKILL);
    eventually("the process is dead", || !is_alive(pid));
}

/// Sleeps for `count` seconds, and returns the time. Use it only where real time must pass, such as
/// for samples to be taken.
pub fn let_seconds_pass(count: f64) -> f64 {
    let until = now() + count;
    eventually("time has passed", || now() >= until);
    now()
}

/// Returns the whole seconds between two readings of the clock. The last half second is left out,
/// since its sample may not have been taken yet.
pub fn seconds_within(from: f64, to: f64) -> Vec<i64> {
    (from.ceil() as i64..=(to - 0.5).floor() as i64).collect()
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, text(&output.stderr));
    text(&output.stdout)
}

/// Asserts that a command failed with `status` and printed only one line of explanation, and
/// returns that line.
#[track_caller]
pub fn refused(output: Output, status: i32) -> String {
    let stderr = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{stderr}");
    assert_eq!((stderr.lines().count(), text(&output.stdout)), (1, String::new()), "{stderr}");
    stderr
}

pub struct Cluster {
    scratch: Arc<TempDir>,
    /// The directory that `ANTHILL_DIR` names, within the scratch directory.
    dir: String,
}

impl Cluster {
    pub fn stopped() -> Self {
        // Avoid /tmp, which may be held in memory.
        let scratch =
            tempfile::tempdir_in(env::var("ANTHILL_TEST_DIR").unwrap_or_else(|_| target_tmp()))
                .unwrap();
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o1777)).unwrap();
        Self { scratch: scratch.into(), dir: LOCAL_CLUSTER_DIR.into() }
    }

    /// Returns a handle whose commands run as on the enrolled machine `name`, in the same scratch
    /// directory.
    pub fn machine(&self, name: &str) -> Self {
        Self { scratch: self.scratch.clone(), dir: name.into() }
    }

    /// Starts a cluster of one node that offers four CPUs, whatever the machine has.
    pub fn start() -> Self {
        Self::start_with(&["--cpus", "4"])
    }

    pub fn start_with(options: &[&str]) -> Self {
        let cluster = Self::stopped();
        cluster.ok(&[&["up", "--detach", "--port", "0"], options].concat());
        if let Ok(tier) = env::var("ANTHILL_TEST_TIER") {
            assert_eq!(cluster.json(&["nodes"])[0]["containment"], tier);
        }
        cluster
    }

    /// Returns a path in the scratch directory, in which commands and jobs run.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Writes a file atomically, creating its parent directories.
    pub fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.write("draft", content);
        fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    /// Gives the daemons of `machine` a sensor that reads `NAME.prom` each second.
    pub fn add_gauge(&self, machine: &str, name: &str) {
        let file = self.path(format!("{name}.prom"));
        let user = current_user_name();
        let sensor = format!(
            "[sensors.{name}]\ncommand = ['/bin/cat', {file:?}]\ninterval = 1\nuser = '{user}'"
        );
        self.replace(&format!("{machine}/plugins/{name}.toml"), sensor);
    }

    #[track_caller]
    pub fn add_reaction(&self, name: &str, source: &str) {
        self.write(&format!("{name}.rhai"), source);
        self.ok(&["plugin", "add", &format!("{name}.rhai")]);
    }

    /// Returns the newest alert with this id, or null.
    pub fn alert(&self, id: &str) -> Value {
        let alerts = self.try_json(&["alerts", "--all"]);
        alerts
            .as_array()
            .into_iter()
            .flatten()
            .rfind(|alert| alert["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    /// Waits until an alert's actions are `wanted`, which lists each as `ACTION OUTCOME`.
    #[track_caller]
    pub fn await_actions(&self, id: &str, wanted: &str) -> Value {
        eventually(&format!("the actions of {id} are: {wanted}"), || {
            let alert = self.alert(id);
            let word = |value: &Value| value.as_str().unwrap().to_owned();
            let actions = alert["actions"].as_array().into_iter().flatten();
            let actions: Vec<_> = actions
                .map(|one| format!("{} {}", word(&one["action"]), word(&one["outcome"])))
                .collect();
            actions.join(", ") == wanted
        });
        self.alert(id)
    }

    /// Returns the newest value of each series, keyed by its label values.
    pub fn latest(&self, query: &[&str]) -> BTreeMap<String, f64> {
        let all = self.try_json(&[&["query"], query].concat());
        let newest = all.as_array().into_iter().flatten().filter_map(|series| {
            let labels: Vec<_> =
                series["labels"].as_object()?.values().filter_map(Value::as_str).collect();
            Some((
                labels.join(" "),
                series["points"].as_array()?.iter().rev().find_map(|point| point[1].as_f64())?,
            ))
        });
        newest.collect()
    }

    /// Waits for a job to write a pid to a file.
    pub fn pid_in(&self, name: &str) -> u32 {
        eventually("the job has written a pid", || self.read(name).ends_with('\n'));
        self.read(name).trim().parse().unwrap()
    }

    /// Returns a shell command in which `$ANTHILL` is the binary.
    pub fn shell(&self, script: &str) -> Command {
        let mut command = self.in_scratch("sh");
        command.args(["-c", script]).env("ANTHILL", Self::binary());
        command
    }

    /// Like `shell`, but with Slurm's commands on the `PATH` as links to the binary.
    pub fn slurm_shell(&self, script: &str) -> Command {
        if !self.path("links").exists() {
            self.ok(&["slurm-links", "links"]);
        }
        let mut command = self.shell(script);
        command.env(
            "PATH",
            format!("{}:{}", self.path("links").display(), env::var("PATH").unwrap_or_default()),
        );
        command
    }

    /// Compiles one of the project's C files into the scratch directory.
    pub fn compile(&self, compiler: &str, source: &str, program: &str) {
        let source = format!("{REPOSITORY}/{source}");
        succeeded(
            self.shell(&format!("{compiler} -O2 -Wall -Werror -o {program} '{source}'"))
                .output()
                .unwrap(),
        );
    }

    /// Runs one of the scripts in `examples/kmers`. `script` includes its arguments.
    pub fn count_kmers(&self, script: &str) -> String {
        let _ = std::os::unix::fs::symlink(Self::binary(), self.path("anthill"));
        let examples = format!("{REPOSITORY}/examples/kmers");
        let mut shell = self.shell(&format!("PATH=$PWD:$PATH '{examples}'/{script}"));
        shell.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
        shell.envs([("MPIRUN", "mpirun.openmpi"), ("OMPI_MCA_pml", "ob1")]);
        succeeded(shell.output().unwrap())
    }

    /// Returns a command that runs one of the scripts in `tests/system/clients`, with the libraries
    /// that it needs.
    pub fn client(&self, library: &str) -> Command {
        let mut command = self.in_scratch("timeout");
        let python = format!("{}/bin/python", env::var("ANTHILL_TEST_CLIENTS").unwrap());
        let script = format!("{REPOSITORY}/tests/system/clients/with_{library}.py");
        command.args(["120", &python, &script]);
        command
    }

    #[track_caller]
    pub fn await_reason(&self, id: &str, reason: &str) {
        eventually(&format!("job {id} is {reason}"), || self.job(id)["reason"] == reason);
    }

    pub fn slurm(&self, script: &str) -> Output {
        self.slurm_shell(script).output().unwrap()
    }

    #[track_caller]
    pub fn run_slurm(&self, script: &str) -> String {
        succeeded(self.slurm(script)).trim_end().into()
    }

    pub fn binary() -> String {
        env::var("ANTHILL_TEST_BINARY").unwrap_or_else(|_| built_binary())
    }

    /// Gives this machine its own binary, `bin/MACHINE/anthill`, by moving a copy of `binary` over
    /// any earlier one.
    pub fn install(&self, binary: &str) {
        let script = r#"mkdir -p "$1" && cp "$0" "$1/next" && mv "$1/next" "$1/anthill""#;
        let dir = format!("bin/{}", self.dir);
        succeeded(self.shell(script).args([binary, &dir]).output().unwrap());
    }

    /// The binary that this machine's daemon and commands run.
    pub(crate) fn installed_binary(&self) -> String {
        let own = self.path(format!("bin/{}/anthill", self.dir));
        if own.exists() { own.display().to_string() } else { Self::binary() }
    }

    pub fn in_scratch(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.scratch.path()).env("ANTHILL_DIR", self.path(&self.dir));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.in_scratch(&self.installed_binary());
        command.args(arguments);
        command
    }

    pub fn output(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    #[track_caller]
    pub fn ok(&self, arguments: &[&str]) -> String {
        succeeded(self.output(arguments))
    }

    #[track_caller]
    pub fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub fn submit(&self, options: &[&str], script: &str) -> String {
        self.ok(&[&["submit"], options, &["--", "sh", "-c", script]].concat()).trim().to_owned()
    }

    /// Asserts that `command`, split at spaces, fails with `status` and a message that contains
    /// `cause`.
    #[track_caller]
    pub fn refuses(&self, command: &str, status: i32, cause: &str) {
        let stderr = refused(self.output(&command.split(' ').collect::<Vec<_>>()), status);
        assert!(stderr.contains(cause), "`{command}` said: {stderr}");
    }

    /// Returns a command's JSON output, or null if it fails.
    pub fn try_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_slice(&self.output(&[arguments, &["--json"]].concat()).stdout)
            .unwrap_or_default()
    }

    /// Returns those of `seconds` in which the node does not have exactly one sample.
    pub fn missing_samples(&self, node: &str, seconds: &[i64]) -> Vec<i64> {
        let from = seconds[0].to_string();
        let series = self.try_json(&["query", "samples", "--node", node, "--from", &from]);
        let points: Vec<(i64, Option<f64>)> =
            serde_json::from_value(series[0]["points"].clone()).unwrap_or_default();
        seconds.iter().copied().filter(|&second| !points.contains(&(second, Some(1.0)))).collect()
    }

    /// Runs `command`, split at spaces, asserts that it succeeds, and returns its trimmed output.
    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.ok(&command.split(' ').collect::<Vec<_>>()).trim().to_owned()
    }

    pub fn submit_workload(&self, options: &[&str], workload: &str, amount: &str) -> String {
        self.ok(&[&["submit"], options, &["--", &WORKLOAD, workload, amount]].concat())
            .trim()
            .to_owned()
    }

    pub fn job(&self, id: &str) -> Value {
        self.json(&["job", id])
    }

    pub fn await_state(&self, id: &str, state: &str) {
        eventually(&format!("job {id} is {state}"), || self.job(id)["state"] == state);
    }

    /// Waits for a job to end and returns it, after checking that the exit status of `wait` agrees
    /// with its state.
    pub fn finished(&self, id: &str) -> Value {
        let mut wait = self.command(&["wait", id]).spawn().unwrap();
        eventually(&format!("job {id} has ended"), || wait.try_wait().unwrap().is_some());
        let completed = wait.wait().unwrap().success();
        let job = self.job(id);
        assert_eq!(completed, job["state"] == "completed", "{job}");
        job
    }

    /// Returns the pid of the first daemon of a kind, which is `collectors` or `nodes`.
    pub fn pid(&self, kind: &str) -> u32 {
        number(&self.json(&["status"])[kind][0]["pid"]) as u32
    }

    pub fn kill_daemons(&self) {
        [self.pid("nodes"), self.pid("collectors")].into_iter().for_each(kill_and_wait);
    }

    /// Returns the points of a query's first series, or none if there is no series, as for a job
    /// that has not started.
    pub fn points(&self, query: &[&str]) -> Vec<(i64, Option<f64>)> {
        let series = self.json(&[&["query"], query].concat());
        let points = |one: &Value| serde_json::from_value(one["points"].clone()).unwrap();
        series.get(0).map_or(Vec::new(), points)
    }

    /// Returns the command lines of the live processes that name this cluster's directory.
    pub fn processes(&self) -> Vec<String> {
        let all = fs::read_dir("/proc").unwrap().flatten();
        let lines = all.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
        let dir = self.scratch.path().to_str().unwrap();
        lines.map(|line| text(&line)).filter(|line| line.contains(dir)).collect()
    }

    pub fn address(&self) -> String {
        let status = self.json(&["status"]);
        let collector = named(&status["collectors"], status["answered_by"].as_str().unwrap());
        collector["address"].as_str().unwrap().into()
    }

    pub fn bearer(&self) -> String {
        format!("Authorization: Bearer {}", self.ok(&["token"]).trim())
    }

    /// Fetches a page or an API route, asserts success, and returns the body.
    #[track_caller]
    pub fn get(&self, path: &str) -> String {
        let (status, response) = self.http(&format!("GET {path}"), &self.bearer());
        assert_eq!(status, 200, "{path}: {response}");
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    /// Sends an HTTP request, given as a method and a path. Returns the status and the whole
    /// response.
    pub fn http(&self, request: &str, header: &str) -> (u16, String) {
        let mut stream = TcpStream::connect(self.address()).unwrap();
        let header = if header.is_empty() { "Accept: */*" } else { header };
        write!(stream, "{request} HTTP/1.0\r\n{header}\r\n\r\n").unwrap();
        let mut response = String::new();
        stream.read_to_string(&mut response).unwrap();
        (response[9..12].parse().unwrap(), response)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if self.dir != LOCAL_CLUSTER_DIR {
            return;
        }
        let down = self.output(&["down"]);
        if thread::panicking() {
            for daemon in ["collector-1", "node-1"] {
                eprintln!("{daemon}:\n{}", self.read(&format!("cluster/{daemon}/daemon.log")));
            }
        } else {
            succeeded(down);
            eventually("no process of the cluster is left", || self.processes().is_empty());
        }
    }
}

/// Returns the item of a JSON list that has this name, or null.
pub fn named<'a>(list: &'a Value, name: &str) -> &'a Value {
    list.as_array().into_iter().flatten().find(|item| item["name"] == name).unwrap_or(&Value::Null)
}
