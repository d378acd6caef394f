//! Job summaries: a job's downsampled samples, kept so that no page has to read them all.
//!
//! A finished job's summary is stored as a job blob. For a long or wide job that is still running,
//! the part that can no longer change is cached, so only its latest samples are read. The cache is
//! also saved to disk, because reading a wide job's samples again after a restart takes a minute.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::job::{JobRecord, Usage};
use anthill_protocol::telemetry::downsampled::DownsampledSeries;
use anthill_protocol::telemetry::metric::{self, Metric};
use anthill_protocol::telemetry::tally::Tally;
use anthill_protocol::{AttemptId, Name};
use anthill_transport::blocking::run_blocking;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::downsampler::{self, Downsampler};
use super::{Profiles, misweighted};
use crate::error::Result;
use crate::query::HISTORY_IS_OFF;
use crate::query::clock_shifts::ClockShifts;
use crate::query::grid::{Grid, job_span};
use crate::query::rates::JobOnNode;
use crate::query::scatter_gather::nodes_per_batch;
use crate::storage::entry::{BlobKind, JobBlob};
use crate::storage::read_request::SeriesFilter;
use crate::storage::store::Store;

/// A job with at most this many samples, which is one day on one node, is cheap enough to read
/// again for each view of its page.
const CHEAP_SAMPLES: u64 = 24 * 3600;
/// The number of points in the summary of a job with at most [`CHEAP_SAMPLES`] samples. Its page
/// rereads the samples, so the summary needs only enough points for the findings.
pub(crate) const FINDING_POINTS: u64 = 64;
pub(crate) const SUMMARY_POINTS: u64 = 360;
const CACHE_TTL: Duration = Duration::from_secs(600);
/// The least time between two saves of a running job's summary.
const SAVE_INTERVAL: Duration = Duration::from_secs(60);
const SUMMARIES_PER_PASS: usize = 1000;
const MAX_SAMPLE_WAIT_SECONDS: i64 = 7 * 24 * 3600;
const IO_IS_LOWER_BOUND: &str = "the job's I/O is a lower bound, because bytes on GPFS or Lustre \
    that cannot be told apart from other traffic are left out";

/// One node's or one GPU's readings of a metric.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct MemberTally {
    pub(crate) node: Name,
    pub(crate) label: Option<String>,
    pub(crate) tally: Tally,
    /// A counter's highest total.
    pub(crate) total: Option<f64>,
}

impl MemberTally {
    pub(crate) fn name(&self) -> String {
        match &self.label {
            Some(rank) if rank.starts_with("rank ") => rank.clone(),
            Some(label) => format!("{} {label}", self.node),
            None => self.node.to_string(),
        }
    }
}

/// A job's downsampled series and statistics. The maps are keyed by metric.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Summary {
    #[serde(rename = "sketch")]
    pub(crate) downsampled: DownsampledSeries,
    pub(crate) tallies: BTreeMap<String, Tally>,
    pub(crate) members: BTreeMap<String, Vec<MemberTally>>,
    pub(crate) samples: u64,
    /// False in a summary that the first release stored; see [`misweighted`].
    #[serde(default)]
    pub(crate) has_correct_weights: bool,
    /// The corrections for the nodes' clocks with which the samples were read.
    #[serde(default, skip_serializing_if = "ClockShifts::is_empty")]
    pub(crate) clock_shifts: ClockShifts,
    /// Whether some collector did not answer.
    #[serde(skip)]
    pub(crate) is_partial: bool,
}

impl Summary {
    fn append(&mut self, later: Self) {
        self.downsampled.append(later.downsampled);
        self.clock_shifts = later.clock_shifts;
        self.samples += later.samples;
        self.is_partial = later.is_partial;
        for (metric, tally) in later.tallies {
            self.tallies.entry(metric).or_insert(Tally::EMPTY).merge(&tally);
        }
        for (metric, members) in later.members {
            let known = self.members.entry(metric).or_default();
            let mut more: BTreeMap<String, MemberTally> =
                members.into_iter().map(|one| (one.name(), one)).collect();
            for (one, more) in
                known.iter_mut().filter_map(|one| more.remove(&one.name()).map(|more| (one, more)))
            {
                one.tally.merge(&more.tally);
                one.total = more.total.or(one.total);
            }
            known.extend(more.into_values());
        }
    }

