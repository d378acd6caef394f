//! Code that the tests and benchmarks share. The product does not depend on this crate.
//!
//! - `harness` runs the real binary, as a local cluster in a scratch directory.
//! - `namespaces` builds a private network, in which links can be cut.
//! - `enrolled` runs a cluster that was set up with `init` and `join`, as on real machines.
//! - `profiling` runs real applications as jobs, and reads their profiles.
//! - `futures` has helpers for unit tests of async code.

#![allow(clippy::unwrap_used)]

pub mod enrolled;
pub mod futures;
pub mod harness;
pub mod namespaces;
pub mod profiling;
