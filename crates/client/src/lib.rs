//! Talks to a cluster from a terminal: finds it, sends requests, and submits and runs jobs. The
//! `anthill` command and Slurm's commands are both built on this crate, which is internal to
//! Anthill.
//!
//! - `terminal` reads input files, and prints tables, CSV, JSON, messages and progress bars.
//! - `deployment` finds the directories, configuration and daemons of a local cluster or of an
//!   enrolled machine.
//! - `upgrade_check` recognises daemons that are too old for a request.
//! - `client` sends requests through the socket of any daemon on this machine. Start reading here.
//! - `lifecycle` configures, starts and stops a local cluster.
//! - `job` parses a job's options and script, submits it, and runs jobs and steps in the
//!   foreground. It also opens a shell in a running job.

pub mod client;
pub mod deployment;
pub mod job;
pub mod lifecycle;
pub mod terminal;
mod upgrade_check;