    /// The usage as of the last sample. A finished job's record has the exact figures.
    pub(crate) fn usage(&self) -> Usage {
        let total = |metric: Metric| {
            let members = self.members.get(metric.name)?.iter();
            Some(members.map(|one| one.total.unwrap_or(one.tally.sum)).sum::<f64>())
        };
        Usage {
            cpu_seconds: total(metric::CPU_USED),
            memory_peak_bytes: self
                .tallies
                .get(metric::MEMORY_USED.name)
                .map(|tally| tally.max as u64),
            read_bytes: total(metric::IO_READ).map(|bytes| bytes as u64),
            written_bytes: total(metric::IO_WRITTEN).map(|bytes| bytes as u64),
            energy_joules: total(metric::ESTIMATED_POWER),
        }
    }
}

/// What to tell the reader of `downsampled`, which covers all or part of a job's run.
pub(crate) fn caveat_for(
    downsampled: &DownsampledSeries,
    is_io_lower_bound: bool,
) -> Option<String> {
    let caveats = downsampled.incomplete.iter().cloned();
    let caveats = caveats.chain(is_io_lower_bound.then(|| IO_IS_LOWER_BOUND.into()));
    caveats.reduce(|one, other| format!("{one}; and {other}"))
}

/// For each running attempt, the part of its summary that can no longer change, and when that was
/// last used.
#[derive(Default)]
pub(crate) struct SummaryCache(Mutex<BTreeMap<AttemptId, (Instant, Slot)>>);
type Slot = Arc<tokio::sync::Mutex<CachedSummary>>;

#[derive(Default)]
struct CachedSummary {
    summary: Option<Summary>,
    /// When the summary was last saved, and the second up to which it reached then.
    saved: Option<(Instant, i64)>,
}

fn end_of(summary: &Summary) -> i64 {
    summary.downsampled.second(summary.downsampled.points)
}

impl SummaryCache {
    /// Returns the attempt's cache slot, and evicts the summaries that have been unused for
    /// [`CACHE_TTL`].
    fn slot(&self, attempt: AttemptId) -> Slot {
        let mut all = self.0.lock();
        all.retain(|_, (used_at, _)| used_at.elapsed() < CACHE_TTL);
        let (used_at, slot) =
            all.entry(attempt).or_insert_with(|| (Instant::now(), Slot::default()));
        *used_at = Instant::now();
        slot.clone()
    }
}

pub(crate) fn samples_in(job: &JobRecord, seconds: &Range<i64>) -> u64 {
    (seconds.end - seconds.start).max(0) as u64 * job.shares.len() as u64
}

pub(crate) fn is_cheap(job: &JobRecord) -> bool {
    samples_in(job, &job_span(job)) <= CHEAP_SAMPLES
}

/// Whether the job's summary is kept up to date while it runs. A narrower job's summary is quick to
/// compute, and there can be too many such jobs to cache.
pub fn is_wide(job: &JobRecord) -> bool {
    job.shares.len() >= 8
}

impl Profiles {
    pub(crate) fn grid(&self, seconds: Range<i64>, points: u64) -> Grid {
        Grid::doubling(seconds, points, 1).over_rollups(self.replicas.highest_watermark())
    }

    /// Computes a summary from the samples.
    pub(crate) async fn read_summary(&self, job: &JobRecord, grid: Grid) -> Result<Summary> {
        let nodes = job.nodes();
        let wanted = SeriesFilter::new(Some(job), &[], &downsampler::node_metrics());
        let mut downsampler = Downsampler::new(job, grid.clone());
        let shifts = self.queries.clock_shifts(job);
        let mut incomplete = None;
        let mut is_partial = false;
        for nodes in
            nodes.chunks(nodes_per_batch(&grid.seconds)).filter(|_| !grid.seconds.is_empty())
        {
            let gathered =
                self.queries.gather_aligned(nodes, &wanted, &grid.seconds, &shifts).await?;
            incomplete = incomplete.or(gathered.iter().find_map(|node| node.incomplete.clone()));
            is_partial |= gathered.iter().any(|node| !node.all_collectors_answered);
            let wanted = wanted.clone();
            let jobs_on_nodes: Vec<JobOnNode> =
                nodes.iter().map(|node| JobOnNode::of(job, node)).collect();
            downsampler = run_blocking(move || {
                for (node, job_on_node) in gathered.iter().zip(jobs_on_nodes) {
                    downsampler.read(node, &wanted, job_on_node);
                }
                downsampler
            })
            .await;
        }
        let is_one_machine = self.is_one_machine;
        let mut summary = run_blocking(move || downsampler.finish(is_one_machine)).await;
        let is_off = !self.mesh.settings().policy.history;
        summary.downsampled.incomplete = incomplete.or(is_off.then(|| HISTORY_IS_OFF.into()));
        summary.is_partial = is_partial;
        summary.clock_shifts = shifts;
        Ok(summary)
    }

