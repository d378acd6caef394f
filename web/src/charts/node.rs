//! Builds the charts of a node's page.

use anthill_protocol::api::profile::Series;
use anthill_protocol::api::view::NodeView;
use anthill_protocol::telemetry::metric::{self, Metric};
use anthill_protocol::units::format_count;

use super::{Chart, Style, Trace, Unit, align_time_axes, bytes_level};

/// Builds one trace for each series of `metric`, named by its labels.
fn traces(all: &[Series], metric: Metric, name: &str, style: Style) -> Vec<Trace> {
    named_traces(all, metric.name, name, style)
}

fn named_traces(all: &[Series], metric: &str, name: &str, style: Style) -> Vec<Trace> {
    let traces = all.iter().filter(|series| series.metric == metric).filter_map(
        |Series { labels, points, .. }| {
            // Name a GPU by its device if possible, which is shorter than its UUID.
            let shown = labels
                .iter()
                .filter(|(label, _)| *label != "gpu" || !labels.contains_key("device"));
            let words: Vec<&str> =
                [name].into_iter().chain(shown.map(|(_, value)| &**value)).collect();
            let (from, _) = points.iter().next()?;
            let interval = points.interval;
            let values = points.values().collect();
            Some(Trace {
                name: words.join(" ").trim().into(),
                style,
                from,
                interval,
                values,
                band: None,
            })
        },
    );
    traces.collect()
}

fn io(series: &[Series], note: &'static str) -> Chart {
    Chart::new("io", "I/O", note)
        .with(traces(series, metric::IO_WRITTEN, "written", Style::Area))
        .with(traces(series, metric::IO_READ, "read", Style::Line))
        .in_units(Unit::Bytes("/s"))
}

fn network(series: &[Series], note: &'static str) -> Chart {
    Chart::new("network", "Network", note)
        .with(traces(series, metric::NETWORK_RECEIVED, "received", Style::Area))
        .with(traces(series, metric::NETWORK_SENT, "sent", Style::Line))
        .in_units(Unit::Bytes("/s"))
}

fn pressure(series: &[Series]) -> Chart {
    Chart::new("pressure", "Waiting", "Share of the time in which some task was stalled")
        .with(traces(series, metric::PRESSURE_CPU, "for a CPU", Style::Line))
        .with(traces(series, metric::PRESSURE_IO, "for I/O", Style::Line))
        .with(traces(series, metric::PRESSURE_MEMORY, "for memory", Style::Line))
        .in_units(Unit::Percent)
}

/// A chart of hardware that only some nodes have: its id, title, note and unit, and its metrics
/// with their traces' names.
type HardwareChart =
    (&'static str, &'static str, &'static str, Unit<'static>, &'static [(Metric, &'static str)]);

const HARDWARE: [HardwareChart; 10] = {
    use anthill_protocol::telemetry::metric::*;
    let per_second = Unit::Bytes("/s");
    [
        (
            "gpus",
            "GPUs",
            "Share of the time that each was busy",
            Unit::Percent,
            &[(GPU_UTILIZATION, "")],
        ),
        ("gpu-memory", "GPU memory", "In use on each", Unit::Bytes(""), &[(GPU_MEMORY_USED, "")]),
        (
            "power",
            "Power",
            "As reported by the hardware",
            Unit::Named("W"),
            &[(POWER, "CPUs and memory"), (GPU_POWER, "")],
        ),
        (
            "temperatures",
            "Temperatures",
            "",
            Unit::Named("°C"),
            &[(TEMPERATURE, ""), (GPU_TEMPERATURE, "")],
        ),
        (
            "infiniband",
            "InfiniBand",
            "On each port",
            per_second,
            &[(INFINIBAND_RECEIVED, "received"), (INFINIBAND_SENT, "sent")],
        ),
        (
            "nfs",
            "NFS",
            "To and from each server",
            per_second,
            &[(NFS_READ, "read"), (NFS_WRITTEN, "written")],
        ),
        (
            "lustre",
            "Lustre",
            "Reads and writes requested by programs",
            per_second,
            &[(LUSTRE_READ, "read"), (LUSTRE_WRITTEN, "written")],
        ),
        (
            "ecc",
            "Memory errors",
            "By controller",
            Unit::Named("/s"),
            &[(ECC_CORRECTED, "corrected"), (ECC_UNCORRECTED, "uncorrected")],
        ),
        (
            "counters",
            "CPU counters",
            "Summed over the CPUs",
            Unit::Named("/s"),
            &[(INSTRUCTIONS, "instructions"), (CYCLES, "cycles")],
        ),
        (
            "sensors",
            "Added sensors",
            "1 while the sensor is working",
            Unit::Named(""),
            &[(SENSOR_UP, "")],
        ),
    ]
};
const MAX_ADDED_CHARTS: usize = 12;
const MAX_TRACES: usize = 8;

