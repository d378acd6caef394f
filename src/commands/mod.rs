//! The implementation of each command, and the dispatch to them.

mod admin;
mod alerts;
mod backup;
mod budgets;
mod clustercockpit;
mod demo;
mod doctor;
mod hotspots;
mod import_sacct;
mod import_slurm_conf;
mod jobs;
mod keys;
mod local_cluster;
mod logs;
pub(crate) mod manual;
mod plugins;
mod priority;
mod profile;
mod promql;
mod qos;
mod query;
mod report;
mod reservations;
mod rule_diff;
pub(crate) mod rules;
mod sensors;
mod setup;
mod sharing;
pub(crate) mod simulate;
mod stacks;
mod status;
mod steps;
mod submit;
mod top;
mod update;
mod usage;
mod web_access;

use std::process::ExitCode;

use anthill_client::client::Client;
use anthill_client::job::options::StepOptions;
use anthill_client::job::submit::user_shell;
use anthill_client::job::{enter, foreground, step};
use anthill_client::lifecycle::lease::lease_existing_cluster;
use anthill_client::terminal::output::Format;
use anthill_protocol::Name;
use anthill_protocol::rpc::request::JobAction;
use anyhow::{Context, Result};

use crate::cli::UserCommand::*;
use crate::cli::admin::{AdminCommand, SetupCommand};
use crate::cli::history::{Export, HistoryCommand, Import, JobSearch};
use crate::cli::monitoring::{MonitoringCommand, PluginCommand};
use crate::cli::{FormatArg, UserCommand};

pub(crate) use reservations::reservations;
pub(crate) use rules::rules;
pub(crate) use simulate::simulate;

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
    let _lease = if reads_history { lease_existing_cluster(client).await? } else { None };
    admin::run(client, command, format).await
}

pub(crate) async fn history(
    command: HistoryCommand,
    formats: (Format, Option<FormatArg>),
    client: &Client,
) -> Result<()> {
    let _lease = match (&command, client.local()) {
        (HistoryCommand::Import(_), Some(cluster)) => cluster.acquire_lease().await?,
        _ => lease_existing_cluster(client).await?,
    };
    match command {
        HistoryCommand::Usage(options) => usage::usage(client, options, formats.1).await,
        HistoryCommand::Hotspots(options) => hotspots::hotspots(client, options, formats.0).await,
        HistoryCommand::Digest => usage::digest(client, formats.0).await,
        HistoryCommand::Import(Import::Clustercockpit { dir }) => {
            clustercockpit::import(client, &dir, formats.0).await
        }
        HistoryCommand::Import(Import::Sacct { file, zone, cluster }) => {
            import_sacct::import(client, &file, (zone, cluster), formats.0).await
        }
        HistoryCommand::Import(Import::SlurmConf { files, apply }) => {
            import_slurm_conf::import(client, &files, apply, formats.0).await
        }
        HistoryCommand::Export(Export::Clustercockpit { dir, cluster, jobs }) => {
            clustercockpit::export(client, &dir, &cluster, jobs.into()).await
        }
    }
}

pub(crate) async fn monitoring(
    command: MonitoringCommand,
    format: Format,
    client: &Client,
) -> Result<ExitCode> {
    use crate::cli::monitoring::MonitoringCommand::*;
    let needs_no_cluster = matches!(
        command,
        Sensors { .. }
            | Plugin(PluginCommand::Test { .. } | PluginCommand::Check { job: None, .. })
    );
    let _lease = if needs_no_cluster { None } else { lease_existing_cluster(client).await? };
    match command {
        Plugin(command) => return plugins::run(client, command, format).await,
        Sensors { root } => return sensors::sensors(client, root, format),
        Alerts(options) => alerts::list(client, options, format).await?,
        Silence(command) => alerts::silence(client, command, format).await?,
    }
    Ok(ExitCode::SUCCESS)
}

pub(crate) async fn run(
    command: UserCommand,
    (format, given_format): (Format, Option<FormatArg>),
    client: &Client,
) -> Result<ExitCode> {
    let reads_history = matches!(
        command,
        Wait { .. }
            | Logs { .. }
            | Jobs(
                JobSearch { all: true, .. }
                    | JobSearch { state: Some(_), .. }
                    | JobSearch { finding: Some(_), .. }
            )
            | Job { .. }
            | Profile(_)
            | Stacks { .. }
            | Query(_)
            | Report(_)
    );
    let _lease = if reads_history { lease_existing_cluster(client).await? } else { None };
    let local = || {
        client.local().context(
            "this machine is enrolled in a cluster; to run a local cluster as well, set \
             ANTHILL_DIR to another directory",
        )
    };
    match command {
        Up(options) => local_cluster::up(local()?, &options, format).await?,
        Down => local_cluster::down(local()?).await?,
        Status => status::status(client, format).await?,
        Nodes => status::nodes(client, format).await?,
        Doctor => return doctor::doctor(client, format).await,
        SlurmLinks { dir } => anthill_slurm_cli::create_links(&dir)?,
        Run { options, step, command } => {
            return foreground::run(client, options, step, command, step::StepRole::Tasks).await;
        }
        Shell { running_job, mut options, mut command } => {
            command.extend(command.is_empty().then(user_shell));
            if let Some(id) = running_job {
                return enter::shell(client, id, options, command).await;
            }
            reservations::fill_reservation(client, &mut options).await?;
            return foreground::run(
                client,
                options,
                StepOptions::default(),
                command,
                step::StepRole::Shell,
            )
            .await;
        }
        Submit { options, script, command, dry_run } => {
            submit::submit(client, *options, script, command, dry_run, format).await?
        }
        Wait { jobs } => return jobs::wait(client, jobs, format).await,
        Cancel { jobs } => steps::signal_or_cancel(client, None, jobs).await?,
        Hold { jobs } => jobs::act(client, JobAction::Hold, jobs).await?,
        Release { jobs } => jobs::act(client, JobAction::Release, jobs).await?,
        Requeue { jobs } => jobs::act(client, JobAction::Requeue, jobs).await?,
        Update(options) => update::update(client, *options, format).await?,
        Suspend { jobs } => jobs::act(client, JobAction::Suspend, jobs).await?,
        Resume { jobs } => jobs::act(client, JobAction::Resume, jobs).await?,
        Signal { signal, jobs } => steps::signal_or_cancel(client, Some(signal), jobs).await?,
        Logs { id, follow, no_errors } => logs::logs(client, id, follow, !no_errors).await?,
        Jobs(search) => jobs::list(client, search.into(), format).await?,
        Priority { jobs, user } => priority::priority(client, jobs, user, format).await?,
        Frameworks => jobs::frameworks(client, format).await?,
        Sharing(options) => sharing::sharing(client, options, format).await?,
        Top => top::top(client, format).await?,
        Mark { label } => step::mark(&label.join(" "))?,
        Job { id } => jobs::show(client, id, format).await?,
        Profile(options) => profile::profile(client, options, given_format).await?,
        Stacks { id } => stacks::stacks(client, id, format).await?,
        Query(query) => query::query(client, query, format).await?,
        Open { id, print } => web_access::open(client, id, print, format).await?,
        Report(options) => report::report(client, options).await?,
        Token { lifetime_seconds, admin, name, command: None } => {
            web_access::token(client, lifetime_seconds, admin, name, format).await?
        }
        Token { command: Some(command), .. } => {
            web_access::token_command(client, command, format).await?
        }
    }
    Ok(ExitCode::SUCCESS)
}
