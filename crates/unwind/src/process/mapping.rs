//! One range of code in a process, and the checks that it still holds the same module.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::elf::Fingerprint;
use crate::location::ModuleId;
use crate::modules::{FileMapping, Modules, Process};

/// How often a library that is in use is checked to be still mapped. It may have been unloaded, and
/// another loaded at its addresses.
const CHECK_PERIOD: Duration = Duration::from_millis(20);
/// Prefixes of the names of libraries that stay loaded until the process ends.
const NEVER_UNLOADED: [&str; 3] = ["libc.so", "ld-linux", "[vdso]"];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Code {
    Module {
        id: ModuleId,
        bias: u64,
    },
    /// Code that was compiled at run time.
    Generated,
}

pub(super) struct Mapping {
    pub(super) addresses: Range<u64>,
    pub(super) file: Option<FileMapping>,
    /// What kind of code the mapping holds. `None` until a stack frame is found in the mapping.
    pub(super) code: Option<Code>,
    /// The fingerprint of the module's first bytes in the process's memory, from when `code` was
    /// decided.
    pub(super) fingerprint: Option<Fingerprint>,
    pub(super) checked_at: Instant,
    /// Whether the latest listing lacks this mapping. The mapping is kept until the next listing,
    /// for the samples that were taken before it was removed.
    pub(super) is_unmapped: bool,
    pub(super) is_permanent: bool,
}

impl Mapping {
    pub(super) fn new(addresses: Range<u64>, file: Option<FileMapping>, now: Instant) -> Self {
        let is_permanent = file.as_ref().is_some_and(|file| {
            file.path.is_executable || NEVER_UNLOADED.iter().any(|it| file.name.starts_with(it))
        });
        let code = file.is_none().then_some(Code::Generated);
        Self {
            addresses,
            file,
            code,
            fingerprint: None,
            checked_at: now,
            is_unmapped: false,
            is_permanent,
        }
    }

    pub(super) fn is_executable(&self) -> bool {
        self.file.as_ref().is_some_and(|file| file.path.is_executable)
    }

    pub(super) fn has_same_file(&self, other: &Self) -> bool {
        let key = |file: &FileMapping| (file.device, file.inode, file.header_address);
        self.file.as_ref().map(key) == other.file.as_ref().map(key)
    }

    /// The mapping's code, unless there is reason to think that the listing is out of date.
    pub(super) fn confirmed(
        &mut self,
        process: Process,
        modules: &mut Modules,
        now: Instant,
    ) -> Option<Code> {
        let Some(file) = &self.file else { return self.code };
        if self.code.is_some() && (self.is_permanent || now < self.checked_at + CHECK_PERIOD) {
            return self.code;
        }
        if self.is_permanent {
            return self.identify(process, modules, now);
        }
        let loaded = file.fingerprint(process);
        if self.code.is_none() {
            let (id, bias) = modules.identify_file(process, &self.addresses, file, loaded)?;
            self.code = Some(Code::Module { id, bias });
            self.fingerprint = loaded;
        }
        if loaded != self.fingerprint {
            return None;
        }
        self.checked_at = now;
        self.code
    }

    /// Decides what the mapping holds, trusting the listing.
    pub(super) fn identify(
        &mut self,
        process: Process,
        modules: &mut Modules,
        now: Instant,
    ) -> Option<Code> {
        let Some(file) = &self.file else { return self.code };
        let loaded = file.fingerprint(process);
        // Identify the code again only if it is unknown or its fingerprint has changed. If the
        // memory can no longer be read, keep what was known.
        if self.code.is_none() || (loaded.is_some() && loaded != self.fingerprint) {
            self.code = if loaded.is_some_and(|loaded| !loaded.is_elf) {
                Some(Code::Generated).filter(|_| !self.is_unmapped)
            } else {
                // Do not read the memory of an unmapped library, since something else may be at its
                // addresses now.
                let process =
                    Process { memory: process.memory.filter(|_| !self.is_unmapped), ..process };
                let module = modules.identify(process, &self.addresses, file, loaded);
                module.map(|(id, bias)| Code::Module { id, bias })
            };
        }
        self.fingerprint = loaded;
        self.checked_at = now;
        self.code
    }
}
