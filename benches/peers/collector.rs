//! Measures a collector's disk use, query speed and scale, using the recording.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anthill_protocol::api::profile::Series;
use anthill_protocol::telemetry::metric::MetricKind;
use anthill_test_support::harness::{Cluster, eventually, now, succeeded};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use nix::sys::time::TimeValLike;
use serde_json::Value;

use crate::recording::{HOUR, Recording};
use crate::servers::{Server, client, cpu_seconds, fetch, mib};
use crate::swarm::Swarm;
use crate::{bound, compare};

const DISK_NODES: usize = 32;
const QUERY_NODES: usize = 64;
/// How long a collector's memory takes to stop growing, which is the time to fill one chunk and
/// seal it.
const STEADY_SECONDS: i64 = 400;
const RESTART_SECONDS: i64 = 70;

fn bytes_in(scratch: &Cluster, paths: &str) -> f64 {
    let sizes = succeeded(
        scratch.shell(&format!("find {paths} -type f -printf '%s\\n'")).output().unwrap(),
    );
    sizes.lines().map(|size| size.parse::<f64>().unwrap()).sum()
}

pub(crate) fn filled(recording: &Recording, nodes: usize, seconds: std::ops::Range<i64>) -> Swarm {
    let swarm = Swarm::new(nodes);
    swarm.start_agents((0..nodes).map(|node| recording.frames(node, seconds.clone())));
    eventually("all is safe", || swarm.tally.done.load(Relaxed) == nodes);
    swarm
}

pub(crate) fn latest(seconds: usize) -> std::ops::Range<i64> {
    let end = now() as i64 - 60;
    end - seconds as i64..end
}

/// Checks that one node's series read back unchanged. Only floats and whole-number gauges are
/// compared, because a query rounds other gauges and returns counters as rates.
fn assert_lossless(swarm: &Swarm, recording: &Recording, seconds: &std::ops::Range<i64>) {
    let from = (seconds.start + 1).to_string();
    let to = seconds.end.to_string();
    let mut sent = BTreeMap::<_, Vec<Vec<Option<f64>>>>::new();
    for column in 0..recording.keys.len() {
        let key = recording.sent(1, 0, column).0;
        if key.kind == MetricKind::Gauge && (key.exponent == 0 || key.is_external()) {
            let values = (1..HOUR).map(|round| Some(key.value(recording.sent(1, round, column).1)));
            sent.entry(key.metric.clone()).or_default().push(values.collect());
        }
    }
    for (metric, all) in &sent {
        let query = ["query", metric, "--node", "node-2", "--from", &from, "--to", &to];
        let answer = swarm.cluster.json(&[&query[..], &["--interval", "1s"]].concat());
        let read: Vec<Series> = serde_json::from_value(answer).unwrap();
        for values in all {
            let is_it = |one: &Series| one.points.values().eq(values.iter().copied());
            assert!(read.iter().any(is_it), "a series of {metric} has changed");
        }
    }
    println!("{} series read back as they were sent", sent.values().map(Vec::len).sum::<usize>());
}

/// The CPU time of the child processes that have been waited for.
fn reaped_cpu_seconds() -> f64 {
    let usage = getrusage(UsageWho::RUSAGE_CHILDREN).unwrap();
    (usage.user_time() + usage.system_time()).num_microseconds() as f64 / 1e6
}

/// The bytes that the hour takes on disk, and the collector's CPU seconds to receive and seal it.
fn stored(recording: &Recording, seconds: &std::ops::Range<i64>) -> (f64, f64) {
    let mut swarm = filled(recording, DISK_NODES, seconds.clone());
    let before = reaped_cpu_seconds();
    swarm.stop(Signal::SIGTERM);
    let took = reaped_cpu_seconds() - before;
    let dirs = ["segments", "log", "sled", "overviews"];
    let dirs = dirs.map(|dir| format!("cluster/collector-1/data/{dir}"));
    let bytes = bytes_in(&swarm.cluster, &dirs.join(" "));
    swarm.start();
    assert_lossless(&swarm, recording, seconds);
    (bytes, took)
}

