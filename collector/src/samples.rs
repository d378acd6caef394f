//! Where samples are: recent chunks in memory and in the log, and older ones in segments.
//!
//! Every copy of a chunk is a prefix of it, so a reader takes the longest, and nothing is counted
//! twice however often it was sent or sealed.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::path::Path;
use std::time::{Duration, Instant};

use anthill_protocol::disk::{self, At, FileError, NumberedFiles};
use anthill_protocol::metric::SeriesKey;
use anthill_protocol::sample::{ChunkId, Frame};
use anthill_protocol::{Name, codec};
use parking_lot::Mutex;

use crate::catalog::Catalog;
use crate::columns::Columns;
use crate::log::{Log, Position};
use crate::segment::{self, Extent};
use crate::{Result, block};

/// A chunk that has not been sealed.
struct Head {
    frames: Vec<Frame>,
    /// The oldest log file that it needs.
    log_file: u64,
    /// `None` if it has not grown since we started.
    grown_at: Option<Instant>,
}

#[derive(Default)]
struct Heads(HashMap<Name, HashMap<ChunkId, Head>>);

impl Heads {
    /// Returns how many frames of the chunk are now held.
    fn push(&mut self, node: &Name, frame: &Frame, log_file: u64, now: Option<Instant>) -> u32 {
        let heads = self.0.entry(node.clone()).or_default();
        if frame.index == 0 {
            heads.entry(frame.chunk).or_insert(Head {
                frames: Vec::new(),
                log_file,
                grown_at: now,
            });
        }
        let Some(head) = heads.get_mut(&frame.chunk) else { return 0 };
        if frame.index as usize == head.frames.len() {
            head.frames.push(frame.clone());
        }
        head.grown_at = now;
        head.frames.len() as u32
    }

    fn frames(&self, node: &Name, chunk: ChunkId) -> usize {
        self.0.get(node).and_then(|heads| heads.get(&chunk)).map_or(0, |head| head.frames.len())
    }

    fn all(&self) -> impl Iterator<Item = (&Name, &Head)> {
        self.0.iter().flat_map(|(node, heads)| heads.values().map(move |head| (node, head)))
    }
}

fn extent(node: &Name, frames: &[Frame]) -> Option<Extent> {
    let (first, last) = (frames.first()?, frames.last()?);
    let seconds = first.second..last.second + 1;
    Some(Extent { node: node.clone(), chunk: first.chunk, frames: frames.len() as u32, seconds })
}

enum Place {
    Head(Vec<Frame>),
    Segment(u64, Range<u64>),
}

pub(crate) struct Samples {
    /// Taken before `heads`, and held while a batch goes to disk.
    log: Mutex<Log>,
    heads: Mutex<Heads>,
    segments: NumberedFiles,
    /// Held while sealing.
    next_segment: Mutex<u64>,
    catalog: Catalog,
    problem: Mutex<Option<String>>,
}

impl Samples {
    pub(crate) fn open(dir: &Path, catalog: Catalog) -> Result<Self> {
        let segments = NumberedFiles::open(dir.join("segments"))?;
        let mut next_segment = catalog.next_segment()?;
        for number in segments.list()? {
            if number >= next_segment {
                let index = segment::read_index(&segments.path(number)).inspect_err(report_damage);
                let spans = index.into_iter().flatten().map(|(extent, _)| extent.seconds);
                catalog.index_segment(number, spans)?;
                next_segment = number + 1;
            }
        }
        // Frames whose chunk began in a file that is gone were sealed before it went.
        let log = Log::open(dir.join("log"))?;
        let mut heads = Heads::default();
        log.replay(Position::default(), |frames: Vec<(Name, Frame)>, end| {
            for (node, frame) in &frames {
                heads.push(node, frame, end.file, None);
            }
            Ok::<_, FileError>(())
        })?;
        Ok(Self {
            log: log.into(),
            heads: heads.into(),
            segments,
            next_segment: next_segment.into(),
            catalog,
            problem: None.into(),
        })
    }

    pub(crate) fn problem(&self) -> Option<String> {
        self.problem.lock().clone()
    }

