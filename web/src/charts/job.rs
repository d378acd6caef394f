//! Builds the charts of a job's page.

use anthill_protocol::api::profile::Profile;
use anthill_protocol::job::attempt_profile::{TimeSplit, TimelineEventKind};
use anthill_protocol::telemetry::downsampled::{DownsampledSeries, Line, Track};
use anthill_protocol::telemetry::metric::{self, Metric, NODE_PREFIX, OTHERS_PREFIX};
use anthill_protocol::units::format_count;

use super::{Chart, Style, Trace, Unit, Values, align_time_axes, bytes_level};

/// The most timeline events that are drawn across a chart. More would hide it.
const MAX_MARKS: usize = 30;
/// The metrics that a heat map can show, besides imported ones. The first that a job has is the
/// default.
const HEAT_MAP_METRICS: [(Metric, &str, Unit); 8] = [
    (metric::RANK_WORK, "Work outside MPI", Unit::Named("CPUs")),
    (metric::CPU_USED, "CPU", Unit::Named("CPUs")),
    (metric::MEMORY_USED, "Memory", Unit::Bytes("")),
    (metric::IO_READ, "Reads", Unit::Bytes("/s")),
    (metric::IO_WRITTEN, "Writes", Unit::Bytes("/s")),
    (metric::CPU_WAIT, "Waiting for a CPU", Unit::Named("threads")),
    (metric::GPU_UTILIZATION, "GPU use", Unit::Percent),
    (metric::ESTIMATED_POWER, "Estimated power", Unit::Named("W")),
];

fn values(line: &Line) -> Values {
    line.iter().map(|value| value.map(f64::from)).collect()
}

fn line(series: &DownsampledSeries, name: &str, style: Style, line: &Line) -> Trace {
    Trace {
        name: name.into(),
        style,
        from: series.from,
        interval: series.interval_seconds,
        values: values(line),
        band: None,
    }
}

/// Builds a metric's trace, with a min-max band if its points each stand for several differing
/// samples.
fn trace(series: &DownsampledSeries, metric: &str, name: &str, style: Style) -> Option<Trace> {
    let Track { min, median, max, .. } = series.tracks.get(metric)?;
    let band = (min != max && style != Style::Stacked).then(|| [values(min), values(max)]);
    let style = if band.is_some() { Style::Line } else { style };
    Some(Trace { band, ..line(series, name, style, median) })
}

fn unit_of(track: &Track) -> Unit<'_> {
    track.unit.as_deref().map_or(Unit::Unknown, Unit::Named)
}

/// Returns the metrics that can be shown as a heat map, each with its title and unit.
fn heat_map_metrics(series: &DownsampledSeries) -> Vec<(&str, &str, Unit<'_>)> {
    let ours = HEAT_MAP_METRICS.iter().map(|(metric, title, unit)| (metric.name, *title, *unit));
    let others = series
        .tracks
        .iter()
        .filter(|(name, _)| HEAT_MAP_METRICS.iter().all(|(metric, ..)| metric.name != *name));
    let all = ours.chain(others.map(|(name, track)| (&**name, &**name, unit_of(track))));
    let has_rows = |name: &str| series.tracks.get(name).is_some_and(|track| !track.rows.is_empty());
    let mut all: Vec<_> = all.filter(|(name, ..)| has_rows(name)).collect();
    all.sort_by_key(|(name, ..)| !["cpu_load", "cpu_user"].contains(name));
    all
}

pub(crate) fn heat_choices(series: &DownsampledSeries) -> Vec<(&str, &str)> {
    heat_map_metrics(series).into_iter().map(|(name, title, _)| (name, title)).collect()
}

fn heat_map(series: &DownsampledSeries, wanted: &str) -> Option<Chart> {
    let (name, title, unit) =
        heat_map_metrics(series).into_iter().find(|(name, ..)| *name == wanted)?;
    let rows =
        series.tracks[name].rows.iter().map(|row| line(series, &row.name, Style::Row, &row.values));
    let each = match name {
        _ if name == metric::RANK_WORK.name => "rank",
        _ if name == metric::GPU_UTILIZATION.name => "GPU",
        _ => "node",
    };
    let chart = Chart::new(
        "heat",
        &format!("{title}, by {each}"),
        "A row that differs from the rest shows as a stripe",
    );
    Some(Chart { is_wide: true, ..chart.with(rows).in_units(unit) })
}

