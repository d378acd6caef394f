//! Reads a thread's stack, from the sample's copy and then from the running process.

use std::fs::File;

use crate::files::ReadAt;

/// The size of the first read from the process, which covers most blocked threads' stacks. A larger
/// read would be wasteful, since each page costs about as much as the system call itself.
const FIRST_READ_BYTES: usize = 8 << 10;
const READ_BYTES: usize = 32 << 10;
/// The most that is read from the process for one sample.
const MAX_LIVE_BYTES: usize = 2 << 20;

pub(crate) struct Stack<'a> {
    copied_from: u64,
    copied: &'a [u8],
    memory: Option<&'a File>,
    live_from: u64,
    live: &'a mut Vec<u8>,
    live_bytes: usize,
}

impl<'a> Stack<'a> {
    /// Creates a reader for one sample's stack. The caller supplies `buffer`, so that no sample
    /// needs an allocation.
    pub(crate) fn new(
        sp: u64,
        copied: &'a [u8],
        memory: Option<&'a File>,
        buffer: &'a mut Vec<u8>,
    ) -> Self {
        buffer.clear();
        Self { copied_from: sp, copied, memory, live_from: 0, live: buffer, live_bytes: 0 }
    }

    pub(crate) fn has_read_live_memory(&self) -> bool {
        self.live_bytes > 0
    }

    pub(super) fn word(&mut self, address: u64) -> Option<u64> {
        word(self.copied, self.copied_from, address)
            .or_else(|| word(self.live, self.live_from, address))
            .or_else(|| self.read(address))
    }

    fn read(&mut self, address: u64) -> Option<u64> {
        let length = if self.live_bytes == 0 { FIRST_READ_BYTES } else { READ_BYTES };
        self.live_bytes += length;
        let memory = self.memory.filter(|_| self.live_bytes <= MAX_LIVE_BYTES)?;
        // Extend the buffer, since a search may go back over what it has read. Start afresh only if
        // the address is not just past the buffer's end, as after a huge frame.
        let end = self.live_from.saturating_add(self.live.len() as u64);
        if !(end.saturating_sub(7)..end.saturating_add(length as u64 - 8)).contains(&address) {
            self.live.clear();
            self.live_from = address;
        }
        let kept = self.live.len();
        self.live.resize(kept + length, 0);
        let read = memory.read_some(self.live_from + kept as u64, &mut self.live[kept..]);
        self.live.truncate(kept + read);
        word(self.live, self.live_from, address)
    }
}

fn word(bytes: &[u8], start: u64, address: u64) -> Option<u64> {
    let rest = bytes.get(address.checked_sub(start)? as usize..)?;
    rest.first_chunk().copied().map(u64::from_le_bytes)
}
