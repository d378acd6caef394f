//! The job ids and environment variables that a job written for Slurm expects.

use std::collections::BTreeSet;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::launch::Layout;
use crate::ids::{JobId, hosts};

/// Present on a job that was submitted with Slurm's commands or directives.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(default)]
pub struct SlurmCompat {
    pub comment: Option<String>,
    /// The text of `--extra`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub extra: Option<String>,
    /// The value of `--mail-user`, which is kept even if no mail will be sent.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mail_user: Option<String>,
    /// For an array, its last index. As in Slurm, that task's job id is the array's own number.
    pub last_index: Option<u32>,
}

impl SlurmCompat {
    /// The value of `SLURM_JOB_ID` and `%j` for `job`.
    pub fn number(&self, job: JobId) -> u64 {
        if job.index() == self.last_index { job.number() } else { job.to_numeric() }
    }
}

/// Formats per-node counts as Slurm does: `4(x2),1`.
pub fn format_counts(each: impl IntoIterator<Item = u32>) -> String {
    let each: Vec<u32> = each.into_iter().collect();
    let runs = each.chunk_by(u32::eq).map(|run| match run {
        [count] => count.to_string(),
        _ => format!("{}(x{})", run[0], run.len()),
    });
    runs.collect::<Vec<_>>().join(",")
}

/// Formats array indexes as Slurm does: `1-5,9`, or `1-9:2` if they are evenly spaced.
pub fn format_indexes(all: &BTreeSet<u32>) -> String {
    let all: Vec<u32> = all.iter().copied().collect();
    if let [first, second, .., last] = all[..]
        && second - first > 1
        && all.windows(2).all(|pair| pair[1] - pair[0] == second - first)
    {
        return format!("{first}-{last}:{}", second - first);
    }
    let runs = all.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    runs.collect::<Vec<_>>().join(",")
}

pub type Variables = Vec<(&'static str, String)>;

/// The variables that describe where a job runs. They are the same for its script, its steps and
/// `salloc`.
pub fn job_variables(layout: &Layout, compat: &SlurmCompat) -> Variables {
    let job = layout.attempt.job;
    let shares = &layout.shares;
    let id = compat.number(job).to_string();
    let nodes = hosts::fold(shares.iter().map(|share| &share.node));
    let mut variables = vec![
        ("SLURM_JOB_ID", id.clone()),
        ("SLURM_JOBID", id),
        ("SLURM_JOB_NODELIST", nodes.clone()),
        ("SLURM_NODELIST", nodes),
        ("SLURM_JOB_NUM_NODES", shares.len().to_string()),
        ("SLURM_NNODES", shares.len().to_string()),
        ("SLURM_JOB_CPUS_PER_NODE", format_counts(shares.iter().map(|share| share.cpus))),
        ("SLURM_TASKS_PER_NODE", format_counts(shares.iter().map(|share| share.tasks))),
    ];
    if let Some(index) = job.index() {
        variables.push(("SLURM_ARRAY_JOB_ID", job.number().to_string()));
        variables.push(("SLURM_ARRAY_TASK_ID", index.to_string()));
    }
    if layout.attempt.number > 1 {
        variables.push(("SLURM_RESTART_COUNT", (layout.attempt.number - 1).to_string()));
    }
    variables
}

/// The names under which the binary acts as one of Slurm's commands.
pub const COMMANDS: [&str; 14] = [
    "sacct", "sacctmgr", "salloc", "sbatch", "scancel", "scontrol", "seff", "sinfo", "sprio",
    "squeue", "sreport", "srun", "sshare", "sstat",
];

/// Commands that start their own ranks.
pub const MPI_LAUNCHERS: [&str; 4] = ["mpirun", "mpiexec", "orterun", "prterun"];
/// The helpers that `mpirun` starts on each node through `srun`. They start the ranks, and are not
/// ranks themselves.
pub const MPI_DAEMONS: [&str; 3] = ["orted", "prted", "hydra_pmi_proxy"];

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_are_formatted_like_slurms() {
        assert_eq!(format_counts([4, 4, 1, 4]), "4(x2),1,4");
        assert_eq!(format_indexes(&[1, 2, 3, 9].into()), "1-3,9");
        assert_eq!(format_indexes(&[1, 3, 5].into()), "1-5:2");
        assert_eq!(format_indexes(&[1, 3].into()), "1,3");
    }

    #[test]
    fn each_tasks_number_parses_back_to_its_id() {
        let array = JobId::new(12);
        let compat = SlurmCompat { last_index: Some(9), ..SlurmCompat::default() };
        assert_eq!(compat.number(array.task(9)), 12);
        for task in [array.task(0), array.task(3), JobId::new(5_000_000).task(999_999)] {
            assert_eq!(compat.number(task).to_string().parse::<JobId>().unwrap(), task);
        }
    }
}
