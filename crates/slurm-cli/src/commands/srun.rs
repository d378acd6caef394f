//! `srun`, which runs a step when called inside a job or an allocation, and otherwise a job in the
//! foreground.

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::job::enter;
use anthill_client::job::foreground::run_in_foreground;
use anthill_client::job::options::StepOptions;
use anthill_client::job::step::{self, StepLaunch, StepRole};
use anthill_client::job::submit;
use anthill_client::terminal::output::note;
use anthill_executor::attempt::job_dir::JobDir;
use anthill_executor::step::{JobRoute, SrunContext, StepRequest, StepSettings};
use anthill_protocol::JobId;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::launch::Layout;
use anthill_protocol::job::slurm::{MPI_DAEMONS, SlurmCompat};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::units;
use anyhow::{Context, Result, ensure};

use crate::args::getopt::{self, OptionTable, UsageError};
use crate::args::tables::{
    FILE_OPTIONS, IGNORED, IGNORED_BY_SRUN, JOB_OPTIONS, JOB_VARIABLES, SRUN_OPTIONS,
    STEP_VARIABLES, UNSUPPORTED, UNSUPPORTED_BY_SRUN,
};
use crate::args::translate::JobArgs;
use crate::cluster::current_user_name;

const TABLES: (&OptionTable, &OptionTable) = (
    &[JOB_OPTIONS, FILE_OPTIONS, SRUN_OPTIONS],
    &[IGNORED, IGNORED_BY_SRUN, UNSUPPORTED, UNSUPPORTED_BY_SRUN],
);
/// Environment variables that set options. Where two set the same option, the later one wins.
const INHERITED: [(&str, &str); 8] = [
    ("SRUN_CONTAINER", "container"),
    ("SRUN_ERROR", "error"),
    ("SRUN_INPUT", "input"),
    ("SRUN_OUTPUT", "output"),
    ("SLURM_CPUS_PER_TASK", "cpus-per-task"),
    ("SRUN_CPUS_PER_TASK", "cpus-per-task"),
    ("SLURM_EXPORT_ENV", "export"),
    ("SRUN_EXPORT_ENV", "export"),
];
/// Options that apply only to a new job. A step inherits these from its job.
const JOB_ONLY_OPTIONS: &str = "account licenses qos tmp begin comment constraint cpus-per-gpu dependency extra hold \
    mail-type mail-user mem-per-gpu nice ntasks-per-gpu partition reservation signal";
const MPI_LIST: &str = "MPI plugin types are...\n\tnone\n\tpmi2\n\tpmix\n";

fn variable<T: std::str::FromStr>(name: &str) -> Option<T> {
    std::env::var(name).ok()?.parse().ok()
}

/// Returns the route to the job in which to run a step, or `None` if there is no such job.
async fn route(client: &Client, job_args: &JobArgs) -> Result<Option<JobRoute>> {
    let named = job_args.get("jobid").map(|option| option.read(str::parse::<JobId>)).transpose()?;
    if let Some(route) = JobDir::current().map(JobRoute::from_inside).transpose()?
        && named.is_none_or(|id| id == route.job() || id == route.job().submission())
    {
        return Ok(Some(route));
    }
    let Some(id) = named.or(variable("SLURM_JOB_ID")) else { return Ok(None) };
    let job: Box<JobView> = client.request(Request::Record(id)).await?;
    ensure!(!job.state.is_finished(), "job {id} has ended; leave its shell, or unset SLURM_JOB_ID");
    enter::route_to(client, id).await.map(Some)
}

