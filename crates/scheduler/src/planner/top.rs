//! Puts the jobs that a user has moved to the top ahead of that user's other jobs.
//!
//! The other jobs move back, and the chosen ones never move forward. Reordering therefore takes
//! nothing from other users, and needs no admin.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::queue_order::QueueEntry;

/// The jobs that are reordered among themselves: those of one user and account that wait for the
/// same nodes.
fn group(entry: &QueueEntry) -> impl Ord + use<> {
    (entry.association, entry.partition, entry.reservation, entry.is_suspended)
}

/// Reorders `order`, which has the best job first. `entry_of` describes each of its items.
pub(super) fn put_top_jobs_first<'a, Item: Copy>(
    order: &mut Vec<Item>,
    entry_of: impl Fn(&Item) -> Option<QueueEntry<'a>>,
) {
    let ranked = || order.iter().enumerate().filter_map(|(rank, it)| Some((rank, entry_of(it)?)));
    let mut last_chosen = BTreeMap::new();
    for (rank, entry) in ranked().filter(|(_, entry)| entry.top > 0) {
        last_chosen.insert(group(&entry), rank);
    }
    let keys = ranked().map(|(rank, entry)| {
        let behind = last_chosen.get(&group(&entry)).map_or(rank, |&last| last.max(rank));
        (behind, Reverse(entry.top), rank)
    });
    let mut keys: Vec<_> = keys.collect();
    keys.sort_unstable();
    *order = keys.into_iter().map(|(.., rank)| order[rank]).collect();
}
