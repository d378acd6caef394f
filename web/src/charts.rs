//! What each chart shows. `assets/site.js` reads these as JSON and draws them.

use anthill_protocol::metric::{self, Metric};
use anthill_protocol::profile::{Profile, Series};
use anthill_protocol::units::{format_count, format_size, size_unit};
use anthill_protocol::view::NodeView;
use serde::Serialize;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Style {
    Area,
    Line,
    /// Hidden until chosen in the legend, since its scale could flatten the rest.
    Optional,
    /// One row of a heat map.
    Row,
}

#[derive(Clone, Copy)]
enum Unit {
    Named(&'static str),
    Percent,
    /// Scaled to suit the figures, and followed by this.
    Bytes(&'static str),
}

#[derive(Serialize)]
struct Trace {
    name: String,
    style: Style,
    points: Vec<(i64, Option<f64>)>,
}

/// A level to read the traces against.
#[derive(Serialize)]
struct Level {
    label: String,
    value: f64,
    is_limit: bool,
}

#[derive(Serialize)]
pub(crate) struct Chart {
    pub(crate) id: &'static str,
    #[serde(skip)]
    pub(crate) title: &'static str,
    #[serde(skip)]
    pub(crate) note: &'static str,
    unit: String,
    /// The first and last second of the time axis.
    span: (i64, i64),
    traces: Vec<Trace>,
    levels: Vec<Level>,
}

impl Chart {
    fn new(id: &'static str, title: &'static str, note: &'static str) -> Self {
        Self {
            id,
            title,
            note,
            unit: String::new(),
            span: (0, 0),
            traces: Vec::new(),
            levels: Vec::new(),
        }
    }

    /// Adds each series of `metric` that has a value. They are told apart by label and by node.
    fn with(mut self, all: &[Series], metric: Metric, name: &str, style: Style) -> Self {
        let has_value = |series: &&Series| series.points.iter().any(|(_, value)| value.is_some());
        let is_wide = all.iter().any(|series| series.node != all[0].node);
        let style = if is_wide && style == Style::Area { Style::Line } else { style };
        for series in all.iter().filter(|series| series.metric == metric.name).filter(has_value) {
            let node = is_wide.then_some(series.node.as_str());
            let words =
                [name].into_iter().chain(series.labels.values().map(String::as_str)).chain(node);
            let name = words.collect::<Vec<_>>().join(" ").trim().to_owned();
            self.traces.push(Trace { name, style, points: series.points.clone() });
        }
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
        let traces = self.traces.iter_mut().flat_map(|trace| &mut trace.points);
        let levels = self.levels.iter_mut().map(|level| &mut level.value);
        let mut values: Vec<&mut f64> =
            traces.filter_map(|(_, value)| value.as_mut()).chain(levels).collect();
        let (divisor, name) = match unit {
            Unit::Named(name) => (1.0, name.to_owned()),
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
        self.traces.is_empty()
    }

    pub(crate) fn json(&self) -> String {
        serde_json::to_string(self).unwrap_or_default()
    }
}

/// Gives the charts of one page the same time axis.
fn aligned(mut charts: Vec<Chart>) -> Vec<Chart> {
    let points = charts.iter().flat_map(|chart| &chart.traces).flat_map(|trace| &trace.points);
    let seconds = points.map(|&(second, _)| second);
    let (first, last) = (seconds.clone().min().unwrap_or(0), seconds.max().unwrap_or(0));
    let span = if first == last { (first - 1, last + 1) } else { (first, last) };
    charts.iter_mut().for_each(|chart| chart.span = span);
    charts
}

fn bytes_level(label: &str, bytes: Option<u64>) -> Option<(String, f64)> {
    bytes.map(|bytes| (format!("{label} {}", format_size(bytes)), bytes as f64))
}

fn io(series: &[Series], note: &'static str) -> Chart {
    Chart::new("io", "I/O", note)
        .with(series, metric::IO_WRITTEN, "written", Style::Area)
        .with(series, metric::IO_READ, "read", Style::Line)
        .in_units(Unit::Bytes("/s"))
}

fn network(series: &[Series], note: &'static str) -> Chart {
    Chart::new("network", "Network", note)
        .with(series, metric::NETWORK_RECEIVED, "received", Style::Area)
        .with(series, metric::NETWORK_SENT, "sent", Style::Line)
        .in_units(Unit::Bytes("/s"))
}

fn pressure(series: &[Series]) -> Chart {
    Chart::new("pressure", "Waiting", "Share of the time in which some task was held up")
        .with(series, metric::PRESSURE_CPU, "for a CPU", Style::Line)
        .with(series, metric::PRESSURE_IO, "for I/O", Style::Line)
        .with(series, metric::PRESSURE_MEMORY, "for memory", Style::Line)
        .in_units(Unit::Percent)
}

pub(crate) fn of_job(Profile { job, series, node_series, .. }: &Profile) -> Vec<Chart> {
    let cpus =
        job.allocation.iter().map(|share| share.cpus).fold(job.requested.cpus_per_task, u32::max);
    let (own, whole) =
        if job.nodes.len() > 1 { ("", "all of") } else { ("this job", "whole node") };
    aligned(vec![
        Chart::new("cpu", "CPU", "CPUs kept busy")
            .with(series, metric::CPU_USED, own, Style::Area)
            .with(node_series, metric::CPU_USED, whole, Style::Optional)
            .limit(Some((format!("requested {}", format_count(cpus, "CPU")), cpus.into())))
            .in_units(Unit::Named("CPUs")),
        Chart::new("memory", "Memory", "Page cache is not need: the kernel gives it up")
            .with(series, metric::MEMORY_USED, "needed", Style::Area)
            .with(series, metric::MEMORY_CACHE, "page cache", Style::Line)
            .limit(bytes_level("requested", job.requested.memory_bytes))
            .mark(bytes_level("peak", job.usage.memory_peak_bytes))
            .in_units(Unit::Bytes("")),
        io(series, "To and from storage, not counting reads from the cache"),
        network(node_series, "The whole node's, including other jobs"),
        pressure(series),
        Chart::new("processes", "Processes", "Alive at each sample")
            .with(series, metric::PROCESSES, "processes", Style::Area)
            .with(series, metric::THREADS, "threads", Style::Line)
            .in_units(Unit::Named("")),
    ])
}

pub(crate) fn node_metrics() -> Vec<String> {
    use metric::*;
    let metrics = [
        CPU_USED,
        CPU_IOWAIT,
        CORE_USED,
        LOAD_1,
        MEMORY_USED,
        MEMORY_CACHE,
        SWAP_USED,
        IO_READ,
        IO_WRITTEN,
        NETWORK_RECEIVED,
        NETWORK_SENT,
        PRESSURE_CPU,
        PRESSURE_IO,
        PRESSURE_MEMORY,
        DISK_BUSY,
        FILESYSTEM_USED,
        FILESYSTEM_AVAILABLE,
    ];
    metrics.map(|metric| metric.name.to_owned()).into()
}

/// Used over used plus available, as `df` counts it.
fn fullness(all: &[Series]) -> Vec<Series> {
    let of = |metric: Metric| all.iter().filter(move |series| series.metric == metric.name);
    let series = of(metric::FILESYSTEM_USED).filter_map(|used| {
        let available =
            of(metric::FILESYSTEM_AVAILABLE).find(|series| series.labels == used.labels)?;
        let points =
            used.points.iter().zip(&available.points).map(|(&(second, used), &(_, available))| {
                (
                    second,
                    used.zip(available).map(|(used, available)| used / (used + available).max(1.0)),
                )
            });
        Some(Series { points: points.collect(), ..used.clone() })
    });
    series.collect()
}

pub(crate) fn of_node(node: &NodeView, series: &[Series]) -> Vec<Chart> {
    let cpus = node.hardware.cpus;
    aligned(vec![
        Chart::new("cpu", "CPU", "CPUs kept busy, by anyone")
            .with(series, metric::CPU_USED, "used", Style::Area)
            .with(series, metric::CPU_IOWAIT, "idle, waiting for I/O", Style::Line)
            .with(series, metric::LOAD_1, "load average", Style::Line)
            .limit(Some((format_count(cpus, "CPU"), cpus.into())))
            .in_units(Unit::Named("CPUs")),
        Chart::new("cores", "Each CPU", "Share of the time that it was busy")
            .with(series, metric::CORE_USED, "cpu", Style::Row)
            .in_units(Unit::Percent),
        Chart::new("memory", "Memory", "Used is what the kernel cannot give up")
            .with(series, metric::MEMORY_USED, "used", Style::Area)
            .with(series, metric::MEMORY_CACHE, "page cache", Style::Line)
            .with(series, metric::SWAP_USED, "swap", Style::Line)
            .limit(bytes_level("installed", Some(node.hardware.memory_bytes)))
            .in_units(Unit::Bytes("")),
        pressure(series),
        io(series, "Summed over the node's disks"),
        network(series, "Summed over the node's interfaces"),
        Chart::new("disks", "Disks", "Share of the time that each was busy")
            .with(series, metric::DISK_BUSY, "", Style::Line)
            .in_units(Unit::Percent),
        Chart::new("filesystems", "File systems", "How full each is")
            .with(&fullness(series), metric::FILESYSTEM_USED, "", Style::Line)
            .limit(Some(("full".into(), 1.0)))
            .in_units(Unit::Percent),
    ])
}
