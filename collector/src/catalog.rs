//! The sled index over the journal and the segments.
//!
//! sled can lose flushed writes in a power cut, so nothing lives here alone. Each batch carries the
//! position in the files that it reaches, and opening replays from there. All keys share one tree,
//! which makes a batch atomic.

use std::collections::{BTreeSet, HashMap};
use std::fs;
use std::ops::Range;
use std::path::Path;

use anthill_protocol::disk::At;
use anthill_protocol::job::JobRecord;
use anthill_protocol::profile::Summary;
use anthill_protocol::{JobId, codec};
use serde::de::DeserializeOwned;

use crate::Result;
use crate::journal::Entry;
use crate::log::Position;

const CACHE_BYTES: u64 = 32 << 20;

const JOURNAL_POSITION: &[u8] = b"=journal";
const NEXT_SEGMENT: &[u8] = b"=segment";
/// Followed by a job's id.
const JOB: &[u8] = b"j";
const SUMMARY: &[u8] = b"s";
const AWAITS_SUMMARY: &[u8] = b"a";

fn key(prefix: &[u8], number: u64) -> Vec<u8> {
    [prefix, &number.to_be_bytes()].concat()
}

/// Followed by the ids of the user's jobs.
fn user_prefix(user: &str) -> Vec<u8> {
    [&key(b"u", user.len() as u64), user.as_bytes()].concat()
}

/// Followed by the numbers of the segments that have samples in the hour of `second`.
fn hour_prefix(second: i64) -> Vec<u8> {
    key(b"h", second.max(0) as u64 / 3600)
}

fn last_number(key: sled::Result<sled::IVec>) -> Result<u64> {
    Ok(key?.last_chunk().copied().map_or(0, u64::from_be_bytes))
}

#[derive(Clone)]
pub(crate) struct Catalog(sled::Db);

impl Catalog {
    /// A catalog that will not open, or does not read back, is replaced by an empty one.
    pub(crate) fn open(dir: &Path) -> Result<Self> {
        let open = || -> Result<Self> {
            let catalog = Self(sled::Config::new().path(dir).cache_capacity(CACHE_BYTES).open()?);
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
        Ok(self.0.flush().map(drop)?)
    }

    fn get<T: DeserializeOwned>(&self, key: &[u8]) -> Result<Option<T>> {
        Ok(self.0.get(key)?.map(|value| codec::decode(&value)).transpose()?)
    }

    pub(crate) fn journal_position(&self) -> Result<Position> {
        Ok(self.get(JOURNAL_POSITION)?.unwrap_or_default())
    }

    /// Indexes the journal's entries up to `end`.
    pub(crate) fn index_journal(&self, entries: Vec<Entry>, end: Position) -> Result<()> {
        let mut batch = sled::Batch::default();
        let mut revisions = HashMap::new();
        for entry in entries {
            match entry {
                Entry::Job(record) => {
                    let id = record.id;
                    let known = match revisions.get(&id) {
                        Some(&revision) => Some(revision),
                        None => self.job(id)?.map(|known| known.revision),
                    };
                    if known >= Some(record.revision) {
                        continue;
                    }
                    revisions.insert(id, record.revision);
                    batch.insert(key(JOB, id.0), codec::encode(&record));
                    batch.insert(key(&user_prefix(&record.user.name), id.0), &[]);
                    if record.state.is_finished() && record.started_at.is_some() {
                        batch.insert(key(AWAITS_SUMMARY, id.0), &[]);
                    }
                }
                Entry::Summary(id, summary) => {
                    batch.insert(key(SUMMARY, id.0), codec::encode(&summary));
                    batch.remove(key(AWAITS_SUMMARY, id.0));
                }
            }
        }
        batch.insert(JOURNAL_POSITION, codec::encode(&end));
        Ok(self.0.apply_batch(batch)?)
    }

    pub(crate) fn job(&self, id: JobId) -> Result<Option<JobRecord>> {
        self.get(&key(JOB, id.0))
    }

    pub(crate) fn jobs(
        &self,
        user: Option<&str>,
        before: JobId,
        limit: usize,
    ) -> Result<Vec<JobRecord>> {
        let prefix = user.map_or(JOB.to_vec(), user_prefix);
        let keys = self.0.range(key(&prefix, 0)..key(&prefix, before.0)).keys().rev().take(limit);
        keys.filter_map(|key| last_number(key).and_then(|id| self.job(JobId(id))).transpose())
            .collect()
    }

    pub(crate) fn summary(&self, id: JobId) -> Result<Option<Summary>> {
        self.get(&key(SUMMARY, id.0))
    }

    pub(crate) fn awaiting_summary(&self) -> Result<Vec<JobId>> {
        self.0.scan_prefix(AWAITS_SUMMARY).keys().map(|key| last_number(key).map(JobId)).collect()
    }

    /// Every segment below this number has been indexed.
    pub(crate) fn next_segment(&self) -> Result<u64> {
        Ok(self.get(NEXT_SEGMENT)?.unwrap_or(0))
    }

    /// `spans` are the seconds that the segment's blocks cover.
    pub(crate) fn index_segment(
        &self,
        number: u64,
        spans: impl Iterator<Item = Range<i64>>,
    ) -> Result<()> {
        let mut batch = sled::Batch::default();
        for span in spans {
            for second in span.clone().step_by(3600).chain([span.end - 1]) {
                batch.insert(key(&hour_prefix(second), number), &[]);
            }
        }
        batch.insert(NEXT_SEGMENT, codec::encode(&(number + 1)));
        Ok(self.0.apply_batch(batch)?)
    }

    /// The segments that may have samples in `span`.
    pub(crate) fn segments(&self, span: &Range<i64>) -> Result<BTreeSet<u64>> {
        let keys = hour_prefix(span.start)..key(&hour_prefix(span.end), u64::MAX);
        self.0.range(keys).keys().map(last_number).collect()
    }
}
