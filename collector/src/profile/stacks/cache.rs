//! Keeps the merged stack profiles that were used last. Concurrent readers share one merge.

use std::sync::Arc;
use std::time::SystemTime;

use anthill_protocol::AttemptId;
use parking_lot::Mutex;
use tokio::sync::OnceCell;
use tokio::time::Instant;

use super::JobStacks;
use crate::error::Result;

const MAX_ENTRIES: usize = 64;
const MAX_BYTES: usize = 256 << 20;

/// What an entry was made from.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Source {
    /// The archive with this rank.
    Archive(u64),
    /// The checkpoints with this hash.
    Checkpoints(u64),
    /// The merged checkpoints that were saved at this time.
    Premerged(SystemTime),
    /// The nodes' answers to a query that was made at this time.
    Nodes(Instant),
}

/// Holds the result of one merge. The cell is empty until the merge ends, and then holds `None` if
/// the attempt has no stacks.
pub(super) type Slot = Arc<OnceCell<Option<Arc<JobStacks>>>>;

struct Entry {
    attempt: AttemptId,
    source: Source,
    slot: Slot,
}

impl Entry {
    fn asked_at(&self, attempt: AttemptId) -> Option<Instant> {
        match self.source {
            Source::Nodes(at) if self.attempt == attempt => Some(at),
            _ => None,
        }
    }

    fn replaces(&self, other: &Self) -> bool {
        self.attempt == other.attempt
            && match (self.source, other.source) {
                (Source::Nodes(at), Source::Nodes(earlier)) => earlier < at,
                (Source::Checkpoints(_) | Source::Premerged(_), Source::Nodes(_)) => false,
                (Source::Archive(_), _) => true,
                (_, Source::Archive(_)) => false,
                _ => true,
            }
    }
}

/// The entries, with the most recently used one last.
#[derive(Default)]
pub(super) struct StackCache(Mutex<Vec<Entry>>);

impl StackCache {
    pub(super) fn slot(&self, attempt: AttemptId, source: Source) -> Slot {
        let mut entries = self.0.lock();
        let known = entries.iter().position(|it| it.attempt == attempt && it.source == source);
        let entry = match known {
            Some(place) => entries.remove(place),
            None => Entry { attempt, source, slot: Slot::default() },
        };
        let slot = entry.slot.clone();
        entries.push(entry);
        if entries.len() > MAX_ENTRIES {
            entries.remove(0);
        }
        slot
    }

    /// The slots for the answers of an attempt's nodes, with the newest first.
    pub(super) fn answers(&self, attempt: AttemptId) -> Vec<(Instant, Slot)> {
        let entries = self.0.lock();
        let answers =
            entries.iter().filter_map(|it| Some((it.asked_at(attempt)?, it.slot.clone())));
        let mut answers: Vec<_> = answers.collect();
        answers.sort_by_key(|(at, _)| std::cmp::Reverse(*at));
        answers
    }

    /// Returns a slot's content, which `load` provides if the slot is still empty.
    pub(super) async fn fill(
        &self,
        slot: &Slot,
        load: impl Future<Output = Result<Option<Arc<JobStacks>>>>,
    ) -> Result<Option<Arc<JobStacks>>> {
        let was_empty = !slot.initialized();
        let stacks = slot.get_or_try_init(|| load).await?.clone();
        if was_empty {
            self.make_room_for(slot);
        }
        Ok(stacks)
    }

    /// Evicts what a newly filled slot replaces, and then the least recently used entries. The slot
    /// itself stays however large it is, since its reader is about to ask again.
    fn make_room_for(&self, slot: &Slot) {
        let mut entries = self.0.lock();
        let Some(place) = entries.iter().position(|it| Arc::ptr_eq(&it.slot, slot)) else { return };
        let filled = entries.remove(place);
        entries.retain(|other| !filled.replaces(other));
        entries.push(filled);
        let size = |entry: &Entry| Some(entry.slot.get()?.as_ref()?.size_bytes);
        while entries.len() > 1 && entries.iter().filter_map(size).sum::<usize>() > MAX_BYTES {
            entries.remove(0);
        }
    }

    pub(super) fn remove(&self, slot: &Slot) {
        self.0.lock().retain(|entry| !Arc::ptr_eq(&entry.slot, slot));
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::JobId;
    use anthill_stacks::StackProfile;

    use super::*;

    /// Uses an entry of the given size, and returns whether it was cached.
    async fn is_hit(cache: &StackCache, job: u64, source: Source, size_bytes: usize) -> bool {
        let slot = cache.slot(AttemptId { job: JobId::new(job), number: 1 }, source);
        let was_cached = slot.initialized();
        let stacks =
            JobStacks { size_bytes, ..JobStacks::new(StackProfile::merge([]), Vec::new()) };
        cache.fill(&slot, async { Ok(Some(stacks.into())) }).await.unwrap();
        was_cached
    }

    #[tokio::test]
    async fn the_cache_holds_64_profiles_or_256_mib() {
        for (count, bytes, is_kept) in
            [(64, 1, true), (65, 1, false), (2, 128 << 20, true), (2, (128 << 20) + 1, false)]
        {
            let cache = StackCache::default();
            for job in 1..=count {
                assert!(!is_hit(&cache, job, Source::Archive(2), bytes).await);
            }
            assert!(is_hit(&cache, count, Source::Archive(2), bytes).await);
            assert_eq!(is_hit(&cache, 1, Source::Archive(2), bytes).await, is_kept);
        }
    }

    #[tokio::test]
    async fn a_newer_merge_of_an_attempt_evicts_the_older_ones() {
        let cache = StackCache::default();
        let sources =
            [Source::Checkpoints(1), Source::Checkpoints(2), Source::Nodes(Instant::now())];
        for source in sources.into_iter().chain([Source::Archive(4)]) {
            is_hit(&cache, 1, source, 1).await;
            assert_eq!(Vec::from_iter(cache.0.lock().iter().map(|it| it.source)), [source]);
        }
    }
}
