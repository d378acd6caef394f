//! The sled index over the journal and the segments.
//!
//! sled can lose flushed writes in a power cut, so nothing lives here alone. Each batch carries the
//! position in the files that it reaches, and opening replays from there. All keys share one tree,
//! which makes a batch atomic.

mod alerts;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::ops::{Range, RangeInclusive};
use std::path::Path;

use anthill_protocol::disk::At;
use anthill_protocol::import::Origin;
use anthill_protocol::job::JobRecord;
use anthill_protocol::settings::AdminAction;
use anthill_protocol::{JobId, Name, RandomId, Revision, codec};
use jiff::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Result;
use crate::journal::Entry;
use crate::log::Position;
use crate::papers::{Paper, Topic};
use crate::segment::Grain;
use crate::shelf::Place;
use crate::usage::Shape;

/// sled counts a page at its size on disk, and in memory it takes more.
const CACHE_BYTES: u64 = 8 << 20;
/// Until a batch is done, sled keeps about 16 KB of replaced pages for each entry in it.
const ENTRIES_PER_BATCH: usize = 128;
pub(crate) const HOUR: i64 = 3600;

const ID: &[u8] = b"=id";
const DOUBTS: &[u8] = b"=doubts";
const JOURNAL_POSITION: &[u8] = b"=journal";
/// The number of the journal's first file. The others follow it without a hole.
const JOURNAL_START: &[u8] = b"=first";
/// Followed by a position in the journal that was already unreadable when it was first indexed.
const JOURNAL_GAP: &[u8] = b"=gap";
/// Followed by a grain.
const NEXT_SEGMENT: &[u8] = b"=segment";
/// Followed by a peer's name.
const BOOKMARK: &[u8] = b"b";
/// Followed by a time and the action's id.
const ACTION: &[u8] = b"l";
/// Followed by a job's id.
const JOB: &[u8] = b"j";
const AWAITS_SUMMARY: &[u8] = b"a";
const SHAPE: &[u8] = b"s";
/// Followed by an id such as `12_3`, where Slurm's job has another number.
const ALIAS: &[u8] = b"y";
/// Followed by a job's id and a letter's spell.
const AWAITS_MAIL: &[u8] = b"m";
/// Followed by a time and the alert's spell.
const ALERT: &[u8] = b"r";
/// Followed by such a key, and by a job's id and such a key.
const OPEN_ALERT: &[u8] = b"f";
const JOBS_ALERT: &[u8] = b"k";
/// Followed by a job's id and a topic.
const PAPER: &[u8] = b"p";
/// Followed by a cluster's name, a job's id there, and its start.
const ORIGIN: &[u8] = b"o";

fn key(prefix: &[u8], number: u64) -> Vec<u8> {
    [prefix, &number.to_be_bytes()].concat()
}

fn paper_key(job: JobId, topic: &Topic) -> Vec<u8> {
    [key(PAPER, job.key()), codec::encode_compact(topic)].concat()
}

/// A paper can be large, so we keep only its rank and where it is in the journal.
type Filed = (u64, Place);

fn origin_key(origin: &Origin, started_at: Option<Timestamp>) -> Vec<u8> {
    let second = started_at.map_or(0, Timestamp::as_second) as u64;
    key(&key(&[ORIGIN, origin.cluster.as_bytes()].concat(), origin.job), second)
}

/// Followed by the numbers of the segments that have samples in that hour.
fn hour_prefix(grain: Grain, hour: u64) -> Vec<u8> {
    key(&[b'h', grain as u8], hour)
}

pub(crate) fn hours(span: &Range<i64>) -> RangeInclusive<u64> {
    let hour = |second: i64| (second.max(0) / HOUR) as u64;
    hour(span.start)..=hour(span.end.max(span.start + 1) - 1)
}

fn last_number(key: &[u8]) -> u64 {
    key.last_chunk().copied().map_or(0, u64::from_be_bytes)
}

/// Where the entry is kept. Another with the same key takes its place if it outranks it.
fn entry_key(entry: &Entry) -> Vec<u8> {
    match entry {
        Entry::Job(record) => key(JOB, record.id.key()),
        Entry::Paper(paper) => paper_key(paper.job, &paper.topic),
        Entry::Alert(alert) => alerts::alert_key(alert.since, alert.spell),
        Entry::Action(action) => {
            key(&key(ACTION, action.at.as_microsecond().max(0) as u64), action.id.0)
        }
    }
}

#[derive(Clone)]
pub(crate) struct Catalog {
    db: sled::Db,
    /// A peer's bookmarks in our files hold only for as long as this stays the same.
    pub(crate) id: RandomId,
}

impl Catalog {
    /// A catalog that will not open, or does not read back, is replaced by an empty one.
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

    /// Fails if any write has, since sled then refuses the rest.
    pub(crate) fn probe(&self) -> Result<()> {
        self.put(b"=probe", &RandomId::generate()).and_then(|()| self.flush())
    }

    fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        Ok(self.db.get(key)?.map(|value| codec::decode(&value)).transpose()?)
    }

    fn put(&self, key: &[u8], value: &impl Serialize) -> Result<()> {
        Ok(self.db.insert(key, codec::encode(value)).map(drop)?)
    }

    /// Changes whenever we find that we have lost something, which voids our bookmarks.
    pub(crate) fn doubts(&self) -> Result<Option<RandomId>> {
        self.get(DOUBTS)
    }

    pub(crate) fn doubt_everything(&self) -> Result<()> {
        self.put(DOUBTS, &RandomId::generate()).and_then(|()| self.flush())
    }

    /// How far we have read the peer's files of some `kind`.
    pub(crate) fn bookmark<T: DeserializeOwned>(&self, kind: u8, peer: &Name) -> Result<Option<T>> {
        self.get(&[BOOKMARK, &[kind], peer.as_str().as_bytes()].concat())
    }

    pub(crate) fn set_bookmark(&self, kind: u8, peer: &Name, mark: &impl Serialize) -> Result<()> {
        self.put(&[BOOKMARK, &[kind], peer.as_str().as_bytes()].concat(), mark)
    }

    pub(crate) fn journal_position(&self) -> Result<Position> {
        Ok(self.get(JOURNAL_POSITION)?.unwrap_or_default())
    }

    pub(crate) fn journal_start(&self) -> Result<Option<u64>> {
        self.get(JOURNAL_START)
    }

    pub(crate) fn set_journal_start(&self, file: u64) -> Result<()> {
        self.put(JOURNAL_START, &file).and_then(|()| self.flush())
    }

    pub(crate) fn note_journal_gap(&self, at: Position) -> Result<()> {
        self.put(&key(&key(JOURNAL_GAP, at.file), at.offset), &())
    }

    pub(crate) fn knows_journal_gap(&self, at: Position) -> Result<bool> {
        Ok(self.db.contains_key(key(&key(JOURNAL_GAP, at.file), at.offset))?)
    }

    /// The rank of what we have in the entry's place.
    pub(crate) fn rank_held(&self, entry: &Entry) -> Result<Option<(Revision, u64)>> {
        let key = entry_key(entry);
        Ok(match entry {
            Entry::Paper(_) => {
                self.get::<Filed>(&key)?.map(|(rank, _)| (Revision::default(), rank))
            }
            _ => self.get::<Entry>(&key)?.as_ref().map(Entry::rank),
        })
    }

    /// Those of `entries` that outrank what we have, and each other.
    pub(crate) fn news<T>(&self, entries: Vec<(Entry, T)>) -> Result<Vec<(Entry, T)>> {
        let mut best = BTreeMap::<Vec<u8>, (Entry, T)>::new();
        for (entry, with) in entries {
            let key = entry_key(&entry);
            let known = match best.get(&key) {
                Some((known, _)) => Some(known.rank()),
                None => self.rank_held(&entry)?,
            };
            if known < Some(entry.rank()) {
                best.insert(key, (entry, with));
            }
        }
        Ok(best.into_values().collect())
    }

    /// Indexes what [`Self::news`] gave of the journal up to `end`.
    pub(crate) fn index_journal(&self, news: &[(Entry, Place)], end: Position) -> Result<()> {
        let mut batch = sled::Batch::default();
        for (count, (entry, place)) in news.iter().enumerate() {
            // The position goes in the last batch, so after a crash the rest is indexed again.
            if count > 0 && count % ENTRIES_PER_BATCH == 0 {
                self.db.apply_batch(std::mem::take(&mut batch))?;
            }
            let value = match entry {
                Entry::Paper(paper) => codec::encode_compact(&(paper.rank, place)),
                _ => codec::encode(entry),
            };
            batch.insert(entry_key(entry), value);
            match entry {
                Entry::Job(record) => {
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
                    } else if has_run && self.paper(record.id, &Topic::Summary)?.is_none() {
                        batch.insert(key(AWAITS_SUMMARY, record.id.key()), &[]);
                    }
                }
                Entry::Alert(alert) => alerts::index(alert, &mut batch),
                // Its key sorts after its job's.
                Entry::Paper(Paper { job, topic: Topic::Summary, .. }) => {
                    batch.remove(key(AWAITS_SUMMARY, job.key()))
                }
                _ => {}
            }
        }
        batch.insert(JOURNAL_POSITION, codec::encode(&end));
        Ok(self.db.apply_batch(batch)?)
    }

    fn entries(&self, prefix: &[u8]) -> impl DoubleEndedIterator<Item = Result<Entry>> + use<> {
        self.db.scan_prefix(prefix).values().map(|value| Ok(codec::decode(&value?)?))
    }

    /// Reads any number of entries in bounded memory, by looking each one up afresh.
    ///
    /// sled evicts from one of its 256 cache shards only on every 64th use of it. Its own iterator
    /// uses each page once, and so leaves 16,000 pages in memory whatever the cache's capacity.
    fn scan_entries(&self, prefix: &'static [u8]) -> impl Iterator<Item = Result<Entry>> + use<> {
        let db = self.db.clone();
        let mut last_key = Some(sled::IVec::from(prefix));
        std::iter::from_fn(move || {
            let (key, value) = match db.get_gt(last_key.take()?) {
                Ok(next) => next.filter(|(key, _)| key.starts_with(prefix))?,
                Err(error) => return Some(Err(error.into())),
            };
            last_key = Some(key);
            Some(codec::decode(&value).map_err(Into::into))
        })
    }

    /// Without the papers.
    pub(crate) fn all_entries(&self) -> impl Iterator<Item = Result<Entry>> {
        [JOB, ACTION, ALERT].into_iter().flat_map(|prefix| self.scan_entries(prefix))
    }

    /// The newest so many, newest first.
    pub(crate) fn actions(&self, limit: usize) -> Result<Vec<AdminAction>> {
        let actions = self.entries(ACTION).rev().take(limit).filter_map(|entry| match entry {
            Ok(Entry::Action(action)) => Some(Ok(action)),
            other => other.err().map(Err),
        });
        actions.collect()
    }

    pub(crate) fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        let Some(Entry::Job(record)) = self.get(&key(JOB, id.key()))? else { return Ok(None) };
        Ok(Some(*record))
    }

    pub(crate) fn all_jobs(&self) -> impl Iterator<Item = Result<JobRecord>> + use<> {
        self.scan_entries(JOB).filter_map(|entry| match entry {
            Ok(Entry::Job(record)) => Some(Ok(*record)),
            other => other.err().map(Err),
        })
    }

    pub(crate) fn aliased(&self, alias: JobId) -> Result<Option<JobId>> {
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

    pub(crate) fn paper(&self, job: JobId, topic: &Topic) -> Result<Option<Place>> {
        Ok(self.get::<Filed>(&paper_key(job, topic))?.map(|(_, place)| place))
    }

    /// Each with its key, for [`Self::unfile`].
    pub(crate) fn all_papers(&self) -> impl Iterator<Item = Result<(sled::IVec, Place)>> {
        self.db.scan_prefix(PAPER).map(|pair| {
            let (key, value) = pair?;
            Ok((key, codec::decode::<Filed>(&value)?.1))
        })
    }

    /// Forgets the paper at `place`, unless another has been filed under the key meanwhile.
    pub(crate) fn unfile(&self, key: &[u8], place: &Place) -> Result<()> {
        let is_elsewhere =
            |value: &&[u8]| codec::decode::<Filed>(value).is_ok_and(|(_, at)| at != *place);
        self.db.fetch_and_update(key, |value| value.filter(is_elsewhere).map(<[u8]>::to_vec))?;
        Ok(())
    }

    pub(crate) fn shape(&self, job: JobId) -> Result<Option<Shape>> {
        self.get(&key(SHAPE, job.key()))
    }

    pub(crate) fn put_shape(&self, job: JobId, shape: &Shape) -> Result<()> {
        Ok(self.db.insert(key(SHAPE, job.key()), codec::encode_compact(shape)).map(drop)?)
    }

    pub(crate) fn awaiting_summary(&self) -> Result<Vec<JobId>> {
        let keys = self.db.scan_prefix(AWAITS_SUMMARY).keys();
        keys.map(|key| Ok(JobId::from_key(last_number(&key?)))).collect()
    }

    /// Every segment below this number has been indexed.
    pub(crate) fn next_segment(&self, grain: Grain) -> Result<u64> {
        Ok(self.get(&key(NEXT_SEGMENT, grain as u64))?.unwrap_or(0))
    }

    pub(crate) fn index_segment(
        &self,
        grain: Grain,
        number: u64,
        hours: BTreeSet<u64>,
    ) -> Result<()> {
        let mut batch = sled::Batch::default();
        for hour in hours {
            batch.insert(key(&hour_prefix(grain, hour), number), &[]);
        }
        batch.insert(key(NEXT_SEGMENT, grain as u64), codec::encode(&(number + 1)));
        Ok(self.db.apply_batch(batch)?)
    }

    /// Each of `hours` with each segment that has samples in it, in order.
    pub(crate) fn segments(
        &self,
        grain: Grain,
        hours: RangeInclusive<u64>,
    ) -> impl Iterator<Item = Result<(u64, u64)>> + use<> {
        let keys =
            hour_prefix(grain, *hours.start())..=key(&hour_prefix(grain, *hours.end()), u64::MAX);
        self.db.range(keys).keys().map(|key| {
            let key = key?;
            Ok((last_number(&key[..key.len() - size_of::<u64>()]), last_number(&key)))
        })
    }

    pub(crate) fn lists(&self, grain: Grain, hour: u64, number: u64) -> Result<bool> {
        Ok(self.db.contains_key(key(&hour_prefix(grain, hour), number))?)
    }

    pub(crate) fn unlist(&self, grain: Grain, hour: u64, number: u64) -> Result<()> {
        Ok(self.db.remove(key(&hour_prefix(grain, hour), number)).map(drop)?)
    }
}
