//! Runs the other systems' servers on loopback, and measures any process's CPU and memory.

use std::collections::BTreeMap;
use std::fs;
use std::process::Child;
use std::time::Duration;

use anthill_test_support::enrolled::free_address;
use anthill_test_support::harness::{Cluster, eventually, signal};
use nix::sys::signal::Signal;
use nix::time::clock_getcpuclockid;
use nix::unistd::Pid;
use prost::Message;

use crate::recording::Recording;

/// The CPU time of all the process's threads.
pub(crate) fn cpu_seconds(pid: u32) -> f64 {
    Duration::from(clock_getcpuclockid(Pid::from_raw(pid as i32)).unwrap().now().unwrap())
        .as_secs_f64()
}

/// A field of `/proc/PID/status` or `smaps_rollup`, in MiB.
pub(crate) fn mib(pid: u32, field: &str) -> f64 {
    let text = ["status", "smaps_rollup"]
        .map(|file| fs::read_to_string(format!("/proc/{pid}/{file}")).unwrap());
    let kib = text
        .iter()
        .flat_map(|it| it.lines())
        .find_map(|line| line.strip_prefix(field)?.strip_suffix(" kB"));
    kib.unwrap().trim_start_matches(':').trim().parse::<f64>().unwrap() / 1024.0
}

pub(crate) fn client() -> ureq::Agent {
    ureq::Agent::config_builder().proxy(None).build().into()
}

pub(crate) fn fetch(request: ureq::RequestBuilder<ureq::typestate::WithoutBody>) -> Vec<u8> {
    request.call().unwrap().body_mut().with_config().limit(1 << 30).read_to_vec().unwrap()
}

/// Remote write's `WriteRequest`, `TimeSeries`, `Label` and `Sample`.
#[derive(Message)]
struct Write(#[prost(message, repeated, tag = "1")] Vec<Series>);
#[derive(Message)]
struct Series(
    #[prost(message, repeated, tag = "1")] Vec<Label>,
    #[prost(message, repeated, tag = "2")] Vec<Point>,
);
#[derive(Message)]
struct Label(#[prost(string, tag = "1")] String, #[prost(string, tag = "2")] String);
#[derive(Message)]
struct Point(#[prost(double, tag = "1")] f64, #[prost(int64, tag = "2")] i64);

pub(crate) struct Server {
    process: Child,
    url: String,
    http: ureq::Agent,
}

impl Server {
    /// Starts a server and waits until the path `ready` answers. `@` in the command stands for its
    /// address.
    pub(crate) fn start(scratch: &Cluster, command: &str, ready: &str) -> Self {
        let address = free_address();
        let process =
            scratch.shell(&format!("exec {} 2>/dev/null", command.replace('@', &address))).spawn();
        let mut server =
            Self { process: process.unwrap(), url: format!("http://{address}"), http: client() };
        eventually(&format!("{command} answers"), || {
            assert!(server.process.try_wait().unwrap().is_none(), "cannot run {command}");
            server.get(ready).call().is_ok()
        });
        server
    }

    pub(crate) fn node_exporter(scratch: &Cluster, options: &str) -> Self {
        // Debian's build adds the systemd collector to the defaults.
        let command = "prometheus-node-exporter --no-collector.systemd --web.listen-address=@";
        Self::start(scratch, &format!("{command} {options}"), "/")
    }

    pub(crate) fn pid(&self) -> u32 {
        self.process.id()
    }

    pub(crate) fn get(&self, path: &str) -> ureq::RequestBuilder<ureq::typestate::WithoutBody> {
        self.http.get(format!("{}{path}", self.url))
    }

    /// Sends one remote write message for each node and second, with one sample of each column.
    pub(crate) fn write(
        &self,
        recording: &Recording,
        columns: &[usize],
        nodes: usize,
        seconds: std::ops::Range<i64>,
    ) {
        let of_node = |node: usize| {
            let series = columns.iter().map(|&column| {
                let key = &recording.keys[column];
                let own = [("__name__", &*key.metric), ("node", &node.to_string())]
                    .map(|(a, b)| Label(a.into(), b.into()));
                let mut labels = Vec::from_iter(
                    key.labels.iter().map(|(a, b)| Label(a.to_string(), b.clone())).chain(own),
                );
                labels.sort_by(|a, b| a.0.cmp(&b.0));
                Series(labels, vec![Point::default()])
            });
            Write(series.collect())
        };
        let mut messages: Vec<Write> = (0..nodes).map(of_node).collect();
        for (round, second) in seconds.enumerate() {
            for (node, message) in messages.iter_mut().enumerate() {
                for (Series(_, points), &column) in message.0.iter_mut().zip(columns) {
                    points[0] = Point(
                        recording.keys[column].value(recording.value(node, round, column)),
                        1000 * second,
                    );
                }
                self.send(message);
            }
        }
    }

    /// Sends one remote write message. Each series has its labels, and its values by Unix second.
    pub(crate) fn write_series(
        &self,
        all: impl Iterator<Item = (BTreeMap<String, String>, Vec<(i64, f64)>)>,
    ) {
        let series = all.map(|(labels, points)| {
            let labels = labels.into_iter().map(|(name, value)| Label(name, value));
            let points = points.into_iter().map(|(second, value)| Point(value, 1000 * second));
            Series(labels.collect(), points.collect())
        });
        self.send(&Write(series.collect()));
    }

    fn send(&self, message: &Write) {
        let body = snap::raw::Encoder::new().compress_vec(&message.encode_to_vec()).unwrap();
        let request = self.http.post(format!("{}/api/v1/write", self.url));
        request.header("Content-Encoding", "snappy").send(&body[..]).unwrap();
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        signal(self.pid(), Signal::SIGTERM);
        self.process.wait().unwrap();
    }
}
