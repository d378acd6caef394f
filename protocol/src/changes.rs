//! Which of a frame's series have changed, and by how much. Most stand still in most seconds.
//!
//! Each change is one byte, and then its difference in zigzag form, lowest byte first. The first
//! byte's low three bits are the difference's length less one, and the rest say how many series
//! have not changed since the last that has. Unlike varints, this is read with no branch for the
//! CPU to guess at.

use crate::bits::{first_word, unzigzag, zigzag};

/// In place of that count, when it follows in two bytes.
const FAR: u16 = 31;

#[derive(Default)]
pub struct Writer {
    pub bytes: Vec<u8>,
    next: usize,
}

impl Writer {
    /// In rising order of `column`, which must fit 16 bits.
    #[inline]
    pub fn put(&mut self, column: usize, delta: i64) {
        let skipped = (column - std::mem::replace(&mut self.next, column + 1)) as u16;
        let zigzag = zigzag(delta);
        let extra = zigzag.checked_ilog2().unwrap_or(0) as u8 / 8;
        self.bytes.push((skipped.min(FAR) as u8) << 3 | extra);
        if skipped >= FAR {
            self.bytes.extend(skipped.to_le_bytes());
        }
        let end = self.bytes.len() + usize::from(extra) + 1;
        self.bytes.extend_from_slice(&zigzag.to_le_bytes());
        self.bytes.truncate(end);
    }
}

/// Gives `take` each column before `end`, and its difference. `None` if the bytes are cut short, or
/// it says so.
#[inline]
pub fn read(
    mut bytes: &[u8],
    end: usize,
    mut take: impl FnMut(usize, i64) -> Option<()>,
) -> Option<()> {
    let mut next = 0;
    while let Some((&first, mut rest)) = bytes.split_first() {
        let (mut skipped, length) = (u16::from(first >> 3), usize::from(first & 7) + 1);
        if skipped == FAR {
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
    fn near_and_far_changes_of_every_length_come_back() {
        let columns = [0, 1, 32, 64, 97, 400, 59_998, 59_999];
        let deltas = [1, -128, 128, i64::MIN, i64::MAX, -1 << 40, 1 << 23, -1];
        let (mut writer, mut found) = (Writer::default(), Vec::new());
        columns.into_iter().zip(deltas).for_each(|(column, delta)| writer.put(column, delta));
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
