//! The attempts that this node holds: starts their keepers, meters them, and notices their ends.

use std::collections::BTreeMap;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use anthill_protocol::disk::{self, At};
use anthill_protocol::job::{JobState, Launch, Outcome};
use anthill_protocol::message::Order;
use anthill_protocol::sample::Sample;
use anthill_protocol::{AttemptId, Identity, metric};
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::watch;

use crate::attempt_dir::{AttemptDir, Brief, Traces};
use crate::containment::Meter;
use crate::containment::shelter::Shelter;
use crate::control::{Held, Jobs};
use crate::{Config, keeper, sys};

pub(crate) struct Attempts {
    dir: PathBuf,
    identity: Identity,
    shelter: Shelter,
    allows_root_jobs: bool,
    held: watch::Sender<Held>,
    /// Each with the clock at the job's start. Only the sampler uses them.
    meters: Mutex<BTreeMap<AttemptId, (i64, Meter)>>,
}

impl Jobs for Attempts {
    fn held(&self) -> watch::Receiver<Held> {
        self.held.subscribe()
    }

    fn obey(self: Arc<Self>, order: Order) {
        match order {
            Order::Launch(launch) => self.launch(*launch),
            Order::Stop(attempt) => self.stop(attempt),
            Order::Forget(attempt) => self.forget(attempt),
        }
    }
}

impl Attempts {
    /// Takes over whatever an earlier agent left in `dir`.
    pub(crate) fn adopt(
        config: &Config,
        identity: &Identity,
        shelter: Shelter,
    ) -> disk::Result<Arc<Self>> {
        let Config { ref dir, allows_root_jobs, .. } = *config;
        // Users may pass through to their own scripts, whatever our umask.
        let scripts = dir.join("scripts");
        disk::create_dir(&scripts, 0o700)?;
        fs::set_permissions(&scripts, Permissions::from_mode(0o711)).at(&scripts)?;

        let (held, meters) = (watch::Sender::default(), Mutex::default());
        let attempts = Arc::new(Self {
            dir: dir.into(),
            identity: identity.clone(),
            shelter,
            allows_root_jobs,
            held,
            meters,
        });
        for (attempt, dir) in AttemptDir::list(dir) {
            let control = dir.reach_keeper();
            if control.is_none() && dir.outcome().is_none() && matches!(dir.started(), Ok(None)) {
                // It never started, so a collector may launch it again.
                dir.remove()?;
            } else {
                attempts.set(attempt, None);
                attempts.supervise(attempt, control);
            }
        }
        Ok(attempts)
    }

    fn dir_of(&self, attempt: AttemptId) -> AttemptDir {
        AttemptDir::new(&self.dir, attempt)
    }

    fn set(&self, attempt: AttemptId, outcome: Option<Outcome>) {
        self.held.send_modify(|held| drop(held.insert(attempt, outcome)));
    }

    /// Starts holding `attempt`, unless we do already.
    fn claim(&self, attempt: AttemptId, outcome: Option<Outcome>) -> bool {
        self.held.send_if_modified(|held| {
            !held.contains_key(&attempt) && held.insert(attempt, outcome).is_none()
        })
    }

    fn launch(self: &Arc<Self>, launch: Launch) {
        let attempt = launch.attempt;
        if launch.user.uid == 0 && !self.allows_root_jobs {
            let reason = "this node's anthill.toml does not allow root's jobs";
            self.claim(
                attempt,
                Some(Outcome::unmeasured(JobState::Failed, reason, Timestamp::now())),
            );
        }
        if !self.claim(attempt, None) {
            return;
        }
        match self.start_keeper(launch) {
            Ok(()) => self.supervise(attempt, self.dir_of(attempt).reach_keeper()),
            Err(error) => {
                let reason = format!("the node could not start the job: {error}");
                self.set(
                    attempt,
                    Some(Outcome::unmeasured(JobState::NodeFail, reason, Timestamp::now())),
                );
            }
        }
    }

    fn start_keeper(&self, launch: Launch) -> disk::Result<()> {
        let Identity { cluster, machine: node, .. } = self.identity.clone();
        let dir = self.dir_of(launch.attempt);
        let tag = format!("anthill-{cluster}-{node}-{}", launch.attempt);
        let cgroup = self.shelter.cgroup.as_ref().map(|parent| parent.child(&tag));
        let script = self.dir.join("scripts").join(launch.attempt.to_string());
        let (traces, shelter) = (Traces { tag, cgroup, script }, self.shelter.keepers.clone());
        let control = dir.create(&Brief { launch, node, traces, shelter })?;

        // This path still works after the binary has been replaced.
        let program = Path::new("/proc/self/exe");
        let mut command = Command::new(program);
        command.arg0("anthill").arg("keeper").arg(&dir.0).stdin(control).stdout(Stdio::null());
        sys::detach(&mut command);
        let mut keeper = tokio::process::Command::from(command).spawn().at(program)?;
        tokio::spawn(async move { keeper.wait().await });
        Ok(())
    }

    /// Waits for the keeper to go, and then records how its job ended.
    fn supervise(self: &Arc<Self>, attempt: AttemptId, control: Option<File>) {
        let attempts = self.clone();
        tokio::spawn(async move {
            let dir = attempts.dir_of(attempt);
            // The writer of a FIFO is told of an error when the last reader has gone.
            if let Some(Ok(control)) = control.map(pipe::Sender::from_file) {
                let _ = control.ready(Interest::ERROR).await;
            }
            while dir.reach_keeper().is_some() {
                tokio::time::sleep(std::time::Duration::from_millis(100)).await;
            }
            tokio::task::spawn_blocking(move || {
                let outcome = dir.outcome().unwrap_or_else(|| keeper::clean_up_after(&dir));
                attempts.set(attempt, Some(outcome));
            });
        });
    }

    fn stop(&self, attempt: AttemptId) {
        let never_started = Outcome::unmeasured(JobState::Cancelled, "cancelled", Timestamp::now());
        if !self.claim(attempt, Some(never_started)) {
            self.dir_of(attempt).ask_to_stop();
        }
    }

    /// An attempt that still runs is stopped instead, and forgotten after its end is reported.
    fn forget(&self, attempt: AttemptId) {
        let dir = self.dir_of(attempt);
        if matches!(self.held.borrow().get(&attempt), Some(None)) {
            return dir.ask_to_stop();
        }
        if let Err(error) = dir.remove() {
            tracing::warn!(%error, "cannot remove a finished attempt");
        }
        self.held.send_modify(|held| drop(held.remove(&attempt)));
    }

    /// Adds the running jobs' counters to a sample.
    pub(crate) fn read(&self, sample: &mut Sample) {
        let running: Vec<AttemptId> = {
            let held = self.held.borrow();
            held.iter().filter(|(_, outcome)| outcome.is_none()).map(|(&id, _)| id).collect()
        };
        let mut meters = self.meters.lock();
        meters.retain(|attempt, _| running.binary_search(attempt).is_ok());
        for attempt in running {
            if !meters.contains_key(&attempt)
                && let Ok(Some(started)) = self.dir_of(attempt).started()
            {
                let meter = Meter::new(started.keeper, started.traces.cgroup);
                meters.insert(attempt, (started.clock_ms, meter));
            }
            if let Some((start_ms, meter)) = meters.get_mut(&attempt)
                && meter.sample(attempt.job, sample)
            {
                let elapsed_ms = (crate::sampler::clock_ms() - *start_ms).max(0) as u64;
                sample.put(metric::ELAPSED.of_job(attempt.job), elapsed_ms);
            }
        }
    }
}
