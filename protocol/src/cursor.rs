//! Reads the compact layout of MessagePack piece by piece.
//!
//! A query passes over hundreds of names and frames for each series that it wants, and through
//! serde that takes longer than all of its own work.

use rmp::{Marker, decode};

/// Each method gives `None` if something else comes next.
pub struct Cursor<'a>(pub &'a [u8]);

impl<'a> Cursor<'a> {
    /// The start of a structure.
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

    /// Passes a nil if one comes next, and says whether it did.
    #[inline]
    pub(crate) fn nil(&mut self) -> bool {
        self.0.strip_prefix(&[Marker::Null.to_u8()]).map(|rest| self.0 = rest).is_some()
    }

    #[inline]
    pub fn list<T>(&mut self, item: impl FnMut(&mut Self) -> Option<T>) -> Option<Vec<T>> {
        let length = decode::read_array_len(&mut self.0).ok()?;
        self.items(length, item)
    }

    /// `entry` reads a key and its value.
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
        // The length may be a lie.
        let mut items = Vec::with_capacity(length.min(1024) as usize);
        for _ in 0..length {
            items.push(item(self)?);
        }
        Some(items)
    }
}
