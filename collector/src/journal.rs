//! Job records, their papers, alerts and the admins' log, which every collector keeps for good. The
//! catalog is only their index.
//!
//! Only an entry that outranks what we have is appended, so collectors can read each other's
//! journals for ever without an echo.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::alert::Alert;
use anthill_protocol::disk::{At, NumberedFiles};
use anthill_protocol::job::JobRecord;
use anthill_protocol::settings::AdminAction;
use anthill_protocol::{JobId, Revision, codec, disk};
use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use crate::catalog::Catalog;
use crate::log::{Gap, Log, Page, Position};
use crate::papers::{Paper, Topic};
use crate::roll::Roll;
use crate::shelf::Place;
use crate::space::Space;
use crate::usage::{EdgeCache, Unmeasured};
use crate::{Result, usage};

const REWRITE_BATCH: usize = 256;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Entry {
    Job(Box<JobRecord>),
    Paper(Paper),
    Action(AdminAction),
    Alert(Box<Alert>),
}

impl Entry {
    pub(crate) fn rank(&self) -> (Revision, u64) {
        match self {
            Self::Job(record) => (record.revision, usage::measured_rank(record)),
            Self::Paper(paper) => (Revision::default(), paper.rank),
            Self::Alert(alert) => (Revision::default(), alert.rank()),
            Self::Action(_) => Default::default(),
        }
    }
}

pub(crate) struct Journal {
    log: Mutex<Log>,
    files: NumberedFiles,
    catalog: Catalog,
    pub(crate) roll: Roll,
    /// Until the reactions have taken them.
    pub(crate) changed_alerts: Mutex<Vec<Alert>>,
    pub(crate) unmeasured: Unmeasured,
    pub(crate) edge_cache: EdgeCache,
    space: Arc<Space>,
}

impl Journal {
    pub(crate) fn open(dir: PathBuf, catalog: Catalog, space: Arc<Space>) -> Result<Self> {
        let log = Log::open(dir)?;
        // Even if files are gone, a new one must not take a number that readers have passed.
        let log = log.starting_after(catalog.journal_position()?);
        log.replay(catalog.journal_position()?, |page| {
            // The catalog never had what is unreadable here, so only peers can supply it.
            if !page.gaps.is_empty() {
                page.gaps.iter().try_for_each(|gap| catalog.note_journal_gap(gap.at))?;
                catalog.doubt_everything()?;
            }
            catalog.index_journal(&catalog.news(page.entries)?, page.next)
        })?;
        if catalog.journal_start()?.is_none() {
            catalog.set_journal_start(log.reader().files.list()?.first().copied().unwrap_or(0))?;
        }
        let (files, roll) = (log.reader().files, Roll::new(catalog.clone()));
        Ok(Self {
            log: Mutex::new(log),
            files,
            catalog,
            roll,
            changed_alerts: Mutex::default(),
            unmeasured: Unmeasured::default(),
            edge_cache: EdgeCache::default(),
            space,
        })
    }

    /// Returns once the entries, or ones that outrank them, are on disk.
    pub(crate) fn merge(&self, entries: Vec<Entry>) -> Result<()> {
        let mut log = self.log.lock();
        let news = self.catalog.news(entries.into_iter().map(|entry| (entry, ())).collect())?;
        let news = news.into_iter().map(|(entry, ())| entry).collect();
        for (entry, _) in self.append(&mut log, news)? {
            match entry {
                Entry::Job(record) => {
                    self.roll.enter([&*record].into_iter());
                    self.unmeasured.note_record(&record);
                }
                Entry::Paper(Paper { job, topic: Topic::Summary, .. }) => self.unmeasured.add(job),
                Entry::Alert(alert) => self.changed_alerts.lock().push(*alert),
                Entry::Paper(_) | Entry::Action(_) => {}
            }
        }
        Ok(())
    }

    /// Writes and indexes the entries.
    fn append(&self, log: &mut Log, entries: Vec<Entry>) -> Result<Vec<(Entry, Place)>> {
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        let (mut records, mut spans) = (Vec::new(), Vec::new());
        for entry in &entries {
            let start = records.len() as u64;
            disk::put_record(&mut records, &codec::encode(entry));
            spans.push(start..records.len() as u64);
        }
        self.space.admit_records(records.len())?;
        log.append(&records)?;
        let (end, start) = (log.end(), log.end().offset - records.len() as u64);
        let places = spans.into_iter().map(|span| (end.file, start + span.start..start + span.end));
        let placed: Vec<_> = entries.into_iter().zip(places).collect();
        self.catalog.index_journal(&placed, end)?;
        Ok(placed)
    }

