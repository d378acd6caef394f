//! Queries agents about running jobs, through whichever collector each agent is connected to.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::NodeAnswers;
use anthill_protocol::api::steps;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::attempt_profile::{
    AgentQuery, AgentReply, AttemptProfile, MAX_ATTEMPT_PROFILE_BYTES,
};
use anthill_protocol::job::stacks::MAX_STACK_PROFILE_BYTES;
use anthill_protocol::job::steps::StepSignal;
use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::{Address, AttemptId, JobId, Name};
use anthill_transport::link;
use anthill_transport::mesh::{Mesh, Service};
use bytes::Bytes;
use futures_util::future::join_all;
use parking_lot::Mutex;
use quinn::Connection;
use tokio::time::timeout;

use crate::agents::liveness::Liveness;
use crate::agents::recent_totals::{RecentTotals, Totals, nodes_to_remember};

/// How long a query waits for a node. A slower node is left out, so that one hung node does not
/// block a page.
const QUERY_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a query for stacks, or an order about steps, waits for a node. The wait is longer than
/// `QUERY_TIMEOUT`, because the agent in turn waits for the job's supervisor.
const SUPERVISOR_TIMEOUT: Duration = Duration::from_secs(3);
const NODES_PER_BATCH: usize = 250;

fn timeout_for(query: &AgentQuery) -> Duration {
    match query {
        AgentQuery::StackProfile(_)
        | AgentQuery::SignalStep(..)
        | AgentQuery::OpenStepDaemon(..) => SUPERVISOR_TIMEOUT,
        AgentQuery::AttemptProfile { .. } | AgentQuery::Totals => QUERY_TIMEOUT,
    }
}

/// Those of the job's first `nodes` nodes on which it is still running.
fn running_nodes(job: &JobRecord, nodes: usize) -> Vec<Name> {
    let shares = job.shares.iter().take(nodes);
    let running = shares.filter(|share| share.outcome.is_none() && !job.state.is_finished());
    running.map(|share| share.node.clone()).collect()
}

/// The attempt profiles that a running job's nodes report when they are asked.
pub(crate) struct LiveProfiles {
    pub(crate) attempt_profiles: Vec<(Name, AttemptProfile)>,
    /// Whether the job may have steps that its first node has not reported.
    pub(crate) are_steps_missing: bool,
}

/// Asks agents about the jobs that they are running.
pub(crate) struct AgentQueries {
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) liveness: Arc<Liveness>,
    /// The agents that are connected to this collector.
    pub(crate) agents: Mutex<BTreeMap<Name, Connection>>,
    pub(crate) recent_totals: RecentTotals,
}

impl AgentQueries {
    pub(crate) fn on_connected(&self, node: &Name, connection: &Connection) {
        self.agents.lock().insert(node.clone(), connection.clone());
    }

    /// Forgets an agent's connection, unless a newer one has replaced it.
    pub(crate) fn on_disconnected(&self, node: &Name, connection: &Connection) {
        let mut agents = self.agents.lock();
        if agents.get(node).is_some_and(|known| known.stable_id() == connection.stable_id()) {
            agents.remove(node);
        }
    }

    pub(crate) async fn query_connected_agents(
        &self,
        nodes: Vec<Name>,
        query: AgentQuery,
    ) -> Vec<(Name, AgentReply)> {
        let query = &query;
        let answers = nodes.into_iter().map(|node| async move {
            let connection = self.agents.lock().get(&node)?.clone();
            let answer = timeout(
                timeout_for(query),
                link::exchange(&connection, query, MAX_ATTEMPT_PROFILE_BYTES),
            )
            .await;
            let mut reply: AgentReply = answer.ok()?.ok()?;
            if let AgentReply::StepDaemon(Some(address)) = &mut reply {
                address.host = connection.remote_address().ip().to_canonical().to_string();
            }
            Some((node, reply))
        });
        join_all(answers).await.into_iter().flatten().collect()
    }

    async fn query_agents(
        &self,
        nodes: impl IntoIterator<Item = Name>,
        query: AgentQuery,
    ) -> Vec<(Name, AgentReply)> {
        let mut by_collector = BTreeMap::<Name, Vec<Name>>::new();
        for (heartbeat, node) in
            nodes.into_iter().filter_map(|node| Some((self.liveness.fresh_heartbeat(&node)?, node)))
        {
            by_collector.entry(heartbeat.via).or_default().push(node);
        }
        let query = &query;
        let answers = by_collector.into_iter().map(|(collector, nodes)| async move {
            if collector == *self.mesh.own_name() {
                return Some(self.query_connected_agents(nodes, query.clone()).await);
            }
            let call =
                self.mesh.call(&collector, Service::Agents, codec::encode(&(nodes, query)).into());
            codec::decode(&timeout(timeout_for(query) + QUERY_TIMEOUT, call).await.ok()?.ok()?).ok()
        });
        join_all(answers).await.into_iter().flatten().flatten().collect()
    }

