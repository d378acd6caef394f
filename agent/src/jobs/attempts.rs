//! Tracks this node's attempts: carries out the collector's orders, starts supervisors, and records
//! how each attempt ends.

use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anthill_executor::attempt::attempt_dir::{
    AttemptDir, AttemptResources, AttemptSpec, SupervisorCommand,
};
use anthill_executor::attempt::job_dir::JobDir;
use anthill_executor::attempt::span;
use anthill_executor::containment::allocatable::{Grant, SlotMap};
use anthill_executor::containment::delegated_cgroup::{CgroupSource, DelegatedCgroup};
use anthill_executor::supervisor;
use anthill_executor::supervisor::fork_server::ForkServer;
use anthill_protocol::encoding::disk::{self, PathContext};
use anthill_protocol::job::attempt_profile::{AgentQuery, AgentReply};
use anthill_protocol::job::launch::{DesiredState, Launch, Progress};
use anthill_protocol::job::stacks::MAX_STACK_PROFILE_BYTES;
use anthill_protocol::job::{JobState, Outcome};
use anthill_protocol::rpc::message::Order;
use anthill_protocol::telemetry::sample::Sample;
use anthill_protocol::{Address, AttemptId, Identity, RandomId};
use anthill_transport::blocking::run_blocking;
use bytes::Bytes;
use jiff::Timestamp;
use parking_lot::Mutex;
use tokio::io::Interest;
use tokio::net::unix::pipe;
use tokio::sync::watch;
use tracing::{Instrument, Span};

use super::clock_steps::ClockSteps;
use super::watchdog::{self, Watchdog};
use crate::config::Config;
use crate::connection::control::{HeldAttempts, JobRunner, StepsByAttempt};
use crate::coscheduling::Coscheduler;
use crate::external_jobs::{self, Watchers};
use crate::metering::Metering;
use crate::reservations::ReservationEnforcer;

const JOB_DIRS: &str = "jobs";

/// The attempts on this node, with the services that run and measure them.
pub(crate) struct Attempts {
    config: Config,
    binary: PathBuf,
    pub(crate) slots: SlotMap,
    identity: Identity,
    cgroup_source: Arc<CgroupSource>,
    pub(crate) watchdog: Watchdog,
    fork_server: ForkServer,
    pub(crate) watchers: Watchers,
    pub(crate) reservations: ReservationEnforcer,
    pub(crate) coscheduler: Arc<Coscheduler>,
    held: watch::Sender<HeldAttempts>,
    clock_steps: Arc<ClockSteps>,
    pub(crate) metering: Mutex<Metering>,
}

/// An order's name and attempt. The order itself is never logged, since a launch holds the user's
/// environment and the job's credential.
fn describe(order: &Order) -> (&'static str, AttemptId) {
    match order {
        Order::Launch(launch) => ("launch", launch.attempt()),
        Order::Steer(attempt, _) => ("steer", *attempt),
        Order::Stop(attempt) => ("stop", *attempt),
        Order::Follow(launch) => ("follow", launch.attempt()),
        Order::Watch(reservation) => ("watch", reservation.launch.attempt()),
        Order::Settle(attempt, _) => ("settle", *attempt),
        Order::Forget(attempt) => ("forget", *attempt),
    }
}

/// Returns the stack profile if it is within the size limit and its checksum is right. A power cut
/// can leave a partly written file, which must not replace a good checkpoint. The contents come
/// from the user, and are not decoded.
fn if_whole(stack_profile: Option<Vec<u8>>) -> Option<Bytes> {
    let profile = stack_profile.filter(|it| it.len() <= MAX_STACK_PROFILE_BYTES)?;
    let (_version, record) = profile.split_first()?;
    disk::records(record).next().flatten()?;
    Some(profile.into())
}

pub(super) fn saved_stack_profile(dir: &AttemptDir) -> Option<Bytes> {
    if_whole(dir.stack_profile())
}

/// Asks the supervisor to save a new stack profile, and returns it. An older profile is never
/// returned, because its snapshot of the threads would be mistaken for their current state.
fn fresh_stack_profile(dir: &AttemptDir) -> Option<Bytes> {
    let older = dir.stack_profile();
    if_whole(dir.request_stack_profile().filter(|newer| Some(newer) != older.as_ref()))
}

