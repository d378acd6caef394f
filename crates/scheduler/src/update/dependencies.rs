//! Replaces a job's dependencies. A submission can name only earlier jobs, but an update can name
//! later ones, so it could close a cycle.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::job::resources::Dependency;
use anthill_protocol::rpc::request::ApiError;

use crate::state::Scheduler;
use crate::state::event::{JobUpdate, ensure};
use crate::state::transition::Transition;

impl Scheduler {
    /// Refuses dependencies through which the job would wait for itself. An array counts as one
    /// job, which waits for whatever any of its tasks does.
    pub(super) fn check_no_cycle(&self, id: JobId, after: &[Dependency]) -> Result<(), ApiError> {
        let mut visited = BTreeSet::new();
        for first in after {
            let mut to_visit = vec![first.job.submission()];
            while let Some(next) = to_visit.pop() {
                ensure(next != id.submission(), || {
                    format!("job {id} cannot wait for {first}, since it would then wait for itself")
                })?;
                if visited.insert(next) {
                    let holders =
                        self.jobs.range(next..).take_while(|(id, _)| id.submission() == next);
                    let awaited = holders.flat_map(|(_, job)| &job.awaits);
                    to_visit.extend(awaited.map(|one| one.job.submission()));
                }
            }
        }
        Ok(())
    }
}

impl Transition<'_> {
    pub(super) fn replace_dependencies(&mut self, update: &JobUpdate, after: Vec<Dependency>) {
        let members = self.state.job_or_tasks(update.job);
        for &holder in members.iter().chain([&update.job]) {
            self.forget_dependencies(holder);
        }
        self.await_jobs_and_tasks(update.job, after, &update.failed, &update.unmatched);
        for member in members {
            if self.state.dependencies_of(member).next().is_some()
                && let Some(job) = self.state.jobs.get_mut(&member)
            {
                job.queued_at_ms = None;
            }
        }
    }
}
