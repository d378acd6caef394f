//! Our series as Prometheus has them, and its text format.
//!
//! It derives rates itself, so what we read as a rate goes out as the total behind it.

use std::collections::BTreeMap;
use std::fmt::Write;

use anthill_protocol::Name;
use anthill_protocol::metric::{self, Kind, SeriesKey};

/// How a counter's name ends as a rate, and as a total.
const TOTALS: [(&str, &str); 5] = [
    ("_per_second", "_total"),
    ("_cores", "_seconds_total"),
    ("_ratio", "_seconds_total"),
    ("_threads", "_seconds_total"),
    ("power_watts", "energy_joules_total"),
];

/// What admins' sensors give keeps its name, so that their dashboards work.
pub(crate) fn name(key: &SeriesKey) -> Option<String> {
    let (name, owner) = (&*key.metric, if key.job.is_some() { "job" } else { "node" });
    let total = TOTALS
        .iter()
        .filter(|_| key.kind == Kind::Counter)
        .find_map(|(rate, total)| Some(format!("{}{total}", name.strip_suffix(rate)?)));
    let is_added = key.is_external() && key.job.is_none();
    // A node must not be able to pass its series off as the cluster's own.
    (metric::is_name(name) && !name.starts_with("anthill_")).then(|| match is_added {
        true => name.to_owned(),
        false => format!("anthill_{owner}_{}", total.as_deref().unwrap_or(name)),
    })
}

/// In the order of their names. One that clashes with ours is renamed as Prometheus would.
pub(crate) fn labels(node: &Name, key: &SeriesKey) -> BTreeMap<String, String> {
    let own = key.labels.iter().filter(|(name, _)| {
        metric::is_name(name) && !name.contains(':') && !name.starts_with("__")
    });
    let own = own.map(|(name, value)| match name.trim_start_matches("exported_") {
        "node" | "job_id" => (format!("exported_{name}"), value.clone()),
        _ => (name.to_string(), value.clone()),
    });
    own.chain([("node".into(), node.to_string())])
        .chain(key.job.map(|job| ("job_id".into(), job.to_string())))
        .collect()
}

/// Each metric's lines, which the format wants together.
#[derive(Default)]
pub struct Exposition(BTreeMap<String, String>);

impl Exposition {
    /// A name that ends in `_total` is a counter's.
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
        let (labels, help) = (labels(node, key), format!("What Anthill calls {}.", key.metric));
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
