//! What the long-running processes have in common.

pub(crate) mod agent;
pub(crate) mod collector;
#[cfg(target_env = "gnu")]
mod heap;
pub(crate) mod pid_lock;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};
use tokio::signal::unix::{SignalKind, signal};
use tracing::Level;
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

use crate::machine::PLUGINS;

const FOLDER_CHECK_EVERY: Duration = Duration::from_secs(10);

fn log_to_stderr() {
    let wanted = Targets::new().with_target("anthill", Level::INFO).with_default(Level::ERROR);
    // It reports every failed call as an error, ten times a second. We say once what is down.
    let wanted = wanted.with_target("openraft", LevelFilter::OFF);
    let lines =
        tracing_subscriber::fmt::layer().with_writer(std::io::stderr).log_internal_errors(false);
    tracing_subscriber::registry().with(lines).with(wanted).init();
}

/// The folder is ours for as long as the returned file is open.
fn take_over(dir: &Path) -> Result<File> {
    log_to_stderr();
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    pid_lock::hold(dir)
}

/// In a local cluster, a daemon has the plugins of the whole cluster's folder, and those of its own.
fn local_plugins(dir: &Path) -> Vec<PathBuf> {
    vec![dir.with_file_name(PLUGINS), dir.join(PLUGINS)]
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
    Ok(anthill_agent::keeper::nursery::run(&dir)?)
}

pub(crate) async fn porter(awaits_owner: bool) -> Result<ExitCode> {
    let dir = anthill_agent::JobDir::current().context("only a keeper starts a porter")?;
    Ok(ExitCode::from(anthill_agent::step::porter(dir, awaits_owner).await? as u8))
}

/// Keeps a systemd unit alive, for the sake of its cgroup.
pub(crate) fn shelter(file: &Path) -> Result<()> {
    log_to_stderr();
    anthill_agent::offer_shelter(file)?;
    loop {
        std::thread::park();
    }
}
