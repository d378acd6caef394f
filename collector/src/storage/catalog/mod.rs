//! The catalog: a sled index over the journal and the segments.
//!
//! sled can lose flushed writes in a power cut, so nothing is stored only here. Each batch records
//! the position in the files that it covers, and opening replays the files from there. All keys
//! share one tree, which makes a batch atomic.

mod alerts;
mod assessments;
pub(crate) mod stacks;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anthill_protocol::config::settings::AdminAction;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::job::JobRecord;
use anthill_protocol::job::record::Origin;
use anthill_protocol::{JobId, Name, RandomId, Revision};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::curves::UsageCurves;
use super::entry::{BlobKind, JobBlob, JournalEntry};
use super::log::{LogPosition, RecordLocation};
use super::segment::Resolution;
use crate::error::Result;

/// The size of sled's page cache. The size is small because sled counts each page at its size on
/// disk, although the page takes more in memory.
const CACHE_BYTES: u64 = 8 << 20;
/// The most journal entries in one sled batch. Until a batch is done, sled keeps about 16 KB of
/// replaced pages for each entry in it.
const ENTRIES_PER_BATCH: usize = 128;
pub(crate) const HOUR: i64 = 3600;

const ID: &[u8] = b"=id";
const LOSS_TOKEN: &[u8] = b"=doubts";
const JOURNAL_POSITION: &[u8] = b"=journal";
/// The key for the number of the journal's first file. The other files are numbered consecutively
/// from it.
const JOURNAL_START: &[u8] = b"=first";
/// Key prefix, followed by a journal position that was already unreadable when it was first
/// indexed.
const JOURNAL_GAP: &[u8] = b"=gap";
/// Key prefix, followed by a resolution.
const NEXT_SEGMENT: &[u8] = b"=segment";
/// The key prefix for bookmarks, which record how far repair has got with a peer. It is followed by
/// the kind of bookmark and the peer's name.
const BOOKMARK: &[u8] = b"b";
/// Key prefix, followed by a time and the admin action's id.
const ACTION: &[u8] = b"l";
/// Key prefix, followed by a job id.
const JOB: &[u8] = b"j";
const AWAITS_SUMMARY: &[u8] = b"a";
/// Key prefixes, each followed by a job id. `ASSESSMENT` sorts after `JOB_BLOB`, so that in one
/// batch an assessment is indexed after the summary that asks for it.
const AWAITS_ASSESSMENT: &[u8] = b"u";
const ASSESSMENT: &[u8] = b"v";
/// Key prefix, followed by the second of an assessment and its job's id.
const AWAITS_REACTIONS: &[u8] = b"w";
const USAGE_CURVES: &[u8] = b"s";
/// Key prefix, followed by an id such as `12_3` for which Slurm's job has a different number.
const ALIAS: &[u8] = b"y";
/// Key prefix, followed by a job id and the occurrence id of an e-mail's alert.
const AWAITS_MAIL: &[u8] = b"m";
/// Key prefix, followed by a time and the alert's occurrence id.
const ALERT: &[u8] = b"r";
/// Key prefix, followed by an alert's key. `JOB_ALERT` is followed by a job id and then an alert's
/// key.
const OPEN_ALERT: &[u8] = b"f";
const JOB_ALERT: &[u8] = b"k";
/// Key prefix, followed by a job id and a blob kind.
const JOB_BLOB: &[u8] = b"p";
/// Key prefix, followed by a time and a node's name.
const NODE_STATUS: &[u8] = b"n";
/// Key prefix, followed by a reservation's id.
const MAINTENANCE: &[u8] = b"t";
/// Key prefix, followed by an imported job's cluster name, its id there, and its start time.
const ORIGIN: &[u8] = b"o";

fn key(prefix: &[u8], number: u64) -> Vec<u8> {
    [prefix, &number.to_be_bytes()].concat()
}

fn blob_key(job: JobId, kind: &BlobKind) -> Vec<u8> {
    [key(JOB_BLOB, job.key()), codec::encode_compact(kind)].concat()
}

/// A job blob's rank and its location in the journal. A blob can be large, so the catalog does not
/// store its contents.
type BlobRef = (u64, RecordLocation);

