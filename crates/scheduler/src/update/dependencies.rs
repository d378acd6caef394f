//! Replaces a job's dependencies. A submission can name only earlier jobs, but an update can name
//! later ones, so it could close a cycle.

use std::collections::BTreeSet;

use anthill_protocol::JobId;
use anthill_protocol::job::resources::Dependency;
use anthill_protocol::rpc::request::ApiError;

use crate::state::Scheduler;
use crate::state::event::ensure;
use crate::state::transition::Transition;

impl Scheduler {
    /// Refuses dependencies through which the job would wait for itself. An array counts as one
    /// job, because its tasks share their dependencies.
    pub(super) fn check_no_cycle(&self, id: JobId, after: &[Dependency]) -> Result<(), ApiError> {
        let mut visited = BTreeSet::new();
        for first in after {
            let mut to_visit = vec![first.job.submission()];
            while let Some(next) = to_visit.pop() {
                ensure(next != id.submission(), || {
                    format!("job {id} cannot wait for {first}, since it would then wait for itself")
                })?;
                if let Some(job) = self.jobs.get(&next).filter(|_| visited.insert(next)) {
                    to_visit.extend(job.awaits.iter().map(|one| one.job.submission()));
                }
            }
        }
        Ok(())
    }
}

impl Transition<'_> {
    pub(super) fn replace_dependencies(
        &mut self,
        id: JobId,
        after: Vec<Dependency>,
        failed: &BTreeSet<JobId>,
    ) {
        for former in &self.state.jobs[&id].awaits {
            self.state.dependents.remove(&(former.job, id));
        }
        self.await_dependencies(id, after, failed);
        if self.state.jobs[&id].awaits.is_empty() {
            return;
        }
        for member in self.state.job_or_tasks(id) {
            if let Some(job) = self.state.jobs.get_mut(&member) {
                job.queued_at_ms = None;
            }
        }
    }
}
