//! Other schedulers: resource offers to frameworks, their tasks, and the mirror of a Slurm cluster.

mod frameworks;
pub(crate) mod offers;
mod slurm_mirror;
