//! A job's charts.

use anthill_protocol::dossier::{MomentKind, TimeSplit};
use anthill_protocol::metric::{self, Metric, OTHERS, WHOLE_NODE};
use anthill_protocol::profile::Profile;
use anthill_protocol::sketch::{Line, Sketch, Track};
use anthill_protocol::units::format_count;

use super::{Chart, Style, Trace, Unit, Values, aligned, bytes_level};

/// More lines than this across a chart would hide it.
const MAX_MARKS: usize = 30;
/// What a heat map can show, besides imported metrics. The first that a job has is the default.
const HEATS: [(Metric, &str, Unit); 8] = [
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

fn line(sketch: &Sketch, name: &str, style: Style, line: &Line) -> Trace {
    Trace {
        name: name.into(),
        style,
        from: sketch.from,
        interval: sketch.interval_seconds,
        values: values(line),
        band: None,
    }
}

/// With a band wherever a point stands for more than one sample.
fn trace(sketch: &Sketch, metric: &str, name: &str, style: Style) -> Option<Trace> {
    let Track { min, median, max, .. } = sketch.tracks.get(metric)?;
    let band = (min != max && style != Style::Stacked).then(|| [values(min), values(max)]);
    let style = if band.is_some() { Style::Line } else { style };
    Some(Trace { band, ..line(sketch, name, style, median) })
}

fn unit_of(track: &Track) -> Unit<'_> {
    track.unit.as_deref().map_or(Unit::Unknown, Unit::Named)
}

/// The metrics that have rows, each with its title and unit.
fn heats(sketch: &Sketch) -> Vec<(&str, &str, Unit<'_>)> {
    let ours = HEATS.iter().map(|(metric, title, unit)| (metric.name, *title, *unit));
    let others = sketch
        .tracks
        .iter()
        .filter(|(name, _)| HEATS.iter().all(|(metric, ..)| metric.name != *name));
    let all = ours.chain(others.map(|(name, track)| (&**name, &**name, unit_of(track))));
    let has_rows = |name: &str| sketch.tracks.get(name).is_some_and(|track| !track.rows.is_empty());
    let mut all: Vec<_> = all.filter(|(name, ..)| has_rows(name)).collect();
    all.sort_by_key(|(name, ..)| !["cpu_load", "cpu_user"].contains(name));
    all
}

pub(crate) fn heat_choices(sketch: &Sketch) -> Vec<(&str, &str)> {
    heats(sketch).into_iter().map(|(name, title, _)| (name, title)).collect()
}

fn heat_map(sketch: &Sketch, wanted: &str) -> Option<Chart> {
    let (name, title, unit) = heats(sketch).into_iter().find(|(name, ..)| *name == wanted)?;
    let rows =
        sketch.tracks[name].rows.iter().map(|row| line(sketch, &row.name, Style::Row, &row.values));
    let each = match name {
        _ if name == metric::RANK_WORK.name => "rank",
        _ if name == metric::GPU_UTILIZATION.name => "GPU",
        _ => "node",
    };
    let chart = Chart::new(
        "heat",
        &format!("{title}, by {each}"),
        "One that differs from the rest shows as a stripe",
    );
    Some(Chart { is_wide: true, ..chart.with(rows).in_units(unit) })
}

