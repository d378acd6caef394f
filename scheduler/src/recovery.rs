//! Going on from a state that is older than what the nodes have done.
//!
//! Any unfinished job may have started, or ended, by a decision that has been lost. So waiting
//! jobs are held, and running ones are not launched again, until their nodes say what they have.

use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::{AttemptId, JobId, Name};

use crate::change::Change;
use crate::state::Stop;
use crate::{Scheduler, Start};

/// Ids go on from a multiple of this, at least half of it past any that is known.
const ID_STRIDE: u64 = 1_000_000;
/// And by the clock, up to so many strides more, so that restoring one backup twice does not give
/// out the same ids twice.
const STRIDES: u64 = 900;
const HELD: &str = "held since the queue was recovered, because it may have run already";
const LOST: &str = "its outcome was lost when the queue was recovered";

impl Scheduler {
    /// Whether the job was submitted, if at all, by a decision that has been lost.
    pub fn has_lost(&self, id: JobId) -> bool {
        let is_skipped = self.skipped.iter().any(|ids| ids.contains(&id.number()));
        self.following.is_none()
            && !id.is_reservation()
            && (id.number() > self.last_job || is_skipped)
    }

    /// Whether [`crate::Event::Found`] would settle anything.
    pub fn has_doubts(&self, node: &Name, held: &[AttemptId]) -> bool {
        let mut placed = self.nodes.get(node).into_iter().flat_map(|node| node.holdings.values());
        placed.any(|holding| holding.in_doubt)
            || held.iter().any(|one| self.jobs.get(&one.job).is_some_and(|job| job.in_doubt))
    }
}

impl Change<'_> {
    pub(crate) fn on_recovered(&mut self, highest_job: JobId, finished: &[(JobId, JobState)]) {
        let known = self.state.last_job;
        if self.state.following.is_some() {
            return self.recover_following(highest_job, finished);
        }
        self.state.last_job = (known.max(highest_job.number()) + ID_STRIDE / 2)
            .next_multiple_of(ID_STRIDE)
            + self.stamp.at.as_second().unsigned_abs() % STRIDES * ID_STRIDE;
        self.state.skipped.push(known + 1..=self.state.last_job);
        self.state.last_reservation = self.state.last_reservation.max(self.state.last_job);
        // History has their true records, so these are only for the books, and are dropped. An
        // array comes after its tasks, which end it.
        for &(id, state) in finished.iter().rev() {
            let end = Outcome::unmeasured(state, LOST, self.stamp.at);
            self.close(id, None);
            let Some(job) = self.state.jobs.get_mut(&id) else { continue };
            let runs = job.run.iter_mut().filter(|_| !id.is_reservation());
            runs.for_each(|run| run.stop = Some(Stop::Ended));
            let is_waiting = job.is_waiting();
            job.record.nodes().iter().for_each(|node| self.end_share(id, node, end.clone()));
            if is_waiting {
                self.finish(id, end);
            }
            self.on_archived(id);
        }
        self.settle_dependencies();
        for id in self.state.jobs.keys().copied().collect::<Vec<_>>() {
            self.hold(id, HELD, false);
            self.revise(id, |job| job.in_doubt = job.is_waiting());
            self.on_nodes(id, |holding| holding.in_doubt = !id.is_reservation());
        }
    }

    pub(crate) fn on_found(&mut self, name: &Name, held: &[AttemptId]) {
        for &attempt in held {
            let is_placed = self.held_by(name, attempt).is_some();
            let Some(node) = self.state.nodes.get_mut(name) else { return };
            let Some(job) = self.state.jobs.get(&attempt.job) else { continue };
            let (record, wanted) = (&job.record, &job.record.resources);
            if is_placed {
                node.holdings.entry(attempt.job).and_modify(|holding| holding.in_doubt = false);
            } else if job.in_doubt
                && attempt.number > record.attempt
                // The layout of several tasks is lost with the decision, so those are stopped.
                && wanted.counted_tasks() == 1
                // A workstation's owner could otherwise claim anyone's job.
                && node.may_run(name, record)
            {
                let (cpus_per_task, tasks) = (wanted.counted_cpus(), vec![(name.clone(), 1)]);
                self.occupy(
                    attempt.number,
                    Start::new(attempt.job, cpus_per_task, tasks, Default::default()),
                );
            }
        }
        let placed = self.state.nodes.get(name).into_iter().flat_map(|node| &node.holdings);
        for id in placed.filter(|(_, one)| one.in_doubt).map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_share(id, name, Outcome::unmeasured(JobState::NodeFail, LOST, self.stamp.at));
        }
    }
}
