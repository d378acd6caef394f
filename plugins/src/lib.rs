//! Runs scripts in a sandbox. Internal to Anthill.
//!
//! [`Findings`] runs the Rhai scripts in `findings/`, which tell a job's owner what to change.

mod findings;
mod sandbox;

pub use findings::{Findings, ScriptError};