/// Compares disk use, and returns VictoriaMetrics' CPU time per sample in nanoseconds.
pub(crate) fn disk(recording: &Recording) -> f64 {
    let seconds = latest(HOUR);
    let samples = (DISK_NODES * HOUR * recording.keys.len()) as f64;
    println!("{} series on each of {DISK_NODES} nodes, for an hour", recording.keys.len());
    let [(ours, our_seconds), (floats, _)] =
        [recording, &recording.in_floats()].map(|it| stored(it, &seconds));

    let scratch = Cluster::stopped();
    let store = Server::start(
        &scratch,
        "victoria-metrics -storageDataPath store -httpListenAddr @",
        "/health",
    );
    let before = cpu_seconds(store.pid());
    store.write(recording, &Vec::from_iter(0..recording.keys.len()), DISK_NODES, seconds);
    fetch(store.get("/internal/force_flush"));
    let took = cpu_seconds(store.pid()) - before;
    // VictoriaMetrics' data is smallest once all its parts are merged.
    fetch(store.get("/internal/force_merge"));
    sleep(Duration::from_secs(10));
    drop(store);
    let theirs = bytes_in(&scratch, "store/data store/indexdb");
    compare("Disk, bytes a sample", ours / samples, ("VictoriaMetrics", theirs / samples), 0.5);
    compare("The same as floats", floats / samples, ("VictoriaMetrics", theirs / samples), 0.5);
    let peer = ("VictoriaMetrics", 1e9 * took / samples);
    compare("Ingest of a backlog, ns of CPU a sample", 1e9 * our_seconds / samples, peer, 0.2);
    1e9 * took / samples
}

/// Returns the median time of 11 calls after a warm-up, in milliseconds, and the answer.
pub(crate) fn timed(ask: impl Fn() -> Vec<u8>) -> (f64, Value) {
    let answer = serde_json::from_slice(&ask()).unwrap();
    let time = |_| Some(Instant::now()).map(|since| (ask(), since.elapsed())).unwrap().1;
    let mut times: Vec<Duration> = (0..11).map(time).collect();
    times.sort();
    (1000.0 * times[5].as_secs_f64(), answer)
}

pub(crate) fn query(recording: &Recording) {
    let sent = latest(601);
    let columns = recording.changing_gauges(10);
    let from = sent.start + 1;
    let to = sent.end;
    let names: Vec<&str> = columns.iter().map(|&column| &*recording.keys[column].metric).collect();
    let mut swarm = filled(recording, QUERY_NODES, sent.clone());
    swarm.cluster.write("prometheus.yml", "");
    let command = "prometheus --config.file=prometheus.yml --storage.tsdb.path=tsdb --web.enable-remote-write-receiver --web.listen-address=@";
    let peer = Server::start(&swarm.cluster, command, "/-/ready");
    peer.write(recording, &columns, QUERY_NODES, sent);
    let selector = format!("{{__name__=~\"{}\"}}", names.join("|"));
    let path = format!("/api/v1/query_range?start={from}&end={}&step=1", to - 1);
    let (theirs, expected) = timed(|| fetch(peer.get(&path).query("query", &selector)));
    let sum = |all: &Value, field: &str| -> (usize, f64) {
        let points = all.as_array().unwrap().iter().flat_map(|one| one[field].as_array().unwrap());
        let value = |point: &Value| {
            point[1].as_f64().unwrap_or_else(|| point[1].as_str().unwrap().parse().unwrap())
        };
        (points.clone().count(), points.map(value).sum())
    };
    let expected = sum(&expected["data"]["result"], "values");
    for place in ["from memory", "from segments"] {
        let url = format!(
            "http://{}/api/v1/query?metric={}&from={from}&to={to}",
            swarm.cluster.address(),
            names.join(",")
        );
        let http = client();
        let token = format!("Bearer {}", swarm.cluster.run("token"));
        let (ours, answer) = timed(|| fetch(http.get(&url).header("Authorization", &token)));
        let found = sum(&answer, "points");
        assert!(
            found.0 == expected.0 && (found.1 / expected.1 - 1.0).abs() < 1e-9,
            "{found:?} {expected:?}"
        );
        compare(&format!("{} points {place}, ms", found.0), ours, ("Prometheus", theirs), 0.2);
        swarm.stop(Signal::SIGTERM);
        swarm.start();
    }
}

