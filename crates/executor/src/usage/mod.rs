//! Measures the CPU time, memory and I/O of a job, a Slurm job or a reservation's logins.

pub mod job_meter;
pub mod login_processes;
mod memory_scan;
mod rank_metrics;
pub mod slurm_cgroups;
pub mod usage_meter;
