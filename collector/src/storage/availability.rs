//! The history of what each node offered, and of when it was down or booked for maintenance.
//!
//! The journal holds one entry for each change of a node's status, and one for each maintenance. A
//! node's status at any time is that of its latest change before then, so copies merge as a plain
//! union, and a wrong or missing entry is corrected by the next one.

use std::collections::BTreeMap;
use std::ops::Range;

use anthill_protocol::reservation::NodeAllocation;
use anthill_protocol::{JobId, Name};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::job_index::{IndexedJobs, Symbol};
use super::run_spans::RunSpan;

/// CPUs, GPUs and bytes of memory, in that order.
pub(crate) type Amounts = [f64; 3];

/// What a node offers, and whether jobs can have it. A node that has left the cluster offers nothing.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NodeStatus {
    pub cpus: u32,
    pub gpus: u32,
    pub memory_bytes: u64,
    pub is_down: bool,
}

impl NodeStatus {
    fn offered(&self) -> Amounts {
        [self.cpus.into(), self.gpus.into(), self.memory_bytes as f64]
    }
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct StatusChange {
    pub node: Name,
    pub at_ms: i64,
    pub status: NodeStatus,
}

/// A maintenance reservation that has begun.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct Maintenance {
    pub id: JobId,
    /// Of two entries about one reservation, the higher rank wins.
    pub rank: u64,
    pub period_ms: Range<i64>,
    pub nodes: Vec<NodeAllocation>,
}

/// The journal's entries about nodes, in memory.
#[derive(Default)]
pub struct Availability {
    statuses: BTreeMap<Name, BTreeMap<i64, NodeStatus>>,
    maintenance: BTreeMap<JobId, Maintenance>,
}

impl Availability {
    pub fn add_change(&mut self, change: &StatusChange) {
        let changes = self.statuses.entry(change.node.clone()).or_default();
        let known = changes.entry(change.at_ms).or_insert(change.status);
        if change.status.is_down && !known.is_down {
            *known = change.status;
        }
    }

    pub(super) fn add_maintenance(&mut self, maintenance: &Maintenance) {
        if self.maintenance(maintenance.id).is_none_or(|known| known.rank < maintenance.rank) {
            self.maintenance.insert(maintenance.id, maintenance.clone());
        }
    }

    /// Every node that has ever had a status.
    pub fn nodes(&self) -> impl Iterator<Item = &Name> {
        self.statuses.keys()
    }

    /// The node's status at `at_ms`, with the time at which it began.
    pub fn status_at(&self, node: &Name, at_ms: i64) -> Option<(i64, NodeStatus)> {
        let (since_ms, status) = self.statuses.get(node)?.range(..=at_ms).next_back()?;
        Some((*since_ms, *status))
    }

    pub fn maintenance(&self, id: JobId) -> Option<&Maintenance> {
        self.maintenance.get(&id)
    }
}

/// A period in which nothing changed on a node.
#[derive(Debug, PartialEq)]
pub(crate) struct Span {
    pub(crate) period_ms: Range<i64>,
    pub(crate) offered: Amounts,
    /// The parts of `offered` that were down, and that were booked for maintenance.
    pub(crate) down: Amounts,
    pub(crate) planned_down: Amounts,
}

impl Span {
    /// What jobs held or could have had.
    pub(crate) fn available(&self) -> Amounts {
        std::array::from_fn(|kind| self.offered[kind] - self.down[kind] - self.planned_down[kind])
    }

    fn is_outage(&self) -> bool {
        self.available() != self.offered
    }
}

enum Step {
    Status(NodeStatus),
    /// An amount is booked for maintenance, or with a negative sign, is released from it.
    Booked(Amounts, f64),
    /// An amount is taken by a job, or with a negative sign, is released by it.
    Held(Amounts, f64),
}

fn overlaps(a: &Range<i64>, b: &Range<i64>) -> bool {
    a.start.max(b.start) < a.end.min(b.end)
}

/// Turns one node's steps into its spans within `period_ms`. What jobs held is never also down, and
/// what was booked for maintenance is planned even if the node was down then.
fn sweep(steps: &mut [(i64, Step)], period_ms: &Range<i64>) -> Vec<Span> {
    steps.sort_by_key(|(at_ms, _)| *at_ms);
    let mut status = NodeStatus::default();
    let mut booked = Amounts::default();
    let mut held = Amounts::default();
    let mut spans = Vec::new();
    for (place, (at_ms, step)) in steps.iter().enumerate() {
        let add = |sum: Amounts, amounts: &Amounts, sign: f64| -> Amounts {
            std::array::from_fn(|kind| sum[kind] + sign * amounts[kind])
        };
        match step {
            Step::Status(new) => status = *new,
            Step::Booked(amounts, sign) => booked = add(booked, amounts, *sign),
            Step::Held(amounts, sign) => held = add(held, amounts, *sign),
        }
        let next_ms = steps.get(place + 1).map_or(i64::MAX, |(at_ms, _)| *at_ms);
        let period_ms = period_ms.start.max(*at_ms)..period_ms.end.min(next_ms);
        if period_ms.is_empty() {
            continue;
        }
        let offered = status.offered();
        let free = add(offered, &held, -1.0).map(|amount| amount.max(0.0));
        let planned_down: Amounts = std::array::from_fn(|kind| booked[kind].min(free[kind]));
        let down = if status.is_down { add(free, &planned_down, -1.0) } else { Amounts::default() };
        spans.push(Span { period_ms, offered, down, planned_down });
    }
    spans
}

