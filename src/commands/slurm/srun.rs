//! `srun`: a step inside a job or an allocation, and otherwise a job in the foreground.

use std::ffi::OsString;
use std::process::ExitCode;

use anthill_agent::JobDir;
use anthill_agent::step::{Route, Srun, Want};
use anthill_protocol::JobId;
use anthill_protocol::launch::Layout;
use anthill_protocol::request::Request;
use anthill_protocol::slurm::{Dialect, MPI_DAEMONS};
use anthill_protocol::view::JobView;
use anyhow::{Context, Result, ensure};

use super::getopt::{self, Misuse, Table};
use super::options::{
    IGNORED, IGNORED_BY_SRUN, OF_A_JOB, OF_FILES, OF_SRUN, REFUSED, VARIABLES_OF_JOBS,
    VARIABLES_OF_STEPS,
};
use super::own_name;
use super::wish::Wish;
use crate::cli::job::StepOptions;
use crate::client::Client;
use crate::commands::run::foreground;
use crate::commands::step::{self, Errand, Role};
use crate::commands::submit;
use crate::output::note;

const TABLES: (&Table, &Table) =
    (&[OF_A_JOB, OF_FILES, OF_SRUN], &[IGNORED, IGNORED_BY_SRUN, REFUSED]);
/// The later of each pair wins.
const INHERITED: [(&str, &str); 4] = [
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SRUN_EXPORT_ENV", "export"),
];
/// A step has what its job has.
const OF_JOBS_ONLY: &str = "account begin comment constraint cpus-per-gpu dependency hold job-name \
    mail-type mail-user mem mem-per-cpu mem-per-gpu nice ntasks-per-gpu partition reservation signal";

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// The job that this is a step of, if any.
async fn route(client: &Client, wish: &Wish) -> Result<Option<Route>> {
    let named = wish.get("jobid").map(|option| option.read(str::parse::<JobId>)).transpose()?;
    if let Some(route) = JobDir::current().map(Route::from_inside).transpose()?
        && named.is_none_or(|id| id == route.job() || id == route.job().submission())
    {
        return Ok(Some(route));
    }
    let Some(id) = named.or(variable("SLURM_JOB_ID")) else { return Ok(None) };
    let job: Box<JobView> = client.ask(Request::Record(id)).await?;
    ensure!(!job.state.is_finished(), "job {id} has ended; leave its shell, or unset SLURM_JOB_ID");
    let layout = client.ask::<Option<Layout>>(Request::Attach(id)).await?;
    let layout = layout.with_context(|| format!("job {id} has yet to start, or is a batch job on one node, which takes steps only from its script"))?;
    Ok(Some(Route::as_guest(layout)?))
}

/// With no size of its own, a step has its job's layout.
fn want(wish: &Wish, layout: &Layout) -> Result<Want, Misuse> {
    let ((mut nodes, mut tasks, cpus), shares) = (wish.shape()?, &layout.shares);
    let (all_nodes, all_tasks) =
        (shares.len() as u32, shares.iter().map(|one| one.tasks).sum::<u32>());
    let (mut on, not_on) = (wish.hosts("nodelist")?, wish.hosts("exclude")?);
    if let Some(option) = wish.get("exclude") {
        if !on.is_disjoint(&not_on) {
            return Err(option.fault("--nodelist names one of these too"));
        } else if on.is_empty() {
            on = shares
                .iter()
                .map(|one| one.node.clone())
                .filter(|it| !not_on.contains(it))
                .collect();
        }
        if on.is_empty() {
            return Err(option.fault("that leaves none of the job's nodes"));
        }
    }
    let usable = if on.is_empty() { all_nodes } else { on.len() as u32 };
    let each = wish.count("ntasks-per-node tasks-per-node")?;
    if wish.get("nodes nodelist ntasks").is_none() {
        (nodes, tasks) = (each.and(Some(usable)), each.map(|each| each.saturating_mul(usable)));
        // The script may have changed it.
        tasks = tasks.or(variable("SLURM_NTASKS").filter(|&count| count > 0 && count != all_tasks));
    } else if tasks.is_none()
        && (nodes != Some(all_nodes) || variable::<u32>("SLURM_NTASKS").is_none())
    {
        tasks =
            nodes.map(|nodes| nodes.saturating_mul(variable("SLURM_NTASKS_PER_NODE").unwrap_or(1)));
    }
    let is_exact = wish.get("exact exclusive").is_some() && wish.get("whole").is_none();
    let is_whole_job = tasks.is_none_or(|tasks| tasks == all_tasks)
        && nodes.unwrap_or(usable) == all_nodes
        && cpus.is_none_or(|cpus| cpus == layout.cpus_per_task);
    let overlaps = wish.get("overlap overcommit").is_some();
    if is_whole_job && each.is_none() {
        return Ok(Want { overlaps, ..Want::default() });
    }
    // Slurm spreads tasks over all the nodes, which needs the same room on each.
    let is_even = shares.iter().all(|one| one.cpus == shares[0].cpus);
    nodes = nodes.or(tasks.filter(|_| is_even).map(|tasks| tasks.min(usable)));
    Ok(Want { nodes, tasks, cpus, on, overlaps, spreads: !is_exact })
}

