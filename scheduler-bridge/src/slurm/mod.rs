//! Mirrors a Slurm cluster.
//!
//! `commands` runs Slurm's own commands, and `sync` is the leader's loop that polls them and
//! commits what changed. The Slurm crate parses their output.

mod commands;
mod sync;

pub use commands::SlurmConfig;
