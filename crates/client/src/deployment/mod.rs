pub mod local;
pub mod machine;
pub mod pid_lock;
