//! Changes a job after its submission.
//!
//! Every check comes before the first change, so a refused update leaves the state as it was.
//!
//! - `waiting` admits a waiting job again, with its new request.
//! - `running` changes a running job's time limit, and finds the reservations in its way.
//! - `dependencies` replaces what a job waits for.

mod dependencies;
mod running;
mod waiting;

use anthill_protocol::JobId;
use anthill_protocol::job::attempt_profile::{TimelineEvent, TimelineEventKind};
use anthill_protocol::job::change::JobChange;
use anthill_protocol::job::resources::{Array, Resources};
use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::rpc::request::{ApiError, forbidden};

use crate::jobs::admission::{check_sizes, check_spec};
use crate::jobs::dependencies::check_task_dependencies;
use crate::state::event::{JobUpdate, ensure};
use crate::state::transition::Transition;
use crate::state::{Job, Scheduler};

/// The most changes that a job's record lists. The oldest are dropped.
const MAX_RECORDED_CHANGES: usize = 16;

fn changed_request(job: &Job, change: &JobChange) -> Result<Resources, ApiError> {
    change.applied_to(&job.record.resources).map_err(|why| ApiError::Invalid(why.to_string()))
}

impl Scheduler {
    /// Returns the job's specification with the change applied. The requested resources are left
    /// unchanged, since they can differ between an array's tasks.
    pub fn changed_spec(&self, id: JobId, change: &JobChange) -> Option<JobSpec> {
        let record = &self.jobs.get(&id)?.record;
        let mut program = self.program(id)?.clone();
        if let Some(output) = &change.output {
            program = Program { output: Some(output.clone()), ..Program::clone(&program) }.into();
        }
        // Only these two changes are checked against the number of tasks, which is slow to find.
        let needs_tasks = change.after.is_some() || change.output.is_some();
        let array = record.array.filter(|_| needs_tasks).map(|counts| Array {
            indexes: self.job_or_tasks(id).into_iter().filter_map(JobId::index).collect(),
            throttle: counts.throttle,
        });
        Some(JobSpec {
            array,
            name: change.name.as_ref().unwrap_or(&record.name).clone(),
            resources: Resources::clone(&record.resources),
            program,
            after: change.after.clone().unwrap_or_default(),
            is_held: false,
        })
    }

    /// Refuses a priority or a throttle above the one that an admin has set.
    fn check_admins_maximums(&self, job: &Job, change: &JobChange) -> Result<(), ApiError> {
        let id = job.record.id;
        if let Some((most, asked)) = job.max_throttle.zip(change.throttle)
            && !(1..=most).contains(&asked)
        {
            return forbidden(format!(
                "an admin set the throttle of {id} to {most}, so only an admin may go above that"
            ));
        }
        let Some(asked) = change.priority else { return Ok(()) };
        for member in self.job_or_tasks(id) {
            if let Some(most) = self.jobs[&member].max_priority.filter(|&most| most < asked) {
                return forbidden(format!(
                    "an admin set the priority of job {member} to {most}, so only an admin may go \
                     above that"
                ));
            }
        }
        Ok(())
    }

