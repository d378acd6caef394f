//! Borrowing a cluster: running it only for as long as some command needs it.
//!
//! Each borrower starts a janitor, which holds a shared lock until the borrower exits, however it
//! exits. The janitor that lets go last stops the cluster.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use anthill_protocol::disk::At;
use anthill_protocol::search::JobFilter;
use anyhow::Result;
use nix::sys::wait::{WaitPidFlag, waitpid};
use nix::unistd::{User, geteuid};

use super::LocalCluster;
use crate::cli::Up;
use crate::client::Client;
use crate::output::note;

/// Exists while the cluster is borrowed.
const MARK: &str = "borrowed";
const BORROWERS: &str = "borrowers.lock";

/// Dropping it waits until the cluster has stopped, if nobody else needs it.
pub(crate) struct Lease(Child);

impl Drop for Lease {
    fn drop(&mut self) {
        // Waiting closes the janitor's input first.
        let _ = self.0.wait();
        // The daemons that we started are our children, and a container may have no init.
        while waitpid(None, Some(WaitPidFlag::WNOHANG)).is_ok_and(|status| status.pid().is_some()) {
        }
    }
}

impl LocalCluster {
    pub(crate) fn is_borrowed(&self) -> bool {
        self.dir.join(MARK).exists()
    }

    /// Makes a borrowed cluster run until `down`. The caller holds the turn.
    pub(crate) fn keep(&self) {
        let _ = fs::remove_file(self.dir.join(MARK));
    }

    /// Has the cluster run while the lease lasts. One that `up` started needs none.
    pub(crate) async fn borrow(&self) -> Result<Option<Lease>> {
        if !self.is_ours() {
            return Ok(None);
        }
        // Declared before the turn, so dropped after it: the janitor needs a turn too.
        let lease;
        let _turn = self.take_turn()?;
        let was_running = self.is_running();
        if was_running && !self.is_borrowed() {
            return Ok(None);
        }
        let share = self.lock_file(BORROWERS)?;
        share.lock_shared().at(&self.dir)?;
        anthill_agent::seal_descriptors()?;
        let mut janitor = Command::new(std::env::current_exe()?);
        janitor
            .arg("janitor")
            .arg(&self.dir)
            .stdin(Stdio::piped())
            .stdout(share)
            .stderr(Stdio::null());
        anthill_agent::detach(&mut janitor);
        lease = Lease(janitor.spawn()?);
        drop(janitor);

        // Jobs that outlived a crash are not ours to cancel.
        if !self.has_processes() {
            self.lock_file(MARK)?;
        }
        self.start(&Up::default(), true).await?;
        if !was_running && !Client::from(self).jobs(JobFilter::default()).await?.is_empty() {
            self.keep();
        }
        if !self.is_borrowed() {
            note("The local cluster had stopped with jobs unfinished, so it has been restarted.");
        }
        Ok(Some(lease))
    }
}

/// Standard input is a pipe from the borrower, and standard output is the locked file.
pub(crate) async fn janitor(dir: PathBuf) -> Result<()> {
    io::copy(&mut io::stdin(), &mut io::sink())?;
    let cluster = LocalCluster { dir };
    if !cluster.is_borrowed() {
        return Ok(());
    }
    let _turn = cluster.take_turn()?;
    let share = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    share.unlock()?;
    if cluster.is_borrowed() && cluster.lock_file(BORROWERS)?.try_lock().is_ok() {
        // Other users cannot remove the mark, so their jobs speak for them.
        let unfinished =
            Client::from(&cluster).jobs(JobFilter::default()).await.unwrap_or_default();
        let us = User::from_uid(geteuid()).ok().flatten();
        if us.is_none_or(|us| unfinished.iter().all(|job| job.user == us.name)) {
            cluster.stop().await?;
        }
        cluster.keep();
    }
    Ok(())
}
