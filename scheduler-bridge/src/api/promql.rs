//! Handles PromQL requests and the cluster's timeline, within what the caller may see.

use std::ops::Range;

use anthill_collector::{ClusterFacts, NodeOffer};
use anthill_protocol::api::promql::{PromqlOutcome, PromqlRequest};
use anthill_protocol::api::timeline::ClusterTimeline;
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;

use super::Api;
use crate::auth::caller::Caller;

const NO_COMPLETE_COPY: &str =
    "this collector is still copying the cluster's state, so nodes and jobs may be missing";

impl Api {
    pub(super) fn cluster_facts(&self, caller: &Caller) -> ClusterFacts {
        let viewer = self.views.viewer(caller);
        let scheduler = self.consensus.scheduler();
        let nodes = scheduler.nodes().iter().map(|(name, node)| {
            let offer = NodeOffer {
                cpus: node.inventory.offered_cpus,
                gpus: node.inventory.gpus,
                memory_bytes: node.inventory.offered_memory_bytes,
                joined_ms: node.joined_at.map_or(0, Timestamp::as_millisecond),
            };
            (name.clone(), offer)
        });
        let partitions = scheduler.rules().partitions.keys().cloned().collect();
        ClusterFacts { nodes: nodes.collect(), partitions, viewer }
    }

    pub(crate) async fn promql(&self, caller: &Caller, request: PromqlRequest) -> PromqlOutcome {
        let mut problem = None;
        let figures = async {
            let figures = self.current_figures(caller).await;
            figures.inspect_err(|error| problem = Some(error.to_string())).unwrap_or_default()
        };
        let cluster = self.cluster_facts(caller);
        let mut answer = self.promql_engine.answer(request, cluster, figures).await?;
        answer.warnings.extend(problem);
        if !self.consensus.has_complete_copy() {
            answer.warnings.push(NO_COMPLETE_COPY.into());
        }
        Ok(answer)
    }

    pub(crate) async fn timeline(
        &self,
        caller: &Caller,
        period: Range<Timestamp>,
    ) -> Result<ClusterTimeline, ApiError> {
        let mut cluster = self.cluster_facts(caller);
        // Where the queue is public, anyone could count its jobs and time their waits.
        if self.consensus.scheduler().rules().policy.public_queue {
            cluster.viewer = None;
        }
        self.promql_engine.timeline(period, cluster).await
    }
}
