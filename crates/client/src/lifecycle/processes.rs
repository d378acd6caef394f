//! Starts and stops a local cluster's daemons. The caller must hold the lifecycle lock.

use std::collections::HashMap;
use std::fs::{self, OpenOptions};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::api::search::JobFilter;
use anthill_protocol::api::status::Status;
use anthill_protocol::api::view::{JobView, MachineState, NodeView};
use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::rpc::message::ClientRequest;
use anthill_protocol::rpc::request::{FromResponse, JobAction, Request};
use anyhow::{Result, ensure};
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, geteuid};
use tokio::process::Child;
use tokio::time::{sleep, timeout};

use super::options::Up;
use super::settings::LocalSettings;
use crate::client::{Client, exchange};
use crate::deployment::local::LocalCluster;
use crate::deployment::pid_lock::{self, LockHolder};

const LOG_FILE: &str = "daemon.log";
const START_TIMEOUT: Duration = Duration::from_secs(60);
const STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// How long to wait for a stopped daemon to exit. A daemon with a thread stuck in a hung mount
/// never exits.
const EXIT_TIMEOUT: Duration = Duration::from_secs(3);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Returns a command that runs this binary the way an agent is run. Under cgroup v2, a login
/// session's cgroup cannot give controllers to its children, so the agent gets a delegated systemd
/// scope where that is possible.
pub fn agent_command() -> Result<Command> {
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
    let path = dir.join(LOG_FILE);
    let log = OpenOptions::new().append(true).create(true).mode(0o600).open(&path).at(&path)?;
    command
        .args([role, "--local"])
        .arg(dir)
        .current_dir("/")
        .stdin(Stdio::null())
        .stdout(Stdio::null())
        .stderr(log);
    anthill_executor::os::process::detach(&mut command);
    Ok(tokio::process::Command::from(command).spawn()?)
}

/// Returns why a daemon failed, from the last line of its log.
fn failure_reason(dir: &Path) -> String {
    let log = fs::read_to_string(dir.join(LOG_FILE)).unwrap_or_default();
    let said = log.lines().last().and_then(|line| line.strip_prefix("anthill: "));
    said.map_or_else(|| format!("see {}", dir.join(LOG_FILE).display()), str::to_owned)
}

async fn poll_until(deadline: Duration, mut is_done: impl FnMut() -> bool) -> bool {
    let polling = async {
        while !is_done() {
            sleep(POLL_INTERVAL).await;
        }
    };
    timeout(deadline, polling).await.is_ok()
}

impl LocalCluster {
    /// Starts whichever daemons are dead, and returns when every node can take a job. Unless the
    /// cluster is temporary, each node must also have sent its first full sample.
    pub async fn start(&self, options: &Up, is_temporary: bool) -> Result<()> {
        let was_running = self.is_running();
        let mut started = self.try_start(options, is_temporary, was_running).await;
        if started.is_err() && !was_running {
            // A port may have been taken since it was tested. A second try picks another port, or
            // reports that the port is in use.
            started = self.try_start(options, is_temporary, was_running).await;
        }
        started
    }

    async fn try_start(&self, options: &Up, is_temporary: bool, was_running: bool) -> Result<()> {
        let settings = self.configure(options, is_temporary)?;
        anthill_executor::os::descriptors::set_cloexec_on_all()?;
        let started = tokio::select! {
            biased;
            failure = self.spawn_missing(&settings) => failure,
            result = self.wait_until_ready(&settings, is_temporary) => result,
        };
        if started.is_err() && !was_running {
            self.stop_daemons().await?;
        }
        started
    }

