//! Finds a job's preferred nodes. These are the nodes that the job names, and those on which the
//! job named by `--near` has written data.

use std::collections::{BTreeMap, BTreeSet};

use anthill_protocol::job::JobRecord;
use anthill_protocol::{JobId, Name};

use super::{Job, Scheduler};

/// The bytes that a job, or all of an array's tasks, wrote on each node.
pub type DataFootprint = BTreeMap<Name, u64>;

fn add_writes(footprint: &mut DataFootprint, job: &JobRecord) {
    for share in &job.shares {
        let bytes = footprint.entry(share.node.clone()).or_default();
        *bytes = bytes.saturating_add(share.usage().written_bytes.unwrap_or(0));
    }
}

impl Scheduler {
    /// Starts tracking where the job `near` writes, on behalf of the job `id`.
    ///
    /// `known` is what history knew of `near`'s writes when `id` was submitted. The rest is added
    /// when `near` ends, because `near` may have been archived by the time that `id` starts.
    pub(crate) fn track_footprint(&mut self, id: JobId, near: JobId, mut known: DataFootprint) {
        let members = self.job_or_tasks(near).into_iter().map(|id| &self.jobs[&id].record);
        if known.is_empty() {
            for job in members.filter(|job| job.state.is_finished()) {
                add_writes(&mut known, job);
            }
        }
        self.followers.insert((near, id));
        if let Some(job) = self.jobs.get_mut(&id) {
            job.footprint = known;
        }
    }

    /// Adds a finished job's writes to the footprints of the jobs that want to run near it.
    pub(crate) fn propagate_footprint(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id).map(|job| &job.record) else { return };
        if let Some(near) = job.resources.near {
            self.followers.remove(&(near, id));
        }
        let of = |near| self.followers.range((near, JobId::new(0))..=(near, JobId::LAST));
        let array = id.index().into_iter().flat_map(|_| of(id.submission()));
        let followers: Vec<JobId> = of(id).chain(array).map(|(_, follower)| *follower).collect();
        if followers.is_empty() {
            return;
        }
        let job = job.clone();
        for follower in followers {
            if let Some(follower) = self.jobs.get_mut(&follower) {
                add_writes(&mut follower.footprint, &job);
            }
        }
    }

    /// Returns the job's preferred nodes. Of the nodes where the `near` job wrote, these are the
    /// ones with at least half as many bytes as the node with the most.
    pub(crate) fn preferred_nodes<'a>(&'a self, Job { record, .. }: &'a Job) -> BTreeSet<&'a Name> {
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
