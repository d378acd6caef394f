//! Encodes which series of a frame have changed, and by how much. Most series do not change in a
//! given second.
//!
//! Each change is a header byte followed by the zigzag-encoded delta, little-endian. The header's
//! low three bits hold the delta's length minus one. Its other bits count the unchanged series
//! since the previous change. Unlike varints, this format can be decoded without unpredictable
//! branches.

use crate::encoding::bits::{first_word, unzigzag, zigzag};

/// The skip count that signals that the real count follows in two bytes.
const LONG_SKIP: u16 = 31;

#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
    next: usize,
}

impl Writer {
    /// Appends one change. Columns must be written in increasing order, and must fit in 16 bits.
    #[inline]
    pub fn put(&mut self, column: usize, delta: i64) {
        let skipped = (column - std::mem::replace(&mut self.next, column + 1)) as u16;
        let zigzag = zigzag(delta);
        let extra = zigzag.checked_ilog2().unwrap_or(0) as u8 / 8;
        self.bytes.push((skipped.min(LONG_SKIP) as u8) << 3 | extra);
        if skipped >= LONG_SKIP {
            self.bytes.extend(skipped.to_le_bytes());
        }
        let end = self.bytes.len() + usize::from(extra) + 1;
        self.bytes.extend_from_slice(&zigzag.to_le_bytes());
        self.bytes.truncate(end);
    }
}

/// Calls `take` with each changed column before `end`, and its delta. Returns `None` if the input
/// is truncated or `take` returns `None`.
#[inline]
pub fn read(
    mut bytes: &[u8],
    end: usize,
    mut take: impl FnMut(usize, i64) -> Option<()>,
) -> Option<()> {
    let mut next = 0;
    while let Some((&first, mut rest)) = bytes.split_first() {
        let mut skipped = u16::from(first >> 3);
        let length = usize::from(first & 7) + 1;
        if skipped == LONG_SKIP {
            let far;
            (far, rest) = rest.split_first_chunk()?;
            skipped = u16::from_le_bytes(*far);
        }
        let zigzag = first_word(rest) & u64::MAX >> (64 - 8 * length);
        bytes = rest.get(length..)?;
        next += usize::from(skipped) + 1;
        if next > end {
            break;
        }
        take(next - 1, unzigzag(zigzag))?;
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changes_of_every_skip_and_length_round_trip() {
        let columns = [0, 1, 32, 64, 97, 400, 59_998, 59_999];
        let deltas = [1, -128, 128, i64::MIN, i64::MAX, -1 << 40, 1 << 23, -1];
        let mut writer = Writer::default();
        let mut found = Vec::new();
        for (column, delta) in columns.into_iter().zip(deltas) {
            writer.put(column, delta);
        }
        let whole = read(&writer.bytes, usize::MAX, |column, delta| {
            found.push((column, delta));
            Some(())
        });
        assert_eq!((whole, found), (Some(()), columns.into_iter().zip(deltas).collect()));
        assert_eq!(
            read(&writer.bytes[..writer.bytes.len() - 1], usize::MAX, |_, _| Some(())),
            None
        );
    }
}
