//! The data of each chart. `assets/charts.js` reads it as JSON and draws it.

pub(crate) mod job;
pub(crate) mod node;
pub(crate) mod query;
pub(crate) mod timeline;

use anthill_protocol::job::attempt_profile::TimelineEvent;
use anthill_protocol::units::{format_size, size_unit};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Style {
    Area,
    Line,
    /// The trace is stacked on top of those before it.
    Stacked,
    /// The trace is one row of a heat map.
    Row,
}

#[derive(Clone, Copy)]
pub(crate) enum Unit<'a> {
    Named(&'a str),
    Percent,
    /// Bytes, scaled to suit the values. The text is a suffix for the unit, such as `/s`.
    Bytes(&'static str),
    /// The unit of an external metric. Its values may have any magnitude, so they are not rounded.
    Unknown,
}

impl Unit<'_> {
    /// Infers the unit from a metric's name, by Prometheus's naming conventions.
    pub(crate) fn of(metric: &str) -> Self {
        match metric {
            _ if metric.ends_with("_bytes") => Self::Bytes(""),
            _ if metric.ends_with("_bytes_per_second") => Self::Bytes("/s"),
            _ if metric.ends_with("_ratio") => Self::Percent,
            _ => Self::Unknown,
        }
    }
}

pub(crate) type Values = Vec<Option<f64>>;

#[derive(Serialize)]
pub(crate) struct Trace {
    pub(crate) name: String,
    pub(crate) style: Style,
    /// The time of the first value, in seconds. `interval` is the seconds between values.
    pub(crate) from: i64,
    pub(crate) interval: u64,
    pub(crate) values: Values,
    /// The minimum and maximum of the samples behind each value.
    pub(crate) band: Option<[Values; 2]>,
}

/// A horizontal reference line, such as a limit.
#[derive(Serialize)]
struct ReferenceLine {
    label: String,
    value: f64,
    is_limit: bool,
}

#[derive(Default, Serialize)]
pub(crate) struct Chart {
    pub(crate) id: String,
    #[serde(skip)]
    pub(crate) title: String,
    #[serde(skip)]
    pub(crate) note: String,
    /// Whether the chart takes the page's whole width.
    #[serde(skip)]
    pub(crate) is_wide: bool,
    unit: String,
    /// The first and last second of the time axis.
    pub(crate) span: (i64, i64),
    /// Whether the time axis counts from a job's start.
    is_elapsed: bool,
    traces: Vec<Trace>,
    levels: Vec<ReferenceLine>,
    /// The timeline events to mark. A chart with no traces shows only these.
    events: Vec<TimelineEvent>,
}

impl Chart {
    pub(crate) fn new(id: &str, title: &str, note: &str) -> Self {
        Self { id: id.into(), title: title.into(), note: note.into(), ..Self::default() }
    }

    /// Adds traces, except lines that have no values at all.
    pub(crate) fn with(mut self, traces: impl IntoIterator<Item = Trace>) -> Self {
        let has_value =
            |trace: &Trace| trace.style == Style::Row || trace.values.iter().any(Option::is_some);
        self.traces.extend(traces.into_iter().filter(has_value));
        self
    }

    pub(crate) fn limit(mut self, limit: Option<(String, f64)>) -> Self {
        self.levels.extend(limit.map(|(label, value)| ReferenceLine {
            label,
            value,
            is_limit: true,
        }));
        self
    }

    pub(crate) fn mark(mut self, mark: Option<(String, f64)>) -> Self {
        self.levels.extend(mark.map(|(label, value)| ReferenceLine {
            label,
            value,
            is_limit: false,
        }));
        self
    }

    pub(crate) fn in_units(mut self, unit: Unit) -> Self {
        let lines = self
            .traces
            .iter_mut()
            .flat_map(|trace| trace.band.iter_mut().flatten().chain([&mut trace.values]));
        let levels = self.levels.iter_mut().map(|level| &mut level.value);
        let mut values: Vec<&mut f64> = lines.flatten().flatten().chain(levels).collect();
        let (divisor, name) = match unit {
            Unit::Named(name) => (1.0, name.to_owned()),
            Unit::Unknown => return self,
            Unit::Percent => (0.01, "%".to_owned()),
            Unit::Bytes(suffix) => {
                let (divisor, name) =
                    size_unit(values.iter().fold(0.0, |most, value| value.max(most)));
                (divisor, format!("{name}{suffix}"))
            }
        };
        for value in values.iter_mut() {
            **value = (**value / divisor * 1e4).round() / 1e4;
        }
        self.unit = name;
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.traces.is_empty() && self.events.is_empty()
    }

    /// Returns the chart's least height in pixels. A heat map grows with its rows, and the browser
    /// makes a timeline as tall as its labels need.
    pub(crate) fn height(&self) -> usize {
        match self.traces.first() {
            Some(Trace { style: Style::Row, .. }) => (42 + 16 * self.traces.len()).clamp(90, 420),
            None if !self.events.is_empty() => 60,
            _ => 185,
        }
    }

    pub(crate) fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Gives the charts of one page the same time axis.
pub(crate) fn align_time_axes(mut charts: Vec<Chart>) -> Vec<Chart> {
    let traces = charts.iter().flat_map(|chart| &chart.traces);
    let ends = traces.flat_map(|one| {
        [one.from, one.from + (one.values.len() as i64 - 1).max(0) * one.interval as i64]
    });
    let first = ends.clone().min().unwrap_or(0);
    let last = ends.max().unwrap_or(0);
    let span = if first == last { (first - 1, last + 1) } else { (first, last) };
    for chart in charts.iter_mut() {
        chart.span = span;
    }
    charts
}

fn bytes_level(label: &str, bytes: Option<u64>) -> Option<(String, f64)> {
    bytes.map(|bytes| (format!("{label} {}", format_size(bytes)), bytes as f64))
}
