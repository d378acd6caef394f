//! Slurm's notation, for both directions: reading what a real Slurm prints, and printing as Slurm
//! would. This crate runs no commands, and is internal to Anthill.
//!
//! - `job_state`, `node_state`, `exit`, `time` and `size` each cover one kind of value.
//! - `row` parses one row of `squeue` or `sacct` output into a job. Start reading here.
//! - `sacct` reads a saved file of `sacct` output, even one that has been through a spreadsheet.
//! - `config` translates `slurm.conf` and a `sacctmgr` dump into the queue's rules.

pub mod config;
pub mod exit;
pub mod job_state;
pub mod node_state;
pub mod row;
pub mod sacct;
pub mod size;
pub mod time;

/// An environment variable set for Slurm's commands, so that Anthill's own links of the same names
/// can refuse to run.
pub const CALLING_SLURM_ENV: &str = "ANTHILL_ASKS_SLURM";

/// The cluster's name. There is only one cluster, so the name is fixed.
pub const CLUSTER: &str = "anthill";
