//! One executable or library. Each of its tables is read when it is first needed.

use super::debug_file::{find_debug_file, find_shared_file};
use crate::cfi::{Coverage, FrameTable};
use crate::dwarf::{DebugFiles, DebugInfo, SourceFrame, SourceLine};
use crate::elf::Elf;
use crate::location::{Symbol, SymbolKind};
use crate::symbols::{SymbolTable, readable_name, stub_name};

/// Prefixes of the names of modules whose source lines are not read. Those lines would not help a
/// job's author. Their debug information is often installed, and would take longer to read than the
/// job's own.
const RUNTIMES: &str = "libc.so libc-2 ld-linux ld-2 libm.so libm-2 libmvec libpthread libdl.so \
    libdl-2 librt.so librt-2 libgcc_s libstdc++ libgfortran libgomp libpython python2 python3 libjvm";
/// An address with no symbol is named after the start of its function or, if it has no unwinding
/// rules, of the gap between functions. An address that is at least this far from that start is
/// named after itself.
const MAX_GAP_BYTES: u64 = 1 << 20;

/// A module's lazily read tables. Each field is `None` until it is first needed, and then holds
/// `Some(None)` if the module lacks that table.
#[derive(Default)]
struct Tables {
    eh_frame: Option<Option<FrameTable>>,
    debug_frame: Option<Option<FrameTable>>,
    symbols: Option<SymbolTable>,
    debug_info: Option<Option<DebugInfo>>,
}

pub(crate) struct Module {
    pub(crate) name: String,
    pub(crate) is_executable: bool,
    /// The parsed ELF file, or `None` if it could not be read. The module's addresses are then
    /// offsets in its file.
    pub(crate) elf: Option<Elf>,
    /// The last process to run the module's code, through which closed files are opened again.
    pub(super) pid: i32,
    debug_file: Option<Option<Elf>>,
    shared_file: Option<Option<Elf>>,
    tables: Box<Tables>,
}

impl Module {
    pub(super) fn new(name: String, is_executable: bool, elf: Option<Elf>, pid: i32) -> Self {
        let tables = Box::default();
        Self { name, is_executable, elf, pid, debug_file: None, shared_file: None, tables }
    }

    pub(crate) fn is_loader(&self) -> bool {
        self.name.starts_with("ld-")
    }

    pub(super) fn files(&mut self) -> impl Iterator<Item = &mut Elf> {
        let separate = [&mut self.debug_file, &mut self.shared_file];
        self.elf.iter_mut().chain(separate.into_iter().flatten().flatten())
    }

    pub(super) fn open(&mut self) -> bool {
        self.elf.as_mut().is_some_and(|elf| elf.open(self.pid))
    }

    pub(super) fn memory_bytes(&self) -> usize {
        let Tables { eh_frame, debug_frame, symbols, debug_info } = &*self.tables;
        let frames = [eh_frame, debug_frame].into_iter().flatten().flatten();
        let sizes = frames
            .map(FrameTable::memory_bytes)
            .chain(symbols.iter().map(SymbolTable::memory_bytes))
            .chain(debug_info.iter().flatten().map(DebugInfo::memory_bytes));
        sizes.sum()
    }

    pub(super) fn drop_tables(&mut self) {
        *self.tables = Tables::default();
    }

    /// Looks up the unwinding rule and the function for `address`. The module must be open.
    pub(super) fn coverage(&mut self, address: u64) -> Coverage {
        let Some(elf) = &self.elf else { return Coverage::NONE };
        let table = self.tables.eh_frame.get_or_insert_with(|| FrameTable::from_eh_frame(elf));
        let first = table.as_ref().map_or(Coverage::NONE, |table| table.coverage(elf, address));
        if first.rule.is_some() {
            return first;
        }
        let table = self.tables.debug_frame.get_or_insert_with(|| {
            FrameTable::from_debug_frame(elf).or_else(|| {
                FrameTable::from_debug_frame(debug_file(&mut self.debug_file, elf, self.pid)?)
            })
        });
        let Some(second) = table.as_ref().map(|table| table.coverage(elf, address)) else {
            return first;
        };
        let start = first.function.start.max(second.function.start);
        let end = first.function.end.min(second.function.end);
        Coverage { function: start..end, rule: second.rule }
    }

