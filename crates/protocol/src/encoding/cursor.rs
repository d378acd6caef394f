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
