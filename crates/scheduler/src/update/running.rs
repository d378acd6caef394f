//! Changes running jobs. A new time limit reaches the job's nodes in its desired state.
//!
//! Extending a job's time limit never takes resources from a reservation. The job gets a deadline
//! instead, which is lifted if the reservation goes away.

use std::collections::BTreeMap;

use anthill_protocol::JobId;
use anthill_protocol::job::JobSpec;
use anthill_protocol::job::change::JobChange;
use anthill_protocol::job::launch::TimeLimit;
use anthill_protocol::job::resources::Resources;
use anthill_protocol::reservation::format_local_time;
use anthill_protocol::rpc::request::{ApiError, forbidden};
use anthill_protocol::units::format_count;
use jiff::Timestamp;

use super::changed_request;
use crate::jobs::admission::check_sizes;
use crate::state::event::{JobUpdate, ensure};
use crate::state::transition::Transition;
use crate::state::{Job, Scheduler, end_time_ms};

/// Whether `new` lets the job run for longer than it may now.
fn is_extension(job: &Job, new: &Resources) -> bool {
    end_time_ms(0, new.time_seconds) > end_time_ms(0, job.record.resources.time_seconds)
}

/// Returns a running job's new request, if the job can take the whole change.
fn whole_change(job: &Job, change: &JobChange, is_admin: bool) -> Result<Resources, ApiError> {
    let id = job.record.id;
    let new = changed_request(job, &change.for_running_job())?;
    let concerns_start = change.after.is_some() || change.output.is_some();
    ensure(!concerns_start && changed_request(job, change)? == new, || {
        format!(
            "job {id} has started, so only its time limit, name, mail address, comment and \
             requeuing can change"
        )
    })?;
    if is_extension(job, &new) && !is_admin {
        return forbidden(format!("job {id} has started, so only an admin may give it more time"));
    }
    Ok(new)
}

/// Returns a running task's new request, with the parts of the change that the task can take.
fn partial_change(job: &Job, change: &JobChange, is_admin: bool) -> Result<Resources, ApiError> {
    let change = change.for_running_job();
    whole_change(job, &change, is_admin)
        .or_else(|_| changed_request(job, &JobChange { time: None, ..change }))
}

/// Whether a running task took only part of a change that has been applied.
fn was_partial(job: &Job, change: &JobChange, is_admin: bool) -> bool {
    // The time limit is judged separately, because a second shortening may fail where the first did
    // not.
    let only_time = JobChange { time: change.time, ..JobChange::default() };
    let the_rest = JobChange { time: None, ..change.clone() };
    matches!(whole_change(job, &only_time, is_admin), Err(ApiError::Forbidden(_)))
        || whole_change(job, &the_rest, is_admin).is_err()
}

impl Scheduler {
    /// Lists the job, or the array's tasks, that are running or suspended and not being stopped.
    pub fn started_members(&self, id: JobId) -> impl Iterator<Item = &Job> {
        let members = self.job_or_tasks(id).into_iter().map(|id| &self.jobs[&id]);
        members.filter(|job| job.run.is_some() && !job.is_stopping())
    }

    /// Returns the new request of each member that has started. If other tasks are still waiting,
    /// the change is meant for those too, so a running task takes only what it can.
    pub(super) fn changed_running_requests(
        &self,
        update: &JobUpdate,
        spec: &JobSpec,
        has_waiting_tasks: bool,
    ) -> Result<Vec<(JobId, Resources)>, ApiError> {
        let change = if has_waiting_tasks { partial_change } else { whole_change };
        let changed = self.started_members(update.job).map(|job| {
            let resources = change(job, &update.change, update.is_admin)?;
            let spec = JobSpec { resources, ..spec.clone() };
            check_sizes(&spec)?;
            Ok((job.record.id, spec.resources))
        });
        changed.collect()
    }

