//! The map of the nodes. In a large cluster, each square stands for several nodes, so that the page
//! does not grow with the cluster.

use anthill_protocol::api::view::{MachineState, NodeView};
use anthill_protocol::ids::hosts;

use super::format;
use crate::server::parameters;

const MAX_SQUARES: usize = 500;

/// One node, or several whose names follow each other.
pub(super) struct Square<'a>(&'a [&'a NodeView]);

/// Returns how many nodes each square stands for.
pub(super) fn nodes_per_square(nodes: usize) -> usize {
    nodes.div_ceil(MAX_SQUARES).max(1)
}

pub(super) fn squares<'a>(nodes: &'a [&'a NodeView]) -> Vec<Square<'a>> {
    nodes.chunks(nodes_per_square(nodes.len())).map(Square).collect()
}

impl Square<'_> {
    pub(super) fn name(&self) -> String {
        hosts::fold(self.0.iter().map(|node| &node.name))
    }

    /// Returns the path of the node's page, or of the list of the nodes.
    pub(super) fn path(&self) -> String {
        match self.0 {
            [node] => format!("/nodes/{}", node.name),
            _ => format!("/nodes?{}", parameters::written(&[("find", self.name())])),
        }
    }

    /// Returns the worst of the nodes' states, so that one failure shows among healthy nodes.
    pub(super) fn state(&self) -> MachineState {
        let states = self.0.iter().map(|node| node.state);
        let worst =
            states.max_by_key(|&state| (state != MachineState::Up, state == MachineState::Down));
        worst.unwrap_or(MachineState::Up)
    }

    fn sum(&self, of: fn(&NodeView) -> u32) -> u64 {
        self.0.iter().map(|node| u64::from(of(node))).sum()
    }

    pub(super) fn load_percent(&self) -> f64 {
        (self.0.iter().map(|node| format::load(node)).sum::<f64>() / self.0.len() as f64).round()
    }

    pub(super) fn held_percent(&self) -> u64 {
        100 * self.sum(|node| node.cpus_allocated) / self.sum(|node| node.cpus).max(1)
    }

    pub(super) fn description(&self) -> String {
        let state = self.state();
        let (count, reason) = match self.0 {
            [node] => (String::new(), node.reason.as_ref().map(|reason| format!("; {reason}"))),
            all => (format!("{} ", all.iter().filter(|node| node.state == state).count()), None),
        };
        format!(
            "{}: {count}{state}, {}% busy, {} of {} CPUs given to jobs{}",
            self.name(),
            self.load_percent(),
            self.sum(|node| node.cpus_allocated),
            self.sum(|node| node.cpus),
            reason.unwrap_or_default()
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn past_500_nodes_a_square_stands_for_several() {
        assert_eq!([0, 500, 501, 5000, 5001].map(nodes_per_square), [1, 1, 2, 10, 11]);
    }
}
