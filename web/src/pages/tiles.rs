//! The four figures at the head of a job's page: what it used, against what it asked for.

use anthill_protocol::units::{format_count, format_duration, format_size};
use anthill_protocol::view::{Analysis, JobView};

use super::Tile;
use crate::words;

fn share(used: Option<f64>, requested: Option<u64>) -> Option<f64> {
    Some(used? / requested.filter(|&all| all > 0)? as f64)
}

/// An archive that names no limit does not say that there was none.
fn against(job: &JobView, limit: Option<String>) -> String {
    let none = if job.origin.is_some() { "" } else { "(no limit)" };
    limit.map_or(none.into(), |limit| format!("of {limit}"))
}

fn cpu(job: &JobView) -> Tile {
    Tile {
        name: "CPU, on average",
        used: words::cores(job.cpu_cores()),
        against: against(job, (job.cpus() > 0).then(|| format_count(job.cpus(), "CPU"))),
        share: share(job.cpu_cores(), Some(job.cpus())),
        detail: format!("{} of CPU time", words::duration(job.usage.cpu_seconds)),
    }
}

fn memory(job: &JobView) -> Tile {
    let (peak, requested) = (job.usage.memory_peak_bytes, job.requested.memory_bytes);
    let detail = match (job.nodes.len(), &job.origin) {
        (2.., _) => "on the fullest node",
        (_, None) => "not counting page cache",
        (_, Some(_)) => "",
    };
    Tile {
        name: "Memory, at its peak",
        used: words::size(peak),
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
        used: words::duration(job.elapsed_seconds),
        against: against(job, limit.map(|seconds| format_duration(seconds as f64))),
        share: share(job.elapsed_seconds, limit),
        detail: waited.map(|waited| format!("after {waited} in the queue")).unwrap_or_default(),
    }
}

fn io(JobView { usage, .. }: &JobView) -> Tile {
    Tile {
        name: "I/O",
        used: words::size(usage.written_bytes),
        against: "written".into(),
        share: None,
        detail: format!("and {} read", words::size(usage.read_bytes)),
    }
}

/// A metric of an imported job, in the place of a figure that its archive lacks.
fn recorded(analysis: &Analysis, name: &'static str, metric: &str) -> Option<Tile> {
    let (figures, unit) = (analysis.metrics.get(metric)?, analysis.units.get(metric)?);
    Some(Tile {
        name,
        used: format!("{:.1}", figures.avg),
        against: format!("{} a node", unit.replace("load", "")),
        share: None,
        detail: format!("and {:.1} at most", figures.max),
    })
}

pub(super) fn of(job: &JobView, analysis: &Analysis) -> [Tile; 4] {
    let load = recorded(analysis, "Load, on average", "cpu_load");
    [
        load.filter(|_| job.usage.cpu_seconds.is_none()).unwrap_or_else(|| cpu(job)),
        memory(job),
        time(job),
        recorded(analysis, "Flops, on average", "flops_any").unwrap_or_else(|| io(job)),
    ]
}
