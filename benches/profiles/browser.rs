//! Builds a large, busy cluster, and has Chromium measure how soon each page is usable.

use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anthill_protocol::JobId;
use anthill_test_support::harness::{Cluster, now};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;

use crate::history::{self, DAY};
use crate::swarm::Swarm;

const SCRIPT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/system/browser/speed.js");
/// How long the agents keep sending samples, which must outlast the measurements.
const LIVE_SECONDS: i64 = 420;
/// The stored jobs' numbers begin here, and the lower ones are left for the queue.
const FIRST_STORED_JOB: u64 = 1001;
const WIDE_JOB: JobId = JobId::new(1);

/// Returns the number in an argument such as `nodes=50`, or the default.
fn size(name: &str, default: u32) -> u32 {
    let given = |word: String| Some(word.strip_prefix(name)?.strip_prefix('=')?.parse().unwrap());
    std::env::args().find_map(given).unwrap_or(default)
}

/// Polls slowly, since listing thousands of nodes takes CPU time from those that are joining.
fn await_nodes(cluster: &Cluster, nodes: u32) {
    let since = Instant::now();
    while nodes_up(cluster) < nodes as usize {
        assert!(since.elapsed().as_secs() < 180, "only {} nodes are up", nodes_up(cluster));
        sleep(Duration::from_secs(2));
    }
}

fn nodes_up(cluster: &Cluster) -> usize {
    let listed = cluster.try_json(&["nodes"]);
    listed.as_array().into_iter().flatten().filter(|node| node["state"] == "up").count()
}

pub(crate) fn measure() {
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, most, most).unwrap();
    let nodes = size("nodes", 5000);
    let jobs = u64::from(size("jobs", 1_000_000));
    let wide = history::NODES.min(nodes / 2);
    let since = Instant::now();
    let report = |what: &str| println!("{what}, after {} s", since.elapsed().as_secs());

    let mut swarm = Swarm::new(nodes as usize);
    swarm.stop(Signal::SIGTERM);
    let data = swarm.cluster.path("cluster/collector-1/data");
    let numbers = FIRST_STORED_JOB..FIRST_STORED_JOB + jobs;
    history::record_a_year(&data, now() as i64 - 366 * DAY, numbers, nodes);
    swarm.start();
    report(&format!("{jobs} jobs are stored"));

    // Each agent's samples begin when it starts, so that none has a backlog to send.
    swarm.start_agents((1..=nodes).map(|node| {
        let start = now() as i64;
        let job = (node <= wide).then_some(WIDE_JOB);
        history::frames(node, job, start..=start + LIVE_SECONDS).collect()
    }));
    let cluster = &swarm.cluster;
    await_nodes(cluster, nodes);
    report(&format!("{nodes} nodes are up"));

    // One wide job, and an array that fills the other nodes with as many tasks again waiting.
    let first =
        cluster.run(&format!("submit --on node-[1-{wide}] --nodes {wide} --cpus 48 -- solve"));
    assert_eq!(first, WIDE_JOB.to_string());
    cluster.await_state("1", "running");
    cluster.run(&format!("submit --array 1-{} --cpus 48 --time 1h -- sweep", 2 * (nodes - wide)));
    cluster.await_state(&format!("2_{}", nodes - wide), "running");
    report("Every node has a job");

    let mut browser = Command::new("node");
    let status = browser.arg(SCRIPT).arg(cluster.run("open --print")).status().unwrap();
    report(&format!("{} nodes are still up", nodes_up(cluster)));
    assert!(status.success(), "a page did not load");
}
