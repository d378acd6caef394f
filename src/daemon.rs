//! Wires the crates into a collector, an agent or a keeper.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_collector::History;
use anthill_protocol::disk::{self, At};
use anthill_protocol::link::{self, Credentials, Identity, Protocol, Role};
use anthill_scheduler_bridge::Bridge;
use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use crate::config::{self, AgentConfig, CollectorConfig};
use crate::local::pid_lock;

const FOLDER_CHECK_EVERY: Duration = Duration::from_secs(10);

fn log_to_stderr() {
    let wanted = Targets::new().with_target("anthill", Level::INFO).with_default(Level::ERROR);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(wanted).init();
}

/// The folder is ours for as long as the returned file is open.
fn take_over(dir: &Path) -> Result<(File, Credentials)> {
    log_to_stderr();
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    Ok((pid_lock::hold(dir)?, Credentials::load(&dir.join(config::CREDENTIALS))?))
}

/// Completes on SIGTERM or Ctrl-C.
pub(crate) fn stop_signal() -> Result<impl Future<Output = ()>> {
    let (mut terminate, mut interrupt) =
        (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

/// Completes on a signal, or when our folder has been deleted, after which `down` could not find us.
fn dismissal(lock: &File) -> Result<impl Future<Output = ()>> {
    let signal = stop_signal()?;
    Ok(async move {
        let deleted = async {
            while lock.metadata().is_ok_and(|lock| lock.nlink() > 0) {
                tokio::time::sleep(FOLDER_CHECK_EVERY).await;
            }
        };
        tokio::select! {
            () = signal => {}
            () = deleted => {}
        }
    })
}

pub(crate) fn keeper(dir: PathBuf) -> Result<()> {
    log_to_stderr();
    Ok(anthill_agent::keeper::run(dir)?)
}

pub(crate) fn agent(dir: &Path) -> Result<()> {
    let (lock, credentials) = take_over(dir)?;
    let AgentConfig { collector, cpus, memory_bytes } = config::read(&dir.join(config::FILE))?;
    let config = anthill_agent::Config {
        dir: std::path::absolute(dir)?,
        collector,
        offered_cpus: cpus,
        offered_memory_bytes: memory_bytes,
    };
    crate::single_threaded(async {
        Ok(anthill_agent::run(config, credentials, dismissal(&lock)?).await?)
    })
}

pub(crate) fn collector(dir: &Path) -> Result<()> {
    let (lock, credentials) = take_over(dir)?;
    let config = config::read(&dir.join(config::FILE))?;
    let runtime = tokio::runtime::Runtime::new()?;
    let result = runtime.block_on(collect(dir, config, credentials, &lock));
    runtime.shutdown_background();
    result
}

async fn collect(
    dir: &Path,
    config: CollectorConfig,
    credentials: Credentials,
    lock: &File,
) -> Result<()> {
    let stop = dismissal(lock)?;
    let endpoint = link::listen(&credentials, config.listen)?;
    let pages = tokio::net::TcpListener::bind(config.listen).await;
    let pages =
        pages.with_context(|| format!("TCP port {} is not available", config.listen.port()))?;

    let (dir, cancel_mark) = (dir.join("data"), dir.join(config::CANCEL_MARK));
    disk::create_dir(&dir, 0o700)?;
    let history = Arc::new(History::open(&dir)?);
    let identity = credentials.identity;
    let bridge = anthill_scheduler_bridge::Config {
        dir,
        identity: identity.clone(),
        url: format!("http://{}", config.listen),
        admins: config.admin_uids,
        nodes: config.nodes,
    };
    let bridge = Bridge::start(bridge, history.clone()).await?;
    if cancel_mark.exists() {
        bridge.cancel_all("`anthill down`").await?;
        std::fs::remove_file(&cancel_mark).at(&cancel_mark)?;
        disk::sync_parent(&cancel_mark)?;
    }
    tracing::info!(address = %config.listen, "collector ready");

    let links = async {
        while let Some(incoming) = endpoint.accept().await {
            tokio::spawn(route(incoming, identity.clone(), history.clone(), bridge.clone()));
        }
    };
    tokio::select! {
        () = stop => {}
        () = links => {}
        () = history.maintain() => {}
        failure = bridge.run() => Err(failure)?,
        served = anthill_web::serve(pages, bridge.clone()) => served?,
    }
    endpoint.close(0_u32.into(), b"stopping");
    bridge.close().await;
    Ok(history.close()?)
}

/// Hands a connection to whichever crate speaks its protocol.
async fn route(
    incoming: link::Incoming,
    ours: Identity,
    history: Arc<History>,
    bridge: Arc<Bridge>,
) {
    let address = incoming.remote_address();
    match link::accept(incoming, &ours).await {
        Ok((connection, Identity { role: Role::Node, machine, .. }, protocol))
            if bridge.has_enrolled(&machine) =>
        {
            match protocol {
                Protocol::History => history.receive(&machine, connection).await,
                Protocol::Control => bridge.serve_agent(machine, connection).await,
            }
        }
        Ok((connection, ..)) => connection.close(1_u32.into(), b"not an enrolled node"),
        Err(error) => tracing::warn!(%address, %error, "refused a connection"),
    }
}
