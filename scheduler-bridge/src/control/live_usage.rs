//! Gathers the part of a usage report's input that only the queue and the nodes know.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::LiveUsage;
use anthill_consensus::raft::Consensus;
use anthill_protocol::{AttemptId, Name};

use super::publish::Publisher;
use crate::agents::agent_queries::AgentQueries;
use crate::jobs::views::running_attempt;

const RENEWAL_INTERVAL: Duration = Duration::from_secs(20);

pub(crate) struct LiveUsageSource {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) publisher: Arc<Publisher>,
    pub(crate) agent_queries: Arc<AgentQueries>,
}

impl LiveUsageSource {
    fn running_attempts(&self) -> Vec<(AttemptId, Vec<Name>)> {
        let scheduler = self.consensus.scheduler();
        scheduler.jobs().values().filter_map(|job| running_attempt(&job.record)).collect()
    }

    /// Keeps the cache of running jobs' usage fresh, for as long as the collector runs.
    pub(crate) async fn renew_totals(&self) -> Infallible {
        loop {
            tokio::time::sleep(RENEWAL_INTERVAL).await;
            self.agent_queries.renew_recent_totals(&self.running_attempts()).await;
        }
    }

    /// Also brings history up to date with the queue.
    pub(crate) async fn read(&self) -> LiveUsage {
        let mut live_usage = LiveUsage::default();
        let running = self.running_attempts();
        // Ignore a failure, such as a full disk; the report is then slightly behind.
        let _ = self.publisher.publish().await;
        let _ = self.publisher.end_lost_jobs().await;
        live_usage.running = self.agent_queries.live_totals(running).await;
        let scheduler = self.consensus.scheduler();
        for (name, node) in scheduler.nodes() {
            live_usage.nodes.insert(name.clone(), node.inventory.offered_cpus.into());
            live_usage.joined_at.extend(node.joined_at.map(|at| (name.clone(), at)));
        }
        for (name, partition) in &scheduler.rules().partitions {
            let nodes = live_usage.nodes.keys().filter(|node| partition.contains(node));
            live_usage.partitions.insert(name.clone(), nodes.cloned().collect());
        }
        live_usage
    }
}
