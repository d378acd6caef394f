pub mod job_meter;
pub mod login_processes;
mod rank_metrics;
pub mod slurm_cgroups;
pub mod usage_meter;
