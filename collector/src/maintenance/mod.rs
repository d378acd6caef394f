//! The store's periodic tasks: sealing, summarising, archiving stacks, expiry and scrubbing.

mod retention;
mod stack_expiry;

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anthill_transport::mesh::Mesh;
use tokio::time::{Instant, sleep};

use crate::error::{HistoryError, Result};
use crate::profile::Profiles;
use crate::promql::PromqlEngine;
use crate::replication::Replicas;
use crate::replication::repair::Repairer;
use crate::storage::log::LogPosition;
use crate::storage::segment::Resolution;
use crate::storage::store::Store;
use crate::usage::UsageReporter;

const TICK: Duration = Duration::from_millis(500);
/// A chunk that has not grown for this long is assumed to be complete. If it grows after all, the
/// longer copy replaces it.
const SEAL_WHEN_IDLE: Duration = Duration::from_secs(30);
/// When the unsealed chunks take more memory than this, they are sealed early. That happens with a
/// backlog, which arrives much faster than it was sampled.
const MAX_UNSEALED_BYTES: usize = 512 << 20;
const SCRUB_BYTES_PER_SECOND: f64 = 8e6;
const CHECKPOINTS_ARE_FULL: &str = "does not keep new jobs' call stacks until every collector has \
    been upgraded, because older stacks cannot expire until then";
const PROBE_INTERVAL: Duration = Duration::from_secs(60);

impl Store {
    /// Seals chunks ahead of schedule. The more unsealed bytes are in memory, the sooner a chunk is
    /// sealed.
    pub(crate) fn seal_early(&self, unsealed_bytes: usize) -> Result<()> {
        match unsealed_bytes / MAX_UNSEALED_BYTES {
            0 => Ok(()),
            1..4 => self.samples.seal_older(SEAL_WHEN_IDLE / 6),
            _ => self.samples.seal(Duration::ZERO),
        }
    }
}

#[derive(Debug, Clone, Copy)]
pub(crate) enum PeriodicTask {
    LoadJobIndex,
    Seal,
    SealEarly,
    SaveClock,
    Summarise,
    ArchiveStacks,
    FillInUnmeasured,
    PrecomputeCurves,
    UpdateOverviews,
    PrecomputeTotals,
    Expire,
    Scrub,
}

/// Each task, with two lower bounds on its sleep between runs: in seconds, and as a multiple of how
/// long the last run took.
pub(crate) const SCHEDULE: [(PeriodicTask, u64, u32); 12] = [
    (PeriodicTask::LoadJobIndex, 60, 0),
    (PeriodicTask::Seal, 60, 0),
    (PeriodicTask::SealEarly, 5, 0),
    (PeriodicTask::SaveClock, 300, 0),
    (PeriodicTask::Summarise, 2, 10),
    (PeriodicTask::ArchiveStacks, 2, 10),
    (PeriodicTask::FillInUnmeasured, 1, 2),
    (PeriodicTask::PrecomputeCurves, 60, 0),
    (PeriodicTask::UpdateOverviews, 10, 2),
    (PeriodicTask::PrecomputeTotals, 300, 2),
    (PeriodicTask::Expire, 10, 20),
    (PeriodicTask::Scrub, 20, 10),
];

/// Runs the periodic tasks, and watches the disk.
pub(crate) struct Maintenance {
    pub(crate) store: Arc<Store>,
    pub(crate) mesh: Arc<Mesh>,
    pub(crate) replicas: Arc<Replicas>,
    pub(crate) repairer: Arc<Repairer>,
    pub(crate) profiles: Arc<Profiles>,
    pub(crate) usage: Arc<UsageReporter>,
    pub(crate) promql: Arc<PromqlEngine>,
    pub(crate) disk_budget_bytes: Option<u64>,
}

impl Maintenance {
    /// Repeats one entry of the [`SCHEDULE`] forever.
    pub(crate) async fn repeat(
        self: Arc<Self>,
        (task, pause_seconds, rest): (PeriodicTask, u64, u32),
    ) -> Infallible {
        loop {
            let since = Instant::now();
            match self.run_once(task).await {
                // A full disk is not logged here, because `anthill status` reports it.
                Ok(()) | Err(HistoryError::Full(_)) => {}
                Err(error) => {
                    tracing::warn!(?task, %error, "a maintenance task failed, and will be retried")
                }
            }
            sleep(Duration::from_secs(pause_seconds).max(since.elapsed() * rest)).await;
        }
    }

