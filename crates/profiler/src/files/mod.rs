//! Finds which files a job uses and waits for, from `/proc` alone and without privileges.
//!
//! - `wait` classifies a system call, with the help of `target` and `arguments`.
//! - `process_files` follows a process's descriptors (`open_file`) and its `counters`.
//! - `attribution` shares the counters' bytes among the files.
//! - `brief` estimates the files that come and go between two looks.
//! - `streams` deals with the job's log, which many processes write.

mod arguments;
mod attribution;
mod brief;
mod counters;
mod open_file;
mod process_files;
mod streams;
mod target;
#[cfg(test)]
mod tests;
mod wait;

use std::fs::File;
use std::sync::Arc;
use std::time::Duration;

use anthill_stacks::FileIo;
use rustc_hash::FxHashMap;

use self::process_files::ProcessFiles;
use self::streams::StandardStreams;
use self::wait::Caller;
pub use self::wait::Wait;
use crate::syscall::Syscall;

/// The files of one job's processes. It keeps a descriptor open for each process, until
/// [`Self::forget`].
#[derive(Default)]
pub struct FileTracker {
    processes: FxHashMap<i32, ProcessFiles>,
    streams: StandardStreams,
}

impl FileTracker {
    fn process(&mut self, pid: i32) -> &mut ProcessFiles {
        self.processes.entry(pid).or_insert_with(|| ProcessFiles::new(pid))
    }

    /// What a thread in this call waits for. `memory` is the process's `/proc/PID/mem`.
    pub fn classify(&mut self, pid: i32, tid: i32, memory: Option<&File>, call: Syscall) -> Wait {
        Caller { pid, tid, memory, files: self.process(pid) }.wait(call)
    }

    /// Returns the process's I/O since the last scan, by file. Files that were too brief to be seen
    /// are named `FOLDER/*`. Call this about once a second, and once more after the process exits.
    pub fn scan(&mut self, pid: i32, elapsed: Duration) -> Vec<(Arc<str>, FileIo)> {
        let process = self.processes.entry(pid).or_insert_with(|| ProcessFiles::new(pid));
        process.scan(elapsed, &mut self.streams)
    }

    /// Whether [`Self::tick`] should be called for the process, because it is new or has had I/O in
    /// the last minute.
    pub fn is_active(&self, pid: i32) -> bool {
        self.processes.get(&pid).is_none_or(ProcessFiles::is_active)
    }

    /// Looks at the descriptors in use, so as not to miss files that are closed before a scan.
    pub fn tick(&mut self, pid: i32) {
        self.process(pid).tick();
    }

    pub fn forget(&mut self, pid: i32) {
        self.processes.remove(&pid);
    }
}
