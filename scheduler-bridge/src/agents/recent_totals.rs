//! Remembers running jobs' usage so far, in a cluster too large to ask every node for each request.

use std::collections::{BTreeSet, HashMap};

use anthill_protocol::job::Usage;
use anthill_protocol::{AttemptId, Name};
use parking_lot::Mutex;

/// The nodes' answers are remembered if jobs are running on more nodes than this.
const LARGE_CLUSTER_NODES: usize = 1000;
/// A request that needs more nodes than this uses their remembered answers, if there are any.
const MAX_ASKED_NODES: usize = 32;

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
    if nodes.len() > LARGE_CLUSTER_NODES { Vec::from_iter(nodes) } else { Vec::new() }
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
        let remembered = self.0.lock();
        let mut known = Totals::new();
        let mut unknown = BTreeSet::new();
        for (attempt, nodes) in jobs {
            for node in nodes {
                let key = (*attempt, node.clone());
                if let Some(usage) = remembered.get(&key) {
                    known.insert(key, *usage);
                } else {
                    unknown.insert(key.1);
                }
            }
        }
        (known, unknown)
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;

    use super::*;

    #[test]
    fn answers_are_remembered_past_1000_nodes_and_used_by_requests_for_more_than_32() {
        let attempt = AttemptId { job: JobId::new(1), number: 1 };
        for (count, remembered, asked) in [(32, 0, 32), (33, 0, 1), (1000, 0, 1), (1001, 1001, 1)] {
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
