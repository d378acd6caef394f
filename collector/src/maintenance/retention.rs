//! Rolls up old samples and deletes old rollups, by age and to stay within the disk budget.
//!
//! Each collector rolls up its own copy before deleting it, so the number of copies is preserved.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anthill_protocol::config::settings::Policy;
use anthill_protocol::encoding::disk;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::query::{rollup, scatter_gather};
use crate::storage::catalog::{self, HOUR};
use crate::storage::samples::SEAL_BATCH_SIZE;
use crate::storage::segment::Resolution;
use crate::storage::store::Store;
use crate::{History, Result};

/// A time in 2020. A machine that shows an earlier time has not set its clock yet.
const CLOCK_NOT_SET_BEFORE: i64 = 1_600_000_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct SavedWatermarks {
    /// For each resolution, the end of the newest hour that has expired.
    floors: [i64; 2],
    clock: i64,
}

/// How far expiry has progressed, and the clock that it uses. That clock is set from the wall clock
/// once, and then counts only the time that the collector runs, so that a clock jump cannot expire
/// data.
pub(crate) struct RetentionWatermarks {
    path: PathBuf,
    saved: Mutex<(SavedWatermarks, Instant)>,
}

impl RetentionWatermarks {
    pub(crate) fn open(path: PathBuf) -> Self {
        let new = SavedWatermarks { floors: [0; 2], clock: Timestamp::now().as_second() };
        let mut saved: SavedWatermarks = disk::load(&path).ok().flatten().unwrap_or(new);
        if saved.clock < CLOCK_NOT_SET_BEFORE {
            saved.clock = new.clock;
        }
        Self { path, saved: Mutex::new((saved, Instant::now())) }
    }

    fn now(&self) -> SavedWatermarks {
        let (saved, since) = *self.saved.lock();
        SavedWatermarks { clock: saved.clock + since.elapsed().as_secs() as i64, ..saved }
    }

    pub(crate) fn get(&self, resolution: Resolution) -> i64 {
        self.now().floors[resolution as usize]
    }

    fn raise(&self, resolution: Resolution, second: i64) -> disk::Result<()> {
        let floor = second.max(self.get(resolution));
        self.saved.lock().0.floors[resolution as usize] = floor;
        self.save()
    }

    pub(crate) fn save(&self) -> disk::Result<()> {
        disk::save(&self.path, &self.now())
    }

    /// Advances the clock to a peer's, which has counted the time that this collector was down.
    fn catch_up(&self, peers_clock: i64) {
        let behind = peers_clock - self.now().clock;
        // A smaller difference is only rounding, which would accumulate.
        if behind > 60 {
            self.saved.lock().0.clock += behind;
        }
    }
}

