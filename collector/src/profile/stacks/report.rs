//! Answers queries about a job's stacks, and picks the few rows that go into its analysis.

use std::sync::Arc;

use anthill_protocol::api::stacks::{
    FileRow, FunctionRow, MpiCallRow, Snapshot, StackReport, StackSelection,
};
use anthill_protocol::api::view::Analysis;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::attempt_profile::TimelineEvent;
use anthill_protocol::job::stacks::{SnapshotTrigger, WallTime};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::format_ranges;
use anthill_protocol::{AttemptId, JobId, Name};
use anthill_stacks::Diagnosis;
use anthill_transport::blocking::run_blocking;

use super::merge::merge_encoded;
use super::{JobStacks, NodeAnswers, StackProfiles, has_sent_final, is_lost};
use crate::error::HistoryError;

/// The most functions, files and MPI calls in a job's analysis.
const MAX_OVERVIEW_ROWS: usize = 10;
/// The most groups in each snapshot of a job's analysis.
const MAX_OVERVIEW_GROUPS: usize = 32;

#[derive(Debug, thiserror::Error)]
pub enum StackError {
    #[error("job {job} has no stacks for rank {rank}; {}", describe_ranks(ranks))]
    NoSuchRank { job: JobId, rank: u32, ranks: Vec<u32> },
    #[error("job {0} is not running yet, so it has no stacks to show")]
    NotStarted(JobId),
    #[error(
        "job {0} has ended, and no snapshot was kept because it neither stalled nor timed out; \
         `anthill profile {0}` shows where its time went"
    )]
    NoSnapshot(JobId),
    #[error("no node of job {0} sent its stacks; the job may be starting or ending")]
    NoAnswer(JobId),
    #[error(transparent)]
    History(#[from] HistoryError),
}

fn describe_ranks(ranks: &[u32]) -> String {
    match ranks {
        [] => "it has no ranks".into(),
        [only] => format!("its only rank is {only}"),
        _ => format!("its ranks are {}", format_ranges(ranks)),
    }
}

impl From<StackError> for ApiError {
    fn from(error: StackError) -> Self {
        match error {
            StackError::History(error) => error.into(),
            StackError::NoAnswer(_) => Self::NotNow(error.to_string()),
            _ => Self::Invalid(error.to_string()),
        }
    }
}

/// The part of a job's analysis that comes from its stacks.
#[derive(Clone)]
pub(super) struct Overview {
    wall_time: Option<WallTime>,
    functions: Vec<FunctionRow>,
    files: Vec<FileRow>,
    mpi_calls: Vec<MpiCallRow>,
    snapshots: Vec<Snapshot>,
    diagnosis: Arc<Diagnosis>,
}

fn top<Row>(rows: Vec<Row>) -> Vec<Row> {
    rows.into_iter().take(MAX_OVERVIEW_ROWS).collect()
}

fn why_no_stacks(job: &JobRecord) -> &'static str {
    if job.origin.is_some() {
        "The job was imported, so it has no call stacks."
    } else if job.array.is_some() {
        "An array has no call stacks of its own. Each of its tasks has them."
    } else if job.shares.is_empty() {
        "The job has not run, so it has no call stacks."
    } else if !job.state.is_finished() {
        "No call stacks have arrived from the job's nodes yet."
    } else if job.shares.iter().any(is_lost) {
        "The job has no call stacks, because its node was lost before it had sent any."
    } else if job.shares.iter().any(has_sent_final) {
        "The job's call stacks are on no collector that answers."
    } else {
        "The job has no call stacks. It was too short to be sampled, or it ran under a release of \
         Anthill that recorded none."
    }
}

impl JobStacks {
    /// The snapshots that were taken at a stall or a time-out, oldest first.
    fn kept_snapshots(&self) -> Vec<Snapshot> {
        let mut snapshots = self.profile.snapshots();
        snapshots.retain(|snapshot| snapshot.trigger != SnapshotTrigger::Request);
        snapshots
    }

    fn overview(&self) -> Overview {
        let report = self.profile.report(&StackSelection::default(), &[]);
        let mut snapshots = self.kept_snapshots();
        for snapshot in &mut snapshots {
            let omitted = snapshot.groups.drain(MAX_OVERVIEW_GROUPS.min(snapshot.groups.len())..);
            snapshot.omitted_threads += omitted.map(|group| group.thread_count).sum::<usize>();
        }
        Overview {
            wall_time: Some(report.wall_time).filter(|time| time.total() > 0.0),
            functions: top(report.functions),
            files: top(report.files),
            mpi_calls: top(report.mpi_calls),
            snapshots,
            diagnosis: self.profile.diagnose(report.wall_time).into(),
        }
    }

