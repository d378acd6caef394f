//! Caches pending reasons and start estimates. Both are computed only on request.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anthill_consensus::raft::Consensus;
use anthill_protocol::{JobId, Revision};
use anthill_scheduler::{PendingReasons, QueueCopy, Scheduler};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::agents::liveness::Liveness;

const MAX_AGE: Duration = Duration::from_secs(1);
/// A cached value is kept for at least this many times as long as it took to compute. That limits
/// the share of a CPU that recomputing it can take.
const COST_MULTIPLE: u32 = 10;
/// The number of nodes, jobs and reservations below which a computation's cost counts as zero. So
/// small a computation is cheap, and looks slow only if its thread was kept waiting.
const MIN_EXPENSIVE_SIZE: usize = 100;

/// The caches are separate because start estimates cost far more than pending reasons.
#[derive(Default)]
pub(crate) struct EstimateCaches {
    pending_reasons: Mutex<Option<Cached<PendingReasons>>>,
    starts: Mutex<Option<Cached<HashMap<JobId, Timestamp>>>>,
    queue_copy: Mutex<Option<Cached<QueueCopy>>>,
}

struct Cached<T> {
    value: Arc<T>,
    revision: Option<Revision>,
    computed_at: Instant,
    cost: Duration,
}

impl<T> Cached<T> {
    /// A value stays fresh until the queue changes or a second passes, and for longer if it was
    /// expensive.
    fn is_fresh(&self, revision: Option<Revision>, now: Instant) -> bool {
        let age = now - self.computed_at;
        age < self.cost * COST_MULTIPLE || self.revision == revision && age < MAX_AGE
    }
}

/// Explains why jobs wait, and estimates when they will start.
pub(crate) struct Estimates {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) liveness: Arc<Liveness>,
    pub(crate) caches: EstimateCaches,
}

impl Estimates {
    pub(crate) fn pending_reasons(&self) -> Arc<PendingReasons> {
        self.cached(&self.caches.pending_reasons, |scheduler| {
            let pending_reasons =
                scheduler.pending_reasons(&self.liveness.live_nodes(scheduler), Timestamp::now());
            move || pending_reasons
        })
    }

    pub(crate) fn expected_starts(&self) -> Arc<HashMap<JobId, Timestamp>> {
        self.cached(&self.caches.starts, |scheduler| {
            let forecast =
                scheduler.forecast(&self.liveness.live_nodes(scheduler), Timestamp::now());
            move || forecast.starts()
        })
    }

    pub(crate) fn queue_copy(&self) -> Arc<QueueCopy> {
        self.cached(&self.caches.queue_copy, |scheduler| {
            let copy = scheduler.copy_for_dry_runs(Timestamp::now());
            move || copy
        })
    }

    /// Returns the cached value, recomputing it if it is stale. `begin` runs under the queue's
    /// lock, and the closure that it returns runs after the lock is released.
    fn cached<T, Finish: FnOnce() -> T>(
        &self,
        cache: &Mutex<Option<Cached<T>>>,
        begin: impl FnOnce(&Scheduler) -> Finish,
    ) -> Arc<T> {
        let mut cache = cache.lock();
        let revision = *self.consensus.changes().borrow();
        if let Some(known) = cache.as_ref().filter(|known| known.is_fresh(revision, Instant::now()))
        {
            return known.value.clone();
        }
        let scheduler = self.consensus.scheduler();
        let since = Instant::now();
        let size =
            scheduler.nodes().len() + scheduler.jobs().len() + scheduler.reservations().len();
        let finish = begin(&scheduler);
        drop(scheduler);
        let value = Arc::new(finish());
        let cost = if size < MIN_EXPENSIVE_SIZE { Duration::ZERO } else { since.elapsed() };
        *cache = Some(Cached { value: value.clone(), revision, computed_at: Instant::now(), cost });
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_kept_for_a_second_or_for_ten_times_its_cost() {
        let computed_at = Instant::now();
        let is_fresh = |cost_ms, age_ms, revision| {
            let cost = Duration::from_millis(cost_ms);
            let cached = Cached { value: Arc::new(()), revision: None, computed_at, cost };
            cached.is_fresh(revision, computed_at + Duration::from_millis(age_ms))
        };
        let changed = Some(Revision::default());
        assert_eq!([999, 1000].map(|age_ms| is_fresh(0, age_ms, None)), [true, false]);
        assert!(!is_fresh(0, 0, changed));
        assert_eq!([1999, 2000].map(|age_ms| is_fresh(200, age_ms, changed)), [true, false]);
    }
}
