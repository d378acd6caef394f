//! `submit`, and the making of a job from the submitter's shell.

use std::ffi::OsString;
use std::io::{ErrorKind, IsTerminal};
use std::path::Path;

use anthill_protocol::job::{JobSpec, Program};
use anthill_protocol::pattern::{self, Blanks};
use anthill_protocol::request::Request;
use anthill_protocol::view::JobView;
use anthill_protocol::{JobId, RandomId, validation};
use anyhow::{Context, Result, ensure};
use nix::sys::stat::{Mode, umask};
use nix::unistd::{AccessFlags, access};

use super::script::Script;
use super::{relay, slurm};
use crate::cli::job::{JobOptions, SubmitOptions};
use crate::client::Client;
use crate::output::{self, Format, note};

pub(super) async fn submit(
    client: &Client,
    mut options: SubmitOptions,
    script: Vec<OsString>,
    command: Vec<OsString>,
    format: Format,
) -> Result<()> {
    let file = script.first().map(|path| Script::read(Path::new(path))).transpose()?;
    if let Some(file) = &file {
        options = options.or(file.own_directives()?);
        options = options.or(slurm::directed(client, file).await?.unwrap_or_default());
    }
    let program = Program {
        script: file.map(|file| file.text.into()),
        ..as_from_this_shell([script, command].concat())?
    };
    let job = enqueue(client, options, program).await?;
    if std::io::stdout().is_terminal() && job.array.is_none() {
        note(format_args!(
            "Queued. Follow it with `anthill logs -f {0}` or `anthill open {0}`.",
            job.id
        ));
    }
    match format {
        Format::Json => output::json(&job),
        _ => output::single(format, "id", job.id),
    }
}

/// For a job that this command does not stay with.
pub(super) async fn enqueue(
    client: &Client,
    options: SubmitOptions,
    program: Program,
) -> Result<Box<JobView>> {
    // A queued job needs the cluster for longer than any `run` that started it.
    let borrowed = || client.local().filter(|cluster| cluster.is_borrowed());
    let _turn = borrowed()
        .filter(|cluster| cluster.is_ours())
        .map(|cluster| cluster.take_turn())
        .transpose()?;
    let wants_mail = options.job.mail.is_some();
    let job = queue(client, options, program).await?;
    if wants_mail && !job.requested.sends_mail {
        note("anthill: warning: the cluster has no mail server, so no mail will be sent");
    }
    if let Some(cluster) = borrowed() {
        cluster.keep();
        note("The local cluster will now keep running; `anthill down` stops it.");
    }
    Ok(job)
}

/// A program with our folder, umask, environment and limits.
pub(super) fn as_from_this_shell(arguments: Vec<OsString>) -> Result<Program> {
    let mask = umask(Mode::all());
    umask(mask);

    Ok(Program {
        arguments,
        folder: std::env::current_dir().context("the current folder cannot be used")?.into(),
        umask: mask.bits(),
        environment: anthill_agent::own_environment(),
        limits: anthill_agent::own_limits(),
        ..Program::default()
    })
}

pub(super) async fn queue(
    client: &Client,
    options: SubmitOptions,
    mut program: Program,
) -> Result<Box<JobView>> {
    let mut resources = options.job.resources();
    if let Some(extras) = &options.slurm {
        extras.ask_for(&options, &mut resources);
        extras.dress(&options, &mut program)?;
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
            let logs = cluster.subfolder("logs")?;
            Some(format!("{}/%j.out", logs.to_string_lossy().replace('%', "%%")))
        }
        (None, None) => (!is_foreground).then(|| "anthill-%j.out".into()),
    };
    let name = name.filter(|name| !name.trim().is_empty());
    let name = name.unwrap_or_else(|| default_name(&program));
    let first = array.as_ref().and_then(|array| array.indexes.first());
    let task = JobId::new(0).task(*first.unwrap_or(&0));
    let blanks = Blanks { slurm: resources.slurm.as_deref(), name: &name, ..Blanks::of(task) };
    let has_dependency = after.iter().any(|list| !list.is_empty());
    for path in program.output.iter().chain(&program.errors) {
        let folder = path.rsplit_once('/').map_or("", |(folder, _)| folder);
        // A folder that is named for the node or the user is known only when the job starts.
        if resources.slurm.is_none() || !pattern::has_any(folder, "Nu") {
            check_log(&Path::new(&program.folder).join(blanks.fill(path)), has_dependency)?;
        }
    }
    // Nobody meant to queue these, and a pipeline of them would deadlock.
    let is_unqueued = is_foreground && client.local().is_some_and(|cluster| cluster.is_borrowed());
    resources.shares_cpus = is_unqueued && resources.cpus.is_none() && !resources.is_parallel();
    resources.requeue =
        if is_foreground || no_requeue { Some(false) } else { requeue.then_some(true) };
    let spec = JobSpec {
        name,
        resources,
        program: program.into(),
        after: after.concat(),
        array,
        is_held: hold,
    };
    Ok(client.ask(Request::Submit { id: RandomId::generate(), spec: spec.into() }).await?)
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

/// Better refused now than failed after a wait in the queue.
fn check_log(path: &Path, has_dependency: bool) -> Result<()> {
    validation::log_path(path)?;
    let folder = path.parent().unwrap_or(path);
    let is_missing = folder.metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound);
    // The job that this one waits for may create the folder.
    if is_missing && has_dependency {
        return Ok(());
    }
    ensure!(
        folder.is_dir(),
        "the folder {} does not exist, so create it or choose another --output",
        folder.display()
    );
    ensure!(!path.is_dir(), "{} is a folder, so give --output a file's name", path.display());
    let target = if path.exists() { path } else { folder };
    ensure!(
        access(target, AccessFlags::W_OK).is_ok(),
        "you cannot write to {}, so choose another --output",
        target.display()
    );
    Ok(())
}
