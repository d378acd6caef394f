//! What the codes for frames and for blocks share.

/// A signed number as an unsigned one that is small if it is near zero.
#[inline]
pub fn zigzag(number: i64) -> u64 {
    ((number << 1) ^ (number >> 63)) as u64
}

#[inline]
pub fn unzigzag(number: u64) -> i64 {
    (number >> 1) as i64 ^ -((number & 1) as i64)
}

/// The first eight bytes, lowest first, with zeros for any that are lacking.
#[inline]
pub fn first_word(bytes: &[u8]) -> u64 {
    let short = || bytes.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte));
    bytes.first_chunk().map_or_else(short, |word| u64::from_le_bytes(*word))
}
