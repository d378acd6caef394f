//! Reads 64-bit ELF files, a piece at a time.

mod contents;
mod dynamic;
mod layout;
mod loaded;
mod source;

use std::fs::File;
use std::ops::Range;

pub(crate) use contents::MappedFile;
pub(crate) use dynamic::SymbolSections;
pub(crate) use layout::{Fingerprint, Layout, Section};
pub(crate) use loaded::MemoryAt;
pub(crate) use source::FilePath;
use source::{FileSource, Source};

use crate::files::{Metadata, ReadAt, Stamp, length, open_regular, span};

/// An ELF file whose headers have been parsed. The file can be closed and opened again, and reads
/// return nothing while it is closed.
pub(crate) struct Elf {
    source: Source,
    pub(crate) layout: Layout,
    sections: Vec<Section>,
    pub(crate) exported: Option<SymbolSections>,
}

impl ReadAt for Elf {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize {
        self.source.read_some(offset, buffer)
    }
}

impl Elf {
    pub(crate) fn parse(file: File, metadata: &Metadata, path: FilePath) -> Option<Self> {
        let layout = Layout::parse(&file)?;
        let sections = layout::parse_sections(&file).unwrap_or_default();
        let source = Source::File(FileSource::new(file, metadata, path));
        let mut elf = Self { source, layout, sections, exported: None };
        elf.exported = elf
            .symbol_sections(".dynsym", ".dynstr")
            .or_else(|| dynamic::exported_symbols(&elf, &elf.layout, 0));
        // A file of debug information that several modules share has no program headers.
        if elf.layout.build_id.is_none()
            && let Some(notes) = elf.section(".note.gnu.build-id")
        {
            elf.layout.build_id = layout::build_id_in(&elf, &notes.offsets, 4);
        }
        Some(elf)
    }

    /// The files at `path`, first as process `pid` sees it and then as this process does.
    pub(crate) fn candidates(path: FilePath, pid: i32) -> impl Iterator<Item = Self> {
        path.candidates(pid).filter_map(move |candidate| {
            let (file, metadata) = open_regular(&candidate)?;
            Self::parse(file, &metadata, path.clone())
        })
    }

    fn file(&self) -> Option<&FileSource> {
        match &self.source {
            Source::File(source) => Some(source),
            Source::Copy(_) => None,
        }
    }

    pub(crate) fn path(&self) -> Option<&FilePath> {
        Some(&self.file()?.path)
    }

    pub(crate) fn stamp(&self) -> Option<Stamp> {
        Some(self.file()?.stamp)
    }

    pub(crate) fn must_close_soon(&self) -> bool {
        self.file().is_some_and(|source| source.must_close_soon)
    }

    /// Whether the file is open, and has not been overwritten since it was parsed.
    pub(crate) fn is_open(&self) -> bool {
        self.file().is_none_or(|source| {
            let metadata = source.file.as_ref().and_then(Metadata::of);
            metadata.is_some_and(|metadata| Stamp::of(&metadata) == source.stamp)
        })
    }

    /// Makes the file readable, if the same contents can still be found through process `pid`.
    pub(crate) fn open(&mut self, pid: i32) -> bool {
        if self.is_open() {
            return true;
        }
        let Source::File(source) = &mut self.source else { return true };
        source.file = None;
        let mut found = source.path.candidates(pid).filter_map(|path| open_regular(&path));
        let same = found.find(|(file, metadata)| {
            let has_same_id = || {
                let id = &self.layout.build_id;
                id.is_some() && Layout::parse(file).is_some_and(|layout| layout.build_id == *id)
            };
            Stamp::of(metadata) == source.stamp
                || (metadata.size() == source.stamp.size && has_same_id())
        });
        let Some((file, metadata)) = same else { return false };
        *source = FileSource::new(file, &metadata, source.path.clone());
        true
    }

    pub(crate) fn close(&mut self) {
        if let Source::File(source) = &mut self.source {
            source.file = None;
        }
    }

    pub(crate) fn copied_bytes(&self) -> u64 {
        let Source::Copy(parts) = &self.source else { return 0 };
        parts.iter().map(|(_, bytes)| bytes.len() as u64).sum()
    }

    pub(crate) fn section(&self, name: &str) -> Option<&Section> {
        self.sections.iter().find(|section| *section.name == *name.as_bytes())
    }

    fn symbol_sections(&self, symbols: &str, names: &str) -> Option<SymbolSections> {
        Some(SymbolSections {
            symbols: self.section(symbols)?.offsets.clone(),
            names: self.section(names)?.offsets.clone(),
        })
    }

    /// The table that also has private symbols, and which `strip` removes.
    pub(crate) fn all_symbols(&self) -> Option<SymbolSections> {
        self.symbol_sections(".symtab", ".strtab")
    }

    /// Reads up to `limit` of the bytes that are loaded from `address` on.
    pub(crate) fn read_loaded(&self, address: u64, limit: u64) -> Vec<u8> {
        let offsets = self.layout.offsets_from(address).unwrap_or_default();
        self.read_up_to(offsets.start, length(&offsets).min(limit))
    }
}

/// The start of `.eh_frame_hdr`, which indexes `.eh_frame`.
pub(crate) struct EhFrameHeader {
    /// The address from which the table's entries are counted.
    pub(crate) address: u64,
    pub(crate) eh_frame_address: u64,
    /// The offsets of the table, where each entry has the addresses of a function and its rules.
    pub(crate) table: Range<u64>,
}

impl EhFrameHeader {
    pub(crate) fn parse(source: &impl ReadAt, layout: &Layout) -> Option<Self> {
        // Every linker writes this version and these encodings, in which each number has 32 bits.
        const ENCODINGS: [u8; 4] = [1, 0x1b, 0x03, 0x3b];
        let segment = layout.eh_frame_header.as_ref()?;
        let bytes: [u8; 12] = source.read_array(segment.offsets.start)?;
        let [ENCODINGS, distance, count] = *bytes.as_chunks().0 else { return None };
        let distance = 4 + i64::from(i32::from_le_bytes(distance));
        Some(Self {
            address: segment.address,
            eh_frame_address: segment.address.wrapping_add_signed(distance),
            table: span(segment.offsets.start + 12, 8 * u64::from(u32::from_le_bytes(count))),
        })
    }
}
