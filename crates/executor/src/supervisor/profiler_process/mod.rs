//! The process that samples a job's call stacks on one node.
//!
//! Unwinding means parsing the user's binaries and reading an interpreter's memory, which root must
//! not do, and which must not be able to harm the job. So it is done in a process of its own, which
//! runs as the job's user. The supervisor never waits for that process while the job runs.
//!
//! For a job that Anthill starts, the profiler process is the supervisor's *parent*. That makes it an
//! ancestor of the job, as Yama's restriction on `ptrace` requires, while keeping it out of the job's
//! own processes and totals.

mod handle;
mod inspection;
mod messages;
mod service;

pub(super) use handle::ProfilerHandle;
pub(super) use messages::Command;
