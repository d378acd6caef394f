//! The supervisor: one small process per attempt, which outlives agents and collectors.
//!
//! The supervisor starts the job and the tasks of its steps, enforces its limits, reaps all of its
//! processes, and saves the outcome for the agent. It stays outside the job's cgroup so that it
//! survives an out-of-memory kill, and it is single-threaded so that it can fork.

mod attempt_resources;
mod credentials;
mod event_loop;
mod exec;
pub mod fork_server;
mod freezer;
mod hooks;
mod log_tail;
mod peak_memory;
mod profile_recorder;
mod tasks;
mod usage_totals;
mod watcher;

use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant};

use anthill_profiler::process::tree;
use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::FileError;
use anthill_protocol::job::{Foreground, JobState, Outcome};
use anthill_transport::link;
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, alarm};

use crate::attempt::attempt_dir::{
    AttemptDir, AttemptResources, AttemptSpec, StartRecord, SupervisorCommand,
};
use crate::attempt::{environment, foreground};
use crate::containment::delegated_cgroup;
use crate::os::sys;
use credentials::{JobCredentials, UserLookupError};
use event_loop::EventLoop;
use exec::{ChildKind, Spawner};
use log_tail::LogTail;
use tasks::TaskServer;

pub use crate::attempt::attempt_dir::Hooks;

