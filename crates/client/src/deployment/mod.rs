//! Finds the directories, configuration and daemons of a local cluster or of an enrolled machine.

pub mod local;
pub mod machine;
pub mod pid_lock;
