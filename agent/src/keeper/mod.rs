//! The keeper: one small process per attempt, which outlives agents and collectors.
//!
//! It starts the job, enforces its limits, reaps every process that the job ever has, and leaves
//! the outcome where an agent will find it. It stays outside the job's cgroup, so that it survives
//! an out-of-memory kill, and it keeps to one thread, so that it can fork.

mod account;
mod peak;
mod start;
mod watch;

use std::fs::{self, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, fchown};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::thread;
use std::time::{Duration, Instant};

use anthill_protocol::codec;
use anthill_protocol::disk::{self, At, FileError};
use anthill_protocol::job::{JobState, Outcome};
use jiff::Timestamp;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use self::account::{Account, AccountError};
use self::watch::Watch;
use crate::attempt_dir::{AttemptDir, Brief, Started, Traces};
use crate::containment::{shelter, tree};
use crate::{foreground, sampler, sys};

const TAG_VARIABLE: &str = "ANTHILL_ATTEMPT_TAG";
/// How long to keep killing a process that is stuck in the kernel.
const KILL_DEADLINE: Duration = Duration::from_secs(60);

#[derive(Debug, thiserror::Error)]
enum NotStarted {
    #[error(transparent)]
    Account(#[from] AccountError),
    #[error("the `anthill run` that submitted the job cannot be reached from its node: {0}")]
    Foreground(io::Error),
    #[error("the node could not start the job: {0}")]
    File(#[from] FileError),
    #[error("the node could not start the job: {0}")]
    System(#[from] io::Error),
}

/// Keeps the attempt in `dir` to its end. Standard input is the attempt's control FIFO.
pub fn run(dir: PathBuf) -> Result<(), FileError> {
    let dir = AttemptDir(dir);
    let brief = dir.brief()?;
    let mut line = None;
    let outcome = keep(&dir, &brief, &mut line).unwrap_or_else(|error| {
        let state = match error {
            NotStarted::Account(_) | NotStarted::Foreground(_) => JobState::Failed,
            NotStarted::File(_) | NotStarted::System(_) => JobState::NodeFail,
        };
        Outcome::unmeasured(state, error, Timestamp::now())
    });
    remove_traces(&brief.traces);
    let _ = line.map(|mut line| line.write_all(&codec::encode(&outcome)));
    // On a full disk, the outcome is worth waiting for.
    while let Err(error) = dir.save_outcome(&outcome) {
        if !dir.0.exists() {
            return Err(error);
        }
        thread::sleep(Duration::from_secs(1));
    }

    Ok(())
}

fn keep(
    dir: &AttemptDir,
    brief: &Brief,
    line: &mut Option<UnixStream>,
) -> Result<Outcome, NotStarted> {
    let Brief { launch, traces, .. } = brief;
    let (program, limits) = (&launch.spec.program, &launch.spec.resources);
    let _ = nix::sys::prctl::set_name(c"anthill-keeper");
    shelter::enter(&brief.shelter)?;
    let signals = watch::take_signals().map_err(io::Error::from)?;
    let account = Account::resolve(&launch.user)?;
    let mut handover = None;
    if let Some(name) = &program.foreground {
        let called = foreground::call(name, launch.user.uid, launch.attempt.job)
            .map_err(NotStarted::Foreground)?;
        (*line, handover) = (Some(called.0), Some(called.1));
    }

    let (keeper, clock_ms) = (std::process::id() as i32, sampler::clock_ms());
    dir.mark_started(&Started { keeper, at: Timestamp::now(), clock_ms, traces: traces.clone() })?;
    if let Some(script) = &program.script {
        let path = &traces.script;
        let mut file = disk::create_new(path)?;
        file.write_all(script).at(path)?;
        file.set_permissions(Permissions::from_mode(0o500)).at(path)?;
        fchown(&file, Some(launch.user.uid), None).at(path)?;
    }
    if let Some(cgroup) = &traces.cgroup {
        cgroup.create(limits)?;
    }

    let (mut complaints, complain) = io::pipe()?;
    let watch = Watch::new(limits, traces.cgroup.as_ref(), signals);
    let first = sys::fork(move || start::become_job(brief, &account, handover, complain))?;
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

fn signal_all(pids: impl IntoIterator<Item = i32>, signal: Signal) {
    for pid in pids {
        // It may have exited since it was listed.
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

fn remove_traces(traces: &Traces) {
    let _ = fs::remove_file(&traces.script);
    let Some(cgroup) = &traces.cgroup else { return };
    // A killed process leaves the list a moment before it lets go of its cgroup.
    let deadline = Instant::now() + Duration::from_secs(2);
    while let Err(error) = cgroup.remove() {
        if Instant::now() > deadline {
            return tracing::warn!(%error, "cannot remove a job's cgroup");
        }
        thread::sleep(Duration::from_millis(10));
    }
}

/// Does, in the agent, what a keeper that was killed could not.
pub(crate) fn clean_up_after(dir: &AttemptDir) -> Outcome {
    let started = dir.started().ok().flatten();
    if let Some(Started { traces, .. }) = &started {
        let deadline = Instant::now() + KILL_DEADLINE;
        let survivors = || match &traces.cgroup {
            Some(cgroup) => cgroup.processes(),
            None => tree::tagged(&format!("{TAG_VARIABLE}={}", traces.tag)),
        };
        while let pids @ [_, ..] = &survivors()[..]
            && Instant::now() < deadline
        {
            signal_all(pids.iter().copied(), Signal::SIGKILL);
            thread::sleep(Duration::from_millis(10));
        }
        remove_traces(traces);
    }
    let reason = "the job's keeper was killed, or its node restarted";
    let outcome = Outcome::unmeasured(JobState::NodeFail, reason, Timestamp::now());
    Outcome { started_at: started.map(|started| started.at), ..outcome }
}
