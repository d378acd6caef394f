//! Measures what twenty reactions over 2,000 nodes cost a collector, and what the equivalent rules
//! cost Prometheus.
//!
//! Each daemon is measured alternately with and without them, while the same samples keep arriving.

#![allow(clippy::unwrap_used)]

mod conditions;

use std::io::{Read, Write};
use std::net::TcpListener;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anthill_protocol::node::{Digest, Inventory};
use anthill_protocol::rpc::message::{Hello, StreamHeader, Upload};
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_protocol::{Address, RandomId, Revision, Role};
use anthill_transport::link::{self, Endpoint};
use anthill_transport::tls::authority::Authority;
use jiff::Timestamp;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use serde_json::{Value, json};

const NODES: usize = 2000;
const ROUNDS: usize = 3;
/// How long to wait before measuring, so that the conditions' time windows have filled.
const WARM_UP_TIME: Duration = Duration::from_secs(12);
const MEASUREMENT_TIME: Duration = Duration::from_secs(10);
const STREAM_SECONDS: i64 = 600;

struct Daemon(Child);

impl Drop for Daemon {
    fn drop(&mut self) {
        self.0.kill().and_then(|()| self.0.wait()).unwrap();
    }
}

impl Daemon {
    fn start(command: &mut Command) -> Option<Self> {
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn().ok().map(Self)
    }

    fn pid(&self) -> Pid {
        Pid::from_raw(self.0.id() as i32)
    }

    /// Prints the daemon's share of a core without the conditions, and how much they add. Returns
    /// what they add.
    fn compare(&self, name: &str, switch: impl Fn(bool)) -> f64 {
        let cpu_time = || Duration::from(clock_getcpuclockid(self.pid()).unwrap().now().unwrap());
        let share = |is_on| {
            switch(is_on);
            thread::sleep(if is_on { WARM_UP_TIME } else { WARM_UP_TIME / 4 });
            let before = cpu_time();
            let since = Instant::now();
            thread::sleep(MEASUREMENT_TIME);
            100.0 * (cpu_time() - before).as_secs_f64() / since.elapsed().as_secs_f64()
        };
        let mut rounds: Vec<(f64, f64)> = (0..ROUNDS)
            .map(|_| (share(false), share(true)))
            .map(|(off, on)| (on - off, off))
            .collect();
        rounds.sort_by(|a, b| a.0.total_cmp(&b.0));
        let (added, base) = rounds[ROUNDS / 2];
        let least = rounds[0].0;
        let most = rounds[ROUNDS - 1].0;
        println!(
            "{name}: {added:.1}% of a core ({least:.1} to {most:.1}), on top of {base:.1}% for taking the samples in"
        );
        added
    }
}

fn frames(start: i64) -> Vec<Frame> {
    let mut encoder = Encoder::new(RandomId::generate());
    let series = conditions::series();
    let mut last = vec![0; series.len()];
    let frames = (start..start + STREAM_SECONDS).map(|second| {
        for ((key, noise), last) in series.iter().zip(&mut last) {
            *last = conditions::next(key, *noise, *last);
        }
        let values = series.iter().map(|(key, _)| key.clone()).zip(last.iter().copied()).collect();
        encoder.encode(Sample { second, clock_ms: 1000 * second, values })
    });
    frames.collect()
}

/// A simulated agent that speaks the real protocol, and sends each frame at its own second.
async fn agent(endpoint: Endpoint, collector: Address, frames: Arc<Vec<Frame>>) {
    let (connection, _) = endpoint.connect(&collector).await.unwrap();
    let (mut reports, _orders) = connection.open_bi().await.unwrap();
    let inventory = Inventory {
        offered_cpus: 64,
        boot: endpoint.identity().machine.to_string(),
        ..Inventory::default()
    };
    link::send(&mut reports, &StreamHeader::Control(Hello { inventory, held: Vec::new() }.into()))
        .await
        .unwrap();
    let (mut uploads, mut acks) = connection.open_bi().await.unwrap();
    link::send(&mut uploads, &StreamHeader::Samples).await.unwrap();
    let mut uploads = link::UploadStream::new(uploads);
    tokio::spawn(async move { tokio::io::copy(&mut acks, &mut tokio::io::sink()).await });
    for frame in frames.iter().cloned() {
        let early = frame.second * 1000 - Timestamp::now().as_millisecond();
        tokio::time::sleep(Duration::from_millis(early.max(0) as u64)).await;
        let digest = Digest {
            taken_at_ms: frame.second * 1000,
            safe_before: frame.second,
            ..Digest::default()
        };
        if uploads.send(Upload { frame, digest: Some(digest) }).await.is_err() {
            return;
        }
    }
}

