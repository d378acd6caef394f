pub(crate) mod frameworks;
pub(crate) mod offers;
pub(crate) mod slurm_mirror;
