//! Writes changed job records to history, and then lets finished jobs leave the replicated state.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anthill_protocol::JobId;
use anthill_protocol::job::JobRecord;
use anthill_protocol::request::Refusal;
use anthill_scheduler::Event;

use crate::Bridge;

/// Readers look in the replicated state first, so there is no hurry, and batches save fsyncs.
const BATCH_EVERY: Duration = Duration::from_millis(250);

impl Bridge {
    pub(crate) async fn publish_records(&self) -> Infallible {
        let mut changes = self.decisions.changes();
        let mut unpublished = BTreeSet::new();
        loop {
            unpublished.append(&mut self.decisions.take_unpublished());
            if unpublished.is_empty() {
                let _ = changes.changed().await;
                continue;
            }
            match self.publish(&unpublished).await {
                Ok(()) => unpublished.clear(),
                Err(error) => tracing::warn!(%error, "cannot publish job records"),
            }
            tokio::time::sleep(BATCH_EVERY).await;
        }
    }

    async fn publish(&self, jobs: &BTreeSet<JobId>) -> Result<(), Refusal> {
        let records: Vec<JobRecord> = {
            let scheduler = self.decisions.scheduler();
            jobs.iter().filter_map(|id| Some(scheduler.jobs().get(id)?.record.clone())).collect()
        };
        let finished = records.iter().filter(|record| record.state.is_finished());
        let finished: Vec<JobId> = finished.map(|record| record.id).collect();
        self.with_history(move |history| Ok(history.record_jobs(records)?)).await?;
        if !finished.is_empty() {
            self.decisions.commit(Event::Archived(finished)).await?;
        }
        Ok(())
    }
}
