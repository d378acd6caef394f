//! Turns samples into rollups, and drops rollups, by age and to stay within the disk budget.
//!
//! Each collector rolls up its own copy before it lets that go, so the number of copies holds.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use anthill_protocol::disk;
use anthill_protocol::settings::Policy;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::catalog::{self, HOUR};
use crate::samples::SEALED_AT_ONCE;
use crate::segment::Grain;
use crate::{History, Result, Store, gather, rollup};

/// In 2020. A machine that shows an earlier time has yet to learn it.
const CLOCK_NOT_SET_BEFORE: i64 = 1_600_000_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Saved {
    /// For each grain, the end of the newest hour that has expired.
    floors: [i64; 2],
    clock: i64,
}

/// How far expiry has got, and the clock that it goes by. That clock starts from the wall clock
/// once, and from then on counts only the time that we run, so that no jump can advance it.
pub(crate) struct Floors {
    path: PathBuf,
    saved: Mutex<(Saved, Instant)>,
}

impl Floors {
    pub(crate) fn open(path: PathBuf) -> Self {
        let new = Saved { floors: [0; 2], clock: Timestamp::now().as_second() };
        let mut saved: Saved = disk::load(&path).ok().flatten().unwrap_or(new);
        if saved.clock < CLOCK_NOT_SET_BEFORE {
            saved.clock = new.clock;
        }
        Self { path, saved: Mutex::new((saved, Instant::now())) }
    }

    fn now(&self) -> Saved {
        let (saved, since) = *self.saved.lock();
        Saved { clock: saved.clock + since.elapsed().as_secs() as i64, ..saved }
    }

    pub(crate) fn get(&self, grain: Grain) -> i64 {
        self.now().floors[grain as usize]
    }

    fn raise(&self, grain: Grain, second: i64) -> disk::Result<()> {
        let floor = second.max(self.get(grain));
        self.saved.lock().0.floors[grain as usize] = floor;
        self.save()
    }

    pub(crate) fn save(&self) -> disk::Result<()> {
        disk::save(&self.path, &self.now())
    }

