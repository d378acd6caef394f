//! Stores frames on disk, one file per chunk, until they are safe, which means that two collectors
//! have them. A frame is one encoded sample, and a chunk is a run of consecutive frames.
//!
//! Writes are not fsynced, because that would disturb jobs. A killed agent loses nothing, and a
//! power cut loses only what was neither written back nor sent. If the spool exceeds its disk
//! budget, the oldest chunks are dropped and the loss is counted.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, NumberedFiles, PathContext};
use anthill_protocol::node::Digest;
use anthill_protocol::rpc::message::{SafeFrames, Upload};
use anthill_protocol::telemetry::sample::{ChunkId, Frame};
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

/// How many frames a connection may fall behind before it must restart from the files.
const LIVE_QUEUE_CAPACITY: usize = 256;

struct SpooledChunk {
    id: ChunkId,
    first_second: i64,
    frames: u32,
    /// The number of frames in the file, which is less than `frames` after a failed write.
    stored: u32,
    safe: u32,
    bytes: u64,
}

/// The spool's state in memory.
#[derive(Default)]
struct SpoolIndex {
    /// Keyed by file number, so oldest first. While `open` has frames, the last chunk is still
    /// growing.
    chunks: BTreeMap<u64, SpooledChunk>,
    open: Vec<Frame>,
    digest: Digest,
    lost: u64,
}

impl SpoolIndex {
    fn closed(&self) -> impl Iterator<Item = (&u64, &SpooledChunk)> {
        self.chunks.iter().take(self.chunks.len() - usize::from(!self.open.is_empty()))
    }

    fn bytes(&self) -> u64 {
        self.chunks.values().map(|chunk| chunk.bytes).sum()
    }

    fn oldest_unsafe_second(&self) -> Option<i64> {
        let chunk = self.chunks.values().find(|chunk| chunk.safe < chunk.frames)?;
        Some(chunk.first_second + i64::from(chunk.safe.saturating_sub(1)))
    }
}

struct Writer {
    file: Option<File>,
    next_number: u64,
    saved_lost: u64,
}

/// The agent's on-disk queue of frames that are not yet safe on the collectors.
pub struct Spool {
    files: NumberedFiles,
    lost_path: PathBuf,
    budget_bytes: u64,
    /// Held across file operations, so an async thread must not lock it while sampling runs.
    writer: Mutex<Writer>,
    index: Mutex<SpoolIndex>,
    live: broadcast::Sender<Arc<Upload>>,
    acknowledged: watch::Sender<()>,
}

/// Everything that a new connection must send.
pub(crate) struct Subscription {
    /// The frames of the growing chunk so far. Its later frames arrive through `live`.
    pub(crate) recent: Vec<Upload>,
    pub(crate) live: broadcast::Receiver<Arc<Upload>>,
    /// The file numbers of closed chunks, oldest first, for [`Spool::read`].
    pub(crate) backlog: Vec<u64>,
}

impl Spool {
    pub(crate) fn open(dir: PathBuf, budget_bytes: u64) -> disk::Result<Self> {
        let lost_path = dir.join("lost");
        let files = NumberedFiles::open(dir)?;
        let numbers = files.list()?;
        let lost = crate::state_file::load_or_default(
            &lost_path,
            "the count of lost samples restarts from zero",
        );
        let mut index = SpoolIndex { lost, ..SpoolIndex::default() };
        for &number in &numbers {
            let path = files.path(number);
            let bytes = match fs::read(&path).at(&path) {
                Err(error) if error.is_corruption() => {
                    tracing::warn!(%error, "the samples in this file are lost");
                    files.quarantine(number)?;
                    continue;
                }
                read => read?,
            };
            let frames = intact_frames(&bytes);
            // A frame cannot be decoded without those before it, so all frames after the damage are
            // lost.
            index.lost += (disk::records(&bytes).count() - frames.len()) as u64;
            let Some(first) = frames.first() else {
                fs::remove_file(&path).at(&path)?;
                continue;
            };
            let stored = frames.len() as u32;
            let bytes = bytes.len() as u64;
            let id = first.chunk;
            let first_second = first.second;
            let chunk = SpooledChunk { id, first_second, frames: stored, stored, safe: 0, bytes };
            index.chunks.insert(number, chunk);
        }
        tracing::debug!(chunks = index.chunks.len(), bytes = index.bytes(), "opened the spool");
        let next_number = numbers.last().map_or(0, |last| last + 1);
        Ok(Self {
            files,
            lost_path,
            budget_bytes,
            writer: Mutex::new(Writer { file: None, next_number, saved_lost: lost }),
            index: Mutex::new(index),
            live: broadcast::Sender::new(LIVE_QUEUE_CAPACITY),
            acknowledged: watch::Sender::new(()),
        })
    }

