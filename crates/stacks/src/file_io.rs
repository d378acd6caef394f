//! Amounts of I/O on a file.

use std::ops::AddAssign;

/// The I/O on one file over some time. Bytes that could not be measured are `None`.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct FileIo {
    pub read_bytes: Option<u64>,
    pub written_bytes: Option<u64>,
    pub reads: f64,
    pub writes: f64,
    pub opens: f64,
    pub is_estimate: bool,
}

impl AddAssign for FileIo {
    fn add_assign(&mut self, other: Self) {
        let sum = |ours: Option<u64>, theirs: Option<u64>| {
            ours.into_iter().chain(theirs).reduce(u64::saturating_add)
        };
        self.read_bytes = sum(self.read_bytes, other.read_bytes);
        self.written_bytes = sum(self.written_bytes, other.written_bytes);
        self.reads += other.reads;
        self.writes += other.writes;
        self.opens += other.opens;
        self.is_estimate |= other.is_estimate;
    }
}
