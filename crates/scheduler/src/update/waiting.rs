//! Changes waiting jobs. The new request is admitted as a submission would be, so that an update
//! gives nobody what they could not have submitted.

use std::sync::Arc;

use anthill_protocol::job::JobSpec;
use anthill_protocol::job::change::TimeChange;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::MAX_DURATION_SECONDS;
use anthill_protocol::{JobId, RandomId};

use super::changed_request;
use crate::state::event::{JobUpdate, Submission, ensure};
use crate::state::transition::Transition;
use crate::state::{Job, Scheduler};

impl Scheduler {
    /// Returns a waiting job's new request, admitted as if `count` such jobs were being submitted.
    fn admit_changed(
        &self,
        job: &Job,
        update: &JobUpdate,
        spec: &JobSpec,
        count: usize,
    ) -> Result<Resources, ApiError> {
        let old = &*job.record.resources;
        let mut change = update.change.clone();
        // A job that asked for a number of tasks on each node keeps that number.
        if let (Some(range), None, Some(nodes)) = (&mut change.nodes, change.tasks, old.nodes)
            && spec.program.has_variable("SLURM_NTASKS_PER_NODE")
        {
            range.tasks_per_node = Some(old.counted_tasks().div_ceil(nodes));
        }
        let mut new = changed_request(job, &change)?;
        new.not_on.extend(update.closed_nodes.iter().cloned());
        ensure(change.partition.is_none() || new.reservation.is_none(), || {
            "a job in a reservation has no choice of partition; take it out of the reservation too"
                .into()
        })?;
        // A job may be renamed or reordered even if the limits have been lowered below it.
        if (Resources { priority: old.priority, ..new.clone() }) == *old {
            return Ok(new);
        }
        // Admission would replace a missing limit with the partition's default. The longest
        // possible limit is checked instead, which any maximum refuses.
        let is_unlimited = change.time == Some(TimeChange::Unlimited) && new.reservation.is_none();
        if is_unlimited {
            new.time_seconds = Some(MAX_DURATION_SECONDS);
        }
        let spec = JobSpec { resources: new, ..spec.clone() };
        let submission = Submission::new(RandomId(0), job.record.user.clone(), spec);
        let mut admitted = self.admit_jobs(&submission, count)?;
        admitted.time_seconds.take_if(|_| is_unlimited);
        Ok(admitted)
    }

    /// Returns the new request of each job. Tasks that shared a request also share its replacement.
    fn admit_each_changed(
        &self,
        update: &JobUpdate,
        spec: &JobSpec,
        ids: &[JobId],
    ) -> Result<Vec<Arc<Resources>>, ApiError> {
        let request_of = |id: &JobId| &self.jobs[id].record.resources;
        let mut admitted = Vec::with_capacity(ids.len());
        for alike in ids.chunk_by(|a, b| request_of(a) == request_of(b)) {
            let new = self.admit_changed(&self.jobs[&alike[0]], update, spec, ids.len())?;
            admitted.extend(std::iter::repeat_n(Arc::new(new), alike.len()));
        }
        Ok(admitted)
    }
}

impl Transition<'_> {
    /// Returns the new request of each waiting job. The jobs are left out of their owners' counts
    /// meanwhile, because admission would otherwise count them twice.
    pub(super) fn admit_again(
        &mut self,
        update: &JobUpdate,
        spec: &JobSpec,
        ids: &[JobId],
    ) -> Result<Vec<Arc<Resources>>, ApiError> {
        for &id in ids {
            self.count_waiting(id, -1);
        }
        let admitted = self.state.admit_each_changed(update, spec, ids);
        for &id in ids {
            self.count_waiting(id, 1);
        }
        admitted
    }

    fn count_waiting(&mut self, id: JobId, change: i32) {
        let job = &self.state.jobs[&id];
        self.state.accounting.count_queued(job.association, change);
        self.state.accounting.count_queued_in_qos(&job.record, change);
    }

    pub(super) fn change_waiting_jobs(
        &mut self,
        update: &JobUpdate,
        spec: &JobSpec,
        requests: impl Iterator<Item = (JobId, Arc<Resources>)>,
    ) {
        self.change_submission(update, spec);
        let revision = self.stamp.revision;
        let now_ms = self.stamp.at.as_millisecond();
        for (id, requested) in requests {
            self.count_waiting(id, -1);
            let Scheduler { jobs, accounting, .. } = &mut *self.state;
            let Some(job) = jobs.get_mut(&id) else { continue };
            let record = &mut job.record;
            if requested.account != record.resources.account {
                job.association = accounting.association(&record.user, &requested.account);
            }
            // The time for which a job was not allowed to start must not count as time waited.
            if let Some(begin) = record.resources.not_before {
                let eligible_ms = begin.as_millisecond().min(now_ms);
                job.queued_at_ms = job.queued_at_ms.map(|since_ms| since_ms.max(eligible_ms));
            }
            record.cpus_per_task = requested.counted_cpus();
            record.resources = requested;
            if let Some(name) = &update.change.name {
                record.name.clone_from(name);
            }
            record.set_log_paths(&spec.program);
            // An array's task is published only when its own state changes.
            record.revision = revision;
            if update.is_admin {
                job.max_priority = update.change.priority.or(job.max_priority);
            }
            job.updates = job.updates.wrapping_add(1).max(1);
            self.count_waiting(id, 1);
        }
    }

    /// Changes what an array holds for all its tasks, or a single job for itself.
    fn change_submission(&mut self, update: &JobUpdate, spec: &JobSpec) {
        let id = update.job.submission();
        let Some(job) = self.state.jobs.get_mut(&id) else { return };
        job.program = Some(spec.program.clone());
        let former_near = job.record.resources.near;
        // Whoever changes a job decides in part what it does, so the job must not have rights that
        // they lack.
        let origin = job.origin.merged(update.origin);
        if std::mem::replace(&mut job.origin, origin) != origin {
            for task in self.state.job_or_tasks(id) {
                if let Some(task) = self.state.jobs.get_mut(&task) {
                    task.origin = origin;
                }
            }
        }
        if let Some(near) = update.change.near {
            if let Some(former_near) = former_near {
                self.state.followers.remove(&(former_near, id));
            }
            self.state.track_footprint(id, near, update.footprint.clone());
        }
    }
}
