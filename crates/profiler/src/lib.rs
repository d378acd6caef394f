//! Reads a job's processes from `/proc`, and samples where their threads spend time. This crate is
//! internal to Anthill. Start reading at [`sampling::Profiler`].
//!
//! - [`process`] lists processes, and reads their CPU time, memory and I/O.
//! - [`sampling`] samples threads with `perf_event_open`, and classifies the code that they run.

pub mod process;
pub mod sampling;
