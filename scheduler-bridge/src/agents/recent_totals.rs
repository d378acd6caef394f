//! Remembers running jobs' usage so far, in a cluster too large to ask every node for each request.

use std::collections::{BTreeSet, HashMap};

use anthill_protocol::job::Usage;
use anthill_protocol::{AttemptId, Name};
use parking_lot::Mutex;

/// A request asks at most this many nodes. If it needs more, it uses their recent answers.
const MAX_ASKED_NODES: usize = 1000;

/// Each attempt's usage so far on each of its nodes.
pub(crate) type Totals = HashMap<(AttemptId, Name), Usage>;

#[derive(Default)]
pub(crate) struct RecentTotals(Mutex<Totals>);

fn nodes_of(jobs: &[(AttemptId, Vec<Name>)]) -> BTreeSet<Name> {
    jobs.iter().flat_map(|(_, nodes)| nodes).cloned().collect()
}

/// Returns the nodes whose answers are worth remembering, which is none in a small cluster.
pub(crate) fn nodes_to_remember(jobs: &[(AttemptId, Vec<Name>)]) -> Vec<Name> {
    let nodes = nodes_of(jobs);
    if nodes.len() > MAX_ASKED_NODES { Vec::from_iter(nodes) } else { Vec::new() }
}

impl RecentTotals {
    pub(crate) fn replace(&self, totals: Totals) {
        *self.0.lock() = totals;
    }

    /// Returns the remembered totals that a request for `jobs` may use, and the nodes that it must
    /// still ask, such as those whose jobs have only just started.
    pub(crate) fn look_up(&self, jobs: &[(AttemptId, Vec<Name>)]) -> (Totals, BTreeSet<Name>) {
        let nodes = nodes_of(jobs);
        if nodes.len() <= MAX_ASKED_NODES {
            return (Totals::new(), nodes);
        }
        let remembered = self.0.lock().clone();
        let unknown = jobs.iter().flat_map(|(attempt, nodes)| {
            nodes.iter().filter(|&node| !remembered.contains_key(&(*attempt, node.clone())))
        });
        let unknown = unknown.cloned().collect();
        (remembered, unknown)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    #[test]
    fn past_1000_nodes_only_those_without_a_recent_answer_are_asked() {
        let attempt = AttemptId { job: JobId::new(1), number: 1 };
        for (count, remembered, asked) in [(1000, 0, 1000), (1001, 1001, 1)] {
            let nodes: Vec<Name> = (0..count).map(|n| format!("n{n}").parse().unwrap()).collect();
            let recent = RecentTotals::default();
            let answers = nodes[1..].iter().map(|node| ((attempt, node.clone()), Usage::default()));
            recent.replace(answers.collect());
            let jobs = [(attempt, nodes)];
            assert_eq!(nodes_to_remember(&jobs).len(), remembered);
            assert_eq!(recent.look_up(&jobs).1.len(), asked);
        }
    }
}
