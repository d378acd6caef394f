//! Slurm's environment variables, for jobs and steps submitted through its commands. Variables that
//! only repeat an option are set by the command itself.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;

use anthill_protocol::config::qos::NORMAL;
use anthill_protocol::ids::hosts;
use anthill_protocol::job::Program;
use anthill_protocol::job::launch::{Launch, Layout};
use anthill_protocol::job::licenses::format_licenses;
use anthill_protocol::job::slurm::{SlurmCompat, Variables, format_counts, job_variables};

use super::joined;
use crate::attempt::attempt_dir::AttemptSpec;

const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// The variables for every process of the job.
pub(crate) fn for_job(spec: &AttemptSpec, program: &Program) -> Vec<(&'static str, OsString)> {
    let AttemptSpec { launch, grant, node_resources, .. } = spec;
    if launch.resources.slurm.is_none() {
        return Vec::new();
    }
    let mut variables = vec![
        ("SLURMD_NODENAME", launch.own_share().node.to_string()),
        ("SLURM_JOB_NAME", launch.name.clone()),
        ("SLURM_JOB_PARTITION", launch.resources.partition.clone()),
        ("SLURM_JOB_ACCOUNT", launch.resources.account.clone()),
        ("SLURM_JOB_USER", launch.user.name.clone()),
        ("SLURM_JOB_UID", launch.user.uid.to_string()),
        ("SLURM_JOB_GID", nix::unistd::getgid().to_string()),
    ];
    let requested = &launch.resources;
    variables.push((
        "SLURM_JOB_QOS",
        Some(&*requested.qos).filter(|it| !it.is_empty()).unwrap_or(NORMAL).into(),
    ));
    if !requested.licenses.is_empty() {
        variables.push(("SLURM_JOB_LICENSES", format_licenses(&requested.licenses)));
    }
    if !grant.gpus.is_empty() {
        variables.push(("SLURM_GPUS_ON_NODE", grant.gpus.len().to_string()));
        variables.push(("SLURM_JOB_GPUS", joined(launch.gpu_slots.iter())));
    }
    // Put Anthill's commands first in `PATH`, since the machine may have Slurm's own too.
    let given = program.environment.iter().rfind(|(name, _)| name == "PATH");
    let ours = node_resources.dir.commands();
    let given = given.map_or(DEFAULT_PATH.as_ref(), |(_, path)| &**path);
    let mut path = ours.into_os_string();
    path.push(":");
    if given.as_bytes().starts_with(path.as_bytes()) {
        path.clear();
    }
    path.push(given);
    variables.into_iter().map(|(name, text)| (name, text.into())).chain([("PATH", path)]).collect()
}

pub(crate) fn for_script(launch: &Launch) -> Variables {
    let Some(dialect) = &launch.resources.slurm else { return Vec::new() };
    let mut variables = job_variables(&launch.layout, dialect);
    // `mpirun` starts this many ranks per node, which on whole nodes should be one for every CPU.
    if launch.resources.tasks.is_none() {
        let task_capacity =
            launch.layout.shares.iter().map(|it| it.cpus / launch.layout.cpus_per_task.max(1));
        variables
            .push(("SLURM_TASKS_PER_NODE", format_counts(task_capacity.map(|tasks| tasks.max(1)))));
    }
    // The submitting command could not know how many tasks a range of nodes would give.
    if let Some(tasks) = launch.resources.node_range.and(launch.resources.tasks) {
        variables.extend(["SLURM_NTASKS", "SLURM_NPROCS"].map(|name| (name, tasks.to_string())));
    }
    let firsts = ["SLURM_PROCID", "SLURM_LOCALID", "SLURM_NODEID", "SLURM_GTIDS"];
    variables.extend(firsts.map(|name| (name, "0".into())));
    variables.push(("SLURM_CPUS_ON_NODE", launch.own_share().cpus.to_string()));
    variables
}

/// One node's part of a step.
pub(crate) struct StepNode {
    pub(crate) share: usize,
    pub(crate) tasks: u32,
    /// The step's CPUs on the node. Zero means all that the job has there.
    pub(crate) cpus: u32,
}

/// The variables for a step's tasks on one of its nodes.
pub(crate) fn for_step(
    layout: &Layout,
    dialect: &SlurmCompat,
    step: u64,
    parts: &[StepNode],
    place: usize,
) -> Variables {
    let own = &parts[place];
    let share = &layout.shares[parts[place].share];
    let first_rank: u32 = parts[..place].iter().map(|part| part.tasks).sum();
    let size = parts.iter().map(|part| part.tasks).sum::<u32>().to_string();
    let each = format_counts(parts.iter().map(|part| part.tasks));
    let mut variables = job_variables(layout, dialect);
    variables.extend([
        ("SLURMD_NODENAME", share.node.to_string()),
        ("SLURM_NODEID", place.to_string()),
        ("SLURM_GTIDS", joined(first_rank..first_rank + own.tasks)),
        ("SLURM_CPUS_ON_NODE", if own.cpus > 0 { own.cpus } else { share.cpus }.to_string()),
        (
            "SLURM_STEP_NODELIST",
            hosts::fold(parts.iter().map(|part| &layout.shares[part.share].node)),
        ),
        ("SLURM_LAUNCH_NODE_IPADDR", super::host(layout, 0).into()),
    ]);
    for (names, value) in [
        (&["SLURM_STEP_ID", "SLURM_STEPID"][..], step.to_string()),
        (&["SLURM_STEP_NUM_NODES", "SLURM_NNODES"], parts.len().to_string()),
        (&["SLURM_STEP_NUM_TASKS", "SLURM_NTASKS", "SLURM_NPROCS"], size),
        (&["SLURM_STEP_TASKS_PER_NODE", "SLURM_TASKS_PER_NODE"], each),
    ] {
        variables.extend(names.iter().map(|&name| (name, value.clone())));
    }
    variables
}
