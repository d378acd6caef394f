//! The CPU time that nodes had on offer, against which utilisation is measured.

use std::collections::BTreeMap;

use anthill_protocol::Name;

use super::LiveUsage;
use crate::storage::job_index::IndexedJobs;

/// A set of nodes, each of which offers its CPUs from some time on.
#[derive(Default)]
pub(super) struct Capacity {
    /// Sorted by time.
    levels: Vec<Level>,
}

struct Level {
    since_ms: i64,
    /// All the CPUs that are offered from `since_ms` until the next level.
    cpus: u64,
    cpu_seconds_before: f64,
}

impl Capacity {
    /// `nodes` has the time from which each node counts, and its CPUs.
    fn new(nodes: impl IntoIterator<Item = (i64, u64)>) -> Self {
        let mut nodes = Vec::from_iter(nodes);
        nodes.sort_unstable();
        let mut capacity = Self::default();
        for (since_ms, cpus) in nodes {
            let cpus = cpus + capacity.levels.last().map_or(0, |level| level.cpus);
            let cpu_seconds_before = capacity.cpu_seconds_until(since_ms);
            capacity.levels.push(Level { since_ms, cpus, cpu_seconds_before });
        }
        capacity
    }

    fn cpu_seconds_until(&self, at_ms: i64) -> f64 {
        let count = self.levels.partition_point(|level| level.since_ms <= at_ms);
        self.levels[..count].last().map_or(0.0, |level| {
            level.cpu_seconds_before + level.cpus as f64 * (at_ms - level.since_ms) as f64 / 1e3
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
    /// Each node counts from when it joined, but not from before `first_job_ms`. A node that left
    /// and joined again counts from its own first job.
    pub(super) fn new(live: &'a LiveUsage, index: &IndexedJobs, first_job_ms: i64) -> Self {
        let offer = |name: &Name| {
            let joined_ms = live.joined_at.get(name).map_or(first_job_ms, |at| at.as_millisecond());
            let used_ms = index.first_start_on(name.as_str()).unwrap_or(joined_ms);
            let since_ms = joined_ms.min(used_ms).max(first_job_ms);
            Some((since_ms, *live.nodes.get(name)?))
        };
        let partitions = live.partitions.iter().map(|(partition, nodes)| {
            (partition.as_str(), Capacity::new(nodes.iter().filter_map(offer)))
        });
        let nodes = live.nodes.keys().map(|name| (name.as_str(), Capacity::new(offer(name))));
        Self {
            cluster: Capacity::new(live.nodes.keys().filter_map(offer)),
            partitions: partitions.collect(),
            nodes: nodes.collect(),
        }
    }
}
