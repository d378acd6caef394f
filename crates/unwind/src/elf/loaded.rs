//! Copies a module's unwinding rules and exported symbols out of a process. This serves for the
//! vDSO, and for a library whose file was deleted or replaced.

use std::fs::File;
use std::ops::Range;

use super::dynamic::exported_symbols;
use super::layout::Layout;
use super::source::Source;
use super::{EhFrameHeader, Elf};
use crate::files::{ReadAt, length};

/// A process's memory from the start of a module on.
pub(crate) struct MemoryAt<'a>(pub(crate) &'a File, pub(crate) u64);

impl ReadAt for MemoryAt<'_> {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize {
        self.0.read_some(self.1.wrapping_add(offset), buffer)
    }
}

/// A module in a process's memory, read by the offsets of its file.
struct Loaded<'a> {
    memory: MemoryAt<'a>,
    layout: &'a Layout,
}

impl ReadAt for Loaded<'_> {
    fn read_some(&self, offset: u64, buffer: &mut [u8]) -> usize {
        self.layout.address_of(offset).map_or(0, |address| self.memory.read_some(address, buffer))
    }
}

impl Elf {
    /// Copies as many of the tables as fit in `max_bytes`.
    pub(crate) fn copy_from(memory: &File, layout: Layout, bias: u64, mut max_bytes: u64) -> Self {
        let loaded = Loaded { memory: MemoryAt(memory, bias), layout: &layout };
        let exported = exported_symbols(&loaded, &layout, bias);
        let mut wanted: Vec<Range<u64>> = Vec::new();
        if let Some(header) = EhFrameHeader::parse(&loaded, &layout) {
            wanted.extend(layout.eh_frame_header.iter().map(|segment| segment.offsets.clone()));
            wanted.extend(layout.offsets_from(header.eh_frame_address));
        }
        wanted.extend(exported.iter().flat_map(|it| [it.symbols.clone(), it.names.clone()]));
        let parts = wanted.iter().filter_map(|range| {
            let bytes = loaded.read_range(range, max_bytes)?;
            max_bytes -= length(range);
            Some((range.start, bytes))
        });
        let source = Source::Copy(parts.collect());
        Self { source, layout, sections: Vec::new(), exported }
    }
}
