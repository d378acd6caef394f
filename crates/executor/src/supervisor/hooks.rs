//! Runs the node's prolog and epilog. They run as the agent's user, without the job's own
//! environment, and write to the agent's log.

use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;

use crate::attempt::attempt_dir::AttemptSpec;
use crate::attempt::environment;

const HOOK_TIMEOUT: Duration = Duration::from_secs(300);

/// Runs one hook to completion. The error describes the node's fault.
pub(super) fn run(
    kind: &str,
    program: &Path,
    spec: &AttemptSpec,
    extra_env: &[(&str, String)],
) -> Result<(), String> {
    let fault = |what: String| {
        format!("the {kind} {} {what}, for job {}", program.display(), spec.launch.attempt().job)
    };
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", anthill_protocol::job::launch::SYSTEM_PATH)
        .envs(environment::for_attempt(spec))
        .envs(extra_env.iter().cloned());
    command.current_dir("/").stdin(Stdio::null()).stdout(std::io::stderr()).process_group(0);
    let mut child =
        command.spawn().map_err(|error| fault(format!("could not be run ({error})")))?;
    let since = Instant::now();
    while since.elapsed() < HOOK_TIMEOUT {
        match child.try_wait().map_err(|error| fault(format!("was lost ({error})")))? {
            Some(status) if status.success() => return Ok(()),
            Some(status) => return Err(fault(format!("failed with {status}"))),
            None => std::thread::sleep(
                (since.elapsed() / 10).clamp(Duration::from_millis(1), Duration::from_millis(100)),
            ),
        }
    }
    let _ = killpg(Pid::from_raw(child.id() as i32), Signal::SIGKILL);
    Err(fault("ran for over five minutes".into()))
}