fn ours(dir: &Path) -> f64 {
    let binary = env!("CARGO_BIN_EXE_anthill");
    let cluster = dir.join("cluster");
    let anthill = |arguments: &[&str]| {
        let output = Command::new(binary)
            .args(arguments)
            .current_dir(dir)
            .env("ANTHILL_DIR", &cluster)
            .output()
            .unwrap();
        serde_json::from_slice::<Value>(&output.stdout).unwrap_or(json!(output.status.success()))
    };
    anthill(&["up", "--detach", "--port", "0"]);
    let address: Address = anthill(&["status", "--json"])["collectors"][0]["address"]
        .as_str()
        .unwrap()
        .parse()
        .unwrap();
    anthill(&["down"]);
    let settings = fs::read_to_string(cluster.join("cluster.toml")).unwrap();
    fs::write(
        cluster.join("cluster.toml"),
        settings.replace("nodes = 1", &format!("nodes = {NODES}")),
    )
    .unwrap();
    let collector = Daemon::start(
        Command::new(binary).args(["collector", "--local"]).arg(cluster.join("collector-1")),
    )
    .unwrap();
    while anthill(&["status", "--json"])["quorum"] != true {
        thread::sleep(Duration::from_millis(100));
    }

    let agents = tokio::runtime::Runtime::new().unwrap();
    let authority = Authority::load(&cluster).unwrap();
    let streams: Vec<Arc<Vec<Frame>>> =
        (0..8).map(|_| frames(Timestamp::now().as_second() + 15).into()).collect();
    agents.block_on(async {
        for (number, frames) in (1..=NODES).zip(streams.iter().cycle()) {
            let name = format!("node-{number}").parse().unwrap();
            let credentials =
                authority.enrol((Role::Node, &name, Revision::default()), 3600).unwrap();
            tokio::spawn(agent(
                Endpoint::bind(credentials, "127.0.0.1:0".parse().unwrap()).unwrap(),
                address.clone(),
                frames.clone(),
            ));
            tokio::time::sleep(Duration::from_millis(4)).await;
        }
    });
    let reporting = || {
        anthill(&["nodes", "--json"])
            .as_array()
            .map_or(0, |all| all.iter().filter(|node| node["state"] == "up").count())
    };
    while reporting() < NODES {
        thread::sleep(Duration::from_secs(2));
    }
    let added = collector.compare("Anthill", |is_on| {
        for (name, script, _) in conditions::all() {
            for script in script.iter() {
                fs::write(dir.join(&name), script).unwrap();
            }
            assert!(
                anthill(&["plugin", if is_on { "add" } else { "remove" }, &name]) == true || !is_on
            );
        }
    });
    // Check that the reactions really evaluated every node.
    fs::write(dir.join("all"), r#"fn fires(node) { node.value("load1") > 0 }"#).unwrap();
    anthill(&["plugin", "add", "all"]);
    thread::sleep(Duration::from_secs(5));
    assert_eq!(anthill(&["alerts", "--last", "99999", "--json"]).as_array().unwrap().len(), NODES);
    added
}

/// Measures Prometheus, which scrapes only the series that the rules read.
fn theirs(dir: &Path) -> Option<f64> {
    let exporter = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = json!({
        "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
        "rule_files": ["rules.yml"],
        "scrape_configs": [{"job_name": "nodes", "static_configs": [{"targets": [exporter.local_addr().unwrap()]}]}],
    });
    thread::spawn(move || {
        let series = conditions::watched();
        let mut last = vec![0; series.len()];
        for mut stream in exporter.incoming().flatten() {
            let mut page = b"HTTP/1.0 200 OK\r\nContent-Type: text/plain\r\n\r\n".to_vec();
            for ((key, noise), last) in series.iter().zip(&mut last) {
                *last = conditions::next(key, *noise, *last);
                let label = key
                    .labels
                    .first()
                    .map_or(String::new(), |(name, value)| format!(r#",{name}="{value}""#));
                let value = key.value(*last).to_string();
                for node in 1..=NODES {
                    writeln!(page, r#"{}{{node="{node}"{label}}} {value}"#, key.metric).unwrap()
                }
            }
            let _ = stream.read(&mut [0; 4096]).and_then(|_| stream.write_all(&page));
        }
    });
    let write_rules = |is_on: bool| {
        let rules = conditions::all().into_iter().filter(|_| is_on);
        let rules: Vec<Value> = rules.map(|(name, _, rule)| json!({"alert": name.replace('-', "_"), "expr": rule, "for": "1m"})).collect();
        fs::write(
            dir.join("rules.yml"),
            json!({"groups": [{"name": "all", "rules": rules}]}).to_string(),
        )
        .unwrap();
    };
    fs::write(dir.join("prometheus.yml"), config.to_string()).unwrap();
    write_rules(false);
    let options = [
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=tsdb",
        "--web.listen-address=127.0.0.1:0",
    ];
    let prometheus = Daemon::start(Command::new("prometheus").args(options).current_dir(dir))?;
    thread::sleep(WARM_UP_TIME);
    Some(prometheus.compare("Prometheus", |is_on| {
        write_rules(is_on);
        kill(prometheus.pid(), Signal::SIGHUP).unwrap();
    }))
}

fn main() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let dir = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let ours = ours(dir.path());
    match theirs(dir.path()) {
        Some(theirs) => println!("Anthill takes {:.2} of what Prometheus does", ours / theirs),
        None => println!("Prometheus is not installed, so it was skipped"),
    }
}