    /// The figures from which findings are made.
    pub(crate) async fn diagnosis(self: Arc<Self>) -> Arc<Diagnosis> {
        run_blocking(move || self.overview.get_or_init(|| self.overview()).diagnosis.clone()).await
    }

    /// Fills in the fields of an analysis that come from the stacks.
    pub(crate) async fn add_to(self: Arc<Self>, analysis: &mut Analysis) {
        let Overview { wall_time, functions, files, mpi_calls, snapshots, .. } =
            run_blocking(move || self.overview.get_or_init(|| self.overview()).clone()).await;
        analysis.wall_time = wall_time;
        analysis.functions = functions;
        analysis.files = files;
        analysis.mpi_calls = mpi_calls;
        analysis.snapshots = snapshots;
    }

    fn report(
        &self,
        job: JobId,
        selection: StackSelection,
        timeline: &[TimelineEvent],
    ) -> Result<StackReport, StackError> {
        let mut report = self.profile.report(&selection, timeline);
        match (selection.rank, &report.choices.ranks[..]) {
            // A job that started no ranks is shown as rank 0 on its page.
            (Some(0), []) => {
                return self.report(job, StackSelection { rank: None, ..selection }, timeline);
            }
            (Some(rank), ranks) if !ranks.contains(&rank) => {
                return Err(StackError::NoSuchRank { job, rank, ranks: ranks.to_vec() });
            }
            _ => {}
        }
        report.notes.extend(self.notes.iter().cloned());
        Ok(report)
    }
}

impl StackProfiles {
    /// Reports on the stacks of a job's last attempt. If that attempt has none, as when the job was
    /// requeued a moment ago, the report is on the attempt before it.
    pub(crate) async fn report(
        &self,
        job: &JobRecord,
        mut stacks: Option<Arc<JobStacks>>,
        selection: StackSelection,
        timeline: Vec<TimelineEvent>,
    ) -> Result<StackReport, StackError> {
        let mut attempt = job.attempt_id();
        if stacks.is_none() && attempt.number > 1 {
            attempt = AttemptId { number: attempt.number - 1, ..attempt };
            stacks = self.stored_attempt(job, attempt).await?;
        }
        let Some(stacks) = stacks else {
            let notes = vec![why_no_stacks(job).into()];
            return Ok(StackReport { clock: selection.clock, notes, ..StackReport::default() });
        };
        let mut report =
            run_blocking(move || stacks.report(attempt.job, selection, &timeline)).await?;
        if attempt != job.attempt_id() || job.shares.is_empty() {
            let number = attempt.number;
            report.notes.push(format!("These stacks are from attempt {number}, before a requeue."));
        }
        Ok(report)
    }

    /// The last snapshot that was kept of a job that is not running.
    pub async fn last_snapshot(&self, job: &JobRecord) -> Result<Snapshot, StackError> {
        if !job.state.is_finished() {
            return Err(StackError::NotStarted(job.id));
        }
        let stacks = self.stored(job).await?;
        let last = run_blocking(move || stacks?.kept_snapshots().pop()).await;
        last.ok_or(StackError::NoSnapshot(job.id))
    }

    /// Merges the snapshots that a running job's nodes have just taken. A checkpoint never stands in
    /// for a silent node, since its snapshot would pass for the present.
    pub async fn current_snapshot(
        &self,
        job: &JobRecord,
        answers: NodeAnswers,
    ) -> Result<Snapshot, StackError> {
        let _permit = self.merges.acquire().await;
        let snapshot = run_blocking(move || {
            let parts = answers.into_iter().filter_map(|(node, profile)| Some((node, profile?)));
            let snapshots = merge_encoded(parts)?.0.snapshots();
            snapshots.into_iter().rfind(|snapshot| snapshot.trigger == SnapshotTrigger::Request)
        });
        let mut snapshot = snapshot.await.ok_or(StackError::NoAnswer(job.id))?;
        let running = job.shares.iter().filter(|share| share.outcome.is_none());
        let absent = running.map(|share| &share.node).filter(|it| !snapshot.nodes.contains(it));
        let absent: Vec<Name> = absent.cloned().collect();
        if !absent.is_empty() {
            snapshot.notes.push(format!("No stacks came from {}.", hosts::abbreviate(&absent)));
        }
        Ok(snapshot)
    }
}