    /// Stores frames with one fsync, and returns for each how many of its chunk are on disk. That
    /// is not above its index if the chunk's start is no longer in memory.
    ///
    /// While the disk refuses them this does not return, and the agents keep what they have.
    pub(crate) fn append<'a>(
        &self,
        frames: impl Iterator<Item = (&'a Name, &'a Frame)>,
    ) -> Vec<u32> {
        let mut log = self.log.lock();
        let mut heads = self.heads.lock();
        let (mut records, now) = (Vec::new(), Some(Instant::now()));
        let held = frames.map(|(node, frame)| {
            let before = heads.frames(node, frame.chunk);
            let held = heads.push(node, frame, log.end().file, now);
            if held as usize > before {
                disk::put_record(&mut records, &codec::encode_compact(&(node, frame)));
            }
            held
        });
        let held = held.collect();
        drop(heads);
        while !records.is_empty()
            && let Err(error) = log.append(&records)
        {
            if self.problem.lock().replace(error.to_string()).is_none() {
                tracing::error!(%error, "cannot store samples");
            }
            std::thread::sleep(Duration::from_secs(1));
        }
        self.problem.lock().take();
        held
    }

    /// Moves the chunks that have been idle for `idle` into a segment, and trims the log.
    pub(crate) fn seal(&self, idle: Duration) -> Result<()> {
        let mut number = self.next_segment.lock();
        // A full disk holds the log for as long as it lasts, and could not take a segment either.
        let Some(mut log) = self.log.try_lock_for(Duration::from_secs(5)) else { return Ok(()) };
        log.rotate();
        let first_new_file = log.end().file;
        drop(log);

        let is_idle = |head: &Head| head.grown_at.is_none_or(|at| at.elapsed() >= idle);
        let chunks: Vec<(Extent, Vec<Frame>)> = (self.heads.lock().all())
            .filter(|(_, head)| is_idle(head))
            .filter_map(|(node, head)| Some((extent(node, &head.frames)?, head.frames.clone())))
            .collect();
        let path = self.segments.path(*number);
        let mut blocks = Vec::new();
        for (extent, frames) in &chunks {
            // An agent that sent two different chunks under one id spoils that chunk alone.
            if let Ok(columns) = Columns::from_frames(frames, |_| true).inspect_err(report_damage) {
                blocks.push((extent.clone(), block::encode(columns).at(&path)?));
            }
        }
        if !blocks.is_empty() {
            segment::write(&path, &blocks)?;
            let spans = blocks.into_iter().map(|(extent, _)| extent.seconds);
            self.catalog.index_segment(*number, spans)?;
            *number += 1;
        }

        let mut heads = self.heads.lock();
        for (Extent { node, chunk, frames, .. }, _) in chunks {
            if heads.frames(&node, chunk) == frames as usize {
                heads.0.entry(node).or_default().remove(&chunk);
            }
        }
        let needed = heads.all().map(|(_, head)| head.log_file).fold(first_new_file, u64::min);
        drop(heads);
        let log = self.log.try_lock_for(Duration::from_secs(5));
        Ok(log.map_or(Ok(()), |log| log.remove_before(needed))?)
    }

    /// Gives `take` each of the node's chunks that overlaps `span`, in the order of their making.
    /// A damaged block leaves a gap, unless a shorter copy fills part of it.
    pub(crate) fn read(
        &self,
        node: &Name,
        span: &Range<i64>,
        wanted: impl Fn(&SeriesKey) -> bool,
        mut take: impl FnMut(ChunkId, Columns),
    ) -> Result<()> {
        let mut chunks: Vec<_> = self.copies(node, span)?.into_iter().collect();
        // Sample numbers order an incarnation. Only the clock can order two incarnations.
        let mut starts = HashMap::new();
        for (chunk, copies) in &chunks {
            starts.entry(chunk.incarnation).or_insert(copies[0].0.seconds.start);
        }
        chunks.sort_by_key(|(chunk, _)| (starts[&chunk.incarnation], *chunk));
        for (chunk, mut copies) in chunks {
            copies.sort_by_key(|(extent, _)| Reverse(extent.frames));
            let columns = copies.iter().find_map(|(_, place)| match place {
                Place::Head(frames) => {
                    Columns::from_frames(frames, &wanted).inspect_err(report_damage).ok()
                }
                Place::Segment(number, place) => {
                    let path = self.segments.path(*number);
                    let block = segment::read_record(&path, place);
                    block
                        .and_then(|b| block::decode(&b, &wanted).at(&path))
                        .inspect_err(report_damage)
                        .ok()
                }
            });
            columns.into_iter().for_each(|columns| take(chunk, columns));
        }
        Ok(())
    }

    fn copies(
        &self,
        node: &Name,
        span: &Range<i64>,
    ) -> Result<BTreeMap<ChunkId, Vec<(Extent, Place)>>> {
        let overlaps =
            |extent: &Extent| extent.seconds.start < span.end && span.start < extent.seconds.end;
        let mut copies = BTreeMap::<_, Vec<_>>::new();
        // Memory first: sealing adds to the catalog before it takes from memory.
        for head in self.heads.lock().0.get(node).into_iter().flat_map(HashMap::values) {
            if let Some(extent) = extent(node, &head.frames).filter(overlaps) {
                copies
                    .entry(extent.chunk)
                    .or_default()
                    .push((extent, Place::Head(head.frames.clone())));
            }
        }
        for number in self.catalog.segments(span)? {
            let index = segment::read_index(&self.segments.path(number)).inspect_err(report_damage);
            for (extent, place) in index.into_iter().flatten() {
                if extent.node == *node && overlaps(&extent) {
                    copies
                        .entry(extent.chunk)
                        .or_default()
                        .push((extent, Place::Segment(number, place)));
                }
            }
        }
        Ok(copies)
    }
}

fn report_damage(error: &impl std::error::Error) {
    tracing::error!(%error, "some samples are unreadable");
}
