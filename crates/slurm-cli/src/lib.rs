//! Slurm's commands (`sbatch`, `squeue` and the rest), implemented on Anthill. Each turns its
//! options into the requests that Anthill's own commands make, and prints the responses as Slurm
//! would.
//!
//! - `cluster` has what the commands report about the cluster itself, such as Slurm's version.
//! - `args` parses options and `#SBATCH` directives, and translates them into a job.
//! - `format` lays out tables. The values in them are formatted by `anthill_slurm`.
//! - `job_row` describes a job in Slurm's terms.
//! - `selection` finds the jobs that a command refers to.
//! - `priority` expresses a job's priority as Slurm's factors.
//! - `json` builds the output of `--json`.
//! - `commands` has the commands themselves. Start reading at `commands/sbatch.rs`.

mod args;
mod cluster;
mod commands;
mod format;
mod job_row;
mod json;
mod priority;
mod selection;

use std::ffi::OsString;
use std::path::Path;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, note};
use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::job::slurm::COMMANDS;
use anthill_slurm::CALLING_SLURM_ENV;
use anyhow::{Result, ensure};

use args::getopt::{InfoText, UsageError};
use commands::{
    accounts, sacct, salloc, sbatch, scancel, scontrol, seff, sinfo, sprio, squeue, sreport, srun,
    sstat,
};
use format::print;

pub use commands::sbatch::options_from_directives;

/// Returns the Slurm command that `program` (the process's `argv[0]`) names, if any.
pub fn command_name(program: &OsString) -> Option<&'static str> {
    COMMANDS.into_iter().find(|name| Path::new(program).ends_with(name))
}

pub async fn run(name: &'static str, args: Vec<OsString>) -> Result<ExitCode> {
    let result = async {
        ensure!(
            std::env::var_os(CALLING_SLURM_ENV).is_none(),
            "this is Anthill's {name}, and not Slurm's; set slurm_commands in anthill.toml"
        );
        let client = Client::find(None)?;
        match name {
            "sbatch" => return sbatch::run(&client, args).await,
            "srun" => return srun::run(&client, args).await,
            "salloc" => return salloc::run(&client, args).await,
            "scancel" => return scancel::run(&client, args).await,
            "scontrol" => return scontrol::run(&client, args).await,
            "sacct" => sacct::run(&client, args).await,
            "sacctmgr" => accounts::sacctmgr(&client, args).await,
            "seff" => seff::run(&client, args).await,
            "sinfo" => sinfo::run(&client, args).await,
            "sprio" => sprio::run(&client, args).await,
            "sreport" => sreport::run(&client, args).await,
            "sstat" => sstat::run(&client, args).await,
            "squeue" => squeue::run(&client, args).await,
            _ => accounts::sshare(&client, args).await,
        }
        .map(|()| ExitCode::SUCCESS)
    };
    result.await.or_else(|error| {
        if let Some(InfoText(text)) = error.downcast_ref() {
            return print([text.replace("COMMAND", name)]).map(|()| ExitCode::SUCCESS);
        }
        let Err(error) = output::ignore_closed_stdout(Err(error)) else {
            return Ok(ExitCode::SUCCESS);
        };
        note(format_args!("{name}: error: {error:#}"));
        let starts_jobs = ["sbatch", "srun", "salloc"].contains(&name);
        Ok(if starts_jobs && error.is::<UsageError>() { u8::MAX.into() } else { ExitCode::FAILURE })
    })
}

/// Creates a link in `dir` for each command, for `anthill slurm-links`. It replaces only existing
/// links to an Anthill binary.
pub fn create_links(dir: &Path) -> Result<()> {
    let binary = std::env::current_exe()?;
    std::fs::create_dir_all(dir).at(dir)?;
    let paths = COMMANDS.map(|name| dir.join(name));
    for path in paths.iter().filter(|path| path.symlink_metadata().is_ok()) {
        let is_ours = path.read_link().is_ok_and(|to| to == binary || to.ends_with("anthill"));
        ensure!(is_ours, "{} is there already, and is not a link to anthill", path.display());
    }
    for path in &paths {
        let _ = std::fs::remove_file(path);
        std::os::unix::fs::symlink(&binary, path).at(path)?;
    }
    note(format_args!(
        "Made {} in {}; put that directory on the PATH.",
        COMMANDS.join(", "),
        dir.display()
    ));
    Ok(())
}
