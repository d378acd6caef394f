//! Names the stubs through which a module calls the functions of other modules.

use object::elf::Rela64;
use object::{LittleEndian as LE, pod};

use super::{SYMBOL_BYTES, read_name};
use crate::arch;
use crate::elf::Elf;
use crate::files::ReadAt;

const STUB_BYTES: u64 = 16;

/// The mangled name of the function that the PLT stub at `address` leads to.
pub(crate) fn stub_name(elf: &Elf, address: u64) -> Option<String> {
    let mut tables = [".plt", ".plt.sec"].into_iter().filter_map(|name| elf.section(name));
    let table = tables.find(|table| table.addresses().contains(&address))?;
    let stub = address - (address - table.address) % STUB_BYTES;
    let slot = arch::stub_slot(&elf.read_loaded(stub, STUB_BYTES), stub)?;
    let bytes = elf.read_section(elf.section(".rela.plt")?, 4 << 20)?;
    let relocations: &[Rela64<LE>] = pod::slice_from_all_bytes(&bytes).ok()?;
    let relocation = relocations.iter().find(|relocation| relocation.r_offset.get(LE) == slot)?;
    let exported = elf.exported.as_ref()?;
    let symbol = u64::from(relocation.r_sym(LE, false)) * SYMBOL_BYTES;
    read_name(elf, &exported.names, elf.read_u32(exported.symbols.start.checked_add(symbol)?)?)
}
