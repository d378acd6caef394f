//! Job records, summaries and the admins' log, which every collector keeps for good. The catalog
//! is only their index.
//!
//! Only an entry that outranks what we have is appended, so collectors can read each other's
//! journals for ever without an echo.

use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::job::JobRecord;
use anthill_protocol::profile::Summary;
use anthill_protocol::settings::AdminAction;
use anthill_protocol::{JobId, Revision, codec, disk};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::Result;
use crate::catalog::Catalog;
use crate::log::{Log, Page, Position};
use crate::space::Space;

const REWRITE_BATCH_BYTES: usize = 4 << 20;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Entry {
    Job(Box<JobRecord>),
    Summary(JobId, Summary),
    Action(AdminAction),
}

impl Entry {
    pub(crate) fn rank(&self) -> (Revision, u64) {
        match self {
            Self::Job(record) => (record.revision, 0),
            Self::Summary(_, summary) => (Revision::default(), summary.samples),
            Self::Action(_) => Default::default(),
        }
    }
}

pub(crate) struct Journal {
    log: Mutex<Log>,
    catalog: Catalog,
    space: Arc<Space>,
}

impl Journal {
    pub(crate) fn open(dir: PathBuf, catalog: Catalog, space: Arc<Space>) -> Result<Self> {
        let log = Log::open(dir)?;
        // Even if files are gone, a new one must not take a number that readers have passed.
        let log = log.starting_after(catalog.journal_position()?);
        log.replay(catalog.journal_position()?, |entries, end| {
            catalog.index_journal(&catalog.news(entries)?, end)
        })?;
        Ok(Self { log: Mutex::new(log), catalog, space })
    }

    /// Returns once the entries, or ones that outrank them, are on disk.
    pub(crate) fn merge(&self, entries: Vec<Entry>) -> Result<()> {
        let mut log = self.log.lock();
        let (news, mut records) = (self.catalog.news(entries)?, Vec::new());
        if news.is_empty() {
            return Ok(());
        }
        news.iter().for_each(|entry| disk::put_record(&mut records, &codec::encode(entry)));
        self.space.admit_records(records.len())?;
        log.append(&records)?;
        self.catalog.index_journal(&news, log.end())
    }

    pub(crate) fn page(&self, from: Position) -> Result<Option<Page<Entry>>> {
        let reader = self.log.lock().reader();
        Ok(reader.page(from)?)
    }

    /// Checks the page after `from`, and returns where the next begins. Damage is made good from
    /// the catalog, and what that lacks, from our peers.
    pub(crate) fn scrub(&self, from: Position) -> Result<Option<Position>> {
        let page = self.page(from)?;
        if page.as_ref().is_none_or(|page| page.is_intact) {
            return Ok(page.map(|page| page.next));
        }
        self.catalog.doubt_everything()?;
        let mut log = self.log.lock();
        log.rotate();
        let (files, first_new, mut records) = (log.reader().files, log.end().file, Vec::new());
        let mut entries = self.catalog.all_entries().peekable();
        while let Some(entry) = entries.next() {
            disk::put_record(&mut records, &codec::encode(&entry?));
            if records.len() > REWRITE_BATCH_BYTES || entries.peek().is_none() {
                self.space.admit_samples()?;
                log.append(&std::mem::take(&mut records))?;
            }
        }
        self.catalog.index_journal(&[], log.end())?;
        if let Some(damaged) = files.list()?.into_iter().find(|&file| file >= from.file) {
            files.set_aside(damaged)?;
        }
        log.remove_before(first_new)?;
        Ok(None)
    }
}
