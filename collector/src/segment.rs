//! An immutable file of blocks that carries its own index.
//!
//! It holds one checksummed record per block, one more for the index, and last the index's offset
//! as eight little-endian bytes.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::sample::ChunkId;
use anthill_protocol::{Name, codec};
use bytes::Bytes;
use serde::{Deserialize, Serialize};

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

pub(crate) fn write(path: &Path, blocks: &[Block]) -> disk::Result<()> {
    let (mut file, mut index) = (Vec::new(), Index::new());
    for (extent, block) in blocks {
        let start = file.len() as u64;
        disk::put_record(&mut file, block);
        index.push((extent.clone(), start..file.len() as u64));
    }
    index.sort_by(|(a, _), (b, _)| a.node.cmp(&b.node));
    let index_offset = file.len() as u64;
    disk::put_record(&mut file, &codec::encode_compact(&index));
    file.extend(index_offset.to_le_bytes());
    disk::replace(path, &file)
}

pub(crate) fn read_index(path: &Path) -> disk::Result<Index> {
    let file = File::open(path).at(path)?;
    let end = file.metadata().at(path)?.len().saturating_sub(8);
    let mut offset = [0; 8];
    file.read_exact_at(&mut offset, end).at(path)?;
    let index = read_record(path, &(u64::from_le_bytes(offset)..end))?;
    codec::decode(&index).map_err(|error| FileError::damaged(path, error))
}

pub(crate) fn read_record(path: &Path, place: &Range<u64>) -> disk::Result<Bytes> {
    let mut bytes = vec![0; place.end.saturating_sub(place.start) as usize];
    File::open(path).and_then(|file| file.read_exact_at(&mut bytes, place.start)).at(path)?;
    let record = disk::records(&bytes).next().flatten().map(Bytes::copy_from_slice);
    record.ok_or_else(|| FileError::damaged(path, "a checksum does not match"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fuzzed_segment_yields_only_the_blocks_that_were_written() {
        let dir = tempfile::tempdir().unwrap();
        let (path, chunk) = (
            dir.path().join("0"),
            ChunkId { incarnation: anthill_protocol::RandomId(1), first: 0 },
        );
        let extent = Extent {
            grain: Grain::Raw,
            node: "n1".parse().unwrap(),
            chunk,
            frames: 3,
            seconds: 0..3,
        };
        write(&path, &[(extent.clone(), "one".into()), (extent, "two".into())]).unwrap();
        crate::mutation::fuzz(&[std::fs::read(&path).unwrap()], |bytes| {
            std::fs::write(&path, bytes).unwrap();
            let index = read_index(&path).unwrap_or_default();
            let blocks: Vec<_> =
                index.iter().flat_map(|(_, place)| read_record(&path, place)).collect();
            assert!(blocks.iter().all(|block| block == "one" || block == "two"));
            blocks.len() == 2
        });
    }
}
