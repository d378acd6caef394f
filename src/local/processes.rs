//! Starts and stops a local cluster's daemons. The caller holds the turn.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::Name;
use anthill_protocol::disk::At;
use anthill_protocol::request::{JobFilter, Request, Response};
use anthill_protocol::view::{JobView, MachineState};
use anyhow::{Result, ensure};
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::{COLLECTOR, LocalCluster, pid_lock};
use crate::cli::Up;
use crate::client::exchange;
use crate::config;

const LOG: &str = "daemon.log";
const START_DEADLINE: Duration = Duration::from_secs(60);
const STOP_DEADLINE: Duration = Duration::from_secs(20);
const POLL: Duration = Duration::from_millis(10);

/// This binary, as an agent would be started. Under cgroup v2, a login session's cgroup cannot
/// give controllers to children, so where systemd will delegate a scope, the agent gets one.
pub(crate) fn as_agent() -> Result<Command> {
    let binary = std::env::current_exe()?;
    let in_scope = || {
        let mut command = Command::new("systemd-run");
        command.args((!geteuid().is_root()).then_some("--user"));
        command
            .args(["--scope", "--quiet", "--collect", "--property=Delegate=yes", "--"])
            .arg(&binary);
        command
    };
    let delegates = ["/run/systemd/system", "/sys/fs/cgroup/cgroup.controllers"]
        .iter()
        .all(|path| Path::new(path).exists())
        && in_scope().arg("--version").output().is_ok_and(|tried| tried.status.success());
    Ok(if delegates { in_scope() } else { Command::new(binary) })
}

fn spawn(mut command: Command, role: &str, dir: &Path) -> Result<Child> {
    let path = dir.join(LOG);
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(&path).at(&path)?;
    command
        .arg(role)
        .arg(dir)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log);
    anthill_agent::detach(&mut command);
    Ok(tokio::process::Command::from(command).spawn()?)
}

/// A daemon that fails says why in its last line.
fn last_words(dir: &Path) -> String {
    let log = fs::read_to_string(dir.join(LOG)).unwrap_or_default();
    let said = log.lines().last().and_then(|line| line.strip_prefix("anthill: "));
    said.map_or_else(|| format!("see {}", dir.join(LOG).display()), str::to_owned)
}

async fn within(deadline: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let polling = async {
        while !is_done() {
            sleep(POLL).await;
        }
    };
    timeout(deadline, polling).await.is_ok()
}

impl LocalCluster {
    /// Starts whichever daemons are dead, and returns when every node can take a job. Unless the
    /// cluster is only `borrowed`, that includes having its first full sample.
    pub(crate) async fn start(&self, options: &Up, borrowed: bool) -> Result<()> {
        let was_running = self.is_running();
        let mut started = self.try_start(options, borrowed, was_running).await;
        if started.is_err() && !was_running {
            // If the port was taken after we tried it, a second try moves on, or says so.
            started = self.try_start(options, borrowed, was_running).await;
        }
        started
    }

    async fn try_start(&self, options: &Up, borrowed: bool, was_running: bool) -> Result<()> {
        let nodes = self.configure(options, borrowed)?.node_names()?;
        anthill_agent::seal_descriptors()?;
        let started = tokio::select! {
            biased;
            failure = self.revive(&nodes) => failure,
            ready = self.ready(&nodes, borrowed) => ready,
        };
        if started.is_err() && !was_running {
            self.stop_daemons().await?;
        }
        started
    }

    /// Keeps looking, since a process that has just been killed holds its lock for a moment more.
    /// Returns only on failure.
    async fn revive(&self, nodes: &[Name]) -> Result<()> {
        let mut children = HashMap::<&str, Child>::new();
        loop {
            for name in [COLLECTOR].into_iter().chain(nodes.iter().map(Name::as_str)) {
                let dir = self.dir.join(name);
                if let Some(child) = children.get_mut(name) {
                    ensure!(
                        child.try_wait()?.is_none(),
                        "{name} could not start: {}",
                        last_words(&dir)
                    );
                } else if self.pid_of(name).is_none() {
                    let child = match name {
                        COLLECTOR => {
                            spawn(Command::new(std::env::current_exe()?), "collector", &dir)?
                        }
                        _ => spawn(as_agent()?, "agent", &dir)?,
                    };
                    children.insert(name, child);
                }
            }
            sleep(POLL).await;
        }
    }

    async fn ready(&self, nodes: &[Name], borrowed: bool) -> Result<()> {
        let (since, deadline) = (Timestamp::now(), Instant::now() + START_DEADLINE);
        for name in nodes {
            // Each agent is asked about itself, which proves its socket and both of its links.
            loop {
                if let Ok(Ok(Response::Nodes(all))) =
                    exchange(&self.dir.join(name.as_str()), &Request::Nodes).await
                    && let Some(node) = all.iter().find(|node| node.name == *name)
                    && node.state == MachineState::Up
                    && (borrowed || (node.seen_at > Some(since) && node.cpu_used_cores.is_some()))
                {
                    break;
                }
                ensure!(
                    Instant::now() < deadline,
                    "{name} was not ready within a minute; `anthill down` stops even a stuck process"
                );
                sleep(POLL).await;
            }
        }
        Ok(())
    }

    /// Whether any daemon or job is alive.
    pub(crate) fn has_processes(&self) -> bool {
        self.is_running() || self.has_keepers()
    }

    fn has_keepers(&self) -> bool {
        self.node_dirs().any(|dir| anthill_agent::running_jobs(&dir) > 0)
    }

    /// Cancels every job and stops the daemons. With the cluster unreachable, running jobs are
    /// stopped on their nodes, and the collector cancels the rest when it next starts.
    pub(crate) async fn stop(&self) -> Result<()> {
        if self.collector_runs() {
            let _ = timeout(STOP_DEADLINE / 2, self.cancel_all()).await;
        }
        self.stop_daemons().await?;
        self.node_dirs().for_each(|dir| anthill_agent::stop_jobs(&dir));
        let mark = self.dir.join(COLLECTOR).join(config::CANCEL_MARK);
        fs::File::create(&mark).at(&mark)?;
        ensure!(
            within(STOP_DEADLINE, || !self.has_keepers()).await,
            "some jobs have not stopped yet"
        );
        Ok(())
    }

    async fn cancel_all(&self) -> Result<()> {
        let jobs = self.jobs(JobFilter::default()).await?.into_iter().map(|job| job.id).collect();
        for job in self.ask::<Vec<JobView>>(Request::Cancel(jobs)).await? {
            if job.nodes.iter().all(|node| self.pid_of(node.as_str()).is_some()) {
                self.wait(job.id, |_| {}).await?;
            }
        }
        Ok(())
    }

    /// Agents go first, so that their last samples have somewhere to go.
    async fn stop_daemons(&self) -> Result<()> {
        for group in [self.node_dirs().collect(), vec![self.dir.join(COLLECTOR)]] {
            let stopped = signal_until_gone(&group, Signal::SIGTERM).await
                || signal_until_gone(&group, Signal::SIGKILL).await;
            ensure!(stopped, "some of the cluster's processes cannot be stopped");
        }
        Ok(())
    }
}

async fn signal_until_gone(dirs: &[PathBuf], signal: Signal) -> bool {
    let pids = || dirs.iter().filter_map(|dir| pid_lock::holder(dir));
    for pid in pids().map(|pid| Pid::from_raw(pid as i32)) {
        // It may have gone already, or have been suspended.
        let _ = kill(pid, signal).and_then(|()| kill(pid, Signal::SIGCONT));
    }
    within(STOP_DEADLINE, || pids().next().is_none()).await
}
