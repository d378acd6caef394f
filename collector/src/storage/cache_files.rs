//! Saves what has been computed so far about running attempts, so that a restarted collector need
//! not compute it again.
//!
//! The files are only a cache. They are not replicated, and an unreadable file is ignored.

use std::fs;
use std::path::PathBuf;
use std::time::SystemTime;

use anthill_protocol::AttemptId;
use anthill_protocol::encoding::disk::{self, PathContext};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::entry::Compressed;

/// A directory with one file for each attempt.
pub(crate) struct CacheFiles(PathBuf);

impl CacheFiles {
    pub(crate) fn open(dir: PathBuf) -> disk::Result<Self> {
        disk::create_dir(&dir, 0o700)?;
        Ok(Self(dir))
    }

    fn path(&self, attempt: AttemptId) -> PathBuf {
        self.0.join(attempt.to_string())
    }

    pub(crate) fn save(&self, attempt: AttemptId, content: &impl Serialize) -> disk::Result<()> {
        disk::save(&self.path(attempt), &Compressed::of(content))
    }

    pub(crate) fn load<T: DeserializeOwned>(&self, attempt: AttemptId) -> Option<T> {
        disk::load::<Compressed>(&self.path(attempt)).ok()??.content()
    }

    pub(crate) fn saved_at(&self, attempt: AttemptId) -> Option<SystemTime> {
        fs::metadata(self.path(attempt)).ok()?.modified().ok()
    }

    pub(crate) fn attempts(&self) -> Vec<AttemptId> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    pub(crate) fn remove(&self, attempt: AttemptId) -> disk::Result<()> {
        let path = self.path(attempt);
        fs::remove_file(&path).at(&path)
    }
}