/// Returns the metrics that get a chart of their own: the chosen one, and the first few from added
/// sensors.
pub(crate) fn added(names: &[String], chosen: Option<&str>) -> Vec<String> {
    let is_added = |name: &&str| {
        metric::built_in(name).is_none()
            && !["sensor_", metric::EXPORTER_PREFIX].iter().any(|prefix| name.starts_with(prefix))
            && Some(*name) != chosen
    };
    let added = names.iter().map(String::as_str).filter(is_added);
    // A node may have as many added metrics as a whole Prometheus exporter. The first few would
    // then be an arbitrary choice, so none is shown.
    let is_few = added.clone().count() <= 4 * MAX_ADDED_CHARTS;
    chosen
        .into_iter()
        .chain(added.take(if is_few { MAX_ADDED_CHARTS } else { 0 }))
        .map(Into::into)
        .collect()
}

/// Keeps only the highest traces, if there are too many to tell apart.
pub(super) fn limit_traces(mut chart: Chart) -> Chart {
    if chart.traces.len() > MAX_TRACES {
        let peak = |trace: &Trace| trace.values.iter().flatten().fold(f64::MIN, |a, b| a.max(*b));
        chart.note = format!("The highest {MAX_TRACES} of {}", chart.traces.len());
        chart.traces.sort_by(|a, b| peak(b).total_cmp(&peak(a)));
        chart.traces.truncate(MAX_TRACES);
    }
    chart
}

/// Turns a counter into its rate over the minute before each point. A whole minute is used because
/// a sensor is read less often than there are points.
fn as_rate(trace: Trace) -> Trace {
    let back = (60 / trace.interval.max(1)).max(1) as usize;
    let rate = |point: usize| {
        let (first, before) = (point.saturating_sub(back)..point)
            .find_map(|earlier| Some((earlier, trace.values[earlier]?)))?;
        Some((trace.values[point]? - before) / ((point - first) as u64 * trace.interval) as f64)
            .filter(|rate| *rate >= 0.0)
    };
    Trace { values: (0..trace.values.len()).map(rate).collect(), ..trace }
}

fn metric_chart(series: &[Series], name: &str) -> Chart {
    let is_total = name.ends_with("_total");
    let all = named_traces(series, name, "", Style::Line)
        .into_iter()
        .map(|one| if is_total { as_rate(one) } else { one });
    let all =
        all.map(
            |trace| {
                if trace.name.is_empty() { Trace { name: name.into(), ..trace } } else { trace }
            },
        );
    let chart = Chart::new(
        &format!("metric-{name}"),
        name,
        if is_total { "Per second, over the last minute" } else { "" },
    );
    limit_traces(chart.with(all)).in_units(Unit::of(
        &name.replace("_total", if is_total { "_per_second" } else { "_total" }),
    ))
}

/// Returns the metrics to query: those that a node's page always shows, and the hardware metrics
/// that are in `names`.
pub(crate) fn metrics(names: &[String]) -> Vec<String> {
    use anthill_protocol::telemetry::metric::*;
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
    let hardware = HARDWARE.iter().flat_map(|(.., metrics)| *metrics).map(|(metric, _)| *metric);
    // A node that is not reporting has no known metric names, so query all of them.
    let hardware =
        hardware.filter(|metric| names.is_empty() || names.iter().any(|name| name == metric.name));
    metrics.into_iter().chain(hardware).map(|metric| metric.name.to_owned()).collect()
}

