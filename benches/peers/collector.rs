//! A collector's disk, queries and scale, on the recording.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use nix::sys::signal::Signal;
use serde_json::Value;

use crate::harness::{Cluster, eventually, now, succeeded};
use crate::recording::{HOUR, Recording};
use crate::servers::{Server, client, cpu_seconds, fetch, mib};
use crate::swarm::Swarm;
use crate::{bound, compare};

const DISK_NODES: usize = 32;
const QUERY_NODES: usize = 64;
/// Streams, which a large swarm's nodes have among them.
const VARIETIES: usize = 32;
/// A chunk's length and a sealing, after which memory no longer grows.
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
    swarm.release((0..nodes).map(|node| recording.frames(node, seconds.clone()).into()));
    eventually("all is safe", || swarm.tally.done.load(Relaxed) == nodes);
    swarm
}

pub(crate) fn latest(seconds: usize) -> std::ops::Range<i64> {
    let end = now() as i64 - 60;
    end - seconds as i64..end
}

/// Reads back one node's gauges of whole numbers. A query would round others, and give counters as rates.
fn assert_lossless(swarm: &Swarm, recording: &Recording, seconds: &std::ops::Range<i64>) {
    let (from, to) = ((seconds.start + 1).to_string(), seconds.end.to_string());
    let is_whole = |&column: &usize| recording.keys[column].exponent == 0;
    for column in recording.lively(usize::MAX).into_iter().filter(is_whole) {
        let key = &recording.keys[column];
        let query = ["query", &key.metric, "--node", "node-2", "--from", &from, "--to", &to];
        let answer = swarm.cluster.json(&[&query[..], &["--interval", "1s"]].concat());
        for round in 1..HOUR {
            let (read, sent) =
                (&answer[0]["points"][round - 1][1], recording.value(1, round, column));
            assert_eq!(read.as_f64(), Some(sent as f64), "{} in round {round}", key.metric);
        }
    }
}

/// Returns VictoriaMetrics' CPU time for a sample, in nanoseconds.
pub(crate) fn disk(recording: &Recording) -> f64 {
    let (seconds, samples) = (latest(HOUR), (DISK_NODES * HOUR * recording.keys.len()) as f64);
    println!("{} series on each of {DISK_NODES} nodes, for an hour", recording.keys.len());
    let mut swarm = filled(recording, DISK_NODES, seconds.clone());
    swarm.stop(Signal::SIGTERM);
    let ours = bytes_in(
        &swarm.cluster,
        "cluster/collector-1/data/segments cluster/collector-1/data/log cluster/collector-1/data/sled",
    );

    swarm.start();
    assert_lossless(&swarm, recording, &seconds);
    swarm.stop(Signal::SIGKILL);

    let store = Server::start(
        &swarm.cluster,
        "victoria-metrics -storageDataPath store -httpListenAddr @",
        "/health",
    );
    let before = cpu_seconds(store.pid());
    store.write(recording, &Vec::from_iter(0..recording.keys.len()), DISK_NODES, seconds);
    fetch(store.get("/internal/force_flush"));
    let took = cpu_seconds(store.pid()) - before;
    // It is at its smallest once all its parts are merged.
    fetch(store.get("/internal/force_merge"));
    sleep(Duration::from_secs(10));
    drop(store);
    let theirs = bytes_in(&swarm.cluster, "store/data store/indexdb");
    compare("Disk, bytes a sample", ours / samples, ("VictoriaMetrics", theirs / samples), 0.6);
    1e9 * took / samples
}

/// The median of 11 after a first one, in milliseconds, and the answer.
fn timed(ask: impl Fn() -> Vec<u8>) -> (f64, Value) {
    let answer = serde_json::from_slice(&ask()).unwrap();
    let time = |_| Some(Instant::now()).map(|since| (ask(), since.elapsed())).unwrap().1;
    let mut times: Vec<Duration> = (0..11).map(time).collect();
    times.sort();
    (1000.0 * times[5].as_secs_f64(), answer)
}

pub(crate) fn query(recording: &Recording) {
    let (sent, columns) = (latest(601), recording.lively(10));
    let (from, to) = (sent.start + 1, sent.end);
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
        let (http, token) = (client(), format!("Bearer {}", swarm.cluster.says("token")));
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
    let start = now() as i64 + 10;
    let (kill_at, end) = (start + STEADY_SECONDS, start + STEADY_SECONDS + RESTART_SECONDS);
    let streams: Vec<Arc<_>> =
        (0..VARIETIES).map(|node| recording.frames(node, start..end).into()).collect();
    swarm.release(streams.into_iter().cycle().take(nodes));
    let read_at = |second: i64| {
        sleep(Duration::from_secs_f64((second as f64 - now()).max(0.0)));
        (now(), cpu_seconds(swarm.pid()), swarm.tally.wire_bytes.load(Relaxed) as f64)
    };
    let before = read_at(kill_at - 300);
    let listed = swarm.cluster.json(&["nodes"]);
    let up = listed.as_array().unwrap().iter().filter(|node| node["state"] == "up").count();
    bound("Nodes that cannot take jobs after 100 s", (nodes - up) as f64, 0.0);
    let after = read_at(kill_at);
    let (seconds, peak_mib) = (after.0 - before.0, mib(swarm.pid(), "VmHWM"));
    let (cores, rounds) = ((after.1 - before.1) / seconds, nodes as f64 * seconds);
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
    let (from, to) = ((start + 1).to_string(), end.to_string());
    let counts =
        swarm.cluster.json(&["query", "samples", "--from", &from, "--to", &to, "--interval", "1h"]);
    let kept: f64 =
        counts.as_array().unwrap().iter().filter_map(|one| one["points"][0][1].as_f64()).sum();
    bound("Samples lost", (nodes as f64 * (end - start - 1) as f64 - kept).abs(), 0.0);
    let sample_ns = 1e9 * cores / (nodes * recording.keys.len()) as f64;
    Cost { sample_ns, round_bytes: (after.2 - before.2) / rounds, peak_mib }
}
