//! The four headline figures of a job's page, which compare what it used with what it requested.

use anthill_protocol::api::view::{Analysis, JobView};
use anthill_protocol::units::{format_count, format_duration, format_size};

use super::{Tile, format};

fn share(used: Option<f64>, requested: Option<u64>) -> Option<f64> {
    Some(used? / requested.filter(|&all| all > 0)? as f64)
}

/// Formats the limit that a figure is compared with. An imported job without a limit gets no text,
/// since its archive may simply not record one.
fn against(job: &JobView, limit: Option<String>) -> String {
    let none = if job.origin.is_some() { "" } else { "(no limit)" };
    limit.map_or(none.into(), |limit| format!("of {limit}"))
}

fn cpu(job: &JobView) -> Tile {
    let limit = Some(job.cpus()).filter(|&cpus| cpus > 0 && !job.requested.is_unconfined);
    Tile {
        name: "CPU, on average",
        used: format::cores(job.cpu_cores()),
        against: against(job, limit.map(|cpus| format_count(cpus, "CPU"))),
        share: share(job.cpu_cores(), limit),
        detail: format!("{} of CPU time", format::duration(job.usage.cpu_seconds)),
    }
}

fn memory(job: &JobView) -> Tile {
    let peak = job.usage.memory_peak_bytes;
    let requested = job.requested.memory_bytes;
    let detail = match (job.nodes.len(), &job.origin) {
        (2.., _) => "on the node that used the most",
        (_, None) => "not counting page cache",
        (_, Some(_)) => "",
    };
    Tile {
        name: "Memory, at its peak",
        used: format::size(peak),
        against: against(job, requested.map(format_size)),
        share: share(peak.map(|bytes| bytes as f64), requested),
        detail: detail.into(),
    }
}

fn time(job: &JobView) -> Tile {
    let limit = job.requested.time_seconds;
    let queued_at = job.earlier_attempts.last().map_or(job.submitted_at, |last| last.ended_at);
    let waited = job.started_at.map(|start| start.duration_since(queued_at).as_secs_f64());
    let waited = waited.filter(|&seconds| seconds > 0.0).map(format_duration);
    Tile {
        name: if job.earlier_attempts.is_empty() {
            "Run time"
        } else {
            "Run time, since it was requeued"
        },
        used: format::duration(job.elapsed_seconds),
        against: against(job, limit.map(|seconds| format_duration(seconds as f64))),
        share: share(job.elapsed_seconds, limit),
        detail: waited.map(|waited| format!("after {waited} in the queue")).unwrap_or_default(),
    }
}

fn io(JobView { usage, .. }: &JobView) -> Tile {
    Tile {
        name: "I/O",
        used: format::size(usage.written_bytes),
        against: "written".into(),
        share: None,
        detail: format!("and {} read", format::size(usage.read_bytes)),
    }
}

/// Builds a tile from an imported job's metric, to replace a figure that its archive lacks.
fn imported_metric(analysis: &Analysis, name: &'static str, metric: &str) -> Option<Tile> {
    let figures = analysis.metrics.get(metric)?;
    let unit = analysis.units.get(metric)?;
    Some(Tile {
        name,
        used: format!("{:.1}", figures.avg),
        against: format!("{} a node", unit.replace("load", "")),
        share: None,
        detail: format!("and {:.1} at most", figures.max),
    })
}

pub(super) fn for_job(job: &JobView, analysis: &Analysis) -> [Tile; 4] {
    let load = imported_metric(analysis, "Load, on average", "cpu_load");
    [
        load.filter(|_| job.usage.cpu_seconds.is_none()).unwrap_or_else(|| cpu(job)),
        memory(job),
        time(job),
        imported_metric(analysis, "Flops, on average", "flops_any").unwrap_or_else(|| io(job)),
    ]
}
