//! Preempts, suspends and resumes an attempt.

use anthill_protocol::config::rules::Preemption;
use anthill_protocol::job::{JobState, NodeShare, RESUMED, SUSPENDED};
use anthill_protocol::{AttemptId, JobId, User};

use crate::state::transition::Transition;
use crate::state::{Job, NEVER, SUSPENDED_BY_ADMIN, StopReason};

impl Transition<'_> {
    /// Returns the job if this is its current attempt, it is in `state`, and it is not being
    /// stopped.
    pub(crate) fn job_in_state(&self, attempt: AttemptId, state: JobState) -> Option<&Job> {
        self.state.jobs.get(&attempt.job).filter(|job| {
            job.record.attempt_id() == attempt && job.record.state == state && !job.is_stopping()
        })
    }

    pub(crate) fn preempt(&mut self, attempt: AttemptId, by: JobId) {
        let id = attempt.job;
        let Some(job) = self.job_in_state(attempt, JobState::Running) else { return };
        let partition = self.state.rules.partitions.get(&job.record.resources.partition);
        match partition.map(|partition| partition.preemption).unwrap_or_default() {
            Preemption::Off => {}
            Preemption::Requeue => self.stop(id, StopReason::Preempt { by }),
            Preemption::Suspend => self.suspend(
                id,
                "suspended to make room for a job in a partition of a higher tier".into(),
            ),
        }
    }

    pub(crate) fn suspend(&mut self, id: JobId, reason: String) {
        let at = self.stamp.at;
        self.add_timeline_event(id, SUSPENDED.into());
        self.charge(id, -1);
        self.update_holdings(id, |holding| {
            holding.is_suspended = true;
            holding.until_ms = NEVER;
        });
        self.update_desired_state(id, |desired_state| desired_state.is_suspended = true);
        self.update_job(id, |Job { record, run, .. }| {
            for run in run.iter_mut() {
                run.suspended_at = Some(at);
            }
            record.state = JobState::Suspended;
            record.reason = Some(reason);
        });
    }

    /// Suspends a job until an admin resumes it. A job that is already suspended stays so.
    pub(super) fn suspend_for_admin(&mut self, id: JobId, by: &User) {
        let Some(run) = self.active_attempt(id).filter(|run| run.stop.is_none()) else { return };
        run.suspended_by.insert(SUSPENDED_BY_ADMIN.into());
        let reason = format!("suspended by {}", by.name);
        if run.suspended_at.is_none() {
            self.suspend(id, reason);
        } else {
            self.update_job(id, |job| job.record.reason = Some(reason));
        }
    }

    /// Lifts the suspensions of admins and reactions. If other jobs have the job's CPUs, or a
    /// workstation's owner does, a later scheduling pass resumes it.
    pub(super) fn resume_for_admin(&mut self, id: JobId) {
        let Some(run) = self.active_attempt(id) else { return };
        let is_for_owner = run.desired_state.is_suspended_for_owner;
        if std::mem::take(&mut run.suspended_by).is_empty() {
            return;
        }
        let reason = "suspended until its CPUs are free again";
        self.update_job(id, |job| job.record.reason = Some(reason.into()));
        if !is_for_owner {
            self.resume(self.state.jobs[&id].record.attempt_id());
        }
    }

    pub(crate) fn resume(&mut self, attempt: AttemptId) {
        let id = attempt.job;
        let now_ms = self.stamp.at.as_millisecond();
        let has_its_cpus = |share: &NodeShare| {
            let node = &self.state.nodes[&share.node];
            let job = &self.state.jobs[&id];
            node.resumable_cpus(&node.holdings[&id])[1] == i64::from(share.cpus)
                && job.may_resume_on(node, &node.calendar(now_ms), now_ms)
        };
        let job =
            self.job_in_state(attempt, JobState::Suspended).filter(|job| !job.is_kept_suspended());
        if job.is_some_and(|job| job.record.shares.iter().all(has_its_cpus)) {
            self.add_timeline_event(id, RESUMED.into());
            self.end_suspension(id);
            let until_ms = self.state.jobs[&id].ends_at_ms();
            self.update_holdings(id, |holding| {
                holding.is_suspended = false;
                holding.until_ms = until_ms;
            });
            self.update_desired_state(id, |desired_state| {
                desired_state.is_suspended = false;
                desired_state.is_suspended_for_owner = false;
            });
        }
    }

    pub(crate) fn end_suspension(&mut self, id: JobId) {
        let Some(since) = self.active_attempt(id).and_then(|run| run.suspended_at.take()) else {
            return;
        };
        let lasted_ms = (self.stamp.at.as_millisecond() - since.as_millisecond()).max(0);
        self.charge(id, 1);
        self.update_job(id, |Job { record, .. }| {
            record.state = JobState::Running;
            record.reason = None;
            record.suspended_ms += lasted_ms;
        });
    }
}