/// Computes how full each file system is, as `df` does: used divided by used plus available.
fn fullness(all: &[Series]) -> Vec<Series> {
    let series_of = |metric: Metric| all.iter().filter(move |series| series.metric == metric.name);
    let series = series_of(metric::FILESYSTEM_USED).filter_map(|used| {
        let available =
            series_of(metric::FILESYSTEM_AVAILABLE).find(|series| series.labels == used.labels)?;
        let shares = used
            .points
            .values()
            .zip(available.points.values())
            .map(|(used, available)| Some(used? / (used? + available?).max(1.0)));
        Some(Series { points: used.points.with_values(shares), ..used.clone() })
    });
    series.collect()
}

pub(crate) fn for_node(
    node: &NodeView,
    series: &[Series],
    added: &[String],
    has_chosen: bool,
) -> Vec<Chart> {
    let cpus = node.hardware.cpus;
    let mut charts = vec![
        Chart::new("cpu", "CPU", "CPUs kept busy by jobs and all other processes")
            .with(traces(series, metric::CPU_USED, "used", Style::Area))
            .with(traces(series, metric::CPU_IOWAIT, "idle, waiting for I/O", Style::Line))
            .with(traces(series, metric::LOAD_1, "load average", Style::Line))
            .limit(Some((format_count(cpus, "CPU"), cpus.into())))
            .in_units(Unit::Named("CPUs")),
        Chart::new("cores", "Each CPU", "Share of the time that it was busy")
            .with(traces(series, metric::CORE_USED, "cpu", Style::Row))
            .in_units(Unit::Percent),
        Chart::new("memory", "Memory", "Used is what the kernel cannot reclaim")
            .with(traces(series, metric::MEMORY_USED, "used", Style::Area))
            .with(traces(series, metric::MEMORY_CACHE, "page cache", Style::Line))
            .with(traces(series, metric::SWAP_USED, "swap", Style::Line))
            .limit(bytes_level("installed", Some(node.hardware.memory_bytes)))
            .in_units(Unit::Bytes("")),
        pressure(series),
        io(series, "Summed over the node's disks"),
        network(series, "Summed over the node's interfaces"),
        Chart::new("disks", "Disks", "Share of the time that each was busy")
            .with(traces(series, metric::DISK_BUSY, "", Style::Line))
            .in_units(Unit::Percent),
        Chart::new("filesystems", "File systems", "How full each is")
            .with(traces(&fullness(series), metric::FILESYSTEM_USED, "", Style::Line))
            .limit(Some(("full".into(), 1.0)))
            .in_units(Unit::Percent),
    ];
    let hardware = HARDWARE.iter().map(|(id, title, note, unit, metrics)| {
        let all =
            metrics.iter().flat_map(|(metric, name)| traces(series, *metric, name, Style::Line));
        limit_traces(Chart::new(id, title, note).with(all)).in_units(*unit)
    });
    charts.extend(hardware.filter(|chart| !chart.is_empty()));
    let mut added = added.iter().map(|name| metric_chart(series, name));
    let chosen = has_chosen.then(|| added.next()).flatten();
    align_time_axes(chosen.into_iter().chain(charts).chain(added).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn twelve_added_metrics_get_charts_and_past_48_only_the_chosen_one() {
        for (others, charts) in [(12, 13), (13, 13), (48, 13), (49, 1)] {
            let names = Vec::from_iter((0..=others).map(|number| format!("m{number}")));
            let charted = added(&names, Some("m7"));
            assert_eq!((charted.len(), &*charted[0]), (charts, "m7"));
        }
    }

    #[test]
    fn past_eight_traces_a_chart_keeps_the_highest_and_says_so() {
        for (count, lowest, note) in [(8, 1.0, ""), (9, 2.0, "The highest 8 of 9")] {
            let traces = (1..=count).map(|peak| Trace {
                name: String::new(),
                style: Style::Area,
                from: 0,
                interval: 1,
                values: vec![None, Some(f64::from(peak))],
                band: None,
            });
            let chart = limit_traces(Chart::default().with(traces));
            let peaks = chart.traces.iter().filter_map(|trace| trace.values[1]);
            assert_eq!((peaks.reduce(f64::min), &*chart.note), (Some(lowest), note));
        }
    }
}
