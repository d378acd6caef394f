//! The ways of inspecting a thread that the kernel may refuse to the job's own user.

use std::fs::{self, File};

use super::perf_event::PerfEvent;

/// Opens what the profiler needs in order to see inside a job's threads.
///
/// The profiler has no privileges. Where the supervisor is root, the supervisor carries out these
/// operations on the profiler's behalf.
pub trait Inspector {
    fn open_event(&mut self, tid: i32) -> nix::Result<PerfEvent>;

    /// Opens `/proc/PID/mem` for reading.
    fn open_memory(&mut self, pid: i32) -> Option<File>;

    /// Reads `/proc/TID/syscall`. The kernel checks rights at each read, so an open file is no use.
    fn read_syscall(&mut self, tid: i32) -> Option<String>;
}

/// Inspects threads with this process's own rights.
pub struct OwnRights;

impl Inspector for OwnRights {
    fn open_event(&mut self, tid: i32) -> nix::Result<PerfEvent> {
        PerfEvent::open(tid)
    }

    fn open_memory(&mut self, pid: i32) -> Option<File> {
        File::open(format!("/proc/{pid}/mem")).ok()
    }

    fn read_syscall(&mut self, tid: i32) -> Option<String> {
        fs::read_to_string(format!("/proc/{tid}/syscall")).ok()
    }
}
