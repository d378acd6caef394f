pub mod attempt_dir;
pub mod environment;
pub mod foreground;
pub mod job_dir;
