//! Measures an agent's cost: idle, against node_exporter at one round a second, and with 64 jobs.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anthill_test_support::harness::{Cluster, eventually, text};
use anthill_test_support::profiling::JobProcesses;

use crate::servers::{Server, cpu_seconds, fetch, mib};
use crate::{bound, compare};

/// A whole number of the longest period at which the agent reads anything.
const ROUNDS: u32 = 60;
const JOBS: usize = 64;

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
pub(crate) fn idle() -> f64 {
    let cluster = Cluster::start();
    let agent = cluster.pid("nodes");
    let exporter = Server::node_exporter(&cluster, "");
    sleep(Duration::from_secs(8));
    let scrape = || fetch(exporter.get("/metrics"));
    let ms = cost(&[agent, exporter.pid()], || drop(scrape()));
    let [ours, theirs] = [cluster.get("/metrics"), text(&scrape())].map(|page| {
        let of_node = page.lines().filter(|line| line.starts_with("node_"));
        of_node.filter(|line| !line.starts_with("node_scrape_")).count()
    });
    println!("Series named node_*: {ours} against node_exporter's {theirs}");
    compare("Agent, ms of CPU a round", ms[0], ("node_exporter", ms[1]), 1.0 / 8.0);
    // Most of the RSS is the binary's code, which is page cache that supervisors share.
    println!("Agent, MiB of private memory: {:.1}", mib(agent, "RssAnon"));
    println!("Agent, MiB of RSS with its mapped code: {:.1}", mib(agent, "VmRSS"));
    cluster.write("scrape", scrape());
    let gzip = "grep -E '^(# [A-Z]+ )?node_' scrape | grep -v node_scrape_ | gzip";
    cluster.shell(gzip).output().unwrap().stdout.len() as f64
}

pub(crate) fn with_sleeping_jobs() {
    let cluster = Cluster::start_with(&["--cpus", &JOBS.to_string()]);
    let agent = cluster.pid("nodes");
    cluster.submit(&["--array", &format!("1-{JOBS}")], "echo $$ >>scripts; exec sleep 999");
    eventually("all run", || cluster.read("scripts").lines().count() == JOBS);
    let scripts = cluster.read("scripts");
    let jobs = scripts.lines().map(|pid| JobProcesses::of(pid.parse().unwrap()));
    let (supervisors, profilers): (Vec<u32>, Vec<u32>) =
        jobs.map(|job| (job.supervisor, job.profiler)).unzip();
    // Wait until the jobs are older, because new jobs are sampled more often.
    sleep(Duration::from_secs(50));
    let ms = cost(&[&[agent], &supervisors[..], &profilers[..]].concat(), || ());
    let percent = |processes: usize| ms[..processes].iter().sum::<f64>() / 10.0;
    println!("Agent with 64 sleeping jobs, percent of a core: {:.2}", percent(1));
    bound("The same with their supervisors", percent(1 + JOBS), 0.7);
    bound("The same with their profiler processes too", percent(1 + 2 * JOBS), 0.7);
    let private =
        supervisors.iter().map(|&pid| mib(pid, "Private_Dirty") + mib(pid, "Private_Clean"));
    bound("The largest supervisor, MiB of private memory", private.fold(0.0, f64::max), 2.0);
}
