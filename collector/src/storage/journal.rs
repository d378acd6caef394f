//! The journal: job records, job blobs, assessments, alerts, nodes' availability and the admins' log, which every collector keeps
//! permanently, except that stack archives can expire. The catalog is only an index of it.
//!
//! An entry is appended only if it outranks the stored one, so collectors can replicate each
//! other's journals indefinitely without echoing entries back.

use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::JobId;
use anthill_protocol::alert::Alert;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, NumberedFiles, PathContext};
use parking_lot::{Mutex, MutexGuard};

use super::catalog::Catalog;
use super::disk_guard::DiskGuard;
use super::entry::{BlobKind, JobBlob, JournalEntry};
use super::job_index::JobIndex;
use super::log::{Gap, Log, LogPosition, Page, RecordLocation, Unreadable};
use super::unmeasured::UnmeasuredJobs;
use crate::error::Result;

const REWRITE_BATCH: usize = 256;
/// A file is compacted once replaced stacks take at least its size divided by this.
const COMPACTION_DIVISOR: u64 = 4;

pub(crate) struct Journal {
    log: Mutex<Log>,
    /// Held while entries are copied to new files, so that only one task does so at a time.
    copying: Mutex<()>,
    files: NumberedFiles,
    catalog: Catalog,
    pub(crate) job_index: JobIndex,
    /// Alerts that have changed and that the reactions have not taken yet.
    pub(crate) changed_alerts: Mutex<Vec<Alert>>,
    pub(crate) unmeasured: UnmeasuredJobs,
    disk_guard: Arc<DiskGuard>,
}

impl Journal {
    pub(crate) fn open(dir: PathBuf, catalog: Catalog, disk_guard: Arc<DiskGuard>) -> Result<Self> {
        let log = Log::open(dir)?;
        // Even if files have been deleted, a new file must not reuse a number that readers have
        // passed.
        let log = log.starting_after(catalog.journal_position()?);
        log.replay(catalog.journal_position()?, |page| {
            // The catalog never indexed the unreadable part, so only peers can supply it.
            if !page.gaps.is_empty() {
                page.gaps.iter().try_for_each(|gap| catalog.record_journal_gap(gap.at))?;
                catalog.invalidate_bookmarks()?;
            }
            catalog.index_journal(&catalog.replayed_entries(page.entries)?, page.next)
        })?;
        if catalog.journal_start()?.is_none() {
            catalog.set_journal_start(log.reader().files.list()?.first().copied().unwrap_or(0))?;
        }
        let files = log.reader().files;
        let job_index = JobIndex::new(catalog.clone());
        Ok(Self {
            log: Mutex::new(log),
            copying: Mutex::default(),
            files,
            catalog,
            job_index,
            changed_alerts: Mutex::default(),
            unmeasured: UnmeasuredJobs::default(),
            disk_guard,
        })
    }

    /// Stores the entries that outrank the stored ones, and returns once they are on disk.
    pub(crate) fn merge(&self, entries: Vec<JournalEntry>) -> Result<()> {
        let mut log = self.log.lock();
        let newer =
            self.catalog.newer_entries(entries.into_iter().map(|entry| (entry, ())).collect())?;
        let newer = newer.into_iter().map(|(entry, ())| entry).collect();
        for (entry, _) in self.append(&mut log, newer)? {
            match entry {
                JournalEntry::Job(record) => {
                    self.job_index.insert(&record);
                    self.unmeasured.add_if_unmeasured(&record);
                }
                JournalEntry::Blob(JobBlob { job, kind: BlobKind::Summary, .. }) => {
                    self.unmeasured.add(job)
                }
                JournalEntry::Assessment(assessment) => self.job_index.assess(&assessment),
                JournalEntry::NodeStatus(_) | JournalEntry::Maintenance(_) => {
                    self.job_index.add_availability(&entry)
                }
                JournalEntry::Alert(alert) => self.changed_alerts.lock().push(*alert),
                JournalEntry::Blob(_) | JournalEntry::Action(_) => {}
            }
        }
        Ok(())
    }

    /// Writes and indexes the entries.
    fn append(
        &self,
        log: &mut Log,
        entries: Vec<JournalEntry>,
    ) -> Result<Vec<(JournalEntry, RecordLocation)>> {
        if entries.is_empty() {
            return Ok(Vec::new());
        }
        let mut records = Vec::new();
        let mut spans = Vec::new();
        for entry in &entries {
            let start = records.len() as u64;
            disk::put_record(&mut records, &codec::encode(entry));
            spans.push(start..records.len() as u64);
        }
        self.disk_guard.admit_records(records.len())?;
        log.append(&records)?;
        let end = log.end();
        let start = log.end().offset - records.len() as u64;
        let locations =
            spans.into_iter().map(|span| (end.file, start + span.start..start + span.end));
        let located: Vec<_> = entries.into_iter().zip(locations).collect();
        self.catalog.index_journal(&located, end)?;
        Ok(located)
    }

    /// Reads the blob at a location. A corrupt blob gives `None`, and is left for [`Self::scrub`]
    /// to repair.
    fn blob_at(&self, (file, span): &RecordLocation) -> Result<Option<JobBlob>> {
        let path = self.files.path(*file);
        match File::open(&path).and_then(|file| disk::read_record_at(&file, span.start)).at(&path) {
            Err(error) if error.is_corruption() => Ok(None),
            record => Ok(match codec::decode(&record?) {
                Ok(JournalEntry::Blob(blob)) => Some(blob),
                _ => None,
            }),
        }
    }

