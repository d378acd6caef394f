//! Runs a job on one node: contains it, supervises it, measures it and starts its steps. This crate
//! is internal to Anthill. Start reading at [`supervisor`].
//!
//! Each module uses only those listed before it.
//!
//! - [`os`] wraps system calls, resource limits, clocks, log files and libpmix.
//! - [`containment`] limits a job with cgroups, and maps the scheduler's slots to this node's CPUs
//!   and GPUs.
//! - [`usage`] measures the CPU time, memory and I/O of a job, a Slurm job or a reservation's
//!   logins.
//! - [`attempt`] has the directories, sockets and environment through which the agent, the
//!   supervisor and the job communicate.
//! - [`step`] starts a step's tasks across a job's nodes, relays their input and output, and
//!   serves PMI and PMIx to them.
//! - [`supervisor`] is the process that starts one attempt, enforces its limits, and records its
//!   steps and its outcome.
//!
//! Supervisors outlive an upgrade of the agent, so the names of their files, sockets and processes,
//! and the keys of what they store, must not change.

pub mod attempt;
pub mod containment;
pub mod os;
pub mod step;
pub mod supervisor;
pub mod usage;
