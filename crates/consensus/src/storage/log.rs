//! Stores Raft's log and vote in the fsynced files of the `raft-log` crate. sled is not used,
//! because it cannot be trusted to keep them through a power cut.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_transport::blocking::run_blocking;
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote};
use parking_lot::Mutex;
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::{Decode, Encode};
use raft_log::{Dump, DumpApi, RaftLog, RaftLogAction, WALRecord};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{MemberId, Types, wait_for_disk_space};

type StorageResult<T> = Result<T, StorageError<MemberId>>;

const MAX_BATCH_BYTES: usize = 4 << 20;
/// The size of each log file. The whole newest file stays in memory, and the log is purged one file
/// at a time.
const FILE_BYTES: usize = 2 << 20;

/// Stores any of openraft's types as MessagePack.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct MessagePack<T>(T);

impl<T: Serialize> Encode for MessagePack<T> {
    fn encode<W: io::Write>(&self, writer: W) -> io::Result<usize> {
        codec::encode(&self.0).encode(writer)
    }
}

impl<T: DeserializeOwned> Decode for MessagePack<T> {
    fn decode<R: io::Read>(reader: R) -> io::Result<Self> {
        let value = codec::decode(&Vec::<u8>::decode(reader)?);
        value.map(Self).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))
    }
}

struct OnFlush(Box<dyn FnOnce(io::Result<()>) + Send>);

impl raft_log::Callback for OnFlush {
    fn send(self, result: io::Result<()>) {
        self.0(result);
    }
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
struct LogTypes;

impl raft_log::Types for LogTypes {
    type LogId = MessagePack<LogId<MemberId>>;
    type LogPayload = Vec<u8>;
    type Vote = MessagePack<Vote<MemberId>>;
    type Callback = OnFlush;
    type UserData = String;

    fn log_index(id: &Self::LogId) -> u64 {
        id.0.index
    }

    fn payload_size(payload: &Vec<u8>) -> u64 {
        payload.len() as u64
    }
}

#[derive(Clone)]
pub(crate) struct LogStore {
    log: Arc<Mutex<RaftLog<LogTypes>>>,
    dir: PathBuf,
    /// The last index covered by the snapshot file on disk.
    snapshot_index: watch::Receiver<Option<u64>>,
}

fn write_failed(error: io::Error) -> StorageError<MemberId> {
    StorageIOError::write_logs(&error).into()
}

fn config(dir: &Path) -> Arc<raft_log::Config> {
    let mut config = raft_log::Config::new(dir.display());
    config.log_cache_capacity = Some(FILE_BYTES);
    config.wal.chunk_max_size = Some(FILE_BYTES);
    config.wal.read_buffer_size = Some(1 << 20);
    config.into()
}

fn decode_entry(log_id: LogId<MemberId>, payload: &[u8]) -> io::Result<Entry<Types>> {
    Ok(Entry { log_id, payload: codec::decode(payload).map_err(io::Error::other)? })
}

/// Reads the entries of a log that cannot be opened, up to its first damaged record.
pub(super) fn entries_before_damage(dir: &Path) -> disk::Result<Vec<Entry<Types>>> {
    let mut entries = BTreeMap::new();
    let files = Dump::<LogTypes>::new(config(dir)).at(dir)?;
    // The error is the damage itself, which the caller has already seen.
    let _ = files.write_with(|_, _, record| {
        match record?.1 {
            WALRecord::Action(RaftLogAction::Append(MessagePack(id), payload)) => {
                entries.insert(id.index, decode_entry(id, &payload)?);
            }
            WALRecord::Action(RaftLogAction::TruncateAfter(last)) => {
                entries.split_off(&last.map_or(0, |id| id.0.index + 1));
            }
            _ => {}
        }
        Ok(())
    });
    Ok(entries.into_values().collect())
}

impl LogStore {
    pub(crate) fn open(
        dir: &Path,
        snapshot_index: watch::Receiver<Option<u64>>,
    ) -> disk::Result<Self> {
        disk::create_dir(dir, 0o700)?;
        let log = Arc::new(RaftLog::open(config(dir)).at(dir)?.into());
        Ok(Self { log, dir: dir.into(), snapshot_index })
    }

    pub(super) fn last_index(&self) -> u64 {
        self.log.lock().log_state().last().map_or(0, |id| id.0.index)
    }

    pub(super) fn committed_index(&self) -> u64 {
        self.log.lock().log_state().committed().map_or(0, |id| id.0.index)
    }

