//! How far expiry has progressed, and the clock that it uses.

use std::path::PathBuf;

use anthill_protocol::encoding::disk;
use jiff::Timestamp;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use super::segment::Resolution;

/// A time in 2020. A machine that shows an earlier time has not set its clock yet.
const CLOCK_NOT_SET_BEFORE: i64 = 1_600_000_000;

#[derive(Clone, Copy, Serialize, Deserialize)]
struct SavedWatermarks {
    /// For each resolution, the end of the newest hour that has expired.
    #[serde(rename = "floors")]
    watermarks: [i64; 2],
    clock: i64,
}

/// How far expiry has progressed, and the clock that it uses. That clock is set from the wall clock
/// once, and then counts only the time that the collector runs, so that a clock jump cannot expire
/// data.
pub(crate) struct RetentionWatermarks {
    /// The file's path. The lock is held from reading `saved` until the file is replaced. All saves
    /// share one temporary file, and an older value must not overwrite a newer one.
    path: Mutex<PathBuf>,
    saved: Mutex<(SavedWatermarks, Instant)>,
}

impl RetentionWatermarks {
    pub(crate) fn open(path: PathBuf) -> Self {
        let new = SavedWatermarks { watermarks: [0; 2], clock: Timestamp::now().as_second() };
        let mut saved: SavedWatermarks = disk::load(&path).ok().flatten().unwrap_or(new);
        if saved.clock < CLOCK_NOT_SET_BEFORE {
            saved.clock = new.clock;
        }
        Self { path: Mutex::new(path), saved: Mutex::new((saved, Instant::now())) }
    }

    fn now(&self) -> SavedWatermarks {
        let (saved, since) = *self.saved.lock();
        SavedWatermarks { clock: saved.clock + since.elapsed().as_secs() as i64, ..saved }
    }

    pub(crate) fn clock(&self) -> i64 {
        self.now().clock
    }

    pub(crate) fn get(&self, resolution: Resolution) -> i64 {
        self.now().watermarks[resolution as usize]
    }

    pub(crate) fn raise(&self, resolution: Resolution, second: i64) -> disk::Result<()> {
        let watermark = second.max(self.get(resolution));
        self.saved.lock().0.watermarks[resolution as usize] = watermark;
        self.save()
    }

    pub(crate) fn save(&self) -> disk::Result<()> {
        let path = self.path.lock();
        disk::save(&path, &self.now())
    }

    /// Advances the clock to a peer's, which has counted the time that this collector was down.
    pub(crate) fn catch_up(&self, peers_clock: i64) {
        // Hold the lock throughout, or two tasks could each add the difference.
        let (saved, since) = &mut *self.saved.lock();
        let behind = peers_clock - (saved.clock + since.elapsed().as_secs() as i64);
        // A smaller difference is only rounding, which would accumulate.
        if behind > 60 {
            saved.clock += behind;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn the_clock_catches_up_with_a_peers_that_is_over_a_minute_ahead() {
        let scratch = tempfile::tempdir().unwrap();
        let watermarks = RetentionWatermarks::open(scratch.path().join("floors"));
        let start = watermarks.clock();
        let advance = |ahead| {
            watermarks.catch_up(start + ahead);
            watermarks.clock() - start
        };
        assert_eq!([-3600, 60, 61].map(advance), [0, 0, 61]);
    }

    #[test]
    fn saves_from_several_threads_all_succeed_and_keep_the_newest_watermark() {
        let scratch = tempfile::tempdir().unwrap();
        let path = scratch.path().join("floors");
        let watermarks = RetentionWatermarks::open(path.clone());
        std::thread::scope(|scope| {
            for _ in 0..3 {
                scope.spawn(|| (0..20).try_for_each(|_| watermarks.save()).unwrap());
            }
            for second in 1..=20 {
                watermarks.raise(Resolution::Raw, second).unwrap();
                assert_eq!(RetentionWatermarks::open(path.clone()).get(Resolution::Raw), second);
            }
        });
    }
}
