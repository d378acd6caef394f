//! The collector, which keeps history. Internal to Anthill.
//!
//! Frames arrive through `ingest`, wait in a `log`, and are sealed by `samples` into `segment`
//! files of column `block`s. Job records and summaries go to the `journal`. The sled `catalog`
//! indexes both, and can be rebuilt from them. `query` and `profile` read it all back.
//!
//! Start with [`History`]. Its methods block on the disk unless they are `async`.

mod block;
mod catalog;
mod columns;
mod ingest;
mod journal;
mod live;
mod log;
mod profile;
mod query;
mod rates;
mod samples;
mod segment;
#[cfg(test)]
mod tests;

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anthill_plugins::{Findings, ScriptError};
use anthill_protocol::JobId;
use anthill_protocol::disk::{self, FileError};
use anthill_protocol::job::JobRecord;
use anthill_protocol::request::Refusal;

pub use live::{Live, Sighting};

use crate::catalog::Catalog;
use crate::ingest::Ingest;
use crate::journal::{Entry, Journal};
use crate::samples::Samples;

const SEAL_EVERY: Duration = Duration::from_secs(300);
/// A chunk that has not grown for this long is taken to be complete. If it is not, the longer
/// copy replaces it later.
const SEAL_WHEN_IDLE: Duration = Duration::from_secs(30);
const SUMMARISE_EVERY: Duration = Duration::from_secs(2);

#[derive(Debug, thiserror::Error)]
pub enum HistoryError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error("the catalog failed: {0}")]
    Catalog(#[from] sled::Error),
    #[error("the catalog is damaged, and will be rebuilt if its folder is deleted: {0}")]
    CatalogValue(#[from] anthill_protocol::codec::DecodeError),
    #[error(transparent)]
    Script(#[from] ScriptError),
}

impl From<HistoryError> for Refusal {
    fn from(error: HistoryError) -> Self {
        Self::Unavailable(error.to_string())
    }
}

type Result<T, E = HistoryError> = std::result::Result<T, E>;

pub struct History {
    catalog: Catalog,
    journal: Journal,
    samples: Arc<Samples>,
    ingest: Ingest,
    live: Live,
    findings: Findings,
}

impl History {
    /// Opens the history in `dir`, and brings the catalog up to date with the files.
    pub fn open(dir: &Path) -> Result<Self> {
        disk::claim_format(dir)?;
        let catalog = Catalog::open(&dir.join("sled"))?;
        let journal = Journal::open(dir.join("journal"), catalog.clone())?;
        let samples = Arc::new(Samples::open(dir, catalog.clone())?);
        let ingest = Ingest::start(samples.clone());
        Ok(Self {
            catalog,
            journal,
            samples,
            ingest,
            live: Live::default(),
            findings: Findings::shipped()?,
        })
    }

    pub fn live(&self) -> &Live {
        &self.live
    }

    /// Why samples cannot be stored at the moment, if they cannot.
    pub fn problem(&self) -> Option<String> {
        self.samples.problem()
    }

    /// Returns once the records are on disk.
    pub fn record_jobs(&self, records: Vec<JobRecord>) -> Result<()> {
        self.journal
            .append(records.into_iter().map(|record| Entry::Job(Box::new(record))).collect())
    }

    pub fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        self.catalog.job(id)
    }

    /// Up to `limit` jobs below `before`, newest first.
    pub fn jobs(&self, user: Option<&str>, before: JobId, limit: usize) -> Result<Vec<JobRecord>> {
        self.catalog.jobs(user, before, limit)
    }

    /// Seals samples and summarises finished jobs, for as long as it is polled.
    pub async fn maintain(self: &Arc<Self>) {
        tokio::join!(
            self.every(SEAL_EVERY, |history| history.samples.seal(SEAL_WHEN_IDLE)),
            self.every(SUMMARISE_EVERY, Self::summarise_finished),
        );
    }

    async fn every(self: &Arc<Self>, period: Duration, chore: fn(&Self) -> Result<()>) {
        loop {
            let history = self.clone();
            if let Ok(Err(error)) = tokio::task::spawn_blocking(move || chore(&history)).await {
                tracing::warn!(%error, "upkeep failed, and will be tried again");
            }
            tokio::time::sleep(period).await;
        }
    }

    /// Seals everything, so that the next start has no log to replay.
    pub fn close(&self) -> Result<()> {
        self.samples.seal(Duration::ZERO)?;
        self.catalog.flush()
    }
}
