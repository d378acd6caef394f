//! Builds a job from the submitter's shell and submits it.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::path::Path;

use anthill_protocol::api::dry_run::DryRunView;
use anthill_protocol::api::view::JobView;
use anthill_protocol::job::pattern::{self, PatternVars};
use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::rpc::request::Request;
use anthill_protocol::rpc::validation;
use anthill_protocol::{JobId, RandomId};
use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, access};

use super::options::{JobOptions, SubmitOptions};
use super::relay;
use crate::client::Client;
use crate::terminal::output::note;

/// Submits a batch job, which outlives this command.
pub async fn submit_batch(
    client: &Client,
    options: SubmitOptions,
    program: Program,
) -> Result<Box<JobView>> {
    // If an `anthill run` started the cluster temporarily, make it stay up, because the queued job
    // may outlast that command.
    let temporary_cluster = || client.local().filter(|cluster| cluster.is_temporary());
    let _lock = temporary_cluster()
        .filter(|cluster| cluster.is_ours())
        .map(|cluster| cluster.lock_lifecycle())
        .transpose()?;
    let wants_mail = options.job.mail.is_some();
    let job = submit_job(client, options, program).await?;
    if wants_mail && !job.requested.sends_mail {
        note("anthill: warning: the cluster has no mail server, so no mail will be sent");
    }
    if let Some(cluster) = temporary_cluster() {
        cluster.make_persistent();
        note("The local cluster will now keep running; `anthill down` stops it.");
    }
    Ok(job)
}

/// Returns a program with this process's working directory, umask, environment and resource limits.
pub fn program_from_this_shell(arguments: Vec<OsString>) -> Result<Program> {
    let mask = umask(Mode::all());
    umask(mask);

    Ok(Program {
        arguments,
        dir: std::env::current_dir().context("the current directory cannot be used")?.into(),
        umask: mask.bits(),
        environment: anthill_executor::attempt::environment::own_environment(),
        limits: anthill_executor::os::rlimits::own_limits(),
        ..Program::default()
    })
}

/// Builds the job's specification and sends it to the cluster.
pub async fn submit_job(
    client: &Client,
    options: SubmitOptions,
    program: Program,
) -> Result<Box<JobView>> {
    let spec = job_spec(client, options, program)?.into();
    Ok(client.request(Request::Submit { id: RandomId::generate(), spec }).await?)
}

/// Asks whether the cluster would accept the job, and when it would start.
pub async fn dry_run(
    client: &Client,
    options: SubmitOptions,
    program: Program,
) -> Result<DryRunView> {
    let spec = job_spec(client, options, program)?.into();
    Ok(client.request(Request::DryRun(spec)).await?)
}

