//! The `anthill` binary: arguments, configuration, wiring and terminal output.
//!
//! `cli` says what can be typed and `commands` does it, through a `client` of a `local`
//! cluster or of the one that this `machine` is enrolled in. `daemon` wires the crates into a collector or an agent.

mod cli;
mod client;
mod commands;
mod daemon;
mod input;
mod local;
mod machine;
#[cfg(test)]
#[path = "../tests/fuzz/mutation.rs"]
mod mutation;
mod output;
mod progress;

use std::path::Path;
use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Cli, Command, Process};
use crate::client::Client;
use crate::output::note;

fn main() -> ExitCode {
    let ran = match &std::env::args_os().collect::<Vec<_>>()[..] {
        [name, arguments @ ..] if Path::new(name).ends_with(anthill_agent::REMOTE_SHELL) => {
            single_threaded(commands::remote_shell(arguments.into()))
        }
        [name, arguments @ ..] if let Some(name) = commands::slurm::named(name) => {
            single_threaded(commands::slurm::run(name, arguments.into()))
        }
        // Every keeper would inherit the memory that building the whole command line takes.
        [_, process, dir] if process == "keeper" => {
            daemon::keeper(dir.into()).map(|()| ExitCode::SUCCESS)
        }
        _ => Cli::read().map_or_else(Ok, run),
    };
    ran.unwrap_or_else(|error| {
        let Err(error) = output::unless_closed(Err(error)) else { return ExitCode::SUCCESS };
        note(format_args!("anthill: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    let (format, given) = (cli.format(), cli.given_format());
    match cli.command {
        Command::Process(process) => match process {
            Process::Collector { local: Some(dir) } => daemon::collector::local(&dir)?,
            Process::Collector { local: None } => daemon::collector::enrolled()?,
            Process::Agent { local: Some(dir), .. } => daemon::agent::local(&dir)?,
            Process::Agent { local: None, shelter } => daemon::agent::enrolled(shelter)?,
            Process::Shelter { file } => daemon::shelter(&file)?,
            Process::Porter { awaits_owner } => {
                return single_threaded(daemon::porter(awaits_owner));
            }
            Process::Janitor { dir } => single_threaded(local::janitor(dir))?,
            Process::Probe => output::json(&anthill_agent::abilities())?,
        },
        Command::Setup(command) => single_threaded(commands::set_up(command, cli.collector))?,
        Command::Admin(command) => {
            single_threaded(commands::administer(command, format, &Client::find(cli.collector)?))?;
        }
        Command::Rules(command) => {
            single_threaded(commands::rules(*command, format, &Client::find(cli.collector)?))?;
        }
        Command::Calendar(command) => {
            single_threaded(commands::calendar(*command, format, &Client::find(cli.collector)?))?;
        }
        Command::History(command) => {
            single_threaded(commands::history(
                *command,
                (format, given),
                &Client::find(cli.collector)?,
            ))?;
        }
        Command::Watch(command) => {
            return single_threaded(commands::watch(
                *command,
                format,
                &Client::find(cli.collector)?,
            ));
        }
        Command::Completions { shell } => commands::manual::completions(shell)?,
        Command::ManPages { dir } => commands::manual::man_pages(&dir)?,
        Command::Simulate(options) => commands::simulate(options, format)?,
        Command::User(command) => {
            return single_threaded(commands::run(*command, format, &Client::find(cli.collector)?));
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn single_threaded<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let result = runtime.block_on(work);
    // A blocking call that hangs, on a dead file server say, must not keep us from exiting.
    runtime.shutdown_background();
    result
}
