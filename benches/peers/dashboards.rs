//! Times a dashboard's PromQL queries on Anthill, Prometheus and VictoriaMetrics.
//!
//! The series are made up, because no recording is a month long. Every node has two CPU counters, a
//! gauge of memory, and one job a day.

use std::fmt::Write;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anthill_formats::prometheus::{figures, write};
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_protocol::telemetry::series_group::SeriesGroup;
use anthill_protocol::{JobId, Name, RandomId};
use anthill_test_support::harness::{eventually, now};
use jiff::Timestamp;
use nix::sys::signal::Signal;
use serde_json::Value;

use crate::collector::timed;
use crate::compare;
use crate::servers::{Server, client, cpu_seconds, fetch};
use crate::swarm::Swarm;

const DAY: i64 = 86_400;
const USERS: u64 = 50;
/// The series that no query reads. Anthill stores a node's series together, so they slow its reads.
const OTHER_SERIES: usize = 360;
/// How much time one remote write covers. Prometheus refuses samples an hour behind its newest.
const WRITE_SECONDS: i64 = 1800;
/// `WINDOW` stands for what Grafana calls `$__rate_interval`.
const QUERIES: [(&str, &str); 4] = [
    ("rate", r#"rate(node_cpu_seconds_total{mode="user"}[WINDOW])"#),
    ("sum by", "sum by (mode) (rate(node_cpu_seconds_total[WINDOW]))"),
    ("topk", "topk(10, node_memory_Active_bytes)"),
    (
        "join on job",
        "sum by (user) (rate(anthill_job_cpu_used_seconds_total[WINDOW]) \
         * on (job_id) group_left (user) anthill_job_info)",
    ),
];

struct Data {
    nodes: usize,
    seconds: Range<i64>,
    interval: i64,
}

/// A number below `bound` that depends only on its arguments.
fn noise(node: usize, second: i64, bound: i64) -> i64 {
    fastrand::Rng::with_seed((node as u64) << 40 ^ second as u64).i64(0..bound)
}

fn exported(name: &'static str, exponent: i8) -> SeriesKey {
    SeriesKey {
        metric: name.into(),
        kind: MetricKind::Gauge,
        exponent,
        job: None,
        labels: Vec::new(),
    }
}

fn name_of(node: usize) -> Name {
    format!("node-{}", node + 1).parse().unwrap()
}

impl Data {
    fn times(&self, within: Range<i64>) -> impl Iterator<Item = i64> + use<> {
        (within.start..within.end.min(self.seconds.end)).step_by(self.interval as usize)
    }

    fn job(&self, node: usize, second: i64) -> JobId {
        JobId::new(
            ((second - self.seconds.start) / DAY) as u64 * self.nodes as u64 + node as u64 + 1,
        )
    }

    /// The keys of a node's series at one time, in the order of [`Self::values`].
    fn keys(&self, node: usize, second: i64) -> [SeriesKey; 4] {
        let cpu = |mode| exported("node_cpu_seconds_total", -2).with_label("mode", mode);
        let of_job = metric::CPU_USED.of_job(self.job(node, second));
        [cpu("user"), cpu("system"), exported("node_memory_Active_bytes", 0), of_job]
    }

    /// The noise in a counter is less than its increase, so the counter never falls.
    fn values(&self, node: usize, second: i64) -> [i64; 4] {
        let age = second - self.seconds.start;
        let speed = 100 + node as i64;
        let [small, large] = [100, 1 << 16].map(|bound| noise(node, second, bound));
        let memory = ((1 << 20) + 100 * node as i64 + large) * 4096;
        [
            10 * speed * age + small,
            speed * age + small,
            memory,
            10_000 * (speed * (age % DAY) + small),
        ]
    }

    fn frames(&self, node: usize) -> Vec<Frame> {
        let keys = (0..OTHER_SERIES).map(|n| exported("node_other", 0).with_label("n", n));
        let others = [SeriesGroup { keys: keys.collect(), values: vec![1; OTHER_SERIES].into() }];
        let mut encoder = Encoder::new(RandomId::generate());
        let frames = self.times(self.seconds.clone()).enumerate().map(|(round, second)| {
            // Agents start at different times, so their chunks do too.
            if round == 1 + node * 37 % 300 {
                encoder.close_chunk();
            }
            let values = self.keys(node, second).into_iter().zip(self.values(node, second));
            let sample = Sample { second, clock_ms: 1000 * second, values: values.collect() };
            encoder.encode_with(&sample, &others)
        });
        frames.collect()
    }

    fn sacct(&self) -> String {
        let mut file = String::from("JobID|User|State|Start|End|NodeList|AllocCPUS\n");
        for start in self.seconds.clone().step_by(DAY as usize) {
            let [from, to] = [start, self.seconds.end.min(start + DAY)].map(|second| {
                Timestamp::from_second(second).unwrap().strftime("%FT%T").to_string()
            });
            for node in 0..self.nodes {
                let id = self.job(node, start).number();
                writeln!(file, "{id}|u{}|COMPLETED|{from}|{to}|{}|4", id % USERS, name_of(node))
                    .unwrap();
            }
        }
        file
    }

    fn load_anthill(&self) -> Swarm {
        let mut swarm = Swarm::new(self.nodes);
        swarm.cluster.run("settings retention 60d");
        swarm.cluster.write("sacct.txt", self.sacct());
        swarm.cluster.run("import sacct sacct.txt --zone UTC");
        swarm.start_agents((0..self.nodes).map(|node| self.frames(node)));
        while swarm.tally.done.load(Relaxed) < self.nodes {
            let before = swarm.tally.done.load(Relaxed);
            eventually("another node is safe", || {
                swarm.tally.done.load(Relaxed) > before || before == self.nodes
            });
        }
        swarm.stop(Signal::SIGTERM);
        swarm.start();
        swarm
    }

    fn load_peer(&self, peer: &Server) {
        for start in self.seconds.clone().step_by(WRITE_SECONDS as usize) {
            let times = Vec::from_iter(self.times(start..start + WRITE_SECONDS));
            let of_node = |node: usize| {
                let rows = Vec::from_iter(times.iter().map(|&second| self.values(node, second)));
                let sampled =
                    self.keys(node, start).into_iter().enumerate().map(|(column, key)| {
                        let mut labels = write::labels(&name_of(node), &key);
                        labels.insert("__name__".into(), write::name(&key).unwrap());
                        let values = rows.iter().map(|row| key.value(row[column]));
                        (labels, Vec::from_iter(times.iter().copied().zip(values)))
                    });
                let id = self.job(node, start).number();
                let info = [
                    ("__name__", figures::JOB_INFO.0.to_owned()),
                    ("job_id", id.to_string()),
                    ("user", format!("u{}", id % USERS)),
                ];
                // A scrape every 15 s is enough for this series, and is less work for the peers.
                let ones =
                    times.iter().filter(|&second| second % 15 == 0).map(|&second| (second, 1.0));
                let info =
                    (info.map(|(name, value)| (name.to_owned(), value)).into(), ones.collect());
                Vec::from_iter(sampled.chain([info]))
            };
            for first in (0..self.nodes).step_by(100) {
                peer.write_series((first..self.nodes.min(first + 100)).flat_map(of_node));
            }
        }
    }
}

/// Waits until a server has finished compacting or indexing what it was sent.
fn await_idle(pid: u32) {
    let is_busy = || {
        let before = cpu_seconds(pid);
        sleep(Duration::from_secs(2));
        cpu_seconds(pid) - before > 0.3
    };
    while is_busy() {}
}

/// The number of an answer's points, and their sum.
fn digest(answer: &Value) -> [f64; 2] {
    let all = answer["data"]["result"].as_array().unwrap();
    let points = all.iter().flat_map(|one| one["values"].as_array().unwrap());
    let value = |point: &Value| point[1].as_str().unwrap().parse::<f64>().unwrap();
    [points.clone().count() as f64, points.map(value).sum()]
}

fn compare_over(what: &str, data: &Data, step: i64) {
    let swarm = data.load_anthill();
    swarm.cluster.write("prometheus.yml", "");
    let prometheus = "prometheus --config.file=prometheus.yml --storage.tsdb.path=tsdb \
        --storage.tsdb.retention.time=60d --web.enable-remote-write-receiver --web.listen-address=@";
    let prometheus = Server::start(&swarm.cluster, prometheus, "/-/ready");
    let victoria = "victoria-metrics -storageDataPath store -retentionPeriod 60d -httpListenAddr @";
    let victoria = Server::start(&swarm.cluster, victoria, "/health");
    std::thread::scope(|scope| {
        scope.spawn(|| data.load_peer(&prometheus));
        data.load_peer(&victoria);
    });
    fetch(victoria.get("/internal/force_flush"));
    for pid in [swarm.pid(), prometheus.pid(), victoria.pid()] {
        await_idle(pid);
    }

    let window = (step + data.interval.max(15)).max(60);
    // No step falls just after a job's end, where the peers would need a stale marker.
    let [start, end] = [data.seconds.start + 4 * step + step / 2, data.seconds.end - step];
    let path = format!("/api/v1/query_range?start={start}&end={end}&step={step}");
    let url = format!("http://{}/prometheus{path}", swarm.cluster.address());
    let token = format!("Bearer {}", swarm.cluster.run("token"));
    let http = client();
    for (name, query) in QUERIES {
        let query = query.replace("WINDOW", &format!("{window}s"));
        let ask_us =
            || fetch(http.get(&url).header("Authorization", &token).query("query", &query));
        let ask = |peer: &Server, no_cache| {
            fetch(peer.get(&path).query("query", &query).query("nocache", no_cache))
        };
        let first = |ask: &dyn Fn() -> Vec<u8>| {
            let since = Instant::now();
            ask();
            1000.0 * since.elapsed().as_secs_f64()
        };
        let firsts =
            [first(&ask_us), first(&|| ask(&prometheus, "1")), first(&|| ask(&victoria, "1"))];
        let (ours, answer) = timed(ask_us);
        let (prometheus_ms, expected) = timed(|| ask(&prometheus, "1"));
        let (victoria_ms, _) = timed(|| ask(&victoria, "1"));
        let (cached_ms, _) = timed(|| ask(&victoria, "0"));
        for (found, expected) in digest(&answer).into_iter().zip(digest(&expected)) {
            assert!((found / expected - 1.0).abs() < 0.02, "{query}: {found}, not {expected}");
        }
        let peers = [("Prometheus", prometheus_ms), ("VictoriaMetrics", victoria_ms)];
        let faster = if prometheus_ms < victoria_ms { peers[0] } else { peers[1] };
        compare(&format!("{what}, {} nodes, {name}, ms", data.nodes), ours, faster, 0.5);
        println!("  {peers:.0?}; with VictoriaMetrics' cache of results {cached_ms:.0}");
        println!("  the first time, on Anthill and on each peer: {firsts:.0?}");
    }
}

/// Compares an hour of samples a second apart, and 30 days of samples a minute apart.
pub(crate) fn measure(nodes_for_hour: usize, nodes_for_month: usize) {
    // VictoriaMetrics does not answer for its last half minute.
    let end = (now() as i64 - 60) / 3600 * 3600;
    if nodes_for_hour > 0 {
        compare_over(
            "An hour",
            &Data { nodes: nodes_for_hour, seconds: end - 3600..end, interval: 1 },
            15,
        );
    }
    if nodes_for_month > 0 {
        let data = Data { nodes: nodes_for_month, seconds: end - 30 * DAY..end, interval: 60 };
        compare_over("30 days", &data, 3600);
    }
}
