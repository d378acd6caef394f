//! Records, merges and queries a job's sampled call stacks. This crate is internal to Anthill.
//!
//! From the lowest layer up:
//!
//! - `file_io` and `tables`: amounts of I/O, and the bounded tables of frames and stacks.
//! - `profile`: a [`StackProfile`] in memory, and how the nodes' profiles are merged.
//! - `encoding`: a profile's bytes. A job's user can forge them, so the reader trusts nothing.
//! - `recorder`: the [`Recorder`], which collects one node's samples in bounded memory.
//! - `samples`: the rows of a profile that a selection covers.
//! - `snapshots` and `report`: the answers to queries.
//! - `cpu_use`: the totals by function, library and package that are kept of a finished job.
//! - `diagnosis`: the figures from which findings are made.
//!
//! The crate does no I/O and reads no clock.

mod cpu_use;
mod diagnosis;
mod encoding;
mod file_io;
mod profile;
mod recorder;
mod report;
mod samples;
mod snapshots;
mod tables;
#[cfg(test)]
mod tests;

pub use cpu_use::{CpuUse, FunctionName};
pub use diagnosis::{Diagnosis, Growth};
pub use encoding::DecodeError;
pub use file_io::FileIo;
pub use profile::{StackProfile, ThreadKey};
pub use recorder::{FrameId, Recorder, Sample, ThreadId, is_openmp_runtime};
