//! Lends a module's DWARF sections to the parser.

use gimli::{LittleEndian, SectionId};

use super::{DebugFiles, Dwarf, Reader};
use crate::elf::{Elf, MappedFile};

/// The limit on the decompressed size of a file's debug sections. A compressed section can only be
/// read whole, which takes about 5 ms for each MiB.
pub(crate) const MAX_DECOMPRESSED_BYTES: u64 = 32 << 20;

const USED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

type Decompressed = Vec<(SectionId, Vec<u8>)>;

/// Holds the sections that were compressed. The others are mapped only while they are parsed.
pub(super) struct Sections {
    main: Decompressed,
    shared: Decompressed,
}

impl Sections {
    pub(super) fn read(files: DebugFiles) -> Option<Self> {
        let mut room = MAX_DECOMPRESSED_BYTES;
        let main = decompress(files.main, &mut room)?;
        let shared = files.shared.and_then(|elf| decompress(elf, &mut room)).unwrap_or_default();
        Some(Self { main, shared })
    }

    pub(super) fn memory_bytes(&self) -> usize {
        self.main.iter().chain(&self.shared).map(|(_, bytes)| bytes.len()).sum()
    }

    pub(super) fn with<T>(
        &self,
        files: DebugFiles,
        parse: impl FnOnce(&Dwarf) -> Option<T>,
    ) -> Option<T> {
        let mapped = files.main.map()?;
        let shared = files.shared.and_then(|elf| Some((elf, elf.map()?)));
        let mut dwarf = load(files.main, &mapped, &self.main);
        if let Some((elf, mapped)) = &shared {
            dwarf.set_sup(load(elf, mapped, &self.shared));
        }
        parse(&dwarf)
    }
}

fn decompress(elf: &Elf, room: &mut u64) -> Option<Decompressed> {
    let compressed = USED.into_iter().filter_map(|id| {
        let section = elf.section(id.name())?;
        Some((id, section, elf.decompressed_size(section)?))
    });
    let total = compressed.clone().try_fold(0, |total: u64, (.., size)| total.checked_add(size))?;
    *room = room.checked_sub(total)?;
    compressed
        .map(|(id, section, _)| Some((id, elf.read_section(section, MAX_DECOMPRESSED_BYTES)?)))
        .collect()
}

fn load<'a>(elf: &Elf, mapped: &'a MappedFile, decompressed: &'a Decompressed) -> Dwarf<'a> {
    let bytes = |id: SectionId| {
        let section = elf.section(id.name())?;
        if section.is_compressed {
            return Some(&decompressed.iter().find(|(other, _)| *other == id)?.1[..]);
        }
        mapped.get(&section.offsets)
    };
    let Ok(dwarf) = Dwarf::load(|id| {
        Ok::<_, std::convert::Infallible>(Reader::new(bytes(id).unwrap_or_default(), LittleEndian))
    });
    dwarf
}
