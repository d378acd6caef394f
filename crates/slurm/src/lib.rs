pub mod row;
pub mod sacct;

/// An environment variable set for Slurm's commands, so that Anthill's own links of the same names
/// can refuse to run.
pub const CALLING_SLURM_ENV: &str = "ANTHILL_ASKS_SLURM";

/// The cluster's name. There is only one cluster, so the name is fixed.
pub const CLUSTER: &str = "anthill";
