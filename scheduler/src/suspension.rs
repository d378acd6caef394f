//! Preempts, suspends and resumes an attempt.

use anthill_protocol::job::{JobState, RESUMED, SUSPENDED, Share};
use anthill_protocol::rules::Preemption;
use anthill_protocol::{AttemptId, JobId};

use crate::Job;
use crate::change::Change;
use crate::state::{NEVER, Stop};

impl Change<'_> {
    /// The job, if this attempt of it is in that state and is not being stopped.
    pub(crate) fn steady(&self, attempt: AttemptId, state: JobState) -> Option<&Job> {
        self.state.jobs.get(&attempt.job).filter(|job| {
            job.record.attempt_id() == attempt && job.record.state == state && !job.is_stopping()
        })
    }

    pub(crate) fn preempt(&mut self, attempt: AttemptId, by: JobId) {
        let id = attempt.job;
        let Some(job) = self.steady(attempt, JobState::Running) else { return };
        let partition = self.state.rules.partitions.get(&job.record.resources.partition);
        match partition.map(|partition| partition.preemption).unwrap_or_default() {
            Preemption::Off => {}
            Preemption::Requeue => self.stop(id, Stop::Preempt { by }),
            Preemption::Suspend => self.suspend(id, "suspended for a job of a higher tier".into()),
        }
    }

    pub(crate) fn suspend(&mut self, id: JobId, reason: String) {
        let at = self.stamp.at;
        self.note(id, SUSPENDED.into());
        self.charge(id, -1);
        self.on_nodes(id, |holding| (holding.is_suspended, holding.until_ms) = (true, NEVER));
        self.steer(id, |steering| steering.is_suspended = true);
        self.revise(id, |Job { record, run, .. }| {
            run.iter_mut().for_each(|run| run.suspended_at = Some(at));
            (record.state, record.reason) = (JobState::Suspended, Some(reason));
        });
    }

    pub(crate) fn resume(&mut self, attempt: AttemptId) {
        let (id, now_ms) = (attempt.job, self.stamp.at.as_millisecond());
        let has_its_cpus = |share: &Share| {
            let node = &self.state.nodes[&share.node];
            let job = &self.state.jobs[&id];
            node.returned_cpus(&node.holdings[&id])[1] == i64::from(share.cpus)
                && job.may_resume_on(node, &node.calendar(now_ms), now_ms)
        };
        let job = self.steady(attempt, JobState::Suspended).filter(|job| !job.is_kept_suspended());
        if job.is_some_and(|job| job.record.shares.iter().all(has_its_cpus)) {
            self.note(id, RESUMED.into());
            self.end_suspension(id);
            let until_ms = self.state.jobs[&id].ends_at_ms();
            self.on_nodes(id, |holding| {
                (holding.is_suspended, holding.until_ms) = (false, until_ms)
            });
            self.steer(id, |steering| {
                (steering.is_suspended, steering.is_recalled) = (false, false)
            });
        }
    }

    pub(crate) fn end_suspension(&mut self, id: JobId) {
        let Some(since) = self.run(id).and_then(|run| run.suspended_at.take()) else { return };
        let lasted_ms = (self.stamp.at.as_millisecond() - since.as_millisecond()).max(0);
        self.charge(id, 1);
        self.revise(id, |Job { record, .. }| {
            (record.state, record.reason) = (JobState::Running, None);
            record.suspended_ms += lasted_ms;
        });
    }
}
