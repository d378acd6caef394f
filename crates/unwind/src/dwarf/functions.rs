//! Reads a compilation unit's functions, and the calls that were inlined into them.

use std::ops::Range;
use std::sync::Arc;

use gimli::{AttributeValue, DebugInfoOffset, DebuggingInformationEntry, UnitOffset};
use rustc_hash::FxHashMap;

use super::lines::SourceFiles;
use super::{Dwarf, MAX_ENTRIES, Reader, SourceLine, Unit, kept_ranges};
use crate::symbols::MAX_MANGLED_BYTES;

/// The deepest nesting of inlined calls that is recorded. Deeper calls count as their caller's own
/// code.
const MAX_INLINING_DEPTH: usize = 32;
const MAX_INLINED_CALLS: usize = 20_000;

/// A function, or one of its parts.
pub(super) struct Function {
    pub(super) addresses: Range<u64>,
    pub(super) entry: UnitOffset,
}

pub(super) struct InlinedCall {
    pub(super) addresses: Vec<Range<u64>>,
    /// The number of inlined calls that this one is within.
    pub(super) depth: usize,
    /// The function that was called, as the linker would name it.
    pub(super) name: Arc<str>,
    pub(super) call_site: SourceLine,
}

impl InlinedCall {
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + size_of_val(&self.addresses[..]) + self.name.len()
    }
}

/// The unit's functions, sorted by address.
pub(super) fn functions<'a>(dwarf: &Dwarf<'a>, unit: &Unit<'a>) -> Option<Vec<Function>> {
    let mut functions = Vec::new();
    let mut entries = unit.entries_raw(None).ok()?;
    while !entries.is_empty() && functions.len() < MAX_ENTRIES {
        let entry = entries.next_offset();
        let Some(abbreviation) = entries.read_abbreviation().ok()? else { continue };
        let attributes = abbreviation.attributes();
        entries.skip_attributes(attributes).ok()?;
        if abbreviation.tag() == gimli::DW_TAG_subprogram
            && attributes
                .iter()
                .any(|it| [gimli::DW_AT_low_pc, gimli::DW_AT_ranges].contains(&it.name()))
        {
            let ranges = kept_ranges(dwarf.die_ranges(unit, &unit.entry(entry).ok()?));
            functions.extend(ranges.map(|addresses| Function { addresses, entry }));
        }
    }
    functions.sort_unstable_by_key(|function| function.addresses.start);
    Some(functions)
}

/// The calls inlined into the function at `entry`. Each comes before the calls within it.
pub(super) fn inlined_calls<'a>(
    dwarf: &Dwarf<'a>,
    unit: &Unit<'a>,
    entry: UnitOffset,
) -> Option<Vec<InlinedCall>> {
    let mut calls = Vec::new();
    let mut range_count = 0;
    let mut files = SourceFiles::default();
    let mut names = Names { dwarf, unit, other_units: FxHashMap::default() };
    // These are the depths in the tree of the inlined calls around the current entry.
    let mut enclosing: Vec<isize> = Vec::new();
    let mut entries = unit.entries_at_offset(entry).ok()?;
    entries.next_dfs().ok()?;
    while let Some(entry) = entries.next_dfs().ok()?
        && entry.depth() > 0
        && calls.len() < MAX_INLINED_CALLS
        && range_count < MAX_ENTRIES
    {
        enclosing.truncate(enclosing.partition_point(|&depth| depth < entry.depth()));
        if entry.tag() != gimli::DW_TAG_inlined_subroutine || enclosing.len() == MAX_INLINING_DEPTH
        {
            continue;
        }
        let Some(name) = names.of(entry) else { continue };
        let file = match entry.attr_value(gimli::DW_AT_call_file) {
            Some(AttributeValue::FileIndex(number)) => files.path(dwarf, unit, number).cloned(),
            _ => None,
        };
        let line = entry.attr_value(gimli::DW_AT_call_line).and_then(|line| line.udata_value());
        let line = line.and_then(|line| u32::try_from(line).ok()).filter(|&line| line > 0);
        let addresses: Vec<_> = kept_ranges(dwarf.die_ranges(unit, entry)).collect();
        range_count += addresses.len();
        let call_site = SourceLine { file, line };
        calls.push(InlinedCall { addresses, depth: enclosing.len(), name, call_site });
        enclosing.push(entry.depth());
    }
    Some(calls)
}