fn job_spec(client: &Client, options: SubmitOptions, mut program: Program) -> Result<JobSpec> {
    let mut resources = options.job.resources();
    if let Some(extras) = &options.slurm {
        extras.apply_to_resources(&options, &mut resources);
        extras.prepare_new_job(&options, &mut program)?;
    }
    let SubmitOptions { job, array, hold, requeue, no_requeue, .. } = options;
    let JobOptions { name, output, after, .. } = job;
    let is_foreground = program.foreground.is_some();
    let own_cluster = client.local().filter(|cluster| cluster.is_ours() && cluster.exists());
    program.output = match (output, own_cluster) {
        (Some(output), _) => Some(output),
        _ if is_foreground && resources.slurm.is_some() => None,
        _ if is_foreground && relay::is_all_on_terminal() => None,
        (None, Some(cluster)) => {
            let logs = cluster.subdir("logs")?;
            Some(format!("{}/%j.out", logs.to_string_lossy().replace('%', "%%")))
        }
        (None, None) => (!is_foreground).then(|| "anthill-%j.out".into()),
    };
    let name = name.filter(|name| !name.trim().is_empty());
    let name = name.unwrap_or_else(|| default_name(&program));
    let first = array.as_ref().and_then(|array| array.indexes.first());
    let task = JobId::new(0).task(*first.unwrap_or(&0));
    let pattern_vars = PatternVars {
        slurm: resources.slurm.as_deref(),
        name: &name,
        ..PatternVars::for_job(task)
    };
    let has_dependency = after.iter().any(|list| !list.is_empty());
    for path in program.output.iter().chain(&program.errors) {
        let dir = path.rsplit_once('/').map_or("", |(dir, _)| dir);
        let log = Path::new(&program.dir).join(pattern_vars.expand(path));
        // A directory named after the node or the user is known only when the job starts, so it
        // cannot be checked here.
        if resources.slurm.is_none() {
            check_log(&log, has_dependency)?;
        } else if !pattern::has_placeholder(dir, "Nu") {
            check_slurm_log(&log, Path::new(&program.dir), has_dependency)?;
        }
    }
    // On a temporary cluster, foreground jobs share CPUs. The user did not mean to queue them, and
    // a pipeline of them would deadlock if one had to wait for another's CPUs.
    let is_unqueued = is_foreground && client.local().is_some_and(|cluster| cluster.is_temporary());
    resources.shares_cpus = is_unqueued && resources.cpus.is_none() && !resources.is_parallel();
    resources.requeue =
        if is_foreground || no_requeue { Some(false) } else { requeue.then_some(true) };
    Ok(JobSpec {
        name,
        resources,
        program: program.into(),
        after: after.concat(),
        array,
        is_held: hold,
    })
}

fn default_name(program: &Program) -> String {
    let first = program.arguments.first().map(|word| word.to_string_lossy()).unwrap_or_default();
    let name = if program.script.is_some() {
        first.rsplit('/').next().unwrap_or_default()
    } else {
        anthill_protocol::job::program_name(&first)
    };
    if name.is_empty() { "job".into() } else { name.into() }
}

/// Checks the pattern of a waiting job's new log, and returns it as an absolute path, since the job
/// may have another working directory than this process.
pub fn check_new_log(pattern: &str, job: JobId) -> Result<String> {
    let dir = std::env::current_dir().context("the current directory cannot be used")?;
    let pattern = Path::new(&dir.to_string_lossy().replace('%', "%%")).join(pattern);
    let pattern = pattern.to_string_lossy().into_owned();
    check_log(Path::new(&PatternVars::for_job(job).expand(&pattern)), false)?;
    Ok(pattern)
}

/// Checks that the log can be written, so that the job is rejected now instead of failing after its
/// wait in the queue.
fn check_log(path: &Path, has_dependency: bool) -> Result<()> {
    validation::log_path(path)?;
    let dir = path.parent().unwrap_or(path);
    let is_missing = dir.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    // The job that this one depends on may create the directory.
    if is_missing && has_dependency {
        return Ok(());
    }
    ensure!(
        dir.is_dir(),
        "the directory {} does not exist, so create it or choose another --output",
        dir.display()
    );
    ensure!(!path.is_dir(), "{} is a directory, so give --output a file's name", path.display());
    let target = if path.exists() { path } else { dir };
    ensure!(
        access(target, AccessFlags::W_OK).is_ok(),
        "you cannot write to {}, so choose another --output",
        target.display()
    );
    Ok(())
}

/// Checks the log of a job written for Slurm. Its missing directories will be created, but its
/// working directory will not.
fn check_slurm_log(path: &Path, working_dir: &Path, has_dependency: bool) -> Result<()> {
    validation::log_path(path)?;
    let first_missing = path.ancestors().take_while(|it| !it.exists()).last();
    let is_created = !has_dependency && working_dir.is_dir();
    check_log(first_missing.filter(|_| is_created).unwrap_or(path), has_dependency)
}

/// Returns the user's `$SHELL`, or else `/bin/sh`.
pub fn user_shell() -> std::ffi::OsString {
    std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())
}
