//! What the keeper's child does between `fork` and `exec`.
//!
//! Nothing that the submitter named is touched until privileges have been dropped.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, ErrorKind, PipeWriter, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::stat::{Mode, umask};
use nix::unistd;

use super::TAG_VARIABLE;
use super::account::Account;
use crate::attempt_dir::Brief;
use crate::foreground::Handover;
use crate::{inherit, sys};

/// Returns only on failure, with the status that a shell would give, having said why.
pub(super) fn become_job(
    brief: &Brief,
    account: &Account,
    handover: Option<Handover>,
    mut complain: PipeWriter,
) -> i32 {
    let (status, complaint) = match prepare(brief, account, handover) {
        Err(complaint) => (1, complaint),
        Ok(()) => {
            let mut command = command(brief);
            let name = command.get_program().display().to_string();
            match command.exec() {
                error if error.kind() == ErrorKind::NotFound || is_off_the_path(&command) => {
                    (127, format!("the command {name:.200} was not found"))
                }
                error => (126, format!("the command {name:.200} cannot be run: {error}")),
            }
        }
    };
    let _ = complain.write_all(complaint.as_bytes());
    status
}

/// A search of `PATH` reports any folder that it could not enter, where a shell would say that the
/// command was not found.
fn is_off_the_path(command: &Command) -> bool {
    let name = command.get_program();
    let path =
        command.get_envs().find_map(|(variable, value)| value.filter(|_| variable == "PATH"));
    let is_missing = |path| !std::env::split_paths(path).any(|dir| dir.join(name).exists());
    !name.as_bytes().contains(&b'/') && path.is_some_and(is_missing)
}

fn failed<E: Into<io::Error>>(to: impl std::fmt::Display) -> impl FnOnce(E) -> String {
    move |error| format!("cannot {:.500}: {}", to.to_string(), error.into())
}

fn prepare(brief: &Brief, account: &Account, handover: Option<Handover>) -> Result<(), String> {
    let program = &brief.launch.spec.program;
    if let Some(cgroup) = &brief.traces.cgroup {
        cgroup.join().map_err(|error| format!("cannot join the job's cgroup: {error}"))?;
    }
    unistd::setsid().map_err(failed("start a session"))?;
    sys::default_signals();
    SigSet::empty().thread_set_mask().map_err(failed("unblock signals"))?;
    sys::seal_descriptors().map_err(failed("close the keeper's descriptors"))?;
    // Otherwise a log named /dev/stderr would be the agent's own.
    File::open("/dev/null")
        .and_then(|null| Ok(unistd::dup2_stdin(&null).and(unistd::dup2_stderr(&null))?))
        .map_err(failed("let go of the keeper's input and output"))?;
    if let Some(Handover { priority: Some(priority), .. }) = &handover {
        priority.assume();
    }
    inherit::lift_memory_lock();
    account.assume().map_err(failed(format_args!("become {}", brief.launch.user.name)))?;
    // A change of user clears this, so it comes after.
    nix::sys::prctl::set_pdeathsig(Signal::SIGKILL).map_err(failed("tie the job to its keeper"))?;

    umask(Mode::from_bits_truncate(program.umask));
    let folder = Path::new(&program.folder);
    std::env::set_current_dir(folder)
        .map_err(failed(format_args!("enter {}", folder.display())))?;
    let [input, output, errors] = match handover {
        Some(handover) => handover.descriptors,
        None => {
            let path = program.output_path(brief.launch.attempt.job);
            let path = path.as_deref().unwrap_or("/dev/null");
            let open = || -> io::Result<[File; 3]> {
                let log = File::create(path)?;
                Ok([File::open("/dev/null")?, log.try_clone()?, log])
            };
            open()
                .map_err(failed(format_args!("write the job's output to {path}")))?
                .map(Into::into)
        }
    };
    unistd::dup2_stdin(input)
        .and_then(|()| unistd::dup2_stdout(output))
        .and_then(|()| unistd::dup2_stderr(errors))
        .map_err(failed("connect the job's input and output"))?;
    // Last, since a tight limit could stop the steps above.
    inherit::set_limits(&program.limits);
    Ok(())
}

/// The interpreter and its optional argument, split as the kernel would. Doing it here lets a
/// script run from a `noexec` file system, and lets an error name the missing interpreter.
fn interpreter(script: &[u8]) -> Vec<OsString> {
    let first_line = script.split(|&byte| byte == b'\n').next().unwrap_or_default();
    let line =
        first_line.strip_prefix(b"#!").map(<[u8]>::trim_ascii).filter(|line| !line.is_empty());
    let words = line.unwrap_or(b"/bin/sh").splitn(2, u8::is_ascii_whitespace);
    words.map(|word| OsStr::from_bytes(word.trim_ascii()).to_owned()).collect()
}

fn command(Brief { launch, node, traces, .. }: &Brief) -> Command {
    let program = &launch.spec.program;
    let mut words = program.arguments.clone();
    if let Some(script) = &program.script {
        let script_path = traces.script.clone().into_os_string();
        words.splice(..words.len().min(1), interpreter(script).into_iter().chain([script_path]));
    }
    let mut words = words.into_iter();
    let mut command = Command::new(words.next().unwrap_or_default());
    command
        .args(words)
        .env_clear()
        .envs(program.environment.iter().cloned())
        .env("ANTHILL_JOB_ID", launch.attempt.job.to_string())
        .env("ANTHILL_JOB_NAME", &launch.spec.name)
        .env("ANTHILL_ATTEMPT", launch.attempt.number.to_string())
        .env("ANTHILL_NODE", node.as_str())
        .env("ANTHILL_CPUS", launch.spec.resources.counted_cpus().to_string())
        .env(TAG_VARIABLE, &traces.tag);
    command
}