/// Works out the step's size. A step that gives no size takes its job's layout.
fn step_size(job_args: &JobArgs, layout: &Layout) -> Result<StepRequest, UsageError> {
    let (mut nodes, mut tasks, cpus) = job_args.shape()?;
    let shares = &layout.shares;
    let all_nodes = shares.len() as u32;
    let all_tasks = shares.iter().map(|one| one.tasks).sum::<u32>();
    let mut on = job_args.hosts("nodelist")?;
    let not_on = job_args.hosts("exclude")?;
    if let Some(option) = job_args.get("exclude") {
        if !on.is_disjoint(&not_on) {
            return Err(option.error("one of these nodes is also in --nodelist"));
        } else if on.is_empty() {
            on = shares
                .iter()
                .map(|one| one.node.clone())
                .filter(|it| !not_on.contains(it))
                .collect();
        }
        if on.is_empty() {
            return Err(option.error("this excludes all of the job's nodes"));
        }
    }
    let usable = if on.is_empty() { all_nodes } else { on.len() as u32 };
    if let Some(range) = job_args.node_range(nodes)? {
        let count = range.best_within(usable);
        nodes = Some(count);
        tasks = range.tasks_on(count, tasks);
    }
    let each = job_args.count("ntasks-per-node tasks-per-node")?;
    if job_args.get("nodes nodelist ntasks").is_none() {
        nodes = each.and(Some(usable));
        tasks = each.map(|each| each.saturating_mul(usable));
        // The script may have changed `SLURM_NTASKS`.
        tasks = tasks.or(variable("SLURM_NTASKS").filter(|&count| count > 0 && count != all_tasks));
    } else if tasks.is_none()
        && (nodes != Some(all_nodes) || variable::<u32>("SLURM_NTASKS").is_none())
    {
        tasks =
            nodes.map(|nodes| nodes.saturating_mul(variable("SLURM_NTASKS_PER_NODE").unwrap_or(1)));
    }
    let is_exact = job_args.get("exact exclusive").is_some() && job_args.get("whole").is_none();
    let is_whole_job = tasks.is_none_or(|tasks| tasks == all_tasks)
        && nodes.unwrap_or(usable) == all_nodes
        && cpus.is_none_or(|cpus| cpus == layout.cpus_per_task);
    let overlaps = job_args.get("overlap overcommit").is_some();
    if is_whole_job && each.is_none() {
        return Ok(StepRequest { overlaps, ..StepRequest::default() });
    }
    // Slurm spreads tasks over all the nodes, which is possible only if each has the same number of
    // CPUs.
    let is_even = shares.iter().all(|one| one.cpus == shares[0].cpus);
    nodes = nodes.or(tasks.filter(|_| is_even).map(|tasks| tasks.min(usable)));
    Ok(StepRequest { nodes, tasks, cpus, on, overlaps, spreads: !is_exact })
}

/// Parses a step's memory limit. Zero means all of the job's memory.
fn memory_limit(job_args: &JobArgs, name: &str) -> Result<Option<u64>, UsageError> {
    let is_zero = |text: &str| text.trim().trim_end_matches(char::is_alphabetic) == "0";
    let option = job_args.get(name).filter(|option| !is_zero(option.text()));
    option.map(|option| option.read(units::parse_size)).transpose()
}

fn check_step_options(job_args: &JobArgs, is_daemon: bool) -> Result<(), UsageError> {
    let is_ours = |kind: String| ["q", "quiet", "cores", "threads", "rank"].contains(&&*kind);
    if let Some(option) =
        job_args.get("cpu-bind cpu_bind").filter(|it| !is_daemon && !it.list().all(is_ours))
    {
        job_args.warn(option, "each task is always bound to its own CPUs");
    }
    if let Some(option) = job_args.get("label").filter(|_| {
        job_args
            .get("output")
            .is_some_and(|it| anthill_executor::step::is_per_task_pattern(it.text()))
    }) {
        job_args.warn(option, "output is not labelled when each task writes to its own file");
    }
    match job_args.get("input") {
        Some(option)
            if option.text() != "0"
                && (option.text() == "all"
                    || option.text().parse::<u32>().is_ok()
                    || option.text().contains('%')) =>
        {
            Err(option.error("only the first task receives standard input"))
        }
        _ => Ok(()),
    }
}

