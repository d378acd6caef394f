//! Decides whether this collector's copy of the queue may be listed.
//!
//! A list cannot say what it lacks, and a workflow manager takes a job that is missing from it for
//! finished. So a collector refuses when it has no copy yet, or knows that its copy is behind. A
//! complete copy is still served without a quorum.

use std::time::Duration;

use anthill_protocol::request::Refusal;
use tokio::time::{Instant, timeout_at};

use super::Decisions;

/// After a start, links need this long to come up and tell us whether we have missed decisions.
const LEADER_DISCOVERY: Duration = Duration::from_millis(2500);
const CATCH_UP_DEADLINE: Duration = Duration::from_millis(2500);

impl Decisions {
    /// Whether we have applied the entry that made us a member, and so all that came before it.
    /// The snapshot that a new member gets first is not enough, because it may be old.
    pub(crate) fn has_complete_copy(&self) -> bool {
        let Some(applied) = self.applied() else { return false };
        let stored = self.raft.metrics().borrow().membership_config.clone();
        let is_applied = stored.log_id().is_some_and(|id| id.index <= applied.index);
        let members = stored.membership();
        // A later change of members may be uncommitted, but only a member that has caught up votes.
        let is_voter = members.voter_ids().any(|id| id == self.member);
        is_voter || is_applied && members.get_node(&self.member).is_some()
    }

    /// Waits briefly for a copy that can be listed. `started` is when this process started.
    pub(crate) async fn require_complete_copy(&self, started: Instant) -> Result<(), Refusal> {
        if !self.has_complete_copy() {
            return self.catch_up().await;
        }
        let discovery_ends = started + LEADER_DISCOVERY;
        if Instant::now() < discovery_ends {
            let mut leaders = self.leaders();
            drop(timeout_at(discovery_ends, leaders.wait_for(Option::is_some)).await);
        }
        let leaders_progress =
            self.leader().and_then(|leader| self.mesh.reports().get(&leader)?.vote?.applied);
        match leaders_progress {
            Some(applied) => self.await_index(applied.index, CATCH_UP_DEADLINE).await,
            None => Ok(()),
        }
    }
}
