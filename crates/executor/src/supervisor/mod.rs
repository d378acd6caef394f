//! The supervisor: one small process per attempt, which outlives agents and collectors.
//!
//! The supervisor starts the job and the tasks of its steps, enforces its limits, reaps all of its
//! processes, and saves the outcome for the agent. It stays outside the job's cgroup so that it
//! survives an out-of-memory kill, and it is single-threaded so that it can fork.
//!
//! The `fork_server` starts each supervisor. Start reading at `lifecycle`, which has `exec` start
//! the job and then runs the `event_loop`. `steps` records and measures the job's steps. A
//! `watcher` is a supervisor that only measures, for processes that Anthill did not start. Each has
//! a `profiler_process` sample call stacks for it.

mod attempt_resources;
mod close_timeout;
mod credentials;
mod doze;
mod event_loop;
mod exec;
pub mod fork_server;
mod freezer;
mod hooks;
mod kill;
mod late_daemon;
mod lifecycle;
mod log_tail;
mod memory_spikes;
mod peak_memory;
mod profile_recorder;
mod profiler_process;
mod steps;
mod tasks;
mod time_limit;
mod usage_totals;
mod watcher;

pub use crate::attempt::attempt_dir::Hooks;
pub use kill::{clean_up_orphaned_attempt, kill_processes};
