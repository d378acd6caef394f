//! Spools samples, keeps the connection to a collector, and relays local users' requests. Start
//! reading at `collector_client`.

pub(crate) mod collector_client;
pub(crate) mod control;
mod failover;
pub mod local_socket;
pub(crate) mod spool;
mod uploader;
