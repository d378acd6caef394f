pub(crate) mod collector_client;
pub(crate) mod control;
mod failover;
pub mod local_socket;
pub(crate) mod spool;
mod uploader;
