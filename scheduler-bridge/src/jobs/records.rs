//! Finds a job's newest record, wherever it is: in the replicated state, in this collector's
//! history, or at a peer.

use std::sync::Arc;

use anthill_collector::Records;
use anthill_consensus::raft::Consensus;
use anthill_protocol::JobId;
use anthill_protocol::job::{JobRecord, JobState, LOST_IN_RECOVERY, Outcome};
use anthill_protocol::rpc::request::ApiError;
use anthill_scheduler::Reservation;
use jiff::{SignedDuration, Timestamp};

/// When a started job's time limit runs out. An array's limit applies only to each of its tasks.
fn limit_ends_at(job: &JobRecord) -> Option<Timestamp> {
    let limit = job.resources.time_seconds.filter(|_| job.array.is_none())?;
    let limit_ms = i64::try_from(limit).ok()?.checked_mul(1000)?;
    let span = SignedDuration::from_millis(limit_ms.checked_add(job.suspended_ms)?);
    job.started_at?.checked_add(span).ok()
}

/// Returns the record as ended by the recovery that began `epoch`, or by its time limit if that
/// came first. An epoch's number is the Unix time at which it began. History later moves the end
/// back to the job's last sample.
pub(crate) fn ended_by_recovery(mut job: JobRecord, epoch: u64) -> JobRecord {
    let recovered_at = Timestamp::from_second(epoch as i64).unwrap_or(job.submitted_at);
    let ended_at = job.started_at.map_or(recovered_at, |start| start.max(recovered_at));
    if let Some(since) = job.suspended_at() {
        job.suspended_ms += ended_at.duration_since(since).as_millis().max(0) as i64;
    }
    let ended_at = limit_ends_at(&job).map_or(ended_at, |limit| limit.min(ended_at));
    for share in job.shares.iter_mut().filter(|share| share.outcome.is_none()) {
        share.outcome =
            Some(Outcome::unmeasured(JobState::NodeFail, LOST_IN_RECOVERY, ended_at).into());
    }
    job.state = JobState::NodeFail;
    job.reason = Some(LOST_IN_RECOVERY.into());
    job.ended_at = Some(ended_at);
    job
}

/// Finds job records, without checking who asks.
pub(crate) struct JobLookup {
    pub(crate) consensus: Arc<Consensus>,
    pub(crate) history: Arc<Records>,
}

impl JobLookup {
    /// Returns the newest record of a job from the replicated state or history. A job leaves the
    /// state only once two collectors have its final record, but this collector may not be one of
    /// them yet.
    pub(crate) async fn find_record(&self, id: JobId) -> Result<Option<JobRecord>, ApiError> {
        let current = self.consensus.record(id);
        let stored = self.history.job(id).await?;
        Ok(self.newest_record(id, current, stored).await)
    }

    /// Like [`Self::find_record`] for each id, but much faster.
    pub(crate) async fn find_records(
        &self,
        ids: Vec<JobId>,
    ) -> Result<Vec<Option<JobRecord>>, ApiError> {
        let current: Vec<_> = ids.iter().map(|&id| (id, self.consensus.record(id))).collect();
        let stored = self.history.jobs_by_id(ids).await?;
        let mut records = Vec::new();
        for ((id, current), stored) in current.into_iter().zip(stored) {
            records.push(self.newest_record(id, current, stored).await);
        }
        Ok(records)
    }

    /// Chooses between a job's records in the replicated state and in history, and looks further if
    /// neither is certain to be the newest.
    async fn newest_record(
        &self,
        id: JobId,
        current: Option<JobRecord>,
        stored: Option<JobRecord>,
    ) -> Option<JobRecord> {
        let is_current = current.is_some();
        let newest = |records: [Option<JobRecord>; 2]| {
            records.into_iter().flatten().max_by_key(|record| record.revision)
        };
        let record = newest([current, stored]);
        if is_current || record.as_ref().is_some_and(|record| record.state.is_finished()) {
            return record;
        }
        let booked = self.consensus.scheduler().reservations().get(&id).map(Reservation::record);
        if booked.as_ref().is_some_and(|booked| booked.started_at.is_none() || record.is_none()) {
            return booked;
        }
        let record = newest([record, self.history.job_from_peers(id).await]);
        record.map(|record| self.fail_if_lost(record))
    }

    /// Marks an unfinished record as failed if a recovery lost the job. A recovery renews the
    /// record of every job that it keeps, so a record from an earlier epoch will never get an end.
    pub(crate) fn fail_if_lost(&self, record: JobRecord) -> JobRecord {
        let epoch = self.consensus.state().settings.revision.epoch;
        if record.state.is_finished() || record.revision.epoch >= epoch {
            return record;
        }
        ended_by_recovery(record, epoch)
    }

    /// Replaces ids in the form that Slurm's users know, such as `12_3`, with the ids of Anthill's
    /// records.
    pub(crate) async fn resolve_aliases(&self, ids: &mut [JobId]) -> Result<(), ApiError> {
        for id in ids.iter_mut().filter(|id| id.index().is_some()) {
            let current = {
                let scheduler = self.consensus.scheduler();
                if scheduler.jobs().contains_key(id) {
                    continue;
                }
                let followed = scheduler.slurm_mirror().map(|_| scheduler.jobs().values());
                let mut records = followed.into_iter().flatten().map(|job| &job.record);
                records.find(|job| job.alias() == Some(*id)).map(|job| job.id)
            };
            *id = current.or(self.history.resolve_alias(*id).await?).unwrap_or(*id);
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use anthill_protocol::User;
    use anthill_protocol::job::resources::Resources;

    use super::*;

    #[test]
    fn a_lost_job_ends_at_the_recovery_or_at_its_time_limit_if_that_is_earlier() {
        let start = Timestamp::from_second(1000).unwrap();
        for (time_seconds, recovered_at, ended_at) in
            [(Some(60), 1069, 1069), (Some(60), 1071, 1070), (None, 9000, 9000)]
        {
            let user = User { name: "u1".into(), uid: 1 };
            let resources = Resources { time_seconds, ..Resources::default() };
            let job = JobRecord {
                state: JobState::Running,
                started_at: Some(start),
                suspended_ms: 10_000,
                ..JobRecord::new(JobId::new(1), user, resources.into(), start)
            };
            let ended = ended_by_recovery(job, recovered_at);
            assert_eq!(ended.ended_at.map(Timestamp::as_second), Some(ended_at));
        }
    }
}
