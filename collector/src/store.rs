//! One collector's own copy of history. Everything here blocks on the disk.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::job::JobRecord;
use anthill_protocol::settings::AdminAction;
use anthill_protocol::{JobId, disk};

use crate::Result;
use crate::catalog::Catalog;
use crate::journal::{Entry, Journal};
use crate::latest::Latest;
use crate::retention::Floors;
use crate::samples::Samples;
use crate::space::Space;

pub struct Store {
    pub(crate) dir: PathBuf,
    pub(crate) catalog: Catalog,
    pub(crate) journal: Journal,
    pub(crate) samples: Samples,
    pub(crate) latest: Latest,
    pub(crate) floors: Floors,
    pub(crate) space: Arc<Space>,
}

impl Store {
    /// Opens the history in `dir`, and brings the catalog up to date with the files.
    pub fn open(dir: &Path) -> Result<Self> {
        disk::create_dir(dir, 0o700)?;
        disk::claim_format(dir)?;
        let (catalog, space) = (Catalog::open(&dir.join("sled"))?, Arc::new(Space::new(dir)));
        Ok(Self {
            dir: dir.into(),
            journal: Journal::open(dir.join("journal"), catalog.clone(), space.clone())?,
            samples: Samples::open(dir, &catalog, space.clone())?,
            latest: Latest::default(),
            floors: Floors::open(dir.join("floors")),
            catalog,
            space,
        })
    }

    pub fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        self.catalog.job(id)
    }

    pub fn highest_job(&self) -> Result<Option<JobId>> {
        self.catalog.highest_job()
    }

    /// Adds to the admins' log those of the actions that it lacks.
    pub fn record_actions(&self, actions: Vec<AdminAction>) -> Result<()> {
        self.journal.merge(actions.into_iter().map(Entry::Action).collect())
    }

    /// Seals everything, so that the next start has no log to replay.
    pub fn close(&self) -> Result<()> {
        if self.space.problem().is_none() {
            self.samples.seal(Duration::ZERO)?;
            self.floors.save()?;
            self.catalog.flush()?;
        }
        Ok(())
    }
}
