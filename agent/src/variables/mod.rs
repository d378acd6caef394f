//! The environment variables that tell a job, and `mpirun` in it, what it has.

pub(crate) mod slurm;

use std::ffi::{OsStr, OsString};

use anthill_protocol::hosts;
use anthill_protocol::launch::Layout;

use crate::attempt_dir::Brief;
use crate::job_dir::{self, JobDir, MPICH_HOSTS, OPEN_MPI_HOSTS, REMOTE_SHELL};

pub(crate) const TAG: &str = "ANTHILL_ATTEMPT_TAG";
pub(crate) const CPUS: &str = "ANTHILL_CPUS";
pub(crate) const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// What the job was given as that, by which a step can tell that the script has changed it.
const CUDA_AS_GIVEN: &str = "ANTHILL_GPUS_VISIBLE";
pub(crate) const STEP: &str = "ANTHILL_STEP";

type Variables = Vec<(&'static str, OsString)>;

/// Those that are true of one job, one node or one task, besides most that begin with `ANTHILL_`.
const NOT_INHERITED: [&str; 12] = [
    "TMPDIR",
    CUDA,
    "PMI_FD",
    "PMI_RANK",
    "PMI_SIZE",
    "HYDRA_LAUNCHER",
    "HYDRA_LAUNCHER_EXEC",
    "HYDRA_HOST_FILE",
    "OMPI_MCA_plm_rsh_agent",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_plm_ssh_agent",
    "PRTE_MCA_prte_default_hostfile",
];
const OF_A_TASK: [&str; 10] = [
    "METRICS_FILE",
    "RESERVATION",
    "STEP",
    "RANK",
    "SIZE",
    "LOCAL_RANK",
    "LOCAL_SIZE",
    "NODE_RANK",
    "GPUS",
    "ARRAY_",
];

/// This process's environment, for a job or a step to take along.
pub fn own_environment() -> Vec<(OsString, OsString)> {
    let is_in_job = JobDir::current().is_some();
    let is_ours = |name: &str| {
        let own = name.strip_prefix("ANTHILL_");
        NOT_INHERITED.contains(&name)
            || own.is_some_and(|own| OF_A_TASK.iter().any(|start| own.starts_with(start)))
    };
    // A job may run on a workstation, whose owner could read the token.
    let stays =
        |name: &OsStr| name == "ANTHILL_TOKEN" || is_in_job && name.to_str().is_some_and(is_ours);
    std::env::vars_os().filter(|(name, _)| !stays(name)).collect()
}

/// The GPUs that the script has picked for a step, if it has.
pub(crate) fn picked_gpus() -> Option<(OsString, OsString)> {
    let picked = std::env::var_os(CUDA).filter(|_| JobDir::current().is_some())?;
    (Some(&picked) != std::env::var_os(CUDA_AS_GIVEN).as_ref()).then(|| (CUDA.into(), picked))
}

fn joined(items: impl Iterator<Item = impl ToString>) -> String {
    items.map(|item| item.to_string()).collect::<Vec<_>>().join(",")
}

pub(crate) fn host(layout: &Layout, share: usize) -> &str {
    layout.addresses.get(share).map_or("127.0.0.1", |address| &address.host)
}

/// What a prolog gets too.
pub(crate) fn of_attempt(Brief { launch, grant, .. }: &Brief) -> Variables {
    let (layout, attempt) = (&launch.layout, launch.attempt());
    let mut variables = vec![
        ("ANTHILL_JOB_ID", attempt.job.to_string()),
        ("ANTHILL_ATTEMPT", attempt.number.to_string()),
        ("ANTHILL_USER", launch.user.name.clone()),
        ("ANTHILL_PARTITION", launch.resources.partition.clone()),
        ("ANTHILL_ACCOUNT", launch.resources.account.clone()),
        ("ANTHILL_NODE", launch.own_share().node.to_string()),
        ("ANTHILL_NODES", hosts::fold(layout.shares.iter().map(|share| &share.node))),
        ("ANTHILL_NODE_COUNT", layout.shares.len().to_string()),
        ("ANTHILL_TASKS", launch.resources.counted_tasks().to_string()),
        (
            CPUS,
            layout
                .cpus_per_task
                .max(launch.own_share().cpus / launch.own_share().tasks.max(1))
                .to_string(),
        ),
        ("ANTHILL_FIRST_NODE", layout.shares[0].node.to_string()),
        ("ANTHILL_FIRST_ADDRESS", host(layout, 0).into()),
        // Below the ports that the kernel hands out, and apart for jobs that are close in time.
        (
            "ANTHILL_PORT",
            (20_000
                + (attempt.job.number() * 37 + u64::from(attempt.job.index().unwrap_or(0)))
                    % 10_000)
                .to_string(),
        ),
    ];
    if let Some(index) = attempt.job.index() {
        variables.push(("ANTHILL_ARRAY_ID", attempt.job.number().to_string()));
        variables.push(("ANTHILL_ARRAY_INDEX", index.to_string()));
    }
    variables
        .extend(launch.resources.reservation.map(|id| ("ANTHILL_RESERVATION", id.to_string())));
    if !grant.gpus.is_empty() {
        variables.push(("ANTHILL_GPUS", joined(grant.gpus.iter().map(|gpu| &gpu.id))));
    }
    variables.into_iter().map(|(name, value)| (name, value.into())).collect()
}

/// `hides_gpus` says whether the job cannot open the node's other GPUs.
pub(crate) fn of_job(brief: &Brief, hides_gpus: bool) -> Variables {
    let Brief { launch, grant, traces, .. } = brief;
    let mut variables = of_attempt(brief);
    variables.extend([
        ("ANTHILL_JOB_NAME", launch.name.clone().into()),
        (TAG, traces.tag.clone().into()),
        (job_dir::VARIABLE, traces.dir.0.clone().into()),
        ("ANTHILL_METRICS_FILE", traces.dir.metrics().into()),
        ("TMPDIR", traces.temporary.clone().into()),
    ]);
    if !(grant.gpus.is_empty() && grant.others_gpus.is_empty()) {
        // CUDA numbers only the GPUs that it can open.
        let ids = grant.gpus.iter().enumerate().map(|(n, gpu)| match gpu.id.parse::<u32>() {
            Ok(_) if hides_gpus => n.to_string(),
            _ => gpu.id.clone(),
        });
        let ids = joined(ids);
        variables.extend([CUDA, CUDA_AS_GIVEN].map(|name| (name, (&ids).into())));
    }
    // With Slurm's variables, `mpirun` goes through `srun`.
    if launch.resources.is_parallel() && launch.resources.slurm.is_none() {
        let [shell, open_mpi, mpich] = [REMOTE_SHELL, OPEN_MPI_HOSTS, MPICH_HOSTS]
            .map(|file| traces.dir.0.join(file).into_os_string());
        variables.extend([
            ("HYDRA_LAUNCHER", "rsh".into()),
            ("HYDRA_LAUNCHER_EXEC", shell.clone()),
            ("HYDRA_HOST_FILE", mpich),
            ("OMPI_MCA_plm_rsh_agent", shell.clone()),
            ("OMPI_MCA_orte_default_hostfile", open_mpi.clone()),
            ("PRTE_MCA_plm_ssh_agent", shell),
            ("PRTE_MCA_prte_default_hostfile", open_mpi),
        ]);
    }
    variables
}

/// Those that a job's own settings override.
pub(crate) fn defaults(brief: &Brief) -> Variables {
    let mut defaults = Variables::new();
    if brief.launch.resources.is_parallel() {
        // The remote shell carries the environment. MPICH would lay the first node's over it.
        defaults.push(("HYDRA_ENV", "none".into()));
        // Otherwise other nodes would run the remote shell by its path on the first.
        defaults.extend(
            ["OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"]
                .map(|name| (name, "1".into())),
        );
        // Open MPI would bind each rank to one core, counting from the machine's first.
        defaults.extend(
            ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"]
                .map(|name| (name, "none".into())),
        );
    }
    if brief.launch.layout.shares.len() > 1 && brief.listen.is_loopback() {
        // Open MPI names shared memory by the host, which a local cluster's nodes have in common.
        defaults.push(("OMPI_MCA_btl", "self,tcp".into()));
        let interfaces =
            ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include", "HYDRA_IFACE"];
        defaults.extend(interfaces.map(|name| (name, "lo".into())));
    }
    defaults
}
