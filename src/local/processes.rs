//! Starts and stops a local cluster's daemons. The caller holds the turn.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::disk::At;
use anthill_protocol::message::Asked;
use anthill_protocol::request::{Action, FromResponse, Request};
use anthill_protocol::search::JobFilter;
use anthill_protocol::status::Status;
use anthill_protocol::view::{JobView, MachineState, NodeView};
use anyhow::{Result, ensure};
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::{LocalCluster, Settings};
use crate::cli::Up;
use crate::client::{Client, exchange};
use crate::daemon::pid_lock::{self, Holder};

const LOG: &str = "daemon.log";
const START_DEADLINE: Duration = Duration::from_secs(60);
const STOP_DEADLINE: Duration = Duration::from_secs(20);
/// A daemon with a thread stuck in a hung mount has stopped, but never exits.
const EXIT_DEADLINE: Duration = Duration::from_secs(3);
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
        .args([role, "--local"])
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
        let settings = self.configure(options, borrowed)?;
        anthill_agent::seal_descriptors()?;
        let started = tokio::select! {
            biased;
            failure = self.revive(&settings) => failure,
            ready = self.ready(&settings, borrowed) => ready,
        };
        if started.is_err() && !was_running {
            self.stop_daemons().await?;
        }
        started
    }

    /// Keeps looking, since a process that has just been killed holds its lock for a moment more.
    /// Returns only on failure.
    async fn revive(&self, settings: &Settings) -> Result<()> {
        let (collectors, nodes) = (settings.collector_names()?, settings.node_names()?);
        let mut children = HashMap::<&str, Child>::new();
        loop {
            for machine in collectors.iter().chain(&nodes) {
                let name = machine.as_str();
                let dir = self.dir.join(name);
                if let Some(child) = children.get_mut(name) {
                    ensure!(
                        child.try_wait()?.is_none(),
                        "{name} could not start: {}",
                        last_words(&dir)
                    );
                } else if self.pid_of(name).is_none() {
                    let child = match collectors.contains(machine) {
                        true => spawn(Command::new(std::env::current_exe()?), "collector", &dir)?,
                        false => spawn(as_agent()?, "agent", &dir)?,
                    };
                    children.insert(name, child);
                }
            }
            sleep(POLL).await;
        }
    }

    async fn ready(&self, settings: &Settings, borrowed: bool) -> Result<()> {
        let (since, deadline) = (Timestamp::now(), Instant::now() + START_DEADLINE);
        // Each collector can be lost once this returns, if there are enough.
        let voters = (settings.collectors.min(5) as usize - 1) / 2 * 2 + 1;
        for name in settings.collector_names()? {
            let is_ready = |status: Status| {
                let votes = status.collectors.iter().filter(|one| one.voter).count();
                let has_caught_up = status
                    .collectors
                    .iter()
                    .all(|one| one.decisions_behind.is_some_and(|n| n < 100));
                // Copying a long history to a new collector is not worth waiting for.
                let has_settled = voters == 1
                    || status.survives_failure
                    || Instant::now() + START_DEADLINE / 6 * 5 > deadline;
                status.quorum && votes == voters && has_caught_up && has_settled
            };
            self.until(name.as_str(), Request::Status, deadline, is_ready).await?;
        }

        for name in settings.node_names()? {
            // Each agent is asked about itself, which proves its socket and its link.
            let is_ready = |nodes: Vec<NodeView>| {
                nodes.iter().filter(|node| node.name == name).any(|node| {
                    let has_sampled = node.seen_at > Some(since) && node.cpu_used_cores.is_some();
                    let is_offering = settings.is_offered_by(node);
                    is_offering
                        && (has_sampled || borrowed && node.state != MachineState::Unreachable)
                })
            };
            self.until(name.as_str(), Request::Nodes, deadline, is_ready).await?;
        }
        Ok(())
    }

    /// Asks one daemon until its answer will do.
    async fn until<T: FromResponse>(
        &self,
        name: &str,
        request: Request,
        deadline: Instant,
        will_do: impl Fn(T) -> bool,
    ) -> Result<()> {
        let asked = Asked { request, collector: None, token: None };
        loop {
            if let Ok(Ok(response)) = exchange(&self.dir.join(name), &asked).await
                && will_do(T::from_response(response)?)
            {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "{name} was not ready within a minute; `anthill down` stops even a stuck process"
            );
            sleep(POLL).await;
        }
    }

    /// Whether any daemon or job is alive.
    pub(crate) fn has_processes(&self) -> bool {
        self.is_running() || self.has_keepers()
    }

    fn has_keepers(&self) -> bool {
        self.node_dirs().any(|dir| anthill_agent::running_jobs(&dir) > 0)
    }

    /// Cancels every job and stops the daemons. With the cluster unreachable, running jobs are
    /// stopped on their nodes, and the collectors cancel the rest when they next start.
    pub(crate) async fn stop(&self) -> Result<()> {
        if self.has_collector() {
            let _ = timeout(STOP_DEADLINE / 2, self.cancel_all()).await;
        }
        self.stop_daemons().await?;
        self.node_dirs().for_each(|dir| anthill_agent::stop_jobs(&dir));
        let mut settings = self.settings()?;
        settings.downs += 1;
        self.save(&settings)?;
        ensure!(
            within(STOP_DEADLINE, || !self.has_keepers()).await,
            "some jobs have not stopped yet"
        );
        Ok(())
    }

    async fn cancel_all(&self) -> Result<()> {
        let client = Client::from(self);
        let jobs = client.jobs(JobFilter::default()).await?.into_iter().map(|job| job.id).collect();
        for job in client.ask::<Vec<JobView>>(Request::act(Action::Cancel, jobs)).await? {
            if job.nodes.iter().all(|node| self.pid_of(node.as_str()).is_some()) {
                client.wait(job.id, |_| {}).await?;
            }
        }
        Ok(())
    }

    /// Agents go first, so that their last samples have somewhere to go.
    async fn stop_daemons(&self) -> Result<()> {
        for group in [self.node_dirs().collect(), self.collector_dirs().collect::<Vec<_>>()] {
            let daemons: Vec<Holder> = group.iter().filter_map(|dir| Holder::of(dir)).collect();
            let stopped = signal_until_gone(&group, Signal::SIGTERM).await
                || signal_until_gone(&group, Signal::SIGKILL).await;
            ensure!(stopped, "some of the cluster's processes cannot be stopped");
            within(EXIT_DEADLINE, || daemons.iter().all(Holder::has_exited)).await;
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
