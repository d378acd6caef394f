//! The context in which one event is applied. Each folder adds its own handlers to [`Transition`].

use anthill_protocol::{AttemptId, JobId, Name};

use super::event::{Effect, EventStamp};
use super::{Job, Scheduler};

/// The context for applying one event: the state, the event's stamp, and the effects so far.
pub(crate) struct Transition<'a> {
    pub(crate) state: &'a mut Scheduler,
    pub(crate) stamp: EventStamp,
    pub(crate) effects: Vec<Effect>,
    /// Jobs that have ended and whose dependents have not been updated yet, each with whether it
    /// completed.
    pub(crate) ended: Vec<(JobId, bool)>,
}

impl Transition<'_> {
    /// Modifies a job, stamps its record with the current revision, and has the record published.
    pub(crate) fn update_job(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        if let Some(job) = self.state.jobs.get_mut(&id) {
            change(job);
            job.record.revision = self.stamp.revision;
            self.effects.push(Effect::Publish(id));
        }
    }

    /// Returns the job if the node holds this attempt of it. Reports from any other node are
    /// ignored.
    pub(crate) fn job_held_by(&self, node: &Name, attempt: AttemptId) -> Option<&Job> {
        self.state.nodes.get(node)?.holdings.get(&attempt.job)?;
        self.state.jobs.get(&attempt.job).filter(|job| job.record.attempt_id() == attempt)
    }
}
