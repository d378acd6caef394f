//! Raft's log and vote, in the fsynced files of the `raft-log` crate. sled cannot be trusted with
//! them through a power cut.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::io;
use std::ops::{Bound, RangeBounds};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use anthill_protocol::blocking::off_thread;
use anthill_protocol::codec;
use anthill_protocol::disk::{self, At};
use openraft::storage::{LogFlushed, RaftLogStorage};
use openraft::{Entry, LogId, LogState, RaftLogReader, StorageError, StorageIOError, Vote};
use parking_lot::Mutex;
use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::codeq::{Decode, Encode};
use raft_log::{Dump, DumpApi, RaftLog, RaftLogAction, WALRecord};
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::watch;

use super::{MemberId, Types, wait_for_room};

type Stored<T> = Result<T, StorageError<MemberId>>;

const BATCH_BYTES: usize = 4 << 20;
/// All of the newest file stays in memory, and the log is purged a file at a time.
const FILE_BYTES: usize = 2 << 20;

/// Stores any of openraft's types as MessagePack.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Packed<T>(T);

impl<T: Serialize> Encode for Packed<T> {
    fn encode<W: io::Write>(&self, writer: W) -> io::Result<usize> {
        codec::encode(&self.0).encode(writer)
    }
}

impl<T: DeserializeOwned> Decode for Packed<T> {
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
struct Layout;

impl raft_log::Types for Layout {
    type LogId = Packed<LogId<MemberId>>;
    type LogPayload = Vec<u8>;
    type Vote = Packed<Vote<MemberId>>;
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
pub(super) struct Log {
    log: Arc<Mutex<RaftLog<Layout>>>,
    dir: PathBuf,
    /// The last index in the snapshot's file.
    in_snapshot: watch::Receiver<Option<u64>>,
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

/// The entries of a log that does not open, as far as its first damaged record.
pub(super) fn entries_before_damage(dir: &Path) -> disk::Result<Vec<Entry<Types>>> {
    let mut entries = BTreeMap::new();
    let files = Dump::<Layout>::new(config(dir)).at(dir)?;
    // The error is the damage, which the caller has seen already.
    let _ = files.write_with(|_, _, record| {
        match record?.1 {
            WALRecord::Action(RaftLogAction::Append(Packed(id), payload)) => {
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

impl Log {
    pub(super) fn open(
        dir: &Path,
        in_snapshot: watch::Receiver<Option<u64>>,
    ) -> disk::Result<Self> {
        disk::create_dir(dir, 0o700)?;
        let log = Arc::new(RaftLog::open(config(dir)).at(dir)?.into());
        Ok(Self { log, dir: dir.into(), in_snapshot })
    }

    pub(super) fn last_index(&self) -> u64 {
        self.log.lock().log_state().last().map_or(0, |id| id.0.index)
    }

    pub(super) fn committed_index(&self) -> u64 {
        self.log.lock().log_state().committed().map_or(0, |id| id.0.index)
    }

    /// Makes a change of about so many bytes, and waits until it is on disk.
    async fn write<T>(
        &self,
        bytes: usize,
        change: impl FnOnce(&mut RaftLog<Layout>) -> io::Result<T> + Send + 'static,
    ) -> Stored<()> {
        wait_for_room(&self.dir, bytes).await;
        let log = self.log.clone();
        let write = move || {
            let (done, flushed) = mpsc::channel();
            let done = OnFlush(Box::new(move |result| drop(done.send(result))));
            let mut log = log.lock();
            change(&mut log).and_then(|_| log.flush(true, Some(done)))?;
            drop(log);
            flushed.recv().map_err(io::Error::other)?
        };
        off_thread(write).await.map_err(write_failed)
    }

    /// `to` is exclusive.
    pub(super) fn entries(&self, from: u64, to: u64) -> io::Result<Vec<Entry<Types>>> {
        let log = self.log.lock();
        let entries = log.read(from, to.max(from)).map(|entry| {
            let (Packed(log_id), payload) = entry?;
            decode_entry(log_id, &payload)
        });
        entries.collect()
    }
}

impl RaftLogReader<Types> for Log {
    async fn try_get_log_entries<R: RangeBounds<u64> + Clone + Debug + Send>(
        &mut self,
        range: R,
    ) -> Stored<Vec<Entry<Types>>> {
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

    /// Scripts can be large, and a batch is sent whole.
    async fn limited_get_log_entries(&mut self, from: u64, to: u64) -> Stored<Vec<Entry<Types>>> {
        let mut bytes = 0;
        let count = self
            .log
            .lock()
            .read(from, to.max(from))
            .take_while(|entry| {
                let has_room = bytes < BATCH_BYTES;
                bytes += entry.as_ref().map_or(0, |(_, payload)| payload.len());
                has_room
            })
            .count();
        self.try_get_log_entries(from..to.min(from + count.max(1) as u64)).await
    }
}

impl RaftLogStorage<Types> for Log {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> Stored<LogState<Types>> {
        let log = self.log.lock();
        let [last_purged_log_id, last] =
            [log.log_state().purged(), log.log_state().last()].map(|id| id.map(|id| id.0));
        Ok(LogState { last_purged_log_id, last_log_id: last.max(last_purged_log_id) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote<MemberId>) -> Stored<()> {
        let vote = Packed(*vote);
        self.write(0, |log| log.save_vote(vote)).await
    }

    async fn read_vote(&mut self) -> Stored<Option<Vote<MemberId>>> {
        Ok(self.log.lock().log_state().vote().map(|vote| vote.0))
    }

    /// Not synced: it only lets a collector that restarts without a quorum show what it knew.
    async fn save_committed(&mut self, committed: Option<LogId<MemberId>>) -> Stored<()> {
        let mut log = self.log.lock();
        let news = committed.filter(|id| log.log_state().committed().is_none_or(|old| old.0 < *id));
        match news.filter(|_| anthill_collector::has_room(&self.dir, 0)) {
            Some(id) => {
                log.commit(Packed(id)).and_then(|_| log.flush(false, None)).map_err(write_failed)
            }
            None => Ok(()),
        }
    }

    async fn read_committed(&mut self) -> Stored<Option<LogId<MemberId>>> {
        Ok(self.log.lock().log_state().committed().map(|id| id.0))
    }

    async fn append<I>(&mut self, entries: I, flushed: LogFlushed<Types>) -> Stored<()>
    where
        I: IntoIterator<Item = Entry<Types>> + Send,
        I::IntoIter: Send,
    {
        let entries =
            entries.into_iter().map(|entry| (Packed(entry.log_id), codec::encode(&entry.payload)));
        let entries: Vec<_> = entries.collect();
        let bytes = entries.iter().map(|(_, payload)| payload.len()).sum();
        self.write(bytes, |log| log.append(entries)).await?;
        flushed.log_io_completed(Ok(()));
        Ok(())
    }

    async fn truncate(&mut self, from: LogId<MemberId>) -> Stored<()> {
        self.write(0, move |log| {
            let is_past_end = log.log_state().last().is_none_or(|last| from.index > last.0.index);
            if is_past_end { Ok(()) } else { log.truncate(from.index).map(drop) }
        })
        .await
    }

    /// openraft purges while the leader's snapshot is still being saved. A crash between the two
    /// would leave neither.
    async fn purge(&mut self, through: LogId<MemberId>) -> Stored<()> {
        let saved =
            self.in_snapshot.wait_for(|saved| *saved >= Some(through.index)).await.map(drop);
        saved.map_err(|stopped| write_failed(io::Error::other(stopped)))?;
        self.write(0, move |log| log.purge(Packed(through))).await
    }
}
