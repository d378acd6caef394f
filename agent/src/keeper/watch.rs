//! The keeper's watch over a running job, from its first process to its last.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anthill_protocol::job::{Delays, JobState, Outcome};
use anthill_protocol::launch::Launch;
use anthill_protocol::settings::RevokedTokens;
use anthill_protocol::units::format_duration;
use anthill_protocol::{Revision, resources};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::unistd::Pid;

use super::brake::Brake;
use super::observer::{Observer, OomCause};
use super::start::{Child, Starter};
use super::tail::Tail;
use super::tasks::Tasks;
use super::totals::Totals;
use super::{kill_until_gone, signal_all, warily};
use crate::attempt_dir::{AttemptDir, Nudge};
use crate::containment::{Cgroup, tree};
use crate::job_dir::Errand;
use crate::{step, sys};

/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Memory is checked every fiftieth of the age of the job's newest task, within these bounds, so
/// that short jobs are seen closely and long ones cost little.
const CHECK_SHARE: u32 = 50;
const FASTEST_CHECK: Duration = Duration::from_millis(20);
const SLOWEST_CHECK: Duration = Duration::from_secs(1);
/// What `anthill run` may pass on.
const TERMINAL_SIGNALS: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGSTOP, Signal::SIGCONT, Signal::SIGWINCH];

