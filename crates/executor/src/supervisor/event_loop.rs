//! The supervisor's event loop, which runs from the start of a job's first process to the end of
//! its last.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anthill_profiler::clock::{StepDetector, shift_time};
use anthill_profiler::process::tree;
use anthill_profiler::sampling::Subject;
use anthill_protocol::Revision;
use anthill_protocol::config::settings::RevokedTokens;
use anthill_protocol::encoding::codec;
use anthill_protocol::job::launch::Launch;
use anthill_protocol::job::{Delays, JobState, Outcome, resources};
use anthill_protocol::units::format_duration;
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::close_timeout::with_close_timeout;
use super::doze::{Doze, MIN_DOZE};
use super::exec::{ChildKind, Spawner};
use super::freezer::Freezer;
use super::kill::{kill_until_gone, signal_all};
use super::late_daemon::LateDaemon;
use super::log_tail::LogTail;
use super::profile_recorder::{OomCause, ProfileRecorder, Profilers, Work};
use super::profiler_process::ProfilerHandle;
use super::steps::Steps;
use super::tasks::{TaskServer, is_agent};
use super::time_limit::TimeLimits;
use super::usage_totals::UsageTotals;
use crate::attempt::agent_request::AgentRequest;
use crate::attempt::attempt_dir::{AttemptDir, SupervisorCommand};
use crate::attempt::job_dir::SupervisorRequest;
use crate::containment::Cgroup;
use crate::os::{process, scheduling, signals};
use crate::step;

/// The time between SIGTERM and SIGKILL.
const GRACE_PERIOD: Duration = Duration::from_secs(5);
/// The interval between memory checks is the age of the job's newest task divided by this, within
/// the bounds below. Short jobs are then measured closely, and long ones cost little.
const CHECK_AGE_DIVISOR: u32 = 50;
const MIN_CHECK_INTERVAL: Duration = Duration::from_millis(20);
const MAX_CHECK_INTERVAL: Duration = Duration::from_secs(1);
/// The signals that `anthill run` may forward.
const TERMINAL_SIGNALS: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGSTOP, Signal::SIGCONT, Signal::SIGWINCH];

/// Redirects this process's signals to a descriptor that can be polled.
pub(super) fn set_up_signals() -> nix::Result<SignalFd> {
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

pub(super) struct EventLoop<'a> {
    dir: &'a AttemptDir,
    spawner: &'a Spawner<'a>,
    launch: &'a Launch,
    cgroup: Option<&'a Cgroup>,
    signals: SignalFd,
    supervisor: i32,
    /// The process whose exit ends the job, and its status once it has exited.
    main_process: (Pid, Option<ExitStatus>),
    tasks: TaskServer,
    steps: Steps,
    late_daemon: LateDaemon,
    recorder: ProfileRecorder<'a>,
    totals: UsageTotals<'a>,
    tail: LogTail,
    freezer: Freezer<'a>,
    started_at: Timestamp,
    clock: StepDetector,
    /// When the newest task started. `None` while only a step daemon has run, which needs no
    /// frequent checks.
    newest_task_at: Option<Instant>,
    next_check: Instant,
    doze: Doze,
    applied_revision: Revision,
    /// The revoked tokens that were last passed to the step daemon.
    revoked_tokens: Option<Box<RevokedTokens>>,
    limits: TimeLimits,
    /// The final state and reason of a job that is being stopped, and when SIGTERM gives way to
    /// SIGKILL.
    ending: Option<(JobState, String, Instant)>,
    /// The exit code and failure reason that a step has reported.
    step_failure: Option<(i32, String)>,
    interrupted: bool,
}

impl<'a> EventLoop<'a> {
    pub(super) fn new(
        dir: &'a AttemptDir,
        spawner: &'a Spawner,
        tasks: TaskServer,
        tail: LogTail,
        signals: SignalFd,
        profiler: Option<ProfilerHandle>,
    ) -> Self {
        let supervisor = std::process::id() as i32;
        let now = Instant::now();
        let launch = &spawner.spec.launch;
        let cgroup = spawner.spec.node_resources.cgroup.as_ref();
        let wanted = &launch.resources;
        let started_at = Timestamp::now();
        let subject = Subject {
            node: launch.own_share().node.clone(),
            job_nodes: launch.layout.shares.len(),
            started_at,
            ancestor: Some(supervisor),
        };
        Self {
            dir,
            spawner,
            launch,
            cgroup,
            signals,
            supervisor,
            main_process: (Pid::this(), None),
            tasks,
            steps: Steps::new(launch),
            late_daemon: LateDaemon::default(),
            recorder: ProfileRecorder::new(dir, Profilers::new(Work::OwnJob, subject, profiler)),
            totals: UsageTotals::new(supervisor, cgroup),
            tail,
            freezer: Freezer::new(cgroup, spawner.spec.is_guest),
            clock: StepDetector::starting_now(),
            started_at,
            newest_task_at: (launch.share == 0).then_some(now),
            next_check: now + MIN_CHECK_INTERVAL,
            doze: Doze::default(),
            applied_revision: Revision::default(),
            revoked_tokens: None,
            limits: TimeLimits::new(wanted),
            ending: None,
            step_failure: None,
            interrupted: false,
        }
    }

