//! Runs an admin's program: without a shell, as a given user, and within a deadline.

use std::collections::BTreeSet;
use std::io::Read;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anthill_protocol::disk::At;
use anthill_protocol::units::{format_duration, format_size};
use nix::poll::{PollFd, PollFlags, poll};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{AccessFlags, Pid, User, access, geteuid};
use parking_lot::Mutex;

pub const SYSTEM_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";
pub(crate) const MAX_OUTPUT_BYTES: usize = 4 << 20;
const SHOWN_CHARS: usize = 120;

/// The process groups of the programs that are running.
static RUNNING: Mutex<BTreeSet<Pid>> = Mutex::new(BTreeSet::new());

/// For a daemon that is about to exit, and so to enforce no more deadlines.
pub fn stop_programs() {
    RUNNING.lock().iter().for_each(|&group| _ = killpg(group, Signal::SIGKILL));
}

/// Whoever can change such a file, or a folder above it, can run anything as we do.
pub fn check_owners(path: &Path) -> Result<(), String> {
    // This refuses a loop of links.
    path.metadata().at(path).map_err(|error| error.to_string())?;
    // Most systems give each ordinary user a group of their own.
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
                "{part} must be root's or the daemon's, and writable by nobody else"
            ));
        }
    }
    Ok(())
}

/// Whether the program is fit to run with the daemon's own rights.
pub fn check_program(path: &Path) -> Result<(), String> {
    if !path.is_absolute() {
        return Err(format!("{} must be a path that begins with /", path.display()));
    }
    check_owners(path)?;
    let can_run = path.is_file() && access(path, AccessFlags::X_OK).is_ok();
    can_run.then_some(()).ok_or_else(|| format!("{} cannot be run", path.display()))
}

/// Who to become, unless that is who we are. Root's default is `nobody`.
pub(crate) fn account(name: Option<&str>) -> Result<Option<User>, String> {
    let Some(name) = name.or(geteuid().is_root().then_some("nobody")) else { return Ok(None) };
    match User::from_name(name).map_err(|error| format!("cannot look up {name}: {error}"))? {
        None => Err(format!("there is no user {name}")),
        Some(user) if user.uid == geteuid() => Ok(None),
        Some(_) if !geteuid().is_root() => Err(format!("only root can act as {name}")),
        user => Ok(user),
    }
}

pub(crate) struct Ran {
    pub(crate) status: ExitStatus,
    pub(crate) output: Vec<u8>,
    errors: Vec<u8>,
}

impl Ran {
    /// Its status, and its last words.
    pub(crate) fn complaint(&self) -> String {
        let errors = String::from_utf8_lossy(&self.errors);
        match errors.lines().rfind(|line| !line.trim().is_empty()) {
            Some(line) => format!("it ended with {}: {line:.SHOWN_CHARS$}", self.status),
            None => format!("it ended with {}", self.status),
        }
    }
}

pub(crate) fn past_deadline(deadline: Duration) -> String {
    format!("it passed its deadline of {}", format_duration(deadline.as_secs_f64()))
}

pub(crate) fn too_much() -> String {
    format!("it gave over {}", format_size(MAX_OUTPUT_BYTES as u64))
}

/// Blocks. Whatever is left of the program's process group afterwards is killed.
pub(crate) fn run(
    words: &[String],
    user: Option<&str>,
    deadline: Duration,
    variables: &[(&str, String)],
) -> Result<Ran, String> {
    let (program, arguments) = words.split_first().ok_or("it has no command")?;
    let (mut command, account) = (Command::new(program), account(user)?);
    command.args(arguments).env_clear().env("PATH", SYSTEM_PATH).envs(variables.iter().cloned());
    command.current_dir("/").process_group(0);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    match &account {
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
        let who = account.map_or(String::new(), |user| format!(" as {}", user.name));
        format!("cannot run {program}{who}: {error}")
    })?;
    let group = Pid::from_raw(child.id() as i32);
    RUNNING.lock().insert(group);
    let heard = listen(&mut child, deadline);
    let _ = (killpg(group, Signal::SIGKILL), child.kill());
    let status = child.wait().map_err(|error| error.to_string());
    RUNNING.lock().remove(&group);
    let [output, errors] = heard?;
    Ok(Ran { status: status?, output, errors })
}

/// Until the program ends. Something that it started may keep its pipes open for longer.
fn listen(child: &mut Child, deadline: Duration) -> Result<[Vec<u8>; 2], String> {
    let pipes = [child.stdout.take().map(OwnedFd::from), child.stderr.take().map(OwnedFd::from)];
    let mut pipes = pipes.map(|pipe| pipe.map(std::fs::File::from));
    let (since, mut heard, mut buffer) = (Instant::now(), [Vec::new(), Vec::new()], [0; 16 << 10]);
    while since.elapsed() < deadline {
        let has_ended = child.try_wait().map_err(|error| error.to_string())?.is_some();
        let mut polled: Vec<PollFd> = pipes
            .iter()
            .flatten()
            .map(|pipe| PollFd::new(pipe.as_fd(), PollFlags::POLLIN))
            .collect();
        let patience = match polled.len() {
            _ if has_ended => 0,
            0 => 1 + (since.elapsed().as_millis() / 10).min(100) as u8,
            _ => 100,
        };
        if poll(&mut polled, patience) == Ok(0) && has_ended {
            return Ok(heard);
        }
        let ready: Vec<bool> = polled.iter().map(|pipe| pipe.any() == Some(true)).collect();
        let open = pipes.iter_mut().zip(&mut heard).filter(|(pipe, _)| pipe.is_some());
        for ((pipe, heard), _) in open.zip(ready).filter(|(_, is_ready)| *is_ready) {
            match pipe.as_mut().map(|pipe| pipe.read(&mut buffer)) {
                Some(Ok(length @ 1..)) => heard.extend(&buffer[..length]),
                _ => *pipe = None,
            }
        }
        if heard.iter().any(|bytes| bytes.len() > MAX_OUTPUT_BYTES) {
            return Err(too_much());
        }
    }
    Err(past_deadline(deadline))
}
