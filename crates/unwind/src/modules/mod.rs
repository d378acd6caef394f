//! The executables and libraries of a job's processes, with bounds on the descriptors and memory
//! that they take.

mod debug_file;
mod identify;
mod module;

use std::ops::Range;
use std::sync::Arc;

use identify::Identity;
pub(crate) use identify::{FileMapping, Process};
pub(crate) use module::Module;
use rustc_hash::FxHashMap;

use crate::arch::{self, CallBytes};
use crate::cfi::Rule;
use crate::elf::Elf;
use crate::files::ReadAt;
use crate::location::{ModuleId, Symbol};

/// The most modules that have open files and loaded tables. Beyond this, the module that was read
/// least recently has its files closed and its tables dropped.
pub(crate) const MAX_OPEN_MODULES: usize = 128;
const MAX_TABLE_BYTES: usize = 48 << 20;
const MAX_SITES: usize = 50_000;

/// All that unwinding needs to know about one address of a module.
pub(crate) struct Site {
    /// The function that holds the address, or else the gap between the functions around it.
    pub(crate) function: Range<u64>,
    pub(crate) rule: Option<Rule>,
    /// The code up to and including the byte at the address.
    pub(crate) code: CallBytes,
    /// The bytes of local variables, if the rule needs the frame pointer.
    pub(crate) reserved_bytes: u64,
}

#[derive(Default)]
pub(crate) struct Modules {
    list: Vec<Module>,
    by_identity: FxHashMap<Identity, ModuleId>,
    by_inode: FxHashMap<(u64, u64), ModuleId>,
    /// The modules that may have open files or tables. The last was read most recently.
    recent: Vec<ModuleId>,
    has_read: bool,
    copied_bytes: u64,
    sites: FxHashMap<(ModuleId, u64), Arc<Site>>,
}

impl Modules {
    pub(crate) fn get(&self, id: ModuleId) -> &Module {
        &self.list[id.0 as usize]
    }

    fn note_use(&mut self, id: ModuleId) -> &mut Module {
        self.has_read = true;
        self.recent.retain(|&other| other != id);
        self.recent.push(id);
        if self.recent.len() > MAX_OPEN_MODULES {
            let oldest = &mut self.list[self.recent.remove(0).0 as usize];
            oldest.files().for_each(Elf::close);
            oldest.drop_tables();
        }
        &mut self.list[id.0 as usize]
    }

    /// Returns the module, ready to be read, unless its file has gone.
    pub(crate) fn open(&mut self, id: ModuleId, pid: i32) -> Option<&mut Module> {
        let module = self.note_use(id);
        module.pid = pid;
        module.open().then_some(module)
    }

    /// Lets go of what should not be held between samples.
    pub(crate) fn release(&mut self) {
        if !std::mem::take(&mut self.has_read) {
            return;
        }
        let mut kept_bytes = 0;
        for (age, id) in self.recent.iter().rev().enumerate() {
            let module = &mut self.list[id.0 as usize];
            module.files().filter(|file| file.must_close_soon()).for_each(Elf::close);
            let bytes = module.memory_bytes();
            if age > 0 && kept_bytes + bytes > MAX_TABLE_BYTES {
                module.drop_tables();
            } else {
                kept_bytes += bytes;
            }
        }
    }

    /// Reads up to `limit` bytes of code at `address`, which the process has at `address + bias`.
    pub(crate) fn code(
        &mut self,
        id: ModuleId,
        process: Process,
        bias: u64,
        address: u64,
        limit: u64,
    ) -> Vec<u8> {
        let elf = self.open(id, process.pid).and_then(|module| module.elf.as_ref());
        read_code(elf, process, bias, address, limit)
    }

    /// Returns `None` if the module's file has gone.
    pub(crate) fn site(
        &mut self,
        id: ModuleId,
        process: Process,
        bias: u64,
        address: u64,
    ) -> Option<Arc<Site>> {
        if let Some(site) = self.sites.get(&(id, address)) {
            self.list[id.0 as usize].pid = process.pid;
            return Some(site.clone());
        }
        let module = self.open(id, process.pid)?;
        let coverage = module.coverage(address);
        let read = |from, limit| read_code(module.elf.as_ref(), process, bias, from, limit);
        let start = coverage.function.start;
        let reserved_bytes = match &coverage.rule {
            Some(rule) if rule.needs_frame_pointer() => {
                arch::reserved_bytes(&read(start, address.saturating_sub(start).min(64)))
            }
            _ => 0,
        };
        let code = read(address.wrapping_sub(7), 8).read_array(0).unwrap_or_default();
        let site = Site { function: coverage.function, rule: coverage.rule, code, reserved_bytes };
        if self.sites.len() >= MAX_SITES {
            self.sites.clear();
        }
        Some(self.sites.entry((id, address)).or_insert(Arc::new(site)).clone())
    }

    pub(crate) fn symbols(&mut self, id: ModuleId, address: u64) -> Vec<Symbol> {
        self.note_use(id).symbols(address)
    }
}

/// A module that was copied from memory has no code, so that is read from the process.
fn read_code(elf: Option<&Elf>, process: Process, bias: u64, address: u64, limit: u64) -> Vec<u8> {
    let from_file = elf.map(|elf| elf.read_loaded(address, limit)).filter(|code| !code.is_empty());
    let from_memory = || Some(process.memory?.read_up_to(address.wrapping_add(bias), limit));
    from_file.or_else(from_memory).unwrap_or_default()
}
