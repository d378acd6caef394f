//! Decides which history is old enough to expire, without trusting any one wall clock.
//!
//! The *retention clock* is set from the wall clock once, and then counts only the time that the
//! collector runs, so a jump of the wall clock cannot expire data. After downtime, the retention
//! clock catches up with those of the peers.

use anthill_protocol::config::settings::Policy;
use jiff::Timestamp;

use super::Replicas;
use crate::storage::catalog::HOUR;
use crate::storage::segment::Resolution;

impl Replicas {
    /// A conservative estimate of the current time: the earliest of the retention clock, the wall
    /// clock, and the median of the collectors' wall clocks.
    pub(crate) fn trusted_now(&self) -> i64 {
        let wall = Timestamp::now().as_second();
        let reports = self.mesh.reports();
        let peers = reports.iter().filter(|(name, _)| *name != self.mesh.own_name());
        let theirs = peers.map(|(_, report)| report.trusted_second).max();
        self.store.watermarks.catch_up(theirs.unwrap_or(0).min(wall));
        self.store.watermarks.clock().min(wall + (self.mesh.median_skew_ms() / 1000).min(0))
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

    /// The second before which at least one collector has replaced its samples with rollups.
    pub(crate) fn highest_watermark(&self) -> i64 {
        let theirs = self.mesh.reports().into_values().map(|report| report.watermark);
        theirs.fold(self.store.watermarks.get(Resolution::Raw), i64::max)
    }
}
