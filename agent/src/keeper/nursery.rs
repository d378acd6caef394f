//! The process from which keepers are forked. The agent has threads, so it cannot fork them itself,
//! and loading the binary afresh would cost each a sixth of what a short job does.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use nix::sys::signal::{SigSet, Signal};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType};
use parking_lot::Mutex;

use crate::attempt_dir::AttemptDir;
use crate::{foreground, shadows, sys};

/// The agent's line to it, from the first job on. It exits when that closes.
#[derive(Default)]
pub(crate) struct Nursery(Mutex<Option<OwnedFd>>);

impl Nursery {
    /// `control` becomes the keeper's standard input. It counts as open while it is on its way.
    pub(crate) fn start_keeper(
        &self,
        agent_dir: &Path,
        dir: &AttemptDir,
        control: File,
    ) -> io::Result<()> {
        let name = dir.0.strip_prefix(agent_dir).unwrap_or(&dir.0).as_os_str().as_bytes();
        let order = |line: &OwnedFd| foreground::send_descriptors(line, name, &[control.as_fd()]);
        let mut line = self.0.lock();
        if line.as_ref().is_none_or(|line| order(line).is_err()) {
            order(line.insert(open(agent_dir)?))?;
        }
        Ok(())
    }
}

fn open(agent_dir: &Path) -> io::Result<OwnedFd> {
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    // This path still works after the binary has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("anthill").arg("keeper").arg(agent_dir).stdin(theirs).stdout(Stdio::null());
    sys::detach(&mut command);
    let mut nursery = tokio::process::Command::from(command).spawn()?;
    tokio::spawn(async move { nursery.wait().await });
    Ok(ours)
}

/// Forks a keeper for each order on standard input, until the agent has gone.
pub fn run(agent_dir: &Path) -> io::Result<()> {
    sys::disown_children();
    loop {
        let (line, mut name) =
            (UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?), [0; 64]);
        let (length, mut descriptors) = sys::receive_descriptors(&line, &mut name)?;
        let Some(control) = descriptors.pop() else { return Ok(()) };
        drop(line);
        let name = Path::new(OsStr::from_bytes(&name[..length]));
        let dir = AttemptDir(agent_dir.join(name));
        let forked = sys::fork(|| {
            sys::default_signals();
            let _ = SigSet::from(Signal::SIGPIPE).thread_block();
            if nix::unistd::dup2_stdin(control).and(nix::unistd::setsid()).is_err() {
                return 1;
            }
            let is_shadow = name.starts_with(shadows::FOLDER);
            let kept = if is_shadow { super::shadow::run(&dir) } else { super::run(&dir) };
            i32::from(kept.inspect_err(|error| tracing::error!(%error, "a keeper failed")).is_err())
        });
        if let Err(error) = forked {
            tracing::error!(%error, "cannot start a keeper");
        }
    }
}
