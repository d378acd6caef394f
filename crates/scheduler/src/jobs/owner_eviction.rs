//! Suspends a job on all its nodes while the owner of one of its workstations needs that machine.
//!
//! The workstation has already frozen its own part of the job. It evicts that part if the
//! suspension lasts too long.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::job::JobState;
use anthill_protocol::{AttemptId, Name};

use crate::state::node::LiveNode;
use crate::state::transition::Transition;
use crate::state::{Job, Scheduler};

impl Scheduler {
    /// Returns one of the job's workstations that keeps the job from running. A workstation that
    /// has stopped reporting may be asleep, so it counts too, but only if the job is already
    /// suspended or one of the job's other nodes is still reporting.
    pub(crate) fn blocking_workstation<'a>(
        &self,
        job: &'a Job,
        live: &BTreeMap<Name, LiveNode>,
    ) -> Option<&'a Name> {
        let mut nodes = job.record.shares.iter().map(|share| &share.node);
        let waits = job.record.state == JobState::Suspended
            || nodes.clone().any(|name| live.contains_key(name));
        nodes.find(|name| {
            self.nodes.get(name).is_some_and(|node| node.inventory.has_owner)
                && live.get(name).map_or(waits, |live| live.is_reclaimed_by_owner)
        })
    }

    pub(crate) fn owner_suspensions(
        &self,
        live: &BTreeMap<Name, LiveNode>,
    ) -> Vec<(AttemptId, Name)> {
        let taken = self.nodes.iter().filter(|(name, node)| {
            node.inventory.has_owner && live.get(name).is_none_or(|live| live.is_reclaimed_by_owner)
        });
        let ids: BTreeSet<_> = taken.flat_map(|(_, node)| node.holdings.keys()).collect();
        let jobs = ids.into_iter().map(|id| &self.jobs[id]).filter(|job| {
            job.record.state == JobState::Running && !job.is_stopping() && !job.record.is_external()
        });
        jobs.filter_map(|job| {
            Some((job.record.attempt_id(), self.blocking_workstation(job, live)?.clone()))
        })
        .collect()
    }
}

impl Transition<'_> {
    pub(crate) fn suspend_for_owner(&mut self, attempt: AttemptId, node: &Name) {
        if self.job_in_state(attempt, JobState::Running).is_some() {
            self.suspend(attempt.job, format!("suspended while {node} is not being shared"));
            self.update_desired_state(attempt.job, |desired_state| {
                desired_state.is_suspended_for_owner = true
            });
        }
    }
}
