//! Gives whole sections, which may be compressed or too large to read.

use std::io::Read;
use std::ops::Range;

use memmap2::{Mmap, MmapOptions};
use object::elf::{self, CompressionHeader64};
use object::{LittleEndian as LE, pod};

use super::Elf;
use super::layout::Section;
use super::source::Source;
use crate::files::ReadAt;

impl Elf {
    /// The section's bytes, decompressed, unless there are more than `limit`.
    pub(crate) fn read_section(&self, section: &Section, limit: u64) -> Option<Vec<u8>> {
        let stored = self.read_range(&section.offsets, limit)?;
        if !section.is_compressed {
            return Some(stored);
        }
        let (header, compressed) = pod::from_bytes::<CompressionHeader64<LE>>(&stored).ok()?;
        let size = Some(header.ch_size.get(LE)).filter(|&size| size <= limit)?;
        let mut bytes = vec![0; size as usize];
        match header.ch_type.get(LE) {
            elf::ELFCOMPRESS_ZLIB => {
                flate2::bufread::ZlibDecoder::new(compressed).read_exact(&mut bytes).ok()?;
            }
            elf::ELFCOMPRESS_ZSTD => {
                zstd::bulk::decompress_to_buffer(compressed, &mut bytes[..]).ok()?;
            }
            _ => return None,
        }
        Some(bytes)
    }

    /// The section's size once it is decompressed, or `None` if it is not compressed.
    pub(crate) fn decompressed_size(&self, section: &Section) -> Option<u64> {
        let size = || self.read_u64(section.offsets.start.wrapping_add(8)).unwrap_or(u64::MAX);
        section.is_compressed.then(size)
    }

    /// Maps the file, for a parser that needs a little of each of several huge sections. Call this
    /// straight after [`Elf::open`], which checks the file's size, and drop the result soon.
    #[allow(unsafe_code)]
    pub(crate) fn map(&self) -> Option<MappedFile> {
        let Source::File(source) = &self.source else { return None };
        // Give the length. memmap2 would otherwise call `statx`, which can hang; see
        // `files::Metadata`.
        let length = source.stamp.size as usize;
        // SAFETY: The mapping is only parsed, by safe code that checks its bounds. If the job
        // truncates the file during those milliseconds, SIGBUS ends the profiler and not the job.
        unsafe { MmapOptions::new().len(length).map(source.file.as_ref()?) }.ok().map(MappedFile)
    }
}

pub(crate) struct MappedFile(Mmap);

impl MappedFile {
    pub(crate) fn get(&self, offsets: &Range<u64>) -> Option<&[u8]> {
        self.0.get(offsets.start as usize..offsets.end as usize)
    }
}
