mod alerts;
pub(crate) mod backup_stream;
pub(crate) mod job_blobs;
pub(crate) mod owners;
pub(crate) mod peer_rpc;
mod records;
pub(crate) mod repair;
