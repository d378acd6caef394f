//! Keeps jobs' call stacks within a part of the disk budget. Users can create any number of stack
//! archives by running jobs, and those would otherwise push everyone's samples out.
//!
//! A new job's stacks are always stored. To make room, the user whose stacks take the most space
//! loses the stacks of their oldest job.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet, BinaryHeap};
use std::sync::atomic::Ordering::Relaxed;

use anthill_protocol::JobId;

use super::retention::bytes_in;
use crate::error::Result;
use crate::records::stack_profiles::expired_stacks;
use crate::storage::catalog::stacks::StackBlob;
use crate::storage::job_index::{OPEN, Symbol};
use crate::storage::store::Store;

/// The stacks may take the disk budget divided by this.
const BUDGET_DIVISOR: u64 = 8;
/// Expiry also frees a margin of the limit divided by this, so that it seldom needs to run.
const SLACK_DIVISOR: u64 = 8;
const ENTRIES_PER_WRITE: usize = 1000;

/// The stacks of all of one job's attempts. The fields are in the order in which jobs expire.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct KeptStacks {
    ended_ms: i64,
    job: JobId,
    bytes: u64,
    /// `None` if the job's record has not arrived yet.
    user: Option<Symbol>,
}

/// Chooses the jobs whose stacks expire. Each user keeps at least those of their newest job. A job
/// whose record has not arrived keeps them too, since it may have only just ended.
fn choose(mut all: Vec<KeptStacks>, limit_bytes: u64) -> BTreeSet<JobId> {
    let mut expired = BTreeSet::new();
    let mut total: u64 = all.iter().map(|one| one.bytes).sum();
    if total <= limit_bytes {
        return expired;
    }
    all.sort_unstable_by_key(|&one| Reverse(one));
    let mut by_user = BTreeMap::<Option<Symbol>, Vec<KeptStacks>>::new();
    for one in all.into_iter().filter(|one| one.user.is_some()) {
        by_user.entry(one.user).or_default().push(one);
    }
    // The oldest job breaks a tie, so that every collector makes the same choice.
    let rank = |bytes: u64, own: &[KeptStacks]| Some((bytes, Reverse(*own.get(1..)?.last()?)));
    let ranks = by_user.values().filter_map(|own| rank(own.iter().map(|one| one.bytes).sum(), own));
    let mut largest = BinaryHeap::from_iter(ranks);
    while total > limit_bytes - limit_bytes / SLACK_DIVISOR
        && let Some((bytes, Reverse(oldest))) = largest.pop()
    {
        expired.insert(oldest.job);
        total -= oldest.bytes;
        let own = by_user.entry(oldest.user).or_default();
        own.pop();
        largest.extend(rank(bytes - oldest.bytes, own));
    }
    expired
}

impl Store {
    fn kept_stacks(&self, blobs: &[StackBlob]) -> Result<Vec<KeptStacks>> {
        let index = self.journal.job_index.read()?;
        let kept = blobs.chunk_by(|a, b| a.job == b.job).map(|own| {
            let job = own[0].job;
            let entry = index.jobs.get(&job);
            let last = entry.and_then(|entry| entry.parts.last());
            KeptStacks {
                ended_ms: last.map_or(OPEN, |part| part.end_ms),
                job,
                bytes: own.iter().map(|blob| blob.bytes).sum(),
                user: entry.map(|entry| entry.user),
            }
        });
        Ok(kept.collect())
    }

    /// Expires stacks if they are over their limit and `may_choose` is set. Then frees the space of
    /// those that this collector or a peer has expired.
    pub(crate) fn expire_stacks(&self, budget_bytes: u64, may_choose: bool) -> Result<()> {
        let limit_bytes = budget_bytes / BUDGET_DIVISOR;
        let size_of = |name: &str| bytes_in(&self.dir.join(name));
        self.are_checkpoints_full.store(size_of("checkpoints") > limit_bytes, Relaxed);
        // Counting the stacks reads much of the catalog. They grow no faster than the journal, so
        // they are counted again only when it has grown by the room that was left.
        let journal_bytes = size_of("journal");
        if self.stack_limit_bytes.swap(limit_bytes, Relaxed) != limit_bytes {
            self.count_stacks_at_bytes.store(0, Relaxed);
        }
        let count_at_bytes = self.count_stacks_at_bytes.load(Relaxed).max(limit_bytes);
        let mut room_bytes = count_at_bytes.saturating_sub(journal_bytes);
        if may_choose && journal_bytes > count_at_bytes {
            let blobs = self.catalog.stack_blobs()?;
            let jobs = choose(self.kept_stacks(&blobs)?, limit_bytes);
            let (expired, kept): (Vec<_>, Vec<_>) =
                blobs.into_iter().partition(|blob| jobs.contains(&blob.job));
            for some in expired.chunks(ENTRIES_PER_WRITE) {
                let entries = some.iter().map(|blob| expired_stacks(blob.job, blob.kind.clone()));
                self.journal.merge(entries.collect())?;
            }
            if !jobs.is_empty() {
                tracing::info!(jobs = jobs.len(), "deleting old call stacks, to make room");
            }
            let kept_bytes = kept.iter().map(|blob| blob.bytes).sum();
            room_bytes =
                limit_bytes.saturating_sub(kept_bytes).max(limit_bytes / SLACK_DIVISOR / 2);
        }
        self.journal.compact()?;
        if may_choose {
            let base_bytes = size_of("journal").min(journal_bytes);
            self.count_stacks_at_bytes.store(base_bytes.saturating_add(room_bytes), Relaxed);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns the numbers of the jobs that expire. `jobs` has each job's user and size, oldest
    /// first.
    fn expired(jobs: &[(Symbol, u64)], limit_bytes: u64) -> Vec<u64> {
        let all = (1..).zip(jobs).map(|(number, &(user, bytes))| KeptStacks {
            ended_ms: number as i64,
            job: JobId::new(number),
            bytes,
            user: Some(user),
        });
        choose(all.collect(), limit_bytes).into_iter().map(JobId::number).collect()
    }

    #[test]
    fn past_their_limit_the_oldest_stacks_of_the_largest_users_expire_down_to_seven_eighths() {
        let mut jobs = vec![(1, 10), (1, 10)];
        jobs.extend([(2, 10); 6]);
        assert_eq!(expired(&jobs, 80), [0; 0]);
        assert_eq!(expired(&jobs, 79), [3]);
        assert_eq!(expired(&jobs, 78), [3, 4]);
        assert_eq!(expired(&jobs, 35), [1, 3, 4, 5, 6]);
        assert_eq!(expired(&jobs, 0), [1, 3, 4, 5, 6, 7], "each user keeps their newest");
    }

    #[test]
    fn jobs_whose_records_have_not_arrived_keep_their_stacks() {
        let unknown =
            |number| KeptStacks { ended_ms: OPEN, job: JobId::new(number), bytes: 10, user: None };
        assert!(choose(vec![unknown(1), unknown(2)], 0).is_empty());
    }
}
