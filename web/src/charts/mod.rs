//! What each chart shows. `assets/charts.js` reads these as JSON and draws them.

pub(crate) mod job;
pub(crate) mod node;

use anthill_protocol::dossier::Moment;
use anthill_protocol::units::{format_size, size_unit};
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Style {
    Area,
    Line,
    /// On top of the traces before it.
    Stacked,
    /// One row of a heat map.
    Row,
}

#[derive(Clone, Copy)]
enum Unit<'a> {
    Named(&'a str),
    Percent,
    /// Scaled to suit the figures, and followed by this.
    Bytes(&'static str),
    /// Of a metric from outside, whose figures may be of any size, and so are not rounded.
    Unknown,
}

impl Unit<'_> {
    /// As far as a name says, by Prometheus's habits.
    fn of(metric: &str) -> Self {
        match metric {
            _ if metric.ends_with("_bytes") => Self::Bytes(""),
            _ if metric.ends_with("_bytes_per_second") => Self::Bytes("/s"),
            _ if metric.ends_with("_ratio") => Self::Percent,
            _ => Self::Unknown,
        }
    }
}

type Values = Vec<Option<f64>>;

#[derive(Serialize)]
struct Trace {
    name: String,
    style: Style,
    /// The first value's second, and the seconds between two.
    from: i64,
    interval: u64,
    values: Values,
    /// The lowest and the highest behind each value.
    band: Option<[Values; 2]>,
}

/// A level to read the traces against.
#[derive(Serialize)]
struct Level {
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
    /// Whether it takes the page's whole width.
    #[serde(skip)]
    pub(crate) is_wide: bool,
    unit: String,
    /// The first and last second of the time axis.
    span: (i64, i64),
    /// Whether those count from a job's start.
    is_elapsed: bool,
    traces: Vec<Trace>,
    levels: Vec<Level>,
    /// With no traces, they are the chart.
    moments: Vec<Moment>,
}

impl Chart {
    fn new(id: &str, title: &str, note: &str) -> Self {
        Self { id: id.into(), title: title.into(), note: note.into(), ..Self::default() }
    }

    /// A trace with no value at all is left out.
    fn with(mut self, traces: impl IntoIterator<Item = Trace>) -> Self {
        let has_value =
            |trace: &Trace| trace.style == Style::Row || trace.values.iter().any(Option::is_some);
        self.traces.extend(traces.into_iter().filter(has_value));
        self
    }

    fn limit(mut self, limit: Option<(String, f64)>) -> Self {
        self.levels.extend(limit.map(|(label, value)| Level { label, value, is_limit: true }));
        self
    }

    fn mark(mut self, mark: Option<(String, f64)>) -> Self {
        self.levels.extend(mark.map(|(label, value)| Level { label, value, is_limit: false }));
        self
    }

    fn in_units(mut self, unit: Unit) -> Self {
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
        values.iter_mut().for_each(|value| **value = (**value / divisor * 1e4).round() / 1e4);
        self.unit = name;
        self
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.traces.is_empty() && self.moments.is_empty()
    }

    /// A heat map or a timeline grows with its rows.
    pub(crate) fn height(&self) -> usize {
        match self.traces.first() {
            Some(Trace { style: Style::Row, .. }) => (70 + 16 * self.traces.len()).clamp(120, 420),
            None if !self.moments.is_empty() => 130,
            _ => 185,
        }
    }

    pub(crate) fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Gives the charts of one page the same time axis.
fn aligned(mut charts: Vec<Chart>) -> Vec<Chart> {
    let traces = charts.iter().flat_map(|chart| &chart.traces);
    let ends = traces.flat_map(|one| {
        [one.from, one.from + (one.values.len() as i64 - 1).max(0) * one.interval as i64]
    });
    let (first, last) = (ends.clone().min().unwrap_or(0), ends.max().unwrap_or(0));
    let span = if first == last { (first - 1, last + 1) } else { (first, last) };
    charts.iter_mut().for_each(|chart| chart.span = span);
    charts
}

fn bytes_level(label: &str, bytes: Option<u64>) -> Option<(String, f64)> {
    bytes.map(|bytes| (format!("{label} {}", format_size(bytes)), bytes as f64))
}
