//! The parts of a request that stay open until the job starts: which of several partitions it runs
//! in, and how many nodes it gets from a range.
//!
//! A start settles both in the job's request, so code that reads a started job sees one partition
//! and one number of nodes. A requeue opens them again.

use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::resources::Resources;

/// The numbers of nodes that a job accepts.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NodeRange {
    pub fewest: u32,
    pub most: u32,
    /// If set, the job's number of tasks follows its number of nodes.
    pub tasks_per_node: Option<u32>,
    /// Whether the job takes as few nodes as it can start on, instead of as many.
    pub prefers_fewest: bool,
}

#[derive(Debug, thiserror::Error)]
#[error("write a number above zero, or a range such as 2-4")]
pub struct ParseRangeError;

impl NodeRange {
    pub fn exactly(count: u32) -> Self {
        Self { fewest: count, most: count, tasks_per_node: None, prefers_fewest: false }
    }

    pub fn is_exact(self) -> bool {
        self.fewest == self.most
    }

    pub fn contains(self, count: u32) -> bool {
        (self.fewest..=self.most).contains(&count)
    }

    /// Returns the number of nodes that a step takes, if it could use `available`.
    pub fn best_within(self, available: u32) -> u32 {
        if self.prefers_fewest { self.fewest } else { self.most.min(available).max(self.fewest) }
    }

    /// Returns the job's number of tasks on `nodes` nodes. This is the requested number, `tasks`,
    /// unless the job asked for a number of tasks per node.
    pub fn tasks_on(self, nodes: u32, tasks: Option<u32>) -> Option<u32> {
        self.tasks_per_node.map(|each| each.saturating_mul(nodes)).or(tasks)
    }
}

impl FromStr for NodeRange {
    type Err = ParseRangeError;

    fn from_str(text: &str) -> Result<Self, ParseRangeError> {
        let (fewest, most) = text.split_once('-').unwrap_or((text, text));
        match [fewest, most].map(|count| count.trim().parse::<u32>()) {
            [Ok(fewest @ 1..), Ok(most)] if fewest <= most => {
                Ok(Self { most, ..Self::exactly(fewest) })
            }
            _ => Err(ParseRangeError),
        }
    }
}

/// One of several partitions that have admitted a job, with the defaults that the job gets there.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct PartitionChoice {
    pub name: String,
    /// This and `memory_per_cpu_bytes` are set only if the job gave no value of its own.
    pub time_seconds: Option<u64>,
    pub memory_per_cpu_bytes: Option<u64>,
    /// For a job with a range of nodes, the fewest of the partition's nodes that can hold it.
    pub fewest_nodes: Option<u32>,
}

/// Joins partitions' names with commas, for a waiting job's `partition` field.
pub fn join_partitions(all: &[PartitionChoice]) -> String {
    all.iter().map(|choice| choice.name.as_str()).collect::<Vec<_>>().join(",")
}

impl Resources {
    pub fn has_choices(&self) -> bool {
        self.node_range.is_some() || !self.partitions.is_empty()
    }

    /// Whether the request has a part that collectors of the first release would silently drop.
    pub fn is_new_since_first_release(&self) -> bool {
        self.node_range.is_some()
            || self.partition.contains(',')
            || self.tmp_bytes.is_some()
            || !self.licenses.is_empty()
    }

    /// Returns the job's time limit or, while it waits in several partitions, the longest that it
    /// may get.
    pub fn longest_time_seconds(&self) -> Option<u64> {
        let defaults = self.partitions.iter().map(|choice| choice.time_seconds);
        let longest = defaults.reduce(|one, other| Some(one?.max(other?)));
        self.time_seconds.or(longest.flatten())
    }

    /// Makes this the request of a job that starts in one of its partitions.
    pub fn settle_partition(&mut self, choice: &PartitionChoice) {
        self.partition = choice.name.clone();
        self.time_seconds = self.time_seconds.or(choice.time_seconds);
        self.memory_per_cpu_bytes = self.memory_per_cpu_bytes.or(choice.memory_per_cpu_bytes);
    }

    /// Makes this the request of a job that gets `nodes` nodes from its range, if it has a range.
    pub fn settle_nodes(&mut self, nodes: u32) {
        if let Some(range) = self.node_range {
            self.nodes = Some(nodes);
            self.tasks = range.tasks_on(nodes, self.tasks);
        }
    }

    /// Undoes what the job's start settled.
    pub fn reopen_choices(&mut self) {
        if let Some(range) = self.node_range {
            self.settle_nodes(range.fewest);
        }
        if let Some(choice) = self.partitions.iter().find(|choice| choice.name == self.partition) {
            self.time_seconds.take_if(|own| Some(*own) == choice.time_seconds);
            self.memory_per_cpu_bytes.take_if(|own| Some(*own) == choice.memory_per_cpu_bytes);
            self.partition = join_partitions(&self.partitions);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_range_of_nodes_starts_above_zero_and_does_not_run_backwards() {
        let ends = |text: &str| text.parse().ok().map(|it: NodeRange| (it.fewest, it.most));
        assert_eq!(["3", "2 - 4"].map(ends), [Some((3, 3)), Some((2, 4))]);
        assert_eq!(["0", "0-2", "4-2", "2-", "-2", "a"].map(ends), [None; 6]);
    }
}