/// Whether a new desired state need not be saved. That is so if it changes only the list of revoked
/// tokens, and the job has no step daemon that could have accepted a token.
fn can_do_without(dir: &AttemptDir, mut state: DesiredState) -> bool {
    let saved = dir.desired_state();
    state.revoked_tokens.clone_from(&saved.revoked_tokens);
    state == saved && dir.ready_port().is_none()
}

impl JobRunner for Attempts {
    fn held(&self) -> watch::Receiver<HeldAttempts> {
        self.held.subscribe()
    }

    fn handle_order(self: Arc<Self>, order: Order) {
        let (name, attempt) = describe(&order);
        let _span = span(attempt).entered();
        tracing::debug!(order = name, "received an order");
        match order {
            Order::Launch(launch) => self.launch(*launch),
            Order::Steer(attempt, state) if self.is_running(attempt) => {
                let dir = self.dir_of(attempt);
                if let Err(error) = dir.set_desired_state(&state)
                    && !can_do_without(&dir, state)
                {
                    // Without its desired state, the job would never begin, or would keep running
                    // on CPUs that it no longer holds.
                    tracing::error!(%attempt, %error, "stopping a job whose desired state cannot be saved");
                    self.stop(attempt);
                }
            }
            Order::Steer(..) => {}
            Order::Stop(attempt) => self.stop(attempt),
            Order::Follow(launch) => self.metering.lock().announce(&launch),
            Order::Watch(reservation) => {
                self.metering.lock().announce(&reservation.launch);
                self.reservations.insert(*reservation);
            }
            Order::Settle(attempt, next_start) => self.finalize_external(attempt, next_start),
            Order::Forget(attempt) => self.forget(attempt),
        }
    }

    fn answer_query(&self, query: AgentQuery) -> AgentReply {
        match query {
            AgentQuery::Totals => AgentReply::Totals(self.metering.lock().totals()),
            AgentQuery::AttemptProfile { attempt, with_output } => {
                let Some(dir) = self.supervisor_or_watcher_dir(attempt) else {
                    return AgentReply::AttemptProfile(None);
                };
                let tail = with_output.then(|| dir.request_log_tail()).flatten();
                // The supervisor is asked first. If it exits in the meantime, the profile that is
                // read next has the steps.
                let wants_steps = !with_output && self.is_running(attempt);
                let steps = wants_steps.then(|| self.job_dir_of(attempt).steps()).flatten();
                let is_silent = wants_steps && steps.is_none() && dir.outcome().is_none();
                let mut attempt_profile = dir.attempt_profile();
                // A job without a profile has only just started, and its supervisor may not be
                // listening yet.
                if let Some(profile) = &mut attempt_profile {
                    profile.lacks_steps = is_silent && profile.steps.is_empty();
                }
                if tail.is_some() {
                    attempt_profile.get_or_insert_default().output_tail = tail;
                }
                if let Some(steps) = steps.filter(|log| !log.is_empty()) {
                    attempt_profile.get_or_insert_default().steps = steps;
                }
                AgentReply::AttemptProfile(attempt_profile.map(Box::new))
            }
            AgentQuery::SignalStep(attempt, signal) => {
                AgentReply::SignalStep(self.job_dir_of(attempt).signal_step(signal))
            }
            AgentQuery::OpenStepDaemon(attempt, credential) => {
                let port = self.job_dir_of(attempt).open_step_daemon(credential);
                AgentReply::StepDaemon(port.map(|port| Address { host: "localhost".into(), port }))
            }
            AgentQuery::StackProfile(attempt) => AgentReply::StackProfile(
                self.supervisor_or_watcher_dir(attempt).and_then(|dir| fresh_stack_profile(&dir)),
            ),
        }
    }

    fn clock_steps(&self) -> StepsByAttempt {
        self.clock_steps.by_attempt()
    }

    fn final_stack_profile(&self, attempt: AttemptId) -> Option<Bytes> {
        saved_stack_profile(&self.dir_of(attempt))
    }
}

