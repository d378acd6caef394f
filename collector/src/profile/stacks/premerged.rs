//! Merges the checkpoints of very wide running jobs ahead of time, and saves the result. The first
//! reader after a restart would otherwise wait for hundreds of profiles to be merged.

use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::job::JobRecord;

use super::cache::Source;
use super::live::is_very_wide;
use super::{JobStacks, StackProfiles, has_ended};
use crate::error::Result;
use crate::records::stack_profiles::StackArchive;
use crate::storage::store::Store;

const INTERVAL: Duration = Duration::from_secs(300);

impl StackProfiles {
    /// Saves the merged checkpoints of a very wide running job, unless that was done recently.
    pub async fn premerge(&self, job: &JobRecord) -> Result<()> {
        let attempt = job.attempt_id();
        let is_recent = move |store: &Store| {
            let age = store.premerged_stacks.saved_at(attempt).and_then(|at| at.elapsed().ok());
            age.is_some_and(|age| age < INTERVAL)
        };
        if !is_very_wide(job) || self.store.blocking(is_recent).await {
            return Ok(());
        }
        self.store.disk_guard.admit_samples()?;
        let Some(stacks) = self.merge(job, attempt, None).await? else { return Ok(()) };
        let archive = self.merges.run(move || stacks.to_archive()).await;
        let save = move |store: &Store| store.premerged_stacks.save(attempt, &archive);
        Ok(self.store.blocking(save).await?)
    }

    pub(super) async fn premerged(&self, job: &JobRecord) -> Result<Option<Arc<JobStacks>>> {
        let attempt = job.attempt_id();
        let saved = self.store.blocking(move |store| store.premerged_stacks.saved_at(attempt));
        let Some(saved_at) = saved.await else { return Ok(None) };
        let store = self.store.clone();
        let load = async move {
            let archive = move || store.premerged_stacks.load::<StackArchive>(attempt);
            Ok(self.reads.run(move || Some(JobStacks::from_archive(archive()?).into())).await)
        };
        self.cache.fill(&self.cache.slot(attempt, Source::Premerged(saved_at)), load).await
    }
}

/// Deletes the premerged stacks of attempts that have ended.
pub(super) fn remove_obsolete(store: &Store) -> Result<()> {
    for attempt in store.premerged_stacks.attempts() {
        if store.job(attempt.job)?.is_some_and(|job| has_ended(&job, attempt)) {
            store.premerged_stacks.remove(attempt)?;
        }
    }
    Ok(())
}
