//! Deadlines: the time by which a running job must end because a reservation needs its resources or
//! its owner's limits.
//!
//! A job with no time limit gets a deadline when it starts ahead of a distant reservation, as does
//! a job that is extended into one. Maintenance can give a deadline to any job, and only
//! maintenance ever moves a deadline earlier.

use anthill_protocol::JobId;
use anthill_protocol::job::JobRecord;

use super::reserved_load::LimitOwner;
use crate::state::calendar::{Deadline, Occupancy};
use crate::state::demand::Amount;
use crate::state::event::Plan;
use crate::state::transition::Transition;
use crate::state::{Job, NEVER, Scheduler, StopReason};

/// A job with no time limit does not start on resources that are reserved within this time.
pub(crate) const MIN_RUN_MS: i64 = 3600 * 1000;

/// Returns the run time that must be guaranteed to a job with no time limit before it starts. A job
/// that was cut short needs twice its longest earlier run. Otherwise a daily reservation could
/// restart the job forever.
pub(crate) fn min_run_ms(job: &JobRecord) -> i64 {
    let earlier = job.past_attempts.iter().map(|one| one.ended_at.duration_since(one.started_at));
    earlier.map(|ran| 2 * ran.as_millis() as i64).fold(MIN_RUN_MS, i64::max)
}

impl Plan {
    /// Removes the starts of jobs with no time limit that a later reservation would have to cut
    /// short.
    pub fn drop_starts_with_deadlines(&mut self) {
        self.starts.retain(|start| start.certain_until_ms.is_none());
    }
}

impl Job {
    pub fn deadline(&self) -> Option<Deadline> {
        self.run.as_ref()?.deadline
    }
}

impl Scheduler {
    /// Returns a deadline for the first reservation that would lack capacity if the job ran to its
    /// time limit.
    pub(crate) fn first_capacity_conflict(&self, job: &Job, now_ms: i64) -> Option<Deadline> {
        let conflicts = job.record.shares.iter().filter_map(|share| {
            let node = self.nodes.get(&share.node).filter(|node| !node.bookings.is_empty())?;
            let own = node.holdings.get(&job.record.id)?;
            let until_ms = if own.is_suspended { own.until_ms } else { job.limit_ends_at_ms() };
            let occupancy = Occupancy::until(until_ms, own.preemption);
            node.reserved_amounts(now_ms..=NEVER).into_iter().find_map(|(at_ms, booked)| {
                let kept = occupancy.held_at(own.amount, at_ms);
                let others: Amount = node.held_at(at_ms) - own.held_at(at_ms);
                if !kept.reduces_deficit(node.offered() - booked - others - kept) {
                    return None;
                }
                let covering = node
                    .bookings
                    .iter()
                    .filter(|(_, one)| (one.from_ms..one.until_ms).contains(&at_ms));
                let (&id, _) = covering.max_by_key(|(_, one)| one.from_ms)?;
                Some(Deadline::before(id, at_ms))
            })
        });
        conflicts.min_by_key(|deadline| deadline.at_ms)
    }

    /// For a job with no time limit or a changed one, returns a deadline for the first reservation
    /// of its user or account that, together with the job, would exceed a limit.
    fn first_limit_conflict(&self, job: &Job, now_ms: i64) -> Option<Deadline> {
        let JobRecord { id, user, resources, .. } = &job.record;
        let has_new_limit = job.desired_state().is_some_and(|state| state.time_limit.is_some());
        if resources.time_seconds.is_some() && !has_new_limit {
            return None;
        }
        let owners = LimitOwner::user_and_account(&user.name, &resources.account);
        let own = self.charged_reservations().filter(|(owner, _)| owners.contains(owner));
        let size = (job.held_cpus(), job.held_gpus());
        let loads = self.reserved_loads(own, Some(*id), now_ms).into_iter();
        let until_ms = job.resumed_limit_ends_at_ms(now_ms);
        let excesses = loads
            .filter_map(|(owner, load)| load.first_excess(&self.limits_for(owner), size, until_ms));
        let (_, peak) = excesses.min_by_key(|(_, peak)| peak.at_ms)?;
        Some(Deadline::before(peak.reservation, peak.at_ms))
    }

    /// Lists the jobs that have a deadline because of this reservation.
    pub(crate) fn jobs_ending_for(&self, reservation: JobId) -> impl Iterator<Item = JobId> {
        let all = (reservation, JobId::new(0))..=(reservation, JobId::LAST);
        self.deadlines.range(all).map(|&(_, job)| job)
    }
}

impl Transition<'_> {
    pub(crate) fn set_deadline(&mut self, id: JobId, deadline: Option<Deadline>) {
        let Some(run) = self.active_attempt(id).filter(|run| run.deadline != deadline) else {
            return;
        };
        if let Some(old) = std::mem::replace(&mut run.deadline, deadline) {
            self.state.deadlines.remove(&(old.reservation, id));
        }
        self.state.deadlines.extend(deadline.map(|new| (new.reservation, id)));
        let job = &self.state.jobs[&id];
        if !job.is_stopping() {
            let until_ms = job.ends_at_ms();
            self.update_holdings(id, |holding| {
                if !holding.is_suspended {
                    holding.until_ms = until_ms;
                }
            });
        }
    }

    /// Gives the job the latest deadline that the reservations allow, or none, but never one before
    /// `promised_ms`.
    pub(crate) fn recompute_deadline(&mut self, id: JobId, promised_ms: i64) {
        let now_ms = self.stamp.at.as_millisecond();
        let job = &self.state.jobs[&id];
        let conflicts = [
            self.state.first_capacity_conflict(job, now_ms),
            self.state.first_limit_conflict(job, now_ms),
        ];
        let first = conflicts.into_iter().flatten().min_by_key(|deadline| deadline.at_ms);
        let deadline = first.map(|first| Deadline { at_ms: first.at_ms.max(promised_ms), ..first });
        self.set_deadline(id, deadline);
    }

    /// Recomputes the deadlines that a reservation caused, after it has changed or ended.
    pub(crate) fn recompute_deadlines_for(&mut self, reservation: JobId) {
        for id in self.state.jobs_ending_for(reservation).collect::<Vec<_>>() {
            self.extend_deadline_if_possible(id);
        }
    }

    pub(crate) fn extend_deadline_if_possible(&mut self, id: JobId) {
        if let Some(deadline) = self.state.jobs[&id].deadline() {
            self.recompute_deadline(id, deadline.at_ms);
        }
    }

    /// Preempts a job whose deadline has arrived, unless other jobs have since freed enough
    /// capacity.
    pub(crate) fn enforce_deadline(&mut self, id: JobId) {
        self.extend_deadline_if_possible(id);
        let now_ms = self.stamp.at.as_millisecond();
        if let Some(deadline) = self.state.jobs[&id].deadline().filter(|one| one.at_ms <= now_ms) {
            self.stop(id, StopReason::Preempt { by: deadline.reservation });
        }
    }
}
