//! Reads the interpreter's structures from a process's memory, which may hold anything.

use std::fs::File;

use crate::files::ReadAt;

const PAGE_BYTES: usize = 4096;

/// Integers at offsets in a structure that has been copied.
pub(super) trait Fields {
    fn word(&self, offset: usize) -> Option<u64>;
    fn int(&self, offset: usize) -> Option<i32>;
}

impl Fields for [u8] {
    fn word(&self, offset: usize) -> Option<u64> {
        Some(u64::from_ne_bytes(*self.get(offset..)?.first_chunk()?))
    }

    fn int(&self, offset: usize) -> Option<i32> {
        Some(i32::from_ne_bytes(*self.get(offset..)?.first_chunk()?))
    }
}

/// Returns the part of `buffer` that could be filled, which is short at the end of a mapping.
pub(super) fn read<'a>(memory: &File, address: u64, buffer: &'a mut [u8]) -> &'a [u8] {
    let length = memory.read_some(address, buffer);
    &buffer[..length]
}

pub(super) fn read_word(memory: &File, address: u64, offset: usize) -> Option<u64> {
    memory.read_u64(address.checked_add(offset as u64)?)
}

/// A copy of the memory around the frame that was read last. From 3.11 on, a frame's callers lie
/// just below it, so one read gives many frames, and gives them as they were at one moment.
#[derive(Default)]
pub(super) struct Window {
    start: u64,
    length: usize,
    bytes: Vec<u8>,
}

impl Window {
    pub(super) fn clear(&mut self) {
        self.length = 0;
    }

    /// Returns `length` bytes at `address`. If the window does not hold them, it is refilled from
    /// the start of their page.
    pub(super) fn get(&mut self, memory: &File, address: u64, length: usize) -> Option<&[u8]> {
        let end = address.checked_add(length as u64)?;
        if address < self.start || end > self.start + self.length as u64 {
            let below = address as usize % PAGE_BYTES;
            self.bytes.resize(PAGE_BYTES + length, 0);
            self.length =
                read(memory, address - below as u64, &mut self.bytes[..below + length]).len();
            self.start = address - below as u64;
        }
        self.bytes[..self.length].get((address - self.start) as usize..)?.get(..length)
    }
}
