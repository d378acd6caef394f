//! Predicts a job's run time from how much of their time limits its user's earlier jobs used.
//!
//! Only planning reads a prediction, and only to order the queue. No event's result depends on one,
//! so collectors whose histories began at different times still agree on everything else.

use anthill_protocol::JobId;
use anthill_protocol::job::JobState;
use serde::{Deserialize, Serialize};

use super::Scheduler;
use super::accounting::{Accounting, AssociationId};

/// The weight of the newest job in a history.
const NEWEST_JOB_WEIGHT: f64 = 1.0 / 8.0;
/// A shorter run counts as this long.
const MIN_RUN_SECONDS: f64 = 10.0;
/// A job counts as having used at least this fraction of its time limit. That bounds what a user
/// gains from jobs that ask for a year and do nothing.
const MIN_USED_FRACTION: f64 = 1.0 / 256.0;
/// The number of jobs that the cluster must have learned from before it predicts anything.
const MIN_JOBS: u32 = 20;

/// A moving average of the fraction of their time limits that jobs used.
///
/// The average is of the fraction's inverse square root, so that short runs weigh the most. Waiting
/// harms short jobs the most, and in a plain mean a few long runs would hide them. A square root,
/// unlike a logarithm, is also rounded alike on every machine.
#[derive(Debug, Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct RunTimeHistory {
    mean_inverse_root: f64,
    /// The number of jobs in the average, up to [`MIN_JOBS`].
    jobs: u32,
}

impl RunTimeHistory {
    const EMPTY: Self = Self { mean_inverse_root: 1.0, jobs: 0 };

    fn with_job(self, used_fraction: f64) -> Self {
        let change = 1.0 / used_fraction.sqrt() - self.mean_inverse_root;
        Self {
            mean_inverse_root: self.mean_inverse_root + NEWEST_JOB_WEIGHT * change,
            jobs: MIN_JOBS.min(self.jobs + 1),
        }
    }
}

impl Accounting {
    /// Returns the fraction of its time limit that a job of this association is predicted to use.
    /// One with no history of its own takes the cluster's, or else newcomers would always come last.
    pub(crate) fn predicted_fraction(&self, association: AssociationId) -> f64 {
        let Some(everyones) = self.run_times.filter(|all| all.jobs >= MIN_JOBS) else { return 1.0 };
        let mean = self.associations[association].run_times.unwrap_or(everyones).mean_inverse_root;
        1.0 / (mean * mean)
    }
}

impl Scheduler {
    /// Adds a job that has just ended to its association's history and to the cluster's.
    pub(crate) fn learn_run_time(&mut self, id: JobId) {
        let Some(job) = self.jobs.get(&id) else { return };
        let record = &job.record;
        // A job that the cluster cut short says nothing about its user.
        if record.array.is_some()
            || id.is_reservation()
            || matches!(record.state, JobState::NodeFail | JobState::Preempted)
        {
            return;
        }
        let run_seconds = record.ended_at.and_then(|at| record.elapsed_seconds(at));
        let Some((run_seconds, limit_seconds)) = run_seconds.zip(record.resources.time_seconds)
        else {
            return;
        };
        let used_fraction = run_seconds.max(MIN_RUN_SECONDS) / limit_seconds as f64;
        let used_fraction = used_fraction.clamp(MIN_USED_FRACTION, 1.0);
        let everyones = self.accounting.run_times.unwrap_or(RunTimeHistory::EMPTY);
        let own = &mut self.accounting.associations[job.association].run_times;
        *own = Some(own.unwrap_or(everyones).with_job(used_fraction));
        self.accounting.run_times = Some(everyones.with_job(used_fraction));
    }
}