/// Adopts the job's orphans, and turns signals into something to poll.
pub(super) fn take_signals() -> nix::Result<SignalFd> {
    nix::sys::prctl::set_child_subreaper(true)?;
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    signals.thread_block()?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

pub(super) struct Watch<'a> {
    dir: &'a AttemptDir,
    starter: &'a Starter<'a>,
    launch: &'a Launch,
    cgroup: Option<&'a Cgroup>,
    signals: SignalFd,
    keeper: i32,
    /// The process with which the job ends, and its status once it has.
    first: (Pid, Option<ExitStatus>),
    tasks: Tasks,
    observer: Observer<'a>,
    totals: Totals<'a>,
    tail: Tail,
    brake: Brake<'a>,
    started_at: Timestamp,
    /// None while only a porter has run, which needs no close look.
    newest_at: Option<Instant>,
    next_check: Instant,
    steered: Revision,
    /// What the porter has last been told.
    revoked_tokens: Option<Box<RevokedTokens>>,
    warning: Option<(resources::Signal, u64)>,
    /// Why we are ending the job, and when asking turns into killing.
    ending: Option<(JobState, String, Instant)>,
    /// What a step said of its failure, with its exit code.
    blame: Option<(i32, String)>,
    interrupted: bool,
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        dir: &'a AttemptDir,
        starter: &'a Starter,
        tasks: Tasks,
        tail: Tail,
        signals: SignalFd,
    ) -> Self {
        let (keeper, now) = (std::process::id() as i32, Instant::now());
        let (launch, cgroup) = (&starter.brief.launch, starter.brief.traces.cgroup.as_ref());
        let wanted = &launch.resources;
        Self {
            dir,
            starter,
            launch,
            cgroup,
            signals,
            keeper,
            first: (Pid::this(), None),
            tasks,
            observer: Observer::new(dir),
            totals: Totals::new(keeper, cgroup),
            tail,
            brake: Brake::new(cgroup, starter.brief.is_guest),
            started_at: Timestamp::now(),
            newest_at: (launch.share == 0).then_some(now),
            next_check: now + FASTEST_CHECK,
            steered: Revision::default(),
            revoked_tokens: None,
            warning: wanted
                .warning
                .zip(wanted.time_seconds)
                .map(|((signal, notice), limit)| (signal, limit.saturating_sub(notice))),
            ending: None,
            blame: None,
            interrupted: false,
        }
    }

    /// The job ends when `first` does, and whatever it left running is killed.
    pub(super) fn until_end(mut self, first: Pid, mut line: Option<&UnixStream>) -> Outcome {
        let time_limit = self.launch.resources.time_seconds;
        self.first.0 = first;
        self.steer();
        loop {
            let has_children = self.reap();
            let (now, has_ended) = (Instant::now(), self.first.1.is_some());
            if has_ended || now >= self.next_check {
                self.check();
                let age = self.newest_at.map_or(Duration::MAX, |at| now - at);
                let pause = (age / CHECK_SHARE).clamp(FASTEST_CHECK, SLOWEST_CHECK);
                self.next_check = (now + pause).min(self.observer.due());
            }
            let warn_at = self.brake.reaches(self.warning.map(|(_, seconds)| seconds));
            if let Some((signal, _)) = self.warning.take_if(|_| warn_at.is_some_and(|at| now >= at))
            {
                self.deliver(signal);
            }
            let deadline = match &self.ending {
                Some((.., kill_at)) => Some(*kill_at),
                None => self.brake.reaches(time_limit),
            };
            let due = deadline.is_some_and(|deadline| now >= deadline);
            // While the job is being asked to stop, its other processes get their grace too.
            let lingering = self.ending.is_some() && has_children;
            if (has_ended && !lingering) || (due && self.ending.is_some()) {
                break;
            }
            if due {
                let limit = format_duration(time_limit.unwrap_or_default() as f64);
                self.end(JobState::Timeout, format!("reached its time limit of {limit}"), GRACE);
            }
            self.listen(
                &mut line,
                deadline.into_iter().chain(warn_at).fold(self.next_check, Instant::min),
            );
        }
        self.brake.release();
        self.observer.pauses = self.brake.pauses();
        let all_dead = self.kill_all();
        self.outcome(all_dead)
    }

    /// Reaps the dead. Returns whether any child is left.
    fn reap(&mut self) -> bool {
        loop {
            let reaped = match sys::reap() {
                Ok(Some(reaped)) => reaped,
                none => return none.is_ok(),
            };
            if reaped.pid == self.first.0 {
                self.first.1.get_or_insert(reaped.status);
            }
            self.observer.ranks.note_reaped(&reaped, self.totals.peak.mapped_files());
            self.observer.task_ended(reaped.pid);
            self.tail.note_reaped(reaped.pid);
            if warily(|| self.tasks.tell_end(&reaped)) {
                self.next_check = Instant::now();
            }
        }
    }

    /// Sleeps until `until`, or until something happens.
    fn listen(&mut self, line: &mut Option<&UnixStream>, until: Instant) {
        let (control, first) = (io::stdin(), self.first.0);
        let own = [self.signals.as_fd(), control.as_fd()].into_iter().chain(line.map(AsFd::as_fd));
        let (deaths, tasks) =
            (own.clone().count(), own.clone().count() + self.observer.ranks.deaths().count());
        let sources = own.chain(self.observer.ranks.deaths()).chain(self.tasks.descriptors());
        let mut polled: Vec<PollFd> =
            sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let wait = until.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
        // A turn must end on time, and nothing else that a keeper does may hold a CPU.
        let takes_turns = self.launch.rota.is_some();
        takes_turns.then(|| sys::set_punctual(true));
        let _ = poll(&mut polled, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX));
        let [is_nudged, called, has_death, has_errand] =
            [1..2, 2..deaths, deaths..tasks, tasks..polled.len()]
                .map(|some| polled[some].iter().any(|one| one.any() == Some(true)));

        let mut stop = is_nudged && self.take_nudges();
        takes_turns.then(|| sys::set_punctual(false));
        while let Ok(Some(signal)) = self.signals.read_signal() {
            stop |= signal.ssi_signo != Signal::SIGCHLD as u32;
        }
        if has_death {
            self.next_check = Instant::now();
            self.observer.hurry();
        }
        if has_errand {
            warily(|| self.run_errands());
        }
        if let Some(mut caller) = line.filter(|_| called) {
            let mut byte = [0];
            let has_spoken = matches!(warily(|| caller.read(&mut byte)), Ok(1));
            if let Some(signal) =
                TERMINAL_SIGNALS.into_iter().find(|&signal| has_spoken && byte == [signal as u8])
            {
                self.interrupted |= signal == Signal::SIGINT;
                let _ = killpg(first, signal);
            } else {
                *line = None;
                self.end(JobState::Cancelled, "its `anthill run` was stopped".into(), GRACE);
            }
        }
        if stop {
            self.end(JobState::Cancelled, "stopped on its node".into(), GRACE);
        }
    }

    /// Returns whether one says to stop.
    fn take_nudges(&mut self) -> bool {
        let mut nudges = [0; 64];
        let count = nix::unistd::read(io::stdin(), &mut nudges).unwrap_or(0);
        let (nudges, turns) = (&nudges[..count], [Nudge::Wait as u8, Nudge::Go as u8]);
        if let Some(&turn) = nudges.iter().rfind(|nudge| turns.contains(nudge)) {
            self.brake.wait_for_turn(turn == Nudge::Wait as u8);
        }
        if nudges.contains(&(Nudge::Tail as u8)) {
            self.tail.tell(self.dir);
        }
        if nudges.contains(&(Nudge::Steer as u8)) {
            self.steer();
        }
        nudges.contains(&(Nudge::Stop as u8))
    }

    fn run_errands(&mut self) {
        for (errand, descriptors, caller) in self.tasks.hear() {
            match errand {
                Errand::Spawn(_) if self.ending.is_some() => {}
                Errand::Spawn(spawn) => {
                    let Ok(pid) = self.starter.fork(Child::Task(spawn.clone(), descriptors)) else {
                        continue;
                    };
                    self.observer.task_started(pid, spawn.rank, spawn.step.as_deref());
                    self.tasks.add(pid, &spawn, caller);
                    let now = *self.newest_at.insert(Instant::now());
                    self.next_check = self.next_check.min(now + FASTEST_CHECK);
                }
                Errand::Mark(label) => self.observer.mark(&label),
                Errand::Blame { exit_code, reason } => self.blame = Some((exit_code, reason)),
                Errand::Abandon => self.end(
                    JobState::Cancelled,
                    "the command that it was attached to has gone".into(),
                    GRACE,
                ),
            }
        }
    }

    fn steer(&mut self) {
        let steering = self.dir.steering();
        self.brake.steer(&steering, self.dir.notice());
        let news = steering.signals.iter().filter(|(revision, _)| *revision > self.steered);
        news.for_each(|&(_, signal)| self.deliver(signal));
        self.steered = self.steered.max(steering.revision);
        if steering.revoked_tokens.is_some() && steering.revoked_tokens != self.revoked_tokens {
            let job_dir = &self.starter.brief.traces.dir;
            let revoked = steering.revoked_tokens.as_deref();
            let saved = job_dir.save_revoked_tokens(revoked, self.launch.user.uid);
            self.revoked_tokens = steering.revoked_tokens.filter(|_| saved.is_ok());
        }
    }

    fn deliver(&self, signal: resources::Signal) {
        let is_attached = self.launch.program.is_attached();
        // Slurm would drop it, and a script that has not asked for a signal dies of it.
        let stands_in = self.launch.share == 0 && self.launch.resources.slurm.is_none();
        let to_script = !is_attached
            && (signal.to_script
                || stands_in && !step::any_step_runs(&self.starter.brief.traces.dir));
        if !to_script {
            self.tasks.signal(signal.number);
        } else if self.launch.share == 0 && self.first.1.is_none() {
            sys::signal(self.first.0, signal.number);
        }
    }

    fn check(&mut self) {
        if let Some(why) = self.brake.check() {
            let node = &self.launch.own_share().node;
            self.end(JobState::Preempted, format!("had to leave {node}, since {why}"), GRACE);
        }
        self.observer.pauses = self.brake.pauses();
        let memory = self.totals.check_memory();
        let limit = self.launch.own_share().memory_bytes;
        let oom_cause = match self.cgroup {
            Some(cgroup) => self.observer.check_oom(cgroup),
            None => limit.filter(|&limit| memory.need() > limit).map(|_| OomCause::OwnLimit),
        };
        if oom_cause.is_some() {
            self.observer.hurry();
        }
        self.observer.check(|mark, processes| self.totals.peak_so_far(mark, processes));
        if let Some(cause) = oom_cause {
            let node = &self.launch.own_share().node;
            let reason = cause.explain(node, self.observer.ranks.victim(), limit);
            self.end(JobState::OutOfMemory, reason, Duration::ZERO);
        }
        self.observer.ranks.end_check();
    }

    /// The first reason stands, though a later one may shorten the grace.
    fn end(&mut self, state: JobState, reason: String, grace: Duration) {
        let kill_at = Instant::now() + grace;
        if let Some((.., earlier)) = &mut self.ending {
            *earlier = kill_at.min(*earlier);
            return;
        }
        self.ending = Some((state, reason, kill_at));
        self.brake.release();
        if !grace.is_zero() {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
        }
    }

    fn signal(&self, signal: Signal) {
        signal_all(tree::descendants(self.keeper).iter().map(|stat| stat.pid), signal);
    }

    /// Returns whether every process died.
    fn kill_all(&mut self) -> bool {
        kill_until_gone(Instant::now, || {
            if !self.reap() {
                return false;
            }
            self.cgroup.inspect(|cgroup| cgroup.try_kill());
            self.signal(Signal::SIGKILL);
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], 50_u8);
            while let Ok(Some(_)) = self.signals.read_signal() {}
            true
        })
    }

    fn outcome(self, all_dead: bool) -> Outcome {
        let usage = self.totals.usage(self.observer.uncounted_io_bytes());
        let ended_at = Timestamp::now();
        let (status, ()) = (self.first.1, warily(|| drop(self.tasks)));
        let signal = status.and_then(|status| status.signal());
        let exit_code =
            status.and_then(|status| status.code()).or(signal.map(|signal| 128 + signal));
        let blame = self.blame.filter(|(code, _)| Some(*code) == exit_code);
        let (state, reason) = match (self.ending, signal) {
            (Some((state, reason, _)), _) => (state, Some(reason)),
            _ if exit_code == Some(0) => (JobState::Completed, None),
            _ if self.interrupted => (JobState::Cancelled, Some("interrupted".into())),
            _ if self.launch.share > 0 => (JobState::Failed, Some("its porter was killed".into())),
            (None, Some(number)) => {
                (JobState::Failed, Some(format!("killed by {}", sys::signal_name(number))))
            }
            (None, None) => (JobState::Failed, blame.map(|(_, reason)| reason)),
        };
        let job = self.launch.attempt().job;
        let fault = (!all_dead).then(|| {
            format!("processes of job {job} are stuck in the kernel, and could not be killed")
        });
        let effort = self.observer.effort();
        let delays = Delays {
            suspended_ms: self.brake.uncharged_ms(),
            io_seconds: effort.io_wait_seconds as f32,
            mpi_seconds: effort.sampled.mpi_seconds as f32,
        };
        let (started_at, has_dossier) =
            (Some(self.started_at), self.observer.finish(&usage, self.tail.finish()));
        Outcome {
            state,
            exit_code,
            was_signalled: signal.is_some(),
            reason: reason.or(fault.clone()),
            started_at,
            ended_at,
            usage,
            has_dossier,
            has_correct_weights: true,
            fault,
            delays,
        }
    }
}
