//! The keeper's watch over a running job, from its first process to its last.

use std::io::{self, Read};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::time::{Duration, Instant};

use anthill_protocol::job::{JobState, Outcome, Resources, Usage};
use anthill_protocol::units::{format_duration, format_size};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::{SigSet, Signal, killpg};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::time::TimeValLike;
use nix::unistd::Pid;

use super::peak::{self, Peak};
use super::{KILL_DEADLINE, signal_all};
use crate::containment::{Cgroup, Meter, tree};
use crate::sys;

/// Between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(5);
/// Memory is checked every fiftieth of the job's age, within these bounds, so that short jobs are
/// seen closely and long ones cost little.
const CHECK_SHARE: u32 = 50;
const FASTEST_CHECK: Duration = Duration::from_millis(20);
const SLOWEST_CHECK: Duration = Duration::from_secs(1);
/// What `anthill run` may pass on.
const TERMINAL_SIGNALS: [Signal; 4] =
    [Signal::SIGINT, Signal::SIGSTOP, Signal::SIGCONT, Signal::SIGWINCH];

/// Adopts the job's orphans, and turns signals into something to poll.
pub(super) fn take_signals() -> nix::Result<SignalFd> {
    nix::sys::prctl::set_child_subreaper(true)?;
    // An inherited, ignored SIGCHLD would have the kernel discard exit statuses.
    sys::default_signals();
    let signals =
        SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    (signals | Signal::SIGPIPE).thread_block()?;
    SignalFd::with_flags(&signals, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)
}

pub(super) struct Watch<'a> {
    limits: &'a Resources,
    cgroup: Option<&'a Cgroup>,
    signals: SignalFd,
    keeper: i32,
    meter: Meter,
    peak: Peak,
    huge_page_faults: Option<u64>,
    since: Instant,
    started_at: Timestamp,
    /// Why we are ending the job, and when asking turns into killing.
    ending: Option<(JobState, String, Instant)>,
    interrupted: bool,
}

impl<'a> Watch<'a> {
    pub(super) fn new(
        limits: &'a Resources,
        cgroup: Option<&'a Cgroup>,
        signals: SignalFd,
    ) -> Self {
        let keeper = std::process::id() as i32;
        Self {
            limits,
            cgroup,
            signals,
            keeper,
            meter: Meter::new(keeper, cgroup.cloned()),
            peak: Peak::default(),
            huge_page_faults: peak::huge_page_faults(),
            since: Instant::now(),
            started_at: Timestamp::now(),
            ending: None,
            interrupted: false,
        }
    }

    /// The job ends when `first` does, and whatever it left running is killed.
    pub(super) fn until_end(mut self, first: Pid, mut line: Option<&UnixStream>) -> Outcome {
        let time_limit = self.limits.time_seconds.map(Duration::from_secs);
        let mut next_check = self.since + FASTEST_CHECK;
        let mut status = None;
        loop {
            reap(first, &mut status);
            let now = Instant::now();
            if status.is_some() || now >= next_check {
                self.check_memory();
                next_check =
                    now + ((now - self.since) / CHECK_SHARE).clamp(FASTEST_CHECK, SLOWEST_CHECK);
            }
            let deadline = match &self.ending {
                Some((.., kill_at)) => Some(*kill_at),
                None => time_limit.and_then(|limit| self.since.checked_add(limit)),
            };
            let due = deadline.is_some_and(|deadline| now >= deadline);
            // While the job is being asked to stop, its other processes get their grace too.
            let lingering = self.ending.is_some() && reap(first, &mut status);
            if (status.is_some() && !lingering) || (due && self.ending.is_some()) {
                break;
            }
            if due {
                let limit = format_duration(time_limit.unwrap_or_default().as_secs_f64());
                self.end(JobState::Timeout, format!("reached its time limit of {limit}"), GRACE);
            }
            self.listen(first, &mut line, deadline.map_or(next_check, |at| at.min(next_check)));
        }
        let all_dead = self.kill_all(first, &mut status);
        self.outcome(status, all_dead)
    }