impl Attempts {
    /// Takes over the attempts that an earlier agent left in the agent's directory.
    pub(crate) fn adopt(
        config: &Config,
        identity: &Identity,
        cgroup_source: Arc<CgroupSource>,
        delegated: &DelegatedCgroup,
        slots: SlotMap,
    ) -> disk::Result<Arc<Self>> {
        let dir = &config.dir;
        // Users must be able to traverse this directory to reach their own jobs' directories,
        // whatever the agent's umask.
        let jobs = dir.join(JOB_DIRS);
        disk::create_dir(&jobs, 0o700)?;
        fs::set_permissions(&jobs, Permissions::from_mode(0o711)).at(&jobs)?;

        let attempts = Arc::new(Self {
            config: config.clone(),
            binary: std::env::current_exe().at(dir)?,
            slots,
            identity: identity.clone(),
            watchers: Watchers::adopt(dir, identity.machine.clone(), delegated.supervisors.clone()),
            reservations: ReservationEnforcer::new(config),
            coscheduler: Arc::default(),
            cgroup_source,
            watchdog: Watchdog::default(),
            fork_server: ForkServer::default(),
            held: watch::Sender::default(),
            clock_steps: ClockSteps::open(dir),
            metering: Mutex::default(),
        });
        for (attempt, dir) in AttemptDir::list(dir) {
            let _span = span(attempt).entered();
            let control = dir.connect_to_supervisor();
            tracing::debug!(has_supervisor = control.is_some(), "found an earlier agent's attempt");
            if control.is_none()
                && dir.outcome().is_none()
                && matches!(dir.start_record(), Ok(None))
            {
                // The attempt never started, so a collector may launch it again.
                dir.remove()?;
            } else {
                attempts.set_progress(attempt, Progress::Launched);
                let launch = dir.spec().ok().map(|spec| spec.launch);
                if let Some(launch) = &launch {
                    attempts.coscheduler.add_job(launch, &dir);
                }
                let has_step_daemon =
                    launch.is_some_and(|launch| launch.layout.credential.is_some());
                attempts.monitor_supervisor(attempt, control, has_step_daemon);
            }
        }
        Ok(attempts)
    }

    fn dir_of(&self, attempt: AttemptId) -> AttemptDir {
        AttemptDir::new(&self.config.dir, attempt)
    }

    pub(super) fn job_dir_of(&self, attempt: AttemptId) -> JobDir {
        JobDir(self.config.dir.join(JOB_DIRS).join(attempt.to_string()))
    }

    fn supervisor_or_watcher_dir(&self, attempt: AttemptId) -> Option<AttemptDir> {
        let own = Some(self.dir_of(attempt)).filter(|dir| dir.0.exists());
        own.or_else(|| self.watchers.dir_of(attempt.job))
    }

    fn set_progress(&self, attempt: AttemptId, progress: Progress) {
        if let Progress::Ended(Outcome { state, reason, .. }) = &progress {
            tracing::debug!(%state, reason, "the attempt has ended");
        }
        self.held.send_modify(|held| drop(held.insert(attempt, progress)));
    }

    fn is_running(&self, attempt: AttemptId) -> bool {
        self.held.borrow().get(&attempt).is_some_and(|progress| !progress.has_ended())
    }

    /// Starts tracking `attempt`. Returns false if it is already tracked.
    fn insert_if_new(&self, attempt: AttemptId, progress: Progress) -> bool {
        self.held.send_if_modified(|held| {
            !held.contains_key(&attempt) && held.insert(attempt, progress).is_none()
        })
    }

    fn launch(self: &Arc<Self>, launch: Launch) {
        let attempt = launch.attempt();
        let has_step_daemon = launch.layout.credential.is_some();
        if launch.user.uid == 0 && !self.config.allows_root_jobs {
            let reason = "this node's anthill.toml does not allow root's jobs";
            let refusal = Outcome::unmeasured(JobState::Failed, reason, Timestamp::now());
            self.insert_if_new(attempt, Progress::Ended(refusal));
        }
        if !self.insert_if_new(attempt, Progress::Launched) {
            return;
        }
        match self.start_supervisor(launch) {
            Ok(()) => self.monitor_supervisor(
                attempt,
                self.dir_of(attempt).connect_to_supervisor(),
                has_step_daemon,
            ),
            Err(error) => {
                let fault = format!("the node could not start a job: {error}");
                self.set_progress(
                    attempt,
                    Progress::Ended(Outcome::not_started(fault, Timestamp::now())),
                );
            }
        }
    }

