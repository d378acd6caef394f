//! Records, merges and queries a job's sampled call stacks. This crate is internal to Anthill.

mod file_io;

pub use file_io::FileIo;
