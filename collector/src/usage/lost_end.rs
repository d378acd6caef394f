//! Ends a lost job at its last sample, or at the last end that one of its nodes reported.
//!
//! When a job's first node dies or a recovery loses the job, its real end is unknown. The job is first
//! recorded as ending when that was noticed, which can be days too late. The nodes' outcomes keep
//! that time, and only the job's own end is moved.

use std::ops::Range;

use anthill_protocol::job::{JobRecord, NodeShare, PastAttempt};
use anthill_protocol::telemetry::downsampled::DownsampledSeries;
use anthill_protocol::telemetry::metric;
use jiff::Timestamp;

use super::UsageReporter;
use crate::error::Result;
use crate::profile::summary::{FINDING_POINTS, Summary};

/// Whether the job's end is still the time at which the loss of its first node was noticed.
fn needs_correction(job: &JobRecord) -> bool {
    let first = job.shares.first().and_then(|share| share.outcome.as_ref());
    // An external job's end does not depend on its processes.
    !job.is_external() && first.is_some_and(|end| end.is_lost()) && job.uncorrected_end().is_none()
}

/// The seconds that are covered by the last point at which the job has a sample.
fn last_sampled_point(series: &DownsampledSeries) -> Option<Range<i64>> {
    let tracks = [metric::CPU_USED, metric::MEMORY_USED].map(|one| series.tracks.get(one.name));
    let lasts = tracks.into_iter().filter_map(|track| track?.max.iter().rposition(Option::is_some));
    lasts.max().map(|point| series.second(point)..series.second(point + 1))
}

/// Moves a job's end back to `end`, and takes the time after that out of its suspensions.
fn end_earlier(job: &mut JobRecord, old_end: Timestamp, end: Timestamp) {
    for (from, to) in job.suspensions() {
        let cut = to.unwrap_or(old_end).min(old_end).duration_since(from.max(end));
        job.suspended_ms = (job.suspended_ms - cut.as_millis().max(0) as i64).max(0);
    }
    job.ended_at = Some(end);
}

impl UsageReporter {
    /// Corrects the end of a job whose first node was lost. Nothing changes until its summary is
    /// stored, because more samples may arrive until then.
    pub(super) async fn correct_lost_end(&self, job: &mut JobRecord) -> Result<()> {
        let Some(old_end) = job.ended_at.filter(|_| needs_correction(job)) else { return Ok(()) };
        let Some(summary) = self.profiles.stored_summary(job).await? else { return Ok(()) };
        let summary = self.profiles.realigned(job, summary).await?;
        if let Some(end) = self.earlier_end(job, &summary).await? {
            end_earlier(job, old_end, end);
        }
        Ok(())
    }

    /// Does the same for an attempt that was requeued. `attempt` is `past` in the form of a job.
    pub(super) async fn correct_past_end(
        &self,
        past: &mut PastAttempt,
        attempt: &JobRecord,
        summary: &Summary,
    ) -> Result<()> {
        if needs_correction(attempt)
            && let Some(end) = self.earlier_end(attempt, summary).await?
        {
            // Only the total of its suspensions is kept. If the attempt was suspended when it was
            // lost, that total covers all the time that is cut.
            let cut_ms = past.ended_at.duration_since(end).as_millis() as i64;
            if past.suspended_ms >= cut_ms {
                past.suspended_ms -= cut_ms;
            }
            past.ended_at = end;
        }
        Ok(())
    }

    /// The later of the job's last sample and the ends on its surviving nodes, if that is before
    /// its recorded end. A lack of samples proves nothing, since a wrong clock may have hidden them.
    async fn earlier_end(&self, job: &JobRecord, summary: &Summary) -> Result<Option<Timestamp>> {
        let Some((start, old_end)) = job.started_at.zip(job.ended_at) else { return Ok(None) };
        if summary.downsampled.incomplete.is_some() {
            return Ok(None);
        }
        let mut last = last_sampled_point(&summary.downsampled);
        // A point of the summary can cover hours, so narrow it down for as long as samples allow.
        while let Some(seconds) = last.clone() {
            let grid = self.profiles.grid(seconds.clone(), FINDING_POINTS);
            if grid.interval >= seconds.end.abs_diff(seconds.start) {
                break;
            }
            let finer = self.profiles.read_summary(job, grid).await?.downsampled;
            let finer = last_sampled_point(&finer).filter(|_| finer.incomplete.is_none());
            let Some(finer) = finer else { break };
            last = Some(finer);
        }
        let reported_end = |share: &NodeShare| {
            let end = share.outcome.as_ref().filter(|end| !end.is_lost())?;
            Some(end.ended_at.as_second().saturating_sub(summary.clock_shifts.of(&share.node)))
        };
        let sampled = last.map(|seconds| seconds.end - 1);
        let latest = job.shares.iter().filter_map(reported_end).chain(sampled).max();
        let end = latest.and_then(|second| Timestamp::from_second(second).ok());
        Ok(end.map(|end| end.max(start)).filter(|end| *end < old_end))
    }
}
