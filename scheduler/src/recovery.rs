//! Going on from a state that is older than what the nodes have done.
//!
//! Any unfinished job may have started, or ended, by a decision that has been lost. So waiting
//! jobs are held, and running ones are not launched again, until their nodes say what they have.

use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::{AttemptId, JobId, Name};

use crate::Scheduler;
use crate::change::Change;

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
        id.0 > self.last_job || self.skipped.iter().any(|ids| ids.contains(&id.0))
    }

    /// Whether [`crate::Event::Found`] would settle anything.
    pub fn has_doubts(&self, node: &Name, held: &[AttemptId]) -> bool {
        let placed = self.nodes.get(node).into_iter().flat_map(|node| &node.jobs);
        let mut jobs = placed.chain(held.iter().map(|attempt| &attempt.job));
        jobs.any(|id| self.jobs.get(id).is_some_and(|job| job.in_doubt))
    }
}

impl Change<'_> {
    pub(crate) fn on_recovered(&mut self, highest_job: JobId, finished: &[JobId]) {
        let known = self.state.last_job;
        self.state.last_job = (known.max(highest_job.0) + ID_STRIDE / 2)
            .next_multiple_of(ID_STRIDE)
            + self.stamp.at.as_second().unsigned_abs() % STRIDES * ID_STRIDE;
        self.state.skipped.push(known + 1..=self.state.last_job);
        for &id in finished {
            if self.state.jobs.contains_key(&id) {
                self.vacate(id);
                self.state.jobs.remove(&id);
            }
        }
        for id in self.state.jobs.keys().copied().collect::<Vec<_>>() {
            self.hold(id, HELD);
            self.revise(id, |job| job.in_doubt = !job.record.state.is_finished());
        }
    }

    pub(crate) fn on_found(&mut self, name: &Name, held: &[AttemptId]) {
        let Some(placed) = self.state.nodes.get(name).map(|node| node.jobs.clone()) else { return };
        for &attempt in held {
            let Some(job) = self.state.jobs.get(&attempt.job).filter(|job| job.in_doubt) else {
                continue;
            };
            if job.record.state == JobState::Pending && attempt.number > job.record.attempt {
                // A workstation's owner could otherwise claim anyone's job.
                let node = &self.state.nodes[name];
                if node.is_allowed(name, &job.record.user, &job.record.resources) {
                    self.occupy(attempt, name);
                }
            } else if placed.contains(&attempt.job) && attempt == job.record.attempt_id() {
                self.revise(attempt.job, |job| job.in_doubt = false);
            }
        }
        for id in placed {
            if self.state.jobs[&id].in_doubt {
                self.finish(id, Outcome::unmeasured(JobState::NodeFail, LOST, self.stamp.at));
            }
        }
    }
}
