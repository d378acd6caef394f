//! Reads input files, and prints tables, CSV, JSON, messages and progress bars.

pub mod input;
pub mod output;
pub mod progress;
