//! What each command does.

mod accounting;
mod admin;
mod alerts;
mod archives;
mod backup;
mod cluster;
mod demo;
mod directives;
mod doctor;
mod jobs;
mod links;
mod logs;
pub(crate) mod manual;
mod plugins;
mod query;
mod relay;
mod reservations;
mod rules;
mod run;
mod script;
mod sensors;
mod setup;
mod sharing;
mod simulate;
pub(crate) mod slurm;
mod status;
mod step;
mod submit;
mod summary;
mod top;
mod usage;

use std::process::ExitCode;

use anthill_protocol::Name;
use anthill_protocol::request::Action;
use anyhow::{Context, Result};

pub(crate) use self::reservations::calendar;
pub(crate) use self::rules::rules;
pub(crate) use self::simulate::simulate;
pub(crate) use self::step::remote_shell;
use crate::cli::AnyFormat;
use crate::cli::UserCommand::{self, *};
use crate::cli::admin::{AdminCommand, SetupCommand};
use crate::cli::history::{Export, HistoryCommand, Import, JobSearch};
use crate::cli::job::StepOptions;
use crate::cli::plugins::{PluginCommand, WatchCommand};
use crate::client::Client;
use crate::local::Lease;
use crate::output::Format;

/// History outlasts a local cluster, so reading it starts a stopped one for a moment.
async fn borrow_existing(client: &Client) -> Result<Option<Lease>> {
    match client.local().filter(|cluster| cluster.exists()) {
        Some(cluster) => cluster.borrow().await,
        None => Ok(None),
    }
}

fn own_shell() -> std::ffi::OsString {
    std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())
}

pub(crate) async fn set_up(command: SetupCommand, collector: Option<Name>) -> Result<()> {
    match command {
        SetupCommand::Init(place) => setup::init(place).await,
        SetupCommand::Join { invitation, place } => setup::join(&invitation, place).await,
        SetupCommand::Restore { file, drill, place } => backup::restore(&file, drill, place).await,
        SetupCommand::Recover { yes, without_queue } => {
            backup::recover(yes, without_queue, collector).await
        }
    }
}

pub(crate) async fn administer(
    command: AdminCommand,
    format: Format,
    client: &Client,
) -> Result<()> {
    let reads_history = matches!(command, AdminCommand::Backup { .. });
    let _lease = if reads_history { borrow_existing(client).await? } else { None };
    admin::run(client, command, format).await
}

pub(crate) async fn history(
    command: HistoryCommand,
    formats: (Format, Option<AnyFormat>),
    client: &Client,
) -> Result<()> {
    let _lease = match (&command, client.local()) {
        (HistoryCommand::Import(_), Some(cluster)) => cluster.borrow().await?,
        _ => borrow_existing(client).await?,
    };
    match command {
        HistoryCommand::Usage(options) => usage::usage(client, options, formats.1).await,
        HistoryCommand::Import(Import::Clustercockpit { dir }) => {
            archives::import(client, &dir, formats.0).await
        }
        HistoryCommand::Import(Import::Sacct { file, zone, cluster }) => {
            accounting::import(client, &file, (zone, cluster), formats.0).await
        }
        HistoryCommand::Export(Export::Clustercockpit { dir, cluster, jobs }) => {
            archives::export(client, &dir, &cluster, jobs.into()).await
        }
    }
}

pub(crate) async fn watch(
    command: WatchCommand,
    format: Format,
    client: &Client,
) -> Result<ExitCode> {
    use WatchCommand::*;
    let needs_no_cluster = matches!(
        command,
        Sensors { .. }
            | Plugin(PluginCommand::Test { .. } | PluginCommand::Check { job: None, .. })
    );
    let _lease = if needs_no_cluster { None } else { borrow_existing(client).await? };
    match command {
        Plugin(command) => return plugins::run(client, command, format).await,
        Sensors { root } => return sensors::sensors(client, root, format),
        Alerts(options) => alerts::list(client, options, format).await?,
        Silence(command) => alerts::silence(client, command, format).await?,
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn run(command: UserCommand, format: Format, client: &Client) -> Result<ExitCode> {
    let reads_history = matches!(
        command,
        Wait { .. }
            | Logs { .. }
            | Jobs(JobSearch { all: true, .. } | JobSearch { state: Some(_), .. })
            | Job { .. }
            | Query(_)
            | Report { .. }
    );
    let _lease = if reads_history { borrow_existing(client).await? } else { None };
    let local = || {
        client.local().context("this machine is enrolled in a cluster; for a local one beside it, set ANTHILL_DIR to another folder")
    };
    match command {
        Up(options) => cluster::up(local()?, &options, format).await?,
        Down => cluster::down(local()?).await?,
        Status => status::status(client, format).await?,
        Nodes => status::nodes(client, format).await?,
        Doctor => return doctor::doctor(client, format).await,
        SlurmLinks { dir } => slurm::links(&dir)?,
        Run { options, step, command } => {
            return run::run(client, options, step, command, step::Role::Tasks).await;
        }
        Shell { mut options, mut command } => {
            reservations::fill(client, &mut options).await?;
            command.extend(command.is_empty().then(own_shell));
            return run::run(client, options, StepOptions::default(), command, step::Role::Shell)
                .await;
        }
        Submit { options, script, command } => {
            submit::submit(client, *options, script, command, format).await?
        }
        Wait { jobs } => return jobs::wait(client, jobs, format).await,
        Cancel { jobs } => jobs::act(client, Action::Cancel, jobs).await?,
        Hold { jobs } => jobs::act(client, Action::Hold, jobs).await?,
        Release { jobs } => jobs::act(client, Action::Release, jobs).await?,
        Requeue { jobs } => jobs::act(client, Action::Requeue, jobs).await?,
        Signal { signal, jobs } => jobs::act(client, Action::Signal(signal), jobs).await?,
        Logs { id, follow } => logs::logs(client, id, follow).await?,
        Jobs(search) => jobs::list(client, search.into(), format).await?,
        Frameworks => jobs::frameworks(client, format).await?,
        Sharing(options) => sharing::sharing(client, options, format).await?,
        Top => top::top(client, format).await?,
        Mark { label } => step::mark(&label.join(" "))?,
        Job { id } => jobs::show(client, id, format).await?,
        Query(query) => query::query(client, query, format).await?,
        Open { id, print } => links::open(client, id, print, format).await?,
        Report { id, output } => links::report(client, id, output).await?,
        Token { lifetime_seconds, admin, revoke: None } => {
            links::token(client, lifetime_seconds, admin, format).await?
        }
        Token { revoke: Some(command), .. } => links::revoke(client, command).await?,
    }
    Ok(ExitCode::SUCCESS)
}
