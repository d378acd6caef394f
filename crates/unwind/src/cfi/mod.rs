//! Reads call frame information: the rules, in `.eh_frame` or `.debug_frame`, by which a function's
//! caller is found.

mod rule;

use std::ops::Range;

use gimli::{
    BaseAddresses, CieOrFde, DebugFrame, EhFrame, EndianSlice, LittleEndian, UnwindSection,
};
pub(crate) use rule::{Caller, Rule};

use crate::arch;
use crate::elf::{EhFrameHeader, Elf};
use crate::files::{ReadAt, span};

type Reader<'a> = EndianSlice<'a, LittleEndian>;

/// The size limit for a module's index of unwinding rules, or for a section of rules that has no
/// index and so must be read whole.
pub(crate) const MAX_TABLE_BYTES: u64 = 16 << 20;
/// The size limit for one function's entry of unwinding rules.
const MAX_ENTRY_BYTES: u64 = 256 << 10;

/// What a table says about an address.
pub(crate) struct Coverage {
    /// The function that holds the address, or else the gap between the functions around it.
    pub(crate) function: Range<u64>,
    pub(crate) rule: Option<Rule>,
}

impl Coverage {
    pub(crate) const NONE: Self = Self { function: 0..u64::MAX, rule: None };
}

pub(crate) enum FrameTable {
    /// `.eh_frame` with the linker's index. Only the entries that are needed are ever read.
    Indexed { base: u64, index: Vec<u8> },
    /// A whole section, with the address of each function and the offset of its entry.
    Whole { bytes: Vec<u8>, eh_frame_address: Option<u64>, index: Vec<(u64, usize)> },
}

fn eh_frame(bytes: &[u8]) -> EhFrame<Reader<'_>> {
    let mut section = EhFrame::new(bytes, LittleEndian);
    section.set_vendor(arch::VENDOR);
    section
}

fn debug_frame(bytes: &[u8]) -> DebugFrame<Reader<'_>> {
    let mut section = DebugFrame::new(bytes, LittleEndian);
    section.set_vendor(arch::VENDOR);
    section
}

fn bases(address: u64) -> BaseAddresses {
    BaseAddresses::default().set_eh_frame(address)
}

impl FrameTable {
    pub(crate) fn from_eh_frame(elf: &Elf) -> Option<Self> {
        if let Some(header) = EhFrameHeader::parse(elf, &elf.layout) {
            let index = elf.read_range(&header.table, MAX_TABLE_BYTES)?;
            return Some(Self::Indexed { base: header.address, index });
        }
        let section = elf.section(".eh_frame")?;
        let bytes = elf.read_section(section, MAX_TABLE_BYTES)?;
        let index = build_index(&eh_frame(&bytes), &bases(section.address));
        Some(Self::Whole { bytes, eh_frame_address: Some(section.address), index })
    }

    pub(crate) fn from_debug_frame(elf: &Elf) -> Option<Self> {
        let bytes = elf.read_section(elf.section(".debug_frame")?, MAX_TABLE_BYTES)?;
        let index = build_index(&debug_frame(&bytes), &bases(0));
        Some(Self::Whole { bytes, eh_frame_address: None, index })
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        match self {
            Self::Indexed { index, .. } => index.len(),
            Self::Whole { bytes, index, .. } => bytes.len() + size_of_val(&index[..]),
        }
    }

    pub(crate) fn coverage(&self, elf: &Elf, address: u64) -> Coverage {
        let (before, next_start) = match self {
            Self::Indexed { base, index } => {
                let entries = index.as_chunks::<4>().0.as_chunks::<2>().0;
                let absolute = |word| base.wrapping_add_signed(i32::from_le_bytes(word).into());
                let next = entries.partition_point(|&[start, _]| absolute(start) <= address);
                let before = entries[..next].last().and_then(|&[_, entry]| {
                    let (bytes, offset) = read_entry(elf, absolute(entry))?;
                    let bases = bases(absolute(entry).wrapping_sub(offset as u64));
                    decode(&eh_frame(&bytes), &bases, offset, address)
                });
                (before, entries.get(next).map(|&[start, _]| absolute(start)))
            }
            Self::Whole { bytes, eh_frame_address, index } => {
                let next = index.partition_point(|&(start, _)| start <= address);
                let before = index[..next].last().and_then(|&(_, offset)| match eh_frame_address {
                    Some(base) => decode(&eh_frame(bytes), &bases(*base), offset, address),
                    None => decode(&debug_frame(bytes), &bases(0), offset, address),
                });
                (before, index.get(next).map(|&(start, _)| start))
            }
        };
        match before {
            Some(coverage) if coverage.function.contains(&address) => coverage,
            before => {
                let start = before.map_or(0, |before| before.function.end.min(address));
                Coverage { function: start..next_start.unwrap_or(u64::MAX), rule: None }
            }
        }
    }
}

fn build_index<'a, S: UnwindSection<Reader<'a>>>(
    section: &S,
    bases: &BaseAddresses,
) -> Vec<(u64, usize)> {
    let mut index = Vec::new();
    let mut entries = section.entries(bases);
    while let Ok(Some(entry)) = entries.next() {
        // Skip entries at address zero, which is where the linker leaves those of discarded
        // functions.
        if let CieOrFde::Fde(entry) = entry
            && let Ok(entry) = entry.parse(S::cie_from_offset)
            && entry.initial_address() != 0
        {
            index.push((entry.initial_address(), entry.offset()));
        }
    }
    index.sort_unstable();
    index
}

/// Makes a small `.eh_frame` out of the function's entry at `address` and the common entry that it
/// refers to. Returns it with the offset of the function's entry.
fn read_entry(elf: &Elf, address: u64) -> Option<(Vec<u8>, usize)> {
    let read = |offset: u64| {
        let mut bytes = elf.read_up_to(offset, 256);
        let length = 4 + u64::from(bytes.read_u32(0)?);
        if length > bytes.len() as u64 {
            return elf.read_range(&span(offset, length), MAX_ENTRY_BYTES);
        }
        bytes.truncate(length as usize);
        Some(bytes)
    };
    let offset = elf.layout.offsets_from(address)?.start;
    let mut entry = read(offset)?;
    let distance = entry.read_u32(4)?;
    let mut bytes = read((offset + 4).checked_sub(distance.into())?)?;
    let entry_offset = bytes.len();
    entry[4..8].copy_from_slice(&(entry_offset as u32 + 4).to_le_bytes());
    bytes.extend(entry);
    Some((bytes, entry_offset))
}

fn decode<'a, S: UnwindSection<Reader<'a>>>(
    section: &S,
    bases: &BaseAddresses,
    offset: usize,
    address: u64,
) -> Option<Coverage> {
    let entry = section.fde_from_offset(bases, offset.into(), S::cie_from_offset).ok()?;
    Some(Coverage {
        function: span(entry.initial_address(), entry.len()),
        rule: Rule::at(address, &entry, section, bases),
    })
}
