//! Marks the jobs that a recovery has lost as ended in history, so that usage reports and searches
//! count them.
//!
//! The ended record keeps its revision. If a surviving collector later supplies the job's real end,
//! that record has a higher revision and replaces it.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anthill_collector::HistoryError;
use anthill_protocol::JobId;
use anthill_protocol::api::search::JobFilter;
use anthill_protocol::job::JobRecord;

use super::publish::Publisher;
use crate::jobs::records::ended_by_recovery;

/// The interval between checks for lost jobs. One check is not enough, because repair can bring a
/// lost job's record at any time after the recovery.
const CHECK_INTERVAL: Duration = Duration::from_secs(60);

impl Publisher {
    pub(crate) async fn watch_for_lost_jobs(&self) -> Infallible {
        loop {
            tokio::time::sleep(CHECK_INTERVAL).await;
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
            let mut jobs = self.history.jobs(unfinished.clone(), in_queue.clone()).await?;
            let is_last_page = jobs.len() < unfinished.page_size();
            unfinished.before = jobs.last().map(|job| job.id);
            // A search omits the arrays' own records, so fetch those separately.
            let tasks = jobs.iter().map(|job| job.id).filter(|id| id.index().is_some());
            for array in tasks.map(JobId::submission).collect::<BTreeSet<_>>() {
                jobs.extend(self.history.job(array).await?);
            }
            let ended = jobs.into_iter().filter(is_lost).map(|job| ended_by_recovery(job, epoch));
            let ended = ended.collect();
            self.history.record(ended, Vec::new()).await?;
            if is_last_page {
                return Ok(());
            }
        }
    }
}
