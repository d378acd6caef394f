//! Summarises wide running jobs ahead of time.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{Profiles, is_wide};
use anthill_consensus::raft::Consensus;
use anthill_protocol::job::JobRecord;

const PREPARE_INTERVAL: Duration = Duration::from_secs(30);

/// Keeps the summaries of wide running jobs up to date.
pub(crate) struct Summariser {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) profiles: Arc<Profiles>,
}

impl Summariser {
    /// Periodically extends the summaries of wide running jobs and merges their stacks, so that their
    /// pages open quickly.
    pub(crate) async fn prepare_profiles(&self) -> Infallible {
        loop {
            tokio::time::sleep(PREPARE_INTERVAL).await;
            let wide: Vec<JobRecord> = {
                let scheduler = self.consensus.scheduler();
                let records = scheduler.jobs().values().map(|job| &job.record);
                records.filter(|job| is_wide(job) && !job.state.is_finished()).cloned().collect()
            };
            for job in wide {
                // Ignore errors here, since whoever opens the job's page sees them.
                let _ = self.profiles.precompute_summary(&job).await;
                let _ = self.profiles.stacks.premerge(&job).await;
            }
        }
    }
}
