//! Lists waiting jobs with the terms of their priorities, without ordering the whole queue.

use std::collections::BTreeSet;
use std::ops::Bound::{self, Excluded, Included, Unbounded};

use anthill_protocol::JobId;
use anthill_protocol::api::priority::{JobPriority, PriorityQuery};
use anthill_protocol::api::search::MAX_JOBS_PER_PAGE;
use anthill_protocol::job::JobRecord;
use jiff::Timestamp;

use super::owners::ActiveOwners;
use super::priority::tier_of;
use crate::state::{Job, Scheduler};

/// Returns the highest id that a task of this job's array could have.
fn end_of_array(id: JobId) -> JobId {
    id.task(JobId::MAX_INDEX)
}

impl Scheduler {
    /// Returns one page of the selected jobs that are eligible to start, ordered by id.
    pub fn priorities(
        &self,
        query: &PriorityQuery,
        is_visible: impl Fn(&JobRecord) -> bool,
        now: Timestamp,
    ) -> Vec<JobPriority> {
        let owners = ActiveOwners::new(self, now.as_millisecond());
        let is_selected = |job: &JobRecord| {
            query.user.as_ref().is_none_or(|user| *user == job.user.name) && is_visible(job)
        };
        let first_in = |ids: (Bound<JobId>, Bound<JobId>)| {
            let jobs = self.jobs.range(ids).map(|(_, job)| job);
            jobs.filter(|job| job.queued_at_ms.is_some() && is_selected(&job.record))
                .find_map(|job| self.priority_of(job, &owners, now))
        };
        let next_after = |id: Option<JobId>| {
            first_in((id.map_or(Unbounded, |id| Excluded(end_of_array(id))), Unbounded))
        };
        if query.jobs.is_empty() {
            let all =
                std::iter::successors(next_after(query.after), |job| next_after(Some(job.id)));
            return all.take(MAX_JOBS_PER_PAGE).collect();
        }
        let named = BTreeSet::from_iter(&query.jobs).into_iter().filter_map(|&id| {
            let last = if id.index().is_some() { id } else { end_of_array(id) };
            first_in((Included(id), Included(last))).filter(|job| Some(job.id) > query.after)
        });
        let mut named = Vec::from_iter(named);
        named.sort_by_key(|job| job.id);
        named.dedup_by_key(|job| job.id);
        named.truncate(MAX_JOBS_PER_PAGE);
        named
    }

    /// Describes a queued job, unless it waits for its begin time. A job that may run in several
    /// partitions has the highest of their tiers.
    fn priority_of(&self, job: &Job, owners: &ActiveOwners, now: Timestamp) -> Option<JobPriority> {
        let JobRecord { id, user, resources: requested, .. } = &job.record;
        if job.record.is_external() || requested.not_before > Some(now) {
            return None;
        }
        let queued = &self.jobs.queue().get(id)?;
        let qos = self.rules.qos.get(&requested.qos);
        let standing = self.standing(queued, qos, owners, now.as_millisecond())?;
        let partitions = requested.partition.split(',');
        let partitions = partitions.filter_map(|name| self.rules.partitions.get(name));
        Some(JobPriority {
            id: *id,
            user: user.name.clone(),
            account: requested.account.clone(),
            partition: requested.partition.clone(),
            qos: (!requested.qos.is_empty()).then(|| requested.qos.clone()),
            tier: partitions.map(|partition| tier_of(queued, partition)).max()?,
            is_overdue: standing.flags.goes_first,
            waited_seconds: standing.waited_seconds,
            priority: standing.terms.sum(),
            terms: standing.terms,
        })
    }
}
