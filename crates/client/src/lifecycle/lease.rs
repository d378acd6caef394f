//! Runs a local cluster temporarily, for only as long as some command needs it.
//!
//! Each such command takes a lease, which starts a janitor process. The janitor holds a shared lock
//! until the command exits, however it exits. The last janitor to release the lock stops the
//! cluster.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anthill_protocol::api::search::JobFilter;
use anthill_protocol::encoding::disk::PathContext;
use anyhow::Result;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{User, geteuid};

use super::options::Up;
use crate::client::Client;
use crate::deployment::local::LocalCluster;
use crate::terminal::output::note;

/// A file that exists while the cluster is temporary.
const TEMPORARY_MARKER: &str = "borrowed";
const LEASES_LOCK: &str = "borrowers.lock";

/// Keeps a temporary cluster running. Dropping the last lease waits until the cluster has stopped.
pub struct Lease(Child);

impl Drop for Lease {
    fn drop(&mut self) {
        // `wait` closes the janitor's standard input first, which tells it that the lease has
        // ended.
        let _ = self.0.wait();
        // Reap the daemons that this process started, since a container may have no init to do so.
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status.pid().is_some()) {
        }
    }
}

impl LocalCluster {
    pub fn is_temporary(&self) -> bool {
        self.dir.join(TEMPORARY_MARKER).exists()
    }

    /// Makes a temporary cluster run until `down`. The caller must hold the lifecycle lock.
    pub fn make_persistent(&self) {
        let _ = fs::remove_file(self.dir.join(TEMPORARY_MARKER));
    }

    /// Starts the cluster if needed, and keeps it running while the lease is held. Returns `None`
    /// if `up` started it, or it is another user's.
    pub async fn acquire_lease(&self) -> Result<Option<Lease>> {
        if !self.is_ours() {
            return Ok(None);
        }
        // The lease is declared before the lifecycle lock, so the lock is released first. Dropping
        // the lease waits for the janitor, which needs that lock too.
        let lease;
        let _lock = self.lock_lifecycle()?;
        let was_running = self.is_running();
        if was_running && !self.is_temporary() {
            return Ok(None);
        }
        let shared_lock = self.lock_file(LEASES_LOCK)?;
        shared_lock.lock_shared().at(&self.dir)?;
        anthill_executor::os::descriptors::set_cloexec_on_all()?;
        let mut janitor = Command::new(std::env::current_exe()?);
        janitor
            .arg("janitor")
            .arg(&self.dir)
            .stdin(Stdio::piped())
            .stdout(shared_lock)
            .stderr(Stdio::null());
        anthill_executor::os::process::detach(&mut janitor);
        lease = Lease(janitor.spawn()?);
        drop(janitor);

        // Mark the cluster as temporary only if nothing is running, so that jobs which survived a
        // crash are not cancelled.
        if !self.has_processes() {
            self.lock_file(TEMPORARY_MARKER)?;
        }
        self.start(&Up::default(), true).await?;
        if !was_running && !Client::from(self).jobs(JobFilter::default()).await?.is_empty() {
            self.make_persistent();
        }
        if !self.is_temporary() {
            note("The local cluster had stopped with jobs unfinished, so it has been restarted.");
        }
        Ok(Some(lease))
    }
}

/// Runs the janitor process. Its standard input is a pipe from the lease's holder, and its standard
/// output is the locked file.
pub async fn janitor(dir: PathBuf) -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let cluster = LocalCluster { dir };
    if !cluster.is_temporary() {
        return Ok(());
    }
    let _lock = cluster.lock_lifecycle()?;
    let shared_lock = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    shared_lock.unlock()?;
    if cluster.is_temporary() && cluster.lock_file(LEASES_LOCK)?.try_lock().is_ok() {
        // Keep the cluster running if another user has an unfinished job. That user's `submit`
        // lacked the rights to make the cluster permanent.
        let unfinished =
            Client::from(&cluster).jobs(JobFilter::default()).await.unwrap_or_default();
        let us = User::from_uid(geteuid()).ok().flatten();
        if us.is_none_or(|us| unfinished.iter().all(|job| job.user == us.name)) {
            cluster.stop().await?;
        }
        cluster.make_persistent();
    }
    Ok(())
}

/// Starts a stopped local cluster for as long as the returned lease is held, so that its stored
/// history can be read.
pub async fn lease_existing_cluster(client: &Client) -> Result<Option<Lease>> {
    match client.local().filter(|cluster| cluster.exists()) {
        Some(cluster) => cluster.acquire_lease().await,
        None => Ok(None),
    }
}
