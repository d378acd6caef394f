//! Reads a job's processes from `/proc`, and samples where their threads spend time. This crate is
//! internal to Anthill. Start reading at [`sampling::Profiler`].
//!
//! - [`clock`] notices when the wall clock is set.
//! - [`process`] lists processes, and reads their CPU time, memory and I/O.
//! - [`syscall`] says what a system call means.
//! - [`files`] finds the files that a process uses, and what a blocked thread waits for.
//! - [`sampling`] samples threads with `perf_event_open`, and classifies the code that they run.

pub mod clock;
pub mod files;
pub mod process;
pub mod sampling;
pub mod syscall;
