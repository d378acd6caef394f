//! Integer helpers shared by the frame and block encodings.

/// Maps a signed number to an unsigned one, so that values near zero stay small.
#[inline]
pub fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

#[inline]
pub fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// Reads the first eight bytes as a little-endian integer, padding a shorter slice with zeros.
#[inline]
pub fn first_word(bytes: &[u8]) -> u64 {
    let short = || bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    bytes.first_chunk().map_or_else(short, |word| u64::from_le_bytes(*word))
}