    /// Makes the checks that concern a job or an array as a whole, and returns the changed
    /// specification of each of its members.
    fn check_update(&self, update: &JobUpdate) -> Result<JobSpec, ApiError> {
        let &JobUpdate { job: id, ref change, .. } = update;
        self.ensure_builtin()?;
        let job = self.jobs.get(&id).filter(|job| !job.record.state.is_finished());
        let (Some(job), Some(spec)) = (job, self.changed_spec(id, change)) else {
            return Err(ApiError::Invalid(format!("job {id} has ended, so it cannot be changed")));
        };
        check_sizes(&spec)?;
        check_spec(&spec)?;
        let is_shared = change.after.is_some() || change.output.is_some() || change.near.is_some();
        ensure(id.index().is_none() || !is_shared && change.throttle.is_none(), || {
            format!(
                "an array's tasks share their dependencies, throttle, output and --near, so \
                 update the whole array, {}",
                id.submission()
            )
        })?;
        ensure(change.throttle.is_none() || job.record.array.is_some(), || {
            format!("job {id} is not an array, so it has no throttle")
        })?;
        if !update.is_admin {
            self.check_admins_maximums(job, change)?;
        }
        // The command that waits for a foreground job has prepared its connection and its step for
        // the layout that it asked for, and cannot follow the job into a second attempt.
        let JobChange { nodes, tasks, cpus, on, workstations, output, requeue, .. } = change;
        let changes_layout = nodes.is_some() || tasks.is_some() || cpus.is_some() || on.is_some();
        let concerns_command = changes_layout || workstations.or(*requeue).is_some();
        let is_foreground = spec.program.foreground.is_some();
        ensure(!is_foreground || !concerns_command && output.is_none(), || {
            format!(
                "job {id} is in the foreground, so its nodes, tasks, CPUs, output and requeuing \
                 cannot change; start it again with the new options"
            )
        })?;
        // A task that has started keeps its nodes, but would write to the new path if it were
        // requeued. The path must not reach a node that is closed to whoever chose it.
        let may_use_closed_node = |member: &JobId| {
            let Job { run, record, .. } = &self.jobs[member];
            run.is_some() && !update.closed_nodes.is_subset(&record.resources.not_on)
        };
        ensure(output.is_none() || !self.job_or_tasks(id).iter().any(may_use_closed_node), || {
            format!(
                "job {id} has started and may use nodes that are closed to you, so you cannot \
                 change its output"
            )
        })?;
        check_task_dependencies(
            &spec.after,
            job.record.array.map_or(0, |array| array.tasks as usize),
        )?;
        self.check_no_cycle(id, &spec.after)?;
        Ok(JobSpec { array: None, after: Vec::new(), ..spec })
    }
}

impl Transition<'_> {
    pub(crate) fn on_update_job(&mut self, update: JobUpdate) -> Result<(), ApiError> {
        let key = (update.by.uid, update.request);
        if self.state.requests.contains_key(&key) {
            return Ok(());
        }
        let spec = self.state.check_update(&update)?;
        let &JobUpdate { job: id, ref change, .. } = &update;
        let label = format!("{} changed {change}", update.by.name);
        if !(JobChange { throttle: None, ..change.clone() }).is_empty() {
            self.change_members(&update, &spec, &label)?;
        }
        let event =
            TimelineEvent { kind: TimelineEventKind::Event, label, at: self.stamp.at, until: None };
        self.update_job(id, |Job { record, max_throttle, .. }| {
            record.name = spec.name;
            if let Some((array, most)) = record.array.as_mut().zip(change.throttle) {
                array.throttle = (most > 0).then_some(most);
                if update.is_admin {
                    *max_throttle = array.throttle;
                }
            }
            record.changes.push(event);
            record.changes.drain(..record.changes.len().saturating_sub(MAX_RECORDED_CHANGES));
        });
        self.remember_request(key, None);
        Ok(())
    }

    /// Changes the job, or the array's tasks that have not ended.
    fn change_members(
        &mut self,
        update: &JobUpdate,
        spec: &JobSpec,
        label: &str,
    ) -> Result<(), ApiError> {
        let id = update.job;
        let mut waiting = self.state.job_or_tasks(id);
        waiting.retain(|member| self.state.jobs[member].is_waiting());
        let running = self.state.changed_running_requests(update, spec, !waiting.is_empty())?;
        if !update.is_admin {
            self.state.check_first_time_limits(&running, self.stamp.at)?;
        }
        let admitted = self.admit_again(update, spec, &waiting)?;
        let Some(&first) = waiting.first().or(running.first().map(|(task, _)| task)) else {
            return Err(ApiError::Invalid(format!("job {id} is being stopped")));
        };

        if !waiting.is_empty() {
            self.change_waiting_jobs(update, spec, waiting.into_iter().zip(admitted));
        }
        for (member, requested) in running {
            self.change_running_job(member, update, requested, label);
        }
        if let Some(after) = &update.change.after {
            self.replace_dependencies(update, after.clone());
        }
        // An array's record shows what its tasks ask for.
        let Job { record, association, .. } = &self.state.jobs[&first];
        let requested = record.resources.clone();
        let association = *association;
        if first != id {
            self.update_job(id, |array| {
                array.association = association;
                array.record.cpus_per_task = requested.counted_cpus();
                array.record.resources = requested;
            });
        }
        Ok(())
    }
}