pub(crate) struct Cost {
    pub(crate) sample_ns: f64,
    pub(crate) round_bytes: f64,
    pub(crate) peak_mib: f64,
}

pub(crate) fn scale(recording: &Recording, nodes: usize) -> Cost {
    let mut swarm = Swarm::new(nodes);
    // Encode every node's frames in advance, so that encoding does not compete with the collector
    // for CPUs.
    let since = Instant::now();
    for node in 0..10 {
        drop(recording.frames(node, 0..STEADY_SECONDS + RESTART_SECONDS));
    }
    let start = (now() + 10.0 + since.elapsed().as_secs_f64() / 10.0 * 0.75 * nodes as f64) as i64;
    let kill_at = start + STEADY_SECONDS;
    let end = start + STEADY_SECONDS + RESTART_SECONDS;
    let streams = std::thread::scope(|scope| {
        let halves = [0..nodes / 2, nodes / 2..nodes].map(|half| {
            scope.spawn(move || Vec::from_iter(half.map(|node| recording.frames(node, start..end))))
        });
        halves.map(|half| half.join().unwrap())
    });
    sleep(Duration::from_secs_f64((start as f64 - 10.0 - now()).max(0.0)));
    swarm.start_agents(streams.into_iter().flatten());
    let read_at = |second: i64| {
        sleep(Duration::from_secs_f64((second as f64 - now()).max(0.0)));
        (now(), cpu_seconds(swarm.pid()), swarm.tally.wire_bytes.load(Relaxed) as f64)
    };
    let before = read_at(kill_at - 300);
    let listed = swarm.cluster.json(&["nodes"]);
    let up = listed.as_array().unwrap().iter().filter(|node| node["state"] == "up").count();
    bound("Nodes that cannot take jobs after 100 s", (nodes - up) as f64, 0.0);
    let after = read_at(kill_at);
    let seconds = after.0 - before.0;
    let peak_mib = mib(swarm.pid(), "VmHWM");
    let cores = (after.1 - before.1) / seconds;
    let rounds = nodes as f64 * seconds;
    bound(&format!("{nodes} nodes, cores"), cores, 1.0);
    bound(&format!("{nodes} nodes, GiB at the peak"), peak_mib / 1024.0, 1.5);

    swarm.stop(Signal::SIGKILL);
    let since = Instant::now();
    swarm.start();
    while swarm.tally.caught_up.lock().len() < nodes && now() < end as f64 {
        sleep(Duration::from_millis(200));
    }
    match nodes - swarm.tally.caught_up.lock().len() {
        0 => bound("Seconds until all have caught up", since.elapsed().as_secs_f64(), 60.0),
        behind => println!("{behind} nodes had not caught up after {RESTART_SECONDS} s, MISSED"),
    }
    sleep(Duration::from_secs_f64((end as f64 - now()).max(0.0)));
    eventually("all is safe", || swarm.tally.done.load(Relaxed) == nodes);
    bound("GiB at the peak after the restart", mib(swarm.pid(), "VmHWM") / 1024.0, 1.5);
    let from = (start + 1).to_string();
    let to = end.to_string();
    let counts =
        swarm.cluster.json(&["query", "samples", "--from", &from, "--to", &to, "--interval", "1h"]);
    let kept: f64 =
        counts.as_array().unwrap().iter().filter_map(|one| one["points"][0][1].as_f64()).sum();
    bound("Samples lost", (nodes as f64 * (end - start - 1) as f64 - kept).abs(), 0.0);
    let sample_ns = 1e9 * cores / (nodes * recording.keys.len()) as f64;
    Cost { sample_ns, round_bytes: (after.2 - before.2) / rounds, peak_mib }
}
