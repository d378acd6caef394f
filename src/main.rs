//! The `anthill` binary: arguments, configuration, wiring and terminal output.
//!
//! - `cli` defines the command line. Start reading there.
//! - `commands` implements each command, through a client of the local cluster or of the cluster
//!   that this machine is enrolled in.
//! - `daemon` wires the other crates into a collector or an agent, and sets up its log.
//! - `runtime` runs async code, and waits for stop signals.
//!
//! Invoked under the name of a Slurm command, such as `sbatch`, the binary acts as that command.

mod cli;
mod commands;
mod daemon;
mod runtime;

use std::path::Path;
use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::terminal::output::{self, note};
use anthill_executor::step::pmix_server;
use anyhow::Result;

use cli::{Cli, Command, Process};
use runtime::block_on;

fn main() -> ExitCode {
    let result = match &std::env::args_os().collect::<Vec<_>>()[..] {
        [name, arguments @ ..]
            if Path::new(name).ends_with(anthill_executor::attempt::job_dir::REMOTE_SHELL) =>
        {
            block_on(anthill_client::job::step::remote_shell(arguments.into()))
        }
        [name, arguments @ ..] if let Some(name) = anthill_slurm_cli::command_name(name) => {
            block_on(anthill_slurm_cli::run(name, arguments.into()))
        }
        // Bypass clap here, because every forked supervisor would inherit the memory that building
        // the full command line takes.
        [_, process, dir] if process == "keeper" => {
            daemon::supervisor(dir.into()).map(|()| ExitCode::SUCCESS)
        }
        [_, process] if process == pmix_server::COMMAND => {
            block_on(async { Ok(pmix_server::run().await.map(|()| ExitCode::SUCCESS)?) })
        }
        _ => Cli::parse_args().map_or_else(Ok, run),
    };
    result.unwrap_or_else(|error| {
        let Err(error) = output::ignore_closed_stdout(Err(error)) else { return ExitCode::SUCCESS };
        note(format_args!("anthill: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    let format = cli.format();
    let given = cli.explicit_format();
    match cli.command {
        Command::Process(process) => match process {
            Process::Collector { local: Some(dir) } => daemon::collector::run_local(&dir)?,
            Process::Collector { local: None } => daemon::collector::run_enrolled()?,
            Process::Agent { local: Some(dir), .. } => daemon::agent::run_local(&dir)?,
            Process::Agent { local: None, cgroup_file } => {
                daemon::agent::run_enrolled(cgroup_file)?
            }
            Process::HoldCgroup { file } => daemon::hold_delegated_cgroup(&file)?,
            Process::StepDaemon { awaits_owner } => {
                return block_on(daemon::step_daemon(awaits_owner));
            }
            Process::Janitor { dir } => block_on(anthill_client::lifecycle::lease::janitor(dir))?,
            Process::Probe => output::json(&anthill_agent::capabilities())?,
        },
        Command::Setup(command) => block_on(commands::set_up(command, cli.collector))?,
        Command::Admin(command) => {
            block_on(commands::administer(command, format, &Client::find(cli.collector)?))?;
        }
        Command::Rules(command) => {
            block_on(commands::rules(*command, format, &Client::find(cli.collector)?))?;
        }
        Command::Reservations(command) => {
            block_on(commands::reservations(*command, format, &Client::find(cli.collector)?))?;
        }
        Command::History(command) => {
            block_on(commands::history(*command, (format, given), &Client::find(cli.collector)?))?;
        }
        Command::Monitoring(command) => {
            return block_on(commands::monitoring(*command, format, &Client::find(cli.collector)?));
        }
        Command::Completions { shell } => commands::manual::completions(shell)?,
        Command::ManPages { dir } => commands::manual::man_pages(&dir)?,
        Command::Simulate(options) => commands::simulate(options, format)?,
        Command::User(command) => {
            return block_on(commands::run(
                *command,
                (format, given),
                &Client::find(cli.collector)?,
            ));
        }
    }
    Ok(ExitCode::SUCCESS)
}
