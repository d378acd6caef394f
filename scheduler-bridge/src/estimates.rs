//! Why jobs wait and when they should start. Both are worked out only when someone asks.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::{JobId, Revision};
use anthill_scheduler::{Outlook, Scheduler};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Bridge;

const FRESH_FOR: Duration = Duration::from_secs(1);
/// Working out either may take one part in this many of a CPU.
const COST_SHARE: u32 = 10;
/// With fewer nodes, jobs and reservations the work is cheap, and seems slow only if its thread
/// was kept waiting.
const COSTLY_FROM: usize = 100;

/// Start times cost far more than reasons, so each is kept for its own time.
#[derive(Default)]
pub(crate) struct Estimates {
    outlook: Mutex<Option<Cached<Outlook>>>,
    starts: Mutex<Option<Cached<HashMap<JobId, Timestamp>>>>,
}

struct Cached<T> {
    value: Arc<T>,
    revision: Option<Revision>,
    made: Instant,
    cost: Duration,
}

impl<T> Cached<T> {
    /// A value is kept until the queue changes or a second has passed, and for longer if it was
    /// costly.
    fn is_fresh(&self, revision: Option<Revision>, now: Instant) -> bool {
        let age = now - self.made;
        age < self.cost * COST_SHARE || self.revision == revision && age < FRESH_FOR
    }
}

impl Bridge {
    pub(crate) fn outlook(&self) -> Arc<Outlook> {
        self.cached(&self.estimates.outlook, |scheduler| {
            let outlook = scheduler.outlook(&self.live_nodes(scheduler), Timestamp::now());
            move || outlook
        })
    }

    pub(crate) fn expected_starts(&self) -> Arc<HashMap<JobId, Timestamp>> {
        self.cached(&self.estimates.starts, |scheduler| {
            let forecast = scheduler.forecast(&self.live_nodes(scheduler), Timestamp::now());
            move || forecast.starts()
        })
    }

    /// `begin` runs under the queue's lock, and what it returns runs after that is released.
    fn cached<T, Finish: FnOnce() -> T>(
        &self,
        cache: &Mutex<Option<Cached<T>>>,
        begin: impl FnOnce(&Scheduler) -> Finish,
    ) -> Arc<T> {
        let mut cache = cache.lock();
        let revision = *self.decisions.changes().borrow();
        if let Some(known) = cache.as_ref().filter(|known| known.is_fresh(revision, Instant::now()))
        {
            return known.value.clone();
        }
        let scheduler = self.decisions.scheduler();
        let since = Instant::now();
        let size =
            scheduler.nodes().len() + scheduler.jobs().len() + scheduler.reservations().len();
        let finish = begin(&scheduler);
        drop(scheduler);
        let value = Arc::new(finish());
        let cost = if size < COSTLY_FROM { Duration::ZERO } else { since.elapsed() };
        *cache = Some(Cached { value: value.clone(), revision, made: Instant::now(), cost });
        value
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_kept_for_a_second_or_for_ten_times_its_cost() {
        let made = Instant::now();
        let is_fresh = |cost_ms, age_ms, revision| {
            let cost = Duration::from_millis(cost_ms);
            let cached = Cached { value: Arc::new(()), revision: None, made, cost };
            cached.is_fresh(revision, made + Duration::from_millis(age_ms))
        };
        let changed = Some(Revision::default());
        assert_eq!([999, 1000].map(|age_ms| is_fresh(0, age_ms, None)), [true, false]);
        assert!(!is_fresh(0, 0, changed));
        assert_eq!([1999, 2000].map(|age_ms| is_fresh(200, age_ms, changed)), [true, false]);
    }
}
