//! Gives a running job's stacks. Each query costs the job a little time on every node, and a live
//! page refreshes often, so the nodes' answers are reused for a while.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::Name;
use anthill_protocol::job::JobRecord;
use bytes::Bytes;
use tokio::time::{Instant, timeout};

use super::cache::{Slot, Source};
use super::{JobStacks, StackProfiles};
use crate::error::Result;

const MIN_REUSE: Duration = Duration::from_secs(5);
const REUSE_PER_NODE: Duration = Duration::from_millis(250);
const MAX_REUSE: Duration = Duration::from_secs(60);
/// The greatest age at which the nodes' answers are still shown. Older answers may be more out of
/// date than the checkpoints.
const MAX_ANSWER_AGE: Duration = Duration::from_secs(120);

/// The most nodes whose answers a page waits for. Gathering and merging more would delay the page
/// too long.
const MAX_AWAITED_NODES: usize = 32;

/// The encoded profile of each node that answered, or `None` for one that has no profile yet.
pub type NodeAnswers = BTreeMap<Name, Option<Bytes>>;

/// How long a reader waits for a job's nodes, before it makes do with older stacks.
#[derive(Clone, Copy)]
pub enum Patience {
    /// The wait for a view in which the stacks are only one part.
    Brief,
    /// The wait for a report on the stacks themselves.
    Long,
}

impl Patience {
    fn limit(self) -> Duration {
        match self {
            Self::Brief => Duration::from_millis(500),
            Self::Long => Duration::from_secs(5),
        }
    }
}

pub(super) fn is_very_wide(job: &JobRecord) -> bool {
    job.shares.len() > MAX_AWAITED_NODES
}

fn reuse_period(job: &JobRecord) -> Duration {
    (REUSE_PER_NODE * job.shares.len() as u32).clamp(MIN_REUSE, MAX_REUSE)
}

impl StackProfiles {
    /// Returns the recent stacks of a running job. `ask` queries the job's nodes, and is run only
    /// if their last answers are too old. A query that has begun is completed even if this reader
    /// stops waiting, so that later readers can use the answers.
    pub async fn live(
        self: &Arc<Self>,
        job: &JobRecord,
        ask: impl Future<Output = NodeAnswers> + Send + 'static,
        patience: Patience,
    ) -> Result<Option<Arc<JobStacks>>> {
        let attempt = job.attempt_id();
        let mut answers = self.cache.answers(attempt);
        answers.retain(|(at, _)| at.elapsed() < MAX_ANSWER_AGE);
        let recent = answers.first().filter(|(at, _)| at.elapsed() < reuse_period(job));
        let asked_at = recent.map_or_else(Instant::now, |(at, _)| *at);
        let slot = self.cache.slot(attempt, Source::Nodes(asked_at));
        if let Some(stacks) = slot.get() {
            return self.or_stored(job, stacks.clone()).await;
        }
        let refresh = tokio::spawn(self.clone().refresh(job.clone(), ask, slot));
        let mut earlier = answers.iter().find_map(|(_, slot)| slot.get().cloned()).flatten();
        if is_very_wide(job) && earlier.is_none() {
            earlier = self.premerged(job).await?;
        }
        if is_very_wide(job)
            && let Some(stacks) = self.or_stored(job, earlier.clone()).await?
        {
            return Ok(Some(stacks));
        }
        match timeout(patience.limit(), refresh).await {
            Ok(Ok(fresh)) => self.or_stored(job, fresh?).await,
            _ => self.or_stored(job, earlier).await,
        }
    }

    async fn or_stored(
        &self,
        job: &JobRecord,
        stacks: Option<Arc<JobStacks>>,
    ) -> Result<Option<Arc<JobStacks>>> {
        if stacks.is_some() { Ok(stacks) } else { self.stored(job).await }
    }

    async fn refresh(
        self: Arc<Self>,
        job: JobRecord,
        ask: impl Future<Output = NodeAnswers>,
        slot: Slot,
    ) -> Result<Option<Arc<JobStacks>>> {
        let attempt = job.attempt_id();
        let load = async {
            let answers = ask.await;
            if self.lacks_finals(&job, attempt) {
                self.pull_checkpoints(attempt).await;
            }
            self.merge(&job, attempt, Some(answers)).await
        };
        self.cache.fill(&slot, load).await
    }
}
