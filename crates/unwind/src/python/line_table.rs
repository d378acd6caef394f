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

/// Searches a table in 3.9's format. Each pair of bytes says how many bytes later the next line
/// starts, and how far the line number moves.
fn find_in_starts(table: &[u8], offset: u64) -> i64 {
    let mut start = 0;
    let started = table.as_chunks().0.iter().take_while(|[bytes, _]| {
        start += u64::from(*bytes);
        start <= offset
    });
    started.map(|[_, lines]| i64::from(*lines as i8)).sum()
}

/// Searches a table in 3.10's format. Each pair of bytes has the length of a range of instructions,
/// and how far the line number moves before that range.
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

/// Searches a table in the format of 3.11 and later. Only the first byte of an entry has its top
/// bit set. The next four bits give the entry's form. The last three give the number of two-byte
/// units that the entry covers, less one.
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

/// Decodes a signed number. Each byte holds six bits of it, least significant first, and a seventh
/// bit that is set if more bytes follow. The lowest bit of the result is the sign.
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
