//! Configures, starts and stops a local cluster, permanently or for the length of a lease.

pub mod lease;
pub mod options;
pub mod processes;
pub mod settings;
