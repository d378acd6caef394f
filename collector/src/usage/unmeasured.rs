//! Fills in the usage of attempts whose end no supervisor measured, from their last samples.
//!
//! The figures are written to the job's record in the journal under the same revision, so every
//! report and export has them. They only grow, and a record with larger figures outranks one with
//! smaller, so collectors can each do this independently and still agree. A job is examined when it
//! ends, and again when its summary is stored, by which time all its samples have arrived.

use std::collections::BTreeSet;

use anthill_protocol::api::search::JobFilter;
use anthill_protocol::job::{JobRecord, NodeShare, Usage};
use anthill_protocol::telemetry::tally::Tally;
use anthill_protocol::{JobId, Name};
use jiff::{SignedDuration, Timestamp};
use parking_lot::Mutex;

use crate::profile::summary::{FINDING_POINTS, Summary};
use crate::query::job_span;
use crate::storage::job_index::{AttemptPart, IndexedJob, OPEN};
use crate::storage::journal::JournalEntry;
use crate::storage::store::Store;
use crate::{History, Result};

const JOBS_PER_PASS: usize = 200;
/// A job's record in history is filled in within this long of its end.
const FILLED_IN_WITHIN: SignedDuration = SignedDuration::from_secs(30);

/// The jobs that are waiting to be examined.
#[derive(Default)]
pub(crate) struct UnmeasuredJobs {
    jobs: Mutex<BTreeSet<JobId>>,
    /// Locked during a pass. True once the jobs from before this process started have been added.
    has_scanned: tokio::sync::Mutex<bool>,
}

impl UnmeasuredJobs {
    pub(crate) fn add(&self, job: JobId) {
        self.jobs.lock().insert(job);
    }

    pub(crate) fn add_if_unmeasured(&self, job: &JobRecord) {
        let may_lack_a_task =
            job.state.is_finished() && job.array.is_some_and(|tasks| tasks.failed > 0);
        if may_lack_a_task || has_unmeasured_share(job) {
            self.add(job.id);
        }
    }
}

fn is_unmeasured(share: &NodeShare) -> bool {
    share.outcome.as_ref().is_some_and(|end| end.usage.cpu_seconds.is_none() || end.is_lost())
}

fn all_shares(job: &JobRecord) -> impl Iterator<Item = &NodeShare> {
    job.past_attempts.iter().flat_map(|past| &past.shares).chain(&job.shares)
}

fn has_unmeasured_share(job: &JobRecord) -> bool {
    job.origin.is_none() && all_shares(job).any(is_unmeasured)
}

/// Orders records of one revision, and grows whenever a figure is filled in, or when a job that a
/// recovery lost is given its end.
pub(crate) fn measured_rank(job: &JobRecord) -> u64 {
    let figures = all_shares(job).map(NodeShare::usage).chain([job.usage]).flat_map(|usage| {
        [usage.cpu_seconds.map(|seconds| (seconds * 1000.0) as u64), usage.memory_peak_bytes]
    });
    let for_its_end = u64::from(job.state.is_finished());
    figures
        .flatten()
        .fold(for_its_end, |rank, figure| rank.saturating_add(figure).saturating_add(1))
}

fn larger(a: Usage, b: Usage) -> Usage {
    let max = |a: Option<f64>, b| a.into_iter().chain(b).reduce(f64::max);
    Usage {
        cpu_seconds: max(a.cpu_seconds, b.cpu_seconds),
        energy_joules: max(a.energy_joules, b.energy_joules),
        memory_peak_bytes: a.memory_peak_bytes.max(b.memory_peak_bytes),
        read_bytes: a.read_bytes.max(b.read_bytes),
        written_bytes: a.written_bytes.max(b.written_bytes),
    }
}

fn usage_on(node: &Name, summary: &Summary) -> Usage {
    let mut own = Summary::default();
    for (metric, members) in &summary.members {
        for member in members.iter().filter(|member| member.node == *node) {
            own.tallies.entry(metric.clone()).or_insert(Tally::EMPTY).merge(&member.tally);
            own.members.entry(metric.clone()).or_default().push(member.clone());
        }
    }
    own.usage()
}

fn fill_in(shares: &mut [NodeShare], summary: &Summary) {
    for share in shares.iter_mut().filter(|share| is_unmeasured(share)) {
        if let Some(end) = &mut share.outcome {
            end.usage = larger(end.usage, usage_on(&share.node, summary));
        }
    }
}

