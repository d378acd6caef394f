//! Answers queries about a job's stacks, and picks the few rows that go into its analysis.

use std::collections::BTreeMap;
use std::sync::Arc;

use anthill_protocol::api::stacks::{
    FileRow, FunctionRow, MpiCallRow, STACKS_EXPIRED, Snapshot, StackReport, StackSelection,
};
use anthill_protocol::api::view::Analysis;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::attempt_profile::TimelineEvent;
use anthill_protocol::job::stacks::{SnapshotTrigger, WallTime};
use anthill_protocol::job::{JobRecord, NodeShare};
use anthill_protocol::rpc::request::ApiError;
use anthill_protocol::units::{format_duration, format_ranges};
use anthill_protocol::{AttemptId, JobId, Name};
use anthill_stacks::{CpuUse, Diagnosis, StackProfile};
use jiff::{SignedDuration, Timestamp};

use super::merge::merge_encoded;
use super::{JobStacks, NodeAnswers, StackProfiles, has_sent_final, is_lost, shares_of};
use crate::error::HistoryError;

/// The most functions, files and MPI calls in a job's analysis.
const MAX_OVERVIEW_ROWS: usize = 10;
/// The most groups in each snapshot of a job's analysis.
const MAX_OVERVIEW_GROUPS: usize = 32;
/// If a node's stacks miss more than this much of its run, the report says which period they cover.
const MAX_UNCOVERED: SignedDuration = SignedDuration::from_secs(30);
const MAX_PERIOD_NOTES: usize = 4;

#[derive(Debug, thiserror::Error)]
pub enum StackError {
    #[error("job {job} has no stacks for rank {rank}; {}", describe_ranks(ranks))]
    NoSuchRank { job: JobId, rank: u32, ranks: Vec<u32> },
    #[error("job {0} is not running yet, so it has no stacks to show")]
    NotStarted(JobId),
    #[error(
        "job {0} has ended, and has no snapshot of a stall or of a time-out; \
         `anthill profile {0}` shows where its time went"
    )]
    NoSnapshot(JobId),
    #[error("the call stacks of job {0} have been deleted, to make room for newer jobs' stacks")]
    Expired(JobId),
    #[error("no node of job {0} sent its stacks; the job may be starting or ending")]
    NoAnswer(JobId),
    #[error("a reservation has no call stacks; name a job that runs in it")]
    Reservation,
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
    if job.id.is_reservation() {
        "A reservation has no call stacks. Each job that runs in it has its own."
    } else if job.origin.is_some() {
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

/// Returns a note for each node whose final stacks cover only part of its run. This happens, for
/// example, when several watcher processes followed one Slurm job on that node.
fn partial_periods(shares: &[NodeShare], profile: &StackProfile) -> Vec<String> {
    let periods = BTreeMap::from_iter(profile.periods());
    let note = |share: &NodeShare| {
        let outcome = share.outcome.as_ref().filter(|outcome| outcome.has_stack_profile)?;
        let started_at = outcome.started_at?;
        let period = periods.get(&share.node)?;
        let run = outcome.ended_at.duration_since(started_at);
        let [from, to] = [period.start, period.end]
            .map(|at| at.duration_since(started_at).max(SignedDuration::ZERO));
        (run - (to - from) > MAX_UNCOVERED).then(|| {
            let [from, to, run] = [from, to, run].map(|it| format_duration(it.as_secs_f64()));
            format!("The stacks from {} cover only {from} to {to} of its run of {run}.", share.node)
        })
    };
    shares.iter().filter_map(note).take(MAX_PERIOD_NOTES).collect()
}

/// A single-task job that started no ranks counts as rank 0 itself, as it does in its analysis.
fn with_implied_rank(job: &JobRecord, mut snapshot: Snapshot) -> Snapshot {
    let is_single_task = matches!(job.shares[..], [NodeShare { tasks: 1, .. }]);
    if is_single_task && snapshot.groups.iter().all(|group| group.ranks.is_empty()) {
        snapshot.groups.iter_mut().for_each(|group| group.ranks.push(0));
    }
    snapshot
}

impl JobStacks {
    pub(crate) fn have_expired(&self) -> bool {
        self.notes == [STACKS_EXPIRED]
    }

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

    fn report(
        &self,
        job: JobId,
        selection: StackSelection,
        timeline: &[TimelineEvent],
    ) -> Result<StackReport, StackError> {
        let mut report = self.profile.report(&selection, timeline);
        match (selection.rank, &report.choices.ranks[..]) {
            _ if self.have_expired() => {}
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
    async fn overview(&self, stacks: Arc<JobStacks>) -> Overview {
        if let Some(overview) = stacks.overview.get() {
            return overview.clone();
        }
        self.reads.run(move || stacks.overview.get_or_init(|| stacks.overview()).clone()).await
    }

    /// The figures from which findings are made.
    pub(crate) async fn diagnosis(&self, stacks: Arc<JobStacks>) -> Arc<Diagnosis> {
        self.overview(stacks).await.diagnosis
    }

    pub(crate) async fn cpu_use(
        &self,
        stacks: Arc<JobStacks>,
        cut_off: Option<Timestamp>,
    ) -> CpuUse {
        self.reads.run(move || stacks.profile.cpu_use(cut_off)).await
    }

    /// Fills in the fields of an analysis that come from the stacks.
    pub(crate) async fn fill_in(&self, analysis: &mut Analysis, stacks: Arc<JobStacks>) {
        let Overview { wall_time, functions, files, mpi_calls, snapshots, .. } =
            self.overview(stacks).await;
        analysis.wall_time = wall_time;
        analysis.functions = functions;
        analysis.files = files;
        analysis.mpi_calls = mpi_calls;
        analysis.snapshots = snapshots;
    }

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
        let partial = partial_periods(shares_of(job, attempt), &stacks.profile);
        let mut report =
            self.reads.run(move || stacks.report(attempt.job, selection, &timeline)).await?;
        report.notes.extend(partial);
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
        if stacks.as_ref().is_some_and(|stacks| stacks.have_expired()) {
            return Err(StackError::Expired(job.id));
        }
        let last = self.reads.run(move || stacks?.kept_snapshots().pop()).await;
        last.map(|last| with_implied_rank(job, last)).ok_or(StackError::NoSnapshot(job.id))
    }

    /// Merges the snapshots that a running job's nodes have just taken. A checkpoint never stands in
    /// for a silent node, since its snapshot would pass for the present.
    pub async fn current_snapshot(
        &self,
        job: &JobRecord,
        answers: NodeAnswers,
    ) -> Result<Snapshot, StackError> {
        let shifts = self.queries.clock_shifts(job);
        let snapshot = self.merges.run(move || {
            let parts = answers.into_iter().filter_map(|(node, profile)| Some((node, profile?)));
            let snapshots = merge_encoded(parts, &shifts)?.0.snapshots();
            snapshots.into_iter().rfind(|snapshot| snapshot.trigger == SnapshotTrigger::Request)
        });
        let mut snapshot = snapshot.await.ok_or(StackError::NoAnswer(job.id))?;
        let running = job.shares.iter().filter(|share| share.outcome.is_none());
        let absent = running.map(|share| &share.node).filter(|it| !snapshot.nodes.contains(it));
        let absent: Vec<Name> = absent.cloned().collect();
        if !absent.is_empty() {
            snapshot.notes.push(format!("No stacks came from {}.", hosts::abbreviate(&absent)));
        }
        Ok(with_implied_rank(job, snapshot))
    }
}
