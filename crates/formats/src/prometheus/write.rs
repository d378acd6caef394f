//! Maps Anthill's series to Prometheus's names and labels, and writes its text format.
//!
//! Prometheus derives rates itself, so a metric that Anthill shows as a rate is exposed as the
//! underlying total.

use std::collections::BTreeMap;
use std::fmt::Write;

use anthill_protocol::Name;
use anthill_protocol::telemetry::metric::{self, MetricKind, SeriesKey};

use super::figures::Figures;

/// The suffix of a counter's name as a rate, and as a total.
const TOTALS: [(&str, &str); 5] = [
    ("_per_second", "_total"),
    ("_cores", "_seconds_total"),
    ("_ratio", "_seconds_total"),
    ("_threads", "_seconds_total"),
    ("power_watts", "energy_joules_total"),
];

/// The Prometheus name of a series, or `None` if it cannot be exposed. Added sensors' metrics and
/// node_exporter's series keep their names, so that existing dashboards work.
pub fn name(key: &SeriesKey) -> Option<String> {
    let name = &*key.metric;
    let owner = if key.job.is_some() { "job" } else { "node" };
    let total = TOTALS
        .iter()
        .filter(|_| key.kind == MetricKind::Counter)
        .find_map(|(rate, total)| Some(format!("{}{total}", name.strip_suffix(rate)?)));
    // A node must not be able to pass its series off as the cluster's own.
    (metric::is_valid_name(name) && !name.starts_with("anthill_")).then(|| {
        match key.has_prometheus_name() {
            true => name.to_owned(),
            false => format!("anthill_{owner}_{}", total.as_deref().unwrap_or(name)),
        }
    })
}

/// The stored metrics to which [`name`] could give this name.
pub fn stored_names(name: &str) -> Vec<String> {
    let Some(rest) = name.strip_prefix("anthill_") else { return vec![name.into()] };
    let Some(total) = rest.strip_prefix("node_").or(rest.strip_prefix("job_")) else {
        return Vec::new();
    };
    let rates = TOTALS
        .iter()
        .filter_map(|(rate, suffix)| Some(format!("{}{rate}", total.strip_suffix(suffix)?)));
    rates.chain([total.into()]).collect()
}

/// Whether the series of this Prometheus name have [`target_labels`].
pub fn has_target_labels(name: &str) -> bool {
    name.starts_with(metric::EXPORTER_PREFIX)
}

/// The labels by which dashboards for node_exporter choose a machine, and Anthill's own.
pub fn target_labels(node: &Name) -> [(&'static str, &str); 3] {
    [("instance", node.as_str()), ("job", "node"), ("node", node.as_str())]
}

/// Whether a Prometheus label of this name is always the stored label of the same name.
pub fn is_stored_label(name: &str) -> bool {
    !["node", "job_id", "instance", "job"].contains(&name)
        && !name.starts_with("__")
        && !name.starts_with("exported_")
}

/// The Prometheus labels of a series, sorted by name. A label that clashes with Anthill's own gets
/// the `exported_` prefix, as in Prometheus.
pub fn labels(node: &Name, key: &SeriesKey) -> BTreeMap<String, String> {
    let is_target = key.job.is_none() && has_target_labels(&key.metric);
    let own = key.labels.iter().filter(|(name, _)| {
        metric::is_valid_name(name) && !name.contains(':') && !name.starts_with("__")
    });
    let own = own.map(|(name, value)| match (name.trim_start_matches("exported_"), is_target) {
        ("node" | "job_id", _) | ("instance" | "job", true) => {
            (format!("exported_{name}"), value.clone())
        }
        _ => (name.to_string(), value.clone()),
    });
    let added = target_labels(node).into_iter().filter(|(name, _)| is_target || *name == "node");
    own.chain(added.map(|(name, value)| (name.into(), value.into())))
        .chain(key.job.map(|job| ("job_id".into(), job.to_string())))
        .collect()
}

/// The type of the metric that has this Prometheus name. `key` is given for a sampled series.
pub fn metric_type(name: &str, key: Option<&SeriesKey>) -> &'static str {
    match key {
        _ if name.ends_with("_total") => "counter",
        // Such a series may be a counter, whatever its name.
        Some(key) if key.is_external() || key.has_prometheus_name() => "untyped",
        _ => "gauge",
    }
}

pub fn help(key: &SeriesKey) -> String {
    format!("What Anthill calls {}.", key.metric)
}

/// A scrape response under construction. Lines are grouped by metric, as the format requires.
#[derive(Default)]
pub struct Exposition(BTreeMap<String, String>);

impl Exposition {
    pub fn new(figures: &Figures) -> Self {
        let mut text = Self::default();
        for figure in &figures.0 {
            let labels = figure.labels.iter().map(|(name, value)| (*name, &**value));
            text.add(metric_type(figure.family.0, None), figure.family, labels, figure.value);
        }
        text
    }

    fn add<'a>(
        &mut self,
        kind: &str,
        (name, help): (&str, &str),
        labels: impl IntoIterator<Item = (&'a str, &'a str)>,
        value: f64,
    ) {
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
        self.add(
            metric_type(&name, Some(key)),
            (&name, &help(key)),
            labels.iter().map(|(name, value)| (&**name, &**value)),
            value,
        );
    }

    pub fn text(self) -> String {
        self.0.into_values().collect()
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    #[test]
    fn every_metric_is_found_again_by_its_prometheus_name() {
        let keys = metric::ALL.iter().flat_map(|it| [it.of_node(), it.of_job(JobId::new(1))]);
        for key in keys.chain([SeriesKey::external("room_celsius", Vec::new())]) {
            assert!(
                stored_names(&name(&key).unwrap()).contains(&key.metric.to_string()),
                "{key:?}"
            );
        }
        assert!(stored_names("anthill_quorum").is_empty());
    }

    #[test]
    fn only_node_exporters_series_are_labelled_as_a_scrape_would_label_them() {
        let names = |metric| {
            let key = SeriesKey::external(metric, Vec::new()).with_label("job", "own");
            Vec::from_iter(labels(&"n1".parse().unwrap(), &key).into_keys())
        };
        assert_eq!(names("node_load1"), ["exported_job", "instance", "job", "node"]);
        assert_eq!(names("room_celsius"), ["job", "node"]);
    }
}
