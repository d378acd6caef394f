//! Runs scripts in a sandbox. Internal to Anthill.
//!
//! [`Findings`] runs the Rhai scripts in `findings/`, and a site's own, over a job's [`Facts`]. They
//! tell its owner what to change.

mod facts;
mod findings;
mod sandbox;
#[cfg(test)]
mod tests;

pub use facts::{Facts, Gpu, NodeFacts, Ranks, SeriesFacts};
pub use findings::{Findings, ScriptError};
