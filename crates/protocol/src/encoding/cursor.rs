//! Reads compact MessagePack one value at a time.
//!
//! A query skips hundreds of names and frames for each series that it wants. With serde, the
//! skipping would take longer than the rest of the query.

use rmp::{Marker, decode};

/// A position in MessagePack bytes. Each method returns `None` if the next value has a different
/// type.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// Reads the header of a struct that has `count` fields.
    #[inline]
    pub fn fields(&mut self, count: u32) -> Option<()> {
        (decode::read_array_len(&mut self.0).ok()? == count).then_some(())
    }

    #[inline]
    pub fn number<T: TryFrom<i64>>(&mut self) -> Option<T> {
        // Most numbers are a single byte, and a block has two for each of its series.
        if let [small @ 0..=0x7f, rest @ ..] = self.0 {
            self.0 = rest;
            return i64::from(*small).try_into().ok();
        }
        decode::read_int::<i64, _>(&mut self.0).ok()?.try_into().ok()
    }

    #[inline]
    pub fn bytes(&mut self) -> Option<&'a [u8]> {
        let length = decode::read_bin_len(&mut self.0).ok()?;
        self.0.split_off(..length as usize)
    }

    #[inline]
    pub(crate) fn text(&mut self) -> Option<&'a str> {
        let length = decode::read_str_len(&mut self.0).ok()?;
        str::from_utf8(self.0.split_off(..length as usize)?).ok()
    }

    /// Skips the next value if it is nil, and returns whether it was.
    #[inline]
    pub(crate) fn nil(&mut self) -> bool {
        self.0.strip_prefix(&[Marker::Null.to_u8()]).map(|rest| self.0 = rest).is_some()
    }

    #[inline]
    pub fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let length = decode::read_array_len(&mut self.0).ok()?;
        self.items(length, item)
    }

    /// Reads a map, calling `entry` to read each key and its value.
    pub fn map<T>(&mut self, entry: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let length = decode::read_map_len(&mut self.0).ok()?;
        self.items(length, entry)
    }

    #[inline]
    fn items<T>(
        &mut self,
        length: u32,
        mut item: impl FnMut(&mut Self) -> Option<T>,
    ) -> Option<Vec<T>> {
        // The length is untrusted, so limit the allocation.
        let mut items = Vec::with_capacity(length.min(1024) as usize);
        for _ in 0..length {
            items.push(item(self)?);
        }
        Some(items)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;
    use crate::encoding::codec;

    #[test]
    fn a_cursor_reads_what_serde_writes_and_refuses_every_truncation() {
        let numbers = vec![0, -1, 200, -40_000, i64::MAX, i64::MIN];
        let bytes = serde_bytes::Bytes::new(&[7; 300]);
        let map = BTreeMap::from([(1_u16, "é")]);
        let encoded = codec::encode_compact(&(&numbers, bytes, None::<u8>, map));
        let read = |encoded| {
            let cursor = &mut Cursor(encoded);
            cursor.fields(4)?;
            Some((
                cursor.list(Cursor::number::<i64>)?,
                cursor.bytes()?,
                cursor.nil(),
                cursor.map(|entry| Some((entry.number::<u16>()?, entry.text()?)))?,
            ))
        };
        assert_eq!(read(&encoded), Some((numbers, &bytes[..], true, vec![(1, "é")])));
        for length in 0..encoded.len() {
            assert_eq!(read(&encoded[..length]), None, "{length}");
        }
    }
}
