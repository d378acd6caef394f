//! Finds source lines and inlined functions in DWARF debug information.
//!
//! A large program has hundreds of megabytes of it, and spends its time in a few functions. So only
//! the compilation units and functions that are sampled are parsed. What they give is kept in a
//! form that does not borrow from the file, which can then be closed.

mod functions;
mod lines;
mod sections;

use std::ops::Range;
use std::sync::Arc;

use functions::{Function, InlinedCall};
use gimli::{DebugInfoOffset, EndianSlice, LittleEndian};
use lines::LineTable;
use rustc_hash::{FxHashMap, FxHashSet};
use sections::Sections;

use crate::elf::Elf;
use crate::files::containing;

type Reader<'a> = EndianSlice<'a, LittleEndian>;
type Dwarf<'a> = gimli::Dwarf<Reader<'a>>;
type Unit<'a> = gimli::Unit<Reader<'a>>;

/// The size limit for a compilation unit, and for its table of lines. Anything larger is not
/// parsed.
const MAX_UNIT_BYTES: usize = 32 << 20;
/// The most debug information that is parsed for one module. Units that are needed after that are
/// skipped.
const MAX_PARSED_BYTES: usize = 256 << 20;
/// When the parsed units of a module take this much memory, they are dropped.
const MAX_CACHED_BYTES: usize = 16 << 20;
/// The most units, or ranges of addresses, that any one list holds.
const MAX_ENTRIES: usize = 500_000;

#[derive(Debug, Clone, Default)]
pub(crate) struct SourceLine {
    pub(crate) file: Option<Arc<str>>,
    pub(crate) line: Option<u32>,
}

/// A function at an address, and the line that it has reached.
pub(crate) struct SourceFrame {
    /// The name of an inlined function. `None` for the outermost function, which the symbol table
    /// names.
    pub(crate) inlined_name: Option<Arc<str>>,
    pub(crate) line: SourceLine,
}

#[derive(Default)]
struct ParsedUnit {
    lines: LineTable,
    /// Sorted by address.
    functions: Vec<Function>,
    inlined_calls: FxHashMap<gimli::UnitOffset, Vec<InlinedCall>>,
}

/// The file with a module's debug information, and the file that it shares with other modules.
#[derive(Clone, Copy)]
pub(crate) struct DebugFiles<'a> {
    pub(crate) main: &'a Elf,
    pub(crate) shared: Option<&'a Elf>,
}

pub(crate) struct DebugInfo {
    sections: Sections,
    /// Sorted by address.
    unit_ranges: Vec<(Range<u64>, DebugInfoOffset)>,
    units: FxHashMap<DebugInfoOffset, ParsedUnit>,
    cached_bytes: usize,
    parsed_bytes: usize,
}

impl DebugInfo {
    pub(crate) fn read(files: DebugFiles) -> Option<Self> {
        let sections = Sections::read(files)?;
        let unit_ranges = sections.with(files, |dwarf| Some(unit_ranges(dwarf)))?;
        let units = FxHashMap::default();
        Some(Self { sections, unit_ranges, units, cached_bytes: 0, parsed_bytes: 0 })
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        self.sections.memory_bytes() + size_of_val(&self.unit_ranges[..]) + self.cached_bytes
    }

    /// The functions at `address`, from the outermost in.
    pub(crate) fn frames(&mut self, files: DebugFiles, address: u64) -> Option<Vec<SourceFrame>> {
        let offset = self.unit_ranges[containing(&self.unit_ranges, address, |it| &it.0)?].1;
        if !self.units.contains_key(&offset) {
            self.parse_unit(files, offset);
        }
        let unit = self.units.get_mut(&offset)?;
        let function = containing(&unit.functions, address, |function| &function.addresses);
        let calls = function.map(|index| {
            let entry = unit.functions[index].entry;
            &*unit.inlined_calls.entry(entry).or_insert_with(|| {
                let calls = self.sections.with(files, |dwarf| {
                    let unit = dwarf.unit(dwarf.unit_header(offset).ok()?).ok()?;
                    functions::inlined_calls(dwarf, &unit, entry)
                });
                self.cached_bytes += calls.iter().flatten().map(InlinedCall::bytes).sum::<usize>();
                calls.unwrap_or_default()
            })
        });
        let mut frames = Vec::new();
        let mut inlined_name = None;
        for call in calls.into_iter().flatten() {
            if call.depth == frames.len() && call.addresses.iter().any(|it| it.contains(&address)) {
                let inlined_name = inlined_name.replace(call.name.clone());
                frames.push(SourceFrame { inlined_name, line: call.call_site.clone() });
            }
        }
        frames.push(SourceFrame { inlined_name, line: unit.lines.line_at(address) });
        Some(frames)
    }

