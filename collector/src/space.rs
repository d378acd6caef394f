//! Keeps history from filling its disk. Samples stop first, to leave room for the queue.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::units::format_size;
use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{HistoryError, Result};

/// Below this, nothing at all is written.
const LAST_BYTES: u64 = 2 << 20;
const MAX_RESERVE_BYTES: u64 = 256 << 20;
/// How long samples are refused after a write has failed.
const RETRY_AFTER: Duration = Duration::from_secs(3);

/// The free bytes and the size of the file system that holds `dir`.
fn measure(dir: &Path) -> disk::Result<(u64, u64)> {
    let found = nix::sys::statvfs::statvfs(dir).at(dir)?;
    Ok((found.blocks_available() * found.fragment_size(), found.blocks() * found.fragment_size()))
}

/// Whether `bytes` of something that cannot wait may be written in `dir`. A file system that
/// gives no size is taken at its word when it is written to.
pub fn has_room(dir: &Path, bytes: u64) -> bool {
    !measure(dir).is_ok_and(|(free, size)| size > 0 && free < LAST_BYTES + bytes)
}

pub(crate) struct Space {
    dir: PathBuf,
    shortage: Mutex<Option<String>>,
    failure: Mutex<Option<(Instant, String)>>,
}

impl Space {
    pub(crate) fn new(dir: &Path) -> Self {
        let space = Self { dir: dir.into(), shortage: None.into(), failure: None.into() };
        space.refresh();
        space
    }

    pub(crate) fn size_bytes(&self) -> Option<u64> {
        measure(&self.dir).ok().map(|(_, size)| size).filter(|&size| size > 0)
    }

    pub(crate) fn refresh(&self) {
        let (free, size) = measure(&self.dir).unwrap_or_default();
        let reserve = (size / 20).clamp(2 * LAST_BYTES, MAX_RESERVE_BYTES);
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
        has_room(&self.dir, bytes as u64).then_some(()).ok_or_else(full)
    }

    pub(crate) fn note_failure(&self, error: &FileError) {
        tracing::error!(%error, "cannot store samples");
        *self.failure.lock() = Some((Instant::now(), error.to_string()));
    }
}