fn origin_key(origin: &Origin, started_at: Option<Timestamp>) -> Vec<u8> {
    let second = started_at.map_or(0, Timestamp::as_second) as u64;
    key(&key(&[ORIGIN, origin.cluster.as_bytes()].concat(), origin.job), second)
}

/// The key prefix for the numbers of the segments that have samples in `hour`.
fn hour_prefix(resolution: Resolution, hour: u64) -> Vec<u8> {
    key(&[b'h', resolution as u8], hour)
}

pub(crate) fn hours(span: &Range<i64>) -> RangeInclusive<u64> {
    let hour = |second: i64| (second.max(0) / HOUR) as u64;
    hour(span.start)..=hour(span.end.max(span.start + 1) - 1)
}

fn last_number(key: &[u8]) -> u64 {
    key.last_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// The key under which an entry is stored. An entry with the same key and a higher rank replaces
/// it.
fn entry_key(entry: &JournalEntry) -> Vec<u8> {
    match entry {
        JournalEntry::Job(record) => key(JOB, record.id.key()),
        JournalEntry::Blob(blob) => blob_key(blob.job, &blob.kind),
        JournalEntry::Assessment(assessment) => key(ASSESSMENT, assessment.job.key()),
        JournalEntry::Alert(alert) => alerts::alert_key(alert.since, alert.occurrence),
        JournalEntry::NodeStatus(change) => {
            [&key(NODE_STATUS, change.at_ms as u64)[..], change.node.as_str().as_bytes()].concat()
        }
        JournalEntry::Maintenance(maintenance) => key(MAINTENANCE, maintenance.id.key()),
        JournalEntry::Action(action) => {
            key(&key(ACTION, action.at.as_microsecond().max(0) as u64), action.id.0)
        }
    }
}

#[derive(Clone)]
pub(crate) struct Catalog {
    db: sled::Db,
    /// Identifies this catalog. Peers' bookmarks into this collector's files are valid only while
    /// the id stays the same.
    pub(crate) id: RandomId,
}

impl Catalog {
    /// Opens the catalog. A catalog that cannot be opened or read is replaced with an empty one.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            let db = sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).open()?;
            let mut catalog = Self { db, id: RandomId::generate() };
            match catalog.get(ID)? {
                Some(id) => catalog.id = id,
                None => catalog.put(ID, &catalog.id)?,
            }
            catalog.journal_position()?;
            Ok(catalog)
        };
        open().or_else(|error| {
            tracing::warn!(%error, "rebuilding the catalog from the files");
            fs::remove_dir_all(dir).at(dir)?;
            open()
        })
    }

    pub(crate) fn flush(&self) -> Result<()> {
        Ok(self.db.flush().map(drop)?)
    }

    /// Checks that the catalog can be written. This fails if any earlier write has failed, because
    /// sled then rejects all writes.
    pub(crate) fn probe(&self) -> Result<()> {
        self.put(b"=probe", &RandomId::generate()).and_then(|()| self.flush())
    }

    fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        Ok(self.db.get(key)?.map(|value| codec::decode(&value)).transpose()?)
    }

    fn put(&self, key: &[u8], value: &impl Serialize) -> Result<()> {
        Ok(self.db.insert(key, codec::encode(value)).map(drop)?)
    }

    /// A token that changes whenever this collector finds that it has lost data. A change
    /// invalidates its repair bookmarks.
    pub(crate) fn loss_token(&self) -> Result<Option<RandomId>> {
        self.get(LOSS_TOKEN)
    }

    pub(crate) fn invalidate_bookmarks(&self) -> Result<()> {
        self.put(LOSS_TOKEN, &RandomId::generate()).and_then(|()| self.flush())
    }

    /// How far this collector has read the peer's files of the given `kind`.
    pub(crate) fn bookmark<T: DeserializeOwned>(&self, kind: u8, peer: &Name) -> Result<Option<T>> {
        self.get(&[BOOKMARK, &[kind], peer.as_str().as_bytes()].concat())
    }

    pub(crate) fn set_bookmark(
        &self,
        kind: u8,
        peer: &Name,
        bookmark: &impl Serialize,
    ) -> Result<()> {
        self.put(&[BOOKMARK, &[kind], peer.as_str().as_bytes()].concat(), bookmark)
    }

    pub(crate) fn journal_position(&self) -> Result<LogPosition> {
        Ok(self.get(JOURNAL_POSITION)?.unwrap_or_default())
    }

    pub(crate) fn journal_start(&self) -> Result<Option<u64>> {
        self.get(JOURNAL_START)
    }

    pub(crate) fn set_journal_start(&self, file: u64) -> Result<()> {
        self.put(JOURNAL_START, &file).and_then(|()| self.flush())
    }

    pub(crate) fn record_journal_gap(&self, at: LogPosition) -> Result<()> {
        self.put(&key(&key(JOURNAL_GAP, at.file), at.offset), &())
    }

    pub(crate) fn has_journal_gap(&self, at: LogPosition) -> Result<bool> {
        Ok(self.db.contains_key(key(&key(JOURNAL_GAP, at.file), at.offset))?)
    }

    /// The rank of the stored entry that has the same key as `entry`.
    pub(crate) fn stored_rank(&self, entry: &JournalEntry) -> Result<Option<(Revision, u64)>> {
        let key = entry_key(entry);
        Ok(match entry {
            JournalEntry::Blob(_) => {
                self.get::<BlobRef>(&key)?.map(|(rank, _)| (Revision::default(), rank))
            }
            _ => self.get::<JournalEntry>(&key)?.as_ref().map(JournalEntry::rank),
        })
    }

    /// Keeps the highest-ranked entry for each key, and only if it outranks the stored one.
    pub(crate) fn newer_entries<T>(
        &self,
        entries: Vec<(JournalEntry, T)>,
    ) -> Result<Vec<(JournalEntry, T)>> {
        self.best_entries(entries, false)
    }

    /// Like [`Self::newer_entries`], for entries that are read back from the journal. A blob of the
    /// same rank also counts as newer here, because it is a copy that compaction made, and its
    /// original may have been freed.
    pub(crate) fn replayed_entries<T>(
        &self,
        entries: Vec<(JournalEntry, T)>,
    ) -> Result<Vec<(JournalEntry, T)>> {
        self.best_entries(entries, true)
    }

    fn best_entries<T>(
        &self,
        entries: Vec<(JournalEntry, T)>,
        takes_copies: bool,
    ) -> Result<Vec<(JournalEntry, T)>> {
        let mut best = BTreeMap::<Vec<u8>, (JournalEntry, T)>::new();
        for (entry, with) in entries {
            let key = entry_key(&entry);
            let known = match best.get(&key) {
                Some((known, _)) => Some(known.rank()),
                None => self.stored_rank(&entry)?,
            };
            let is_copy = matches!(entry, JournalEntry::Blob(_)) && known == Some(entry.rank());
            if known < Some(entry.rank()) || takes_copies && is_copy {
                best.insert(key, (entry, with));
            }
        }
        Ok(best.into_values().collect())
    }

    /// Indexes entries from [`Self::newer_entries`], and records that the journal is indexed up to
    /// `end`.
    pub(crate) fn index_journal(
        &self,
        newer_entries: &[(JournalEntry, RecordLocation)],
        end: LogPosition,
    ) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (count, (entry, location)) in newer_entries.iter().enumerate() {
            // The position is written with the last batch, so after a crash the earlier ones are
            // indexed again.
            if count > 0 && count % ENTRIES_PER_BATCH == 0 {
                self.db.apply_batch(std::mem::take(&mut batch))?;
            }
            let value = match entry {
                JournalEntry::Blob(blob) => {
                    self.count_replaced(blob, location)?;
                    codec::encode_compact(&(blob.rank, location))
                }
                _ => codec::encode(entry),
            };
            batch.insert(entry_key(entry), value);
            match entry {
                JournalEntry::Job(record) => {
                    self.index_mail(record, &mut batch)?;
                    if let Some(alias) = record.alias() {
                        batch.insert(key(ALIAS, alias.key()), codec::encode(&record.id));
                    }
                    let has_run = record.state.is_finished() && !record.shares.is_empty();
                    if let Some(origin) = &record.origin {
                        batch.insert(
                            origin_key(origin, record.started_at),
                            codec::encode(&record.id),
                        );
                    } else if has_run
                        && self.blob_location(record.id, &BlobKind::Summary)?.is_none()
                    {
                        batch.insert(key(AWAITS_SUMMARY, record.id.key()), &[]);
                    }
                }
                JournalEntry::Alert(alert) => alerts::index(alert, &mut batch),
                // The job no longer awaits its summary. A batch is applied in key order, with jobs
                // before blobs, so this removal comes after the job's entry has added the key.
                JournalEntry::Blob(JobBlob { job, kind: BlobKind::Summary, .. }) => {
                    batch.remove(key(AWAITS_SUMMARY, job.key()));
                    batch.insert(key(AWAITS_ASSESSMENT, job.key()), &[]);
                }
                JournalEntry::Blob(JobBlob { job, kind: BlobKind::Recording, .. }) => {
                    batch.insert(key(AWAITS_ASSESSMENT, job.key()), &[])
                }
                JournalEntry::Assessment(assessment) => assessments::index(assessment, &mut batch),
                _ => {}
            }
        }
        batch.insert(JOURNAL_POSITION, codec::encode(&end));
        Ok(self.db.apply_batch(batch)?)
    }

    fn entries(
        &self,
        prefix: &[u8],
    ) -> impl DoubleEndedIterator<Item = Result<JournalEntry>> + use<> {
        self.db.scan_prefix(prefix).values().map(|value| Ok(codec::decode(&value?)?))
    }

    /// Reads any number of keys and values in bounded memory, by looking each one up afresh.
    ///
    /// sled's own iterator would leave 16,000 pages in memory, whatever the cache's capacity. The
    /// reason is that sled evicts from each of its 256 cache shards only on every 64th use of the
    /// shard, and the iterator uses each page only once.
    fn scan(
        &self,
        prefix: &'static [u8],
    ) -> impl Iterator<Item = Result<(sled::IVec, sled::IVec)>> + use<> {
        let db = self.db.clone();
        let mut last_key = Some(sled::IVec::from(prefix));
        std::iter::from_fn(move || {
            let (key, value) = match db.get_gt(last_key.take()?) {
                Ok(next) => next.filter(|(key, _)| key.starts_with(prefix))?,
                Err(error) => return Some(Err(error.into())),
            };
            last_key = Some(key.clone());
            Some(Ok((key, value)))
        })
    }

    fn scan_entries(
        &self,
        prefix: &'static [u8],
    ) -> impl Iterator<Item = Result<JournalEntry>> + use<> {
        self.scan(prefix).map(|pair| Ok(codec::decode(&pair?.1)?))
    }

    /// Every entry except job blobs.
    pub(crate) fn all_entries(&self) -> impl Iterator<Item = Result<JournalEntry>> {
        let prefixes = [JOB, ACTION, ALERT, ASSESSMENT, NODE_STATUS, MAINTENANCE];
        prefixes.into_iter().flat_map(|prefix| self.scan_entries(prefix))
    }

    pub(crate) fn availability_entries(&self) -> impl Iterator<Item = Result<JournalEntry>> {
        self.scan_entries(NODE_STATUS).chain(self.scan_entries(MAINTENANCE))
    }

    /// The latest `limit` admin actions, newest first.
    pub(crate) fn actions(&self, limit: usize) -> Result<Vec<AdminAction>> {
        let actions = self.entries(ACTION).rev().take(limit).filter_map(|entry| match entry {
            Ok(JournalEntry::Action(action)) => Some(Ok(action)),
            other => other.err().map(Err),
        });
        actions.collect()
    }

    pub(crate) fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        let Some(JournalEntry::Job(record)) = self.get(&key(JOB, id.key()))? else {
            return Ok(None);
        };
        Ok(Some(*record))
    }

    pub(crate) fn all_jobs(&self) -> impl Iterator<Item = Result<JobRecord>> + use<> {
        self.scan_entries(JOB).filter_map(|entry| match entry {
            Ok(JournalEntry::Job(record)) => Some(Ok(*record)),
            other => other.err().map(Err),
        })
    }

    pub(crate) fn resolve_alias(&self, alias: JobId) -> Result<Option<JobId>> {
        self.get(&key(ALIAS, alias.key()))
    }

    pub(crate) fn imported(&self, origin: &Origin, started_at: Timestamp) -> Result<Option<JobId>> {
        self.get(&origin_key(origin, Some(started_at)))
    }

    pub(crate) fn highest_job(&self) -> Result<Option<JobId>> {
        let last = self
            .db
            .range(key(JOB, 0)..key(JOB, JobId::reservation(0).key()))
            .keys()
            .next_back()
            .transpose()?;
        Ok(last.map(|key| JobId::from_key(last_number(&key))))
    }

    pub(crate) fn blob_location(
        &self,
        job: JobId,
        kind: &BlobKind,
    ) -> Result<Option<RecordLocation>> {
        Ok(self.get::<BlobRef>(&blob_key(job, kind))?.map(|(_, location)| location))
    }

    pub(crate) fn blob_rank(&self, job: JobId, kind: &BlobKind) -> Result<Option<u64>> {
        Ok(self.get::<BlobRef>(&blob_key(job, kind))?.map(|(rank, _)| rank))
    }

    /// The location of every job blob, with its key for [`Self::remove_blob`].
    pub(crate) fn all_blobs(&self) -> impl Iterator<Item = Result<(sled::IVec, RecordLocation)>> {
        self.db.scan_prefix(JOB_BLOB).map(|pair| {
            let (key, value) = pair?;
            Ok((key, codec::decode::<BlobRef>(&value)?.1))
        })
    }

    /// Removes the blob at `location` from the index, unless another has been stored under the key
    /// meanwhile.
    pub(crate) fn remove_blob(&self, key: &[u8], location: &RecordLocation) -> Result<()> {
        let is_elsewhere =
            |value: &&[u8]| codec::decode::<BlobRef>(value).is_ok_and(|(_, at)| at != *location);
        self.db.fetch_and_update(key, |value| value.filter(is_elsewhere).map(<[u8]>::to_vec))?;
        Ok(())
    }

    pub(crate) fn usage_curves(&self, job: JobId) -> Result<Option<UsageCurves>> {
        self.get(&key(USAGE_CURVES, job.key()))
    }

    pub(crate) fn put_usage_curves(&self, job: JobId, usage_curves: &UsageCurves) -> Result<()> {
        Ok(self
            .db
            .insert(key(USAGE_CURVES, job.key()), codec::encode_compact(usage_curves))
            .map(drop)?)
    }

    pub(crate) fn awaiting_summary(&self) -> Result<Vec<JobId>> {
        let keys = self.db.scan_prefix(AWAITS_SUMMARY).keys();
        keys.map(|key| Ok(JobId::from_key(last_number(&key?)))).collect()
    }

    /// Every segment below this number has been indexed.
    pub(crate) fn next_segment(&self, resolution: Resolution) -> Result<u64> {
        Ok(self.get(&key(NEXT_SEGMENT, resolution as u64))?.unwrap_or(0))
    }

    pub(crate) fn index_segment(
        &self,
        resolution: Resolution,
        number: u64,
        hours: BTreeSet<u64>,
    ) -> Result<()> {
        let mut batch = sled::Batch::default();
        for hour in hours {
            batch.insert(key(&hour_prefix(resolution, hour), number), &[]);
        }
        batch.insert(key(NEXT_SEGMENT, resolution as u64), codec::encode(&(number + 1)));
        Ok(self.db.apply_batch(batch)?)
    }

    /// The pairs of hour and segment number for all segments with samples in `hours`, in order.
    pub(crate) fn segments(
        &self,
        resolution: Resolution,
        hours: RangeInclusive<u64>,
    ) -> impl Iterator<Item = Result<(u64, u64)>> + use<> {
        let keys = hour_prefix(resolution, *hours.start())
            ..=key(&hour_prefix(resolution, *hours.end()), u64::MAX);
        self.db.range(keys).keys().map(|key| {
            let key = key?;
            Ok((last_number(&key[..key.len() - size_of::<u64>()]), last_number(&key)))
        })
    }

    pub(crate) fn has_segment(
        &self,
        resolution: Resolution,
        hour: u64,
        number: u64,
    ) -> Result<bool> {
        Ok(self.db.contains_key(key(&hour_prefix(resolution, hour), number))?)
    }

    pub(crate) fn remove_segment(
        &self,
        resolution: Resolution,
        hour: u64,
        number: u64,
    ) -> Result<()> {
        Ok(self.db.remove(key(&hour_prefix(resolution, hour), number)).map(drop)?)
    }
}
