//! Asks agents about jobs that are still running, through whichever collector each is connected to.

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use anthill_collector::Service;
use anthill_protocol::dossier::{Dossier, Inquiry, MAX_DOSSIER_BYTES, Testimony};
use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::{AttemptId, JobId, Name, codec, link};
use futures_util::future::join_all;
use tokio::time::timeout;

use crate::Bridge;

/// A node that takes longer is left out, so that one hung node holds up no page.
const DEADLINE: Duration = Duration::from_secs(1);

impl Bridge {
    pub(crate) async fn inquire_here(
        &self,
        nodes: Vec<Name>,
        inquiry: Inquiry,
    ) -> Vec<(Name, Testimony)> {
        let answers = nodes.into_iter().map(|node| async move {
            let connection = self.agents.lock().get(&node)?.clone();
            let answer =
                timeout(DEADLINE, link::exchange(&connection, &inquiry, MAX_DOSSIER_BYTES)).await;
            Some((node, answer.ok()?.ok()?))
        });
        join_all(answers).await.into_iter().flatten().collect()
    }

    async fn inquire(
        &self,
        nodes: impl IntoIterator<Item = Name>,
        inquiry: Inquiry,
    ) -> Vec<(Name, Testimony)> {
        let mut by_collector = BTreeMap::<Name, Vec<Name>>::new();
        for (seen, node) in
            nodes.into_iter().filter_map(|node| Some((self.fresh_sighting(&node)?, node)))
        {
            by_collector.entry(seen.via).or_default().push(node);
        }
        let answers = by_collector.into_iter().map(|(collector, nodes)| async move {
            if collector == *self.us() {
                return Some(self.inquire_here(nodes, inquiry).await);
            }
            let call = self.mesh().call(
                &collector,
                Service::Agents,
                codec::encode(&(nodes, inquiry)).into(),
            );
            codec::decode(&timeout(2 * DEADLINE, call).await.ok()?.ok()?).ok()
        });
        join_all(answers).await.into_iter().flatten().flatten().collect()
    }

    /// From those of the job's first so many nodes on which it is still running.
    pub(crate) async fn live_dossiers(
        &self,
        job: &JobRecord,
        nodes: usize,
        with_output: bool,
    ) -> Vec<(Name, Dossier)> {
        let holders = job
            .shares
            .iter()
            .take(nodes)
            .filter(|share| share.outcome.is_none() && !job.state.is_finished());
        let holders: Vec<Name> = holders.map(|share| share.node.clone()).collect();
        let answers = self
            .inquire(holders, Inquiry::Dossier { attempt: job.attempt_id(), with_output })
            .await;
        let dossiers = answers.into_iter().filter_map(|(node, testimony)| match testimony {
            Testimony::Dossier(dossier) => Some((node, *dossier?)),
            Testimony::Totals(_) => None,
        });
        dossiers.collect()
    }

    /// What these running jobs have used so far, on each of their nodes that says.
    pub(crate) async fn live_totals(
        &self,
        jobs: Vec<(AttemptId, Vec<Name>)>,
    ) -> HashMap<JobId, Vec<(Name, Usage)>> {
        let nodes: std::collections::BTreeSet<Name> =
            jobs.iter().flat_map(|(_, nodes)| nodes).cloned().collect();
        let mut told = HashMap::new();
        for (node, testimony) in self.inquire(nodes, Inquiry::Totals).await {
            if let Testimony::Totals(totals) = testimony {
                told.extend(
                    totals.into_iter().map(|(attempt, usage)| ((attempt, node.clone()), usage)),
                );
            }
        }
        // A node's word on an attempt counts only if it holds it.
        let jobs = jobs.into_iter().map(|(attempt, nodes)| {
            let totals = nodes.into_iter().filter_map(|node| told.remove_entry(&(attempt, node)));
            (attempt.job, totals.map(|((_, node), usage)| (node, usage)).collect())
        });
        jobs.collect()
    }
}
