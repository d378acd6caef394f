//! The keeper: one small process per attempt, which outlives agents and collectors.
//!
//! It starts the job and the `tasks` of its steps, enforces its limits, reaps every process that
//! the job ever has, and leaves the outcome where an agent will find it. It stays outside the job's
//! cgroup, so that it survives an out-of-memory kill, and it keeps to one thread, so that it can fork.

mod account;
mod brake;
mod hooks;
pub mod nursery;
mod observer;
mod peak;
mod profiler;
mod ranks;
mod shadow;
mod start;
mod tail;
mod tasks;
mod totals;
mod traces;
mod watch;

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anthill_protocol::disk::FileError;
use anthill_protocol::job::{Foreground, JobState, Outcome};
use anthill_protocol::{codec, link};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, alarm};

use self::account::{Account, AccountError};
pub use self::hooks::Hooks;
use self::start::{Child, Starter};
use self::tail::Tail;
use self::tasks::Tasks;
use self::watch::Watch;
use crate::attempt_dir::{AttemptDir, Brief, Nudge, Started, Traces};
use crate::containment::{shelter, tree};
use crate::{foreground, sampler, sys, variables};

/// How long to keep killing a process that is stuck in the kernel.
const KILL_DEADLINE: Duration = Duration::from_secs(60);
const CLOSE_DEADLINE_SECONDS: u32 = 30;

#[derive(Debug, thiserror::Error)]
enum NotStarted {
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error("the `anthill run` that submitted the job cannot be reached from its node: {0}")]
    Foreground(io::Error),
    #[error("stopped before it began")]
    Stopped,
    #[error("{0}")]
    Prolog(String),
    #[error("the node could not start a job: {0}")]
    File(#[from] FileError),
    #[error("the node could not start a job: {0}")]
    System(#[from] io::Error),
}

/// Keeps the attempt in `dir` to its end. Standard input is the attempt's control FIFO.
fn run(dir: &AttemptDir) -> Result<(), FileError> {
    let mut brief = dir.brief()?;
    let mut line = None;
    brief.give_sandbox();
    let mut outcome = keep(dir, &mut brief, &mut line).unwrap_or_else(|error| {
        let state = match error {
            NotStarted::Account(ref why) if !why.is_the_nodes_fault() => JobState::Failed,
            NotStarted::Foreground(_) => JobState::Failed,
            NotStarted::Stopped => JobState::Cancelled,
            // `run` has handed over, and will not again.
            _ if line.is_some() => JobState::NodeFail,
            _ => return Outcome::not_started(error.to_string(), Timestamp::now()),
        };
        Outcome::unmeasured(state, error, Timestamp::now())
    });
    name_process_limit(&brief, &mut outcome);
    traces::remove(&brief.traces);
    let _ = warily(|| line.map(|mut line| line.write_all(&codec::encode(&outcome))));
    if let Some(epilog) = &brief.hooks.epilog {
        let ended = hooks::run(
            "epilog",
            epilog,
            &brief,
            &[("ANTHILL_JOB_STATE", outcome.state.to_string())],
        );
        outcome.fault = outcome.fault.or(ended.err());
    }
    // On a full disk, the outcome is worth waiting for.
    while let Err(error) = dir.save_outcome(&outcome) {
        if !dir.0.exists() {
            return Err(error);
        }
        thread::sleep(Duration::from_secs(1));
    }

    Ok(())
}

/// A program that cannot fork says only "Resource temporarily unavailable", if it says anything.
fn name_process_limit(brief: &Brief, outcome: &mut Outcome) {
    let (Some(cgroup), Some(limit)) = (&brief.traces.cgroup, brief.grant.max_processes) else {
        return;
    };
    if outcome.state == JobState::Completed || !cgroup.has_reached_process_limit(limit) {
        return;
    }
    let node = &brief.launch.own_share().node;
    let cause =
        format!("reached its limit of {limit} processes and threads on {node} (max_job_processes)");
    outcome.reason = Some(match outcome.reason.take() {
        Some(reason) => format!("{reason}; it had {cause}"),
        None => cause,
    });
}

fn keep(
    dir: &AttemptDir,
    brief: &mut Brief,
    line: &mut Option<UnixStream>,
) -> Result<Outcome, NotStarted> {
    let _ = nix::sys::prctl::set_name(c"anthill-keeper");
    shelter::enter(&brief.shelter)?;
    if let Some(prolog) = &brief.hooks.prolog {
        hooks::run("prolog", prolog, brief, &[]).map_err(NotStarted::Prolog)?;
        // What the prolog used, or left running, is not the job's.
        sys::start_afresh()?;
        unless_stopped(PollTimeout::ZERO)?;
    }
    let signals = watch::take_signals().map_err(io::Error::from)?;
    let account = Account::resolve(&brief.launch.user)?;
    if let Account::Other { uid, gid, .. } = account {
        brief.traces.user = Some((uid.as_raw(), gid.as_raw()));
    }
    let mark_started = |brief: &Brief| {
        let (keeper, clock_ms) = (std::process::id() as i32, sampler::clock_ms());
        dir.mark_started(&Started {
            keeper,
            at: Timestamp::now(),
            clock_ms,
            traces: brief.traces.clone(),
        })
    };
    mark_started(brief)?;
    let (errands, hides_gpus) = traces::create(brief)?;
    let mut porter = None;
    if brief.launch.layout.credential.is_some() {
        let socket = link::bound_socket((brief.listen, 0).into(), link::SocketType::STREAM)?;
        socket.listen(1024)?;
        dir.mark_ready(porter.insert(TcpListener::from(socket)).local_addr()?.port())?;
        await_other_nodes(dir, brief)?;
        mark_started(brief)?;
    }
    let Brief { launch, traces, .. } = &*brief;
    traces.dir.save_layout(launch)?;
    if porter.is_some() {
        let revoked = dir.steering().revoked_tokens;
        traces.dir.save_revoked_tokens(revoked.as_deref(), launch.user.uid)?;
    }
    let mut handover = None;
    if let Some(Foreground::Handover(name)) = &launch.program.foreground {
        let called = foreground::call(name, launch.user.uid, launch.attempt().job)
            .map_err(NotStarted::Foreground)?;
        (*line, handover) = (Some(called.0), Some(called.1));
    }

    let ((mut complaints, complain), starter) =
        (io::pipe()?, Starter { brief, account: &account, hides_gpus });
    let (tail, log_line) = Tail::new()?;
    let watch = Watch::new(dir, &starter, Tasks::new(errands, launch.user.uid), tail, signals);
    // Where there is no script, the job lasts as long as its porter.
    let first = match porter.map(|listener| starter.fork(Child::Porter(listener))).transpose()? {
        Some(porter) if launch.share > 0 || launch.program.is_attached() => porter,
        _ => warily(|| starter.fork(Child::Script(handover, complain, log_line)))?,
    };
    let mut outcome = watch.until_end(first, line.as_ref());

    // The pipe closed at `exec`, or holds the reason why there was none.
    let mut complaint = String::new();
    let _ = nix::fcntl::fcntl(&complaints, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK));
    let _ = complaints.read_to_string(&mut complaint);
    if !complaint.is_empty() {
        outcome.reason = Some(complaint);
    }
    Ok(outcome)
}