    /// Lists the ways in which a change that has just been applied falls short of what was asked.
    pub fn update_warnings(
        &self,
        id: JobId,
        change: &JobChange,
        is_admin: bool,
        now: Timestamp,
    ) -> Vec<String> {
        let mut unchanged = 0_u32;
        let mut overdue = 0_u32;
        let mut cut_short = BTreeMap::new();
        let is_array = self.jobs.get(&id).is_some_and(|job| job.record.array.is_some());
        let now_ms = now.as_millisecond();
        for job in self.started_members(id) {
            unchanged += u32::from(is_array && was_partial(job, change, is_admin));
            if change.time.is_some() {
                overdue += u32::from(job.resumed_limit_ends_at_ms(now_ms) <= now_ms);
                cut_short.extend(self.reservation_in_the_way(job, now_ms));
            }
        }
        let subject = if is_array { format!("a task of {id}") } else { format!("job {id}") };
        let mut warnings: Vec<String> = (cut_short.into_iter())
            .map(|(reservation, at)| {
                let holder =
                    self.reservations.get(&reservation).map_or("", |it| it.holder.name.as_str());
                format!(
                    "{subject} will be stopped at {}, before its time limit, because of the \
                     reservation {reservation} of {holder}; it gets the full time if that \
                     reservation is moved or released",
                    format_local_time(at)
                )
            })
            .collect();
        if overdue > 0 {
            warnings.push(format!("{subject} has already run for longer, so it ends now"));
        }
        let started = self.started_members(id).next().filter(|_| change.time.is_some());
        let account = started.map(|job| &job.record.resources.account);
        if let Some(account) = account.filter(|it| self.balances(now_ms).is_overdrawn(it)) {
            warnings.push(format!("the account {account} is committed beyond its budget"));
        }
        if unchanged > 0 {
            let tasks = format_count(unchanged, "running task");
            warnings.push(format!("the waiting tasks took the whole change, but {tasks} did not"));
        }
        warnings
    }

    /// Returns the reservation that will stop a running job before its time limit does, and when.
    fn reservation_in_the_way(&self, job: &Job, now_ms: i64) -> Option<(JobId, Timestamp)> {
        let own = job.record.resources.reservation.and_then(|id| self.reservations.get(&id));
        let deadline = job.deadline().map(|deadline| (deadline.reservation, deadline.at()));
        let first = own.map(|own| (own.id, own.until)).or(deadline);
        first.filter(|(_, at)| at.as_millisecond() < job.resumed_limit_ends_at_ms(now_ms))
    }
}

impl Transition<'_> {
    pub(super) fn change_running_job(
        &mut self,
        id: JobId,
        update: &JobUpdate,
        requested: Resources,
        label: &str,
    ) {
        let job = &self.state.jobs[&id];
        let name = update.change.name.clone().unwrap_or_else(|| job.record.name.clone());
        if *job.record.resources == requested && job.record.name == name {
            return;
        }
        let seconds = requested.time_seconds;
        let has_new_limit = seconds != job.record.resources.time_seconds;
        // The reservation's own end stops a job that runs inside it.
        let may_get_deadline = is_extension(job, &requested) && requested.reservation.is_none();
        let promised_ms = job.resumed_ends_at_ms(self.stamp.at.as_millisecond());
        self.update_job(id, |Job { record, .. }| {
            record.name = name;
            record.resources = requested.into();
        });
        self.add_timeline_event(id, label.into());
        if !has_new_limit {
            return;
        }
        self.update_desired_state(id, |state| state.time_limit = Some(TimeLimit { seconds }));
        let until_ms = self.state.jobs[&id].ends_at_ms();
        self.update_holdings(id, |holding| {
            if !holding.is_suspended {
                holding.until_ms = until_ms;
            }
        });
        if may_get_deadline {
            self.recompute_deadline(id, promised_ms);
        } else {
            self.extend_deadline_if_possible(id);
        }
    }
}
