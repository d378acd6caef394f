//! Fills in the usage of attempts whose end no supervisor measured, from their last samples.
//!
//! The figures are written to the job's record in the journal under the same revision, so every
//! report and export has them. They only grow, and a record with larger figures outranks one with
//! smaller, so collectors can each do this independently and still agree. A job is examined when it
//! ends, and again when its summary is stored, by which time all its samples have arrived.

use anthill_protocol::api::search::JobFilter;
use anthill_protocol::job::{JobRecord, NodeShare, Usage};
use anthill_protocol::telemetry::tally::Tally;
use anthill_protocol::{JobId, Name};
use jiff::{SignedDuration, Timestamp};

use super::UsageReporter;
use super::lost_end::as_job;
use crate::error::Result;
use crate::profile::summary::{FINDING_POINTS, Summary};
use crate::query::grid::job_span;
use crate::storage::entry::{JournalEntry, measured_rank};
use crate::storage::job_index::{AttemptPart, IndexedJob, OPEN};
use crate::storage::store::Store;
use crate::storage::unmeasured::{has_unmeasured_share, is_unmeasured};

const JOBS_PER_PASS: usize = 200;
/// A job that ended longer ago than this is assumed to have had its usage filled in already, in its
/// record in history.
const FILLED_IN_WITHIN: SignedDuration = SignedDuration::from_secs(30);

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

impl UsageReporter {
    async fn with_sampled_usage(&self, mut job: JobRecord) -> Result<JobRecord> {
        if job.array.is_some() && job.state.is_finished() {
            let id = job.id;
            job.usage = larger(
                job.usage,
                self.store.blocking(move |store| store.usage_of_tasks(id)).await?,
            );
        }
        if !has_unmeasured_share(&job) {
            return Ok(job);
        }
        self.profiles.queries.fill_in_lost_skews(&mut job);
        for index in 0..job.past_attempts.len() {
            let past = &job.past_attempts[index];
            if !past.shares.iter().any(is_unmeasured) {
                continue;
            }
            let attempt = as_job(&job, past).with_uncorrected_end();
            // The samples after the attempt's end may be the next attempt's, on the same node.
            let seconds = job_span(&attempt);
            let grid = self.profiles.grid(seconds.start..seconds.end - 1, FINDING_POINTS);
            let summary = self.profiles.read_summary(&attempt, grid).await?;
            fill_in(&mut job.past_attempts[index].shares, &summary);
            self.correct_past_end(&mut job.past_attempts[index], &attempt, &summary).await?;
        }
        if job.state.is_finished() && job.shares.iter().any(is_unmeasured) {
            let uncorrected = job.with_uncorrected_end();
            let summary = self.profiles.summary(&uncorrected).await?;
            let summary = self.profiles.realigned(&uncorrected, summary).await?;
            fill_in(&mut job.shares, &summary);
            let of_shares =
                job.shares.iter().map(NodeShare::usage).fold(Usage::default(), Usage::plus);
            job.usage = larger(job.usage, of_shares);
            self.correct_lost_end(&mut job, &summary).await?;
        }
        Ok(job)
    }

    /// Fills in the missing usage of those `jobs` that have just ended. Their records may have come
    /// from the queue, and only the records in history are filled in by the background task.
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

    pub(super) async fn fill_in_record(&self, id: JobId) -> Result<()> {
        let Some(job) = self.store.blocking(move |store| store.job(id)).await? else {
            return Ok(());
        };
        let rank = measured_rank(&job);
        let job = self.with_sampled_usage(job).await?;
        if measured_rank(&job) > rank {
            self.store
                .blocking(|store| store.journal.merge(vec![JournalEntry::Job(job.into())]))
                .await?;
            if id.index().is_some() {
                self.store.journal.unmeasured.add(id.submission());
            }
        }
        Ok(())
    }

    /// Fills in the records of up to [`JOBS_PER_PASS`] of the jobs that are listed as unmeasured,
    /// newest first.
    pub(crate) async fn fill_in_unmeasured(&self) -> Result<()> {
        let unmeasured = &self.store.journal.unmeasured;
        let mut has_scanned = self.has_scanned.lock().await;
        if !*has_scanned {
            self.store.blocking(Store::scan_for_unmeasured).await?;
            *has_scanned = true;
        }
        for _ in 0..JOBS_PER_PASS {
            let Some(id) = unmeasured.jobs.lock().pop_last() else { break };
            self.fill_in_record(id).await.inspect_err(|_| unmeasured.add(id))?;
        }
        Ok(())
    }
}
