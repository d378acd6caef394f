//! Job records and summaries, which are kept for good. The catalog is only their index.

use std::path::PathBuf;

use anthill_protocol::job::JobRecord;
use anthill_protocol::profile::Summary;
use anthill_protocol::{JobId, codec, disk};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::catalog::Catalog;
use crate::log::Log;

#[derive(Serialize, Deserialize)]
pub(crate) enum Entry {
    Job(Box<JobRecord>),
    Summary(JobId, Summary),
}

pub(crate) struct Journal {
    log: Mutex<Log>,
    catalog: Catalog,
}

impl Journal {
    pub(crate) fn open(dir: PathBuf, catalog: Catalog) -> Result<Self> {
        let log = Log::open(dir)?;
        log.replay(catalog.journal_position()?, |entries, end| {
            catalog.index_journal(entries, end)
        })?;
        Ok(Self { log: Mutex::new(log), catalog })
    }

    pub(crate) fn append(&self, entries: Vec<Entry>) -> Result<()> {
        if entries.is_empty() {
            return Ok(());
        }
        let mut records = Vec::new();
        for entry in &entries {
            disk::put_record(&mut records, &codec::encode(entry));
        }
        let mut log = self.log.lock();
        log.append(&records)?;
        self.catalog.index_journal(entries, log.end())
    }
}
