//! Slurm's commands. Each turns its options into the requests that our own commands make, and
//! prints the answers as Slurm would.
//!
//! `getopt` and `directives` read options, and `wish` makes a job of them. `listed` has what the
//! lists know of a job, `words` its times and sizes, and `columns` lays them out.

mod accounts;
mod columns;
mod directives;
mod extras;
mod getopt;
mod listed;
mod options;
mod sacct;
mod salloc;
mod sbatch;
mod scancel;
mod scontrol;
mod seff;
mod show;
mod sinfo;
mod squeue;
mod srun;
mod wish;
mod words;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::Path;
use std::process::ExitCode;

use anthill_protocol::disk::At;
use anthill_protocol::slurm::COMMANDS;
use anthill_scheduler_bridge::ASKS_SLURM;
use anyhow::{Result, ensure};

pub(crate) use self::extras::Extras;
use self::getopt::{Misuse, Shown};
pub(super) use self::sbatch::directed;
use crate::client::Client;
use crate::output::{self, note};

/// The release whose options and output these follow. Launchers and workflow tools ask.
const VERSION: &str = "22.05.8";
/// There is one, so it needs no name of its own.
const CLUSTER: &str = "anthill";
/// For how long `squeue` and `scontrol` show a finished job.
const MIN_JOB_AGE_SECONDS: i64 = 300;

/// The command that a link of this name stands for.
pub(crate) fn named(program: &OsString) -> Option<&'static str> {
    COMMANDS.into_iter().find(|name| Path::new(program).ends_with(name))
}

pub(crate) async fn run(name: &'static str, words: Vec<OsString>) -> Result<ExitCode> {
    let ran = async {
        ensure!(
            std::env::var_os(ASKS_SLURM).is_none(),
            "this is Anthill's {name}, and not Slurm's; set slurm_commands in anthill.toml"
        );
        let client = Client::find(None)?;
        match name {
            "sbatch" => return sbatch::run(&client, words).await,
            "srun" => return srun::run(&client, words).await,
            "salloc" => return salloc::run(&client, words).await,
            "scancel" => return scancel::run(&client, words).await,
            "scontrol" => return scontrol::run(&client, words).await,
            "sacct" => sacct::run(&client, words).await,
            "sacctmgr" => accounts::sacctmgr(&client, words).await,
            "seff" => seff::run(&client, words).await,
            "sinfo" => sinfo::run(&client, words).await,
            "squeue" => squeue::run(&client, words).await,
            _ => accounts::sshare(&client, words).await,
        }
        .map(|()| ExitCode::SUCCESS)
    };
    ran.await.or_else(|error| {
        if let Some(Shown(text)) = error.downcast_ref() {
            return print([text.replace("COMMAND", name)]).map(|()| ExitCode::SUCCESS);
        }
        let Err(error) = output::unless_closed(Err(error)) else { return Ok(ExitCode::SUCCESS) };
        note(format_args!("{name}: error: {error:#}"));
        let starts_jobs = ["sbatch", "srun", "salloc"].contains(&name);
        Ok(if starts_jobs && error.is::<Misuse>() { u8::MAX.into() } else { ExitCode::FAILURE })
    })
}

fn print(lines: impl IntoIterator<Item = String>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    lines.into_iter().try_for_each(|line| writeln!(out, "{line}"))?;
    Ok(out.flush()?)
}

fn own_name() -> String {
    let uid = nix::unistd::geteuid();
    nix::unistd::User::from_uid(uid).ok().flatten().map_or(uid.to_string(), |user| user.name)
}

/// For `--clusters`.
fn ensure_here(clusters: &str) -> Result<()> {
    let is_here =
        |name: &str| ["all", "-1", CLUSTER].iter().any(|own| name.eq_ignore_ascii_case(own));
    ensure!(clusters.split(',').any(is_here), "there is one cluster, and it is called {CLUSTER}");
    Ok(())
}

/// `anthill slurm-links`. It replaces nothing but links to an Anthill.
pub(super) fn links(dir: &Path) -> Result<()> {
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
        "Made {} in {}; put that folder on the PATH.",
        COMMANDS.join(", "),
        dir.display()
    ));
    Ok(())
}