/// Takes the nudges that have come, waiting so long for one.
fn unless_stopped(patience: PollTimeout) -> Result<(), NotStarted> {
    let (control, mut nudges) = (io::stdin(), [Nudge::Steer as u8; 64]);
    if poll(&mut [PollFd::new(control.as_fd(), PollFlags::POLLIN)], patience) == Ok(1) {
        nix::unistd::read(&control, &mut nudges).map_err(io::Error::from)?;
    }
    if nudges.contains(&(Nudge::Stop as u8)) { Err(NotStarted::Stopped) } else { Ok(()) }
}

/// Nothing of a job runs until every one of its nodes is ready, so that a launch can be undone.
fn await_other_nodes(dir: &AttemptDir, brief: &mut Brief) -> Result<(), NotStarted> {
    while brief.launch.layout.addresses.is_empty() {
        unless_stopped(PollTimeout::NONE)?;
        brief.launch.layout.addresses = dir.steering().addresses;
    }
    Ok(())
}

/// For work that closes what a job has sent us. Closing a lingering socket, or a file of the user's
/// own FUSE, waits for as long as they like, and no limit would be enforced meanwhile. So the keeper
/// dies instead, and the agent ends the job.
fn warily<T>(work: impl FnOnce() -> T) -> T {
    let outer = alarm::set(CLOSE_DEADLINE_SECONDS);
    let done = work();
    outer.map_or_else(alarm::cancel, alarm::set);
    done
}

fn signal_all(pids: impl IntoIterator<Item = i32>, signal: Signal) {
    for pid in pids {
        // It may have exited since it was listed.
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Sends SIGKILL to the job's processes, without its keeper. Returns whether there were any.
pub(crate) fn kill_processes(traces: &Traces) -> bool {
    let pids = match &traces.cgroup {
        Some(cgroup) => cgroup.processes(),
        None => tree::tagged(&format!("{}={}", variables::TAG, traces.tag)),
    };
    if let Some(cgroup) = &traces.cgroup {
        cgroup.try_kill();
    }
    signal_all(pids.iter().copied(), Signal::SIGKILL);
    !pids.is_empty()
}

/// Repeats `kill_round`, which returns whether it found a process, until it finds none or the
/// deadline has passed. Returns whether every process died.
fn kill_until_gone(now: impl Fn() -> Instant, mut kill_round: impl FnMut() -> bool) -> bool {
    let deadline = now() + KILL_DEADLINE;
    loop {
        // The clock is read first, so that a stall of our own is followed by one more look.
        let is_last_round = now() > deadline;
        if !kill_round() {
            return true;
        }
        if is_last_round {
            return false;
        }
    }
}

/// Does, in the agent, what a keeper that was killed could not.
pub(crate) fn clean_up_after(dir: &AttemptDir) -> Outcome {
    let (started_at, traces) = match dir.started() {
        Ok(started) => started.map(|started| (started.at, started.traces)).unzip(),
        Err(_) => (None, dir.brief().ok().map(|brief| brief.traces)),
    };
    let mut fault = None;
    if let Some(traces) = &traces {
        let kill_round = || {
            let found_any = kill_processes(traces);
            if found_any {
                thread::sleep(Duration::from_millis(10));
            }
            found_any
        };
        if !kill_until_gone(Instant::now, kill_round) {
            fault = Some("a job's processes are stuck in the kernel, and could not be killed");
        }
        traces::remove(traces);
    }
    let reason = if dir.has_outcome_file() {
        "the job ended, but the node's record of its outcome is damaged"
    } else {
        "the job's keeper was killed, or its node restarted"
    };
    let outcome = Outcome::unmeasured(JobState::NodeFail, reason, Timestamp::now());
    Outcome { started_at, fault: fault.map(Into::into), ..outcome }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_that_survives_sigkill_is_given_up_after_60_s() {
        let start = Instant::now();
        let is_gone = |survives_seconds| {
            let second = std::cell::Cell::new(0);
            let now = || start + Duration::from_secs(second.get());
            kill_until_gone(now, || second.replace(second.get() + 1) <= survives_seconds)
        };
        assert_eq!([60, 61].map(is_gone), [true, false]);
    }
}