    fn start_supervisor(&self, launch: Launch) -> disk::Result<()> {
        let Identity { cluster, machine: node, .. } = &self.identity;
        let attempt = launch.attempt();
        let dir = self.dir_of(attempt);
        let delegated = self.cgroup_source.current()?;
        let max_processes = Some(self.config.allocatable.process_limit(launch.own_share().cpus));
        let grant = Grant { max_processes, ..self.slots.grant(&launch) };
        tracing::debug!(uid = launch.user.uid, cpus = ?grant.cpus, "starting a supervisor");
        let tag = format!("anthill-{cluster}-{node}-{attempt}");
        let node_resources = AttemptResources {
            cgroup: delegated.cgroup.as_ref().map(|parent| parent.child(&tag, &grant)),
            dir: self.job_dir_of(attempt),
            // Other users can write to the parent directory, so the name must be unpredictable.
            temporary: self
                .config
                .temporary_dir
                .join(format!("anthill-{attempt}-{}", RandomId::generate())),
            tag,
            user: None,
        };
        let spec = AttemptSpec {
            launch,
            grant,
            node_resources,
            hooks: self.config.hooks.clone(),
            listen: self.config.bind.ip(),
            binary: self.binary.clone(),
            supervisor_cgroups: delegated.supervisors,
            is_guest: self.config.workstation.is_some(),
        };
        self.fork_server.start_supervisor(&self.config.dir, &dir, dir.create(&spec)?).at(&dir.0)?;
        self.coscheduler.add_job(&spec.launch, &dir);
        Ok(())
    }