    /// Sleeps until `until`, or until something happens.
    fn listen(&mut self, first: Pid, line: &mut Option<&UnixStream>, until: Instant) {
        let control = io::stdin();
        let sources =
            [self.signals.as_fd(), control.as_fd()].into_iter().chain(line.map(AsFd::as_fd));
        let mut polled: Vec<PollFd> =
            sources.map(|fd| PollFd::new(fd, PollFlags::POLLIN)).collect();
        let wait = until.saturating_duration_since(Instant::now()) + Duration::from_micros(999);
        let _ = poll(&mut polled, PollTimeout::try_from(wait).unwrap_or(PollTimeout::MAX));
        let mut stop = polled[1].any() == Some(true);
        let called = polled.get(2).is_some_and(|line| line.any() == Some(true));
        if stop {
            let _ = nix::unistd::read(&control, &mut [0; 64]);
        }
        while let Ok(Some(signal)) = self.signals.read_signal() {
            stop |= signal.ssi_signo != Signal::SIGCHLD as u32;
        }
        if let Some(mut caller) = line.filter(|_| called) {
            let mut byte = [0];
            let has_spoken = matches!(caller.read(&mut byte), Ok(1));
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

    fn check_memory(&mut self) {
        // In this order, cache that grows in between lowers the estimate instead of raising it.
        let charged_peak = self.cgroup.and_then(Cgroup::charged_peak_bytes);
        let memory = self.meter.memory().unwrap_or_default();
        self.peak.observe(memory, charged_peak);
        let limit = self.limits.memory_bytes;
        let exceeded = match self.cgroup {
            Some(cgroup) => cgroup.had_oom_kill(),
            None => limit.is_some_and(|limit| memory.need() > limit),
        };
        if exceeded {
            let reason = match limit {
                Some(limit) => format!("killed at its memory limit of {}", format_size(limit)),
                None => "killed because the node ran out of memory".into(),
            };
            self.end(JobState::OutOfMemory, reason, Duration::ZERO);
        }
    }

    /// The first reason stands, though a later one may shorten the grace.
    fn end(&mut self, state: JobState, reason: String, grace: Duration) {
        let kill_at = Instant::now() + grace;
        if let Some((.., earlier)) = &mut self.ending {
            *earlier = kill_at.min(*earlier);
            return;
        }
        self.ending = Some((state, reason, kill_at));
        if !grace.is_zero() {
            self.signal(Signal::SIGTERM);
            self.signal(Signal::SIGCONT);
        }
    }

    fn signal(&self, signal: Signal) {
        signal_all(tree::descendants(self.keeper).iter().map(|stat| stat.pid), signal);
    }

    /// Returns whether every process died.
    fn kill_all(&self, first: Pid, status: &mut Option<ExitStatus>) -> bool {
        let deadline = Instant::now() + KILL_DEADLINE;
        while reap(first, status) {
            if Instant::now() > deadline {
                return false;
            }
            self.cgroup.inspect(|cgroup| cgroup.try_kill());
            self.signal(Signal::SIGKILL);
            let _ = poll(&mut [PollFd::new(self.signals.as_fd(), PollFlags::POLLIN)], 50_u8);
            while let Ok(Some(_)) = self.signals.read_signal() {}
        }
        true
    }

    fn outcome(self, status: Option<ExitStatus>, all_dead: bool) -> Outcome {
        let (usage, ended_at) = (self.usage(), Timestamp::now());
        let signal = status.and_then(|status| status.signal());
        let exit_code =
            status.and_then(|status| status.code()).or(signal.map(|signal| 128 + signal));
        let (state, mut reason) = match (self.ending, signal) {
            (Some((state, reason, _)), _) => (state, Some(reason)),
            _ if exit_code == Some(0) => (JobState::Completed, None),
            _ if self.interrupted => (JobState::Cancelled, Some("interrupted".into())),
            (None, Some(number)) => {
                let name =
                    Signal::try_from(number).map_or(format!("signal {number}"), |s| s.to_string());
                (JobState::Failed, Some(format!("killed by {name}")))
            }
            (None, None) => (JobState::Failed, None),
        };
        if !all_dead {
            reason = Some(
                "some of its processes are stuck in the kernel and could not be killed".into(),
            );
        }
        Outcome { state, exit_code, reason, started_at: Some(self.started_at), ended_at, usage }
    }

    /// Exact, now that every process has been reaped.
    fn usage(&self) -> Usage {
        let reaped = getrusage(UsageWho::RUSAGE_CHILDREN).ok();
        let reaped_usec =
            reaped.map(|all| (all.user_time() + all.system_time()).num_microseconds() as u64);
        let cpu_usec = self.cgroup.and_then(Cgroup::cpu_usec).or(reaped_usec);
        let highest_mark = reaped.map_or(0, |all| all.max_rss() as u64) << 10;
        let faults =
            reaped.map_or(0, |all| (all.minor_page_faults() + all.major_page_faults()) as u64);
        let huge = peak::huge_page_faults().zip(self.huge_page_faults);
        let faulted =
            huge.map(|(now, before)| peak::faulted_bytes(faults, now.saturating_sub(before)));
        let io = tree::total_io_bytes(self.keeper, &[]);
        Usage {
            cpu_seconds: cpu_usec.map(|usec| usec as f64 / 1e6),
            memory_peak_bytes: Some(self.peak.bytes(highest_mark, faulted)),
            read_bytes: io.map(|[read, _]| read),
            written_bytes: io.map(|[_, written]| written),
        }
    }
}

/// Reaps the dead, noting the status of `first`. Returns whether any child is left.
fn reap(first: Pid, status: &mut Option<ExitStatus>) -> bool {
    loop {
        match sys::reap() {
            Ok(Some((pid, exit))) if pid == first && status.is_none() => *status = Some(exit),
            Ok(Some(_)) => {}
            Ok(None) => return true,
            Err(_) => return false,
        }
    }
}
