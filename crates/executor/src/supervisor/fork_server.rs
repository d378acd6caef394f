//! The idle process from which supervisors are forked. The agent has threads, so it cannot fork
//! them itself, and executing the binary afresh would add a sixth to the cost of a short job.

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

use crate::attempt::attempt_dir::AttemptDir;
use crate::os::{descriptors, process, signals};

/// The agent's socket to the fork server, which is started with the first job. The server exits
/// when the socket closes.
#[derive(Default)]
pub struct ForkServer(Mutex<Option<OwnedFd>>);

impl ForkServer {
    /// Asks the server to fork a supervisor for `dir`. `control` becomes its standard input, and
    /// counts as open while in transit.
    pub fn start_supervisor(
        &self,
        agent_dir: &Path,
        dir: &AttemptDir,
        control: File,
    ) -> io::Result<()> {
        let name = dir.0.strip_prefix(agent_dir).unwrap_or(&dir.0).as_os_str().as_bytes();
        let request =
            |connection: &OwnedFd| descriptors::send(connection, name, &[control.as_fd()]);
        let mut connection = self.0.lock();
        if connection.as_ref().is_none_or(|connection| request(connection).is_err()) {
            request(connection.insert(spawn_server(agent_dir)?))?;
        }
        Ok(())
    }
}

fn spawn_server(agent_dir: &Path) -> io::Result<OwnedFd> {
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    // `/proc/self/exe` still works after the binary has been replaced.
    let mut command = Command::new("/proc/self/exe");
    command.arg0("anthill").arg("keeper").arg(agent_dir).stdin(theirs).stdout(Stdio::null());
    process::detach(&mut command);
    let mut fork_server = tokio::process::Command::from(command).spawn()?;
    tokio::spawn(async move { fork_server.wait().await });
    Ok(ours)
}

/// Forks a supervisor for each request on standard input, until the agent exits.
pub fn run(agent_dir: &Path) -> io::Result<()> {
    signals::auto_reap_children();
    // Adopt and reap orphaned supervisors. A supervisor outlives its parent, the profiler process,
    // and a container's `init` may not reap it.
    nix::sys::prctl::set_child_subreaper(true)?;
    loop {
        let connection = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
        let mut name = [0; 64];
        let (length, mut descriptors) = descriptors::receive(&connection, &mut name)?;
        let Some(control) = descriptors.pop() else { return Ok(()) };
        drop(connection);
        let name = Path::new(OsStr::from_bytes(&name[..length]));
        let dir = AttemptDir(agent_dir.join(name));
        let forked = process::fork(|| {
            signals::reset_handlers();
            let _ = SigSet::from(Signal::SIGPIPE).thread_block();
            if nix::unistd::dup2_stdin(control).and(nix::unistd::setsid()).is_err() {
                return 1;
            }
            let is_watcher = name.starts_with(crate::attempt::attempt_dir::WATCHERS_DIR);
            let result =
                if is_watcher { super::watcher::run(&dir) } else { super::lifecycle::run(&dir) };
            let Err(error) = result else { return 0 };
            tracing::error!(%error, "a job supervisor failed");
            1
        });
        if let Err(error) = forked {
            tracing::error!(%error, "cannot start a job supervisor");
        }
    }
}