    /// Spawns a task that waits for the supervisor to exit, and then records the attempt's outcome.
    fn monitor_supervisor(
        self: &Arc<Self>,
        attempt: AttemptId,
        control: Option<File>,
        has_step_daemon: bool,
    ) {
        self.watchdog.watch(attempt);
        let attempts = self.clone();
        let monitor = async move {
            let dir = attempts.dir_of(attempt);
            let since = tokio::time::Instant::now();
            while has_step_daemon && dir.connect_to_supervisor().is_some() {
                if let Some(port) = dir.ready_port() {
                    tracing::debug!(port, "the step daemon is ready");
                    attempts.set_progress(attempt, Progress::Ready(port));
                    break;
                }
                tokio::time::sleep(
                    Duration::from_millis(2) + since.elapsed().min(Duration::from_secs(2)) / 10,
                )
                .await;
            }
            // The writer of a FIFO gets an error event when the last reader closes it.
            if let Some(Ok(control)) = control.map(pipe::Sender::from_file) {
                let _ = control.ready(Interest::ERROR).await;
            }
            while dir.connect_to_supervisor().is_some() {
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            let span = Span::current();
            tokio::task::spawn_blocking(move || {
                let _span = span.entered();
                attempts.coscheduler.remove_job(attempt);
                attempts.check_clock();
                let mut outcome =
                    dir.outcome().unwrap_or_else(|| supervisor::clean_up_orphaned_attempt(&dir));
                attempts.watchdog.finish(attempt, &mut outcome);
                // Hold the lock until the attempt is marked as ended, or the next sample would
                // start metering it again.
                let mut metering = attempts.metering.lock();
                metering.end(attempt, &dir, &mut outcome.usage);
                attempts.set_progress(attempt, Progress::Ended(outcome));
            });
        };
        tokio::spawn(monitor.in_current_span());
    }

    fn stop(&self, attempt: AttemptId) {
        let never_started = Outcome::unmeasured(JobState::Cancelled, "cancelled", Timestamp::now());
        if !self.insert_if_new(attempt, Progress::Ended(never_started)) {
            self.ask_supervisor_to_stop(attempt);
        }
    }

    fn ask_supervisor_to_stop(&self, attempt: AttemptId) {
        self.dir_of(attempt).send_command(SupervisorCommand::Stop);
        self.watchdog.note_cancelled(attempt);
    }

    pub(crate) async fn run_watchdog(self: &Arc<Self>) -> Infallible {
        let mut held = self.held.subscribe();
        loop {
            let _ = held.wait_for(|held| !held.is_empty()).await;
            tokio::time::sleep(watchdog::CHECK_INTERVAL).await;
            let attempts = self.clone();
            run_blocking(move || attempts.watchdog.check(&attempts.config.dir)).await;
        }
    }

    /// Finalizes a reservation or a Slurm job. Afterwards it is tracked like any other attempt that
    /// has ended.
    fn finalize_external(self: Arc<Self>, attempt: AttemptId, next_start: Option<Timestamp>) {
        self.reservations.end(attempt.job);
        if !self.insert_if_new(attempt, Progress::Launched) {
            return;
        }
        let span = Span::current();
        tokio::task::spawn_blocking(move || {
            let _span = span.entered();
            let job = (attempt.job, next_start);
            let seen = self.watchers.finalize(job, &self.dir_of(attempt), &self.metering);
            let unseen = || Outcome::unmeasured(JobState::Completed, "", Timestamp::now());
            self.set_progress(attempt, Progress::Ended(seen.unwrap_or_else(unseen)));
        });
    }

    /// Enforces reservations and keeps the watchers up to date. Slurm's jobs are looked for only
    /// while `follows` is true.
    pub(crate) async fn run_external_jobs(
        self: &Arc<Self>,
        mut follows: watch::Receiver<bool>,
    ) -> Infallible {
        loop {
            if self.watchers.is_idle() {
                tokio::select! {
                    _ = follows.wait_for(|follows| *follows) => {}
                    () = self.reservations.wait_for_any() => {}
                }
            }
            let attempts = self.clone();
            let follows = *follows.borrow();
            run_blocking(move || {
                let logins = attempts.reservations.enforce(&attempts.metering);
                attempts.watchers.reconcile(
                    follows,
                    logins,
                    &attempts.fork_server,
                    &attempts.metering,
                )
            })
            .await;
            tokio::time::sleep(external_jobs::DISCOVERY_INTERVAL).await;
        }
    }

    /// Removes a finished attempt. An attempt that is still running is stopped instead, and is
    /// forgotten after its end has been reported.
    fn forget(&self, attempt: AttemptId) {
        let dir = self.dir_of(attempt);
        if self.is_running(attempt) {
            return self.ask_supervisor_to_stop(attempt);
        }
        if let Err(error) = dir.remove() {
            tracing::warn!(%error, "cannot remove a finished attempt");
        }
        self.metering.lock().forget(attempt);
        self.held.send_modify(|held| drop(held.remove(&attempt)));
    }

    pub(crate) fn running(&self) -> Vec<(AttemptId, AttemptDir)> {
        let held = self.held.borrow();
        let running = held.iter().filter(|(_, progress)| !progress.has_ended());
        running.map(|(&attempt, _)| (attempt, self.dir_of(attempt))).collect()
    }

    /// The running attempts, and the external ones that a collector has announced and that have a
    /// watcher.
    pub(super) async fn profiled(self: &Arc<Self>) -> Vec<(AttemptId, AttemptDir)> {
        let mut profiled = self.running();
        if !self.watchers.is_idle() {
            let attempts = self.clone();
            let external = run_blocking(move || {
                let announced = attempts.metering.lock().announced_attempts();
                let watched = |it: AttemptId| Some((it, attempts.watchers.dir_of(it.job)?));
                announced.into_iter().filter_map(watched).collect::<Vec<_>>()
            });
            profiled.extend(external.await);
        }
        profiled
    }

    /// If the node's clock has been set, notes the clock step for every running attempt, and has it
    /// reported.
    pub(crate) fn check_clock(&self) {
        let running = || {
            let mut running = self.metering.lock().announced_attempts();
            running.extend(self.running().into_iter().map(|(attempt, _)| attempt));
            running.sort_unstable();
            running.dedup();
            running
        };
        if self.clock_steps.check(running, |attempt| self.held.borrow().contains_key(attempt)) {
            self.held.send_modify(|_| {});
        }
    }

    /// Adds the running jobs' series to `sample`. See [`Metering::sample_jobs`].
    pub(crate) fn sample_jobs(&self, sample: &mut Sample) -> u64 {
        let mut metering = self.metering.lock();
        metering.sample_jobs(self.running(), sample)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_torn_stack_profile_is_not_sent() {
        let scratch = tempfile::tempdir().unwrap();
        let dir = AttemptDir(scratch.path().into());
        let is_sent = |bytes: &[u8]| {
            dir.save_stack_profile(bytes).unwrap();
            saved_stack_profile(&dir).is_some()
        };
        let mut whole = vec![1];
        disk::put_record(&mut whole, b"samples");
        assert!(is_sent(&whole));
        for length in 0..whole.len() {
            let mut torn = whole[..length].to_vec();
            assert!(!is_sent(&torn));
            torn.resize(whole.len(), 0);
            assert!(!is_sent(&torn));
        }
    }
}
