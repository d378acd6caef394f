//! Measures how quickly pages load from a large history.
//!
//! `cargo bench --bench profiles [-- pages|stacks|browser|assessments]`

#![allow(clippy::unwrap_used)]

mod assessments;
mod browser;
mod history;
mod stacks;
#[path = "../peers/swarm.rs"]
#[allow(dead_code, reason = "only the `peers` benchmark reads the agents' tallies")]
mod swarm;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use jiff::Timestamp;
use serde_json::Value;

use history::{JOBS, NODES, WIDE_JOB};

const ANTHILL: &str = env!("CARGO_BIN_EXE_anthill");
const ROUNDS: usize = 11;

struct Cluster(tempfile::TempDir);

impl Cluster {
    fn new() -> Self {
        Self(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap())
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn run(&self, program: &str, arguments: &[&str]) -> String {
        let output = Command::new(program)
            .args(arguments)
            .env("ANTHILL_DIR", self.0.path())
            .output()
            .unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap().trim().into()
    }

    fn status(&self) -> Value {
        serde_json::from_str(&self.run(ANTHILL, &["status", "--json"])).unwrap()
    }

    fn print_memory(&self) {
        let status =
            fs::read_to_string(format!("/proc/{}/status", self.status()["collectors"][0]["pid"]));
        println!(
            "The collector's {}",
            status.unwrap().lines().find(|line| line.starts_with("VmRSS")).unwrap()
        );
    }

    /// Prints how long a whole response takes, the first time and on repeats.
    fn time(&self, what: &str, path: &str, expected: &str) {
        let status = self.status();
        let token = self.run(ANTHILL, &["token"]);
        print_times(what, || {
            let since = Instant::now();
            let mut response = String::new();
            let address = status["collectors"][0]["address"].as_str().unwrap();
            let mut stream = TcpStream::connect(address).unwrap();
            write!(stream, "GET {path} HTTP/1.0\r\nAuthorization: Bearer {token}\r\n\r\n").unwrap();
            let bytes = stream.read_to_string(&mut response).unwrap();
            let took = since.elapsed();
            assert!(&response[9..12] == "200" && response.contains(expected), "{response:.2000}");
            (took, bytes)
        });
    }
}

/// Makes a request several times. `request` returns how long it took, and the size of its answer.
fn print_times(what: &str, request: impl Fn() -> (Duration, usize)) {
    let (first, bytes) = request();
    let mut times: Vec<u128> = (0..ROUNDS).map(|_| request().0.as_millis()).collect();
    times.sort();
    let first = first.as_millis();
    let median = times[ROUNDS / 2];
    let worst = times[ROUNDS - 1];
    let size = bytes / 1000;
    println!("{what:<40} {median} ms, at worst {worst}, at first {first}; {size} kB");
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.run(ANTHILL, &["down"]);
    }
}

fn pages() {
    let cluster = Cluster::new();
    let nodes = NODES.to_string();
    let page = format!("/jobs/{WIDE_JOB}");
    let up = || cluster.run(ANTHILL, &["up", "--detach", "--port", "0", "--nodes", &nodes]);
    let end = Timestamp::now().as_second() - 10;
    let data = cluster.path("collector-1/data");
    up();
    cluster.run(ANTHILL, &["down"]);
    for node in 1..=NODES {
        history::spool(&cluster.path(&format!("node-{node}/spool")), node, end);
    }
    history::record_wide_job(&data, end, false);
    up();
    while cluster.status()["nodes"]
        .as_array()
        .unwrap()
        .iter()
        .any(|node| node["spool_samples"] != 0)
    {
        thread::sleep(Duration::from_secs(2));
    }
    println!("Target: 200 ms for a job of {NODES} nodes and 24 hours");
    cluster.time("Its page, while it runs", &page, "Rank 76 on node-20");
    cluster.run(ANTHILL, &["down"]);
    up();
    cluster.time("Its page, just after a restart", &page, "Rank 76 on node-20");

    cluster.run(ANTHILL, &["down"]);
    history::record_wide_job(&data, end, true);
    let new_year = "2025-01-01T00:00Z".parse::<Timestamp>().unwrap().as_second();
    history::record_a_year(&data, new_year, 1..JOBS + 1, NODES);
    up();
    // The job's summary is stored once, in the background.
    cluster.time("Its data, just after a restart", &format!("/api/v1{page}/profile"), "Rank 76");
    thread::sleep(Duration::from_secs(30));
    cluster.time("Its data", &format!("/api/v1{page}/profile"), "Rank 76 on node-20");
    cluster.time("Its page", &page, "Rank 76 on node-20");
    let zoom = format!("{page}?from={}&to={}", end - 7300, end - 7000);
    cluster.time("Five minutes of it, by the second", &zoom, "Each point covers 1s");

    println!("Target: 1,000 ms with {JOBS} jobs stored");
    let year = "from=2025&to=2026&zone=Europe/Berlin";
    for (what, path, expected) in [
        ("Search, the newest", "/jobs", "run-"),
        ("Search by user and state", "/jobs?user=u7&state=failed", "run-"),
        ("Search that only the oldest matches", "/jobs?name=RUN-0000001", "run-0000001"),
        ("Search by node, with no match", "/jobs?node=nowhere", "No job"),
        ("A year by user", &format!("/api/v1/usage?{year}"), "u499"),
        (
            "A year by node and month",
            &format!("/api/v1/usage?{year}&by=node&every=month"),
            "2025-12",
        ),
        (
            "A year by account and day",
            &format!("/api/v1/usage?{year}&by=account&every=day"),
            "2025-12-31",
        ),
        ("A year's page, by job", &format!("/usage?{year}&by=job"), "run-"),
    ] {
        cluster.time(what, path, expected);
    }
    cluster.print_memory();
}

fn main() {
    let is_asked = |word: &str| env::args().any(|one| one == word);
    let parts: [(&str, fn()); 4] = [
        ("pages", pages),
        ("stacks", stacks::measure),
        ("browser", browser::measure),
        ("assessments", assessments::measure),
    ];
    let runs_all = !parts.iter().any(|(name, _)| is_asked(name));
    for (_, measure) in parts.iter().filter(|(name, _)| runs_all || is_asked(name)) {
        measure();
    }
}