impl IndexedJobs {
    /// Divides `period_ms` into spans for each node that has ever been in the cluster.
    ///
    /// `today` has the present nodes, each with the time from which it counts and its offer. Such a
    /// node counts as up until its first recorded status, since release 0.1 recorded none.
    pub(crate) fn node_spans<'a>(
        &'a self,
        today: impl IntoIterator<Item = (&'a Name, i64, NodeStatus)>,
        period_ms: &Range<i64>,
    ) -> BTreeMap<&'a Name, Vec<Span>> {
        let mut steps = self.availability.steps(today, period_ms);
        let swept = steps.iter_mut().map(|(&node, steps)| (node, sweep(steps, period_ms)));
        let mut spans = BTreeMap::from_iter(swept);
        for (node, held) in self.held_during_outages(&spans) {
            let own = steps.entry(node).or_default();
            own.extend(held);
            spans.insert(node, sweep(own, period_ms));
        }
        spans
    }

    /// Finds the jobs that ran inside maintenance, or on a node that had fallen silent. Whether a
    /// job went on running on a silent node is known only afterwards, from its record.
    fn held_during_outages<'a>(
        &self,
        spans: &BTreeMap<&'a Name, Vec<Span>>,
    ) -> BTreeMap<&'a Name, Vec<(i64, Step)>> {
        let outages = spans.iter().filter_map(|(&node, spans)| {
            let outages = spans.iter().filter(|span| span.is_outage());
            let periods = Vec::from_iter(outages.map(|span| span.period_ms.clone()));
            let symbol = self.names.find(node.as_str()).filter(|_| !periods.is_empty())?;
            Some((symbol, (node, periods)))
        });
        let outages: FxHashMap<Symbol, (&Name, Vec<Range<i64>>)> = outages.collect();
        let mut held = BTreeMap::<&Name, Vec<(i64, Step)>>::new();
        let all = || outages.values().flat_map(|(_, periods)| periods);
        let starts = all().map(|period| period.start);
        let Some((first_ms, last_ms)) = starts.min().zip(all().map(|period| period.end).max())
        else {
            return held;
        };
        let is_wanted = |block: &RunSpan| block.first_ms < last_ms && first_ms < block.end_ms;
        let jobs = self.jobs_in_blocks(JobId::new(0), is_wanted);
        for (_, job) in jobs.filter(|(_, job)| !job.is_imported) {
            for part in job.parts.iter() {
                let Some((node, periods)) = outages.get(&part.node) else { continue };
                let next = periods.get(periods.partition_point(|it| it.end <= part.start_ms));
                if next.is_some_and(|next| overlaps(next, &(part.start_ms..part.end_ms))) {
                    let amounts = [part.cpus.into(), job.gpus.into(), part.memory_bytes];
                    let steps = [(part.start_ms, 1.0), (part.end_ms, -1.0)]
                        .map(|(at_ms, sign)| (at_ms, Step::Held(amounts, sign)));
                    held.entry(*node).or_default().extend(steps);
                }
            }
        }
        held
    }
}

impl Availability {
    /// Each node's changes of status and maintenance that matter to `period_ms`, in no order.
    fn steps<'a>(
        &'a self,
        today: impl IntoIterator<Item = (&'a Name, i64, NodeStatus)>,
        period_ms: &Range<i64>,
    ) -> BTreeMap<&'a Name, Vec<(i64, Step)>> {
        let mut steps = BTreeMap::<&Name, Vec<(i64, Step)>>::new();
        for (node, since_ms, offer) in today {
            let first = self.statuses.get(node).and_then(BTreeMap::first_key_value);
            if first.is_none_or(|(at_ms, _)| since_ms < *at_ms) {
                let status = NodeStatus { is_down: false, ..first.map_or(offer, |(_, it)| *it) };
                steps.insert(node, vec![(since_ms, Step::Status(status))]);
            }
        }
        for (node, changes) in &self.statuses {
            let at_start = self.status_at(node, period_ms.start);
            let relevant = changes.range(at_start.map_or(period_ms.start, |(at_ms, _)| at_ms)..);
            let relevant = relevant.take_while(|(at_ms, _)| **at_ms < period_ms.end);
            let own = steps.entry(node).or_default();
            own.extend(relevant.map(|(at_ms, status)| (*at_ms, Step::Status(*status))));
        }
        for one in self.maintenance.values().filter(|one| overlaps(&one.period_ms, period_ms)) {
            for NodeAllocation { node, cpus, memory_bytes, gpus } in &one.nodes {
                let amounts = [f64::from(*cpus), f64::from(*gpus), *memory_bytes as f64];
                let edges = [(one.period_ms.start, 1.0), (one.period_ms.end, -1.0)];
                let edges = edges.map(|(at_ms, sign)| (at_ms, Step::Booked(amounts, sign)));
                steps.entry(node).or_default().extend(edges);
            }
        }
        steps
    }
}
