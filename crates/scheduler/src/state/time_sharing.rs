//! Time sharing: lets the jobs of a partition take turns on the same CPUs. The jobs that run in the
//! same turn form a *row*.
//!
//! A shared CPU counts as held by only one of its jobs, the one that may keep it longest. Backfill
//! and reservations can therefore still compute free capacity by subtracting what each job holds.

use std::collections::BTreeSet;

use anthill_protocol::config::rules::Partition;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::job::time_sharing::TimeShareSlot;

use super::demand::Amount;
use super::node::{Holding, Node};

/// Returns the job's time-sharing assignment in `row`, or `None` if the job does not time-share.
pub(crate) fn time_share(
    requested: &Resources,
    partition: &Partition,
    row: u32,
) -> Option<TimeShareSlot> {
    let is_excluded =
        requested.exclusive || requested.shares_cpus || requested.reservation.is_some();
    let terms = partition.time_sharing;
    (terms.is_enabled() && row < terms.jobs_per_cpu && !is_excluded).then(|| TimeShareSlot {
        partition: requested.partition.clone(),
        terms,
        row,
    })
}

impl Holding {
    pub(crate) fn slots(&self) -> impl Iterator<Item = u32> {
        self.cpu_slots.iter().cloned().flatten()
    }

    pub(crate) fn alternates_with(&self, time_share: Option<&TimeShareSlot>) -> bool {
        self.time_share
            .as_deref()
            .zip(time_share)
            .is_some_and(|(ours, theirs)| ours.alternates_with(theirs))
    }
}

impl Node {
    /// Recounts the shared CPUs. Call this whenever a time-sharing holding is added, removed or
    /// changed.
    pub(crate) fn count_shared_cpus(&mut self) {
        let sharing = self.holdings.values_mut().filter(|held| held.time_share.is_some());
        let mut sharing: Vec<&mut Holding> = sharing.collect();
        sharing.sort_by_key(|held| (held.is_suspended, std::cmp::Reverse(held.until_ms)));
        let mut counted = BTreeSet::new();
        for held in sharing {
            held.shared_cpus = held.slots().filter(|&slot| !counted.insert(slot)).count() as i64;
        }
    }

    /// Returns the CPUs that are in use, but only by jobs in other rows, which run in other turns.
    pub(crate) fn shareable_slots(&self, time_share: &TimeShareSlot) -> BTreeSet<u32> {
        let (partners, others): (Vec<_>, Vec<_>) =
            self.holdings.values().partition(|held| held.alternates_with(Some(time_share)));
        let running = partners.into_iter().filter(|held| !held.is_suspended);
        let mut slots: BTreeSet<u32> = running.flat_map(Holding::slots).collect();
        for slot in others.into_iter().flat_map(Holding::slots) {
            slots.remove(&slot);
        }
        slots
    }

    /// Returns the CPUs that a job in this row could share, in addition to the free ones.
    pub(crate) fn shareable_amount(&self, time_share: Option<&TimeShareSlot>) -> Amount {
        Amount {
            cpus: time_share.map_or(0, |it| self.shareable_slots(it).len() as i64),
            ..Amount::default()
        }
    }
}
