//! The node's prolog and epilog. They run as the agent's user, with nothing of the job's
//! environment, and write to the agent's log.

use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};

use crate::attempt_dir::Brief;
use crate::variables;

const DEADLINE: Duration = Duration::from_secs(300);

#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub struct Hooks {
    pub prolog: Option<PathBuf>,
    pub epilog: Option<PathBuf>,
}

/// On failure, says what is wrong with the node.
pub(super) fn run(
    kind: &str,
    program: &Path,
    brief: &Brief,
    more: &[(&str, String)],
) -> Result<(), String> {
    let fault = |what: String| {
        format!("the {kind} {} {what}, for job {}", program.display(), brief.launch.attempt().job)
    };
    let mut command = Command::new(program);
    command
        .env_clear()
        .env("PATH", anthill_plugins::SYSTEM_PATH)
        .envs(variables::of_attempt(brief))
        .envs(more.iter().cloned());
    command.current_dir("/").stdin(Stdio::null()).stdout(std::io::stderr()).process_group(0);
    let mut child =
        command.spawn().map_err(|error| fault(format!("could not be run ({error})")))?;
    let since = Instant::now();
    while since.elapsed() < DEADLINE {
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
