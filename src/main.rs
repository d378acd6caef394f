//! The `anthill` binary: arguments, configuration, wiring and terminal output.
//!
//! `cli` says what can be typed and `commands` does it, through a `client` of the `local`
//! cluster. `daemon` wires the crates into a collector or an agent.

mod cli;
mod client;
mod commands;
mod config;
mod daemon;
mod local;
mod output;

use std::process::ExitCode;

use anyhow::Result;

use crate::cli::{Cli, Command, Internal};
use crate::output::note;

fn main() -> ExitCode {
    let cli = match Cli::read() {
        Ok(cli) => cli,
        Err(status) => return status,
    };
    run(cli).unwrap_or_else(|error| {
        let Err(error) = output::unless_closed(Err(error)) else { return ExitCode::SUCCESS };
        note(format_args!("anthill: {error:#}"));
        ExitCode::FAILURE
    })
}

fn run(cli: Cli) -> Result<ExitCode> {
    let format = cli.format();
    match cli.command {
        Command::Internal(Internal::Collector { dir }) => daemon::collector(&dir)?,
        Command::Internal(Internal::Agent { dir }) => daemon::agent(&dir)?,
        Command::Internal(Internal::Keeper { dir }) => daemon::keeper(dir)?,
        Command::Internal(Internal::Janitor { dir }) => single_threaded(local::janitor(dir))?,
        Command::Internal(Internal::Probe) => output::json(&anthill_agent::abilities())?,
        Command::User(command) => {
            return single_threaded(commands::run(command, format, cli.collector));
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
