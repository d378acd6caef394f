//! Writes job records and admins' actions to history, and lets finished jobs leave the replicated
//! state once their records are safe there.

use std::convert::Infallible;
use std::time::Duration;

use anthill_collector::HistoryError;
use anthill_protocol::job::JobRecord;
use anthill_scheduler::Event;
use tokio::time::{sleep, timeout};

use crate::Bridge;

/// Readers look in the replicated state first, so there is no hurry, and batches save fsyncs.
const BATCH_EVERY: Duration = Duration::from_millis(250);
const RETRY_EVERY: Duration = Duration::from_secs(2);
/// History makes several copies of what it is given, so a large array must not go to it at once.
const PUBLISH_BATCH: usize = 1000;
const ARCHIVE_BATCH: usize = 2000;

impl Bridge {
    /// Every collector does this for itself. One that skips ahead by a snapshot has the rest
    /// repaired.
    pub(crate) async fn publish_records(&self) -> Infallible {
        let mut changes = self.decisions.changes();
        loop {
            if let Err(error) = self.publish().await {
                tracing::warn!(%error, "cannot publish job records");
                changes.mark_changed();
                sleep(RETRY_EVERY).await;
            }
            sleep(BATCH_EVERY).await;
            let _ = changes.changed().await;
        }
    }

    pub(crate) async fn publish(&self) -> Result<(), HistoryError> {
        let mut actions = self.decisions.unpublished_actions();
        let mut last = None;
        loop {
            let batch = self.decisions.unpublished_batch(last, PUBLISH_BATCH);
            let records = batch.iter().map(|job| job.record.clone()).collect();
            self.history.record(records, actions.clone()).await?;
            self.decisions.mark_published(&batch, &std::mem::take(&mut actions));
            if batch.len() < PUBLISH_BATCH {
                return Ok(());
            }
            last = batch.last().map(|job| job.record.id);
        }
    }

    pub(crate) async fn archive_jobs(&self) -> Infallible {
        let mut changes = self.decisions.changes();
        loop {
            let _ = timeout(RETRY_EVERY, changes.changed()).await;
            sleep(BATCH_EVERY).await;
            if self.decisions.leading_since().is_none() {
                continue;
            }
            let finished: Vec<JobRecord> = {
                let scheduler = self.decisions.scheduler();
                let records = scheduler.jobs().values().map(|job| &job.record);
                records.filter(|job| job.state.is_finished()).take(ARCHIVE_BATCH).cloned().collect()
            };
            let jobs = finished.iter().map(|job| job.id).collect();
            if !finished.is_empty() && self.history.make_safe(finished).await {
                // If not, the next leader does it.
                let _ = self.decisions.commit(Event::Archived(jobs)).await;
            }
        }
    }
}
