//! Parses the headers that say where things are in an ELF file.

use std::ops::Range;

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::read::elf::NoteIterator;
use object::{LittleEndian as LE, pod};

use crate::files::{ReadAt, c_string, length, span};

/// The most bytes that are read of a table of headers, of the sections' names, or of the notes.
const MAX_HEADER_BYTES: u64 = 64 << 10;
/// How many bytes at the start of a file its [`Fingerprint`] covers. They usually hold the program
/// headers and the build id.
const FINGERPRINT_BYTES: u64 = 1024;

/// A checksum that tells whether two files, or a file and a mapping, begin alike.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Fingerprint {
    checksum: u32,
    pub(crate) is_elf: bool,
}

impl Fingerprint {
    pub(crate) fn read(source: &(impl ReadAt + ?Sized), offset: u64) -> Option<Self> {
        let mut bytes = [0; FINGERPRINT_BYTES as usize];
        (source.read_some(offset, &mut bytes) > 0).then(|| Self {
            checksum: crc32fast::hash(&bytes),
            is_elf: bytes.starts_with(&elf::ELFMAG),
        })
    }
}

#[derive(Clone)]
pub(crate) struct Segment {
    pub(crate) offsets: Range<u64>,
    pub(crate) address: u64,
    is_executable: bool,
}

pub(crate) struct Section {
    pub(super) name: Box<[u8]>,
    pub(crate) offsets: Range<u64>,
    pub(crate) address: u64,
    pub(crate) is_compressed: bool,
}

impl Section {
    pub(crate) fn addresses(&self) -> Range<u64> {
        span(self.address, length(&self.offsets))
    }
}

/// What the program headers say. Unlike the section headers, these are also in a process's memory.
#[derive(Clone)]
pub(crate) struct Layout {
    pub(crate) fingerprint: Fingerprint,
    pub(crate) entry: u64,
    pub(crate) build_id: Option<Box<[u8]>>,
    pub(crate) eh_frame_header: Option<Segment>,
    pub(super) dynamic: Option<Segment>,
    loaded: Vec<Segment>,
}

fn file_header(source: &(impl ReadAt + ?Sized)) -> Option<FileHeader64<LE>> {
    const LITTLE_ENDIAN_64_BIT: &[u8] = b"\x7fELF\x02\x01";
    let bytes: [u8; size_of::<FileHeader64<LE>>()] = source.read_array(0)?;
    let (header, _) = pod::from_bytes(&bytes).ok()?;
    bytes.starts_with(LITTLE_ENDIAN_64_BIT).then_some(*header)
}

fn table<T: pod::Pod>(source: &(impl ReadAt + ?Sized), offset: u64, count: u16) -> Option<Vec<T>> {
    let range = span(offset, u64::from(count) * size_of::<T>() as u64);
    Some(pod::slice_from_all_bytes(&source.read_range(&range, MAX_HEADER_BYTES)?).ok()?.to_vec())
}

pub(super) fn build_id_in(
    source: &(impl ReadAt + ?Sized),
    notes: &Range<u64>,
    alignment: u64,
) -> Option<Box<[u8]>> {
    let bytes = source.read_range(notes, MAX_HEADER_BYTES)?;
    let mut notes = NoteIterator::<FileHeader64<LE>>::new(LE, alignment, &bytes).ok()?;
    while let Some(note) = notes.next().ok()? {
        let is_build_id = note.name() == b"GNU" && note.n_type(LE) == elf::NT_GNU_BUILD_ID;
        if is_build_id && (8..=64).contains(&note.desc().len()) {
            return Some(note.desc().into());
        }
    }
    None
}

impl Layout {
    pub(crate) fn parse(source: &(impl ReadAt + ?Sized)) -> Option<Self> {
        let header = file_header(source)?;
        let headers: Vec<ProgramHeader64<LE>> =
            table(source, header.e_phoff.get(LE), header.e_phnum.get(LE))?;
        let of_type = |kind| headers.iter().filter(move |header| header.p_type.get(LE) == kind);
        let segment = |header: &ProgramHeader64<LE>| Segment {
            offsets: span(header.p_offset.get(LE), header.p_filesz.get(LE)),
            address: header.p_vaddr.get(LE),
            is_executable: header.p_flags.get(LE).0 & elf::PF_X.0 != 0,
        };
        Some(Self {
            fingerprint: Fingerprint::read(source, 0)?,
            entry: header.e_entry.get(LE),
            build_id: of_type(elf::PT_NOTE).take(8).find_map(|notes| {
                build_id_in(source, &segment(notes).offsets, notes.p_align.get(LE))
            }),
            eh_frame_header: of_type(elf::PT_GNU_EH_FRAME).next().map(segment),
            dynamic: of_type(elf::PT_DYNAMIC).next().map(segment),
            loaded: of_type(elf::PT_LOAD).take(32).map(segment).collect(),
        })
    }

    /// The offsets in the file from `address` to the end of its segment.
    pub(crate) fn offsets_from(&self, address: u64) -> Option<Range<u64>> {
        self.loaded.iter().find_map(|segment| {
            let skipped = address.checked_sub(segment.address)?;
            (skipped < length(&segment.offsets))
                .then(|| segment.offsets.start + skipped..segment.offsets.end)
        })
    }

    pub(crate) fn address_of(&self, offset: u64) -> Option<u64> {
        let segment = self.loaded.iter().find(|segment| segment.offsets.contains(&offset))?;
        segment.address.checked_add(offset - segment.offsets.start)
    }

    /// Returns the load bias, which is what the process adds to the file's addresses. The process
    /// has mapped the file's code from `offset` on at `addresses`.
    pub(crate) fn load_bias(&self, addresses: &Range<u64>, offset: u64) -> Option<u64> {
        let mapped = span(offset, length(addresses));
        let overlaps = |segment: &&Segment| {
            segment.offsets.start < mapped.end && mapped.start < segment.offsets.end
        };
        // Segments may share a page of the file, so the first that overlaps is not always the code.
        let segment = self.loaded.iter().filter(overlaps).min_by_key(|it| !it.is_executable)?;
        let start = addresses.start.wrapping_sub(offset).wrapping_add(segment.offsets.start);
        Some(start.wrapping_sub(segment.address))
    }
}

/// The sections that have bytes in the file.
pub(super) fn parse_sections(source: &impl ReadAt) -> Option<Vec<Section>> {
    let header = file_header(source)?;
    let headers: Vec<SectionHeader64<LE>> =
        table(source, header.e_shoff.get(LE), header.e_shnum.get(LE))?;
    let offsets = |it: &SectionHeader64<LE>| span(it.sh_offset.get(LE), it.sh_size.get(LE));
    let names = offsets(headers.get(usize::from(header.e_shstrndx.get(LE).0))?);
    let names = source.read_range(&names, MAX_HEADER_BYTES)?;
    let present = headers.iter().filter(|header| header.sh_type.get(LE) != elf::SHT_NOBITS);
    let sections = present.filter_map(|header| {
        let name = c_string(names.get(header.sh_name.get(LE) as usize..)?);
        (name.len() <= 32).then(|| Section {
            name: name.into(),
            offsets: offsets(header),
            address: header.sh_addr.get(LE),
            is_compressed: header.sh_flags.get(LE).0 & elf::SHF_COMPRESSED.0 != 0,
        })
    });
    Some(sections.collect())
}
