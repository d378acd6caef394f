//! The life of one attempt: the prolog, the setup of its resources, the event loop, the epilog and
//! the saved outcome.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::Duration;

use anthill_protocol::encoding::codec;
use anthill_protocol::encoding::disk::FileError;
use anthill_protocol::job::{Foreground, JobState, Outcome};
use jiff::Timestamp;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};

use super::attempt_resources;
use super::close_timeout::with_close_timeout;
use super::credentials::{JobCredentials, UserLookupError};
use super::event_loop::{self, EventLoop};
use super::exec::{ChildKind, Spawner};
use super::hooks::{self, HookError};
use super::late_daemon;
use super::log_tail::LogTail;
use super::profiler_process::ProfilerHandle;
use super::tasks::TaskServer;
use crate::attempt::attempt_dir::{AttemptDir, AttemptSpec, StartRecord, SupervisorCommand};
use crate::attempt::{self, foreground};
use crate::containment::delegated_cgroup;
use crate::os::process;

#[derive(Debug, thiserror::Error)]
enum StartError {
    #[error(transparent)]
    Account(#[from] UserLookupError),
    #[error("the `anthill run` that submitted the job cannot be reached from its node: {0}")]
    Foreground(io::Error),
    #[error("stopped before it started")]
    Stopped,
    #[error(transparent)]
    Prolog(HookError),
    #[error("the node could not start a job: {0}")]
    File(#[from] FileError),
    #[error("the node could not start a job: {0}")]
    System(#[from] io::Error),
}

/// Supervises the attempt in `dir` until it ends. Standard input is the attempt's control FIFO.
pub(super) fn run(dir: &AttemptDir) -> Result<(), FileError> {
    let mut spec = dir.spec()?;
    let _span = attempt::span(spec.launch.attempt()).entered();
    tracing::debug!(pid = std::process::id(), "supervisor started");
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
        outcome.fault = outcome.fault.or(ended.err().map(|error| error.to_string()));
    }
    tracing::debug!(%outcome.state, outcome.exit_code, outcome.reason, "saving the outcome");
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
        process::continue_in_child()?;
        check_for_stop(PollTimeout::ZERO)?;
    }
    let signals = event_loop::set_up_signals().map_err(io::Error::from)?;
    let credentials = JobCredentials::resolve(&spec.launch.user)?;
    if let JobCredentials::Other { uid, gid, .. } = credentials {
        spec.node_resources.user = Some((uid.as_raw(), gid.as_raw()));
    }
    let profiler = ProfilerHandle::fork_parent(&credentials)
        .inspect_err(|error| tracing::warn!(%error, "the job will run without a profiler"))
        .ok();
    // The job's orphans become this process's children, so that their usage is counted.
    nix::sys::prctl::set_child_subreaper(true).map_err(io::Error::from)?;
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
    let (requests, hides_gpus) = attempt_resources::create(spec)?;
    let mut step_daemon = None;
    if spec.launch.layout.credential.is_some() {
        step_daemon = Some(late_daemon::listen(dir, spec)?);
        tracing::debug!("waiting for the other nodes of the job");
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
        let (stream, received) =
            foreground::connect_to_submitter(name, launch.user.uid, launch.attempt().job)
                .map_err(StartError::Foreground)?;
        *submitter = Some(stream);
        handover = Some(received);
    }

    let (mut error_reader, error_writer) = io::pipe()?;
    let (log_tail, log_socket) = LogTail::new()?;
    let log_socket = Some(log_socket).into();
    let spawner = Spawner { spec, credentials: &credentials, hides_gpus, log_socket };
    let event_loop = EventLoop::new(
        dir,
        &spawner,
        TaskServer::new(requests, launch.user.uid),
        log_tail,
        signals,
        profiler,
    );
    // Where this node runs no script, the job lasts as long as its step daemon.
    let first = match step_daemon
        .map(|listener| spawner.fork(ChildKind::StepDaemon(listener)))
        .transpose()?
    {
        Some(step_daemon) if launch.share > 0 || launch.program.is_attached() => step_daemon,
        _ => with_close_timeout(|| spawner.fork(ChildKind::Script(handover, error_writer)))?,
    };
    tracing::debug!(pid = %first, "started the first process");
    let mut outcome = event_loop.run(first, submitter.as_ref());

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
