pub mod clock;
pub(crate) mod log_file;
pub mod paths;
pub mod rlimits;
pub mod sys;
