//! Decides which module (an executable or a shared library) a process has mapped. The path alone
//! is not enough, because the file may have been replaced or deleted since it was mapped.

use std::fs::File;
use std::ops::Range;
use std::time::SystemTime;

use super::{Module, Modules};
use crate::elf::{Elf, FilePath, Fingerprint, Layout, MemoryAt};
use crate::files::{Stamp, open_regular};
use crate::location::ModuleId;

/// At most this many modules are recorded. Code in any further module is not identified.
pub(crate) const MAX_MODULES: usize = 8192;
/// A module whose file cannot be opened is copied out of the process's memory. All such copies
/// together may take this many bytes.
const MAX_COPIED_BYTES: u64 = 32 << 20;

#[derive(Clone, Copy)]
pub(crate) struct Process<'a> {
    pub(crate) pid: i32,
    pub(crate) memory: Option<&'a File>,
}

/// A file's code in a process, as `/proc/PID/maps` lists it.
pub(crate) struct FileMapping {
    pub(crate) path: FilePath,
    pub(crate) name: String,
    pub(crate) device: u64,
    pub(crate) inode: u64,
    pub(crate) offset: u64,
    /// The address at which the start of the file is mapped.
    pub(crate) header_address: u64,
    pub(crate) listed_at: SystemTime,
}

impl FileMapping {
    pub(crate) fn fingerprint(&self, process: Process) -> Option<Fingerprint> {
        Fingerprint::read(process.memory?, self.header_address)
    }

    fn loaded_layout(&self, process: Process) -> Option<Layout> {
        Layout::parse(&MemoryAt(process.memory?, self.header_address))
    }

    fn open(&self, process: Process, loaded: Option<Fingerprint>) -> Option<Elf> {
        if !self.path.path.is_absolute() {
            return None;
        }
        self.path.candidates(process.pid).find_map(|candidate| {
            let (file, metadata) = open_regular(&candidate)?;
            let elf = Elf::parse(file, &metadata, self.path.clone())?;
            let has_same_inode = metadata.ino() == self.inode;
            // Overlayfs and btrfs list other device numbers than they give to `stat`, and sometimes
            // other inodes. So the file's contents are compared whenever the memory can be read.
            let is_same = match loaded {
                Some(loaded) if loaded != elf.layout.fingerprint => false,
                Some(_) if has_same_inode => true,
                Some(_) => {
                    let build_id = self.loaded_layout(process).and_then(|it| it.build_id);
                    build_id.is_some() && build_id == elf.layout.build_id
                }
                None if candidate != self.path.path => has_same_inode,
                // The process may have exited, and a new file may have reused the inode. So also
                // require that the file has not been modified since the mappings were listed.
                None => {
                    let is_older = metadata.modified().is_some_and(|time| time <= self.listed_at);
                    has_same_inode && is_older
                }
            };
            is_same.then_some(elf)
        })
    }
}

#[derive(PartialEq, Eq, Hash)]
enum Contents {
    /// Contents that are identified by build id, which is the same in every container that mounts
    /// an image. The size is needed to tell a stripped file from the original.
    Build {
        id: Box<[u8]>,
        size: u64,
    },
    File(Stamp),
    Loaded {
        inode: u64,
        fingerprint: Fingerprint,
    },
    Unreadable,
}

/// Mappings with the same identity share a module.
#[derive(PartialEq, Eq, Hash)]
pub(super) struct Identity {
    name: String,
    is_executable: bool,
    contents: Contents,
}

impl Modules {
    /// Returns the module and its load bias, if its file can be found. `loaded` is the mapping's
    /// fingerprint.
    pub(crate) fn identify_file(
        &mut self,
        process: Process,
        addresses: &Range<u64>,
        mapping: &FileMapping,
        loaded: Option<Fingerprint>,
    ) -> Option<(ModuleId, u64)> {
        let id =
            self.still_open(mapping, loaded).or_else(|| self.add_file(process, mapping, loaded));
        self.with_bias(id?, addresses, mapping)
    }

