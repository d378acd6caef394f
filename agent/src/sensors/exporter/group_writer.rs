//! Collects one reading of node_exporter's series, and builds their keys only if they have changed.

use std::fmt::{Display, Write};
use std::path::Path;
use std::sync::Arc;

use anthill_protocol::telemetry::metric::{EXPORTER_PREFIX, MetricKind, SeriesKey};
use anthill_protocol::telemetry::series_group::SeriesGroup;

use super::parse;

/// Labels' names and values. A label whose value is empty is left out, as in Prometheus.
pub(super) type Labels<'a> = &'a [(&'static str, &'a str)];

#[derive(Default)]
pub(crate) struct GroupWriter {
    /// The keys of the previous reading.
    keys: Arc<[SeriesKey]>,
    /// This reading's keys so far, once one of them has differed from the previous reading's.
    changed_keys: Option<Vec<SeriesKey>>,
    values: Vec<i64>,
    /// Holds the name of the series that is being added.
    name: String,
}

impl GroupWriter {
    /// Adds a whole number, if it is known. `name` lacks the prefix `node_`.
    pub(crate) fn put(&mut self, name: impl Display, labels: Labels, value: Option<i64>) {
        self.put_scaled(&name, labels, value, 0);
    }

    /// Adds `value` times ten to the power of `exponent`, which must not be positive.
    pub(crate) fn put_scaled(
        &mut self,
        name: &dyn Display,
        labels: Labels,
        value: Option<i64>,
        exponent: i8,
    ) {
        let Some(value) = value else { return };
        self.name.clear();
        let _ = write!(self.name, "{EXPORTER_PREFIX}{name}");
        let place = self.values.len();
        self.values.push(value);
        if self.changed_keys.is_none()
            && let Some(key) = self.keys.get(place)
            && *key.metric == *self.name
            && key.exponent == exponent
            && has_labels(key, labels)
        {
            return;
        }
        let labels = labels.iter().filter(|(_, value)| !value.is_empty());
        let key = SeriesKey {
            metric: self.name.clone().into(),
            kind: MetricKind::Gauge,
            exponent,
            job: None,
            labels: labels.map(|&(name, value)| (name.into(), value.to_owned())).collect(),
        };
        self.changed_keys.get_or_insert_with(|| self.keys[..place].to_vec()).push(key);
    }

    /// Adds the number in each of a directory's files. The table has each metric's name after
    /// `prefix`, its file and its exponent.
    pub(super) fn put_files(
        &mut self,
        prefix: &str,
        labels: Labels,
        dir: &Path,
        table: &[(&str, &str, i8)],
    ) {
        for &(name, file, exponent) in table {
            let value = parse::number_in(dir.join(file));
            self.put_scaled(&format_args!("{prefix}_{name}"), labels, value, exponent);
        }
    }

    /// Adds a series of value 1, which has further labels that hold the text of the files of the
    /// same names. A label whose file has another name is written as `label=file`.
    pub(super) fn put_info(&mut self, name: &str, labels: Labels, dir: &Path, files: &'static str) {
        let texts = Vec::from_iter(files.split_ascii_whitespace().map(|entry| {
            let (label, file) = entry.split_once('=').unwrap_or((entry, entry));
            (label, parse::text_in(dir.join(file)))
        }));
        let more = texts.iter().map(|(label, text)| (*label, text.as_str()));
        self.put(name, &Vec::from_iter(labels.iter().copied().chain(more)), Some(1));
    }

    /// Ends the reading.
    pub(crate) fn finish(&mut self) -> SeriesGroup {
        if let Some(keys) = self.changed_keys.take() {
            self.keys = keys.into();
        } else if self.values.len() < self.keys.len() {
            self.keys = self.keys[..self.values.len()].into();
        }
        let group = SeriesGroup { keys: self.keys.clone(), values: self.values[..].into() };
        self.values.clear();
        group
    }
}

fn has_labels(key: &SeriesKey, labels: Labels) -> bool {
    let mut matched = 0;
    for &(name, value) in labels {
        match key.labels.get(matched) {
            _ if value.is_empty() => {}
            Some(label) if *label.0 == *name && *label.1 == *value => matched += 1,
            _ => return false,
        }
    }
    matched == key.labels.len()
}
