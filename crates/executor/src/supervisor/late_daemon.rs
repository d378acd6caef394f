//! Starts a step daemon for a job that began without one.
//!
//! A batch job on one node needs no step daemon, and a port, a credential and a process would cost
//! more than a trivial job itself. The job gets them when its owner first asks to enter it.

use std::io;
use std::net::TcpListener;

use anthill_transport::link;
use bytes::Bytes;
use nix::unistd::Pid;

use super::exec::{ChildKind, Spawner};
use crate::attempt::attempt_dir::{AttemptDir, AttemptSpec};

/// Opens a step daemon's socket, and records its port in the attempt's directory.
pub(super) fn listen(dir: &AttemptDir, spec: &AttemptSpec) -> io::Result<TcpListener> {
    let socket = link::bound_socket((spec.listen, 0).into(), link::SocketType::STREAM)?;
    socket.listen(1024)?;
    let listener = TcpListener::from(socket);
    dir.mark_ready(listener.local_addr()?.port()).map_err(io::Error::other)?;
    Ok(listener)
}

/// The daemon's process and port, while it is running.
#[derive(Default)]
pub(super) struct LateDaemon(Option<(Pid, u16)>);

impl LateDaemon {
    /// Returns the daemon's port, after starting the daemon if it is not running.
    pub(super) fn open(
        &mut self,
        dir: &AttemptDir,
        spawner: &Spawner,
        credential: Bytes,
    ) -> io::Result<u16> {
        if let Some((_, port)) = self.0 {
            return Ok(port);
        }
        let mut launch = spawner.spec.launch.clone();
        if launch.layout.credential.replace(credential).is_some() {
            return Err(io::Error::other("the job began with a step daemon"));
        }
        let listener = listen(dir, spawner.spec)?;
        let port = listener.local_addr()?.port();
        let job_dir = &spawner.spec.node_resources.dir;
        let revoked = dir.desired_state().revoked_tokens;
        job_dir
            .replace_layout(&launch)
            .and_then(|()| job_dir.save_revoked_tokens(revoked.as_deref(), launch.user.uid))
            .map_err(io::Error::other)?;
        self.0 = Some((spawner.fork(ChildKind::StepDaemon(listener))?, port));
        Ok(port)
    }

    pub(super) fn note_reaped(&mut self, pid: Pid) {
        self.0.take_if(|(daemon, _)| *daemon == pid);
    }
}