    /// One that is damaged is left to [`Self::scrub`].
    fn paper_at(&self, (file, span): &Place) -> Result<Option<Paper>> {
        let path = self.files.path(*file);
        match File::open(&path).and_then(|file| disk::read_record_at(&file, span.start)).at(&path) {
            Err(error) if error.is_damage() => Ok(None),
            record => Ok(match codec::decode(&record?) {
                Ok(Entry::Paper(paper)) => Some(paper),
                _ => None,
            }),
        }
    }

    pub(crate) fn papers(&self, job: JobId, topics: &[Topic]) -> Result<Vec<Paper>> {
        let mut papers = Vec::new();
        for topic in topics {
            if let Some(place) = self.catalog.paper(job, topic)? {
                papers.extend(self.paper_at(&place)?);
            }
        }
        Ok(papers)
    }

    pub(crate) fn page(&self, from: Position) -> Result<Option<Page<Entry>>> {
        let reader = self.log.lock().reader();
        Ok(reader.page(from)?)
    }

    /// Checks the page after `from`, and returns where the next begins. New damage is made good
    /// from the catalog, and what that lacks, from our peers.
    pub(crate) fn scrub(&self, from: Position) -> Result<Option<Position>> {
        if from == Position::default()
            && let Some(file) = self.missing_file()?
        {
            let path = self.files.path(file);
            tracing::error!(path = %path.display(), "rewriting the journal, which has lost a file");
            return self.rewrite().map(|()| None);
        }
        let Some(page) = self.page(from)? else { return Ok(None) };
        for Gap { at, cause } in &page.gaps {
            if !self.catalog.knows_journal_gap(*at)? {
                let path = self.files.path(at.file);
                tracing::error!(path = %path.display(), "rewriting the journal, which has {cause}");
                return self.rewrite().map(|()| None);
            }
        }
        Ok(Some(page.next))
    }

    /// The first file that has been written and not retired, but is gone.
    fn missing_file(&self) -> Result<Option<u64>> {
        let start = self.catalog.journal_start()?.unwrap_or(0);
        let end = self.log.lock().end();
        let present = self.files.list()?;
        let mut written = start..end.file + u64::from(end.offset > 0);
        Ok(written.find(|file| present.binary_search(file).is_err()))
    }

    /// Copies everything that the catalog has into new files, and retires the old ones. The log is
    /// locked for one batch at a time, so new entries are merged meanwhile.
    fn rewrite(&self) -> Result<()> {
        self.catalog.doubt_everything()?;
        let first_new = {
            let mut log = self.log.lock();
            log.rotate();
            log.end().file
        };
        let papers = self.catalog.all_papers().filter_map(|filed| {
            let read = filed.and_then(|(key, place)| match self.paper_at(&place)? {
                None => self.catalog.unfile(&key, &place).map(|()| None),
                paper => Ok(paper),
            });
            read.transpose().map(|paper| paper.map(Entry::Paper))
        });
        let mut entries = self.catalog.all_entries().chain(papers).peekable();
        while entries.peek().is_some() {
            self.space.admit_samples()?;
            self.append_again(entries.by_ref().take(REWRITE_BATCH).collect::<Result<_>>()?)?;
        }
        // Again, now that the damaged papers are known to be missing.
        self.catalog.doubt_everything()?;
        {
            let log = self.log.lock();
            self.catalog.index_journal(&[], log.end())?;
        }
        self.catalog.set_journal_start(first_new)?;
        for file in self.files.list()?.into_iter().filter(|&file| file < first_new) {
            self.retire(file)?;
        }
        Ok(())
    }

    /// Skips each entry that a newer one has replaced since it was read from the catalog.
    pub(crate) fn append_again(&self, entries: Vec<Entry>) -> Result<()> {
        let mut log = self.log.lock();
        let mut current = Vec::new();
        for entry in entries {
            if self.catalog.rank_held(&entry)? <= Some(entry.rank()) {
                current.push(entry);
            }
        }
        let appended = self.append(&mut log, current);
        MutexGuard::unlock_fair(log);
        appended.map(drop)
    }

    /// Deletes a file that has been copied, or sets it aside if any of it could not be read.
    fn retire(&self, file: u64) -> Result<()> {
        let mut from = Position { file, offset: 0 };
        while from.file == file
            && let Some(page) = self.page(from)?
        {
            if !page.gaps.is_empty() {
                return Ok(self.files.set_aside(file)?);
            }
            from = page.next;
        }
        let path = self.files.path(file);
        Ok(fs::remove_file(&path).at(&path)?)
    }
}
