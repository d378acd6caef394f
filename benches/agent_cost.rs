//! What an agent costs on an idle node, beside node_exporter scraped once a second in the same run.
//!
//! `cargo bench --bench agent_cost [-- SECONDS]`

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use anthill_protocol::metric;
use anyhow::{Context, Result, ensure};
use nix::time::ClockId;
use nix::unistd::Pid;
use serde_json::Value;

const TARGET_CPU_MS: f64 = 1.5;
const TARGET_RSS_MIB: f64 = 20.0;
const WARM_UP_ROUNDS: u32 = 3;

struct Cluster(tempfile::TempDir);

impl Cluster {
    fn json(&self, arguments: &[&str]) -> Result<Value> {
        let mut command = Command::new(env!("CARGO_BIN_EXE_anthill"));
        let output =
            command.args(arguments).arg("--json").env("ANTHILL_DIR", self.0.path()).output()?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(serde_json::from_slice(&output.stdout).unwrap_or_default())
    }

    fn values_per_round(&self) -> Result<usize> {
        let mut count = 0;
        let stored = |name: &&str| metric::is_of_nodes(name) && *name != metric::SAMPLES.name;
        for name in metric::ALL.iter().map(|metric| metric.name).filter(stored) {
            let all = self.json(&["query", name, "--from", "-5s"])?;
            count += all
                .as_array()
                .into_iter()
                .flatten()
                .filter(|series| series["points"][0][1].is_number())
                .count();
        }
        Ok(count)
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let _ = self.json(&["down"]);
    }
}

struct Exporter {
    process: Child,
    address: SocketAddr,
}

impl Exporter {
    fn start() -> Option<Self> {
        let address = TcpListener::bind("127.0.0.1:0").and_then(|free| free.local_addr()).ok()?;
        let spawn = |name| {
            Command::new(name)
                .arg(format!("--web.listen-address={address}"))
                .stderr(Stdio::null())
                .spawn()
                .ok()
        };
        let process = ["node_exporter", "prometheus-node-exporter"].into_iter().find_map(spawn)?;
        Some(Self { process, address })
    }

    /// Returns the number of values.
    fn scrape(&self) -> Result<usize> {
        let mut stream = TcpStream::connect(self.address)?;
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        let mut response = String::new();
        stream.read_to_string(&mut response)?;
        let (_, body) = response.split_once("\r\n\r\n").context("no body")?;
        Ok(body.lines().filter(|line| !line.starts_with('#')).count())
    }
}

impl Drop for Exporter {
    fn drop(&mut self) {
        let _ = self.process.kill().and_then(|()| self.process.wait());
    }
}

/// Over all of the process's threads, in user and kernel mode.
fn cpu_ms(pid: u32) -> Result<f64> {
    let clock = ClockId::pid_cpu_clock_id(Pid::from_raw(pid as i32))?;
    Ok(Duration::from(clock.now()?).as_secs_f64() * 1000.0)
}

fn rss_mib(pid: u32) -> Result<f64> {
    let status = fs::read_to_string(format!("/proc/{pid}/status"))?;
    let kib =
        status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.trim().strip_suffix(" kB"));
    Ok(kib.context("no VmRSS")?.parse::<f64>()? / 1024.0)
}

fn main() -> Result<()> {
    let rounds: u32 = env::args().find_map(|argument| argument.parse().ok()).unwrap_or(60);
    let exporter = Exporter::start();
    let cluster = Cluster(tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR"))?);
    cluster.json(&["up", "--detach", "--port", "0"])?;
    let agent = cluster.json(&["status"])?["nodes"][0]["pid"].as_u64().context("no agent")? as u32;
    let pids: Vec<u32> =
        [agent].into_iter().chain(exporter.as_ref().map(|peer| peer.process.id())).collect();

    let mut peer_values = 0;
    let mut run = |rounds: u32| -> Result<Vec<f64>> {
        let start = Instant::now();
        for round in 0..rounds {
            // Half a second away from the agent's own round, so that the two do not compete.
            thread::sleep(
                (start + Duration::from_millis(u64::from(round) * 1000 + 500))
                    .saturating_duration_since(Instant::now()),
            );
            peer_values = exporter.as_ref().map_or(Ok(0), Exporter::scrape)?;
        }
        thread::sleep(
            (start + Duration::from_secs(rounds.into())).saturating_duration_since(Instant::now()),
        );
        pids.iter().map(|&pid| cpu_ms(pid)).collect()
    };
    let (before, after) = (run(WARM_UP_ROUNDS)?, run(rounds)?);
    let cpu: Vec<f64> = after
        .iter()
        .zip(before)
        .map(|(after, before)| (after - before) / f64::from(rounds))
        .collect();
    let rss = pids.iter().map(|&pid| rss_mib(pid)).collect::<Result<Vec<_>>>()?;

    println!("{rounds} rounds      values   CPU per round         RSS");
    let names = [("anthill agent", cluster.values_per_round()?), ("node_exporter", peer_values)];
    for ((name, values), (cpu, rss)) in names.into_iter().zip(cpu.iter().zip(&rss)) {
        println!("{name:14} {values:6} {cpu:12.2} ms {rss:7.1} MiB");
    }
    match cpu.get(1) {
        Some(peer) => {
            println!("ratio                 {:15.3} {:11.3}", cpu[0] / peer, rss[0] / rss[1])
        }
        None => println!("node_exporter skipped: it is not installed"),
    }
    let verdict = |met| if met { "met" } else { "MISSED" };
    println!("target of {TARGET_CPU_MS} ms: {}", verdict(cpu[0] <= TARGET_CPU_MS));
    println!("target of {TARGET_RSS_MIB} MiB: {}", verdict(rss[0] <= TARGET_RSS_MIB));
    Ok(())
}