    /// Stores a frame and broadcasts it to the live connection. This blocks on the disk.
    pub fn append(&self, frame: Frame, digest: Digest) {
        let mut writer = self.writer.lock();
        if frame.index == 0 {
            let file = disk::create_new(&self.files.path(writer.next_number));
            writer.file = file.inspect_err(|error| tracing::warn!(%error, "cannot spool")).ok();
            writer.next_number += 1;
        }
        let mut record = Vec::new();
        disk::put_record(&mut record, &codec::encode_compact(&frame));
        if let Some(Err(error)) = writer.file.as_mut().map(|file| file.write_all(&record)) {
            tracing::warn!(%error, "cannot spool");
            writer.file = None;
        }

        let mut index = self.index.lock();
        if frame.index == 0 {
            index.open.clear();
        }
        let id = frame.chunk;
        let first_second = frame.second;
        let new = SpooledChunk { id, first_second, frames: 0, stored: 0, safe: 0, bytes: 0 };
        let chunk = index.chunks.entry(writer.next_number - 1).or_insert(new);
        chunk.frames += 1;
        if writer.file.is_some() {
            chunk.stored += 1;
            chunk.bytes += record.len() as u64;
        }
        index.open.push(frame.clone());
        index.digest = Digest {
            safe_before: index.oldest_unsafe_second().unwrap_or(frame.second),
            spool_bytes: index.bytes(),
            spool_samples: index.chunks.values().map(|c| u64::from(c.frames - c.safe)).sum::<u64>()
                - 1,
            lost_samples: index.lost,
            ..digest
        };
        // With no connection there is no receiver, and the frame waits in the file.
        let _ = self.live.send(Arc::new(Upload { frame, digest: Some(index.digest.clone()) }));
        drop(index);
        self.remove_old_chunks(&mut writer);
    }

    /// Removes the closed chunks that are safe, and the oldest of the rest while over budget.
    fn remove_old_chunks(&self, writer: &mut Writer) {
        let mut index = self.index.lock();
        let mut excess = index.bytes().saturating_sub(self.budget_bytes);
        let mut to_remove = Vec::new();
        for (&number, chunk) in index.closed() {
            if chunk.safe >= chunk.stored || excess > 0 {
                excess = excess.saturating_sub(chunk.bytes);
                to_remove.push(number);
            }
        }
        for number in &to_remove {
            let chunk = index.chunks.remove(number);
            index.lost += chunk.map_or(0, |chunk| u64::from(chunk.frames - chunk.safe));
        }
        let lost = index.lost;
        drop(index);
        for number in to_remove {
            tracing::debug!(number, "removing a spooled chunk");
            let _ = fs::remove_file(self.files.path(number));
        }
        if lost != writer.saved_lost && disk::save(&self.lost_path, &lost).is_ok() {
            tracing::warn!(lost, "samples have been lost");
            writer.saved_lost = lost;
        }
    }

    /// Counts a sample that never reached the spool.
    pub(crate) fn count_lost(&self) {
        self.index.lock().lost += 1;
    }

    pub(crate) fn subscribe(&self) -> Subscription {
        let index = self.index.lock();
        let uploads = index.open.iter().map(|frame| Upload { frame: frame.clone(), digest: None });
        let mut recent: Vec<Upload> = uploads.collect();
        if let Some(newest) = recent.last_mut() {
            newest.digest = Some(index.digest.clone());
        }
        let backlog = index.closed().map(|(&number, _)| number).collect();
        Subscription { recent, live: self.live.subscribe(), backlog }
    }

    /// Reads the frames of a closed chunk. Any that cannot be read back will count as lost.
    pub(crate) fn read(&self, number: u64) -> Vec<Frame> {
        let frames = match fs::read(self.files.path(number)) {
            Ok(bytes) => intact_frames(&bytes),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            // Do not count the frames as lost, since the file may be readable on the next
            // connection.
            Err(_) => return Vec::new(),
        };
        if let Some(chunk) = self.index.lock().chunks.get_mut(&number) {
            chunk.stored = frames.len() as u32;
        }
        frames
    }

