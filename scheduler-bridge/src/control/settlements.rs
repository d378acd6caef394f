//! Tells the queue how long lost attempts really ran, so that it corrects what they were charged.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::{Replicas, UsageReporter};
use anthill_consensus::raft::Consensus;
use anthill_protocol::rpc::request::ApiError;
use anthill_scheduler::{Event, Settlement};
use tokio::time::{Instant, sleep};

const CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The pause after a pass is at least this many times as long as the pass.
const REST_FACTOR: u32 = 10;
const SETTLEMENTS_PER_EVENT: usize = 1000;

pub(crate) struct Settler {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) usage: Arc<UsageReporter>,
}

impl Settler {
    pub(crate) async fn settle_lost_attempts(&self) -> Infallible {
        loop {
            let since = Instant::now();
            if self.consensus.leading_since().is_some()
                && self.replicas.are_all_upgraded()
                && let Err(error) = self.settle().await
            {
                tracing::debug!(%error, "cannot correct the charges of lost attempts yet");
            }
            sleep(CHECK_INTERVAL.max(since.elapsed() * REST_FACTOR)).await;
        }
    }

    async fn settle(&self) -> Result<(), ApiError> {
        let unsettled = self.consensus.scheduler().unsettled_attempts();
        let Some(unsettled) = unsettled else {
            return self.consensus.commit(Event::Settle(Vec::new())).await.map(drop);
        };
        for attempts in unsettled.chunks(SETTLEMENTS_PER_EVENT) {
            let mut settlements = Vec::new();
            for &(job, index) in attempts {
                if let Some((ran_ms, is_final)) = self.usage.lost_attempt_length(job, index).await?
                {
                    settlements.push(Settlement { attempt: (job, index), ran_ms, is_final });
                }
            }
            settlements.retain(|one| self.consensus.scheduler().is_changed_by(one));
            if !settlements.is_empty() {
                self.consensus.commit(Event::Settle(settlements)).await?;
            }
        }
        Ok(())
    }
}