/// How long to keep killing a process that is stuck in the kernel.
const KILL_TIMEOUT: Duration = Duration::from_secs(60);
const CLOSE_TIMEOUT_SECONDS: u32 = 30;

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Account(#[from] UserLookupError),
    #[error("the `anthill run` that submitted the job cannot be reached from its node: {0}")]
    Foreground(io::Error),
    #[error("stopped before it started")]
    Stopped,
    #[error("{0}")]
    Prolog(String),
    #[error("the node could not start a job: {0}")]
    File(#[from] FileError),
    #[error("the node could not start a job: {0}")]
    System(#[from] io::Error),
}

/// Supervises the attempt in `dir` until it ends. Standard input is the attempt's control FIFO.
fn run(dir: &AttemptDir) -> Result<(), FileError> {
    let mut spec = dir.spec()?;
    let mut submitter = None;
    spec.default_to_sandbox();
    let mut outcome = supervise(dir, &mut spec, &mut submitter).unwrap_or_else(|error| {
        let state = match error {
            StartError::Account(ref why) if !why.is_node_fault() => JobState::Failed,
            StartError::Foreground(_) => JobState::Failed,
            StartError::Stopped => JobState::Cancelled,
            // `anthill run` has already handed over its streams and will not do so again, so the
            // job cannot be relaunched.
            _ if submitter.is_some() => JobState::NodeFail,
            _ => return Outcome::not_started(error.to_string(), Timestamp::now()),
        };
        Outcome::unmeasured(state, error, Timestamp::now())
    });
    explain_process_limit(&spec, &mut outcome);
    attempt_resources::remove(&spec.node_resources);
    let _ = with_close_timeout(|| {
        submitter.map(|mut submitter| submitter.write_all(&codec::encode(&outcome)))
    });
    if let Some(epilog) = &spec.hooks.epilog {
        let ended = hooks::run(
            "epilog",
            epilog,
            &spec,
            &[("ANTHILL_JOB_STATE", outcome.state.to_string())],
        );
        outcome.fault = outcome.fault.or(ended.err());
    }
    // Keep retrying on a full disk rather than lose the outcome.
    while let Err(error) = dir.save_outcome(&outcome) {
        if !dir.0.exists() {
            return Err(error);
        }
        thread::sleep(Duration::from_secs(1));
    }

    Ok(())
}

/// Adds the process limit to the job's failure reason if the job hit it. A program that cannot fork
/// reports only "Resource temporarily unavailable", if anything.
fn explain_process_limit(spec: &AttemptSpec, outcome: &mut Outcome) {
    let (Some(cgroup), Some(limit)) = (&spec.node_resources.cgroup, spec.grant.max_processes)
    else {
        return;
    };
    if outcome.state == JobState::Completed || !cgroup.has_reached_process_limit(limit) {
        return;
    }
    let node = &spec.launch.own_share().node;
    let cause =
        format!("reached its limit of {limit} processes and threads on {node} (max_job_processes)");
    outcome.reason = Some(match outcome.reason.take() {
        Some(reason) => format!("{reason}; it had {cause}"),
        None => cause,
    });
}

fn supervise(
    dir: &AttemptDir,
    spec: &mut AttemptSpec,
    submitter: &mut Option<UnixStream>,
) -> Result<Outcome, StartError> {
    let _ = nix::sys::prctl::set_name(c"anthill-keeper");
    delegated_cgroup::join_cgroups(&spec.supervisor_cgroups)?;
    if let Some(prolog) = &spec.hooks.prolog {
        hooks::run("prolog", prolog, spec, &[]).map_err(StartError::Prolog)?;
        // Continue in a fresh process, so that what the prolog used or left running is not counted
        // as the job's.
        sys::continue_in_child()?;
        check_for_stop(PollTimeout::ZERO)?;
    }
    let signals = event_loop::set_up_signals().map_err(io::Error::from)?;
    let job_credentials = JobCredentials::resolve(&spec.launch.user)?;
    if let JobCredentials::Other { uid, gid, .. } = job_credentials {
        spec.node_resources.user = Some((uid.as_raw(), gid.as_raw()));
    }
    let mark_started = |spec: &AttemptSpec| {
        let supervisor = std::process::id() as i32;
        let clock_ms = crate::os::clock::boot_time_ms();
        dir.mark_started(&StartRecord {
            supervisor,
            at: Timestamp::now(),
            clock_ms,
            node_resources: spec.node_resources.clone(),
        })
    };
    mark_started(spec)?;
    let (errands, hides_gpus) = attempt_resources::create(spec)?;
    let mut step_daemon = None;
    if spec.launch.layout.credential.is_some() {
        let socket = link::bound_socket((spec.listen, 0).into(), link::SocketType::STREAM)?;
        socket.listen(1024)?;
        dir.mark_ready(step_daemon.insert(TcpListener::from(socket)).local_addr()?.port())?;
        await_other_nodes(dir, spec)?;
        mark_started(spec)?;
    }
    let AttemptSpec { launch, node_resources, .. } = &*spec;
    node_resources.dir.save_layout(launch)?;
    if step_daemon.is_some() {
        let revoked = dir.desired_state().revoked_tokens;
        node_resources.dir.save_revoked_tokens(revoked.as_deref(), launch.user.uid)?;
    }
    let mut handover = None;
    if let Some(Foreground::Handover(name)) = &launch.program.foreground {
        let called = foreground::connect_to_submitter(name, launch.user.uid, launch.attempt().job)
            .map_err(StartError::Foreground)?;
        (*submitter, handover) = (Some(called.0), Some(called.1));
    }

    let (mut error_reader, error_writer) = io::pipe()?;
    let starter = Spawner { spec, credentials: &job_credentials, hides_gpus };
    let (job_log_tail, log_socket) = LogTail::new()?;
    let job_loop = EventLoop::new(
        dir,
        &starter,
        TaskServer::new(errands, launch.user.uid),
        job_log_tail,
        signals,
    );
    // Where this node runs no script, the job lasts as long as its step daemon.
    let first = match step_daemon
        .map(|listener| starter.fork(ChildKind::StepDaemon(listener)))
        .transpose()?
    {
        Some(step_daemon) if launch.share > 0 || launch.program.is_attached() => step_daemon,
        _ => with_close_timeout(|| {
            starter.fork(ChildKind::Script(handover, error_writer, log_socket))
        })?,
    };
    let mut outcome = job_loop.run(first, submitter.as_ref());

    // The pipe was closed by a successful `exec`, or else holds the reason why the child failed
    // before it.
    let mut start_error = String::new();
    let _ = nix::fcntl::fcntl(&error_reader, nix::fcntl::F_SETFL(nix::fcntl::OFlag::O_NONBLOCK));
    let _ = error_reader.read_to_string(&mut start_error);
    if !start_error.is_empty() {
        outcome.reason = Some(start_error);
    }
    Ok(outcome)
}

/// Reads pending commands, waiting up to `timeout` for one, and fails if any says to stop.
fn check_for_stop(timeout: PollTimeout) -> Result<(), StartError> {
    let control = io::stdin();
    let mut commands = [SupervisorCommand::ReloadState as u8; 64];
    if poll(&mut [PollFd::new(control.as_fd(), PollFlags::POLLIN)], timeout) == Ok(1) {
        nix::unistd::read(&control, &mut commands).map_err(io::Error::from)?;
    }
    if commands.contains(&(SupervisorCommand::Stop as u8)) {
        Err(StartError::Stopped)
    } else {
        Ok(())
    }
}

/// Waits until every node of the job is ready. Nothing runs before then, so that a launch can be
/// undone.
fn await_other_nodes(dir: &AttemptDir, spec: &mut AttemptSpec) -> Result<(), StartError> {
    while spec.launch.layout.addresses.is_empty() {
        check_for_stop(PollTimeout::NONE)?;
        spec.launch.layout.addresses = dir.desired_state().addresses;
    }
    Ok(())
}

/// Runs `work`, which closes descriptors that the job has sent, under an alarm.
///
/// The job's user can make `close` block indefinitely, with a lingering socket or their own FUSE
/// file, and no limit would be enforced meanwhile. The alarm kills the supervisor instead, and the
/// agent then ends the job.
fn with_close_timeout<T>(work: impl FnOnce() -> T) -> T {
    let outer = alarm::set(CLOSE_TIMEOUT_SECONDS);
    let done = work();
    outer.map_or_else(alarm::cancel, alarm::set);
    done
}

fn signal_all(pids: impl IntoIterator<Item = i32>, signal: Signal) {
    for pid in pids {
        // The process may have exited since it was listed.
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Sends SIGKILL to the job's processes without involving its supervisor. Returns whether there
/// were any.
pub fn kill_processes(node_resources: &AttemptResources) -> bool {
    let pids = match &node_resources.cgroup {
        Some(cgroup) => cgroup.processes(),
        None => tree::pids_with_env(&format!("{}={}", environment::TAG, node_resources.tag)),
    };
    if let Some(cgroup) = &node_resources.cgroup {
        cgroup.try_kill();
    }
    signal_all(pids.iter().copied(), Signal::SIGKILL);
    !pids.is_empty()
}

/// Repeats `kill_round`, which returns whether it found a process, until it finds none or the
/// deadline has passed. Returns whether every process died.
fn kill_until_gone(now: impl Fn() -> Instant, mut kill_round: impl FnMut() -> bool) -> bool {
    let deadline = now() + KILL_TIMEOUT;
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

/// Kills the job and removes its resources after its supervisor has died. This runs in the agent.
pub fn clean_up_orphaned_attempt(dir: &AttemptDir) -> Outcome {
    let (started_at, node_resources) = match dir.start_record() {
        Ok(started) => started.map(|started| (started.at, started.node_resources)).unzip(),
        Err(_) => (None, dir.spec().ok().map(|spec| spec.node_resources)),
    };
    let mut fault = None;
    if let Some(node_resources) = &node_resources {
        let kill_round = || {
            let found_any = kill_processes(node_resources);
            if found_any {
                thread::sleep(Duration::from_millis(10));
            }
            found_any
        };
        if !kill_until_gone(Instant::now, kill_round) {
            fault = Some("a job's processes are stuck in the kernel, and could not be killed");
        }
        attempt_resources::remove(node_resources);
    }
    let reason = if dir.has_outcome_file() {
        "the job ended, but the node's record of its outcome is damaged"
    } else {
        "the job's supervisor was killed, or its node restarted"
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