    /// Runs until the process `main_process` exits, and then kills whatever it left running.
    pub(super) fn run(mut self, main_process: Pid, mut submitter: Option<&UnixStream>) -> Outcome {
        self.main_process.0 = main_process;
        self.apply_desired_state();
        let mut is_dozing = false;
        loop {
            let has_children = self.reap();
            let now = Instant::now();
            let has_ended = self.main_process.1.is_some();
            if has_ended || now >= self.next_check || (is_dozing && self.doze_length(now).is_none())
            {
                self.check();
                let age = self.newest_task_at.map_or(Duration::MAX, |at| now - at);
                let pause = (age / CHECK_AGE_DIVISOR).clamp(MIN_CHECK_INTERVAL, MAX_CHECK_INTERVAL);
                let pause = pause.min(self.steps.meter.check_interval());
                self.next_check = (now + pause).min(self.recorder.next_check_at());
                let doze = self.doze_length(now);
                is_dozing = doze.is_some();
                if let Some(length) = doze {
                    self.recorder.doze();
                    self.next_check = now + length;
                }
            }
            // A supervisor that was held up may not have read the command about an extension yet.
            let limit_at = self.freezer.deadline_after(self.limits.limit_seconds());
            if self.ending.is_none() && limit_at.is_some_and(|at| now >= at) {
                self.apply_desired_state();
            }
            let time_limit = self.limits.limit_seconds();
            let warn_at = self.freezer.deadline_after(self.limits.warning_seconds());
            if warn_at.is_some_and(|at| now >= at)
                && let Some(signal) = self.limits.take_warning()
            {
                self.deliver_signal(signal);
            }
            let deadline = match &self.ending {
                Some((.., kill_at)) => Some(*kill_at),
                None => self.freezer.deadline_after(time_limit),
            };
            let due = deadline.is_some_and(|deadline| now >= deadline);
            // While the job is being stopped, its other processes get the grace period too.
            let lingering = self.ending.is_some() && has_children;
            if (has_ended && !lingering) || (due && self.ending.is_some()) {
                break;
            }
            if due {
                self.recorder.note_timeout();
                let limit = format_duration(time_limit.unwrap_or_default() as f64);
                self.begin_stop(
                    JobState::Timeout,
                    format!("reached its time limit of {limit}"),
                    GRACE_PERIOD,
                );
            }
            self.recorder.set_frozen(self.freezer.is_frozen());
            self.wait_for_events(
                &mut submitter,
                deadline.into_iter().chain(warn_at).fold(self.next_check, Instant::min),
            );
        }
        self.freezer.thaw_permanently();
        self.recorder.pauses = self.freezer.pauses();
        let all_dead = self.kill_all();
        self.outcome(all_dead)
    }

    fn doze_length(&mut self, now: Instant) -> Option<Duration> {
        let needs_checks = self.ending.is_some()
            || self.launch.time_share.is_some()
            || self.freezer.needs_checks()
            || self.steps.meter.check_interval() < MIN_DOZE;
        self.doze.observe(self.cgroup.filter(|_| !needs_checks).and_then(Cgroup::cpu_usec), now)
    }

