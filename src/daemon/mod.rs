//! The long-running processes, and the start-up and shutdown code that they share.

pub(crate) mod agent;
pub(crate) mod collector;
#[cfg(target_env = "gnu")]
mod heap;
mod logging;

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use anthill_client::deployment::machine::PLUGINS_DIR;
use anthill_client::deployment::pid_lock;
use anyhow::{Context, Result};
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::stat::{Mode, umask};

use crate::runtime::stop_signal;

const DIR_CHECK_INTERVAL: Duration = Duration::from_secs(10);

/// Sets the umask and the open-file limit, and locks `dir`. The lock is held while the returned file
/// is open.
fn init_daemon(dir: &Path) -> Result<File> {
    umask(Mode::S_IWGRP | Mode::S_IWOTH);
    let (_, most) = getrlimit(Resource::RLIMIT_NOFILE)?;
    let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    pid_lock::hold(dir)
}

/// Returns the plugin directories of a daemon in a local cluster: the cluster's, and its own.
fn local_plugins(dir: &Path) -> Vec<PathBuf> {
    vec![dir.with_file_name(PLUGINS_DIR), dir.join(PLUGINS_DIR)]
}

/// Completes on a stop signal, or when the daemon's directory is deleted, after which `down` could
/// no longer find it.
fn shutdown_requested(lock: &File) -> Result<impl Future<Output = ()>> {
    let signal = stop_signal()?;
    Ok(async move {
        let deleted = async {
            while lock.metadata().is_ok_and(|lock| lock.nlink() > 0) {
                tokio::time::sleep(DIR_CHECK_INTERVAL).await;
            }
        };
        tokio::select! {
            () = signal => {}
            () = deleted => {}
        }
    })
}

pub(crate) fn supervisor(dir: PathBuf) -> Result<()> {
    logging::init(None)?;
    Ok(anthill_executor::supervisor::fork_server::run(&dir)?)
}

pub(crate) async fn step_daemon(awaits_owner: bool) -> Result<ExitCode> {
    let dir = anthill_executor::attempt::job_dir::JobDir::current()
        .context("only a job's supervisor can start a step daemon")?;
    Ok(ExitCode::from(anthill_executor::step::step_daemon::run(dir, awaits_owner).await? as u8))
}

/// Publishes this systemd unit's cgroup for jobs, and then sleeps forever to keep the unit and its
/// cgroup alive.
pub(crate) fn hold_delegated_cgroup(file: &Path) -> Result<()> {
    logging::init(None)?;
    anthill_executor::containment::delegated_cgroup::publish_delegated_cgroup(file)?;
    loop {
        std::thread::park();
    }
}