    /// The functions at `address`, from the outermost in.
    pub(super) fn symbols(&mut self, address: u64) -> Vec<Symbol> {
        let is_open = self.open();
        let function = if is_open { self.coverage(address) } else { Coverage::NONE }.function;
        let is_bounded = function.start > 0 && address.wrapping_sub(function.start) < MAX_GAP_BYTES;
        let start = if is_bounded { function.start } else { address };
        let name = is_open.then(|| self.function_name(address, start)).flatten();
        let name = name.unwrap_or_else(|| format!("{}+{start:#x}", self.name));
        let frames = is_open.then(|| self.source_frames(address)).flatten();
        let frames = frames.unwrap_or_else(|| {
            vec![SourceFrame { inlined_name: None, line: SourceLine::default() }]
        });
        let is_executable = self.is_executable;
        let symbols = frames.into_iter().map(|frame| {
            let (name, kind) = match frame.inlined_name {
                Some(name) => (readable_name(&name), SymbolKind::Inlined { is_executable }),
                None => (name.clone(), SymbolKind::Native { is_executable }),
            };
            let file = frame.line.file.as_deref().map(str::to_owned);
            Symbol { name, module: Some(self.name.clone()), file, line: frame.line.line, kind }
        });
        symbols.collect()
    }

    fn function_name(&mut self, address: u64, function_start: u64) -> Option<String> {
        let elf = self.elf.as_ref()?;
        let own = elf.all_symbols().map(|sections| (elf, sections));
        let all = own.or_else(|| {
            let file = debug_file(&mut self.debug_file, elf, self.pid)?;
            Some((file, file.all_symbols()?))
        });
        // A symbol with no size can be trusted to cover its function only if the full table is
        // available. In a stripped module, private functions may lie between that symbol and the
        // address.
        let unsized_from = if all.is_some() { function_start } else { address };
        let (file, sections) = all.or_else(|| Some((elf, elf.exported.clone()?)))?;
        let base = elf.layout.address_of(0).unwrap_or(0);
        let slot = &mut self.tables.symbols;
        // The debug file may have gone since the table was read from it.
        slot.take_if(|table| !table.is_from(&sections));
        let table = slot.get_or_insert_with(|| SymbolTable::read(file, &sections, base));
        let stub = || Some(format!("{}@plt", readable_name(&stub_name(elf, address)?)));
        stub().or_else(|| Some(readable_name(&table.name_at(file, address, unsized_from)?)))
    }

    fn source_frames(&mut self, address: u64) -> Option<Vec<SourceFrame>> {
        if RUNTIMES.split(' ').any(|prefix| self.name.starts_with(prefix)) {
            return None;
        }
        let elf = self.elf.as_ref()?;
        let has_dwarf = |elf: &&Elf| elf.section(".debug_info").is_some();
        let main = Some(elf)
            .filter(has_dwarf)
            .or_else(|| debug_file(&mut self.debug_file, elf, self.pid).filter(has_dwarf))?;
        let shared = self.shared_file.get_or_insert_with(|| find_shared_file(main, self.pid));
        let files = DebugFiles { main, shared: opened(shared, self.pid) };
        let info = self.tables.debug_info.get_or_insert_with(|| DebugInfo::read(files));
        info.as_mut()?.frames(files, address)
    }
}

fn opened(file: &mut Option<Elf>, pid: i32) -> Option<&Elf> {
    let file = file.as_mut()?;
    file.open(pid).then_some(file)
}

fn debug_file<'a>(slot: &'a mut Option<Option<Elf>>, module: &Elf, pid: i32) -> Option<&'a Elf> {
    opened(slot.get_or_insert_with(|| find_debug_file(module, pid)), pid)
}
