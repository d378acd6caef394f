//! Takes a snapshot once a large queue has emptied.
//!
//! Raft takes one every so many entries, but a few entries can submit and cancel a whole array.
//! Every restart would then build that array again, only to take it apart.

use std::convert::Infallible;
use std::time::Duration;

use super::Decisions;

const CHECK_EVERY: Duration = Duration::from_secs(1);
/// Replaying fewer jobs than this costs little.
const MIN_DEPARTED_JOBS: usize = 10_000;
/// A snapshot costs as much as the queue is long, so it waits until it saves so many times more.
const MIN_SAVING: usize = 10;

fn is_worthwhile(departed_jobs: usize, remaining_jobs: usize) -> bool {
    departed_jobs >= MIN_DEPARTED_JOBS.max(MIN_SAVING * remaining_jobs)
}

impl Decisions {
    pub(super) async fn compact(&self) -> Infallible {
        let mut departed_before = 0;
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            let departed = self.departed_jobs();
            let remaining = self.scheduler().jobs().len();
            if is_worthwhile(departed - departed_before, remaining) {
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
    fn a_snapshot_waits_for_10_000_jobs_to_leave_and_for_ten_times_as_many_as_stay() {
        assert_eq!([9_999, 10_000].map(|departed| is_worthwhile(departed, 0)), [false, true]);
        assert_eq!([5_000, 5_001].map(|remaining| is_worthwhile(50_000, remaining)), [true, false]);
    }
}
