//! Ends, in history, the jobs that a recovery has lost, so that usage and searches count them.
//!
//! The ended record keeps its revision. If a surviving collector later brings the job's true end,
//! that has a higher revision and replaces it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anthill_collector::HistoryError;
use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::job::{JobRecord, JobState, Outcome};
use jiff::Timestamp;

use crate::Bridge;

/// Repair can bring such a record at any time after the recovery.
const CHECK_EVERY: Duration = Duration::from_secs(60);
const REASON: &str = "it was lost track of when the queue was recovered";

/// The record as ended by the recovery that began `epoch`. An epoch is numbered by when it began.
pub(crate) fn ended_by_recovery(mut job: JobRecord, epoch: u64) -> JobRecord {
    let recovered_at = Timestamp::from_second(epoch as i64).unwrap_or(job.submitted_at);
    let ended_at = job.started_at.map_or(recovered_at, |start| start.max(recovered_at));
    if let Some(since) = job.suspended_at() {
        job.suspended_ms += ended_at.duration_since(since).as_millis().max(0) as i64;
    }
    for share in job.shares.iter_mut().filter(|share| share.outcome.is_none()) {
        share.outcome = Some(Outcome::unmeasured(JobState::NodeFail, REASON, ended_at).into());
    }
    job.state = JobState::NodeFail;
    job.reason = Some(REASON.into());
    job.ended_at = Some(ended_at);
    job
}

impl Bridge {
    pub(crate) async fn watch_for_lost_jobs(&self) -> Infallible {
        loop {
            tokio::time::sleep(CHECK_EVERY).await;
            if let Err(error) = self.end_lost_jobs().await {
                tracing::warn!(%error, "cannot record the end of jobs that were lost in a recovery");
            }
        }
    }

    pub(crate) async fn end_lost_jobs(&self) -> Result<(), HistoryError> {
        let epoch = self.consensus.state().settings.revision.epoch;
        if epoch == 0 {
            return Ok(());
        }
        let in_queue: BTreeSet<JobId> = self.consensus.scheduler().jobs().keys().copied().collect();
        let is_lost = |job: &JobRecord| {
            !job.state.is_finished()
                && job.revision.epoch < epoch
                && self.consensus.scheduler().is_lost_job(job.id)
        };
        let mut unfinished = JobFilter::default();
        loop {
            let mut jobs = self.history.records.jobs(unfinished.clone(), in_queue.clone()).await?;
            let is_last_page = jobs.len() < unfinished.page_size();
            unfinished.before = jobs.last().map(|job| job.id);
            // A search leaves out the records of arrays.
            let tasks = jobs.iter().map(|job| job.id).filter(|id| id.index().is_some());
            for array in tasks.map(JobId::submission).collect::<BTreeSet<_>>() {
                jobs.extend(self.history.records.job(array).await?);
            }
            let ended = jobs.into_iter().filter(is_lost).map(|job| ended_by_recovery(job, epoch));
            let ended = ended.collect();
            self.history.records.record(ended, Vec::new()).await?;
            if is_last_page {
                return Ok(());
            }
        }
    }
}
