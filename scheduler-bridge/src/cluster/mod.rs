//! The cluster's life cycle: enrolment, removal, key rotation, backups, and the directory of a collector that is
//! not running.

pub(crate) mod backup;
pub mod data_dir;
pub(crate) mod enrolment;
pub(crate) mod key_recorder;
pub(crate) mod membership;
pub(crate) mod rotation;
