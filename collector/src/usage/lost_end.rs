//! Ends a lost job at its last sample.
//!
//! When a job's node dies or a recovery loses the job, its real end is unknown. The job is first
//! recorded as ending when that was noticed, which can be days too late. The nodes' outcomes keep
//! that time, and only the job's own end is moved.

use std::ops::Range;

use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::telemetry::downsampled::DownsampledSeries;
use anthill_protocol::telemetry::metric;
use jiff::Timestamp;

use super::UsageReporter;
use crate::error::Result;
use crate::profile::summary::FINDING_POINTS;

fn was_lost(job: &JobRecord) -> bool {
    let is_lost = |share: &NodeShare| share.outcome.as_ref().is_some_and(|end| end.is_lost());
    // An external job's end does not depend on its processes.
    !job.is_external() && job.shares.iter().all(is_lost)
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
    /// If the job was lost, ends it at its last sample, or at its start if it has none.
    /// Nothing changes until its summary is stored, because more samples may arrive until then.
    pub(super) async fn correct_lost_end(&self, job: &mut JobRecord) -> Result<()> {
        let Some((start, old_end)) = job.started_at.zip(job.ended_at) else { return Ok(()) };
        if !was_lost(job) || job.uncorrected_end().is_some() {
            return Ok(());
        }
        let summary = self.profiles.stored_summary(job).await?;
        let Some(summary) = summary.filter(|it| it.downsampled.incomplete.is_none()) else {
            return Ok(());
        };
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
        let sampled_at = last.and_then(|seconds| Timestamp::from_second(seconds.end - 1).ok());
        let end = sampled_at.map_or(start, |at| at.max(start));
        if end < old_end {
            end_earlier(job, old_end, end);
        }
        Ok(())
    }
}
