//! Keeps the part of a long job's summary that has been computed so far, so that a restarted
//! collector need not read all the job's samples again.
//!
//! The files are only a cache. They are not replicated, and one that cannot be read is ignored.

use std::fs;
use std::path::PathBuf;

use anthill_protocol::AttemptId;
use anthill_protocol::encoding::disk::{self, PathContext};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::entry::Compressed;

pub(crate) struct PartialSummaries(PathBuf);

impl PartialSummaries {
    pub(crate) fn open(dir: PathBuf) -> disk::Result<Self> {
        disk::create_dir(&dir, 0o700)?;
        Ok(Self(dir))
    }

    fn path(&self, attempt: AttemptId) -> PathBuf {
        self.0.join(attempt.to_string())
    }

    pub(crate) fn save(&self, attempt: AttemptId, summary: &impl Serialize) -> disk::Result<()> {
        disk::save(&self.path(attempt), &Compressed::of(summary))
    }

    pub(crate) fn load<T: DeserializeOwned>(&self, attempt: AttemptId) -> Option<T> {
        disk::load::<Compressed>(&self.path(attempt)).ok()??.content()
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