fn measured_charts(Profile { job, sketch: series, .. }: &Profile) -> Vec<Chart> {
    let own = |metric: Metric, name, style| trace(series, metric.name, name, style);
    let with = |prefix, metric: Metric, name| {
        trace(series, &format!("{prefix}{}", metric.name), name, Style::Line)
    };
    let cpus =
        job.allocation.iter().map(|share| share.cpus).fold(job.requested.cpus_per_task, u32::max);
    let owners = metric::TIME_SPLIT_METRICS.into_iter().zip(TimeSplit::LABELS);
    let owners = owners.filter(|(metric, _)| {
        series
            .tracks
            .get(metric.name)
            .is_some_and(|track| track.max.iter().flatten().any(|&most| most > 0.0))
    });
    let each = if job.nodes.len() > 1 { ", on each node" } else { "" };
    let mut charts = vec![
        Chart::new("cpu", "CPU", &format!("CPUs kept busy{each}"))
            .with(own(metric::CPU_USED, "this job", Style::Area))
            .limit(
                (!job.requested.is_unconfined)
                    .then(|| (format!("requested {}", format_count(cpus, "CPU")), cpus.into())),
            )
            .in_units(Unit::Named("CPUs")),
        Chart::new(
            "memory",
            "Memory",
            "Page cache does not count as needed: the kernel can reclaim it",
        )
        .with(own(metric::MEMORY_USED, "needed", Style::Area))
        .with(own(metric::MEMORY_CACHE, "page cache", Style::Line))
        .limit(bytes_level("requested", job.requested.memory_bytes))
        .mark(bytes_level("peak", job.usage.memory_peak_bytes))
        .in_units(Unit::Bytes("")),
        Chart::new("code", "CPU time by kind of code", &format!("Sampled CPU time{each}"))
            .with(owners.filter_map(|(metric, name)| own(metric, name, Style::Stacked)))
            .in_units(Unit::Named("CPUs")),
        Chart::new("waiting", "Waiting", "Threads waiting for a CPU or for I/O")
            .with(own(metric::CPU_WAIT, "for a CPU", Style::Line))
            .with(own(metric::IO_WAIT, "for I/O", Style::Line))
            .with(own(metric::PRESSURE_MEMORY, "for memory", Style::Line))
            .in_units(Unit::Named("threads")),
        Chart::new("io", "I/O", "To and from storage, not counting reads from the cache")
            .with(own(metric::IO_WRITTEN, "written", Style::Area))
            .with(own(metric::IO_READ, "read", Style::Line))
            .in_units(Unit::Bytes("/s")),
        Chart::new("processes", "Processes", "Processes and threads at each sample")
            .with(own(metric::PROCESSES, "processes", Style::Area))
            .with(own(metric::THREADS, "threads", Style::Line))
            .in_units(Unit::Named("")),
        Chart::new(
            "others",
            "Others' CPU",
            "CPU used on the job's nodes by everything except this job",
        )
        .with(with(OTHERS_PREFIX, metric::CPU_USED, "others"))
        .in_units(Unit::Named("CPUs")),
        Chart::new("network", "Network and others' I/O", "Network traffic is for the whole node")
            .with(with(NODE_PREFIX, metric::NETWORK_RECEIVED, "received"))
            .with(with(NODE_PREFIX, metric::NETWORK_SENT, "sent"))
            .with(with(OTHERS_PREFIX, metric::IO_WRITTEN, "others wrote"))
            .with(with(OTHERS_PREFIX, metric::IO_READ, "others read"))
            .in_units(Unit::Bytes("/s")),
    ];
    let optional = [
        Chart::new("gpus", "GPUs", "Share of the time that the GPUs were busy")
            .with(own(metric::GPU_UTILIZATION, "busy", Style::Area))
            .in_units(Unit::Percent),
        Chart::new("gpu-memory", "GPU memory", "On each GPU")
            .with(own(metric::GPU_MEMORY_USED, "used", Style::Area))
            .in_units(Unit::Bytes("")),
        Chart::new(
            "power",
            "Power, estimated",
            &format!("From the job's share of the CPUs and memory, and its GPUs{each}"),
        )
        .with(own(metric::ESTIMATED_POWER, "this job", Style::Area))
        .in_units(Unit::Named("W")),
        Chart::new("fabric", "InfiniBand, NFS and Lustre", "These figures are for the whole node")
            .with(with(NODE_PREFIX, metric::INFINIBAND_RECEIVED, "received"))
            .with(with(NODE_PREFIX, metric::INFINIBAND_SENT, "sent"))
            .with(with(NODE_PREFIX, metric::NFS_READ, "NFS read"))
            .with(with(NODE_PREFIX, metric::NFS_WRITTEN, "NFS written"))
            .with(with(NODE_PREFIX, metric::LUSTRE_READ, "Lustre read"))
            .with(with(NODE_PREFIX, metric::LUSTRE_WRITTEN, "Lustre written"))
            .in_units(Unit::Bytes("/s")),
        Chart::new("counters", "CPU counters", "These figures are for the whole node")
            .with(with(NODE_PREFIX, metric::INSTRUCTIONS, "instructions"))
            .with(with(NODE_PREFIX, metric::CYCLES, "cycles"))
            .in_units(Unit::Named("/s")),
    ];
    // Keep an empty GPU chart for a job that requested GPUs, to show that they could not be
    // measured.
    charts.extend(
        optional
            .into_iter()
            .filter(|chart| !chart.is_empty() || chart.id == "gpus" && job.requested.gpus > 0),
    );
    let published = series
        .tracks
        .keys()
        .filter_map(|metric| Some((metric, metric.strip_prefix(metric::CUSTOM_PREFIX)?)));
    let published = published.map(|(metric, name)| {
        Chart::new(metric, name, "Published by the job")
            .with(trace(series, metric, name, Style::Line))
            .in_units(Unit::of(name))
    });
    published.chain(charts).collect()
}

