//! Reads a saved file of `sacct` output as finished jobs, for `anthill import sacct`.

mod file;
mod jobs;

pub use file::SacctError;
pub use jobs::{FirstPass, SacctReader, SkippedRow};
