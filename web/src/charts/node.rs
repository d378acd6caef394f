//! A node's charts.

use anthill_protocol::metric::{self, Metric};
use anthill_protocol::profile::Series;
use anthill_protocol::units::format_count;
use anthill_protocol::view::NodeView;

use super::{Chart, Style, Trace, Unit, aligned, bytes_level};

/// One for each series of `metric`. They are told apart by their labels.
fn traces(all: &[Series], metric: Metric, name: &str, style: Style) -> Vec<Trace> {
    let traces = all.iter().filter(|series| series.metric == metric.name).filter_map(
        |Series { labels, points, .. }| {
            let words: Vec<&str> =
                [name].into_iter().chain(labels.values().map(String::as_str)).collect();
            let (from, values) =
                (points.first()?.0, points.iter().map(|(_, value)| *value).collect());
            let interval = points.get(1).map_or(1, |(second, _)| second.abs_diff(from));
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
    Chart::new("pressure", "Waiting", "Share of the time in which some task was held up")
        .with(traces(series, metric::PRESSURE_CPU, "for a CPU", Style::Line))
        .with(traces(series, metric::PRESSURE_IO, "for I/O", Style::Line))
        .with(traces(series, metric::PRESSURE_MEMORY, "for memory", Style::Line))
        .in_units(Unit::Percent)
}

pub(crate) fn metrics() -> Vec<String> {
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

pub(crate) fn of(node: &NodeView, series: &[Series]) -> Vec<Chart> {
    let cpus = node.hardware.cpus;
    aligned(vec![
        Chart::new("cpu", "CPU", "CPUs kept busy, by anyone")
            .with(traces(series, metric::CPU_USED, "used", Style::Area))
            .with(traces(series, metric::CPU_IOWAIT, "idle, waiting for I/O", Style::Line))
            .with(traces(series, metric::LOAD_1, "load average", Style::Line))
            .limit(Some((format_count(cpus, "CPU"), cpus.into())))
            .in_units(Unit::Named("CPUs")),
        Chart::new("cores", "Each CPU", "Share of the time that it was busy")
            .with(traces(series, metric::CORE_USED, "cpu", Style::Row))
            .in_units(Unit::Percent),
        Chart::new("memory", "Memory", "Used is what the kernel cannot give up")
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
    ])
}
