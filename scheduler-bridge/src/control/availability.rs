//! The leader's loop that writes to history when each node was down or booked for maintenance.

use std::collections::BTreeMap;
use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{
    Availability, HistoryError, Maintenance, NodeStatus, Records, StatusChange,
};
use anthill_consensus::raft::Consensus;
use anthill_protocol::Name;
use anthill_protocol::reservation::ReservationState;
use anthill_scheduler::{Node, Reservation};
use jiff::Timestamp;

use crate::agents::liveness::Liveness;

const CHECK_INTERVAL: Duration = Duration::from_secs(2);

/// What the leader can tell about whether a node is down.
#[derive(Clone, Copy)]
enum Verdict {
    Up,
    /// The node has been down for at least this long.
    Down(Duration),
    /// The node is silent, but not yet for `node-timeout`, so it keeps its recorded status.
    Undecided,
}

/// The resources that a node makes available to jobs, and whether the node counts as down.
type Observation = (NodeStatus, Verdict);

/// As in Slurm, a node that is being drained is down only once its last job has ended. `silence` is
/// `None` while the node reports.
fn verdict(node: &Node, silence: Option<Duration>, timeout: Duration) -> Verdict {
    let is_closed =
        node.drain_state.as_ref().is_some_and(|state| state.is_down || node.holdings.is_empty());
    match silence {
        Some(silence) if is_closed || silence > timeout => Verdict::Down(silence),
        Some(_) => Verdict::Undecided,
        None if is_closed => Verdict::Down(Duration::ZERO),
        None => Verdict::Up,
    }
}

/// Compares the nodes with their recorded statuses. A status is looked up at `now_ms`, so that an
/// entry from a leader whose clock was ahead does not hold back the ones after it.
fn status_changes(
    observed: &BTreeMap<Name, Observation>,
    history: &Availability,
    now_ms: i64,
) -> Vec<StatusChange> {
    let removed = history.nodes().filter(|node| !observed.contains_key(*node));
    let removed = removed.map(|node| (node, (NodeStatus::default(), Verdict::Up)));
    let all = observed.iter().map(|(node, observation)| (node, *observation)).chain(removed);
    let changes = all.filter_map(|(node, (offer, verdict))| {
        let recorded = history.status_at(node, now_ms);
        let was_down = recorded.is_some_and(|(_, status)| status.is_down);
        let (is_down, age) = match verdict {
            Verdict::Up => (false, Duration::ZERO),
            Verdict::Down(age) => (true, age),
            Verdict::Undecided if recorded.is_none() => return None,
            Verdict::Undecided => (was_down, Duration::ZERO),
        };
        let status = NodeStatus { is_down, ..offer };
        let earliest_ms = recorded.map_or(i64::MIN, |(since_ms, _)| since_ms + 1);
        let at_ms = (now_ms - age.as_millis() as i64).max(earliest_ms);
        let is_new = recorded.map(|(_, known)| known).unwrap_or_default() != status;
        is_new.then(|| StatusChange { node: node.clone(), at_ms, status })
    });
    changes.collect()
}

/// Describes a maintenance that has begun. One that passed while every collector was stopped has
/// ended without ever being active, and counts too.
fn begun_maintenance(one: &Reservation, now_ms: i64) -> Option<Maintenance> {
    let view = one.is_maintenance.then(|| one.view())?;
    let has_begun = view.state == ReservationState::Ended || one.record().started_at.is_some();
    let period_ms = view.from.as_millisecond()..view.until.as_millisecond();
    let rank = now_ms.max(0) as u64;
    has_begun.then_some(Maintenance { id: view.id, rank, period_ms, nodes: view.allocation })
}

/// Keeps the maintenance that history lacks or that has changed, ranked above what history has.
fn changed_maintenance(mut begun: Vec<Maintenance>, history: &Availability) -> Vec<Maintenance> {
    begun.retain_mut(|one| {
        let Some(known) = history.maintenance(one.id) else { return true };
        one.rank = one.rank.max(known.rank + 1);
        known.period_ms != one.period_ms || known.nodes != one.nodes
    });
    begun
}

pub(crate) struct AvailabilityRecorder {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) history: Arc<Records>,
}

