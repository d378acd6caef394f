//! Puts the jobs that a user has moved to the top ahead of that user's other jobs.
//!
//! The other jobs move back, and the chosen ones never move forward. Reordering therefore takes
//! nothing from other users, and needs no admin.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::priority::QueueEntry;

/// The jobs that are reordered among themselves: those of one user and account that wait for the
/// same nodes.
fn group(entry: &QueueEntry) -> impl Ord + use<> {
    (entry.association, entry.partition, entry.reservation, entry.is_suspended)
}

/// Reorders `order`, which holds indexes into `entries`, best first.
pub(super) fn put_top_jobs_first(order: &mut Vec<usize>, entries: &[QueueEntry]) {
    let ranked = || order.iter().map(|&index| (index, &entries[index])).enumerate();
    let chosen = ranked().filter(|(_, (_, entry))| entry.job.top > 0);
    let mut last_chosen = BTreeMap::new();
    for (rank, (_, entry)) in chosen {
        last_chosen.insert(group(entry), rank);
    }
    let keys = ranked().map(|(rank, (index, entry))| {
        let behind = last_chosen.get(&group(entry)).map_or(rank, |&last| last.max(rank));
        (behind, Reverse(entry.job.top), rank, index)
    });
    let mut keys: Vec<_> = keys.collect();
    keys.sort_unstable();
    *order = keys.into_iter().map(|(.., index)| index).collect();
}
