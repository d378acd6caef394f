//! What each command does.

mod cluster;
mod demo;
mod doctor;
mod jobs;
mod links;
mod logs;
mod query;
mod relay;
mod run;
mod submit;
mod summary;

use std::process::ExitCode;

use anthill_protocol::Name;
use anthill_protocol::request::JobFilter;
use anyhow::{Result, bail};

use crate::cli::UserCommand::{self, *};
use crate::local::{COLLECTOR, LocalCluster};
use crate::output::Format;

pub(crate) async fn run(
    command: UserCommand,
    format: Format,
    collector: Option<Name>,
) -> Result<ExitCode> {
    if let Some(name) = collector.filter(|name| name.as_str() != COLLECTOR) {
        bail!("there is no collector {name}; this cluster has {COLLECTOR}");
    }
    let cluster = &LocalCluster::find()?;
    // History outlasts the cluster, so reading it starts a stopped one for a moment.
    let reads_history = matches!(
        command,
        Wait { .. } | Logs { .. } | Jobs { all: true, .. } | Job { .. } | Query(_) | Report { .. }
    );
    let _lease = if reads_history { cluster.borrow_existing().await? } else { None };
    match command {
        Up(options) => cluster::up(cluster, &options, format).await?,
        Down => cluster::down(cluster).await?,
        Status => cluster::status(cluster, format).await?,
        Nodes => cluster::nodes(cluster, format).await?,
        Doctor => return doctor::doctor(cluster, format).await,
        Run { options, command } => return run::run(cluster, options, command).await,
        Submit { options, script, command } => {
            submit::submit(cluster, options, script, command, format).await?
        }
        Wait { jobs } => return jobs::wait(cluster, jobs, format).await,
        Cancel { jobs } => jobs::cancel(cluster, jobs).await?,
        Logs { id, follow } => logs::logs(cluster, id, follow).await?,
        Jobs { all, user } => {
            jobs::list(cluster, JobFilter { all, user, ..JobFilter::default() }, format).await?
        }
        Job { id } => jobs::show(cluster, id, format).await?,
        Query(query) => query::query(cluster, query, format).await?,
        Open { id, print } => links::open(cluster, id, print, format).await?,
        Report { id, output } => links::report(cluster, id, output).await?,
        Token { lifetime_seconds } => links::token(cluster, lifetime_seconds, format).await?,
    }
    Ok(ExitCode::SUCCESS)
}
