//! The kernel's counts of a process's reads and writes, on descriptors of every kind.

use std::fs::File;

use crate::process::{fd_cache, parse_field, tree};

/// The indices of the two directions, wherever a pair of values is kept.
pub(super) const READ: usize = 0;
pub(super) const WRITE: usize = 1;

/// The I/O in one direction.
#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Traffic {
    pub(super) bytes: u64,
    pub(super) calls: u64,
    /// The bytes that were fetched from storage, or that made cached pages dirty.
    pub(super) storage_bytes: u64,
}

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub(super) struct Counters(pub(super) [Traffic; 2]);

impl Counters {
    pub(super) fn read(io: &File) -> Option<Self> {
        let text = fd_cache::read_start(io)?;
        let traffic = |names: [&str; 3]| {
            let [bytes, calls, storage_bytes] = names.map(|name| parse_field(&text, name));
            Some(Traffic { bytes: bytes?, calls: calls?, storage_bytes: storage_bytes? })
        };
        let read = traffic(["rchar", "syscr", "read_bytes"])?;
        Some(Self([read, traffic(["wchar", "syscw", "write_bytes"])?]))
    }

    pub(super) fn of_thread(pid: i32, tid: i32) -> Option<Self> {
        Self::read(&File::open(format!("/proc/{pid}/task/{tid}/io")).ok()?)
    }

    pub(super) fn calls(self) -> u64 {
        self.0[READ].calls + self.0[WRITE].calls
    }

    pub(super) fn since(self, before: Self) -> Self {
        self.combine(before, u64::saturating_sub)
    }

    pub(super) fn plus(self, other: Self) -> Self {
        self.combine(other, u64::saturating_add)
    }

    fn combine(self, other: Self, with: fn(u64, u64) -> u64) -> Self {
        Self([READ, WRITE].map(|way| Traffic {
            bytes: with(self.0[way].bytes, other.0[way].bytes),
            calls: with(self.0[way].calls, other.0[way].calls),
            storage_bytes: with(self.0[way].storage_bytes, other.0[way].storage_bytes),
        }))
    }
}

/// Follows one process's counters.
pub(super) struct Meter {
    pid: i32,
    io: Option<File>,
    latest: Counters,
    at_interval_start: Counters,
    main_thread: Counters,
    /// The page faults of the process's reaped children. An increase shows that it reaped another.
    child_faults: u64,
}

impl Meter {
    pub(super) fn new(pid: i32) -> Self {
        let zero = Counters::default();
        let io = File::open(format!("/proc/{pid}/io")).ok();
        Self { pid, io, latest: zero, at_interval_start: zero, main_thread: zero, child_faults: 0 }
    }

    pub(super) fn peek(&self) -> Option<Counters> {
        Counters::read(self.io.as_ref()?)
    }

    /// Returns the I/O since the last call.
    pub(super) fn update(&mut self) -> Counters {
        let now = self.peek().unwrap_or(self.latest);
        now.since(std::mem::replace(&mut self.latest, now))
    }

    /// The process's calls up to the last update.
    pub(super) fn calls(&self) -> u64 {
        self.latest.calls()
    }

    pub(super) fn has_traffic(&self) -> bool {
        self.latest.calls() != self.at_interval_start.calls()
    }

    /// Returns the interval's I/O, and whether the process reaped a child. The kernel adds a reaped
    /// child's counters to its parent's, so only the main thread's own are used then.
    pub(super) fn end_interval(&mut self) -> (Counters, bool) {
        let all = self.latest.since(std::mem::replace(&mut self.at_interval_start, self.latest));
        if all.calls() == 0 {
            return (Counters::default(), false);
        }
        let stat = tree::stat(self.pid);
        let Some((stat, main_thread)) = stat.zip(Counters::of_thread(self.pid, self.pid)) else {
            // The process has exited. If it ever had children, assume that it reaped one in this
            // interval.
            return (all, self.child_faults > 0);
        };
        let own = main_thread.since(std::mem::replace(&mut self.main_thread, main_thread));
        let has_reaped = std::mem::replace(&mut self.child_faults, stat.cminflt) != stat.cminflt;
        (if has_reaped { own } else { all }, has_reaped)
    }
}
