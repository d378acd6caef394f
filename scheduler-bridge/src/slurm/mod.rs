//! Mirrors a Slurm cluster.
//!
//! `commands` runs Slurm's own commands, and `sync` is the leader's loop that polls them and
//! commits what changed. The Slurm crate parses their output. `requests` waits until that loop has
//! passed on an action.

mod commands;
mod requests;
pub(crate) mod sync;

pub use commands::SlurmConfig;
pub(crate) use requests::await_slurm_requests;
