//! Ends a lost attempt at the last sign that it was running.
//!
//! When a job's first node dies or a recovery loses the job, its real end is unknown. The job is first
//! recorded as ending when that was noticed, which can be days too late. The nodes' outcomes keep
//! that time, and only the attempt's own end is moved. The end is moved back at once, and forward
//! again if a node that was only cut off delivers later samples.

use std::ops::Range;

use anthill_protocol::JobId;
use anthill_protocol::job::{JobRecord, NodeShare, PastAttempt};
use anthill_protocol::telemetry::downsampled::DownsampledSeries;
use anthill_protocol::telemetry::metric;
use jiff::{SignedDuration, Timestamp};

use super::UsageReporter;
use crate::error::Result;
use crate::profile::summary::{FINDING_POINTS, Summary};
use crate::storage::segment::Resolution;

/// Whether the job's end is unknown. An external job's end does not depend on its processes.
fn has_lost_end(job: &JobRecord) -> bool {
    let first = job.shares.first().and_then(|share| share.outcome.as_ref());
    !job.is_external() && first.is_some_and(|end| end.is_lost())
}

/// One of the job's attempts, in the form of a job.
pub(super) fn as_job(job: &JobRecord, attempt: &PastAttempt) -> JobRecord {
    JobRecord {
        shares: attempt.shares.clone(),
        started_at: Some(attempt.started_at),
        ended_at: Some(attempt.ended_at),
        events: Vec::new(),
        clock_steps: Default::default(),
        ..job.clone()
    }
}

/// The seconds that are covered by the last point at which the job has a sample.
fn last_sampled_point(series: &DownsampledSeries) -> Option<Range<i64>> {
    let tracks = [metric::CPU_USED, metric::MEMORY_USED].map(|one| series.tracks.get(one.name));
    let lasts = tracks.into_iter().filter_map(|track| track?.max.iter().rposition(Option::is_some));
    lasts.max().map(|point| series.second(point)..series.second(point + 1))
}

/// The end to record in place of `current`, for an attempt that last ran at `last_sign`. A corrected
/// end stays before the time when the loss was `noticed`. Otherwise the record would count as
/// uncorrected, and a peer's copy with an earlier end would outrank it.
fn new_end(current: Timestamp, last_sign: Timestamp, noticed: Timestamp) -> Timestamp {
    if last_sign < noticed {
        last_sign
    } else if current < noticed {
        noticed.checked_sub(SignedDuration::from_millis(1)).unwrap_or(current)
    } else {
        current
    }
}

/// Moves a job's end, and keeps only the time before the new end in the total of its suspensions.
fn move_end(job: &mut JobRecord, old_end: Timestamp, end: Timestamp) {
    for (from, to) in job.suspensions() {
        let [before, after] = [old_end, end].map(|until| {
            to.unwrap_or(until).min(until).duration_since(from).as_millis().max(0) as i64
        });
        job.suspended_ms = (job.suspended_ms + after - before).max(0);
    }
    job.ended_at = Some(end);
}

impl UsageReporter {
    /// Corrects the end of a job whose first node was lost. `summary` reaches up to the time when
    /// the loss was noticed.
    pub(super) async fn correct_lost_end(
        &self,
        job: &mut JobRecord,
        summary: &Summary,
    ) -> Result<()> {
        let uncorrected = job.with_uncorrected_end();
        if let Some((current, noticed)) = job.ended_at.zip(uncorrected.ended_at)
            && let Some(last_sign) = self.last_sign(&uncorrected, summary).await?
        {
            move_end(job, current, new_end(current, last_sign, noticed));
        }
        Ok(())
    }

    /// Does the same for an attempt that was requeued. `uncorrected` is `past` in the form of a job.
    pub(super) async fn correct_past_end(
        &self,
        past: &mut PastAttempt,
        uncorrected: &JobRecord,
        summary: &Summary,
    ) -> Result<()> {
        if let Some(noticed) = uncorrected.ended_at
            && let Some(last_sign) = self.last_sign(uncorrected, summary).await?
        {
            // Only the total of its suspensions is kept. If the attempt was suspended when it was
            // lost, that total covers all the time after the last sign, which is therefore not
            // charged anyway.
            let is_free =
                past.suspended_ms as i128 >= noticed.duration_since(last_sign).as_millis();
            past.ended_at =
                new_end(past.ended_at, if is_free { noticed } else { last_sign }, noticed);
        }
        Ok(())
    }

