//! Rolls up old samples and deletes old rollups, by age and to stay within the disk budget.
//!
//! Each collector rolls up its own copy before deleting it, so the number of copies is preserved.

use std::collections::BTreeSet;
use std::fs;
use std::path::Path;

use jiff::Timestamp;

use crate::error::Result;
use crate::query::{rollup, scatter_gather};
use crate::storage::catalog::{self, HOUR};
use crate::storage::samples::SEAL_BATCH_SIZE;
use crate::storage::segment::Resolution;
use crate::storage::store::Store;

pub(super) fn bytes_in(path: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => bytes_in(&entry.path()),
        found => found.map_or(0, |found| found.len()),
    };
    fs::read_dir(path).into_iter().flatten().flatten().map(size).sum()
}

impl Store {
    /// Works out how far the samples of a restored backup had expired. A backup does not say, and
    /// queries would otherwise look for samples where there are only rollups. The samples must have
    /// been sealed.
    pub fn restore_watermark(&self) -> Result<()> {
        let current_hour = (Timestamp::now().as_second() / HOUR) as u64;
        let oldest_samples = self.samples.segments(Resolution::Raw).first_hour_from(0)?;
        // A later rollup is from a node whose clock was ahead, and says nothing about expiry.
        let limit = oldest_samples.map_or(current_hour, |hour| hour.min(current_hour));
        let rollups = self.samples.segments(Resolution::Rollup);
        let mut end = 0;
        while let Some(hour) = rollups.first_hour_from(end)?.filter(|&hour| hour < limit) {
            end = hour + 1;
        }
        Ok(self.watermarks.raise(Resolution::Raw, end as i64 * HOUR)?)
    }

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
        tracing::debug!(?resolution, ?seconds, segments = numbers.len(), "expiring an hour");
        if resolution == Resolution::Raw {
            numbers.last().map_or(Ok(()), |&last| self.update_overviews_through(last))?;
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
        // Queries read overviews in place of both samples and rollups, so an overview is deleted
        // only once both of those have expired.
        let [samples_end, rollups_end] =
            [Resolution::Raw, Resolution::Rollup].map(|resolution| self.watermarks.get(resolution));
        self.overviews.expire(samples_end.min(rollups_end))?;
        let now = Timestamp::now().as_second();
        loop {
            let used = bytes_in(&self.dir);
            if used <= budget_bytes {
                return Ok(used);
            }
            // Rollups are far smaller than samples, so they are deleted to save space only once
            // they take half the budget. The current hour's samples and the job records are never
            // deleted.
            let rollups_crowd = bytes_in(&self.dir.join("rollups")) > budget_bytes / 2;
            if !(self.expire_future(now.max(self.watermarks.clock()))?
                || rollups_crowd && self.expire_oldest(Resolution::Rollup, now)?
                || self.expire_oldest(Resolution::Raw, now)?)
            {
                return Ok(used);
            }
        }
    }
}