fn bytes_in(path: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_in(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    fs::read_dir(path).into_iter().flatten().flatten().map(size).sum()
}

impl Store {
    /// Expires the oldest hour at a resolution, if it ends by `limit`. Returns whether it did.
    fn expire_oldest(&self, resolution: Resolution, limit: i64) -> Result<bool> {
        let oldest = self.samples.segments(resolution).first_hour_from(0)?;
        let Some(hour) = oldest.filter(|&hour| (hour as i64 + 1) * HOUR <= limit) else {
            return Ok(false);
        };
        self.expire_hour(resolution, hour, true).map(|()| true)
    }

    /// Rolls up an hour that is days in the future, so that one node's wrong clock cannot crowd out
    /// other samples. Returns whether there was one.
    fn expire_future(&self, now: i64) -> Result<bool> {
        let soon = *catalog::hours(&(now..now + 48 * HOUR)).end();
        let Some(hour) = self.samples.segments(Resolution::Raw).first_hour_from(soon)? else {
            return Ok(false);
        };
        self.expire_hour(Resolution::Raw, hour, false).map(|()| true)
    }

    fn expire_hour(&self, resolution: Resolution, hour: u64, raises_watermark: bool) -> Result<()> {
        let segments = self.samples.segments(resolution);
        let seconds = hour as i64 * HOUR..(hour as i64 + 1) * HOUR;
        // Any segment that is added later waits for the next pass.
        let numbers = segments.numbers_in(&seconds)?;
        if resolution == Resolution::Raw {
            let mut nodes = BTreeSet::new();
            let mut rollups = Vec::new();
            for &number in &numbers {
                nodes.extend(segments.index(number)?.iter().map(|(extent, _)| extent.node.clone()));
            }
            for node in nodes {
                let blocks = self.samples.read(
                    &node,
                    &scatter_gather::read_span(&seconds),
                    |_| true,
                    |_| true,
                )?;
                rollups.extend(rollup::build(&node, hour, &blocks));
                if rollups.len() == SEAL_BATCH_SIZE {
                    self.samples.write_blocks(std::mem::take(&mut rollups))?;
                }
            }
            self.samples.write_blocks(rollups)?;
        }
        if raises_watermark {
            self.watermarks.raise(resolution, seconds.end)?;
        }
        numbers.into_iter().try_for_each(|number| segments.expire(hour, number))
    }

    /// Expires what is older than `limits`, and then more until usage is within the budget. Returns
    /// the bytes used.
    pub(crate) fn expire(&self, limits: [i64; 2], budget_bytes: u64) -> Result<u64> {
        self.disk_guard.admit_records(0)?;
        for resolution in [Resolution::Raw, Resolution::Rollup] {
            while self.expire_oldest(resolution, limits[resolution as usize])? {}
        }
        let now = Timestamp::now().as_second();
        loop {
            let used = bytes_in(&self.dir);
            if used <= budget_bytes {
                return Ok(used);
            }
            // An hour of rollups is small, so rollups are deleted only once they take half the
            // budget. The current hour and job records are never deleted.
            let rollups_crowd = bytes_in(&self.dir.join("rollups")) > budget_bytes / 2;
            if !(self.expire_future(now.max(self.watermarks.now().clock))?
                || rollups_crowd && self.expire_oldest(Resolution::Rollup, now)?
                || self.expire_oldest(Resolution::Raw, now)?)
            {
                return Ok(used);
            }
        }
    }
}

impl History {
    /// A conservative estimate of the current time: the earliest of the retention clock, the wall
    /// clock, and the median of the collectors' wall clocks.
    pub(crate) fn trusted_now(&self) -> i64 {
        let wall = Timestamp::now().as_second();
        let reports = self.mesh.reports();
        let peers = reports.iter().filter(|(name, _)| *name != self.mesh.own_name());
        let theirs = peers.clone().map(|(_, report)| report.trusted_second).max();
        self.store.watermarks.catch_up(theirs.unwrap_or(0).min(wall));
        let mut skews: Vec<i64> =
            peers.map(|(_, report)| report.skew_ms / 1000).chain([0]).collect();
        skews.sort_unstable();
        self.store.watermarks.now().clock.min(wall + skews[(skews.len() - 1) / 2].min(0))
    }

    /// For each resolution, the second before which data is too old to keep.
    pub(crate) fn age_limits(&self) -> [i64; 2] {
        let Policy { retention_seconds, rollup_retention_seconds, .. } =
            self.mesh.settings().policy;
        // Without a majority, a collector could not tell that its own clock has been wrong from the
        // start, so it expires nothing by age.
        let has_majority = self.mesh.reports().len() > self.mesh.settings().collectors.len() / 2;
        let now = if has_majority { self.trusted_now() } else { 0 };
        [retention_seconds, rollup_retention_seconds].map(|age| now.saturating_sub_unsigned(age))
    }

    /// For each resolution, the second before which repair pulls nothing, so that expired data is
    /// not brought back.
    pub(crate) fn repair_watermarks(&self) -> [i64; 2] {
        let limits = self.age_limits();
        [Resolution::Raw, Resolution::Rollup].map(|resolution| {
            let limit = limits[resolution as usize];
            self.store.watermarks.get(resolution).max(limit - limit.rem_euclid(HOUR))
        })
    }

    /// The second before which some collector has only rollups.
    pub(crate) fn highest_watermark(&self) -> i64 {
        let theirs = self.mesh.reports().into_values().map(|report| report.watermark);
        theirs.fold(self.store.watermarks.get(Resolution::Raw), i64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_clock_catches_up_with_a_peers_that_is_over_a_minute_ahead() {
        let scratch = tempfile::tempdir().unwrap();
        let floors = RetentionWatermarks::open(scratch.path().join("floors"));
        let start = floors.now().clock;
        let advance = |ahead| {
            floors.catch_up(start + ahead);
            floors.now().clock - start
        };
        assert_eq!([-3600, 60, 61].map(advance), [0, 0, 61]);
    }
}
