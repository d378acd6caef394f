//! Keeps frames, one file per chunk, until two collectors have them.
//!
//! Writes are not fsynced, because that would disturb jobs: a killed agent loses nothing, and a
//! power cut loses what was neither written back nor sent. Past its budget, the oldest chunks go,
//! and the loss is counted.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anthill_protocol::codec;
use anthill_protocol::disk::{self, At, NumberedFiles};
use anthill_protocol::message::{Safe, Upload};
use anthill_protocol::node::Digest;
use anthill_protocol::sample::{ChunkId, Frame};
use parking_lot::Mutex;
use tokio::sync::{broadcast, watch};

/// How far a connection may fall behind before it must start again from the files.
const LIVE_QUEUE: usize = 256;

struct Chunk {
    id: ChunkId,
    first_second: i64,
    frames: u32,
    /// Fewer than `frames` after a write has failed.
    stored: u32,
    safe: u32,
    bytes: u64,
}

/// What is known without touching the disk.
#[derive(Default)]
struct Books {
    /// By file number, so oldest first. While `open` has frames, the last is still growing.
    chunks: BTreeMap<u64, Chunk>,
    open: Vec<Frame>,
    digest: Digest,
    lost: u64,
}

impl Books {
    fn closed(&self) -> impl Iterator<Item = (&u64, &Chunk)> {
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

pub struct Spool {
    files: NumberedFiles,
    lost_path: PathBuf,
    budget_bytes: u64,
    /// Held across file operations, so never taken on an async thread while sampling.
    writer: Mutex<Writer>,
    books: Mutex<Books>,
    live: broadcast::Sender<Arc<Upload>>,
    acknowledged: watch::Sender<()>,
}

/// All that a new connection must send.
pub(crate) struct Subscription {
    /// The growing chunk so far, which `live` continues.
    pub(crate) recent: Vec<Upload>,
    pub(crate) live: broadcast::Receiver<Arc<Upload>>,
    /// For [`Spool::read`], oldest first.
    pub(crate) backlog: Vec<u64>,
}

impl Spool {
    pub(crate) fn open(dir: PathBuf, budget_bytes: u64) -> disk::Result<Self> {
        let lost_path = dir.join("lost");
        let files = NumberedFiles::open(dir)?;
        let numbers = files.list()?;
        let lost =
            crate::state_file::load_or_default(&lost_path, "lost samples are counted from zero");
        let mut books = Books { lost, ..Books::default() };
        for &number in &numbers {
            let path = files.path(number);
            let bytes = match fs::read(&path).at(&path) {
                Err(error) if error.is_damage() => {
                    tracing::warn!(%error, "the samples in this file are lost");
                    files.set_aside(number)?;
                    continue;
                }
                read => read?,
            };
            let frames = intact_frames(&bytes);
            // A frame cannot be decoded without those before it, so damage costs all that follow.
            books.lost += (disk::records(&bytes).count() - frames.len()) as u64;
            let Some(first) = frames.first() else {
                fs::remove_file(&path).at(&path)?;
                continue;
            };
            let (stored, bytes) = (frames.len() as u32, bytes.len() as u64);
            let (id, first_second) = (first.chunk, first.second);
            let chunk = Chunk { id, first_second, frames: stored, stored, safe: 0, bytes };
            books.chunks.insert(number, chunk);
        }
        let next_number = numbers.last().map_or(0, |last| last + 1);
        Ok(Self {
            files,
            lost_path,
            budget_bytes,
            writer: Mutex::new(Writer { file: None, next_number, saved_lost: lost }),
            books: Mutex::new(books),
            live: broadcast::Sender::new(LIVE_QUEUE),
            acknowledged: watch::Sender::new(()),
        })
    }

    /// Blocks on the disk.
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

        let mut books = self.books.lock();
        if frame.index == 0 {
            books.open.clear();
        }
        let (id, first_second) = (frame.chunk, frame.second);
        let new = Chunk { id, first_second, frames: 0, stored: 0, safe: 0, bytes: 0 };
        let chunk = books.chunks.entry(writer.next_number - 1).or_insert(new);
        chunk.frames += 1;
        if writer.file.is_some() {
            chunk.stored += 1;
            chunk.bytes += record.len() as u64;
        }
        books.open.push(frame.clone());
        books.digest = Digest {
            safe_before: books.oldest_unsafe_second().unwrap_or(frame.second),
            spool_bytes: books.bytes(),
            spool_samples: books.chunks.values().map(|c| u64::from(c.frames - c.safe)).sum::<u64>()
                - 1,
            lost_samples: books.lost,
            ..digest
        };
        // With no connection there is no receiver, and the frame waits in the file.
        let _ = self.live.send(Arc::new(Upload { frame, digest: Some(books.digest.clone()) }));
        drop(books);
        self.sweep(&mut writer);
    }

    /// Removes the closed chunks that are safe, and the oldest of the rest while over budget.
    fn sweep(&self, writer: &mut Writer) {
        let mut books = self.books.lock();
        let mut excess = books.bytes().saturating_sub(self.budget_bytes);
        let mut doomed = Vec::new();
        for (&number, chunk) in books.closed() {
            if chunk.safe >= chunk.stored || excess > 0 {
                excess = excess.saturating_sub(chunk.bytes);
                doomed.push(number);
            }
        }
        for number in &doomed {
            let chunk = books.chunks.remove(number);
            books.lost += chunk.map_or(0, |chunk| u64::from(chunk.frames - chunk.safe));
        }
        let lost = books.lost;
        drop(books);
        for number in doomed {
            let _ = fs::remove_file(self.files.path(number));
        }
        if lost != writer.saved_lost && disk::save(&self.lost_path, &lost).is_ok() {
            tracing::warn!(lost, "samples have been lost");
            writer.saved_lost = lost;
        }
    }

    /// Counts a sample that never reached the spool.
    pub(crate) fn count_lost(&self) {
        self.books.lock().lost += 1;
    }

    pub(crate) fn subscribe(&self) -> Subscription {
        let books = self.books.lock();
        let uploads = books.open.iter().map(|frame| Upload { frame: frame.clone(), digest: None });
        let mut recent: Vec<Upload> = uploads.collect();
        if let Some(newest) = recent.last_mut() {
            newest.digest = Some(books.digest.clone());
        }
        let backlog = books.closed().map(|(&number, _)| number).collect();
        Subscription { recent, live: self.live.subscribe(), backlog }
    }

    /// The frames of a closed chunk. Those that its file no longer yields will count as lost.
    pub(crate) fn read(&self, number: u64) -> Vec<Frame> {
        let frames = match fs::read(self.files.path(number)) {
            Ok(bytes) => intact_frames(&bytes),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Vec::new(),
            // It may be readable on the next connection.
            Err(_) => return Vec::new(),
        };
        if let Some(chunk) = self.books.lock().chunks.get_mut(&number) {
            chunk.stored = frames.len() as u32;
        }
        frames
    }

    pub(crate) fn acknowledge(&self, safe: Safe) {
        let mut books = self.books.lock();
        if let Some(chunk) = books.chunks.values_mut().rfind(|chunk| chunk.id == safe.chunk) {
            chunk.safe = safe.frames.clamp(chunk.safe, chunk.frames);
        }
        drop(books);
        self.acknowledged.send_replace(());
    }

    /// Completes when every frame is safe.
    pub(crate) async fn drained(&self) {
        let mut acknowledged = self.acknowledged.subscribe();
        let _ =
            acknowledged.wait_for(|()| self.books.lock().oldest_unsafe_second().is_none()).await;
    }

    /// Ends the growing chunk, and removes what is safe.
    pub(crate) fn close(&self) {
        let mut writer = self.writer.lock();
        writer.file = None;
        self.books.lock().open.clear();
        self.sweep(&mut writer);
    }
}

fn intact_frames(file: &[u8]) -> Vec<Frame> {
    disk::records(file).map_while(|record| codec::decode(record?).ok()).collect()
}

#[cfg(test)]
mod tests {
    use anthill_protocol::RandomId;
    use anthill_protocol::sample::{Encoder, Sample};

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
        spool.acknowledge(Safe { chunk: frames[0].chunk, frames: 10 });
        spool.acknowledge(Safe { chunk: frames[10].chunk, frames: 9 });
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
        assert_eq!(spool.books.lock().lost, 10);
    }

    #[test]
    fn a_full_spool_drops_the_oldest_and_counts_them() {
        let dir = tempfile::tempdir().unwrap();
        let frames = fill(&Spool::open(dir.path().into(), 700).unwrap(), 10);
        let spool = Spool::open(dir.path().into(), 700).unwrap();
        let (kept, lost) = (backlog(&spool), spool.books.lock().lost as usize);
        assert!(lost >= 50, "{lost}");
        assert_eq!(kept, frames[lost..]);
    }

    #[test]
    fn a_connection_that_falls_too_far_behind_is_told_and_the_next_gets_every_frame() {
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
