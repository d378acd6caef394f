pub mod file;
pub mod jobs;