pub(crate) async fn run(client: &Client, args: Vec<OsString>) -> Result<ExitCode> {
    let (typed, command) = getopt::read(TABLES, args, true, "")?;
    if typed.iter().any(|option| option.name == "mpi" && option.text() == "list") {
        std::io::stdout().write_all(MPI_LIST.as_bytes())?;
        return Ok(ExitCode::SUCCESS);
    }
    let name = command.first().context(UsageError("no command was given".into()))?;
    let name = anthill_protocol::job::program_name(&name.to_string_lossy()).to_owned();
    let is_inside = JobDir::current().is_some() || std::env::var_os("SLURM_JOB_ID").is_some();
    ensure!(
        !command
            .windows(2)
            .any(|pair| pair[0] == ":" && pair[1].as_encoded_bytes().starts_with(b"-")),
        UsageError("Anthill has no heterogeneous jobs (parts separated by a colon)".into())
    );
    let variables = format!("{STEP_VARIABLES} {}", if is_inside { "" } else { JOB_VARIABLES });
    let inherited = getopt::from_variables(&INHERITED)
        .chain(getopt::from_prefixed(TABLES, "SLURM_", &variables));
    let job_args = JobArgs::new("srun", inherited.chain(typed).collect(), SRUN_OPTIONS)?;
    let role = match job_args.get("pty") {
        Some(_) => StepRole::Shell,
        None if MPI_DAEMONS.contains(&&*name) || job_args.get("external-launcher").is_some() => {
            StepRole::Daemons
        }
        None => StepRole::Tasks,
    };
    check_step_options(&job_args, role == StepRole::Daemons)?;
    let (output, mut extras) = job_args.files()?;
    extras.input.take_if(|input| input == "0");
    // If the output goes to a file, errors go to the same file by default.
    extras.errors = extras.errors.or(output.clone());
    let srun = SrunContext {
        dialect: SlurmCompat {
            last_index: variable("SLURM_ARRAY_TASK_MAX"),
            ..SlurmCompat::default()
        },
        job_name: variable("SLURM_JOB_NAME").or(job_args.text("job-name")).unwrap_or(name.clone()),
        user: variable("SLURM_JOB_USER").unwrap_or_else(current_user_name),
    };
    let options = StepOptions {
        mpi: job_args.get("mpi").map(|option| option.read(str::parse)).transpose()?,
        label: job_args.get("label").is_some(),
        keep_going: job_args.get("kill-on-bad-exit").is_none_or(|option| option.text() == "0"),
        overlap: false,
    };
    let mut launch = StepLaunch {
        program: submit::program_from_this_shell(command)?,
        options,
        role,
        srun: Some(srun),
        settings: StepSettings {
            name: job_args.text("job-name"),
            oom_kills_step: job_args.oom_kills_step()?.unwrap_or(false),
            is_visitor: role == StepRole::Shell && job_args.get("jobid").is_some(),
            ..StepSettings::default()
        },
    };
    launch.program.output = output;

    if job_args.get("test-only").is_some() {
        let mut options = job_args.to_submit_options(client, &name).await?;
        options.job.output = Some("/dev/null".into());
        return super::sbatch::test_only("srun", client, options, launch.program).await;
    }
    let Some(route) = route(client, &job_args).await? else {
        let mut options = job_args.to_submit_options(client, &name).await?;
        let job = options.slurm.get_or_insert_default();
        job.errors = extras.errors;
        job.input = extras.input;
        job.clone().prepare_new_job(&options, &mut launch.program)?;
        if let Some(job) = &mut options.slurm {
            job.errors = None;
            job.input = None;
            job.working_dir = None;
        }
        options.job.output = None;
        return run_in_foreground(client, options, launch).await;
    };
    for option in JOB_ONLY_OPTIONS.split_whitespace().filter_map(|name| job_args.get(name)) {
        job_args.warn(option, "a step inherits this from its job, so it is ignored");
    }
    if let Some((option, count, _)) = job_args.gpus()? {
        let on_node = match JobDir::current() {
            Some(_) => {
                variable::<String>("ANTHILL_GPUS").map_or(0, |ids| ids.split(',').count() as u32)
            }
            None => {
                client.request::<Box<JobView>>(Request::Record(route.job())).await?.requested.gpus
            }
        };
        ensure!(on_node > 0, option.error("the step's job has no GPUs"));
        let is_all =
            [1, route.layout().shares.len() as u32].iter().any(|nodes| count == on_node * nodes);
        if option.name == "gpus-per-task" && count < on_node {
            job_args.warn(
                option,
                "each task sees all of the job's GPUs on its node; choose by SLURM_LOCALID",
            );
        } else if !is_all {
            return Err(option
                .error(
                    "a step always gets all of its job's GPUs; pick some with \
                     CUDA_VISIBLE_DEVICES",
                )
                .into());
        }
    }
    launch.settings.memory_bytes = memory_limit(&job_args, "mem")?;
    launch.settings.memory_per_cpu_bytes = memory_limit(&job_args, "mem-per-cpu")?;
    extras.apply_to_program(&mut launch.program)?;
    if let Some(cpus) = job_args.count("cpus-per-task")? {
        launch.program.environment.push(("SLURM_CPUS_PER_TASK".into(), cpus.to_string().into()));
    }
    let ending = step::run_step(
        &route,
        launch,
        step_size(&job_args, route.layout())?,
        job_args.time_seconds()?,
        None,
    )
    .await?;
    if let Some(reason) = ending.reason {
        note(format_args!("srun: error: {reason}"));
    }
    Ok(ExitCode::from(ending.exit_code as u8))
}
