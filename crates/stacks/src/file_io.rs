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

impl FileIo {
    pub(crate) fn known_bytes(&self) -> f64 {
        self.read_bytes.unwrap_or(0) as f64 + self.written_bytes.unwrap_or(0) as f64
    }

    /// Returns `fraction` of this I/O, for that fraction of the time. The I/O is assumed to be
    /// spread evenly.
    pub(crate) fn part(self, fraction: f64) -> Self {
        if fraction >= 1.0 {
            return self;
        }
        let part = |bytes: u64| (bytes as f64 * fraction).round() as u64;
        Self {
            read_bytes: self.read_bytes.map(part),
            written_bytes: self.written_bytes.map(part),
            reads: self.reads * fraction,
            writes: self.writes * fraction,
            opens: self.opens * fraction,
            is_estimate: true,
        }
    }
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
