//! Recovers from a state that is older than what the nodes have done, such as a restored backup.
//!
//! Lost log entries may have started or ended any unfinished job. Waiting jobs are therefore held,
//! and running jobs are not launched again, until their nodes report what they hold.

use anthill_protocol::job::{JobState, LOST_IN_RECOVERY, Outcome};
use anthill_protocol::{AttemptId, JobId, Name};

use crate::state::event::Start;
use crate::state::transition::Transition;
use crate::state::{Scheduler, StopReason};

/// The step by which job ids skip ahead after a recovery. They continue from a multiple of this
/// stride, at least half a stride past the highest known id.
const ID_STRIDE: u64 = 1_000_000;
/// The most extra strides that a recovery skips. The clock chooses how many, so that two restores
/// of one backup are unlikely to assign the same ids.
const MAX_EXTRA_STRIDES: u64 = 900;
const HELD_REASON: &str = "held since the queue was recovered, because it may have run already";

impl Scheduler {
    /// Whether only a lost log entry could have assigned this id, so that the queue's state cannot
    /// know the job.
    pub fn is_lost_job(&self, id: JobId) -> bool {
        let is_skipped = self.skipped.iter().any(|ids| ids.contains(&id.number()));
        self.slurm_mirror.is_none()
            && !id.is_reservation()
            && (id.number() > self.last_job || is_skipped)
    }

    /// Whether `held`, the attempts that the node says it holds, would settle whether some job is
    /// running. After a recovery, that stays in doubt until an `Event::Found` commits the node's
    /// list.
    pub fn has_jobs_in_doubt(&self, node: &Name, held: &[AttemptId]) -> bool {
        let mut placed = self.nodes.get(node).into_iter().flat_map(|node| node.holdings.values());
        placed.any(|holding| holding.in_doubt)
            || held.iter().any(|one| self.jobs.get(&one.job).is_some_and(|job| job.in_doubt))
    }
}

impl Transition<'_> {
    pub(crate) fn on_recovered(&mut self, highest_job: JobId, finished: &[(JobId, JobState)]) {
        let known = self.state.last_job;
        if self.state.slurm_mirror.is_some() {
            return self.recover_slurm_mirror(highest_job, finished);
        }
        self.state.last_job = (known.max(highest_job.number()) + ID_STRIDE / 2)
            .next_multiple_of(ID_STRIDE)
            + self.stamp.at.as_second().unsigned_abs() % MAX_EXTRA_STRIDES * ID_STRIDE;
        self.state.skipped.push(known + 1..=self.state.last_job);
        self.state.last_reservation = self.state.last_reservation.max(self.state.last_job);
        // History has these jobs' real records, so they are ended here only to update the
        // accounting, and then dropped. Going in reverse order handles an array's tasks before the
        // array, which finishes when its last task does.
        for &(id, state) in finished.iter().rev() {
            let end = Outcome::unmeasured(state, LOST_IN_RECOVERY, self.stamp.at);
            self.end_reservation(id, None);
            let Some(job) = self.state.jobs.get_mut(&id) else { continue };
            let runs = job.run.iter_mut().filter(|_| !id.is_reservation());
            for run in runs {
                run.stop = Some(StopReason::Ended);
            }
            let is_waiting = job.is_waiting();
            for node in job.record.nodes().iter() {
                self.end_share(id, node, end.clone());
            }
            if is_waiting {
                self.finish(id, end);
            }
            self.on_archived(id);
        }
        self.resolve_dependencies();
        for id in self.state.jobs.keys().copied().collect::<Vec<_>>() {
            self.hold(id, HELD_REASON, false);
            self.update_job(id, |job| job.in_doubt = job.is_waiting());
            self.update_holdings(id, |holding| holding.in_doubt = !id.is_reservation());
        }
    }

    pub(crate) fn on_found(&mut self, name: &Name, held: &[AttemptId]) {
        for &attempt in held {
            let is_placed = self.job_held_by(name, attempt).is_some();
            let Some(node) = self.state.nodes.get_mut(name) else { return };
            let Some(job) = self.state.jobs.get(&attempt.job) else { continue };
            let record = &job.record;
            let requested = &job.record.resources;
            if is_placed {
                node.holdings.entry(attempt.job).and_modify(|holding| holding.in_doubt = false);
            } else if job.in_doubt
                && attempt.number > record.attempt
                // The layout of a job with several tasks was lost with the log entry, so such a job
                // is stopped.
                && requested.counted_tasks() == 1
                && requested.node_range.is_none()
                // Without this check, a workstation's owner could claim anyone's job.
                && node.may_run(name, record)
            {
                let cpus_per_task = requested.counted_cpus();
                let tasks = vec![(name.clone(), 1)];
                let mut start = Start::new(attempt.job, cpus_per_task, tasks, Default::default());
                let partitions = &self.state.rules.partitions;
                let mut choices = requested.partitions.iter().map(|choice| &choice.name);
                start.partition = choices
                    .find(|it| {
                        partitions.get(*it).is_some_and(|partition| partition.contains(name))
                    })
                    .cloned();
                if self.settle_choices(&start) {
                    self.start_attempt(attempt.number, start);
                }
            }
        }
        let placed = self.state.nodes.get(name).into_iter().flat_map(|node| &node.holdings);
        for id in placed.filter(|(_, one)| one.in_doubt).map(|(&id, _)| id).collect::<Vec<_>>() {
            self.end_share(
                id,
                name,
                Outcome::unmeasured(JobState::NodeFail, LOST_IN_RECOVERY, self.stamp.at),
            );
        }
    }
}
