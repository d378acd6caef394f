//! The store's chores, each on its own beat.

use std::convert::Infallible;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::log::Position;
use crate::segment::Grain;
use crate::{History, HistoryError, Result, Store};

const TICK: Duration = Duration::from_millis(500);
const SEAL_EVERY: Duration = Duration::from_secs(60);
/// A chunk that has not grown for this long is taken to be complete. If it is not, the longer
/// copy replaces it later.
const SEAL_WHEN_IDLE: Duration = Duration::from_secs(30);
/// A backlog arrives much faster than it was made, so it is sealed early.
const MAX_UNSEALED_BYTES: usize = 512 << 20;
const SCRUB_BYTES_PER_SECOND: f64 = 8e6;
const PROBE_EVERY: Duration = Duration::from_secs(60);

/// Repeats a chore, resting for at least `pause`, and for `rest` times as long as it took.
async fn every<Done>(pause: Duration, rest: u32, chore: impl Fn() -> Done) -> Infallible
where
    Done: Future<Output = Result<()>>,
{
    loop {
        let since = Instant::now();
        match chore().await {
            // `status` says so.
            Ok(()) | Err(HistoryError::Full(_)) => {}
            Err(error) => tracing::warn!(%error, "upkeep failed, and will be tried again"),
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
    pub(crate) async fn keep_up(&self) -> HistoryError {
        let seconds = Duration::from_secs;
        let seal = || self.with_store(|store| store.samples.seal(SEAL_WHEN_IDLE));
        let seal_early =
            || self.with_store(|store| store.seal_early(store.samples.unsealed_bytes()));
        let save_clock = || {
            self.with_store(|store| {
                store.space.admit_records(0).and_then(|()| Ok(store.floors.save()?))
            })
        };
        let load_roll = || self.with_store(|store| store.journal.roll.read().map(drop));
        let never = tokio::select! {
            never = every(SEAL_EVERY, 0, load_roll) => never,
            failure = self.watch_disk() => return failure,
            never = every(SEAL_EVERY, 0, seal) => never,
            never = every(seconds(5), 0, seal_early) => never,
            never = every(seconds(300), 0, save_clock) => never,
            never = every(seconds(2), 10, || self.summarise_finished()) => never,
            never = every(seconds(1), 2, || self.fill_in_unmeasured()) => never,
            never = every(seconds(60), 0, || self.prepare_shapes()) => never,
            never = every(seconds(10), 20, || self.expire()) => never,
            never = every(seconds(20), 10, || self.scrub()) => never,
        };
        match never {}
    }

    /// Keeps our report to our peers up to date.
    async fn watch_disk(&self) -> HistoryError {
        let (mut probed_at, mut had_problem) = (Instant::now(), false);
        loop {
            self.with_store(|store| store.space.refresh()).await;
            let problem = self.problem();
            if problem.is_none() && (had_problem || probed_at.elapsed() > PROBE_EVERY) {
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
            let (trusted_second, floor) = (self.trusted_now(), self.store.floors.get(Grain::Raw));
            let compared_with = self.compared_with().await.unwrap_or_default();
            self.mesh.amend_report(|report| {
                report.compared_with = compared_with;
                (report.problem, report.lag_ms) = (problem, lag);
                (report.trusted_second, report.floor) = (trusted_second, floor);
            });
            sleep(TICK).await;
        }
    }

    async fn expire(&self) -> Result<()> {
        let (limits, budget) = (self.age_limits(), self.config.disk_budget_bytes);
        let usage = self.with_store(move |store| -> Result<_> {
            let budget = budget.or(store.space.size_bytes().map(|size| size / 5 * 4));
            Ok((store.expire(limits, budget.unwrap_or(u64::MAX))?, budget))
        });
        let (used, budget) = usage.await?;
        self.mesh.amend_report(|r| (r.disk_bytes, r.disk_budget_bytes) = (Some(used), budget));
        Ok(())
    }

    /// Reads every file, so that damage is found while a peer still has a good copy.
    async fn scrub(&self) -> Result<()> {
        let mut next = Some(Position::default());
        while let Some(from) = next {
            let since = Instant::now();
            next = self.with_store(move |store| store.journal.scrub(from)).await?;
            sleep(4 * since.elapsed()).await;
        }
        for grain in [Grain::Raw, Grain::Rollup] {
            for number in self.with_store(move |s| s.samples.shelf(grain).all_numbers()).await? {
                let bytes = self.with_store(move |s| s.samples.shelf(grain).scrub(number)).await?;
                sleep(Duration::from_secs_f64(bytes as f64 / SCRUB_BYTES_PER_SECOND)).await;
            }
        }
        Ok(())
    }
}
