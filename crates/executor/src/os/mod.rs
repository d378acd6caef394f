//! Thin wrappers around system calls. All of this crate's `unsafe` code is here, for the calls that
//! `std`, nix and rustix do not offer safely.

pub(crate) mod bpf;
pub mod clock;
pub mod descriptors;
pub(crate) mod libpmix;
pub(crate) mod log_file;
pub mod paths;
pub mod perf_event;
pub mod process;
pub mod rlimits;
pub mod scheduling;
pub(crate) mod signals;
pub mod terminal;