    /// Reaps exited children. Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            let reaped = match process::reap() {
                Ok(Some(reaped)) => reaped,
                none => return none.is_ok(),
            };
            if reaped.pid == self.main_process.0 {
                self.main_process.1.get_or_insert(reaped.status);
            }
            self.recorder.ranks.note_reaped(&reaped, self.totals.peak.mapped_files());
            self.recorder.task_ended(reaped.pid);
            self.tail.note_reaped(reaped.pid);
            self.late_daemon.note_reaped(reaped.pid);
            let flags = self.steps.meter.note_reaped(&reaped, self.totals.peak.mapped_files());
            if with_close_timeout(|| self.tasks.report_exit(&reaped, flags)) {
                self.next_check = Instant::now();
            }
        }
    }

    /// Sleeps until `until`, or until something happens.
    fn wait_for_events(&mut self, submitter: &mut Option<&UnixStream>, until: Instant) {
        let control = io::stdin();
        let main_process = self.main_process.0;
        let own =
            [self.signals.as_fd(), control.as_fd()].into_iter().chain(submitter.map(AsFd::as_fd));
        let deaths = own.clone().count();
        let reports = deaths + self.recorder.ranks.pidfds().count();
        let tasks = reports + self.recorder.descriptors().count();
        let sources = own
            .chain(self.recorder.ranks.pidfds())
            .chain(self.recorder.descriptors())
            .chain(self.steps.records.descriptors())
            .chain(self.tasks.descriptors());
        let mut polled: Vec<PollFd> =
            sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let wait = until.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
        // A time slice must end promptly, so wait at real-time priority. The supervisor's other
        // work must not hold a CPU at that priority.
        let is_time_shared = self.launch.time_share.is_some();
        if is_time_shared {
            scheduling::set_low_latency(true);
        }
        let _ = poll(&mut polled, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX));
        let [has_command, has_submitter_input, has_death, has_report, has_request] =
            [1..2, 2..deaths, deaths..reports, reports..tasks, tasks..polled.len()]
                .map(|some| polled[some].iter().any(|one| one.any() == Some(true)));

        let mut stop = has_command && self.handle_commands();
        if is_time_shared {
            scheduling::set_low_latency(false);
        }
        while let Ok(Some(signal)) = self.signals.read_signal() {
            stop |= signal.ssi_signo != Signal::SIGCHLD as u32;
        }
        if has_death {
            self.next_check = Instant::now();
            self.recorder.force_scan();
        }
        // The totals of a job that uses no CPU time still change while it waits for storage or MPI.
        if has_report && self.recorder.receive() {
            self.doze = Doze::default();
        }
        if has_request {
            with_close_timeout(|| self.handle_requests());
        }
        if let Some(mut caller) = submitter.filter(|_| has_submitter_input) {
            let mut byte = [0];
            let has_byte = matches!(with_close_timeout(|| caller.read(&mut byte)), Ok(1));
            if let Some(signal) =
                TERMINAL_SIGNALS.into_iter().find(|&signal| has_byte && byte == [signal as u8])
            {
                self.interrupted |= signal == Signal::SIGINT;
                let _ = killpg(main_process, signal);
            } else {
                *submitter = None;
                self.begin_stop(
                    JobState::Cancelled,
                    "its `anthill run` was stopped".into(),
                    GRACE_PERIOD,
                );
            }
        }
        if stop {
            self.begin_stop(JobState::Cancelled, "stopped on its node".into(), GRACE_PERIOD);
        }
    }

    /// Handles the agent's commands. Returns whether one says to stop.
    fn handle_commands(&mut self) -> bool {
        let mut commands = [0; 64];
        let count = nix::unistd::read(io::stdin(), &mut commands).unwrap_or(0);
        let commands = &commands[..count];
        let pause_commands = [SupervisorCommand::Pause as u8, SupervisorCommand::Resume as u8];
        if let Some(&last_pause_command) =
            commands.iter().rfind(|command| pause_commands.contains(command))
        {
            self.freezer.set_paused(last_pause_command == SupervisorCommand::Pause as u8);
        }
        if commands.contains(&(SupervisorCommand::WriteLogTail as u8)) {
            self.tail.write_for_agent(self.dir);
        }
        if commands.contains(&(SupervisorCommand::SaveStacks as u8)) {
            self.recorder.save_stacks();
            // The request ends the profiler's doze.
            self.doze = Doze::default();
        }
        if commands.contains(&(SupervisorCommand::ReloadState as u8)) {
            self.apply_desired_state();
        }
        commands.contains(&(SupervisorCommand::Stop as u8))
    }

    fn handle_requests(&mut self) {
        self.steps.records.receive(self.ending.is_some());
        for (request, descriptors, caller) in self.tasks.poll_requests() {
            match request {
                SupervisorRequest::Spawn(_) if self.ending.is_some() => {}
                SupervisorRequest::Spawn(spawn) => {
                    let Ok(pid) = self.spawner.fork(ChildKind::Task(spawn.clone(), descriptors))
                    else {
                        continue;
                    };
                    tracing::debug!(%pid, rank = ?spawn.rank, "started a task");
                    let rank = spawn.rank.map(|rank| (rank, spawn.mpi));
                    self.recorder.task_started(pid, rank, spawn.step.as_deref());
                    self.steps.task_started(pid, spawn.member);
                    self.tasks.add(pid, &spawn, caller);
                    let now = *self.newest_task_at.insert(Instant::now());
                    self.next_check = self.next_check.min(now + MIN_CHECK_INTERVAL);
                }
                SupervisorRequest::BeginStep(start) => self.steps.records.begin(start, caller),
                SupervisorRequest::Agent(request) => {
                    self.answer_agent(request, descriptors, caller)
                }
                SupervisorRequest::Mark(label) => self.recorder.mark(&label),
                SupervisorRequest::Blame { exit_code, reason } => {
                    self.step_failure = Some((exit_code, reason))
                }
                SupervisorRequest::Abandon => self.begin_stop(
                    JobState::Cancelled,
                    "its foreground command (such as `anthill run`) has exited".into(),
                    GRACE_PERIOD,
                ),
            }
        }
    }

    fn answer_agent(&mut self, request: AgentRequest, files: Vec<OwnedFd>, mut caller: UnixStream) {
        let Some(file) = files.into_iter().next().filter(|_| is_agent(&caller)) else { return };
        let answer = match request {
            AgentRequest::ListSteps => codec::encode(&self.steps.log()),
            AgentRequest::SignalStep(signal) => codec::encode(&self.steps.signal(signal)),
            AgentRequest::OpenStepDaemon(_) if self.ending.is_some() => return,
            AgentRequest::OpenStepDaemon(credential) => {
                let port = self.late_daemon.open(self.dir, self.spawner, credential);
                let port =
                    port.inspect_err(|error| tracing::warn!(%error, "cannot start a step daemon"));
                codec::encode(&port.ok())
            }
        };
        let _ = File::from(file).write_all(&answer).and_then(|()| caller.write_all(&[0]));
    }

    fn apply_desired_state(&mut self) {
        let state = self.dir.desired_state();
        tracing::debug!(state.is_suspended, "applying the desired state");
        self.freezer.apply_desired_state(&state, self.dir.eviction_notice());
        if let Some(limit) = state.time_limit {
            self.limits.change(limit.seconds, self.freezer.run_time());
        }
        let new_signals =
            state.signals.iter().filter(|(revision, _)| *revision > self.applied_revision);
        for &(_, signal) in new_signals {
            self.deliver_signal(signal);
        }
        self.applied_revision = self.applied_revision.max(state.revision);
        if state.revoked_tokens.is_some() && state.revoked_tokens != self.revoked_tokens {
            let job_dir = &self.spawner.spec.node_resources.dir;
            let revoked = state.revoked_tokens.as_deref();
            let saved = job_dir.save_revoked_tokens(revoked, self.launch.user.uid);
            self.revoked_tokens = state.revoked_tokens.filter(|_| saved.is_ok());
        }
    }

    fn deliver_signal(&self, signal: resources::Signal) {
        let is_attached = self.launch.program.is_attached();
        // If no step is running, the signal goes to the script instead. A job that was submitted
        // through Slurm's commands is exempt. Slurm would drop the signal, so such a script does
        // not expect it, and would die of it.
        let falls_back_to_script = self.launch.share == 0 && self.launch.resources.slurm.is_none();
        let to_script = !is_attached
            && (signal.to_script
                || falls_back_to_script
                    && !step::is_any_step_running(&self.spawner.spec.node_resources.dir));
        tracing::debug!(signal.number, to_script, "delivering a signal");
        if !to_script {
            self.tasks.signal(signal.number);
        } else if self.launch.share == 0 && self.main_process.1.is_none() {
            signals::send(self.main_process.0, signal.number);
        }
    }

    fn check(&mut self) {
        if let Some(why) = self.freezer.check() {
            let node = &self.launch.own_share().node;
            self.begin_stop(
                JobState::Preempted,
                format!("was evicted from {node} because {why}"),
                GRACE_PERIOD,
            );
        }
        self.recorder.pauses = self.freezer.pauses();
        let memory = self.totals.check_memory();
        let limit = self.launch.own_share().memory_bytes;
        let oom_cause = match self.cgroup {
            Some(cgroup) => self.recorder.check_oom(cgroup),
            None => {
                limit.filter(|&limit| memory.unreclaimable() > limit).map(|_| OomCause::OwnLimit)
            }
        };
        if oom_cause.is_some() {
            self.recorder.force_scan();
        }
        self.steps.meter.enforce_limits();
        self.recorder.check(|peak_rss, processes| {
            let peak_bytes = self.totals.peak_so_far(peak_rss, processes);
            self.steps.meter.scan(processes, peak_bytes);
            peak_bytes
        });
        if let Some(cause) = oom_cause {
            if self.ending.is_none() {
                self.steps.meter.blame_for_job_oom(limit);
            }
            let node = &self.launch.own_share().node;
            let reason = cause.explain(node, self.recorder.ranks.oom_victim(), limit);
            self.begin_stop(JobState::OutOfMemory, reason, Duration::ZERO);
        }
        self.recorder.ranks.end_check();
        self.steps.meter.retire_ended();
    }

    /// Begins stopping the job. The first reason is kept, though a later call may shorten the grace
    /// period.
    fn begin_stop(&mut self, state: JobState, reason: String, grace: Duration) {
        let kill_at = Instant::now() + grace;
        if let Some((.., earlier)) = &mut self.ending {
            *earlier = kill_at.min(*earlier);
            return;
        }
        tracing::debug!(%state, reason, ?grace, "stopping the job");
        self.ending = Some((state, reason, kill_at));
        self.freezer.thaw_permanently();
        if !grace.is_zero() {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
        }
    }

    fn signal(&self, signal: Signal) {
        signal_all(tree::descendants(self.supervisor).iter().map(|stat| stat.pid), signal);
    }

    /// Kills all of the job's processes. Returns whether every one died in time.
    fn kill_all(&mut self) -> bool {
        kill_until_gone(Instant::now, || {
            if !self.reap() {
                return false;
            }
            if let Some(cgroup) = self.cgroup {
                cgroup.try_kill();
            }
            self.signal(Signal::SIGKILL);
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], 50_u8);
            while let Ok(Some(_)) = self.signals.read_signal() {}
            true
        })
    }

    fn outcome(mut self, all_dead: bool) -> Outcome {
        let usage = self.totals.usage(self.recorder.uncounted_io_bytes());
        if let Some(shift) = self.clock.take_shift() {
            shift_time(&mut self.started_at, shift);
        }
        let ended_at = Timestamp::now();
        let status = self.main_process.1;
        let () = with_close_timeout(|| drop(self.tasks));
        self.recorder.steps = with_close_timeout(|| self.steps.finish(usage.memory_peak_bytes));
        let signal = status.and_then(|status| status.signal());
        let exit_code =
            status.and_then(|status| status.code()).or(signal.map(|signal| 128 + signal));
        let step_failure = self.step_failure.filter(|(code, _)| Some(*code) == exit_code);
        let (state, reason) = match (self.ending, signal) {
            (Some((state, reason, _)), _) => (state, Some(reason)),
            _ if exit_code == Some(0) => (JobState::Completed, None),
            _ if self.interrupted => (JobState::Cancelled, Some("interrupted".into())),
            _ if self.launch.share > 0 => {
                (JobState::Failed, Some("its step daemon was killed".into()))
            }
            (None, Some(number)) => {
                (JobState::Failed, Some(format!("killed by {}", signals::name(number))))
            }
            (None, None) => (JobState::Failed, step_failure.map(|(_, reason)| reason)),
        };
        let job = self.launch.attempt().job;
        let fault = (!all_dead).then(|| {
            format!("processes of job {job} are stuck in the kernel, and could not be killed")
        });
        let breakdown = self.recorder.stop_sampling(&usage);
        let delays = Delays {
            suspended_ms: self.freezer.uncharged_ms(),
            io_seconds: breakdown.io_wait_seconds as f32,
            mpi_seconds: breakdown.sampled.mpi_seconds as f32,
        };
        let started_at = Some(self.started_at);
        let has_attempt_profile = self.recorder.finish(&usage, self.tail.finish());
        Outcome {
            state,
            exit_code,
            was_signalled: signal.is_some(),
            reason: reason.or(fault.clone()),
            started_at,
            ended_at,
            usage,
            has_attempt_profile,
            clock_skew_seconds: None,
            has_correct_weights: true,
            has_stack_profile: false,
            fault,
            delays,
        }
    }
}
