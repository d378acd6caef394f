//! A segment: an immutable file of blocks that contains its own index.
//!
//! Its records are checksummed zstd frames, in this order:
//!
//! 1. the dictionary, which saves the blocks from repeating their series' names;
//! 2. a spare index, whose offsets are relative to the end of this record;
//! 3. the blocks;
//! 4. a spare dictionary;
//! 5. the index, followed by its offset as eight little-endian bytes.
//!
//! Either end of the file therefore has everything needed to read the blocks. A segment may instead
//! begin with a block, which then serves as the dictionary, and have no spares. A segment with a
//! single block always has that form.

use std::cell::RefCell;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anthill_protocol::Name;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::{self, FileError, PathContext};
use anthill_protocol::telemetry::sample::ChunkId;
use bytes::Bytes;
use serde::{Deserialize, Serialize};
use zstd::bulk::Compressor;
use zstd::zstd_safe::{self, DCtx};

use crate::encoding::block;

const ZSTD_LEVEL: i32 = 6;
/// Distinguishes a spare index from anything else that may be a file's second record.
const SPARE_INDEX_TAG: &str = "spare index";
/// The limit on a record's decompressed size, which is more than a chunk of the largest frames.
const MAX_PLAIN_BYTES: u64 = 2 << 30;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) enum Resolution {
    /// A block is a prefix of a chunk.
    Raw,
    /// A block is the rollup of an hour.
    Rollup,
}

/// Describes which samples a copy of a chunk holds. Of two copies, the one with more frames wins.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct Extent {
    #[serde(rename = "grain")]
    pub(crate) resolution: Resolution,
    pub(crate) node: Name,
    pub(crate) chunk: ChunkId,
    pub(crate) frames: u32,
    pub(crate) seconds: Range<i64>,
}

impl Extent {
    /// Identifies the chunk, and so is the same for every copy.
    pub(crate) fn key(&self) -> (Name, Resolution, ChunkId) {
        (self.node.clone(), self.resolution, self.chunk)
    }

    pub(crate) fn overlaps(&self, span: &Range<i64>) -> bool {
        self.seconds.start < span.end && span.start < self.seconds.end
    }

    /// The chunk's first second, as a range. Every copy of the chunk includes it, so a search for
    /// it finds them all.
    pub(crate) fn first_second(&self) -> Range<i64> {
        self.seconds.start..self.seconds.start + 1
    }
}

pub(crate) type Block = (Extent, Bytes);

/// Each block's extent and its record's byte range in the file, sorted by node.
pub(crate) type SegmentIndex = Vec<(Extent, Range<u64>)>;

/// One node's part of an index.
pub(crate) fn entries_of<'a>(
    index: &'a SegmentIndex,
    node: &'a Name,
) -> impl Iterator<Item = &'a (Extent, Range<u64>)> {
    let from_node = &index[index.partition_point(|(extent, _)| extent.node < *node)..];
    from_node.iter().take_while(move |(extent, _)| extent.node == *node)
}

fn compressed_record(plain: &[u8]) -> io::Result<Vec<u8>> {
    let mut record = Vec::new();
    disk::put_record(&mut record, &zstd::bulk::compress(plain, ZSTD_LEVEL)?);
    Ok(record)
}

fn shifted(mut index: SegmentIndex, bytes: u64) -> SegmentIndex {
    for (_, range) in &mut index {
        *range = range.start.saturating_add(bytes)..range.end.saturating_add(bytes);
    }
    index
}

fn encode(blocks: &[Block]) -> io::Result<Vec<u8>> {
    let dictionary = match blocks {
        [(_, first), _, ..] => Some(block::without_deltas(first)),
        _ => None,
    };
    let mut compressor = Compressor::with_dictionary(ZSTD_LEVEL, dictionary.unwrap_or_default())?;
    let mut file = Vec::new();
    let mut index = SegmentIndex::new();
    for (extent, block) in blocks {
        let start = file.len() as u64;
        disk::put_record(&mut file, &compressor.compress(block)?);
        index.push((extent.clone(), start..file.len() as u64));
    }
    index.sort_by(|(a, _), (b, _)| a.node.cmp(&b.node));
    if let Some(dictionary) = dictionary {
        let dictionary = compressed_record(dictionary)?;
        let spare_index = compressed_record(&codec::encode_compact(&(SPARE_INDEX_TAG, &index)))?;
        index = shifted(index, (dictionary.len() + spare_index.len()) as u64);
        file = [&dictionary[..], &spare_index, &file, &dictionary].concat();
    }
    let index_offset = file.len() as u64;
    file.extend(compressed_record(&codec::encode_compact(&index))?);
    file.extend(index_offset.to_le_bytes());
    Ok(file)
}