fn check(wish: &Wish, is_daemon: bool) -> Result<(), Misuse> {
    if let Some(option) =
        wish.get("mpi").filter(|it| !["none", "pmi", "pmi1", "pmi2"].contains(&it.text()))
    {
        wish.warn(
            option,
            "tasks get PMI-1, which suits MPICH; start Open MPI's programs with mpirun",
        );
    }
    let is_ours = |kind: String| ["q", "quiet", "cores", "threads", "rank"].contains(&&*kind);
    if let Some(option) =
        wish.get("cpu-bind cpu_bind").filter(|it| !is_daemon && !it.list().all(is_ours))
    {
        wish.warn(option, "each task is always bound to its own CPUs");
    }
    if let Some(option) = wish.get("label").filter(|_| {
        wish.get("output").is_some_and(|it| anthill_agent::step::is_scattered(it.text()))
    }) {
        wish.warn(option, "a task's own file has no labels");
    }
    match wish.get("input") {
        Some(option)
            if option.text() != "0"
                && (option.text() == "all"
                    || option.text().parse::<u32>().is_ok()
                    || option.text().contains('%')) =>
        {
            Err(option.fault("only the first task has input"))
        }
        _ => Ok(()),
    }
}

pub(super) async fn run(client: &Client, words: Vec<OsString>) -> Result<ExitCode> {
    let (typed, command) = getopt::read(TABLES, words, true, "")?;
    let name = command.first().context(Misuse("no command was given".into()))?;
    let name = anthill_protocol::job::program_name(&name.to_string_lossy()).to_owned();
    let is_inside = JobDir::current().is_some() || std::env::var_os("SLURM_JOB_ID").is_some();
    ensure!(
        !command
            .windows(2)
            .any(|pair| pair[0] == ":" && pair[1].as_encoded_bytes().starts_with(b"-")),
        Misuse("Anthill has no heterogeneous jobs, whose parts a colon separates".into())
    );
    let variables =
        format!("{VARIABLES_OF_STEPS} {}", if is_inside { "" } else { VARIABLES_OF_JOBS });
    let inherited = getopt::from_variables(&INHERITED)
        .chain(getopt::from_prefixed(TABLES, "SLURM_", &variables));
    let wish = Wish::new("srun", inherited.chain(typed).collect(), OF_SRUN)?;
    let role = match wish.get("pty") {
        Some(_) => Role::Shell,
        None if MPI_DAEMONS.contains(&&*name) || wish.get("external-launcher").is_some() => {
            Role::Daemons
        }
        None => Role::Tasks,
    };
    check(&wish, role == Role::Daemons)?;
    let (output, mut extras) = wish.files()?;
    extras.input.take_if(|input| input == "0");
    // Where output has a file, errors go there too.
    extras.errors = extras.errors.or(output.clone());
    let srun = Srun {
        dialect: Dialect { last_index: variable("SLURM_ARRAY_TASK_MAX"), ..Dialect::default() },
        job_name: variable("SLURM_JOB_NAME").or(wish.text("job-name")).unwrap_or(name.clone()),
        user: variable("SLURM_JOB_USER").unwrap_or_else(own_name),
    };
    let options = StepOptions {
        label: wish.get("label").is_some(),
        keep_going: wish.get("kill-on-bad-exit").is_none_or(|option| option.text() == "0"),
        overlap: false,
    };
    let mut errand =
        Errand { program: submit::as_from_this_shell(command)?, options, role, srun: Some(srun) };
    errand.program.output = output;

    let Some(route) = route(client, &wish).await? else {
        let mut options = wish.job(client, &name).await?;
        let job = options.slurm.get_or_insert_default();
        (job.errors, job.input) = (extras.errors, extras.input);
        job.clone().dress(&options, &mut errand.program)?;
        options
            .slurm
            .iter_mut()
            .for_each(|job| (job.errors, job.input, job.folder) = Default::default());
        options.job.output = None;
        return foreground(client, options, errand).await;
    };
    for option in OF_JOBS_ONLY.split_whitespace().filter_map(|name| wish.get(name)) {
        wish.warn(option, "a step has what its job has, so this is ignored");
    }
    if let Some((option, count, _)) = wish.gpus()? {
        let on_node = match JobDir::current() {
            Some(_) => {
                variable::<String>("ANTHILL_GPUS").map_or(0, |ids| ids.split(',').count() as u32)
            }
            None => client.ask::<Box<JobView>>(Request::Record(route.job())).await?.requested.gpus,
        };
        ensure!(on_node > 0, option.fault("the step's job has no GPUs"));
        let is_all =
            [1, route.layout().shares.len() as u32].iter().any(|nodes| count == on_node * nodes);
        if option.name == "gpus-per-task" && count < on_node {
            wish.warn(
                option,
                "each task sees all of the job's GPUs on its node; choose by SLURM_LOCALID",
            );
        } else if !is_all {
            return Err(option
                .fault("a step has all of its job's GPUs; pick some with CUDA_VISIBLE_DEVICES")
                .into());
        }
    }
    extras.settle(&mut errand.program)?;
    if let Some(cpus) = wish.count("cpus-per-task")? {
        errand.program.environment.push(("SLURM_CPUS_PER_TASK".into(), cpus.to_string().into()));
    }
    let ending =
        step::conduct(&route, errand, want(&wish, route.layout())?, wish.time_seconds()?, None)
            .await?;
    ending.reason.into_iter().for_each(|reason| note(format_args!("srun: error: {reason}")));
    Ok(ExitCode::from(ending.exit_code as u8))
}
