//! Checkpoints: the latest stack profile that each node has sent for an attempt.
//!
//! A profile is cumulative, so each checkpoint replaces the one before it. The journal is slow to
//! free a replaced entry, so checkpoints are files of their own until the stacks are archived.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, FileError, PathContext};
use anthill_protocol::{AttemptId, Name, RandomId};
use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::disk_guard::DiskGuard;
use crate::error::Result;

const DRAFT: &str = "draft";

/// Orders the checkpoints of one attempt on one node. The checkpoint with the greater version wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct CheckpointVersion {
    /// Whether the node sent the checkpoint with the attempt's outcome.
    pub(crate) is_final: bool,
    /// When a collector received the checkpoint, in Unix milliseconds.
    pub(crate) received_ms: i64,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct CheckpointHeader {
    pub(crate) attempt: AttemptId,
    pub(crate) node: Name,
    pub(crate) version: CheckpointVersion,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Checkpoint {
    pub(crate) header: CheckpointHeader,
    /// The node's encoded stack profile.
    pub(crate) profile: Bytes,
}

/// A position in a collector's changes to its checkpoints: the id of its process, and a count.
pub(crate) type CheckpointCursor = (RandomId, u64);

#[derive(Default)]
struct Index {
    /// Each checkpoint's version, and the value of `changes` when it was stored.
    attempts: BTreeMap<AttemptId, BTreeMap<Name, (CheckpointVersion, u64)>>,
    changes: u64,
    /// How many checkpoints have turned out to be damaged.
    losses: u64,
}

impl Index {
    fn version(&self, attempt: AttemptId, node: &Name) -> Option<CheckpointVersion> {
        Some(self.attempts.get(&attempt)?.get(node)?.0)
    }

    fn is_newer(&self, header: &CheckpointHeader) -> bool {
        self.version(header.attempt, &header.node) < Some(header.version)
    }

    fn insert(&mut self, CheckpointHeader { attempt, node, version }: CheckpointHeader) {
        self.changes += 1;
        self.attempts.entry(attempt).or_default().insert(node, (version, self.changes));
    }

    fn headers(&self, attempt: AttemptId, after: u64) -> impl Iterator<Item = CheckpointHeader> {
        let nodes = self.attempts.get(&attempt).into_iter().flatten();
        nodes.filter(move |(_, (_, change))| *change > after).map(move |(node, &(version, _))| {
            CheckpointHeader { attempt, node: node.clone(), version }
        })
    }
}

pub(crate) struct Checkpoints {
    dir: PathBuf,
    process: RandomId,
    index: Mutex<Index>,
    disk_guard: Arc<DiskGuard>,
}

fn read_header(file: &mut File) -> io::Result<CheckpointHeader> {
    let record = disk::read_record(file)?;
    codec::decode(&record).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
}

fn read_file(path: &Path) -> io::Result<Checkpoint> {
    let mut file = File::open(path)?;
    let header = read_header(&mut file)?;
    Ok(Checkpoint { header, profile: disk::read_record(&mut file)?.into() })
}

fn discard(error: &FileError) {
    tracing::warn!(%error, "deleting a damaged checkpoint");
    let _ = fs::remove_file(&error.path);
}

impl Checkpoints {
    pub(crate) fn open(dir: PathBuf, disk_guard: Arc<DiskGuard>) -> Result<Self> {
        disk::create_dir(&dir, 0o700)?;
        let mut index = Index::default();
        for entry in fs::read_dir(&dir).at(&dir)? {
            let path = entry.at(&dir)?.path();
            if path.file_stem().is_some_and(|stem| stem == DRAFT) {
                fs::remove_file(&path).at(&path)?;
                continue;
            }
            match File::open(&path).and_then(|mut file| read_header(&mut file)).at(&path) {
                Err(error) if error.is_corruption() => discard(&error),
                header => index.insert(header?),
            }
        }
        Ok(Self { dir, process: RandomId::generate(), index: index.into(), disk_guard })
    }

    fn path(&self, attempt: AttemptId, node: &Name) -> PathBuf {
        self.dir.join(format!("{attempt}.{node}"))
    }

    pub(crate) fn version(&self, attempt: AttemptId, node: &Name) -> Option<CheckpointVersion> {
        self.index.lock().version(attempt, node)
    }

    pub(crate) fn is_newer(&self, header: &CheckpointHeader) -> bool {
        self.index.lock().is_newer(header)
    }

    pub(crate) fn attempts(&self) -> Vec<AttemptId> {
        self.index.lock().attempts.keys().copied().collect()
    }

    pub(crate) fn of_attempt(&self, attempt: AttemptId) -> Vec<CheckpointHeader> {
        self.index.lock().headers(attempt, 0).collect()
    }

    /// The checkpoints that were stored after `cursor`, and the cursor after them.
    pub(crate) fn since(
        &self,
        cursor: Option<CheckpointCursor>,
    ) -> (Vec<CheckpointHeader>, CheckpointCursor) {
        let after = cursor.filter(|(process, _)| *process == self.process).map_or(0, |it| it.1);
        let index = self.index.lock();
        let attempts = index.attempts.keys().filter(|_| after < index.changes);
        let headers = attempts.flat_map(|&attempt| index.headers(attempt, after));
        (headers.collect(), (self.process, index.changes))
    }

    /// A count that rises whenever a checkpoint is lost, so that repair starts over.
    pub(crate) fn losses(&self) -> u64 {
        self.index.lock().losses
    }

    /// Stores the checkpoints that are newer than the stored ones, and returns once they are on
    /// disk.
    pub(crate) fn merge(&self, checkpoints: Vec<Checkpoint>) -> Result<()> {
        let mut last = None;
        for Checkpoint { header, profile } in checkpoints {
            let path = self.path(header.attempt, &header.node);
            if self.is_newer(&header) {
                self.replace(&path, header, &profile)?;
            }
            last = Some(path);
        }
        Ok(last.map_or(Ok(()), |path| disk::sync_parent(&path))?)
    }

    /// Replaces a checkpoint's file. Each call writes its own temporary file, so that when a wide
    /// job ends, its nodes do not wait for each other's fsync.
    fn replace(&self, path: &Path, header: CheckpointHeader, profile: &[u8]) -> Result<()> {
        if !header.version.is_final {
            self.disk_guard.admit_samples()?;
        }
        self.disk_guard.admit_records(profile.len())?;
        let mut records = Vec::new();
        disk::put_record(&mut records, &codec::encode(&header));
        disk::put_record(&mut records, profile);
        let draft = self.dir.join(format!("{DRAFT}.{}", RandomId::generate()));
        let mut file = disk::create_new(&draft)?;
        let written = file.write_all(&records).and_then(|()| file.sync_data()).and_then(|()| {
            let mut index = self.index.lock();
            if !index.is_newer(&header) {
                return fs::remove_file(&draft);
            }
            fs::rename(&draft, path).map(|()| index.insert(header))
        });
        Ok(written.inspect_err(|_| drop(fs::remove_file(&draft))).at(path)?)
    }

    /// Reads a node's latest checkpoint. A damaged one is deleted, so that repair fetches it again.
    pub(crate) fn read(&self, attempt: AttemptId, node: &Name) -> Result<Option<Checkpoint>> {
        let Some(version) = self.version(attempt, node) else { return Ok(None) };
        let path = self.path(attempt, node);
        let error = match read_file(&path).at(&path) {
            Err(error) if error.is_corruption() => error,
            checkpoint => return Ok(Some(checkpoint?)),
        };
        let mut index = self.index.lock();
        if index.version(attempt, node) == Some(version) {
            discard(&error);
            index.attempts.entry(attempt).or_default().remove(node);
            index.losses += 1;
        }
        Ok(None)
    }

    pub(crate) fn remove(&self, attempt: AttemptId) -> Result<()> {
        let nodes = self.index.lock().attempts.remove(&attempt).unwrap_or_default();
        for path in nodes.keys().map(|node| self.path(attempt, node)) {
            match fs::remove_file(&path) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                removed => removed.at(&path)?,
            }
        }
        Ok(())
    }
}
