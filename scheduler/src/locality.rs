//! Which nodes a job prefers: those that it names, and those on which the job that it wants to be
//! near has written.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::job::JobRecord;
use anthill_protocol::{JobId, Name};

use crate::{Job, Scheduler};

/// The bytes that a job, or an array's tasks, wrote on each node that it ran on.
pub type Footprint = BTreeMap<Name, u64>;

fn add(footprint: &mut Footprint, job: &JobRecord) {
    for share in &job.shares {
        let bytes = footprint.entry(share.node.clone()).or_default();
        *bytes = bytes.saturating_add(share.usage().written_bytes.unwrap_or(0));
    }
}

impl Scheduler {
    /// `known` is what history had of the job when this one was submitted. The rest is added as
    /// it ends, since by the time that this one starts, it may have been archived.
    pub(crate) fn follow_footprint(&mut self, id: JobId, near: JobId, mut known: Footprint) {
        let members = self.members(near).into_iter().map(|id| &self.jobs[&id].record);
        if known.is_empty() {
            members.filter(|job| job.state.is_finished()).for_each(|job| add(&mut known, job));
        }
        self.followers.insert((near, id));
        if let Some(job) = self.jobs.get_mut(&id) {
            job.footprint = known;
        }
    }

    pub(crate) fn leave_footprint(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id).map(|job| &job.record) else { return };
        job.resources.near.map(|near| self.followers.remove(&(near, id)));
        let of = |near| self.followers.range((near, JobId::new(0))..=(near, JobId::LAST));
        let array = id.index().into_iter().flat_map(|_| of(id.submission()));
        let followers: Vec<JobId> = of(id).chain(array).map(|(_, follower)| *follower).collect();
        let Some(job) = (!followers.is_empty()).then(|| job.clone()) else { return };
        for follower in followers {
            if let Some(follower) = self.jobs.get_mut(&follower) {
                add(&mut follower.footprint, &job);
            }
        }
    }

    /// Of the other job's nodes, those that have at least half as much as the one with most.
    pub(crate) fn preferred<'a>(&'a self, Job { record, .. }: &'a Job) -> BTreeSet<&'a Name> {
        let mut nodes: BTreeSet<&Name> = record.resources.prefer.iter().collect();
        let Some(near) = record.resources.near else { return nodes };
        let footprint =
            self.jobs.get(&record.id.submission()).into_iter().flat_map(|it| &it.footprint);
        let most = footprint.clone().map(|(_, bytes)| *bytes).max().unwrap_or(0);
        nodes.extend(
            footprint.filter(|(_, bytes)| **bytes >= most.div_ceil(2)).map(|(node, _)| node),
        );
        let running = self.jobs.get(&near).filter(|job| job.run.is_some());
        nodes.extend(running.into_iter().flat_map(|job| &job.record.shares).map(|one| &one.node));
        nodes
    }
}