    /// The last second at which the job has a sample.
    async fn last_sample(&self, job: &JobRecord, summary: &Summary) -> Result<Option<i64>> {
        let mut last = last_sampled_point(&summary.downsampled);
        // A point of the summary can cover hours, so narrow it down for as long as samples allow.
        while let Some(seconds) = last.clone() {
            let noticed = job.ended_at.map_or(i64::MAX, |end| end.as_second() + 1);
            let seconds = seconds.start..seconds.end.min(noticed).max(seconds.start + 1);
            let grid = self.profiles.grid(seconds.clone(), FINDING_POINTS);
            if grid.interval >= seconds.end.abs_diff(seconds.start) {
                return Ok(Some(seconds.end - 1));
            }
            let finer = self.profiles.read_summary(job, grid).await?.downsampled;
            let finer = last_sampled_point(&finer).filter(|_| finer.incomplete.is_none());
            let Some(finer) = finer else { return Ok(Some(seconds.end - 1)) };
            last = Some(finer);
        }
        Ok(None)
    }

    /// The second of the last heartbeat from the job's first node, if the node has been silent
    /// since before the loss was noticed.
    fn last_heartbeat(&self, job: &JobRecord) -> Option<i64> {
        let heartbeat = self.mesh.live().heartbeat(&job.shares.first()?.node)?;
        let is_last = !heartbeat.is_fresh() && Some(heartbeat.at) < job.ended_at;
        is_last.then(|| heartbeat.at.as_second())
    }

    /// When a lost job was last known to run: the later of its last sample and the ends on its
    /// surviving nodes. Without samples, the last heartbeat stands in for them, and failing that the
    /// job's start. `None` if samples may exist that cannot be read.
    async fn last_sign(&self, job: &JobRecord, summary: &Summary) -> Result<Option<Timestamp>> {
        let Some(start) = job.started_at.filter(|_| has_lost_end(job)) else { return Ok(None) };
        let are_samples_kept = self.mesh.settings().policy.history;
        let is_complete = summary.downsampled.incomplete.is_none();
        if are_samples_kept && !is_complete {
            return Ok(None);
        }
        let sampled = if is_complete { self.last_sample(job, summary).await? } else { None };
        let has_expired = start.as_second() < self.store.watermarks.get(Resolution::Rollup);
        let unheard = (is_complete && !has_expired).then(|| start.as_second());
        let Some(seen) = sampled.or_else(|| self.last_heartbeat(job)).or(unheard) else {
            return Ok(None);
        };
        let reported_end = |share: &NodeShare| {
            let end = share.outcome.as_ref().filter(|end| !end.is_lost())?;
            Some(end.ended_at.as_second().saturating_sub(summary.clock_shifts.of(&share.node)))
        };
        let latest = job.shares.iter().filter_map(reported_end).fold(seen, i64::max);
        Ok(Timestamp::from_second(latest).ok().map(|end| end.max(start)))
    }

    async fn recorded_attempt(&self, id: JobId, index: usize) -> Result<Option<(JobRecord, i64)>> {
        let Some(job) = self.store.blocking(move |store| store.job(id)).await? else {
            return Ok(None);
        };
        Ok(job.all_attempts().get(index).map(|attempt| {
            let span_ms = attempt.ended_at.duration_since(attempt.started_at).as_millis() as i64;
            (as_job(&job, attempt), span_ms - attempt.suspended_ms)
        }))
    }

    /// How many milliseconds the attempt at `index` of [`JobRecord::all_attempts`] ran for, and
    /// whether that is final. `None` while history knows no more than the queue.
    pub async fn lost_attempt_length(
        &self,
        id: JobId,
        index: usize,
    ) -> Result<Option<(i64, bool)>> {
        let Some((attempt, ran_ms)) = self.recorded_attempt(id, index).await? else {
            return Ok(None);
        };
        if !has_lost_end(&attempt) {
            return Ok(Some((ran_ms, true)));
        }
        let uncorrected = attempt.with_uncorrected_end();
        if !(self.profiles.has_all_samples(&uncorrected) || self.profiles.is_overdue(&uncorrected))
        {
            return Ok(attempt.uncorrected_end().map(|_| (ran_ms, false)));
        }
        self.fill_in_record(id).await?;
        Ok(self.recorded_attempt(id, index).await?.map(|(_, ran_ms)| (ran_ms, true)))
    }
}
