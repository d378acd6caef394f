//! Runs an admin's program without a shell, as a given user, and with a timeout.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::encoding::disk::PathContext;
use anthill_protocol::job::launch::SYSTEM_PATH;
use anthill_protocol::units::{format_duration, format_size};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{AccessFlags, Pid, User, access, geteuid};
use parking_lot::Mutex;

pub(crate) const MAX_OUTPUT_BYTES: usize = 4 << 20;
const SHOWN_CHARS: usize = 120;

/// The process groups of the programs that are running.
static RUNNING: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

/// Kills all running programs. Call this when the daemon is about to exit, since nothing would
/// enforce their timeouts afterwards.
pub fn stop_programs() {
    RUNNING.lock().iter().for_each(|&group| _ = killpg(group, Signal::SIGKILL));
}

/// Checks that only root or the daemon's user can change `path` or any directory above it. Anyone
/// who could would be able to run code as the daemon.
pub fn check_owners(path: &Path) -> Result<(), String> {
    // This call fails on a loop of symlinks.
    path.metadata().at(path).map_err(|error| error.to_string())?;
    // Group write permission is accepted unless the daemon is root, since most systems give each
    // ordinary user their own group.
    let shared = if geteuid().is_root() { 0o022 } else { 0o002 };
    for part in path.ancestors().filter(|part| !part.as_os_str().is_empty()) {
        let found = part.symlink_metadata().at(part).map_err(|error| error.to_string())?;
        if let Ok(target) = part.read_link() {
            check_owners(&part.parent().unwrap_or(part).join(target))?;
        }
        let is_sticky = found.is_dir() && found.mode() & 0o1000 != 0;
        let is_ours = [0, geteuid().as_raw()].contains(&found.uid());
        if !(is_ours && (found.mode() & shared == 0 || is_sticky || found.is_symlink())) {
            let part = part.display();
            return Err(format!(
                "{part} must be owned by root or the daemon's user, and writable by nobody else"
            ));
        }
    }
    Ok(())
}

/// Checks that the program is safe to run with the daemon's own privileges.
pub fn check_program(path: &Path) -> Result<(), String> {
    if !path.is_absolute() {
        return Err(format!("{} must be a path that begins with /", path.display()));
    }
    check_owners(path)?;
    let can_run = path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    can_run.then_some(()).ok_or_else(|| format!("{} cannot be run", path.display()))
}

/// The user to run as, or `None` if that is the current user. Root's default is `nobody`.
pub(crate) fn user_to_run_as(name: Option<&str>) -> Result<Option<User>, String> {
    let Some(name) = name.or(geteuid().is_root().then_some("nobody")) else { return Ok(None) };
    match User::from_name(name).map_err(|error| format!("cannot look up {name}: {error}"))? {
        None => Err(format!("there is no user {name}")),
        Some(user) if user.uid == geteuid() => Ok(None),
        Some(_) if !geteuid().is_root() => Err(format!("only root can act as {name}")),
        user => Ok(user),
    }
}

pub(crate) struct ProgramOutput {
    pub(crate) status: ExitStatus,
    pub(crate) output: Vec<u8>,
    errors: Vec<u8>,
}

impl ProgramOutput {
    /// Describes a failure by the exit status and the last line of standard error.
    pub(crate) fn failure_message(&self) -> String {
        let errors = String::from_utf8_lossy(&self.errors);
        match errors.lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => format!("it ended with {}: {line:.SHOWN_CHARS$}", self.status),
            None => format!("it ended with {}", self.status),
        }
    }
}

pub(crate) fn timeout_message(deadline: Duration) -> String {
    format!("it timed out after {}", format_duration(deadline.as_secs_f64()))
}

pub(crate) fn output_limit_message() -> String {
    format!("its output is over {}", format_size(MAX_OUTPUT_BYTES as u64))
}

/// Runs the program and blocks until it ends. Anything left in its process group is then killed.
pub(crate) fn run(
    words: &[String],
    user: Option<&str>,
    deadline: Duration,
    variables: &[(&str, String)],
) -> Result<ProgramOutput, String> {
    let (program, arguments) = words.split_first().ok_or("it has no command")?;
    let mut command = Command::new(program);
    let user_to_run_as = user_to_run_as(user)?;
    command.args(arguments).env_clear().env("PATH", SYSTEM_PATH).envs(variables.iter().cloned());
    command.current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    match &user_to_run_as {
        Some(user) => {
            _ = command
                .uid(user.uid.as_raw())
                .gid(user.gid.as_raw())
                .env("HOME", &user.dir)
                .env("USER", &user.name)
        }
        None if geteuid().is_root() => check_program(Path::new(program))?,
        None => {}
    }
    let mut child = command.spawn().map_err(|error| {
        let who = user_to_run_as.map_or(String::new(), |user| format!(" as {}", user.name));
        format!("cannot run {program}{who}: {error}")
    })?;
    let group = Pid::from_raw(child.id() as i32);
    RUNNING.lock().insert(group);
    let captured = capture_output(&mut child, deadline);
    let _ = (killpg(group, Signal::SIGKILL), child.kill());
    let status = child.wait().map_err(|error| error.to_string());
    RUNNING.lock().remove(&group);
    let [output, errors] = captured?;
    Ok(ProgramOutput { status: status?, output, errors })
}

/// Reads standard output and error until the program ends. This does not wait for the pipes to
/// close, since a child of the program may keep them open.
fn capture_output(child: &mut Child, deadline: Duration) -> Result<[Vec<u8>; 2], String> {
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut pipes = pipes.map(|pipe| pipe.map(std::fs::File::from));
    let since = Instant::now();
    let mut captured = [Vec::new(), Vec::new()];
    let mut buffer = [0; 16 << 10];
    while since.elapsed() < deadline {
        let has_ended = child.try_wait().map_err(|error| error.to_string())?.is_some();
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
            return Err(output_limit_message());
        }
    }
    Err(timeout_message(deadline))
}
