//! Replaces the checkpoints of an attempt that has ended with one merged profile in the journal.
//! That profile is smaller, since the nodes share their frames, and is quicker to open.

use anthill_protocol::AttemptId;
use anthill_protocol::job::JobRecord;

use super::{StackProfiles, has_ended, has_sent_final, premerged, shares_of};
use crate::error::Result;
use crate::records::stack_profiles::archive_rank;

/// How long archiving waits for a collector that is down, counted from the attempt's last
/// checkpoint.
const MAX_WAIT_SECONDS: i64 = 7 * 24 * 3600;

impl StackProfiles {
    /// Archives the ended attempts that this collector is responsible for, and deletes the
    /// checkpoints of every attempt that has an archive.
    pub(crate) async fn archive_ended(&self) -> Result<()> {
        self.replicas.remember_upgrade().await?;
        for attempt in self.store.checkpoints.attempts() {
            let rank = self.store.blocking(move |store| store.stack_archive_rank(attempt)).await?;
            if rank.is_some() || self.archive_if_due(attempt).await? {
                self.store.blocking(move |store| store.checkpoints.remove(attempt)).await?;
            }
        }
        self.store.blocking(premerged::remove_obsolete).await
    }

    /// Returns whether the attempt's checkpoints are no longer needed.
    async fn archive_if_due(&self, attempt: AttemptId) -> Result<bool> {
        let headers = self.store.checkpoints.of_attempt(attempt);
        let Some(last) = headers.iter().map(|header| header.version.received_ms).max() else {
            return Ok(false);
        };
        let is_overdue = self.replicas.trusted_now() - last / 1000 > MAX_WAIT_SECONDS;
        let Some(job) = self.records.job(attempt.job).await? else { return Ok(is_overdue) };
        let shares = shares_of(&job, attempt);
        let first_node = shares.first().map_or(&headers[0].node, |share| &share.node);
        if !has_ended(&job, attempt)
            || !self.replicas.is_responsible_for(first_node)
            || !self.replicas.are_all_upgraded()
        {
            return Ok(false);
        }
        // A collector that is down may hold a later checkpoint. Archiving therefore waits to hear
        // from every collector, unless all the nodes' final profiles are already here.
        let has_heard_all =
            self.replicas.pull_checkpoints_of(attempt).await.is_ok() && self.replicas.reaches_all();
        let lacks_finals = self.lacks_finals(&job, attempt);
        let is_whole = !shares.is_empty() && shares.iter().all(has_sent_final) && !lacks_finals;
        if !(has_heard_all || is_whole || is_overdue) {
            return Ok(false);
        }
        // A peer may have an archive that repair has not brought here yet.
        if !is_whole && self.records.stack_archive(attempt).await?.is_some() {
            return Ok(false);
        }
        self.archive(&job, attempt).await
    }

    async fn archive(&self, job: &JobRecord, attempt: AttemptId) -> Result<bool> {
        let headers = self.store.checkpoints.of_attempt(attempt);
        let Some(stacks) = self.merge(job, attempt, None).await? else { return Ok(false) };
        // A checkpoint turned out to be damaged, and repair may bring it back for the next pass.
        if self.store.checkpoints.of_attempt(attempt) != headers {
            return Ok(false);
        }
        let archive = self.merges.run(move || stacks.to_archive()).await;
        let rank = archive_rank(headers.iter().map(|header| header.version.is_final));
        self.records.store_stack_archive(attempt, rank, archive).await?;
        tracing::debug!(%attempt, nodes = headers.len(), "archived a job's stacks");
        Ok(true)
    }
}