    /// Applies a change of about `bytes` bytes, and waits until it is on disk.
    async fn write<T>(
        &self,
        bytes: usize,
        change: impl FnOnce(&mut RaftLog<LogTypes>) -> io::Result<T> + Send + 'static,
    ) -> StorageResult<()> {
        wait_for_disk_space(&self.dir, bytes).await;
        let log = self.log.clone();
        let write = move || {
            let (done, flushed) = mpsc::channel();
            let done = OnFlush(Box::new(move |result| drop(done.send(result))));
            let mut log = log.lock();
            change(&mut log).and_then(|_| log.flush(true, Some(done)))?;
            drop(log);
            flushed.recv().map_err(io::Error::other)?
        };
        run_blocking(write).await.map_err(write_failed)
    }

    /// Reads the entries in `from..to`.
    pub(super) fn entries(&self, from: u64, to: u64) -> io::Result<Vec<Entry<Types>>> {
        let log = self.log.lock();
        let entries = log.read(from, to.max(from)).map(|entry| {
            let (MessagePack(log_id), payload) = entry?;
            decode_entry(log_id, &payload)
        });
        entries.collect()
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> StorageResult<Vec<Entry<Types>>> {
        let from = match range.start_bound() {
            Bound::Included(&index) => index,
            Bound::Excluded(&index) => index + 1,
            Bound::Unbounded => 0,
        };
        let to = match range.end_bound() {
            Bound::Included(&index) => index.saturating_add(1),
            Bound::Excluded(&index) => index,
            Bound::Unbounded => u64::MAX,
        };
        self.entries(from, to).map_err(|error| StorageIOError::read_logs(&error).into())
    }

    /// Limits a batch by size, because job scripts can be large and a batch is sent whole.
    async fn limited_get_log_entries(
        &mut self,
        from: u64,
        to: u64,
    ) -> StorageResult<Vec<Entry<Types>>> {
        let mut bytes = 0;
        let count = self
            .log
            .lock()
            .read(from, to.max(from))
            .take_while(|entry| {
                let has_room = bytes < MAX_BATCH_BYTES;
                bytes += entry.as_ref().map_or(0, |(_, payload)| payload.len());
                has_room
            })
            .count();
        self.try_get_log_entries(from..to.min(from + count.max(1) as u64)).await
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> StorageResult<LogState<Types>> {
        let log = self.log.lock();
        let last_purged_log_id = log.log_state().purged().map(|id| id.0);
        let last = log.log_state().last().map(|id| id.0);
        Ok(LogState { last_purged_log_id, last_log_id: last.max(last_purged_log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<MemberId>) -> StorageResult<()> {
        let vote = MessagePack(*vote);
        self.write(0, |log| log.save_vote(vote)).await
    }

    async fn read_vote(&mut self) -> StorageResult<Option<Vote<MemberId>>> {
        Ok(self.log.lock().log_state().vote().map(|vote| vote.0))
    }

    /// Saves the commit index without an fsync. It only lets a collector that restarts without a
    /// quorum show what it knew.
    async fn save_committed(&mut self, committed: Option<LogId<MemberId>>) -> StorageResult<()> {
        let mut log = self.log.lock();
        let newer =
            committed.filter(|id| log.log_state().committed().is_none_or(|old| old.0 < *id));
        match newer.filter(|_| disk::has_free_space(&self.dir, 0)) {
            Some(id) => log
                .commit(MessagePack(id))
                .and_then(|_| log.flush(false, None))
                .map_err(write_failed),
            None => Ok(()),
        }
    }

    async fn read_committed(&mut self) -> StorageResult<Option<LogId<MemberId>>> {
        Ok(self.log.lock().log_state().committed().map(|id| id.0))
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> StorageResult<()>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
        I::IntoIter: Send,
    {
        let entries = entries
            .into_iter()
            .map(|entry| (MessagePack(entry.log_id), codec::encode(&entry.payload)));
        let entries: Vec<_> = entries.collect();
        let bytes = entries.iter().map(|(_, payload)| payload.len()).sum();
        self.write(bytes, |log| log.append(entries)).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<MemberId>) -> StorageResult<()> {
        self.write(0, move |log| {
            let is_past_end = log.log_state().last().is_none_or(|last| from.index > last.0.index);
            if is_past_end { Ok(()) } else { log.truncate(from.index).map(drop) }
        })
        .await
    }

    /// Waits for the snapshot to be on disk first. openraft purges while the leader's snapshot is
    /// still being saved, and a crash between the two would leave neither.
    async fn purge(&mut self, through: LogId<MemberId>) -> StorageResult<()> {
        let saved =
            self.snapshot_index.wait_for(|saved| *saved >= Some(through.index)).await.map(drop);
        saved.map_err(|stopped| write_failed(io::Error::other(stopped)))?;
        self.write(0, move |log| log.purge(MessagePack(through))).await
    }
}
