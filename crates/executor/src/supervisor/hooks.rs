//! Runs the node's prolog and epilog. They run as the agent's user, without the job's own
//! environment, and write to the agent's log.

use std::io;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::JobId;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::attempt::attempt_dir::AttemptSpec;
use crate::attempt::environment;

const HOOK_TIMEOUT: Duration = Duration::from_secs(300);

/// A hook's failure, which counts as the node's fault.
#[derive(Debug, thiserror::Error)]
#[error("the {kind} {} {failure}, for job {job}", program.display())]
pub(super) struct HookError {
    kind: &'static str,
    program: PathBuf,
    failure: HookFailure,
    job: JobId,
}

#[derive(Debug, thiserror::Error)]
enum HookFailure {
    #[error("could not be run ({0})")]
    Spawn(io::Error),
    #[error("was lost ({0})")]
    Wait(io::Error),
    #[error("failed with {0}")]
    Status(ExitStatus),
    #[error("ran for over five minutes")]
    Timeout,
}

/// Runs one hook to completion.
pub(super) fn run(
    kind: &'static str,
    program: &Path,
    spec: &AttemptSpec,
    extra_env: &[(&str, String)],
) -> Result<(), HookError> {
    tracing::debug!(program = %program.display(), "running the {kind}");
    let job = spec.launch.attempt().job;
    let fault = |failure| HookError { kind, program: program.into(), failure, job };
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", anthill_protocol::job::launch::SYSTEM_PATH)
        .envs(environment::for_attempt(spec))
        .envs(extra_env.iter().cloned());
    command.current_dir("/").stdin(Stdio::null()).stdout(io::stderr()).process_group(0);
    let mut child = command.spawn().map_err(|error| fault(HookFailure::Spawn(error)))?;
    let since = Instant::now();
    while since.elapsed() < HOOK_TIMEOUT {
        match child.try_wait().map_err(|error| fault(HookFailure::Wait(error)))? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(fault(HookFailure::Status(status))),
            None => std::thread::sleep(
                (since.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)),
            ),
        }
    }
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    Err(fault(HookFailure::Timeout))
}