impl AvailabilityRecorder {
    pub(crate) async fn record_availability(&self) -> Infallible {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let Some(leading_since) = self.consensus.leading_since() else { continue };
            // A leader that is cut off from the others would wrongly record every node that it
            // cannot reach as silent.
            if self.consensus.quorum_error().is_some() || !self.consensus.has_complete_copy() {
                continue;
            }
            match self.record(leading_since.elapsed()).await {
                // A full disk is not logged here, because `anthill status` reports it.
                Ok(()) | Err(HistoryError::Full(_)) => {}
                Err(error) => tracing::warn!(%error, "cannot record which nodes are down"),
            }
        }
    }

    async fn record(&self, led_for: Duration) -> Result<(), HistoryError> {
        let now_ms = Timestamp::now().as_millisecond();
        let (observed, begun) = self.observe(led_for, now_ms);
        let find_news = move |history: &Availability| {
            (status_changes(&observed, history, now_ms), changed_maintenance(begun, history))
        };
        self.history.update_availability(find_news).await
    }

    fn observe(
        &self,
        led_for: Duration,
        now_ms: i64,
    ) -> (BTreeMap<Name, Observation>, Vec<Maintenance>) {
        let timeout = self.liveness.node_timeout();
        let scheduler = self.consensus.scheduler();
        let nodes = scheduler.nodes().iter().map(|(name, node)| {
            let offer = NodeStatus {
                cpus: node.inventory.offered_cpus,
                gpus: node.inventory.gpus,
                memory_bytes: node.inventory.offered_memory_bytes,
                is_down: false,
            };
            // Slurm can use a node whose agent is silent, and marks a lost one as down itself.
            let silence =
                self.liveness.silence(name, led_for).filter(|_| scheduler.slurm_mirror().is_none());
            (name.clone(), (offer, verdict(node, silence, timeout)))
        });
        let reservations = scheduler.reservations().values();
        (nodes.collect(), reservations.filter_map(|one| begun_maintenance(one, now_ms)).collect())
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;
    use anthill_protocol::rpc::request::DrainState;

    use super::*;

    /// Observes a node at each of the times, in seconds, and returns the entries that this writes.
    /// A silence of `None` means that the node is reporting, and a node of `None` that it was
    /// removed.
    fn entries(observations: &[(i64, Option<&Node>, Option<u64>)]) -> Vec<(i64, u32, bool)> {
        let mut history = Availability::default();
        let mut written = Vec::new();
        for &(second, node, silence) in observations {
            let observed = node.map(|node| {
                let silence = silence.map(Duration::from_secs);
                let offer = NodeStatus { cpus: 4, ..NodeStatus::default() };
                ("n".parse().unwrap(), (offer, verdict(node, silence, Duration::from_secs(300))))
            });
            for change in status_changes(&observed.into_iter().collect(), &history, second * 1000) {
                history.add_change(&change);
                written.push((change.at_ms / 1000, change.status.cpus, change.status.is_down));
            }
        }
        written
    }

    #[test]
    fn a_node_that_is_silent_for_over_the_timeout_is_down_from_its_last_heartbeat() {
        let node = Node::default();
        let node = Some(&node);
        assert_eq!(entries(&[(0, node, None), (400, node, Some(300))]), [(0, 4, false)]);
        let observations = [
            (0, node, None),
            (401, node, Some(301)),
            // A new leader counts the silence from its election.
            (500, node, Some(2)),
            (900, node, Some(402)),
            (950, node, None),
            (960, None, None),
            (970, None, None),
        ];
        let expected = [(0, 4, false), (100, 4, true), (950, 4, false), (960, 0, false)];
        assert_eq!(entries(&observations), expected);
    }

    #[test]
    fn a_drained_node_is_down_once_its_last_job_has_ended() {
        let mut drained = Node::default();
        drained.drain_state = Some(DrainState { is_down: false, reason: "fan".into() });
        let mut draining = drained.clone();
        draining.holdings.insert(JobId::new(1), Default::default());
        let written = entries(&[(0, Some(&draining), None), (9, Some(&drained), None)]);
        assert_eq!(written, [(0, 4, false), (9, 4, true)]);
    }
}
