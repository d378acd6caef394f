//! Finds functions in a module's symbol table.

mod names;
mod outline;
mod plt;

use std::ops::Range;

pub(crate) use names::{readable_name, shortened};
use object::elf::{self, Sym64};
use object::{LittleEndian as LE, pod};
pub(crate) use plt::stub_name;

use crate::elf::{Elf, SymbolSections};
use crate::files::{ReadAt, c_string, length, span};

/// The most symbols that are read from one table. The rest are ignored.
pub(crate) const MAX_SYMBOLS: u64 = 2_000_000;
/// The most bytes that are read of a mangled name. A longer name is cut short, so it cannot be
/// demangled, and gets only an outline (see `outline`).
pub(crate) const MAX_MANGLED_BYTES: u64 = 8 << 10;
const MAX_ALIASES: usize = 16;
const SYMBOL_BYTES: u64 = size_of::<Sym64<LE>>() as u64;

/// One function of a symbol table. The entry is only 16 bytes, and the name stays in the file,
/// because a large library has nearly a million functions.
struct Function {
    /// The distance from the module's lowest address.
    start: u32,
    size: u32,
    name: u32,
    is_local: bool,
}

pub(crate) struct SymbolTable {
    base: u64,
    /// Sorted by their starts.
    functions: Vec<Function>,
    names: Range<u64>,
}

/// Calls `visit` with each defined symbol of a table.
fn for_each_symbol(elf: &Elf, table: &Range<u64>, mut visit: impl FnMut(&Sym64<LE>)) {
    const BATCH: u64 = 4096;
    let count = (length(table) / SYMBOL_BYTES).min(MAX_SYMBOLS);
    for first in (0..count).step_by(BATCH as usize) {
        let offset = table.start + first * SYMBOL_BYTES;
        let bytes = elf.read_up_to(offset, BATCH.min(count - first) * SYMBOL_BYTES);
        let symbols: &[Sym64<LE>] = pod::slice_from_all_bytes(&bytes).unwrap_or_default();
        symbols.iter().filter(|it| it.st_shndx.get(LE) != elf::SHN_UNDEF).for_each(&mut visit);
    }
}

fn read_name(elf: &Elf, names: &Range<u64>, name: u32) -> Option<String> {
    let offset = names.start.checked_add(name.into()).filter(|offset| names.contains(offset))?;
    let mut bytes = elf.read_up_to(offset, 256);
    if !bytes.contains(&0) {
        bytes = elf.read_up_to(offset, MAX_MANGLED_BYTES);
    }
    Some(String::from_utf8_lossy(c_string(&bytes)).into_owned()).filter(|name| !name.is_empty())
}

impl SymbolTable {
    pub(crate) fn read(elf: &Elf, sections: &SymbolSections, base: u64) -> Self {
        let mut functions = Vec::new();
        for_each_symbol(elf, &sections.symbols, |symbol| {
            let size = u32::try_from(symbol.st_size.get(LE)).unwrap_or(u32::MAX);
            let is_local = symbol.st_bind() == elf::STB_LOCAL;
            // Assembly often gives its functions no type.
            let is_function = symbol.st_type() == elf::STT_FUNC
                || (symbol.st_type() == elf::STT_NOTYPE && size > 0);
            let start = u32::try_from(symbol.st_value.get(LE).wrapping_sub(base));
            if is_function && let Ok(start) = start {
                functions.push(Function { start, size, name: symbol.st_name.get(LE), is_local });
            }
        });
        functions.sort_unstable_by_key(|function| function.start);
        functions.shrink_to_fit();
        Self { base, functions, names: sections.names.clone() }
    }

    pub(crate) fn is_from(&self, sections: &SymbolSections) -> bool {
        self.names == sections.names
    }

    pub(crate) fn memory_bytes(&self) -> usize {
        size_of_val(&self.functions[..])
    }

    /// The mangled name of the function at `address`. A symbol that has no size counts only if it
    /// is at or after `unsized_from`.
    pub(crate) fn name_at(&self, elf: &Elf, address: u64, unsized_from: u64) -> Option<String> {
        let distance = u32::try_from(address.checked_sub(self.base)?).ok()?;
        let before = &self.functions[..self.functions.partition_point(|it| it.start <= distance)];
        let start = before.last()?.start;
        let aliases = before.iter().rev().take(MAX_ALIASES).take_while(|it| it.start == start);
        let names = aliases
            .filter(|function| match function.size {
                0 => self.base + u64::from(start) >= unsized_from,
                size => distance - start < size,
            })
            .filter_map(|it| Some((it.is_local, read_name(elf, &self.names, it.name)?)));
        // Of a function's aliases, programs call the public one with the plainest name.
        let best = names.min_by_key(|(is_local, name)| {
            let plain = name.split('@').next().unwrap_or(name);
            let underscores = plain.len() - plain.trim_start_matches('_').len();
            (underscores, *is_local, plain.len(), name.clone())
        });
        best.map(|(_, name)| name)
    }
}

/// The addresses of the function or variable that the module exports as `name`.
pub(crate) fn find_exported(elf: &Elf, name: &str) -> Option<Range<u64>> {
    let sections = elf.exported.as_ref()?;
    let names = elf.read_range(&sections.names, 16 << 20)?;
    let mut found = None;
    for_each_symbol(elf, &sections.symbols, |symbol| {
        let rest = names.get(symbol.st_name.get(LE) as usize..).unwrap_or_default();
        if rest.strip_prefix(name.as_bytes()).is_some_and(|rest| rest.first() == Some(&0)) {
            found = Some(span(symbol.st_value.get(LE), symbol.st_size.get(LE)));
        }
    });
    found
}
