//! Keeps history from filling its disk. Samples are rejected first, to leave space for the queue's
//! state.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::encoding::disk::{
    FileError, MIN_FREE_BYTES, free_and_total_bytes, has_free_space,
};
use anthill_protocol::units::format_size;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::error::{HistoryError, Result};

const MAX_RESERVE_BYTES: u64 = 256 << 20;
/// How long samples are rejected after a write has failed.
const RETRY_AFTER: Duration = Duration::from_secs(3);

pub(crate) struct DiskGuard {
    dir: PathBuf,
    shortage: Mutex<Option<String>>,
    failure: Mutex<Option<(Instant, String)>>,
}

impl DiskGuard {
    pub(crate) fn new(dir: &Path) -> Self {
        let guard = Self { dir: dir.into(), shortage: None.into(), failure: None.into() };
        guard.refresh();
        guard
    }

    pub(crate) fn size_bytes(&self) -> Option<u64> {
        free_and_total_bytes(&self.dir).ok().map(|(_, size)| size).filter(|&size| size > 0)
    }

    pub(crate) fn refresh(&self) {
        let (free, size) = free_and_total_bytes(&self.dir).unwrap_or_default();
        let reserve = (size / 20).clamp(2 * MIN_FREE_BYTES, MAX_RESERVE_BYTES);
        *self.shortage.lock() = (size > 0 && free < reserve)
            .then(|| format!("its disk is full, with under {} free", format_size(reserve)));
    }

    pub(crate) fn problem(&self) -> Option<String> {
        let failure = self.failure.lock().clone().filter(|(at, _)| at.elapsed() < RETRY_AFTER);
        self.shortage.lock().clone().or(failure.map(|(_, why)| why))
    }

    pub(crate) fn admit_samples(&self) -> Result<()> {
        self.problem().map_or(Ok(()), |why| Err(HistoryError::Full(why)))
    }

    pub(crate) fn admit_records(&self, bytes: usize) -> Result<()> {
        let full = || HistoryError::Full("its disk is full".into());
        has_free_space(&self.dir, bytes as u64).then_some(()).ok_or_else(full)
    }

    pub(crate) fn record_failure(&self, error: &FileError) {
        tracing::error!(%error, "cannot store samples");
        *self.failure.lock() = Some((Instant::now(), error.to_string()));
    }
}
