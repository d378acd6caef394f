//! An hour of this machine's real counters, as node_exporter reads them. Every system under test is
//! fed this data.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anthill_formats::prometheus::parse;
use anthill_protocol::RandomId;
use anthill_protocol::telemetry::metric::{MetricKind, SeriesKey};
use anthill_protocol::telemetry::sample::{Encoder, Frame, Sample};
use anthill_test_support::harness::{Cluster, text};

use crate::servers::{Server, fetch};

pub(crate) const HOUR: usize = 3600;

#[derive(Clone)]
pub(crate) struct Recording {
    pub(crate) keys: Vec<SeriesKey>,
    columns: Vec<Vec<i64>>,
    /// Whether the values are sent as floats, as an added sensor's are.
    is_floats: bool,
}

/// Records an hour of scrapes to `path`, with an empty line after each.
fn record(path: &Path) {
    println!("Recording an hour into {}, once. Let the machine work meanwhile.", path.display());
    let scratch = Cluster::stopped();
    let since = Instant::now();
    let mut all = String::new();
    let exporter = Server::node_exporter(&scratch, "");
    for round in 0..HOUR as u64 {
        thread::sleep(Duration::from_secs(round).saturating_sub(since.elapsed()));
        let page = text(&fetch(exporter.get("/metrics")));
        all.extend(
            page.split_inclusive('\n').filter(|line| line.starts_with("node_")).chain(["\n"]),
        );
    }
    fs::write(path, all).unwrap();
}

/// Encodes values as a built-in sensor would: as integers, with the fewest decimals that lose
/// nothing.
fn as_integers(key: SeriesKey, values: &[f64]) -> (SeriesKey, Vec<i64>) {
    let kind = if key.metric.ends_with("_total") { MetricKind::Counter } else { MetricKind::Gauge };
    let exact = (0..=9).find_map(|decimals: i8| {
        let key = SeriesKey { kind, exponent: -decimals, ..key.clone() };
        let whole = |&value: &f64| {
            Some((value * 10_f64.powi(decimals.into())).round() as i64)
                .filter(|&n| key.value(n) == value)
        };
        Some(key.clone()).zip(values.iter().map(whole).collect())
    });
    exact.unwrap_or_else(|| (key, values.iter().map(|value| value.to_bits() as i64).collect()))
}

impl Recording {
    /// Loads the series that are present throughout the hour, except the exporter's own timings.
    pub(crate) fn load() -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("recording.txt");
        if !path.exists() {
            record(&path);
        }
        let mut order = Vec::new();
        let mut seen = HashMap::<SeriesKey, Vec<f64>>::new();
        for (key, value) in parse::parse_lines(&fs::read_to_string(path).unwrap()).flatten() {
            seen.entry(key)
                .or_insert_with_key(|key| {
                    order.push(key.clone());
                    Vec::new()
                })
                // Any further digits come from the exporter's arithmetic, not from the kernel.
                .push(format!("{value:.14e}").parse().unwrap());
        }
        let is_kept =
            |key: &SeriesKey| seen[key].len() == HOUR && !key.metric.starts_with("node_scrape_");
        let all =
            order.into_iter().filter(is_kept).map(|key| as_integers(key.clone(), &seen[&key]));
        let (keys, columns): (Vec<_>, Vec<_>) = all.unzip();
        assert!(keys.len() >= 350, "the recording has only {} whole series", keys.len());
        let changes =
            columns.iter().flat_map(|all: &Vec<i64>| all.windows(2)).filter(|it| it[0] != it[1]);
        println!("{} series, of which {} change in a second", keys.len(), changes.count() / HOUR);
        Self { keys, columns, is_floats: false }
    }

    pub(crate) fn in_floats(&self) -> Self {
        Self { is_floats: true, ..self.clone() }
    }

    pub(crate) fn sent(&self, node: usize, round: usize, column: usize) -> (SeriesKey, i64) {
        let key = self.keys[column].clone();
        let value = self.value(node, round, column);
        if !self.is_floats {
            return (key, value);
        }
        let bits = key.value(value).to_bits() as i64;
        (SeriesKey::external(key.metric, key.labels), bits)
    }

    /// Each node starts at a different point in the hour, and has its own counter offsets. Counters
    /// keep rising when the recording wraps around.
    pub(crate) fn value(&self, node: usize, round: usize, column: usize) -> i64 {
        let values = &self.columns[column];
        let at = round + node * 977 % HOUR;
        match self.keys[column].kind {
            MetricKind::Gauge => values[at % HOUR],
            MetricKind::Counter => {
                let rounds = (at / HOUR + node) as i64;
                values[at % HOUR] + rounds * (values[HOUR - 1] - values[0])
            }
        }
    }

    /// One node's frames. Chunks end at different times on each node, as they do when agents start
    /// at different times.
    pub(crate) fn frames(&self, node: usize, seconds: std::ops::Range<i64>) -> Vec<Frame> {
        let mut encoder = Encoder::new(RandomId::generate());
        let frames = seconds.enumerate().map(|(round, second)| {
            if round == 1 + node * 37 % 300 {
                encoder.close_chunk();
            }
            let values = (0..self.keys.len()).map(|column| self.sent(node, round, column));
            encoder.encode(Sample {
                second,
                clock_ms: 1000 * second + fastrand::i64(0..2),
                values: values.collect(),
            })
        });
        frames.collect()
    }

    /// The columns of `count` series that change, each the only series of its metric.
    pub(crate) fn changing_gauges(&self, count: usize) -> Vec<usize> {
        let is_changing = |&column: &usize| {
            let key = &self.keys[column];
            let values = &self.columns[column];
            key.labels.is_empty() && key.kind == MetricKind::Gauge && values[0] != values[HOUR / 2]
        };
        (0..self.keys.len()).filter(is_changing).take(count).collect()
    }
}