    /// Starts each daemon that is not running, and returns only on failure. The check is repeated,
    /// since a process that was just killed holds its lock a moment longer.
    async fn spawn_missing(&self, settings: &LocalSettings) -> Result<()> {
        let collectors = settings.collector_names()?;
        let nodes = settings.node_names()?;
        let mut children = HashMap::<&str, Child>::new();
        loop {
            for machine in collectors.iter().chain(&nodes) {
                let name = machine.as_str();
                let dir = self.dir.join(name);
                if let Some(child) = children.get_mut(name) {
                    ensure!(
                        child.try_wait()?.is_none(),
                        "{name} could not start: {}",
                        failure_reason(&dir)
                    );
                } else if self.pid_of(name).is_none() {
                    let child = match collectors.contains(machine) {
                        true => spawn(Command::new(std::env::current_exe()?), "collector", &dir)?,
                        false => spawn(agent_command()?, "agent", &dir)?,
                    };
                    children.insert(name, child);
                }
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn wait_until_ready(&self, settings: &LocalSettings, is_temporary: bool) -> Result<()> {
        let since = Timestamp::now();
        let deadline = Instant::now() + START_TIMEOUT;
        // Wait for all the voters, so that a large enough cluster can survive the loss of any
        // collector once this returns.
        let voters = (settings.collectors.min(5) as usize - 1) / 2 * 2 + 1;
        for name in settings.collector_names()? {
            let is_ready = |status: Status| {
                let votes = status.collectors.iter().filter(|one| one.voter).count();
                let has_caught_up = status
                    .collectors
                    .iter()
                    .all(|one| one.decisions_behind.is_some_and(|n| n < 100));
                // Wait only briefly for replication, since copying a long history to a new
                // collector is not worth the delay.
                let has_settled = voters == 1
                    || status.survives_failure
                    || Instant::now() + START_TIMEOUT / 6 * 5 > deadline;
                status.quorum && votes == voters && has_caught_up && has_settled
            };
            self.poll_daemon(name.as_str(), Request::Status, deadline, is_ready).await?;
        }

        for name in settings.node_names()? {
            // Ask each agent about itself, which tests both its socket and its link to a collector.
            let is_ready = |nodes: Vec<NodeView>| {
                nodes.iter().filter(|node| node.name == name).any(|node| {
                    let has_sampled = node.seen_at > Some(since) && node.cpu_used_cores.is_some();
                    let is_offering = settings.is_offered_by(node);
                    is_offering
                        && (has_sampled || is_temporary && node.state != MachineState::Unreachable)
                })
            };
            self.poll_daemon(name.as_str(), Request::Nodes, deadline, is_ready).await?;
        }
        Ok(())
    }

    /// Repeats a request to one daemon until `is_ready` accepts the response.
    async fn poll_daemon<T: FromResponse>(
        &self,
        name: &str,
        request: Request,
        deadline: Instant,
        is_ready: impl Fn(T) -> bool,
    ) -> Result<()> {
        let asked = ClientRequest { request, collector: None, token: None };
        loop {
            if let Ok(Ok(response)) = exchange(&self.dir.join(name), &asked).await
                && is_ready(T::from_response(response)?)
            {
                return Ok(());
            }
            ensure!(
                Instant::now() < deadline,
                "{name} was not ready within a minute; `anthill down` stops even a stuck process"
            );
            sleep(POLL_INTERVAL).await;
        }
    }

    /// Returns whether any daemon or job is alive.
    pub fn has_processes(&self) -> bool {
        self.is_running() || self.has_supervisors()
    }

    fn has_supervisors(&self) -> bool {
        self.node_dirs().any(|dir| anthill_agent::jobs::watchdog::running_jobs(&dir) > 0)
    }

    /// Cancels every job and stops the daemons. If the cluster is unreachable, running jobs are
    /// stopped on their nodes, and the collectors cancel the rest when they next start.
    pub async fn stop(&self) -> Result<()> {
        if self.has_collector() {
            let _ = timeout(STOP_TIMEOUT / 2, self.cancel_all()).await;
        }
        self.stop_daemons().await?;
        for dir in self.node_dirs() {
            anthill_agent::jobs::watchdog::stop_jobs(&dir);
        }
        let mut settings = self.settings()?;
        settings.stop_count += 1;
        self.save(&settings)?;
        ensure!(
            poll_until(STOP_TIMEOUT, || !self.has_supervisors()).await,
            "some jobs have not stopped yet"
        );
        Ok(())
    }

    async fn cancel_all(&self) -> Result<()> {
        let client = Client::from(self);
        let jobs = client.jobs(JobFilter::default()).await?.into_iter().map(|job| job.id).collect();
        for job in client.request::<Vec<JobView>>(Request::act(JobAction::Cancel, jobs)).await? {
            if job.nodes.iter().all(|node| self.pid_of(node.as_str()).is_some()) {
                client.wait(job.id, |_| {}).await?;
            }
        }
        Ok(())
    }

    /// Stops the daemons. Agents go first, so that the collectors can still receive their last
    /// samples.
    async fn stop_daemons(&self) -> Result<()> {
        for group in [self.node_dirs().collect(), self.collector_dirs().collect::<Vec<_>>()] {
            let daemons: Vec<LockHolder> =
                group.iter().filter_map(|dir| LockHolder::of(dir)).collect();
            let stopped = signal_until_gone(&group, Signal::SIGTERM).await
                || signal_until_gone(&group, Signal::SIGKILL).await;
            ensure!(stopped, "some of the cluster's processes cannot be stopped");
            poll_until(EXIT_TIMEOUT, || daemons.iter().all(LockHolder::has_exited)).await;
        }
        Ok(())
    }
}

async fn signal_until_gone(dirs: &[PathBuf], signal: Signal) -> bool {
    let pids = || dirs.iter().filter_map(|dir| pid_lock::holder(dir));
    for pid in pids().map(|pid| Pid::from_raw(pid as i32)) {
        // The process may have exited already. It may also be suspended, which is why SIGCONT
        // follows.
        let _ = kill(pid, signal).and_then(|()| kill(pid, Signal::SIGCONT));
    }
    poll_until(STOP_TIMEOUT, || pids().next().is_none()).await
}
