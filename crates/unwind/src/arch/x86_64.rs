//! The registers and instructions of x86-64.

use std::ops::Range;

use gimli::{Register, Vendor, X86_64};

use super::{CallBytes, Reach, reach_of_jump};

pub(crate) const SP: Register = X86_64::RSP;
pub(crate) const FP: Register = X86_64::RBP;
pub(crate) const RETURN_ADDRESS: Register = X86_64::RA;
pub(crate) const VENDOR: Vendor = Vendor::Default;
pub(crate) const HAS_LINK_REGISTER: bool = false;

/// The operations that opcode 0xff selects through its second byte.
const INDIRECT_CALL: u8 = 2;
const INDIRECT_JUMP: u8 = 4;

pub(crate) fn without_signature(return_address: u64) -> u64 {
    return_address
}

/// The address that the 32-bit displacement at the start of `code` gives, counted from `from`.
fn displaced(from: u64, code: &[u8]) -> Option<u64> {
    Some(from.wrapping_add_signed(i32::from_le_bytes(*code.first_chunk()?).into()))
}

pub(crate) fn ends_with_syscall(code: &[u8]) -> bool {
    code.ends_with(&[0x0f, 0x05])
}

pub(crate) fn direct_call_target(code: &CallBytes, return_address: u64) -> Option<u64> {
    displaced(return_address, code[3..].strip_prefix(&[0xe8])?)
}

pub(crate) fn is_indirect_call(code: &CallBytes) -> bool {
    (1..7).any(|start| indirect_length(&code[start..], INDIRECT_CALL) == Some(code.len() - start))
}

/// The length of the call or jump through a pointer with which `code` starts, if it does.
fn indirect_length(code: &[u8], operation: u8) -> Option<usize> {
    let [0xff, mod_rm, ..] = *code else { return None };
    let has_sib = mod_rm >> 6 != 3 && mod_rm & 7 == 4;
    let base = if has_sib { code.get(2)? & 7 } else { mod_rm & 7 };
    let displacement = match (mod_rm >> 6, base) {
        (0, 5) | (2, _) => 4,
        (1, _) => 1,
        _ => 0,
    };
    ((mod_rm >> 3) & 7 == operation).then_some(2 + usize::from(has_sib) + displacement)
}

/// If `code` at `address` is a PLT stub, returns the address of the pointer through which it jumps.
pub(crate) fn stub_slot(code: &[u8], address: u64) -> Option<u64> {
    const ENDBR64: &[u8] = &[0xf3, 0x0f, 0x1e, 0xfa];
    const BND: &[u8] = &[0xf2];
    let rest = code.strip_prefix(ENDBR64).unwrap_or(code);
    let rest = rest.strip_prefix(BND).unwrap_or(rest).strip_prefix(&[0xff, 0x25])?;
    displaced(address.wrapping_add((code.len() - rest.len() + 4) as u64), rest)
}

/// Whether the function with `code` at `own` jumps to `target`. Instructions vary in length, so
/// every byte is tried as the start of one.
pub(crate) fn reach_by_jumps(code: &[u8], own: &Range<u64>, target: &Range<u64>) -> Reach {
    let reaches = (0..code.len()).filter_map(|start| {
        let rest = &code[start..];
        let after = |length: usize| own.start.wrapping_add((start + length) as u64);
        let destination = match *rest {
            [0xe9, ..] => displaced(after(5), &rest[1..])?,
            [0x0f, 0x80..=0x8f, ..] => displaced(after(6), &rest[2..])?,
            [0xeb, distance, ..] => after(2).wrapping_add_signed((distance as i8).into()),
            _ if indirect_length(rest, INDIRECT_JUMP)? == rest.len() => {
                return Some(Reach::Possible);
            }
            // An indirect jump that does not end the function may be a tail call, but is as likely
            // to be a `switch` or part of an operand.
            _ => return Some(Reach::Unlikely),
        };
        Some(reach_of_jump(destination, own, target))
    });
    reaches.max().unwrap_or(Reach::Impossible)
}

/// The bytes that the first `sub rsp` of a function reserves for its local variables.
pub(crate) fn reserved_bytes(prologue: &[u8]) -> u64 {
    let reserved = (0..prologue.len()).find_map(|start| match prologue[start..] {
        [0x48, 0x83, 0xec, bytes @ 0..0x80, ..] => Some(bytes.into()),
        [0x48, 0x83, 0xc4, 0x80, ..] => Some(0x80),
        [0x48, 0x81, 0xec, ref bytes @ ..] => displaced(0, bytes),
        _ => None,
    });
    reserved.unwrap_or(0)
}
