//! Estimates how many CPUs a job wanted, as opposed to how many it got. On a busy node the two
//! differ, and only the first says anything about the program.

use std::collections::BTreeMap;

use anthill_protocol::telemetry::metric::{CPU_USED, CPU_WAIT, OTHERS_PREFIX};
use serde::Serialize;

use super::facts::Facts;

/// How many consecutive points are averaged to find the peak demand. The kernel reports a wait for
/// a CPU only when it ends, so a single point can be too high.
const PEAK_POINTS: usize = 3;

/// A job's demand for CPUs. Each figure is the mean over the job's nodes.
#[derive(Serialize)]
pub(super) struct Load {
    /// The CPUs that the job could use. For a job that is not confined, those of the machine that
    /// were seen to be busy.
    room: f64,
    /// The same as `room`, but including the idle CPUs that an unconfined job could have used.
    capacity: f64,
    /// The number of CPUs that the job kept busy.
    busy: f64,
    /// The threads that ran or waited for a CPU.
    wanted: f64,
    most_wanted: f64,
    /// The share of the run for which the job waited for a CPU.
    wait_share: f64,
}

impl Load {
    pub(super) fn of(facts: &Facts) -> Option<Self> {
        let metrics = &facts.job.analysis.as_ref()?.metrics;
        let mean = |name: &str| metrics.get(name).map_or(0.0, |metric| metric.avg);
        let used = metrics.get(CPU_USED.name)?;
        let waiting = mean(CPU_WAIT.name);
        let wanted = used.avg + waiting;
        let room = if facts.job.requested.is_unconfined {
            let others = mean(&format!("{OTHERS_PREFIX}{}", CPU_USED.name));
            (used.avg + others).max(used.max).round().max(1.0)
        } else {
            let held: f64 = facts.nodes.iter().map(|node| f64::from(node.cpus)).sum();
            held / facts.nodes.len().max(1) as f64
        };
        let node_cpus = facts.node_cpus.filter(|_| facts.job.requested.is_unconfined);
        Some(Self {
            room,
            capacity: room.max(node_cpus.map_or(0.0, f64::from)),
            busy: used.avg,
            wanted,
            most_wanted: peak_wanted(facts).max(used.max).max(wanted),
            wait_share: waiting / wanted.max(1.0),
        })
    }
}

fn peak_wanted(facts: &Facts) -> f64 {
    let mut by_second = BTreeMap::<i64, f64>::new();
    let lines = [CPU_USED, CPU_WAIT].map(|metric| facts.series.get(metric.name));
    for &(second, value, _) in lines.into_iter().flatten().flat_map(|line| &line.median) {
        *by_second.entry(second).or_default() += value;
    }
    let points: Vec<f64> = by_second.into_values().collect();
    let sums = points.windows(PEAK_POINTS).map(|some| some.iter().sum::<f64>());
    sums.fold(0.0, f64::max) / PEAK_POINTS as f64
}
