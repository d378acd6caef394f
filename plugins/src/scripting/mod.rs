//! The sandboxed Rhai engine that findings and reactions run in.

pub(crate) mod sandbox;