/// A unit's offset, and whether it is in the shared file.
type UnitKey = (DebugInfoOffset, bool);

/// Follows an inlined call's references to the entry that has the function's name.
struct Names<'a, 'b> {
    dwarf: &'b Dwarf<'a>,
    unit: &'b Unit<'a>,
    other_units: FxHashMap<UnitKey, Unit<'a>>,
}

impl<'a> Names<'a, '_> {
    fn of(&mut self, call: &DebuggingInformationEntry<Reader<'a>>) -> Option<Arc<str>> {
        let mut reference = call.attr_value(gimli::DW_AT_abstract_origin);
        let mut key = None;
        let mut best = None;
        for _ in 0..8 {
            let Some((dwarf, unit, offset)) = reference.and_then(|it| self.follow(it, &mut key))
            else {
                break;
            };
            let entry = unit.entry(offset).ok()?;
            let text = |name| dwarf.attr_string(unit, entry.attr_value(name)?).ok();
            let mangled =
                text(gimli::DW_AT_linkage_name).or_else(|| text(gimli::DW_AT_MIPS_linkage_name));
            best = mangled.or(best).or_else(|| text(gimli::DW_AT_name));
            if mangled.is_some() {
                break;
            }
            reference = entry
                .attr_value(gimli::DW_AT_abstract_origin)
                .or_else(|| entry.attr_value(gimli::DW_AT_specification));
        }
        let name = best?.slice();
        Some(String::from_utf8_lossy(&name[..name.len().min(MAX_MANGLED_BYTES as usize)]).into())
    }

    /// Follows a reference to another entry. On the way in, `key` names the unit that holds the
    /// reference, or is `None` for the function's own unit. On the way out, it names the unit of
    /// the entry that was found.
    fn follow(
        &mut self,
        reference: AttributeValue<Reader<'a>>,
        key: &mut Option<UnitKey>,
    ) -> Option<(&Dwarf<'a>, &Unit<'a>, UnitOffset)> {
        let file = |is_shared| if is_shared { self.dwarf.sup() } else { Some(self.dwarf) };
        let is_shared = key.is_some_and(|(_, is_shared)| is_shared);
        let (offset, is_shared) = match reference {
            AttributeValue::UnitRef(offset) => {
                let unit = key.map_or(Some(self.unit), |key| self.other_units.get(&key))?;
                return Some((file(is_shared)?, unit, offset));
            }
            AttributeValue::DebugInfoRef(offset) => (offset, is_shared),
            AttributeValue::DebugInfoRefSup(offset) => (offset, true),
            _ => return None,
        };
        let dwarf = file(is_shared)?;
        let mut open = self.other_units.iter().filter(|(key, _)| key.1 == is_shared);
        let found = match open.find(|(_, unit)| offset.to_unit_offset(&unit.header).is_some()) {
            Some((key, _)) => *key,
            None if self.other_units.len() < 256 => {
                let mut headers = dwarf.units();
                let header = std::iter::from_fn(|| headers.next().ok()?)
                    .take(MAX_ENTRIES)
                    .find(|header| offset.to_unit_offset(header).is_some())?;
                let found = (header.debug_info_offset()?, is_shared);
                self.other_units.insert(found, dwarf.unit(header).ok()?);
                found
            }
            None => return None,
        };
        *key = Some(found);
        let unit = self.other_units.get(&found)?;
        Some((dwarf, unit, offset.to_unit_offset(&unit.header)?))
    }
}