    pub(crate) fn acknowledge(&self, safe: SafeFrames) {
        let mut index = self.index.lock();
        if let Some(chunk) = index.chunks.values_mut().rfind(|chunk| chunk.id == safe.chunk) {
            chunk.safe = safe.frames.clamp(chunk.safe, chunk.frames);
        }
        drop(index);
        self.acknowledged.send_replace(());
    }

    /// Completes when every frame is safe.
    pub(crate) async fn drained(&self) {
        let mut acknowledged = self.acknowledged.subscribe();
        let _ =
            acknowledged.wait_for(|()| self.index.lock().oldest_unsafe_second().is_none()).await;
    }

    /// Closes the growing chunk, and removes the chunks that are safe.
    pub(crate) fn close(&self) {
        let mut writer = self.writer.lock();
        writer.file = None;
        self.index.lock().open.clear();
        self.remove_old_chunks(&mut writer);
    }
}

fn intact_frames(file: &[u8]) -> Vec<Frame> {
    disk::records(file).map_while(|record| codec::decode(record?).ok()).collect()
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::telemetry::sample::{Encoder, Sample};

    use super::*;

    /// Appends `count` chunks of ten frames each.
    fn fill(spool: &Spool, count: i64) -> Vec<Frame> {
        let mut encoder = Encoder::new(RandomId(7));
        let frames = (0..10 * count).map(|second| {
            if second % 10 == 0 {
                encoder.close_chunk();
            }
            encoder.encode(Sample { second, ..Sample::default() })
        });
        frames.inspect(|frame| spool.append(frame.clone(), Digest::default())).collect()
    }

    fn backlog(spool: &Spool) -> Vec<Frame> {
        spool.subscribe().backlog.into_iter().flat_map(|number| spool.read(number)).collect()
    }

    #[test]
    fn a_restarted_agent_finds_every_chunk_that_was_not_safe() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::open(dir.path().into(), 1 << 20).unwrap();
        let frames = fill(&spool, 3);
        spool.acknowledge(SafeFrames { chunk: frames[0].chunk, frames: 10 });
        spool.acknowledge(SafeFrames { chunk: frames[10].chunk, frames: 9 });
        spool.close();
        assert_eq!(backlog(&Spool::open(dir.path().into(), 1 << 20).unwrap()), frames[10..]);
    }

    #[test]
    fn samples_behind_damage_are_counted_as_lost() {
        let dir = tempfile::tempdir().unwrap();
        let spool = Spool::open(dir.path().into(), 1 << 20).unwrap();
        let frames = fill(&spool, 2);
        let path = spool.files.path(0);
        let mut bytes = fs::read(&path).unwrap();
        bytes[disk::HEADER_BYTES] ^= 1;
        fs::write(&path, bytes).unwrap();
        let spool = Spool::open(dir.path().into(), 1 << 20).unwrap();
        assert_eq!(backlog(&spool), frames[10..]);
        assert_eq!(spool.index.lock().lost, 10);
    }

    #[test]
    fn a_full_spool_drops_the_oldest_and_counts_them() {
        let dir = tempfile::tempdir().unwrap();
        let frames = fill(&Spool::open(dir.path().into(), 700).unwrap(), 10);
        let spool = Spool::open(dir.path().into(), 700).unwrap();
        let kept = backlog(&spool);
        let lost = spool.index.lock().lost as usize;
        assert!(lost >= 50, "{lost}");
        assert_eq!(kept, frames[lost..]);
    }

    #[test]
    fn a_lagging_connection_gets_an_error_and_the_next_gets_every_frame() {
        for (chunks, keeps_up) in [(25, true), (26, false)] {
            let dir = tempfile::tempdir().unwrap();
            let spool = Spool::open(dir.path().into(), 1 << 20).unwrap();
            let mut slow = spool.subscribe().live;
            let frames = fill(&spool, chunks);
            let first = slow.try_recv().ok().map(|upload| upload.frame.clone());
            assert_eq!(first.as_ref(), keeps_up.then_some(&frames[0]));
            let recent = spool.subscribe().recent.into_iter().map(|upload| upload.frame);
            assert_eq!([backlog(&spool), recent.collect()].concat(), frames);
        }
    }
}