    /// Like [`Self::identify_file`], but copies the module from the process's memory if its file
    /// cannot be found. If that fails too, the module is recorded with only its name.
    pub(crate) fn identify(
        &mut self,
        process: Process,
        addresses: &Range<u64>,
        mapping: &FileMapping,
        loaded: Option<Fingerprint>,
    ) -> Option<(ModuleId, u64)> {
        self.identify_file(process, addresses, mapping, loaded).or_else(|| {
            let id = self
                .add_copy(process, addresses, mapping)
                .or_else(|| self.add(process, mapping, Contents::Unreadable, || None));
            self.with_bias(id?, addresses, mapping)
        })
    }

    fn with_bias(
        &self,
        id: ModuleId,
        addresses: &Range<u64>,
        mapping: &FileMapping,
    ) -> Option<(ModuleId, u64)> {
        let bias = match &self.get(id).elf {
            Some(elf) => elf.layout.load_bias(addresses, mapping.offset)?,
            None => addresses.start.wrapping_sub(mapping.offset),
        };
        Some((id, bias))
    }

    /// Finds a known module by the mapping's inode, if the module's file is still open. The match
    /// can be trusted because the kernel does not reuse the inode of an open file.
    fn still_open(&self, mapping: &FileMapping, loaded: Option<Fingerprint>) -> Option<ModuleId> {
        let id = *self.by_inode.get(&(mapping.device, mapping.inode))?;
        let module = self.get(id);
        let elf = module.elf.as_ref()?;
        let is_same = module.name == mapping.name
            && module.is_executable == mapping.path.is_executable
            && elf.stamp().is_some_and(|stamp| stamp.inode == mapping.inode)
            && loaded.is_none_or(|loaded| loaded == elf.layout.fingerprint);
        (is_same && elf.is_open()).then_some(id)
    }

    fn add_file(
        &mut self,
        process: Process,
        mapping: &FileMapping,
        loaded: Option<Fingerprint>,
    ) -> Option<ModuleId> {
        let elf = mapping.open(process, loaded)?;
        let stamp = elf.stamp()?;
        let contents = match elf.layout.build_id.clone() {
            Some(id) => Contents::Build { id, size: stamp.size },
            None => Contents::File(stamp),
        };
        let id = self.add(process, mapping, contents, || None)?;
        self.list[id.0 as usize].elf = Some(elf);
        self.note_use(id);
        if self.by_inode.len() >= MAX_MODULES {
            self.by_inode.clear();
        }
        self.by_inode.insert((mapping.device, mapping.inode), id);
        Some(id)
    }

    fn add_copy(
        &mut self,
        process: Process,
        addresses: &Range<u64>,
        mapping: &FileMapping,
    ) -> Option<ModuleId> {
        let memory = process.memory?;
        let layout = mapping.loaded_layout(process)?;
        let bias = layout.load_bias(addresses, mapping.offset)?;
        let contents = Contents::Loaded { inode: mapping.inode, fingerprint: layout.fingerprint };
        let room = MAX_COPIED_BYTES - self.copied_bytes;
        self.add(process, mapping, contents, || Some(Elf::copy_from(memory, layout, bias, room)))
    }

    fn add(
        &mut self,
        process: Process,
        mapping: &FileMapping,
        contents: Contents,
        read: impl FnOnce() -> Option<Elf>,
    ) -> Option<ModuleId> {
        let is_executable = mapping.path.is_executable;
        let identity = Identity { name: mapping.name.clone(), is_executable, contents };
        if let Some(&id) = self.by_identity.get(&identity) {
            return Some(id);
        }
        if self.list.len() >= MAX_MODULES {
            return None;
        }
        let id = ModuleId(self.list.len() as u32);
        let elf = read();
        self.copied_bytes += elf.as_ref().map_or(0, Elf::copied_bytes);
        self.list.push(Module::new(mapping.name.clone(), is_executable, elf, process.pid));
        self.by_identity.insert(identity, id);
        Some(id)
    }
}
