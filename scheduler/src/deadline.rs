//! The time by which a running job must end, because a reservation needs its room or its owner's
//! limits.
//!
//! A job with no time limit gets one when it starts ahead of a distant reservation, and any job
//! can get one from maintenance. Only maintenance ever brings a deadline forward.

use anthill_protocol::JobId;
use anthill_protocol::job::JobRecord;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::booked_load::Limited;
use crate::calendar::{LEAD_MS, Stay};
use crate::change::Change;
use crate::need::Amount;
use crate::state::Stop;
use crate::{Job, Plan, Scheduler};

/// A job with no time limit does not start on room that is booked within this time.
pub(crate) const MIN_RUN_MS: i64 = 3600 * 1000;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub struct Deadline {
    pub(crate) at_ms: i64,
    pub reservation: JobId,
}

impl Deadline {
    fn before(reservation: JobId, begins_ms: i64) -> Self {
        Self { at_ms: begins_ms - LEAD_MS, reservation }
    }

    pub fn at(&self) -> Timestamp {
        Timestamp::from_millisecond(self.at_ms).unwrap_or(Timestamp::MAX)
    }
}

/// How long a job with no time limit must be sure to have before it starts. A job that has been
/// cut short needs twice what it had, or a daily reservation could have it start over for ever.
pub(crate) fn min_run_ms(job: &JobRecord) -> i64 {
    let earlier = job.earlier.iter().map(|one| one.ended_at.duration_since(one.started_at));
    earlier.map(|ran| 2 * ran.as_millis() as i64).fold(MIN_RUN_MS, i64::max)
}

impl Plan {
    /// Leaves out the jobs that could start only with a deadline.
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
    /// The first reservation that would lack room if the job ran to its time limit.
    pub(crate) fn first_room_conflict(&self, job: &Job, now_ms: i64) -> Option<Deadline> {
        let conflicts = job.record.shares.iter().filter_map(|share| {
            let node = self.nodes.get(&share.node).filter(|node| !node.bookings.is_empty())?;
            let own = node.holdings.get(&job.record.id)?;
            let until_ms = if own.is_suspended { own.until_ms } else { job.limit_ends_at_ms() };
            let stay = Stay::until(until_ms, own.yields);
            node.booked(now_ms, None).into_iter().find_map(|(at_ms, booked)| {
                let kept = stay.keeps(own.amount, at_ms);
                let others: Amount = node.kept_at(at_ms) - own.kept_at(at_ms);
                kept.relieves(node.offered() - booked - others - kept).then_some(())?;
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

    /// The first of its owners' reservations that a job with no time limit would take past a limit.
    fn first_limit_conflict(&self, job: &Job, now_ms: i64) -> Option<Deadline> {
        let JobRecord { id, user, resources, .. } = &job.record;
        resources.time_seconds.is_none().then_some(())?;
        let owners = Limited::pair(&user.name, &resources.account);
        let own = self.charged_reservations().filter(|(who, _)| owners.contains(who));
        let size = (job.held_cpus(), job.held_gpus());
        let loads = self.booked_loads(own, Some(*id), now_ms).into_iter();
        let excesses = loads
            .filter_map(|(who, load)| load.first_excess(&self.allowance_for(who), size, i64::MAX));
        let (_, peak) = excesses.min_by_key(|(_, peak)| peak.at_ms)?;
        Some(Deadline::before(peak.reservation, peak.at_ms))
    }

    /// The jobs whose deadline is for this reservation.
    pub(crate) fn jobs_ending_for(&self, reservation: JobId) -> impl Iterator<Item = JobId> {
        let all = (reservation, JobId::new(0))..=(reservation, JobId::LAST);
        self.deadlines.range(all).map(|&(_, job)| job)
    }
}

impl Change<'_> {
    pub(crate) fn set_deadline(&mut self, id: JobId, deadline: Option<Deadline>) {
        let Some(run) = self.run(id).filter(|run| run.deadline != deadline) else { return };
        if let Some(old) = std::mem::replace(&mut run.deadline, deadline) {
            self.state.deadlines.remove(&(old.reservation, id));
        }
        self.state.deadlines.extend(deadline.map(|new| (new.reservation, id)));
        let job = &self.state.jobs[&id];
        if !job.is_stopping() {
            let until_ms = job.ends_at_ms();
            self.on_nodes(id, |holding| {
                if !holding.is_suspended {
                    holding.until_ms = until_ms;
                }
            });
        }
    }

    /// Gives the job the latest deadline that the reservations allow, or none, but no earlier one
    /// than it has been promised.
    pub(crate) fn review_deadline(&mut self, id: JobId, promised_ms: i64) {
        let now_ms = self.stamp.at.as_millisecond();
        let job = &self.state.jobs[&id];
        let conflicts = [
            self.state.first_room_conflict(job, now_ms),
            self.state.first_limit_conflict(job, now_ms),
        ];
        let first = conflicts.into_iter().flatten().min_by_key(|deadline| deadline.at_ms);
        let deadline = first.map(|first| Deadline { at_ms: first.at_ms.max(promised_ms), ..first });
        self.set_deadline(id, deadline);
    }

    /// For a reservation that has been changed or is over.
    pub(crate) fn review_deadlines_for(&mut self, reservation: JobId) {
        for id in self.state.jobs_ending_for(reservation).collect::<Vec<_>>() {
            self.renew_deadline(id);
        }
    }

    fn renew_deadline(&mut self, id: JobId) {
        if let Some(deadline) = self.state.jobs[&id].deadline() {
            self.review_deadline(id, deadline.at_ms);
        }
    }

    /// Preempts a job whose deadline has come, unless other jobs have since left enough room.
    pub(crate) fn enforce_deadline(&mut self, id: JobId) {
        self.renew_deadline(id);
        let now_ms = self.stamp.at.as_millisecond();
        if let Some(deadline) = self.state.jobs[&id].deadline().filter(|one| one.at_ms <= now_ms) {
            self.stop(id, Stop::Preempt { by: deadline.reservation });
        }
    }
}
