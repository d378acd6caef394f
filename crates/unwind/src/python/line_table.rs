//! Finds the source line of an instruction in a code object's line table.
//!
//! Each format is a list of entries that advance through the instructions and the lines together.
//! CPython describes them in `Objects/lnotab_notes.txt` and `InternalDocs/code_objects.md`.

/// Returns the line of the instruction at this offset in bytes, relative to the function's first
/// line. An instruction that has no line gets that of the one before it. Returns nothing if the
/// table shows that the function has no such instruction.
pub(super) fn find_line(version: u8, table: &[u8], offset: u64) -> Option<i64> {
    match version {
        ..=9 => Some(find_in_starts(table, offset)),
        10 => find_in_ranges(table, offset),
        _ => find_in_locations(table, offset),
    }
}

/// Each pair says how many bytes later the next line starts, and how far the line moves.
fn find_in_starts(table: &[u8], offset: u64) -> i64 {
    let mut start = 0;
    let started = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u64::from(*bytes);
        start <= offset
    });
    started.map(|[_, lines]| i64::from(*lines as i8)).sum()
}

/// Each pair has the length of a range of bytes, and how far the line moves before that range.
fn find_in_ranges(table: &[u8], offset: u64) -> Option<i64> {
    const NO_LINE: i8 = -128;
    let mut end = 0;
    let mut line = 0;
    for &[bytes, lines] in table.as_chunks().0 {
        end += u64::from(bytes);
        if lines as i8 != NO_LINE {
            line += i64::from(lines as i8);
        }
        if offset < end {
            return Some(line);
        }
    }
    None
}

/// Only the first byte of an entry has its top bit set. That byte has the entry's form in four bits,
/// and the number of two-byte units that it covers, less one, in three.
fn find_in_locations(table: &[u8], offset: u64) -> Option<i64> {
    let mut end = 0;
    let mut line = 0;
    for entry in table.chunk_by(|_, next| next & 0x80 == 0) {
        end += 2 * (u64::from(entry[0] & 7) + 1);
        line += match entry[0] >> 3 & 15 {
            form @ 10..=12 => i64::from(form - 10),
            13 | 14 => signed_varint(&entry[1..]),
            _ => 0,
        };
        if offset < end {
            return Some(line);
        }
    }
    None
}

/// Each byte has six bits, the lowest first, and a seventh if more follow. The lowest is the sign.
fn signed_varint(bytes: &[u8]) -> i64 {
    let mut value = 0;
    for (index, byte) in bytes.iter().take(6).enumerate() {
        value |= i64::from(byte & 63) << (6 * index);
        if byte & 64 == 0 {
            break;
        }
    }
    if value & 1 == 0 { value >> 1 } else { -(value >> 1) }
}