pub(crate) fn write(path: &Path, blocks: &[Block]) -> disk::Result<()> {
    disk::replace(path, &encode(blocks).at(path)?)
}

pub(crate) struct Segment {
    path: PathBuf,
    file: File,
    /// The segment's compression dictionary, which is read when it is first needed.
    dictionary: Option<Bytes>,
}

impl Segment {
    pub(crate) fn open(path: PathBuf) -> disk::Result<Self> {
        Ok(Self { file: File::open(&path).at(&path)?, path, dictionary: None })
    }

    /// Supplies a cached dictionary, so that it need not be read again.
    pub(crate) fn with_dictionary(self, dictionary: Option<Bytes>) -> Self {
        Self { dictionary, ..self }
    }

    pub(crate) fn dictionary(&self) -> Option<Bytes> {
        self.dictionary.clone()
    }

    fn record(&self, offset: u64, dictionary: &[u8]) -> disk::Result<Bytes> {
        thread_local! {
            /// Each thread reuses one zstd context, because creating a context takes longer than
            /// reading a block with it.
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

    fn main_index(&self) -> disk::Result<SegmentIndex> {
        let end = self.file.metadata().at(&self.path)?.len().saturating_sub(8);
        let mut offset = [0; 8];
        self.file.read_exact_at(&mut offset, end).at(&self.path)?;
        let index = self.record(u64::from_le_bytes(offset).min(end), &[])?;
        codec::decode(&index).map_err(|error| FileError::damaged(&self.path, error))
    }

    fn end_of_record(&self, offset: u64) -> disk::Result<u64> {
        let mut length = [0; 4];
        self.file.read_exact_at(&mut length, offset).at(&self.path)?;
        Ok(offset + disk::HEADER_BYTES as u64 + u64::from(u32::from_le_bytes(length)))
    }

    fn spare_index(&self) -> disk::Result<SegmentIndex> {
        let offset = self.end_of_record(0)?;
        match codec::decode(&self.record(offset, &[])?) {
            Ok((SPARE_INDEX_TAG, index)) => Ok(shifted(index, self.end_of_record(offset)?)),
            _ => Err(FileError::damaged(&self.path, "there is no spare index")),
        }
    }

    pub(crate) fn index(&self) -> disk::Result<SegmentIndex> {
        self.main_index().or_else(|error| self.spare_index().or(Err(error)))
    }

    fn spare_dictionary(&self, index: &SegmentIndex) -> disk::Result<Bytes> {
        match index.iter().map(|(_, range)| range.end).max() {
            Some(end) if has_spares(index) => self.record(end, &[]),
            _ => Err(FileError::damaged(&self.path, "there is no spare dictionary")),
        }
    }

    /// Fails if any copy of the index or of the dictionary cannot be read.
    pub(crate) fn check_all_copies(&self) -> disk::Result<()> {
        let index = self.main_index()?;
        if has_spares(&index) {
            self.record(0, &[])?;
            self.spare_index()?;
            self.spare_dictionary(&index)?;
        }
        Ok(())
    }

    pub(crate) fn block(&mut self, range: &Range<u64>) -> disk::Result<Bytes> {
        if range.start > 0 && self.dictionary.is_none() {
            let spare = |error| self.spare_dictionary(&self.index()?).or(Err(error));
            self.dictionary = Some(self.record(0, &[]).or_else(spare)?);
        }
        self.record(range.start, self.dictionary.as_deref().unwrap_or_default())
    }
}

fn has_spares(index: &SegmentIndex) -> bool {
    index.iter().all(|(_, range)| range.start > 0)
}

pub(crate) fn read_index(path: &Path) -> disk::Result<SegmentIndex> {
    Segment::open(path.into())?.index()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_two_blocks(dir: &Path) -> PathBuf {
        let path = dir.join("0");
        let chunk = ChunkId { incarnation: anthill_protocol::RandomId(1), first: 0 };
        let extent = Extent {
            resolution: Resolution::Raw,
            node: "n1".parse().unwrap(),
            chunk,
            frames: 3,
            seconds: 0..3,
        };
        write(&path, &[(extent.clone(), "one".into()), (extent, "two".into())]).unwrap();
        path
    }

    /// The blocks that can be read, and whether the file looks intact.
    fn read_back(path: &Path, bytes: &[u8]) -> (Vec<Bytes>, bool) {
        std::fs::write(path, bytes).unwrap();
        let mut segment = Segment::open(path.into()).unwrap();
        let index = segment.index().unwrap_or_default();
        let blocks = Vec::from_iter(index.iter().flat_map(|(_, range)| segment.block(range)));
        let looks_whole = blocks.len() == 2 && segment.check_all_copies().is_ok();
        (blocks, looks_whole)
    }

    #[test]
    fn corruption_of_any_byte_is_detected_and_loses_only_its_block() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        let whole = std::fs::read(&path).unwrap();
        let index = read_index(&path).unwrap();
        assert_eq!(read_back(&path, &whole), (vec!["one".into(), "two".into()], true));
        for offset in 0..whole.len() {
            let mut bytes = whole.clone();
            bytes[offset] ^= 1;
            let untouched = index.iter().zip(["one", "two"]);
            let untouched = untouched.filter(|((_, range), _)| !range.contains(&(offset as u64)));
            let expected = untouched.map(|(_, block)| block.into()).collect();
            assert_eq!(read_back(&path, &bytes), (expected, false), "at byte {offset}");
        }
    }

    #[test]
    fn either_end_of_a_segment_may_be_lost() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        let mut bytes = std::fs::read(&path).unwrap();
        let first_block_end = read_index(&path).unwrap()[0].1.end as usize;
        assert_eq!(read_back(&path, &bytes[..first_block_end]).0, ["one"]);
        bytes[..first_block_end].fill(0);
        assert_eq!(read_back(&path, &bytes).0, ["two"]);
    }

