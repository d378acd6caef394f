//! Lets jobs that are predicted to be short be backfilled before overdue ones.
//!
//! On an overloaded cluster most waiting jobs are overdue, and they would take every gap. A short
//! job would then wait for days, as if there were no priorities.
//!
//! This starves nobody, however wrong the predictions are. It happens only behind an overdue job
//! that has claimed nodes for a known time, and that claim is planned by time limits, not by
//! predictions. So the oldest overdue job always starts, and each of the others in turn becomes the
//! oldest.

use super::pass::{Attempting, SchedulingPass};
use super::queue_order::{QueueEntry, QueueOrder};

/// The most short jobs that one pass tries for each partition, so that they cannot use up its
/// budget of node checks.
const MAX_SHORT_JOBS: usize = 1000;

/// How far a pass has come with the short jobs of one partition.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum ShortJobs {
    /// No overdue job has claimed nodes for a known time yet.
    WaitTheirTurn,
    MayGoFirst,
    Tried,
}

impl<'a> SchedulingPass<'a> {
    /// If `entry` is an overdue job that is about to be backfilled, starts the short jobs that are
    /// behind it first. They claim nothing, and those that do not fit are considered again in
    /// their turn.
    pub(super) fn backfill_short_jobs_before(
        &mut self,
        entry: &QueueEntry<'a>,
        order: &QueueOrder<'a>,
    ) {
        if self.short_jobs[entry.partition] != ShortJobs::MayGoFirst
            || !entry.flags.goes_first
            || entry.flags.is_short
            || !self.may_fit(entry)
            || self.try_place(entry, entry.demand).is_err()
        {
            return;
        }
        self.short_jobs[entry.partition] = ShortJobs::Tried;
        for short in order.short_jobs_behind(entry).take(MAX_SHORT_JOBS) {
            if self.place(&short, Attempting::Start).is_ok() {
                self.settled.insert(short.id);
            }
        }
    }
}
