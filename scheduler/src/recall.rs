//! Suspends a job on all its nodes while the owner of one of them needs it. That node has frozen
//! its own part already, and ends it if this lasts too long.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::job::JobState;
use anthill_protocol::{AttemptId, Name};

use crate::change::Change;
use crate::{Job, LiveNode, Scheduler};

impl Scheduler {
    /// The workstation that keeps the job from running. One that is silent may be asleep, which
    /// matters if others of its nodes are awake.
    pub(crate) fn recaller<'a>(
        &self,
        job: &'a Job,
        live: &BTreeMap<Name, LiveNode>,
    ) -> Option<&'a Name> {
        let mut nodes = job.record.shares.iter().map(|share| &share.node);
        let waits = job.record.state == JobState::Suspended
            || nodes.clone().any(|name| live.contains_key(name));
        nodes.find(|name| {
            self.nodes.get(name).is_some_and(|node| node.inventory.has_owner)
                && live.get(name).map_or(waits, |live| live.is_recalled)
        })
    }

    pub(crate) fn recalls(&self, live: &BTreeMap<Name, LiveNode>) -> Vec<(AttemptId, Name)> {
        let taken = self.nodes.iter().filter(|(name, node)| {
            node.inventory.has_owner && live.get(name).is_none_or(|live| live.is_recalled)
        });
        let ids: BTreeSet<_> = taken.flat_map(|(_, node)| node.holdings.keys()).collect();
        let jobs = ids.into_iter().map(|id| &self.jobs[id]).filter(|job| {
            job.record.state == JobState::Running && !job.is_stopping() && !job.record.is_watched()
        });
        jobs.filter_map(|job| Some((job.record.attempt_id(), self.recaller(job, live)?.clone())))
            .collect()
    }
}

impl Change<'_> {
    pub(crate) fn recall(&mut self, attempt: AttemptId, node: &Name) {
        if self.steady(attempt, JobState::Running).is_some() {
            self.suspend(attempt.job, format!("suspended while {node} is not being shared"));
            self.steer(attempt.job, |steering| steering.is_recalled = true);
        }
    }
}