fn imported_charts(series: &DownsampledSeries) -> Vec<Chart> {
    let charts = series.tracks.iter().enumerate().map(|(index, (name, track))| {
        Chart::new(&format!("metric-{index}"), name, "")
            .with(trace(series, name, name, Style::Area))
            .in_units(unit_of(track))
    });
    charts.collect()
}

pub(crate) fn for_job(profile: &Profile, heat: &str) -> Vec<Chart> {
    let Profile { job, sketch: series, .. } = profile;
    let mut charts =
        if job.origin.is_some() { imported_charts(series) } else { measured_charts(profile) };
    let timeline = job.analysis.as_ref().map_or(&[][..], |analysis| &analysis.timeline);
    let marks: Vec<_> =
        timeline.iter().filter(|event| event.kind != TimelineEventKind::Step).cloned().collect();
    let drawn =
        charts.iter_mut().filter(|chart| marks.len() <= MAX_MARKS && !chart.traces.is_empty());
    for chart in drawn {
        chart.events = marks.clone();
    }
    let timeline = (!timeline.is_empty()).then(|| Chart {
        is_wide: true,
        events: timeline.into(),
        ..Chart::new("timeline", "Timeline", "Steps, events, alerts and your own marks")
    });
    align_time_axes(timeline.into_iter().chain(heat_map(series, heat)).chain(charts).collect())
}

/// Builds charts that compare two jobs, against the time since each started.
pub(crate) fn comparison(profiles: [&Profile; 2]) -> Vec<Chart> {
    let ours =
        HEAT_MAP_METRICS.iter().skip(1).map(|(metric, title, unit)| (metric.name, *title, *unit));
    let tracks =
        profiles[0].sketch.tracks.iter().filter(|(name, track)| {
            track.unit.is_some() || name.starts_with(metric::CUSTOM_PREFIX)
        });
    let charts =
        ours.chain(tracks.map(|(name, track)| (&**name, &**name, unit_of(track)))).enumerate();
    let charts = charts.map(|(index, (metric, title, unit))| {
        let traces = profiles.iter().filter_map(|Profile { job, sketch: series, .. }| {
            let trace = trace(series, metric, &format!("job {}", job.id), Style::Line)?;
            Some(Trace { from: trace.from - job.started_at?.as_second(), ..trace })
        });
        Chart {
            is_elapsed: true,
            ..Chart::new(&format!("metric-{index}"), title, "On each node")
                .with(traces)
                .in_units(unit)
        }
    });
    align_time_axes(charts.filter(|chart| !chart.is_empty()).collect())
}
