//! The Unix socket on which local users reach the cluster, through an agent or a collector. The
//! kernel says who is calling.

use std::collections::HashMap;
use std::convert::Infallible;
use std::fs::{self, File, OpenOptions, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anthill_protocol::User;
use anthill_protocol::answer_budget::{AnswerBudget, AnswerSize};
use anthill_protocol::disk::{self, At};
use anthill_protocol::link::{self, LinkError};
use anthill_protocol::message::{MAX_MESSAGE_BYTES, Relayed};
use anthill_protocol::request::{Answer, Refusal};
use anthill_protocol::room::Room;
use nix::unistd::{self, Uid};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::unix::UCred;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;

const NAME: &str = "requests.sock";
/// So that one user cannot use up the agent's descriptors. The rest get no greeting.
const MAX_REQUESTS_PER_USER: usize = 128;
static ROOM: Room = Room::for_requests_of(MAX_MESSAGE_BYTES);
const GREETING_DEADLINE: Duration = Duration::from_secs(2);
pub(crate) const STEP_DEADLINE: Duration = Duration::from_secs(10);

/// A socket's path may have only 107 bytes, so we reach it through its open folder.
pub(crate) fn short_path(dir: &Path, name: &str) -> io::Result<(File, PathBuf)> {
    let dir = OpenOptions::new().read(true).custom_flags(nix::libc::O_PATH).open(dir)?;
    let path = format!("/proc/self/fd/{}/{name}", dir.as_raw_fd());
    Ok((dir, path.into()))
}

pub async fn connect_to(dir: &Path, name: &str) -> io::Result<UnixStream> {
    let (_dir, path) = short_path(dir, name)?;
    UnixStream::connect(path).await
}

/// Connects to the daemon whose folder is `dir`. A connection carries one request.
///
/// The kernel accepts even for one that is frozen, so this waits for its greeting, one byte,
/// and fails with `WouldBlock` if none comes, or with `ResourceBusy` if it is turned away.
pub async fn connect(dir: &Path) -> io::Result<UnixStream> {
    greeted(connect_to(dir, NAME).await?).await
}

async fn greeted(mut stream: UnixStream) -> io::Result<UnixStream> {
    match timeout(GREETING_DEADLINE, stream.read_u8()).await {
        Ok(Ok(_)) => Ok(stream),
        // A daemon that dies before it accepts resets the connection instead.
        Ok(Err(error)) if error.kind() == io::ErrorKind::UnexpectedEof => Err(io::Error::new(
            io::ErrorKind::ResourceBusy,
            format!("one user may have {MAX_REQUESTS_PER_USER} requests at a time on this machine"),
        )),
        _ => Err(io::ErrorKind::WouldBlock.into()),
    }
}

pub fn bind(dir: &Path) -> disk::Result<UnixListener> {
    bind_as(dir, NAME, mode())
}

/// Only root can run jobs for others.
pub(crate) fn mode() -> u32 {
    if unistd::geteuid().is_root() { 0o666 } else { 0o600 }
}

pub fn bind_as(dir: &Path, name: &str, mode: u32) -> disk::Result<UnixListener> {
    let path = dir.join(name);
    let _ = fs::remove_file(&path);
    let (_dir, short) = short_path(dir, name).at(dir)?;
    let listener = UnixListener::bind(short).at(&path)?;
    fs::set_permissions(&path, Permissions::from_mode(mode)).at(&path)?;
    Ok(listener)
}

pub async fn serve<Answering>(
    listener: UnixListener,
    handle: impl Fn(Relayed) -> Answering + Clone + Send + 'static,
) where
    Answering: Future<Output = Answer> + Send + 'static,
{
    let budget = Arc::new(AnswerBudget::default());
    let talk = move |mut stream: UnixStream, caller: UCred| {
        let handle = handle.clone();
        let budget = budget.clone();
        async move {
            let _ = stream.write_u8(0).await;
            let heard = hear(&mut stream, caller.uid()).await;
            let size =
                heard.as_ref().map_or(AnswerSize::Exempt, |it| it.asked.request.answer_size());
            let answer = async move { handle(heard?).await };
            let user = caller.uid().to_string();
            let _ = budget.send(&user, size, answer, &mut stream, STEP_DEADLINE).await;
        }
    };
    match take_calls(listener, talk).await {}
}

pub(crate) async fn take_calls<Talk: Future<Output: Send> + Send + 'static>(
    listener: UnixListener,
    talk: impl Fn(UnixStream, UCred) -> Talk,
) -> Infallible {
    let mut turns = HashMap::<u32, Arc<Semaphore>>::new();
    loop {
        let accepted = listener.accept().await;
        let (stream, caller) = match accepted.and_then(|(s, _)| s.peer_cred().map(|c| (s, c))) {
            Ok(call) => call,
            Err(error) => {
                tracing::warn!(%error, "cannot accept a local request");
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            }
        };
        let turns = turns
            .entry(caller.uid())
            .or_insert_with(|| Semaphore::new(MAX_REQUESTS_PER_USER).into());
        let Ok(turn) = turns.clone().try_acquire_owned() else { continue };
        let talk = talk(stream, caller);
        tokio::spawn(async move { drop((talk.await, turn)) });
    }
}

async fn hear(stream: &mut UnixStream, uid: u32) -> Result<Relayed, Refusal> {
    let receive = async {
        let size = stream.read_u32().await?;
        let _room = ROOM.take(&uid.to_string(), size as usize).await;
        link::receive(&mut size.to_be_bytes().chain(stream), MAX_MESSAGE_BYTES).await
    };
    let asked = timeout(STEP_DEADLINE, receive).await;
    let asked = asked.unwrap_or(Err(LinkError::Closed));
    let asked = asked.map_err(|error| Refusal::Invalid(error.to_string()))?;
    Ok(Relayed { user: look_up(uid).await?, asked })
}

pub async fn look_up(uid: u32) -> Result<User, Refusal> {
    let lookup = tokio::task::spawn_blocking(move || unistd::User::from_uid(Uid::from_raw(uid)));
    let Ok(Ok(entry)) = timeout(STEP_DEADLINE, lookup).await else {
        return Err(Refusal::NotNow("this machine's user directory does not answer".into()));
    };
    // Containers often run as a uid that has no name.
    let name = entry.ok().flatten().map_or_else(|| uid.to_string(), |entry| entry.name);
    Ok(User { name, uid })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_daemon_that_dies_with_a_caller_waiting_has_not_turned_it_away() {
        let dir = tempfile::tempdir().unwrap();
        let listener = bind(dir.path()).unwrap();
        let waiting = connect_to(dir.path(), NAME).await.unwrap();
        drop(listener);
        assert_eq!(greeted(waiting).await.unwrap_err().kind(), io::ErrorKind::WouldBlock);
    }
}
