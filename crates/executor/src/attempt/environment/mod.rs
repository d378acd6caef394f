//! The environment variables that describe a job's allocation to the job, and to `mpirun` inside
//! it.

pub(crate) mod slurm;

use std::ffi::{OsStr, OsString};

use anthill_protocol::ids::hosts;
use anthill_protocol::job::launch::Layout;

use super::attempt_dir::AttemptSpec;
use super::job_dir::{self, JobDir, MPICH_HOSTS, OPEN_MPI_HOSTS, REMOTE_SHELL};

pub(crate) const TAG: &str = "ANTHILL_ATTEMPT_TAG";
pub(crate) const CPUS: &str = "ANTHILL_CPUS";
pub(crate) const CUDA: &str = "CUDA_VISIBLE_DEVICES";
/// The variable that holds a copy of the job's original `CUDA_VISIBLE_DEVICES`. A step compares the
/// two to tell whether the script has changed it.
const CUDA_AS_GIVEN: &str = "ANTHILL_GPUS_VISIBLE";
pub(crate) const STEP: &str = "ANTHILL_STEP";

type Variables = Vec<(&'static str, OsString)>;

/// Variables specific to one job, node or task, which a job or step started from inside a job does
/// not inherit. The same goes for any variable that starts with `ANTHILL_` and one of the
/// [`TASK_VARIABLE_PREFIXES`].
const NOT_INHERITED: &[&str] = &[
    "TMPDIR",
    CUDA,
    "PMI_FD",
    "PMI_RANK",
    "PMI_SIZE",
    "PMIX_NAMESPACE",
    "PMIX_RANK",
    "PMIX_HOSTNAME",
    "PMIX_SECURITY_MODE",
    "PMIX_GDS_MODULE",
    "PMIX_BFROP_BUFFER_TYPE",
    "OMPI_MCA_schizo",
    "MPIR_CVAR_PMI_VERSION",
    "HYDRA_LAUNCHER",
    "HYDRA_LAUNCHER_EXEC",
    "HYDRA_HOST_FILE",
    "OMPI_MCA_plm_rsh_agent",
    "OMPI_MCA_orte_default_hostfile",
    "PRTE_MCA_plm_ssh_agent",
    "PRTE_MCA_prte_default_hostfile",
];
const TASK_VARIABLE_PREFIXES: [&str; 10] = [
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

/// This process's environment, to be passed on to a job or a step.
pub fn own_environment() -> Vec<(OsString, OsString)> {
    let is_in_job = JobDir::current().is_some();
    let is_ours = |name: &str| {
        let own = name.strip_prefix("ANTHILL_");
        NOT_INHERITED.contains(&name)
            || name.starts_with("PMIX_SERVER_URI")
            || own.is_some_and(|own| {
                TASK_VARIABLE_PREFIXES.iter().any(|start| own.starts_with(start))
            })
    };
    // The token is never passed on, since a job may run on a workstation whose owner could read it.
    let is_excluded =
        |name: &OsStr| name == "ANTHILL_TOKEN" || is_in_job && name.to_str().is_some_and(is_ours);
    std::env::vars_os().filter(|(name, _)| !is_excluded(name)).collect()
}

/// The script's own value of `CUDA_VISIBLE_DEVICES`, if it has changed it for a step.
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

/// The variables that both the job and the prolog and epilog get.
pub(crate) fn for_attempt(AttemptSpec { launch, grant, .. }: &AttemptSpec) -> Variables {
    let layout = &launch.layout;
    let attempt = launch.attempt();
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
        // The port is below the kernel's ephemeral range, and differs between jobs that are
        // submitted close together.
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

/// The variables for every process of a job. `hides_gpus` says whether the job is denied access to
/// the node's other GPUs.
pub(crate) fn for_job(spec: &AttemptSpec, hides_gpus: bool) -> Variables {
    let AttemptSpec { launch, grant, node_resources, .. } = spec;
    let mut variables = for_attempt(spec);
    variables.extend([
        ("ANTHILL_JOB_NAME", launch.name.clone().into()),
        (TAG, node_resources.tag.clone().into()),
        (job_dir::JOB_DIR_VARIABLE, node_resources.dir.0.clone().into()),
        ("ANTHILL_METRICS_FILE", node_resources.dir.metrics().into()),
        ("TMPDIR", node_resources.temporary.clone().into()),
    ]);
    if !(grant.gpus.is_empty() && grant.others_gpus.is_empty()) {
        // CUDA numbers only the GPUs that it can open, so when other GPUs are hidden, the job's own
        // are numbered from 0.
        let ids = grant.gpus.iter().enumerate().map(|(n, gpu)| match gpu.id.parse::<u32>() {
            Ok(_) if hides_gpus => n.to_string(),
            _ => gpu.id.clone(),
        });
        let ids = joined(ids);
        variables.extend([CUDA, CUDA_AS_GIVEN].map(|name| (name, (&ids).into())));
    }
    // A job with Slurm's variables needs none of these, since `mpirun` then launches through
    // `srun`.
    if launch.resources.is_parallel() && launch.resources.slurm.is_none() {
        let [shell, open_mpi, mpich] = [REMOTE_SHELL, OPEN_MPI_HOSTS, MPICH_HOSTS]
            .map(|file| node_resources.dir.0.join(file).into_os_string());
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

/// Variables that the job's own environment may override.
pub(crate) fn defaults(spec: &AttemptSpec) -> Variables {
    let mut defaults = Variables::new();
    if spec.launch.resources.is_parallel() {
        // The remote shell passes the environment on. MPICH would otherwise overwrite it with the
        // first node's.
        defaults.push(("HYDRA_ENV", "none".into()));
        // Make `mpirun` start Open MPI's daemon on every node itself. Otherwise those daemons would
        // start one another, using the path that Anthill's stand-in for `ssh` has on the first
        // node.
        defaults.extend(
            ["OMPI_MCA_plm_rsh_no_tree_spawn", "PRTE_MCA_plm_ssh_no_tree_spawn"]
                .map(|name| (name, "1".into())),
        );
        // Disable binding, or Open MPI would bind each rank to one core, counting from the
        // machine's first.
        defaults.extend(
            ["OMPI_MCA_hwloc_base_binding_policy", "PRTE_MCA_hwloc_default_binding_policy"]
                .map(|name| (name, "none".into())),
        );
    }
    if spec.launch.layout.shares.len() > 1 && spec.listen.is_loopback() {
        // Use TCP: Open MPI names shared memory after the host, which all nodes of a local cluster
        // share.
        defaults.push(("OMPI_MCA_btl", "self,tcp".into()));
        let interfaces =
            ["OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_oob_tcp_if_include", "HYDRA_IFACE"];
        defaults.extend(interfaces.map(|name| (name, "lo".into())));
    }
    defaults
}
