//! The CPU time that nodes had on offer, against which utilisation is measured.

use std::collections::BTreeMap;

use super::UsagePass;
use crate::storage::availability::{NodeStatus, Span};

/// The CPUs that a set of nodes offered over time, except while they were down or in maintenance.
#[derive(Default)]
pub(super) struct Capacity {
    /// Sorted by time.
    levels: Vec<Level>,
}

struct Level {
    since_ms: i64,
    /// All the CPUs that are offered from `since_ms` until the next level.
    cpus: f64,
    cpu_seconds_before: f64,
}

impl Capacity {
    fn new<'a>(spans: impl IntoIterator<Item = &'a Span>) -> Self {
        let changes = spans.into_iter().flat_map(|span| {
            let [cpus, ..] = span.available();
            [(span.period_ms.start, cpus), (span.period_ms.end, -cpus)]
        });
        let mut changes = Vec::from_iter(changes);
        changes.sort_unstable_by_key(|(at_ms, _)| *at_ms);
        let mut capacity = Self::default();
        for (since_ms, change) in changes {
            let cpus = change + capacity.levels.last().map_or(0.0, |level| level.cpus);
            let cpu_seconds_before = capacity.cpu_seconds_until(since_ms);
            capacity.levels.push(Level { since_ms, cpus, cpu_seconds_before });
        }
        capacity
    }

    fn cpu_seconds_until(&self, at_ms: i64) -> f64 {
        let count = self.levels.partition_point(|level| level.since_ms <= at_ms);
        self.levels[..count].last().map_or(0.0, |level| {
            level.cpu_seconds_before + level.cpus * (at_ms - level.since_ms) as f64 / 1e3
        })
    }

    pub(super) fn cpu_seconds(&self, (from_ms, to_ms): (i64, i64)) -> f64 {
        (self.cpu_seconds_until(to_ms) - self.cpu_seconds_until(from_ms)).max(0.0)
    }
}

/// The capacity of the cluster, and of each of its partitions and nodes.
pub(super) struct Capacities<'a> {
    pub(super) cluster: Capacity,
    pub(super) partitions: BTreeMap<&'a str, Capacity>,
    pub(super) nodes: BTreeMap<&'a str, Capacity>,
}

impl<'a> Capacities<'a> {
    /// Only today's nodes count, and none from before the cluster's first job. Before its first
    /// recorded status, a node counts from when it joined or from its own first job.
    pub(super) fn new(pass: &UsagePass<'a>) -> Self {
        let UsagePass { live, index, lifetime_ms: (first_job_ms, now_ms), .. } = *pass;
        let today = live.nodes.iter().map(|(name, &cpus)| {
            let joined_ms = live.joined_at.get(name).map_or(first_job_ms, |at| at.as_millisecond());
            let used_ms = index.first_start_on(name.as_str()).unwrap_or(joined_ms);
            (
                name,
                joined_ms.min(used_ms),
                NodeStatus { cpus: cpus as u32, ..NodeStatus::default() },
            )
        });
        let (from_ms, to_ms) = pass.calendar.whole_ms();
        let mut spans = index.node_spans(today, &(from_ms.max(first_job_ms)..to_ms.min(now_ms)));
        spans.retain(|name, _| live.nodes.contains_key(*name));
        let partitions = live.partitions.iter().map(|(partition, nodes)| {
            let own = nodes.iter().filter_map(|name| spans.get(name)).flatten();
            (partition.as_str(), Capacity::new(own))
        });
        let nodes = spans.iter().map(|(&name, own)| (name.as_str(), Capacity::new(own)));
        Self {
            cluster: Capacity::new(spans.values().flatten()),
            partitions: partitions.collect(),
            nodes: nodes.collect(),
        }
    }
}