    /// The second before which all of the job's samples have reached the collectors.
    fn safe_before(&self, job: &JobRecord) -> i64 {
        let shifts = self.queries.clock_shifts(job);
        let of_node = |node| {
            let heartbeat = self.mesh.live().heartbeat(node);
            heartbeat.map_or(i64::MIN, |it| it.digest.safe_before.saturating_sub(shifts.of(node)))
        };
        job.shares.iter().map(|share| of_node(&share.node)).min().unwrap_or(i64::MIN)
    }

    /// Extends the cached part of a running job's summary, and returns it.
    async fn update_cached_summary(&self, job: &JobRecord) -> Result<Summary> {
        let slot = self.summary_cache.slot(job.attempt_id());
        let CachedSummary { summary: slot, saved } = &mut *slot.lock().await;
        let attempt = job.attempt_id();
        // Load the saved summary for as long as the cached one is empty. Just after a restart the
        // nodes' clock shifts are unknown, so the saved summary may be rejected below now and be
        // accepted on a later call.
        if slot.as_ref().is_none_or(|known| known.downsampled.points == 0) {
            *slot = self.store.blocking(move |store| store.partial_summaries.load(attempt)).await;
            *saved = slot.as_ref().map(|summary| (Instant::now(), end_of(summary)));
        }
        let whole = self.grid(self.queries.sampled_span(job), SUMMARY_POINTS);
        let shifts = self.queries.clock_shifts(job);
        slot.take_if(|known| {
            8 * known.downsampled.interval_seconds < whole.interval
                || known.clock_shifts.differ_from(&shifts)
        });
        let downsampled = DownsampledSeries {
            from: whole.seconds.start,
            interval_seconds: whole.interval,
            ..DownsampledSeries::default()
        };
        let known = slot.get_or_insert(Summary { downsampled, ..Summary::default() });
        // Stop short of the last points, which the job's end will change. Keep an even number of
        // points, so that they can be halved.
        let from = end_of(known);
        let interval = known.downsampled.interval_seconds;
        let ready =
            self.safe_before(job).min(whole.seconds.end - 3).saturating_sub(from).max(0) as u64;
        let points = ready / interval
            - (known.downsampled.points as u64 + ready / interval) % 2 * (ready / interval).min(1);
        let more = self
            .read_summary(job, Grid { seconds: from..from + (points * interval) as i64, interval })
            .await?;
        if more.downsampled.incomplete.is_none() {
            known.append(more);
        }
        while known.downsampled.points as u64 > SUMMARY_POINTS
            && known.downsampled.points.is_multiple_of(2)
        {
            known.downsampled.halve();
        }
        let is_due =
            |(at, end): (Instant, i64)| end != end_of(known) && at.elapsed() >= SAVE_INTERVAL;
        if known.downsampled.points > 0 && saved.is_none_or(is_due) {
            *saved = Some((Instant::now(), end_of(known)));
            self.save_partial_summary(attempt, known.clone()).await;
        }
        Ok(known.clone())
    }

    async fn save_partial_summary(&self, attempt: AttemptId, summary: Summary) {
        let saved = self.store.blocking(move |store| -> Result<()> {
            store.disk_guard.admit_samples()?;
            Ok(store.partial_summaries.save(attempt, &summary)?)
        });
        if let Err(error) = saved.await {
            tracing::debug!(%attempt, %error, "cannot save a running job's summary");
        }
    }

    /// Precomputes a running job's summary, if its page would otherwise be slow.
    pub async fn precompute_summary(&self, job: &JobRecord) -> Result<()> {
        if is_cheap(job) { Ok(()) } else { self.update_cached_summary(job).await.map(drop) }
    }

    async fn fresh_summary(&self, job: &JobRecord) -> Result<Summary> {
        if is_cheap(job) {
            return self
                .read_summary(job, self.grid(self.queries.sampled_span(job), FINDING_POINTS))
                .await;
        }
        let mut summary = self.update_cached_summary(job).await?;
        let from = end_of(&summary);
        let interval = summary.downsampled.interval_seconds;
        let seconds = from..self.queries.sampled_span(job).end.max(from);
        // A wide running job's summary may stop up to two points short of the present. Reading
        // those points would cost more than all the rest of the job's page.
        let is_nearly_whole = seconds.end - seconds.start <= 2 * interval as i64 + 5;
        if !(is_nearly_whole && is_wide(job) && !job.state.is_finished()) {
            summary.append(self.read_summary(job, Grid { seconds, interval }).await?);
        }
        while summary.downsampled.points as u64 > SUMMARY_POINTS {
            summary.downsampled.halve();
        }
        Ok(summary)
    }

