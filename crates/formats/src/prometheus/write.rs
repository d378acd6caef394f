//! Maps Anthill's series to Prometheus's names and labels, and writes its text format.
//!
//! Prometheus derives rates itself, so a metric that Anthill shows as a rate is exposed as the
//! underlying total.

use std::collections::BTreeMap;
use std::fmt::Write;

use anthill_protocol::Name;
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};

/// The suffix of a counter's name as a rate, and as a total.
const TOTALS: [(&str, &str); 5] = [
    ("_per_second", "_total"),
    ("_cores", "_seconds_total"),
    ("_ratio", "_seconds_total"),
    ("_threads", "_seconds_total"),
    ("power_watts", "energy_joules_total"),
];

/// The Prometheus name of a series, or `None` if it cannot be exposed. Metrics from added sensors
/// keep their names, so that existing dashboards work.
pub fn name(key: &SeriesKey) -> Option<String> {
    let name = &*key.metric;
    let owner = if key.job.is_some() { "job" } else { "node" };
    let total = TOTALS
        .iter()
        .filter(|_| key.kind == MetricKind::Counter)
        .find_map(|(rate, total)| Some(format!("{}{total}", name.strip_suffix(rate)?)));
    let is_added = key.is_external() && key.job.is_none();
    // A node must not be able to pass its series off as the cluster's own.
    (metric::is_valid_name(name) && !name.starts_with("anthill_")).then(|| match is_added {
        true => name.to_owned(),
        false => format!("anthill_{owner}_{}", total.as_deref().unwrap_or(name)),
    })
}

/// The Prometheus labels of a series, sorted by name. A label that clashes with Anthill's own gets
/// the `exported_` prefix, as in Prometheus.
pub fn labels(node: &Name, key: &SeriesKey) -> BTreeMap<String, String> {
    let own = key.labels.iter().filter(|(name, _)| {
        metric::is_valid_name(name) && !name.contains(':') && !name.starts_with("__")
    });
    let own = own.map(|(name, value)| match name.trim_start_matches("exported_") {
        "node" | "job_id" => (format!("exported_{name}"), value.clone()),
        _ => (name.to_string(), value.clone()),
    });
    own.chain([("node".into(), node.to_string())])
        .chain(key.job.map(|job| ("job_id".into(), job.to_string())))
        .collect()
}

/// A scrape response under construction. Lines are grouped by metric, as the format requires.
#[derive(Default)]
pub struct Exposition(BTreeMap<String, String>);

impl Exposition {
    /// Adds a sample. It is a counter if its name ends in `_total`, and otherwise a gauge.
    pub fn add<'a>(
        &mut self,
        (name, help): (&str, &str),
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        value: f64,
    ) {
        self.add_as("gauge", (name, help), labels, value);
    }

    fn add_as<'a>(
        &mut self,
        kind: &str,
        (name, help): (&str, &str),
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        value: f64,
    ) {
        let kind = if name.ends_with("_total") { "counter" } else { kind };
        let text = self
            .0
            .entry(name.into())
            .or_insert_with(|| format!("# HELP {name} {help}\n# TYPE {name} {kind}\n"));
        let escaped =
            |value: &str| value.replace('\\', r"\\").replace('"', r#"\""#).replace('\n', r"\n");
        let labels: Vec<String> = labels
            .into_iter()
            .map(|(name, value)| format!(r#"{name}="{}""#, escaped(value)))
            .collect();
        let labels =
            if labels.is_empty() { String::new() } else { format!("{{{}}}", labels.join(",")) };
        let _ = writeln!(text, "{name}{labels} {value:?}");
    }

    pub fn add_series(&mut self, node: &Name, key: &SeriesKey, value: f64) {
        let Some(name) = name(key) else { return };
        let labels = labels(node, key);
        let help = format!("What Anthill calls {}.", key.metric);
        let kind = if key.is_external() { "untyped" } else { "gauge" };
        self.add_as(
            kind,
            (&name, &help),
            labels.iter().map(|(name, value)| (&**name, &**value)),
            value,
        );
    }

    pub fn text(self) -> String {
        self.0.into_values().collect()
    }
}
