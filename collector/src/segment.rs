//! An immutable file of blocks that carries its own index.
//!
//! It holds one checksummed record per block, one more for the index, and last the index's offset
//! as eight little-endian bytes. Each record is a zstd frame, and the first block is the dictionary
//! for the other blocks, which then need not repeat its names.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::sample::ChunkId;
use anthill_protocol::{Name, codec};
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zstd::bulk::Compressor;
use zstd::zstd_safe::{self, DCtx};

const ZSTD_LEVEL: i32 = 6;
/// More than a chunk of the largest frames.
const MAX_PLAIN_BYTES: u64 = 2 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Grain {
    /// A block is a prefix of a chunk.
    Raw,
    /// A block is the rollup of an hour.
    Rollup,
}

/// Which samples a copy of a chunk holds. Of two copies, the one with more frames counts.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Extent {
    pub(crate) grain: Grain,
    pub(crate) node: Name,
    pub(crate) chunk: ChunkId,
    pub(crate) frames: u32,
    pub(crate) seconds: Range<i64>,
}

impl Extent {
    /// The same for every copy.
    pub(crate) fn key(&self) -> (Name, Grain, ChunkId) {
        (self.node.clone(), self.grain, self.chunk)
    }

    pub(crate) fn overlaps(&self, span: &Range<i64>) -> bool {
        self.seconds.start < span.end && span.start < self.seconds.end
    }

    /// A span that every copy overlaps.
    pub(crate) fn first_second(&self) -> Range<i64> {
        self.seconds.start..self.seconds.start + 1
    }
}

pub(crate) type Block = (Extent, Bytes);

/// Each block's extent, and its record's place in the file, in the order of their nodes.
pub(crate) type Index = Vec<(Extent, Range<u64>)>;

fn encode(blocks: &[Block]) -> io::Result<Vec<u8>> {
    let (mut file, mut index) = (Vec::new(), Index::new());
    let mut compressor = Compressor::new(ZSTD_LEVEL)?;
    for (extent, block) in blocks {
        let start = file.len() as u64;
        disk::put_record(&mut file, &compressor.compress(block)?);
        index.push((extent.clone(), start..file.len() as u64));
        if start == 0 {
            compressor.set_dictionary(ZSTD_LEVEL, block)?;
        }
    }
    index.sort_by(|(a, _), (b, _)| a.node.cmp(&b.node));
    let index_offset = file.len() as u64;
    disk::put_record(&mut file, &zstd::bulk::compress(&codec::encode_compact(&index), ZSTD_LEVEL)?);
    file.extend(index_offset.to_le_bytes());
    Ok(file)
}

pub(crate) fn write(path: &Path, blocks: &[Block]) -> disk::Result<()> {
    disk::replace(path, &encode(blocks).at(path)?)
}

pub(crate) struct Segment {
    path: PathBuf,
    file: File,
    /// Read when it is first needed.
    dictionary: Option<Bytes>,
}

impl Segment {
    pub(crate) fn open(path: PathBuf) -> disk::Result<Self> {
        Ok(Self { file: File::open(&path).at(&path)?, path, dictionary: None })
    }

    /// For one that was opened before.
    pub(crate) fn knowing(self, dictionary: Option<Bytes>) -> Self {
        Self { dictionary, ..self }
    }

    pub(crate) fn dictionary(&self) -> Option<Bytes> {
        self.dictionary.clone()
    }

    fn record(&self, offset: u64, dictionary: &[u8]) -> disk::Result<Bytes> {
        thread_local! {
            /// Making one takes longer than reading a block with it.
            static CONTEXT: RefCell<DCtx<'static>> = RefCell::default();
        }
        let record = disk::read_record_at(&self.file, offset).at(&self.path)?;
        let size = zstd_safe::get_frame_content_size(&record).ok().flatten().unwrap_or(0);
        let mut plain = Vec::with_capacity(size.min(MAX_PLAIN_BYTES) as usize);
        CONTEXT
            .with_borrow_mut(|context| {
                context.decompress_using_dict(&mut plain, &record, dictionary)
            })
            .map(|_| plain.into())
            .map_err(|code| FileError::damaged(&self.path, zstd_safe::get_error_name(code)))
    }

    pub(crate) fn index(&self) -> disk::Result<Index> {
        let (end, mut offset) =
            (self.file.metadata().at(&self.path)?.len().saturating_sub(8), [0; 8]);
        self.file.read_exact_at(&mut offset, end).at(&self.path)?;
        let index = self.record(u64::from_le_bytes(offset).min(end), &[])?;
        codec::decode(&index).map_err(|error| FileError::damaged(&self.path, error))
    }

    pub(crate) fn block(&mut self, place: &Range<u64>) -> disk::Result<Bytes> {
        if place.start > 0 && self.dictionary.is_none() {
            self.dictionary = Some(self.record(0, &[])?);
        }
        self.record(place.start, self.dictionary.as_deref().unwrap_or_default())
    }
}

pub(crate) fn read_index(path: &Path) -> disk::Result<Index> {
    Segment::open(path.into())?.index()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_two_blocks(dir: &Path) -> PathBuf {
        let (path, chunk) =
            (dir.join("0"), ChunkId { incarnation: anthill_protocol::RandomId(1), first: 0 });
        let extent = Extent {
            grain: Grain::Raw,
            node: "n1".parse().unwrap(),
            chunk,
            frames: 3,
            seconds: 0..3,
        };
        write(&path, &[(extent.clone(), "one".into()), (extent, "two".into())]).unwrap();
        path
    }

    #[test]
    fn a_fuzzed_index_with_a_good_checksum_is_read_or_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        let (whole, index) = (std::fs::read(&path).unwrap(), read_index(&path).unwrap());
        let reads = |record: &[u8]| {
            let mut file = whole.clone();
            disk::put_record(&mut file, record);
            file.extend((whole.len() as u64).to_le_bytes());
            std::fs::write(&path, file).unwrap();
            let mut segment = Segment::open(path.clone()).unwrap();
            segment.index().is_ok_and(|all| all.iter().all(|(_, at)| segment.block(at).is_ok()))
        };
        let packed = |plain: &[u8]| zstd::bulk::compress(plain, 1).unwrap();
        let plain = codec::encode_compact(&index);
        crate::mutation::fuzz(&[packed(&plain)], reads);
        crate::mutation::fuzz(&[plain], |plain| reads(&packed(plain)));
    }

    #[test]
    fn a_fuzzed_segment_yields_only_the_blocks_that_were_written() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        crate::mutation::fuzz(&[std::fs::read(&path).unwrap()], |bytes| {
            std::fs::write(&path, bytes).unwrap();
            let index = read_index(&path).unwrap_or_default();
            let mut segment = Segment::open(path.clone()).unwrap();
            let blocks: Vec<_> = index.iter().flat_map(|(_, place)| segment.block(place)).collect();
            assert!(blocks.iter().all(|block| block == "one" || block == "two"));
            blocks.len() == 2
        });
    }
}