    fn parse_unit(&mut self, files: DebugFiles, offset: DebugInfoOffset) {
        if self.parsed_bytes >= MAX_PARSED_BYTES {
            return;
        }
        if self.cached_bytes >= MAX_CACHED_BYTES {
            self.units.clear();
            self.cached_bytes = 0;
        }
        let unit = self.sections.with(files, |dwarf| {
            let header = dwarf.unit_header(offset).ok()?;
            let unit = dwarf.unit(header).ok()?;
            let line_bytes = unit.line_program.as_ref().map_or(0, |it| it.header().unit_length());
            if header.unit_length().max(line_bytes) > MAX_UNIT_BYTES {
                return None;
            }
            self.parsed_bytes += header.unit_length() + line_bytes;
            Some(ParsedUnit {
                lines: LineTable::parse(dwarf, &unit).unwrap_or_default(),
                functions: functions::functions(dwarf, &unit).unwrap_or_default(),
                inlined_calls: FxHashMap::default(),
            })
        });
        let unit = unit.unwrap_or_default();
        self.cached_bytes +=
            size_of::<ParsedUnit>() + unit.lines.memory_bytes() + size_of_val(&unit.functions[..]);
        self.units.insert(offset, unit);
    }
}

/// Converts a range, unless it is empty or at address zero, where the linker leaves the ranges of
/// discarded functions.
fn kept_range(range: gimli::Range) -> Option<Range<u64>> {
    (0 < range.begin && range.begin < range.end).then_some(range.begin..range.end)
}

fn kept_ranges(
    ranges: gimli::Result<gimli::RangeIter<Reader<'_>>>,
) -> impl Iterator<Item = Range<u64>> {
    let mut ranges = ranges.ok();
    std::iter::from_fn(move || ranges.as_mut()?.next().ok()?)
        .take(MAX_ENTRIES)
        .filter_map(kept_range)
}

fn unit_ranges(dwarf: &Dwarf) -> Vec<(Range<u64>, DebugInfoOffset)> {
    let mut ranges = Vec::new();
    let mut indexed = FxHashSet::default();
    let mut headers = dwarf.debug_aranges.headers();
    while let Ok(Some(header)) = headers.next()
        && indexed.len() < MAX_ENTRIES
    {
        let offset = header.debug_info_offset();
        indexed.insert(offset);
        let mut entries = header.entries();
        while let Ok(Some(entry)) = entries.next()
            && ranges.len() < MAX_ENTRIES
        {
            ranges.extend(kept_range(entry.range()).map(|range| (range, offset)));
        }
    }
    // Clang writes no index unless it is asked to, so its units must each be opened.
    let mut headers = dwarf.units();
    let headers = std::iter::from_fn(|| headers.next().ok()?).take(MAX_ENTRIES);
    let unindexed = headers
        .filter(|header| header.type_() != gimli::UnitType::Partial)
        .filter_map(|header| Some((header.debug_info_offset()?, header)))
        .filter(|(offset, _)| !indexed.contains(offset));
    for (offset, header) in unindexed.take(10_000) {
        let Ok(unit) = dwarf.unit(header) else { continue };
        let room = MAX_ENTRIES - ranges.len();
        ranges.extend(kept_ranges(dwarf.unit_ranges(&unit)).take(room).map(|it| (it, offset)));
    }
    ranges.sort_unstable_by_key(|(range, _)| range.start);
    ranges
}
