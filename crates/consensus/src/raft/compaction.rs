//! Triggers a snapshot once many jobs have left the queue.
//!
//! Raft takes a snapshot after a fixed number of entries, but a few entries can submit and cancel a
//! whole array. Every restart would then rebuild that array only to remove it again.

use std::convert::Infallible;
use std::time::Duration;

use super::Consensus;

/// Checking soon after each command catches the queue while it is short, before the next array
/// fills it again.
const CHECK_INTERVAL: Duration = Duration::from_millis(20);
/// Replaying fewer jobs than this costs little.
const MIN_DEPARTED_JOBS: usize = 10_000;

/// Whether to take a snapshot now. A snapshot's cost grows with the queue's length, so one is taken
/// only once most finished jobs have been archived, and once the jobs that have left number half of
/// those that are unfinished.
fn is_worthwhile(departed_jobs: usize, finished_jobs: usize, unfinished_jobs: usize) -> bool {
    departed_jobs >= MIN_DEPARTED_JOBS.max(10 * finished_jobs).max(unfinished_jobs / 2)
}

impl Consensus {
    pub(super) async fn compact(&self) -> Infallible {
        let mut changes = self.changes();
        // Check once at the start, since the log may have been replayed already.
        changes.mark_changed();
        let mut departed_before = 0;
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
            let _ = changes.changed().await;
            let departed = self.departed_jobs();
            let unfinished = self.scheduler().unfinished_jobs();
            let finished = self.scheduler().jobs().len().saturating_sub(unfinished);
            if is_worthwhile(departed - departed_before, finished, unfinished) {
                departed_before = departed;
                // This fails only if Raft has stopped, which `run` reports.
                let _ = self.raft.trigger().snapshot().await;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_snapshot_follows_once_10_000_jobs_have_left_even_beside_a_long_queue() {
        assert_eq!([9_999, 10_000].map(|departed| is_worthwhile(departed, 0, 0)), [false, true]);
        assert_eq!(
            [5_000, 5_001].map(|finished| is_worthwhile(50_000, finished, 0)),
            [true, false]
        );
        let beside = |unfinished| is_worthwhile(50_000, 0, unfinished);
        assert_eq!([100_000, 100_002].map(beside), [true, false]);
    }
}
