//! Runs an admin's program without a shell, as a given user, and with a timeout.

use std::collections::BTreeSet;
use std::io::{self, Read};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::job::launch::SYSTEM_PATH;
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, geteuid};
use parking_lot::Mutex;

use super::limits::{LimitError, MAX_OUTPUT_BYTES};
use super::permissions::{PermissionError, check_program, user_to_run_as};

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProgramError {
    #[error("it has no command")]
    NoCommand,
    #[error(transparent)]
    Permission(#[from] PermissionError),
    #[error("cannot run {0}: {1}")]
    Spawn(String, io::Error),
    #[error("cannot run {0} as {1}: {2}")]
    SpawnAs(String, String, io::Error),
    #[error(transparent)]
    Wait(#[from] io::Error),
    #[error(transparent)]
    Limit(#[from] LimitError),
    #[error("it ended with {0}")]
    Failed(ExitStatus),
    #[error("it ended with {0}: {1:.120}")]
    FailedWith(ExitStatus, String),
}

/// The process groups of the programs that are running.
static RUNNING: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

/// Kills all running programs. Call this when the daemon is about to exit, since nothing would
/// enforce their timeouts afterwards.
pub fn stop_programs() {
    for &group in RUNNING.lock().iter() {
        let _ = killpg(group, Signal::SIGKILL);
    }
}

pub(crate) struct ProgramOutput {
    pub(crate) status: ExitStatus,
    pub(crate) output: Vec<u8>,
    pub(crate) errors: Vec<u8>,
}

impl ProgramOutput {
    /// Describes a failure by the exit status and the last line of standard error.
    pub(crate) fn failure(&self) -> ProgramError {
        let errors = String::from_utf8_lossy(&self.errors);
        match errors.lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => ProgramError::FailedWith(self.status, line.into()),
            None => ProgramError::Failed(self.status),
        }
    }
}

/// Runs the program and blocks until it ends. Anything left in its process group is then killed.
pub(crate) fn run(
    words: &[String],
    user: Option<&str>,
    deadline: Duration,
    variables: &[(&str, String)],
) -> Result<ProgramOutput, ProgramError> {
    let (program, arguments) = words.split_first().ok_or(ProgramError::NoCommand)?;
    let mut command = Command::new(program);
    let user = user_to_run_as(user)?;
    command.args(arguments).env_clear().env("PATH", SYSTEM_PATH).envs(variables.iter().cloned());
    command.current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    if let Some(user) = &user {
        command.uid(user.uid.as_raw()).gid(user.gid.as_raw());
        command.env("HOME", &user.dir).env("USER", &user.name);
    } else if geteuid().is_root() {
        check_program(Path::new(program))?;
    }
    let mut child = command.spawn().map_err(|error| match user {
        Some(user) => ProgramError::SpawnAs(program.clone(), user.name, error),
        None => ProgramError::Spawn(program.clone(), error),
    })?;
    let group = Pid::from_raw(child.id() as i32);
    RUNNING.lock().insert(group);
    let captured = capture_output(&mut child, deadline);
    let _ = killpg(group, Signal::SIGKILL);
    let _ = child.kill();
    let status = child.wait();
    RUNNING.lock().remove(&group);
    let [output, errors] = captured?;
    Ok(ProgramOutput { status: status?, output, errors })
}

/// Reads standard output and error until the program ends. This does not wait for the pipes to
/// close, since a child of the program may keep them open.
fn capture_output(child: &mut Child, deadline: Duration) -> Result<[Vec<u8>; 2], ProgramError> {
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut pipes = pipes.map(|pipe| pipe.map(std::fs::File::from));
    let since = Instant::now();
    let mut captured = [Vec::new(), Vec::new()];
    let mut buffer = [0; 16 << 10];
    while since.elapsed() < deadline {
        let has_ended = child.try_wait()?.is_some();
        let mut polled: Vec<PollFd> = pipes
            .iter()
            .flatten()
            .map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN))
            .collect();
        let poll_ms = match polled.len() {
            _ if has_ended => 0,
            0 => 1 + (since.elapsed().as_millis() / 10).min(100) as u8,
            _ => 100,
        };
        if poll(&mut polled, poll_ms) == Ok(0) && has_ended {
            return Ok(captured);
        }
        let ready: Vec<bool> = polled.iter().map(|pipe| pipe.any() == Some(true)).collect();
        let open = pipes.iter_mut().zip(&mut captured).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, captured), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            match pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
                Some(Ok(length @ 1..)) => captured.extend(&buffer[..length]),
                _ => *pipe = None,
            }
        }
        if captured.iter().any(|bytes| bytes.len() > MAX_OUTPUT_BYTES) {
            return Err(LimitError::OutputTooLarge.into());
        }
    }
    Err(LimitError::Timeout(deadline).into())
}
