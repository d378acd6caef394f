//! The store's periodic tasks: sealing, summarising, expiry and scrubbing.

pub(crate) mod retention;

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::storage::log::LogPosition;
use crate::storage::segment::Resolution;
use crate::storage::store::Store;
use crate::{History, HistoryError, Result};

const TICK: Duration = Duration::from_millis(500);
const SEAL_INTERVAL: Duration = Duration::from_secs(60);
/// A chunk that has not grown for this long is assumed to be complete. If it grows after all, the
/// longer copy replaces it.
const SEAL_WHEN_IDLE: Duration = Duration::from_secs(30);
/// Above this size, chunks are sealed early, because a backlog arrives much faster than it was
/// sampled.
const MAX_UNSEALED_BYTES: usize = 512 << 20;
const SCRUB_BYTES_PER_SECOND: f64 = 8e6;
const PROBE_INTERVAL: Duration = Duration::from_secs(60);

/// Repeats a task forever. After each run it sleeps for `pause`, or for `rest` times as long as the
/// run took if that is longer.
async fn repeat<Done>(pause: Duration, rest: u32, task: impl Fn() -> Done) -> Infallible
where
    Done: Future<Output = Result<()>>,
{
    loop {
        let since = Instant::now();
        match task().await {
            // A full disk is not logged here, because `anthill status` reports it.
            Ok(()) | Err(HistoryError::Full(_)) => {}
            Err(error) => tracing::warn!(%error, "a maintenance task failed, and will be retried"),
        }
        sleep(pause.max(since.elapsed() * rest)).await;
    }
}

impl Store {
    /// Seals the more eagerly, the more bytes are in memory.
    pub(crate) fn seal_early(&self, unsealed_bytes: usize) -> Result<()> {
        match unsealed_bytes / MAX_UNSEALED_BYTES {
            0 => Ok(()),
            1..4 => self.samples.seal_older(SEAL_WHEN_IDLE / 6),
            _ => self.samples.seal(Duration::ZERO),
        }
    }
}

impl History {
    pub(crate) async fn run_maintenance(&self) -> HistoryError {
        let seconds = Duration::from_secs;
        let seal = || self.with_store(|store| store.samples.seal(SEAL_WHEN_IDLE));
        let seal_early =
            || self.with_store(|store| store.seal_early(store.samples.unsealed_bytes()));
        let save_clock = || {
            self.with_store(|store| {
                store.disk_guard.admit_records(0).and_then(|()| Ok(store.watermarks.save()?))
            })
        };
        let load_job_index = || self.with_store(|store| store.journal.job_index.read().map(drop));
        let never = tokio::select! {
            never = repeat(SEAL_INTERVAL, 0, load_job_index) => never,
            failure = self.watch_disk() => return failure,
            never = repeat(SEAL_INTERVAL, 0, seal) => never,
            never = repeat(seconds(5), 0, seal_early) => never,
            never = repeat(seconds(300), 0, save_clock) => never,
            never = repeat(seconds(2), 10, || self.summarise_finished()) => never,
            never = repeat(seconds(1), 2, || self.fill_in_unmeasured()) => never,
            never = repeat(seconds(60), 0, || self.precompute_curves()) => never,
            never = repeat(seconds(10), 20, || self.expire()) => never,
            never = repeat(seconds(20), 10, || self.scrub()) => never,
        };
        match never {}
    }

    /// Monitors the disk and the catalog, and keeps this collector's report to its peers up to
    /// date. Returns only if the catalog fails.
    async fn watch_disk(&self) -> HistoryError {
        let mut probed_at = Instant::now();
        let mut had_problem = false;
        loop {
            self.with_store(|store| store.disk_guard.refresh()).await;
            let problem = self.problem();
            if problem.is_none() && (had_problem || probed_at.elapsed() > PROBE_INTERVAL) {
                probed_at = Instant::now();
                if let Err(error) = self.with_store(|store| store.catalog.probe()).await {
                    return error;
                }
            }
            match (&problem, had_problem) {
                (Some(why), false) => tracing::error!(why, "no longer storing samples"),
                (None, true) => tracing::info!("storing samples again"),
                _ => {}
            }
            had_problem = problem.is_some();
            let lag = self.lag().await.map(|(placement, lag)| (placement, lag.as_millis() as u64));
            let trusted_second = self.trusted_now();
            let floor = self.store.watermarks.get(Resolution::Raw);
            let compared_with = self.compared_with().await.unwrap_or_default();
            self.mesh.update_report(|report| {
                report.compared_with = compared_with;
                (report.problem, report.lag_ms) = (problem, lag);
                (report.trusted_second, report.watermark) = (trusted_second, floor);
            });
            sleep(TICK).await;
        }
    }

    async fn expire(&self) -> Result<()> {
        let limits = self.age_limits();
        let budget = self.config.disk_budget_bytes;
        let usage = self.with_store(move |store| -> Result<_> {
            let budget = budget.or(store.disk_guard.size_bytes().map(|size| size / 5 * 4));
            Ok((store.expire(limits, budget.unwrap_or(u64::MAX))?, budget))
        });
        let (used, budget) = usage.await?;
        self.mesh.update_report(|r| (r.disk_bytes, r.disk_budget_bytes) = (Some(used), budget));
        Ok(())
    }

    /// Reads every file, so that corruption is found while a peer still has a good copy.
    async fn scrub(&self) -> Result<()> {
        let mut next = Some(LogPosition::default());
        while let Some(from) = next {
            let since = Instant::now();
            next = self.with_store(move |store| store.journal.scrub(from)).await?;
            sleep(4 * since.elapsed()).await;
        }
        for resolution in [Resolution::Raw, Resolution::Rollup] {
            for number in
                self.with_store(move |s| s.samples.segments(resolution).all_numbers()).await?
            {
                let bytes =
                    self.with_store(move |s| s.samples.segments(resolution).scrub(number)).await?;
                sleep(Duration::from_secs_f64(bytes as f64 / SCRUB_BYTES_PER_SECOND)).await;
            }
        }
        Ok(())
    }
}
