//! Parses a job's options and script, submits it, and runs jobs and steps in the foreground.

mod directives;
pub mod enter;
pub mod foreground;
pub mod options;
pub mod priorities;
mod relay;
pub mod script;
pub mod slurm_extras;
pub mod step;
mod step_rows;
pub mod submit;
pub mod summary;
pub mod top_functions;
