//! Measures how soon samples and submissions flow again after a collector is killed, and how long
//! an hour's backlog takes to catch up.
//!
//! `cargo bench --bench failover [-- ROUNDS]`

#![allow(clippy::unwrap_used)]

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anthill_protocol::RandomId;
use anthill_protocol::encoding::{codec, disk};
use anthill_protocol::telemetry::metric;
use anthill_protocol::telemetry::sample::{Encoder, Sample};
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const BACKLOG_SECONDS: i64 = 3600;
const BACKLOG_SERIES: usize = 350;

struct Cluster(tempfile::TempDir);

impl Cluster {
    /// Runs a command and parses its output, or returns null if it fails.
    fn json(&self, arguments: &[&str]) -> Value {
        let mut command = Command::new(env!("CARGO_BIN_EXE_anthill"));
        command
            .arg("--json")
            .args(arguments)
            .env("ANTHILL_DIR", self.0.path())
            .stderr(Stdio::null());
        serde_json::from_slice(&command.output().unwrap().stdout).unwrap_or_default()
    }

    /// How many of the node's samples the collector shows in the hour that starts at `from`.
    fn samples(&self, collector: &str, node: &str, from: i64) -> f64 {
        let to = (from + BACKLOG_SECONDS).to_string();
        let from = from.to_string();
        let range = ["--from", &from, "--to", &to, "--interval", "1h"];
        let series = self.json(
            &[&["query", "samples", "--collector", collector, "--node", node], &range[..]].concat(),
        );
        series[0]["points"][0][1].as_f64().unwrap_or(0.0)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.json(&["down"]);
    }
}

fn seconds_until(since: Instant, mut holds: impl FnMut() -> bool) -> f64 {
    while !holds() {
        assert!(since.elapsed() < Duration::from_secs(120), "gave up");
        thread::sleep(Duration::from_millis(25));
    }
    since.elapsed().as_secs_f64()
}

fn kill_daemon(machine: &Value) {
    kill(Pid::from_raw(machine["pid"].as_i64().unwrap() as i32), Signal::SIGKILL).unwrap();
}

/// Kills the leader, or else node-1's collector, through which requests go. Returns the seconds
/// until a new sample from each of its agents is visible, and the seconds until a job is accepted.
fn fail_over(cluster: &Cluster, wants_leader: bool) -> Option<[f64; 2]> {
    cluster.json(&["up", "--detach"]);
    let mut status = cluster.json(&["status"]);
    let victim = if wants_leader {
        status["leader"].clone()
    } else {
        status["nodes"][0]["collector"].clone()
    };
    // Agents take a few seconds to return to a collector that has restarted.
    let settled = Instant::now() + Duration::from_secs(14);
    let agents_of = |status: &Value| -> Vec<String> {
        let nodes =
            status["nodes"].as_array().unwrap().iter().filter(|node| node["collector"] == victim);
        nodes.map(|node| node["name"].as_str().unwrap().into()).collect()
    };
    while agents_of(&status).is_empty() && Instant::now() < settled {
        thread::sleep(Duration::from_millis(500));
        status = cluster.json(&["status"]);
    }
    let agents = agents_of(&status);
    let collectors = status["collectors"].as_array().unwrap();
    let survivor = collectors.iter().find(|one| one["name"] != victim)?["name"].as_str()?;
    agents.first()?;
    // Kill at a random point in the second, since that affects how soon an agent notices.
    thread::sleep(Duration::from_millis(fastrand::u64(..1000)));
    kill_daemon(collectors.iter().find(|one| one["name"] == victim)?);
    let since = Instant::now();
    let second = Timestamp::now().as_second() + 1;
    Some(thread::scope(|scope| {
        let submission = scope
            .spawn(|| seconds_until(since, || !cluster.json(&["submit", "--", "true"]).is_null()));
        let samples = seconds_until(since, || {
            agents.iter().all(|node| cluster.samples(survivor, node, second) > 0.0)
        });
        [samples, submission.join().unwrap()]
    }))
}

/// Fills a spool with counters that rise at random, and returns its size in bytes.
fn write_backlog(spool: &Path, from: i64) -> usize {
    let mut encoder = Encoder::new(RandomId::generate());
    let mut totals = [0; BACKLOG_SERIES];
    let mut chunks: Vec<Vec<u8>> = Vec::new();
    for second in from - 1..from + BACKLOG_SECONDS {
        for total in totals.iter_mut() {
            *total += fastrand::i64(0..100_000);
        }
        let values = totals
            .iter()
            .enumerate()
            .map(|(n, &total)| (metric::DISK_READ.labelled("device", n), total));
        let frame =
            encoder.encode(Sample { second, clock_ms: 1000 * second, values: values.collect() });
        chunks.extend((frame.index == 0).then(Vec::new));
        disk::put_record(chunks.last_mut().unwrap(), &codec::encode_compact(&frame));
    }
    for (number, chunk) in (1_000_000_u64..).zip(&chunks) {
        fs::write(spool.join(format!("{number:012}")), chunk).unwrap();
    }
    chunks.iter().map(Vec::len).sum()
}

/// The seconds from an agent's start until its backlog is safe and can be read.
fn catch_up(cluster: &Cluster, round: i64) -> (f64, usize) {
    cluster.json(&["up", "--detach"]);
    kill_daemon(&cluster.json(&["status"])["nodes"][0]);
    let from = Timestamp::now().as_second() - (2 + 2 * round) * BACKLOG_SECONDS;
    let bytes = write_backlog(&cluster.0.path().join("node-1/spool"), from);
    let since = Instant::now();
    cluster.json(&["up", "--detach"]);
    let is_done = || {
        cluster.json(&["status"])["nodes"][0]["spool_samples"] == 0
            && cluster.samples("collector-1", "node-1", from) == BACKLOG_SECONDS as f64
    };
    (seconds_until(since, is_done), bytes)
}

fn report(what: &str, target_seconds: u32, mut seconds: Vec<f64>) {
    seconds.sort_by(f64::total_cmp);
    let median = seconds[seconds.len() / 2];
    let worst = seconds[seconds.len() - 1];
    let rounds = seconds.len();
    println!(
        "{what:<44} median {median:.1} s, worst {worst:.1} s of {rounds}; target {target_seconds} s"
    );
}

fn main() {
    let rounds: usize = std::env::args().skip(1).find_map(|word| word.parse().ok()).unwrap_or(10);
    let cluster = Cluster(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    assert!(
        !cluster
            .json(&["up", "--detach", "--port", "0", "--collectors", "3", "--nodes", "8"])
            .is_null()
    );
    for (victim, wants_leader) in [("the leader", true), ("the submitter's collector", false)] {
        let times: Vec<[f64; 2]> = std::iter::repeat_with(|| fail_over(&cluster, wants_leader))
            .flatten()
            .take(rounds)
            .collect();
        report(
            &format!("Samples, without {victim}"),
            5,
            times.iter().map(|time| time[0]).collect(),
        );
        report(
            &format!("Submissions, without {victim}"),
            5,
            times.iter().map(|time| time[1]).collect(),
        );
    }
    let (seconds, bytes): (Vec<f64>, Vec<usize>) =
        (0..3).map(|round| catch_up(&cluster, round)).unzip();
    report(
        &format!("An hour of {BACKLOG_SERIES} series, {:.1} MB", bytes[0] as f64 / 1e6),
        30,
        seconds,
    );
}
