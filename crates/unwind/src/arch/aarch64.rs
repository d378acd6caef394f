//! The registers and instructions of aarch64.

use std::ops::Range;

use gimli::{AArch64, Register, Vendor};

use super::{CallBytes, Reach, reach_of_jump};

pub(crate) const SP: Register = AArch64::SP;
pub(crate) const FP: Register = AArch64::X29;
pub(crate) const RETURN_ADDRESS: Register = AArch64::X30;
pub(crate) const VENDOR: Vendor = Vendor::AArch64;
pub(crate) const HAS_LINK_REGISTER: bool = true;

/// Pointer authentication keeps a signature above the 48 bits of an address.
pub(crate) fn without_signature(return_address: u64) -> u64 {
    return_address & ((1 << 48) - 1)
}

fn instructions(code: &[u8]) -> impl Iterator<Item = u32> {
    code.as_chunks().0.iter().copied().map(u32::from_le_bytes)
}

fn last_instruction(code: &[u8]) -> u32 {
    code.last_chunk().copied().map_or(0, u32::from_le_bytes)
}

/// The destination of the `b` or `bl` at `address`.
fn branch_target(instruction: u32, address: u64) -> u64 {
    address.wrapping_add_signed((((instruction << 6) as i32) >> 4).into())
}

pub(crate) fn ends_with_syscall(code: &[u8]) -> bool {
    last_instruction(code) == 0xd400_0001
}

pub(crate) fn direct_call_target(code: &CallBytes, return_address: u64) -> Option<u64> {
    let instruction = last_instruction(code);
    (instruction >> 26 == 0b10_0101)
        .then(|| branch_target(instruction, return_address.wrapping_sub(4)))
}

pub(crate) fn is_indirect_call(code: &CallBytes) -> bool {
    last_instruction(code) & 0xffff_fc1f == 0xd63f_0000
}

/// If `code` at `address` is a PLT stub, returns the address of the pointer through which it jumps.
pub(crate) fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    const BTI_C: u32 = 0xd503_245f;
    let mut stub = instructions(code).skip_while(|&instruction| instruction == BTI_C);
    let adrp_x16 = stub.next().filter(|adrp| adrp & 0x9f00_001f == 0x9000_0010)?;
    let ldr_x17 = stub.next().filter(|ldr| ldr & 0xffc0_03ff == 0xf940_0211)?;
    let pages = ((((adrp_x16 << 8) as i32) >> 13) << 2) | ((adrp_x16 >> 29) & 3) as i32;
    let page = (address & !0xfff).wrapping_add_signed(i64::from(pages) << 12);
    Some(page.wrapping_add(u64::from((ldr_x17 >> 10) & 0xfff) * 8))
}

/// Whether the function with `code` at `own` jumps to `target`.
pub(crate) fn reach_by_jumps(code: &[u8], own: &Range<u64>, target: &Range<u64>) -> Reach {
    let reaches = instructions(code).enumerate().filter_map(|(index, instruction)| {
        if instruction & 0xffff_fc1f == 0xd61f_0000 {
            return Some(Reach::Possible);
        }
        let destination = branch_target(instruction, own.start.wrapping_add(4 * index as u64));
        (instruction >> 26 == 0b00_0101).then(|| reach_of_jump(destination, own, target))
    });
    reaches.max().unwrap_or(Reach::Impossible)
}

/// The bytes of local variables that lie below a function's frame record. This is taken to be zero,
/// since compilers for aarch64 usually put the record below the variables.
pub(crate) fn reserved_bytes(_prologue: &[u8]) -> u64 {
    0
}