    /// A peer that ran while we were down knows that more time has passed.
    fn catch_up(&self, peers_clock: i64) {
        let behind = peers_clock - self.now().clock;
        // Less is only rounding, which would add up.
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
    /// Expires the oldest hour of a grain, if it ends by `limit`. Returns whether it did.
    fn expire_oldest(&self, grain: Grain, limit: i64) -> Result<bool> {
        let oldest = self.samples.shelf(grain).first_hour_from(0)?;
        let Some(hour) = oldest.filter(|&hour| (hour as i64 + 1) * HOUR <= limit) else {
            return Ok(false);
        };
        self.expire_hour(grain, hour, true).map(|()| true)
    }

    /// Rolls up an hour that is days away, so that one node's clock crowds out nobody's samples.
    fn expire_future(&self, now: i64) -> Result<bool> {
        let soon = *catalog::hours(&(now..now + 48 * HOUR)).end();
        let Some(hour) = self.samples.shelf(Grain::Raw).first_hour_from(soon)? else {
            return Ok(false);
        };
        self.expire_hour(Grain::Raw, hour, false).map(|()| true)
    }

    fn expire_hour(&self, grain: Grain, hour: u64, raises_floor: bool) -> Result<()> {
        let (shelf, seconds) =
            (self.samples.shelf(grain), hour as i64 * HOUR..(hour as i64 + 1) * HOUR);
        // Any segment that comes later waits for the next pass.
        let numbers = shelf.numbers_in(&seconds)?;
        if grain == Grain::Raw {
            let (mut nodes, mut rollups) = (BTreeSet::new(), Vec::new());
            for &number in &numbers {
                nodes.extend(shelf.index(number)?.iter().map(|(extent, _)| extent.node.clone()));
            }
            for node in nodes {
                let blocks =
                    self.samples.read(&node, &gather::widened(&seconds), |_| true, |_| true)?;
                rollups.extend(rollup::make(&node, hour, &blocks));
                if rollups.len() == SEALED_AT_ONCE {
                    self.samples.shelve(std::mem::take(&mut rollups))?;
                }
            }
            self.samples.shelve(rollups)?;
        }
        if raises_floor {
            self.floors.raise(grain, seconds.end)?;
        }
        numbers.into_iter().try_for_each(|number| shelf.expire(hour, number))
    }

    /// Expires what is older than `limits`, and then what is over budget. Returns the bytes used.
    pub(crate) fn expire(&self, limits: [i64; 2], budget_bytes: u64) -> Result<u64> {
        self.space.admit_records(0)?;
        for grain in [Grain::Raw, Grain::Rollup] {
            while self.expire_oldest(grain, limits[grain as usize])? {}
        }
        let now = Timestamp::now().as_second();
        loop {
            let used = bytes_in(&self.dir);
            if used <= budget_bytes {
                return Ok(used);
            }
            // An hour of rollups is small, so they go only once they take half. The hour that is
            // being written never goes, and neither do job records.
            let rollups_crowd = bytes_in(&self.dir.join("rollups")) > budget_bytes / 2;
            if !(self.expire_future(now.max(self.floors.now().clock))?
                || rollups_crowd && self.expire_oldest(Grain::Rollup, now)?
                || self.expire_oldest(Grain::Raw, now)?)
            {
                return Ok(used);
            }
        }
    }
}

impl History {
    /// The present, by the most cautious of the clock that we count, our wall clock, and most of
    /// our peers' wall clocks.
    pub(crate) fn trusted_now(&self) -> i64 {
        let (wall, reports) = (Timestamp::now().as_second(), self.mesh.reports());
        let peers = reports.iter().filter(|(name, _)| *name != self.mesh.us());
        let theirs = peers.clone().map(|(_, report)| report.trusted_second).max();
        self.store.floors.catch_up(theirs.unwrap_or(0).min(wall));
        let mut skews: Vec<i64> =
            peers.map(|(_, report)| report.skew_ms / 1000).chain([0]).collect();
        skews.sort_unstable();
        self.store.floors.now().clock.min(wall + skews[(skews.len() - 1) / 2].min(0))
    }

    /// For each grain, the second before which it is too old to keep.
    pub(crate) fn age_limits(&self) -> [i64; 2] {
        let Policy { retention_seconds, rollup_retention_seconds, .. } =
            self.mesh.settings().policy;
        // Alone, we could not tell that our own clock has been wrong from the start.
        let has_majority = self.mesh.reports().len() > self.mesh.settings().collectors.len() / 2;
        let now = if has_majority { self.trusted_now() } else { 0 };
        [retention_seconds, rollup_retention_seconds].map(|age| now.saturating_sub_unsigned(age))
    }

    /// For each grain, the second before which we pull nothing, so that the expired stays so.
    pub(crate) fn pull_floors(&self) -> [i64; 2] {
        let limits = self.age_limits();
        [Grain::Raw, Grain::Rollup].map(|grain| {
            let limit = limits[grain as usize];
            self.store.floors.get(grain).max(limit - limit.rem_euclid(HOUR))
        })
    }

    /// Before this second, some collector has only rollups.
    pub(crate) fn highest_floor(&self) -> i64 {
        let theirs = self.mesh.reports().into_values().map(|report| report.floor);
        theirs.fold(self.store.floors.get(Grain::Raw), i64::max)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_clock_catches_up_with_a_peers_that_is_over_a_minute_ahead() {
        let scratch = tempfile::tempdir().unwrap();
        let floors = Floors::open(scratch.path().join("floors"));
        let start = floors.now().clock;
        let advance = |ahead| {
            floors.catch_up(start + ahead);
            floors.now().clock - start
        };
        assert_eq!([-3600, 60, 61].map(advance), [0, 0, 61]);
    }
}