    pub(crate) async fn stored_summary(&self, job: &JobRecord) -> Result<Option<Summary>> {
        let mut found = self.records.blobs(job.id, vec![BlobKind::Summary], false).await?;
        // Slurm can run a finished job again, which makes its stored summary obsolete.
        let is_current = |summary: &Summary| end_of(summary) >= job_span(job).start;
        let mut found: Option<Summary> = found.pop().map(|(_, summary)| summary);
        if let Some(summary) = &mut found {
            misweighted::withhold_series(job, summary);
        }
        Ok(found.filter(|summary| !job.is_slurm_job() || is_current(summary)))
    }

    /// Reads a summary again if it was made before the skew of a node's clock was known.
    pub(crate) async fn realigned(&self, job: &JobRecord, summary: Summary) -> Result<Summary> {
        if !summary.clock_shifts.differ_from(&self.queries.clock_shifts(job)) {
            return Ok(summary);
        }
        self.read_summary(job, self.grid(job_span(job), FINDING_POINTS)).await
    }

    pub(crate) async fn summary(&self, job: &JobRecord) -> Result<Summary> {
        match self.stored_summary(job).await? {
            Some(summary) => Ok(summary),
            None => self.fresh_summary(job).await,
        }
    }

    /// Whether all of an ended job's samples have arrived, and can be read.
    pub(crate) fn has_all_samples(&self, job: &JobRecord) -> bool {
        self.replicas.reaches_all() && self.safe_before(job) >= job_span(job).end
    }

    /// Whether to stop waiting for an ended job's samples, since a node or a collector may never
    /// return.
    pub(crate) fn is_overdue(&self, job: &JobRecord) -> bool {
        let retention_seconds = self.mesh.settings().policy.retention_seconds as i64;
        self.replicas.trusted_now() - job_span(job).end
            > MAX_SAMPLE_WAIT_SECONDS.min(retention_seconds)
    }

    /// Stores the summaries of the finished jobs that this collector is responsible for, once all
    /// their samples have arrived.
    pub(crate) async fn summarise_finished(&self) -> Result<()> {
        let mut entries = Vec::new();
        for id in self.store.blocking(|store| store.catalog.awaiting_summary()).await? {
            let Some(job) = self.records.job(id).await? else { continue };
            let job = job.with_uncorrected_end();
            let is_responsible =
                job.shares.first().is_some_and(|it| self.replicas.is_responsible_for(&it.node));
            let is_overdue = is_responsible && self.is_overdue(&job);
            if is_overdue || is_responsible && self.has_all_samples(&job) {
                let summary =
                    Summary { has_correct_weights: true, ..self.fresh_summary(&job).await? };
                if !summary.is_partial || is_overdue && summary.downsampled.incomplete.is_none() {
                    tracing::debug!(job = %id, samples = summary.samples, "summarised a job");
                    entries.push(JobBlob::entry(id, BlobKind::Summary, summary.samples, &summary));
                    self.summary_cache.0.lock().remove(&job.attempt_id());
                }
            }
            if entries.len() == SUMMARIES_PER_PASS {
                break;
            }
        }
        self.store.blocking(|store| store.journal.merge(entries)).await?;
        self.store.blocking(remove_obsolete_partial_summaries).await
    }
}

/// Deletes the partial summaries of attempts that have been requeued or summarised.
fn remove_obsolete_partial_summaries(store: &Store) -> Result<()> {
    for attempt in store.partial_summaries.attempts() {
        let Some(job) = store.job(attempt.job)? else { continue };
        let is_summarised = job.state.is_finished()
            && store.catalog.blob_location(job.id, &BlobKind::Summary)?.is_some();
        let is_requeued = job.attempt == attempt.number && job.shares.is_empty();
        if is_summarised || is_requeued || job.attempt > attempt.number {
            store.partial_summaries.remove(attempt)?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_cached_summary_is_evicted_10_minutes_after_its_last_use() {
        let cache = SummaryCache::default();
        let attempt = "1.1".parse().unwrap();
        let first = cache.slot(attempt);
        for (seconds, is_kept) in [(599, true), (599, true), (600, false)] {
            tokio::time::advance(Duration::from_secs(seconds)).await;
            assert_eq!(Arc::ptr_eq(&cache.slot(attempt), &first), is_kept);
        }
    }
}
