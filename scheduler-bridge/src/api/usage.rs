//! Handles the requests that read jobs' assessments: usage reports, hotspots, and the findings in
//! lists of jobs.

use std::ops::Range;
use std::time::Duration;

use anthill_plugins::Findings;
use anthill_protocol::api::search::ANY_FINDING;
use anthill_protocol::api::usage::{Grouping, Hotspots, PackageAccess, UsageQuery, UsageReport};
use anthill_protocol::api::utilization::{JobSizeQuery, JobSizeRow, Utilization};
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::{JobRecord, JobState};
use anthill_protocol::rpc::request::ApiError;
use jiff::Timestamp;
use tokio::time::{Instant, sleep};

use super::Api;
use crate::auth::caller::Caller;

/// How long after a job's end, or after the collector's start, a request waits for its assessment.
const MAX_ASSESSMENT_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

/// Finds the kind of finding that a user means, whatever its case and separators.
fn finding_kind(typed: &str, kinds: &[String]) -> Option<String> {
    let plain = |text: &str| text.trim().to_ascii_lowercase().replace(['-', ' '], "_");
    let kinds = kinds.iter().map(String::as_str).chain([ANY_FINDING]);
    let mut alike = kinds.filter(|kind| plain(kind) == plain(typed));
    alike.clone().find(|kind| *kind == typed).or(alike.next()).map(Into::into)
}

/// Whether the job was cancelled or timed out. A deadlocked job never ends by itself.
fn was_stopped(job: &JobRecord) -> bool {
    matches!(job.state, JobState::Timeout | JobState::Cancelled)
}

fn is_worth_awaiting(ended_at: Timestamp, now: Timestamp, uptime: Duration) -> bool {
    now.duration_since(ended_at).unsigned_abs().min(uptime) < MAX_ASSESSMENT_WAIT
}

impl Api {
    /// Corrects the spelling of a filter's kind of finding. A kind that no script reports is
    /// refused, since an empty answer would suggest that no job has the fault.
    pub(super) fn resolve_finding(&self, finding: &mut Option<String>) -> Result<(), ApiError> {
        let Some(typed) = finding else { return Ok(()) };
        let scripts = Findings::scripts(&self.mesh.settings().scripts);
        let kinds = Vec::from_iter(scripts.into_iter().map(|script| script.kind));
        *typed = finding_kind(typed, &kinds).ok_or_else(|| {
            let kinds = kinds.join(", ");
            ApiError::Invalid(format!(
                "there is no finding {typed:.70}; write any, or one of {kinds}"
            ))
        })?;
        Ok(())
    }

    /// On a local cluster, gives the jobs that have just ended time to be assessed. A user there
    /// asks about a job the moment that it ends, and may have started the cluster only to ask. A
    /// shared cluster always has such jobs, and a page refreshes itself, so neither waits.
    pub(super) async fn await_assessments(
        &self,
        caller: &Caller,
        is_relevant: fn(&JobRecord) -> bool,
    ) -> Result<(), ApiError> {
        if !self.is_local_cluster || caller.read_only {
            return Ok(());
        }
        let _ = self.publisher.publish().await;
        let asked_at = Timestamp::now();
        let deadline = Instant::now() + MAX_ASSESSMENT_WAIT;
        let is_awaited = |job: &JobRecord| {
            let end = job.ended_at.filter(|end| *end <= asked_at && is_relevant(job));
            end.is_some_and(|end| is_worth_awaiting(end, Timestamp::now(), self.started.elapsed()))
        };
        while Instant::now() < deadline
            && let Some(jobs) = self.history.jobs_being_assessed().await?
            && jobs.iter().any(is_awaited)
        {
            sleep(POLL_INTERVAL).await;
        }
        Ok(())
    }

    pub(super) async fn add_finding_labels(&self, views: &mut [JobView]) -> Result<(), ApiError> {
        let finished = views.iter_mut().filter(|job| job.state.is_finished() && !job.is_private);
        let finished: Vec<&mut JobView> = finished.collect();
        let ids = Vec::from_iter(finished.iter().map(|job| job.id));
        let labels = self.history.finding_labels(ids).await?;
        for (job, labels) in finished.into_iter().zip(labels) {
            job.finding_labels = labels;
        }
        Ok(())
    }

    pub(crate) async fn usage(
        &self,
        caller: &Caller,
        mut query: UsageQuery,
    ) -> Result<UsageReport, ApiError> {
        self.resolve_finding(&mut query.finding)?;
        let is_assessed = |by| matches!(by, Grouping::Application | Grouping::Finding);
        let reads_assessments = query.finding.is_some()
            || query.groupings().iter().any(is_assessed)
            || query
                .extra_tables
                .iter()
                .any(|it| it.requires_finding || it.by.iter().any(is_assessed));
        if reads_assessments {
            self.await_assessments(caller, |_| true).await?;
        } else {
            self.await_assessments(caller, was_stopped).await?;
        }
        query.viewer = self.views.viewer(caller);
        query.package_access = if self.auth.is_admin(caller) {
            PackageAccess::All
        } else {
            PackageAccess::OwnJobs(caller.user.clone())
        };
        self.usage_reporter.report(query, self.live_usage.read().await).await
    }

    /// Everyone may see these totals, as they may see the cluster's timeline.
    pub(crate) async fn utilization(
        &self,
        caller: &Caller,
        period: Range<Timestamp>,
    ) -> Result<Utilization, ApiError> {
        let live = self.live_usage.read().await;
        self.usage_reporter.utilization(period, self.cluster_facts(caller).nodes, live).await
    }

    pub(crate) async fn job_sizes(
        &self,
        caller: &Caller,
        query: JobSizeQuery,
    ) -> Result<Vec<JobSizeRow>, ApiError> {
        let live = self.live_usage.read().await;
        self.usage_reporter.job_sizes(query, self.views.viewer(caller), live).await
    }

    pub(crate) async fn hotspots(
        &self,
        caller: &Caller,
        mut query: UsageQuery,
    ) -> Result<Hotspots, ApiError> {
        self.resolve_finding(&mut query.finding)?;
        self.await_assessments(caller, |_| true).await?;
        self.usage_reporter.hotspots(query, self.live_usage.read().await).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_assessment_is_awaited_for_10_s_after_the_jobs_end_or_the_collectors_start() {
        let waits = |(age, uptime)| {
            let now = Timestamp::from_second(age).unwrap();
            is_worth_awaiting(Timestamp::UNIX_EPOCH, now, Duration::from_secs(uptime))
        };
        assert_eq!([(9, 99), (10, 99), (99, 9), (99, 10)].map(waits), [true, false, true, false]);
    }

    #[test]
    fn a_kind_of_finding_is_found_as_people_type_it() {
        let kinds = ["idle_cpus", "old-mpi", "old_mpi"].map(String::from);
        for (typed, kind) in [(" Idle CPUs", "idle_cpus"), ("old_mpi", "old_mpi"), ("ANY", "any")] {
            assert_eq!(finding_kind(typed, &kinds).unwrap(), kind);
        }
        assert_eq!(finding_kind("idle", &kinds), None);
    }
}
