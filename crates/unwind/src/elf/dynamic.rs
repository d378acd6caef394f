//! Finds the exported symbols of a module that has no section headers.

use std::ops::Range;

use object::elf::{self, Dyn64, Sym64};
use object::{LittleEndian as LE, pod};

use super::layout::Layout;
use crate::files::{ReadAt, span};

/// The offsets of a table of symbols, and of their names.
#[derive(Clone)]
pub(crate) struct SymbolSections {
    pub(crate) symbols: Range<u64>,
    pub(crate) names: Range<u64>,
}

/// Finds the table of exported symbols through the dynamic section. If `source` is a process's
/// memory, pass the load bias as `bias`, since the loader may have added it to that section's
/// addresses. For a file, pass zero.
pub(super) fn exported_symbols(
    source: &impl ReadAt,
    layout: &Layout,
    bias: u64,
) -> Option<SymbolSections> {
    let bytes = source.read_range(&layout.dynamic.as_ref()?.offsets, 64 << 10)?;
    let entries: &[Dyn64<LE>] = pod::slice_from_all_bytes(&bytes).ok()?;
    let value = |tag| Some(entries.iter().find(|it| it.d_tag.get(LE) == tag)?.d_val.get(LE));
    let offset = |tag| {
        let address = value(tag)?;
        Some(layout.offsets_from(address.checked_sub(bias).unwrap_or(address))?.start)
    };
    let count = match offset(elf::DT_HASH) {
        Some(table) => source.read_u32(table.checked_add(4)?)?.into(),
        None => count_in_gnu_hash(source, offset(elf::DT_GNU_HASH)?)?,
    };
    Some(SymbolSections {
        symbols: span(offset(elf::DT_SYMTAB)?, count * size_of::<Sym64<LE>>() as u64),
        names: span(offset(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?),
    })
}

/// A GNU hash table does not state the number of symbols. The last symbol ends the last chain.
fn count_in_gnu_hash(source: &impl ReadAt, table: u64) -> Option<u64> {
    let words = |bytes: Vec<u8>| -> Vec<u64> {
        bytes.as_chunks().0.iter().map(|word| u32::from_le_bytes(*word).into()).collect()
    };
    let [buckets, first_hashed, filter_words, _] = words(source.read_up_to(table, 16))[..] else {
        return None;
    };
    let buckets = span(table.checked_add(16 + 8 * filter_words)?, 4 * buckets);
    let last_chain = words(source.read_range(&buckets, 4 << 20)?).into_iter().max()?;
    let chain = buckets.end.checked_add(4 * last_chain.checked_sub(first_hashed)?)?;
    let last = words(source.read_up_to(chain, 1024)).iter().position(|hash| hash & 1 == 1)?;
    Some(last_chain + last as u64 + 1)
}