    /// Fetches attempt profiles from those of the job's first `nodes` nodes on which it is still
    /// running.
    pub(crate) async fn live_attempt_profiles(
        &self,
        job: &JobRecord,
        nodes: usize,
        with_output: bool,
    ) -> LiveProfiles {
        let answers = self
            .query_agents(
                running_nodes(job, nodes),
                AgentQuery::AttemptProfile { attempt: job.attempt_id(), with_output },
            )
            .await;
        let first_node = job.shares.first().map(|share| &share.node);
        let has_listed_steps = answers.iter().any(|(node, reply)| match reply {
            AgentReply::AttemptProfile(profile) if Some(node) == first_node => {
                profile.as_ref().is_none_or(|profile| !profile.lacks_steps)
            }
            _ => false,
        });
        let attempt_profiles = answers.into_iter().filter_map(|(node, reply)| match reply {
            AgentReply::AttemptProfile(attempt_profile) => Some((node, *attempt_profile?)),
            _ => None,
        });
        LiveProfiles {
            attempt_profiles: attempt_profiles.collect(),
            are_steps_missing: steps::are_steps_missing(job, has_listed_steps),
        }
    }

    /// Has each node on which the job is still running save its stack profile now, and fetches them.
    pub(crate) async fn live_stack_profiles(&self, job: &JobRecord) -> NodeAnswers {
        let query = AgentQuery::StackProfile(job.attempt_id());
        let replies = self.query_agents(running_nodes(job, usize::MAX), query).await;
        let answers = replies.into_iter().filter_map(|(node, reply)| match reply {
            AgentReply::StackProfile(profile) => {
                Some((node, profile.filter(|it| it.len() <= MAX_STACK_PROFILE_BYTES)))
            }
            _ => None,
        });
        answers.collect()
    }

    /// Signals a step on each node on which the job is still running. Returns whether the step was
    /// running on any of them, and the nodes that did not say.
    pub(crate) async fn signal_step(
        &self,
        job: &JobRecord,
        signal: StepSignal,
    ) -> (bool, BTreeSet<Name>) {
        let mut silent = BTreeSet::from_iter(running_nodes(job, usize::MAX));
        let query = AgentQuery::SignalStep(job.attempt_id(), signal);
        let mut was_running = false;
        for (node, reply) in self.query_agents(silent.clone(), query).await {
            if let AgentReply::SignalStep(Some(was_running_there)) = reply {
                was_running |= was_running_there;
                silent.remove(&node);
            }
        }
        (was_running, silent)
    }

    /// Has a node start a step daemon for an attempt that has none, and returns its address.
    pub(crate) async fn open_step_daemon(
        &self,
        node: Name,
        attempt: AttemptId,
        credential: Bytes,
    ) -> Option<Address> {
        let query = AgentQuery::OpenStepDaemon(attempt, credential);
        match self.query_agents([node], query).await.pop()? {
            (_, AgentReply::StepDaemon(address)) => address,
            _ => None,
        }
    }

    async fn query_totals(&self, nodes: impl IntoIterator<Item = Name>) -> Totals {
        let mut reported = Totals::new();
        for (node, reply) in self.query_agents(nodes, AgentQuery::Totals).await {
            if let AgentReply::Totals(totals) = reply {
                reported.extend(
                    totals.into_iter().map(|(attempt, usage)| ((attempt, node.clone()), usage)),
                );
            }
        }
        reported
    }

    /// Refreshes the cache of running jobs' usage so far (see `recent_totals`). The nodes are asked
    /// in batches, so that their samples are not delayed.
    pub(crate) async fn renew_recent_totals(&self, jobs: &[(AttemptId, Vec<Name>)]) {
        let mut reported = Totals::new();
        for batch in nodes_to_remember(jobs).chunks(NODES_PER_BATCH) {
            reported.extend(self.query_totals(batch.to_vec()).await);
        }
        self.recent_totals.replace(reported);
    }

    /// Fetches the usage so far of these running jobs, from each of their nodes that answers.
    pub(crate) async fn live_totals(
        &self,
        jobs: Vec<(AttemptId, Vec<Name>)>,
    ) -> HashMap<JobId, Vec<(Name, Usage)>> {
        let (mut reported, unknown) = self.recent_totals.look_up(&jobs);
        reported.extend(self.query_totals(unknown).await);
        // A node's report on an attempt counts only if the node holds that attempt.
        let jobs = jobs.into_iter().map(|(attempt, nodes)| {
            let totals =
                nodes.into_iter().filter_map(|node| reported.remove_entry(&(attempt, node)));
            (attempt.job, totals.map(|((_, node), usage)| (node, usage)).collect())
        });
        jobs.collect()
    }
}