    pub(crate) fn blobs(&self, job: JobId, kinds: &[BlobKind]) -> Result<Vec<JobBlob>> {
        let mut blobs = Vec::new();
        for kind in kinds {
            let mut tried = None;
            // Compaction may move the blob between the look-up and the read.
            while let Some(location) =
                self.catalog.blob_location(job, kind)?.filter(|at| tried.as_ref() != Some(at))
            {
                if let Some(blob) = self.blob_at(&location)? {
                    blobs.push(blob);
                    break;
                }
                tried = Some(location);
            }
        }
        Ok(blobs)
    }

    pub(crate) fn page(&self, from: LogPosition) -> Result<Option<Page<JournalEntry>>> {
        let reader = self.log.lock().reader();
        Ok(reader.page(from)?)
    }

    /// Verifies the page after `from`, and returns where the next page begins. New corruption is
    /// repaired from the catalog, and whatever the catalog lacks is fetched from peers.
    pub(crate) fn scrub(&self, from: LogPosition) -> Result<Option<LogPosition>> {
        if from == LogPosition::default()
            && let Some(file) = self.missing_file()?
        {
            let path = self.files.path(file);
            tracing::error!(path = %path.display(), "rewriting the journal, which has lost a file");
            return self.rewrite().map(|()| None);
        }
        let Some(page) = self.page(from)? else { return Ok(None) };
        for Gap { at, cause } in &page.gaps {
            if !self.catalog.has_journal_gap(*at)? {
                let path = self.files.path(at.file);
                tracing::error!(path = %path.display(), "rewriting the journal, which has {cause}");
                return self.rewrite().map(|()| None);
            }
        }
        Ok(Some(page.next))
    }

    /// The first journal file that should exist (it was written and never retired) but is missing.
    fn missing_file(&self) -> Result<Option<u64>> {
        let start = self.catalog.journal_start()?.unwrap_or(0);
        let end = self.log.lock().end();
        let present = self.files.list()?;
        let mut written = start..end.file + u64::from(end.offset > 0);
        Ok(written.find(|file| present.binary_search(file).is_err()))
    }

    /// Copies everything in the catalog into new files, and retires the old ones. The log is locked
    /// for one batch at a time, so new entries can be merged meanwhile.
    fn rewrite(&self) -> Result<()> {
        let _copying = self.copying.lock();
        self.catalog.invalidate_bookmarks()?;
        let first_new = {
            let mut log = self.log.lock();
            log.rotate();
            log.end().file
        };
        let blobs = self.catalog.all_blobs().filter_map(|listed| {
            let read = listed.and_then(|(key, location)| match self.blob_at(&location)? {
                None => self.catalog.remove_blob(&key, &location).map(|()| None),
                blob => Ok(blob),
            });
            read.transpose().map(|blob| blob.map(JournalEntry::Blob))
        });
        let mut entries = self.catalog.all_entries().chain(blobs).peekable();
        while entries.peek().is_some() {
            self.disk_guard.admit_samples()?;
            self.append_again(entries.by_ref().take(REWRITE_BATCH).collect::<Result<_>>()?)?;
        }
        // Reset repair's bookmarks again, so that the blobs that have just turned out to be corrupt
        // are fetched from peers.
        self.catalog.invalidate_bookmarks()?;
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

    /// Frees the space of expired stacks, in each file where they reach the share that
    /// `COMPACTION_DIVISOR` sets.
    pub(crate) fn compact(&self) -> Result<()> {
        let Some(_copying) = self.copying.try_lock() else { return Ok(()) };
        for (file, replaced_bytes) in self.catalog.replaced_bytes()? {
            let size = fs::metadata(self.files.path(file)).map_or(0, |found| found.len());
            if replaced_bytes * COMPACTION_DIVISOR >= size {
                if size > 0 {
                    self.compact_file(file)?;
                }
                self.catalog.clear_replaced_bytes(file)?;
            }
        }
        Ok(())
    }

    /// Copies a file's current entries to the end of the journal, and empties the file. A peer that
    /// has not read them yet finds them there. The empty file stays, to show that none is missing.
    fn compact_file(&self, file: u64) -> Result<()> {
        {
            let mut log = self.log.lock();
            if log.end().file == file {
                log.rotate();
            }
        }
        let mut from = LogPosition { file, offset: 0 };
        while from.file == file
            && let Some(page) = self.page(from)?
        {
            for Gap { at, cause } in &page.gaps {
                // Only a write that a crash cut short may be discarded. Damage is left to the scrub.
                if !(matches!(cause, Unreadable::Tail) && self.catalog.has_journal_gap(*at)?) {
                    return Ok(());
                }
            }
            self.append_again(page.entries.into_iter().map(|(entry, _)| entry).collect())?;
            from = page.next;
        }
        // The file is replaced and not truncated, so that a reader sees all of it or none.
        Ok(disk::replace(&self.files.path(file), &[])?)
    }

    /// Re-appends entries read from the catalog, skipping any that a newer entry has replaced
    /// since.
    pub(crate) fn append_again(&self, entries: Vec<JournalEntry>) -> Result<()> {
        let mut log = self.log.lock();
        let mut current = Vec::new();
        for entry in entries {
            if self.catalog.stored_rank(&entry)? <= Some(entry.rank()) {
                current.push(entry);
            }
        }
        let appended = self.append(&mut log, current);
        MutexGuard::unlock_fair(log);
        appended.map(drop)
    }

    /// Deletes a file that has been copied, or quarantines it if any part was unreadable.
    fn retire(&self, file: u64) -> Result<()> {
        let mut from = LogPosition { file, offset: 0 };
        while from.file == file
            && let Some(page) = self.page(from)?
        {
            if !page.gaps.is_empty() {
                return Ok(self.files.quarantine(file)?);
            }
            from = page.next;
        }
        let path = self.files.path(file);
        Ok(fs::remove_file(&path).at(&path)?)
    }
}
