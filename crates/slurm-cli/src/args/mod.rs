//! Parses Slurm's options and `#SBATCH` directives, and translates them into a job.

pub(crate) mod directives;
pub(crate) mod getopt;
pub(crate) mod reservation_names;
pub(crate) mod tables;
pub(crate) mod translate;
mod tres;