    async fn run_once(&self, task: PeriodicTask) -> Result<()> {
        let work: fn(&Store) -> Result<()> = match task {
            PeriodicTask::LoadJobIndex => |store| store.journal.job_index.read().map(drop),
            PeriodicTask::Seal => |store| store.samples.seal(SEAL_WHEN_IDLE),
            PeriodicTask::SealEarly => |store| store.seal_early(store.samples.unsealed_bytes()),
            PeriodicTask::SaveClock => |store| {
                store.disk_guard.admit_records(0)?;
                Ok(store.watermarks.save()?)
            },
            PeriodicTask::Summarise => return self.profiles.summarise_finished().await,
            PeriodicTask::ArchiveStacks => return self.profiles.stacks.archive_ended().await,
            PeriodicTask::FillInUnmeasured => return self.usage.fill_in_unmeasured().await,
            PeriodicTask::PrecomputeCurves => return self.usage.precompute_curves().await,
            PeriodicTask::UpdateOverviews => |store| {
                store.block_cache.clear_if_idle();
                store.update_overviews()
            },
            PeriodicTask::PrecomputeTotals => return self.promql.precompute_totals().await,
            PeriodicTask::Expire => return self.expire().await,
            PeriodicTask::Scrub => return self.scrub().await,
        };
        self.store.blocking(work).await
    }

    /// Monitors the disk and the catalog, and keeps this collector's report to its peers up to
    /// date. Returns only if the catalog fails.
    pub(crate) async fn watch_disk(self: Arc<Self>) -> HistoryError {
        let mut probed_at = Instant::now();
        let mut had_problem = false;
        loop {
            self.store.blocking(|store| store.disk_guard.refresh()).await;
            let problem = self.store.problem();
            if problem.is_none() && (had_problem || probed_at.elapsed() > PROBE_INTERVAL) {
                probed_at = Instant::now();
                if let Err(error) = self.store.blocking(|store| store.catalog.probe()).await {
                    return error;
                }
            }
            match (&problem, had_problem) {
                (Some(why), false) => tracing::error!(why, "no longer storing samples"),
                (None, true) => tracing::info!("storing samples again"),
                _ => {}
            }
            had_problem = problem.is_some();
            let lag = self
                .repairer
                .lag()
                .await
                .map(|(placement, lag)| (placement, lag.as_millis() as u64));
            let trusted_second = self.replicas.trusted_now();
            let watermark = self.store.watermarks.get(Resolution::Raw);
            let compared_with = self.repairer.compared_with().await.unwrap_or_default();
            self.mesh.update_report(|report| {
                report.compared_with = compared_with;
                report.problem = problem;
                report.lag_ms = lag;
                report.trusted_second = trusted_second;
                report.watermark = watermark;
            });
            sleep(TICK).await;
        }
    }

    async fn expire(&self) -> Result<()> {
        let limits = self.replicas.age_limits();
        let budget = self.disk_budget_bytes;
        // A collector that is still copying the journal has not seen which stacks have expired.
        let has_read_journals = self.repairer.has_read_journals();
        // Stacks expire on every collector at once. Use the largest disk budget, so that one small
        // disk does not delete the stacks of the whole cluster.
        let mut reports = self.mesh.reports();
        let peers_budget = self.mesh.reachable().iter().try_fold(0, |largest: u64, peer| {
            Some(largest.max(reports.remove(peer)?.disk_budget_bytes?))
        });
        let may_choose = has_read_journals && peers_budget.is_some();
        let usage = self.store.blocking(move |store| -> Result<_> {
            let budget = budget.or(store.disk_guard.size_bytes().map(|size| size / 5 * 4));
            let largest = budget.unwrap_or(u64::MAX).max(peers_budget.unwrap_or(0));
            let stacks = store.expire_stacks(largest, may_choose);
            Ok((store.expire(limits, budget.unwrap_or(u64::MAX))?, budget, stacks))
        });
        let (used, budget, stacks) = usage.await?;
        let drops_stacks = self.store.are_checkpoints_full.load(Ordering::Relaxed)
            && !self.replicas.are_all_upgraded();
        let warning = drops_stacks.then(|| CHECKPOINTS_ARE_FULL.to_owned());
        let warning = warning.or_else(|| self.store.latest.scrape_warning());
        self.mesh.update_report(|report| {
            report.disk_bytes = Some(used);
            report.disk_budget_bytes = budget;
            report.warning = warning;
        });
        stacks
    }

    /// Reads every file, so that corruption is found while a peer still has a good copy.
    async fn scrub(&self) -> Result<()> {
        let mut next = Some(LogPosition::default());
        while let Some(from) = next {
            let since = Instant::now();
            next = self.store.blocking(move |store| store.journal.scrub(from)).await?;
            sleep(4 * since.elapsed()).await;
        }
        for resolution in [Resolution::Raw, Resolution::Rollup] {
            for number in
                self.store.blocking(move |s| s.samples.segments(resolution).all_numbers()).await?
            {
                let bytes = self
                    .store
                    .blocking(move |s| s.samples.segments(resolution).scrub(number))
                    .await?;
                sleep(Duration::from_secs_f64(bytes as f64 / SCRUB_BYTES_PER_SECOND)).await;
            }
        }
        Ok(())
    }
}
