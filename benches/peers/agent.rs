//! Measures an agent's cost, idle and with 64 jobs, against node_exporter and collectd at one round
//! a second.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anthill_protocol::telemetry::metric;
use anthill_test_support::harness::{Cluster, eventually, text};

use crate::servers::{Server, cpu_seconds, fetch, mib};
use crate::{bound, compare};

const ROUNDS: u32 = 40;
const JOBS: usize = 64;
const COLLECTD: &str = "Interval 1\nBaseDir \".\"\nPIDFile \"collectd.pid\"\nFQDNLookup false
    LoadPlugin cpu\nLoadPlugin memory\nLoadPlugin load\nLoadPlugin disk\nLoadPlugin interface\nLoadPlugin df
    LoadPlugin swap\nLoadPlugin csv\n<Plugin csv>\nDataDir \"stdout\"\n</Plugin>\n";

fn values_per_round(cluster: &Cluster) -> f64 {
    let names = metric::ALL.iter().map(|metric| metric.name);
    let stored = names.filter(|name| metric::is_node_metric(name) && *name != metric::SAMPLES.name);
    stored.map(|name| cluster.latest(&[name, "--from", "-5s"]).len() as f64).sum()
}

/// Each process's milliseconds of CPU per round.
fn cost(pids: &[u32], each_round: impl Fn()) -> Vec<f64> {
    let since = Instant::now();
    let before: Vec<f64> = pids.iter().copied().map(cpu_seconds).collect();
    for round in 1..=ROUNDS {
        each_round();
        sleep(Duration::from_secs(round.into()).saturating_sub(since.elapsed()));
    }
    pids.iter()
        .zip(before)
        .map(|(&pid, before)| 1000.0 * (cpu_seconds(pid) - before) / f64::from(ROUNDS))
        .collect()
}

/// Runs the comparison, and returns the size of a gzipped scrape of the series that the recording
/// has.
pub(crate) fn measure() -> f64 {
    let cluster = Cluster::start_with(&["--cpus", &JOBS.to_string()]);
    let agent = cluster.pid("nodes");
    let exporter = Server::node_exporter(&cluster);
    cluster.write("collectd.conf", COLLECTD);
    let mut collectd =
        cluster.shell("exec collectd -f -C collectd.conf >values 2>/dev/null").spawn().unwrap();
    sleep(Duration::from_secs(8));
    // In collectd's output, each value follows a colon.
    let written = || cluster.read("values").matches(':').count() as f64;
    let before = written();
    let scrape = || fetch(exporter.get("/metrics"));
    let ms = cost(&[agent, exporter.pid(), collectd.id()], || drop(scrape()));
    let ours = values_per_round(&cluster);
    let theirs = (written() - before) / f64::from(ROUNDS);
    collectd.kill().and_then(|()| collectd.wait()).unwrap();
    let scraped = text(&scrape()).lines().filter(|line| !line.starts_with('#')).count();
    println!(
        "Values in a round: {ours} against node_exporter's {scraped} and collectd's {theirs:.0}"
    );
    compare("Agent, ms of CPU a round", ms[0], ("node_exporter", ms[1]), 1.0 / 15.0);
    let peer = ("node_exporter", 1000.0 * ms[1] / scraped as f64);
    compare("Agent, µs of CPU a value", 1000.0 * ms[0] / ours, peer, 1.0 / 15.0);
    compare(
        "Agent, µs of CPU a value",
        1000.0 * ms[0] / ours,
        ("collectd", 1000.0 * ms[2] / theirs),
        0.2,
    );
    // Most of the RSS is the binary's code, which is page cache that supervisors share.
    println!("Agent, MiB of private memory: {:.1}", mib(agent, "RssAnon"));
    println!("Agent, MiB of RSS with its mapped code: {:.1}", mib(agent, "VmRSS"));

    cluster.submit(&["--array", &format!("1-{JOBS}")], "echo $PPID >>supervisors; exec sleep 999");
    eventually("all run", || cluster.read("supervisors").lines().count() == JOBS);
    let supervisors: Vec<u32> =
        cluster.read("supervisors").lines().map(|pid| pid.parse().unwrap()).collect();
    // Wait until the jobs are older, because new jobs are sampled more often.
    sleep(Duration::from_secs(50));
    let ms = cost(&[&[agent], &supervisors[..]].concat(), || ());
    bound("Agent with 64 jobs, percent of a core", ms[0] / 10.0, 0.5);
    bound("The same with their supervisors", ms.iter().sum::<f64>() / 10.0, 0.5);
    let private =
        supervisors.iter().map(|&pid| mib(pid, "Private_Dirty") + mib(pid, "Private_Clean"));
    bound("The largest supervisor, MiB of private memory", private.fold(0.0, f64::max), 2.0);
    cluster.write("scrape", scrape());
    let gzip = "grep -E '^(# [A-Z]+ )?node_' scrape | grep -v node_scrape_ | gzip";
    cluster.shell(gzip).output().unwrap().stdout.len() as f64
}
