//! Decides whether this collector's copy of the queue is complete enough to be listed.
//!
//! A list cannot show what it lacks, and a workflow manager treats a missing job as finished. A
//! collector therefore refuses to list if it has no copy yet, or knows that its copy is behind. A
//! complete copy is served even without a quorum.

use std::time::Duration;

use anthill_protocol::rpc::request::ApiError;
use tokio::time::{Instant, timeout_at};

use super::Consensus;

/// How long links need after start-up to connect and show whether this collector has missed
/// entries.
const LEADER_DISCOVERY_TIMEOUT: Duration = Duration::from_millis(2500);
const CATCH_UP_TIMEOUT: Duration = Duration::from_millis(2500);

impl Consensus {
    /// Whether this collector has applied the entry that made it a member, and so every earlier
    /// one. The snapshot that a new member receives first is not enough, because it may be old.
    pub fn has_complete_copy(&self) -> bool {
        let Some(applied) = self.applied() else { return false };
        let stored = self.raft.metrics().borrow().membership_config.clone();
        let is_applied = stored.log_id().is_some_and(|id| id.index <= applied.index);
        let members = stored.membership();
        // A voter qualifies even if the latest membership entry is not applied yet, because only a
        // member that has caught up is made a voter.
        let is_voter = members.voter_ids().any(|id| id == self.member);
        is_voter || is_applied && members.get_node(&self.member).is_some()
    }

    /// Waits briefly until the copy is complete enough to list. `started` is when this process
    /// started.
    pub async fn require_complete_copy(&self, started: Instant) -> Result<(), ApiError> {
        if !self.has_complete_copy() {
            return self.catch_up().await;
        }
        let discovery_ends = started + LEADER_DISCOVERY_TIMEOUT;
        if Instant::now() < discovery_ends {
            let mut leaders = self.leaders();
            drop(timeout_at(discovery_ends, leaders.wait_for(Option::is_some)).await);
        }
        let leaders_progress =
            self.leader().and_then(|leader| self.mesh.reports().get(&leader)?.vote?.applied);
        match leaders_progress {
            Some(applied) => self.await_index(applied.index, CATCH_UP_TIMEOUT).await,
            None => Ok(()),
        }
    }
}