fn measured(Profile { job, sketch, .. }: &Profile) -> Vec<Chart> {
    let own = |metric: Metric, name, style| trace(sketch, metric.name, name, style);
    let with = |prefix, metric: Metric, name| {
        trace(sketch, &format!("{prefix}{}", metric.name), name, Style::Line)
    };
    let cpus =
        job.allocation.iter().map(|share| share.cpus).fold(job.requested.cpus_per_task, u32::max);
    let owners = metric::OF_TIME_SPLIT.into_iter().zip(TimeSplit::OWNERS);
    let owners = owners.filter(|(metric, _)| {
        sketch
            .tracks
            .get(metric.name)
            .is_some_and(|track| track.max.iter().flatten().any(|&most| most > 0.0))
    });
    let each = if job.nodes.len() > 1 { ", on each node" } else { "" };
    let mut charts = vec![
        Chart::new("cpu", "CPU", &format!("CPUs kept busy{each}"))
            .with(own(metric::CPU_USED, "this job", Style::Area))
            .limit(Some((format!("requested {}", format_count(cpus, "CPU")), cpus.into())))
            .in_units(Unit::Named("CPUs")),
        Chart::new("memory", "Memory", "Page cache is not need: the kernel gives it up")
            .with(own(metric::MEMORY_USED, "needed", Style::Area))
            .with(own(metric::MEMORY_CACHE, "page cache", Style::Line))
            .limit(bytes_level("requested", job.requested.memory_bytes))
            .mark(bytes_level("peak", job.usage.memory_peak_bytes))
            .in_units(Unit::Bytes("")),
        Chart::new("code", "Whose code ran", &format!("Sampled CPU time{each}"))
            .with(owners.filter_map(|(metric, name)| own(metric, name, Style::Stacked)))
            .in_units(Unit::Named("CPUs")),
        Chart::new("waiting", "Waiting", "Threads that were held up")
            .with(own(metric::CPU_WAIT, "for a CPU", Style::Line))
            .with(own(metric::IO_WAIT, "for I/O", Style::Line))
            .with(own(metric::PRESSURE_MEMORY, "for memory", Style::Line))
            .in_units(Unit::Named("threads")),
        Chart::new("io", "I/O", "To and from storage, not counting reads from the cache")
            .with(own(metric::IO_WRITTEN, "written", Style::Area))
            .with(own(metric::IO_READ, "read", Style::Line))
            .in_units(Unit::Bytes("/s")),
        Chart::new("processes", "Processes", "Alive at each sample")
            .with(own(metric::PROCESSES, "processes", Style::Area))
            .with(own(metric::THREADS, "threads", Style::Line))
            .in_units(Unit::Named("")),
        Chart::new("others", "Others' CPU", "Everything on its nodes that was not this job")
            .with(with(OTHERS, metric::CPU_USED, "others"))
            .in_units(Unit::Named("CPUs")),
        Chart::new("network", "Network and others' I/O", "The network is the whole node's")
            .with(with(WHOLE_NODE, metric::NETWORK_RECEIVED, "received"))
            .with(with(WHOLE_NODE, metric::NETWORK_SENT, "sent"))
            .with(with(OTHERS, metric::IO_WRITTEN, "others wrote"))
            .with(with(OTHERS, metric::IO_READ, "others read"))
            .in_units(Unit::Bytes("/s")),
    ];
    let optional = [
        Chart::new("gpus", "GPUs", "Share of the time that they were busy")
            .with(own(metric::GPU_UTILIZATION, "busy", Style::Area))
            .in_units(Unit::Percent),
        Chart::new("gpu-memory", "GPU memory", "On each GPU")
            .with(own(metric::GPU_MEMORY_USED, "used", Style::Area))
            .in_units(Unit::Bytes("")),
        Chart::new(
            "power",
            "Power, estimated",
            &format!("Its share of the CPUs and memory, and its GPUs{each}"),
        )
        .with(own(metric::ESTIMATED_POWER, "this job", Style::Area))
        .in_units(Unit::Named("W")),
        Chart::new("fabric", "InfiniBand, NFS and Lustre", "These are the whole node's")
            .with(with(WHOLE_NODE, metric::INFINIBAND_RECEIVED, "received"))
            .with(with(WHOLE_NODE, metric::INFINIBAND_SENT, "sent"))
            .with(with(WHOLE_NODE, metric::NFS_READ, "NFS read"))
            .with(with(WHOLE_NODE, metric::NFS_WRITTEN, "NFS written"))
            .with(with(WHOLE_NODE, metric::LUSTRE_READ, "Lustre read"))
            .with(with(WHOLE_NODE, metric::LUSTRE_WRITTEN, "Lustre written"))
            .in_units(Unit::Bytes("/s")),
        Chart::new("counters", "CPU counters", "These are the whole node's")
            .with(with(WHOLE_NODE, metric::INSTRUCTIONS, "instructions"))
            .with(with(WHOLE_NODE, metric::CYCLES, "cycles"))
            .in_units(Unit::Named("/s")),
    ];
    // A job that asked for GPUs is told that they could not be measured.
    charts.extend(
        optional
            .into_iter()
            .filter(|chart| !chart.is_empty() || chart.id == "gpus" && job.requested.gpus > 0),
    );
    let published = sketch
        .tracks
        .keys()
        .filter_map(|metric| Some((metric, metric.strip_prefix(metric::PUBLISHED)?)));
    let published = published.map(|(metric, name)| {
        Chart::new(metric, name, "Published by the job")
            .with(trace(sketch, metric, name, Style::Line))
            .in_units(Unit::of(name))
    });
    published.chain(charts).collect()
}

fn imported(sketch: &Sketch) -> Vec<Chart> {
    let charts = sketch.tracks.iter().enumerate().map(|(place, (name, track))| {
        Chart::new(&format!("metric-{place}"), name, "")
            .with(trace(sketch, name, name, Style::Area))
            .in_units(unit_of(track))
    });
    charts.collect()
}

pub(crate) fn of(profile: &Profile, heat: &str) -> Vec<Chart> {
    let Profile { job, sketch, .. } = profile;
    let mut charts = if job.origin.is_some() { imported(sketch) } else { measured(profile) };
    let timeline = job.analysis.as_ref().map_or(&[][..], |analysis| &analysis.timeline);
    let marks: Vec<_> =
        timeline.iter().filter(|moment| moment.kind != MomentKind::Step).cloned().collect();
    let drawn =
        charts.iter_mut().filter(|chart| marks.len() <= MAX_MARKS && !chart.traces.is_empty());
    drawn.for_each(|chart| chart.moments = marks.clone());
    let timeline = (!timeline.is_empty()).then(|| Chart {
        is_wide: true,
        moments: timeline.into(),
        ..Chart::new("timeline", "Timeline", "Steps, events, alerts and your own marks")
    });
    aligned(timeline.into_iter().chain(heat_map(sketch, heat)).chain(charts).collect())
}

/// Two jobs, against the time since each started.
pub(crate) fn comparing(profiles: [&Profile; 2]) -> Vec<Chart> {
    let ours = HEATS.iter().skip(1).map(|(metric, title, unit)| (metric.name, *title, *unit));
    let tracks = profiles[0]
        .sketch
        .tracks
        .iter()
        .filter(|(name, track)| track.unit.is_some() || name.starts_with(metric::PUBLISHED));
    let charts =
        ours.chain(tracks.map(|(name, track)| (&**name, &**name, unit_of(track)))).enumerate();
    let charts = charts.map(|(place, (metric, title, unit))| {
        let traces = profiles.iter().filter_map(|Profile { job, sketch, .. }| {
            let trace = trace(sketch, metric, &format!("job {}", job.id), Style::Line)?;
            Some(Trace { from: trace.from - job.started_at?.as_second(), ..trace })
        });
        Chart {
            is_elapsed: true,
            ..Chart::new(&format!("metric-{place}"), title, "On each node")
                .with(traces)
                .in_units(unit)
        }
    });
    aligned(charts.filter(|chart| !chart.is_empty()).collect())
}
