//! Slurm's commands, each in its own module, except that `accounts` has `sacctmgr` and `sshare`.

pub(crate) mod accounts;
mod qos;
pub(crate) mod sacct;
pub(crate) mod salloc;
pub(crate) mod sbatch;
pub(crate) mod scancel;
pub(crate) mod scontrol;
pub(crate) mod seff;
pub(crate) mod sinfo;
pub(crate) mod sprio;
pub(crate) mod squeue;
mod squeue_steps;
pub(crate) mod sreport;
pub(crate) mod srun;
pub(crate) mod sstat;
mod step_rows;
