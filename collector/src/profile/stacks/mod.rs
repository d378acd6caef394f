//! Gives a job's call stacks, merged over its nodes.
//!
//! - `merge` combines the nodes' profiles, and says which are missing or out of date.
//! - `live` reuses the answers of a running job's nodes.
//! - `premerged` saves a very wide running job's merged checkpoints.
//! - `archive` replaces an ended attempt's checkpoints with one merged profile.
//! - `cache` keeps the merged profiles that were used last.
//! - `report` answers queries, and fills in a job's analysis.
//! - `workers` limits how much of this runs at once.

mod archive;
mod cache;
mod live;
mod merge;
mod premerged;
mod report;
mod workers;

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::{Arc, OnceLock};

use anthill_protocol::AttemptId;
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_stacks::StackProfile;

use crate::error::Result;
use crate::query::QueryEngine;
use crate::records::Records;
use crate::replication::Replicas;
use crate::storage::store::Store;
use cache::{Source, StackCache};
use report::Overview;
use workers::Workers;

pub use live::{NodeAnswers, Patience};
pub use report::StackError;

/// A merge takes a CPU and several times its input in memory, so only this many run at once.
const MAX_CONCURRENT_MERGES: usize = 2;
/// How many archives are decoded, or reports made, at once. These do not wait for merges, which can take
/// much longer.
const MAX_CONCURRENT_READS: usize = 4;

/// An attempt's call stacks on all its nodes.
pub struct JobStacks {
    pub profile: StackProfile,
    /// Which nodes' stacks are missing or out of date, in sentences for the user.
    pub notes: Vec<String>,
    /// About how much memory the profile takes.
    size_bytes: usize,
    overview: OnceLock<Overview>,
}

/// Loads, merges and archives jobs' stack profiles.
pub struct StackProfiles {
    store: Arc<Store>,
    replicas: Arc<Replicas>,
    records: Arc<Records>,
    queries: Arc<QueryEngine>,
    cache: StackCache,
    merges: Workers,
    reads: Workers,
}

/// The nodes' parts of an attempt. A record keeps them only for the job's current attempt.
fn shares_of(job: &JobRecord, attempt: AttemptId) -> &[NodeShare] {
    if attempt == job.attempt_id() { &job.shares } else { &[] }
}

fn has_ended(job: &JobRecord, attempt: AttemptId) -> bool {
    // A requeued job keeps its attempt's number until it starts again, so the number does not show
    // that the attempt has ended. The job's empty list of nodes does.
    let is_over = job.state.is_finished() || job.shares.is_empty();
    attempt.number < job.attempt || attempt.number == job.attempt && is_over
}

fn has_sent_final(share: &NodeShare) -> bool {
    share.outcome.as_ref().is_some_and(|outcome| outcome.has_stack_profile)
}

fn is_lost(share: &NodeShare) -> bool {
    share.outcome.as_ref().is_some_and(|outcome| outcome.is_lost())
}

impl StackProfiles {
    pub(crate) fn new(records: Arc<Records>, queries: Arc<QueryEngine>) -> Self {
        Self {
            store: records.store.clone(),
            replicas: records.replicas.clone(),
            records,
            queries,
            cache: StackCache::default(),
            merges: Workers::new(MAX_CONCURRENT_MERGES),
            reads: Workers::new(MAX_CONCURRENT_READS),
        }
    }

    /// The stacks of the job's last attempt that collectors have stored. No node is asked.
    pub async fn stored(&self, job: &JobRecord) -> Result<Option<Arc<JobStacks>>> {
        self.stored_attempt(job, job.attempt_id()).await
    }

    async fn stored_attempt(
        &self,
        job: &JobRecord,
        attempt: AttemptId,
    ) -> Result<Option<Arc<JobStacks>>> {
        if let Some(archived) = self.archived(attempt).await? {
            return Ok(Some(archived));
        }
        // A job that has just ended may have its final profiles on other collectors only.
        if self.lacks_finals(job, attempt) {
            self.pull_checkpoints(attempt).await;
            if self.lacks_finals(job, attempt)
                && let Some(archived) = self.read_archive(attempt).await?
            {
                return Ok(Some(archived));
            }
        }
        let headers = self.store.checkpoints.of_attempt(attempt);
        let mut merged = None;
        if !headers.is_empty() {
            // The notes depend on the job's record as well as on the checkpoints.
            let inputs = (headers, job.revision.epoch, job.revision.index);
            let hash = BuildHasherDefault::<DefaultHasher>::new().hash_one(inputs);
            let slot = self.cache.slot(attempt, Source::Checkpoints(hash));
            merged = self.cache.fill(&slot, self.merge(job, attempt, None)).await?;
        }
        // The checkpoints may have been archived and deleted while they were being read.
        Ok(self.archived(attempt).await?.or(merged))
    }

    /// Whether a node has sent a final profile that is not among this collector's checkpoints.
    fn lacks_finals(&self, job: &JobRecord, attempt: AttemptId) -> bool {
        shares_of(job, attempt).iter().filter(|share| has_sent_final(share)).any(|share| {
            self.store.checkpoints.version(attempt, &share.node).is_none_or(|it| !it.is_final)
        })
    }

    async fn pull_checkpoints(&self, attempt: AttemptId) {
        if let Err(error) = self.replicas.pull_checkpoints_of(attempt).await {
            tracing::debug!(%attempt, %error, "going on without a peer's checkpoints");
        }
    }

    /// The attempt's archive, if this collector's journal lists one.
    async fn archived(&self, attempt: AttemptId) -> Result<Option<Arc<JobStacks>>> {
        let rank = self.store.blocking(move |store| store.stack_archive_rank(attempt)).await?;
        let Some(rank) = rank else { return Ok(None) };
        let slot = self.cache.slot(attempt, Source::Archive(rank));
        let stacks = self.cache.fill(&slot, self.read_archive(attempt)).await?;
        if stacks.is_none() {
            // The copy is damaged. Repair may bring it back, so the next reader looks again.
            self.cache.remove(&slot);
        }
        Ok(stacks)
    }

    async fn read_archive(&self, attempt: AttemptId) -> Result<Option<Arc<JobStacks>>> {
        let Some(archive) = self.records.stack_archive(attempt).await? else { return Ok(None) };
        Ok(Some(self.reads.run(|| JobStacks::from_archive(archive)).await.into()))
    }
}
