//! A local cluster in a scratch folder.
//!
//! The system suites set `ANTHILL_TEST_BINARY`, `ANTHILL_TEST_WORKLOAD` and `ANTHILL_TEST_DIR` to
//! run these tests away from the build, and `ANTHILL_TEST_TIER` to the tier that they expect.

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

pub(crate) const MIB: f64 = 1024.0 * 1024.0;
const LOCAL: &str = "cluster";
const DEADLINE: Duration = Duration::from_secs(90);

fn setting(variable: &str, default: &str) -> String {
    env::var(variable).unwrap_or(default.into())
}

pub(crate) static WORKLOAD: LazyLock<String> = LazyLock::new(|| {
    env::var("ANTHILL_TEST_WORKLOAD").unwrap_or_else(|_| {
        let program = format!("{}/workload", env!("CARGO_TARGET_TMPDIR"));
        let (source, draft) = (
            concat!(env!("CARGO_MANIFEST_DIR"), "/tests/workload.c"),
            format!("{program}.{}", std::process::id()),
        );
        assert!(
            Command::new("cc")
                .args(["-O1", "-pthread", "-o", &draft, source])
                .status()
                .unwrap()
                .success()
        );
        fs::rename(draft, &program).unwrap();
        program
    })
});

pub(crate) fn own_name() -> String {
    nix::unistd::User::from_uid(nix::unistd::geteuid()).unwrap().unwrap().name
}

pub(crate) fn now() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

#[track_caller]
pub(crate) fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let since = Instant::now();
    while !holds() {
        assert!(since.elapsed() < DEADLINE, "gave up waiting until {what}");
        thread::sleep(Duration::from_millis(50));
    }
}

pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub(crate) fn number(value: &Value) -> f64 {
    value.as_f64().unwrap_or_else(|| panic!("{value} is not a number"))
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

/// A zombie whose threads have all gone counts as dead.
pub(crate) fn is_alive(pid: u32) -> bool {
    let status = fs::read_to_string(format!("/proc/{pid}/status"));
    status.is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
}

pub(crate) fn kill_dead(pid: u32) {
    signal(pid, Signal::SIGKILL);
    eventually("the process is dead", || !is_alive(pid));
}

/// Seconds must go by for there to be samples to lose.
pub(crate) fn let_seconds_pass(count: f64) -> f64 {
    let until = now() + count;
    eventually("time has passed", || now() >= until);
    now()
}

/// The whole seconds between two readings of our clock. The sample of the last half second may
/// not have been taken yet.
pub(crate) fn seconds_within(from: f64, to: f64) -> Vec<i64> {
    (from.ceil() as i64..=(to - 0.5).floor() as i64).collect()
}

#[track_caller]
pub(crate) fn succeeded(output: Output) -> String {
    assert!(output.status.success(), "{}: {}", output.status, text(&output.stderr));
    text(&output.stdout)
}

/// Asserts one line of explanation and nothing else, and returns it.
#[track_caller]
pub(crate) fn refused(output: Output, status: i32) -> String {
    let complaint = text(&output.stderr);
    assert_eq!(output.status.code(), Some(status), "{complaint}");
    assert_eq!(
        (complaint.lines().count(), text(&output.stdout)),
        (1, String::new()),
        "{complaint}"
    );
    complaint
}

pub(crate) struct Cluster {
    scratch: Arc<TempDir>,
    /// What `ANTHILL_DIR` names, within the scratch folder.
    dir: String,
}

impl Cluster {
    pub(crate) fn stopped() -> Self {
        // Not /tmp, which may be memory.
        let scratch =
            tempfile::tempdir_in(setting("ANTHILL_TEST_DIR", env!("CARGO_TARGET_TMPDIR"))).unwrap();
        fs::set_permissions(&scratch, fs::Permissions::from_mode(0o1777)).unwrap();
        Self { scratch: scratch.into(), dir: LOCAL.into() }
    }

    /// The same commands, as they run on an enrolled machine that shares the scratch folder.
    pub(crate) fn machine(&self, name: &str) -> Self {
        Self { scratch: self.scratch.clone(), dir: name.into() }
    }

    /// One node with four CPUs, whatever the machine has.
    pub(crate) fn start() -> Self {
        Self::start_with(&["--cpus", "4"])
    }

    pub(crate) fn start_with(options: &[&str]) -> Self {
        let cluster = Self::stopped();
        cluster.ok(&[&["up", "--detach", "--port", "0"], options].concat());
        if let Ok(tier) = env::var("ANTHILL_TEST_TIER") {
            assert_eq!(cluster.json(&["nodes"])[0]["containment"], tier);
        }
        cluster
    }

    /// In the folder that commands and jobs run in.
    pub(crate) fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.scratch.path().join(name)
    }

    pub(crate) fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub(crate) fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    /// Makes any folders too, and never shows a reader half of it.
    pub(crate) fn replace(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        self.write("draft", content);
        fs::rename(self.path("draft"), self.path(name)).unwrap();
    }

    /// Gives the daemons of `machine` a sensor that reads `NAME.prom` each second.
    pub(crate) fn add_gauge(&self, machine: &str, name: &str) {
        let (file, user) = (self.path(format!("{name}.prom")), own_name());
        let sensor = format!(
            "[sensors.{name}]\ncommand = ['/bin/cat', {file:?}]\ninterval = 1\nuser = '{user}'"
        );
        self.replace(&format!("{machine}/plugins/{name}.toml"), sensor);
    }

    #[track_caller]
    pub(crate) fn add_reaction(&self, name: &str, source: &str) {
        self.write(&format!("{name}.rhai"), source);
        self.ok(&["plugin", "add", &format!("{name}.rhai")]);
    }

    /// The newest alert with this id, or null.
    pub(crate) fn alert(&self, id: &str) -> Value {
        let alerts = self.try_json(&["alerts", "--all"]);
        alerts
            .as_array()
            .into_iter()
            .flatten()
            .rfind(|alert| alert["id"] == id)
            .cloned()
            .unwrap_or_default()
    }

    /// Until its actions are these, each as `ACTION OUTCOME`.
    #[track_caller]
    pub(crate) fn await_actions(&self, id: &str, wanted: &str) -> Value {
        eventually(&format!("the actions of {id} are: {wanted}"), || {
            let (alert, word) =
                (self.alert(id), |value: &Value| value.as_str().unwrap().to_owned());
            let actions = alert["actions"].as_array().into_iter().flatten();
            let actions: Vec<_> = actions
                .map(|one| format!("{} {}", word(&one["action"]), word(&one["outcome"])))
                .collect();
            actions.join(", ") == wanted
        });
        self.alert(id)
    }

    /// The newest value of each series, by its labels' values.
    pub(crate) fn latest(&self, query: &[&str]) -> BTreeMap<String, f64> {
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
    pub(crate) fn pid_in(&self, name: &str) -> u32 {
        eventually("the job has written a pid", || self.read(name).ends_with('\n'));
        self.read(name).trim().parse().unwrap()
    }

    /// A shell in which `$ANTHILL` is the binary.
    pub(crate) fn shell(&self, script: &str) -> Command {
        let mut command = self.in_scratch("sh");
        command.args(["-c", script]).env("ANTHILL", Self::binary());
        command
    }

    /// The same, with Slurm's commands as links to the binary.
    pub(crate) fn slurm_shell(&self, script: &str) -> Command {
        if !self.path("links").exists() {
            self.ok(&["slurm-links", "links"]);
        }
        let mut command = self.shell(script);
        command.env("PATH", format!("{}:{}", self.path("links").display(), setting("PATH", "")));
        command
    }

    /// Builds one of the project's C files into the scratch folder.
    pub(crate) fn compile(&self, compiler: &str, source: &str, program: &str) {
        let source = format!("{}/{source}", env!("CARGO_MANIFEST_DIR"));
        succeeded(
            self.shell(&format!("{compiler} -O2 -Wall -Werror -o {program} '{source}'"))
                .output()
                .unwrap(),
        );
    }

    /// One of the scripts in `examples/kmers`, with its arguments.
    pub(crate) fn count_kmers(&self, script: &str) -> String {
        let _ = std::os::unix::fs::symlink(Self::binary(), self.path("anthill"));
        let examples = concat!(env!("CARGO_MANIFEST_DIR"), "/examples/kmers");
        let mut shell = self.shell(&format!("PATH=$PWD:$PATH '{examples}'/{script}"));
        shell.envs([("OMPI_ALLOW_RUN_AS_ROOT", "1"), ("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1")]);
        shell.envs([("MPIRUN", "mpirun.openmpi"), ("OMPI_MCA_pml", "ob1")]);
        succeeded(shell.output().unwrap())
    }

    /// One of the scripts in `tests/system/clients`, with the libraries that it needs.
    pub(crate) fn client(&self, library: &str) -> Command {
        let mut command = self.in_scratch("timeout");
        let python = format!("{}/bin/python", env::var("ANTHILL_TEST_CLIENTS").unwrap());
        let script =
            format!("{}/tests/system/clients/with_{library}.py", env!("CARGO_MANIFEST_DIR"));
        command.args(["120", &python, &script]);
        command
    }

    pub(crate) fn binary() -> String {
        setting("ANTHILL_TEST_BINARY", env!("CARGO_BIN_EXE_anthill"))
    }

    pub(crate) fn in_scratch(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.scratch.path()).env("ANTHILL_DIR", self.path(&self.dir));
        command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
        command
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = self.in_scratch(&Self::binary());
        command.args(arguments);
        command
    }

    pub(crate) fn output(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    #[track_caller]
    pub(crate) fn ok(&self, arguments: &[&str]) -> String {
        succeeded(self.output(arguments))
    }

    #[track_caller]
    pub(crate) fn json(&self, arguments: &[&str]) -> Value {
        serde_json::from_str(&self.ok(&[arguments, &["--json"]].concat())).unwrap()
    }

    #[track_caller]
    pub(crate) fn submit(&self, options: &[&str], script: &str) -> String {
        self.ok(&[&["submit"], options, &["--", "sh", "-c", script]].concat()).trim().to_owned()
    }

    /// `command` has its words separated by spaces.
    #[track_caller]
    pub(crate) fn refuses(&self, command: &str, status: i32, cause: &str) {
        let complaint = refused(self.output(&command.split(' ').collect::<Vec<_>>()), status);
        assert!(complaint.contains(cause), "`{command}` said: {complaint}");
    }

    /// The JSON, or null while the command fails.
    pub(crate) fn try_json(&self, arguments: &[&str]) -> Value {
        serde_json::from_slice(&self.output(&[arguments, &["--json"]].concat()).stdout)
            .unwrap_or_default()
    }

    /// Those of `seconds` in which the node does not have exactly one sample.
    pub(crate) fn amiss(&self, node: &str, seconds: &[i64]) -> Vec<i64> {
        let from = seconds[0].to_string();
        let series = self.try_json(&["query", "samples", "--node", node, "--from", &from]);
        let points: Vec<(i64, Option<f64>)> =
            serde_json::from_value(series[0]["points"].clone()).unwrap_or_default();
        seconds.iter().copied().filter(|&second| !points.contains(&(second, Some(1.0)))).collect()
    }

    /// `command` has its words separated by spaces.
    #[track_caller]
    pub(crate) fn says(&self, command: &str) -> String {
        self.ok(&command.split(' ').collect::<Vec<_>>()).trim().to_owned()
    }

    pub(crate) fn submit_workload(&self, options: &[&str], habit: &str, amount: &str) -> String {
        self.ok(&[&["submit"], options, &["--", &WORKLOAD, habit, amount]].concat())
            .trim()
            .to_owned()
    }

    pub(crate) fn job(&self, id: &str) -> Value {
        self.json(&["job", id])
    }

    pub(crate) fn await_state(&self, id: &str, state: &str) {
        eventually(&format!("job {id} is {state}"), || self.job(id)["state"] == state);
    }

    /// Waits for the job to end, and checks that `wait` agrees about how.
    pub(crate) fn finished(&self, id: &str) -> Value {
        let mut wait = self.command(&["wait", id]).spawn().unwrap();
        eventually(&format!("job {id} has ended"), || wait.try_wait().unwrap().is_some());
        let completed = wait.wait().unwrap().success();
        let job = self.job(id);
        assert_eq!(completed, job["state"] == "completed", "{job}");
        job
    }

    /// `kind` is `collectors` or `nodes`.
    pub(crate) fn pid(&self, kind: &str) -> u32 {
        number(&self.json(&["status"])[kind][0]["pid"]) as u32
    }

    pub(crate) fn kill_daemons(&self) {
        [self.pid("nodes"), self.pid("collectors")].into_iter().for_each(kill_dead);
    }

    /// The first series' points. A job that has yet to start has no series.
    pub(crate) fn points(&self, query: &[&str]) -> Vec<(i64, Option<f64>)> {
        let series = self.json(&[&["query"], query].concat());
        let points = |one: &Value| serde_json::from_value(one["points"].clone()).unwrap();
        series.get(0).map_or(Vec::new(), points)
    }

    /// The live processes whose command line names this cluster's folder.
    pub(crate) fn processes(&self) -> Vec<String> {
        let all = fs::read_dir("/proc").unwrap().flatten();
        let lines = all.filter_map(|entry| fs::read(entry.path().join("cmdline")).ok());
        let dir = self.scratch.path().to_str().unwrap();
        lines.map(|line| text(&line)).filter(|line| line.contains(dir)).collect()
    }

    pub(crate) fn address(&self) -> String {
        let status = self.json(&["status"]);
        let collector =
            crate::site::named(&status["collectors"], status["answered_by"].as_str().unwrap());
        collector["address"].as_str().unwrap().into()
    }

    pub(crate) fn bearer(&self) -> String {
        format!("Authorization: Bearer {}", self.ok(&["token"]).trim())
    }

    /// The body of a page or a route.
    #[track_caller]
    pub(crate) fn get(&self, path: &str) -> String {
        let (status, response) = self.http(&format!("GET {path}"), &self.bearer());
        assert_eq!(status, 200, "{path}: {response}");
        response.split_once("\r\n\r\n").unwrap().1.into()
    }

    /// `request` is a method and a path. Returns the status and the whole response.
    pub(crate) fn http(&self, request: &str, header: &str) -> (u16, String) {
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
        if self.dir != LOCAL {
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
