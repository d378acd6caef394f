//! `salloc`: holds a job while a command runs here, from which `srun` starts steps in it.

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitCode;

use anthill_agent::step::Route;
use anthill_protocol::job::Program;
use anthill_protocol::slurm::job_variables;
use anyhow::{Context, Result, bail};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tokio::process::Command;

use super::getopt::{self, Table};
use super::options::{IGNORED, OF_A_JOB, REFUSED, VARIABLES};
use super::wish::Wish;
use crate::client::Client;
use crate::commands::run::{SUMMARY_PATIENCE, allocate, take_signals};
use crate::commands::submit;
use crate::output::note;

const TABLES: (&Table, &Table) = (&[OF_A_JOB], &[IGNORED, REFUSED]);

pub(super) async fn run(client: &Client, words: Vec<OsString>) -> Result<ExitCode> {
    let (typed, mut command) = getopt::read(TABLES, words, true, "")?;
    let given = getopt::from_prefixed(TABLES, "SALLOC_", VARIABLES);
    let wish = Wish::new("salloc", [given, typed].concat(), "")?;
    let (mut options, is_shell) = (wish.job(client, "interactive").await?, command.is_empty());
    options.job.name.get_or_insert("interactive".into());
    command.extend(is_shell.then(crate::commands::own_shell));
    let mut program = Program {
        environment: std::env::vars_os().collect(),
        ..submit::as_from_this_shell(command)?
    };
    let queued = program.clone();
    options.slurm.clone().unwrap_or_default().dress(&options, &mut program)?;

    let _lease = match client.local() {
        Some(cluster) => cluster.borrow().await?,
        None => None,
    };
    let mut signals = take_signals()?;
    let (job, layout) = allocate(client, options, &queued, &mut signals).await?;
    let Some(layout) = layout else { bail!("job {} ended before it began", job.id) };
    let mut variables = job_variables(&layout, &Default::default());
    variables.extend([
        ("SLURM_JOB_NAME", job.name),
        ("SLURM_JOB_PARTITION", job.partition),
        ("SLURM_JOB_ACCOUNT", job.account),
    ]);
    let mut tenancy = Route::from_outside(layout)?.occupy().await?;
    let tell = |news: &str| {
        wish.get("quiet").is_none().then(|| note(format_args!("salloc: {news} {}", job.id)))
    };
    tell("Granted job allocation");

    let mut command = Command::new(&program.arguments[0]);
    command.args(&program.arguments[1..]).current_dir(&program.folder).env_clear();
    // It would otherwise take the job that this may have been typed in for its own.
    command.envs(program.environment).envs(variables).env_remove("ANTHILL_JOB_DIR");
    let mut child = command
        .spawn()
        .with_context(|| format!("cannot run {}", program.arguments[0].display()))?;
    let (pid, mut has_lapsed) = (child.id().map(|pid| Pid::from_raw(pid as i32)), false);
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            () = tenancy.lapse(), if !has_lapsed => {
                has_lapsed = true;
                tell("The time or the nodes have been taken from job");
                pid.filter(|_| !is_shell).map(|pid| kill(pid, Signal::SIGTERM));
            }
            // The terminal gives the command the others itself.
            Some(signal) = signals.recv() => {
                let passed = if is_shell { Signal::SIGHUP } else { Signal::SIGTERM };
                pid.filter(|_| signal == Signal::SIGTERM).map(|pid| kill(pid, passed));
            }
        }
    };
    let exit_code = status.code().unwrap_or(128 + status.signal().unwrap_or(0));
    if !has_lapsed {
        tell("Relinquishing job allocation");
        tenancy.end(exit_code).await;
    }
    // So that the next command finds it ended, and a borrowed cluster has heard.
    let _ = tokio::time::timeout(SUMMARY_PATIENCE, client.wait(job.id, |_| {})).await;
    Ok(ExitCode::from(exit_code as u8))
}
