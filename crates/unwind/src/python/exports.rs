//! Recognises a CPython interpreter by the symbols that it exports, which even a stripped one has.

use std::fs::File;
use std::ops::Range;

use super::layout::{DEBUG_OFFSETS_BYTES, Layout};
use super::memory::{read, read_word};
use super::threads::Runtime;
use crate::elf::Elf;
use crate::symbols::find_exported;

/// Addresses in an interpreter's file.
#[derive(Clone)]
pub(super) struct Exports {
    runtime: u64,
    version: Version,
    pub(super) evaluation_function: Range<u64>,
}

#[derive(Clone, Copy)]
enum Version {
    Known(u8),
    /// From 3.11 on, the variable at this address has the version.
    At(u64),
}

impl Exports {
    /// Returns nothing unless the file holds CPython 3.9 or later.
    pub(super) fn find(elf: &Elf) -> Option<Self> {
        let find = |name| find_exported(elf, name);
        let runtime = find("_PyRuntime")?.start;
        // Python 3.9 and 3.10 do not export `Py_Version`, so each is recognised by a function that
        // it introduced.
        let version = find("Py_Version")
            .map(|addresses| Version::At(addresses.start))
            .or_else(|| find("Py_NewRef").map(|_| Version::Known(10)))
            .or_else(|| find("PyFrame_GetBack").map(|_| Version::Known(9)))?;
        Some(Self { runtime, version, evaluation_function: find("_PyEval_EvalFrameDefault")? })
    }

    /// `bias` is what was added to the file's addresses when it was loaded.
    pub(super) fn locate(&self, memory: &File, bias: u64) -> Option<Runtime> {
        let version = match self.version {
            Version::Known(minor) => minor,
            Version::At(address) => {
                match (read_word(memory, address.wrapping_add(bias), 0)? as u32).to_be_bytes() {
                    [3, minor, ..] => minor,
                    _ => return None,
                }
            }
        };
        let address = self.runtime.wrapping_add(bias);
        let layout = Layout::of(version, read(memory, address, &mut [0; DEBUG_OFFSETS_BYTES]))?;
        Some(Runtime { address, layout })
    }
}
