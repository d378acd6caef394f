//! The Unix socket on which local users reach the cluster. The kernel says who is calling.

use std::collections::HashMap;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::User;
use anthill_protocol::disk::{self, At};
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Relayed};
use anthill_protocol::request::{Answer, Refusal};
use nix::unistd::{self, Uid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

use crate::control::Control;

const NAME: &str = "agent.sock";
/// So that one user cannot use up the agent's descriptors. The rest are told to try again.
const MAX_REQUESTS_PER_USER: usize = 128;
const GREETING_DEADLINE: Duration = Duration::from_secs(2);
const STEP_DEADLINE: Duration = Duration::from_secs(10);

/// A socket's path may have only 107 bytes, so we reach it through its open folder.
fn short_path(dir: &Path) -> io::Result<(File, PathBuf)> {
    let dir = OpenOptions::new().read(true).custom_flags(nix::libc::O_PATH).open(dir)?;
    let path = format!("/proc/self/fd/{}/{NAME}", dir.as_raw_fd());
    Ok((dir, path.into()))
}

/// Connects to the agent whose folder is `dir`. A connection carries one request.
///
/// The kernel accepts even for an agent that is frozen, so this waits for its greeting, one byte,
/// and fails with `WouldBlock` if none comes.
pub async fn connect(dir: &Path) -> io::Result<UnixStream> {
    let (_dir, path) = short_path(dir)?;
    let mut stream = UnixStream::connect(path).await?;
    match timeout(GREETING_DEADLINE, stream.read_u8()).await {
        Ok(Ok(_)) => Ok(stream),
        _ => Err(io::ErrorKind::WouldBlock.into()),
    }
}

pub(crate) fn bind(dir: &Path) -> disk::Result<UnixListener> {
    let path = dir.join(NAME);
    let _ = fs::remove_file(&path);
    let (_dir, short) = short_path(dir).at(dir)?;
    let listener = UnixListener::bind(short).at(&path)?;
    // Only root can run jobs for others.
    let mode = if unistd::geteuid().is_root() { 0o666 } else { 0o600 };
    fs::set_permissions(&path, Permissions::from_mode(mode)).at(&path)?;
    Ok(listener)
}

pub(crate) async fn serve(listener: UnixListener, control: Arc<Control>) {
    let mut turns = HashMap::<u32, Arc<Semaphore>>::new();
    loop {
        let accepted = listener.accept().await;
        let (stream, uid) = match accepted.and_then(|(s, _)| s.peer_cred().map(|c| (s, c.uid()))) {
            Ok(caller) => caller,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a local request");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let turns =
            turns.entry(uid).or_insert_with(|| Semaphore::new(MAX_REQUESTS_PER_USER).into());
        let Ok(turn) = turns.clone().try_acquire_owned() else { continue };
        let control = control.clone();
        tokio::spawn(async move {
            let mut stream = stream;
            let _ = stream.write_u8(0).await;
            let answer = answer(&mut stream, uid, &control).await;
            let _ = timeout(STEP_DEADLINE, link::send(&mut stream, &answer)).await;
            drop(turn);
        });
    }
}

async fn answer(stream: &mut UnixStream, uid: u32, control: &Control) -> Answer {
    let request = timeout(STEP_DEADLINE, link::receive(stream, MAX_MESSAGE_BYTES)).await;
    let request = request.unwrap_or(Err(LinkError::Closed));
    let request = request.map_err(|error| Refusal::Invalid(error.to_string()))?;
    let lookup = tokio::task::spawn_blocking(move || unistd::User::from_uid(Uid::from_raw(uid)));
    let Ok(Ok(entry)) = timeout(STEP_DEADLINE, lookup).await else {
        return Err(Refusal::Unavailable("this node's user directory does not answer".into()));
    };
    // Containers often run as a uid that has no name.
    let name = entry.ok().flatten().map_or_else(|| uid.to_string(), |entry| entry.name);
    control.relay(&Relayed { user: User { name, uid }, request }).await
}
