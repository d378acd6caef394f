//! What the commands report about the cluster and about the calling user.

use anthill_slurm::CLUSTER;
use anyhow::{Result, ensure};

/// The Slurm release whose options and output these commands follow. Launchers and workflow tools
/// check it.
pub(crate) const VERSION: &str = "24.11.5";

/// How long `squeue` and `scontrol` keep showing a finished job.
pub(crate) const MIN_JOB_AGE_SECONDS: i64 = 300;

pub(crate) fn current_user_name() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// Fails unless the value of `--clusters` includes this cluster.
pub(crate) fn ensure_this_cluster(clusters: &str) -> Result<()> {
    let is_here =
        |name: &str| ["all", "-1", CLUSTER].iter().any(|own| name.eq_ignore_ascii_case(own));
    ensure!(clusters.split(',').any(is_here), "there is one cluster, and it is called {CLUSTER}");
    Ok(())
}