impl Store {
    fn scan_for_unmeasured(&self) -> Result<()> {
        let is_unknown = |part: &AttemptPart| part.end_ms != OPEN && part.cpu_seconds.is_nan();
        let lacks = |entry: &IndexedJob| !entry.is_imported && entry.parts.iter().any(is_unknown);
        let index = self.journal.job_index.read()?;
        let ids = index.jobs.iter().filter(|(_, entry)| lacks(entry)).map(|(&id, _)| id);
        self.journal.unmeasured.jobs.lock().extend(ids);
        Ok(())
    }

    /// The combined CPU time and peak memory of the last attempts of an array's tasks.
    fn usage_of_tasks(&self, array: JobId) -> Result<Usage> {
        let known = |figure: f64| Some(figure).filter(|figure| !figure.is_nan());
        let index = self.journal.job_index.read()?;
        let tasks =
            index.jobs.range(JobFilter { array: Some(array), ..JobFilter::default() }.ids());
        let parts = tasks
            .flat_map(|(_, entry)| entry.parts.iter().filter(|part| entry.is_last_attempt(part)));
        let usages = parts.map(|part| Usage {
            cpu_seconds: known(part.cpu_seconds),
            memory_peak_bytes: known(part.memory_peak_bytes).map(|bytes| bytes as u64),
            ..Usage::default()
        });
        Ok(usages.fold(Usage::default(), Usage::plus))
    }
}

impl History {
    async fn with_sampled_usage(&self, mut job: JobRecord) -> Result<JobRecord> {
        if job.array.is_some() && job.state.is_finished() {
            let id = job.id;
            job.usage =
                larger(job.usage, self.with_store(move |store| store.usage_of_tasks(id)).await?);
        }
        if !has_unmeasured_share(&job) {
            return Ok(job);
        }
        for place in 0..job.past_attempts.len() {
            let past = &job.past_attempts[place];
            let attempt = JobRecord {
                shares: past.shares.iter().filter(|share| is_unmeasured(share)).cloned().collect(),
                started_at: Some(past.started_at),
                ended_at: Some(past.ended_at),
                events: Vec::new(),
                ..job.clone()
            };
            let summary =
                self.read_summary(&attempt, self.grid(job_span(&attempt), FINDING_POINTS)).await?;
            fill_in(&mut job.past_attempts[place].shares, &summary);
        }
        if job.state.is_finished() && job.shares.iter().any(is_unmeasured) {
            let summary = self.summary(&job).await?;
            fill_in(&mut job.shares, &summary);
            let of_shares =
                job.shares.iter().map(NodeShare::usage).fold(Usage::default(), Usage::plus);
            job.usage = larger(job.usage, of_shares);
        }
        Ok(job)
    }

    /// Fills in recently ended jobs, whose records may have come from the queue rather than from
    /// history.
    pub async fn fill_in_just_ended(&self, jobs: &mut [JobRecord]) -> Result<()> {
        let since = Timestamp::now() - FILLED_IN_WITHIN;
        let lacks = |job: &JobRecord| {
            let is_unknown = |share: &NodeShare| share.usage().cpu_seconds.is_none();
            job.ended_at > Some(since) && job.shares.iter().any(is_unknown)
        };
        for job in jobs.iter_mut().filter(|job| lacks(job)).take(JOBS_PER_PASS) {
            *job = self.with_sampled_usage(job.clone()).await?;
        }
        Ok(())
    }

    async fn fill_in_record(&self, id: JobId) -> Result<()> {
        let Some(job) = self.with_store(move |store| store.job(id)).await? else { return Ok(()) };
        let rank = measured_rank(&job);
        let job = self.with_sampled_usage(job).await?;
        if measured_rank(&job) > rank {
            self.with_store(|store| store.journal.merge(vec![JournalEntry::Job(job.into())]))
                .await?;
            if id.index().is_some() {
                self.store.journal.unmeasured.add(id.submission());
            }
        }
        Ok(())
    }

    /// Examines the newest of the waiting jobs.
    pub(crate) async fn fill_in_unmeasured(&self) -> Result<()> {
        let unmeasured = &self.store.journal.unmeasured;
        let mut has_scanned = unmeasured.has_scanned.lock().await;
        if !*has_scanned {
            self.with_store(Store::scan_for_unmeasured).await?;
            *has_scanned = true;
        }
        for _ in 0..JOBS_PER_PASS {
            let Some(id) = unmeasured.jobs.lock().pop_last() else { break };
            self.fill_in_record(id).await.inspect_err(|_| unmeasured.add(id))?;
        }
        Ok(())
    }
}
