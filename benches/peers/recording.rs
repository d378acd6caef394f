//! An hour of this machine's real counters, as node_exporter reads them, which all sides are fed.

use std::collections::HashMap;
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anthill_plugins::prometheus;
use anthill_protocol::RandomId;
use anthill_protocol::metric::{Kind, SeriesKey};
use anthill_protocol::sample::{Encoder, Frame, Sample};

use crate::harness::{Cluster, text};
use crate::servers::{Server, fetch};

pub(crate) const HOUR: usize = 3600;

#[derive(Clone)]
pub(crate) struct Recording {
    pub(crate) keys: Vec<SeriesKey>,
    columns: Vec<Vec<i64>>,
    /// Whether it is sent as an added sensor's values are.
    is_floats: bool,
}

/// Scrapes, with an empty line after each.
fn record(path: &Path) {
    println!("Recording an hour into {}, once. Let the machine work meanwhile.", path.display());
    let (scratch, since, mut all) = (Cluster::stopped(), Instant::now(), String::new());
    let exporter = Server::node_exporter(&scratch);
    for round in 0..HOUR as u64 {
        thread::sleep(Duration::from_secs(round).saturating_sub(since.elapsed()));
        let page = text(&fetch(exporter.get("/metrics")));
        all.extend(
            page.split_inclusive('\n').filter(|line| line.starts_with("node_")).chain(["\n"]),
        );
    }
    fs::write(path, all).unwrap();
}

/// As a built-in sensor would send it: in whole units of the fewest decimals that lose nothing.
fn as_integers(key: SeriesKey, values: &[f64]) -> (SeriesKey, Vec<i64>) {
    let kind = if key.metric.ends_with("_total") { Kind::Counter } else { Kind::Gauge };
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
    /// The series that are there throughout, less the exporter's timings of itself.
    pub(crate) fn load() -> Self {
        let path = Path::new(env!("CARGO_TARGET_TMPDIR")).join("recording.txt");
        if !path.exists() {
            record(&path);
        }
        let (mut order, mut seen) = (Vec::new(), HashMap::<SeriesKey, Vec<f64>>::new());
        for (key, value) in prometheus::lines(&fs::read_to_string(path).unwrap()).flatten() {
            seen.entry(key)
                .or_insert_with_key(|key| {
                    order.push(key.clone());
                    Vec::new()
                })
                // Further digits are left by the exporter's arithmetic, and are not the kernel's.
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
        let (key, value) = (self.keys[column].clone(), self.value(node, round, column));
        if !self.is_floats {
            return (key, value);
        }
        let bits = key.value(value).to_bits() as i64;
        (SeriesKey::external(key.metric, key.labels), bits)
    }

    /// Each node begins elsewhere in the hour, and has counters of its own height, which go
    /// on rising when it comes round to the start.
    pub(crate) fn value(&self, node: usize, round: usize, column: usize) -> i64 {
        let (values, at) = (&self.columns[column], round + node * 977 % HOUR);
        match self.keys[column].kind {
            Kind::Gauge => values[at % HOUR],
            Kind::Counter => {
                let rounds = (at / HOUR + node) as i64;
                values[at % HOUR] + rounds * (values[HOUR - 1] - values[0])
            }
        }
    }

    /// Chunks end at other moments on each node, as they do where agents have started apart.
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

    /// So many series that change, each the only one of its metric.
    pub(crate) fn lively(&self, count: usize) -> Vec<usize> {
        let is_lively = |&column: &usize| {
            let (key, values) = (&self.keys[column], &self.columns[column]);
            key.labels.is_empty() && key.kind == Kind::Gauge && values[0] != values[HOUR / 2]
        };
        (0..self.keys.len()).filter(is_lively).take(count).collect()
    }
}
