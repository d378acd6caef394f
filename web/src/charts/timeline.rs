//! Builds the charts of the whole cluster over time.

use anthill_protocol::api::timeline::{ClusterTimeline, Levels, ResourceLevels};

use super::{Chart, Style, Trace, Unit, align_time_axes};

/// The units for waits, each with its length in seconds.
const WAIT_UNITS: [(&str, f64); 3] = [("hours", 3600.0), ("minutes", 60.0), ("seconds", 1.0)];

fn has_any(levels: &Levels) -> bool {
    levels.iter().flatten().any(|&value| value > 0.0)
}

pub(crate) fn charts(timeline: &ClusterTimeline) -> Vec<Chart> {
    let trace = |name: &str, style, values: &Levels| Trace {
        name: name.into(),
        style,
        from: timeline.from,
        interval: timeline.interval_seconds,
        values: values.clone(),
        band: None,
    };
    let resource = |id, title, note, levels: &ResourceLevels, unit| {
        let traces = [
            trace("used", Style::Area, &levels.used),
            trace("allocated", Style::Line, &levels.allocated),
            trace("offered", Style::Line, &levels.offered),
        ];
        Chart::new(id, title, note).with(traces).in_units(unit)
    };
    let ClusterTimeline { cpus, gpus, memory_bytes, .. } = timeline;
    let outside_jobs = "Use includes processes outside jobs";
    let mut charts = vec![
        resource("cpus", "CPUs", outside_jobs, cpus, Unit::Named("CPUs")),
        resource("memory", "Memory", outside_jobs, memory_bytes, Unit::Bytes("")),
    ];
    if has_any(&gpus.offered) || has_any(&gpus.allocated) || has_any(&gpus.used) {
        let note = "A GPU that is busy half the time counts as half used";
        charts.push(resource("gpus", "GPUs", note, gpus, Unit::Named("GPUs")));
    }
    charts.push(
        Chart::new("queue", "Queue", "The mean number of jobs")
            .with([trace("waiting", Style::Area, &timeline.pending_jobs)])
            .with([trace("running", Style::Line, &timeline.running_jobs)])
            .in_units(Unit::Named("jobs")),
    );
    let longest = timeline.max_wait_seconds.iter().flatten().fold(0.0, |most, it| it.max(most));
    let fitting = WAIT_UNITS.into_iter().find(|&(_, seconds)| longest >= 2.0 * seconds);
    let (unit, seconds) = fitting.unwrap_or(WAIT_UNITS[2]);
    let waits = [("mean", &timeline.mean_wait_seconds), ("longest", &timeline.max_wait_seconds)];
    let waits = waits.map(|(name, levels)| {
        trace(name, Style::Line, &levels.iter().map(|wait| Some((*wait)? / seconds)).collect())
    });
    charts.push(
        Chart::new("waits", "Waits", "From submission to start, of the jobs that started")
            .with(waits)
            .in_units(Unit::Named(unit)),
    );
    charts.push(
        Chart::new("power", "Power", "As the hardware reports it, so less than at the wall")
            .with([trace("CPUs and memory", Style::Stacked, &timeline.cpu_power_watts)])
            .with([trace("GPUs", Style::Stacked, &timeline.gpu_power_watts)])
            .in_units(Unit::Named("W")),
    );
    align_time_axes(charts)
}