    #[test]
    fn a_segment_without_spares_is_read_and_never_misread() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        let blocks = ["the first block has all the names", "the second block has all the names"];
        let mut index = read_index(&path).unwrap();
        let mut file = compressed_record(blocks[0].as_bytes()).unwrap();
        index[0].1 = 0..file.len() as u64;
        let mut compressor = Compressor::with_dictionary(ZSTD_LEVEL, blocks[0].as_bytes()).unwrap();
        disk::put_record(&mut file, &compressor.compress(blocks[1].as_bytes()).unwrap());
        index[1].1 = index[0].1.end..file.len() as u64;
        file.extend(compressed_record(&codec::encode_compact(&index)).unwrap());
        file.extend(index[1].1.end.to_le_bytes());
        assert_eq!(read_back(&path, &file), (blocks.map(Bytes::from).into(), true));
        file[disk::HEADER_BYTES] ^= 1;
        assert_eq!(read_back(&path, &file), (Vec::new(), false));
    }

    #[test]
    fn a_fuzzed_index_with_a_good_checksum_is_read_or_refused() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        let whole = std::fs::read(&path).unwrap();
        let index = read_index(&path).unwrap();
        let reads = |record: &[u8]| {
            let mut file = whole.clone();
            disk::put_record(&mut file, record);
            file.extend((whole.len() as u64).to_le_bytes());
            std::fs::write(&path, file).unwrap();
            let mut segment = Segment::open(path.clone()).unwrap();
            segment
                .main_index()
                .is_ok_and(|all| all.iter().all(|(_, at)| segment.block(at).is_ok()))
        };
        let packed = |plain: &[u8]| zstd::bulk::compress(plain, 1).unwrap();
        let plain = codec::encode_compact(&index);
        anthill_fuzz::fuzz(&[packed(&plain)], reads);
        anthill_fuzz::fuzz(&[plain], |plain| reads(&packed(plain)));
    }

    #[test]
    fn a_fuzzed_segment_yields_only_the_blocks_that_were_written() {
        let dir = tempfile::tempdir().unwrap();
        let path = with_two_blocks(dir.path());
        anthill_fuzz::fuzz(&[std::fs::read(&path).unwrap()], |bytes| {
            std::fs::write(&path, bytes).unwrap();
            let index = read_index(&path).unwrap_or_default();
            let mut segment = Segment::open(path.clone()).unwrap();
            let blocks: Vec<_> = index.iter().flat_map(|(_, range)| segment.block(range)).collect();
            assert!(blocks.iter().all(|block| block == "one" || block == "two"));
            blocks.len() == 2
        });
    }
}
